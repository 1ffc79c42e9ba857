// float16 and bfloat16. A GPU adds and multiplies them as they are. All else is done in float, and rounded.

struct Half { unsigned short bits; };

struct BFloat16 { unsigned short bits; };

__device__ __forceinline__ float from_half(ps::Half h) {
  float x;
#ifdef __CUDA_ARCH__
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h.bits));
#else
  const unsigned rest = h.bits & 0x7fff;
  x = rest < 0x400 ? rest * 0x1p-24f : ps::bit_cast<float>((rest << 13) + (rest < 0x7c00 ? 0x38000000 : 0x70000000));
  if (h.bits >> 15) x = -x;
#endif
  return x;
}

__device__ __forceinline__ ps::Half to_half(float x) {
  ps::Half h;
#ifdef __CUDA_ARCH__
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(x));
#else
  const unsigned bits = ps::bit_cast<unsigned>(x), rest = bits & 0x7fffffff;
  // Floats from 0.5 up are as far apart as subnormal halves, so the sum does the rounding. No branch, for vectors' sake.
  const unsigned tiny = ps::bit_cast<unsigned>(ps::bit_cast<float>(rest) + 0.5f);
  const unsigned finite = rest < 0x38800000 ? tiny : (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
  h.bits = (rest > 0x7f800000 ? 0x7e00 : rest >= 0x47800000 ? 0x7c00 : finite) | (bits >> 16 & 0x8000);
#endif
  return h;
}

__device__ __forceinline__ float from_bfloat16(ps::BFloat16 h) { return ps::bit_cast<float>(unsigned(h.bits) << 16); }

__device__ __forceinline__ ps::BFloat16 to_bfloat16(float x) {
  ps::BFloat16 h;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h.bits) : "f"(x));
#else
  const unsigned bits = ps::bit_cast<unsigned>(x);
  h.bits = x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return h;
}

__device__ __forceinline__ float round_to_half(float x) {
#ifdef __CUDA_ARCH__
  return ps::from_half(ps::to_half(x));
#else
  // Floats near 1.5 * 2^13 x are as far apart as halves near x, so a sum with one does the rounding.
  const int bits = ps::bit_cast<int>(x), exponent = bits & 0x7f800000;
  const float large = ps::bit_cast<float>(unsigned(exponent < 0x38800000 ? 0x38800000 : exponent) + 0x06c00000);
  const float rounded = ::fabsf(x) >= 65520.0f ? ps::infinity<float>() : x + large - large;
  return ps::bit_cast<float>(ps::bit_cast<unsigned>(rounded) | (bits & 0x80000000));
#endif
}

__device__ __forceinline__ float round_to_bfloat16(float x) {
#ifdef __CUDA_ARCH__
  return ps::from_bfloat16(ps::to_bfloat16(x));
#else
  const unsigned bits = ps::bit_cast<unsigned>(x);
  return x != x ? x : ps::bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
#endif
}

