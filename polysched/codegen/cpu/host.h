// The kernels' helpers, on the host. An array may have any name, so no header that declares one is included.
#include <features.h>

#define __PS_HOST
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll

// From 2.35 on, glibc has these functions on whole vectors too.
#if defined(__x86_64__) && defined(__AVX2__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
#define __PS_HAS_VECTOR_LIBRARY
#define __PS_WIDE __attribute__((const, simd("notinbranch")))
#else
#define __PS_WIDE
#endif
#define __PS_ONE(name, how) how double name(double) noexcept; how float name##f(float) noexcept;
#define __PS_TWO(name, how) how double name(double, double) noexcept; how float name##f(float, float) noexcept;
#define __PS_ONES(a, b, c, how) __PS_ONE(a, how) __PS_ONE(b, how) __PS_ONE(c, how)

extern "C" {
__PS_ONES(exp, exp2, expm1, __PS_WIDE) __PS_ONES(log, log2, log10, __PS_WIDE) __PS_ONES(erf, erfc, cbrt, __PS_WIDE)
__PS_ONES(sin, cos, tan, __PS_WIDE) __PS_ONES(asin, acos, atan, __PS_WIDE) __PS_ONE(log1p, __PS_WIDE)
__PS_ONES(sinh, cosh, tanh, __PS_WIDE) __PS_ONES(asinh, acosh, atanh, __PS_WIDE)
__PS_TWO(atan2, __PS_WIDE) __PS_TWO(hypot, __PS_WIDE) __PS_TWO(pow, __PS_WIDE)
__PS_ONES(ceil, floor, trunc,) __PS_ONES(fabs, rint, sqrt,)
__PS_TWO(copysign,) __PS_TWO(fmax,) __PS_TWO(fmin,) __PS_TWO(fmod,) __PS_TWO(nextafter,)
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
double frexp(double, int*) noexcept;
float frexpf(float, int*) noexcept;
double ldexp(double, int) noexcept;
float ldexpf(float, int) noexcept;
}

namespace ps {
// A temporary that lives for one iteration, and may be too large for a thread's stack.
template <class T> struct Scratch {
  void* const block;
  T* const data = (T*)(((unsigned long long)block + 63) & ~63ULL);  // At the start of a cache line, or null.
  explicit Scratch(long long count) : block(__builtin_malloc((count > 0 ? count : 0) * sizeof(T) + 64)) {}
  ~Scratch() { __builtin_free(block); }
};

// See masks.py. Only AVX-512 has the masked loads that go wrong.
__forceinline__ long long hidden_zero() {
  long long zero = 0;
#if defined(__AVX512VL__)
  asm("" : "+r"(zero));
#endif
  return zero;
}

// The rows need not exist.
template <int Bytes, int Rows, class T> __forceinline__ void prefetch(const T* array, long long first, long long stride) {
  for (int row = 0; row < Rows; ++row) {
    const unsigned long long start = (unsigned long long)array + (first + row * stride) * sizeof(T);
    for (int offset = 0; offset < Bytes; offset += 64) __builtin_prefetch((const void*)(start + offset));
  }
}
}  // namespace ps

