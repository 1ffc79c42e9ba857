"""Slices, extents and loop bounds that come from data."""

import numpy as np
import pytest

import polysched as ps
from polysched.errors import DataError, Unsupported
from polysched.testing import interpret
from tests.support.tracing import agrees, assert_same, check, copied_arguments, sample, state_of

# Rows of lengths 2, 0, 4 and 1.
STARTS = np.array([0, 2, 2, 6, 7], np.int32)
COLUMNS = np.array([0, 4, 1, 2, 3, -1, 2])


def rows_by_slices(starts, columns, values, x):
    y = np.empty(len(starts) - 1, values.dtype)
    for i in range(len(y)):
        y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
    return y


def rows_by_loops(starts, columns, values, x):
    y = np.zeros(len(starts) - 1, values.dtype)
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]
    return y


def segments(starts, x):
    out, peaks, total = np.zeros_like(x), np.zeros(len(starts) - 1), 0
    for i in range(len(peaks)):
        part = slice(starts[i], starts[i + 1])
        if len(x[part]):
            peaks[i] = x[part].max()
            e = np.exp(x[part] - peaks[i])
            out[part] = e / e.sum()
        total += len(x[part])
    return out, peaks, total


def loops_over_segments(starts, x):
    out, last = np.zeros(len(starts) - 1), -1.0
    for i in range(len(out)):
        segment, total = x[starts[i] : starts[i + 1]], 0.0
        for n, value in enumerate(reversed(segment)):
            total = total / 2 + n * value
        for a, b in zip(segment, x[1:], strict=False):
            last = a * b
        out[i] = total + sum(segment) + np.cumsum(segment)[-2:].sum()
    return out, last


def peeled(starts, x):
    rises, some = np.zeros(len(starts) - 1), x[x > 0]
    for i in range(len(rises)):
        previous = None
        for value in x[starts[i] : starts[i + 1]]:
            if previous is not None:
                rises[i] += value > previous
            previous, some = value, x[:3] * value
    return rises, some


def test_a_sparse_product_by_slices_has_one_length_a_row_and_no_temporary_array():
    state = check(rows_by_slices, STARTS, COLUMNS, sample(7), sample(5))
    assert not [array for array in state.arrays.values() if array.role == "temporary" and array.shape]
    assert sum(name.startswith("count") for name in state.arrays) == 1
    check(rows_by_slices, np.zeros(3, int), COLUMNS[:0], sample(0), sample(0))


def test_a_sparse_product_by_loops():
    check(rows_by_loops, STARTS, COLUMNS, sample(7), sample(5))
    check(rows_by_loops, np.zeros(3, int), COLUMNS[:0], sample(0), sample(0))
    with pytest.raises(DataError, match="out of bounds for axis 0 of values"):
        arguments = STARTS + 1, np.append(COLUMNS, 0), sample(7), sample(5)
        interpret(state_of(rows_by_loops, *arguments), *arguments)


def ranges(k):
    total, count = 0, 1
    for i in range(k[0], k[1], k[2]):
        total = total * 3 % 1009 + i * i
        count += 2
    for n, i in enumerate(reversed(range(k[1], k[0], -2)), k[2]):
        total += n * i % 7
    return total, count, len(range(k[0], k[1]))


def test_ranges_with_any_limits_and_steps():
    state = state_of(ranges, "i64[3]")
    for k in (0, 5, 1), (-3, 8, 4), (8, -3, -3), (8, -3, 2), (4, 4, 1), (2**62, 2**62 + 3, 2):
        found = interpret(state, np.array(k))
        assert found == ranges(k)
    with pytest.raises(DataError, match="step of a range"):
        interpret(state, np.array([0, 5, 0]))


def test_a_time_loop_whose_length_comes_from_a_float():
    def function(u, dt):
        for _ in range(int(1 / dt)):
            u[1:-1] += dt * u.cumsum()[2:] * u.mean()

    for length in 2, 5:
        check(function, sample(length), 0.3)


