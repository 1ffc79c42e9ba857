// Entry points by their names, which is how cuda.bindings finds them, and the names of errors.
#include <dlfcn.h>

#include "driver.h"

namespace {

struct Words {
  const char *name, *meaning;
};

#define WORDS(name, meaning) {CUDA_ERROR_##name, {"CUDA_ERROR_" #name, meaning}}
const auto& errors = *new std::map<CUresult, Words>{
    WORDS(INVALID_VALUE, "invalid argument"),
    WORDS(OUT_OF_MEMORY, "out of memory"),
    WORDS(NOT_INITIALIZED, "initialization error"),
    WORDS(NO_DEVICE, "no CUDA-capable device is detected"),
    WORDS(INVALID_DEVICE, "invalid device ordinal"),
    WORDS(INVALID_IMAGE, "device kernel image is invalid"),
    WORDS(INVALID_CONTEXT, "invalid device context"),
    WORDS(NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    WORDS(INVALID_HANDLE, "invalid resource handle"),
    WORDS(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    WORDS(LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"),
    WORDS(LAUNCH_TIMEOUT, "the launch timed out and was terminated"),
    WORDS(CONTEXT_IS_DESTROYED, "context is destroyed"),
    WORDS(ILLEGAL_INSTRUCTION, "an illegal instruction was encountered"),
    WORDS(MISALIGNED_ADDRESS, "misaligned address"),
    WORDS(LAUNCH_FAILED, "unspecified launch failure"),
    WORDS(NOT_SUPPORTED, "operation not supported"),
};

Words words_for(CUresult status) {
  static auto& numbers = everlasting<std::set<std::string>>();
  if (errors.count(status)) return errors.at(status);
  const char* number = numbers.insert("error " + std::to_string(status) + " of cuda.h").first->c_str();
  return {number, number};
}

// The suffix of the entry point that a caller of this version of CUDA means. The mock has the newest of any other.
std::vector<std::string> suffixes(const std::string& name, int version) {
  if (name == "cuCtxCreate") return {version >= 12050 ? "_v4" : version >= 11040 ? "_v3" : "_v2"};
  return {"_v2", ""};
}

}  // namespace

CUresult cuGetErrorName(CUresult status, const char** name) {
  return serve_unstarted(__func__, [&] { *name = words_for(status).name; });
}

CUresult cuGetErrorString(CUresult status, const char** meaning) {
  return serve_unstarted(__func__, [&] { *meaning = words_for(status).meaning; });
}

// NVRTC asks for a private table, to reach the driver's cache of compiled code, and does without.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetProcAddress(const char* name, void** found, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* result) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *found = nullptr;
  for (const std::string& suffix : suffixes(name, version))
    if (!*found) *found = dlsym(self, (name + suffix).c_str());
  if (result) *result = *found ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
