// Events, which order streams and read the clock.
#include "driver.h"

struct CUevent_st {
  CUcontext context;
  bool is_timed;
  std::optional<Mark> mark = std::nullopt;
  u64 nanoseconds = 0;

  bool is_pending() const { return mark && mark->stream->finished < mark->position; }
};

u64 clock_nanoseconds = 0;

namespace {

auto& events = everlasting<Handles<CUevent_st>>("events");

void measure(float* milliseconds, CUevent first, CUevent second) {
  for (const CUevent event : {first, second}) {
    require(events.at(event)->is_timed && event->mark, CUDA_ERROR_INVALID_HANDLE);
    require(!event->is_pending(), CUDA_ERROR_NOT_READY);
  }
  *milliseconds = (second->nanoseconds - first->nanoseconds) / 1e6;
}

}  // namespace

void destroy_events_of(CUcontext context) { events.remove_all_in(context); }

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return serve(__func__, [&] {
    const bool is_timed = !(flags & CU_EVENT_DISABLE_TIMING);
    *event = events.add(std::make_shared<CUevent_st>(CUevent_st{current_context(), is_timed}));
  });
}

CUresult cuEventDestroy(CUevent event) {
  return serve(__func__, [&] { events.remove(event); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return serve(__func__, [&] {
    const auto event = events.at(handle);
    const Stream stream = stream_of(stream_handle);
    require(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    if (stream->capture) throw Lacking{"an event in a capture"};
    enqueue(stream, [event] { event->nanoseconds = clock_nanoseconds; });
    event->mark = end_of(stream);
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return serve(__func__, [&] {
    require(flags == 0);
    if (events.at(event)->mark) enqueue(stream_of(stream), [] {}, {*event->mark});
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return serve(__func__, [&] {
    if (events.at(event)->mark) finish(*event->mark);
    require_no_fault();
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent first, CUevent second) {
  return serve(__func__, [&] { measure(milliseconds, first, second); });
}

CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent first, CUevent second) {
  return serve(__func__, [&] { measure(milliseconds, first, second); });
}
