// Modules and their functions.
#include <fstream>
#include <iterator>

#include "driver.h"

struct CUmod_st {
  CUcontext context;
  ptx::Program program;
  std::vector<u64> variables;
  std::map<std::string, int> registers;
  std::map<std::string, CUfunction> functions;
};

namespace {

auto& modules = everlasting<Handles<CUmod_st>>("modules");
auto& functions = everlasting<Handles<CUfunc_st>>("functions");

// Machine code runs on later GPUs of its major version. CUDA 12 writes PTX 8, and CUDA 13 writes PTX 9.
void require_fit(const ptx::Program& program) {
  require(program.isa_major + 4 <= driver_version() / 1000, CUDA_ERROR_INVALID_IMAGE);
  const bool is_of_family = program.architecture / 10 == architecture() / 10 && program.architecture <= architecture();
  const bool fits = program.only_for_its_architecture ? program.architecture == architecture() : is_of_family;
  require(fits, CUDA_ERROR_NO_BINARY_FOR_GPU);
}

CUmodule load(const void* image) {
  const auto module = std::make_shared<CUmod_st>();
  module->context = current_context();
  forbid_in_capture();
  const Cubin cubin = read_cubin(static_cast<const u8*>(image));
  ptx::parse(cubin.ptx, global_memory(module->context, &module->variables), module->program);
  require_fit(module->program);
  module->registers = cubin.registers;
  ++count("loads");
  return modules.add(module);
}

void unload(CUmodule module) {
  for (const auto& [name, function] : module->functions) functions.remove(function);
  for (const u64 address : module->variables) free_block(address);
  modules.remove(module);
}

}  // namespace

std::shared_ptr<CUfunc_st> function_of(CUfunction handle) {
  const CUcontext context = current_context();
  require(functions.at(handle)->context == context, CUDA_ERROR_INVALID_HANDLE);
  return functions.at(handle);
}

// A warp gets its registers in units of 256, from one of four files.
int most_threads(const CUfunc_st& function) {
  const int for_each_warp = (32 * function.registers + 255) / 256 * 256;
  const int warps = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK) / 4 / for_each_warp * 4;
  return std::min(32 * warps, attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK));
}

void unload_modules_of(CUcontext context) {
  for (const auto& module : modules.in(context)) unload(module.get());
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return serve(__func__, [&] { *module = load(image); });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options, void** values) {
  return serve(__func__, [&] {
    for (unsigned n = 0; n < count; ++n)  // Nothing is written to the logs.
      if (options[n] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[n] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
        values[n] = nullptr;
    *module = load(image);
  });
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  return serve(__func__, [&] {
    std::ifstream file(path, std::ios::binary);
    require(file.good(), CUDA_ERROR_FILE_NOT_FOUND);
    *module = load(std::string(std::istreambuf_iterator<char>(file), {}).data());
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return serve(__func__, [&] {
    const CUcontext context = current_context();
    require(modules.at(module)->context == context, CUDA_ERROR_INVALID_HANDLE);
    synchronize(context);
    unload(module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return serve(__func__, [&] {
    const auto module = modules.at(handle);
    const auto found = module->program.functions.find(name);
    require(found != module->program.functions.end() && found->second.is_kernel, CUDA_ERROR_NOT_FOUND);
    if (!module->functions.count(name)) {
      const u64 spare = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK) - found->second.shared_bytes;
      const int registers = module->registers.at(name);
      const CUfunc_st made{module->context, module, &module->program, &found->second, registers, spare};
      module->functions[name] = functions.add(std::make_shared<CUfunc_st>(made));
    }
    *function = module->functions[name];
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute which, int value) {
  return serve(__func__, [&] {
    if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      throw Lacking{"the function attribute " + std::to_string(which)};
    const auto function = function_of(handle);
    const int most = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) - function->kernel->shared_bytes;
    require(0 <= value && value <= most);
    function->most_dynamic_bytes = value;
  });
}

// PyCUDA calls it before each launch, which then gives the shape again.
CUresult cuFuncSetBlockShape(CUfunction function, int, int, int) {
  return serve(__func__, [&] { function_of(function); });
}
