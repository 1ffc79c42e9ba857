"""Writes through an index get a full device, NumPy's answer, and no race."""

import math

import numpy as np
import pytest

import polysched as ps
from tests.support.reductions import agree, values

# A device so small that a few thousand terms call for bins, parts and rounds.
SMALL = ps.Device(multiprocessors=2, cache_bytes=12_000, bytes_per_second=10**12, launch_nanoseconds=500)
# On this one, further passes repay what they save of global memory.
SLOW = ps.Device(multiprocessors=2, cache_bytes=12_000, bytes_per_second=10**10, launch_nanoseconds=500)


def indices(below, *shape, least=0):
    return np.random.default_rng([below, *shape]).integers(least, below, shape, np.int32)


def add_at(y, index, x):
    np.add.at(y, index, x)


def minimum_at(y, index, x):
    np.minimum.at(y, index, x)


def xor_at(y, index, x):
    np.bitwise_xor.at(y, index, x)


def or_at(y, index, x):
    np.logical_or.at(y, index, x)


def multiply_at(y, index, x):
    np.multiply.at(y, index, x)


def store(y, index, x):
    y[index] = x


def histogram_of_each_row(counts, bins):
    for i in range(bins.shape[0]):
        for j in range(bins.shape[1]):
            counts[i, bins[i, j]] += 1


def keep_largest(y, index, x):
    for k in range(len(x)):
        if x[k] > y[index[k]]:
            y[index[k]] = x[k]


def masked_store(y, i, j, x):
    for k in range(len(x)):
        if i[k] < len(y):
            y[i[k], j[k]] = x[k]


def sums_and_counts(sums, counts, index, x):
    for k in range(len(x)):
        if index[k] >= 0:
            sums[index[k]] += x[k]
            sums[index[k] + 1] -= x[k] / 3
            counts[index[k]] += 1


def look_up(y, index, x, other):
    y[index] = x[other]


def sparse_product(y, rows, x, columns):
    np.add.at(y, rows, x[columns] * 2)


def decay(y, index, x):
    for k in range(len(x)):
        y[index[k]] = y[index[k]] * 0.5 + x[k]


def scale_rows(v, starts, factors):
    for row in range(len(factors)):
        for k in range(starts[row], starts[row + 1]):
            v[k] *= factors[row]


def transposed_product(y, starts, columns, x):
    for row in range(len(x)):
        for k in range(starts[row], starts[row + 1]):
            y[columns[k]] += x[row]


def partition(positive, others, x):
    n = m = 0
    for k in range(len(x)):
        if x[k] > 0:
            positive[n] = x[k]
            n += 1
        else:
            m += 1
            others[m - 1] = k


def until_full(y, index, x):
    for t in range(50):
        y[index] = y[index] + x
        if y.max() > 3 * x[-1] + t / 2:
            break


