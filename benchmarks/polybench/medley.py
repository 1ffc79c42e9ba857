"""A recursive filter and two dynamic programs."""

import math

import numpy as np

from benchmarks.polybench.problem import Problem


def smooth_rows(alpha, source, target):
    """Convolve each row with (1 + alpha |d|) exp(-alpha |d|), scaled to sum to 1, by a recursion from each end."""
    decay = math.exp(-alpha)
    gain = (1 - decay) ** 2 / (1 + 2 * alpha * decay - decay * decay)
    rows, columns = source.shape
    for i in range(rows):
        x1 = y1 = y2 = source.dtype.type(0)
        for j in range(columns):
            y = gain * source[i, j] + gain * decay * (alpha - 1) * x1 + 2 * decay * y1 - decay * decay * y2
            target[i, j] = y
            x1, y1, y2 = source[i, j], y, y1
    for i in range(rows):
        x1 = x2 = y1 = y2 = source.dtype.type(0)
        for j in range(columns - 1, -1, -1):
            y = gain * decay * (alpha + 1) * x1 - gain * decay * decay * x2 + 2 * decay * y1 - decay * decay * y2
            target[i, j] += y
            x1, x2, y1, y2 = source[i, j], x1, y, y1


def deriche(alpha, image, result):
    """Deriche's smoothing filter, along the rows and then along the columns."""
    across = np.empty_like(image)
    smooth_rows(alpha, image, across)
    smooth_rows(alpha, across.T, result.T)


def floyd_warshall(distance):
    """From the lengths of edges to the lengths of shortest paths."""
    n = len(distance)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                distance[i, j] = min(distance[i, j], distance[i, k] + distance[k, j])


def nussinov(bases, table):
    """table[i, j] is the most nested pairs that bases i to j can form. Two pair up if they add up to 3."""
    n = len(bases)
    table[:] = 0
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            table[i, j] = max(table[i, j - 1], table[i + 1, j])
            if j - i > 1 and bases[i] + bases[j] == 3:  # Neighbours cannot pair.
                table[i, j] = max(table[i, j], table[i + 1, j - 1] + 1)
            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])


PROBLEMS = [
    Problem(
        deriche,
        (0.25, "[H,W]", "[H,W]"),
        {"H": (35, 4320), "W": (67, 7680)},
        elements=lambda H, W: 2 * H * W,
        operations=lambda H, W: 18 * H * W,
    ),
    Problem(
        floyd_warshall,
        ("[N,N]",),
        {"N": (37, 2048)},
        elements=lambda N: 2 * N * N,
        operations=lambda N: 2 * N**3,
        makers={"distance": lambda random, shape: random.uniform(0.1, 10, shape)},
    ),
    Problem(
        nussinov,
        ("[N]", "[N,N]"),
        {"N": (37, 2500)},
        elements=lambda N: N + N * N,
        operations=lambda N: N**3 // 3,
        makers=dict.fromkeys(("bases", "table"), lambda random, shape: random.integers(0, 4, shape)),
        integral=True,
    ),
]
