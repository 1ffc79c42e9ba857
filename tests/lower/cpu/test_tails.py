"""A short row ends with a vector that overlaps the one before, unless an iteration must not run twice."""

import numpy as np
import pytest

import polysched as ps


def apart(x, y):
    y[:, 1:-1] = x[:, 2:] - x[:, :-2]


def in_place(x, y):
    y[:, 1:-1] += x[:, 2:]


@pytest.mark.parametrize(("function", "loops"), [(apart, 2), (in_place, 1)])
@pytest.mark.parametrize(("dtype", "columns"), [("f8", 13), ("f4", 49)])
def test_rows_match_numpy(function, loops, dtype, columns):
    x, y = np.random.default_rng(0).random((2, 67, columns)).astype(dtype)
    specification = f"f{8 * x.itemsize}[67,{columns}]"
    module = ps.trace(function, specification, specification).schedule().compile(target="cpu")
    assert module.source.count("omp simd") == loops
    expected = y.copy()
    function(x, expected)
    module(x, y)
    np.testing.assert_array_equal(y, expected)
