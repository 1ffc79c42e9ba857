"""The proof of a rewrite accepts awkward steps that are right. `test_planted_faults.py` has those that are wrong."""

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.stencils import defined


def check(function, specifications, chain, *shapes, dtype="f4"):
    """The steps are accepted, and give what the function does. Small whole numbers round alike in any order."""
    schedule = chain(ps.trace(function, *specifications).schedule(device=ps.Device()))
    random = np.random.default_rng(0)
    expected = [random.integers(1, 9, shape).astype(dtype) for shape in shapes]
    found = [array.copy() for array in expected]
    function(*expected)
    interpret(schedule, *found)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)


def largest(x, y):
    m = x[0]
    for j in range(len(x)):
        m = max(m, x[j])
    y[0] = m


def running_least(x, y):
    m = x[0]
    for j in range(len(x)):
        m = min(m, x[j])
        y[j] = m


@pytest.mark.parametrize("function", [largest, running_least])
@pytest.mark.parametrize(("name", "dtype"), [("f32", "f4"), ("f16", "f2"), ("i32", "i4")])
def test_pythons_extremes_are_split(function, name, dtype):
    check(function, [f"{name}[N]"] * 2, lambda s: s.split_reduction("j", 3), 11, 11, dtype=dtype)


def test_a_copy_is_in_bounds_by_a_requirement_with_cases():
    def scale(x, y):
        for i in range(x.shape[0]):
            s = x[i, 0]
            for j in range(x.shape[1]):
                y[i, j] = x[i, j] * s
            x[i, 0] = y[i, 0]

    check(scale, ["f32[M,N]"] * 2, lambda s: s.preserve("x", "i"), (3, 4), (3, 4))


def test_several_updates_are_split_inside_a_tile():
    def total(x, y):
        for i in range(x.shape[0]):
            y[0] += x[i, 0]
            for j in range(x.shape[1]):
                y[0] -= x[i, j] * 2
                if x[i, j] > 3:
                    y[0] += 1

    check(total, ["f32[M,N]", "f32[2]"], lambda s: s.tile(j=3).split_reduction("j.point", 2), (3, 8), 2)


def test_a_scan_is_split_twice():
    check(
        running_least, ["i32[N]"] * 2, lambda s: s.split_reduction("j", 3).split_reduction("j", 2), 11, 11, dtype="i4"
    )


def test_forty_updates_of_one_element_are_split():
    updates = "".join(f"        y[0] += x[i] * {n}\n" for n in range(2, 42))
    total = defined("def f(x, y):\n    for i in range(len(x)):\n" + updates)
    check(total, ["f32[N]", "f32[2]"], lambda s: s.split_reduction("i", 4), 6, 2)


def test_a_temporary_is_privatized_among_two_hundred_statements():
    body = "".join(f"        t = t * x[i] + {n}\n        y[i] += t\n" for n in range(100))
    function = defined("def f(x, y):\n    for i in range(len(x)):\n        t = x[i]\n" + body)
    assert ps.trace(function, "f32[N]", "f32[N]").schedule()._state.arrays["t"].shape
