"""A recurrence in chunks gives what its loop gives, and runs again serially only where a prediction has missed."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import polysched as ps
from polysched.analysis.exits import exit_of
from polysched.model.expressions import Apply
from polysched.model.statements import Assign
from polysched.passes.declaration import declaration
from polysched.passes.verify import verify
from polysched.testing import interpret, interpreter


def linear(a, x, y):
    s = y[0]
    for t in range(len(x)):
        s = a[t] * s + x[t]
        y[t] = s
    return s


def backwards_in_place(a, x, y):
    for t in range(len(y) - 3, -1, -1):
        y[t] += a[t] * y[t + 1] - y[t + 2] / 4


def delays(a, x, y):
    before = np.float32(1)
    for t in range(len(x)):
        y[t] = x[0] if t == 0 else before - x[t] + a[t] * y[t - 1]
        before = x[t]


def state_space(a, x, y):
    h = np.ones(3, np.float32)
    for t in range(len(x)):
        h = a[:3] * h + x[t]
        y[t] = h.sum()
    return h


def kadane(a, x, y):
    here = best = np.int32(0)
    for t in range(len(x)):
        here = max(here, np.int32(0)) + np.int32(9 * x[t])
        best = max(best, here)
    return best


def clamped(a, x, y):
    for t in range(1, len(x)):
        y[t] = np.minimum(np.maximum(x[t] - a[t] * y[t - 1], -0.5), 0.25)


def modular(a, x, y):
    h = 7
    for t in range(len(x)):
        h = (h * 131 + int(x[t] > 0)) % 1000003
    return h


def variance(a, x, y):
    mean = spread = np.float32(0)
    for t in range(len(x)):
        mean += (x[t] - mean) / 8
        spread = 0.9 * spread + (x[t] - mean) ** 2
        y[t] = spread


def fill_forward(a, x, y):
    last = np.float32(np.nan)
    for t in range(len(x)):
        if x[t] > 0.8:
            last = x[t]
        y[t] = last


def in_chunks(function):
    return ps.trace(function, *["f32[N]"] * 3).schedule().split_recurrence("t", 3, 2, 2)._state


def random_arrays(length):
    return list(np.random.default_rng(length).uniform(-1, 1, (3, length)).astype(np.float32))


@pytest.fixture
def has_missed(monkeypatch):
    """Checks a state against its function, and says whether the serial loop had to run."""
    runners, run = [], interpreter._StatementRunner.run
    monkeypatch.setattr(interpreter._StatementRunner, "run", lambda *args: (runners.append(args[0]), run(*args)))

    def check(function, state, arrays):
        own = copy.deepcopy(arrays)
        with np.errstate(all="ignore"):
            expected = function(*own)
        found = interpret(state, *arrays)
        np.testing.assert_allclose(arrays[2], own[2], rtol=1e-5, atol=1e-6)
        if expected is not None:
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
        return bool(runners[-1].arrays["missed_any"])

    return check


@pytest.mark.parametrize(
    "function", [backwards_in_place, delays, state_space, kadane, clamped, modular, variance, fill_forward]
)
def test_every_prediction_holds(function, has_missed):
    state = in_chunks(function)
    for length in 3, 6, 7, 29:
        assert not has_missed(function, state, random_arrays(length))


def test_special_values_are_the_loop_s(has_missed):
    state = in_chunks(linear)

    def misses(a, x, first):
        a, x = (np.resize(np.float32(values), 40) for values in (a, x))
        return has_missed(linear, state, [a, x, np.full(40, first, np.float32)])

    assert not misses(0.5, [1] * 17 + [np.nan], 1), "a NaN stays"
    assert not misses(0.5, [1] * 17 + [np.inf], 1), "an infinity stays"
    assert misses(1e30, 0, 0), "the coefficients' product overflows while the state is 0"
    assert misses(1e-30, 1, np.inf), "it underflows while the state is infinite"
    assert misses([1e30, 1e30, 1e-30, 1e-30], 0, 1), "the loop overflows for good, and the prediction comes back"
    assert misses([1e-30, 1e-30, 1e30, 1e30], 0, 1), "the loop becomes 0 for good"
    assert misses(4097, -4096, 1), "an unstable fixed point, whose summary cancels"


def test_a_loop_that_is_not_linear_is_refused():
    def cell(x, y):
        for t in range(1, len(x)):
            y[t] = np.tanh(y[t - 1] + x[t])

    def ahead(x, y):
        for t in range(1, len(x) - 1):
            y[t] = y[t - 1] + y[t + 1]

    def divides(x, y):
        s = 1.0
        for t in range(len(x)):
            s = s / 2 + float(x[t])
            y[t] = 1 / s

    for function, reason in (cell, "is linear"), (ahead, "none ahead"), (divides, "into no check"):
        with pytest.raises(ps.IllegalSchedule, match=reason):
            ps.trace(function, "f32[N]", "f32[N]").schedule().split_recurrence("t", 3, 2, 2)


def test_a_prediction_may_be_wrong_but_may_write_nothing_else(has_missed):
    before = ps.trace(linear, *["f32[N]"] * 3).schedule()._state
    after = declaration("split_recurrence").run(before, "t", 3, 2, 2).state
    (note,) = (one for one in after.statements.values() if one.body.target.array == "s_starts")

    def with_body(body):
        return replace(after, statements={**after.statements, note.name: replace(note, body=body)})

    doubled = Apply(note.body.value.dtype, "add", (note.body.value,) * 2)
    assert has_missed(linear, verify(before, with_body(Assign(note.body.target, doubled))), random_arrays(29))
    with pytest.raises(ps.InternalError, match="between its check and its use"):
        of_tile = replace(note.body.target, array="s_tile_starts", subscripts=note.body.target.subscripts[:1])
        verify(before, with_body(Assign(of_tile, note.body.value)))


def test_the_serial_loop_keeps_its_exit_beside_a_checked_index():
    def gathered(weights, at, y):
        for t in reversed(range(len(at) - 1)):
            y[t] = weights[at[t]] * y[t + 1] + 1

    tiled = ps.trace(gathered, "f32[7]", "i64[11]", "f32[11]").schedule().tile(t=6)
    state = tiled.split_recurrence("t.point", 3, 2, 1)._state
    assert exit_of(state, state.loop("t.point.again"))
