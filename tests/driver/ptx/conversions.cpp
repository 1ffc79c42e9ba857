// `cvt`, between any two of the integers and the floats.
#include "machine.h"
#include "reals.h"

namespace ptx {
namespace {

// It holds every value of every type exactly.
using Exact = long double;

Exact exact_value(Type type, u64 bits, bool flushes) {
  if (type.kind == Type::SIGNED) return i64(type.extended(bits));
  if (!type.is_float()) return type.truncated(bits);
  return flushes && type.bits == 32 ? flushed(bit_cast<float>(bits)) : real_value(type, bits);
}

// A value out of range gives the nearest end. NaN gives 0, or the top bit alone where either type has 64 bits.
u64 to_integer(Type to, Type from, Exact x) {
  if (x != x) return to.bits == 64 || from.bits == 64 ? to.extended(1ull << (to.bits - 1)) : 0;
  const bool is_signed = to.kind == Type::SIGNED;
  const Exact end = std::ldexp(Exact(1), to.bits - is_signed);
  x = std::clamp(x, is_signed ? -end : 0, end - 1);
  return is_signed ? u64(i64(x)) : u64(x);
}

u64 to_float(Type to, Exact x, bool flushes) {
  if (to.bits == 16) return SmallFloat::of(to).bits(x);
  if (to.bits == 64) return result_bits(double(x));
  return result_bits(flushes ? flushed(float(x)) : float(x));
}

// To 10 bits of mantissa, with ties away from zero.
u32 to_tf32(u32 bits) { return std::isnan(bit_cast<float>(bits)) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffu; }

// `cvt.rn.f16x2.f32 word, high, low`
Action convert_pair(Statement& statement, Type half) {
  statement.require({"rn", "f32"});
  return [=, s = statement.slots<3>()](Thread& thread) {
    const auto bits = [&](Slot from) { return to_float(half, bit_cast<float>(thread[from]), false); };
    thread[s[0]] = bits(s[1]) << 16 | bits(s[2]);
  };
}

Action convert(Statement& statement) {
  if (statement.take("f16x2")) return convert_pair(statement, {Type::FLOAT, 16});
  if (statement.take("bf16x2")) return convert_pair(statement, {Type::BFLOAT, 16});
  const Type to = statement.take_type(), from = statement.take_type();
  const auto s = statement.slots<2>();
  if (to.kind == Type::TF32) {
    statement.require({"rna"});
    return [=](Thread& thread) { thread[s[0]] = to_tf32(thread[s[1]]); };
  }
  const bool saturates = statement.take("sat"), flushes = statement.take("ftz");
  if (!to.is_float() && !from.is_float() && !saturates)
    return [=](Thread& thread) { thread[s[0]] = to.extended(from.extended(thread[s[1]])); };

  const int to_whole = statement.take_one_of({"rni", "rzi", "rmi", "rpi"});
  const int mode = to_whole < 0 ? take_rounding(statement) : rounding_mode(to_whole);
  if (to.is_float() && to.bits == 16 && mode != FE_TONEAREST) statement.lacking();
  return rounding(mode, [=](Thread& thread) {
    Exact x = exact_value(from, thread[s[1]], flushes);
    if (to_whole >= 0) x = std::nearbyint(x);
    thread[s[0]] = to.is_float() ? to_float(to, saturates ? saturated(x) : x, flushes) : to_integer(to, from, x);
  });
}

const Decoders entered({{"cvt", convert}});

}  // namespace
}  // namespace ptx
