"""Each of `auto`'s strategies, from NVRTC's code through PyCUDA, at sizes that no tile divides."""

import re

import ml_dtypes
import numpy as np
import pytest

import polysched as ps
from benchmarks import array_programs, chain_programs, product_programs, time_programs
from polysched.runtime.cuda.nvrtc import compile_source, resources
from polysched.runtime.targets import default_device
from tests.support.tensor_cores import exact, integers, matmul, tensorized

F16, BF16 = np.float16, ml_dtypes.bfloat16


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).uniform(0.5, 2, shape).astype(dtype)


def histogram(bins, keys):
    for key in range(len(keys)):
        bins[keys[key]] += 1


def keep_largest(y, keys):
    np.maximum.at(y, keys, np.arange(len(keys)).astype(F16) / 256)


def sweep_in_place(a, steps):
    for _ in range(steps):
        for i in range(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                a[i, j] = (a[i - 1, j] + a[i, j - 1] + a[i, j + 1] + a[i + 1, j]) / 4


def pair_distances(points):
    return np.sqrt(((points[:, None] - points[None]) ** 2).sum(-1))


def substitute(lower, x):
    for i in range(len(x)):
        for j in range(i):
            x[i] -= lower[i, j] * x[j] / 64
        x[i] /= lower[i, i]


def keys(count, below):
    return np.random.default_rng(count).integers(0, below, count, np.int32)


TABLE = keys(140 * 152, 9).reshape(140, 152)
# A function, its arguments, and a step or some PTX that shows the strategy to have been taken.
STRATEGIES = {
    "merged axes": (lambda x, b: np.tanh(x + b), [floats(7, 13, 101, dtype=F16), floats(101, dtype=F16)], "flatten"),
    "gather": (lambda x, at: x[at] * 2, [floats(301), keys(1003, 301)], "atom."),
    "transposed tiles": (array_programs.transpose_add, [floats(131, 197), floats(197, 131)], "st.shared"),
    "a row in a warp": (array_programs.softmax, [floats(37, 101)], "shfl."),
    "a row in a block": (array_programs.layer_norm, [floats(5, 4099), floats(4099), floats(4099)], "bar.sync"),
    "columns": (array_programs.column_sum, [floats(8209, 67)], "split_reduction"),
    "one long sum": (array_programs.squared_distance, [floats(100_003), floats(100_003)[::-1]], "split_reduction"),
    "two products in one pass": (array_programs.atax, [floats(263, 1031), floats(1031)], "shfl."),
    "a search": (lambda x: x.argmax(1), [floats(19, 1237)], "shfl."),
    "a scan": (lambda x: np.cumsum(x, 1), [floats(3, 5003)], "shfl.sync.idx"),
    "a histogram": (histogram, [np.ones(17, np.int32), keys(40_009, 17)], "atom.shared"),
    "a weighted histogram": (lambda k, x: np.bincount(k, x, 17), [keys(2003, 17), floats(2003)], "fixed_point"),
    "a maximum at an index": (keep_largest, [floats(301, dtype=F16), keys(503, 301)], "atomic"),
    "short sums": (pair_distances, [floats(67, 3)], "write_out"),
    "overlapped tiles": (array_programs.harris, [floats(141, 263)], "overlap"),
    "time tiles": (time_programs.jacobi2d, [floats(139, 451), floats(139, 451)[::-1].copy(), 10], "tile_time"),
    "time tiles in a volume": (time_programs.heat3d, [floats(23, 79, 107), floats(23, 79, 107) + 1, 4], "tile_time"),
    "a wavefront": (time_programs.edit_distance, [keys(139, 4), keys(151, 4), TABLE], "skew"),
    "a wavefront in time": (sweep_in_place, [floats(67, 71), 3], "skew"),
    "pivots": (time_programs.floyd_by_slices, [floats(67, 67) ** 4], "snapshot"),
    "a substitution": (substitute, [floats(67, 67), floats(67)], "ld.global"),
    "register tiles": (product_programs.product, [floats(131, 67), floats(67, 139)], "pack"),
    "another semiring": (product_programs.min_plus, [floats(67, 37), floats(37, 71)], "pack"),
    "split terms": (product_programs.product, [floats(33, 4099), floats(4099, 35)], "split_reduction"),
    "a convolution": (product_programs.convolution, [floats(2, 5, 11, 13), floats(17, 5, 3, 3)], "pack"),
    "a product that feeds another": (chain_programs.attention, [floats(n, 20) for n in (37, 139, 139)], "fuse_folds"),
    "tensor cores": (product_programs.product, [floats(67, 136, dtype=F16), floats(136, 72, dtype=F16)], "tensorize"),
}  # fmt: skip


def ptx_of(module):
    return compile_source(module.source, default_device("cuda").architecture).ptx


def widened(value):
    return value.astype(np.float64) if isinstance(value, np.ndarray) and value.dtype.kind == "f" else np.copy(value)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_gives_numpys_answer(name, pycuda):
    function, arguments, sign = STRATEGIES[name]
    # A grid has to fill the device to get tiles in time.
    device = ps.Device(default_device("cuda").architecture, multiprocessors=1) if sign == "tile_time" else None
    schedule = ps.trace(function, *arguments).auto(device=device)
    module = schedule.compile(target="cuda")
    assert f"{sign}(" in str(schedule.steps) or sign in ptx_of(module)

    ours = [x.copy() if isinstance(x, np.ndarray) and x.flags.c_contiguous else x for x in arguments]
    theirs = [widened(x) for x in arguments]
    tolerance = 2e-3 if arguments[0].dtype == F16 else 2e-5
    for found, expected in zip([module(*ours), *ours], [function(*theirs), *theirs], strict=True):
        if expected is not None:
            np.testing.assert_allclose(found, expected, 0, tolerance * np.abs(expected).max())


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("instruction", "dtype", "tile", "signs"),
    [
        ("mma", F16, (32, 16), ["mma.sync", "ldmatrix", "cp.async.cg"]),
        ("mma", BF16, (64, 32), ["bf16.bf16"]),
        ("tf32", np.float32, (32, 32), ["tf32.tf32"]),
        ("wgmma", F16, (64, 64), ["wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier.try_wait"]),
        ("wgmma", BF16, (128, 192), ["m64n192k16"]),
    ],
)
def test_a_matrix_instruction_gives_exact_sums(instruction, dtype, tile, signs, order, pycuda):
    if instruction == "wgmma" and default_device("cuda").architecture != 90:
        pytest.skip("only sm_90 has wgmma")
    a, b, c = integers(dtype, 136, 328, order=order), integers(dtype, 328, 200, order=order), integers("f4", 136, 200)
    module = tensorized(matmul, a, b, c, tile=tile, instruction=instruction, stages=3).compile("cuda")
    assert all(sign in ptx_of(module) for sign in signs)
    expected = exact(c) + exact(a) @ exact(b)
    module(a, b, c)
    np.testing.assert_array_equal(c, expected)


