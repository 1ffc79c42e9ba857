// Atomic updates. One thread runs at a time, so each is a plain load and store.
#include "machine.h"
#include "reals.h"

namespace ptx {
namespace {

enum Operation { CAS, ADD, MAX, MIN, AND, OR, XOR };

u64 folded(Operation operation, Type type, bool flushes, u64 old, u64 term) {
  if (type.is_float() && type.bits == 64) return result_bits(bit_cast<double>(old) + bit_cast<double>(term));
  if (type.is_float()) {
    const float a = bit_cast<float>(old), b = bit_cast<float>(term);
    return result_bits(flushes ? flushed(flushed(a) + flushed(b)) : a + b);
  }
  const u64 a = type.extended(old), b = type.extended(term);
  const bool is_less = type.kind == Type::SIGNED ? i64(a) < i64(b) : a < b;
  switch (operation) {
    case MAX: return is_less ? b : a;
    case MIN: return is_less ? a : b;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    default: return a + b;
  }
}

// `atom.cas old, [address], expected, desired` and `atom.add old, [address], term`
Action atomic(Statement& statement) {
  const int position = statement.take_one_of({"cas", "add", "max", "min", "and", "or", "xor"});
  statement.take("relaxed");
  statement.take("gpu");
  const Space space = take_space(statement);
  const Type type = statement.take_type();
  if (position < 0 || statement.operands.size() != (position == CAS ? 4 : 3)) statement.lacking();
  if (type.is_float() && (position != ADD || type.bits < 32)) statement.lacking();
  const Operation operation = Operation(position);
  const Slot result = statement.operands[0].slot, base = statement.operands[1].slot;
  const Slot expected = statement.operands[2].slot, term = statement.operands.back().slot;
  return [=, offset = statement.operands[1].offset](Thread& thread) {
    u8* memory = thread.at(space, thread[base] + offset, type.bytes());
    u64 old = 0, now;
    std::memcpy(&old, memory, type.bytes());
    // In global memory, a sum of float32 flushes subnormal numbers.
    if (operation != CAS) now = folded(operation, type, space != Space::SHARED, old, thread[term]);
    else now = old == type.truncated(thread[expected]) ? thread[term] : old;
    std::memcpy(memory, &now, type.bytes());
    thread[result] = type.extended(old);
  };
}

const Decoders entered({{"atom", atomic}});

}  // namespace
}  // namespace ptx
