// What NVRTC gives a kernel for free, for the host's compiler. A user's array may have any name, so every macro here
// is reserved, and there are no system headers, which also keeps compiling quick.
#include "port.h"

#define __device__
#define __host__
#define __grid_constant__
#define __global__ __attribute__((noinline))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Other threads do write through these pointers while this one waits at a barrier.
#define __restrict__
#define __builtin_assume(condition) ((condition) ? void() : __builtin_trap())

#define __SIM_EXPORT extern "C" __attribute__((visibility("default")))
#define __SIM_JOIN(a, b) a##b
#define __SIM_GAP(n) static char __SIM_JOIN(__sim_gap, n)[256] __attribute__((used))
// Blocks run one after another, so one copy serves them all. An overrun lands in a gap and not in the next array.
#define __shared__ __SIM_GAP(__COUNTER__); static __attribute__((used))

extern "C" {
// Not all zeros: whatever the compiler leaves uninitialised counts as shared memory.
__attribute__((visibility("default"))) __sim::Port __sim_port = {{1, 1, 1}};

#define __SIM_UNARY(name) double name(double) noexcept; float name##f(float) noexcept;
#define __SIM_BINARY(name) double name(double, double) noexcept; float name##f(float, float) noexcept;
__SIM_UNARY(acos) __SIM_UNARY(acosh) __SIM_UNARY(asin) __SIM_UNARY(asinh) __SIM_UNARY(atan) __SIM_UNARY(atanh)
__SIM_UNARY(cbrt) __SIM_UNARY(ceil) __SIM_UNARY(cos) __SIM_UNARY(cosh) __SIM_UNARY(erf) __SIM_UNARY(erfc)
__SIM_UNARY(exp) __SIM_UNARY(exp2) __SIM_UNARY(expm1) __SIM_UNARY(fabs) __SIM_UNARY(floor) __SIM_UNARY(lgamma)
__SIM_UNARY(log) __SIM_UNARY(log10) __SIM_UNARY(log1p) __SIM_UNARY(log2) __SIM_UNARY(nearbyint) __SIM_UNARY(rint)
__SIM_UNARY(round) __SIM_UNARY(sin) __SIM_UNARY(sinh) __SIM_UNARY(sqrt) __SIM_UNARY(tan) __SIM_UNARY(tanh)
__SIM_UNARY(tgamma) __SIM_UNARY(trunc)
__SIM_BINARY(atan2) __SIM_BINARY(copysign) __SIM_BINARY(fdim) __SIM_BINARY(fmax) __SIM_BINARY(fmin) __SIM_BINARY(fmod)
__SIM_BINARY(hypot) __SIM_BINARY(nextafter) __SIM_BINARY(pow) __SIM_BINARY(remainder)
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
double frexp(double, int*) noexcept;
float frexpf(float, int*) noexcept;
double ldexp(double, int) noexcept;
float ldexpf(float, int) noexcept;
double modf(double, double*) noexcept;
float modff(float, float*) noexcept;
}

__forceinline__ double rsqrt(double x) { return 1 / sqrt(x); }
__forceinline__ float rsqrtf(float x) { return 1 / sqrtf(x); }

constexpr const __sim::Triple &threadIdx = __sim_port.thread, &blockIdx = __sim_port.block;
constexpr const __sim::Triple &blockDim = __sim_port.block_shape, &gridDim = __sim_port.grid_shape;

// A barrier is known by its line. Its address would not do: the optimiser may duplicate a call, or merge two.
__forceinline__ void __syncthreads(int line = __builtin_LINE()) { __sim_port.barrier(line); }

__forceinline__ void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  __sim_port.exchange(__sim::SYNCWARP, mask, 0, 0, 32, line);
}

#define __SIM_SHUFFLE(name, kind) \
  template <class T> \
  __forceinline__ T name(unsigned mask, T value, int operand, int width = 32, int line = __builtin_LINE()) { \
    static_assert(sizeof(T) <= sizeof(__sim::Word)); \
    __sim::Word bits = 0; \
    __builtin_memcpy(&bits, &value, sizeof(T)); \
    bits = __sim_port.exchange(__sim::kind, mask, bits, operand, width, line); \
    __builtin_memcpy(&value, &bits, sizeof(T)); \
    return value; \
  }
