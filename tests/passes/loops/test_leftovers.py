"""What one step leaves behind must not mislead the next: marks, bindings, copies and isl's own state."""

import itertools

import islpy as isl
import numpy as np
import pytest

import polysched as ps
from polysched.analysis.progressions import Lane
from polysched.lower.gpu.isolation import _for_all
from polysched.testing import assert_agrees
from tests.support.programs import diagonal, increment


def through_a_scalar(x, y):
    for i in range(8):
        s = x[i] + 1
        y[i] += s


def test_the_mark_of_an_inlined_array_goes_with_it():
    plain = ps.trace(through_a_scalar, "i32[8]", "i32[8]").schedule()
    schedule = plain.stage("s", at="i", scope="shared").inline("s")
    assert schedule == plain.inline("s")
    assert_agrees(schedule.bind(i="thread.x"), through_a_scalar)


def test_inline_is_checked_against_the_bindings_of_a_nest_that_it_does_not_move():
    def shifted(x, y):
        t = np.empty(8, x.dtype)
        for p in range(8):
            t[p] = x[p + 1]
        for i in range(8):
            x[i] = t[i]
        for k in range(8):
            y[k] = 1

    schedule = ps.trace(shifted, "i32[9]", "i32[8]").schedule()
    assert_agrees(schedule.inline("t"), shifted)
    assert schedule.bind(i="thread.x").why_not("inline", "t").array == "x"


def test_a_refusal_finds_its_witness_among_strided_pieces():
    def gathered(C, q):
        for _t in range(3):
            for i in range(C.shape[0] - 1, -1, -2):
                for j in range(i):
                    C[i, j] += C[q[i], j + 1] ^ C[j, i]
                    C[j + 1, i] = C[0, j + 1]

    refusal = ps.trace(gathered, "i64[N,N]", "i32[N]").schedule().why_not("distribute", "i")
    assert (refusal.array, refusal.sizes) == ("C", {"N": 3})


def test_a_tail_may_hold_one_statement_of_a_sequence():
    def uneven(y, z):
        for i in range(1, 9):
            y[i] += 1
            if i == 7:
                z[0] = y[i]

    assert_agrees(ps.trace(uneven, "i32[9]", "i32[1]").schedule().split_tail("i", width=3), uneven)


def test_shared_storage_is_not_filled_from_registers():
    schedule = ps.trace(increment, "i32[N]").schedule().split("i", 8).split("i.inner", 2)
    schedule = schedule.bind({"i.inner.inner": "thread.x"}).stage("a", at="i.inner.outer", scope="shared")
    with pytest.raises(ps.IllegalSchedule, match="cannot fill shared storage for a from register storage"):
        schedule.stage("a", at="i.outer", scope="register")


def test_threads_wait_for_the_copies_that_others_write_back():
    def sums(a, w):
        for j in range(6):
            for k in range(12):
                a[j] += w[k]

    schedule = ps.trace(sums, "i32[6]", "i32[12]").schedule().split("k", 4).stage("a", at="k.outer", scope="shared")
    assert_agrees(schedule.bind(j="thread.x").skew("k.outer", by="j", factor=-1), sums)


def test_reading_the_text_does_not_change_the_source():
    def backwards(B):
        for i in range(B.shape[0]):
            for j in range(B.shape[1] - 1, -1, -1):
                B[i, j] = 1

    def schedule():
        staged = ps.trace(backwards, "i32[M,N]").schedule().stage("B", at="j", scope="shared")
        return staged.split_tail("i", width=4).reorder("j", "i.lane").bind(i="block.x")

    read = schedule()
    assert "ps.Stage(B, shared)" in read.text
    assert read.compile("sim").source == schedule().compile("sim").source


def test_a_skewed_loop_keeps_its_extent():
    plain = ps.trace(diagonal, "f32[M,N]").schedule()
    skewed = plain.skew("j", by="i")
    assert skewed.loops()["j"].extent == plain.loops()["j"].extent
    assert_agrees(skewed.split("j", 4).bind({"j.inner": "thread.x"}), diagonal)
    assert_agrees(skewed.merge("i", "j"), diagonal)


def test_a_step_that_was_only_tried_does_not_change_the_source():
    def prefix(A):
        for i in range(A.shape[0]):
            for j in range(1, A.shape[1] - 1):
                A[i, j] += A[i, j - 1]

    tried, fresh = (ps.trace(prefix, "u8[M,N]").schedule().split_tail("j") for _ in range(2))
    tried.why_not("reorder", "j.tail", "i")
    ends = [schedule.bind(i="block.x").stage("A", at="j.tail", scope="register") for schedule in (tried, fresh)]
    assert ends[0].compile("sim").source == ends[1].compile("sim").source


def test_a_guard_does_not_depend_on_where_isl_has_put_its_pieces():
    known = isl.Set("[N, i, b] -> { : 0 <= i <= N - 2 and b >= 0 and 2*floor(i/2) > 2i + 2b - N }")
    short = "0 <= i <= N - 2 and (((1 + N) mod 2 = 0 and N - i - 2 <= 2b < N - i) or (b = 0 and i mod 2 = 0))"
    where = isl.Set(f"[N, i, b, lane] -> {{ : lane = 0 or (lane = 1 and not ({short})) }}")
    guards = {_for_all(where, [Lane("lane", 2, True, "j")], known) for _ in range(40)}
    assert len(guards) == 1
    for n, i, b in itertools.product(range(9), range(7), range(4)):
        if i <= n - 2 and i // 2 * 2 > 2 * i + 2 * b - n:
            is_short = (n % 2 and n - i - 2 <= 2 * b < n - i) or (b == 0 and i % 2 == 0)
            assert [bool(guard.evaluate({"N": n, "i": i, "b": b})) for guard in guards] == [not is_short]
