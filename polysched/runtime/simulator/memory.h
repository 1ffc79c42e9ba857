// The arrays that a kernel may touch, and who touched each element last.
#pragma once

#include <algorithm>
#include <vector>

#include "fibers.h"
#include "port.h"

using __sim::Word;

enum Space : Word { READ_ONLY, WRITABLE, SHARED, REPORT };  // Any thread may write a REPORT word, unseen.

struct Axis {
  Word stride, extent;
};

// `axes`, widest first, give the elements between `low` and `high`. With none, every byte there belongs to the array.
struct View {
  const char* name;
  Word low, high, itemsize;
  Space space;
  Word origin;  // What would lie at the start of an allocation on a GPU.
  Word rank;
  const Axis* axes;
  Word* tally;  // If not null, a counted run adds to it the bytes asked of this array, and after that their sectors.

  bool holds(Word address, Word bytes) const {
    if (address < low || address >= high || bytes > high - address) return false;
    for (Word done = 0; rank && done < bytes; done += itemsize) {
      Word offset = address + done - low;
      for (const Axis* axis = axes; axis < axes + rank; ++axis)
        offset -= std::min(offset / axis->stride, axis->extent - 1) * axis->stride;
      if (offset >= itemsize) return false;
    }
    return true;
  }
  Word distance(Word address) const { return address < low ? low - address : address < high ? 0 : address - high; }
};

// An access: the time, and below it the thread's number in its block.
using Stamp = Word;
constexpr unsigned THREAD_BITS = 10, MAX_THREADS = 1 << THREAD_BITS, WARP = 32;

// Set in the stamp of a write that has been started, and not yet waited for.
constexpr Stamp IN_FLIGHT = 1ull << 63;

inline unsigned thread_of(Stamp stamp) { return stamp % MAX_THREADS; }

// Ticks when a block starts and when a barrier opens. It never runs back, so old stamps need no erasing.
struct Clock {
  Stamp now = 0, launch, block, barrier;
  Stamp met[MAX_THREADS][WARP] = {};  // When each thread last passed a __syncwarp with each lane of its warp.

  Stamp tick() { return now += MAX_THREADS; }

  // Whether a GPU might run `earlier` after, or together with, what `thread` does now.
  bool unordered(Stamp earlier, unsigned thread, Space space) const {
    if (earlier & IN_FLIGHT) return earlier - IN_FLIGHT >= block;
    if (earlier < block) return earlier >= launch && space != SHARED;
    const unsigned other = thread_of(earlier);
    if (earlier < barrier || other == thread) return false;
    return other / WARP != thread / WARP || earlier >= met[thread][other % WARP];
  }
};

// Reads do not race with one another, and nor do atomic updates.
enum Use { READ, ATOMIC, WRITE };

// Two readers are enough: a writer can be only one of them. The first is the oldest that is still unordered.
// The same holds for atomic updates.
struct Cell {
  Stamp write, shared[2][2];
};

// The cells of a run of arrays that overlap. Past 2 * END elements, only the first and the last END have any.
struct Shadow {
  static constexpr Word END = 1 << 23;
  Word low, high, shift, count, first_cell;

  Word cells() const { return std::min(count, 2 * END); }
};

class Memory {
 public:
  struct Array : View {
    int shadow = -1;
  };
  struct Conflict {
    Stamp stamp = 0;
    bool wrote = false;
  };

  Clock clock;
  std::vector<Array> arrays;

  void begin_launch(const View* views, Word count) {
    clock.launch = clock.tick();
    arrays.clear();
    shadows.clear();
    for (Word n = 0; n < count; ++n) arrays.push_back({views[n]});
    std::stable_sort(arrays.begin(), arrays.end(), [](auto& a, auto& b) { return a.low < b.low; });
    Word needed = 0;
    for (auto first = arrays.begin(), last = first; first != arrays.end(); first = last) {
      Word high = first->high, itemsize = first->itemsize;
      bool written = false;
      for (; last != arrays.end() && (last == first || last->low < high); ++last) {
        high = std::max(high, last->high), itemsize = std::min(itemsize, last->itemsize);
        written |= last->space == WRITABLE || last->space == SHARED;
      }
      if (!written) continue;
      for (auto array = first; array != last; ++array) array->shadow = shadows.size();
      shadows.push_back({first->low, high, Word(__builtin_ctzll(itemsize)), (high - first->low) / itemsize, needed});
      needed += shadows.back().cells();
    }
    if (needed > capacity) {
      release();
      cells = (Cell*)reserve(needed * sizeof(Cell));
      capacity = needed;
    }
  }

  void end_launch() {
    if (capacity > Shadow::END) release();
  }

  // For a write, an array that may be written is preferred to one that only overlaps it.
  const Array* find(Word address, Word bytes, bool writes) const {
    const Array* found = nullptr;
    for (const Array& array : arrays)
      if (array.holds(address, bytes)) {
        if (!writes || array.space != READ_ONLY) return &array;
        found = &array;
      }
    return found;
  }

  // Notes an access, and returns an earlier one that it races with, if there is any.
  Conflict touch(const Array& array, Word address, Word bytes, Use use, unsigned thread) {
    if (array.shadow < 0) return {};
    const Shadow& shadow = shadows[array.shadow];
    const Stamp stamp = clock.now + thread;
    const auto unordered = [&](Stamp earlier) { return clock.unordered(earlier, thread, array.space); };
    const Word offset = address - shadow.low, skipped = shadow.count - shadow.cells();
    for (Word n = offset >> shadow.shift; n <= (offset + bytes - 1) >> shadow.shift; ++n) {
      if (n - Shadow::END < skipped) continue;
      Cell& cell = cells[shadow.first_cell + (n < Shadow::END ? n : n - skipped)];
      if (unordered(cell.write)) return {cell.write, true};
      for (Use other : {READ, ATOMIC})
        for (Stamp earlier : cell.shared[other])
          if (other != use && unordered(earlier)) return {earlier, other == ATOMIC};
      if (use == WRITE) cell = {stamp, {}};
      else cell.shared[use][unordered(cell.shared[use][0])] = stamp;
    }
    return {};
  }

  // Stamps a part of shared memory as written, with no questions asked.
  void stamp(Word address, Word bytes, Stamp write) {
    const Shadow& shadow = shadows[find(address, bytes, true)->shadow];
    std::fill_n(cells + shadow.first_cell + (address - shadow.low), bytes, Cell{write, {}});
  }

 private:
  std::vector<Shadow> shadows;
  Cell* cells = nullptr;
  Word capacity = 0;

  void release() {
    if (cells) munmap(cells, capacity * sizeof(Cell));
    cells = nullptr, capacity = 0;
  }
};
