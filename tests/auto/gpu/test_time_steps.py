"""Time loops with edges, rolls or a test of convergence: NumPy's values, in a launch or two for each step."""

import numpy as np

import polysched as ps
from tests.support.reductions import SMALL_DEVICE, agree, values


def test_a_test_of_convergence_takes_two_launches_a_step_and_few_after_the_last():
    def relax(u):
        change, steps = np.float32(1), 0
        while change > 0.02:
            old = u.copy()
            u[1:-1, 1:-1] = (old[1:-1, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2]) / 3
            change, steps = np.abs(u - old).max(), steps + 1
        return steps

    _, counted = agree(relax, values(21, 131), device=SMALL_DEVICE)
    assert counted.result > 16
    assert counted.launches <= 2 * (counted.result + 7) + 1


def test_a_periodic_grid_of_bytes_gets_tiles_in_time():
    def life(board):
        for _ in range(8):
            n = sum(np.roll(board, (i, j), axis=(0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
            board[:] = (n == 3) | ((board == 1) & (n == 2))

    board = (values(131, 1200) > 0).astype(np.uint8)
    _, counted = agree(life, board, device=SMALL_DEVICE)
    assert counted.global_bytes < 8 * 2 * board.nbytes * 0.6
    assert 1 not in counted.load_widths


def test_a_sweep_with_some_faces_covers_a_box_and_spares_inner_blocks_the_edges():
    def probed(u, trace):
        for t in range(len(trace)):
            u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
            u[0] = u[1]
            u[:, -1] = u[:, -2]
            trace[t] = u[1, 5]

    schedule, counted = agree(probed, values(37, 531), values(2), device=SMALL_DEVICE)
    assert counted.stored_bytes == 2 * (37 * 531 + 1) * 4
    assert "A block at the edge of the grid" in schedule.compile(target="sim").source


def test_a_grid_too_small_for_tiles_takes_a_launch_a_step():
    def neumann(p):
        for _ in range(40):
            q = p.copy()
            p[1:-1, 1:-1] = (q[2:, 1:-1] + q[:-2, 1:-1] + q[1:-1, 2:] + q[1:-1, :-2]) / 4
            p[:, -1] = p[:, -2]
            p[0] = p[1]

    schedule = ps.trace(neumann, "f32[400,400]").auto(device=ps.Device(architecture=90, multiprocessors=132))
    assert schedule.estimate().launches == 40
    assert any("so few tiles in time" in note for note in schedule.notes)


def relaxed(u):
    for _ in range(100):
        old = u.copy()
        u[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]) / 4
        if np.abs(u - old).max() < 0.5:
            break


def test_a_step_with_a_test_of_convergence_asks_for_about_one_pass():
    u = values(96, 1021)
    _, counted = agree(relaxed, u, device=SMALL_DEVICE)
    steps = (counted.launches - 1) // 2
    assert steps < 100
    assert counted.global_bytes < 1.1 * steps * 2 * u.nbytes


def test_a_periodic_grid_in_ragged_chunks_keeps_its_exit():
    def periodic(u):
        for _ in range(100):
            new = (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)) / 4
            change = np.abs(new - u).max()
            u[:] = new
            if change < 1e-6:
                break

    estimate = ps.trace(periodic, "f32[4001,4001]").auto(device=ps.Device(90, 132)).estimate()
    assert estimate.launches == 201
    assert estimate.global_bytes < 1.1 * 100 * 2 * 4 * 4001**2


def test_the_patch_follows_the_device():
    def holds_neighbours(multiprocessors):
        schedule = ps.trace(relaxed, "f32[128,256]").auto(device=ps.Device(90, multiprocessors))
        return "_patch" in schedule.compile("sim").source

    assert holds_neighbours(8)
    assert not holds_neighbours(132)


def test_boundary_statements_and_a_test_of_convergence_are_one_sweep():
    def poisson(p, b):
        for _ in range(3):
            q = p.copy()
            p[1:-1, 1:-1] = (q[2:, 1:-1] + q[:-2, 1:-1] + q[1:-1, 2:] + q[1:-1, :-2]) / 4 - b[1:-1, 1:-1]
            p[:, -1] = p[:, -2]
            p[0] = p[1]
            p[:, 0] = p[:, 1]
            if np.abs(p - q).max() < 1e-6:
                break

    schedule, _ = agree(poisson, values(96, 2048), values(96, 2048) / 2, device=SMALL_DEVICE)
    source = schedule.compile("sim").source
    assert "A block at the edge of the grid" in source and "_patch" in source


def test_two_sweeps_of_a_volume_stay_apart_where_one_would_load_four_times_as_much():
    def corners(a):
        lower = a[:-2, 2:, 2:] + a[:-2, 2:, :-2] + a[:-2, :-2, 2:] + a[:-2, :-2, :-2]
        return lower + a[2:, 2:, 2:] + a[2:, 2:, :-2] + a[2:, :-2, 2:] + a[2:, :-2, :-2] + a[1:-1, 1:-1, 1:-1]

    def smooth(a, b):
        for _ in range(20):
            b[1:-1, 1:-1, 1:-1] = corners(a) / 9
            a[1:-1, 1:-1, 1:-1] = corners(b) / 9
            if a[5, 5, 5] > 1e9:
                break

    estimate = ps.trace(smooth, *["f32[256,256,256]"] * 2).auto(device=ps.Device(90, 132)).estimate()
    assert estimate.global_bytes < 40 * 11 * 4 * 256**3


def test_buffers_alternate_where_reads_wrap_around_a_symbolic_size_by_a_remainder():
    def drift(u, peaks):
        for t in range(len(peaks)):
            u[:] = np.roll(u, 2, 0) - np.roll(u, -2, 1)
            peaks[t] = u.max()

    schedule = ps.trace(drift, "f32[M,N]", "f32[3]").auto(device=SMALL_DEVICE)
    assert "alternate" in [step.name for step in schedule.steps] and "a fault" not in str(schedule.notes)
    for shape in (1, 1), (2, 5), (9, 131):
        agree(drift, values(*shape), values(3), schedule=schedule)


def test_a_scalar_between_launches_is_not_called_serial_work():
    def counted(u):
        for step in range(100):  # noqa: B007
            old = u.copy()
            u[1:-1] = (old[2:] + old[:-2]) / 2
            if np.abs(u - old).max() < 1e-6:
                break
        return step

    notes = ps.trace(counted, "f32[4000000]").auto(device=ps.Device(90, 132)).notes
    assert notes and not any("One thread" in note for note in notes)
