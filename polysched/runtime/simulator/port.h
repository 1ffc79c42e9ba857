// All that a compiled program and the engine know of each other.
#pragma once

namespace __sim {

using Word = unsigned long long;

struct Triple {
  unsigned x, y, z;
};

enum Exchange {
  SYNCWARP, SHUFFLE, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_XOR,
  // These need a whole warp.
  LOAD_MATRICES, MULTIPLY, GROUP_FENCE, GROUP_MULTIPLY, GROUP_COMMIT, GROUP_WAIT, GROUP_REGISTERS,
};

enum Signal { INITIALISE, ARRIVE, AWAIT };

enum Format { F16, BF16, TF32 };

// One thread's share of a matrix instruction: its registers, in `a` the row that it names, or descriptors.
struct Fragments {
  void* d;
  const void *a, *b;
  Format format;
  unsigned count;
  bool transposed, right_transposed;
  Word left, right;
  bool adds;
};

// What stands for the driver's tensor map. Mirrored in boxes.py. The fastest axis is first, and strides are in bytes.
struct TensorMap {
  Word address, extents[5], strides[5];
  unsigned box[5], rank, itemsize;
};

// Where the dynamic shared memory starts, as a descriptor counts.
constexpr Word POOL_ADDRESS = 1024;

constexpr unsigned TICKS = 1 << 12;

// Each program has one. The engine fills it in before it runs a thread.
struct Port {
  Triple thread, block, block_shape, grid_shape;
  void (*access)(Word address, Word bytes, bool writes, const void* site);
  void (*barrier)(int line);
  Word (*exchange)(Exchange kind, unsigned mask, Word value, int operand, int width, int line);
  void (*bad_subscript)(int line, const char* type, long long subscript);
  void (*bad_division)(int line);
  void (*matrix)(Exchange kind, const Fragments& mine, int line, const void* site);
  void (*copy_async)(void* shared, const void* global, Word bytes, bool valid, const void* site);
  void (*commit_copies)();
  void (*await_copies)(unsigned groups);
  void (*mbarrier)(Signal signal, const void* object, unsigned operand);
  void (*copy_box)(void* shared, const void* mbarrier, const TensorMap& map, const int* corner, unsigned rank);
  void (*atomic)(Word address, Word bytes, const void* site);
  void (*poll)();  // A thread calls it after every TICKS iterations of its loops, and may never come back.
  unsigned ticks;
  char* pool;  // The dynamic shared memory. The program fills these two in.
  Word pool_bytes;
};

// Runs one thread of a kernel. The parameters are packed as for cuLaunchKernel: in order, each aligned to its size.
using Entry = void (*)(const char* parameters);

}  // namespace __sim
