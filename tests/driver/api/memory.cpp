// Allocations. Their addresses are not the host's and are never used twice, so any stray use of one is found.
#include "driver.h"

namespace {

struct Block {
  std::vector<u8> bytes;
  CUcontext context;
  bool is_counted;
};

auto& blocks = everlasting<std::map<u64, Block>>();
auto& used_bytes = everlasting<std::map<CUdevice, u64>>();

u64 capacity() { return setting("MEMORY_BYTES", 8l << 30); }

// A module's own variables and a graph's own memory are not counted.
u64 allocate(u64 bytes, CUcontext context, bool is_counted) {
  static u64 next = 2ull << 44;
  require(bytes > 0);
  if (is_counted) {
    require(bytes <= capacity() - std::min(capacity(), used_bytes[context->device]), CUDA_ERROR_OUT_OF_MEMORY);
    used_bytes[context->device] += bytes;
    count("bytes") += bytes;
  }
  const u64 address = next;
  next += (bytes + 511) / 512 * 512 + 4096;  // With a gap, which an overrun falls into.
  blocks[address] = {std::vector<u8>(bytes, 0xff), context, is_counted};
  return address;
}

std::map<u64, Block>::iterator block_around(u64 address, u64 bytes) {
  auto found = blocks.upper_bound(address);
  if (found == blocks.begin()) return blocks.end();
  --found;
  return address - found->first + bytes <= found->second.bytes.size() ? found : blocks.end();
}

}  // namespace

u8* device_bytes(u64 address, u64 bytes, std::optional<CUdevice> on) {
  const auto found = block_around(address, bytes);
  if (found == blocks.end() || (on && found->second.context->device != *on)) return nullptr;
  return &found->second.bytes[address - found->first];
}

ptx::GlobalMemory global_memory(CUcontext context, std::vector<u64>* module_variables) {
  const auto at = [=](u64 address, u64 bytes) { return device_bytes(address, bytes, context->device); };
  const auto add_variable = [=](const std::vector<u8>& contents) {
    module_variables->push_back(allocate(contents.size(), context, false));
    blocks[module_variables->back()].bytes = contents;
    return module_variables->back();
  };
  return {at, add_variable};
}

void free_block(u64 address) {
  const auto found = blocks.find(address);
  require(found != blocks.end());
  const u64 counted = found->second.is_counted ? found->second.bytes.size() : 0;
  used_bytes[found->second.context->device] -= counted;
  count("bytes") -= counted;
  blocks.erase(found);
}

void free_memory_of(CUcontext context) {
  std::vector<u64> owned;
  for (const auto& [address, block] : blocks)
    if (block.context == context) owned.push_back(address);
  for (const u64 address : owned) free_block(address);
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return serve(__func__, [&] {
    *total = capacity();
    *free = *total - std::min(*total, used_bytes[current_context()->device]);
  });
}

CUresult cuDeviceTotalMem(size_t* total, CUdevice) {
  return serve(__func__, [&] { *total = capacity(); });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return serve(__func__, [&] {
    const CUcontext context = current_context();
    forbid_in_capture();
    *address = allocate(bytes, context, true);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return serve(__func__, [&] {
    current_context();
    forbid_in_capture();
    require(blocks.count(address));
    synchronize(blocks[address].context);
    free_block(address);
  });
}

// Only as nodes of a graph. The address is the same in each of its launches, and holds rubbish between them.
CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream handle) {
  return serve(__func__, [&] {
    const Stream stream = stream_of(handle);
    if (!stream->capture) throw Lacking{"stream-ordered allocation outside a capture"};
    *address = allocate(bytes, stream->context, false);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  return serve(__func__, [&] {
    const Stream stream = stream_of(handle);
    if (!stream->capture) throw Lacking{"stream-ordered allocation outside a capture"};
    require(blocks.count(address) && !blocks[address].is_counted);
    enqueue(stream, [=] { blocks[address].bytes.assign(blocks[address].bytes.size(), 0xff); });
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  return serve(__func__, [&] {
    const auto found = block_around(address, 1);
    require(found != blocks.end(), CUDA_ERROR_NOT_FOUND);
    *start = found->first;
    *bytes = found->second.bytes.size();
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  return serve(__func__, [&] {
    const auto found = block_around(address, 1);
    require(found != blocks.end());
    if (which == CU_POINTER_ATTRIBUTE_CONTEXT) *static_cast<CUcontext*>(value) = found->second.context;
    else if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *static_cast<int*>(value) = found->second.context->device;
    else if (which == CU_POINTER_ATTRIBUTE_BUFFER_ID) *static_cast<u64*>(value) = found->first;
    else throw Lacking{"the pointer attribute " + std::to_string(which)};
  });
}
