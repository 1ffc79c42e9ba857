"""The programs that only the host's suite has, as a user of NumPy writes them."""

import numpy as np

BINS = 256


def blend(x, y, weight):
    return weight * x + (1 - weight) * y


def cumsum(x):
    return np.cumsum(x)


def argmax(x):
    return np.argmax(x)


def histogram(x):
    return np.histogram(x, BINS, (0, 1))[0]


def gram(x):
    return x.T @ x


def cholesky_numpy(a):
    return np.linalg.cholesky(a)


def solve(a, b):
    return np.linalg.solve(a, b)
