"""A search through an index, as in a z-buffer, is shared out and keeps Python's winners. Anything less stays serial."""

import runpy

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from tests.auto.gpu.test_scatters import SMALL, indices


def nearest(depth, colour, pixel, z, c):
    for k in range(len(z)):
        if z[k] < depth[pixel[k]]:
            depth[pixel[k]] = z[k]
            colour[pixel[k], 0] = c[k, 0]
            colour[pixel[k], 1] = c[k, 2]


def farthest_on_screen(depth, colour, pixel, z, c):
    for k in range(len(z)):
        p = pixel[k] + 3
        if 0 <= p < len(depth) and depth[p] <= z[k]:
            colour[p] = c[k]
            depth[p] = z[k]


def computed(depth, colour, pixel, z, c):
    for k in range(len(z)):
        if c[k, 1] > 20:
            distance = np.sqrt(np.abs(z[k]))
            if distance < depth[pixel[k]]:
                colour[pixel[k], 2] = c[k, 1]
                depth[pixel[k]] = distance


def colour_first(depth, colour, pixel, z, c):
    for k in range(len(z)):
        if z[k] > depth[pixel[k]]:
            colour[pixel[k], 0] = k
            depth[pixel[k]] = z[k]


def spans(depth, colour, pixel, z, c):
    for k in range(len(z)):
        for x in range(c[k, 0], c[k, 1]):
            if z[k] <= depth[x]:
                depth[x] = z[k]
                colour[x, 1] = pixel[k]


def looked_up(depth, colour, pixel, z, c):
    """As where edges relax distances, and note their sources."""
    for k in range(len(z)):
        further = z[pixel[k]] + z[k]
        if further < depth[c[k, 0]]:
            depth[c[k, 0]] = further
            colour[c[k, 0], 0] = k


def sparse_rows(depth, colour, pixel, z, c):
    for row in range(len(z) // 9):
        for k in range(c[row, 0], c[row, 1]):
            if z[k] < depth[pixel[k]]:
                depth[pixel[k]] = z[k]
                colour[pixel[k], 0] = row


def in_frames(depth, colour, pixel, z, c):
    for frame in range(2):
        for k in range(len(z)):
            if z[k] > depth[pixel[k]]:
                depth[pixel[k]] = z[k]
                colour[pixel[k], frame] = k


def in_each_column(depth, colour, pixel, z, c):
    for k in range(len(z)):
        for n in range(2):
            if c[k, n] > colour[pixel[k], n]:
                colour[pixel[k], n] = c[k, n]
                depth[pixel[k]] = z[k]


def arguments(rows, count):
    """Many ties, zeros of both signs, and some NaNs."""
    random, odd = np.random.default_rng(0), np.float32([0.0, -0.0, 1, -1, 2, np.nan, np.inf])
    depth, z = random.choice(odd, rows), random.choice(odd, count)
    return depth, indices(99, rows, 3), indices(rows, count, least=-rows), z, indices(99, count, 3)


def compare(run, function, rows, count):
    ours, theirs = arguments(rows, count), arguments(rows, count)
    run(*ours)
    function(*theirs)
    assert [x.tobytes() for x in ours] == [x.tobytes() for x in theirs]


@pytest.mark.parametrize(
    "function", [nearest, farthest_on_screen, computed, colour_first, spans, looked_up, sparse_rows, in_frames]
)
def test_a_z_buffer_is_shared_out(function):
    schedule = ps.trace(function, *arguments(301, 1501)).auto("sim", device=SMALL)
    assert "locate" in [step.name for step in schedule.steps]
    assert not any(loss in str(schedule.notes) for loss in ("One thread", "stay serial", "is stored"))
    compare(schedule.compile("sim"), function, 301, 1501)
    assert schedule.estimate().temporary_bytes < sum(x.nbytes for x in arguments(301, 1501))


def test_any_sizes_and_an_index_out_of_range():
    schedule = ps.trace(nearest, "f32[M]", "i32[M,3]", "i32[N]", "f32[N]", "i32[N,3]").schedule().locate("k")
    for rows, count in (1, 0), (1, 9), (7, 40):
        compare(lambda *some: interpret(schedule, *some), nearest, rows, count)
    faulty = arguments(7, 40)
    faulty[2][5], faulty[3][5] = 7, np.nan
    with pytest.raises(ps.DataError):
        interpret(schedule, *faulty)


# What stands under `if z[k] < depth[pixel[k]]` in a loop over `k`, and why that is no search.
OTHERS = {
    "depth[pixel[k]] = z[k] + 1; colour[pixel[k], 0] = k": "of the number that is compared",
    "depth[pixel[k] // 2] = z[k]; colour[pixel[k], 0] = k": "to its element",
    "depth[pixel[k]] = z[k]; colour[pixel[k], 0] += 1": "only stores",
    "depth[pixel[k]] = z[k]; c[k, 0] = 1": "only stores",
    "colour[pixel[k], 0] = depth[0] > 0; depth[pixel[k]] = z[k]": "by the comparison alone",
    "depth[pixel[k]] = z[k]; colour[pixel[k] // 2, 0] = k": "the index and the conditions",
    "depth[pixel[k]] = z[k]; colour[pixel[k], k % 3] = k": "the index and the conditions",
    "depth[pixel[k]] = z[k]; colour[pixel[k], 0] = k; colour[pixel[k], 0] = 1": "different elements",
    "depth[pixel[k]] = z[k]; colour[pixel[k], 0] = c[pixel[k], 0]": "cannot fail",
    "depth[pixel[k]] = z[k]\n            if k > 4: colour[pixel[k], 0] = k": "wherever the test does",
}


@pytest.mark.parametrize("body", OTHERS)
def test_an_earlier_winner_that_leaves_a_trace_is_refused(body, tmp_path):
    source = "def f(depth, colour, pixel, z, c):\n    for k in range(len(z)):\n        if z[k] < depth[pixel[k]]:\n"
    (path := tmp_path / "search.py").write_text(f"{source}            {body}\n")
    with pytest.raises(ps.IllegalSchedule, match=OTHERS[body]):
        ps.trace(runpy.run_path(str(path))["f"], *arguments(7, 40)).schedule().locate("k")


def test_a_check_that_the_test_may_skip_does_not_stand_for_that_of_a_store():
    def sometimes(depth, colour, pixel, z, c):
        for k in range(len(z)):
            if (c[k, 1] < 9 or c[pixel[k], 0] > 0) and z[k] < depth[c[k, 0]]:
                depth[c[k, 0]] = z[k]
                colour[c[k, 0], 0] = c[pixel[k], 0]

    with pytest.raises(ps.IllegalSchedule, match="cannot fail"):
        ps.trace(sometimes, *arguments(7, 40)).schedule().locate("k")


def test_extremes_that_share_what_they_note_stay_serial():
    schedule = ps.trace(in_each_column, *arguments(301, 1501)).auto("sim", device=SMALL)
    assert "the index and the conditions" in str(schedule.notes)
