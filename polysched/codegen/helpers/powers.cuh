// Powers with a constant exponent, from products, roots and quotients. Each of those is correctly rounded, so every
// target gives the same bits. No value on the way leaves the range unless the result does. T is float or double.

// x ** N. A quotient's error grows with each product that follows it, so for a large N it is taken halfway.
template <int N, class T> __device__ __forceinline__ T power(T x) {
  if constexpr (N < -4) return ps::times(1 / ps::power<-N / 2>(x), 1 / ps::power<(1 - N) / 2>(x));
  else if constexpr (N < 0) return ps::power<-N>(1 / x);
  else if constexpr (N == 0) return 1;
  else if constexpr (N == 1) return x;
  else if constexpr (N % 2) return ps::times(ps::power<N - 1>(x), x);
  else return ps::power<N / 2>(ps::times(x, x));
}

// 1 / sqrt(x), with both roundings. A GPU corrects each of its two estimates by the remainder, and so needs no branch.
// That remainder would underflow for an x below 2 ** -100, which is scaled first, unless its result does not matter.
template <bool Tiny = true, class T> __device__ __forceinline__ T inverse_root(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    const bool is_scaled = Tiny && x < 0x1p-100f;
    if (is_scaled) x = __fmul_rn(x, 0x1p64f);
    float estimate, inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
    float root = __fmul_rn(x, estimate);
    root = ::fmaf(::fmaf(-root, root, x), __fmul_rn(estimate, 0.5f), root);
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(root));
    inverse = ::fmaf(::fmaf(-root, inverse, 1.0f), inverse, inverse);
    if (is_scaled) inverse = __fmul_rn(inverse, 0x1p32f);
    return root == root ? inverse : estimate;  // The estimate is exact for zeros and infinities.
  }
#endif
  return 1 / ps::sqrt(x);
}

// x ** (N / 2) for an odd N, and an x that is neither negative nor -0. A Quick one keeps the GPU's estimate of the root.
template <int N, bool Quick = false, class T> __device__ __forceinline__ T root_power(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (Quick && sizeof(T) == 4 && (N == -3 || N == -5)) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return ps::power<-N>(x);
  }
#endif
  if constexpr (N > 0) return ps::times(ps::power<N / 2>(x), ps::sqrt(x));
  else if constexpr (N >= -5) return ps::power<-N>(ps::inverse_root<N == -1>(x));
  else return ps::power<N / 2>(x) / ps::sqrt(x);
}

// The same for any x. As in C's pow, -0 and -inf count as 0 and inf.
template <int N, bool Quick = false, class T> __device__ __forceinline__ T signed_root_power(T x) {
  const T result = ps::root_power<N, Quick>(ps::fabs(x));
  return x < 0 && x > -ps::infinity<T>() ? ps::bit_cast<float>(0x7fffffff) : result;
}
