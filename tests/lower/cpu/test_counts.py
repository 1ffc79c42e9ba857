"""Threads share out only the rows or strips below a count from data."""

import numpy as np
import pytest

import polysched as ps


def head(x, n):
    x[: n[0]] += 1


@pytest.mark.parametrize("shape", [(20_011,), (211, 97)])
def test_threads_stop_at_the_count(shape):
    specification = "f64[N]" if len(shape) == 1 else "f64[M,N]"
    module = ps.trace(head, specification, "i64[1]").auto(target="cpu").compile(target="cpu")
    assert "count" in module.source.partition("omp parallel for")[2].splitlines()[1]
    for count in 0, 1, 210, 4095, 4096, 4097, -1, shape[0], 1 << 62:
        x = np.random.default_rng(0).random(shape)
        expected = x.copy()
        head(expected, [count])
        module(x, np.array([count]))
        np.testing.assert_array_equal(x, expected)


def test_selected_rows_are_copied_whole():
    def rows(m):
        return m[m[:, 0] > 0]

    module = ps.trace(rows, "f64[M,N]").auto(target="cpu").compile(target="cpu")
    assert "subscript = positions[" in module.source
    for shape in (0, 3), (1, 1), (211, 397):
        m = np.random.default_rng(0).normal(size=shape)
        np.testing.assert_array_equal(module(m), rows(m))
