"""Loops that data ends, on every target and under random steps, against Python's own run."""

from random import Random

import numpy as np
import pytest

import polysched as ps
from polysched.testing import interpret
from polysched.testing.random_steps import random_schedule
from tests.whole_programs import loops_on_data as programs
from tests.whole_programs.loops_on_data import CASES, noise, sparse

TARGETS = ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)]


def agrees(compiled, function, make):
    given, own = make(), make()
    found, expected = compiled(*given), function(*own)
    results = zip(found, expected, strict=True) if isinstance(expected, tuple) else [(found, expected)]
    for ours, theirs in [*results, *zip(given, own, strict=True)]:
        assert ours is theirs is None or np.allclose(ours, theirs, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", CASES)
def test_a_target_gives_pythons_answer(function, target):
    agrees(ps.jit(function, target=target), function, CASES[function])


@pytest.mark.parametrize("function", [programs.newton, programs.relax_by_swapping, programs.sparse_by_loops])
def test_the_idle_iterations_change_nothing(function):
    program = ps.trace(function, *CASES[function]())
    agrees(lambda *args: interpret(program, *args), function, CASES[function])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("function", [programs.collatz, programs.relax, programs.sparse_by_loops, programs.ranks])
def test_a_step_keeps_the_result_and_the_end_of_each_loop(function, seed):
    schedule = random_schedule(Random(seed), ps.trace(function, *CASES[function]()).schedule())
    agrees(schedule.compile(target="sim"), function, CASES[function])


@pytest.mark.parametrize("target", TARGETS)
def test_break_and_return_leave(target):
    def search(x):
        for i in range(10**15):
            for j in range(10**15):
                if j == x[i]:
                    break
            if j > 4:
                return i
        return -1

    assert ps.jit(search, target=target)(np.array([3, 0, 4, 7, 1])) == 3


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_on_the_host_serves_any_sizes_and_any_number_of_iterations(target):
    module = ps.trace(programs.relax, "f64[M,N]", 1.0).auto().compile(target=target)
    for shape, tolerance in ((5, 70), 0.05), ((3, 3), 0.5), ((4, 4), np.inf), ((5, 70), 0.2):
        agrees(module, programs.relax, lambda: (noise(*shape), tolerance))  # noqa: B023


def chase(following, start):
    node = start[0]
    while node != 1:
        node = following[node]
    return node


def chase_in_step(following, start):
    node = np.zeros_like(following) + start[0]
    while node.max() != 1:
        node = following[node]
    return node


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("function", "length"), [(chase, 5), (chase_in_step, 5), (chase_in_step, 1100)])
def test_a_fault_ends_a_loop_that_would_go_on_for_ever(function, length, target):
    jitted, following = ps.jit(function, target=target), np.full(length, 9999)
    with pytest.raises(ps.DataError, match="out of bounds"):
        jitted(following, np.array([0]))
    following[:] = 1
    assert np.all(jitted(following, np.array([0])) == 1)


def test_an_iteration_that_indexes_an_empty_array_fails():
    with pytest.raises(ps.DataError, match="out of bounds"):
        ps.jit(programs.swaps, target="cpu")(np.zeros(0), np.array([0, -1]))


def test_a_variable_that_only_an_iteration_assigns_needs_one():
    def last_half(x):
        while x[0] > 1:
            half = x[0] / 2
            x[0] = half
        return half

    jitted = ps.jit(last_half, target="cpu")
    assert jitted(np.array([6.0])) == 0.75
    with pytest.raises(ps.DataError, match="`half` is read before it is assigned"):
        jitted(np.array([0.5]))


def test_the_lanes_of_a_thread_go_on_until_the_last_has_ended():
    schedule = ps.trace(programs.gcds, "i64[N]", "i64[N]").schedule()
    module = schedule.map_elementwise(block=[64], thread=[8], step=[2]).compile(target="sim")
    assert "going_any" in module.source
    agrees(module, programs.gcds, CASES[programs.gcds])


@pytest.mark.parametrize(
    "step",
    [
        lambda s: s.reduce("k").split("k", 4).bind({"k.outer": "thread.x"}),
        lambda s: s.distribute("i").reorder("k", "i#2"),
        lambda s: s.split_reduction("k", 32),
        lambda s: s.assume("k", most=64),
    ],
)
def test_a_step_that_would_leave_a_loop_with_no_end_is_refused(step):
    def counts(limits):
        out = np.zeros(len(limits))
        for i in range(len(limits)):
            for k in range(limits[i]):
                out[i] += k
        return out

    with pytest.raises(ps.IllegalSchedule, match="only data ends"):
        step(ps.trace(counts, "i64[N]").schedule())