CROWDED = np.r_[indices(301, 700), [5] * 40]
# A function, its arguments, and a part of its steps.
CASES = {
    "counts in bins": (histogram_of_each_row, [values(3, 21, dtype="i8"), indices(21, 3, 2051)], "share_bins"),
    "a carry between words": (add_at, [values(9, dtype="i8"), indices(9, 3001), np.arange(-99, 2902) * 3**31], "bins"),
    "bytes": (add_at, [values(2001, dtype="i1"), indices(2001, 3001, least=-2001), values(3001, dtype="i1")], "atomic"),
    "bits": (xor_at, [values(11, dtype="i2"), indices(11, 3001), values(3001, dtype="i2")], "share_bins"),
    "flags": (or_at, [np.zeros(999, bool), indices(999, 1001), values(1001) > 0.5], "atomic"),
    "a condition on the element": (keep_largest, [values(500), indices(500, 701), values(701)], "atomic"),
    "the last store": (masked_store, [values(20, 21), indices(30, 3001), indices(21, 3001), values(3001)], "gather"),
    "a table in parts": (store, [values(13001), indices(13001, 13001), values(13001)], "parts="),
    "stores of rows": (store, [values(90, 33), indices(90, 301), values(301, 33)], "elect"),
    "several sums": (
        sums_and_counts,
        [values(11, dtype="f8"), values(10, dtype="i4"), indices(10, 3001, least=-30), values(3001)],
        "fixed_point",
    ),
    "terms that are looked up": (
        sparse_product,
        [values(900), indices(900, 1001), values(30), indices(30, 1001)],
        "fixed_point",
    ),
    "few terms": (add_at, [values(30_000, dtype="f2"), indices(500, 301), values(301, dtype="f2")], "by_term"),
    "sums of rows": (add_at, [values(301, 64), CROWDED, values(740, 64)], "written"),
    "ragged sums": (
        transposed_product,
        [values(40), np.sort(indices(2001, 41)), indices(40, 2001), values(40)],
        "map_rows",
    ),
    "bytes, a part at a time": (
        store,
        [values(9001, dtype="u1"), indices(9001, 2003, least=-9001), values(2003, dtype="u1")],
        "sieve",
    ),
    "halves, a part at a time": (
        add_at,
        [values(3001, dtype="f2"), indices(3001, 2003), values(2003, dtype="f2")],
        "sieve",
    ),
    "products": (multiply_at, [values(5), indices(5, 1001), 1 + values(1001) / 100], "split_reduction"),
    "a few columns at a time": (
        add_at,
        [values(200, 70, dtype="i4"), indices(200, 2003), values(2003, 70, dtype="i4")],
        "tile(",
    ),
    "at running positions": (partition, [values(301), values(301), values(301)], "defer"),
    "in a loop that data ends": (until_full, [values(99), indices(99, 301), abs(values(301)) + 1], "gather"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_scatter_is_shared_out(case):
    function, arguments, sign = CASES[case]
    schedule, _ = agree(function, *arguments, device=SLOW if sign in ("parts=", "written") else SMALL)
    assert sign in str(schedule.steps)
    assert "serial" not in str(schedule.notes)
    assert function is not until_full or "fuse_rows" in str(schedule.steps)  # What is beside it is shared out too.


def run(function, *arguments, specs=None, **options):
    """The first argument after the automatic schedule, and after the function itself."""
    ours, theirs = arguments[0].copy(), arguments[0].copy()
    schedule = ps.trace(function, *(specs or arguments)).auto("sim", device=SMALL, **options)
    assert "atomic" in str(schedule.steps)
    schedule.compile("sim")(ours, *arguments[1:])
    with np.errstate(all="ignore"):
        function(theirs, *arguments[1:])
    return ours, theirs


@pytest.mark.parametrize(
    ("function", "arguments", "options"),
    [
        (decay, [values(2000), np.r_[indices(2000, 300), [3] * 30], values(330)], {}),
        (scale_rows, [values(200), indices(200, 41), values(40)], {}),
        (add_at, [values(2000), np.r_[indices(2000, 300), [3] * 30], values(330)], {"reassociate": False}),
    ],
)
def test_updates_whose_order_matters_keep_their_bits(function, arguments, options):
    np.testing.assert_array_equal(*run(function, *arguments, **options))


def odd_terms(dtype):
    """The terms of each of some elements, as an index and values in a random order."""
    limits, inf, nan = np.finfo(dtype), np.inf, np.nan
    groups = [[], [-0.0] * 3, [0.0, -0.0], [1.5, -1.5], [inf, 1, inf], [-inf, -1], [inf, -inf], [nan, inf], [-nan, 1]]
    groups += [
        [limits.max] * 2,
        [limits.max, 1],
        [limits.smallest_subnormal] * 3,
        [-limits.smallest_subnormal],
        [1 / 3],
    ]
    index = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    terms = np.concatenate(groups).astype(dtype)
    return np.r_[index, [len(groups)] * 200], np.r_[terms, np.ones(200, dtype)]


@pytest.mark.parametrize(
    ("function", "dtype"), [(add_at, "f4"), (add_at, "f8"), (minimum_at, "f2"), (keep_largest, "f8")]
)
def test_odd_values_come_out_as_in_numpy(function, dtype):
    index, terms = odd_terms(dtype)
    start = np.full(index.max() + 2, -0.0 if function is add_at else 0.5, dtype)
    start[-2] = -np.nan
    ours, theirs = run(function, start, index, terms)
    np.testing.assert_array_equal(ours, theirs)
    if function is add_at:  # An extreme may be either zero.
        np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[theirs == 0]))


@pytest.mark.parametrize(("dtype", "specs"), [("f4", None), ("c16", ("c128[M]", "i32[N]", "c128[N]"))])
def test_each_sum_is_accurate_at_its_own_scale_and_in_any_order(dtype, specs):
    index = indices(7, 2003)
    terms = (abs(values(2003, dtype="f8")) ** 5 * 1e10 ** (index - 3.0) * (1 - 2j if specs else 1)).astype(dtype)
    ours, _ = run(add_at, np.zeros(7, dtype), index, terms, specs=specs)
    exact = [math.fsum(terms.real[index == n]) + 1j * math.fsum(terms.imag[index == n]) for n in range(7)]
    np.testing.assert_allclose(ours, exact, rtol=np.finfo(dtype).eps)
    np.testing.assert_array_equal(
        ours, run(add_at, np.zeros(7, dtype), index[::-1].copy(), terms[::-1].copy(), specs=specs)[0]
    )


def test_only_fastmath_adds_floats_atomically():
    program = ps.trace(add_at, "f32[50]", "i32[5000]", "f32[5000]")
    assert "fixed_point" in str(program.auto("sim").steps)
    fast = program.auto("sim", fastmath=True)
    assert "fixed_point" not in str(fast.steps)
    agree(add_at, values(50), indices(50, 5000), values(5000), schedule=fast)
    with pytest.raises(ps.IllegalSchedule, match="round differently"):
        fast.compile("sim", fastmath=False)


