"""A sum of NumPy's floats and Python's numbers is a few plain folds, and has the type that Python gives it."""

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.folds import update_of
from polysched.testing import interpret
from tests.support.numbers import traced_three_ways
from tests.support.tracing import state_of


def clipped(x):
    total = 0.0
    for value in x:
        total += min(max(value, -0.3), 0.3)
    return total


def floored(x):
    total = 0.1
    for value in x:
        total = total - max(value, 1e-6) + 0.25
    return total


def hinge(x):
    return sum(max(0.0, 1 - value) for value in x)


def three_types(x):
    return sum(min(max(value, 0), 0.7) for value in x)


def branches(x):
    total = 0
    for i in range(len(x)):
        if x[i] > 0:
            total += x[i]
        elif x[i] < -2:
            total -= 1
        else:
            total += 0.1
    return total


def nested(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            total += x[j] if x[i] > 0 else 1.0
    return total


def large_ints(x):
    return sum(value if value > 0 else 2**60 + 1 for value in x)


def stopped(x):
    total = 0
    for value in x:
        if value > 2.5:
            break
        total += max(value, 0.1)
    return total


def read_on_the_way(x):
    total, out = 0.0, np.zeros(len(x))
    for i in range(len(x)):
        total += max(x[i], 0.1)
        out[i] = total
    return out


PARALLEL = [clipped, floored, hinge, three_types, branches, nested]


def inputs(dtype):
    x = np.random.default_rng(0).standard_normal(12).astype(dtype)
    return x, abs(x) + 1, -abs(x) - 1, abs(x) / 9, x * 0 - 3, x * 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [*PARALLEL, large_ints, stopped])
def test_the_sum_is_pythons(function, dtype):
    data, tolerance = inputs(dtype), 8 * float(np.finfo(dtype).eps)
    fixed, general = traced_three_ways(function, data[:1], ways=(0, 2))
    for state, x in [*((fixed, x) for x in data), *((general, x[:n]) for x in data for n in (0, 1, 12))]:
        found, expected = interpret(state, x), function(x)
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance)
        # A Python number may come back as a NumPy scalar that is equal to it.
        assert np.result_type(found) == np.result_type(expected) or np.asarray(found).item() == expected


@pytest.mark.parametrize("length", ["100", "N"])
@pytest.mark.parametrize("function", PARALLEL)
def test_every_statement_of_the_loop_is_a_fold(function, length):
    state = state_of(function, f"f32[{length}]")
    carried = [s.body for s in state.statements.values() if s.iterators and s.body.target.array.startswith("total")]
    assert carried and all(map(update_of, carried))


def test_a_total_that_the_loop_reads_keeps_pythons_bits():
    for x in inputs(np.float32):
        np.testing.assert_array_equal(interpret(state_of(read_on_the_way, x), x), read_on_the_way(x))


def test_kernels_add_in_parallel(target):
    compiled, x = ps.jit(clipped, target=target), np.random.default_rng(1).random(5000, np.float32)
    for data in x, x + 1:
        found, expected = compiled(data), clipped(data)
        assert (np.result_type(found), found) == (np.result_type(expected), pytest.approx(expected, rel=1e-4))
