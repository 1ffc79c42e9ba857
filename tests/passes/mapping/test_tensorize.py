"""`tensorize` on the simulator, against NumPy in float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import polysched as ps
from polysched.runtime.cuda.nvrtc import compile_source, resources
from tests.support.tensor_cores import check_product, exact, integers, matmul, tensorized, tiled

HALVES = "f16[M,K]", "f16[K,N]", "f32[M,N]"


@pytest.mark.parametrize(
    ("dtype", "orders", "tile", "options"),
    [
        (np.float16, "CC", (32, 32), {"warps": (2, 2), "stages": 3}),
        (bfloat16, "FF", (64, 24), {"depth": 16}),
        (np.float16, "CF", (16, 8), {"depth": 64}),
        (np.float32, "CC", (32, 32), {"warps": (1, 2), "instruction": "tf32"}),
        (np.float32, "FF", (16, 16), {"depth": 8, "stages": 4, "instruction": "tf32"}),
    ],
)
def test_either_layout_goes_by_async_copies_without_bank_conflicts(dtype, orders, tile, options):
    a, b = integers(dtype, 72, 136, order=orders[0]), integers(dtype, 136, 40, order=orders[1])
    module = tensorized(matmul, a, b, "f32[72,40]", tile=tile, **options).compile("sim")
    traffic = check_product(module, a, b)
    assert traffic.bank_conflicts == 0
    assert "ps::copy_async<16>(" in module.source and "_ahead" not in module.source


def test_one_module_serves_ragged_and_aligned_sizes():
    module = tensorized(matmul, *HALVES, warps=(2, 1), depth=16, stages=3).compile("sim")
    for m, n, k in (0, 8, 8), (3, 5, 0), (1, 1, 1), (31, 15, 15), (32, 16, 16), (33, 17, 17), (5, 24, 56), (37, 8, 67):
        assert check_product(module, integers(np.float16, m, k), integers(np.float16, k, n)).bank_conflicts == 0


def test_views_that_are_strided_or_end_inside_a_chunk():
    a, b = integers(np.float16, 5, 32)[:, :21], integers(np.float16, 21, 48)[:, 1::2]
    check_product(tensorized(matmul, a, b, "f32[5,24]").compile("sim"), a, b)


def test_what_lies_past_the_summation_reaches_no_sum():
    def leading(A, B, C):
        for i in range(2, C.shape[0]):
            for j in range(i + 1):
                for k in range(8, 24):
                    C[i, j] -= 2 * A[i, k] * B[k, j]

    a, b, c = integers(np.float16, 40, 48), integers(np.float16, 48, 40), integers(np.float32, 40, 40)
    a[:, :8] = a[:, 24:] = b[:8] = b[24:] = np.inf
    change = np.tril(2 * exact(a[:, 8:24]) @ exact(b[8:24]))
    change[:2] = 0
    expected = c - change
    tensorized(leading, a, b, c).compile("sim")(a, b, c)
    np.testing.assert_array_equal(c, expected)


def test_a_batched_convolution_with_a_producer_and_an_epilogue():
    def convolve(x, w, bias, y):
        for n in range(2):
            for i in range(20):
                for j in range(8):
                    total = np.float32(0)
                    for k in range(3):
                        for c in range(24):
                            total += x[n, i + k, c] * np.float16(w[k, c, j] + 1)
                    y[n, i, j] = max(total + bias[j], 0)

    x, w, bias = integers(np.float16, 2, 22, 24), integers(np.int8, 3, 24, 8), integers(np.float32, 8)
    y = np.full((2, 20, 8), np.nan, np.float32)
    module = tensorized(convolve, x, w, bias, y, depth=16).bind(n="block.z").compile("sim")
    module(x, w, bias, y)
    np.testing.assert_array_equal(y, np.maximum(sum(exact(x[:, k : k + 20]) @ (w[k] + 1) for k in range(3)) + bias, 0))
    assert len(module.kernels) == 1 and "total" not in module.executable.arrays


def test_tf32_rounds_each_factor_to_ten_bits():
    a, b = np.diag(np.float32([1 + 2**-10, 1 + 2**-11, 1 + 2**-12, -1 - 2**-11])), np.eye(4, dtype=np.float32)
    c = np.zeros((4, 4), np.float32)
    tensorized(matmul, a, b, c, instruction="tf32").compile("sim")(a, b, c)
    assert c.diagonal().tolist() == [1 + 2**-10, 1 + 2**-10, 1, -1 - 2**-10]


@pytest.mark.parametrize(("dtype", "instruction", "warps"), [("bf16", "mma", (2, 2)), ("f32", "tf32", (2, 4))])
def test_large_tiles_compile_without_spills(dtype, instruction, warps):
    specifications = f"{dtype}[512,512]", f"{dtype}[512,512]", "f32[512,512]"
    schedule = tensorized(matmul, *specifications, tile=(128, 128), warps=warps, stages=3, instruction=instruction)
    module = schedule.compile("sim")
    for architecture in 80, 90:
        compiled = compile_source(module.source, architecture)
        assert resources(compiled, module.kernels[0].name).local_bytes == 0
        assert all(name in compiled.ptx for name in ("mma.sync.aligned", "ldmatrix", "cp.async.cg"))


def test_the_step_replays_and_its_mark_survives_text():
    program = ps.trace(matmul, *HALVES)
    schedule = tensorized(matmul, *HALVES)
    assert program.replay(schedule.steps.to_json()).compile("sim").source == schedule.compile("sim").source
    assert program.schedule(schedule.text) == schedule


def triangular(A, B, C):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(i + 1):
                C[i, j] += A[i, k] * B[k, j]


def distances(A, B, C):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += abs(A[i, k] - B[k, j])


def largest(A, B, C):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] = max(C[i, j], A[i, k] * B[k, j])


def mixed_up(A, B, C):
    for i in range(32):
        for j in range(32):
            for k in range(32):
                C[i, j] += A[i + j, k] * B[k, j]


def clearing(A, B, C):
    for i in range(32):
        for j in range(16):
            for k in range(32):
                C[i, j] += A[i, k] * B[k + 32, j]
            B[i, j] = 0


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (triangular, "the same terms for each sum"),
        (distances, "products of two factors"),
        (largest, "adds terms to a sum"),
        (mixed_up, "one factor that is the same along each row"),
        (clearing, "factors that the kernel does not write, unlike B"),
    ],
)
def test_what_does_not_match_the_instruction_is_refused(function, reason):
    with pytest.raises(ps.IllegalSchedule, match=reason):
        tensorized(function, "f16[64,64]", "f16[64,64]", "f32[64,64]")


def test_bad_requests_name_their_cause():
    schedule = tiled(matmul, *HALVES)
    for options, error, reason in (
        ({"depth": 24}, ps.IllegalSchedule, "multiple of 16"),
        ({"depth": 1024}, ps.DeviceLimit, "bytes of shared memory"),
        ({"stages": 1}, ps.ArgumentError, "stages must be"),
        ({"warps": 4}, ps.ArgumentError, "warps must be a pair"),
        ({"warps": (8, 8)}, ps.DeviceLimit, "threads in a block"),
        ({"instruction": "hmma"}, ps.ArgumentError, "one of mma"),
    ):
        with pytest.raises(error, match=reason):
            schedule.tensorize("i.point", "j.point", "k", **options)
    with pytest.raises(ps.IllegalSchedule, match="Tile it first"):
        ps.trace(matmul, *HALVES).schedule().tensorize("i", "j", "k")
    with pytest.raises(ps.IllegalSchedule, match='instruction="tf32"'):
        tensorized(matmul, "f32[M,K]", "f32[K,N]", "f32[M,N]")
    with pytest.raises(ps.IllegalSchedule, match="needs sm_80 for mma, not sm_75"):
        tensorized(matmul, *HALVES, device=ps.Device(architecture=75))


def test_later_steps_are_matched_again():
    schedule = tensorized(matmul, *HALVES)
    for step in ("shift", "i.half", 1), ("shift", "i.warp", 1):
        assert "tensorize gives it" in str(schedule.why_not(*step))
    assert "the same along each row" in str(schedule.why_not("reorder", "j.fragment", "i.fragment"))
    assert "plain serial loops" in str(schedule.why_not("unroll", "k", 4))
    assert "tensorize copies itself" in str(schedule.why_not("stage", "A", scope="shared", at="i.half"))
    held = schedule.stage("C", scope="register", at="j.tile").split("j.fragment", 1).compile("sim")
    check_product(held, integers(np.float16, 9, 40), integers(np.float16, 40, 16))
