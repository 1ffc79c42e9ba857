"""`atomic`, `share_bins`, `elect`, `fixed_point` and `defer` refuse what would change a result."""

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret


def count(y, i, x):
    for k in range(len(i)):
        y[i[k]] += 1


def store(y, i, x):
    for k in range(len(i)):
        y[i[k]] = x[k]


def two_operators(y, i, x):
    for k in range(len(i)):
        y[i[k]] += 1
        y[x[k]] *= 2


def ranks(y, i, x):
    for k in range(len(i)):
        x[k] = y[i[k]]
        y[i[k]] += 1


def neighbour(y, i, x):
    for k in range(len(i)):
        y[i[k]] += y[x[k]]


def changing_value(y, i, x):
    for k in range(len(i)):
        y[i[k]] = x[0]
        x[0] += 1


def count_then_read(y, i, x):
    for k in range(len(i)):
        y[i[k]] += 1
    for j in range(len(i)):
        x[j] = y[0]


def start(function, dtype="i32"):
    return ps.trace(function, f"{dtype}[5]", "i32[9]", "i32[9]").schedule()


def mapped(schedule):
    return schedule.split("k", 4).bind({"k.outer": "block.x", "k.inner": "thread.x"})


REFUSED = [
    (count, "f32", lambda s: s.atomic("k"), "round differently"),
    (store, "i32", lambda s: s.atomic("k"), "last of its stores"),
    (changing_value, "i32", lambda s: s.atomic("k"), "last of its stores"),
    (two_operators, "i32", lambda s: s.atomic("k"), "one associative operator"),
    (ranks, "i32", lambda s: s.atomic("k"), "read only where"),
    (neighbour, "i32", lambda s: s.elect("k"), "read only where"),
    (changing_value, "i32", lambda s: s.elect("k"), "only writes through indices"),
    (ranks, "i32", lambda s: s.defer("k", "S0"), "changes the value"),
    (count, "i32", lambda s: s.fixed_point("k"), "needs a sum of floats"),
    (two_operators, "i32", lambda s: s.elect("k", gather=True), "one statement"),
    (count, "i32", lambda s: mapped(s.atomic("k")).stage("y", scope="shared", at="k.outer"), "cannot stage"),
    (count, "i32", lambda s: mapped(s.atomic("k")).share_bins("y", at="k.inner", bins=5), "bound to blocks"),
    (
        store,
        "i32",
        lambda s: s.elect("k").atomic("k#3").bind("k#3", "block.x").share_bins("y", at="k#3", bins=5),
        "updates",
    ),
]


@pytest.mark.parametrize(("function", "dtype", "steps", "words"), REFUSED)
def test_a_refusal(function, dtype, steps, words):
    with pytest.raises(ps.IllegalSchedule, match=words):
        steps(start(function, dtype))


def test_a_mark_frees_nothing_but_the_writes_under_it():
    schedule = start(count_then_read).atomic("k")
    with pytest.raises(ps.IllegalSchedule):
        schedule.move("j", before="k")
    with pytest.raises(ps.IllegalSchedule, match="last of its stores"):
        start(store).adopt(start(count).atomic("k").text)


@pytest.mark.parametrize("options", [{}, {"rounds": 2, "parts": 2}])
def test_rounds_keep_the_order_of_several_statements(options):
    random = np.random.default_rng(0)
    ours, index, x = np.arange(5, dtype=np.int32), *random.integers(-5, 5, (2, 9), np.int32)
    theirs = ours.copy()
    two_operators(theirs, index, x)
    schedule = start(two_operators).elect("k", **options)
    for loop in (*schedule.made["vote"], *schedule.made["write"]):
        written = schedule._state.statements[schedule._state.loop(loop).contents.leaves[-1].statement].body.target.array
        schedule = schedule.atomic(loop, written).reverse(loop)
    interpret(schedule, ours, index, x)
    assert ours.tolist() == theirs.tolist()


def test_the_winners_of_several_elections_are_not_alone():
    def stores(y, i, x):
        for t in range(len(i)):
            for k in range(i.shape[1]):
                y[i[t, k]] = x[t, k]

    schedule = ps.trace(stores, "f32[10]", "i32[4,32]", "f32[4,32]").schedule()
    apart = schedule.elect("k").privatize("y_writer").distribute("t")
    apart.atomic("k#3")
    for one, loop in (apart, "t#3"), (apart.flatten("t#3", "k#3", name="f"), "f"):
        with pytest.raises(ps.IllegalSchedule, match="the last of its stores has to win"):
            one.atomic(loop)
