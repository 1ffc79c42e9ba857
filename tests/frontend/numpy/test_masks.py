"""What is read through a mask. It is compacted only if it is more than computed on, reduced, or written back."""

import numpy as np
import pytest

import polysched as ps
from polysched.errors import DataError, Unsupported
from polysched.testing import interpret
from tests.support.tracing import agrees, assert_same, check, sample, state_of


def stable_sigmoid(x, y):
    positive = x >= 0
    y[positive] = 1 / (1 + np.exp(-x[positive]))
    rising = np.exp(x[~positive])
    y[~positive] = rising / (1 + rising)


def mask_spelled_twice(x, y):
    x[x > 0] += np.clip(y[x > 0], -1, 1) * abs(y[x > 0]).astype(np.float32)


def a_copy_at_that_moment(x, y):
    mask = x > 0
    kept = x[mask]
    x += 9
    kept *= y[0, 0]
    y[mask] = np.where(kept > 1, kept, 0)


def rows_and_columns(x, y):
    x[x[:, 0] > 0] = [1, 2, 3, 4]
    y[:, y[0] > 0] = x[1, y[0] > 0]
    y[y[:, 1] > 0, 2:] -= x[0, :2]


def reductions(x, y):
    some = x[y > 0]
    return some.sum(), np.mean(some), some.std(ddof=1), some.max(), np.min(some), (some > 0).all(), some.size, len(some)


def centroids(x, y):
    labels = (y[:, 0] > y[:, 0].mean()).astype(int)
    return np.array([x[labels == k].mean(axis=0) for k in range(2)]), x[labels == 0].size, x[:, y[0] > -9].max(1)


def in_a_loop(x, y):
    for i in range(len(x)):
        y[i, x[i] > 0] = x[i][x[i] > 0] ** 2


def exponents(x, y):
    powers = (y * 2).astype(int)
    x[powers > 0] = 2 ** powers[powers > 0]
    return x[x[:, 0] > 0].shape


def apart_from_an_index(x, y):
    x.reshape(5, 2, 2)[0, :, y[0, :2] > -9] = np.array([1, 2])


@pytest.mark.parametrize(
    "function",
    [
        stable_sigmoid, mask_spelled_twice, a_copy_at_that_moment, rows_and_columns, reductions, centroids, in_a_loop,
        exponents, apart_from_an_index,
    ],
)  # fmt: skip
def test_what_needs_no_compaction_has_none(function):
    assert "ranks" not in check(function, sample(5, 4), sample(5, 4, seed=1)).arrays


def other_mask(x, y):
    y[y > 0] = x[::-1][y[::-1] > 0]


def changed_in_between(x, y):
    kept = y[x > 0]
    x[:] = x[::-1].copy()
    y[x > 0] = kept


def changed_by_the_last_iteration(x, y):
    kept = y[x > 0]
    for _ in range(len(x)):
        y[x > 0] = kept
        x[:] = np.roll(x, 1)


def packed_values(x, y):
    x[x > 0] = np.arange((x > 0).sum())
    y[y[:, 0] > 0] = x[: np.count_nonzero(y[:, 0] > 0), :1]
    y[:, y[0] > 0] = x[0, :1]


def written_to(x, y):
    some = x[x > 0]
    tail = some[1:]
    some[1] = 7
    tail *= 2
    return some, np.concatenate([some, y[y < 0]]).cumsum(), some.argmax(), some @ y[x > 0], some.ndim


def along_axes(x, y):
    rows, columns = x[:, 0] > 0, y[0] > 0
    np.add.at(y, rows, 1)
    return (
        x[rows],
        x[:, columns].T,
        x[rows, :] @ y[0],
        x[rows][:, columns],
        x[rows, x.argmax(1)[rows]],
        y[None, 1, columns],
    )


def positions(x, y):
    picked = np.compress(x[0] > 0, y, axis=1), np.extract(x > 0, y), y.compress(x[:2, 0] > 0)
    return (x > 0).nonzero(), np.where(x[0] > 0), np.argwhere(y > 1), np.flatnonzero(x > 9), y[np.where(x > 0)], picked


def shrinking(x, y):
    rows, columns = np.mgrid[0:5, 0:4]
    z = x / 3
    rows.shape = columns.shape = z.shape = 20
    for step in range(len(x) * 10):
        if not len(z):
            break
        z = z * 1.1
        gone = abs(z) > 1
        y[rows[gone], columns[gone]] = step
        z, rows, columns = z[~gone], rows[~gone], columns[~gone]
    return z


