"""Chains of products of matrices and vectors."""

import numpy as np

from benchmarks.polybench.problem import Problem


def add_product(C, A, B):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def two_mm(alpha, beta, A, B, C, D):
    """D = alpha A B C + beta D"""
    AB = np.zeros((A.shape[0], B.shape[1]), A.dtype)
    add_product(AB, A, B)
    for i in range(D.shape[0]):
        for j in range(D.shape[1]):
            D[i, j] *= beta
            for k in range(C.shape[0]):
                D[i, j] += alpha * AB[i, k] * C[k, j]


def three_mm(A, B, C, D, G):
    """G = (A B) (C D)"""
    AB = np.zeros((A.shape[0], B.shape[1]), A.dtype)
    CD = np.zeros((C.shape[0], D.shape[1]), A.dtype)
    add_product(AB, A, B)
    add_product(CD, C, D)
    G[:] = 0.0
    add_product(G, AB, CD)


def atax(A, x, y):
    """y = A' A x"""
    m, n = A.shape
    y[:] = 0.0
    for i in range(m):
        row = 0.0
        for j in range(n):
            row += A[i, j] * x[j]
        for j in range(n):
            y[j] += A[i, j] * row


def bicg(A, p, r, q, s):
    """q = A p and s = A' r"""
    m, n = A.shape
    for j in range(n):
        s[j] = 0.0
    for i in range(m):
        q[i] = 0.0
        for j in range(n):
            q[i] += A[i, j] * p[j]
            s[j] += A[i, j] * r[i]


def doitgen(A, C):
    """A[r, q] = A[r, q] C, through one row of scratch space."""
    n = len(C)
    row = np.empty(n, A.dtype)
    for r in range(A.shape[0]):
        for q in range(A.shape[1]):
            for p in range(n):
                row[p] = 0.0
                for s in range(n):
                    row[p] += A[r, q, s] * C[s, p]
            for p in range(n):
                A[r, q, p] = row[p]


def mvt(A, x1, x2, y1, y2):
    """x1 += A y1 and x2 += A' y2"""
    n = len(A)
    for i in range(n):
        for j in range(n):
            x1[i] += A[i, j] * y1[j]
    for i in range(n):
        for j in range(n):
            x2[i] += A[j, i] * y2[j]


PROBLEMS = [
    Problem(
        two_mm,
        (1.5, 1.2, "[M,K]", "[K,N]", "[N,P]", "[M,P]"),
        {"M": (19, 1600), "N": (35, 1800), "K": (17, 2200), "P": (37, 2400)},
        elements=lambda M, N, K, P: M * K + K * N + N * P + 2 * M * P,
        operations=lambda M, N, K, P: M * N * (K + P),
    ),
    Problem(
        three_mm,
        ("[M,K]", "[K,N]", "[N,L]", "[L,P]", "[M,P]"),
        {"M": (19, 1600), "N": (35, 1800), "K": (17, 2000), "L": (13, 2400), "P": (37, 2200)},
        elements=lambda M, N, K, L, P: M * K + K * N + N * L + L * P + M * P,
        operations=lambda M, N, K, L, P: N * (M * K + L * P + M * P),
    ),
    Problem(
        atax,
        ("[M,N]", "[N]", "[N]"),
        {"M": (67, 7200), "N": (71, 8800)},
        elements=lambda M, N: M * N + 2 * N,
        operations=lambda M, N: 2 * M * N,
    ),
    Problem(
        bicg,
        ("[M,N]", "[N]", "[M]", "[M]", "[N]"),
        {"M": (67, 7200), "N": (71, 8800)},
        elements=lambda M, N: M * N + 2 * (M + N),
        operations=lambda M, N: 2 * M * N,
    ),
    Problem(
        doitgen,
        ("[R,Q,P]", "[P,P]"),
        {"R": (5, 250), "Q": (7, 220), "P": (35, 270)},
        elements=lambda R, Q, P: 2 * R * Q * P + P * P,
        operations=lambda R, Q, P: R * Q * P * P,
    ),
    Problem(
        mvt,
        ("[N,N]", *["[N]"] * 4),
        {"N": (67, 8000)},
        elements=lambda N: N * N + 6 * N,
        operations=lambda N: 2 * N * N,
    ),
]
