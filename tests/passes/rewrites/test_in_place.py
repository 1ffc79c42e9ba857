"""Rewriting steps on arrays that are updated in place, written in part, or written by several statements."""

import random
from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest

import polysched as ps
from polysched.passes.apply import apply
from polysched.testing.interpreter import interpret
from polysched.testing.random_programs import function_of
from polysched.testing.random_steps import REFUSALS, random_step
from tests.support.updates import SPECIFICATIONS, arguments, expected_of, random_updates


def producing(bounds, statement):
    return f"def f(a, b, c):\n for i in range({bounds}):\n  {statement}\n for j in range(7):\n  b[j] = a[j] * 2\n"


@pytest.mark.parametrize(
    ("bounds", "statement", "element"),
    [("7", "a[i] += 1", 0), ("5", "a[i] = c[i]", 5), ("0, 7, 2", "a[i] = c[i]", 1)],
)
def test_compute_at_cannot_find_what_the_caller_gave(bounds, statement, element):
    schedule = ps.trace(function_of(producing(bounds, statement)), *SPECIFICATIONS).schedule()
    refusal = schedule.why_not("compute_at", "a", "j")
    assert (refusal.array, refusal.element, list(refusal.sink.iterators.values())) == ("a", (element,), [element])


def test_compute_at_of_an_argument_that_is_written_whole(target):
    source = producing("7", "a[i] = c[i] + 1")
    schedule = ps.trace(function_of(source), *SPECIFICATIONS).schedule().compute_at("a", "j")
    schedule.compile(target=target)(*(found := arguments()))
    np.testing.assert_array_equal(found, expected_of(source))


def test_inline_sees_a_write_behind_a_split_one():
    def refill(x, y):
        t = np.empty(5)
        for a in range(5):
            x[a] = 3
        for b in range(5):
            t[b] = x[b]
        for c in range(5):
            x[c] = 7
        for d in range(5):
            y[d] = t[d]

    schedule = ps.trace(refill, "f64[5]", "f64[5]").schedule().split_tail("a", width=2)
    assert schedule.why_not("inline", "t").array == "x"


def rewrites(state):
    for array in sorted(state.written):
        yield from (ps.Step(name, array) for name in ("inline", "privatize"))
        yield from (ps.Step(name, array, loop) for name in ("compute_at", "preserve") for loop in state.loops)
    for loop in state.loops:
        yield from (ps.Step(name, loop) for name in ("snapshot", "write_out", "accumulate", "carry", "locate"))
        yield ps.Step("split_reduction", loop, 2)
        yield ps.Step("tile_time", loop, 2, tile=[3])
    for count in 1, 2:
        yield from (ps.Step("compose", *names) for names in combinations(state.statements, count + 1))
        yield from (ps.Step("overlap", *names, tile=[3]) for names in combinations(state.statements, count))


@pytest.mark.parametrize("seed", range(24))
def test_each_rewrite_is_refused_or_right(seed):
    print(source := random_updates(rng := random.Random(seed)))
    schedule, expected = ps.trace(function_of(source), *SPECIFICATIONS).schedule(), expected_of(source)
    for kind in rng.choices(["split_tail", "split", "fuse", "distribute"], k=seed % 3):
        with suppress(*REFUSALS):
            schedule = schedule.apply(*filter(None, [random_step(rng, schedule, kind)]))
    for step in rewrites(schedule._state):
        try:
            state = apply(schedule._state, step).state
        except REFUSALS:
            continue
        interpret(state, *(found := arguments()))
        np.testing.assert_array_equal(found, expected, str(step))
