"""Small programs that several test files schedule, and a way to run a schedule beside its source."""

import numpy as np

import polysched as ps
from polysched.testing import assert_agrees


def matmul(A, B, C):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            for k in range(A.shape[1]):
                C[i, j] += A[i, k] * B[k, j]


def increment(a):
    for i in range(a.shape[0]):
        a[i] += 1


def add_rows(x, y):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] += x[i, j]


def diagonal(A):
    for i in range(1, A.shape[0]):
        for j in range(A.shape[1] - 1):
            A[i, j] = A[i - 1, j + 1] + 1


def mirror(y):
    t = np.empty(6, y.dtype)
    for i in range(6):
        t[i] = 2 * i
    for i in range(6):
        y[i] = t[5 - i]


def smooth(x, y):
    t = np.empty_like(x)
    for p in range(x.shape[0]):
        t[p] = x[p] * 3
    for i in range(x.shape[0] - 2):
        y[i] = t[i] + t[i + 2]


def run(schedule, function, *args):
    """The module, once it has given on the simulator what the function gives."""
    assert_agrees(schedule, function, arguments=args)
    return schedule.compile(target="sim")


def run_auto(function, *args):
    """The schedule that `auto` chooses for these arguments, and its module, once that has run right."""
    schedule = ps.trace(function, *args).auto(target="sim")
    return schedule, run(schedule, function, *args)


def extents(schedule):
    return {name: loop.extent for name, loop in schedule.loops().items()}


def kernels_text(schedule):
    source = schedule.compile(target="sim").source
    return source[source.index('extern "C"') :]
