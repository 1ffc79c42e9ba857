"""Products that feed folds and one another on the tensor cores, products side by side, and persistent blocks."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import polysched as ps
from polysched.module import Module
from polysched.runtime.cuda import context_state
from polysched.runtime.cuda.nvrtc import compile_source, resources
from tests.support.device import own_context
from tests.support.tensor_cores import check_product, exact, integers, matmul, tensorized

HOPPER = ps.Device(architecture=90)
SIZE = 64


def two_layers(x, a, b, out):
    """Each group of 64 rows takes the tiles of columns up to its own. All is exact for small integers."""
    rows, columns, width = len(x), len(a), b.shape[1]
    cells, sums, top = np.empty((rows, columns), "f"), np.empty((rows, width), "f"), np.empty(rows, "f")
    for i in range(rows):
        top[i] = -np.inf
        for d0 in range(width):
            sums[i, d0] = 0
        for t in range(i // SIZE + 1):
            for j0 in range(SIZE * t, min(SIZE * t + SIZE, columns)):
                cells[i, j0] = 0
                for k in range(x.shape[1]):
                    cells[i, j0] += np.float32(x[i, k]) * np.float32(a[j0, k])
            for j1 in range(SIZE * t, min(SIZE * t + SIZE, columns)):
                top[i] = np.maximum(top[i], cells[i, j1])
            for d1 in range(width):
                for j in range(SIZE * t, min(SIZE * t + SIZE, columns)):
                    sums[i, d1] += np.float32(b.dtype.type(cells[i, j] if j <= i else 0)) * np.float32(b[j, d1])
        for d2 in range(width):
            out[i, d2] = sums[i, d2] + top[i]


def chained(*arguments, **options):
    tiled = ps.trace(two_layers, *arguments).schedule(device=HOPPER).reduce("j1").tile(i=SIZE)
    cut = tiled.bind({"i.tile": "block.x"}).tensorize("i.point", ["d0", "j0", "j1", "d1", "d2"], ["k", "j"], **options)
    return cut.stage("cells", "sums", scope="register", at="i.tile")


def check_chain(module, rows, columns, dtype=np.float16, run=Module.traffic):
    x, a, b = integers(dtype, rows, 24), integers(dtype, columns, 24), integers(dtype, columns, 40)
    cells, (i, j) = exact(x) @ exact(a).T, np.indices((rows, columns))
    top = np.where(j // SIZE <= i // SIZE, cells, -np.inf).max(axis=1, keepdims=True)
    traffic = run(module, x, a, b, out := np.full((rows, 40), np.nan, np.float32))
    np.testing.assert_array_equal(out, np.tril(cells) @ exact(b) + top)
    return traffic


@pytest.fixture(scope="module", params=["mma", "wgmma"])
def module(request):
    options = {"warps": (2, 1), "stages": 3} if request.param == "mma" else {}
    specifications = "f16[M,24]", "f16[N,24]", "f16[N,40]", "f32[M,40]"
    return chained(*specifications, instruction=request.param, blocks=2, **options).compile("sim")


def test_the_second_product_takes_the_first_from_registers(module):
    for rows, columns in (1, 1), (64, 64), (65, 63), (70, 150), (270, 263):
        traffic = check_chain(module, rows, columns)
        assert (traffic.launches, traffic.temporary_bytes, traffic.bank_conflicts) == (1, 0, 0)
        assert traffic.bytes_by_array["x"] == rows * 24 * 2


FAULTS = [
    ("ps::await_copies<1>();", "ps::await_copies<2>();", "cp.async|race"),
    (r"the one before.\s+__syncthreads();", "", "race"),
    (r"the last stage.\s+__syncthreads();", "", "race"),
    ("ps::arrive_if(&x_mbarriers[1], ", "ps::arrive_if(&x_mbarriers[1], false && ", "hang"),
    ("x_phase = x_phase ^ 1;", "", "expects no more threads"),
    ("ps::commit_products();", "ps::commit_products(); cells_pairs[0] += 1;", "changes a factor in registers"),
]


def test_planted_faults_are_caught(module):
    faults = FAULTS[3:] if "wgmma" in module.source else FAULTS[:3]
    for right, wrong, fault in faults:
        source = re.sub(re.sub(r"[][()^]", r"\\\g<0>", right), wrong, module.source)
        faulty = Module(replace(module.executable, source=source), "cpu")
        with pytest.raises(ps.SimulationError, match=fault):
            check_chain(faulty, 270, 263)


def test_the_driver_runs_a_chain_after_a_trial_of_its_registers(module, pycuda, mock, monkeypatch):
    on_device = Module(module.executable, "cuda")
    with own_context(pycuda):
        check_chain(on_device, 130, 70, run=Module.__call__)
        assert mock["cuLaunchKernel"] == 4 + 2 + 1
    if "wgmma" not in module.source:
        real, pair = context_state.compile_source, '"f"(x[1]), "f"(x[0])'
        swapped = lambda source, *rest: real(source.replace(pair, '"f"(x[0]), "f"(x[1])'), *rest)  # noqa: E731
        monkeypatch.setattr(context_state, "compile_source", swapped)
        with own_context(pycuda), pytest.raises(ps.InternalError, match="in a trial"):
            check_chain(Module(module.executable, "cuda"), 130, 70, run=Module.__call__)


def test_what_is_no_chain_is_refused():
    specifications = "f16[70,24]", "f16[70,24]", "f16[70,40]", "f32[70,40]"
    tiled = ps.trace(two_layers, *specifications).schedule().tile(i=SIZE).bind({"i.tile": "block.x"})
    columns = ["d0", "j0", "j1", "d1", "d2"]
    for schedule, arguments, options, reason in (
        (tiled, (columns, ["k", "j"]), {}, "reverses a dependence on top"),
        (tiled.reduce("j1"), (columns, ["k", "j"]), {"warps": (1, 2)}, "one warp along the columns"),
        (tiled.reduce("j1"), (columns[:3], ["k", "j"]), {}, "needs j inside one of the loops of columns"),
        (tiled.reduce("j1"), ([*columns, "j"], ["k"]), {}, "no other loop of columns around or in it"),
        (tiled.reduce("j1"), (columns, ["k", "j"]), {"instruction": "tf32"}, "needs halves for a factor"),
    ):
        with pytest.raises(ps.IllegalSchedule, match=reason):
            schedule.tensorize("i.point", *arguments, **options)


def test_a_factor_that_its_own_summation_writes_is_refused():
    def feedback(c, b, out):
        for i in range(16):
            for d in range(16):
                for j in range(16):
                    c[i, d] += np.float32(b[i, j]) * np.float32(b[j, d])
                    out[i, d] += np.float32(np.float16(c[i, j + 16])) * np.float32(b[j, d])

    with pytest.raises(ps.IllegalSchedule, match="that the summation does not write"):
        ps.trace(feedback, "f32[16,32]", "f16[16,16]", "f32[16,16]").schedule().tensorize("i", ["d"], "j")


def test_a_float32_weight_goes_in_pieces_that_keep_an_infinity():
    def weighted(w, v, out):
        cells = np.empty((3, 20), "f")
        for i in range(3):
            for j0 in range(20):
                cells[i, j0] = w[i, j0]
            for d in range(8):
                for j in range(20):
                    out[i, d] += cells[i, j] * np.float32(v[j, d])

    w, v = np.random.default_rng(0).uniform(1, 2, (3, 20)).astype("f"), abs(integers(bfloat16, 20, 8))
    w[:, 0], w[2, 1], v[0, 0], v[2, 1] = (1, -0.5, 0), np.inf, np.inf, 0
    schedule = ps.trace(weighted, w, v, "f32[3,8]").schedule().tensorize("i", ["j0", "d"], "j")
    schedule.stage("cells", scope="register").compile("sim")(w, v, out := np.zeros((3, 8), "f"))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(out, (exact(w)[:, :, None] * exact(v)).sum(axis=1), rtol=2**-16)
    assert out[:2, 0].tolist() == [np.inf, -np.inf]


def test_persistent_blocks_share_out_their_registers():
    a, b = integers(np.float16, 300, 136), integers(np.float16, 136, 72)
    options = {"tile": (128, 64), "device": HOPPER, "instruction": "wgmma", "stages": 2, "blocks": 1}
    module = tensorized(matmul, a, b, "f32[300,72]", **options).compile("sim")
    check_product(module, a, b)
    assert module.kernels[0].grid == (1, 3, 1)
    # With fewer at the launch, the groups would wait for ever.
    assert resources(compile_source(module.source, 90), module.kernels[0].name).registers == 168
    greedy = module.source.replace("claim_registers<232>", "claim_registers<240>")
    with pytest.raises(ps.SimulationError, match="registers that no warp gives up"):
        check_product(Module(replace(module.executable, source=greedy), "cpu"), a, b)


def test_the_producer_joins_the_barriers_of_other_work():
    def biased(A, B, bias, C):
        for i in range(70):
            for j in range(136):
                C[i, j] = bias[j]
                for k in range(72):
                    C[i, j] += A[i, k] * B[k, j]

    a, b, bias = integers(np.float16, 70, 72), integers(np.float16, 72, 136), integers(np.float32, 136)
    options = {"tile": (128, 64), "device": HOPPER, "instruction": "wgmma", "blocks": 2}
    schedule = tensorized(biased, a, b, bias, "f32[70,136]", **options).stage("bias", scope="shared", at="j.tile")
    schedule.compile("sim")(a, b, bias, c := np.full((70, 136), np.nan, np.float32))
    np.testing.assert_array_equal(c, exact(a) @ exact(b) + bias)


def gated(x, first, second):
    return np.maximum(x @ first, 0) * (x @ second)


def unequal(x, first, second):
    return x @ first - x[:, :64] @ second[:64]


@pytest.mark.parametrize(("function", "instruction"), [(gated, "mma"), (gated, "wgmma"), (unequal, "wgmma")])
def test_products_side_by_side_are_one_kernel(function, instruction):
    x, first, second = integers(bfloat16, 20, 72), integers(bfloat16, 72, 8), integers(bfloat16, 73, 8)[1:].copy()
    module = ps.trace(function, x, first, second).auto("sim", HOPPER, tensor_cores=instruction).compile("sim")
    np.testing.assert_array_equal(module(x, first, second), function(exact(x), exact(first), exact(second)))
    assert len(module.kernels) == 1 and module.source.count(f"ps::{instruction}_bf16") == 2
    assert function is unequal or module.traffic(x, first, second).bytes_by_array["x"] == x.nbytes


def attention(q, k, v):
    s = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    s = np.where(np.arange(k.shape[-2]) < np.arange(q.shape[-2])[:, None] + 200, s, -np.inf)
    e = np.exp(s - s.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True) @ v


@pytest.mark.parametrize(("dtype", "rows", "instruction"), [(np.float16, 3, "mma"), (bfloat16, 140, "wgmma")])
def test_auto_chains_three_lines_of_numpy(dtype, rows, instruction):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((length, 128)).astype(dtype) for length in (rows, 301, 301))
    device = replace(HOPPER, multiprocessors=1, tensor_cores=instruction)
    module = ps.trace(attention, q, k, v).auto("sim", device).compile("sim")
    assert f"ps::{instruction}_" in module.source and "ps::rough_exp(" in module.source
    tolerance = 2e-3 if dtype == np.float16 else 1e-5
    np.testing.assert_allclose(module(q, k, v), attention(exact(q), exact(k), exact(v)), atol=tolerance)


def test_halves_that_a_product_leaves_reach_a_chain_by_tensor_copies():
    def projected(x, w):
        packed = x @ w
        return attention(*(part.reshape(-1, 3, 64).swapaxes(0, 1) for part in np.split(packed, 3, axis=1)))

    schedule = ps.trace(projected, "f16[4096,64]", "f16[64,576]").auto("sim", replace(HOPPER, multiprocessors=8))
    assert [step.options["instruction"] for step in schedule.steps if step.name == "tensorize"] == ["wgmma"] * 2
    assert not any("for each pair" in note for note in schedule.notes)


def test_a_ragged_chain_neither_spills_nor_is_serialised():
    schedule = ps.trace(attention, *["f16[4001,128]"] * 3).auto("sim", replace(HOPPER, multiprocessors=8))
    module = schedule.compile("sim")
    compiled = compile_source(module.source, 90)
    assert "m64n128k16" in compiled.ptx and "Performance Loss" not in compiled.log
    assert resources(compiled, module.kernels[-1].name).local_bytes == 0


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_half_divided_by_a_constant_keeps_its_bits(dtype):
    def divided(x):
        return x / dtype(11.3125), x / dtype(-6), x / dtype(0), x / dtype(6e-7)

    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    module = ps.trace(divided, x).auto("sim").compile("sim")
    assert "0.088" in module.source
    with np.errstate(all="ignore"):
        for found, expected in zip(module(x), divided(x), strict=True):
            np.testing.assert_array_equal(exact(found), exact(expected))
