"""A thread holds its patch of a stencil's operand in registers, and gets the cells beside it by shuffles."""

import numpy as np
import pytest

import polysched as ps
from polysched.lower.gpu.memory import patches
from tests.support.reductions import agree, values


def fixed(u, out):
    out[1:-1, 2:-5] = u[2:, 2:-5] + u[:-2, 3:-4] * u[1:-1, :-7] - u[1:-1, 7:]


def periodic(u, out):
    out[:] = np.roll(u, (1, 1), (0, 1)) + np.roll(u, -1, 0) * np.roll(u, -2, 1) - u


def padded(u, out):
    wide = np.pad(u, 1)
    out[:] = wide[2:, 2:] + wide[:-2, 1:-1] * wide[1:-1, :-2]


def two_rules(u, out):
    """Below the last row, one read wraps around and the other stays at the edge."""
    out[:] = np.roll(u, -1, 0) - np.pad(u, 1, mode="edge")[2:, 2:] * u


def zeros_and_wrapping(u, out):
    out[:] = np.roll(u, -2, 1) + np.pad(u, 1)[1:-1, 2:]


def in_patches(function, *shape, threads=32, width=4):
    u, out = values(*shape), values(*shape, seed=1)
    schedule = ps.trace(function, u, out).schedule()
    schedule = schedule.map_elementwise(block=[4, threads * width], thread=[1, threads], step=[1, width])
    schedule = schedule.stage("u", scope="register", at=list(schedule.loops())[-2])
    assert "u_patch" in schedule.compile("sim").source
    return agree(function, u, out, schedule=schedule)[1].bytes_by_array["u"] / u.nbytes


@pytest.mark.parametrize(
    ("function", "shape", "threads", "width"),
    [(fixed, (13, 263), 64, 4), (periodic, (11, 131), 32, 4), (periodic, (12, 64), 32, 1), (padded, (12, 129), 32, 4)],
)
def test_each_cell_is_loaded_for_its_own_patch_and_those_above_and_below(function, shape, threads, width):
    assert in_patches(function, *shape, threads=threads, width=width) < 1.8


@pytest.mark.parametrize("function", [two_rules, zeros_and_wrapping])
def test_reads_that_leave_the_grid_by_different_rules_keep_them(function):
    in_patches(function, 7, 130)


def test_a_read_that_is_served_without_its_proof_is_seen(monkeypatch):
    monkeypatch.setattr(patches._Patch, "serves", lambda *_: True)
    with pytest.raises(AssertionError, match="Not equal"):
        in_patches(two_rules, 6, 130)