def clipped(x, y):
    while True:
        near = abs(x[:, 0] - x[:, 0].mean()) < 1.1 * x[:, 0].std()
        if near.all():
            break
        x = x[near]
    return x


def chosen(x, y):
    some = x[x > 0] if y[0, 0] > 0 else y[1]
    pairs = some[:, None] - y[y < 0]
    return some, pairs[pairs > 2], pairs.argmax()


def library_calls(x, y):
    some = x[x > 0]
    solved = np.linalg.solve(np.outer(some, some) + np.eye(len(some)), some)
    nothing = x[x > 9]
    equal = np.array_equal(some, y[y > 0]), np.array_equal(some, x.ravel()[x.ravel() > 0])
    return solved, some - some[:1], np.delete(some, -1), equal, nothing[1:] @ y[y > 9], nothing - nothing[:1]


def filtered_lists(x, y):
    rows = [y[0]]
    for i in range(len(x)):
        if x[i, 0] < 0:
            continue
        rows.append(y[i] * 2)
    return np.array(rows), np.array([i for i, value in enumerate(x[0]) if value > 0])


def looped_over(x, y):
    total = 0.0
    for n, value in enumerate(x[x > 0]):
        total = total / 2 + n * float(value)
    for i in range(len(x)):
        for j in np.flatnonzero(x[i] > 0):
            y[i, 0] += y[i, j]
    return total


@pytest.mark.parametrize(
    "function",
    [
        other_mask, changed_in_between, changed_by_the_last_iteration, packed_values, written_to, along_axes, positions,
        looped_over, shrinking, clipped, chosen, library_calls, filtered_lists,
    ],
)  # fmt: skip
def test_compaction(function):
    check(function, sample(5, 4), sample(5, 4, seed=1))


def test_compaction_at_any_length_with_one_scan_for_equal_masks():
    def function(x, y):
        picked = x[x > 0], np.flatnonzero(x > 0)
        y[x > 0] = y[x > 0][::-1]
        return picked

    state = state_of(function, "f32[N]", "f32[N]")
    assert sum(name.startswith("ranks") for name in state.arrays) == 1
    for n in 0, 1, 2, 7, 8, 9:
        for x in sample(n), abs(sample(n)), -abs(sample(n)):
            agrees(state, function, x, sample(n, seed=1))


def test_an_array_that_grows_in_every_iteration_is_refused():
    def function(x):
        found = x[:0]
        for level in x:
            found = np.concatenate([found, x[x > level]])
        return found

    with pytest.raises(Unsupported, match="letting `found` grow"):
        state_of(function, "f32[N]")


def test_values_of_another_length_than_a_mask_picks_are_a_fault():
    def function(x, y):
        x[x > 0] = y

    with pytest.raises(DataError, match="assignment through a mask at test_masks"):
        interpret(state_of(function, "f32[N]", "f32[M]"), abs(sample(5)), sample(2))


@pytest.mark.parametrize("target", ["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_compaction(target):
    def function(x):
        return x[x > 0], np.flatnonzero(x > 9)

    jitted = ps.jit(function, target=target)
    for n in 5000, 77, 1025:
        assert_same(jitted(sample(n)), function(sample(n)))


@pytest.mark.gpu
def test_a_result_on_the_device_is_cut_there(gpuarray):
    x = sample(40, 3)
    rows, nothing = ps.jit(lambda x: (x[x[:, 0] > 0], x[x > 9]), target="cuda")(gpuarray.to_gpu(x))
    assert_same((rows.get(), nothing.get()), (x[x[:, 0] > 0], x[x > 9]))


def test_an_array_that_shrinks_is_worked_on_in_parallel():
    def function(x):
        for _ in range(300):
            x = x[x > x.mean() / 2] * 2
        return x

    state = ps.trace(function, "f32[100000]").auto()._state
    for place in state.places:
        if len(state.statements[place.leaf.statement].iterators) > 1:
            assert any(loop.binding for loop in place.loops)


def test_the_greatest_of_nothing_is_a_fault():
    with pytest.raises(DataError, match="no elements"):
        interpret(state_of(lambda x: x[x > 9].max(), "f32[N]"), sample(3))