def test_a_loop_that_changes_nothing_needs_no_exit():
    def function(x, k):
        for _ in range(k[0]):
            x = x.copy()
        return x

    check(function, sample(4), np.array([3]))


def sieve(flags):
    for i in range(2, 40):
        if flags[i]:
            flags[i * i :: i] = False
        for j in range(i * i, len(flags), i):
            flags[j] &= j % 7 > 0
    return np.flatnonzero(flags)


def test_bounds_and_steps_that_are_not_affine():
    assert check(sieve, np.ones(50, bool)).loops["i"]


def test_a_short_loop_is_unrolled_if_that_makes_its_bounds_affine():
    def doubling(x):
        width = 1
        for _ in range(3):
            x[width : 2 * width] += x[:width]
            width *= 2

    assert list(check(doubling, sample(8)).arrays) == ["x"]


def breadth_first(starts, columns):
    distance, frontier = np.full(len(starts) - 1, -1), np.array([0])
    distance[0] = 0
    while len(frontier):
        level = distance.max() + 1
        for node in frontier:
            neighbours = columns[starts[node] : starts[node + 1]] % len(distance)
            distance[neighbours[distance[neighbours] < 0]] = level
        frontier = np.flatnonzero(distance == level)
    return distance


def test_a_search_over_a_graph():
    check(breadth_first, STARTS, np.array([0, 2, 2, 3, 0, 2, 1]))


@pytest.mark.parametrize("function", [segments, loops_over_segments, peeled])
def test_ragged_segments(function):
    check(function, STARTS, sample(7, dtype=float))
    check(function, STARTS[::-1] - 2, sample(7, dtype=float))


def slices(x, k):
    a, b = k
    return x[:a] * 2, x[a:b], x[b:a:-2], x[a::3][1:], x[a - 1 : a + 2], x[:b][::-1], x[2:b].sum(), x[a:].size


def test_slices_clamp_and_count_from_the_end():
    x = sample(6)
    for state in check(slices, x, np.array([1, 4])), state_of(slices, "f32[N]", "i64[2]"):
        for a in -(2**63) + 1, -7, -2, 0, 3, 6, 2**63 - 3:
            for b in -9, -1, 0, 5, 8:
                agrees(state, slices, x, np.array([a, b]))
    agrees(state, slices, x[:0], np.array([1, 4]))


def shifts(a, k):
    a[k[0] : k[1]] += 1
    a[1 : k[1]] = a[: k[1] - 1]
    a[:, : k[0]] = a[: k[0], 0]
    return (
        a[: k[1], k[0] :].T @ a[: k[1], 0],
        np.concatenate([a[: k[0]], a[-k[0] :]]),
        np.roll(a[0], k[0]),
        a[k[0] :][0],
    )


def extents(x, k):
    n = min(k[0], len(x))
    made = np.zeros(n) + np.arange(n)
    return made, np.ones((x > 0).sum()), x[: x.argmax()], np.linspace(0, 1, n)


def test_writes_joins_and_new_arrays():
    check(shifts, sample(5, 4), np.array([2, 4]))
    check(extents, sample(6), np.array([4]))
    check(extents, sample(6), np.array([9]))


def test_a_window_that_data_places_is_no_larger_than_its_width():
    def window(image, at):
        return image[at[0] - 1 : at[0] + 2, at[1] - 1 : at[1] + 2].copy()

    state = check(window, sample(9, 8), np.array([4, 7]))
    assert [extent.constant for extent in state.arrays["out0"].shape] == [3, 3]


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x, k: x[: k[0]] + x[: k[1]], "broadcasting"),
        (lambda x, k: x[: k[1]] + np.ones(9), "broadcasting"),
        (lambda x, k: x[k[1] : k[0]].max(), "a maximum"),
        (lambda x, k: x[: k[0]][2], "out of bounds"),
        (lambda x, k: x[k[1] * 9 :][k], "out of bounds"),
        (lambda x, k: np.zeros(min(-k[0], len(x))), "an extent"),
    ],
)
def test_what_numpy_raises_for_is_a_fault_with_its_line(function, fault):
    x, k = sample(5), np.array([2, 3])
    with pytest.raises((ValueError, IndexError)):
        function(x, k)
    with pytest.raises(DataError, match=f"{fault}.* at test_data_sizes.py:{function.__code__.co_firstlineno}"):
        interpret(state_of(function, x, k), x, k)


