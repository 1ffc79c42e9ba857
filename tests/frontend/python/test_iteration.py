"""A loop that overwrites what it goes through sees each item as Python does: read at the same moment, or as a view."""

import itertools
from itertools import combinations, pairwise, product

import numpy as np
import pytest

import polysched as ps
from tests.support.tracing import agrees, check, sample, state_of


def differences(x):
    for i, (before, value) in enumerate(pairwise(x), 1):
        x[i] = value - before


def pairs_written_ahead(x):
    for i, (before, value) in zip(range(len(x) - 2), pairwise(x), strict=False):
        x[i + 1] = before * 2
        x[i + 2] += value
    return before, value


def pairs_until_one_is_large(x):
    for i, (before, value) in enumerate(pairwise(x[::-1])):
        x[-2 - i] = before + value
        if x[-2 - i] > 9:
            break


def pairs_in_each_pass(x):
    y = x * 2
    for _ in range(3):
        for i, ((a, b), (c, d)) in enumerate(zip(pairwise(y), pairwise(x), strict=True)):
            y[i + 1], x[i + 1] = a - d, b + c
    return y


def pairs_with_a_first_iteration_of_its_own(x):
    last = None
    for i, (before, value) in enumerate(pairwise(x)):
        x[i + 1] = before if last is None else last + before
        last = value


def bump(x, i, amount):
    x[i] += amount
    return amount


def pairs_in_comprehensions(x):
    total = sum(bump(x, i + 1, a - b) for i, (a, b) in enumerate(pairwise(x)))
    steps = np.array([bump(x, i + 1, a + b) for i, (a, b) in enumerate(pairwise(x))])
    return total, steps, [bump(x, i + 1, a) for i, (a, _) in enumerate(pairwise(x[:4]))]


def pairs_of_other_iterators(x):
    for i, (before, value) in enumerate(pairwise(map(abs, x[:5]))):
        x[i + 2] = before - value
    for (i, before), (_, value) in pairwise(enumerate(x[:5])):
        x[i + 1] = before + value
        x[i + 2] += 1


def pairs_of_rows(x):
    for above, row in pairwise(x.reshape(-1, 2)):
        row += above


def items_ahead(x):
    for i, value in enumerate(x[:-1]):
        x[i + 1] += value
        x[i] = value * 2
        x[0] -= value


def items_backwards(x):
    for i, (a, b) in enumerate(zip(reversed(x), x, strict=True)):
        x[i] = a + b
        x[-1 - i] = a - b


def iterator_made_before_a_write(x):
    numbered, pairs, every = enumerate(x), pairwise(x), product(x[:2], x[:3])
    x += 1
    for i, value in numbered:
        x[i] = value * 2
    for i, (a, b) in enumerate(pairs):
        x[i + 1] = a + b
    for i, (a, b) in enumerate(every):
        x[i] += a * b


def snapshots(x):
    for i, (a, b) in enumerate(combinations(x[:4], 2)):
        x[i] = a - b
    for i, value in enumerate(list(x[:4])):
        x[i + 1] += value
    for i, value in enumerate(x[:4].tolist()):
        x[i + 1] += value


def numbered_elements(x):
    grid = x.reshape(-1, 2).T
    for (i, j), value in np.ndenumerate(grid):
        grid[1 - i, j] += value


def lazy_maps_and_chains(x):
    for i, value in enumerate(map(lambda a, b: a + b, x[:4], x[1:5])):
        x[i + 2] = value
    for i, value in enumerate(itertools.chain(x[:3], x[:3])):
        x[(i + 1) % 3] += value
    for value, factor in zip(x[:3], [2, 3, 4], strict=True):
        x[:3] += value * factor


def rows_and_elements_kept(x):
    for row in x.reshape(-1, 2):
        first, second = row
        row[:] = second, first + second
        row[0] += first
    return row, first


def grown(x):
    x += 1
    return x


def sums_of_an_array_that_changes(x):
    return sum(grown(x) for _ in range(3)), sum([grown(x) for _ in range(3)])


def sum_of_a_map_that_writes(x):
    return sum(map(lambda _: grown(x), range(3))), sum((grown(x) for _ in range(3)), start=1)  # noqa: C417


LOOPS = [
    differences, pairs_written_ahead, pairs_until_one_is_large, pairs_in_each_pass,
    pairs_with_a_first_iteration_of_its_own, pairs_in_comprehensions, pairs_of_other_iterators, pairs_of_rows,
    items_ahead, items_backwards, iterator_made_before_a_write, snapshots, numbered_elements, lazy_maps_and_chains,
    rows_and_elements_kept, sums_of_an_array_that_changes, sum_of_a_map_that_writes,
]  # fmt: skip


@pytest.mark.parametrize("function", LOOPS)
def test_a_loop_that_overwrites_its_items(function):
    check(function, sample(12, dtype=np.int64))


def test_differences_in_place_stay_a_loop_of_any_length(target):
    x = np.cumsum(sample(300, dtype=np.int64))
    expected = np.diff(x, prepend=0)
    ps.trace(differences, "i64[N]").auto(target=target).compile(target=target)(x)
    np.testing.assert_array_equal(x, expected)


def test_pairs_that_are_only_read_carry_nothing():
    def by_pairs(x, y):
        for i, (before, value) in enumerate(pairwise(x)):
            y[i] = value - before

    def by_slices(x, y):
        for i, (before, value) in enumerate(zip(x, x[1:], strict=False)):  # noqa: RUF007
            y[i] = value - before

    found, expected = (ps.trace(function, "f32[N]", "f32[N]").schedule() for function in (by_pairs, by_slices))
    assert str(found) == str(expected)


def test_unrolled_pairs_see_a_write_through_another_argument():
    def spread(x, y):
        return [bump(y, i, a) for i, (a, _) in enumerate(pairwise(x))]

    x = sample(5, dtype=np.int64)
    agrees(state_of(spread, x, x[1:]), spread, x, x[1:])


@pytest.mark.parametrize("function", [lambda x: list(reversed(pairwise(x))), lambda x: len(enumerate(x))])
def test_an_iterator_is_no_sequence(function):
    with pytest.raises(ps.Unsupported, match="An iterator"):
        ps.trace(function, "f32[4]")


@pytest.mark.parametrize(
    ("x", "start"),
    [
        (np.uint8([250, 30, 9]), 0.0),
        (np.uint8([250, 30, 9]), 0),
        (np.int8([100, 100, 100]), np.int32(1)),
        (np.array([True, True, False]), np.True_),
        (np.array([True, True, False]), np.float32(0.5)),
        (np.float16([60000, 60000]), np.float32(0)),
    ],
)
def test_a_sum_has_the_dtype_of_its_first_addition(x, start, target):
    def total(x, start):
        return sum(x, start)

    with np.errstate(over="ignore"):
        expected = total(x, start)
    np.testing.assert_array_equal(ps.jit(total, target=target)(x, start), expected, strict=True)
