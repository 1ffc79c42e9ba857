"""Reductions and scans under `auto`: NumPy's values, however the shapes share them out."""

import numpy as np
import pytest

import polysched as ps
from tests.support.reductions import SMALL_DEVICE, agree, values

# Many short rows, rows of a warp, ragged and aligned rows of a block, a few long rows, and tall thin columns.
SHAPES = [(700, 3), (67, 20), (9, 1001), (5, 2048), (2, 40_003), (9000, 5), (300, 256)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("axis", [0, 1, None])
def test_sums_and_extremes_over_any_axis(shape, axis):
    def statistics(x):
        return x.sum(axis), x.max(axis, keepdims=True), x.argmin(axis)

    agree(statistics, values(*shape))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("axis", [0, 1, None])
def test_scans_over_any_axis(shape, axis):
    agree(lambda x: np.cumsum(x, axis), values(*shape, dtype="i4"))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f8"])
def test_each_operator_in_each_dtype(dtype):
    def everything(x):
        signs = np.where(x > 0, 1, -1).astype(x.dtype)
        return x.sum(1), signs.prod(1), x.min(1), x.any(1), x.all(1), x.mean(1), x.std(1), x.argmax(1)

    agree(everything, values(6, 300, dtype=dtype))
    agree(lambda x: (np.maximum.accumulate(x, 1), np.cumsum(x, 1, dtype="f8")), values(6, 300, dtype=dtype))


@pytest.mark.parametrize("axes", [(0, 2, 3), (2, 3), (0, 1), (1,), (1, 3), None])
@pytest.mark.parametrize("order", "CF")
def test_several_axes_at_once(axes, order):
    def normalised(x):
        return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)

    x = np.asarray(values(5, 6, 7, 8), order=order)
    agree(normalised, x)
    if order == "C":
        agree(normalised, x, specs=["f32[A,B,C,D]"])


@pytest.mark.parametrize("length", [1, 33, 1024, 1025, 8192, 8193])
def test_one_symbolic_schedule_serves_every_length(length, softmax_module):
    x = values(3, length)
    counted = softmax_module.traffic(x)
    np.testing.assert_allclose(counted.result, softmax(x.astype("f8")), rtol=1e-5)
    assert (counted.launches, counted.global_bytes) == (1, (2 if length <= 8192 else 3) * x.nbytes)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def softmax_module():
    return ps.trace(softmax, "f32[M,N]").auto().compile(target="sim")


def test_jit_bounds_a_length_that_has_changed_and_compiles_again_past_the_bound():
    compiled = ps.jit(softmax, target="sim")
    for length in 100, 3000, 4096, 3004, 5001:
        x = values(3, length)
        counted = compiled.module(x).traffic(x)
        np.testing.assert_allclose(counted.result, softmax(x.astype("f8")), rtol=1e-5)
        assert (counted.global_bytes, set(counted.load_widths)) == (2 * x.nbytes, {4 if length % 4 else 16})
    assert compiled.module(values(3, 3000)) is compiled.module(values(3, 4088))
    assert compiled.module(values(3, 3000)) is not compiled.module(values(3, 4100))


@pytest.mark.parametrize("shape", [(3, 70), (2, 40_000)])
def test_nan_ties_and_infinities(shape):
    x = np.round(values(*shape))
    x[0, [5, 66]], x[1, -1] = np.nan, np.inf
    agree(lambda x: (x.max(1), x.min(1), x.argmax(1), x.argmin(1), x.sum(1), np.cumsum(x, 1)), x)


def test_empty_input():
    def totals(x):
        return x.sum(0), x.prod(1), x.sum(), x.any(1), x.all(), np.cumsum(x, 1), x.max(1, initial=-7)

    symbolic = ps.trace(totals, "f32[M,N]").auto("sim")
    for schedule in None, symbolic:
        for shape in (0, 5), (5, 0), (0, 0), (1, 1):
            agree(totals, values(*shape), schedule=schedule)


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_a_long_float32_sum_is_as_accurate_as_numpys(target):
    x = np.full(1 << 26, 0.1, np.float32)
    exact, total = float(x[0]) * x.size, ps.trace(np.sum, x).auto(target).compile("cpu")(x)
    assert abs(total - exact) <= max(8 * abs(x.sum() - exact), 2e-6 * exact)


