// What a kernel's accesses would cost on a GPU.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "memory.h"

struct Counts {
  Word accesses[2][5];  // Global loads and stores, of 1, 2, 4, 8 and 16 bytes.
  Word sectors[2];
  Word shared_bytes, bank_conflicts;
  Word atomics[2];  // In global and in shared memory. Each also counts as a store.
};

// A row of a tensor copy, which is counted as vectors of 16 bytes and then single halves.
inline void count_bulk_load(const View& view, Word address, Word bytes, Counts& counts) {
  const Word first = address - view.origin, sectors = (first + bytes - 1) / 32 - first / 32 + 1;
  counts.accesses[0][4] += bytes / 16, counts.accesses[0][1] += bytes % 16 / 2, counts.sectors[0] += sectors;
  if (Word* tally = view.tally) tally[0] += bytes, tally[1] += sectors;
}

// Lanes run one after another here. On a GPU the n-th access that each makes from one instruction is one request.
class Requests {
 public:
  void note(const void* site, const View& view, Word address, Word bytes, bool writes, unsigned lane) {
    Instruction& instruction = instructions[{site, view.space == SHARED, view.tally}];
    instruction.bytes = bytes, instruction.writes = writes, instruction.tally = view.tally;
    instruction.addresses[lane].push_back(address - view.origin);
  }

  // Adds up what one warp has done since it last stopped.
  void settle(Counts& counts) {
    for (auto& [key, instruction] : instructions) {
      const auto count = std::get<bool>(key) ? count_shared : count_global;
      size_t requests = 0;
      for (auto& addresses : instruction.addresses) requests = std::max(requests, addresses.size());
      for (size_t n = 0; n < requests; ++n) count(instruction, n, counts);
      for (auto& addresses : instruction.addresses) addresses.clear();
    }
  }

  void clear() { instructions.clear(); }

 private:
  static constexpr Word SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4;

  struct Instruction {
    Word bytes;
    bool writes;
    Word* tally;
    std::vector<Word> addresses[WARP];

    // Fills `units` with the different pieces of `unit` bytes at which some lanes' n-th accesses start.
    Word* distinct(size_t n, unsigned first, unsigned lanes, Word unit, Word* units, Word& active) const {
      Word* end = units;
      for (unsigned lane = first; lane < first + lanes; ++lane)
        if (n < addresses[lane].size()) *end++ = addresses[lane][n] / unit;
      active = end - units;
      std::sort(units, end);
      return std::unique(units, end);
    }
  };
  std::map<std::tuple<const void*, bool, Word*>, Instruction> instructions;

  static void count_global(const Instruction& instruction, size_t n, Counts& counts) {
    Word sectors[WARP], active;
    const Word touched = instruction.distinct(n, 0, WARP, SECTOR_BYTES, sectors, active) - sectors;
    counts.sectors[instruction.writes] += touched;
    if (Word* tally = instruction.tally) tally[0] += active * instruction.bytes, tally[1] += touched;
    counts.accesses[instruction.writes][__builtin_ctzll(instruction.bytes)] += active;
  }

  // A request is served 128 bytes at a time: a whole warp for words, a half for 8 bytes, a quarter for 16.
  static void count_shared(const Instruction& instruction, size_t n, Counts& counts) {
    const unsigned lanes = WARP * BANK_BYTES / std::max(instruction.bytes, BANK_BYTES);
    for (unsigned first = 0; first < WARP; first += lanes) {
      Word words[WARP], active, depth[BANKS] = {}, deepest = 1;
      const Word* end = instruction.distinct(n, first, lanes, BANK_BYTES, words, active);
      for (const Word* word = words; word < end; ++word) deepest = std::max(deepest, ++depth[*word % BANKS]);
      counts.shared_bytes += active * instruction.bytes;
      counts.bank_conflicts += deepest - 1;
    }
  }
};
