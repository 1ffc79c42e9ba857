// The objects behind the driver's handles, and what each file of entry points offers the others.
#pragma once

#include <deque>
#include <optional>

#include "serving.h"

// devices.cpp

int device_count();
int architecture();
int attribute(CUdevice_attribute which);
long driver_version();

// contexts.cpp

struct CUctx_st {
  CUdevice device;
  bool is_primary;
  int users = 0;
  u64 id = 0;  // 0 while it is dead.
  std::shared_ptr<CUstream_st> default_stream = nullptr;
};

// It is alive, and no kernel has faulted.
CUcontext current_context();
// As on a GPU, all later work in the process is refused with this status.
void note_fault(CUresult status);
void require_no_fault();

// memory.cpp

// Null unless the bytes lie in one allocation. With `on`, it has to be that device's.
u8* device_bytes(u64 address, u64 bytes, std::optional<CUdevice> on = std::nullopt);
ptx::GlobalMemory global_memory(CUcontext context, std::vector<u64>* module_variables = nullptr);
void free_block(u64 address);
void free_memory_of(CUcontext context);

// streams.cpp

using Work = std::function<void()>;

// The point after the first `position` pieces of work of a stream.
struct Mark {
  std::shared_ptr<CUstream_st> stream;
  u64 position;
};

struct CUgraph_st {
  CUcontext context = nullptr;
  std::vector<Work> chain;
};

struct CUstream_st {
  struct Queued {
    std::vector<Mark> after;
    Work work;
  };

  CUcontext context;
  bool blocks;  // Whether it is in order with the default stream.
  std::deque<Queued> queue = {};
  u64 finished = 0;
  std::shared_ptr<CUgraph_st> capture = nullptr;
  bool capture_is_spoilt = false;
};

using Stream = std::shared_ptr<CUstream_st>;

// It belongs to the current context.
Stream stream_of(CUstream handle);
void enqueue(const Stream& stream, Work work, std::vector<Mark> after = {});
Mark end_of(const Stream& stream);
void finish(const Mark& mark);
void synchronize(const Stream& stream);
void synchronize(CUcontext context);
// For a call that waits for the GPU: it is refused during any capture, and spoils that.
void forbid_in_capture();
void destroy_streams_of(CUcontext context);

// events.cpp

// A launch takes 1 µs, and 1 ns for each thread. So the fastest of some schedules is known, and no time means more.
extern u64 clock_nanoseconds;
void destroy_events_of(CUcontext context);

// graphs.cpp

CUgraph adopt(std::shared_ptr<CUgraph_st> graph);
void destroy_graphs_of(CUcontext context);

// modules.cpp

struct CUfunc_st {
  CUcontext context;
  std::weak_ptr<CUmod_st> module;
  const ptx::Program* program;
  const ptx::Function* kernel;
  int registers;
  u64 most_dynamic_bytes;
};

// It belongs to the current context.
std::shared_ptr<CUfunc_st> function_of(CUfunction handle);
int most_threads(const CUfunc_st& function);
void unload_modules_of(CUcontext context);

// launches.cpp

// Checks a launch and copies its arguments, which come either as `pointers` or in `extra`.
Work prepared_launch(CUfunction function, ptx::Launch launch, void** pointers, void** extra);

// cubin.cpp

struct Cubin {
  std::string ptx;
  std::map<std::string, int> registers;  // By kernel.
};

Cubin read_cubin(const u8* image);
