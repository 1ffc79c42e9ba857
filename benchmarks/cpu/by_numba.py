"""Numba's side, serial and parallel: the function itself if it is made of loops, and else one of these."""

import ast
import inspect
import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numba
import numpy as np
from numba import prange

from benchmarks.cpu.cases import Case
from benchmarks.cpu.contender import Contender, callees
from benchmarks.cpu.programs import BINS

# Numba has no float16. It hands products and factorisations to the same BLAS that NumPy's column shows.
ABSENT = (
    "blend_f16", "product_f16", "product_f32", "product_f64", "gram", "attention", "covariance", "cholesky_numpy",
    "solve",
)  # fmt: skip
# These have no loop whose iterations are independent.
SERIAL = "cumsum", "trisolv", "seidel_2d", "edit_distance", "nussinov"
# In each nest, the outermost loop that holds another and whose iterations are independent. `i#2` is the second `i`.
PARALLEL = {"diffuse": "i", "fdtd_2d": "i i#2 i#3", "jacobi_2d": "i i#2"}
# A fold over a long array is cut into so many parts, which threads share.
PARTS = 16
# As in polysched, sums may be reordered and a division by zero raises nothing. Both let loops run in vectors.
OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "cache": True}


def contenders(case: Case, written: Collection[int]) -> dict[str, Contender]:
    if case.name in ABSENT:
        return {}
    function = globals().get(case.name, case.function)
    found = {"Numba": Contender(compiled(function, parallel=False))}
    if case.name not in SERIAL:
        found["Numba, parallel"] = Contender(compiled(function, parallel=True))
    return found


def compiled(function: Callable[..., Any], parallel: bool) -> Any:
    """`function` under `njit`, together with the functions of its module that it calls."""
    called = {name: compiled(one, parallel) for name, one in callees(function).items()}
    names = {**function.__globals__, **called, "prange": prange}
    exec(compile(with_prange(function), function.__code__.co_filename, "exec"), names)
    copy = names[function.__name__]
    copy.__qualname__ += "_parallel" * parallel  # Numba's cache goes by the name, and not by the options.
    return numba.njit(copy, parallel=parallel, **OPTIONS)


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
    """With constants of float32, as Python's would mean float64. `0.5 * (1 + tanh(u))` is `1 / (1 + exp(-2 * u))`."""
    result, scale = np.empty_like(x), np.float32(-2 * math.sqrt(2 / math.pi))
    for i in prange(len(x)):
        for j in range(x.shape[1]):
            v = x[i, j] + bias[j]
            result[i, j] = v / (np.float32(1) + np.exp(scale * (v + np.float32(0.044715) * v * v * v)))
    return result


def transpose_add(x, y):
    result, (rows, columns) = np.empty_like(y), y.shape
    for band in prange((rows + 31) // 32):
        for left in range(0, columns, 32):
            for i in range(32 * band, min(32 * band + 32, rows)):
                for j in range(left, min(left + 32, columns)):
                    result[i, j] = y[i, j] + x[j, i]
    return result


def nchw_to_nhwc(x):
    images, channels, height, width = x.shape
    result = np.empty((images, height, width, channels), x.dtype)
    for n in prange(images):
        for h in range(height):
            for w in range(width):
                for c in range(channels):
                    result[n, h, w, c] = x[n, c, h, w]
    return result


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
    totals = np.zeros((PARTS, x.shape[1]), x.dtype)
    for part in prange(PARTS):
        for i in range(part * len(x) // PARTS, (part + 1) * len(x) // PARTS):
            for j in range(x.shape[1]):
                totals[part, j] += x[i, j]
    return totals.sum(0)


def harris(image):
    two, (rows, columns) = np.float32(2), image.shape
    dx, dy = np.empty((rows - 2, columns - 2), image.dtype), np.empty((rows - 2, columns - 2), image.dtype)
    for i in prange(rows - 2):
        above, here, below = image[i], image[i + 1], image[i + 2]
        for j in range(columns - 2):
            dx[i, j] = above[j + 2] - above[j] + two * (here[j + 2] - here[j]) + below[j + 2] - below[j]
            dy[i, j] = below[j] - above[j] + two * (below[j + 1] - above[j + 1]) + below[j + 2] - above[j + 2]
    result = np.empty((rows - 4, columns - 4), image.dtype)
    for i in prange(rows - 4):
        for j in range(columns - 4):
            xx = yy = xy = np.float32(0)
            for down in range(3):
                for across in range(3):
                    x, y = dx[i + down, j + across], dy[i + down, j + across]
                    xx, yy, xy = xx + x * x, yy + y * y, xy + x * y
            result[i, j] = xx * yy - xy * xy - np.float32(0.04) * (xx + yy) * (xx + yy)
    return result


def argmax(x):
    places = np.empty(PARTS, np.int64)
    for part in prange(PARTS):
        first = part * len(x) // PARTS
        places[part] = first + np.argmax(x[first : (part + 1) * len(x) // PARTS])
    return places[np.argmax(x[places])]


def histogram(x):
    counts = np.zeros((PARTS, BINS), np.int64)
    for part in prange(PARTS):
        for value in x[part * len(x) // PARTS : (part + 1) * len(x) // PARTS]:
            if 0 <= value <= 1:
                counts[part, min(int(value * BINS), BINS - 1)] += 1
    return counts.sum(0)


def mvt(A, x1, x2, y1, y2):
    """In one pass along the rows."""
    n = len(A)
    totals = np.zeros((PARTS, n))
    for part in prange(PARTS):
        for i in range(part * n // PARTS, (part + 1) * n // PARTS):
            along, weight = 0.0, y2[i]
            for j in range(n):
                along += A[i, j] * y1[j]
                totals[part, j] += A[i, j] * weight
            x1[i] += along
    x2 += totals.sum(0)


def gemver(alpha, beta, A, u1, v1, u2, v2, w, x, y, z):
    """In two passes along the rows."""
    n = len(A)
    totals = np.zeros((PARTS, n))
    for part in prange(PARTS):
        for i in range(part * n // PARTS, (part + 1) * n // PARTS):
            for j in range(n):
                A[i, j] += u1[i] * v1[j] + u2[i] * v2[j]
            for j in range(n):
                totals[part, j] += A[i, j] * y[i]
    x += beta * totals.sum(0) + z
    for i in prange(n):
        along = 0.0
        for j in range(n):
            along += A[i, j] * x[j]
        w[i] += alpha * along


def trisolv(L, b, x):
    for i in range(len(L)):
        known = 0.0
        for j in range(i):
            known += L[i, j] * x[j]
        x[i] = (b[i] - known) / L[i, i]


def floyd_warshall(distance):
    for k in range(len(distance)):
        row = distance[k].copy()
        for i in prange(len(distance)):
            to_pivot = distance[i, k]
            for j in range(len(distance)):
                distance[i, j] = min(distance[i, j], to_pivot + row[j])
