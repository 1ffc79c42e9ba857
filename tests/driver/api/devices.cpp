// The GPUs: two H100s, unless the settings say otherwise.
#include <cstdio>

#include "driver.h"

namespace {

void require_device(CUdevice device) { require(0 <= device && device < device_count(), CUDA_ERROR_INVALID_DEVICE); }

}  // namespace

int device_count() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : setting("DEVICES", 2);
}

int architecture() { return setting("ARCHITECTURE", 90); }

long driver_version() { return setting("DRIVER_VERSION", 13000); }

int attribute(CUdevice_attribute which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return architecture() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return architecture() % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 228 << 10;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return (architecture() == 90 ? 227 : 64) << 10;
    default: throw Lacking{"the device attribute " + std::to_string(which)};
  }
}

CUresult cuDriverGetVersion(int* version) {
  return serve_unstarted(__func__, [&] { *version = driver_version(); });
}

CUresult cuDeviceGetCount(int* number) {
  return serve(__func__, [&] { *number = device_count(); });
}

CUresult cuDeviceGet(CUdevice* device, int number) {
  return serve(__func__, [&] { require_device(*device = number); });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return serve(__func__, [&] {
    require_device(device);
    std::snprintf(name, length, "Mock GPU");
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return serve(__func__, [&] {
    require_device(device);
    *value = attribute(which);
  });
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
  return serve(__func__, [&] {
    require_device(device);
    *major = architecture() / 10;
    *minor = architecture() % 10;
  });
}
