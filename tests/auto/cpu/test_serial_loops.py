"""Loops that are serial as they are written get threads and vectors on the host, and keep their answers."""

import numpy as np
import pytest

import polysched as ps
from polysched.program import checked_numerics

RANDOM = np.random.default_rng(0)
# Around the end of a tile of chunks, and long enough for those.
LENGTHS = 16 * 8320 - 1, 16 * 8320, 16 * 8320 + 1, 140_009


def steps_of(schedule):
    return {step.name for step in schedule.steps}


def scheduled(function, *arguments, reassociate=True):
    """With symbolic sizes, for which the arguments are the example."""
    types = [
        f"{x.dtype.kind}{8 * x.itemsize}[{','.join(f'N{n}{axis}' for axis in range(x.ndim))}]"
        for n, x in enumerate(arguments)
    ]
    examples = {f"N{n}{axis}": extent for n, x in enumerate(arguments) for axis, extent in enumerate(x.shape)}
    return ps.trace(function, *types)._auto("cpu", None, checked_numerics(reassociate, False), examples)


def weigh(at, weights, bins):
    for i in range(len(at)):
        bins[at[i]] += weights[i]


def test_a_histogram_with_any_number_of_bins():
    schedule = ps.trace(weigh, "i64[N]", "f64[N]", "f64[B]").auto(target="cpu")
    assert {"branch", "split_reduction", "bind"} <= steps_of(schedule)
    module = schedule.compile(target="cpu")
    for count in 1, 4096, 4097, 1 << 18, (1 << 18) + 1:
        for length in 0, 1, 70_001:
            at, weights = RANDOM.integers(-count, count, length), RANDOM.integers(1, 9, length).astype(float)
            bins = np.ones(count)
            module(at, weights, bins)
            np.testing.assert_array_equal(bins, 1 + np.bincount(at % count, weights, count))


def test_the_copies_of_a_histogram_are_bounded():
    schedule = ps.trace(weigh, "i64[N]", "f64[N]", "f64[B]").auto(target="cpu")
    copies = [array for array in schedule._state.arrays.values() if array.role == "temporary"]
    assert 0 < sum(array.size.evaluate({"N": 1 << 24, "B": 1 << 30}) for array in copies) <= 1 << 22


def test_even_bins_are_found_in_vectors_after_one_pass_for_the_range():
    def histogram(x):
        return np.histogram(x, 37)[0]

    schedule = scheduled(histogram, np.ones(1_000_000))
    module = schedule.compile(target="cpu")
    assert "fuse" in steps_of(schedule) and "computed in vectors" in repr(module)
    for length in 2, 255, 256, 257, 100_003:
        x = RANDOM.integers(0, 75, length) / 74  # Many lie on an edge.
        np.testing.assert_array_equal(module(x), histogram(x))


def test_a_scatter_from_strips_keeps_its_order_and_its_checks():
    def smooth(x, table, levels):
        for i in range(len(x)):
            at = table[int(np.sqrt(x[i]) * 9)]
            levels[at] = levels[at] / 2 + x[i] / 3

    module = ps.trace(smooth, "f64[N]", "i64[10]", "f64[7]").auto(target="cpu").compile(target="cpu")
    assert "computed in vectors" in repr(module)
    table = RANDOM.integers(-7, 7, 10)
    for length in 1, 31, 256, 601:
        x, found, wanted = RANDOM.random(length), np.ones(7), np.ones(7)
        module(x, table, found)
        smooth(x, table, wanted)
        np.testing.assert_array_equal(found, wanted)
    with pytest.raises(ps.DataError, match=r"out of bounds.*levels"):
        module(x, table + (1 << 40), found)
    x[300] = 1e20
    with pytest.raises(ps.DataError, match=r"out of bounds.*table"):
        module(x, table, found)


