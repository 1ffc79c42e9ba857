// Python's integers in 128 bits, as two words. See model/arithmetic/wide.py. A GPU has no such type without a compiler option.

struct Wide { long long high, low; bool fits; };

struct Magnitude { unsigned long long high, low; };

__device__ __forceinline__ ps::Magnitude wide_negated(ps::Magnitude a) { return {0 - a.high - (a.low != 0), 0 - a.low}; }

__device__ __forceinline__ ps::Magnitude wide_magnitude(long long high, long long low) {
  const ps::Magnitude bits = {(unsigned long long)high, (unsigned long long)low};
  return high < 0 ? ps::wide_negated(bits) : bits;
}

__device__ __forceinline__ ps::Wide wide_signed(ps::Magnitude a, bool negative, bool fits) {
  const ps::Magnitude bits = negative ? ps::wide_negated(a) : a;
  const bool keeps_sign = ((long long)bits.high < 0) == negative || (a.high | a.low) == 0;
  return {(long long)bits.high, (long long)bits.low, fits && keeps_sign};
}

__device__ __forceinline__ bool wide_below(ps::Magnitude a, ps::Magnitude b) {
  return a.high < b.high || (a.high == b.high && a.low < b.low);
}

__device__ __forceinline__ ps::Magnitude wide_less(ps::Magnitude a, ps::Magnitude b) {
  return {a.high - b.high - (a.low < b.low), a.low - b.low};
}

// The count is from 0 to 127.
__device__ __forceinline__ ps::Magnitude wide_up(ps::Magnitude a, int count) {
  if (count >= 64) return {a.low << (count - 64), 0};
  return {a.high << count | a.low >> 1 >> (63 - count), a.low << count};
}

__device__ __forceinline__ int wide_length(ps::Magnitude a) {
  const unsigned long long top = a.high ? a.high : a.low;
#ifdef __CUDA_ARCH__
  return (a.high ? 128 : 64) - __clzll(top);
#else
  return top ? (a.high ? 128 : 64) - __builtin_clzll(top) : 0;
#endif
}

__device__ __forceinline__ ps::Wide wide_add(long long ah, long long al, long long bh, long long bl) {
  const unsigned long long low = (unsigned long long)al + bl;
  const long long high = (unsigned long long)ah + bh + (low < (unsigned long long)al);
  return {high, (long long)low, ((ah ^ high) & (bh ^ high)) >= 0};
}

__device__ __forceinline__ ps::Wide wide_subtract(long long ah, long long al, long long bh, long long bl) {
  const unsigned long long low = (unsigned long long)al - bl;
  const long long high = (unsigned long long)ah - bh - ((unsigned long long)al < (unsigned long long)bl);
  return {high, (long long)low, ((ah ^ bh) & (ah ^ high)) >= 0};
}

__device__ __forceinline__ unsigned long long upper_product(unsigned long long a, unsigned long long b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return (unsigned __int128)a * b >> 64;
#endif
}

// By halves on the host, whose lanes have no such instruction.
__device__ __forceinline__ long long signed_upper_product(long long a, long long b) {
#ifdef __CUDA_ARCH__
  return __mul64hi(a, b);
#else
  const long long a0 = a & 0xffffffff, a1 = a >> 32, b0 = b & 0xffffffff, b1 = b >> 32;
  const long long cross = a1 * b0 + (long long)((unsigned long long)a0 * b0 >> 32);
  return a1 * b1 + (cross >> 32) + ((a0 * b1 + (cross & 0xffffffff)) >> 32);
#endif
}

__device__ __forceinline__ ps::Wide wide_multiply(long long ah, long long al, long long bh, long long bl) {
  if (ah == al >> 63 && bh == bl >> 63) {
    return {ps::signed_upper_product(al, bl), (long long)((unsigned long long)al * bl), true};
  }
  const ps::Magnitude a = ps::wide_magnitude(ah, al), b = ps::wide_magnitude(bh, bl);
  // If it fits, only one factor has a high word.
  const unsigned long long large = a.high | b.high, small = a.high ? b.low : a.low;
  const unsigned long long cross = large * small, high = ps::upper_product(a.low, b.low) + cross;
  const bool fits = !(a.high && b.high) && ps::upper_product(large, small) == 0 && high >= cross;
  return ps::wide_signed({high, a.low * b.low}, (ah ^ bh) < 0, fits);
}

