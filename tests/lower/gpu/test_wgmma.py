"""`wgmma` and tensor copies: on the simulator, with planted faults, and through the driver."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import polysched as ps
from polysched.module import Module
from polysched.runtime.cuda.nvrtc import compile_source
from tests.support.device import own_context
from tests.support.tensor_cores import check_product, exact, integers, matmul, tensorized

HOPPER = ps.Device(architecture=90)
A, B = integers(np.float16, 20, 264), integers(np.float16, 264, 24)


def on_hopper(*arguments, function=matmul, tile=(64, 64), **options):
    return tensorized(function, *arguments, tile=tile, device=HOPPER, instruction="wgmma", **options)


def linear_relu(x, w, bias):
    return np.maximum(x @ w.T + bias, 0).astype(x.dtype)


@pytest.fixture(scope="module")
def module():
    return on_hopper(A, B, "f32[20,24]").compile("sim")


@pytest.mark.parametrize(("dtype", "order", "tile"), [(np.float16, "C", (128, 128)), (bfloat16, "F", (128, 192))])
def test_ragged_tiles_in_either_layout(dtype, order, tile):
    a, b = integers(dtype, 72, 200, order=order), integers(dtype, 200, 136, order=order)
    module = on_hopper(a, b, "f32[72,136]", tile=tile, stages=3).compile("sim")
    assert module.kernels[0].block == (32, 1, 12)
    assert check_product(module, a, b).bytes_by_array["B"] == b.nbytes


def test_symbolic_sizes_and_a_block_that_takes_several_tiles():
    def batched(A, B, C):
        for n in range(2):
            for i in range(C.shape[1]):
                for j in range(C.shape[2]):
                    for k in range(A.shape[2]):
                        C[n, i, j] += A[n, i, k] * B[j, k]

    source = ps.trace(batched, "f16[2,M,K]", "f16[N,K]", "f32[2,M,N]").schedule(device=HOPPER).assume("k", multiple=8)
    tiled = source.tile(i=64, j=64).reorder("i.tile", "j.tile", "n").bind({"i.tile": "block.y", "j.tile": "block.x"})
    module = tiled.tensorize("i.point", "j.point", "k", instruction="wgmma").compile("sim")
    for m, n, k in (1, 1, 8), (65, 3, 136), (2, 65, 64), (2, 2, 0):
        a, b, c = integers(np.float16, 2, m, k), integers(np.float16, n, k), np.ones((2, m, n), np.float32)
        module(a, b, c)
        np.testing.assert_array_equal(c, 1 + exact(a) @ exact(b).T)


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("ARRIVE, mbarrier, bytes)", "ARRIVE, mbarrier, bytes + 16)", "hang"),
        ("if (arrives) __sim", "if (arrives && threadIdx.z) __sim", "hang"),
        ("AWAIT, mbarrier, parity)", "AWAIT, mbarrier, parity ^ (threadIdx.z == 4))", "hang"),
        ("ARRIVE, mbarrier, bytes)", "ARRIVE, mbarrier, bytes / 2)", "race.*whose copy it has not waited for"),
        ("ps::await_products<1>();", "ps::await_products<2>();", "race.*over what wgmma may still read"),
        ("ps::await_products<0>();", "", "race.*ends without waiting for wgmma"),
        ("ps::fence_products();", "", "race.*no fence"),
        ("mbarriers are open.\n  __syncthreads();", "", "not initialised"),
    ],
)
def test_a_planted_fault_is_caught(module, right, wrong, fault):
    faulty = Module(replace(module.executable, source=module.source.replace(right, wrong)), "cpu")
    with pytest.raises(ps.SimulationError, match=fault):
        faulty(A, B, np.zeros((20, 24), np.float32))


def test_the_driver_makes_the_maps_after_a_trial(module, pycuda, mock):
    with own_context(pycuda):
        for launches in 5, 6:
            Module(module.executable, "cuda")(A, B, c := np.zeros((20, 24), np.float32))
            np.testing.assert_array_equal(c, exact(A) @ exact(B))
            assert mock["cuLaunchKernel"] == launches


def test_what_tensor_copies_cannot_fetch_is_refused():
    def leading(A, B, C):
        for i in range(20):
            for j in range(24):
                for k in range(100):
                    C[i, j] += A[i, k] * B[k, j]

    for arguments, options, reason in (
        (("f16[M,K]", "f16[K,N]", "f32[M,N]"), {}, "needs A in rows that start at multiples of 16 bytes"),
        ((A[:, ::2], B[::2], "f32[20,24]"), {}, "needs A contiguous"),
        ((A, B, "f32[20,24]"), {"function": leading}, "needs A to end where the terms do"),
        ((A, B, "f32[20,24]"), {"warps": (2, 2)}, "in groups of 4"),
        ((A, B, "f32[20,24]"), {"depth": 32}, "a depth of 64"),
        ((A, B, "f32[20,24]"), {"stages": 15}, "bytes of shared memory"),
        (("f16[256,64]", "f16[64,256]", "f32[256,256]"), {"tile": (256, 256)}, "registers in a thread"),
    ):
        with pytest.raises((ps.IllegalSchedule, ps.DeviceLimit), match=reason):
            on_hopper(*arguments, **options)
    with pytest.raises(ps.IllegalSchedule, match="needs sm_90 for wgmma, not sm_100"):
        on_hopper(A, B, "f32[20,24]").compile("sim", ps.Device(architecture=100))


def test_auto_uses_it_unless_told_otherwise_and_says_where_it_cannot():
    def instructions(schedule):
        return [step.options["instruction"] for step in schedule.steps if step.name == "tensorize"]

    arrays = integers(bfloat16, 20, 72), integers(bfloat16, 9, 72), integers(bfloat16, 9)
    program = ps.trace(linear_relu, *arrays)
    assert instructions(program.auto("sim", HOPPER, tensor_cores="mma")) == ["mma"]
    schedule = program.auto("sim", HOPPER)
    assert instructions(schedule) == ["wgmma"]
    np.testing.assert_array_equal(schedule.compile("sim")(*arrays), linear_relu(*map(exact, arrays)).astype(bfloat16))
    ragged = ps.trace(linear_relu, "bf16[20,71]", "bf16[9,71]", "bf16[9]").auto("sim", HOPPER, tensor_cores="wgmma")
    assert instructions(ragged) == ["mma"] and "does not use wgmma" in str(ragged.notes)


def test_the_largest_tile_neither_spills_nor_is_serialised():
    program = ps.trace(linear_relu, "bf16[4096,4096]", "bf16[4096,4096]", "bf16[4096]")
    module = program.auto("sim", HOPPER, tensor_cores="wgmma").compile("sim")
    compiled = compile_source(module.source, 90)
    assert "m64n256k16" in compiled.ptx and "Performance Loss" not in compiled.log
    assert module.resources()[0].local_bytes == 0
    with pytest.raises(ps.ToolError, match="which sm_80 lacks"):
        compile_source(module.source, 80)


def test_halves_leave_in_whole_vectors_from_patches_of_tiles():
    def lower_half(x, w, out):
        for i in range(len(x)):
            for j in range(min(i + 400, len(w))):
                total = np.float32(0)
                for k in range(x.shape[1]):
                    total += np.float32(x[i, k]) * np.float32(w[j, k])
                out[i, j] = total

    x, w, out = integers(np.float16, 250, 24), integers(np.float16, 600, 24), np.full((250, 600), 0.5, np.float16)
    schedule = ps.trace(lower_half, x, w, out).auto("sim", replace(HOPPER, multiprocessors=2, cache_bytes=1024))
    assert "split" in [step.name for step in schedule.steps]
    module = schedule.compile("sim")
    module(x, w, out)
    np.testing.assert_array_equal(out, np.where(np.tri(250, 600, 399), exact(x) @ exact(w).T, 0.5))
    assert "ps::store<8>(&out" in module.source