def test_without_reassociation_a_sum_has_the_bits_of_the_loop():
    x = values(3, 500) * np.float32(1e3) ** values(3, 500, seed=1)

    def totals(x):
        sums = np.zeros(len(x), x.dtype)
        for i, j in np.ndindex(x.shape):
            sums[i] += x[i, j]
        return sums, x.max(1)

    result = ps.jit(totals, target="sim", reassociate=False)(x)
    assert (result[0].tolist(), result[1].tolist()) == (np.cumsum(x, 1)[:, -1].tolist(), x.max(1).tolist())
    assert ps.jit(totals, target="sim")(x)[0].tolist() != result[0].tolist()


def row_softmax(x, y):
    for i in range(x.shape[0]):
        top = x[i, 0]
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        total = 0.0
        for j in range(x.shape[1]):
            y[i, j] = np.exp(x[i, j] - top)
            total += y[i, j]
        for j in range(x.shape[1]):
            y[i, j] /= total


def positive_part(x, y):
    total = 0.0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            if x[i, j] > 0:
                total -= x[i, j] * y[i, j]
    return total


def smallest(x, y):
    for j in range(x.shape[1]):
        for i in range(x.shape[0]):
            if x[i, j] < y[0, j]:
                y[0, j] = x[i, j]


def running(x, y):
    for i in range(x.shape[0]):
        total = 1.0
        for j in range(x.shape[1]):
            total += x[i, j]
            y[i, j] = total * 2


def recurrence(x, y):
    for i in range(x.shape[0]):
        for j in range(x.shape[1] - 2, -1, -1):
            y[i, j] = y[i, j + 1] + x[i, j]


def triangle(x, y):
    for i in range(x.shape[0]):
        for j in range(i, x.shape[1]):
            y[i, 0] += x[i, j]


@pytest.mark.parametrize("function", [row_softmax, positive_part, smallest, running, recurrence, triangle])
def test_the_same_patterns_written_as_loops(function):
    x = values(40, 200)
    x[3, 7] = np.nan if function is smallest else x[3, 7]
    for specs in None, ["f32[M,N]"] * 2:
        schedule, _ = agree(function, x, values(40, 200, seed=1), specs=specs)
        assert "map_rows" in [step.name for step in schedule.steps]


def test_a_reduction_inside_a_time_loop():
    def power_iteration(a, v):
        for _ in range(3):
            w = a @ v
            v[:] = w / np.sqrt((w * w).sum())

    schedule, counted = agree(power_iteration, values(1100, 1100), values(1100))
    assert [step.name for step in schedule.steps].count("map_rows") == 2
    assert counted.launches <= 3 * 2 + 2


@pytest.mark.parametrize("device", [None, SMALL_DEVICE])
@pytest.mark.parametrize("shape", [(100, 64), (70, 1001), (33, 2048), (4000, 3)])
def test_matrix_vector_products_along_both_axes(shape, device):
    a, x, y = values(*shape), values(shape[1]), values(shape[0])
    agree(lambda a, x: (a @ x) @ a, a, x, device=device)
    agree(lambda a, x, y: (y @ a, a @ x, a.sum(), a.max(0)), a, x, y, device=device)


