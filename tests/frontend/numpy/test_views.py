"""Slices, reshapes, index arrays and joins, and writes that overlap their own right side."""

import itertools
import math

import numpy as np
import pytest

from polysched import jit
from polysched.errors import ArgumentError, DataError, Unsupported
from polysched.model.expressions import Checked, postorder
from polysched.testing.interpreter import interpret
from tests.support.tracing import agrees, check, sample, state_of


def by_line(function):
    return f"line{function.__code__.co_firstlineno}"


def test_every_slice():
    bounds = [None, -7, -5, -2, 0, 1, 4, 5, 7]
    for step in 1, 2, -1, -3:
        slices = [slice(*pair, step) for pair in itertools.product(bounds, bounds)]
        check(lambda x, slices=tuple(slices): [x[part] + 1 for part in slices], sample(5))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1:] - x[:-1],
        lambda x: x[2:] + x[1:-1] + x[:-2],
        lambda x: x[::2] * 2,
        lambda x: x[::-1][1:] * 2,
        lambda x: (x[1:][1::3], x[1:-1].sum(), len(x[2:]), np.zeros(x[1:].shape)),
        lambda x: np.concatenate([x[1:], x]),
        lambda x: np.roll(x, 1) - np.roll(x, -1) + np.roll(x, 3),
        lambda x: np.pad(x, 1),
    ],
    ids=by_line,
)
def test_a_symbol_may_be_zero_or_one(function):
    state = state_of(function, "f32[N]")
    for n in range(6):
        agrees(state, function, sample(n))


def test_a_clamp_that_large_sizes_never_need_is_a_requirement():
    state = state_of(lambda x: x[:3] + x[-1], "f32[N]")
    agrees(state, lambda x: x[:3] + x[-1], sample(3))
    with pytest.raises(ArgumentError, match=r"a slice at test_views.py:\d+ needs N >= 3, but N = 2"):
        interpret(state, sample(2))


MODES = ("valid", "same", "full")
VIEWS = [
    lambda x: (x[1], x[:, -1], x[..., None, 2], x[None, 1, ::-1], x[1, 2, 3], x[1, 2, 3, ...]),
    lambda x: (x.T, x.mT, x.transpose(1, 0, 2), x.transpose((2, 0, 1)), np.moveaxis(x, 0, -1), np.swapaxes(x, 0, 2)),
    lambda x: (x.reshape(6, 4), x.reshape(-1), x.reshape((4, -1, 1)), np.reshape(x, (3, 2, 2, 2)), x.ravel()),
    lambda x: (x.T.reshape(-1), x[:, 1:].reshape(2, -1), x[:, :, 1:].reshape(3, 6), x.reshape(4, 6, order="F")),
    lambda x: (x.flatten(), x.T.flatten("F"), x[..., ::2].ravel(), (x.reshape(-1) + 1).reshape(x.shape) * x),
    lambda x: (np.expand_dims(x, (0, 2)), x[:1].squeeze(), np.squeeze(x[:, :1], 1), np.atleast_2d(x[0, 0])),
    lambda x: (np.flip(x), np.flip(x, 1), np.fliplr(x), np.broadcast_to(x[0, :, :1], (2, 3, 5))),
    lambda x: (
        np.concatenate([x, x[:, :1] * 2, x], axis=1),
        np.stack([x[0], x[1] + 1], -1),
        np.concatenate([x, x], None),
    ),
    lambda x: (np.hstack([x[0], x[1]]), np.vstack([x[0, 0], x[1]]), np.array([x[0, 0, 0], 2, x[1, 1, 1]])),
    lambda x: (
        *np.split(x, 2, axis=-1),
        *np.split(x, [1, 2], 1),
        x.diagonal(1, 1, 2),
        np.diag(x[0]),
        np.diag(x[0, 0], -1),
    ),
    lambda x: (
        np.roll(x, 2, 1),
        np.roll(x, (1, -1), (0, 2)),
        np.roll(x, 5),
        np.repeat(x, 2, 1),
        np.tile(x[0], (2, 1, 2)),
    ),
    lambda x: tuple(np.pad(x[0], ((1, 2), (0, 1)), mode) for mode in ("constant", "edge", "wrap", "reflect")),
    lambda x: (np.tril(x), np.triu(x, 1), np.diff(x, 2), np.lib.stride_tricks.sliding_window_view(x, 2, axis=1)),
    lambda x: (x.shape, x.size, x.ndim, len(x), x.dtype, np.size(x, 1), x.itemsize),
    lambda x: (
        np.arange(x.size),
        np.arange(9, len(x), -2, dtype="f4"),
        np.arange(0, 1, 0.3),
        np.linspace(0, 1, len(x) + 3),
    ),
    lambda x: (np.eye(len(x), 3, 1), np.tri(3), np.identity(2, int), np.full((2, 4), x[0, 0]), np.ones_like(x, bool)),
    lambda x: (*np.meshgrid(x[0, 0], x[1, :, 0]), *np.broadcast_arrays(x, x[0, 0]), np.array([[1, 2], [3, 4]]).T),
    lambda x: (x * [1, 2, 3, 4], x + np.hanning(4), np.ascontiguousarray(x.T), np.asarray(x), np.array(x, float)),
    lambda x: (np.append(x, x[0]), np.column_stack([x[0], x[0, :, 0]]), np.indices(x.shape), x.nbytes, np.sinc(x)),
    lambda x: (np.fromfunction(lambda i, j: i * j / 2, x.shape[1:]), np.vectorize(math.erf)(x)),
    lambda x: [f(x[0, 0], x[1, 0, :n], m) for f in (np.convolve, np.correlate) for n in (2, 3) for m in MODES],
]


