// Arithmetic and logic on integers, bits and predicates.
#include "machine.h"

namespace ptx {
namespace {

using Wide = __int128;
using UnsignedWide = unsigned __int128;

Wide exact(Type type, u64 bits) {
  return type.kind == Type::SIGNED ? Wide(i64(type.extended(bits))) : Wide(type.truncated(bits));
}

Type take_integer_type(Statement& statement) {
  const Type type = statement.take_type();
  if (type.is_float()) statement.lacking();
  return type;
}

// `operation` takes the type, and the exact value of each operand.
template <class Operation> Action unary(Statement& statement, Operation operation) {
  const Type type = take_integer_type(statement);
  const auto s = statement.slots<2>();
  return [=](Thread& thread) { thread[s[0]] = type.truncated(operation(type, exact(type, thread[s[1]]))); };
}

template <class Operation> Action binary(Statement& statement, Operation operation) {
  const Type type = take_integer_type(statement);
  const auto s = statement.slots<3>();
  return [=](Thread& thread) {
    thread[s[0]] = type.truncated(operation(exact(type, thread[s[1]]), exact(type, thread[s[2]])));
  };
}

// add, addc, sub and subc.
Action add(Statement& statement) {
  const bool subtracts = statement.opcode[0] == 's', reads_carry = statement.opcode.back() == 'c';
  const bool writes_carry = statement.take("cc");
  const Type type = take_integer_type(statement);
  const auto s = statement.slots<3>();
  return [=](Thread& thread) {
    const Wide a = type.truncated(thread[s[1]]), b = Wide(type.truncated(thread[s[2]])) + (reads_carry && thread.carry);
    const Wide sum = subtracts ? a - b : a + b;
    if (writes_carry) thread.carry = sum >> type.bits;
    thread[s[0]] = type.truncated(sum);
  };
}

// mul, mad and madc.
Action multiply(Statement& statement) {
  enum Part { LOW, HIGH, WHOLE };
  const int part = statement.take_one_of({"lo", "hi", "wide"});
  const bool adds = statement.opcode != "mul", reads_carry = statement.opcode == "madc";
  const bool writes_carry = statement.take("cc");
  const Type type = take_integer_type(statement), result{Type::BITS, part == WHOLE ? 2 * type.bits : type.bits};
  const auto& operands = statement.operands;
  const Slot d = operands.at(0).slot, a = operands.at(1).slot, b = operands.at(2).slot;
  const Slot c = adds ? operands.at(3).slot : SINK;
  return [=](Thread& thread) {
    const UnsignedWide product = UnsignedWide(exact(type, thread[a])) * exact(type, thread[b]);
    Wide sum = result.truncated(product >> (part == HIGH ? type.bits : 0));
    if (adds) sum += Wide(result.truncated(thread[c])) + (reads_carry && thread.carry);
    if (writes_carry) thread.carry = sum >> result.bits;
    thread[d] = result.truncated(sum);
  };
}

// A distance past the width shifts everything out.
Action shift(Statement& statement) {
  const bool left = statement.opcode == "shl";
  const Type type = take_integer_type(statement);
  const auto s = statement.slots<3>();
  return [=](Thread& thread) {
    const u32 distance = std::min<u32>(thread[s[2]], type.bits);
    const Wide value = exact(type, thread[s[1]]);
    thread[s[0]] = type.truncated(left ? Wide(UnsignedWide(value) << distance) : value >> distance);
  };
}

Action funnel_shift(Statement& statement) {
  const bool left = statement.take_one_of({"l", "r"}) == 0, clamps = statement.take_one_of({"clamp", "wrap"}) == 0;
  statement.require({"b32"});
  const auto s = statement.slots<4>();
  return [=](Thread& thread) {
    const u32 distance = clamps ? std::min<u32>(thread[s[3]], 32) : thread[s[3]] & 31;
    const u64 both = thread[s[2]] << 32 | u32(thread[s[1]]);
    thread[s[0]] = u32(left ? both << distance >> 32 : both >> distance);
  };
}

// `bfe field, value, position, length`. Past the field's end, and past the value's, comes its sign or zero.
Action extract_field(Statement& statement) {
  const Type type = take_integer_type(statement);
  const auto s = statement.slots<4>();
  return [=](Thread& thread) {
    const int position = std::min<int>(u8(thread[s[2]]), 64), length = std::min<int>(u8(thread[s[3]]), 64);
    const u64 shifted = exact(type, thread[s[1]]) >> position;
    thread[s[0]] = length ? type.truncated(Type{type.kind, length}.extended(shifted)) : 0;
  };
}

// `bfi result, field, value, position, length`
Action insert_field(Statement& statement) {
  const Type type = take_integer_type(statement);
  const auto s = statement.slots<5>();
  return [=](Thread& thread) {
    const int position = std::min<int>(u8(thread[s[3]]), 64), length = std::min<int>(u8(thread[s[4]]), 64);
    const u64 mask = ((UnsignedWide(1) << length) - 1) << position, field = UnsignedWide(thread[s[1]]) << position;
    thread[s[0]] = type.truncated((thread[s[2]] & ~mask) | (field & mask));
  };
}

// Each of four digits picks one of eight bytes, or with its top bit that byte's sign.
Action permute_bytes(Statement& statement) {
  statement.require({"b32"});
  const auto s = statement.slots<4>();
  return [=](Thread& thread) {
    const u64 bytes = thread[s[2]] << 32 | u32(thread[s[1]]);
    u32 result = 0;
    for (int n = 0; n < 4; ++n) {
      const int digit = thread[s[3]] >> 4 * n & 15;
      const int8_t byte = bytes >> 8 * (digit & 7);
      result |= u32(u8(digit & 8 ? byte >> 7 : byte)) << 8 * n;
    }
    thread[s[0]] = result;
  };
}

// `dp4a` adds the products of four bytes by four bytes, and `dp2a` those of two halves by two of the bytes.
Action dot_product(Statement& statement) {
  const int count = statement.opcode == "dp4a" ? 4 : 2, first_byte = statement.take_one_of({"lo", "hi"}) == 1 ? 2 : 0;
  const Type left{take_integer_type(statement).kind, 32 / count}, right{take_integer_type(statement).kind, 8};
  const auto s = statement.slots<4>();
  return [=](Thread& thread) {
    u32 sum = thread[s[3]];
    for (int n = 0; n < count; ++n)
      sum += left.extended(thread[s[1]] >> n * left.bits) * right.extended(thread[s[2]] >> 8 * (first_byte + n));
    thread[s[0]] = sum;
  };
}

Wide leading_zeros(Type type, Wide a) { return a ? __builtin_clzll(a) - (64 - type.bits) : type.bits; }

Wide reversed_bits(Type type, Wide a) {
  Wide reversed = 0;
  for (int n = 0; n < type.bits; ++n) reversed = reversed << 1 | (a >> n & 1);
  return reversed;
}

// PTX leaves the result of a division by zero open, and does not trap.
const Decoders entered({
    {"add", add}, {"addc", add}, {"sub", add}, {"subc", add},
    {"mul", multiply}, {"mad", multiply}, {"madc", multiply}, {"dp2a", dot_product}, {"dp4a", dot_product},
    {"div", [](Statement& s) { return binary(s, [](Wide a, Wide b) { return b ? a / b : -1; }); }},
    {"rem", [](Statement& s) { return binary(s, [](Wide a, Wide b) { return b ? a % b : -1; }); }},
    {"min", [](Statement& s) { return binary(s, [](Wide a, Wide b) { return std::min(a, b); }); }},
    {"max", [](Statement& s) { return binary(s, [](Wide a, Wide b) { return std::max(a, b); }); }},
    {"and", [](Statement& s) { return binary(s, std::bit_and<Wide>()); }},
    {"or", [](Statement& s) { return binary(s, std::bit_or<Wide>()); }},
    {"xor", [](Statement& s) { return binary(s, std::bit_xor<Wide>()); }},
    {"not", [](Statement& s) { return unary(s, [](Type, Wide a) { return ~a; }); }},
    {"neg", [](Statement& s) { return unary(s, [](Type, Wide a) { return -a; }); }},
    {"abs", [](Statement& s) { return unary(s, [](Type, Wide a) { return a < 0 ? -a : a; }); }},
    {"popc", [](Statement& s) { return unary(s, [](Type, Wide a) { return __builtin_popcountll(a); }); }},
    {"clz", [](Statement& s) { return unary(s, leading_zeros); }},
    {"brev", [](Statement& s) { return unary(s, reversed_bits); }},
    {"shl", shift}, {"shr", shift}, {"shf", funnel_shift},
    {"bfe", extract_field}, {"bfi", insert_field}, {"prmt", permute_bytes},
});

}  // namespace
}  // namespace ptx