def test_an_array_with_no_bound_is_refused():
    with pytest.raises(Unsupported, match="has no bound") as caught:
        state_of(lambda k: np.zeros(k[0]), np.array([2]))
    assert caught.value.line is not None


def first_terms(x, n):
    out = np.zeros(n - 1)
    for i in range(1, n):
        out[i - 1] = x[i] * n
    return out, x[:n] * n, n + 1, x[::n], np.tile(x, n)


@pytest.mark.parametrize("kind", [np.int64, np.int32, np.uint8])
def test_an_argument_that_is_an_integer_of_numpy_is_a_size_and_keeps_its_type(kind):
    state = check(first_terms, sample(9), kind(5))
    assert [array.name for array in state.arrays.values() if array.role == "temporary"] == []


@pytest.mark.parametrize("target", ["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled(target):
    def together(starts, columns, values, x, n):
        return rows_by_slices(starts, columns, values, x), segments(starts, values), values[starts[1] : n] * 2

    jitted = ps.jit(together, target=target)
    for starts, n in (STARTS, 6), (np.array([3, 1, 9, -2, 7], np.int32), 6), (STARTS[:3], 1):
        ours = starts, COLUMNS, sample(7, dtype=float), sample(5, dtype=float), np.int64(n)
        assert_same(jitted(*ours), together(*copied_arguments(ours)))


@pytest.mark.parametrize("function", [np.convolve, np.correlate])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_either_operand_of_a_convolution_may_be_the_longer(function, mode):
    def slid(x, weights, k):
        return function(x[: k[0]], weights, mode), function(x[:2], weights, mode)

    state = state_of(slid, sample(7), sample(4), np.array([1]))
    for length in range(1, 8):
        agrees(state, slid, sample(7), sample(4), np.array([length]))


def peaks(x):
    rows = []
    for k in np.flatnonzero(x[:, 0] > 0):
        rows.append(x[k] * 2)
    return rows, np.array([v * v for v in x[x > 0]])


@pytest.mark.parametrize("x", [sample(9, 2, dtype=float), -np.ones((9, 2)), np.ones((0, 2))])
def test_a_list_over_what_data_picks_may_be_empty(x):
    check(peaks, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.stack([v * v for v in x[x > 9]]),
        lambda x: np.array([row * 2 for row in x[x[:, 0] > 9]]),
        lambda x: np.apply_along_axis(np.sum, 1, x[x[:, 0] > 9]),
    ],
)
def test_an_empty_list_gives_no_axes(function):
    with pytest.raises(DataError):
        interpret(state_of(function, sample(9, 2)), sample(9, 2))


def trimmed(x):
    while len(x) > 1 and x[-1] < 1.5:
        x = x[:-1]
    return x * 2


def differenced(x):
    for _ in range(5):
        if abs(x.sum()) > 3:
            break
        x = np.diff(x)
    return x


def from_both_ends(x):
    while len(x) > 2:
        x = x[1:] if x[0] < x[-1] else x[:-1]
    return x * 2


def once_for_each_peak(x):
    for _ in np.flatnonzero(x > 1.8):
        x = np.diff(x)
    return x * 2


def without_a_negative_head(x):
    return np.cumsum(x[1:] if x[0] < 0 else x)


@pytest.mark.parametrize(
    "function", [trimmed, differenced, from_both_ends, once_for_each_peak, without_a_negative_head]
)
@pytest.mark.parametrize("length", [1, 7, 40])
def test_data_decides_how_often_an_array_is_shortened(function, length):
    state = state_of(function, sample(length, dtype=float))
    for seed in range(3):
        agrees(state, function, sample(length, dtype=float, seed=seed))
