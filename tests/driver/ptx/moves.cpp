// Moving values between registers and the spaces of memory.
#include "machine.h"

namespace ptx {

Space take_space(Statement& statement) {
  if (statement.take_one_of({"shared", "shared::cta", "shared::cluster"}) >= 0) return Space::SHARED;
  if (statement.take("local")) return Space::LOCAL;
  statement.take_one_of({"global", "const", "param"});
  return Space::GENERIC;
}

u8* Thread::at(Space space, u64 address, u64 bytes) {
  if (space == Space::SHARED) address = SHARED_WINDOW + u32(address);
  if (space == Space::LOCAL) address += LOCAL_WINDOW;
  if (address & (bytes - 1))
    throw Fault{Fault::MISALIGNED, "a misaligned access of " + std::to_string(bytes) + " bytes"};

  const u64 window = address / WINDOW * WINDOW, offset = address % WINDOW;
  const auto within = [&](std::vector<u8>& memory, u64 first, const char* name) {
    if (offset < first || offset + bytes > memory.size())
      throw Fault{Fault::ILLEGAL_ADDRESS, std::string("an access outside ") + name};
    return &memory[offset];
  };
  if (window == SHARED_WINDOW) return within(block->shared, FIRST_SHARED, "shared memory");
  if (window == LOCAL_WINDOW) return within(local, 0, "local memory");
  if (window == PARAMETER_WINDOW) return within(block->parameters, 0, "the parameters");
  if (u8* found = block->global.at(address, bytes)) return found;
  throw Fault{Fault::ILLEGAL_ADDRESS, "an access outside every allocation of this GPU"};
}

namespace {

// Either side may be a list of pieces, the lowest first.
Action move(Statement& statement) {
  const Type type = statement.take_type();
  const std::vector<Slot> to = statement.operands.at(0).slots(), from = statement.operands.at(1).slots();
  if (to.size() == from.size())
    return [type, d = to[0], a = from[0]](Thread& thread) { thread[d] = type.truncated(thread[a]); };
  const Type written{Type::BITS, int(type.bits / to.size())}, read{Type::BITS, int(type.bits / from.size())};
  return [=](Thread& thread) {
    u64 whole = 0;
    for (size_t n = 0; n < from.size(); ++n) whole |= read.truncated(thread[from[n]]) << n * read.bits;
    for (size_t n = 0; n < to.size(); ++n) thread[to[n]] = written.truncated(whole >> n * written.bits);
  };
}

Action load_or_store(Statement& statement) {
  const bool stores = statement.opcode == "st";
  const Space space = take_space(statement);
  const Type type = statement.take_type();
  statement.take_one_of({"v2", "v4"});
  statement.take("nc");  // There is no cache.
  // PyCUDA's own reductions count on a warp's lanes making their volatile accesses in step.
  const bool yields = statement.take("volatile");
  const Slot base = statement.operands.at(!stores).slot;
  const u64 offset = statement.operands[!stores].offset;
  const std::vector<Slot> values = statement.operands.at(stores).slots();
  return [=](Thread& thread) {
    u8* memory = thread.at(space, thread[base] + offset, values.size() * type.bytes());
    for (const Slot value : values) {
      if (stores) {
        std::memcpy(memory, &thread[value], type.bytes());
      } else {
        std::memcpy(&thread[value], memory, type.bytes());
        thread[value] = type.extended(thread[value]);
      }
      memory += type.bytes();
    }
    if (yields) thread.state = Thread::YIELDING;
  };
}

// `cvta.space` gives a generic address, and `cvta.to.space` takes one.
Action convert_address(Statement& statement) {
  const Space space = take_space(statement);
  const u64 window = space == Space::SHARED ? SHARED_WINDOW : space == Space::LOCAL ? LOCAL_WINDOW : 0;
  const u64 change = statement.take("to") ? -window : window;
  statement.require({"u64"});
  return [change, s = statement.slots<2>()](Thread& thread) { thread[s[0]] = thread[s[1]] + change; };
}

const Decoders entered({{"mov", move}, {"ld", load_or_store}, {"st", load_or_store}, {"cvta", convert_address}});

}  // namespace
}  // namespace ptx
