"""Stores past the caches, and bound loops that threads share together."""

import numpy as np
import pytest

import polysched as ps
from polysched.lower.cpu import streams


def inside(out, x):
    out[:, 1:-1] = x[:, 1:-1] + x[:, :-2]


@pytest.mark.parametrize("dtype", ["i8", "f16", "f64"])
def test_streamed_rows_are_whole_wherever_they_start_and_end(dtype, monkeypatch):
    monkeypatch.setattr(streams, "LEAST_BYTES", 1 << 12)
    module = ps.trace(inside, f"{dtype}[M,N]", f"{dtype}[M,N]").auto(target="cpu").compile(target="cpu")
    assert "ps::stream(" in module.source
    for shape in (2, 9), (70, 130), (70, 1027), (5, 2050):
        x = np.random.default_rng(0).integers(1, 50, shape).astype(module.executable.arrays["x"].dtype)
        found, expected = np.full_like(x, -1), np.full_like(x, -1)
        module(found, x)
        inside(expected, x)
        np.testing.assert_array_equal(found, expected)


def in_place(x):
    x += 1


@pytest.mark.parametrize(
    ("function", "argument", "streamed"),
    [
        (lambda x: -x, "f64[3000,3000]", True),
        (lambda x: -x, "f64[300,3000]", False),
        (in_place, "f64[3000,3000]", False),
    ],
)
def test_only_a_large_array_that_is_not_read_is_streamed(function, argument, streamed):
    assert ("ps::stream(" in ps.trace(function, argument).auto(target="cpu").compile(target="cpu").source) == streamed


def below(x):
    for i in range(1, len(x)):
        for j in range(2, min(i + 1, x.shape[1])):
            for k in range(x.shape[2]):
                x[i, j, k] += 100 * i + j


def test_threads_share_the_iterations_of_nested_bound_loops():
    module = ps.trace(below, "i64[M,N,3]").schedule().bind(i="block.x", j="block.y").compile(target="cpu")
    assert "In threads: i, j." in repr(module)
    for shape in (0, 0), (1, 9), (9, 2), (3, 3), (301, 170):
        found, expected = np.ones((2, *shape, 3), np.int64)
        module(found)
        below(expected)
        np.testing.assert_array_equal(found, expected)


def test_a_few_long_rows_are_shared_in_strips():
    x, scales = np.arange(3 * 100_003.0).reshape(3, -1), np.array([[2.0], [3], [5]])
    module = ps.jit(lambda x, scales: x * scales, target="cpu").module(x, scales)
    assert "In threads: out.0, out.1.outer." in repr(module)
    np.testing.assert_array_equal(module(x, scales), x * scales)
