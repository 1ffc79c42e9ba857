"""Writes in place to an array that a loop has rebound or a condition has chosen are seen as in Python."""

import numpy as np
import pytest

import polysched as ps
from polysched.frontend.trace import trace
from tests.support.tracing import agrees, all_symbolic, assert_same, sample, state_of


def after_the_loop(x, y, steps):
    for _ in range(steps):
        x = x * y
    x /= 3
    return x + 0


def before_the_rebinding(x, y, steps):
    for n in range(steps):
        x[0] = n
        x = x + y
    return x + 0


def to_the_first_array(x, y, steps):
    z = x
    for _ in range(steps):
        z = z * y
    x[1:] = 7
    return z + 0


def old_and_new(x, y, steps):
    new = old = x
    for _ in range(steps):
        old = x
        new = np.empty_like(x)
        new[...] = old * y
        x = new
    x[0] = 5
    old[1] = 6
    return new + 0, old + 0, x + 0


def handed_on(x, y, steps):
    for _ in range(steps):
        x, y = y, x + y
        x[0] += 1
    y[1] = 9
    return x * y


def until_it_stops(x, y, steps):
    for _ in range(steps):
        if x[0] > 1.5:
            break
        x = abs(x) + y * y
    x *= 2
    return x + 0


def while_it_may_not_start(x, y, steps):
    while x[0] > 0:
        x = np.pad(x - abs(y), 1)[1:-1]
    n = 0
    while n < 3 and y[0] < 0:
        y, n = y + 0.5, n + 1
        for _ in range(steps):
            x = x + 1
    x[1] = y[1] = steps
    return x + y


def from_a_loop_in_a_branch(x, y, steps):
    z = x * 2
    if x[0] > 0:
        for _ in range(2):
            z = y
    z[1] = steps
    return z + y


def in_a_nest(x, y, steps):
    total = np.zeros_like(x)
    for i in range(3):
        z = x
        for _ in range(i * 2, steps):
            z = z * y
        z[i] += 1
        total += z
    return total


def chosen(x, y, steps):
    z = x if x[0] > y[0] else y
    w = z if steps > 1 else x * 2
    w[1:] += 1
    x[2] = 8
    return z + w


def chosen_in_a_branch(x, y, steps):
    if x[1] > 0:
        z = x if x[0] > 0 else y
        z[z > 0] = steps
    return x + y


def chosen_in_a_loop(x, y, steps):
    for i in range(steps):
        z = x if x[i] > y[i] else y
        z[i + 1] -= 1
    return x + y


def scattered(x, y, steps):
    order, other = np.arange(len(x)), np.arange(len(x))[::-1].copy()
    picked = order if x[0] > 0 else other
    picked[picked[:2]] = 3
    np.add.at(picked, [4, 4], -1 if steps else 0)
    return x[order], y[other]


FUNCTIONS = [
    after_the_loop, before_the_rebinding, to_the_first_array, old_and_new, handed_on, until_it_stops, in_a_nest,
    while_it_may_not_start, from_a_loop_in_a_branch, chosen, chosen_in_a_branch, chosen_in_a_loop, scattered,
]  # fmt: skip


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_holder_sees_the_write(function):
    for steps in 0, 1, 3:
        first = sample(6, dtype=np.float64), sample(6, dtype=np.float64, seed=1), steps
        states = state_of(function, *first), trace(function, first, {}, symbolic=all_symbolic(function, first)).state
        for state in states:
            for sign in 1, -1:
                agrees(state, function, first[0] * sign, first[1] * sign, steps)


def test_one_program_serves_a_loop_with_iterations_and_without():
    state = state_of(after_the_loop, "f32[N]", "f32[N]", "size")
    for steps in 0, 2:
        agrees(state, after_the_loop, sample(6), sample(6, seed=1), steps)


def test_a_loop_that_is_certain_to_run_leaves_the_argument_alone():
    def from_a_view(x, y):
        return after_the_loop(x[::-1], y, 20), after_the_loop(x, y, 20)

    x, y = sample(6), sample(6, seed=1)
    state = state_of(from_a_view, x, y)
    assert "same" not in state.arrays
    agrees(state, from_a_view, x, y)


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_compiled(target):
    def several(x, y, steps):
        functions = while_it_may_not_start, before_the_rebinding, until_it_stops, chosen_in_a_loop
        return [function(x, y, steps) for function in functions]

    jitted = ps.jit(several, target=target)
    for sign in 1, -1:
        ours, theirs = ([sample(40) * sign, sample(40, seed=1), 3] for _ in range(2))
        assert_same([jitted(*ours), *ours], [several(*theirs), *theirs])


def test_a_write_through_a_chosen_view_is_refused():
    def rows(x, y):
        z = x[0] if x[0, 0] > 0 else y[0]
        z[1] = 2

    with pytest.raises(ps.Unsupported, match="after a condition has chosen it"):
        state_of(rows, sample(3, 3), sample(3, 3))


def test_a_write_to_what_overlaps_a_chosen_array_is_refused():
    def through_another(x, y, other):
        z = x if x[0] > 0 else other
        y[0] = 2
        return z + 1

    memory = sample(7)
    with pytest.raises(ps.Unsupported, match="after a condition has chosen it"):
        state_of(through_another, memory[:-1], memory[1:], sample(6))
