"""Bindings, staging, barriers and the device's limits."""

import re

import numpy as np
import pytest

import polysched as ps
from polysched.lower.gpu.kernel import check_registers
from polysched.lower.gpu.kernel_regions import regions
from polysched.lower.gpu.thread_mapping import ThreadMapping
from tests.support.programs import add_rows, increment, kernels_text, matmul, mirror, run
from tests.support.tracing import sample

GRID = {"i.tile": "block.y", "j.tile": "block.x", "i.point": "thread.y", "j.point": "thread.x"}


def transposed(x, y):
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            y[i, j] = x[j, i]


@pytest.fixture(scope="module")
def tiled():
    return ps.trace(matmul, A="f32[M,K]", B="f32[K,N]", C="f32[M,N]").schedule().tile(i=16, j=16, k=16)


def staged(schedule):
    return schedule.stage("A", "B", scope="shared", at="k.tile").stage("C", scope="register", at="j.tile")


def test_shared_tiles_at_ragged_sizes_need_two_barriers_each_with_its_reason(tiled):
    schedule = staged(tiled.bind(GRID))
    for m, k, n in (70, 33, 5), (16, 16, 16), (1, 0, 17), (17, 15, 31):
        module = run(schedule, matmul, sample(m, k), sample(k, n), sample(m, n))
    reasons = re.findall(r"// (.*)\n *__syncthreads", module.source)
    assert reasons == [
        "Wait until every thread has written A.shared, B.shared.",
        "Wait until every thread has finished reading A.shared, B.shared.",
    ]
    assert module.kernels[0].shared_bytes == 2 * 16 * 16 * 4


def test_staging_loads_each_tile_once_and_keeps_the_sum_in_a_register(tiled):
    traffic = staged(tiled.bind(GRID)).compile(target="sim").traffic(sample(32, 32), sample(32, 32), sample(32, 32))
    assert traffic.global_bytes == (2 * 2 + 2) * 32 * 32 * 4


def test_steps_come_in_any_order(tiled):
    assert staged(tiled).bind(GRID).compile().source == staged(tiled.bind(GRID)).compile().source


def test_shared_then_register_copies_of_one_array(tiled):
    schedule = tiled.bind(GRID).stage("A", scope="register", at="j.point").stage("A", scope="shared", at="k.tile")
    run(schedule, matmul, sample(18, 20), sample(20, 17), sample(18, 17))
    assert re.search(r"A_register\[.*\] = A_shared\[", kernels_text(schedule))


def test_a_warp_shares_along_thread_x_alone(tiled):
    schedule = tiled.bind(GRID).stage("B", scope="warp", at="k.tile")
    module = run(schedule, matmul, sample(18, 20), sample(20, 17), sample(18, 17))
    assert module.kernels[0].shared_bytes >= 16 * (16 * 16 * 4)


def test_each_scope_spans_its_bound_loops(tiled):
    schedule = tiled.split("i.point", 8).bind({"i.point.outer": "vthread", "i.point.inner": "thread.y"})
    schedule = schedule.bind({name: axis for name, axis in GRID.items() if name != "i.point"})
    assert schedule.spanned_loops("A", "global") == ("i.tile", "j.tile", "i.point.outer", "i.point.inner", "j.point")
    assert schedule.spanned_loops("A", "shared") == ("i.point.outer", "i.point.inner", "j.point")
    assert schedule.spanned_loops("A", "warp") == ("j.point",)
    assert schedule.spanned_loops("A", "register") == ()
    run(staged(schedule), matmul, sample(18, 20), sample(20, 17), sample(18, 17))


def test_a_transposing_tile_is_copied_coalesced_and_padded():
    schedule = ps.trace(transposed, "f32[64,64]", "f32[64,64]").schedule().tile(i=32, j=32).bind(GRID)
    plain, shared = (
        one.compile(target="sim").traffic(sample(64, 64), sample(64, 64))
        for one in (schedule, schedule.stage("x", scope="shared", at="j.tile"))
    )
    assert shared.transactions == 2 * 64 * 64 * 4 // 32 < plain.transactions
    assert shared.bank_conflicts == 0


def test_a_copy_that_each_thread_reads_back_itself_needs_no_barrier():
    schedule = ps.trace(add_rows, "f32[32,32]", "f32[32,32]").schedule().tile(i=16, j=16).bind(GRID)
    module = run(
        schedule.stage("x", "y", scope="shared", at="j.tile"), add_rows, sample(32, 32), sample(32, 32, seed=1)
    )
    assert "__syncthreads" not in module.source


def test_shared_scratch_reused_in_a_serial_loop():
    def sums(x, out):
        scratch = np.empty(256, x.dtype)
        for r in range(4):
            for i in range(256):
                scratch[i] = x[r, i]
            out[r] = 0
            for k in range(256):
                out[r] += scratch[k]

    x, out = np.repeat(np.arange(1, 5, dtype=np.float32), 256).reshape(4, 256), np.ones(4, np.float32)
    module = (
        ps.trace(sums, x, out).schedule().bind(i="thread.x").stage("scratch", scope="shared", at="r").compile("sim")
    )
    module(x, out)
    assert out.tolist() == [256, 512, 768, 1024]
    assert module.source.count("__syncthreads") == 2


