"""Reductions, scans and rows scheduled by hand: reduce, split_reduction, carry, map_rows, fuse_rows, assume, branch."""

import numpy as np
import pytest

import polysched as ps
from polysched.testing import assert_agrees
from tests.support.programs import diagonal, increment

COLUMNS = [0, 1, 31, 32, 33, 67, 257]
ROWS = {"block": [2, 128], "thread": [2, 32], "step": [1, 2]}


def sums(x, s):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            s[i] += x[i, j]


def extremes(x, s):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            s[i] = max(s[i], x[i, j])


def running(x, s):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            s[i] += x[i, j]
            x[i, j] = s[i]


def recurrence(x, y):
    for i in range(x.shape[0]):
        for j in range(1, x.shape[1]):
            y[i, j] = y[i, j - 1] + x[i, j]


def centred(x, s):
    for i in range(x.shape[0]):
        s[i] = 0
    for p in range(x.shape[0]):
        for j in range(x.shape[1]):
            s[p] += x[p, j]
    for q in range(x.shape[0]):
        for k in range(x.shape[1]):
            x[q, k] -= s[q]


def summed_twice(x, s):
    for i in range(x.shape[0]):
        t = np.int32(1)
        for j in range(x.shape[1]):
            t += x[i, j]
            s[i] += t


def traced(function):
    return ps.trace(function, "i32[M,N]", "i32[M,N]" if function is recurrence else "i32[M]")


def threads(schedule, count, axis="thread.x"):
    return schedule.split("j", count).bind({"i": "block.x", "j.inner": axis})


def in_one_nest(schedule):
    return schedule.fuse_rows({"S0": ["i"], "S1": ["p", "j"], "S2": ["q", "k"]}, rows=1)