__SIM_SHUFFLE(__shfl_sync, SHUFFLE)
__SIM_SHUFFLE(__shfl_up_sync, SHUFFLE_UP)
__SIM_SHUFFLE(__shfl_down_sync, SHUFFLE_DOWN)
__SIM_SHUFFLE(__shfl_xor_sync, SHUFFLE_XOR)

#define __SIM_UNCHECKED __attribute__((no_sanitize("thread", "undefined")))

namespace __sim {

// Never inlined, so that the return address tells one instruction from another.
#define __SIM_INSTRUCTION inline __attribute__((noinline)) __SIM_UNCHECKED void

__SIM_INSTRUCTION load_matrices(unsigned* d, const void* row, unsigned count, bool transposed,
                                int line = __builtin_LINE()) {
  __sim_port.matrix(LOAD_MATRICES, {d, row, nullptr, F16, count, transposed}, line, __builtin_return_address(0));
}

__SIM_INSTRUCTION mma(Format format, float* d, const unsigned* a, const unsigned* b, int line = __builtin_LINE()) {
  __sim_port.matrix(MULTIPLY, {d, a, b, format}, line, nullptr);
}

__SIM_INSTRUCTION copy_async(void* shared, const void* global, Word bytes, bool valid) {
  __sim_port.copy_async(shared, global, bytes, valid, __builtin_return_address(0));
}

__SIM_INSTRUCTION commit_copies() { __sim_port.commit_copies(); }
__SIM_INSTRUCTION await_copies(unsigned groups) { __sim_port.await_copies(groups); }

__SIM_INSTRUCTION use_pool(char* pool, Word bytes) { __sim_port.pool = pool, __sim_port.pool_bytes = bytes; }

inline __SIM_UNCHECKED unsigned shared_address(const void* pointer) {
  return (const char*)pointer - __sim_port.pool + POOL_ADDRESS;
}

__SIM_INSTRUCTION mbarrier(Signal signal, const void* object, unsigned operand) {
  __sim_port.mbarrier(signal, object, operand);
}

__SIM_INSTRUCTION copy_box(void* shared, const void* mbarrier, const void* map, const int* corner, unsigned rank) {
  __sim_port.copy_box(shared, mbarrier, *(const TensorMap*)map, corner, rank);
}

__SIM_INSTRUCTION warpgroup(Exchange kind, const Fragments& mine, int line = __builtin_LINE()) {
  __sim_port.matrix(kind, mine, line, nullptr);
}

// Blocks and threads take turns, so an update is atomic as it is. The engine hears of it as one access.
inline __attribute__((noinline)) __SIM_UNCHECKED void note_atomic(const void* address, Word bytes) {
#ifdef __SIM_CHECKED
  __sim_port.atomic(Word(address), bytes, __builtin_return_address(0));
#endif
}

template <class T> __attribute__((noipa)) __SIM_UNCHECKED T read_unseen(const T* address) { return *address; }
template <class T> __attribute__((noipa)) __SIM_UNCHECKED void write_unseen(T* address, T value) { *address = value; }

template <class T, class F> __forceinline__ T atomic_change(T* address, F change) {
  note_atomic(address, sizeof(T));
  const T old = read_unseen(address);
  write_unseen(address, T(change(old)));
  return old;
}

template <class T, class V> __forceinline__ void atomic_store(T* address, V value) {
  T whole;
  whole = value;
  for (Word done = 0; done < sizeof(T); done += alignof(T)) note_atomic((char*)address + done, alignof(T));
  write_unseen(address, whole);
}

// Starts each iteration of a loop. A checked program must not see it touch memory, nor load a value again after it,
// which would count as traffic. So there it passes for a mere function of an operand that is never the same.
#ifdef __SIM_CHECKED
static __attribute__((noipa, const)) __SIM_UNCHECKED int count_tick(int operand) {
  if (++__sim_port.ticks % TICKS == 0) __sim_port.poll();
  return operand;
}

__forceinline__ void tick() {
  int unknown;
  asm volatile("" : "=r"(unknown));
  asm volatile("" : : "r"(count_tick(unknown)));
}
#else
__forceinline__ void tick() {
  if (__builtin_expect(++__sim_port.ticks % TICKS == 0, false)) __sim_port.poll();
}
#endif

template <class T> __forceinline__ T take(const char* parameters, unsigned& offset) {
  offset = (offset + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T);
  T value;
  __builtin_memcpy(&value, parameters + offset - sizeof(T), sizeof(T));
  return value;
}

template <class... T> __forceinline__ void call(void (*kernel)(T...), const char* parameters) {
  struct InOrder {  // Only between braces are arguments evaluated from left to right.
    __forceinline__ InOrder(void (*kernel)(T...), T... values) { kernel(values...); }
  };
  [[maybe_unused]] unsigned offset = 0;
  InOrder{kernel, take<T>(parameters, offset)...};
}

template <class> struct Layout;
template <class... T> struct Layout<void(T...)> {
  static constexpr char sizes[] = {char(sizeof(T))..., 0};
};

}  // namespace __sim

