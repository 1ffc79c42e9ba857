"""Sweeps over grids, whose borders stay as they are unless a kernel says otherwise."""

import numpy as np

from benchmarks.polybench.problem import Problem


def half_step(source, target, along, across, ratio, offset):
    """One implicit step along the rows, explicit across them. The Thomas algorithm solves each row's system."""
    n = len(source)
    for i in range(1, n - 1):
        ratio[i, 0] = 0.0
        offset[i, 0] = target[i, 0] = 1.0
        for j in range(1, n - 1):
            right = across * (source[i - 1, j] + source[i + 1, j]) + (1 - 2 * across) * source[i, j]
            pivot = 1 + 2 * along - along * ratio[i, j - 1]
            ratio[i, j] = along / pivot
            offset[i, j] = (right + along * offset[i, j - 1]) / pivot
        target[i, n - 1] = 1.0
        for j in range(n - 2, 0, -1):
            target[i, j] = ratio[i, j] * target[i, j + 1] + offset[i, j]


def adi(steps, down, across, u, v):
    """Diffusion by alternating directions, with the border held at 1. `v` holds the half steps."""
    ratio = np.empty_like(u)
    offset = np.empty_like(u)
    for _ in range(steps):
        half_step(u.T, v.T, down, across, ratio, offset)
        half_step(v, u, across, down, ratio, offset)


def fdtd_2d(ex, ey, hz, source):
    """Maxwell's equations on a staggered grid, driven along the first row."""
    m, n = hz.shape
    for t in range(len(source)):
        for j in range(n):
            ey[0, j] = source[t]
        for i in range(1, m):
            for j in range(n):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
        for i in range(m):
            for j in range(1, n):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
        for i in range(m - 1):
            for j in range(n - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])


def diffuse(u, result):
    n = len(u)
    for i in range(1, n - 1):
        for j in range(1, n - 1):
            for k in range(1, n - 1):
                around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                result[i, j, k] = 0.25 * u[i, j, k] + 0.125 * (around + u[i, j, k - 1] + u[i, j, k + 1])


def heat_3d(steps, A, B):
    """The heat equation, explicitly, from A to B and back."""
    for _ in range(steps):
        diffuse(A, B)
        diffuse(B, A)


def jacobi_1d(steps, A, B):
    """Averages of three, from A to B and back."""
    for _ in range(steps):
        B[1:-1] = (A[:-2] + A[1:-1] + A[2:]) / 3
        A[1:-1] = (B[:-2] + B[1:-1] + B[2:]) / 3


def jacobi_2d(steps, A, B):
    """Averages of five, from A to B and back."""
    n = len(A)
    for _ in range(steps):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                B[i, j] = 0.2 * (A[i, j] + A[i - 1, j] + A[i + 1, j] + A[i, j - 1] + A[i, j + 1])
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                A[i, j] = 0.2 * (B[i, j] + B[i - 1, j] + B[i + 1, j] + B[i, j - 1] + B[i, j + 1])


def seidel_2d(steps, A):
    """Averages of nine, in place, so that each sees the new values above it and to its left."""
    n = len(A)
    for _ in range(steps):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                above = A[i - 1, j - 1] + A[i - 1, j] + A[i - 1, j + 1]
                below = A[i + 1, j - 1] + A[i + 1, j] + A[i + 1, j + 1]
                A[i, j] = (above + A[i, j - 1] + A[i, j] + A[i, j + 1] + below) / 9


# Each reads the interior of its grid once and writes it once. A second grid is only written.
PROBLEMS = [
    Problem(
        adi,
        ("T", 0.8, 0.4, "[N,N]", "[N,N]"),
        {"T": (3, 100), "N": (37, 2000)},
        elements=lambda T, N: 3 * (N - 2) ** 2,
        operations=lambda T, N: 2 * T * 8 * (N - 2) ** 2,
    ),
    Problem(
        fdtd_2d,
        ("[M,N]", "[M,N]", "[M,N]", "[T]"),
        {"T": (5, 100), "M": (35, 4000), "N": (37, 5200)},
        elements=lambda T, M, N: 6 * (M - 1) * (N - 1),
        operations=lambda T, M, N: T * 8 * (M - 1) * (N - 1),
    ),
    Problem(
        heat_3d,
        ("T", "[N,N,N]", "[N,N,N]"),
        {"T": (3, 8), "N": (13, 512)},
        elements=lambda T, N: 3 * (N - 2) ** 3,
        operations=lambda T, N: 2 * T * 7 * (N - 2) ** 3,
    ),
    Problem(
        jacobi_1d,
        ("T", "[N]", "[N]"),
        {"T": (5, 100), "N": (1031, 2**24)},
        elements=lambda T, N: 3 * (N - 2),
        operations=lambda T, N: 2 * T * 3 * (N - 2),
    ),
    Problem(
        jacobi_2d,
        ("T", "[N,N]", "[N,N]"),
        {"T": (3, 32), "N": (37, 8192)},
        elements=lambda T, N: 3 * (N - 2) ** 2,
        operations=lambda T, N: 2 * T * 5 * (N - 2) ** 2,
    ),
    Problem(
        seidel_2d,
        ("T", "[N,N]"),
        {"T": (3, 100), "N": (37, 2000)},
        elements=lambda T, N: 2 * (N - 2) ** 2,
        operations=lambda T, N: T * 9 * (N - 2) ** 2,
    ),
]
