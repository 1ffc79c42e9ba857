"""Rows that are seen through a reshape, and terms that read their neighbours: NumPy's values, from one read."""

import numpy as np
import pytest

import polysched as ps
from tests.support.reductions import SMALL_DEVICE, agree, values


def normalised(g, axis):
    return (g - g.mean(axis, keepdims=True)) / np.sqrt(g.var(axis, keepdims=True) + 1e-5)


def group_norm(x, gain):
    return normalised(x.reshape(len(x), 3, -1), 2).reshape(x.shape) * gain[:, None, None]


def channels_last(x, gain):
    n, h, w, c = x.shape
    return normalised(x.reshape(n, h * w, 2, c // 2), (1, 3)).reshape(x.shape) * gain


def scaled_in_blocks(x, gain):
    blocks = x.reshape(-1, 20)
    return (blocks / np.abs(blocks).max(1, keepdims=True)).reshape(x.shape) * gain


def instance_norm(x, gain):
    return normalised(x.reshape(*x.shape[:2], -1), 2).reshape(x.shape) * gain[:, None, None]


@pytest.mark.parametrize(
    ("function", "shape", "channels", "spec"),
    [
        (group_norm, (5, 12, 7, 9), 12, "f32[N,12,7,9]"),
        (channels_last, (3, 5, 7, 16), 16, "f32[3,5,7,16]"),
        (scaled_in_blocks, (7, 60), 60, "f32[7,60]"),
        (instance_norm, (2, 3, 5, 7), 3, "f32[2,3,H,W]"),
    ],
)
def test_a_nest_over_another_shape_joins_the_rows(function, shape, channels, spec):
    x = values(*shape)
    _, counted = agree(function, x, values(channels), specs=[spec, f"f32[{channels}]"])
    assert (counted.launches, counted.bytes_by_array["x"], counted.temporary_bytes) == (1, x.nbytes, 0)


def test_a_nest_that_needs_other_rows_keeps_its_shape():
    def mirrored(x):
        return (x.reshape(4, -1) / x.reshape(4, -1).max(1, keepdims=True)[::-1]).reshape(x.shape) + 1

    schedule, counted = agree(mirrored, values(8, 25))
    assert counted.launches == 2 and "unflatten" not in [step.name for step in schedule.steps]


def test_unflatten_keeps_a_last_part_and_refuses_a_loop_without_an_iterator():
    x = values(3, 11)
    start = ps.trace(lambda x: x[:, ::-1] * 2, x).schedule(device=ps.Device())
    agree(lambda x: x[:, ::-1] * 2, x, schedule=start.unflatten("out.1", 4))
    with pytest.raises(ps.IllegalSchedule, match="with an iterator that"):
        start.split("out.1", 4).unflatten("out.1.inner", 2)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: np.abs(x - np.roll(x, 1, axis=1)).max(1), (2, 3001, 5)),
        (lambda x: (x * np.roll(x, -1, axis=0)).sum(0), (301, 128)),
        (lambda x: (x * np.roll(x, 2, axis=1)).sum(1), (5, 1000)),
        (lambda x: ((x[:, 2:] - 2 * x[:, 1:-1] + x[:, :-2]) ** 2).mean(1), (3, 9001)),
    ],
)
def test_neighbours_are_loaded_once(function, shape):
    x = values(*shape)
    _, counted = agree(function, x, device=SMALL_DEVICE)
    assert counted.bytes_by_array["x"] < 1.15 * x.nbytes and counted.launches <= 2
