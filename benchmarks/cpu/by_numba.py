"""Numba's side. It gets the same function wherever it can compile that, and else these loops."""

import ast
import inspect
import math
from collections import Counter
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import prange

# In each nest, the outermost loop that holds another and whose iterations are independent. `i#2` is the second `i`.
PARALLEL = {
    "add_product": "i", "correlation": "j p", "covariance": "j p", "diffuse": "i", "doitgen": "p",
    "fdtd_2d": "i i#2 i#3", "floyd_warshall": "i", "gemm": "i", "gesummv": "i", "gramschmidt": "j",
    "half_step": "i", "jacobi_2d": "i i#2", "lu": "j#2", "ludcmp": "j#2", "mvt": "i i#2", "smooth_rows": "i i#2",
    "symm": "j", "syr2k": "i", "syrk": "i", "trmm": "j", "two_mm": "i",
}  # fmt: skip
# Numba's parallel array operations cannot broadcast, so here only the loops are parallel.
BROADCASTING = "correlation"


def compiled(function: Callable[..., Any], parallel: bool) -> Any:
    """`function` under `njit`, together with the Python functions that it calls."""
    names = {**function.__globals__, "prange": prange}
    for name in function.__code__.co_names:
        if isinstance(names.get(name), FunctionType):
            names[name] = compiled(names[name], parallel)
    exec(compile(with_prange(function), function.__code__.co_filename, "exec"), names)
    only_loops = parallel and function.__name__ == BROADCASTING
    options = {"numpy": False, "inplace_binop": False} if only_loops else parallel
    return numba.njit(names[function.__name__], parallel=options)


def with_prange(function: Callable[..., Any]) -> ast.Module:
    """The function's source, with `prange` in the loops that `PARALLEL` names."""
    tree, seen, loops = ast.parse(inspect.getsource(function)), Counter[str](), {}
    for loop in sorted((node for node in ast.walk(tree) if isinstance(node, ast.For)), key=lambda node: node.lineno):
        seen[name := ast.unparse(loop.target)] += 1
        loops[name if seen[name] == 1 else f"{name}#{seen[name]}"] = loop
    for name in PARALLEL.get(function.__name__, "").split():
        loops[name].iter.func.id = "prange"
    return tree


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


def sgemm(a, b):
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


def gemver(alpha, beta, A, u1, v1, u2, v2, w, x, y, z):
    n = len(A)
    for i in prange(n):
        for j in range(n):
            A[i, j] += u1[i] * v1[j] + u2[i] * v2[j]
    for i in prange(n):
        for j in range(n):
            x[i] += beta * A[j, i] * y[j]
    x += z
    for i in prange(n):
        for j in range(n):
            w[i] += alpha * A[i, j] * x[j]


REWRITTEN = {f.__name__: f for f in (bias_gelu, softmax, layer_norm, column_sum, sgemm, floyd_by_slices, gemver)}
