"""`snapshot` keeps every value of a loop that overwrites its own pivots, and `auto` makes one launch of each turn."""

import numpy as np
import pytest

import polysched as ps
from polysched.auto.gpu.serial import block_loops


def paths_by_loops(d):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                d[i, j] = min(d[i, j], d[i, k] + d[k, j])


def paths_by_slices(d):
    for k in range(len(d)):
        np.minimum(d, d[:, k, None] + d[k], out=d)


def paths_by_a_test(d):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                if d[i, k] + d[k, j] < d[i, j]:
                    d[i, j] = d[i, k] + d[k, j]


def mixed_backwards(d):
    for k in range(len(d) - 1, -1, -1):
        for j in range(len(d)):
            for i in range(len(d) - 1, -1, -1):
                d[i, j] = (d[i, j] + 2 * d[i, k] + 3 * d[k, j] + d[k, k] + i) % 1009


def weights(n, dtype=np.int64):
    """Some are negative, so that a pivot changes during its own iteration, and the order of reads shows."""
    return np.random.default_rng(n).integers(-3, 50, (n, n)).astype(dtype)


def agrees(function, module, d):
    expected = d.copy()
    function(expected)
    traffic = module.traffic(d)
    np.testing.assert_array_equal(d, expected)
    return traffic


@pytest.mark.parametrize("function", [paths_by_loops, paths_by_slices, paths_by_a_test, mixed_backwards])
def test_auto_launches_once_for_each_pivot_at_any_size(function):
    module = ps.trace(function, "i64[N,N]").auto(device=ps.Device()).compile(target="sim")
    for n in 0, 1, 2, 7, 17:
        traffic = agrees(function, module, weights(n))
        assert traffic.launches <= n + 1 and traffic.temporary_bytes == 2 * 2 * 8 * n


@pytest.mark.parametrize("function", [paths_by_loops, paths_by_slices])
def test_a_sweep_moves_the_matrix_once_in_vectors(function, monkeypatch):
    d = np.abs(weights(48, np.float32))
    monkeypatch.setattr(block_loops, "MOST_STATEMENTS", 0)  # So small a matrix would stay in one block.
    traffic = agrees(function, ps.trace(function, d).auto(device=ps.Device()).compile(target="sim"), d)
    assert traffic.launches == 48 + 1
    assert traffic.bytes_by_array["d"] == 48 * 2 * d.nbytes + 2 * 48 * 4
    assert traffic.store_widths[16] >= 48 * d.size // 4


def test_the_step_alone_frees_the_inner_loops():
    schedule = ps.trace(paths_by_loops, "i64[N,N]").schedule()
    with pytest.raises(ps.IllegalSchedule):
        schedule.bind(i="block.x")
    agrees(paths_by_loops, schedule.snapshot("k").bind(i="block.x", j="thread.x").compile(target="sim"), weights(9))


def skips_a_row(d):
    for k in range(len(d)):
        for i in range(1, len(d)):
            for j in range(len(d)):
                d[i, j] += d[i, k] * d[0, k]


def writes_twice(d):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                d[i, j] += d[k, j]
        d[0, 0] = 1


def recurs(d):
    for k in range(len(d)):
        for i in range(1, len(d)):
            for j in range(len(d)):
                d[i, j] += d[i - 1, k]


def has_no_pivot(d):
    for k in range(len(d)):
        for i in range(len(d)):
            d[i, 0] += k


@pytest.mark.parametrize(
    ("function", "loop", "reason"),
    [
        (skips_a_row, "k", "write each pivot of d once in the iteration before"),
        (writes_twice, "k", "one statement that writes it"),
        (recurs, "k", "cannot compute again|read outside"),
        (has_no_pivot, "k", "nothing to do"),
        (paths_by_loops, "i", "outermost"),
    ],
)
def test_what_cannot_be_proved_is_refused_and_still_runs(function, loop, reason):
    program = ps.trace(function, "i64[N,N]")
    with pytest.raises(ps.IllegalSchedule, match=reason):
        program.schedule().snapshot(loop)
    agrees(function, program.auto(device=ps.Device()).compile(target="sim"), weights(4))
