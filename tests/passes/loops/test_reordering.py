"""The steps that only change the tree."""

import numpy as np
import pytest

import polysched as ps
from tests.support.programs import add_rows, diagonal, extents, increment, matmul, mirror, run, smooth
from tests.support.tracing import sample


def test_tile_names_and_orders_its_loops_at_every_size_where_tiles_break():
    schedule = ps.trace(matmul, "i32[M,K]", "i32[K,N]", "i32[M,N]").schedule().tile(i=4, j=4, k=4)
    assert list(schedule.loops()) == ["i.tile", "j.tile", "k.tile", "i.point", "j.point", "k.point"]
    assert schedule.loops()["k.point"].extent == 4
    for m, k, n in (0, 3, 1), (1, 0, 4), (3, 4, 5), (5, 7, 3), (4, 1, 13):
        run(schedule, matmul, *(sample(*shape, dtype="i4") for shape in ((m, k), (k, n), (m, n))))


def test_triangular_tiles():
    def triangle(C):
        for i in range(6):
            for j in range(i + 1):
                for _ in range(3):
                    C[i, j] += 1

    C = np.zeros((6, 6), np.float32)
    ps.trace(triangle, C).schedule().tile(i=4, j=4).compile(target="sim")(C)
    assert C.sum() == 63


def test_tiling_an_imperfect_nest_sinks_what_stands_beside_the_loop():
    def product(A, B, C):
        for i in range(A.shape[0]):
            for j in range(B.shape[1]):
                C[i, j] = 1
                for k in range(A.shape[1]):
                    C[i, j] += A[i, k] * B[k, j]
                C[i, j] *= 2

    schedule = ps.trace(product, "i32[M,K]", "i32[K,N]", "i32[M,N]").schedule().tile(i=2, j=2, k=4)
    assert schedule.loops()["k.tile"].statements == ("S0", "S1", "S2")
    for k in 0, 4, 9:
        run(schedule, product, *(sample(*shape, dtype="i4") for shape in ((3, k), (k, 5), (3, 5))))


def test_uneven_nested_splits_run_each_instance_once():
    schedule = ps.trace(increment, "f32[50]").schedule().split("i", 12).split("i.inner", 8)
    assert extents(schedule) == {"i.outer": 5, "i.inner.outer": 2, "i.inner.inner": 8}
    run(schedule, increment, sample(50))


def test_split_counts_iterations_of_a_strided_descending_loop():
    def some(a):
        for i in range(40, 3, -3):
            a[i] += a[i + 3]

    schedule = ps.trace(some, "i32[44]").schedule().split(i=4)
    assert extents(schedule) == {"i.outer": 4, "i.inner": 4}
    run(schedule, some, sample(44, dtype="i4"))


@pytest.mark.parametrize("shape", ["f32[5,7]", "f32[M,N]"])
def test_merged_loops_can_be_split_and_bound(shape):
    merged = ps.trace(add_rows, shape, shape).schedule().merge("i", "j")
    assert str(merged.loops()["i*j"].extent) == {"f32[5,7]": "35", "f32[M,N]": "M*N"}[shape]
    bound = merged.split("i*j", 8).bind({"i*j.outer": "block.x", "i*j.inner": "thread.x"})
    for schedule in merged, bound, merged.bind({"i*j": "block.x"}):
        run(schedule, add_rows, sample(5, 7), sample(5, 7, seed=1))


def test_flattening_keeps_a_carried_dependence():
    flat = ps.trace(diagonal, "f32[M,N]").schedule().flatten("i", "j", name="f")
    run(flat.split("f", 3), diagonal, sample(6, 5))
    assert flat.why_not("bind", f="block.x").array == "A"


def test_skew_reverse_and_shift_keep_the_result():
    schedule = ps.trace(diagonal, "f32[M,N]").schedule()
    for changed in schedule.skew("j", by="i").reorder("j", "i"), schedule.reverse("j"), schedule.shift("i", -7):
        run(changed, diagonal, sample(6, 5))
    assert schedule.why_not("reverse", "i").distance == (1, -1)


