"""A streamed tile at the edge of the grid tests its cells once, and its code stays near that of the interior."""

import numpy as np
import pytest

import polysched as ps
from benchmarks.machine_code import disassembled, load_to_use, loop_lengths
from benchmarks.time_programs import heat3d
from polysched.codegen.gpu import edge_masks
from polysched.runtime.cuda.nvrtc import compile_source
from tests.support.reductions import values


def tiled(a, b):
    schedule = ps.trace(heat3d, a, b, 2).schedule(device=ps.Device(90)).inline("around", "around#2")
    schedule = schedule.tile_time("_", 1, tile=[7, 8, 24], ahead=1)
    return schedule.map_tiles("_.tile0", "_.tile1", "_.tile2", step=[3, 4], unroll=4)


def run_beside_numpy(shape, target):
    a, b = values(*shape), values(*shape, seed=1)
    module, expected = tiled(a, b).compile(target), (a.copy(), b.copy())
    module(a, b, 2)
    heat3d(*expected, 2)
    np.testing.assert_array_equal((a, b), expected)
    return module


@pytest.mark.parametrize("shape", [(17, 19, 52), (5, 9, 27)])
def test_cells_at_every_face_keep_their_values(target, shape):
    module = run_beside_numpy(shape, target)
    assert target == "cpu" or "ps::pick(" in module.source


def test_the_estimate_leaves_out_the_copies_from_beyond_the_grid():
    a, b = values(5, 3, 27), values(5, 3, 27, seed=1)
    schedule = tiled(a, b)
    assert schedule.estimate().global_bytes == pytest.approx(
        schedule.compile("sim").traffic(a, b, 2).global_bytes, rel=0.2
    )


def test_a_mask_for_the_wrong_outcome_of_a_row_test_is_seen(monkeypatch):
    honest = edge_masks.select
    monkeypatch.setattr(edge_masks, "select", lambda test, then, otherwise: honest(test, then, then))
    with pytest.raises((AssertionError, ps.SimulationError)):
        run_beside_numpy((6, 9, 27), "sim")


def test_the_edge_has_few_more_instructions_than_the_interior():
    program = ps.trace(heat3d, "f32[512,512,512]", "f32[512,512,512]", 16)
    source = program.auto(device=ps.Device(90, 132)).compile("sim").source
    listing = disassembled(compile_source(source, 90).cubin)
    interior, edge = sorted(loop_lengths(listing))
    assert edge < 1.45 * interior and "STL" not in listing and load_to_use(listing) > 128
