// One instruction each, for sm_90a. The other bodies call the simulator's model of that instruction.

// What cuTensorMapEncodeTiled makes: an array, and the shape of the box that one copy takes from it.
struct TensorMap { __align__(64) unsigned long long opaque[16]; };

// Each phase of the mbarrier is over when so many threads have arrived, and all the bytes that they expect.
__device__ __forceinline__ void open_mbarrier(unsigned long long* mbarrier, int threads) {
#ifdef __CUDA_ARCH__
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;"
               ::"r"(ps::shared_address(mbarrier)), "r"(threads) : "memory");
#else
  __sim::mbarrier(__sim::INITIALISE, mbarrier, threads);
#endif
}

__device__ __forceinline__ void arrive_if(unsigned long long* mbarrier, bool arrives) {
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               ::"r"(ps::shared_address(mbarrier)), "r"(int(arrives)) : "memory");
#else
  if (arrives) __sim::mbarrier(__sim::ARRIVE, mbarrier, 0);
#endif
}

__device__ __forceinline__ void arrive_expecting(unsigned long long* mbarrier, int bytes) {
#ifdef __CUDA_ARCH__
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(ps::shared_address(mbarrier)), "r"(bytes) : "memory");
#else
  __sim::mbarrier(__sim::ARRIVE, mbarrier, bytes);
#endif
}

// Waits until the phase of this parity is over. At the start, that of parity 1 is.
__device__ __forceinline__ void await_phase(unsigned long long* mbarrier, int parity) {
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(ps::shared_address(mbarrier)), "r"(parity) : "memory");
#else
  __sim::mbarrier(__sim::AWAIT, mbarrier, parity);
#endif
}

// Starts to copy the box at these coordinates, fastest axis first. What lies outside the array arrives as zeros.
template <class... Int>
__device__ __forceinline__ void copy_box(void* to, unsigned long long* mbarrier, const ps::TensorMap* map, Int... at) {
  const int c[5] = {int(at)...};
#ifdef __CUDA_ARCH__
#define PS_COPY_BOX(rank, names) \
  if constexpr (sizeof...(at) == rank) \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes " \
                 "[%0], [%1, {" names "}], [%2];" \
                 ::"r"(ps::shared_address(to)), "l"(map), "r"(ps::shared_address(mbarrier)), \
                   "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory");
  PS_COPY_BOX(2, "%3, %4")
  PS_COPY_BOX(3, "%3, %4, %5")
  PS_COPY_BOX(4, "%3, %4, %5, %6")
  PS_COPY_BOX(5, "%3, %4, %5, %6, %7")
#else
  __sim::copy_box(to, mbarrier, map, c, sizeof...(at));
#endif
}

// A matrix in swizzled rows of 128 bytes. Eight rows take 1024 bytes, and a transposed one has panels of 8192.
// It starts so many halves into its tile, which costs one addition for each further matrix there.
template <bool Transposed> __device__ __forceinline__ unsigned long long describe(const void* tile, int halves) {
  const unsigned leading = Transposed ? 8192 >> 4 : 1, stride = 1024 >> 4, swizzle = 1;
  const unsigned low = ((ps::shared_address(tile) & 0x3ffff) >> 4) + (leading << 16) + halves / 8;
  return low | (unsigned long long)(stride | swizzle << 30) << 32;
}

// Four warps start a 64x16 by 16xN product, which replaces d unless it `adds`. Its factors lie so far into tiles in
// shared memory, but the left one may be in four words instead.
template <int N, bool BFloat, bool TransposedA, bool TransposedB, class A>
__device__ __forceinline__ void wgmma(float* d, const A* a, const void* b, int into_a, int into_b, bool adds) {
  constexpr bool is_held = sizeof(A) == 4;
  unsigned long long left = 0, right = ps::describe<TransposedB>(b, into_b);
  if constexpr (!is_held) left = ps::describe<TransposedA>(a, into_a);
#ifdef __CUDA_ARCH__
#define PS_NAMES_1 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PS_NAMES_2 PS_NAMES_1 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PS_NAMES_3 PS_NAMES_2 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PS_NAMES_4 PS_NAMES_3 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define PS_FIRST_INPUT_1 "%32"
#define PS_FIRST_INPUT_2 "%64"
#define PS_FIRST_INPUT_3 "%96"
#define PS_FIRST_INPUT_4 "%128"
#define PS_SUMS_OF_4(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3])
#define PS_SUMS_OF_16(n) PS_SUMS_OF_4(n), PS_SUMS_OF_4(n + 4), PS_SUMS_OF_4(n + 8), PS_SUMS_OF_4(n + 12)
#define PS_SUMS_1 PS_SUMS_OF_16(0), PS_SUMS_OF_16(16)
#define PS_SUMS_2 PS_SUMS_1, PS_SUMS_OF_16(32), PS_SUMS_OF_16(48)
#define PS_SUMS_3 PS_SUMS_2, PS_SUMS_OF_16(64), PS_SUMS_OF_16(80)
#define PS_SUMS_4 PS_SUMS_3, PS_SUMS_OF_16(96), PS_SUMS_OF_16(112)
#define PS_WGMMA_OF(types, columns, panels, rest, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " PS_FIRST_INPUT_##panels ", 0; " \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types " {" PS_NAMES_##panels "}, " rest "; }" \
               : PS_SUMS_##panels \
               : "r"(int(adds)), __VA_ARGS__, "l"(right), "n"(int(TransposedA)), "n"(int(TransposedB)) : "memory");
