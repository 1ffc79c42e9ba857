"""Inline, compute-at and privatise."""

import numpy as np
import pytest

import polysched as ps
from tests.support.programs import kernels_text, run, smooth
from tests.support.tracing import sample


def overwritten(x, y):
    t = np.empty_like(x)
    for p in range(x.shape[0]):
        t[p] = x[p] + 1
    for q in range(x.shape[0]):
        x[q] = 0
    for i in range(x.shape[0]):
        y[i] = t[i]


def parameters(module):
    return {argument.source for kernel in module.kernels for argument in kernel.arguments if argument.kind == "array"}


@pytest.mark.parametrize("name", ["t", "S0"])
def test_inline_removes_a_temporary(name):
    schedule = ps.trace(smooth, "f32[N]", "f32[N]").schedule().inline(name)
    assert list(schedule.loops()) == ["i"]
    assert parameters(run(schedule, smooth, sample(9), sample(9, seed=1))) == {"x", "y"}


def test_inline_keeps_the_store_to_an_array_that_the_caller_sees():
    def both(x, t, y):
        for p in range(x.shape[0]):
            t[p] = x[p] * 3
        for i in range(x.shape[0]):
            y[i] = t[x.shape[0] - 1 - i]

    schedule = ps.trace(both, *["f32[N]"] * 3).schedule().inline("t").fuse("p", "i").bind(p="block.x")
    run(schedule, both, sample(9), sample(9, seed=1), sample(9, seed=2))


def test_a_producer_does_not_move_past_a_write_to_its_operand():
    schedule = ps.trace(overwritten, "f32[N]", "f32[N]").schedule()
    for refusal in schedule.why_not("inline", "t"), schedule.why_not("compute_at", "t", "i"):
        assert (refusal.array, refusal.source.statement) == ("x", "S1")
    run(ps.trace(overwritten, "f32[N]", "f32[N]").auto(), overwritten, sample(9), sample(9, seed=1))


def test_a_reduction_or_a_recurrence_is_not_inlined():
    def total(x):
        s = x.sum(axis=1)
        return s + 1

    def scan(x, y):
        t = np.zeros_like(x)
        for i in range(1, x.shape[0]):
            t[i] = t[i - 1] + x[i]
        y[:] = t

    assert "one assignment" in str(ps.trace(total, "f32[4,5]").schedule().why_not("inline", "s"))
    assert ps.trace(scan, "f32[9]", "f32[9]").schedule().why_not("inline", "t").array == "t"


def test_a_guarded_read_stays_guarded_when_it_is_inlined():
    def shifted(x, y):
        t = x * 2
        for i in range(5):
            y[i] = t[i - 1] if 1 <= i <= 3 else 0

    run(ps.trace(shifted, "f32[3]", "f32[5]").schedule().inline("t"), shifted, sample(3), sample(5))


def test_compute_at_recomputes_the_overlap_in_registers():
    tiled = ps.trace(smooth, "f32[N]", "f32[N]").schedule().tile(i=4).compute_at("t", "i.tile")
    assert tiled.loops()["p"].extent == 6
    schedule = tiled.bind({"i.tile": "block.x"})
    for n in 0, 2, 3, 6, 7, 23:
        module = run(schedule, smooth, sample(n), sample(n, seed=1))
    assert parameters(module) == {"x", "y"}


def test_compute_at_with_a_shared_tile_needs_one_barrier():
    schedule = (
        ps.trace(smooth, "f32[100]", "f32[100]")
        .schedule()
        .tile(i=32)
        .compute_at("t", "i.tile")
        .bind({"i.tile": "block.x", "i.point": "thread.x", "p": "thread.x"})
        .stage("t", scope="shared", at="i.tile")
    )
    module = run(schedule, smooth, sample(100), sample(100, seed=1))
    assert (module.kernels[0].block, module.source.count("__syncthreads")) == ((34, 1, 1), 1)
    assert parameters(module) == {"x", "y"}


def test_compute_at_moves_every_statement_of_a_reduction():
    def normalised(x):
        s = x.sum(axis=1)
        y = np.empty_like(x)
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                y[i, j] = x[i, j] - s[i]
        return y

    schedule = ps.trace(normalised, "f32[M,N]").schedule().compute_at("s", "i").bind(i="block.x")
    assert len(run(schedule, normalised, sample(5, 7)).kernels) == 1


def test_a_scalar_temporary_holds_no_loop_back_and_takes_no_memory():
    def norms(x, y):
        for i in range(x.shape[0]):
            s = x[i, 0]
            for j in range(1, x.shape[1]):
                s += x[i, j] * x[i, j]
            y[i] = s

    source = ps.trace(norms, "f32[M,7]", "f32[M]").schedule()
    for schedule in source, source.bind(i="block.x"):
        assert parameters(run(schedule, norms, sample(5, 7), sample(5))) == {"x", "y"}
    run(source.distribute("i").reorder("j", "i#2"), norms, sample(5, 7), sample(5))


def test_privatize_frees_a_loop_from_a_scratch_array():
    def rows(x):
        scratch = np.empty(x.shape[1], x.dtype)
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                scratch[j] = x[i, j]
            for k in range(x.shape[1]):
                x[i, k] = scratch[x.shape[1] - 1 - k]

    source = ps.trace(rows, "f32[M,N]").schedule()
    assert source.why_not("bind", i="block.x").array == "scratch"
    private = source.privatize("scratch")
    run(private.bind(i="block.x"), rows, sample(4, 5))
    folded = private.bind(j="block.x", k="block.x")
    run(folded, rows, sample(4, 5))
    assert "scratch[j]" in kernels_text(folded)
    assert "temporary" in str(source.why_not("privatize", "x"))


def patched(x, index, y):
    t = x[:, None] - x
    np.fill_diagonal(t, 5)
    t[0] += x
    y[:] = t.T
    u = x[index]
    u[0] = 1
    y[0] += u


def test_inline_chooses_among_writers_that_overwrite_a_part():
    schedule = ps.trace(patched, "f32[N]", "i32[N]", "f32[N,N]").schedule()
    module = run(schedule.inline("t"), patched, sample(4), np.int32([3, 0, 0, 1]), sample(16).reshape(4, 4))
    assert "t" not in parameters(module)
    assert "checks its data" in str(schedule.why_not("inline", "u"))