def test_bins_of_symbolic_number_serve_any_sizes_and_still_check_their_indices():
    module = ps.trace(add_at, "i64[M]", "i32[N]", "i64[N]").auto("sim").compile("sim")
    for count, length in (1, 0), (13, 1), (1023, 1000), (3000, 9001):
        totals, index = np.ones(count, np.int64), indices(count, length, least=-count)
        module(totals, index, np.full(length, 2))
        assert totals.tolist() == (1 + 2 * np.bincount(index % count, minlength=count)).tolist()
    index[777] = count
    with pytest.raises(ps.DataError, match="out of"):
        module(totals, index, np.full(length, 2))


def test_a_store_that_is_overwritten_still_makes_its_checks():
    y, index, x, other = values(500), indices(500, 700), values(30), indices(30, 700)
    np.testing.assert_array_equal(*run(look_up, y, index, x, other))
    index[-1], other[0] = index[0], 30
    with pytest.raises(ps.DataError, match="out of"):
        ps.jit(look_up, target="sim")(y, index, x, other)


def test_a_mask_that_is_computed_in_a_loop_leaves_no_kernel_to_one_block():
    def escape(z, steps, where):
        for step in range(20):
            z *= z
            gone = z > 2
            steps[where[gone]] = step
            np.logical_not(gone, gone)
            z *= gone

    estimate = ps.trace(escape, "f32[1000000]", "i32[1000000]", "i32[1000000]").auto("sim").estimate()
    assert all(kernel.share < 0.2 for kernel in estimate.kernels if kernel.threads <= 1024)


def test_a_histogram_moves_little_more_than_its_input():
    image = indices(256, 512, 515).astype(np.uint8)
    _, counted = agree(lambda x: np.bincount(x.ravel(), minlength=256), image, device=SMALL)
    assert counted.global_bytes < 1.1 * image.nbytes
    assert counted.shared_atomics == image.size and counted.global_atomics <= 8 * 256


@pytest.mark.parametrize(
    ("function", "dtype", "rows", "terms", "columns"),
    [
        (add_at, "f32", 10**8, 10**5, ""),
        (add_at, "f16", 10**7, 10**6, ""),
        (add_at, "c64", 10**5, 10**5, ""),
        (add_at, "f16", 10**6, 10**6, ",64"),
        (store, "u8", 10**7, 10**6, ""),
        (store, "f32", 2**24, 2**24, ""),
        (decay, "f32", 10**7, 10**5, ""),
        (multiply_at, "f32", 10**4, 10**7, ""),
    ],
)
def test_temporaries_are_no_larger_than_the_operands(function, dtype, rows, terms, columns):
    specs = f"{dtype}[{rows}{columns}]", f"i32[{terms}]", f"{dtype}[{terms}{columns}]"
    schedule = ps.trace(function, *specs).auto("sim")
    operands = sum(array.bytes for array in schedule._state.arrays.values() if array.role == "argument")
    estimate = schedule.estimate()
    assert 0 < estimate.temporary_bytes <= operands
    assert all(kernel.share < 0.5 for kernel in estimate.kernels if kernel.threads == 1)


def test_many_short_rows_with_many_bins_keep_a_thread_each():
    estimate = ps.trace(histogram_of_each_row, "f32[300000,64]", "i32[300000,100]").auto("sim").estimate()
    assert (estimate.launches, estimate.temporary_bytes) == (1, 0)


def test_jit_takes_more_parts_for_a_larger_array():
    jitted = ps.jit(store, target="sim")
    for rows in 5000, 7001, 100, 50_000:
        y, index, x = np.zeros(rows, np.uint8), indices(rows, 3000), values(3000, dtype="u1")
        expected = y.copy()
        store(expected, index, x)
        jitted(y, index, x)
        np.testing.assert_array_equal(y, expected)


def test_most_terms_of_a_sum_take_one_atomic_update():
    arguments = values(4500), indices(4500, 30_001), values(30), indices(30, 30_001)
    schedule, counted = agree(sparse_product, *arguments, device=SMALL)
    assert counted.global_atomics < 1.05 * 30_001
    assert schedule.estimate().global_bytes == pytest.approx(counted.global_bytes, rel=0.25)


def test_zeros_need_no_scale_of_their_own():
    y, index, x = values(9500), indices(9500, 60_001), values(60_001).clip(0)
    schedule, counted = agree(add_at, y, index, x, device=SMALL)
    assert "common=True" in str(schedule.steps) and counted.global_atomics < 1.05 * len(x)


def add_mirrored(y, index, x):
    for k in range(len(index)):
        for c in range(3, x.shape[1]):
            y[index[k], x.shape[1] + 1 - c] += x[k, c]


@pytest.mark.parametrize("function", [add_at, add_mirrored])
def test_accumulators_for_a_part_of_the_rows_stay_smaller_than_the_operands(function):
    y, x = values(200, 77), values(210, 77, seed=1)
    index = indices(200, 210, least=-200)
    index[::9] = 7  # More terms than there are rounds.
    schedule = ps.trace(function, y, index, x).auto(device=SMALL)
    _, counted = agree(function, y, index, x, schedule=schedule)
    assert 0 < counted.temporary_bytes < y.nbytes + x.nbytes