@pytest.mark.parametrize("function", [programs.sparse_by_loops, programs.sparse_by_slices])
@pytest.mark.parametrize(("length", "lanes"), [(100, 32), (3, 4)])
def test_lanes_of_a_warp_share_a_sparse_row(function, length, lanes):
    arguments = sparse([length] * 40)
    module = ps.trace(function, *arguments).auto().compile(target="sim")
    traffic = module.traffic(*arguments)
    assert module.executable.kernels[-1].block[0] == lanes and traffic.temporary_bytes <= 16 * 40
    # Each row is read up to its own end, and no further than the next whole team.
    assert traffic.bytes_by_array["columns"] <= 8 * 40 * (length + lanes)


def test_a_bisection_keeps_its_ints_in_64_bits():
    assert "wide" not in str(ps.trace(programs.bisect, "f64[N]", "f64[M]").schedule())


def test_a_float_stays_data_where_its_value_would_not_fix_a_length():
    def inside(radius):
        points = np.linspace(-1, 1, 300) ** 2
        return points[points < radius]

    jitted = ps.jit(inside, target="cpu")
    assert jitted.module(0.25) is jitted.module(0.5)
    np.testing.assert_array_equal(jitted(0.5), inside(0.5))


def deflate(a):
    """Each iteration makes a matrix, and reads it as a vector."""
    a, removed = a.copy(), 0.0
    while True:
        sizes = np.abs(a)
        row, column = np.unravel_index(sizes.argmax(), sizes.shape)
        if sizes[row, column] < 0.5:
            return a, removed
        removed += sizes.ravel()[::2].sum()
        a[row, column] /= 4


def peel(x):
    """Each iteration makes a list whose length data decides."""
    total = 0.0
    while len(x) > 3:
        total += np.array([value * 2 for value in x]).sum()
        x = x[x < x.max()]
    return total


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("function", "shape"), [(deflate, (3, 5)), (peel, (11,))])
def test_what_an_iteration_makes_for_itself_does_not_hide_the_exit(function, shape, target):
    agrees(ps.jit(function, target=target), function, lambda: (noise(*shape),))


def test_what_a_mask_picks_from_a_row_is_as_short_as_a_row():
    def sweep(starts, values, x):
        for i in range(1, len(x)):
            row = values[starts[i] : starts[i + 1]]
            x[i] = x[i - 1] * np.diff(row[row > 0]).sum()

    def make():
        return np.arange(0, 60_001, 3), noise(60_000), noise(20_000)

    schedule = ps.trace(sweep, *make()).auto(target="cpu")
    assert "block.x" not in str(schedule)  # Threads would share out the room for all rows, once for each row.
    agrees(schedule.compile(target="cpu"), sweep, make)


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_a_scatter_along_ragged_rows_gets_few_copies(target):
    def transposed_product(starts, columns, x):
        y = np.zeros(len(x))
        for i in range(len(x)):
            for column in columns[starts[i] : starts[i + 1]]:
                y[column] += x[i]
        return y

    def make():
        return np.arange(0, 12_001, 4), np.arange(12_000) * 7 % 3000, noise(3000)

    schedule = ps.trace(transposed_product, *make()).auto(target=target)
    copies = [array.shape[:-1] for name, array in schedule._state.arrays.items() if "partial" in name]
    assert all(len(shape) == 1 and shape[0].constant <= 64 for shape in copies)
    agrees(schedule.compile(target=target), transposed_product, make)


@pytest.mark.parametrize(
    "of_row",
    [
        lambda a: np.cumsum(a),
        lambda a: a[a > 0],
        lambda a: np.roll(a, 1),
        lambda a: np.insert(a[:, 0], 1, 3.0),
        lambda a: np.searchsorted(np.arange(len(a)), a),
    ],
)
def test_work_on_each_row_takes_neither_quadratic_time_nor_memory(of_row):
    def totals(starts, points):
        out = np.zeros(len(starts) - 1)
        for i in range(len(out)):
            out[i] = np.cos(of_row(points[starts[i] : starts[i + 1]])).sum()
        return out

    starts, points = np.arange(0, 900_001, 3), noise(900_000, 2)
    module = ps.trace(totals, starts, points).auto(target="cpu").compile(target="cpu")
    assert all(array.size.constant <= 4 * points.size for array in module.executable.arrays.values())
    np.testing.assert_allclose(module(starts, points)[:50], totals(starts[:51], points))