def test_launches_with_tensor_maps_go_into_a_graph(gpuarray):
    def repeated(A, B, C):
        for _ in range(16):
            matmul(A, B, C)

    if default_device("cuda").architecture != 90:
        pytest.skip("only sm_90 has wgmma")
    a, b, c = integers(F16, 72, 64), integers(F16, 64, 24), integers("f4", 72, 24)
    module = tensorized(repeated, a, b, c, tile=(64, 64), instruction="wgmma").compile("cuda")
    arrays = [gpuarray.to_gpu(x) for x in (a, b, c)]
    for _ in range(3):
        module(*arrays)
    np.testing.assert_array_equal(arrays[2].get(), exact(c) + 48 * exact(a) @ exact(b))


def test_a_block_whose_size_is_known_only_at_the_call_may_be_the_largest(pycuda):
    """Unbounded, a thread would take more than the 64 registers that a block of 1024 leaves it."""

    def hungry(x, y):
        for i in range(x.shape[1]):
            held = [x[k, i] * y[k, i] for k in tuple(range(96))]
            total = sum(held)
            for k in tuple(range(96)):
                y[k, i] = held[k] / total

    module = ps.trace(hungry, "f32[96,N]", "f32[96,N]").schedule().bind({"i": "thread.x"}).compile("cuda")
    unbounded = compile_source(
        re.sub(r"__launch_bounds__\(.*?\)", "", module.source), module.executable.device.architecture
    )
    assert resources(unbounded, module.kernels[0].name).registers > 64 >= module.resources()[0].registers
    for count in 1024, 33:
        x, y = floats(96, count), floats(96, count) + 1
        expected = x * y / (x * y).sum(0)
        module(x, y)
        np.testing.assert_allclose(y, expected, 1e-5)
