// The tensor cores: `ldmatrix`, `mma.sync` and `wgmma`, with the layouts of the PTX manual's figures.
//
// In all of them a lane belongs to one of 8 groups, which picks a row, and has one of 4 places in it.
#include "machine.h"
#include "reals.h"

namespace ptx {
namespace {

u32 group_of(u32 lane) { return lane / 4; }
u32 place_of(u32 lane) { return lane % 4; }

// A warp's factors. Row r of `left` and row c of `right` hold the terms of the sum at (r, c).
struct Factors {
  using Terms = std::array<float, 16>;
  std::vector<Terms> left, right;

  bool operator!=(const Factors& other) const {  // By their bits, since the padding may be NaN.
    return std::memcmp(left.data(), other.left.data(), left.size() * sizeof(Terms)) ||
           std::memcmp(right.data(), other.right.data(), right.size() * sizeof(Terms));
  }
};

// A lane has four sums of each 8 columns: two neighbours in its group's row, and those 8 rows below.
void accumulate(Warp& warp, const Factors& factors, const std::vector<Slot>& to, const std::vector<Slot>& from) {
  for (u32 lane = 0; lane < 32; ++lane) {
    std::vector<float> sums;
    for (size_t n = 0; n < to.size(); ++n) {
      const auto& row = factors.left[group_of(lane) + n / 2 % 2 * 8];
      const auto& column = factors.right[n / 4 * 8 + 2 * place_of(lane) + n % 2];
      double sum = from.empty() ? 0 : bit_cast<float>(warp[lane][from[n]]);
      for (size_t k = 0; k < row.size(); ++k) sum += double(row[k]) * column[k];
      sums.push_back(sum);
    }
    for (size_t n = 0; n < to.size(); ++n) warp[lane][to[n]] = result_bits(sums[n]);
  }
}

// Lanes 8m to 8m + 7 name the rows of matrix m. Each lane gets two neighbours of its group's row, or column.
Action load_matrices(Statement& statement) {
  statement.require({"sync", "aligned", "m8n8", "shared", "b16"});
  statement.take_one_of({"x1", "x2", "x4"});
  const bool transposes = statement.take("trans");
  return with_whole_warp([=, to = statement.operands.at(0).slots(), row = statement.operands.at(1)](Warp& warp) {
    uint16_t matrices[4][8][8];
    for (u32 lane = 0; lane < 8 * to.size(); ++lane) {
      const u8* named = warp[lane].at(Space::SHARED, warp[lane][row.slot] + row.offset, 16);
      std::memcpy(matrices[lane / 8][lane % 8], named, 16);
    }
    for (u32 lane = 0; lane < 32; ++lane) {
      for (size_t m = 0; m < to.size(); ++m) {
        const auto element = [&](u32 n) -> u32 {
          const u32 along = 2 * place_of(lane) + n;
          return transposes ? matrices[m][along][group_of(lane)] : matrices[m][group_of(lane)][along];
        };
        warp[lane][to[m]] = element(0) | element(1) << 16;
      }
    }
  });
}

// A register holds two halves or one TF32. The four places of a group hold half of a row's terms between them.
void unpack(Type type, u32 word, u32 lane, u32 half_of_row, Factors::Terms& terms) {
  if (type.kind == Type::TF32) {
    terms[4 * half_of_row + place_of(lane)] = bit_cast<float>(word & ~0x1fffu);
  } else {
    for (u32 n = 0; n < 2; ++n) terms[8 * half_of_row + 2 * place_of(lane) + n] = real_value(type, word >> 16 * n);
  }
}

// `mma.sync d, a, b, c`, for m16n8k16 of halves and m16n8k8 of TF32.
Action multiply_in_warp(Statement& statement) {
  statement.require({"sync", "aligned", "row", "col", "f32", "f32"});
  const Type type = statement.take_type();
  if (statement.take_type().kind != type.kind) statement.lacking();
  statement.require({type.kind == Type::TF32 ? "m16n8k8" : "m16n8k16"});
  const auto& operands = statement.operands;
  const auto d = operands.at(0).slots(), c = operands.at(3).slots();
  const auto a = operands.at(1).slots(), b = operands.at(2).slots();
  return with_whole_warp([=](Warp& warp) {
    Factors factors{std::vector<Factors::Terms>(16), std::vector<Factors::Terms>(8)};
    for (u32 lane = 0; lane < 32; ++lane) {
      for (u32 n = 0; n < 4; ++n)
        unpack(type, warp[lane][a.at(n)], lane, n / 2, factors.left[group_of(lane) + n % 2 * 8]);
      for (u32 n = 0; n < 2; ++n) unpack(type, warp[lane][b.at(n)], lane, n, factors.right[group_of(lane)]);
    }
    accumulate(warp, factors, d, c);
  });
}

// So many rows of a matrix in shared memory, by its descriptor. If `transposed`, a line holds one term of 64 rows.
std::vector<Factors::Terms> described(Thread& thread, Type type, u64 descriptor, bool transposed, u32 first,
                                      u32 count) {
  if (descriptor >> 62 != 1 || (descriptor >> 49 & 7)) throw Lacking{"wgmma without the plain 128-byte swizzle"};
  const auto field = [=](int position) { return (descriptor >> position & 0x3fff) << 4; };
  const u64 start = field(0), leading = field(16), stride = field(32);
  std::vector<Factors::Terms> rows(count);
  for (u32 row = first; row < first + count; ++row) {
    for (u32 k = 0; k < 16; ++k) {
      const u64 offset = transposed ? row / 64 * leading + k / 8 * stride + k % 8 * 128 + row % 64 * 2
                                    : row / 8 * stride + row % 8 * 128 + k * 2;
      const u8* element = thread.at(Space::SHARED, swizzled(start + offset), 2);
      rows[row - first][k] = real_value(type, element[0] | element[1] << 8);
    }
  }
  return rows;
}

// `wgmma.mma_async d, a, b, keeps_d, sign_a, sign_b, transposed_a, transposed_b`. Each of four warps has 16 rows.
// If `a` is four registers, they are as those of `mma.sync`, and there is no `transposed_a`.
Action multiply_in_warpgroup(Statement& statement) {
  const std::vector<Slot> sums = statement.operands.at(0).slots();
  const u32 columns = 2 * sums.size();
  statement.require({"f32", ("m64n" + std::to_string(columns) + "k16").c_str()});
  const Type type = statement.take_type();
  if (type.bits != 16 || statement.take_type().kind != type.kind) statement.lacking();
  statement.operands.erase(statement.operands.begin());
  std::vector<Slot> held;
  if (statement.operands.at(0).is_list) {
    held = statement.operands[0].slots();
    statement.operands[0] = statement.operands.at(1);
    statement.operands.insert(statement.operands.end() - 1, statement.operands[0]);
  }
  return with_whole_warp([=, s = statement.slots<7>()](Warp& warp) {
    Thread& thread = warp[0];
    if (thread[s[3]] != 1 || thread[s[4]] != 1) throw Lacking{"wgmma with a negated factor"};
    std::vector<Factors::Terms> left(16);
    for (u32 lane = 0; lane < 32; ++lane)
      for (u32 n = 0; n < held.size(); ++n)
        unpack(type, warp[lane][held[n]], lane, n / 2, left[group_of(lane) + n % 2 * 8]);
    const auto read = [=, &thread, a = thread[s[0]], b = thread[s[1]]] {
      return Factors{held.empty() ? described(thread, type, a, thread[s[5]], thread.number % 128 / 2, 16) : left,
                     described(thread, type, b, thread[s[6]], 0, columns)};
    };
    const Factors factors = read();
    accumulate(warp, factors, sums, thread[s[2]] & 1 ? sums : std::vector<Slot>());
    // The hardware may read its factors at any time until the wait.
    thread.products.open.push_back([=] {
      if (read() != factors) throw Fault{Fault::ILLEGAL_INSTRUCTION, "shared memory has changed under a wgmma"};
    });
  });
}

Action warpgroup(Statement& statement) {
  statement.require({"sync", "aligned"});
  if (statement.take("fence")) return with_whole_warp([](Warp&) {});
  if (statement.take("commit_group")) return with_whole_warp([](Warp& warp) { warp[0].products.commit(); });
  if (statement.take("wait_group")) {
    const Slot latest = statement.slots<1>()[0];
    return with_whole_warp([=](Warp& warp) { warp[0].products.finish_all_but(warp[0][latest]); });
  }
  statement.require({"mma_async"});
  return multiply_in_warpgroup(statement);
}

// A thread of the mock has as many registers as it names.
Action set_registers(Statement& statement) {
  statement.require({"sync", "aligned", "u32"});
  if (statement.take_one_of({"inc", "dec"}) < 0) statement.lacking();
  return with_whole_warp([](Warp&) {});
}

const Decoders entered({{"ldmatrix", load_matrices}, {"mma", multiply_in_warp}, {"wgmma", warpgroup},
                        {"setmaxnreg", set_registers}});

}  // namespace
}  // namespace ptx
