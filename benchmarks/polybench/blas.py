"""Routines of the BLAS. A symmetric or triangular matrix is held in its lower triangle."""

from benchmarks.polybench.problem import Problem, triangle


def gemm(alpha, beta, C, A, B):
    """C = alpha A B + beta C"""
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            C[i, j] *= beta
        for k in range(A.shape[1]):
            for j in range(C.shape[1]):
                C[i, j] += alpha * A[i, k] * B[k, j]


def gemver(alpha, beta, A, u1, v1, u2, v2, w, x, y, z):
    """A += u1 v1' + u2 v2', then x += beta A' y + z, then w += alpha A x"""
    n = len(A)
    A += u1[:, None] * v1 + u2[:, None] * v2
    for i in range(n):
        for j in range(n):
            x[i] += beta * A[j, i] * y[j]
    x += z
    for i in range(n):
        for j in range(n):
            w[i] += alpha * A[i, j] * x[j]


def gesummv(alpha, beta, A, B, x, y):
    """y = alpha A x + beta B x"""
    n = len(x)
    for i in range(n):
        first = 0.0
        second = 0.0
        for j in range(n):
            first += A[i, j] * x[j]
            second += B[i, j] * x[j]
        y[i] = alpha * first + beta * second


def symm(alpha, beta, C, A, B):
    """C = alpha A B + beta C, for a symmetric A"""
    m, n = C.shape
    for i in range(m):
        for j in range(n):
            below = 0.0
            for k in range(i):
                C[k, j] += alpha * A[i, k] * B[i, j]
                below += A[i, k] * B[k, j]
            C[i, j] = beta * C[i, j] + alpha * (below + A[i, i] * B[i, j])


def syr2k(alpha, beta, C, A, B):
    """C = alpha (A B' + B A') + beta C, for a symmetric C"""
    n, m = A.shape
    for i in range(n):
        for j in range(i + 1):
            C[i, j] *= beta
        for k in range(m):
            for j in range(i + 1):
                C[i, j] += alpha * (A[i, k] * B[j, k] + B[i, k] * A[j, k])


def syrk(alpha, beta, C, A):
    """C = alpha A A' + beta C, for a symmetric C"""
    n, m = A.shape
    for i in range(n):
        C[i, : i + 1] *= beta
        for k in range(m):
            C[i, : i + 1] += alpha * A[i, k] * A[: i + 1, k]


def trmm(alpha, A, B):
    """B = alpha A' B, for a triangular A with ones on its diagonal"""
    m, n = B.shape
    for i in range(m):
        for j in range(n):
            for k in range(i + 1, m):
                B[i, j] += A[k, i] * B[k, j]
            B[i, j] *= alpha


PROBLEMS = [
    Problem(
        gemm,
        (1.5, 1.2, "[M,N]", "[M,K]", "[K,N]"),
        {"M": (35, 2000), "N": (37, 2300), "K": (33, 2600)},
        elements=lambda M, N, K: 2 * M * N + M * K + K * N,
        operations=lambda M, N, K: M * N * K,
    ),
    Problem(
        gemver,
        (1.5, 1.2, "[N,N]", *["[N]"] * 8),
        {"N": (67, 8000)},
        elements=lambda N: 2 * N * N + 10 * N,
        operations=lambda N: 4 * N * N,
    ),
    Problem(
        gesummv,
        (1.5, 1.2, "[N,N]", "[N,N]", "[N]", "[N]"),
        {"N": (67, 8000)},
        elements=lambda N: 2 * N * N + 2 * N,
        operations=lambda N: 2 * N * N,
    ),
    Problem(
        symm,
        (1.5, 1.2, "[M,N]", "[M,M]", "[M,N]"),
        {"M": (35, 2000), "N": (37, 2600)},
        elements=lambda M, N: 3 * M * N + triangle(M),
        operations=lambda M, N: M * M * N,
    ),
    Problem(
        syr2k,
        (1.5, 1.2, "[N,N]", "[N,M]", "[N,M]"),
        {"N": (37, 2600), "M": (35, 2000)},
        elements=lambda N, M: 2 * triangle(N) + 2 * N * M,
        operations=lambda N, M: 2 * triangle(N) * M,
    ),
    Problem(
        syrk,
        (1.5, 1.2, "[N,N]", "[N,M]"),
        {"N": (37, 2600), "M": (35, 2000)},
        elements=lambda N, M: 2 * triangle(N) + N * M,
        operations=lambda N, M: triangle(N) * M,
    ),
    Problem(
        trmm,
        (1.5, "[M,M]", "[M,N]"),
        {"M": (35, 2000), "N": (37, 2600)},
        elements=lambda M, N: 2 * M * N + triangle(M - 1),
        operations=lambda M, N: triangle(M - 1) * N,
    ),
]
