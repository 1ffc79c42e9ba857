// A complex number in memory. Its arithmetic is spelled out on the parts, by codegen/c/complex_parts.py.

template <class T> struct Complex {
  alignas(sizeof(T) == 4 ? 8 : 16) T real;
  T imag;
};

// One that is aligned only as its parts are, and so is loaded and stored in two accesses.
template <class T> struct HalfAligned {
  T real, imag;
  __device__ __forceinline__ operator ps::Complex<T>() const { return {real, imag}; }
  __device__ __forceinline__ void operator=(ps::Complex<T> z) { real = z.real, imag = z.imag; }
};

// A buffer of the host's, with the parts apart, so that a vector of sums needs no shuffle from one term to the next.
template <class T, int N> struct Planar {
  T real[N], imag[N];
  __forceinline__ ps::Complex<T> operator[](long long n) const { return {real[n], imag[n]}; }
  __forceinline__ void set(long long n, ps::Complex<T> z) { real[n] = z.real, imag[n] = z.imag; }
};