// Returns the quotient, and leaves the remainder in a. b is not zero.
__device__ __forceinline__ ps::Magnitude wide_long_division(ps::Magnitude& a, ps::Magnitude b) {
  ps::Magnitude quotient = {0, 0};
  if ((a.high | b.high) == 0) {
    quotient.low = a.low / b.low;
    a.low -= quotient.low * b.low;
    return quotient;
  }
#ifdef __CUDA_ARCH__
  for (int count = ps::wide_length(a) - ps::wide_length(b); count >= 0; --count) {
    const ps::Magnitude multiple = ps::wide_up(b, count);
    const bool goes = !ps::wide_below(a, multiple);
    if (goes) a = ps::wide_less(a, multiple);
    quotient = ps::wide_up(quotient, 1);
    quotient.low |= goes;
  }
  return quotient;
#else
  const auto x = (unsigned __int128)a.high << 64 | a.low, y = (unsigned __int128)b.high << 64 | b.low;
  const auto whole = x / y, rest = x - whole * y;
  a = {(unsigned long long)(rest >> 64), (unsigned long long)rest};
  return {(unsigned long long)(whole >> 64), (unsigned long long)whole};
#endif
}

__device__ __forceinline__ ps::Wide wide_floor_divide(long long ah, long long al, long long bh, long long bl) {
  if ((bh | bl) == 0) return {0, 0, true};
  ps::Magnitude rest = ps::wide_magnitude(ah, al);
  const ps::Magnitude whole = ps::wide_long_division(rest, ps::wide_magnitude(bh, bl));
  const bool negative = (ah ^ bh) < 0;
  if (negative && (rest.high | rest.low)) return {(long long)~whole.high, (long long)~whole.low, true};
  return ps::wide_signed(whole, negative, true);
}

__device__ __forceinline__ ps::Wide wide_remainder(long long ah, long long al, long long bh, long long bl) {
  if ((bh | bl) == 0) return {0, 0, true};
  const ps::Magnitude divisor = ps::wide_magnitude(bh, bl);
  ps::Magnitude rest = ps::wide_magnitude(ah, al);
  ps::wide_long_division(rest, divisor);
  if ((ah ^ bh) < 0 && (rest.high | rest.low)) rest = ps::wide_less(divisor, rest);
  return ps::wide_signed(rest, bh < 0, true);
}

// A shift's count, from 0 to 128.
__device__ __forceinline__ int wide_count(long long high, long long low) {
  return high < 0 ? 0 : high > 0 || (unsigned long long)low > 128 ? 128 : int(low);
}

__device__ __forceinline__ ps::Wide wide_left_shift(long long ah, long long al, long long bh, long long bl) {
  const int count = ps::wide_count(bh, bl);
  if (count == 128) return {0, 0, (ah | al) == 0};
  const ps::Magnitude a = ps::wide_magnitude(ah, al);
  return ps::wide_signed(ps::wide_up(a, count), ah < 0, ps::wide_length(a) + count <= 128);
}

__device__ __forceinline__ ps::Wide wide_right_shift(long long ah, long long al, long long bh, long long bl) {
  const int count = ps::wide_count(bh, bl);
  if (count >= 64) return {ah >> 63, ah >> (count < 128 ? count - 64 : 63), true};
  const unsigned long long low = (unsigned long long)al >> count | (unsigned long long)ah << 1 << (63 - count);
  return {ah >> count, (long long)low, true};
}

__device__ __forceinline__ ps::Wide wide_power(long long ah, long long al, long long bh, long long bl) {
  // From 128 on, only the parity of the exponent matters: to -1, since any larger base overflows.
  int exponent = ps::wide_count(bh, bl);
  if (exponent == 128) exponent += int(bl & 1);
  ps::Wide result = {0, 1, true}, square = {ah, al, true};
  for (bool fits = true; exponent; exponent >>= 1) {
    if (exponent & 1) {
      const bool so_far = result.fits && fits;
      result = ps::wide_multiply(result.high, result.low, square.high, square.low);
      result.fits &= so_far;
    }
    square = ps::wide_multiply(square.high, square.low, square.high, square.low);
    fits &= square.fits;
  }
  return result;
}

// The leading 64 bits, with the last one set if any that follows is: they round as the whole number does.
__device__ __forceinline__ double wide_to_float(long long high, long long low) {
  if (high == low >> 63) return double(low);
  const ps::Magnitude a = ps::wide_magnitude(high, low);
  const int length = ps::wide_length(a);
  const ps::Magnitude leading = ps::wide_up(a, 128 - length);
  const double rounded = ::ldexp(double(leading.high | (leading.low != 0)), length - 64);
  return high < 0 ? -rounded : rounded;
}

