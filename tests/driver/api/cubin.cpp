// Reading a cubin. The mock cannot run machine code, but a cubin with line information also holds its PTX.
#include <elf.h>

#include <algorithm>
#include <cstring>

#include "driver.h"

namespace {

// The section .nv.info is a list of these. One of the format `SIZED` is followed by `value` bytes.
struct Attribute {
  static constexpr u8 SIZED = 0x04, REGISTER_COUNT = 0x2f;
  u8 format, name;
  uint16_t value;
};

struct RegisterCount {
  u32 symbol, registers;
};

class Elf {
 public:
  explicit Elf(const u8* image) : image_(image), header_(read<Elf64_Ehdr>(0)) {}

  template <class T> T read(u64 offset) const {
    T value;
    std::memcpy(&value, image_ + offset, sizeof value);
    return value;
  }

  const char* text(u64 offset) const { return reinterpret_cast<const char*>(image_ + offset); }

  std::optional<Elf64_Shdr> section(const std::string& name) const {
    for (u32 number = 0; number < header_.e_shnum; ++number)
      if (name == text(section(header_.e_shstrndx).sh_offset + section(number).sh_name)) return section(number);
    return std::nullopt;
  }

  std::string symbol(u32 number) const {
    const Elf64_Shdr table = *section(".symtab");
    const auto entry = read<Elf64_Sym>(table.sh_offset + number * sizeof(Elf64_Sym));
    return text(section(table.sh_link).sh_offset + entry.st_name);
  }

 private:
  Elf64_Shdr section(u32 number) const { return read<Elf64_Shdr>(header_.e_shoff + number * sizeof(Elf64_Shdr)); }

  const u8* image_;
  Elf64_Ehdr header_;
};

}  // namespace

Cubin read_cubin(const u8* image) {
  if (std::memcmp(image, ELFMAG, SELFMAG)) throw Lacking{"a way to load anything but a cubin"};
  const Elf elf(image);
  const auto text = elf.section(".nv_debug_ptx_txt"), information = elf.section(".nv.info");
  if (!text || !information) throw Lacking{"the PTX of a cubin that was compiled without --generate-line-info"};

  Cubin cubin{std::string(elf.text(text->sh_offset), text->sh_size), {}};
  std::replace(cubin.ptx.begin(), cubin.ptx.end(), '\0', '\n');
  for (u64 at = information->sh_offset; at < information->sh_offset + information->sh_size;) {
    const auto attribute = elf.read<Attribute>(at);
    at += sizeof attribute;
    if (attribute.name == Attribute::REGISTER_COUNT) {
      const auto found = elf.read<RegisterCount>(at);
      cubin.registers[elf.symbol(found.symbol)] = found.registers;
    }
    if (attribute.format == Attribute::SIZED) at += attribute.value;
  }
  return cubin;
}
