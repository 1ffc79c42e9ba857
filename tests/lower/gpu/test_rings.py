"""Rows that are loaded ahead wait in shared memory, and arrays that take turns are chosen once."""

import numpy as np
import pytest

import polysched as ps
from benchmarks.machine_code import disassembled, load_to_use
from benchmarks.time_programs import jacobi2d
from polysched.lower.gpu.memory import rings
from polysched.runtime.cuda.nvrtc import compile_source
from tests.support.reductions import values


def tiled(a, b, ahead=2, device=None, rows=6):
    schedule = ps.trace(jacobi2d, a, b, 4).schedule(device=device or ps.Device())
    schedule = schedule.tile_time("_", 1, tile=[rows, 56], ahead=ahead)
    return schedule.map_tiles("_.tile0", "_.tile1", step=[2], unroll=ahead + 3)


@pytest.mark.parametrize(("columns", "dtype", "ahead", "copy"), [(180, "f8", 2, 16), (181, "f4", 1, 4)])
def test_rows_arrive_in_whole_vectors_or_element_by_element(target, columns, dtype, ahead, copy):
    a, b = (values(29, columns, seed=seed).astype(dtype) for seed in (0, 1))
    module, expected = tiled(a, b, ahead).compile(target), (a.copy(), b.copy())
    module(a, b, 4)
    jacobi2d(*expected, 4)
    np.testing.assert_array_equal((a, b), expected)
    if target != "cpu":
        assert f"copy_async<{copy}>(&a_in_ring" in module.source
        assert "const a_from = " in module.source and max(map(len, module.source.splitlines())) <= 120


def test_a_wait_for_too_few_copies_is_caught(monkeypatch):
    honest = rings._call
    monkeypatch.setattr(rings, "_call", lambda helper: honest(helper.replace("<1>", "<2>")))
    a, b = values(11, 60), values(11, 60, seed=1)
    with pytest.raises(ps.SimulationError):
        tiled(a, b).compile("sim")(a, b, 4)


def test_loads_stay_in_flight_for_whole_iterations_with_rings_and_without():
    def distance(architecture):
        source = tiled("f32[512,512]", "f32[512,512]", 4, ps.Device(architecture), 99).compile("sim").source
        assert ("copy_async" in source) == (architecture >= 80)
        return load_to_use(disassembled(compile_source(source, architecture).cubin))

    assert min(distance(80), distance(75)) > 64
