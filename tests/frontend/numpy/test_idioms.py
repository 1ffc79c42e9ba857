"""Comprehensions, Python's integers among NumPy's, and the NumPy functions that are made of others."""

import itertools
import math
from collections import namedtuple

import numpy as np
import pytest

from polysched.errors import DataError, Unsupported
from polysched.frontend.trace import trace
from polysched.testing import interpret
from tests.support.tracing import agrees, check, sample, state_of

Pair = namedtuple("Pair", "low high")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x * x for x in x),
        lambda x: sum((v for v in x if v > 0), 1.5),
        lambda x: sum([x[i] * x[j] for i in range(len(x)) for j in range(i)]),
        lambda x: (max(abs(v) for v in x), min(x[i] * i for i in range(len(x))), math.prod(v / 2 for v in x)),
        lambda x: sum(abs(a - b) for a, b in itertools.pairwise(x)),
        lambda x: np.outer(x, x)[range(len(x)), range(len(x) - 1, -1, -1)],
        lambda x: sum(x[i] * x[j] - x[k] for i, j, k in itertools.combinations(range(len(x)), 3)),
        lambda x: sum(x[i] * (1 << i % 40) / (-3) ** (i % 9) for i in range(len(x))),
        lambda x: (np.hanning(len(x) - 2), np.hamming(len(x)), np.blackman(len(x)), np.logspace(-1, x[0], len(x))),
        lambda x: (any(v > 1.9 for v in x), all(v > -1.9 for v in x)),
        lambda x: np.array([x[i : i + 3].mean() for i in range(len(x) - 2)]),
        lambda x: np.array([[a - b for b in x] for a in x[::-2]], np.float32),
        lambda x: np.stack([x * i for i in range(1, len(x), 2)], axis=1),
        lambda x: np.mean([(v, i) for i, v in enumerate(x)], axis=0),
        lambda x: np.apply_along_axis(lambda line, k: line[:2] / line.sum() + k, 0, np.outer(x, x), 2),
    ],
)
def test_a_comprehension_is_a_loop(function):
    state = state_of(function, "f64[N]")
    for n in 3, 6:
        agrees(state, function, sample(n, dtype="f8"))


def test_any_and_all_stop_where_a_term_has_an_effect():
    def search(x):
        def bump(i):
            x[i] += 1
            return x[i] > 0

        return any(bump(i) for i in range(len(x))), all(bump(i) for i in range(len(x)))

    check(search, np.array([-1.5, 2, -4, 3]))


def running_means(x):
    means, total = [], 0
    for count, value in enumerate(x, 1):
        total += value
        means.append(total / count)
    return np.array(means), np.max(means)


def trajectory(x):
    states, times = [x], []
    for step in range(len(x), 0, -2):
        x = x + 0.1 * np.roll(x, 1)
        states.append(x)
        times.append(step)
    return np.stack(states, 1), np.asarray(times)


def swapped(x):
    a, b, sums = x.copy(), x * 2, []
    for _ in x:
        a += b
        a, b = b, a
        sums.append(a.sum())
    return np.array(sums)


@pytest.mark.parametrize("function", [running_means, trajectory, swapped])
def test_a_list_that_only_becomes_an_array_is_filled_by_a_loop(function):
    state = state_of(function, "f64[N]")
    for n in 1, 4, 5:
        agrees(state, function, sample(n, dtype="f8"))


def test_a_list_with_another_use_stays_a_list():
    def sums(x):
        totals = [x[0]]
        for value in x:
            totals.append(totals[-1] + value)
        return np.array(totals)

    check(sums, sample(12))


def test_a_list_sees_later_writes_to_its_arrays():
    def history(x):
        states = []
        for _ in range(12):
            x += 1
            states.append(x)
        return np.array(states)

    with pytest.raises(Unsupported, match="Append a copy"):
        state_of(history, "f32[N]")


def test_combinations_that_python_goes_through():
    check(lambda x: [x[i] - x[j] for i, j in itertools.combinations(range(len(x)), 2)], sample(4))


def test_rows_that_need_their_position_in_python_are_unrolled():
    check(lambda x: np.array([x[0] / math.factorial(k) for k in range(12)]), sample(2))


def small_python(x):
    low, high = (part * 2 for part in (x.min(), x.max()))
    pair, named = Pair(low, high), {f"w{k}": x * k for k in range(2)}
    for (i, j), value in np.ndenumerate(x):
        x[i, j] = value + (i in {0, 2}) + (0 <= j - 1 < x[i, j - 1])
    if (total := x.sum()) > 0 and hasattr(x, "shape"):
        return named["w1"] / total + pair.high
    return x - pair.low + x[0, :2].tolist()[1]


def test_small_python():
    for sign in 1, -9:
        check(small_python, abs(sample(3, 4)) * sign)


def test_an_assignment_that_a_condition_may_skip_is_refused():
    with pytest.raises(Unsupported, match=":="):
        state_of(lambda x: (t := 0, x[0] > 0 and (t := 1), t)[2], "f32[3]")


def test_a_chained_comparison_stops_at_the_first_that_fails():
    def rising(x, y):
        for i in range(len(x)):
            y[i] = i + 1 < len(x) > x[i + 1]

    agrees(state_of(rising, "f32[N]", "f32[N]"), rising, sample(2), sample(2))


