// The kernels' helpers, on the host. An array may have any name, so no header that declares one is included.
#include <features.h>

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll

// From 2.35 on, glibc has these functions on whole vectors too.
#if defined(__x86_64__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
#define __PS_WIDE __attribute__((const, simd("notinbranch")))
#else
#define __PS_WIDE
#endif
#define __PS_ONE(name, how) how double name(double) noexcept; how float name##f(float) noexcept;
#define __PS_TWO(name, how) how double name(double, double) noexcept; how float name##f(float, float) noexcept;

extern "C" {
__PS_ONE(exp, __PS_WIDE) __PS_ONE(exp2, __PS_WIDE) __PS_ONE(log, __PS_WIDE) __PS_ONE(log1p,)
__PS_ONE(sin, __PS_WIDE) __PS_ONE(cos, __PS_WIDE) __PS_ONE(tanh, __PS_WIDE) __PS_ONE(erf, __PS_WIDE)
__PS_ONE(acos,) __PS_ONE(acosh,) __PS_ONE(asin,) __PS_ONE(asinh,) __PS_ONE(atan,) __PS_ONE(atanh,) __PS_ONE(cbrt,)
__PS_ONE(ceil,) __PS_ONE(cosh,) __PS_ONE(erfc,) __PS_ONE(expm1,) __PS_ONE(fabs,) __PS_ONE(floor,) __PS_ONE(log10,)
__PS_ONE(log2,) __PS_ONE(rint,) __PS_ONE(sinh,) __PS_ONE(sqrt,) __PS_ONE(tan,) __PS_ONE(trunc,)
__PS_TWO(atan2,) __PS_TWO(copysign,) __PS_TWO(fmax,) __PS_TWO(fmin,) __PS_TWO(fmod,) __PS_TWO(hypot,)
__PS_TWO(nextafter,) __PS_TWO(pow,)
double frexp(double, int*) noexcept;
float frexpf(float, int*) noexcept;
double ldexp(double, int) noexcept;
float ldexpf(float, int) noexcept;
}

namespace ps {
// A temporary that lives for one iteration, and may be too large for a thread's stack.
template <class T> struct Scratch {
  T* const data;
  explicit Scratch(long long count) : data((T*)__builtin_malloc((count > 0 ? count : 1) * sizeof(T))) {}
  ~Scratch() { __builtin_free(data); }
};
}  // namespace ps

