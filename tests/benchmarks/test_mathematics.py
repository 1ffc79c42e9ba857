"""The PolyBench kernels, run as plain Python, compute what they are named for."""

import copy
import functools

import numpy as np
import pytest
from numpy import tril, triu
from numpy.linalg import solve

from benchmarks.polybench import PROBLEMS


def symmetric(A):
    return tril(A) + tril(A, -1).T


def unit_lower(A):
    return tril(A, -1) + np.eye(len(A))


def distances(n):
    return abs(np.arange(n)[:, None] - np.arange(n))


def smoothing(alpha, n):
    def weight(d):
        return (1 + alpha * d) * np.exp(-alpha * d)

    return weight(distances(n)) / weight(abs(np.arange(-500, 500))).sum()


def correlation(data, _):
    deviation = data.std(0)
    result = np.cov((data / np.where(deviation <= 0.1, 1, deviation)).T, bias=True)
    np.fill_diagonal(result, 1)
    return result


def gemver(alpha, beta, A, u1, v1, u2, v2, w, x, y, z):
    A = A + np.outer(u1, v1) + np.outer(u2, v2)
    return w + alpha * A @ (x + beta * A.T @ y + z)


def shortest_paths(distance):
    for _ in range(len(distance).bit_length()):
        distance = np.minimum(distance, (distance[:, :, None] + distance).min(1))
    return distance


def nussinov(bases, table):
    @functools.cache
    def best(i, j):
        partners = [k for k in range(i + 2, j + 1) if bases[i] + bases[k] == 3]
        return max([best(i + 1, j), *(1 + best(i + 1, k - 1) + best(k + 1, j) for k in partners)]) if i < j else 0

    return np.array([[best(i, j) for j in range(len(table))] for i in range(len(table))])


def adi(steps, down, across, u, v):
    second = (distances(len(u)) == 1) - 2 * np.eye(len(u))
    second[[0, -1]] = 0
    for source, target, along, other in [(u.T, v.T, down, across), (v, u, across, down)] * steps:
        right = (source + other * second @ source)[1:-1]
        right[:, [0, -1]] = 1
        target[1:-1] = solve(np.eye(len(u)) - along * second, right.T).T
    return u


def fdtd_2d(ex, ey, hz, source):
    for value in source:
        ey[0] = value
        ey[1:] -= 0.5 * np.diff(hz, axis=0)
        ex[:, 1:] -= 0.5 * np.diff(hz, axis=1)
        hz[:-1, :-1] -= 0.7 * (np.diff(ex, axis=1)[:-1] + np.diff(ey, axis=0)[:, :-1])
    return hz


def jacobi(centre, neighbour, steps, A, B):
    inside = (slice(1, -1),) * A.ndim
    for u, result in [(A, B), (B, A)] * steps:
        around = sum(np.roll(u, shift, axis) for shift in (-1, 1) for axis in range(A.ndim))
        result[inside] = (centre * u + neighbour * around)[inside]
    return A


def seidel_2d(steps, A):
    for _, i, j in np.ndindex(steps, len(A) - 2, len(A) - 2):
        A[i + 1, j + 1] = A[i : i + 3, j : j + 3].mean()
    return A


# name: (the position of an output, its value in terms of the inputs)
CLOSED_FORMS = {
    "correlation": (1, correlation),
    "covariance": (1, lambda data, _: np.cov(data.T)),
    "gemm": (2, lambda a, b, C, A, B: a * A @ B + b * C),
    "gemver": (7, gemver),
    "gesummv": (5, lambda a, b, A, B, x, _: (a * A + b * B) @ x),
    "symm": (2, lambda a, b, C, A, B: a * symmetric(A) @ B + b * C),
    "syr2k": (2, lambda a, b, C, A, B: tril(a * (A @ B.T + B @ A.T) + b * C) + triu(C, 1)),
    "syrk": (2, lambda a, b, C, A: tril(a * A @ A.T + b * C) + triu(C, 1)),
    "trmm": (2, lambda a, A, B: a * unit_lower(A).T @ B),
    "two_mm": (5, lambda a, b, A, B, C, D: a * A @ B @ C + b * D),
    "three_mm": (4, lambda A, B, C, D, _: A @ B @ C @ D),
    "atax": (2, lambda A, x, _: A.T @ A @ x),
    "bicg": (4, lambda A, p, r, q, s: A.T @ r),
    "doitgen": (0, lambda A, C: A @ C),
    "mvt": (2, lambda A, x1, x2, y1, y2: x2 + A.T @ y2),
    "cholesky": (0, lambda A: np.linalg.cholesky(A) + triu(A, 1)),
    "durbin": (1, lambda r, _: solve(np.append(1, r)[distances(len(r))], -r)),
    "gramschmidt": (1, lambda A, *_: np.linalg.qr(A).Q * np.sign(np.diag(np.linalg.qr(A).R))),
    "ludcmp": (2, lambda A, b, _: solve(A, b)),
    "trisolv": (2, lambda L, b, _: solve(tril(L), b)),
    "deriche": (2, lambda a, image, _: smoothing(a, len(image)) @ image @ smoothing(a, image.shape[1])),
    "floyd_warshall": (0, shortest_paths),
    "nussinov": (1, nussinov),
    "adi": (3, adi),
    "fdtd_2d": (2, fdtd_2d),
    "heat_3d": (1, functools.partial(jacobi, 0.25, 0.125)),
    "jacobi_1d": (1, functools.partial(jacobi, 1 / 3, 1 / 3)),
    "jacobi_2d": (1, functools.partial(jacobi, 0.2, 0.2)),
    "seidel_2d": (1, seidel_2d),
}


def test_all_thirty_are_here():
    assert len(PROBLEMS) == 30
    assert set(PROBLEMS) == {*CLOSED_FORMS, "lu"}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_a_kernel_agrees_with_its_closed_form(name):
    problem, (position, formula) = PROBLEMS[name], CLOSED_FORMS[name]
    arguments = problem.inputs(problem.small, "f64")
    expected = formula(*copy.deepcopy(arguments))
    problem.function(*arguments)
    np.testing.assert_allclose(arguments[position], expected, rtol=1e-10, atol=1e-12)


def test_the_factors_of_lu_multiply_back():
    (A,) = PROBLEMS["lu"].inputs({"N": 11}, "f64")
    PROBLEMS["lu"].function(factors := A.copy())
    np.testing.assert_allclose(unit_lower(factors) @ triu(factors), A, atol=1e-14)
