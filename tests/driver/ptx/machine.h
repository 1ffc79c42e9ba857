// The state of a running block, as instructions see it.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "statement.h"

namespace ptx {

// The slots that every frame starts with.
enum : Slot { TID = 0, NTID = 3, CTAID = 6, NCTAID = 9, LANE = 12, DYNAMIC_SHARED, ALL_ONES, SINK, FIRST_FREE_SLOT };

// Where each space lies among generic addresses. Global memory lies above them all.
constexpr u64 WINDOW = 1ull << 32, SHARED_WINDOW = 1ull << 44, LOCAL_WINDOW = SHARED_WINDOW + WINDOW,
              PARAMETER_WINDOW = LOCAL_WINDOW + WINDOW;
// As on sm_90, a kernel's shared memory starts after the system's.
constexpr u64 FIRST_SHARED = 1024;
// What has not been written reads as a NaN of any width.
constexpr u8 POISON = 0xff;

enum class Space { GENERIC, SHARED, LOCAL };
// Takes the statement's modifier. The addresses of the other spaces are generic ones here.
Space take_space(Statement& statement);

struct Block;
struct Warp;
using WarpAction = std::function<void(Warp&)>;
// What an asynchronous instruction has still to do, in groups that are committed and then waited for.
using Deferred = std::vector<std::function<void()>>;

struct Groups {
  std::deque<Deferred> committed;
  Deferred open;

  void commit() { committed.push_back(std::exchange(open, {})); }
  void clear() { committed.clear(), open.clear(); }
  void finish_all_but(size_t latest) {
    for (; committed.size() > latest; committed.pop_front())
      for (const auto& work : committed.front()) work();
  }
};

struct Thread {
  enum State { READY, YIELDING, AT_WARP_INSTRUCTION, AT_BARRIER, BLOCKED, EXITED };
  struct Caller {
    const Function* function;
    size_t next;
    std::vector<u64> frame;
    std::vector<u64> result_addresses;
  };

  Block* block;
  u32 number;
  State state;
  const Function* function;
  size_t next;
  std::vector<u64> frame;
  std::vector<Caller> callers;
  std::vector<u8> local;
  bool carry;
  Groups copies, products;
  // While it is at a warp's instruction: the lanes that have to come, and what happens then.
  u32 awaited_lanes;
  const WarpAction* warp_action;

  bool may_run() const { return state == READY || state == YIELDING || state == BLOCKED; }
  u64& operator[](Slot slot) { return frame[slot]; }
  // Throws a `Fault` unless the bytes are there, and aligned to their number.
  u8* at(Space space, u64 address, u64 bytes);
};

// The lanes that have come to one instruction.
struct Warp {
  Thread* first;
  u32 lanes;

  bool has(u32 lane) const { return lanes >> lane & 1; }
  Thread& operator[](u32 lane) { return first[lane]; }
};

struct Mbarrier {
  i64 threads, pending_threads, pending_bytes;
  u32 parity;
  Deferred copies;
};

struct Block {
  const GlobalMemory& global;
  std::vector<u8> parameters, shared;
  std::map<u32, Mbarrier> mbarriers;
};

// An action that waits for the lanes whose bits are set in the slot, except those that have exited.
Action with_lanes(Slot lanes, WarpAction action);
// One for instructions that are `.aligned`, which all 32 lanes must run together.
Action with_whole_warp(WarpAction action);

// The 128-byte swizzle: the row's number, modulo 8, permutes the row's pieces of 16 bytes.
inline u64 swizzled(u64 address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace ptx
