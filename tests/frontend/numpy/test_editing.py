"""NumPy's functions that put elements in, take them out or lay out grids, and the rarer options of the others."""

import copy

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from polysched.errors import DataError, Unsupported
from polysched.testing import interpret
from tests.support.tracing import agrees, check, sample, state_of

POSITIONS = np.array([3, -1, 0, 3, 1])

CASES = {
    "delete one": lambda a, k: (np.delete(a, 1, 0), np.delete(a, -1, 1), np.delete(a, 7), np.delete(a, k[1], 1)),
    "delete several": lambda a, k: (np.delete(a, np.s_[::2], 0), np.delete(a, [0, -1, 0], 1), np.delete(a, k, 0)),
    "delete each": lambda a, k: np.array([np.delete(a[0], i).prod() for i in range(a.shape[1])]),
    "insert once": lambda a, k: (
        np.insert(a, 0, 1, axis=1), np.insert(a, -1, a[:, 0], axis=1), np.insert(a, [2], a[:2], axis=0),
        np.insert(a[0], k[1], [7, 8]), np.insert(k, 5, 2.5),
    ),
    "insert several": lambda a, k: (np.insert(a, k, 0, axis=0), np.insert(a[0], k, a[1]), np.insert(a, [1, 1], 9)),
    "block": lambda a, k: (np.block([[a, a[:, :1]], [k, 2]]), np.block([k, 1.5]), np.block(a)),
    "choose": lambda a, k: (np.choose(abs(k) % 2, [a, 0]), k.choose(a, mode="wrap"), np.choose(k, [1, 2], mode="clip")),
    "put": lambda a, k: (np.put(a, k, [1, 2]), a.put(k * 9, 5, mode="clip")),
    "take": lambda a, k: (a.take(k * 9, mode="wrap"), np.take(a, k * 2, axis=0, mode="clip")),
    "positions": lambda a, k: (np.ravel_multi_index((abs(k), k % 5), a.shape), np.isin(k, [0, 3]), np.isin(a, a[1])),
    "triangles": lambda a, k: (a[np.triu_indices(4, 1)], np.tril_indices(5, -2, 2), a[np.tril_indices_from(a, 2)]),
    "empty triangles": lambda a, k: (np.triu_indices(2, 3), np.triu_indices(4, -1, 2), np.tril_indices(0)),
    "axes": lambda a, k: (np.atleast_3d(k), np.rollaxis(a[None], 2), np.diagflat(a[:2, :2]), np.array(k, ndmin=2)),
    "differences": lambda a, k: (np.ediff1d(a), np.ediff1d(k, [7, 8], 0), np.unwrap(a * 4), np.unwrap(a, period=1)),
    "grids": lambda a, k: (np.mgrid[0:1:5j, 0 : len(a)], np.ogrid[-1:1:0.3, a[0, 0] : 2 : 3j], np.mgrid[0:1:0.25]),
    "meshes": lambda a, k: (np.meshgrid(k, range(len(a)), sparse=True), np.indices(a.shape, sparse=True)),
    "spaced": lambda a, k: (np.linspace(-3, 4, 4, dtype=int), np.linspace(0, a[0, 0], 5, retstep=True)),
    "ranges": lambda a, k: (np.r_[0:3, k, 0:1:4j], np.array(range(len(a)))),
    "sizes in arrays": lambda a, k: (np.zeros(np.array(a.shape) + 2), np.split(k, np.array([1, 3]))),
    "padding": lambda a, k: (np.pad(a, (1, 2), constant_values=(5, 6)), np.pad(a, 1, constant_values=((1, 2), (3, 4)))),
    "repeats": lambda a, k: (np.repeat(a, [1, 0, 3, 2], axis=0), np.convolve(a[0, :2], k, "same")),
    "gradients": lambda a, k: (np.gradient(a, 0.5, edge_order=2), np.gradient(a, np.arange(5) ** 2, axis=1)),
    "uneven ends": lambda a, k: np.gradient(a, abs(a[:, 0]).cumsum(), 2.0, edge_order=2),
    "polynomials": lambda a, k: (np.vander(k), np.vander(a[0], 3, True)),
    "fits": lambda a, k: (np.polyfit(a[0], a[1], 2), np.polyfit(k, a[0], 1)),
    "statistics": lambda a, k: (np.cov(a, bias=True), np.fix(a), a.item(1, 2), a.item(7), np.iterable(a[0, 0])),
    "NaN": lambda a, k: [f(np.where(k == 3, np.nan, a), 1) for f in (np.nancumsum, np.nancumprod, np.nanargmin)],
    "segments": lambda a, k: (np.add.reduceat(a, abs(k), axis=1), np.maximum.reduceat(k, [0, 2])),
    "copies": lambda a, k: (copy.copy(a.T), copy.deepcopy(k), np.fromiter((v * 2 for v in k), float)),
    "vectorize": lambda a, k: (np.vectorize(lambda v, n: v * n if v > 0 else 0.0)(a, k), np.vectorize(abs, "i")(k)),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(name):
    check(CASES[name], sample(4, 5, dtype=np.float64), POSITIONS)


def windows(a):
    rows, columns = a.strides
    frames = as_strided(a[0], (3, 2), (columns * 2, columns))
    patches = as_strided(a, (3, 4, 2, 3), a.strides * 2)
    across_rows = as_strided(a, (5, 4), (columns * 4, columns))
    return frames + 0, patches.sum((2, 3)), across_rows + 0, as_strided(a.T, (2, 3), (0, rows)) + 0


def test_windows_by_strides():
    a = sample(4, 6)
    agrees(state_of(windows, a), windows, a)
    with pytest.raises(Unsupported, match="outside the array"):
        state_of(lambda a: as_strided(a, (7, 4), (16, 4)), a)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, k: np.delete(a, k[0] + 1, 0),
        lambda a, k: np.insert(a, k * 2, 0, 0),
        lambda a, k: np.choose(k, a),
        lambda a, k: np.nanargmax(a * np.nan),
        lambda a, k: np.polyfit(k * 0 + 2, a[0], 1),
    ],
)
def test_values_that_have_no_answer_are_faults(function):
    arguments = sample(4, 5, dtype=np.float64), POSITIONS
    with pytest.raises(DataError):
        interpret(state_of(function, *arguments), *arguments)
