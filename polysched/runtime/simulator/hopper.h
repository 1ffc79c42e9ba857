// What sm_90 does behind the threads' backs, after the PTX manual: mbarrier objects, tensor copies and wgmma.
//
// Everything happens as late as it may. A copy lands when no thread can go on without it, and a product reaches its
// registers when it is waited for. Vector clocks tell whether a copy and a product that share memory are in order.
// Only the 128-byte swizzle is modelled, and only memory that tensor copies alone write.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <vector>

#include "matrices.h"
#include "memory.h"
#include "port.h"

namespace hopper {

using __sim::Fragments;
using __sim::TensorMap;

// A fault's kind, and what the thread did. Both are null if all is well.
struct Fault {
  const char *kind = nullptr, *detail = nullptr;
};

constexpr unsigned WARPS = MAX_THREADS / WARP, MBARRIERS = 32, CHUNK = 16, REGISTERS = 1 << 16;

// For each warp, its products that are known to be over. Then for each mbarrier, its phases that are.
struct Clock : std::array<unsigned, WARPS + MBARRIERS> {
  void join(const Clock& other) {
    for (unsigned n = 0; n < size(); ++n) (*this)[n] = std::max((*this)[n], other[n]);
  }
};

// Bits 4 to 6 of an address are flipped by bits 7 to 9.
inline Word swizzled(Word address) { return address ^ (address >> 7 & 7) << 4; }

class Block {
 public:
  explicit Block(const __sim::Port& port) : port(port), chunks(port.pool_bytes / CHUNK) {}

  Fault initialise(const void* object, unsigned count) {
    if (!mbarriers.count(object) && mbarriers.size() == MBARRIERS) return {"bad instruction", "has too many mbarriers"};
    Mbarrier& one = mbarriers.try_emplace(object, Mbarrier{unsigned(WARPS + mbarriers.size())}).first->second;
    if (one.expected) return {"bad instruction", "initialises an mbarrier that is still valid"};
    one = {one.component, one.completed, count, count};
    return {};
  }

  bool is_valid(const void* object) const { return mbarriers.count(object) && mbarriers.at(object).expected; }

  // `bytes` more are to arrive by tensor copies before the phase is over.
  Fault arrive(const void* object, unsigned bytes, unsigned thread) {
    Mbarrier& one = mbarriers[object];
    if (!one.pending) return {"bad instruction", "arrives at an mbarrier that expects no more threads"};
    one.bytes += bytes, --one.pending;
    one.arrived.join(known[thread]);
    advance(one);
    return {};
  }

  // A parity names the current phase, or else the one before, which is over.
  bool has_passed(const void* object, unsigned parity, unsigned thread) {
    const Mbarrier& one = mbarriers[object];
    if (one.parity == parity) return false;
    known[thread].join(one.published);
    return true;
  }

  // `data` is the box, with its fastest axis in rows of 128 bytes.
  Fault start_copy(const void* to, std::vector<char> data, const void* object, unsigned thread) {
    const Word start = (const char*)to - port.pool;
    if (start >= port.pool_bytes || data.size() > port.pool_bytes - start)
      return {"out-of-bounds access", "copies a box past the dynamic shared memory"};
    if (start % 1024) return {"misaligned access", "copies a swizzled box to an address that is no multiple of 1024"};
    for (Word offset = 0; offset < data.size(); offset += CHUNK) {
      Chunk& chunk = chunks[(start + offset) / CHUNK];
      if (!chunk.is_seen_by(known[thread])) return {"race", "copies a box over one that may not have landed"};
      for (unsigned warp = 0; warp < WARPS; ++warp)
        if (chunk.read[warp] > known[thread][warp]) return {"race", "copies a box over what wgmma may still read"};
      chunk.in_flight = true;
    }
    boxes.push_back({start, std::move(data), object});
    return {};
  }

  // The oldest copy arrives, if there is one.
  bool land_copy() {
    if (boxes.empty()) return false;
    const Box& box = boxes.front();
    Mbarrier& one = mbarriers[box.mbarrier];
    for (Word offset = 0; offset < box.data.size(); offset += CHUNK) {
      const Word to = swizzled(box.start + offset);
      memcpy(port.pool + to, &box.data[offset], CHUNK);
      Chunk& chunk = chunks[to / CHUNK];
      chunk.in_flight = false, chunk.writer = one.component, chunk.written = one.completed + 1;
    }
    one.bytes -= box.data.size();
    advance(one);
    boxes.pop_front();
    return true;
  }

  // wgmma.fence, mma_async, commit_group, wait_group or setmaxnreg, by the whole warp that starts at thread `first`.
  Fault run(__sim::Exchange kind, const Fragments* const* lanes, unsigned first) {
    Warp& warp = warps[first / WARP];
    const Fragments& own = *lanes[0];
    for (Word part : {Word(kind), Word(own.count), own.left, own.right}) warp.history = warp.history * 1000003 + part;
    if (kind == __sim::GROUP_MULTIPLY) return multiply(lanes, first);
    if (kind == __sim::GROUP_FENCE) warp.fenced = true;
    if (kind == __sim::GROUP_COMMIT) ++warp.groups;
    if (kind == __sim::GROUP_REGISTERS) return take_registers(warp, own.count);
    if (kind != __sim::GROUP_WAIT) return {};
    for (; !warp.pending.empty() && warp.pending.front().group + own.count < warp.groups; warp.pending.pop_front()) {
      for (auto [word, value] : warp.pending.front().factors)
        if (*word != value) return {"race", "changes a factor in registers before it has waited for wgmma"};
      for (auto [sum, term] : warp.pending.front().terms)
        *sum = float(warp.pending.front().adds ? *sum + term : term);
      for (unsigned lane = 0; lane < WARP; ++lane) ++known[first + lane][first / WARP];
    }
    warp.fenced &= !warp.pending.empty();
    return {};
  }

