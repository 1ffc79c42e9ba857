// Copies and fills. The host's memory is pageable: a copy reads it at once, and one that writes it waits.
#include <cstring>

#include "driver.h"

namespace {

u8* checked(u64 address, u64 bytes) {
  u8* found = device_bytes(address, bytes);
  require(found || !bytes);
  return found;
}

// Queues work on bytes of the device, which have to be there both now and when it runs.
void enqueue_on(const Stream& stream, u64 address, u64 bytes, std::function<void(u8*)> work) {
  checked(address, bytes);
  if (!bytes) return;
  enqueue(stream, [=] {
    if (u8* found = device_bytes(address, bytes)) work(found);
    else note_fault(CUDA_ERROR_ILLEGAL_ADDRESS);
  });
}

void to_device(const Stream& stream, u64 to, const void* from, u64 bytes) {
  if (stream->capture) throw Lacking{"a copy from the host in a capture"};
  const std::vector<u8> staged(static_cast<const u8*>(from), static_cast<const u8*>(from) + bytes);
  enqueue_on(stream, to, bytes, [staged](u8* target) { std::memcpy(target, staged.data(), staged.size()); });
}

void to_host(const Stream& stream, void* to, u64 from, u64 bytes) {
  checked(from, bytes);
  synchronize(stream);
  if (bytes) std::memcpy(to, checked(from, bytes), bytes);
  count("bytes copied to the host") += bytes;
}

void within_device(const Stream& stream, u64 to, u64 from, u64 bytes) {
  checked(from, bytes);
  enqueue_on(stream, to, bytes, [=](u8* target) { std::memmove(target, checked(from, bytes), bytes); });
}

template <class Item> void fill(const Stream& stream, u64 to, Item value, u64 items) {
  require(to % sizeof value == 0);
  enqueue_on(stream, to, items * sizeof value, [=](u8* target) { std::fill_n((Item*)target, items, value); });
}

// A row at a time.
void copy_rows(const CUDA_MEMCPY2D& copy) {
  require(copy.srcPitch >= copy.WidthInBytes && copy.dstPitch >= copy.WidthInBytes);
  require((copy.srcPitch | copy.dstPitch) <= INT32_MAX);
  const Stream stream = stream_of(nullptr);
  for (u64 row = 0; row < copy.Height; ++row) {
    const u64 from = (copy.srcY + row) * copy.srcPitch + copy.srcXInBytes;
    const u64 to = (copy.dstY + row) * copy.dstPitch + copy.dstXInBytes;
    if (copy.srcMemoryType == CU_MEMORYTYPE_HOST)
      to_device(stream, copy.dstDevice + to, static_cast<const u8*>(copy.srcHost) + from, copy.WidthInBytes);
    else if (copy.dstMemoryType == CU_MEMORYTYPE_HOST)
      to_host(stream, static_cast<u8*>(copy.dstHost) + to, copy.srcDevice + from, copy.WidthInBytes);
    else
      within_device(stream, copy.dstDevice + to, copy.srcDevice + from, copy.WidthInBytes);
  }
}

}  // namespace

// It may return before the bytes have arrived, as the driver's manual says of pageable memory.
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return serve(__func__, [&] {
    synchronize(stream_of(nullptr));
    to_device(stream_of(nullptr), to, from, bytes);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return serve(__func__, [&] { to_device(stream_of(stream), to, from, bytes); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return serve(__func__, [&] { to_host(stream_of(nullptr), to, from, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return serve(__func__, [&] { to_host(stream_of(stream), to, from, bytes); });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return serve(__func__, [&] { within_device(stream_of(nullptr), to, from, bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return serve(__func__, [&] { within_device(stream_of(stream), to, from, bytes); });
}

CUresult cuMemcpy2D(const CUDA_MEMCPY2D* copy) {
  return serve(__func__, [&] { copy_rows(*copy); });
}

CUresult cuMemcpy2DUnaligned(const CUDA_MEMCPY2D* copy) {
  return serve(__func__, [&] { copy_rows(*copy); });
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t items) {
  return serve(__func__, [&] { fill(stream_of(nullptr), to, value, items); });
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t items) {
  return serve(__func__, [&] { fill(stream_of(nullptr), to, value, items); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t items, CUstream stream) {
  return serve(__func__, [&] { fill(stream_of(stream), to, value, items); });
}
