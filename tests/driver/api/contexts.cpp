// Contexts, and each thread's stack of them.
#include "driver.h"

namespace {

// Dead ones stay, so that their handles can be told from made-up ones.
auto& contexts = everlasting<std::set<CUcontext>>();
auto& primaries = everlasting<std::map<CUdevice, CUcontext>>();
CUresult fault = CUDA_SUCCESS;

// Of a type without a destructor, since PyCUDA pops contexts while a thread ends.
thread_local struct {
  CUcontext entries[64];
  int depth;

  CUcontext top() const { return depth ? entries[depth - 1] : nullptr; }
  void push(CUcontext context) {
    if (depth == 64) throw Lacking{"room for contexts that are pushed and never popped"};
    entries[depth++] = context;
  }
} stack;

CUcontext alive(CUcontext context) {
  require(contexts.count(context), CUDA_ERROR_INVALID_CONTEXT);
  require(context->id, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return context;
}

CUcontext blank(CUdevice device, bool is_primary) {
  require(0 <= device && device < device_count(), CUDA_ERROR_INVALID_DEVICE);
  return *contexts.insert(new CUctx_st{device, is_primary}).first;
}

CUcontext primary(CUdevice device) {
  if (!primaries.count(device)) primaries.emplace(device, blank(device, true));
  return primaries[device];
}

CUcontext retain(CUcontext context) {
  static u64 last_id = 0;
  if (!context->id) {
    require_no_fault();
    context->id = ++last_id;
    context->default_stream = std::make_shared<CUstream_st>(CUstream_st{context, false});
    ++count("contexts");
  }
  ++context->users;
  return context;
}

void destroy(CUcontext context) {
  if (!context->id) return;
  destroy_streams_of(context);
  destroy_events_of(context);
  destroy_graphs_of(context);
  unload_modules_of(context);
  free_memory_of(context);
  context->id = 0;
  --count("contexts");
}

void create(CUcontext* context, CUdevice device) { stack.push(*context = retain(blank(device, false))); }

}  // namespace

void note_fault(CUresult status) { fault = fault ? fault : status; }

void require_no_fault() { require(fault == CUDA_SUCCESS, fault); }

CUcontext current_context() {
  alive(stack.top());
  require_no_fault();
  return stack.top();
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return serve(__func__, [&] { *context = retain(primary(device)); });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return serve(__func__, [&] {
    require(primary(device)->users > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (!--primary(device)->users) destroy(primary(device));
  });
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return serve(__func__, [&] { destroy(primary(device)); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return serve(__func__, [&] {
    *flags = 0;
    *active = primary(device)->id != 0;
  });
}

CUresult cuCtxCreate_v2(CUcontext* context, unsigned, CUdevice device) {
  return serve(__func__, [&] { create(context, device); });
}

CUresult cuCtxCreate_v4(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) {
  return serve(__func__, [&] { create(context, device); });
}

CUresult cuCtxDestroy(CUcontext context) {
  return serve(__func__, [&] {
    require(!alive(context)->is_primary, CUDA_ERROR_INVALID_CONTEXT);
    destroy(context);
    stack.depth -= stack.top() == context;
  });
}

// PyCUDA ends a context this way, a primary one too if it is dropped without `detach`.
// The real driver leaves a primary one current.
CUresult cuCtxDetach(CUcontext context) {
  return serve(__func__, [&] {
    require(alive(context) == stack.top(), CUDA_ERROR_INVALID_CONTEXT);
    if (context->is_primary) return;
    if (!--context->users) destroy(context);
    --stack.depth;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return serve(__func__, [&] {
    require(contexts.count(context), CUDA_ERROR_INVALID_CONTEXT);
    stack.push(context->is_primary ? context : alive(context));
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return serve(__func__, [&] {
    require(stack.depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (context) *context = stack.top();
    --stack.depth;
  });
}

// What cudaSetDevice does: it replaces the top of the stack.
CUresult cuCtxSetCurrent(CUcontext context) {
  return serve(__func__, [&] {
    if (context) alive(context);
    stack.depth -= stack.depth > 0;
    if (context) stack.push(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return serve(__func__, [&] { *context = stack.top(); });
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return serve(__func__, [&] { *id = alive(context ? context : stack.top())->id; });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return serve(__func__, [&] { *device = alive(stack.top())->device; });
}

CUresult cuCtxSynchronize() {
  return serve(__func__, [&] {
    const CUcontext context = current_context();
    forbid_in_capture();
    synchronize(context);
    require_no_fault();
  });
}

extern "C" int mockStackDepth() { return stack.depth; }