@pytest.mark.parametrize("function", VIEWS, ids=by_line)
def test_views_and_arrangements(function):
    def computed(x):
        return [part + 0 if isinstance(part, np.ndarray) else part for part in function(x)]

    for x in sample(2, 3, 4), sample(4, 3, 4).T[::2]:
        check(function, x)
        check(computed, x)
    agrees(state_of(function, "f32[2,M,4]"), function, sample(2, 3, 4))


def test_a_view_is_returned_as_a_view():
    x = sample(4, 6)
    state = state_of(lambda x: x[1:, ::-2].T, "f32[M,N]")
    assert not state.statements and np.shares_memory(interpret(state, x), x)


def test_a_reshape_writes_through_only_where_numpy_makes_a_view():
    def write(x):
        x.reshape(-1)[3] = 7
        x.T.reshape(-1)[4] = 8
        x[:, ::2].reshape(-1)[5] = 9
        x[:, ::2].ravel()[0] = 10
        x[:, :3].reshape(-1)[1] = 11
        x.flatten()[2] = 12
        np.asarray(x)[2, 1] = 13
        x.astype(x.dtype)[2, 3] = 14

    check(write, sample(3, 4))
    check(write, sample(4, 3).T)
    with pytest.raises(Unsupported, match="reshaped"):
        state_of(write, "f32[M,4]")


def shift(x):
    x[1:] = x[:-1]


def transposed(x):
    np.add(x, x.T, out=x)


def by_first_row(x):
    x -= x[0]


def mirrored_mask(x):
    x[x[::-1] > 0] = 0


def interleaved(x):
    x[::2] = x[1::2]


def same_elements(x):
    x[1:] = x[1:] * x[1:] + x[0]


@pytest.mark.parametrize(
    ("function", "temporaries"),
    [(shift, 1), (transposed, 1), (by_first_row, 1), (mirrored_mask, 1), (interleaved, 0), (same_elements, 0)],
)
def test_overlap_takes_a_temporary_only_when_it_must(function, temporaries):
    state = check(function, sample(4, 4))
    assert len(state.statements) == 1 + temporaries and len(state.arrays) == 1 + temporaries


def test_masks():
    def masked(x, rows):
        x[x < 0] = 0.5
        x[rows] *= 3
        x[:, x[0] > 1] = x[1, 1]
        x[2, x[1] > 1] += 1
        np.fill_diagonal(x, x[0, 1])

    check(masked, sample(3, 4), np.array([True, False, True]))