  void meet_at_barrier() {
    for (const Clock& other : known) known[0].join(other);
    std::fill(known.begin() + 1, known.end(), known[0]);
  }

  Fault finish() const {
    if (!boxes.empty()) return {"race", "ends while a tensor copy is on its way"};
    for (unsigned n = 0; n < WARPS; ++n) {
      if (!warps[n].pending.empty()) return {"race", "is in a block that ends without waiting for wgmma"};
      if (warps[n].history != warps[n / 4 * 4].history)
        return {"divergent barrier", "is in a block where the four warps of a group do not run the same wgmma"};
    }
    return {};
  }

 private:
  struct Mbarrier {
    unsigned component, completed, expected, pending, parity;
    long long bytes;
    Clock arrived, published;
  };
  struct Box {
    Word start;
    std::vector<char> data;
    const void* mbarrier;
  };
  struct Chunk {
    bool in_flight;
    unsigned writer, written, read[WARPS];

    bool is_seen_by(const Clock& clock) const { return !in_flight && written <= clock[writer]; }
  };
  struct Product {
    unsigned group;
    bool adds;
    std::vector<std::pair<float*, double>> terms;
    std::vector<std::pair<const unsigned*, unsigned>> factors;
  };
  struct Warp {
    bool fenced;
    unsigned issued, groups, registers;
    Word history;
    std::deque<Product> pending;
  };

  const __sim::Port& port;
  std::vector<Chunk> chunks;
  std::vector<Clock> known{MAX_THREADS};
  std::map<const void*, Mbarrier> mbarriers;
  std::deque<Box> boxes;
  Warp warps[WARPS] = {};

  static void advance(Mbarrier& one) {
    if (one.pending || one.bytes) return;
    one.arrived[one.component] = ++one.completed;
    one.published = one.arrived, one.pending = one.expected, one.parity ^= 1;
  }

  // A block starts with as many registers as its threads can all have, in multiples of 8, and shares out no more.
  Fault take_registers(Warp& warp, unsigned count) {
    const unsigned all = port.block_shape.x * port.block_shape.y * port.block_shape.z / WARP;
    if (count % 8 || count < 24 || count > 256 || all % 4)
      return {"bad instruction", "asks for a number of registers that no warp can have, or not in a whole group"};
    warp.registers = count;
    unsigned taken = 0;
    for (const Warp& other : warps) taken += other.registers;
    if (taken > REGISTERS / WARP / all / 8 * 8 * all) return {"hang", "waits for registers that no warp gives up"};
    return {};
  }

  // Line `line` of the matrix that a descriptor gives, with its 16 terms, by the manual's canonical layouts.
  Fault read(Word descriptor, bool transposed, unsigned line, __sim::Format format, unsigned first, float* terms) {
    if (descriptor >> 62 != 1 || descriptor >> 49 & 7)
      return {"bad instruction", "gives a swizzle that is not modelled"};
    const auto field = [&](unsigned bit) { return (descriptor >> bit & 0x3fff) << 4; };
    const Word start = field(0), leading = field(16), stride = field(32);
    for (unsigned k = 0; k < 16; ++k) {
      const Word offset = transposed ? line % 64 * 2 + line / 64 * leading + k % 8 * 128 + k / 8 * stride
                                     : line % 8 * 128 + line / 8 * stride + k * 2;
      const Word at = swizzled(start + offset) - __sim::POOL_ADDRESS;
      if (at >= port.pool_bytes) return {"out-of-bounds access", "gives wgmma a matrix past the dynamic shared memory"};
      Chunk& chunk = chunks[at / CHUNK];
      if (!chunk.written || !chunk.is_seen_by(known[first]))
        return {"race", "gives wgmma a matrix whose copy it has not waited for"};
      chunk.read[first / WARP] = warps[first / WARP].issued;
      terms[k] = matrices::element(format, port.pool + at, 0);
    }
    return {};
  }

  // m64nNk16. Each of the four warps has 16 rows, and in each 8 columns a lane has two pairs, 8 rows apart.
  Fault multiply(const Fragments* const* lanes, unsigned first) {
    Warp& warp = warps[first / WARP];
    const Fragments& own = *lanes[0];
    if (!warp.fenced) return {"race", "runs wgmma with no fence after other uses of its registers"};
    ++warp.issued;
    float a[16][16], b[256][16];
    Fault fault;
    if (own.a) matrices::gather_left(lanes, a);
    for (unsigned row = 0; row < 16 && !own.a && !fault.kind; ++row)
      fault = read(own.left, own.transposed, first / WARP % 4 * 16 + row, own.format, first, a[row]);
    for (unsigned column = 0; column < own.count && !fault.kind; ++column)
      fault = read(own.right, own.right_transposed, column, own.format, first, b[column]);
    if (fault.kind) return fault;
    Product& product = warp.pending.emplace_back(Product{warp.groups, own.adds});
    for (unsigned n = 0; own.a && n < 4 * WARP; ++n) {
      const unsigned* word = (const unsigned*)lanes[n / 4]->a + n % 4;
      product.factors.push_back({word, *word});
    }
    for (unsigned lane = 0; lane < WARP; ++lane)
      for (unsigned i = 0; i < own.count / 2; ++i) {
        const unsigned row = lane / 4 + (i & 2 ? 8 : 0), column = i / 4 * 8 + lane % 4 * 2 + (i & 1);
        double term = 0;
        for (unsigned k = 0; k < 16; ++k) term += double(a[row][k]) * b[column][k];
        product.terms.push_back({(float*)lanes[lane]->d + i, term});
      }
    return {};
  }
};

}  // namespace hopper
