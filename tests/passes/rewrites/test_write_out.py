"""Short reductions as one expression, by hand and in `auto`."""

import numpy as np
import pytest

import polysched as ps
from polysched.testing import assert_agrees


def horner(x, y):
    for i in range(len(y)):
        y[i] = i
        for k in range(2, -1, -1):
            for m in range(2):
                y[i] = 3 * y[i] + x[i, k + m]


def test_the_terms_keep_their_order():
    program = ps.trace(horner, "i32[N,4]", "i32[N]")
    schedule = program.schedule().reverse("i").write_out("k")
    assert list(schedule.loops()) == ["i"]
    assert_agrees(schedule, horner)
    assert program.replay(schedule.steps.to_json()) == schedule


def growing(x, y):
    for i in range(4):
        y[i] = 1
        for k in range(i):
            y[i] += x[i, k]


def long(x, y):
    for i in range(4):
        y[i] = 1
        for k in range(33):
            y[i] += x[i, k % 9]


def elsewhere(x, y):
    for i in range(4):
        y[i] = 1
        for k in range(3):
            y[k] += x[i, k]


def reading(x, y):
    for i in range(4):
        y[i] = 1
        for k in range(3):
            y[i] += y[k]


def unstarted(x, y):
    for i in range(4):
        for k in range(3):
            y[i] += x[i, k]


def partly_started(x, y):
    for i in range(4):
        if i > 0:
            y[i] = 1
        for k in range(3):
            y[i] += x[i, k]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (growing, "the same iterations"),
        (long, "at most 32"),
        (elsewhere, "updates the element"),
        (reading, "do not read y"),
        (unstarted, "just before k"),
        (partly_started, "the same iterations"),
    ],
)
def test_refusals(function, reason):
    with pytest.raises(ps.IllegalSchedule, match=reason):
        ps.trace(function, "i32[4,9]", "i32[4]").schedule().write_out("k")


def forces(p, q):
    d = q[None] - p[:, None]
    r = (d * d).sum(-1) + 1
    return (d / (r * np.sqrt(r))[..., None]).sum(1)


def nearest(p, q):
    return np.linalg.norm(p[:, None] - q, axis=-1).min(1)


def facing(p, q):
    return np.maximum(p @ q.T, 0).sum(0)


@pytest.mark.parametrize("function", [forces, nearest, facing])
@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_auto_stores_nothing_for_each_pair_of_points(function, target):
    p, q = (np.random.default_rng(n).standard_normal((n, 3)).astype(np.float32) for n in (263, 521))
    for program in ps.trace(function, p, q), ps.trace(function, "f32[M,3]", "f32[N,3]"):
        module = program.auto(target).compile(target)
        np.testing.assert_allclose(module(p, q), function(p.astype(float), q.astype(float)), 1e-4, 1e-4)
        assert module.traffic(p, q).temporary_bytes < len(p) * len(q)


def closest(p, q):
    return ((p[:, None] - q) ** 2).sum(-1).argmin(1)


def edges(image):
    grey = (image * np.array([3, 6, 1], np.float32)).sum(-1)
    return np.abs(grey[1:-1, 2:] - grey[1:-1, :-2]) + np.abs(grey[2:, 1:-1] - grey[:-2, 1:-1])


@pytest.mark.parametrize(("function", "shapes"), [(closest, [(263, 3), (521, 3)]), (edges, [(259, 516, 3)])])
def test_a_short_sum_joins_the_kernel_that_reads_it(function, shapes):
    arguments = [np.random.default_rng(shape).integers(1, 99, shape).astype(np.float32) for shape in shapes]
    traffic = ps.trace(function, *arguments).auto().compile("sim").traffic(*arguments)
    np.testing.assert_array_equal(traffic.result, function(*arguments))
    assert (traffic.launches, traffic.temporary_bytes) == (1, 0)