@pytest.mark.parametrize(("low", "high", "may_fail"), [(0, 9, False), (-10, 9, False), (0, 10, True), (-11, 9, True)])
def test_only_a_check_that_cannot_fail_is_dropped(low, high, may_fail):
    def look_up(at, table):
        return table[np.minimum(np.maximum(at, low), high)]

    module = ps.trace(look_up, "i64[N]", "f64[10]").auto(target="cpu").compile(target="cpu")
    at, table = np.arange(-20, 20), RANDOM.random(10)
    if may_fail:
        with pytest.raises(ps.DataError):
            module(at, table)
    else:
        assert "= ps::checked(" not in module.source
        np.testing.assert_array_equal(module(at, table), look_up(at, table))


def last_least(x):
    best, at = x[0], 0
    for j in range(1, len(x)):
        if x[j] <= best:
            best, at = x[j], j
    return at


@pytest.mark.parametrize("search", [lambda x: np.argmax(x), last_least], ids=["argmax", "loop"])
def test_a_long_search_takes_one_pass(search):
    schedule = scheduled(search, np.ones(300_000))
    assert {"fuse_folds", "bind", "reduce"} <= steps_of(schedule)
    module = schedule.compile(target="cpu")
    for length in 1, 2049, 70_001:
        x = RANDOM.integers(0, 5000, length).astype(float)
        assert module(x) == search(x)
        x[length // 2] = np.nan
        assert module(x) == search(x)


def test_a_running_sum_in_chunks_never_falls():
    schedule = scheduled(lambda x: np.cumsum(x), np.ones(LENGTHS[-1], np.float32))
    assert {"carry", "split_reduction", "bind"} <= steps_of(schedule)
    module = schedule.compile(target="cpu")
    for length in 0, 1, 1041, *LENGTHS:
        x = (RANDOM.random(length) ** 30).astype(np.float32)
        np.testing.assert_allclose(sums := module(x), np.cumsum(x, dtype=float), 1e-7)
        assert (np.diff(sums) >= 0).all()
    # Just under a tie, come terms that a running float64 would round up, and their total would not.
    x = np.zeros(5000, np.float32)
    x[:3], x[1040:2080] = (1, 2.0**-24, -800 * 2.0**-52), 0.6 * 2.0**-52
    assert (np.diff(module(x)[2:]) >= 0).all()


@pytest.mark.parametrize(("dtype", "reassociate"), [(np.float32, False), (np.float64, True)])
def test_a_running_sum_stays_serial_unless_chunks_are_allowed_and_gain(dtype, reassociate):
    assert "bind" not in steps_of(scheduled(lambda x: np.cumsum(x), np.ones(1 << 20, dtype), reassociate=reassociate))


def resonate(x):
    y = x.copy()
    for t in range(2, len(x)):
        y[t] = x[t] + 1.2 * y[t - 1] - 0.5 * y[t - 2]
    return y


def test_a_filter_in_chunks():
    schedule = scheduled(resonate, np.ones(LENGTHS[-1]))
    assert {"split_recurrence", "bind"} <= steps_of(schedule)
    module = schedule.compile(target="cpu")
    for length in 3, 1041, 8319, 8320, 8323, 20_011:
        x = 1 + RANDOM.random(length)
        np.testing.assert_allclose(module(x), resonate(x), 1e-12)


def relax(a):
    for i in range(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            a[i, j] = 0.25 * (a[i - 1, j + 1] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])


def relax_in_passes(a):
    for i in range(1, a.shape[0] - 1):
        a[i, 1:-1] += a[i - 1, 2:] + a[i, 2:]
        for j in range(1, a.shape[1] - 1):
            a[i, j] = (a[i, j] + a[i, j - 1]) / 4


@pytest.mark.parametrize("sweep", [relax, relax_in_passes])
def test_a_wavefront_runs_in_diagonals_of_tiles(sweep):
    schedule = scheduled(sweep, np.ones((2000, 4000)))
    assert {"skew", "tile", "bind"} <= steps_of(schedule)
    module = schedule.compile(target="cpu")
    for shape in (3, 3), (10, 9), (33, 40), (67, 1103):
        wanted = RANDOM.random(shape)
        module(found := wanted.copy())
        sweep(wanted)
        np.testing.assert_array_equal(found, wanted)
