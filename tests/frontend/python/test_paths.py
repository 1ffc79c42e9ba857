"""Values that are None on some paths, recursion that mirrors its arguments, and lists that long loops append to."""

import math

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.tracing import agrees, assert_same, check, sample, state_of


def first_above(x, limit):
    for i in range(len(x)):
        if x[i] > limit:
            return i
    return None


def root(x, limit):
    y = abs(x)
    for _ in range(300):
        step = (y * y - abs(x)) / (2 * y)
        y = y - step
        if abs(step).max() < limit * 1e-9:
            return y, step.sum()


def cell_of(value, limit):
    if value < 0:
        return None
    return int(value * 3) if value < limit else None


def counted(x, limit):
    counts = np.zeros(9)
    for value in x:
        if (cell := cell_of(value, limit)) is None:
            continue
        counts[cell] += 1
    return counts, cell, -1 if cell is None else cell + 1


def with_two_exits(x, limit):
    y = x[0] * limit
    while True:
        if y == 0:
            break
        new = y - (y * y - 2) / (2 * y)
        if abs(new - y) < 1e-9:
            break
        y = new
    return new


def highest(x, limit):
    top, least = -9.0, None
    for i in range(len(x)):
        for j in range(len(x)):
            if x[i] * j > top:
                top, at, row = x[i] * j, j, x * i
            if x[j] > limit and (least is None or x[j] + i < least):
                least = x[j] + i
        if x[i] < -1.9:
            least = None
    return at, row, least


def test_a_variable_that_no_iteration_assigns_is_a_fault():
    x = sample(12, dtype=np.float64)
    with pytest.raises(ps.DataError, match="`new` is read before it is assigned"):
        interpret(state_of(with_two_exits, x, 1.0), x, 0.0)


@pytest.mark.parametrize("function", [first_above, root, counted, with_two_exits, highest])
def test_a_value_may_be_none_or_unassigned(function):
    x = sample(12, dtype=np.float64)
    state = check(function, x, 1.5)
    assert len(state.statements) < 80
    for limit in -3.0, 3.0:
        agrees(state, function, x, limit)


@pytest.mark.parametrize("use", [lambda v: v + 1, lambda v: v == 1, lambda v: np.sqrt(v), lambda v: 1 if v else 2])
def test_using_it_untested_is_refused(use):
    with pytest.raises(ps.Unsupported):
        state_of(lambda x: use(cell_of(x[0], 1.0)), "f64[3]")


def test_the_extreme_of_no_items_is_a_fault():
    def largest(x):
        return max(x[i] for i in range(3) if x[i] > 0)

    state = check(largest, np.array([-1.0, 2, 1]))
    with pytest.raises(ps.DataError, match="no items"):
        interpret(state, -np.ones(3))


def tail(x, scale):
    if x >= 0:
        return math.exp(-x * scale)
    return 2 - tail(-x, scale)


def gap(a, b):
    return gap(b, a) if a < b else a - b / 2


def halved(x):
    return x if x < 1 else halved(x / 2)


def drained(x):
    x[0] -= 1
    return x if x[0] < 0 else drained(x)


def test_recursion_may_mirror_its_arguments():
    def both(x):
        return np.array([tail(value, 2.0) + gap(value, x[0]) for value in x])

    state = check(both, sample(12, dtype=np.float64))
    with pytest.raises(ps.DataError, match="never ends"):
        interpret(state, np.full(12, np.nan))
    for function, argument in (halved, "f64"), (drained, "f64[2]"):
        with pytest.raises(ps.Unsupported, match="as a `while` loop"):
            state_of(function, argument)


def descend(w, steps):
    losses, path, rises = [], [w * 1], []
    for _ in range(steps):
        w = w - 0.01 * np.sin(w * 3)
        losses.append((w * w).sum())
        path.append(w.copy())
        if w[0] > w[1]:
            rises.append(float(w[0]))
    return {"losses": losses, "path": path}, rises, losses[-1] - min(losses), len(path)


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_a_list_that_a_loop_appends_to_may_be_returned(target):
    jitted = ps.jit(descend, target=target)
    for w, steps in (np.array([2.0, 1]), 300), (np.array([1.0, 2]), 300):
        assert_same(jitted(w, steps), descend(w, steps))
    assert len(state_of(descend, w, 20).statements) < 40


def test_a_list_from_a_helper_stays_a_list():
    def history(x):
        sums = []
        for i in range(10):
            sums.append(x[i:].sum())
        return sums

    check(lambda x: history(x) * 2, sample(12))


def test_an_array_made_of_a_list_is_no_list():
    def both(x):
        rows = []
        for value in x:
            rows.append(x * value)
        return rows, np.asarray(rows), np.asarray([x + value for value in x]), np.apply_along_axis(abs, 1, x[None])

    check(both, sample(12))


def delayed(x):
    previous, out = None, np.zeros(300)
    for i in range(300):
        if i > 0:
            out[i] = previous + 1
        previous = x[i % 8]
    return out


def test_what_starts_as_none_may_be_read_from_the_second_iteration_on():
    check(delayed, sample(8, dtype=np.float64))
