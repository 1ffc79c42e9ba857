"""`tile_pivots` and the steps that prepare for it, against the loops in Python."""

from functools import partial

import pytest

import polysched as ps
from benchmarks.cliff_programs import cholesky_numpy
from benchmarks.polybench import solvers
from polysched.testing import interpret
from tests.support import eliminations as programs
from tests.support.eliminations import assert_same, dominant

SQUARE = "f64[N,N]"


def check(function, schedule, *shapes):
    assert_same(function, partial(interpret, schedule._state), dominant(*shapes))


@pytest.mark.parametrize(
    ("function", "loop", "parts"),
    [
        (cholesky_numpy, "k", (1, 1, 1)),
        (solvers.lu, "i", (1, 1, 2)),
        (programs.cholesky_with_a_choice, "i", (1, 1, 1)),
    ],
)
def test_a_factorisation_is_the_same_around_the_edges_of_tiles(function, loop, parts):
    tiled = ps.trace(function, SQUARE).schedule().tile_pivots(loop, 3)
    assert tuple(len(tiled.made[role]) for role in ("diagonal", "panel", "trailing")) == parts
    for n in 1, 3, 4, 7:
        check(function, tiled, (n, n))


def test_a_right_side_goes_along_and_what_only_follows_comes_afterwards():
    tiled = ps.trace(programs.elimination, SQUARE, "f64[N]").schedule().tile_pivots("k", 3)
    assert set(tiled.loops()["k.tile"].statements) == {"S0", "S1", "S2"}
    check(programs.elimination, tiled, (7, 7), 7)


def test_an_update_that_overwrites_its_pivot_reads_a_copy():
    start = ps.trace(programs.whole_rows, "f64[7,7]").schedule()
    assert start.why_not("inline", "tmp") is not None
    in_place = start.preserve("a", "tmp.0", pivots=True).inline("tmp")
    check(programs.whole_rows, in_place.tile_pivots("k", 3), (7, 7))


def test_a_stack_of_matrices_shares_its_tiles():
    tiled = ps.trace(programs.stacked_lu, "f64[2,7,7]").schedule().tile_pivots("k", 3)
    assert all(tiled.loops()[name].parallel for name in tiled.made["panel"])
    check(programs.stacked_lu, tiled, (2, 7, 7))


def test_reindex_numbers_a_temporary_by_rows_too():
    start = ps.trace(programs.cholesky_by_columns, "f64[7,7]").schedule().privatize("tmp#2")
    reindexed = start.reindex("S4")
    assert "tmp#2[j, tmp#2.0] += a[tmp#2.0, tmp#2.r0] * a[j, tmp#2.r0]" in repr(reindexed)
    check(programs.cholesky_by_columns, reindexed.tile_pivots("j", 3), (7, 7))


def test_a_back_substitution_has_to_turn_its_sums_first():
    start = ps.trace(programs.back_substitution, SQUARE, "f64[N,2]").schedule().privatize("tmp")
    assert "order of their pivots" in str(start.why_not("tile_pivots", "i", 3))
    tiled = start.reverse_reduction("tmp.r0").tile_pivots("i", 3)
    assert not tiled.made["diagonal"]
    for n in 1, 6, 7:
        check(programs.back_substitution, tiled, (n, n), (n, 2))


def test_only_a_fold_whose_order_hardly_shows_is_reversed():
    def folds(x, out):
        for i in range(len(x)):
            out[0] = out[0] / 2 + x[i]
        for j in range(len(x)):
            out[1] *= x[j]

    start = ps.trace(folds, "f64[N]", "f64[2]").schedule()
    assert "folds terms" in str(start.why_not("reverse_reduction", "i"))
    assert "more than the last bits" in str(start.why_not("reverse_reduction", "j"))


def test_an_operand_that_a_later_pivot_of_the_tile_overwrites_is_refused():
    def rescaling(a):
        for k in range(len(a)):
            for i in range(k + 1, len(a)):
                for j in range(k + 1, len(a)):
                    a[i, j] -= a[i, k] * a[k, j] * a[0, 0]
            a[0, 0] = a[k, k]

    with pytest.raises(ps.IllegalSchedule, match="reverses a dependence on a"):
        ps.trace(rescaling, "f64[7,7]").schedule().tile_pivots("k", 3)


def test_a_later_rewrite_takes_its_dependences_from_the_untiled_order():
    def squares(a):
        cholesky_numpy(a)
        a[0, 0] = (a * a).sum()

    tiled = ps.trace(squares, "f64[7,7]").schedule().tile_pivots("k", 3)
    rewritten = tiled.split_reduction("tmp.r1", 2)
    assert len(rewritten._state.source.leaves["S2"]) == 1
    assert "breaks a dependence on a" in str(rewritten.why_not("bind", {"k.point#2": "thread.x"}))
    check(squares, rewritten, (7, 7))


def test_a_single_right_side_has_no_trailing_update():
    def substitution(lower, b):
        for i in range(len(b)):
            b[i] = (b[i] - lower[i, :i] @ b[:i]) / lower[i, i]

    tiled = ps.trace(substitution, "f64[7,7]", "f64[7]").schedule().tile_pivots("i", 3)
    assert tiled.made["diagonal"] and not tiled.made["trailing"]
    check(substitution, tiled, (7, 7), 7)
