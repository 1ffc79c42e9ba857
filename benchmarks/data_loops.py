"""Loops that data ends, timed on the host beside the function itself and Numba."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cpu.cases import Case
from benchmarks.cpu.racing import OURS, race
from benchmarks.reporting import Row, print_table


def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


def collatz(starts, lengths):
    for i in range(len(starts)):
        n = starts[i]
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            lengths[i] += 1


def escape_times(points, counts):
    for i in range(len(points)):
        z = 0j
        for count in range(200):  # noqa: B007
            z = z * z + points[i]
            if z.real * z.real + z.imag * z.imag > 4:
                break
        counts[i] = count


def relax(u, tolerance):
    change = 1.0
    while change > tolerance:
        old = u.copy()
        u[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]) / 4
        change = np.abs(u - old).max()


def sparse_by_loops(starts, columns, values, x, y):
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]


def sparse_by_slices(starts, columns, values, x, y):
    for i in range(len(y)):
        y[i] = np.sum(values[starts[i] : starts[i + 1]] * x[columns[starts[i] : starts[i + 1]]])


def positives(x):
    return x[x > 0]


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape)


def _sparse(rows: int) -> list[Any]:
    """A square CSR matrix with up to 64 elements in a row, and two vectors."""
    random = np.random.default_rng(0)
    starts = np.cumsum([0, *random.integers(0, 65, rows)], dtype=np.int32)
    return [starts, random.integers(0, rows, starts[-1], np.int32), _noise(starts[-1]), _noise(rows), np.zeros(rows)]


def _case(function: Callable[..., Any], length: int, inputs: Callable[[int], list[Any]]) -> Case:
    return Case(function.__name__, function, lambda small: inputs(20 if small else length))


CASES = [
    _case(insertion_sort, 30_000, lambda n: [np.arange(n) + 3 * _noise(n)]),
    _case(collatz, 10_000, lambda n: [np.arange(1, n + 1), np.zeros(n, np.int64)]),
    _case(escape_times, 20_000, lambda n: [_noise(n, 2) @ [0.7, 0.7j], np.zeros(n, np.int64)]),
    _case(relax, 500, lambda n: [_noise(n, n), 0.2]),
    _case(sparse_by_loops, 30_000, _sparse),
    _case(sparse_by_slices, 30_000, _sparse),
    _case(positives, 4_000_000, lambda n: [_noise(n)]),
]


def run(small: bool) -> None:
    rows = (_row(case, small) for case in CASES[: 1 if small else None])
    print_table("Loops that data ends", rows, first_width=18)


def _row(case: Case, small: bool) -> Row:
    found = race(case, case.inputs(small), ["numba"], small)
    ours, numba = found[OURS], min(x for who, x in found.items() if "Numba" in who and isinstance(x, float))
    return {
        "Case": case.name,
        "Host, ms": 1e3 * ours,
        "NumPy / ours": found["NumPy"] / ours,
        "Numba / ours": numba / ours,
    }
