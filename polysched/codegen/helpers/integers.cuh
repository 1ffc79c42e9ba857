// Integer arithmetic with NumPy's values. Where C leaves overflow undefined, it is done unsigned, and so wraps.

template <bool Wide> struct Integers { using Signed = int; using Unsigned = unsigned; };
template <> struct Integers<true> { using Signed = long long; using Unsigned = unsigned long long; };

// Never narrower than int, or C would promote it back to a signed type.
template <class T> using Unsigned = typename ps::Integers<(sizeof(T) > 4)>::Unsigned;

template <class... T> using Index = typename ps::Integers<((sizeof(T) > 4) || ...)>::Signed;

template <class T> __device__ __forceinline__ T add(T a, T b) { return T(ps::Unsigned<T>(a) + ps::Unsigned<T>(b)); }

template <class T> __device__ __forceinline__ T subtract(T a, T b) {
  return T(ps::Unsigned<T>(a) - ps::Unsigned<T>(b));
}

template <class T> __device__ __forceinline__ T multiply(T a, T b) {
  return T(ps::Unsigned<T>(a) * ps::Unsigned<T>(b));
}

template <class T> __device__ __forceinline__ T negative(T a) { return T(0 - ps::Unsigned<T>(a)); }

template <class T> __device__ __forceinline__ ps::Unsigned<T> magnitude(T a) {
  return a > 0 ? ps::Unsigned<T>(a) : 0 - ps::Unsigned<T>(a);
}

template <class T> __device__ __forceinline__ T absolute(T a) { return T(ps::magnitude(a)); }

// Rounds down, with one unsigned division. Dividing by zero gives zero.
template <class T> __device__ __forceinline__ T quotient(T a, T b) {
  if (b == 0) return 0;
  const ps::Unsigned<T> below = a != 0 && (a > 0) != (b > 0);
  return T(((ps::magnitude(a) - below) / ps::magnitude(b)) ^ (0 - below));
}

// Has the sign of b, and is zero if b is.
template <class T> __device__ __forceinline__ T modulo(T a, T b) {
  return b == 0 ? T(0) : ps::subtract(a, ps::multiply(ps::quotient(a, b), b));
}

// Has the sign of a, and is zero if b is.
template <class T> __device__ __forceinline__ T truncated_modulo(T a, T b) {
  const T rest = b == 0 ? T(0) : T(ps::magnitude(a) % ps::magnitude(b));
  return a > 0 ? rest : ps::negative(rest);
}

template <class A, class B> __device__ __forceinline__ ps::Index<A, B> floor_div(A a, B b) {
  return ps::quotient<ps::Index<A, B>>(a, b);
}

template <class A, class B> __device__ __forceinline__ ps::Index<A, B> floor_mod(A a, B b) {
  return ps::modulo<ps::Index<A, B>>(a, b);
}

template <class A, class... B> __device__ __forceinline__ ps::Index<A, B...> min(A first, B... rest) {
  ps::Index<A, B...> least = first;
  return ((least = ps::smaller<decltype(least)>(least, rest)), ...);
}

template <class A, class... B> __device__ __forceinline__ ps::Index<A, B...> max(A first, B... rest) {
  ps::Index<A, B...> greatest = first;
  return ((greatest = ps::larger<decltype(greatest)>(greatest, rest)), ...);
}

template <class T> __device__ __forceinline__ T smaller(T a, T b) { return a < b ? a : b; }

template <class T> __device__ __forceinline__ T larger(T a, T b) { return a > b ? a : b; }

// The sign of a - b. C would compare them as unsigned.
__device__ __forceinline__ int compare(long long a, unsigned long long b) {
  return a < 0 || (unsigned long long)a < b ? -1 : (unsigned long long)a > b;
}

// A count that is negative or past the width shifts every bit out.
template <class T> __device__ __forceinline__ T left_shift(T a, T count) {
  return ps::Unsigned<T>(count) < 8 * sizeof(T) ? T(ps::Unsigned<T>(a) << count) : T(0);
}

// A count that is negative or past the width leaves only the sign.
template <class T> __device__ __forceinline__ T right_shift(T a, T count) {
  return ps::Unsigned<T>(count) < 8 * sizeof(T) ? T(a >> count) : T(a >> (8 * sizeof(T) - 1) >> 1);
}

template <class T> __device__ __forceinline__ unsigned char bitwise_count(T a) {
#ifdef __CUDA_ARCH__
  return sizeof(T) > 4 ? __popcll(ps::magnitude(a)) : __popc(unsigned(ps::magnitude(a)));
#else
  return __builtin_popcountll(ps::magnitude(a));
#endif
}

template <class T> __device__ __forceinline__ T gcd(T a, T b) {
  auto x = ps::magnitude(a), y = ps::magnitude(b);
  while (y != 0) {
    const auto rest = x % y;
    x = y;
    y = rest;
  }
  return T(x);
}

template <class T> __device__ __forceinline__ T lcm(T a, T b) {
  const auto divisor = ps::gcd(ps::magnitude(a), ps::magnitude(b));
  return divisor == 0 ? T(0) : T(ps::magnitude(a) / divisor * ps::magnitude(b));
}

// NumPy refuses a negative exponent, so the caller has checked for one.
template <class T> __device__ __forceinline__ T integer_power(T base, T exponent) {
  T result = 1;
  for (; exponent > 0; exponent >>= 1, base = ps::multiply(base, base))
    if (exponent & 1) result = ps::multiply(result, base);
  return result;
}

// Truncates. Values out of range, which C leaves undefined, come out as NumPy's do on x86-64.
template <class T, class F> __device__ __forceinline__ T to_integer(F x) {
  if constexpr (sizeof(T) < 4 || (sizeof(T) == 4 && T(-1) < T(1))) {
    return T(ps::fabs(x) < F(0x1p31) ? int(x) : -0x7fffffff - 1);
  } else {
    if (T(-1) > T(1) && x >= F(0x1p63)) return x < F(0x1p64) ? T((unsigned long long)x) : T(0);
    return T(ps::fabs(x) < F(0x1p63) ? (long long)x : -0x7fffffffffffffffLL - 1);
  }
}