// The assembler pairs these into packed instructions.
__device__ __forceinline__ ps::Half half_add(ps::Half a, ps::Half b) {
#ifdef __CUDA_ARCH__
  asm("add.rn.f16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
#else
  return ps::to_half(ps::from_half(a) + ps::from_half(b));
#endif
}
__device__ __forceinline__ ps::BFloat16 half_add(ps::BFloat16 a, ps::BFloat16 b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm("add.rn.bf16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16 %0, %0, %2, %1;" : "+h"(a.bits) : "h"(b.bits), "h"((unsigned short)0x3f80));  // a * 1 + b
  return a;
#else
  return ps::to_bfloat16(ps::from_bfloat16(a) + ps::from_bfloat16(b));
#endif
}

__device__ __forceinline__ ps::Half half_subtract(ps::Half a, ps::Half b) {
#ifdef __CUDA_ARCH__
  asm("sub.rn.f16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
#else
  return ps::to_half(ps::from_half(a) - ps::from_half(b));
#endif
}
__device__ __forceinline__ ps::BFloat16 half_subtract(ps::BFloat16 a, ps::BFloat16 b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm("sub.rn.bf16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16 %0, %1, %2, %0;" : "+h"(a.bits) : "h"(b.bits), "h"((unsigned short)0xbf80));  // b * -1 + a
  return a;
#else
  return ps::to_bfloat16(ps::from_bfloat16(a) - ps::from_bfloat16(b));
#endif
}

__device__ __forceinline__ ps::Half half_multiply(ps::Half a, ps::Half b) {
#ifdef __CUDA_ARCH__
  asm("mul.rn.f16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
#else
  return ps::to_half(ps::from_half(a) * ps::from_half(b));
#endif
}
__device__ __forceinline__ ps::BFloat16 half_multiply(ps::BFloat16 a, ps::BFloat16 b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16 %0, %0, %1, %2;" : "+h"(a.bits) : "h"(b.bits), "h"((unsigned short)0x8000));  // a * b + -0
  return a;
#else
  return ps::to_bfloat16(ps::from_bfloat16(a) * ps::from_bfloat16(b));
#endif
}

// A quotient of halves is a tie between two halves, or further from one than this float32 can be wrong by.
// Unlike a true division it has no branch, and the lanes that share a divisor share its reciprocal.
__device__ __forceinline__ ps::Half half_divide(ps::Half a, ps::Half b) {
  const float x = ps::from_half(a), y = ps::from_half(b);
#ifdef __CUDA_ARCH__
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(y));
  const float rough = x * reciprocal, refined = ::fmaf(::fmaf(-y, rough, x), reciprocal, rough);
  return ps::to_half(::fabsf(refined) > 0 ? refined : rough);  // Zeros and infinities are exact as they are.
#else
  return ps::to_half(x / y);
#endif
}

// Truncates, and sets the last bit if anything was lost. Rounding that to a half is the same as rounding x.
__device__ __forceinline__ float round_to_odd(double x) {
  const float nearest = float(x);
  if (nearest == x || x != x) return nearest;
  return ps::bit_cast<float>((ps::bit_cast<unsigned>(nearest) - (::fabsf(nearest) > ::fabs(x))) | 1);
}

// The same, from 64 bits of an integer to the 53 of a double.
template <class T> __device__ __forceinline__ double integer_to_odd(T n) {
  return double(ps::magnitude(n) >> 53 && (n & 0x7ff) ? (n & ~T(0x7ff)) | 0x800 : n);
}

// The neighbour of h, whose value is x, on the side of y.
template <class H> __device__ __forceinline__ H next_half(H h, float x, float y) {
  if (x != x || y != y) h.bits = 0x7fff;
  else if (x == 0) h.bits = ps::sign_bit(y) << 15 | (y != 0);
  else if (x != y) h.bits += (x < y) == (x > 0) ? 1 : -1;
  return h;
}

__device__ __forceinline__ float nextafter_half(float x, float y) {
  return ps::from_half(ps::next_half(ps::to_half(x), x, y));
}

__device__ __forceinline__ float nextafter_bfloat16(float x, float y) {
  return ps::from_bfloat16(ps::next_half(ps::to_bfloat16(x), x, y));
}

// For float16 alone, NumPy measures upward and not away from zero.
__device__ __forceinline__ float spacing_half(float x) {
  return ps::is_finite(x) ? ps::nextafter_half(x, ps::infinity<float>()) - x : x - x;
}

__device__ __forceinline__ float spacing_bfloat16(float x) {
  return ps::nextafter_bfloat16(x, ::copysignf(ps::infinity<float>(), x)) - x;
}

// Relative error 2^-11: half precision's own.
__device__ __forceinline__ float quick_tanh(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return ::tanhf(x);
#endif
}

// Two units in a float's last place: far below half precision's own error.
__device__ __forceinline__ float quick_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return ::exp2f(x);
#endif
}

__device__ __forceinline__ float quick_exp(float x) { return ps::quick_exp2(x * 1.442695f); }

// The same in two instructions, with 0 for what would be subnormal.
__device__ __forceinline__ float rough_exp(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695f));
  return x;
#else
  return ::expf(x);
#endif
}
