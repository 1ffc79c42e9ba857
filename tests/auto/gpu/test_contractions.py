"""However a contraction is written, `auto` gives it register tiles, panels and a pipeline, and NumPy's result."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import polysched as ps
from polysched.model.numerics import Numerics

# So few multiprocessors that small products get large tiles, and no split.
SMALL_DEVICE = ps.Device(multiprocessors=1)


def numbers(*shapes, dtype=np.float32):
    """Small integers, whose sums are exact in any order."""
    random = np.random.default_rng(0)
    return [random.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def names(schedule):
    return [step.name for step in schedule.steps]


def counted(schedule, function, arguments):
    """Run on the simulator, which checks bounds and races, and compare with the function itself."""
    ours, theirs = ([x.copy() for x in arguments] for _ in range(2))
    traffic = schedule.compile(target="sim").traffic(*ours)
    for found, expected in zip([traffic.result, *ours], [function(*theirs), *theirs], strict=True):
        np.testing.assert_array_equal(found, expected)
    return traffic


def product(a, b):
    return a @ b


def transposed(a, b):
    return np.tensordot(a, b, (0, 1))


def min_plus(a, b):
    return (a[:, :, None] + b[None]).min(axis=1)


def distances(a, b):
    return np.sqrt(((a[:, None] - b[None]) ** 2).sum(-1))


def linear_relu(x, w, bias):
    return np.maximum(np.abs(x) @ w.T + bias, 0)


def convolution(x, w):
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    return np.einsum("nchwrs,kcrs->nkhw", sliding_window_view(padded, (3, 3), axis=(2, 3)), w)


def channels_last(x, w):
    return np.einsum("nhwcrs,rsck->nhwk", sliding_window_view(x, (3, 3), axis=(1, 2)), w)


def scaled(A, B, C):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            C[i, j] *= 2
        for k in range(A.shape[1]):
            for j in range(C.shape[1]):
                C[i, j] += 3 * A[i, k] * B[k, j]


def lower_half(A, C):
    for i in range(C.shape[0]):
        for j in range(i + 1):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * A[j, k]


def triangles(A, B, C):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            C[i, j] = 1
            for k in range(j, i + 1):
                C[i, j] += (A[i, k] + 1) * (B[k, j] + 1)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (product, [(250, 21), (21, 255)]),
        (product, [(3, 20, 24), (3, 24, 36)]),
        (product, [(5, 7, 24), (24, 36)]),
        (product, [(2050, 20), (20, 5)]),
        (transposed, [(40, 36), (60, 40)]),
        (min_plus, [(33, 19), (19, 70)]),
        (distances, [(50, 40), (30, 40)]),
        (linear_relu, [(40, 48), (72, 48), (72,)]),
        (convolution, [(2, 3, 6, 7), (20, 3, 3, 3)]),
        (channels_last, [(2, 7, 6, 8), (3, 3, 8, 16)]),
        (scaled, [(30, 35), (35, 41), (30, 41)]),
        (lower_half, [(70, 33), (70, 70)]),
        (triangles, [(70, 70), (70, 70), (70, 70)]),
    ],
)
def test_a_contraction_is_one_pipelined_kernel_that_stores_nothing_between(function, shapes):
    arguments = numbers(*shapes)
    schedule = ps.trace(function, *arguments).auto(device=SMALL_DEVICE)
    assert names(schedule)[-2:] == ["pack", "pipeline"] and not schedule.notes
    traffic = counted(schedule, function, arguments)
    assert (traffic.launches, traffic.temporary_bytes) == (1, 0)


@pytest.mark.parametrize("dtype", [np.float64, np.int8, np.bool_, ml_dtypes.bfloat16])
def test_every_width_of_element(dtype):
    def max_min(a, b):
        return np.minimum(a[:, None], b[None]).max(axis=2)

    arguments = numbers((64, 48), (40, 48), dtype=dtype)
    schedule = ps.trace(max_min, *arguments).auto(device=SMALL_DEVICE)
    assert "pack" in names(schedule)
    counted(schedule, max_min, arguments)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "has_tiles"),
    [(2000, 4096, 4, True), (256, 256, 4, False), (1_000_000, 3, 16, True), (1, 4096, 4096, False)],
)
def test_a_thin_product_gets_tiles_where_they_repay_their_padding(rows, depth, columns, has_tiles):
    schedule = ps.trace(product, f"f32[{rows},{depth}]", f"f32[{depth},{columns}]").auto(device=ps.Device(90, 132))
    assert ("map_warps" in names(schedule)) == has_tiles


@pytest.mark.parametrize("shapes", [[(301, 2), (2, 67)], [(301, 3), (3, 2)], [(2, 1001), (1001, 99)]])
def test_thin_tiles_are_mostly_padding_and_still_right(shapes):
    arguments = numbers(*shapes)
    counted(ps.trace(product, *arguments).auto(device=SMALL_DEVICE), product, arguments)


def test_one_module_serves_all_sizes():
    schedule = ps.trace(product, "f32[M,K]", "f32[K,N]").auto()
    assert "pipeline" in names(schedule)
    for m, k, n in (129, 17, 3), (2, 8, 130), (1, 1, 1), (5, 0, 4), (0, 3, 2), (3, 24, 5):
        counted(schedule, product, numbers((m, k), (k, n)))


def test_a_long_depth_is_split_and_the_epilogue_joins_the_fold():
    arguments = numbers((16, 2001), (24, 2001), (24,))
    program = ps.trace(linear_relu, *arguments)
    schedule = program.auto()
    assert {"split_reduction", "pipeline"} <= set(names(schedule))
    assert counted(schedule, linear_relu, arguments).launches == 2
    assert "split_reduction" not in names(program.auto(reassociate=False))


def test_two_products_of_one_shape_share_a_kernel():
    def both(a, b, c, d):
        return a @ b - c @ d

    arguments = numbers((40, 20), (20, 50), (40, 33), (33, 50))
    schedule = ps.trace(both, *arguments).auto()
    assert names(schedule).count("pipeline") == 2
    assert counted(schedule, both, arguments).launches == 1


def test_a_product_in_a_time_loop_keeps_its_tiles():
    def power(A, B):
        for _ in range(3):
            B[:] = A @ B - 1

    arguments = numbers((40, 40), (40, 40))
    schedule = ps.trace(power, "f32[N,N]", "f32[N,N]")._auto("sim", None, Numerics(), {"N": 1024})
    assert "pipeline" in names(schedule)
    traffic = counted(schedule, power, arguments)
    assert traffic.launches == 6 and traffic.temporary_bytes < 2 * arguments[1].nbytes


def test_the_padding_of_a_gathered_operand_reports_no_fault():
    def gathered(a, rows, b):
        return a[rows - 100] @ b

    a, b = numbers((9, 20), (20, 18))
    arguments = [a, np.arange(21) % 9 + 100, b]
    schedule = ps.trace(gathered, *arguments).auto()
    assert "pack" in names(schedule)
    counted(schedule, gathered, arguments)
    with pytest.raises(ps.DataError):
        schedule.compile(target="sim")(a, arguments[1] + 1, b)


def test_a_costly_producer_is_not_repeated_for_each_tile():
    def costly(a, b):
        return np.tanh(np.exp(a * a + 1) - a) @ b

    def launches(columns):
        return len(ps.trace(costly, "f32[4096,64]", f"f32[64,{columns}]").auto().compile(target="cuda").kernels)

    assert (launches(128), launches(8192)) == (1, 2)


def test_a_sum_in_which_one_operand_has_every_axis_is_no_contraction():
    def weighted(x, w):
        return np.einsum("ijk,k->ij", x, w)

    assert "pack" not in names(ps.trace(weighted, "f32[128,128,64]", "f32[64]").auto())


@pytest.mark.parametrize(
    ("optimize", "between"), [(True, (40, 9)), (["einsum_path", (0, 1), (0, 1)], (50, 30)), (False, None)]
)
def test_an_einsum_of_three_takes_the_cheapest_order_or_the_one_asked_for(optimize, between):
    def three(a, b, c):
        return np.einsum("ij,jk,kl->il", a, b, c, optimize=optimize)

    arguments = numbers((50, 40), (40, 30), (30, 9))
    traffic = counted(ps.trace(three, *arguments).auto(reassociate=False), three, arguments)
    assert traffic.temporary_bytes == pytest.approx(4 * np.prod(between) if between else 0, abs=255)


def test_an_einsum_path_that_does_not_fit_is_refused():
    def three(a):
        return np.einsum("ij,jk,kl->il", a, a, a, optimize=["einsum_path", (0, 5), (0, 1)])

    with pytest.raises(ps.ArgumentError, match="does not fit its operands"):
        ps.trace(three, "f32[4,4]")
