"""NumPy's side, where the function itself would be slow: whole-array operations wherever dependences allow."""

import math

import numpy as np

from benchmarks import time_programs
from benchmarks.polybench import stencils


def product_f16(a, b):
    """The BLAS has no product of halves."""
    return (a.astype(np.float32) @ b.astype(np.float32)).astype(np.float16)


def correlation(data, result):
    data -= data.mean(0)
    deviation = np.sqrt((data * data).mean(0))
    deviation[deviation <= 0.1] = 1
    data /= math.sqrt(len(data)) * deviation
    np.matmul(data.T, data, out=result)
    np.fill_diagonal(result, 1)


def covariance(data, result):
    data -= data.mean(0)
    np.divide(data.T @ data, len(data) - 1, out=result)


def gemm(alpha, beta, C, A, B):
    C *= beta
    C += alpha * (A @ B)


def gemver(alpha, beta, A, u1, v1, u2, v2, w, x, y, z):
    A += np.outer(u1, v1) + np.outer(u2, v2)
    x += beta * (y @ A) + z
    w += alpha * (A @ x)


def gesummv(alpha, beta, A, B, x, y):
    y[:] = alpha * (A @ x) + beta * (B @ x)


def symm(alpha, beta, C, A, B):
    gemm(alpha, beta, C, np.tril(A) + np.tril(A, -1).T, B)


def syr2k(alpha, beta, C, A, B):
    half = A @ B.T
    np.copyto(C, beta * C + alpha * (half + half.T), where=np.tri(len(C), dtype=bool))


def syrk(alpha, beta, C, A):
    np.copyto(C, beta * C + alpha * (A @ A.T), where=np.tri(len(C), dtype=bool))


def trmm(alpha, A, B):
    B += np.tril(A, -1).T @ B
    B *= alpha


def two_mm(alpha, beta, A, B, C, D):
    gemm(alpha, beta, D, A @ B, C)


def three_mm(A, B, C, D, G):
    np.matmul(A @ B, C @ D, out=G)


def atax(A, x, y):
    y[:] = (A @ x) @ A


def bicg(A, p, r, q, s):
    q[:], s[:] = A @ p, r @ A


def doitgen(A, C):
    A[:] = (A.reshape(-1, len(C)) @ C).reshape(A.shape)


def mvt(A, x1, x2, y1, y2):
    x1 += A @ y1
    x2 += y2 @ A


def cholesky(A):
    for j in range(len(A)):
        A[j:, j] -= A[j:, :j] @ A[j, :j]
        A[j:, j] /= math.sqrt(A[j, j])


def durbin(r, y):
    reflection, error = -r[0], 1.0
    y[0] = reflection
    for k in range(1, len(r)):
        error *= 1 - reflection * reflection
        reflection = -(r[k] + r[k - 1 :: -1] @ y[:k]) / error
        y[:k] += reflection * y[k - 1 :: -1]
        y[k] = reflection


def gramschmidt(A, Q, R):
    for k in range(A.shape[1]):
        R[k, k] = math.sqrt(A[:, k] @ A[:, k])
        Q[:, k] = A[:, k] / R[k, k]
        R[k, k + 1 :] = Q[:, k] @ A[:, k + 1 :]
        A[:, k + 1 :] -= np.outer(Q[:, k], R[k, k + 1 :])


def lu(A):
    for k in range(len(A)):
        A[k, k:] -= A[k, :k] @ A[:k, k:]
        A[k + 1 :, k] = (A[k + 1 :, k] - A[k + 1 :, :k] @ A[:k, k]) / A[k, k]


def ludcmp(A, b, x):
    lu(A)
    y = np.empty_like(b)
    for i in range(len(A)):
        y[i] = b[i] - A[i, :i] @ y[:i]
    for i in reversed(range(len(A))):
        x[i] = (y[i] - A[i, i + 1 :] @ x[i + 1 :]) / A[i, i]


def trisolv(L, b, x):
    for i in range(len(L)):
        x[i] = (b[i] - L[i, :i] @ x[:i]) / L[i, i]


