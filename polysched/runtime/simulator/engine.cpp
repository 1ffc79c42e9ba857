// Runs the blocks of a launch one after another, and stops at the first thing that a GPU forbids.
//
// Each warp runs alone until it reaches a block barrier. A thread keeps a fiber only while it waits, so a kernel with
// no barrier or shuffle runs as one loop on one stack. Races are found from shadow memory, whatever the order.
// The state is global: the caller lets one launch run at a time. build.py puts codegen/cpu/caller.h before this file.
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <deque>
#include <optional>
#include <utility>

#include "counters.h"
#include "fibers.h"
#include "hopper.h"
#include "matrices.h"
#include "memory.h"
#include "port.h"

using namespace __sim;

// Mirrored in library.py.
struct Launch {
  Port* port;
  Entry entry;
  const char* parameters;
  Triple grid, block;
  Word first_block, block_count;
  const View* views;
  Word view_count;
  Word constants_low, constants_high;  // The program's own read-only data.
  Counts* counts;                      // Null unless they are wanted.
  const char* fault;
  char detail[512];
};

namespace {

constexpr Word POISON = ~0ull;

enum State { FRESH, READY, AT_BARRIER, AT_EXCHANGE, AT_MBARRIER, DONE };

// A cp.async that its thread has yet to wait for.
struct Copy {
  void* shared;
  Word bytes;
  char data[16];
  unsigned group;
};

struct Thread {
  State state;
  Triple index;
  Fiber* fiber;
  int line;
  Exchange kind;
  unsigned mask, source;
  Word offered, received;
  std::deque<Copy> copies;
  unsigned groups;
  const void* mbarrier;
  unsigned parity;
};

Launch* launch;
ps::Call* call;
// These are never destroyed: at exit, another thread may still be running a launch.
Memory& memory = *new Memory();
Requests& requests = *new Requests();
auto& asynchronous = *new std::optional<hopper::Block>();  // Only once the block uses an instruction of sm_90.
Thread* const threads = new Thread[MAX_THREADS]();

Context scheduler;
Fiber fibers[MAX_THREADS], *idle[MAX_THREADS];
unsigned thread_count, current, fibers_started, idle_count;
bool any_waited, handlers_due;

// Reporting

struct Text {
  char text[96];
};

Text thread_name(unsigned number) {
  Text name;
  const Triple t = threads[number].index;
  snprintf(name.text, sizeof name.text, "thread (%u, %u, %u)", t.x, t.y, t.z);
  return name;
}

__attribute__((format(printf, 3, 4))) void report(const char* fault, unsigned thread, const char* format, ...) {
  const Triple b = launch->port->block;
  const int length = snprintf(launch->detail, sizeof launch->detail, "%s of block (%u, %u, %u) ",
                              thread_name(thread).text, b.x, b.y, b.z);
  va_list values;
  va_start(values, format);
  vsnprintf(launch->detail + length, sizeof launch->detail - length, format, values);
  va_end(values);
  launch->fault = fault;
}

// After a fault the scheduler never comes back.
void yield() { threads[current].fiber->switch_to(scheduler); }

void stop_at(const char* fault, const View& array, Word address, Word bytes, bool writes, const char* remark) {
  report(fault, current, "%s %llu bytes at byte %lld of %s, %s", writes ? "writes" : "reads", bytes,
         (long long)(address - array.low), array.name, remark);
  yield();
}

void stop_outside(Word address, Word bytes, bool writes) {
  const View none = {"no array"}, *nearest = &none;
  for (const View& array : memory.arrays)
    if (array.distance(address) < nearest->distance(address)) nearest = &array;
  Text remark = {"between its elements"};
  if (address < nearest->low || address + bytes > nearest->high)
    snprintf(remark.text, sizeof remark.text, "which spans %llu bytes", nearest->high - nearest->low);
  stop_at("out-of-bounds access", *nearest, address, bytes, writes, remark.text);
}

void stop_racing(const View& array, Word address, Word bytes, bool writes, Memory::Conflict other) {
  char remark[192];
  const char* verb = other.wrote ? "wrote" : "read";
  const Text thread = thread_name(thread_of(other.stamp));
  if (other.stamp & IN_FLIGHT) snprintf(remark, sizeof remark, "whose copy %s has not waited for", thread.text);
  else if (other.stamp < memory.clock.block) snprintf(remark, sizeof remark, "which another block %s", verb);
  else snprintf(remark, sizeof remark, "which %s %s with no barrier between", thread.text, verb);
  stop_at("race", array, address, bytes, writes, remark);
}

// What a running thread calls

void touch(Word address, Word bytes, Use use, const void* site) {
  const bool writes = use != READ;
  if (threads[current].fiber->holds(address)) return;
  if (!writes && address >= launch->constants_low && address < launch->constants_high) return;
  const Memory::Array* array = memory.find(address, bytes, writes);
  if (!array) return stop_outside(address, bytes, writes);
  // A GPU moves at most 16 bytes at once, and a power of two.
  const Word width = std::min<Word>(bytes & -bytes, 16);
  if (address & (width - 1))
    return stop_at("misaligned access", *array, address, bytes, writes, "at an address that is no multiple of that");
  if (writes && array->space == READ_ONLY)
    return stop_at("out-of-bounds access", *array, address, bytes, writes, "which the program only reads");
  if (const auto other = memory.touch(*array, address, bytes, use, current); other.stamp)
    return stop_racing(*array, address, bytes, writes, other);
  if (launch->counts && array->space != REPORT)
    for (Word done = 0; done < bytes; done += width)
      requests.note(site, *array, address + done, width, writes, current % WARP);
  if (launch->counts && use == ATOMIC) ++launch->counts->atomics[array->space == SHARED];
}

void access(Word address, Word bytes, bool writes, const void* site) {
  touch(address, bytes, writes ? WRITE : READ, site);
}

void atomic(Word address, Word bytes, const void* site) { touch(address, bytes, ATOMIC, site); }

void bad_subscript(int line, const char* type, long long subscript) {
  report("out-of-bounds access", current, "uses subscript %lld of an array of type %s, at line %d", subscript, type,
         line);
  yield();
}

void bad_division(int line) {
  report("division by zero", current, "divides an integer by zero, at line %d", line);
  yield();
}

void wait(State state, int line) {
  threads[current].state = state, threads[current].line = line;
  any_waited = true;
  yield();
}

// Handlers of signals run on the scheduler's stack, which is the one that Python knows.
void poll() {
  if ((handlers_due = call->is_due())) yield();
}

void barrier(int line) { wait(AT_BARRIER, line); }

// A lane whose source would lie past its group of `width` lanes keeps its own value.
unsigned source_lane(Exchange kind, unsigned lane, unsigned operand, unsigned width) {
  const unsigned first = lane & ~(width - 1), last = first + width - 1;
  switch (kind) {
    case SHUFFLE: return first + (operand & (width - 1));
    case SHUFFLE_UP: return lane >= first + operand ? lane - operand : lane;
    case SHUFFLE_DOWN: return lane + operand <= last ? lane + operand : lane;
    case SHUFFLE_XOR: return (lane ^ operand) <= last ? lane ^ operand : lane;
    default: return lane;
  }
}

Word exchange(Exchange kind, unsigned mask, Word value, int operand, int width, int line) {
  Thread& thread = threads[current];
  thread.kind = kind, thread.mask = mask, thread.offered = value;
  thread.source = source_lane(kind, current % WARP, operand & (WARP - 1), width) % WARP;
  if (!(mask >> current % WARP & 1))
    report("divergent barrier", current, "is not in the mask %#x that it gives at line %d", mask, line);
  wait(AT_EXCHANGE, line);
  return thread.received;
}

bool is_checked() { return launch->view_count; }

// An access by an instruction that reaches only shared memory, or only global memory.
void access_in(bool shared, const void* pointer, Word bytes, bool writes, const void* site) {
  if (!is_checked()) return;
  const Word address = Word(pointer);
  const Memory::Array* array = memory.find(address, bytes, writes);
  if (!array) return stop_outside(address, bytes, writes);
  if ((array->space == SHARED) != shared)
    return stop_at("out-of-bounds access", *array, address, bytes, writes, "which that instruction cannot reach");
  access(address, bytes, writes, site);
}

void matrix(Exchange kind, const Fragments& mine, int line, const void* site) {
  if (kind == LOAD_MATRICES && current % WARP < 8 * mine.count) access_in(true, mine.a, 16, false, site);
  exchange(kind, ~0u, Word(&mine), 0, WARP, line);
}

// The data arrive as late as they may: when the thread waits for them.
void copy_async(void* shared, const void* global, Word bytes, bool valid, const void* site) {
  if (valid) access_in(false, global, bytes, false, site);
  access_in(true, shared, bytes, true, site);
  Thread& thread = threads[current];
  thread.copies.push_back({shared, bytes, {}, thread.groups});
  if (valid) memcpy(thread.copies.back().data, global, bytes);
  if (is_checked()) memory.stamp(Word(shared), bytes, IN_FLIGHT + memory.clock.now + current);
}

void commit_copies() { ++threads[current].groups; }

void await_copies(unsigned groups) {
  Thread& thread = threads[current];
  for (; !thread.copies.empty() && thread.copies.front().group + groups < thread.groups; thread.copies.pop_front()) {
    const Copy& copy = thread.copies.front();
    memcpy(copy.shared, copy.data, copy.bytes);
    if (is_checked()) memory.stamp(Word(copy.shared), copy.bytes, memory.clock.now + current);
  }
}

hopper::Block& block_state() { return asynchronous ? *asynchronous : asynchronous.emplace(*launch->port); }

bool reported(hopper::Fault fault, unsigned thread) {
  if (fault.kind) report(fault.kind, thread, "%s", fault.detail);
  return fault.kind;
}

void stop_if(hopper::Fault fault) {
  if (reported(fault, current)) yield();
}

// Opening an mbarrier is a plain write, which needs a barrier between it and the uses.
void use_mbarrier(const void* object, bool opens) {
  Counts* const counts = std::exchange(launch->counts, nullptr);
  if (is_checked()) access(Word(object), 8, opens, nullptr);
  launch->counts = counts;
  if (!opens && !block_state().is_valid(object))
    stop_if({"bad instruction", "uses an mbarrier that is not initialised"});
}

void mbarrier(Signal signal, const void* object, unsigned operand) {
  use_mbarrier(object, signal == INITIALISE);
  hopper::Block& block = block_state();
  if (signal == INITIALISE) stop_if(block.initialise(object, operand));
  if (signal == ARRIVE) stop_if(block.arrive(object, operand, current));
  if (signal != AWAIT || block.has_passed(object, operand, current)) return;
  threads[current].mbarrier = object, threads[current].parity = operand;
  wait(AT_MBARRIER, 0);
}

// One row of a box, of which the part that lies outside the array stays zero.
void read_row(const TensorMap& map, const long long* at, char* row) {
  const long long first = std::max(at[0], 0ll), end = std::min<long long>(at[0] + map.box[0], map.extents[0]);
  Word address = map.address + first * map.itemsize;
  for (unsigned axis = 1; axis < map.rank; ++axis) {
    if (Word(at[axis]) >= map.extents[axis]) return;
    address += at[axis] * map.strides[axis];
  }
  if (first >= end) return;
  const Word bytes = (end - first) * map.itemsize;
  const Memory::Array* array = is_checked() ? memory.find(address, bytes, false) : nullptr;
  if (is_checked() && !array) return stop_outside(address, bytes, false);
  if (address % 16) return stop_if({"misaligned access", "copies a box whose rows start at no multiple of 16 bytes"});
  memcpy(row + (first - at[0]) * map.itemsize, (const void*)address, bytes);
  if (launch->counts) count_bulk_load(*array, address, bytes, *launch->counts);
}

void copy_box(void* shared, const void* object, const TensorMap& map, const int* corner, unsigned rank) {
  use_mbarrier(object, false);
  if (rank != map.rank || map.box[0] * map.itemsize != 128)
    stop_if({"bad instruction", "gives a tensor map of another rank, or with rows that are not 128 bytes"});
  Word rows = 1;
  for (unsigned axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  std::vector<char> data(128 * rows);
  for (Word row = 0; row < rows; ++row) {
    long long at[5] = {corner[0]};
    for (Word axis = 1, rest = row; axis < rank; rest /= map.box[axis++])
      at[axis] = corner[axis] + (long long)(rest % map.box[axis]);
    read_row(map, at, &data[128 * row]);
  }
  stop_if(block_state().start_copy(shared, std::move(data), object, current));
}

// Scheduling

void settle() {
  if (launch->counts) requests.settle(*launch->counts);
}

// The life of a fiber: it runs the thread that it is given, and the following ones for as long as none has waited.
void work() {
  for (;;) {
    if (++launch->port->ticks % TICKS == 0) poll();
    launch->entry(launch->parameters);
    Thread& finished = threads[current];
    finished.state = DONE;
    if (any_waited || current + 1 == thread_count) {
      idle[idle_count++] = finished.fiber;
      yield();
      continue;
    }
    if (++current % WARP == 0) settle();
    threads[current].fiber = finished.fiber;
    launch->port->thread = threads[current].index;
  }
}

void resume(unsigned number) {
  Thread& thread = threads[current = number];
  if (thread.state == FRESH) {
    if (!idle_count) {
      fibers[fibers_started].restart(fibers_started, work);
      idle[idle_count++] = &fibers[fibers_started++];
    }
    thread.fiber = idle[--idle_count];
  }
  launch->port->thread = thread.index;
  scheduler.switch_to(*thread.fiber);
  while (std::exchange(handlers_due, false)) {
    call->run_handlers();
    if (call->is_stopped()) launch->fault = "interrupted";
    else scheduler.switch_to(*threads[current].fiber);
  }
}

void report_divergence(unsigned waiting, unsigned other) {
  Text where = {"has ended"};
  if (threads[other].state != DONE) snprintf(where.text, sizeof where.text, "waits at line %d", threads[other].line);
  report("divergent barrier", waiting, "waits at line %d for %s, which %s", threads[waiting].line,
         thread_name(other).text, where.text);
}

// All 32 lanes must come to one and the same matrix instruction.
bool complete_matrix(unsigned first, unsigned leader, unsigned present) {
  const Fragments *lanes[WARP], &own = *(const Fragments*)threads[first + leader].offered;
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const Fragments* other = present >> lane & 1 ? (const Fragments*)threads[first + lane].offered : nullptr;
    lanes[lane] = other;
    if (!other || other->format != own.format || other->count != own.count || other->transposed != own.transposed) {
      report("divergent barrier", first + leader, "runs a matrix instruction without lane %u of its warp", lane);
      return false;
    }
  }
  const Exchange kind = threads[first].kind;
  if (kind >= GROUP_FENCE) return !reported(block_state().run(kind, lanes, first), first);
  (kind == MULTIPLY ? matrices::multiply : matrices::load)(lanes);
  return true;
}

// Completes each shuffle or __syncwarp that all of its lanes have reached. Lanes that have ended do not take part.
bool complete_exchanges(unsigned first, unsigned lanes) {
  Thread* warp = threads + first;
  bool progress = false;
  int stuck = -1, absent = -1;
  for (unsigned leader = 0; leader < lanes; ++leader) {
    if (warp[leader].state != AT_EXCHANGE) continue;
    const unsigned mask = warp[leader].mask;
    const Exchange kind = warp[leader].kind;
    unsigned present = 0, missing = 0;
    for (unsigned lane = 0; lane < lanes; ++lane) {
      if (!(mask >> lane & 1) || warp[lane].state == DONE) continue;
      const bool here = warp[lane].state == AT_EXCHANGE && warp[lane].mask == mask && warp[lane].kind == kind;
      (here ? present : missing) |= 1u << lane;
    }
    if (missing) {
      if (warp[__builtin_ctz(missing)].state != AT_MBARRIER) stuck = leader, absent = __builtin_ctz(missing);
      continue;
    }
    if (kind >= LOAD_MATRICES && !complete_matrix(first, leader, present)) return false;
    const Stamp now = memory.clock.tick();
    for (unsigned lane = 0; lane < lanes; ++lane) {
      if (!(present >> lane & 1)) continue;
      warp[lane].received = present >> warp[lane].source & 1 ? warp[warp[lane].source].offered : POISON;
      warp[lane].state = READY;
      for (unsigned other = 0; kind == SYNCWARP && other < lanes; ++other)  // A shuffle does not order memory.
        if (present >> other & 1) memory.clock.met[first + lane][other] = now;
    }
    progress = true;
  }
  if (!progress && stuck >= 0) report_divergence(first + stuck, first + absent);
  return progress;
}

void run_warp(unsigned first) {
  const unsigned lanes = std::min(WARP, thread_count - first);
  do {
    for (unsigned number = first; number < first + lanes && !launch->fault; ++number)
      if (threads[number].state <= READY) resume(number);
  } while (any_waited && !launch->fault && complete_exchanges(first, lanes));
  settle();
}

// Whether a thread that waited at an mbarrier can go on. If some wait and none ever will, the GPU would hang.
bool pass_mbarriers() {
  if (!asynchronous) return false;
  int waiting = -1;
  do {
    bool progress = false;
    for (unsigned number = thread_count; number--;) {
      Thread& thread = threads[number];
      if (thread.state != AT_MBARRIER) continue;
      waiting = number;
      if (asynchronous->has_passed(thread.mbarrier, thread.parity, number)) thread.state = READY, progress = true;
    }
    if (progress || waiting < 0) return progress;
  } while (asynchronous->land_copy());
  report("hang", waiting, "waits for an mbarrier's phase of parity %u, which nothing is left to complete",
         threads[waiting].parity);
  return false;
}

// Whether the block waits at a barrier, which then opens.
bool open_barrier() {
  unsigned waiting = 0;
  while (waiting < thread_count && threads[waiting].state == DONE) ++waiting;
  if (waiting == thread_count) return false;
  for (unsigned number = 0; number < thread_count; ++number) {
    if (threads[number].state == DONE || threads[number].line != threads[waiting].line)
      return report_divergence(waiting, number), false;
    threads[number].state = READY;
  }
  memory.clock.barrier = memory.clock.tick();
  if (asynchronous) asynchronous->meet_at_barrier();
  return true;
}

Triple unflatten(Word number, Triple shape) {
  return {unsigned(number % shape.x), unsigned(number / shape.x % shape.y), unsigned(number / shape.x / shape.y)};
}

void run_block(Word number) {
  launch->port->block = unflatten(number, launch->grid);
  memory.clock.block = memory.clock.barrier = memory.clock.tick();
  for (const View& array : memory.arrays)
    if (array.space == SHARED) memset((void*)array.low, 0xff, array.high - array.low);
  for (Thread* thread = threads; thread < threads + thread_count; ++thread) {
    thread->state = FRESH;
    if (!thread->copies.empty()) thread->copies.clear();
  }
  any_waited = false;
  asynchronous.reset();
  do {
    for (unsigned first = 0; first < thread_count && !launch->fault; first += WARP) {
      run_warp(first);
      if (!any_waited) return;
    }
  } while (!launch->fault && (pass_mbarriers() || (!launch->fault && open_barrier())));
}

bool run_launch(Launch* given) try {
  launch = given;
  *launch->port = {{}, {}, launch->block, launch->grid, access, barrier, exchange, bad_subscript, bad_division,
                   matrix, copy_async, commit_copies, await_copies, mbarrier, copy_box, atomic, poll};
  thread_count = launch->block.x * launch->block.y * launch->block.z;
  for (unsigned number = 0; number < thread_count; ++number) threads[number].index = unflatten(number, launch->block);
  fibers_started = idle_count = 0;
  requests.clear();
  memory.begin_launch(launch->views, launch->view_count);
  for (Word n = 0; n < launch->block_count && !launch->fault; ++n) {
    run_block(launch->first_block + n);
    if (asynchronous && !launch->fault) reported(asynchronous->finish(), 0);
  }
  memory.end_launch();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace

// Returns false if the host ran out of memory. The block has at most MAX_THREADS threads.
extern "C" __attribute__((visibility("default"))) bool simulate(Launch* given, const ps::Caller* caller) {
  ps::Call own{*caller};
  call = &own;
  const bool had_memory = run_launch(given);
  own.end();
  return had_memory;
}
