// Streams, and capturing them.
//
// Work runs as late as it may: only when the host waits for it, or for work that was ordered after it. So where an
// order is missing, the reader runs without the writer, and the result is wrong every time.
#include "driver.h"

namespace {

auto& streams = everlasting<Handles<CUstream_st>>("streams");
auto& capturing = everlasting<std::set<Stream>>();
// A GPU's queue has an end too.
constexpr size_t LONGEST_QUEUE = 1024;

void spoil(const Stream& stream, CUresult status) {
  stream->capture_is_spoilt = true;
  throw Refusal{status};
}

// The default stream and the blocking ones each wait for what the other holds.
std::vector<Mark> implicit_order(const Stream& stream) {
  const Stream& default_stream = stream->context->default_stream;
  if (stream->blocks) return {end_of(default_stream)};
  std::vector<Mark> marks;
  if (stream != default_stream) return marks;
  for (const Stream& other : streams.in(stream->context)) {
    if (other->blocks && other->capture) spoil(other, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (other->blocks) marks.push_back(end_of(other));
  }
  return marks;
}

}  // namespace

Stream stream_of(CUstream handle) {
  const CUcontext context = current_context();
  if (!handle || handle == CU_STREAM_LEGACY) return context->default_stream;
  if (handle == CU_STREAM_PER_THREAD) throw Lacking{"the default stream of each thread"};
  require(streams.at(handle)->context == context, CUDA_ERROR_INVALID_HANDLE);
  return streams.at(handle);
}

Mark end_of(const Stream& stream) { return {stream, stream->finished + stream->queue.size()}; }

void enqueue(const Stream& stream, Work work, std::vector<Mark> after) {
  if (stream->capture) {
    require(!stream->capture_is_spoilt, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    if (!after.empty()) spoil(stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    stream->capture->chain.push_back(std::move(work));
    return;
  }
  for (const Mark& mark : implicit_order(stream)) after.push_back(mark);
  stream->queue.push_back({std::move(after), std::move(work)});
  ++count("queued");
  if (stream->queue.size() > LONGEST_QUEUE) finish({stream, stream->finished + 1});
}

void finish(const Mark& mark) {
  CUstream_st& stream = *mark.stream;
  while (stream.finished < mark.position) {
    const CUstream_st::Queued next = std::move(stream.queue.front());
    stream.queue.pop_front();
    ++stream.finished;
    --count("queued");
    for (const Mark& earlier : next.after) finish(earlier);
    next.work();
  }
}

void synchronize(const Stream& stream) {
  if (stream->capture) spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  if (stream == stream->context->default_stream)
    for (const Mark& mark : implicit_order(stream)) finish(mark);
  finish(end_of(stream));
  require_no_fault();
}

void synchronize(CUcontext context) {
  finish(end_of(context->default_stream));
  for (const Stream& stream : streams.in(context)) finish(end_of(stream));
}

void forbid_in_capture() {
  for (const Stream& stream : capturing) stream->capture_is_spoilt = true;
  require(capturing.empty(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void destroy_streams_of(CUcontext context) {
  synchronize(context);
  streams.remove_all_in(context);
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return serve(__func__, [&] {
    *stream = streams.add(std::make_shared<CUstream_st>(CUstream_st{current_context(), flags == CU_STREAM_DEFAULT}));
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return serve(__func__, [&] {
    finish(end_of(streams.at(stream)));
    capturing.erase(streams.at(stream));
    streams.remove(stream);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return serve(__func__, [&] { synchronize(stream_of(stream)); });
}

CUresult cuStreamQuery(CUstream stream) {
  return serve(__func__, [&] { require(stream_of(stream)->queue.empty(), CUDA_ERROR_NOT_READY); });
}

// Every mode is taken for the strictest.
CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode) {
  return serve(__func__, [&] {
    const Stream stream = stream_of(handle);
    require(stream != stream->context->default_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    stream->capture = std::make_shared<CUgraph_st>();
    stream->capture_is_spoilt = false;
    capturing.insert(stream);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return serve(__func__, [&] {
    const Stream stream = stream_of(handle);
    require(capturing.erase(stream), CUDA_ERROR_ILLEGAL_STATE);
    const auto captured = std::move(stream->capture);
    *graph = nullptr;
    require(!stream->capture_is_spoilt, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = adopt(captured);
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return serve(__func__, [&] {
    const bool is_default = !handle || handle == CU_STREAM_LEGACY;
    const Stream stream = is_default ? stream_of(handle) : streams.at(handle);  // It may be of any context.
    if (!stream->capture) *status = CU_STREAM_CAPTURE_STATUS_NONE;
    else *status = stream->capture_is_spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}