// The sign of the integer less its nearest double, which keeps 53 bits and takes the even one of two.
__device__ __forceinline__ double wide_excess(long long high, long long low) {
  const ps::Magnitude a = ps::wide_magnitude(high, low);
  const int length = ps::wide_length(a);
  if (length <= 53) return 0;
  const ps::Magnitude from_last = ps::wide_up(a, 180 - length), dropped = ps::wide_up(from_last, 1);
  if ((dropped.high | dropped.low) == 0) return 0;
  const ps::Magnitude half = {1ULL << 63, 0};
  const bool grows = from_last.high >> 63 ? !ps::wide_below(dropped, half) : ps::wide_below(half, dropped);
  return grows == (high < 0) ? 1 : -1;
}

struct Doubles { double leading, rest; };

// Their sum is right to 104 bits. Each of the three pieces is exact, and so is what each addition leaves out.
__device__ __forceinline__ ps::Doubles wide_as_doubles(ps::Magnitude a) {
  const double top = double((long long)(a.high >> 20)) * 0x1p84;
  const double middle = double((long long)((a.high & 0xfffff) << 22 | a.low >> 42)) * 0x1p42;
  const double bottom = double((long long)(a.low << 22 >> 22));
  const double upper = a.high ? top + middle : middle, sum = upper + bottom, rest = bottom - (sum - upper);
  return {sum, a.high ? rest + (middle - (upper - top)) : rest};
}

// a times a power of two, modulo 2**128.
__device__ __forceinline__ ps::Magnitude wide_scaled(ps::Magnitude a, long long count) {
  const unsigned long long low = a.low << (count & 63), high = a.high << (count & 63) | a.low >> 1 >> (~count & 63);
  return {count < 64 ? high : count < 128 ? low : 0, count < 64 ? low : 0};
}

// An estimate to 100 bits leaves one double, or two if the quotient is next to their midpoint. Then a is so near to b
// times the midpoint that the low bits of the difference tell its sign. Nothing branches, so lanes can run it.
__device__ __forceinline__ double wide_quotient(ps::Magnitude a, ps::Magnitude b) {
  const ps::Doubles x = ps::wide_as_doubles(a), y = ps::wide_as_doubles(b);
  const double inverse = 1 / y.leading, first = x.leading * inverse;
  const double second = (::fma(-first, y.leading, x.leading) + ::fma(-first, y.rest, x.rest)) * inverse;
  const double below = first + ::fma(first, -0x1p-95, second), above = first + ::fma(first, 0x1p-95, second);
  // The midpoint is odd / 2**scale.
  const unsigned long long bits = ps::bit_cast<unsigned long long>(below), odd = (bits << 12 >> 11) + (1ULL << 53) + 1;
  const long long scale = 1076 - (long long)(bits >> 52);
  const ps::Magnitude product = {b.high ? ps::upper_product(odd, b.low) + odd * b.high : 0, odd * b.low};
  const bool flips = scale < 0;
  const ps::Magnitude smaller = {flips ? product.high : a.high, flips ? product.low : a.low};
  const ps::Magnitude larger = {flips ? a.high : product.high, flips ? a.low : product.low};
  const ps::Magnitude excess = ps::wide_less(ps::wide_scaled(smaller, flips ? -scale : scale), larger);
  const unsigned long long is_past = ~((b.high >> 32 ? excess.high : excess.low) ^ scale) >> 63;
  // Over a small divisor, such as a constant, nothing but a tie comes so near.
  const bool is_tie = ((a.high | b.high | b.low >> 40) == 0) | ((excess.low | (b.high >> 32 ? excess.high : 0)) == 0);
  return (is_tie ? bits & 1 : is_past) ? above : below;
}

// Rounded once.
__device__ __forceinline__ double wide_divide(long long ah, long long al, long long bh, long long bl) {
  const ps::Magnitude a = ps::wide_magnitude(ah, al), b = ps::wide_magnitude(bh, bl);
  double size;
#ifdef __CUDA_ARCH__
  if ((a.high | b.high | (a.low | b.low) >> 53) == 0) {
    size = double(a.low) / double(b.low);
  } else
#endif
  if (ah == al >> 63 && bh == bl >> 63) {  // The compiler often knows this, and drops the high words.
    size = ps::wide_quotient({0, a.low}, {0, b.low});
  } else {
    size = ps::wide_quotient(a, b);
  }
  return (bh | bl) == 0 ? 0 : (ah ^ bh) < 0 ? -size : size;
}
