// Running a launch: one block at a time, and in it each thread until it has to wait for others.
//
// The order is unlike a naive one, so that code which relies on an order gives a wrong result: the last block runs
// first, every other block starts with its last warp, and a warp runs as far ahead of the others as it can.
#include "machine.h"

namespace ptx {
namespace {

// Whether it has got any further.
bool advance(Thread& thread) {
  const bool was_blocked = thread.state == Thread::BLOCKED;
  u64 steps = 0;
  thread.state = Thread::READY;
  try {
    while (thread.state == Thread::READY) {
      const Instruction& instruction = thread.function->code.at(thread.next++);
      if ((thread[instruction.guard] & 1) == instruction.runs_if) instruction.action(thread);
      ++steps;
    }
  } catch (Fault& fault) {
    fault.what += ", by thread " + std::to_string(thread.number) + " at " + thread.function->code[thread.next - 1].text;
    throw;
  }
  if (thread.state != Thread::BLOCKED) return true;
  --thread.next;  // It tries the instruction again.
  return steps > 1 || !was_blocked;
}

// Runs each instruction of a warp to which all its lanes have come. Whether there was one.
bool meet(Thread* lanes, u32 count) {
  bool met = false;
  for (Thread* leader = lanes; leader != lanes + count; ++leader) {
    if (leader->state != Thread::AT_WARP_INSTRUCTION) continue;
    u32 present = 0, alive = 0;
    for (u32 lane = 0; lane < count; ++lane) {
      const Thread& thread = lanes[lane];
      alive |= u32(thread.state != Thread::EXITED) << lane;
      present |= u32(thread.state == Thread::AT_WARP_INSTRUCTION && thread.warp_action == leader->warp_action) << lane;
    }
    Warp warp{lanes, leader->awaited_lanes & alive};
    if (!warp.has(leader - lanes)) throw Fault{Fault::ILLEGAL_INSTRUCTION, "a lane is not in its own mask"};
    if (warp.lanes & ~present) continue;
    (*leader->warp_action)(warp);
    for (u32 lane = 0; lane < count; ++lane)
      if (warp.has(lane)) lanes[lane].state = Thread::READY;
    met = true;
  }
  return met;
}

bool advance_warp(Thread* lanes, u32 count) {
  bool moved = false;
  do {
    for (Thread* thread = lanes; thread != lanes + count; ++thread)
      if (thread->may_run()) moved |= advance(*thread);
  } while (meet(lanes, count));
  return moved;
}

// When no thread can move. Whether any is left to run.
bool pass_barrier(std::vector<Thread>& threads) {
  const Thread* first = nullptr;
  for (Thread& thread : threads) {
    if (thread.state == Thread::EXITED) continue;
    if (thread.state != Thread::AT_BARRIER)
      throw Fault{Fault::HANG, "thread " + std::to_string(thread.number) + " waits for ever"};
    if (!first) first = &thread;
    if (thread.next != first->next) throw Fault{Fault::HANG, "threads wait at different barriers"};
    thread.state = Thread::READY;
  }
  return first;
}

void run_block(std::vector<Thread>& threads, bool last_warp_first) {
  const u32 warps = (threads.size() + 31) / 32;
  bool moved;
  do {
    moved = false;
    for (u32 turn = 0; turn < warps; ++turn) {
      const u32 first = 32 * (last_warp_first ? warps - 1 - turn : turn);
      moved |= advance_warp(&threads[first], std::min<u32>(32, threads.size() - first));
    }
  } while (moved || pass_barrier(threads));
}

void set_position(Thread& thread, Slot position, Slot extents, u64 number, const Triple& shape) {
  for (Slot axis = 0; axis < 3; ++axis) {
    thread[position + axis] = number % shape[axis];
    thread[extents + axis] = shape[axis];
    number /= shape[axis];
  }
}

}  // namespace

void run(const Program& program, const Function& kernel, const Launch& launch, const GlobalMemory& memory) {
  // Rounded up, since NVRTC may read the last three words of an aligned array as four.
  const u64 dynamic_start = (FIRST_SHARED + kernel.shared_bytes + 15) / 16 * 16;
  const u64 shared_end = dynamic_start + launch.dynamic_shared_bytes;
  std::vector<Thread> threads(launch.block[0] * launch.block[1] * launch.block[2]);
  for (u64 number = u64(launch.grid[0]) * launch.grid[1] * launch.grid[2]; number--;) {
    Block block{memory, launch.parameters, std::vector<u8>(shared_end, POISON), {}};
    for (Thread& thread : threads) {
      thread.block = &block;
      thread.number = &thread - threads.data();
      thread.state = Thread::READY;
      thread.function = &kernel;
      thread.next = 0;
      thread.frame = kernel.fresh_frame;
      thread.local.assign(program.local_bytes, POISON);
      thread.copies.clear();
      thread.products.clear();
      set_position(thread, TID, NTID, thread.number, launch.block);
      set_position(thread, CTAID, NCTAID, number, launch.grid);
      thread[LANE] = thread.number % 32;
      thread[DYNAMIC_SHARED] = dynamic_start;
    }
    run_block(threads, number % 2 == 0);
    for (const auto& [address, mbarrier] : block.mbarriers)
      if (!mbarrier.copies.empty()) throw Fault{Fault::ILLEGAL_ADDRESS, "a block ends before its tensor copies"};
  }
}

Action with_lanes(Slot lanes, WarpAction action) {
  return [lanes, shared = std::make_shared<WarpAction>(std::move(action))](Thread& thread) {
    thread.state = Thread::AT_WARP_INSTRUCTION;
    thread.awaited_lanes = thread[lanes];
    thread.warp_action = shared.get();
  };
}

Action with_whole_warp(WarpAction action) {
  return with_lanes(ALL_ONES, [action](Warp& warp) {
    if (~warp.lanes) throw Fault{Fault::ILLEGAL_INSTRUCTION, "an aligned instruction in a warp that is not whole"};
    action(warp);
  });
}

}  // namespace ptx
