// Branches, calls, barriers and shuffles.
#include "machine.h"

namespace ptx {
namespace {

Action branch(Statement& statement) {
  statement.take("uni");
  return [target = statement.slots<1>()[0]](Thread& thread) { thread.next = thread[target]; };
}

Action branch_by_index(Statement& statement) {
  statement.require({"idx"});
  statement.take("uni");
  return [index = statement.operands.at(0).slot, targets = statement.operands.at(1).slots()](Thread& thread) {
    thread.next = thread[targets.at(u32(thread[index]))];
  };
}

// `call (results), name, (arguments)`. No function is recursive, so each has one place in local memory.
Action call(Statement& statement) {
  statement.take("uni");
  std::vector<Operand> operands = statement.operands;
  if (!operands.at(0).is_list) operands.insert(operands.begin(), Operand{"", 0, 0, false, true, {}});
  const Function* callee = &statement.program->functions.at(operands.at(1).name);
  const std::vector<Slot> results = operands[0].slots(), arguments = operands.at(2).slots();
  return [=, name = operands[1].name](Thread& thread) {
    if (callee->code.empty()) throw Lacking{"the device function " + name};
    for (size_t n = 0; n < arguments.size(); ++n) {
      const Variable& parameter = callee->parameters.at(n);
      std::memcpy(&thread.local[parameter.offset], &thread.local[thread[arguments[n]] - LOCAL_WINDOW], parameter.bytes);
    }
    Thread::Caller caller{thread.function, thread.next, callee->fresh_frame, {}};
    for (const Slot result : results) caller.result_addresses.push_back(thread[result] - LOCAL_WINDOW);
    std::copy_n(thread.frame.begin(), FIRST_FREE_SLOT, caller.frame.begin());
    std::swap(thread.frame, caller.frame);
    thread.callers.push_back(std::move(caller));
    thread.function = callee;
    thread.next = 0;
  };
}

Action return_to_caller(Statement&) {
  return [](Thread& thread) {
    if (thread.callers.empty()) {
      thread.state = Thread::EXITED;
      return;
    }
    Thread::Caller& caller = thread.callers.back();
    for (size_t n = 0; n < caller.result_addresses.size(); ++n) {
      const Variable& result = thread.function->results.at(n);
      std::memcpy(&thread.local[caller.result_addresses[n]], &thread.local[result.offset], result.bytes);
    }
    thread.function = caller.function;
    thread.next = caller.next;
    thread.frame = std::move(caller.frame);
    thread.callers.pop_back();
  };
}

Action trap(Statement&) {
  return [](Thread&) { throw Fault{Fault::TRAP, "a trap"}; };
}

// No time passes on the mock.
Action sleep(Statement& statement) {
  statement.require({"u32"});
  return [](Thread&) {};
}

Action barrier(Statement& statement) {
  statement.require({"sync"});
  statement.take("aligned");
  const auto [operand] = statement.slots<1>();
  if (statement.take("warp")) return with_lanes(operand, [](Warp&) {});
  return [](Thread& thread) { thread.state = Thread::AT_BARRIER; };
}

// `shfl.sync.mode.b32 result|in_range, value, distance, limits, lanes`
Action shuffle(Statement& statement) {
  enum Mode { UP, DOWN, BUTTERFLY, INDEX };
  statement.require({"sync", "b32"});
  const int mode = statement.take_one_of({"up", "down", "bfly", "idx"});
  const auto& operands = statement.operands;
  const Slot result = operands.at(0).slot, in_range = operands[0].items.empty() ? SINK : operands[0].items[0].slot;
  const Slot value = operands.at(1).slot, distance = operands.at(2).slot, limits = operands.at(3).slot;
  return with_lanes(operands.at(4).slot, [=](Warp& warp) {
    std::pair<u32, bool> received[32];
    for (int lane = 0; lane < 32; ++lane) {
      if (!warp.has(lane)) continue;
      const int b = warp[lane][distance] & 31, segment = warp[lane][limits] >> 8 & 31;
      const int first = lane & segment, limit = first | (warp[lane][limits] & 31 & ~segment);
      const int choices[] = {lane - b, lane + b, lane ^ b, first | (b & ~segment)};
      const bool found = mode == UP ? choices[mode] >= limit : choices[mode] <= limit;
      const int source = found ? choices[mode] : lane;
      received[lane] = {warp.has(source) ? warp[source][value] : ~0u, found};  // An absent lane's value is undefined.
    }
    for (int lane = 0; lane < 32; ++lane)
      if (warp.has(lane)) std::tie(warp[lane][result], warp[lane][in_range]) = received[lane];
  });
}

const Decoders entered({{"bra", branch}, {"brx", branch_by_index}, {"call", call}, {"ret", return_to_caller},
                        {"trap", trap}, {"nanosleep", sleep}, {"bar", barrier}, {"barrier", barrier},
                        {"shfl", shuffle}});

}  // namespace
}  // namespace ptx
