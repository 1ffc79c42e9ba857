"""Sums over all pairs share tiles of their columns, and a thread takes whole small windows."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import polysched as ps
from benchmarks.machine_code import disassembled, inner_loop
from polysched.runtime.cuda.nvrtc import compile_source
from tests.auto.gpu.test_contractions import SMALL_DEVICE, counted, names, numbers


def gravity(position, mass):
    d = position[None] - position[:, None]
    r2 = (d * d).sum(axis=2) + 1e-4
    return (d * (mass * r2**-1.5)[:, :, None]).sum(axis=1)


def springs_in_loops(p, force):
    for i in range(len(p)):
        for j in range(len(p)):
            if i != j:
                for c in range(2):
                    force[i, c] += (p[j, c] - p[i, c]) * p[j, 0] + 1


def batched_nearest(a, b):
    return ((a[:, :, None] - b[:, None]) ** 2).sum(axis=-1).min(axis=2)


def periodic_potential(p):
    d = p[:, None] - p
    d -= 4 * np.round(d / 4)
    r2 = (d * d).sum(axis=2)
    np.fill_diagonal(r2, 100)
    return r2.sum(axis=1)


def nearest(a, b):
    return np.abs(a[:, None] - b).argmin(axis=1)


def energy(x, q):
    return (q[:, None] * q * np.abs(x[:, None] - x)).sum()


@pytest.mark.parametrize(
    ("function", "shapes", "multiprocessors", "launches"),
    [
        (springs_in_loops, [(131, 2), (131, 2)], 1, 1),
        (springs_in_loops, [(250, 2), (250, 2)], 4, 2),
        (batched_nearest, [(9, 129, 2), (9, 140, 2)], 1, 1),
        (periodic_potential, [(250, 2)], 4, 2),
        (nearest, [(1100,), (20,)], 1, 2),
        (energy, [(381,), (381,)], 9, 3),
    ],
)
def test_ragged_pairs_share_tiles(function, shapes, multiprocessors, launches):
    arguments, device = numbers(*shapes), ps.Device(multiprocessors=multiprocessors, launch_nanoseconds=100)
    schedule = ps.trace(function, *arguments).auto(device=device)
    assert "pack" in names(schedule)
    assert counted(schedule, function, arguments).launches == launches


def test_slow_launches_leave_more_pairs_to_a_plain_reduction():
    program = ps.trace(gravity, "f32[4000,3]", "f32[4000]")
    devices = (ps.Device(90, 132, launch_nanoseconds=launch) for launch in (2500, 100_000))
    assert [names(program.auto(device=device)).count("split_reduction") for device in devices] == [1, 0]


def test_a_pair_of_bodies_takes_at_most_30_instructions():
    schedule = ps.trace(gravity, "f32[32000,3]", "f32[32000]").auto(device=ps.Device(90, 132))
    listing = disassembled(compile_source(schedule.compile(target="sim").source, 90).cubin)
    # Without the labels of barriers, this finds the innermost loop, which has 4 rows by 4 columns.
    assert 16 * 20 < inner_loop(listing.replace("BAR", "NOP")).total() <= 16 * 30


def test_sizes_with_no_example_need_no_partial_results():
    def density(x, samples):
        return np.abs(x[:, None] - samples).sum(axis=1)

    schedule = ps.trace(density, "f32[M]", "f32[N]").auto(device=SMALL_DEVICE)
    for rows, columns in (1, 0), (65, 1), (63, 129):
        assert counted(schedule, density, numbers(rows, columns)).temporary_bytes == 0


@pytest.mark.parametrize("function", [lambda a, x: (a * x).sum(axis=1), lambda a, x: x.reshape(-1, 16).sum(axis=1)])
def test_rows_of_a_large_operand_are_neither_pairs_nor_windows(function):
    schedule = ps.trace(function, "f32[512,1024]", "f32[1024]").auto(device=SMALL_DEVICE)
    assert "map_rows" in names(schedule) and "pack" not in names(schedule)


def max_pool(x):
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1)), constant_values=-np.inf)
    return sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2].max(axis=(3, 4))


def depthwise(x, w):
    padded = np.pad(x, ((3, 0), (1, 1), (0, 0)))
    return np.maximum(np.einsum("hwcrs,rsc->hwc", sliding_window_view(padded, (2, 3), axis=(0, 1)), w), 0)


def box_in_loops(x, y):
    for i in range(len(y)):
        for j in range(y.shape[1]):
            for a in range(i - 1, i + 2):
                for b in range(j - 1, j + 2):
                    if 0 <= a < len(x) and 0 <= b < x.shape[1]:
                        y[i, j] += x[a, b]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(max_pool, [(5, 45, 39)]), (depthwise, [(19, 23, 8), (2, 3, 8)]), (box_in_loops, [(61, 37), (61, 37)])],
)
def test_a_thread_takes_whole_windows(function, shapes):
    arguments = numbers(*shapes)
    schedule = ps.trace(function, *arguments).auto(device=SMALL_DEVICE)
    traffic = counted(schedule, function, arguments)
    assert (traffic.launches, traffic.temporary_bytes, schedule.notes) == (1, 0, ())
    assert "unroll" in names(schedule) and "__shfl" not in schedule.compile(target="sim").source


def test_a_few_channels_move_in_vectors():
    def spread(x):
        return x.max(axis=1) - x.min(axis=1)

    arguments = numbers((1024, 3))
    traffic = counted(ps.trace(spread, *arguments).auto(device=SMALL_DEVICE), spread, arguments)
    assert (traffic.launches, traffic.bytes_by_array["x"], list(traffic.load_widths)) == (1, arguments[0].nbytes, [16])


def test_the_rows_of_a_table_of_distances_share_their_loads():
    def table(p):
        return np.abs(p[:, None] - p).sum(axis=2) + 1

    arguments = numbers((203, 8))
    traffic = counted(ps.trace(table, *arguments).auto(device=SMALL_DEVICE), table, arguments)
    assert traffic.launches == 1 and traffic.bytes_by_array["p"] < 2 * traffic.bytes_by_array["out"]


def test_a_sum_of_shifted_slices_is_one_over_windows():
    def taps(x, w):
        y = np.zeros(len(x) - 6, x.dtype)
        for k in range(7):
            y += w[k] * x[k : k + len(y)]
        return y

    arguments = numbers((9001,), (7,))
    traffic = counted(ps.trace(taps, *arguments).auto(device=SMALL_DEVICE), taps, arguments)
    assert traffic.launches == 1 and traffic.bytes_by_array["x"] < 4 * arguments[0].nbytes


def test_padding_that_hides_elements_keeps_its_guard():
    def cropped(x):
        return sliding_window_view(np.pad(x[1:-1, 2:], 1), (3, 3)).sum(axis=(2, 3))

    arguments = [np.abs(x) + 1 for x in numbers((70, 67))]
    counted(ps.trace(cropped, *arguments).auto(device=SMALL_DEVICE), cropped, arguments)