def layer_norm(x, gain, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


@pytest.mark.parametrize(
    ("function", "shapes", "launches", "passes"),
    [
        (softmax, [(64, 4096)], 1, 2),
        (softmax, [(5, 7, 20_000)], 1, 2),
        (layer_norm, [(128, 2048), (2048,), (2048,)], 1, 2),
        (lambda x: softmax(x.T).T, [(300, 64)], 1, 2),
        (lambda x: x.sum(0), [(4096, 256)], 2, 1),
        (lambda x: (x.min(), x.max(), (x * x).sum()), [(300_001,)], 2, 1),
        (lambda a, x: (a @ x) @ a, [(256, 1024), (1024,)], 2, 1),
        (lambda x: np.cumsum(x * x, 1) + 1, [(64, 3000)], 1, 2),
    ],
)
def test_each_input_is_read_once_and_each_result_written_once(function, shapes, launches, passes):
    arrays = [values(*shape, seed=n) for n, shape in enumerate(shapes)]
    _, counted = agree(function, *arrays, device=SMALL_DEVICE)
    uncached = counted.bytes_by_array.keys() - {"gain", "bias"}
    assert sum(counted.bytes_by_array[name] for name in uncached) <= 1.1 * passes * arrays[0].nbytes
    assert (counted.launches, counted.bank_conflicts) == (launches, 0)
    assert sum(counted.transactions_by_array[name] for name in uncached) * 32 <= 1.15 * passes * arrays[0].nbytes


@pytest.mark.parametrize(("dtype", "length"), [("f2", 1001), ("f2", 1003), ("f4", 777), ("f4", 4002)])
def test_ragged_rows_are_moved_in_aligned_vectors(dtype, length):
    x = values(19, length, dtype=dtype)
    for function in softmax, lambda x: np.cumsum(x, 1, dtype="f4").astype(x.dtype):
        _, counted = agree(function, x)
        assert counted.global_bytes == 2 * x.nbytes
    _, counted = agree(softmax, x)
    assert 16 * counted.load_widths[16] > 0.95 * x.nbytes


def test_interleaved_rows_are_read_in_whole_sectors():
    x = values(6, 3000, 5)
    _, counted = agree(lambda x: x.max(1), x, device=SMALL_DEVICE)
    assert counted.transactions * 32 < 1.5 * x.nbytes


def test_explain_says_why_kernels_are_apart():
    schedule, counted = agree(lambda x: x / np.abs(x).sum(), values(300_000))
    assert counted.launches == 3
    told = " ".join(str(schedule.explain()).split())
    assert "S2 cannot join the reduction in S1, since the reduction takes many blocks" in told


def test_fusion_forms_no_cycle():
    def through_a_transpose(x):
        top = x.max(1, keepdims=True)
        return x * top + (x - top).sum(0)[:, None]

    schedule, _ = agree(through_a_transpose, values(200, 200))
    assert not any("stays serial" in note for note in schedule.notes)


def test_a_held_row_may_also_be_read_by_data_or_at_one_place():
    def loss(x, target):
        top = x.max(1)
        return np.log(np.exp(x - top[:, None]).sum(1)) + top - x[np.arange(len(target)), target]

    def relative(x):
        for i in range(x.shape[0]):
            total = x[i, 0] + x[i].sum()
            x[i] /= total * total + 1

    x = values(37, 1003)
    assert agree(loss, x, np.arange(37))[1].global_bytes < 1.02 * x.nbytes
    agree(relative, x)


def first_largest(x, at):
    for i in range(x.shape[0]):
        best = x[i, 0]
        for j in range(1, x.shape[1]):
            if x[i, j] > best:
                best = x[i, j]
                at[i] = j


def last_nearest(x, at):
    for i in range(x.shape[0]):
        least = 0.5
        for j in range(x.shape[1] - 1, -1, -1):
            distance = abs(x[i, j] * 2 - 1)
            if least >= distance:
                at[i] = 3 * j + i
                least = distance


@pytest.mark.parametrize("function", [first_largest, last_nearest])
@pytest.mark.parametrize("length", [90, 40_000])
def test_a_search_written_as_a_loop(function, length):
    x = np.round(values(5, length) * 2) / 2
    x[0, 0], x[1, 7], x[2], x[3, 0] = np.nan, np.nan, 9, x[3].max()
    schedule, _ = agree(function, x, np.full(5, -7))
    assert {"locate", "map_rows"} <= {step.name for step in schedule.steps}
    assert not any("One thread" in note or "serial" in note for note in schedule.notes)


def test_what_argmax_compares_is_computed_once():
    schedule, _ = agree(lambda x, y: (x * y + x).argmax(), values(100_000), values(100_000, seed=1))
    assert sum(" y[" in line for line in repr(schedule).splitlines()) == 1


def running_peak(x):
    peaks, peak = np.empty_like(x), x[0]
    for i in range(len(x)):
        peak = max(peak, x[i])
        peaks[i] = peak
    return peaks


def extremes_after_a_nan(x):
    low = high = x[0]
    for i in range(1, len(x)):
        high = max(x[i], high)
    for i in range(len(x) - 1, 0, -1):
        low = min(x[i], low)
    return low, high


@pytest.mark.parametrize("function", [running_peak, extremes_after_a_nan])
@pytest.mark.parametrize("length", [301, 40_003])
def test_pythons_max_treats_a_nan_by_the_side_it_is_on(function, length):
    schedule = None
    for nans in [], [0], [1], [length - 1], [4, 128, length // 2]:
        x = values(length)
        x[nans] = np.nan
        schedule, _ = agree(function, x, schedule=schedule)
    assert not any("One thread" in note for note in schedule.notes)


@pytest.mark.parametrize(("shape", "axis"), [((100_003,), 0), ((3000, 64), 0)])
def test_every_pass_of_a_scan_in_chunks_is_coalesced(shape, axis):
    x = values(*shape, dtype="i8")
    schedule, counted = agree(lambda x: np.cumsum(x, axis), x)
    assert counted.launches in (3, 5)  # The scan of the chunks' totals may be in chunks too.
    assert 32 * counted.transactions_by_array["x"] < 2.1 * x.nbytes
    assert not any("One thread" in note for note in schedule.notes)


def test_a_mean_from_another_kernel_is_loaded_once_a_thread():
    x = values(9, 2, 113, 113)
    assert agree(lambda x: x.var((0, 2, 3)), x)[1].global_bytes < 2.2 * x.nbytes


def test_with_no_example_any_number_of_rows_is_served():
    def blend(x, w):
        return (x * w).sum(0)

    agree(blend, values(5, 3, 7), values(5, 3, 7, seed=1), specs=["f32[5,M,N]"] * 2)


def test_a_residual_stays_in_its_time_loop_and_is_shared_among_blocks():
    def relax(u, residuals):
        for t in range(len(residuals)):
            new = 0.5 * (u[:-2] + u[2:])
            residuals[t] = np.abs(new - u[1:-1]).max()
            u[1:-1] = new

    u = values(400_003)
    schedule, counted = agree(relax, u, values(3))
    assert counted.temporary_bytes < 1.1 * u.nbytes
    kernels = schedule.compile("sim").kernels
    assert sum(kernel.grid[0] > 32 for kernel in kernels) >= 2
    assert min(kernel.block[0] for kernel in kernels) > 1


def test_rows_of_any_length_with_a_sum_across_them():
    def gradient(x):
        centred = np.tanh(2 * x) - x.mean(1, keepdims=True)
        scaled = centred / (centred * centred).sum(1, keepdims=True)
        return scaled, scaled.sum(0)

    agree(gradient, values(5, 8200), specs=["f32[M,N]"])


def test_a_sum_over_three_axes_keeps_its_loops():
    def regrouped(a, b):
        v = (a.sum(2, keepdims=True) * b.reshape(33, 2, 32) + a).reshape(32, 33, 2)
        return v + v.sum()

    schedule, counted = agree(regrouped, values(33, 2, 32), values(32, 33, 2))
    assert "adopt" not in [step.name for step in schedule.steps]
    assert counted.launches <= 3
