"""`spell_out` gives each iteration of a short loop its own statements, in the old order."""

import numpy as np
import pytest

import polysched as ps


def ragged(x, y):
    for i in range(len(x)):
        for c in range(3, 0, -1):
            if c != 2:
                y[i, c] = y[i, c - 1] * 2
            for j in range(c):
                y[i, 0] = y[i, 0] * 3 + x[i, j]


@pytest.mark.parametrize("loop", ["c", "j"])
def test_the_copies_compute_what_the_loop_did(loop):
    schedule = ps.trace(ragged, "i64[N,3]", "i64[N,4]").schedule().spell_out(loop)
    x, found = np.arange(15).reshape(5, 3), np.arange(20).reshape(5, 4)
    expected = found.copy()
    schedule.compile(target="cpu")(x, found)
    ragged(x, expected)
    assert loop not in schedule.loops()
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("rows", "steps", "reason"),
    [
        ("N", lambda s: s.spell_out("i"), "at most 8 constant values"),
        (9, lambda s: s.spell_out("i"), "at most 8 constant values"),
        (4, lambda s: s.bind(i="thread.x").spell_out("i"), "a serial loop under no mark"),
        (4, lambda s: s.split(i=2).spell_out("i.inner"), "runs through one iterator"),
        (6, lambda s: s.split_tail("i", 4).spell_out("i.tail"), "in one place"),
    ],
)
def test_refusals(rows, steps, reason):
    with pytest.raises(ps.IllegalSchedule, match=reason):
        steps(ps.trace(ragged, f"i64[{rows},3]", f"i64[{rows},4]").schedule())
