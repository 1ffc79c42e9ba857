"""Factorisations and triangular solves in several spellings, and inputs on which they are stable."""

import numpy as np


def cholesky_by_columns(a):
    for j in range(len(a)):
        a[j, j] = np.sqrt(a[j, j] - a[j, :j] @ a[j, :j])
        a[j + 1 :, j] = (a[j + 1 :, j] - a[j + 1 :, :j] @ a[j, :j]) / a[j, j]


def cholesky_with_a_choice(a):
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j] - sum(a[i, k] * a[j, k] for k in range(j))
            a[i, j] = np.sqrt(rest) if i == j else rest / a[j, j]


def whole_rows(a):
    for k in range(len(a) - 1):
        a[k + 1 :] -= np.outer(a[k + 1 :, k] / a[k, k], a[k])


def elimination(a, b):
    for k in range(len(a) - 1):
        for i in range(k + 1, len(a)):
            multiple = a[i, k] / a[k, k]
            for j in range(k + 1, len(a)):
                a[i, j] -= multiple * a[k, j]
            b[i] -= multiple * b[k]
            a[i, k] = 0


def stacked_lu(a):
    for k in range(a.shape[1] - 1):
        a[:, k + 1 :, k] /= a[:, k, k, None]
        a[:, k + 1 :, k + 1 :] -= a[:, k + 1 :, k, None] * a[:, k, None, k + 1 :]


def back_substitution(upper, b):
    for i in range(len(b) - 1, -1, -1):
        b[i] = (b[i] - upper[i, i + 1 :] @ b[i + 1 :]) / upper[i, i]


def pivoting_lu(a):
    for k in range(len(a) - 1):
        largest = k + np.argmax(np.abs(a[k:, k]))
        row = a[k].copy()
        a[k] = a[largest]
        a[largest] = row
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


def dominant(*shapes, dtype=np.float64):
    """Random arrays, of which the first has a heavy diagonal. None is symmetric."""
    random = np.random.default_rng(0)
    first, *others = (random.uniform(-1, 1, shape).astype(dtype) for shape in shapes)
    first += np.eye(first.shape[-1], dtype=dtype) * (2 + 3 * first.shape[-1] ** 0.5)
    return [first, *others]


def assert_same(function, run, arrays, tolerance=1e-12):
    """`run` leaves in copies of the arrays what Python does."""
    expected, found = ([array.copy() for array in arrays] for _ in range(2))
    function(*expected)
    result = run(*found)
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance)
    return result
