"""Factorisations, solves and products over slices get contractions, and give what NumPy gives."""

from dataclasses import replace

import numpy as np

import polysched as ps
from benchmarks.cliff_programs import cholesky_numpy
from benchmarks.polybench import solvers
from tests.support import eliminations as programs
from tests.support.eliminations import assert_same, dominant

H100 = ps.Device(architecture=90, multiprocessors=132)


def names(schedule):
    return [step.name for step in schedule.steps]


def test_a_factorisation_takes_three_launches_for_each_tile():
    schedule = ps.trace(cholesky_numpy, "f32[44,44]").auto(device=ps.Device(threads_per_block=256))
    assert {"tile_pivots", "pack"} <= set(names(schedule)) and not schedule.notes
    arrays = dominant((44, 44), dtype=np.float32)
    traffic = assert_same(cholesky_numpy, schedule.compile(target="sim").traffic, arrays, 1e-5)
    assert (traffic.launches, traffic.temporary_bytes) == (7, 0)


def test_a_back_substitution_is_tiled_for_any_size():
    program = ps.trace(programs.back_substitution, "f64[N,N]", "f64[N,M]")
    schedule = program.auto(device=H100)
    assert {"reverse_reduction", "tile_pivots", "pack"} <= set(names(schedule))
    module = schedule.compile(target="sim")
    for n, m in (1, 1), (32, 33), (67, 5):
        assert_same(programs.back_substitution, module, dominant((n, n), (n, m)))


def test_a_sum_keeps_its_order_on_request():
    program = ps.trace(programs.back_substitution, "f64[64,64]", "f64[64,64]")
    schedule = program.auto(device=H100, reassociate=False)
    assert "reverse_reduction" not in names(schedule)
    assert any("pivots one at a time" in note for note in schedule.notes)


def test_a_choice_of_rows_leaves_a_note():
    notes = ps.trace(programs.pivoting_lu, "f32[2000,2000]").auto(device=H100).notes
    assert any("pivots one at a time" in note and "whole row or column" in note for note in notes)


def test_gauss_jordan_elimination_leaves_a_note():
    def jordan(a):
        for k in range(len(a)):
            for i in range(len(a)):
                if i != k:
                    a[i, k + 1 :] -= a[i, k] / a[k, k] * a[k, k + 1 :]

    notes = ps.trace(jordan, "f32[2000,2000]").auto(device=H100).notes
    assert any("pivots one at a time" in note and "later pivots change" in note for note in notes)


def test_a_single_right_side_is_tiled_if_its_rows_are_long():
    def by_columns(upper, x):
        for j in range(len(x) - 1, -1, -1):
            x[j] /= upper[j, j]
            x[:j] -= upper[:j, j] * x[j]

    short, long, any_size = (ps.trace(by_columns, f"f64[{n},{n}]", f"f64[{n}]") for n in (200, 4096, "N"))
    assert [program.auto(device=H100).estimate().launches for program in (short, long)] == [1, 31]
    module = any_size.auto(device=H100).compile(target="sim")
    for n, launches in (1, 1), (256, 1), (531, 5):
        assert assert_same(by_columns, module.traffic, dominant((n, n), (n,))).launches == launches


def test_the_tiles_of_a_single_right_side_follow_the_device():
    def pivots(device):
        steps = ps.trace(programs.back_substitution, "f32[2000,2000]", "f32[2000]").auto(device=device).steps
        return [step.args[1] for step in steps if step.name == "tile_pivots"]

    assert pivots(H100) == [256]
    assert pivots(replace(H100, graph_launch_nanoseconds=10**6, launch_nanoseconds=10**6)) == []


def test_a_right_side_may_be_a_column_of_its_matrix():
    def augmented(a):
        for i in range(len(a) - 2, -1, -1):
            a[i, -1] /= a[i, i]
            a[:i, -1] -= a[:i, i] * a[i, -1]

    schedule = ps.trace(augmented, "f64[515,515]").auto(device=H100)
    assert {"preserve", "tile_pivots"} <= set(names(schedule))
    assert not any("stays in global memory" in note for note in schedule.notes)
    assert_same(augmented, schedule.compile(target="sim"), dominant((515, 515)))


def test_the_two_updates_of_an_lu_by_rows_share_a_launch():
    schedule = ps.trace(solvers.lu, "f64[99,99]").auto(device=H100)
    assert assert_same(solvers.lu, schedule.compile(target="sim").traffic, dominant((99, 99))).launches == 10


def test_a_triangular_product_in_place_is_a_contraction():
    def trmm(a, b):
        for i in range(b.shape[0]):
            for j in range(b.shape[1]):
                b[i, j] += np.dot(a[i + 1 :, i], b[i + 1 :, j])

    schedule = ps.trace(trmm, "f64[37,37]", "f64[37,41]").auto(device=H100)
    assert {"reindex", "pack"} <= set(names(schedule))
    assert_same(trmm, schedule.compile(target="sim"), dominant((37, 37), (37, 41)))


def test_an_operand_is_packed_only_if_its_kernel_leaves_it_alone():
    def packing(cleared):
        def rounds(a):
            for _ in range(2):
                for i in range(32):
                    for k in range(8):
                        a[i] += a[32 + k]
                a[cleared] = 0

        start = ps.trace(rounds, "f32[41]").schedule()
        return start.tile(k=4).bind(i="thread.x").why_not("pack", "k.tile")

    assert packing(40) is None
    assert "finds no operand" in str(packing(39))
