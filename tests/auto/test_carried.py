"""Loops that look serial, but only overwrite what they have read or only accumulate."""

import numpy as np
import pytest

import polysched as ps
from polysched.testing import assert_agrees
from tests.support.reductions import agree, values


def names(schedule):
    return [step.name for step in schedule.steps]


def is_shared_out(schedule):
    return not any(note.startswith("One thread") or "serial" in note for note in schedule.notes)


def labels(count, *shape):
    return np.random.default_rng(count).integers(-count, count, shape, np.int32)


def histogram(counts, bins):
    for i in range(bins.shape[0]):
        for j in range(bins.shape[1]):
            counts[abs(bins[i, j]) // 2] += 1


def histogram_of_each_row(counts, bins):
    for i in range(bins.shape[0]):
        for j in range(bins.shape[1]):
            counts[i, abs(bins[i, j])] += 1


def centroids(sums, largest, x, label):
    for i in range(x.shape[0]):
        largest[label[i] % 5] = max(largest[label[i] % 5], x[i, 0])
        for d in range(x.shape[1]):
            if x[i, d] > -1:
                sums[label[i] % 5, d] += x[i, d]


def weighted(totals, bins, weights):
    np.add.at(totals, bins, weights)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (histogram, [values(11, dtype="i8"), labels(20, 3, 701)]),
        (histogram_of_each_row, [values(3, 21, dtype="i2"), labels(20, 3, 701)]),
        (centroids, [values(5, 7), values(5), values(301, 7), labels(9, 301)]),
        (weighted, [values(13), labels(13, 1001), values(1001)]),
    ],
)
def test_a_histogram_is_shared_out(function, arguments):
    schedule, _ = agree(function, *arguments)
    assert "atomic" in names(schedule)
    assert is_shared_out(schedule)


def test_without_reassociation_weights_are_added_in_order():
    totals, bins, weights = values(13), labels(13, 1001), values(1001) * np.float32(1e3) ** values(1001, seed=1)
    expected = totals.copy()
    weighted(expected, bins, weights)
    ps.jit(weighted, target="sim", reassociate=False)(totals, bins, weights)
    assert totals.tolist() == expected.tolist()


def test_bins_that_the_loop_reads_are_not_split():
    def ranks(counts, bins, rank):
        for i in range(len(bins)):
            rank[i] = counts[abs(bins[i])]
            counts[abs(bins[i])] += 1

    arguments = np.zeros(6, np.int32), labels(5, 300), np.zeros(300, np.int32)
    schedule, _ = agree(ranks, *arguments)
    with pytest.raises(ps.IllegalSchedule):
        schedule.split_reduction("i", 16)


def pairs(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            total += abs(x[i] - x[j])
    return total


@pytest.mark.parametrize("specs", [None, ["f32[N]"]])
def test_a_sum_over_a_triangle(specs):
    assert is_shared_out(agree(pairs, values(131), specs=specs)[0])


def differences(a):
    for i in range(len(a) - 1):
        a[i] = a[i + 1] - a[i]


def knapsack(best):
    for item in range(3):
        for room in range(len(best) - 1, 4, -1):
            best[room] = max(best[room], best[room - 5] + item)


@pytest.mark.parametrize("function", [differences, knapsack])
def test_old_values_are_read_from_a_copy(function):
    schedule = ps.trace(function, "i32[N]").auto("sim")
    assert "preserve" in names(schedule)
    assert is_shared_out(schedule)
    assert_agrees(schedule, function, sizes={"N": [0, 1, 6, 1031]})


def triangular_in_place(a, b):
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            for k in range(i + 1, b.shape[0]):
                b[i, j] += a[k, i] * b[k, j]


def triangular_from_a_copy(a, b):
    old = b.copy()
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            for k in range(i + 1, b.shape[0]):
                b[i, j] += a[k, i] * old[k, j]


def symmetric(a, b):
    c = np.zeros_like(b)
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            for k in range(i):
                c[k, j] += a[i, k] * b[i, j]
                c[i, j] += a[i, k] * b[k, j]
    return c


@pytest.mark.parametrize("function", [triangular_in_place, triangular_from_a_copy, symmetric])
def test_triangular_products_are_contractions(function):
    assert "pack" in names(agree(function, values(65, 65, dtype="i4"), values(65, 9, dtype="i4"))[0])


def test_preserve_leaves_a_read_that_may_see_a_new_value():
    def both_ways(a):
        for i in range(1, len(a) - 1):
            a[i] = a[i - 1] + 2 * a[i + 1] + a[len(a) - 1 - i]

    source = ps.trace(both_ways, "i32[N]").schedule()
    preserved = source.preserve("a", "i")
    assert str(preserved).count("a_old[") == 2
    assert_agrees(preserved, both_ways, sizes={"N": [0, 2, 3, 8, 9]})
    with pytest.raises(ps.IllegalSchedule, match="nothing to do"):
        preserved.preserve("a", "i")
