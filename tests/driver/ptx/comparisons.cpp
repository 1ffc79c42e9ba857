// Comparing, classifying and selecting.
#include "machine.h"
#include "reals.h"

namespace ptx {
namespace {

// Two values stand in one of these relations, and a comparison is the set of those for which it holds.
enum Relation { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

int take_comparison(Statement& statement) {
  static const std::map<std::string, int> comparisons = {
      {"eq", EQUAL}, {"ne", LESS | GREATER}, {"num", LESS | EQUAL | GREATER}, {"nan", UNORDERED},
      {"lt", LESS}, {"le", LESS | EQUAL}, {"gt", GREATER}, {"ge", GREATER | EQUAL},
      {"lo", LESS}, {"ls", LESS | EQUAL}, {"hi", GREATER}, {"hs", GREATER | EQUAL},
  };
  for (const auto& [name, relations] : comparisons) {
    if (statement.take(name)) return relations;
    if (statement.take(name + "u")) return relations | UNORDERED;
  }
  statement.lacking();
}

template <class T> Relation relation(T a, T b) { return a < b ? LESS : a > b ? GREATER : a == b ? EQUAL : UNORDERED; }

Relation relation(Type type, u64 a, u64 b, bool flushes) {
  if (flushes) return relation(flushed(bit_cast<float>(a)), flushed(bit_cast<float>(b)));
  if (type.is_float()) return relation(real_value(type, a), real_value(type, b));
  a = type.extended(a), b = type.extended(b);
  return type.kind == Type::SIGNED ? relation(i64(a), i64(b)) : relation(a, b);
}

// `setp.cmp.type p, a, b` gives a predicate. `set.cmp.result.type` gives all ones, or 1.0.
Action compare(Statement& statement) {
  const int relations = take_comparison(statement);
  const bool flushes = statement.take("ftz");
  const Type result = statement.opcode == "set" ? statement.take_type() : *Type::named("pred");
  const Type type = statement.take_type();
  if (result.is_float() && result.bits != 32) statement.lacking();
  const u64 truth = result.is_float() ? bit_cast<u32>(1.0f) : result.truncated(~0ull);
  const auto s = statement.slots<3>();
  return [=](Thread& thread) {
    thread[s[0]] = relation(type, thread[s[1]], thread[s[2]], flushes) & relations ? truth : 0;
  };
}

Action classify(Statement& statement) {
  const int question = statement.take_one_of({"finite", "infinite", "number", "notanumber"});
  const Type type = statement.take_type();
  const auto s = statement.slots<2>();
  return [=](Thread& thread) {
    const double x = real_value(type, thread[s[1]]);
    const bool answers[] = {std::isfinite(x), std::isinf(x), x == x, x != x};
    thread[s[0]] = answers[question];
  };
}

Action select(Statement& statement) {
  const Type type = statement.take_type();
  const auto s = statement.slots<4>();
  return [=](Thread& thread) { thread[s[0]] = type.truncated(thread[s[thread[s[3]] & 1 ? 1 : 2]]); };
}

const Decoders entered({{"setp", compare}, {"set", compare}, {"testp", classify}, {"selp", select}});

}  // namespace
}  // namespace ptx
