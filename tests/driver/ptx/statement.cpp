#include "statement.h"

namespace ptx {
namespace {

std::map<std::string, Decoder>& table(Decoders::Types types) {
  static std::map<std::string, Decoder> tables[2];
  return tables[types];
}

bool names_a_float(const std::string& modifier) {
  const auto type = Type::named(modifier);
  return type && type->is_float();
}

}  // namespace

std::optional<Type> Type::named(const std::string& name) {
  static const std::map<std::string, Type> types = {
      {"pred", {PREDICATE, 1}}, {"b8", {BITS, 8}},      {"b16", {BITS, 16}},     {"b32", {BITS, 32}},
      {"b64", {BITS, 64}},      {"u8", {UNSIGNED, 8}},  {"u16", {UNSIGNED, 16}}, {"u32", {UNSIGNED, 32}},
      {"u64", {UNSIGNED, 64}},  {"s8", {SIGNED, 8}},    {"s16", {SIGNED, 16}},   {"s32", {SIGNED, 32}},
      {"s64", {SIGNED, 64}},    {"f16", {FLOAT, 16}},   {"f32", {FLOAT, 32}},    {"f64", {FLOAT, 64}},
      {"bf16", {BFLOAT, 16}},   {"tf32", {TF32, 32}},
  };
  const auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

std::vector<Slot> Operand::slots() const {
  if (!is_list) return {slot};
  std::vector<Slot> found;
  for (const Operand& item : items) found.push_back(item.slot);
  return found;
}

bool Statement::take(const std::string& modifier) {
  const auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

int Statement::take_one_of(std::initializer_list<const char*> choices) {
  for (auto choice = choices.begin(); choice != choices.end(); ++choice)
    if (take(*choice)) return choice - choices.begin();
  return -1;
}

void Statement::require(std::initializer_list<const char*> all) {
  for (const char* modifier : all)
    if (!take(modifier)) lacking();
}

Type Statement::take_type() {
  for (auto modifier = modifiers.begin(); modifier != modifiers.end(); ++modifier) {
    if (const auto type = Type::named(*modifier)) {
      modifiers.erase(modifier);
      return *type;
    }
  }
  lacking();
}

Decoders::Decoders(std::initializer_list<std::pair<const char*, Decoder>> entries, Types types) {
  table(types).insert(entries.begin(), entries.end());
}

Action decode(Statement& statement) {
  const bool on_floats = std::any_of(statement.modifiers.begin(), statement.modifiers.end(), names_a_float);
  const bool has_own = on_floats && table(Decoders::FLOATS).count(statement.opcode);
  const auto& decoders = table(has_own ? Decoders::FLOATS : Decoders::ANY);
  const auto decoder = decoders.find(statement.opcode);
  if (decoder == decoders.end()) statement.lacking();
  Action action = decoder->second(statement);
  if (!statement.modifiers.empty()) statement.lacking();
  return action;
}

}  // namespace ptx
