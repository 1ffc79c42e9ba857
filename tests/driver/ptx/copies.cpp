// Asynchronous copies into shared memory, and the mbarriers that tell when tensor copies have landed.
//
// A copy poisons its target at once, and lands only when it is waited for. So a use before the wait reads NaN.
#include "machine.h"

namespace ptx {
namespace {

struct Address {
  Slot base;
  u64 offset;

  explicit Address(const Operand& operand) : base(operand.slot), offset(operand.offset) {}
  u64 in(Thread& thread) const { return thread[base] + offset; }
};

Mbarrier& mbarrier_at(Thread& thread, Address address) {
  const auto found = thread.block->mbarriers.find(address.in(thread));
  if (found == thread.block->mbarriers.end()) throw Fault{Fault::ILLEGAL_INSTRUCTION, "an mbarrier is not initialised"};
  return found->second;
}

void end_phase_if_complete(Mbarrier& mbarrier) {
  if (mbarrier.pending_threads < 0) throw Fault{Fault::ILLEGAL_INSTRUCTION, "too many arrivals at an mbarrier"};
  if (mbarrier.pending_threads || mbarrier.pending_bytes) return;
  mbarrier.parity ^= 1;
  mbarrier.pending_threads = mbarrier.threads;
}

// `cp.async [to], [from], bytes, valid_bytes`. The rest is zeros.
Action copy_bytes(Statement& statement) {
  statement.take_one_of({"ca", "cg"});
  statement.require({"shared", "global"});
  const Address to(statement.operands.at(0)), from(statement.operands.at(1));
  const Slot size = statement.operands.at(2).slot, valid_size = statement.operands.back().slot;
  return [=](Thread& thread) {
    const u32 bytes = thread[size], valid = thread[valid_size];
    u8* target = thread.at(Space::SHARED, to.in(thread), bytes);
    const u8* source = valid ? thread.at(Space::GENERIC, from.in(thread), bytes) : nullptr;
    std::fill_n(target, bytes, POISON);
    thread.copies.open.push_back([=] { std::fill(std::copy_n(source, valid, target), target + bytes, 0); });
  };
}

TensorMap read_map(Thread& thread, u64 address) {
  TensorMap map;
  thread.at(Space::GENERIC, address + 64, 64);
  std::memcpy(&map, thread.at(Space::GENERIC, address, 64), sizeof map);
  if (map.magic != TensorMap::MAGIC) throw Fault{Fault::ILLEGAL_INSTRUCTION, "a tensor copy without a tensor map"};
  return map;
}

// The box's element of this number, or null if it lies outside the array.
const u8* element_of(Thread& thread, const TensorMap& map, const std::vector<Slot>& corner, u64 number) {
  u64 address = map.address;
  for (u32 axis = 0; axis < map.rank; ++axis) {
    const i64 coordinate = int32_t(thread[corner[axis]]) + i64(number % map.box[axis]);
    if (coordinate < 0 || coordinate >= map.extents[axis]) return nullptr;
    address += coordinate * map.strides[axis];
    number /= map.box[axis];
  }
  return thread.at(Space::GENERIC, address, map.item_bytes);
}

// `cp.async.bulk.tensor [to], [map, {corner}], [mbarrier]`
Action copy_box(Statement& statement) {
  const u32 rank = 1 + statement.take_one_of({"1d", "2d", "3d", "4d", "5d"});
  statement.require({"bulk", "shared::cluster", "global", "mbarrier::complete_tx::bytes"});
  const Address to(statement.operands.at(0)), map_address(statement.operands.at(1)), signal(statement.operands.at(2));
  std::vector<Slot> corner;
  for (const Operand& coordinate : statement.operands[1].items) corner.push_back(coordinate.slot);
  return [=](Thread& thread) {
    const TensorMap map = read_map(thread, map_address.in(thread));
    const u32 start = to.in(thread), item = map.item_bytes;
    if (map.rank != rank) throw Fault{Fault::ILLEGAL_INSTRUCTION, "a tensor map of another rank"};
    if (start % 128 || thread[corner[0]] * item % 16) throw Fault{Fault::MISALIGNED, "a misaligned tensor copy"};
    u64 count = 1;
    for (u32 axis = 0; axis < rank; ++axis) count *= map.box[axis];
    std::vector<std::pair<u8*, const u8*>> moves;
    for (u64 n = 0; n < count; ++n) {
      const u64 place = start + n * item;
      u8* target = thread.at(Space::SHARED, map.swizzled ? swizzled(place) : place, item);
      std::fill_n(target, item, POISON);
      moves.push_back({target, element_of(thread, map, corner, n)});
    }
    Mbarrier* mbarrier = &mbarrier_at(thread, signal);
    mbarrier->copies.push_back([=] {
      for (const auto& [target, source] : moves)
        source ? std::copy_n(source, item, target) : std::fill_n(target, item, 0);
      mbarrier->pending_bytes -= count * item;
      end_phase_if_complete(*mbarrier);
    });
  };
}

Action copy(Statement& statement) {
  statement.require({"async"});
  if (statement.take("commit_group")) return [](Thread& thread) { thread.copies.commit(); };
  if (statement.take("wait_group"))
    return [latest = statement.slots<1>()[0]](Thread& thread) { thread.copies.finish_all_but(thread[latest]); };
  return statement.take("tensor") ? copy_box(statement) : copy_bytes(statement);
}

Action initialise(Address address, Slot count) {
  return [=](Thread& thread) {
    thread.at(Space::SHARED, address.in(thread), 8);
    const u32 threads = thread[count];
    thread.block->mbarriers[address.in(thread)] = {threads, threads, 0, 0, {}};
  };
}

Action invalidate(Address address) {
  return [=](Thread& thread) {
    if (!mbarrier_at(thread, address).copies.empty())
      throw Fault{Fault::ILLEGAL_INSTRUCTION, "an mbarrier is invalidated before its tensor copies have landed"};
    thread.block->mbarriers.erase(address.in(thread));
  };
}

Action arrive(Address address, std::optional<Slot> expected_bytes) {
  return [=](Thread& thread) {
    Mbarrier& mbarrier = mbarrier_at(thread, address);
    if (expected_bytes) mbarrier.pending_bytes += u32(thread[*expected_bytes]);
    --mbarrier.pending_threads;
    end_phase_if_complete(mbarrier);
  };
}

// It never times out, so that a wait which cannot end is found.
Action await_phase(Slot done, Address address, Slot parity) {
  return [=](Thread& thread) {
    Mbarrier& mbarrier = mbarrier_at(thread, address);
    if (u32(thread[parity]) > 1) throw Fault{Fault::ILLEGAL_INSTRUCTION, "a parity that is neither 0 nor 1"};
    if (mbarrier.parity == u32(thread[parity]))
      for (const auto& land : std::exchange(mbarrier.copies, {})) land();
    if (mbarrier.parity == u32(thread[parity])) thread.state = Thread::BLOCKED;
    else thread[done] = 1;
  };
}

Action mbarrier(Statement& statement) {
  const auto& operands = statement.operands;
  statement.require({"b64"});
  if (take_space(statement) != Space::SHARED) statement.lacking();
  if (statement.take("init")) return initialise(Address(operands.at(0)), operands.at(1).slot);
  if (statement.take("inval")) return invalidate(Address(operands.at(0)));
  if (statement.take("arrive")) {
    const bool expects = statement.take("expect_tx");
    if (operands.size() != 2u + expects || operands[0].slot != SINK) statement.lacking();
    return arrive(Address(operands[1]), expects ? std::optional(operands[2].slot) : std::nullopt);
  }
  statement.require({"try_wait", "parity"});
  return await_phase(operands.at(0).slot, Address(operands.at(1)), operands.at(2).slot);
}

// Every write is seen at once, by the copy engine too.
Action fence(Statement& statement) {
  statement.require({"proxy", "async"});
  take_space(statement);
  return [](Thread&) {};
}

const Decoders entered({{"cp", copy}, {"mbarrier", mbarrier}, {"fence", fence}});

}  // namespace
}  // namespace ptx
