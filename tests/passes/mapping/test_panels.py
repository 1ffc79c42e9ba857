"""`map_warps`, `pack` and `pipeline`, by hand."""

import numpy as np
import pytest

import polysched as ps
from polysched.testing import assert_agrees
from tests.support.programs import matmul

FACTORS = {"block": [16, 32], "warp": [8, 32], "lane": [4, 8], "step": [2, 4]}


def warps(*specification):
    program = ps.trace(matmul, *specification or ("f32[32,24]", "f32[24,64]", "f32[32,64]"))
    return program.schedule().tile(k=8).unroll("k.point").map_warps("i", "j", **FACTORS)


def threads(function=matmul, specification=("f32[20,27]", "f32[27,12]", "f32[20,12]")):
    tiled = ps.trace(function, *specification).schedule().tile(i=8, j=8, k=8)
    return tiled.bind({"i.tile": "block.y", "j.tile": "block.x", "i.point": "thread.y", "j.point": "thread.x"})


def barriers_in_the_loop(schedule):
    return schedule.compile(target="cuda").source.count("\n    __syncthreads();")


def traffic(schedule, m=32, k=24, n=64):
    return schedule.compile(target="sim").traffic(*(np.ones(s, np.float32) for s in ((m, k), (k, n), (m, n))))


def test_each_step_keeps_the_result_and_does_its_part():
    mapped = warps().stage("C", scope="register", at="j.step")
    packed = mapped.pack("k.tile")
    pipelined = packed.pipeline("k.tile", blocks=3)
    for schedule in mapped, packed, pipelined:
        assert_agrees(schedule, matmul)
    (kernel,) = pipelined.compile(target="sim").kernels
    assert (kernel.grid, kernel.block) == ((4, 1, 1), (64, 1, 1))
    assert (barriers_in_the_loop(packed), barriers_in_the_loop(pipelined)) == (2, 1)
    assert "__launch_bounds__(64, 3)" in pipelined.compile(target="cuda").source
    # Each of two blocks along one side fetches all of the other operand, and the pipeline fetches no more.
    for counts in map(traffic, (packed, pipelined)):
        assert (counts.bytes_by_array["A"], counts.bytes_by_array["B"]) == (2 * 32 * 24 * 4, 2 * 24 * 64 * 4)
        assert counts.bank_conflicts == 0


def test_the_marks_survive_saving_and_the_tree():
    schedule = warps().pack("k.tile").pipeline("k.tile").stage("C", scope="register", at="j.step")
    program = ps.trace(matmul, "f32[32,24]", "f32[24,64]", "f32[32,64]")
    source = schedule.compile(target="cuda").source
    assert program.replay(schedule.steps.to_json()).compile(target="cuda").source == source
    assert program.schedule(schedule.tree).compile(target="cuda").source == source


def test_a_pipeline_takes_plain_staged_copies_too():
    staged = threads().stage("A", "B", scope="shared", at="k.tile")
    assert barriers_in_the_loop(staged.pipeline("k.tile")) == 1
    assert_agrees(staged.pipeline("k.tile"), matmul)


def test_a_panel_can_be_filled_from_a_copy_in_registers():
    assert_agrees(warps().pack("k.tile").stage("B", scope="register", at="k.tile"), matmul)


def test_a_partial_tile_keeps_its_guards_where_results_are_in_memory():
    assert_agrees(threads().pack("k.tile").pipeline("k.tile"), matmul)


def test_a_pipeline_inside_a_serial_loop_starts_afresh():
    def twice(A, B, C):
        for i in range(C.shape[0]):
            for j in range(C.shape[1]):
                for t in range(3):
                    for k in range(t, A.shape[1] - 9 * t):
                        C[i, j] = C[i, j] * 0.5 + A[i, k] * B[k, j]

    tiled = ps.trace(twice, "f32[20,27]", "f32[27,40]", "f32[20,40]").schedule().tile(k=8)
    mapped = tiled.map_warps("i", "j", **FACTORS).stage("C", scope="register", at="j.step")
    assert_agrees(mapped.pack("k.tile").pipeline("k.tile"), twice)


def test_an_operand_that_the_kernel_writes_is_not_packed():
    def overwriting(A, B, C):
        for i in range(C.shape[0]):
            for j in range(C.shape[1]):
                for k in range(A.shape[1]):
                    C[i, j] += A[i, k] * B[k, j]
                    if j == 0:
                        A[i, k] += 1

    tiled = ps.trace(overwriting, "f32[8,16]", "f32[16,8]", "f32[8,8]").schedule().tile(k=8).bind(i="thread.x")
    schedule = tiled.pack("k.tile").pipeline("k.tile")
    source = schedule.compile(target="cuda").source
    assert "B_panel" in source and "A_panel" not in source
    assert_agrees(schedule, overwriting)


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (lambda: ps.trace(matmul, "f32[8,8]", "f32[8,8]", "f32[8,8]").schedule().pack("j"), "finds no operand"),
        (lambda: warps("f32[32,K]", "f32[K,64]", "f32[32,64]").pack("j.step"), "panel of constant size"),
        (lambda: warps().pipeline("k.tile"), "nothing to load ahead"),
        (lambda: warps().pack("k.tile").pipeline("j.step"), "plain serial loop"),
        (lambda: warps().pack("k.tile").pipeline("k.tile").pipeline("k.tile"), "a pipeline already"),
        (lambda: warps().map_warps("k.tile", "k.point", **FACTORS), "binds both|breaks a dependence"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(request_, reason):
    with pytest.raises(ps.IllegalSchedule, match=reason):
        request_()


def test_panels_too_large_for_shared_memory_are_refused():
    with pytest.raises(ps.DeviceLimit, match="bytes of shared memory"):
        warps("f32[32,512]", "f32[512,64]", "f32[32,64]").pack("j.step")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"lane": [4, 4]}, "a warp has 32 threads"),
        ({"warp": [12, 32]}, "a block of 16 is no multiple"),
        ({"step": [4, 4]}, "a warp of 8 is no multiple"),
        ({"block": [16]}, "one factor for rows and one for columns"),
    ],
)
def test_factors_that_do_not_fit_are_named(change, reason):
    source = ps.trace(matmul, "f32[32,24]", "f32[24,64]", "f32[32,64]").schedule()
    with pytest.raises(ps.ArgumentError, match=reason):
        source.map_warps("i", "j", **FACTORS | change)
