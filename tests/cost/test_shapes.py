"""The times that strategies work out ahead of any code: against the estimate of that code, and by their verdicts."""

import numpy as np
import pytest

import polysched as ps
from polysched.auto.gpu.reductions.geometry import best_seconds, geometry
from polysched.cost.shapes.row_tiles import RowWork

H100 = ps.Device(architecture=90, multiprocessors=132)


def names(schedule):
    return [step.name for step in schedule.steps]


@pytest.mark.parametrize(("rows", "columns"), [(40_000, 1000), (30, 1 << 20), (1, 70_000), (500, 512)])
@pytest.mark.parametrize("fast", ["columns", "rows"])
def test_a_grids_time_is_that_of_its_code(rows, columns, fast):
    shape, axis = ([rows, columns], 1) if fast == "columns" else ([columns, rows], 0)
    estimate = ps.trace(lambda x: x.sum(axis), f"f32{shape}").auto(device=H100).estimate()
    width = int(np.gcd(shape[-1], 4))
    seconds = best_seconds(geometry(RowWork(rows, columns, fast, width, 4), H100))
    assert 1 / 1.4 < seconds / sum(kernel.seconds for kernel in estimate.kernels) < 1.4


def test_a_sum_takes_a_second_kernel_only_where_a_launch_is_cheap():
    program = ps.trace(lambda x: x.sum(), "f32[120000]")
    slow = ps.Device(architecture=90, multiprocessors=132, launch_nanoseconds=100_000)
    assert [program.auto(device=device).estimate().launches for device in (H100, slow)] == [2, 1]


def test_a_device_that_computes_slowly_stores_what_another_computes_again():
    def twice(x):
        y = ((((x + 1) * x + 2) * x + 3) * x + 4) * x
        return y + y[::-1]

    program, slow = ps.trace(twice, "f32[1000000]"), ps.Device(architecture=90, multiprocessors=132, lanes=8)
    assert [program.auto(device=device).estimate().temporary_bytes > 0 for device in (H100, slow)] == [False, True]


def test_the_hosts_threads_go_by_time_and_not_by_accesses():
    cheap, costly = (ps.trace(f, "f32[20000]").auto("cpu") for f in (lambda x: x + 1, lambda x: np.sin(np.exp(x))))
    assert ["bind" in names(schedule) for schedule in (cheap, costly)] == [False, True]


def test_the_host_streams_long_terms_once_for_all_of_their_sums():
    def count(radii, edges, counts):
        for i in range(len(edges)):
            for j in range(len(radii)):
                counts[i] += radii[j] < edges[i]

    long, short = (ps.trace(count, f"f64[{n}]", "f64[1000]", "f64[1000]").auto("cpu") for n in (4_000_000, 1000))
    assert ["reorder" in names(schedule) for schedule in (long, short)] == [True, False]
