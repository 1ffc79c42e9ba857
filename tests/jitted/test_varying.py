"""Sizes that are said to vary are symbols from the first call."""

import numpy as np
import pytest

import polysched as ps


def test_one_program_serves_every_length():
    scale = ps.jit(lambda x, n: x[:, 1:] * n, target="cpu", varying={"x": [1], "n": None})
    first = scale.module(np.ones((2, 16)), 32)
    for length in 16, 3, 6, 17:
        x = np.arange(2.0 * length).reshape(2, length)
        np.testing.assert_array_equal(scale(x, length + 1), x[:, 1:] * (length + 1))
        assert scale.module(x, length + 1) is first


def test_sizes_that_start_equal_cost_one_more_program():
    sums = ps.jit(lambda x: x.sum(axis=1), target="cpu", varying={"x": [0, 1]})
    square, oblong = sums.module(np.ones((4, 4))), sums.module(np.ones((4, 5)))
    assert square is not oblong
    assert sums.module(np.ones((7, 7))) is square and sums.module(np.ones((9, 2))) is oblong


@pytest.mark.parametrize("varying", [["x"], {"x": 0}, {"x": [1]}, {"x": None}, {"y": [0]}])
def test_what_names_no_size_is_refused(varying):
    with pytest.raises(ps.ArgumentError, match="vary"):
        ps.jit(lambda x: x + 1, target="cpu", varying=varying)(np.ones(3))
