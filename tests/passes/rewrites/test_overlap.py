"""`overlap`, `tile_time` and `map_tiles` by hand."""

import numpy as np
import pytest

import polysched as ps
from tests.support.reductions import agree, values
from tests.support.stencils import harris, heat, jacobi

GRIDS = values(21, 19), values(21, 19, seed=1)


def timed(steps=7):
    return ps.trace(jacobi, *GRIDS, steps).schedule()


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_tiles_are_right_before_they_are_mapped(depth):
    agree(jacobi, *GRIDS, 7, schedule=timed().tile_time("t", depth, tile=[8, 4]))


@pytest.mark.parametrize(("step", "unroll"), [(1, 3), (2, 4), (4, 1), (4, 2), (8, 5)])
def test_any_mapping_is_right_whether_or_not_the_window_fits_registers(step, unroll):
    tiled = timed().tile_time("t", 2, tile=[8, 24]).map_tiles("t.tile0", "t.tile1", step=[step], unroll=unroll)
    agree(jacobi, *GRIDS, 7, schedule=tiled)


def test_neighbours_come_through_shared_memory_where_a_tile_is_wider_than_a_warp():
    grids = values(9, 300), values(9, 300, seed=1)
    tiled = ps.trace(jacobi, *grids, 4).schedule().tile_time("t", 2, tile=[9, 248])
    _, counted = agree(jacobi, *grids, 4, schedule=tiled.map_tiles("t.tile0", "t.tile1", step=[4], unroll=3))
    assert counted.shared_bytes > 0
    assert counted.temporary_bytes == grids[0].nbytes


@pytest.mark.parametrize("halo", [[3, 4], [4, 3], [[4, 3], 4], [4, [3, 4]], [[3, 4], 4], [4, [4, 3]]])
def test_a_halo_that_is_one_too_small_is_refused(halo):
    agree(jacobi, *GRIDS, 7, schedule=timed().tile_time("t", 2, tile=[8, 4], halo=[4, 4]))
    with pytest.raises(ps.IllegalSchedule, match="too small a halo for a") as caught:
        timed().tile_time("t", 2, tile=[8, 4], halo=halo)
    assert caught.value.array in ("a", "a_spare")
    assert len(caught.value.element) == 2


def test_the_halo_of_a_pipeline_follows_its_offsets():
    image = values(20, 23)
    start = ps.trace(harris, image).schedule()
    names = [f"S{n}" for n in range(11)]
    agree(harris, image, schedule=start.overlap(*names, tile=[5, 7], halo=[[0, 4], [0, 4]]))
    with pytest.raises(ps.IllegalSchedule, match="too small a halo"):
        start.overlap(*names, tile=[5, 7], halo=[[0, 4], [0, 3]])
    agree(harris, image, schedule=start.overlap("S2", "S4", "S5", tile=[5, 7]))
    with pytest.raises(ps.IllegalSchedule, match=r"S4.* would miss what S2.* writes to gx"):
        start.overlap("S0", "S4", tile=[5, 7])


def test_steps_replay_to_the_same_source():
    program = ps.trace(heat, "f32[9,20,N]", "f32[9,20,N]", "size")
    schedule = program.schedule().tile_time("t", 1, tile=[4, 4, 24], ahead=1)
    schedule = schedule.map_tiles("t.tile0", "t.tile1", "t.tile2", step=[2, 4], unroll=4)
    assert program.replay(schedule.steps.to_json()).compile("sim").source == schedule.compile("sim").source
    agree(heat, values(9, 20, 31), values(9, 20, 31, seed=1), 3, schedule=schedule)


def seidel(a):
    for t in range(4):  # noqa: B007
        for i in range(1, a.shape[0] - 1):
            a[i] = a[i - 1] + a[i + 1]


def mirrored(a):
    for t in range(4):  # noqa: B007
        a[1:-1] = a[:-2] + a[::-1][2:]


def shrinking(a):
    for t in range(4):
        a[t + 1 : -1] = a[t:-2] + a[t + 2 :]


def coupled(a):
    b = a.copy()
    for t in range(4):  # noqa: B007
        for i in range(1, a.shape[0]):
            a[i] = b[i - 1]
            b[i] = a[i] * 2


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (seidel, "reads cells that it also writes"),
        (mirrored, "every read of a at a fixed offset"),
        (shrinking, "sweeps over a grid|same cells at each time|fixed offset"),
        (coupled, "one after another"),
    ],
)
def test_what_is_no_run_of_sweeps_is_refused(function, why):
    with pytest.raises(ps.IllegalSchedule, match=why):
        ps.trace(function, "f32[N]").schedule().tile_time("t", 2, tile=[8])


def test_a_pipeline_may_not_overwrite_its_input():
    def blur(a):
        a[1:-1] = a[:-2] + a[2:]

    with pytest.raises(ps.IllegalSchedule, match="overwrite cells of a"):
        ps.trace(blur, "f32[N]").schedule().overlap("S0", "S1", tile=[8])


@pytest.mark.parametrize("options", [{"tile": [8]}, {"tile": [8, 0]}, {"tile": [8, 8], "halo": [1]}, {"tile": 8}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ps.ArgumentError, match=r"tile|halo"):
        timed().tile_time("t", 2, **options)


def test_a_flattened_sweep_is_refused_with_its_reason():
    def inner(x, y):
        for i in range(x.shape[0]):
            for j in range(1, x.shape[1]):
                y[i, j] = x[i, j] + x[i, j - 1]

    flat = ps.trace(inner, "f32[M,N]", "f32[M,N]").schedule().flatten("i", "j")
    with pytest.raises(ps.IllegalSchedule, match="S0 writes at a subscript that is not affine"):
        flat.overlap("S0", tile=[4, 4])


def test_cells_that_are_wider_than_a_vector_get_tiles():
    def product(x, y):
        for j in range(len(x)):
            y[0] *= x[j]

    split = ps.trace(product, "f32[50]", "f32[1]").schedule().split_reduction("j", 4).distribute("j.chunk")
    x, y = np.linspace(0.5, 1.5, 50, dtype=np.float32), np.full(1, 2, np.float32)
    split.overlap("S0_start", tile=[5]).compile("sim")(x, y)
    np.testing.assert_allclose(y, 2 * x.astype(np.float64).prod(), rtol=1e-6)
