// An instruction as it is written, and the table of the decoders that turn one into an action.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <optional>

#include "program.h"

namespace ptx {

template <class To, class From> To bit_cast(From from) {
  To to{};
  std::memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

struct Type {
  enum Kind { BITS, UNSIGNED, SIGNED, PREDICATE, FLOAT, BFLOAT, TF32 } kind;
  int bits;

  static std::optional<Type> named(const std::string& name);
  bool is_float() const { return kind >= FLOAT; }
  u64 bytes() const { return bits / 8; }
  u64 truncated(u64 value) const { return value << (64 - bits) >> (64 - bits); }
  // To 64 bits, by its sign if it has one.
  u64 extended(u64 value) const { return kind == SIGNED ? i64(value << (64 - bits)) >> (64 - bits) : truncated(value); }
};

// `name`, `!name`, `name|item`, a number, `[name+offset]`, `[name, {items}]`, `{items}` or `(items)`.
struct Operand {
  std::string name;
  Slot slot = 0;
  u64 offset = 0;
  bool negated = false, is_list = false;
  std::vector<Operand> items;

  // Those of a list's items, or else its own.
  std::vector<Slot> slots() const;
};

// A decoder takes each modifier that it heeds. One that is left over is lacking, so none is silently ignored.
struct Statement {
  std::string text, opcode;
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;
  const Program* program = nullptr;

  bool take(const std::string& modifier);
  // The position among `choices` of the one that is there, or -1.
  int take_one_of(std::initializer_list<const char*> choices);
  void require(std::initializer_list<const char*> all);
  Type take_type();

  template <size_t N> std::array<Slot, N> slots() const {
    if (operands.size() != N) lacking();
    std::array<Slot, N> found;
    for (size_t n = 0; n < N; ++n) {
      if (operands[n].negated || !operands[n].items.empty()) lacking();
      found[n] = operands[n].slot;
    }
    return found;
  }

  [[noreturn]] void lacking() const { throw Lacking{"the PTX instruction " + text}; }
};

using Decoder = Action (*)(Statement&);

// Each file of instructions enters its own. An opcode such as `add` has one for integers and one for floats.
struct Decoders {
  enum Types { ANY, FLOATS };
  Decoders(std::initializer_list<std::pair<const char*, Decoder>> entries, Types types = ANY);
};

Action decode(Statement& statement);

}  // namespace ptx
