"""Numba's side. It gets the same function wherever it can compile that, and else these loops."""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import prange


def compiled(function: Callable[..., Any], parallel: bool) -> Any:
    """`function` under `njit`, together with the Python functions that it calls."""
    names = dict(function.__globals__)
    for name in function.__code__.co_names:
        if isinstance(names.get(name), FunctionType):
            names[name] = compiled(names[name], parallel)
    return numba.njit(FunctionType(function.__code__, names, function.__name__), parallel=parallel)


def bias_gelu(x, bias):
    """With constants of float32. Numba would compute in float64 if they were Python's."""
    v, half, one = x + bias, np.float32(0.5), np.float32(1)
    return half * v * (one + np.tanh(np.float32(math.sqrt(2 / math.pi)) * (v + np.float32(0.044715) * v * v * v)))


def softmax(x):
    result = np.empty_like(x)
    for i in prange(len(x)):
        largest, total = x[i].max(), np.float32(0)
        for j in range(x.shape[1]):
            result[i, j] = np.exp(x[i, j] - largest)
            total += result[i, j]
        for j in range(x.shape[1]):
            result[i, j] /= total
    return result


def layer_norm(x, gain, bias):
    result = np.empty_like(x)
    for i in prange(len(x)):
        mean, squares = np.float32(x[i].mean()), np.float32(0)
        for j in range(x.shape[1]):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        deviation = np.float32(math.sqrt(squares / x.shape[1] + 1e-5))
        for j in range(x.shape[1]):
            result[i, j] = (x[i, j] - mean) / deviation * gain[j] + bias[j]
    return result


def column_sum(x):
    total = np.zeros(x.shape[1], x.dtype)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            total[j] += x[i, j]
    return total


def matmul(a, b):
    """Numba hands `a @ b` to SciPy's BLAS, which NumPy's column shows already."""
    c = np.zeros((len(a), b.shape[1]), a.dtype)
    for i in prange(len(a)):
        for k in range(len(b)):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def floyd_by_slices(distance):
    for k in range(len(distance)):
        column, row = distance[:, k].copy(), distance[k].copy()
        for i in prange(len(distance)):
            for j in range(len(distance)):
                distance[i, j] = np.minimum(distance[i, j], column[i] + row[j])


REWRITTEN = {f.__name__: f for f in (bias_gelu, softmax, layer_norm, column_sum, matmul, floyd_by_slices)}