def _smooth_down(alpha, source, target):
    decay = math.exp(-alpha)
    gain = (1 - decay) ** 2 / (1 + 2 * alpha * decay - decay * decay)
    x1 = y1 = y2 = 0.0
    for j, row in enumerate(source):
        target[j] = y = gain * row + gain * decay * (alpha - 1) * x1 + 2 * decay * y1 - decay * decay * y2
        x1, y1, y2 = row, y, y1
    x1 = x2 = y1 = y2 = 0.0
    for j in reversed(range(len(source))):
        y = gain * decay * (alpha + 1) * x1 - gain * decay * decay * x2 + 2 * decay * y1 - decay * decay * y2
        target[j] += y
        x1, x2, y1, y2 = source[j], x1, y, y1


def deriche(alpha, image, result):
    across = np.empty_like(image)
    _smooth_down(alpha, image.T, across.T)
    _smooth_down(alpha, across, result)


def nussinov(bases, table):
    """A diagonal at a time. `starts[i, d]` and `ends[j, d]` hold the entries of span `d` from `i` and up to `j`."""
    n = len(bases)
    starts, ends = np.zeros((2, n, n), table.dtype)
    table[:] = 0
    for d in range(1, n):
        best = (starts[: n - d, :d] + ends[d:, d - 1 :: -1]).max(1)
        if d > 1:
            best = np.maximum(best, starts[1 : n - d + 1, d - 2] + (bases[: n - d] + bases[d:] == 3))
        starts[: n - d, d] = ends[d:, d] = best
        np.fill_diagonal(table[:, d:], best)


def _half_step(source, target, along, across):
    n = len(source)
    ratio, offset = np.zeros((n, n - 2)), np.ones((n, n - 2))
    right = across * (source[:-2] + source[2:]) + (1 - 2 * across) * source[1:-1]
    target[1:-1, 0] = target[1:-1, -1] = 1
    for j in range(1, n - 1):
        pivot = 1 + 2 * along - along * ratio[j - 1]
        ratio[j], offset[j] = along / pivot, (right[:, j] + along * offset[j - 1]) / pivot
    for j in range(n - 2, 0, -1):
        target[1:-1, j] = ratio[j] * target[1:-1, j + 1] + offset[j]


def adi(steps, down, across, u, v):
    for _ in range(steps):
        _half_step(u.T, v.T, down, across)
        _half_step(v, u, across, down)


def fdtd_2d(ex, ey, hz, source):
    for drive in source:
        ey[0] = drive
        time_programs.fdtd2d(ex, ey, hz, 1)


def heat_3d(steps, A, B):
    time_programs.heat3d(A, B, 2 * steps)


def jacobi_2d(steps, A, B):
    time_programs.jacobi2d(A, B, 2 * steps)


def seidel_2d(steps, A):
    """A diagonal `2*i + j` at a time, which is a slice of the flat array."""
    n, flat = len(A), A.reshape(-1)
    offsets = [down * n + across for down in (-1, 0, 1) for across in (-1, 0, 1)]
    for _ in range(steps):
        for front in range(3, 3 * (n - 2) + 1):
            start = max(1, (front - n + 3) // 2) * (n - 2) + front
            stop = min(n - 2, (front - 1) // 2) * (n - 2) + front + 1
            flat[start : stop : n - 2] = sum(flat[start + k : stop + k : n - 2] for k in offsets) / 9


def edit_distance(a, b, table):
    """A row at a time: a running minimum takes the place of the dependence on the left neighbour."""
    columns = np.arange(len(b) + 1, dtype=table.dtype)
    for i in range(1, len(a) + 1):
        np.minimum(table[i - 1, 1:] + 1, table[i - 1, :-1] + (a[i - 1] != b), out=table[i, 1:])
        table[i] = np.minimum.accumulate(table[i] - columns) + columns


floyd_warshall, jacobi_1d = time_programs.floyd_by_slices, stencils.jacobi_1d
