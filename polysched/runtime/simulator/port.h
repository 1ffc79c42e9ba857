// All that a compiled program and the engine know of each other.
#pragma once

namespace __sim {

using Word = unsigned long long;

struct Triple {
  unsigned x, y, z;
};

enum Exchange { SYNCWARP, SHUFFLE, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR, LOAD_MATRICES, MULTIPLY };

enum Format { F16, BF16, TF32 };

// One thread's share of a matrix instruction: its registers, or in `a` the row that it names.
struct Fragments {
  void* d;
  const void *a, *b;
  Format format;
  unsigned count;
  bool transposed;
};

// Each program has one. The engine fills it in before it runs a thread.
struct Port {
  Triple thread, block, block_shape, grid_shape;
  void (*access)(Word address, Word bytes, bool writes, const void* site);
  void (*barrier)(int line);
  Word (*exchange)(Exchange kind, unsigned mask, Word value, int operand, int width, int line);
  void (*bad_subscript)(int line, const char* type, long long subscript);
  void (*bad_division)(int line);
  void (*matrix)(Exchange kind, const Fragments& mine, int line, const void* site);
  void (*copy_async)(void* shared, const void* global, Word bytes, const void* site);
  void (*commit_copies)();
  void (*await_copies)(unsigned groups);
};

// Runs one thread of a kernel. The parameters are packed as for cuLaunchKernel: in order, each aligned to its size.
using Entry = void (*)(const char* parameters);

}  // namespace __sim