def test_registers_are_not_shared_between_threads():
    bound = ps.trace(mirror, "f32[6]").schedule().bind({"i": "thread.x", "i#2": "thread.x"})
    refusal = bound.why_not("stage", "t", scope="register")
    assert (refusal.array, refusal.source.iterators["i"] + refusal.sink.iterators["i"]) == ("t", 5)
    run(bound.stage("t", scope="shared"), mirror, sample(6))


def test_blocks_cannot_wait_for_one_another():
    def rows(x, y):
        for i in range(4):
            for j in range(6):
                x[i, j] += 1
            for k in range(6):
                y[i, k] = x[i, 5 - k]

    schedule = ps.trace(rows, "f32[4,6]", "f32[4,6]").schedule()
    assert "another block" in str(schedule.why_not("bind", i="block.x", j="block.y", k="block.y"))
    for axes in {"j": "block.y", "k": "block.y"}, {"i": "block.x", "j": "thread.x", "k": "thread.x"}:
        run(schedule.bind(axes), rows, sample(4, 6), sample(4, 6, seed=1))


def test_a_part_that_grows_with_the_sizes_is_not_staged(tiled):
    assert "constant size" in str(tiled.why_not("stage", "A", scope="shared", at="i.tile"))


def test_one_axis_is_not_bound_twice_in_a_nest(tiled):
    assert "both i.tile and j.tile" in str(tiled.why_not("bind", {"i.tile": "block.x", "j.tile": "block.x"}))


@pytest.mark.parametrize("shape", ["f32[65537,3]", "f32[M,3]"])
def test_a_loop_past_the_grid_still_runs_whole(shape):
    schedule = ps.trace(add_rows, shape, shape).schedule().bind(i="block.y", j="thread.x")
    x, y = np.ones((65537, 3), np.float32), np.zeros((65537, 3), np.float32)
    schedule.compile(target="sim")(x, y)
    assert (y == 1).all()


def test_shared_memory_is_reused_safely_when_a_block_does_several_tiles():
    program = ps.trace(transposed, "f32[40,40]", "f32[40,40]")
    schedule = program.schedule(device=ps.Device(grid_limits=(2, 2, 2))).tile(i=8, j=8).bind(GRID)
    module = run(schedule.stage("x", scope="shared", at="j.tile"), transposed, sample(40, 40), sample(40, 40, seed=1))
    assert (module.kernels[0].grid, module.source.count("__syncthreads")) == ((2, 2, 1), 2)


def test_a_device_limit_gives_the_subject_the_need_and_the_limit():
    schedule = ps.trace(add_rows, "f32[M,N]", "f32[M,N]").schedule()
    threads = schedule.tile(i=64, j=32).why_not("bind", GRID)
    assert (threads.subject, threads.need, threads.limit) == ("loop i.point by j.point", 2048, 1024)
    shared = schedule.tile(i=256, j=256).why_not("stage", "x", scope="shared", at="j.tile")
    assert (shared.subject, shared.need, shared.limit) == ("array x", 256 * 256 * 4, 48 * 1024)
    assert schedule.tile(i=65).why_not("bind", {"i.point": "thread.z"}).limit == 64
    with pytest.raises(ps.DeviceLimit, match="array x needs 1024 registers"):
        schedule.tile(i=32, j=32).stage("x", scope="register", at="j.tile").compile()
    with pytest.raises(ps.DeviceLimit, match="limit is 128"):
        schedule.tile(i=16, j=16).bind(GRID).compile(device=ps.Device(threads_per_block=128))


def test_a_block_of_symbolic_size_is_checked_at_the_call():
    module = run(ps.trace(increment, "f32[N]").schedule().bind(i="thread.x"), increment, sample(1024))
    a = np.ones(1025, np.float32)
    with pytest.raises(ps.DeviceLimit, match="1025"):
        module(a)
    assert (a == 1).all()


def test_a_copy_that_is_too_large_for_registers_waits_for_a_binding():
    rows = ps.trace(transposed, "f32[512,4]", "f32[4,512]").schedule().bind({"i": "block.x"})
    alone = rows.stage("x", scope="register", at="i")
    with pytest.raises(ps.DeviceLimit, match="registers in a thread"):
        check_registers(rows._state, alone._state)
    check_registers(rows._state, alone.bind({"j": "thread.x"})._state)


def from_the_row_above(a):
    for b in range(2):
        for t in range(1, 6):
            for i in range(1, 8):
                a[b, t, i] = a[b, t - 1, i - 1] + 1


def from_the_cell_above(a):
    for b in range(2):
        for t in range(1, 6):
            for i in range(1, 8):
                a[b, t, i] = a[b, t - 1, i] + 1


@pytest.mark.parametrize(("function", "expected"), [(from_the_row_above, ["b"]), (from_the_cell_above, [])])
def test_a_block_runs_wavefronts_only_if_its_threads_wait_for_one_another(function, expected):
    schedule = ps.trace(function, "f32[2,6,8]").schedule().bind({"b": "block.x", "i": "thread.x"})
    (region,) = regions(schedule._state.tree)
    assert [loop.name for loop in ThreadMapping(schedule._state, region).wavefronts] == expected
    run(schedule.stage("a", scope="shared", at="b"), function, sample(2, 6, 8))