def test_fuse_and_distribute_undo_each_other():
    source = ps.trace(smooth, "f32[N]", "f32[N]").schedule()
    fused = source.shift("i", 2).fuse("p", "i")
    assert list(fused.loops()) == ["p"]
    apart = fused.distribute("p")
    assert [loop.statements for loop in apart.loops().values()] == [("S0",), ("S1",)]
    for schedule in fused, apart:
        run(schedule, smooth, sample(11), sample(11, seed=1))


def test_distribute_finds_a_statement_that_also_stands_in_another_loop():
    def both(a, b):
        for i in range(len(a)):
            a[i] += i
            b[i] += a[i]

    schedule = ps.trace(both, "i32[11]", "i32[11]").schedule().split_tail("i", width=4)
    apart = schedule.distribute("i.tail", before=["S1"])
    assert [loop.statements for loop in apart.loops().values()][-2:] == [("S0",), ("S1",)]
    run(apart, both, sample(11, dtype="i4"), sample(11, dtype="i4", seed=1))


def test_move_edits_a_sequence_unless_a_dependence_forbids_it():
    def three(a, b):
        for i in range(4):
            a[i] += 1
        for j in range(4):
            b[j] += 2
        b[0] = a[3]

    source = ps.trace(three, "f32[4]", "f32[4]").schedule()
    moved = source.move("j", before="i")
    assert list(moved.loops()) == ["j", "i"]
    run(moved, three, sample(4), sample(4, seed=1))
    assert source.why_not("move", "S2", before="j").array == "b"


def test_unroll_needs_a_constant_extent_or_a_factor():
    schedule = ps.trace(increment, "f32[N]").schedule()
    with pytest.raises(ps.IllegalSchedule, match="constant extent"):
        schedule.unroll("i")
    module = run(schedule.unroll("i", 4), increment, sample(7))
    assert "#pragma unroll\n" in module.source
    assert "i_unrolled < 4" in module.source


def test_a_step_leaves_its_schedule_as_it_was():
    schedule = ps.trace(mirror, "f32[6]").schedule()
    text = schedule.text
    schedule.tile(i=2).bind({"i.tile": "block.x"})
    assert (schedule.text, schedule.steps) == (text, ())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.tile(z=4), "no loop 'z'; the loops are i, j"),
        (lambda s: s.tile(i=0), "integer from 1"),
        (lambda s: s.tile(i=2.5), "integer from 1"),
        (lambda s: s.tile(i=10**30), "integer from 1"),
        (lambda s: s.tile(), "dict from loop names"),
        (lambda s: s.split("i"), "factor"),
        (lambda s: s.split("i", 2, names=["j", "k"]), "already is a loop 'j'"),
        (lambda s: s.reorder("i", "i"), "none repeated"),
        (lambda s: s.bind(i="block.w"), "no axis 'block.w'"),
        (lambda s: s.stage("q", scope="shared", at="i"), "no array 'q'"),
        (lambda s: s.stage("x", scope="global", at="i"), "scope must be one of"),
        (lambda s: s.vectorize("j", 3), "width must be one of"),
        (lambda s: s.skew("i", by=object()), "names, integers"),
        (lambda s: s.apply(ps.Step("melt")), "no step 'melt'"),
        (lambda s: s.apply(ps.Step("reverse")), "missing a required argument"),
    ],
)
def test_a_bad_argument_is_named(step, message):
    with pytest.raises(ps.ArgumentError, match=message):
        step(ps.trace(add_rows, "f32[M,N]", "f32[M,N]").schedule())


def test_a_clipped_window_unrolls_over_the_window_and_not_over_the_array():
    def blur(x, y):
        for i in range(700):
            for a in range(max(0, i - 1), min(700, i + 2)):
                y[i] += x[a]

    unrolled = ps.trace(blur, "i32[700]", "i32[700]").schedule().unroll("a")
    assert "for (int a = i - 1;" in unrolled.compile(target="sim").source
    run(unrolled, blur, sample(700, dtype="i4"), sample(700, dtype="i4", seed=1))