SCHEDULES = {
    "one warp": (sums, lambda s: threads(s.reduce("j"), 32)),
    "three warps": (sums, lambda s: threads(s.reduce("j"), 96)),
    "idle threads": (extremes, lambda s: threads(s.reduce("j"), 5, "thread.y")),
    "backwards": (sums, lambda s: s.reduce("j").reverse("j")),
    "rows": (sums, lambda s: s.reduce("j").map_rows("i", **ROWS)),
    "fast rows": (sums, lambda s: s.reduce("j").map_rows("i", block=[16, 4], thread=[8, 4], step=[2, 1], fast="rows")),
    "chunks": (extremes, lambda s: s.split_reduction("j", 32).distribute("i").bind({"j.chunk": "block.x"})),
    "scan": (running, lambda s: s.reduce("j").map_rows("i", **ROWS)),
    "scan of warps": (running, lambda s: threads(s.reduce("j"), 64)),
    "scan in chunks": (running, lambda s: s.split_reduction("j", 32)),
    "sum of a scan": (summed_twice, lambda s: threads(s.privatize("t").reduce("j"), 32)),
    "sum of a scan in chunks": (summed_twice, lambda s: s.split_reduction("j", 32)),
    "carried": (recurrence, lambda s: s.carry("j")),
    "carried scan": (recurrence, lambda s: s.carry("j").reduce("j").map_rows("i", **ROWS)),
    "fused": (centred, lambda s: in_one_nest(s).map_rows("i", **ROWS)),
    "branched": (sums, lambda s: s.branch("i", by="j", most=32).reduce("j").bind(i="block.x", j="thread.x")),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_gives_numpys_result_and_replays(name):
    function, steps = SCHEDULES[name]
    program = traced(function)
    schedule = steps(program.schedule())
    assert_agrees(schedule, function, sizes={"M": [1, 3], "N": COLUMNS})
    replayed = program.replay(schedule.steps.to_json())
    assert replayed == schedule
    assert replayed.compile("sim").source == schedule.compile("sim").source
    adopted = schedule.adopt(schedule.text)
    assert adopted.text == schedule.text
    assert_agrees(adopted, function, sizes={"M": [3], "N": [67]})


def test_a_sum_of_floats_is_as_close_as_numpys():
    x = np.random.default_rng(0).standard_normal((3, 1001)).astype("f4")
    s = np.ones(3, "f4")
    ps.trace(sums, "f32[M,N]", "f32[M]").schedule().reduce("j").map_rows("i", **ROWS).compile("sim")(x, s)
    np.testing.assert_allclose(s, 1 + x.sum(axis=1, dtype="f8"), atol=1e-4)


def test_a_tree_carries_its_marks_and_assumptions_to_the_plain_program():
    program = traced(sums)
    schedule = program.schedule().assume("j", least=2, most=64, multiple=2).reduce("j").map_rows("i", **ROWS)
    for one in schedule, program.schedule(schedule.text):
        assert_agrees(one, sums, sizes={"M": [3], "N": [2, 34, 64]})
        for columns in 0, 33, 66:
            with pytest.raises(ps.ArgumentError, match=f"N = {columns}"):
                one.compile("sim")(np.ones((3, columns), "i4"), np.ones(3, "i4"))


def test_the_mark_of_a_reduction_is_not_taken_on_trust():
    text = threads(traced(sums).schedule().reduce("j"), 32).text

    def halving(x, s):
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                s[i] = s[i] // 2 + x[i, j]

    with pytest.raises(ps.IllegalSchedule, match="does not just fold a term"):
        traced(halving).schedule(text)
    with pytest.raises(ps.ArgumentError, match="there is no array 'z'"):
        traced(sums).schedule(text.replace("Reduce(s)", "Reduce(z)"))


def mixed(x, s):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            s[i] += x[i, j]
            s[i] ^= j


def exclusive(x, s):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            x[i, j] = s[i]
            s[i] += j


def few_terms(x, s):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            if j < 5:
                s[i] += x[i, j]
            x[i, j] = s[i]


def sparse(x, s):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            if j < 4 or j > 20:
                s[i] += x[i, j]
                x[i, j] = s[i]


def fed(x, s):
    for i in range(x.shape[0]):
        for j in range(1, x.shape[1]):
            s[i] += x[i, j - 1]
            x[i, j] = s[i]


REFUSALS = {
    "breaks a dependence on s": (sums, lambda s: threads(s, 32)),
    "runs in another block": (sums, lambda s: s.reduce("j").bind(j="block.x")),
    "an element that every iteration of i updates": (sums, lambda s: s.reduce("i")),
    "constant number of threads": (sums, lambda s: s.reduce("j").bind(j="thread.x")),
    "inside its own reduction": (sums, lambda s: threads(s.reduce("j"), 32).stage("s", at="j.outer", scope="shared")),
    "different operators": (mixed, lambda s: s.reduce("j")),
    "ahead of any update": (exclusive, lambda s: s.reduce("j")),
    "in iterations that do not update it": (few_terms, lambda s: s.reduce("j")),
    "an element that every iteration of j updates": (few_terms, lambda s: s.split_reduction("j", 4)),
    "reverses a dependence on s": (running, lambda s: s.reduce("j").reverse("j")),
    "cannot scan s with these loops": (running, lambda s: threads(s.reduce("j"), 32, "thread.y")),
    "breaks a dependence on x": (fed, lambda s: threads(s.reduce("j"), 32)),
    "terms can be computed ahead": (fed, lambda s: s.split_reduction("j", 4)),
    "a term in each chunk": (sparse, lambda s: s.split_reduction("j", 4)),
    "no bound loop": (sums, lambda s: threads(s.reduce("j"), 32).split_reduction("j.outer", 4)),
    "the outermost loop of the reduction": (sums, lambda s: s.reduce("j").split("j", 8).split_reduction("j.inner", 4)),
    "a serial loop around all of one statement": (running, lambda s: s.carry("j")),
    "no bound or merged loop": (sums, lambda s: s.tile(j=4).merge("j.tile", "j.point").map_rows("i", **ROWS)),
    "leaves no sizes at all": (sums, lambda s: s.assume("j", least=8, most=4)),
    "statements are each in one place": (sums, lambda s: s.split_tail("j", 4).branch("i", by="i", most=2)),
    "every loop of S1 named": (centred, lambda s: s.fuse_rows({"S0": ["i"], "S1": ["p"]}, rows=1)),
    "plain loops around S0": (centred, lambda s: s.fuse_rows({"S0": ["p"]}, rows=1)),
    "reverses a dependence": (centred, lambda s: s.fuse_rows({"S1": ["j", "p"], "S2": ["q", "k"]}, rows=1)),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_planted_fault_is_refused(reason):
    function, steps = REFUSALS[reason]
    schedule = traced(function).schedule()
    with pytest.raises(ps.IllegalSchedule, match=reason):
        steps(schedule)


def test_carry_needs_the_value_of_the_iteration_before():
    assert "only what it wrote last" in str(ps.trace(diagonal, "i32[M,N]").schedule().why_not("carry", "j"))
    assert "only what it wrote last" in str(ps.trace(increment, "i32[N]").schedule().why_not("carry", "i"))


@pytest.mark.parametrize(
    "step",
    [
        lambda s: s.split_reduction("j", 0),
        lambda s: s.assume("j"),
        lambda s: s.assume("j", multiple=0),
        lambda s: s.branch("i", by="z", most=4),
        lambda s: s.map_rows("i", block=[4], thread=[4], step=[1]),
        lambda s: s.map_rows("i", **ROWS, fast="diagonals"),
        lambda s: s.fuse_rows({}, rows=1),
        lambda s: s.fuse_rows({"S9": ["i"]}, rows=1),
        lambda s: s.fuse_rows({"S0": ["i", "i"]}, rows=1),
        lambda s: s.fuse_rows({"S0": ["i", "j"]}, rows=3),
    ],
)
def test_bad_arguments_are_argument_errors(step):
    schedule = traced(sums).schedule()
    with pytest.raises(ps.ArgumentError):
        step(schedule)


def test_an_accumulator_may_be_chosen_by_a_virtual_thread_of_one_iteration():
    def few_rows(x, y):
        for i in range(4):
            s = np.int32(1)
            for j in range(i):
                s += x[i, j]
            for k in range(7):
                y[i, k] = x[i, k] - s

    schedule = ps.trace(few_rows, "i32[4,7]", "i32[4,7]").schedule().reduce("j").tile(i=4, k=3)
    schedule = schedule.map_rows("i.tile", block=[4, 8], thread=[2, 8], step=[1, 1])
    assert_agrees(schedule.stage("s", at="i.tile.block", scope="warp"), few_rows)
