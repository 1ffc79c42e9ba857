"""Alignment, beside the byte addresses that an enumeration gives."""

import random
from itertools import product

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.alignment import alignment, is_aligned, may_be_aligned, row_start, store_offset, vector_start
from polysched.model.arrays import Array
from polysched.model.index import ONE, index
from polysched.model.ranges import Ranges

i, j = index("i"), index("j")


def array_of(dtype, misalignment):
    return Array("x", np.dtype(dtype), (index(1000),), (ONE,), misalignment=misalignment)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_linear_addresses(dtype):
    rng, itemsize = random.Random(0), np.dtype(dtype).itemsize
    full = 16 // itemsize
    for _ in range(60):
        array = array_of(dtype, rng.choice([0, 8, itemsize]))
        a, b, c, step = (rng.choice([0, 1, 2, 3, 4, 6, 8, -8, 12, 16, 32]) for _ in range(4))
        address, ranges = i * a + j * b + c, Ranges(divisors={"j": 2})
        points = list(product(range(16), range(0, 32, 2)))
        starts = {array.misalignment + (a * x + b * y + c) * itemsize for x, y in points}
        stepped = starts | {start + step * itemsize for start in starts}
        for found, steps in (starts, []), (stepped, [index(step)]):
            widest = max(n for n in (1, 2, 4, 8, 16) if n <= full and all(s % (n * itemsize) == 0 for s in found))
            assert alignment(array, address, ranges, full, steps) == widest
            assert is_aligned(array, address, ranges, full, steps) == (widest == full)
        assert may_be_aligned(array, address, ranges, full) == any(start % 16 == 0 for start in starts)


def test_a_vector_need_only_be_contiguous_in_itself():
    rows_of_eight = j // 8 * 100 + j % 8
    start = vector_start(rows_of_eight, "j", 4, Ranges())
    assert [start.evaluate({"@vector": n}) for n in range(4)] == [0, 4, 100, 104]
    assert vector_start(rows_of_eight, "j", 16, Ranges()) is None
    assert vector_start(rows_of_eight, "j", 4, Ranges(), first=1) is None
    assert vector_start(j * 2, "j", 4, Ranges()) is None


def test_a_reversed_vector_starts_at_its_last_lane():
    assert vector_start(-j + 99, "j", 4, Ranges()) is None
    assert vector_start(-j + 99, "j", 4, Ranges(), step=-1) == index("@vector") * -4 + 96


def shifted(x, y):
    for i in range(5):
        for j in range(1, 11):
            y[i, j + 1] = x[i, j]


def test_where_rows_start():
    state = ps.trace(shifted, "f32[5,13]", "f32[5,12]")._state
    assert row_start(state, state.loop("j"), "x") == index("@i@0") * 13 + 1
    assert row_start(state, state.loop("i"), "x") is None
    # y[i, j + 1] is aligned where 4 divides j + 1, but for 8 lanes only in every other row.
    assert store_offset(state, state.loop("j"), 4) == 1
    assert store_offset(state, state.loop("j"), 8) is None
