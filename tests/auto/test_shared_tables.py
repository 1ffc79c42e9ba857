"""A product's table is not stored just because something picks from it, or folds it along its other axis too."""

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.support.reductions import SMALL_DEVICE, agree, values


def log_partition(z, axis):
    m = z.max(axis, keepdims=True)
    return np.log(np.exp(z - m).sum(axis)) + m.squeeze(axis)


def cross_entropy(x, w, labels):
    z = x @ w.T + w[:, 0]
    return (log_partition(z, 1) - z[np.arange(len(z)), labels]).mean()


def contrastive(x, w, labels):
    z = x @ w.T / 4
    return (log_partition(z, 0) + log_partition(z, 1)) / 2 - np.diagonal(z)


def chamfer(x, w, labels):
    d = ((x[:, None] - w) ** 2).sum(-1)
    return d.min(0).mean() + d.min(1).mean()


def steps_of(schedule):
    return [step.name for step in schedule.steps if step.name in ("pick", "duplicate", "fuse_folds")]


@pytest.mark.parametrize(
    ("function", "steps"),
    [(cross_entropy, ["pick", "fuse_folds"]), (contrastive, ["pick", "duplicate", "fuse_folds", "fuse_folds"])],
)
def test_the_table_is_never_stored(function, steps):
    arrays = values(301, 16), values(301, 16, seed=1), np.arange(301) * 7 % 400 - 100
    schedule, counted = agree(function, *arrays, device=SMALL_DEVICE)
    assert steps_of(schedule) == steps and counted.temporary_bytes < 301 * 301


def test_a_deep_product_is_stored_and_not_taken_twice():
    shallow, deep = (ps.trace(chamfer, *[f"f32[4000,{n}]"] * 2, "i64[1]").auto("cpu") for n in (3, 512))
    assert "duplicate" not in steps_of(deep) and shallow.estimate().temporary_bytes < 10**6


def labelled(x, labels, y):
    for i in range(len(x)):
        y[i] = x[i, labels[i]]


def test_pick_keeps_the_bits_of_its_element_whatever_the_others_are():
    x, y = np.float32([[np.nan, -0.0, np.inf], [-np.inf, 2, 0], [1, np.nan, 3]]), np.ones(3, "f4")
    start = ps.trace(labelled, x, "i64[3]", y).schedule()
    interpret(start.pick("i", "x", axis=1)._state, x, np.array([1, -3, 2]), y)
    assert y.tobytes() == np.float32([-0.0, -np.inf, 3]).tobytes()


def test_pick_refuses_a_statement_that_changes_what_it_picks_by():
    def follow(table, at):
        for i in range(1, len(at)):
            at[i] = table[i, at[i - 1]]

    with pytest.raises(ps.IllegalSchedule, match="not to write what it picks"):
        ps.trace(follow, "i64[4,4]", "i64[4]").schedule().pick("i", "table", axis=1)
