// Floating-point operations that C lacks, or defines otherwise than NumPy. T is float or double.

template <class To, class From> __device__ __forceinline__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  ps::copy_bytes<sizeof(To)>(&to, &from);
  return to;
}

// A product that fuses with no addition, whatever the compiler's options.
template <class T> __device__ __forceinline__ T times(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return __fmul_rn(a, b);
  else return __dmul_rn(a, b);
#elif defined(__PS_HOST) && defined(__FP_FAST_FMA)
  if constexpr (sizeof(T) == 4) return ::fmaf(a, b, -0.0f);  // Adding -0 changes no value.
  else return ::fma(a, b, -0.0);
#else
  return a * b;
#endif
}

// a * b + c, rounded once. The host's own code rounds twice on a processor that would have to emulate that.
template <class T> __device__ __forceinline__ T fma(T a, T b, T c) {
#if defined(__PS_HOST) && !defined(__FP_FAST_FMA)
  return a * b + c;
#else
  if constexpr (sizeof(T) == 4) return ::fmaf(a, b, c);
  else return ::fma(a, b, c);
#endif
}

template <class T> __device__ __forceinline__ T infinity() { return ps::bit_cast<float>(0x7f800000); }

template <class T> __device__ __forceinline__ bool is_nan(T x) { return x != x; }

template <class T> __device__ __forceinline__ bool is_inf(T x) { return ps::fabs(x) == ps::infinity<T>(); }

template <class T> __device__ __forceinline__ bool is_finite(T x) { return ps::fabs(x) < ps::infinity<T>(); }

__device__ __forceinline__ bool sign_bit(float x) { return ps::bit_cast<int>(x) < 0; }
__device__ __forceinline__ bool sign_bit(double x) { return ps::bit_cast<long long>(x) < 0; }

// For integers too.
template <class T> __device__ __forceinline__ T sign(T x) { return x > 0 ? T(1) : x == 0 ? T(0) : x == x ? T(-1) : x; }

// NaN if either is.
__device__ __forceinline__ float maximum(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a || (a == b && ps::sign_bit(b)) ? a : b;
#endif
}
__device__ __forceinline__ double maximum(double a, double b) { return a > b || a != a ? a : b; }

// NaN if either is.
__device__ __forceinline__ float minimum(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a || (a == b && ps::sign_bit(a)) ? a : b;
#endif
}
__device__ __forceinline__ double minimum(double a, double b) { return a < b || a != a ? a : b; }

// Has the sign of b.
template <class T> __device__ __forceinline__ T remainder(T a, T b) {
  const T rest = ps::fmod(a, b);
  return rest == 0 ? ps::copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// Agrees with the exact remainder, which floor(a / b) does not: 1 // 0.1 is 9.
template <class T> __device__ __forceinline__ T floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = ps::fmod(a, b);
  const T nearly = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0)), whole = ps::floor(nearly);
  return nearly == 0 ? ps::copysign(T(0), a / b) : nearly - whole > T(0.5) ? whole + 1 : whole;
}

template <class T> __device__ __forceinline__ T heaviside(T x, T at_zero) {
  return x > 0 ? 1 : x < 0 ? 0 : x == 0 ? at_zero : x;
}

// CUDA's may be a unit too large, which for the largest double is infinite, even beside an operand that adds nothing.
__device__ __forceinline__ float hypot(float a, float b) { return ::hypotf(a, b); }
__device__ __forceinline__ double hypot(double a, double b) {
#ifdef __CUDA_ARCH__
  const double larger = ::fmax(::fabs(a), ::fabs(b)), smaller = ::fmin(::fabs(a), ::fabs(b));
  if (smaller < larger * 0x1p-27) return larger;
#endif
  return ::hypot(a, b);
}

// The vector forms and CUDA's may miss a whole number by a unit in the last place, which `floor` would show.
template <class T> __device__ __forceinline__ T whole_log10(T x) {
  const T found = ps::log10(x), whole = ps::rint(found), unit = sizeof(T) == 4 ? 0x1p-23 : 0x1p-52;
  return ps::fabs(found - whole) <= ps::fabs(whole) * unit ? whole : found;
}

// The same.
template <class T> __device__ __forceinline__ T whole_cbrt(T x) {
  const T found = ps::cbrt(x), whole = ps::rint(found);
  return whole * whole * whole == x ? whole : found;
}

// Equal operands are apart from the rest, since two infinities have no difference.
template <class T> __device__ __forceinline__ T logaddexp(T a, T b) {
  return a == b ? a + T(0.6931471805599453) : (a > b ? a : b) + ps::log1p(ps::exp(-ps::fabs(a - b)));
}

template <class T> __device__ __forceinline__ T logaddexp2(T a, T b) {
  return a == b ? a + 1 : (a > b ? a : b) + ps::times(T(1.4426950408889634), ps::log1p(ps::exp2(-ps::fabs(a - b))));
}

template <class T> __device__ __forceinline__ T spacing(T x) {
  return ps::nextafter(x, x < 0 ? -ps::infinity<T>() : ps::infinity<T>()) - x;
}

template <class T> __device__ __forceinline__ T modf_fraction(T x) {
  return ps::copysign(ps::is_inf(x) ? T(0) : x - ps::trunc(x), x);
}

template <class T> __device__ __forceinline__ T frexp_mantissa(T x) {
  int exponent;
  return ps::frexp(x, &exponent);
}

template <class T> __device__ __forceinline__ int frexp_exponent(T x) {
  int exponent;
  ps::frexp(x, &exponent);
  return ps::is_finite(x) ? exponent : 0;
}

// Any exponent past these bounds overflows or underflows.
__device__ __forceinline__ int clamp_exponent(long long n) { return n < -9999 ? -9999 : n > 9999 ? 9999 : int(n); }
