"""Factorisations and linear systems. None pivots."""

import math

import numpy as np

from benchmarks.polybench.problem import Problem, dominant, positive_definite, triangle


def cholesky(A):
    """Overwrite the lower triangle of A with L, where A = L L'."""
    for i in range(len(A)):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[j, k]
            A[i, j] /= A[j, j]
        for k in range(i):
            A[i, i] -= A[i, k] * A[i, k]
        A[i, i] = math.sqrt(A[i, i])


def durbin(r, y):
    """Solve T y = -r, where T is the symmetric Toeplitz matrix whose first row is 1, r[0], r[1], ..."""
    reflected = np.empty_like(y)
    reflection = -r[0]
    error = 1.0
    y[0] = reflection
    for k in range(1, len(r)):
        error *= 1 - reflection * reflection
        residual = r[k]
        for i in range(k):
            residual += r[k - 1 - i] * y[i]
        reflection = -residual / error
        for i in range(k):
            reflected[i] = y[i] + reflection * y[k - 1 - i]
        for i in range(k):
            y[i] = reflected[i]
        y[k] = reflection


def gramschmidt(A, Q, R):
    """A = Q R, with orthonormal columns in Q. Only the upper triangle of R is written, and A is used up."""
    m, n = A.shape
    for k in range(n):
        squares = 0.0
        for i in range(m):
            squares += A[i, k] * A[i, k]
        R[k, k] = math.sqrt(squares)
        Q[:, k] = A[:, k] / R[k, k]
        for j in range(k + 1, n):
            R[k, j] = 0.0
            for i in range(m):
                R[k, j] += Q[i, k] * A[i, j]
            for i in range(m):
                A[i, j] -= Q[i, k] * R[k, j]


def lu(A):
    """Overwrite A with L and U, where A = L U and L has ones on its diagonal."""
    n = len(A)
    for i in range(n):
        for j in range(i):
            for k in range(j):
                A[i, j] -= A[i, k] * A[k, j]
            A[i, j] /= A[j, j]
        for j in range(i, n):
            for k in range(i):
                A[i, j] -= A[i, k] * A[k, j]


def ludcmp(A, b, x):
    """Solve A x = b, and leave the factors in A as `lu` does. Every sum is kept in one scalar."""
    n = len(A)
    for i in range(n):
        for j in range(i):
            rest = A[i, j]
            for k in range(j):
                rest -= A[i, k] * A[k, j]
            A[i, j] = rest / A[j, j]
        for j in range(i, n):
            rest = A[i, j]
            for k in range(i):
                rest -= A[i, k] * A[k, j]
            A[i, j] = rest
    y = np.empty_like(b)
    for i in range(n):
        rest = b[i]
        for j in range(i):
            rest -= A[i, j] * y[j]
        y[i] = rest
    for i in range(n - 1, -1, -1):
        rest = y[i]
        for j in range(i + 1, n):
            rest -= A[i, j] * x[j]
        x[i] = rest / A[i, i]


def trisolv(L, b, x):
    """Solve L x = b, for a lower triangular L."""
    for i in range(len(L)):
        x[i] = b[i]
        for j in range(i):
            x[i] -= L[i, j] * x[j]
        x[i] /= L[i, i]


def autocorrelations(random, shape):
    """Their magnitudes add up to less than a half, so the Toeplitz matrix is diagonally dominant."""
    return random.uniform(-0.45, 0.45, shape) / shape[0]


PROBLEMS = [
    Problem(
        cholesky,
        ("[N,N]",),
        {"N": (37, 2000)},
        elements=lambda N: 2 * triangle(N),
        operations=lambda N: N**3 // 6,
        makers={"A": positive_definite},
    ),
    Problem(
        durbin,
        ("[N]", "[N]"),
        {"N": (37, 4000)},
        elements=lambda N: 2 * N,
        operations=lambda N: N * N,
        makers={"r": autocorrelations},
    ),
    Problem(
        gramschmidt,
        ("[M,N]", "[M,N]", "[N,N]"),
        {"M": (37, 1200), "N": (35, 1000)},
        elements=lambda M, N: M * (3 * N - 1) + triangle(N),
        operations=lambda M, N: M * N * N,
        makers={"A": dominant},
    ),
    Problem(
        lu,
        ("[N,N]",),
        {"N": (37, 2000)},
        elements=lambda N: N * (2 * N - 1),
        operations=lambda N: N**3 // 3,
        makers={"A": dominant},
    ),
    Problem(
        ludcmp,
        ("[N,N]", "[N]", "[N]"),
        {"N": (37, 2000)},
        elements=lambda N: N * (2 * N + 1),
        operations=lambda N: N**3 // 3,
        makers={"A": dominant},
    ),
    Problem(
        trisolv,
        ("[N,N]", "[N]", "[N]"),
        {"N": (67, 4000)},
        elements=lambda N: triangle(N) + 2 * N,
        operations=lambda N: triangle(N),
        makers={"L": dominant},
    ),
]
