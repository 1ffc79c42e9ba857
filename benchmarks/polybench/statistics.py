"""Statistics of M variables, observed N times."""

import math

import numpy as np

from benchmarks.polybench.problem import Problem, triangle


def covariance(data, result):
    """Centre the columns of `data`, and put their sample covariances in `result`."""
    n, m = data.shape
    for j in range(m):
        total = 0.0
        for i in range(n):
            total += data[i, j]
        for i in range(n):
            data[i, j] -= total / n
    for p in range(m):
        for q in range(p, m):
            result[p, q] = 0.0
            for i in range(n):
                result[p, q] += data[i, p] * data[i, q]
            result[p, q] /= n - 1
            result[q, p] = result[p, q]


def correlation(data, result):
    """Centre and normalise the columns of `data`, and put their correlations in `result`."""
    n, m = data.shape
    mean = np.zeros(m, data.dtype)
    deviation = np.zeros(m, data.dtype)
    for j in range(m):
        for i in range(n):
            mean[j] += data[i, j]
        mean[j] /= n
        for i in range(n):
            deviation[j] += (data[i, j] - mean[j]) ** 2
        deviation[j] = math.sqrt(deviation[j] / n)
        if deviation[j] <= 0.1:  # A column that is nearly constant is not magnified.
            deviation[j] = 1.0
    data -= mean
    data /= math.sqrt(n) * deviation
    for p in range(m):
        result[p, p] = 1.0
        for q in range(p + 1, m):
            result[p, q] = 0.0
            for i in range(n):
                result[p, q] += data[i, p] * data[i, q]
            result[q, p] = result[p, q]


def one_flat_column(random, shape):
    data = random.uniform(-1, 1, shape)
    data[:, 0] *= 0.01
    return data


PROBLEMS = [
    Problem(
        function,
        ("[N,M]", "[M,M]"),
        {"N": (37, 3000), "M": (35, 2600)},
        elements=lambda N, M: 2 * N * M + M * M,
        operations=lambda N, M: N * triangle(M),
        makers={"data": one_flat_column},
    )
    for function in (correlation, covariance)
]
