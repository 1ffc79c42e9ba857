"""A block takes a tile of rows through tiles of columns, with products, folds and statements of the row among them."""

import numpy as np
import pytest

import polysched as ps

SIZE = 16


def weighted_means(q, k, v, out):
    """A softmax of `q @ k.T` times `v`, a tile of columns at a time. `new` and `top` read one another."""
    rows, columns, width = len(q), len(k), v.shape[1]
    top, new, total, scale = np.empty(rows), np.empty(rows), np.empty(rows), np.empty(rows)
    s, e, o = np.empty((rows, columns)), np.empty((rows, columns)), np.empty((rows, width))
    for i in range(rows):
        total[i] = 0
        top[i] = -np.inf
        for d0 in range(width):
            o[i, d0] = 0
        for t in range((columns + SIZE - 1) // SIZE):
            for j0 in range(SIZE * t, min(SIZE * t + SIZE, columns)):
                s[i, j0] = 0
                for c in range(q.shape[1]):
                    s[i, j0] += q[i, c] * k[j0, c]
            new[i] = top[i]
            for j1 in range(SIZE * t, min(SIZE * t + SIZE, columns)):
                new[i] = np.maximum(new[i], s[i, j1])
            scale[i] = np.exp(top[i] - new[i])
            top[i] = new[i]
            total[i] *= scale[i]
            for j2 in range(SIZE * t, min(SIZE * t + SIZE, columns)):
                e[i, j2] = np.exp(s[i, j2] - top[i])
                total[i] += e[i, j2]
            for d1 in range(width):
                o[i, d1] *= scale[i]
                for j in range(SIZE * t, min(SIZE * t + SIZE, columns)):
                    o[i, d1] += e[i, j] * v[j, d1]
        for d2 in range(width):
            out[i, d2] = o[i, d2] / total[i]


def traced(rows, columns):
    specs = f"f64[{rows},6]", f"f64[{columns},6]", f"f64[{columns},7]", f"f64[{rows},7]"
    return ps.trace(weighted_means, *specs).schedule()


def mapped(schedule):
    runs = dict.fromkeys(["j0", "j1", "j2"], 2) | dict.fromkeys(["d0", "d1", "d2"], 1)
    return schedule.map_rows("i", block=(32, SIZE), thread=(8, 4), step=(2, 2), columns=runs)


@pytest.mark.parametrize(("specs", "sizes"), [("MN", [(1, 1), (32, 16), (33, 47)]), ((5, 21), [(5, 21)])])
def test_values_of_a_row_stay_in_the_registers_of_its_threads(specs, sizes):
    sliced = traced(*specs).reduce("j1").reduce("j2").tile(c=4, j=8).unroll("c.point").unroll("j.point")
    packed = mapped(sliced).stage("e", scope="shared", at="t").pack("c.tile").pack("j.tile")
    module = packed.pipeline("c.tile").pipeline("j.tile").compile(target="sim")
    random = np.random.default_rng(0)
    for rows, columns in sizes:
        q, k, v = (random.standard_normal(shape) for shape in ((rows, 6), (columns, 6), (columns, 7)))
        out = np.full((rows, 7), np.nan)
        traffic = module.traffic(q, k, v, out)
        weights = np.exp(q @ k.T)
        np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), atol=1e-12)
        assert (traffic.launches, traffic.temporary_bytes) == (1, 0)
    if specs == "MN":  # Only the loads, and the stores of `e` and `out`, ask whether a row exists.
        loop = module.source.partition("for (long long t = 0")[2].partition("new_share")[0]
        assert "i_step < M" not in loop


def test_a_fold_among_the_columns_needs_its_mark():
    with pytest.raises(ps.IllegalSchedule, match="would not wait"):
        mapped(traced(40, 40).reduce("j1"))


def test_the_columns_lie_inside_the_rows_and_their_runs_divide_the_step():
    factors = {"block": (32, 16), "thread": (8, 4), "step": (2, 2)}
    with pytest.raises(ps.IllegalSchedule, match="inside the rows"):
        traced(40, 40).map_rows("i", **factors, columns={"i": 2})
    with pytest.raises(ps.ArgumentError, match="no multiple of the run"):
        traced(40, 40).map_rows("i", **factors, columns={"d0": 4})
