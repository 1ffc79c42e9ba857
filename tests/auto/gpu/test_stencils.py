"""Overlapped tiles, in time and over pipelines: NumPy's values in every array, for a fraction of the traffic."""

import random

import numpy as np
import pytest

import polysched as ps
from tests.support.reductions import SMALL_DEVICE, agree, values
from tests.support.stencils import fdtd, harris, heat, in_place, jacobi, random_stencil, rebound, swapped, wave


def step_names(schedule):
    return [step.name for step in schedule.steps]


def test_jacobi_moves_a_sixth_of_what_two_passes_a_step_would():
    a, b = values(448, 448), values(448, 448, seed=1)
    schedule, counted = agree(jacobi, a, b, 16, device=SMALL_DEVICE)
    assert step_names(schedule) == ["tile_time", "map_tiles"]
    assert counted.global_bytes < 16 * 4 * a.nbytes / 5.5
    assert (counted.launches, counted.temporary_bytes) == (4, a.nbytes)


@pytest.mark.parametrize(
    ("function", "specs", "shapes"),
    [
        (jacobi, ["f32[M,N]"] * 2, [(2, 5), (3, 3), (200, 113), (30, 336)]),
        (swapped, ["f32[N]"] * 2, [(2,), (97,), (1000,)]),
        (rebound, ["f64[N]"], [(3,), (333,)]),
        (wave, ["f32[M,N]"] * 3, [(4, 9), (40, 231)]),
    ],
)
def test_one_schedule_serves_every_size_and_number_of_steps(function, specs, shapes):
    schedule = ps.trace(function, *specs, "size").auto("sim")
    assert "tile_time" in step_names(schedule)
    for shape in shapes:
        arrays = [values(*shape, dtype=f"f{int(spec[1:3]) // 8}", seed=n) / 8 for n, spec in enumerate(specs)]
        for steps in 0, 1, 8, 17, 21:
            agree(function, *arrays, steps, schedule=schedule)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (fdtd, [*(values(40, 260, seed=n) for n in range(3)), values(11)]),
        (in_place, [values(50, 300), 5]),
        (heat, [values(12, 70, 67), values(12, 70, 67, seed=1), 5]),
        (jacobi, [values(300, 130).T, values(300, 130, seed=1).T, 9]),
        (jacobi, [values(40, 301)[::-1, 1:], values(80, 600, seed=1)[::2, ::2], 4]),
    ],
)
def test_fields_boundaries_layouts_and_three_dimensions(function, arguments):
    # These grids are mostly halo, so tiles gain only where memory is slow.
    schedule, counted = agree(function, *arguments, device=ps.Device(multiprocessors=1, bytes_per_second=10**10))
    assert "tile_time" in step_names(schedule)
    assert counted.bank_conflicts == 0


@pytest.mark.parametrize("specs", [None, ["f32[M,N]"]])
def test_a_pipeline_is_one_kernel_that_reads_its_input_once(specs):
    image = values(400, 500)
    _, counted = agree(harris, image, specs=specs)
    assert (counted.launches, counted.temporary_bytes) == (1, 0)
    assert counted.global_bytes < 1.1 * 2 * image.nbytes


def test_a_pipeline_keeps_what_is_returned_and_what_it_does_not_write():
    def edges(image, out):
        smooth = image[:, :-2] + image[:, 1:-1] + image[:, 2:]
        out[2:-1, 1:-1] = smooth[3:] - smooth[:-3]
        return smooth, smooth[1:-1, 2:] * smooth[2:, :-2]

    assert agree(edges, values(70, 200), values(70, 200, seed=1))[1].launches == 1


def test_tiles_are_declined_where_the_halo_would_swallow_them():
    def far(a, b):
        for _ in range(8):
            b[:, 50:-50] = a[:, :-100] + a[:, 100:]
            a[:, 50:-50] = b[:, :-100] - b[:, 100:]

    schedule, _ = agree(far, values(20, 300), values(20, 300, seed=1))
    assert "tile_time" not in step_names(schedule)
    assert any("would cost more than tiles in time save" in note for note in schedule.notes)


def test_the_window_stays_in_registers():
    module = ps.trace(jacobi, "f32[8192,8192]", "f32[8192,8192]", 32).auto().compile(target="sim")
    (resources,) = module.resources()
    assert (resources.spill_bytes, resources.local_bytes) == (0, 0)
    assert "__syncthreads" not in module.source


@pytest.mark.parametrize("seed", range(12))
def test_random_stencils(seed):
    function, arguments = random_stencil(random.Random(seed))
    agree(function, *arguments, device=SMALL_DEVICE if seed % 3 else None)


def test_integer_results_do_not_depend_on_the_rubbish_in_a_halo():
    def life(cells):
        for _ in range(6):
            rows = cells[:-2] + cells[1:-1] + cells[2:]
            around = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
            cells[1:-1, 1:-1] = (around == 3) | ((around == 4) & (cells[1:-1, 1:-1] == 1))

    schedule, _ = agree(life, (values(60, 700) > 0).astype(np.uint8), device=SMALL_DEVICE)
    assert "tile_time" in step_names(schedule)


@pytest.mark.parametrize("function", [harris, lambda a: jacobi(a, a * 2, 8) or a])
def test_the_grid_follows_sizes_that_jit_has_made_symbolic(function):
    compiled = ps.jit(function, target="sim")
    compiled.module(values(50, 200))
    image = values(60, 300)
    assert not any(isinstance(kernel.grid[0], int) for kernel in compiled.module(image).kernels)
    agree(function, image, schedule=compiled.schedule(image))
