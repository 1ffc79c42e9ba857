// Checking a launch as the driver does, and handing it to the interpreter.
#include <cstdio>
#include <cstring>

#include "driver.h"

namespace {

void require_within(const ptx::Triple& shape, CUdevice_attribute limit_along_x) {
  for (int axis = 0; axis < 3; ++axis)
    require(0 < shape[axis] && shape[axis] <= u32(attribute(CUdevice_attribute(limit_along_x + axis))));
}

std::vector<u8> copied_arguments(const ptx::Function& kernel, void** pointers, void** extra) {
  std::vector<u8> bytes(kernel.parameter_bytes);
  require(!(pointers && extra) && (pointers || extra || bytes.empty()));
  if (extra) {
    require(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE);
    require(*static_cast<size_t*>(extra[3]) == bytes.size(), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    std::copy_n(static_cast<u8*>(extra[1]), bytes.size(), bytes.begin());
  } else {
    for (const ptx::Variable& parameter : kernel.parameters)
      std::memcpy(&bytes[parameter.offset], *pointers++, parameter.bytes);
  }
  return bytes;
}

void run(const CUfunc_st& function, const ptx::Launch& launch) {
  try {
    require_no_fault();
    if (function.module.expired()) throw ptx::Fault{ptx::Fault::ILLEGAL_INSTRUCTION, "its module has been unloaded"};
    ptx::run(*function.program, *function.kernel, launch, global_memory(function.context));
  } catch (const Refusal&) {  // An earlier kernel has faulted.
  } catch (const ptx::Fault& fault) {
    const char* name = function.module.expired() ? "a kernel" : function.kernel->name.c_str();
    std::fprintf(stderr, "mock driver: %s has faulted: %s\n", name, fault.what.c_str());
    note_fault(CUresult(fault.kind));
  }
}

}  // namespace

Work prepared_launch(CUfunction handle, ptx::Launch launch, void** pointers, void** extra) {
  const auto function = function_of(handle);
  const u64 threads = u64(launch.block[0]) * launch.block[1] * launch.block[2];
  require_within(launch.grid, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
  require_within(launch.block, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X);
  require(threads <= function->kernel->most_threads && launch.dynamic_shared_bytes <= function->most_dynamic_bytes);
  require(threads <= u64(most_threads(*function)), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  launch.parameters = copied_arguments(*function->kernel, pointers, extra);
  return [=] {
    run(*function, launch);
    clock_nanoseconds += 1000 + threads * launch.grid[0] * launch.grid[1] * launch.grid[2];
  };
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned dynamic_shared_bytes, CUstream stream,
                        void** pointers, void** extra) {
  return serve(__func__, [&] {
    const ptx::Launch launch{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, dynamic_shared_bytes, {}};
    enqueue(stream_of(stream), prepared_launch(function, launch, pointers, extra));
  });
}
