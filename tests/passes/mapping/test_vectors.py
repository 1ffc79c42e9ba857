"""`split_tail` and `vectorize`."""

import numpy as np
import pytest

import polysched as ps
from tests.support.programs import add_rows, extents, increment, kernels_text, run
from tests.support.tracing import sample


def some(a):
    for j in range(3, 14):
        a[j] += 1


def test_a_head_aligns_the_store_and_the_body_has_no_guards():
    schedule = ps.trace(some, "f32[16]").schedule()
    assert extents(schedule.split_tail("j", width=4)) == {"j.head": 1, "j": 2, "j.lane": 4, "j.tail": 2}
    vector = schedule.vectorize("j")
    run(vector, some, sample(16))
    assert "ps::store<4>" in kernels_text(vector)
    assert "if (" not in kernels_text(vector)


@pytest.mark.parametrize("start", [0, 1, 2, 3])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_misaligned_or_reversed_view_is_stored_in_aligned_vectors(start, direction):
    view = sample(32)[start : start + 21][::direction]
    schedule = ps.trace(increment, view).schedule().vectorize("i", 4)
    run(schedule, increment, view)
    assert "ps::store<4>" in kernels_text(schedule)


def test_symbolic_sizes_where_vectors_break():
    schedule = ps.trace(add_rows, "f32[M,N]", "f32[M,N]").schedule().vectorize("j")
    for n in 0, 1, 3, 4, 5, 13, 16:
        run(schedule, add_rows, sample(3, n), sample(3, n, seed=1))


@pytest.mark.parametrize(
    ("source", "target", "width"), [("f32", "f32", 4), ("i8", "i8", 16), ("i8", "f16", 8), ("f64", "f32", 2)]
)
def test_the_width_follows_from_the_widest_dtype(source, target, width):
    def convert(x, y):
        for i in range(x.shape[0]):
            y[i] = x[i]

    assert extents(ps.trace(convert, f"{source}[99]", f"{target}[99]").schedule().split_tail("i"))["i.lane"] == width


def test_a_short_axis_takes_a_narrower_width():
    schedule = ps.trace(add_rows, "f16[9,5]", "f16[9,5]").schedule().split_tail("j")
    assert extents(schedule) == {"i": 9, "j": 1, "j.lane": 4, "j.tail": 1}


def test_an_axis_too_short_for_any_vector_leaves_the_split_to_the_outer_one():
    schedule = ps.trace(add_rows, "i8[35,3]", "i8[35,3]").schedule()
    assert extents(schedule.split_tail("j")) == {"i": 2, "i.lane": 16, "j": 3, "i.tail": 3, "j#2": 3}
    for one in schedule.split_tail("j"), schedule.vectorize("j"):
        run(one, add_rows, sample(35, 3, dtype="i1"), sample(35, 3, dtype="i1", seed=1))
    assert "ps::store<16>" in kernels_text(schedule.vectorize("j"))


def test_a_second_split_builds_on_the_first():
    once = ps.trace(increment, "f32[47]").schedule().split_tail("i", width=4)
    assert extents(once.split_tail("i", width=2)) == {
        "i": 5, "i.lane#2": 2, "i.lane": 4, "i.tail#2": 1, "i.lane#3": 4, "i.tail": 3
    }  # fmt: skip
    for schedule in once.split_tail("i", width=2), once.vectorize("i.lane").vectorize("i.tail"):
        run(schedule, increment, sample(47))


def test_whole_vectors_go_to_threads_and_the_tail_still_runs():
    schedule = ps.trace(increment, "f32[N]").schedule().vectorize("i").split("i", 8)
    for n in 3, 32, 71:
        run(schedule.bind({"i.outer": "block.x", "i.inner": "thread.x"}), increment, sample(n))


def test_a_statement_with_no_vector_form_is_refused_and_auto_leaves_a_note():
    view = sample(40)[::2]
    program = ps.trace(increment, view)
    with pytest.raises(ps.IllegalSchedule, match="S0 does not write consecutive elements of a"):
        program.schedule().vectorize("i")
    schedule = program.auto()
    assert any("not vectorised" in note for note in schedule.notes)
    run(schedule, increment, view)


def test_lanes_that_depend_on_one_another_are_refused():
    def scan(a):
        for i in range(1, a.shape[0]):
            a[i] += a[i - 1]

    assert ps.trace(scan, "f32[N]").schedule().why_not("vectorize", "i").array == "a"


def test_statements_in_one_vector_see_each_others_stores():
    def chain(a, b, k):
        for i in range(a.shape[1]):
            a[k, i] += 1
            b[i] = a[0, i] * 2
            a[k, i] += b[i]

    schedule = ps.trace(chain, "i32[2,16]", "i32[16]", "size").schedule().vectorize("i")
    for k in 0, 1:
        run(schedule, chain, sample(2, 16, dtype=np.int32), sample(16, dtype=np.int32), k)
