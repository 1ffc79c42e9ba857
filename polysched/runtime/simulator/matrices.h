// What a warp's matrix instructions compute, after the PTX manual's "Matrix Fragments" sections.
//
// This shares nothing with the generator's relations: it gathers whole matrices, register by register, and multiplies.
#pragma once

#include <cmath>
#include <cstring>

#include "memory.h"
#include "port.h"

namespace matrices {

using __sim::Format;
using __sim::Fragments;

// Element `i` of some registers, from the low bits up. The bits of a float that TF32 lacks are ignored.
inline float element(Format format, const void* registers, unsigned i) {
  unsigned bits;
  if (format == __sim::TF32) bits = ((const unsigned*)registers)[i] & 0xffffe000;
  else bits = unsigned(((const unsigned short*)registers)[i]) << 16;
  if (format == __sim::F16) {
    const int exponent = bits >> 26 & 31, fraction = bits >> 16 & 1023;
    const float finite = std::ldexp(float(exponent ? 1024 + fraction : fraction), std::max(exponent, 1) - 25);
    const float size = exponent < 31 ? finite : fraction ? NAN : INFINITY;
    return bits >> 31 ? -size : size;
  }
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// A left factor of 16 by 16 halves, from four words of each lane. It lies alike for mma.sync and for wgmma.
inline void gather_left(const Fragments* const* lanes, float (*a)[16]) {
  for (unsigned lane = 0; lane < WARP; ++lane)
    for (unsigned i = 0; i < 8; ++i) {
      const unsigned group = lane >> 2, row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][lane % 4 * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(lanes[0]->format, lanes[lane]->a, i);
    }
}

// mma.sync.aligned.m16n8k16.row.col for the half types, and m16n8k8 for TF32.
inline void multiply(const Fragments* const* lanes) {
  const Format format = lanes[0]->format;
  const unsigned depth = format == __sim::TF32 ? 8 : 16;
  float a[16][16], b[16][8];
  if (format != __sim::TF32) gather_left(lanes, a);
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const unsigned group = lane >> 2, member = lane % 4;
    const auto left = [&](unsigned i) { return element(format, lanes[lane]->a, i); };
    const auto right = [&](unsigned i) { return element(format, lanes[lane]->b, i); };
    if (format == __sim::TF32) {
      a[group][member] = left(0), a[group + 8][member] = left(1);
      a[group][member + 4] = left(2), a[group + 8][member + 4] = left(3);
      b[member][group] = right(0), b[member + 4][group] = right(1);
      continue;
    }
    for (unsigned i = 0; i < 4; ++i) b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = right(i);
  }
  for (unsigned lane = 0; lane < WARP; ++lane)
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
      float& result = ((float*)lanes[lane]->d)[i];
      double sum = result;
      for (unsigned k = 0; k < depth; ++k) sum += double(a[row][k]) * b[k][column];
      result = float(sum);
    }
}

// ldmatrix.sync.aligned.m8n8.b16. Lanes 8m to 8m + 7 name the rows of matrix m, and four lanes get each row.
inline void load(const Fragments* const* lanes) {
  for (unsigned matrix = 0; matrix < lanes[0]->count; ++matrix) {
    unsigned short cells[8][8];
    for (unsigned row = 0; row < 8; ++row) memcpy(cells[row], lanes[8 * matrix + row]->a, sizeof cells[row]);
    const auto cell = [&](int r, int c) { return unsigned(lanes[0]->transposed ? cells[c][r] : cells[r][c]); };
    for (unsigned lane = 0; lane < WARP; ++lane)
      ((unsigned*)lanes[lane]->d)[matrix] = cell(lane / 4, lane % 4 * 2) | cell(lane / 4, lane % 4 * 2 + 1) << 16;
  }
}

}  // namespace matrices