#define PS_WGMMA_WITH(columns, ...) \
  if constexpr (N == columns && BFloat) PS_WGMMA_OF("bf16.bf16", columns, __VA_ARGS__) \
  if constexpr (N == columns && !BFloat) PS_WGMMA_OF("f16.f16", columns, __VA_ARGS__)
#define PS_WGMMA(columns, panels, described, held) \
  if constexpr (is_held) { PS_WGMMA_WITH(columns, panels, held, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])) } \
  else { PS_WGMMA_WITH(columns, panels, described, "l"(left)) }
  PS_WGMMA(64, 1, "%33, %34, p, 1, 1, %35, %36", "{%33, %34, %35, %36}, %37, p, 1, 1, %39")
  PS_WGMMA(128, 2, "%65, %66, p, 1, 1, %67, %68", "{%65, %66, %67, %68}, %69, p, 1, 1, %71")
  PS_WGMMA(192, 3, "%97, %98, p, 1, 1, %99, %100", "{%97, %98, %99, %100}, %101, p, 1, 1, %103")
  PS_WGMMA(256, 4, "%129, %130, p, 1, 1, %131, %132", "{%129, %130, %131, %132}, %133, p, 1, 1, %135")
#else
  const __sim::Format format = BFloat ? __sim::BF16 : __sim::F16;
  const void* const words = is_held ? a : nullptr;
  __sim::warpgroup(__sim::GROUP_MULTIPLY,
                   {d, words, nullptr, format, N, TransposedA, TransposedB, left, right, adds});
#endif
}

template <int N, bool TransposedA, bool TransposedB, class A>
__device__ __forceinline__ void wgmma_f16(float* d, const A* a, const ps::Half* b, int into_a, int into_b, bool adds) {
  ps::wgmma<N, false, TransposedA, TransposedB>(d, a, b, into_a, into_b, adds);
}

template <int N, bool TransposedA, bool TransposedB, class A>
__device__ __forceinline__ void wgmma_bf16(float* d, const A* a, const ps::BFloat16* b, int into_a, int into_b,
                                           bool adds) {
  ps::wgmma<N, true, TransposedA, TransposedB>(d, a, b, into_a, into_b, adds);
}

// The compiler may move no use of these N registers across this point.
template <int N, class T> __device__ __forceinline__ void pin(T* d) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int n = 0; n < N; ++n)
    if constexpr (T(0.5) == 0) asm volatile("" : "+r"(d[n]) :: "memory");
    else asm volatile("" : "+f"(d[n]) :: "memory");
#endif
}

// Tells the compiler that the values in these N registers are dead, although the next product names them.
template <int N> __device__ __forceinline__ void discard(float* d) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int n = 0; n < N; ++n) asm volatile("" : "=f"(d[n]) :: "memory");
#else
  for (int n = 0; n < N; ++n) d[n] = ps::bit_cast<float>(~0u);
#endif
}

// Comes between other uses of some registers and wgmma's.
__device__ __forceinline__ void fence_products() {
#ifdef __CUDA_ARCH__
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#else
  __sim::warpgroup(__sim::GROUP_FENCE, {});
#endif
}

__device__ __forceinline__ void commit_products() {
#ifdef __CUDA_ARCH__
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
  __sim::warpgroup(__sim::GROUP_COMMIT, {});
#endif
}

// Waits for all of this warp's groups but the latest N.
template <int N> __device__ __forceinline__ void await_products() {
#ifdef __CUDA_ARCH__
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory");
#else
  __sim::warpgroup(__sim::GROUP_WAIT, {nullptr, nullptr, nullptr, __sim::F16, N});
#endif
}

// The four warps of a group each keep N registers for a thread, and leave the rest to the block's other groups.
template <int N> __device__ __forceinline__ void release_registers() {
#ifdef __CUDA_ARCH__
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
#else
  __sim::warpgroup(__sim::GROUP_REGISTERS, {nullptr, nullptr, nullptr, __sim::F16, N});
#endif
}

// The four warps of a group wait until each of their threads can have N registers.
template <int N> __device__ __forceinline__ void claim_registers() {
#ifdef __CUDA_ARCH__
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
#else
  __sim::warpgroup(__sim::GROUP_REGISTERS, {nullptr, nullptr, nullptr, __sim::F16, N});
#endif
}
