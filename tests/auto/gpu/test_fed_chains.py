"""A product that feeds folds on the ordinary cores is never stored, whatever its sizes and its elementwise work."""

import numpy as np
import pytest

import polysched as ps
from benchmarks import chain_programs as programs

H100 = ps.Device(architecture=90, multiprocessors=132)
# Few blocks fill it, so small problems get large tiles.
SMALL = ps.Device(multiprocessors=2, tensor_cores="none")


def normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def check(function, found, arguments):
    expected = function(*(x.astype(np.float64) for x in arguments))
    np.testing.assert_allclose(found, expected, 0, 200 * np.finfo(arguments[0].dtype).eps * np.abs(expected).max())


def grouped(q, k, v):
    return programs.softmax(np.einsum("hgnd,htd->hgnt", q, k)) @ v[:, None]


def nearest_image(a, b):
    return ((a[:, None] - b[None]) ** 2).sum(axis=(2, 3)).argmin(axis=1)


def kernel_sum(x, y, weights):
    return np.exp(-((x[:, None] - y[None]) ** 2).sum(axis=2) / 16) @ weights


def column_maxima(a, b):
    return (a @ b).max(axis=0)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (programs.attention_bias, normal((67, 20), (131, 20), (131, 36), (67, 131))),
        (programs.attention_sigmoid, normal((2, 33, 9), (2, 70, 9), (2, 70, 9), dtype=np.float64)),
        (grouped, normal((2, 3, 2, 16), (2, 75, 16), (2, 75, 16))),
        (nearest_image, normal((41, 3, 5), (300, 3, 5))),
        (kernel_sum, normal((50, 20), (290, 20), (290, 3))),
        (column_maxima, normal((301, 16), (16, 70))),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_kernel_stores_nothing(function, arguments):
    traffic = ps.jit(function, target="sim", device=SMALL).module(*arguments).traffic(*arguments)
    check(function, traffic.result, arguments)
    assert (traffic.launches, traffic.temporary_bytes) == (1, 0)


def test_a_few_queries_read_a_long_cache_once_in_chunks():
    _, k, v = arguments = normal((1, 1, 3, 16), (1, 1, 20001, 16), (1, 1, 20001, 16))
    traffic = ps.jit(programs.gqa_decode, target="sim", device=H100).module(*arguments).traffic(*arguments)
    check(programs.gqa_decode, traffic.result, arguments)
    assert (traffic.launches, traffic.bytes_by_array["k"], traffic.bytes_by_array["v"]) == (2, k.nbytes, v.nbytes)


def test_full_size_attention_has_no_spills_and_its_tile_no_bank_conflicts():
    pytest.importorskip("cuda.bindings.nvrtc")
    schedule = ps.trace(programs.attention, "f32[M,128]", "f32[N,128]", "f32[N,128]").auto(device=H100)
    assert [kernel.spill_bytes for kernel in schedule.compile(target="cuda").resources()] == [0]
    arguments = normal((64, 128), (128, 128), (128, 128))
    traffic = schedule.compile(target="sim").traffic(*arguments)
    check(programs.attention, traffic.result, arguments)
    assert traffic.bank_conflicts == 0 and set(traffic.load_widths) == {16}


def test_halves_over_a_triangle_stay_on_chip_without_the_tensor_cores():
    def causal(q, k, v, out):
        for i in range(len(q)):
            out[i] = programs.softmax(k[: i + 1] @ q[i]) @ v[: i + 1]

    schedule = ps.trace(causal, *["f16[32768,64]"] * 4).auto(device=H100)
    assert schedule.estimate().temporary_bytes < 32768**2 // 50
    assert any("needs the same terms" in note for note in schedule.notes)


@pytest.mark.parametrize(("dtype", "scale"), [("f16", np.float32(8)), ("f16", np.sqrt(64)), ("f32", np.sqrt(64))])
def test_weights_that_are_wider_than_the_operands_stay_on_chip(dtype, scale):
    def mixed(q, k, v):
        return programs.softmax(q @ k.T / scale) @ v

    assert ps.trace(mixed, *[f"{dtype}[32768,64]"] * 3).auto(device=H100).estimate().temporary_bytes == 0


def test_cells_of_float64_fit_the_registers_beside_the_tensor_cores():
    def partition(q, k):
        s = q @ k.T / np.sqrt(64)
        return np.exp(s - s.max(axis=1, keepdims=True)).sum(axis=1)

    schedule = ps.trace(partition, *["f16[32768,64]"] * 2).auto(device=H100)
    assert schedule.estimate().temporary_bytes < 10**7 and "tensorize" in [step.name for step in schedule.steps]


def perceptron(x, up, down):
    return np.maximum(x @ up, 0) @ down


@pytest.mark.parametrize(
    ("shapes", "options", "reason"),
    [
        (("4096,1024", "1024,4096", "4096,1024"), {}, "separate kernels are estimated to be faster"),
        (("4096,64", "64,4096", "4096,D"), {}, "nothing bounds the results in a row"),
        (("4096,64", "64,4096", "4096,64"), {"reassociate": False}, "would reorder the terms"),
    ],
)
def test_a_stored_product_has_its_reason(shapes, options, reason):
    schedule = ps.trace(perceptron, *(f"f32[{shape}]" for shape in shapes)).auto(device=H100, **options)
    assert any(reason in note for note in schedule.notes)
