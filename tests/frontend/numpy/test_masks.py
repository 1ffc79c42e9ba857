"""What is read through a mask: it is computed on, reduced, or written back, and its length is never needed."""

import numpy as np
import pytest

from polysched.errors import DataError, Unsupported
from polysched.testing import interpret
from tests.support.tracing import check, sample, state_of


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
def test_against_numpy(function):
    check(function, sample(5, 4), sample(5, 4, seed=1))


def other_mask(x, y):
    y[y > 0] = x[x > 0]


def changed_in_between(x, y):
    kept = y[x > 0]
    x -= 1
    y[x > 0] = kept


def changed_by_the_last_iteration(x, y):
    kept = y[x > 0]
    for _ in range(len(x)):
        y[x > 0] = kept
        x -= 1


def packed_values(x, y):
    y[y > 0] = x


@pytest.mark.parametrize(
    "function",
    [
        other_mask, changed_in_between, changed_by_the_last_iteration, packed_values, lambda x, y: x[x > 0],
        lambda x, y: x[x > 0] + y, lambda x, y: x[x > 0].cumsum(), lambda x, y: x[x > 0].argmax(),
        lambda x, y: x[x > 0] @ y[x > 0], lambda x, y: np.add.accumulate(x[x > 0]),
    ],
)  # fmt: skip
def test_what_needs_the_positions_is_refused(function):
    with pytest.raises(Unsupported, match="through a mask"):
        state_of(function, "f32[N]", "f32[N]")


def test_the_greatest_of_nothing_is_a_fault():
    with pytest.raises(DataError, match="no elements"):
        interpret(state_of(lambda x: x[x > 9].max(), "f32[N]"), sample(3))
