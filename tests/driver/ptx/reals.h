// Floats of every format, to and from their bits, and the modifiers that say how to round.
#pragma once

#include <cfenv>
#include <cmath>

#include "statement.h"

namespace ptx {

// `.ftz` flushes only floats of 32 bits, and for some instructions those of 64.
template <class Real> Real flushed(Real x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(Real(0), x) : x;
}

// A float of 16 bits, by the length of its stored mantissa.
struct SmallFloat {
  int mantissa_bits;

  static SmallFloat of(Type type) { return {type.kind == Type::BFLOAT ? 7 : 10}; }
  int bias() const { return (1 << (14 - mantissa_bits)) - 1; }
  u32 infinity() const { return 0x7fff >> mantissa_bits << mantissa_bits; }

  float value(u64 bits) const {
    const u32 magnitude = bits & 0x7fff, exponent = magnitude >> mantissa_bits;
    const u32 mantissa = (magnitude & ~infinity()) | u32(exponent > 0) << mantissa_bits;
    float x = std::ldexp(float(mantissa), std::max<int>(exponent, 1) - bias() - mantissa_bits);
    if (magnitude >= infinity()) x = magnitude == infinity() ? INFINITY : NAN;
    return bits & 0x8000 ? -x : x;
  }

  // To the nearest, with ties to even.
  u32 bits(long double x) const {
    if (x != x) return 0x7fff;
    const u32 sign = std::signbit(x) ? 0x8000 : 0;
    if (std::isinf(x)) return sign | infinity();
    const int exponent = std::max(std::ilogb(x), 1 - bias());
    const u32 mantissa = std::nearbyint(std::ldexp(std::fabs(x), mantissa_bits - exponent));
    // The leading one is added into the exponent's field, as is a carry out of the mantissa.
    return sign | std::min(((exponent + bias() - 1) << mantissa_bits) + mantissa, infinity());
  }
};

inline double real_value(Type type, u64 bits) {
  if (type.bits == 16) return SmallFloat::of(type).value(bits);
  return type.bits == 32 ? bit_cast<float>(bits) : bit_cast<double>(bits);
}

// The GPU's arithmetic gives one NaN of 32 bits, whatever went in.
inline u64 result_bits(float x) { return x != x ? 0x7fffffff : bit_cast<u32>(x); }
inline u64 result_bits(double x) { return bit_cast<u64>(x); }

// A mode of <cfenv>, by its position in PTX's order: nearest, zero, minus infinity, plus infinity.
inline int rounding_mode(int position) {
  const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  return modes[std::max(position, 0)];
}

inline int take_rounding(Statement& statement) {
  return rounding_mode(statement.take_one_of({"rn", "rz", "rm", "rp"}));
}

// `action`, with the host's arithmetic in that mode.
inline Action rounding(int mode, Action action) {
  if (mode == FE_TONEAREST) return action;
  return [=](Thread& thread) {
    std::fesetround(mode);
    action(thread);
    std::fesetround(FE_TONEAREST);
  };
}

template <class Real> Real saturated(Real x) { return x > 1 ? 1 : x > 0 ? x : 0; }

}  // namespace ptx