def test_a_scalar_type_of_its_own_array_is_that_array():
    def bump(x):
        np.float32(x)[0] += 1

    check(bump, sample(3))


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(
    "value",
    [
        lambda x, i: max(x[i], 5) * 30,
        lambda x, i: (x[i - 1] if i else 0) - 1,
        lambda x, i: (x[i] if x[i] > 4 else -1) < x[0],
        lambda x, i: min(x[i], 1000) // 2 * 100,
        lambda x, i: -min(max(x[i], 3), 6) * 50 / 7,
        lambda x, i: max(x[i], i) * 60 + max(x[0], 2) // 9 * 0 if i < 2 else max(x[i], i) << 6,
        lambda x, i: max(x[i], 5) * x[i] * 20,
    ],
)
def test_a_python_int_that_a_condition_picks_does_not_wrap(value, dtype):
    def apply(x, y):
        for i in range(len(x)):
            y[i] = value(x, i)

    check(apply, np.array([1, 7, 2, 5, 8, 4], dtype), np.ones(6))


def test_such_an_int_must_fit_where_it_is_stored():
    def lower(x):
        x[0] = max(x[1], 5) - 6

    with pytest.raises(DataError, match="does not fit uint8"):
        interpret(state_of(lower, "u8[2]"), np.ones(2, "u1"))


EDGES = [-1, 0.5, 0.5, 2]
COMPOSITES = [
    lambda x: (np.gradient(x), np.gradient(x, 0.5, axis=1), np.gradient(x, 2, 3)),
    lambda x: (np.trapezoid(x), np.trapezoid(x, x[:, 0], axis=0), np.trapezoid(x, x * x), np.trapezoid(x[0], dx=0.1)),
    lambda x: (np.cross(x, x[0]), np.cross(x.T, x.T[::-1], axis=0), np.polyval([1, 2, 3], x), np.polyval(x[0], 2)),
    lambda x: (np.kron(x, x[:2].T), np.kron(x[0], x), np.linalg.matrix_power(x[:3], 5)),
    lambda x: (np.average(x), np.average(x, 0, x[:, 0] ** 2), np.average(x, weights=x * x, keepdims=True)),
    lambda x: (np.cov(x), np.cov(x, rowvar=False, ddof=0), np.cov(x[0]), np.corrcoef(x[0], x[1])),
    lambda x: (np.linalg.norm(x, 3, axis=1), np.linalg.norm(x, 1), np.linalg.norm(x, np.inf, keepdims=True)),
    lambda x: (np.rot90(x), np.rot90(x, -1), np.dstack([x, x]), np.r_[0, x[0]], np.c_[x, x[:, 0]]),
    lambda x: (np.hsplit(x, 3), np.vsplit(x, [1]), np.array_split(x, 3), np.pad(x, 2, "symmetric")),
    lambda x: (np.diff(x, prepend=0), np.diff(x, 2, 0, append=x[:1]), np.isposinf(x / 0), np.isneginf(x / 0)),
    lambda x: (np.allclose(x, x + 1e-9), np.array_equal(x, x), np.array_equal(x, -x), np.array_equal(x, x.T)),
    lambda x: (x.mean(0, where=x > -1.5), x.var(where=x > 0), np.nanstd(x, 0), np.nanvar(x, 1, ddof=2)),
    lambda x: (np.searchsorted(EDGES, x), np.searchsorted([0, np.nan], x, "right"), np.searchsorted([0, np.nan], x)),
    lambda x: (np.digitize(x, EDGES), np.digitize(x, EDGES[::-1], right=True), np.searchsorted(EDGES, x[0, 0])),
    lambda x: (
        np.interp(x, EDGES, [1, 4, 2, 3]),
        np.interp(x, [-1, 1], [np.inf, 2], 7, 8),
        np.interp(x[0, 0], [1], [2]),
    ),
    lambda x: (
        np.mgrid[: len(x), 1:7:2],
        np.ogrid[:2, : len(x)],
        x[np.ix_([1, 0], np.arange(2))],
        x[np.diag_indices(3)],
    ),
    lambda x: (np.median(x), np.median(x, 0), np.median(x, 1, keepdims=True), np.median(x // 2, (1, 0))),
    lambda x: (np.unravel_index(x.argmax(), x.shape), np.unravel_index(x.argmin(0), (2, 1, 2))),
    lambda x: (np.bincount(x.argmax(1), minlength=3), np.bincount(x.argmax(1), x[:, 0], 4)),
    lambda x: (np.put_along_axis(x, x.argmax(1)[:, None], 9, 1), np.putmask(x, x < 0, x * x)),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", COMPOSITES)
def test_composites(function):
    with_nan = sample(4, 3)
    with_nan[1, 1:] = np.nan, 0.5
    check(function, with_nan)
    integers = sample(4, 3, dtype="i2")
    agrees(trace(function, (integers,), {}).state, function, integers)


def test_a_bin_past_minlength_is_a_fault():
    for value in -1, 3:
        with pytest.raises(DataError, match="minlength"):
            interpret(state_of(lambda x: np.bincount(x, minlength=3), "i64[1]"), np.array([value]))