GATHERS = [
    lambda x, i: (x[i], x[:, i], x[i, i], x[i, :, i], x[:, i, i], x[i[:, None], i], x[1, :, i], x[..., i, None]),
    lambda x, i: (x[i[0]], x[i[1], i[0]], x[i[0], 1:, i[1]], x[[2, 0]], x[::-1, 1:][i], (x + 1)[i], x.reshape(-1)[i]),
    lambda x, i: (x[np.arange(len(i)), i], np.take(x, i, 1), x.take(i), np.take_along_axis(x, i[None, :, None], 1)),
    lambda x, i: (x.reshape(6, 6)[i[0]], x.reshape(6, 6)[i[1]][i], x[i[i]], np.array([5.0, 6, 7])[i]),
]


@pytest.mark.parametrize("function", GATHERS, ids=by_line)
def test_index_arrays(function):
    check(function, sample(3, 3, 4), np.array([2, -1, 0], np.int32))


def test_writes_through_index_arrays():
    def scatter(x, i, v):
        x[i] = v
        x[i] += 1
        np.add.at(x, i, x[:3])
        x[i] = x[:3]
        i[i] = i[::-1]

    check(scatter, sample(4), np.array([2, 0, 2]), sample(3, seed=1))


KEYS = [
    lambda n, i: (np.arange(n), i),
    lambda n, i: (i, np.arange(n)[::-1]),
    lambda n, i: (np.arange(n), np.arange(n)),
    lambda n, i: (np.arange(n)[:, None], i),
    lambda n, i: np.ix_(np.arange(1, n), np.arange(0, n, 2)),
    lambda n, i: (np.arange(n) // 2, 1),
    lambda n, i: (2 * np.arange(n) - n, 0),
    lambda n, i: (np.arange(n) * 0, np.arange(1)),
    lambda n, i: (np.arange(2)[:, None] + np.arange(n - 1), i[0]),
    lambda n, i: np.broadcast_to(np.arange(n), (2, n)),
]


@pytest.mark.parametrize("key", KEYS, ids=by_line)
@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_writes_through_index_arrays_with_formulas_which_may_repeat(key, target):
    def update(x, i):
        at = key(len(x), i)
        x[at] += 1
        x[at] = x.T[at] * 2
        np.add.at(x, at, x[::-1][at])

    jitted = jit(update, target=target)
    for n in 4, 6, 7:
        found, expected, i = sample(n, n, dtype="i8"), sample(n, n, dtype="i8"), np.arange(n) ** 2 % 3 - 1
        jitted(found, i)
        update(expected, i)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_a_bad_index_is_a_fault(bad):
    state = state_of(lambda x, i: x[i], "f32[N]", "i64[M]")
    with pytest.raises(DataError, match="out of bounds for axis 0 of x"):
        interpret(state, sample(4), np.array([0, bad]))


def test_indices_that_pick_nothing_are_in_bounds():
    def pick(x, columns):
        return x[np.indices(columns.shape, sparse=True)[0], columns]

    assert jit(pick, target="cpu")(np.ones((0, 3)), np.zeros((0, 1), np.int64)).shape == (0, 1)


def test_affine_subscripts_need_no_check():
    state = state_of(lambda x: x[-1] + x[1:][0], "f32[N]")
    assert not any(isinstance(node, Checked) for node in postorder([state.statements["S0"].body.value]))
    with pytest.raises(DataError, match="index 4 is out of bounds"):
        state_of(lambda x: x[4], "f32[4]")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(5, -1),
        lambda x: x.reshape(-1, -1),
        lambda x: x[0, 0, 0],
        lambda x: x[::0],
        lambda x: x.sum(2),
        lambda x: x.transpose(0, 0),
        lambda x: x.squeeze(0),
        lambda x: np.concatenate([x, x.T]),
        lambda x: np.zeros(-1),
        lambda x: x[x],
    ],
    ids=by_line,
)
def test_what_numpy_refuses_is_refused(function):
    with pytest.raises((ValueError, IndexError)):
        function(sample(3, 4))
    with pytest.raises(ArgumentError):
        state_of(function, "f32[3,4]")
