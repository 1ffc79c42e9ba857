"""The simulator's matrix instructions and asynchronous copies, under hand-written kernels with planted faults."""

import numpy as np
import pytest

from polysched.codegen.prelude import prelude
from polysched.errors import SimulationError
from polysched.module import Module
from tests.support.handwritten import array, executable

HEAD = """extern "C" __global__ void k(const ps::Half* x, float* y) {
  __shared__ __align__(16) ps::Half s[256];
  const int t = threadIdx.x;
  unsigned a[4], b[2];
  float d[4] = {};
"""
COPY = "ps::copy_async<16>(&s[8 * t], &x[8 * t], true); ps::commit_copies();"
READY = f"{COPY} ps::await_copies<0>(); __syncthreads();"


def run(body):
    """`x` is a 16x16 matrix that counts from 0, and `y` has four floats for each lane."""
    x, y = np.arange(256, dtype=np.float16), np.full((32, 4), np.nan, np.float32)
    text = f"{HEAD}{body}\nfor (int n = 0; n < 4; ++n) y[4 * t + n] = d[n];\n}}"
    arrays = [array("x", 256, dtype="f16"), array("y", 32, 4)]
    Module(executable(prelude(text) + text, arrays, "y"), "sim")(x, y)
    return y


def test_a_lane_gets_two_neighbours_of_a_row_or_of_a_column():
    y = run(f"""{READY}
      ps::load_matrices<2, false>(a, &s[16 * (t % 16)]);
      ps::load_matrices<2, true>(b, &s[16 * (t % 16)]);
      const unsigned words[] = {{a[1], a[1] >> 16, b[1], b[1] >> 16}};
      for (int n = 0; n < 4; ++n) d[n] = ps::from_half({{(unsigned short)words[n]}});""")
    # Lane 6 is member 2 of group 1, and the second matrix starts at row 8.
    assert y[6].tolist() == [16 * 9 + 4, 16 * 9 + 5, 16 * 12 + 1, 16 * 13 + 1]


def test_a_product_of_fragments_that_are_filled_by_hand():
    y = run("""
      const int g = t / 4, m = 2 * (t % 4);
      const auto pair = [&](int low, int high) { return x[low].bits | unsigned(x[high].bits) << 16; };
      a[0] = pair(16 * g + m, 16 * g + m + 1), a[1] = pair(16 * g + m + 128, 16 * g + m + 129);
      a[2] = pair(16 * g + m + 8, 16 * g + m + 9), a[3] = pair(16 * g + m + 136, 16 * g + m + 137);
      b[0] = pair(16 * m + g, 16 * m + g + 16), b[1] = pair(16 * m + g + 128, 16 * m + g + 144);
      d[3] = 0.5f;
      ps::mma_f16(d, a, b);""")
    x = np.arange(256).reshape(16, 16)
    product = x @ x[:, :8]
    assert y[6].tolist() == [product[1, 4], product[1, 5], product[9, 4], product[9, 5] + 0.5]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{COPY} __syncthreads(); d[0] = s[t].bits;", r"race.*whose copy thread \(0, 0, 0\) has not waited for"),
        (f"{COPY} ps::await_copies<1>(); d[0] = s[8 * t].bits;", "has not waited for"),
        (f"{COPY} ps::await_copies<0>(); ps::load_matrices<4, false>(a, &s[248 - 8 * t]);", "race"),
        (f"{READY} d[0] = s[255 - t].bits; {COPY}", "race"),
        (f"{READY} ps::load_matrices<4, false>(a, &s[4 * t]);", "misaligned access"),
        ("ps::load_matrices<4, false>(a, &x[8 * t]);", "which that instruction cannot reach"),
        ("ps::copy_async<16>(&s[8 * t], &x[8 * t + 8], true);", "out-of-bounds access"),
        ("if (t == 5) return; ps::mma_f16(d, a, b);", "without lane 5 of its warp"),
    ],
)
def test_a_planted_fault_is_caught(body, message):
    with pytest.raises(SimulationError, match=message):
        run(body)


def test_a_copy_that_is_not_valid_reads_nothing_and_leaves_zeros():
    y = run("""ps::copy_async<16>(&s[8 * t], &x[8 * t + 8], t < 31); ps::commit_copies(); ps::await_copies<0>();
      d[0] = ps::from_half(s[8 * t + 1]);""")
    assert y[:, 0].tolist() == [*range(9, 256, 8), 0]
