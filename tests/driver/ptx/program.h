// A PTX module, ready to run. This is all that the driver's side sees of the interpreter.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace ptx {

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;
using Triple = std::array<u32, 3>;

// What the interpreter does not implement. It is never the program's fault.
struct Lacking {
  std::string what;
};

// What stops a kernel on a GPU. The numbers are those of CUresult.
struct Fault {
  enum Kind { ILLEGAL_ADDRESS = 700, HANG = 702, ILLEGAL_INSTRUCTION = 715, MISALIGNED = 716, TRAP = 719 } kind;
  std::string what;
};

// The GPU's memory, which belongs to the driver.
struct GlobalMemory {
  // Null unless all the bytes lie in one allocation that this GPU may use.
  std::function<u8*(u64 address, u64 bytes)> at;
  // For a module's own variables.
  std::function<u64(const std::vector<u8>& contents)> allocate;
};

// What the mock's cuTensorMapEncodeTiled puts into the 128 bytes that the real one keeps opaque.
struct TensorMap {
  static constexpr u64 MAGIC = 0x70616d5f6b636f6d;
  u64 magic, address, strides[5];
  u32 extents[5], box[5], rank, item_bytes;
  bool swizzled;
};

// Every value that an instruction names has a slot in its function's frame: registers, constants and labels alike.
using Slot = u32;

struct Thread;
using Action = std::function<void(Thread&)>;

struct Instruction {
  Slot guard;
  bool runs_if;
  Action action;
  std::string text;
};

struct Variable {
  u64 offset, bytes;
};

struct Function {
  std::string name;
  bool is_kernel = false;
  std::vector<Instruction> code;
  std::vector<u64> fresh_frame;
  // A kernel's parameters lie in the launch's bytes. Those of other functions, and their results, lie in local memory.
  std::vector<Variable> parameters, results;
  u64 parameter_bytes = 0, shared_bytes = 0;
  u32 most_threads = 1024;
};

struct Program {
  std::map<std::string, Function> functions;
  u64 local_bytes = 0;
  int architecture = 0;
  bool only_for_its_architecture = false;  // As sm_90a is.
  int isa_major = 0;
};

struct Launch {
  Triple grid, block;
  u32 dynamic_shared_bytes;
  std::vector<u8> parameters;
};

// Throws `Lacking` for any instruction or modifier that it does not know, whether or not that would ever run.
void parse(const std::string& text, const GlobalMemory& memory, Program& program);

// Throws `Fault`.
void run(const Program& program, const Function& kernel, const Launch& launch, const GlobalMemory& memory);

}  // namespace ptx
