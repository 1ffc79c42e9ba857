// The accumulators of model/arithmetic/accumulators.py, which explains them. Threads exchange one field by field.

// A sum of doubles to twice their precision, and with room above the largest: high * 2^32 + low.
struct Pair {
  double high, low;
  static __device__ __forceinline__ Pair of(double x) {
    const double high = x * 0x1p-32;
    return {high, x - high * 0x1p32};
  }
  static __device__ __forceinline__ Pair add(Pair a, Pair b) {
    const double sum = a.high + b.high, from_b = sum - a.high;
    const double lost = (a.high - (sum - from_b)) + (b.high - from_b);
    return {sum, a.low + (b.low + lost * 0x1p32)};
  }
  static __device__ __forceinline__ double value(Pair a) {
    const double high = a.high * 0x1p32;
    return ps::is_finite(high) && a.low != 0 ? high + a.low : high;
  }
  template <class F> __device__ __forceinline__ Pair each(F change) const { return {change(high), change(low)}; }
};

// A product that cannot overflow, and that knows from which starting values its factors in their order would.
struct Scaled {
  double mantissa;
  long long exponent, peak, trough;
  static constexpr int far = 1 << 28;
  static constexpr long long octave = 1LL << 32, never = far * octave;
  // One step of a product that becomes 0 at 2^least, and infinite at 2^most.
  struct Factor {
    double x;
    int least, most;
    __device__ __forceinline__ operator Scaled() const {
      const Scaled a = of(x);
      if (!is_tame(a.mantissa)) return a;
      const long long own = level(a.mantissa) + a.exponent * octave;
      return {a.mantissa, a.exponent, own - most * octave, ::fabs(x) > 0.5 ? never : own - least * octave - 1};
    }
  };
  static __device__ __forceinline__ long long clamp(long long n, long long low, long long high) {
    return n < low ? low : n > high ? high : n;
  }
  static __device__ __forceinline__ long long level(double x) {
    return (long long)(ps::bit_cast<unsigned long long>(x) << 1 >> 21) - 1023 * octave;
  }
  // Whether the magnitude lies between 2^-256 and 2^256. A mantissa does, unless it is 0, infinite or NaN.
  static __device__ __forceinline__ bool is_tame(double x) {
    return (unsigned long long)(level(x) + 256 * octave) < 512 * octave;
  }
  // The level of a product whose one factor has the level `extreme`.
  static __device__ __forceinline__ long long moved(long long extreme, Scaled by) {
    const long long fraction = extreme & (octave - 1);
    const double mantissa = ps::bit_cast<double>((1023 * octave + fraction) << 20);
    return extreme - fraction + level(mantissa * by.mantissa) + clamp(by.exponent, -9999, 9999) * octave;
  }
  static __device__ __forceinline__ Scaled of(double x) {
    if (is_tame(x) || !ps::is_finite(x)) return {x, 0, -never, never};
    int exponent;
    const double mantissa = ::frexp(x, &exponent);
    return {mantissa, exponent, -never, never};
  }
  static __device__ __forceinline__ Factor bounded(double x, int least, int most) { return {x, least, most}; }
  static __device__ __forceinline__ Factor unbounded(Factor a) { return {a.x, -far, far}; }
  static __device__ __forceinline__ Scaled unbounded(Scaled a) { return {a.mantissa, a.exponent, -never, never}; }
  static __device__ __forceinline__ Scaled multiply(Scaled a, Scaled b) {
    // No later factor brings back a product that is 0, infinite or NaN.
    if (!is_tame(a.mantissa)) return {a.mantissa * b.mantissa, 0, a.peak, a.trough};
    const Scaled product = of(a.mantissa * b.mantissa);
    return {product.mantissa, product.exponent + a.exponent + b.exponent, clamp(moved(b.peak, a), a.peak, a.trough),
            clamp(moved(b.trough, a), a.peak, a.trough)};
  }
  // For a Running.
  template <class Run> static __device__ __forceinline__ auto multiply(Run a, Factor b) -> decltype(a.times(b)) {
    return a.times(b);
  }
  static __device__ __forceinline__ double value(Scaled a) {
    if (a.peak >= 0) return a.mantissa * ps::infinity<double>();
    if (a.trough < 0) return a.mantissa * 0;
    return a.exponent ? ::ldexp(a.mantissa, int(clamp(a.exponent, -9999, 9999))) : a.mantissa;
  }
  template <class F> __device__ __forceinline__ Scaled each(F change) const {
    return {change(mantissa), as_double(change, exponent), as_double(change, peak), as_double(change, trough)};
  }
  template <class F> static __device__ __forceinline__ long long as_double(F change, long long field) {
    return ps::bit_cast<long long>(change(ps::bit_cast<double>(field)));
  }
};

// A Scaled that takes factor after factor. The latest ones are multiplied as plain doubles, while their product
// keeps to a window so narrow that no starting value could both overflow and become 0 in it.
struct Running {
  using Scaled = ps::Scaled;
  Scaled earlier;
  double latest = 1;
  long long peak = -Scaled::never, trough = Scaled::never;
  __device__ __forceinline__ Running(Scaled start = {}) : earlier(start) {}
  __device__ __forceinline__ operator Scaled() const { return Scaled::multiply(earlier, {latest, 0, peak, trough}); }
  __device__ __forceinline__ Running times(Scaled::Factor factor) const {
    Running next = *this;
    next.latest = latest * factor.x;
    const long long level = Scaled::level(next.latest);
    const long long window = Scaled::clamp((factor.most - factor.least) / 2 - 1, 0, 255) * Scaled::octave;
    if (__builtin_expect((unsigned long long)(level + window) >= (unsigned long long)(2 * window), false))
      return Scaled::multiply(Scaled(*this), Scaled(factor));
    const long long spared = (long long)(::fabs(factor.x) > 0.5) << 61;  // A branch would be hard to predict.
    const long long high = level - factor.most * Scaled::octave;
    const long long low = level - factor.least * Scaled::octave - 1 + spared;
    next.peak = high > peak ? high : peak;
    next.trough = low < trough ? low : trough;
    return next;
  }
};