#define __SIM_ATOMIC(name, result) \
  template <class T> __forceinline__ T name(T* address, T term) { \
    return __sim::atomic_change(address, [=](T old) { return result; }); \
  }
__SIM_ATOMIC(atomicAdd, old + term)
__SIM_ATOMIC(atomicMax, term > old ? term : old)
__SIM_ATOMIC(atomicMin, term < old ? term : old)
__SIM_ATOMIC(atomicAnd, old & term)
__SIM_ATOMIC(atomicOr, old | term)
__SIM_ATOMIC(atomicXor, old ^ term)

// Follows the source, once for each kernel.
#define __SIM_KERNEL(name) \
  __SIM_EXPORT __SIM_UNCHECKED void __sim_run_##name(const char* parameters) { __sim::call(name, parameters); } \
  __SIM_EXPORT const char* const __sim_sizes_##name = __sim::Layout<decltype(name)>::sizes;

// The compiler's sanitizers call these, and their own libraries are not linked. ThreadSanitizer's instrumentation is
// the one that shows every access: AddressSanitizer's leaves out a store that follows a load of the same address.
#ifdef __SIM_CHECKED
#define __SIM_HOOK extern "C" __SIM_UNCHECKED void
#define __SIM_ACCESS(bytes, writes) \
  { __sim_port.access(__sim::Word(address), bytes, writes, __builtin_return_address(0)); }
#define __SIM_HOOKS(bytes) \
  __SIM_HOOK __tsan_read##bytes(void* address) __SIM_ACCESS(bytes, false) \
  __SIM_HOOK __tsan_write##bytes(void* address) __SIM_ACCESS(bytes, true)
__SIM_HOOKS(1) __SIM_HOOKS(2) __SIM_HOOKS(4) __SIM_HOOKS(8) __SIM_HOOKS(16)
__SIM_HOOK __tsan_read_range(void* address, long bytes) __SIM_ACCESS(bytes, false)
__SIM_HOOK __tsan_write_range(void* address, long bytes) __SIM_ACCESS(bytes, true)
__SIM_HOOK __tsan_init() {}

namespace __sim {
struct Type {
  unsigned short kind, bits;  // Twice the logarithm of an integer's width, plus one if it is signed.
  char name[1];
};
struct Site {
  const char* file;
  unsigned line, column;
  const Type *array, *subscript;
};
}  // namespace __sim

__SIM_HOOK __ubsan_handle_out_of_bounds(void* data, void* subscript) {
  const auto& site = *(const __sim::Site*)data;
  const long long value = site.subscript->bits == 2 * 5 + 1 ? int((long long)subscript) : (long long)subscript;
  __sim_port.bad_subscript(site.line, site.array->name, value);
}

__SIM_HOOK __ubsan_handle_divrem_overflow(void* data, void*, void*) {
  __sim_port.bad_division(((const __sim::Site*)data)->line);
}
#endif
