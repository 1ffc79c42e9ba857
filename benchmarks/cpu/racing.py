"""One case timed on the host, beside NumPy and Numba."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

import numba
import numpy as np

import polysched as ps
from benchmarks.cpu import by_numba
from benchmarks.cpu.cases import Case
from benchmarks.estimates import agreement, beside, estimate_of
from benchmarks.reporting import Row, timed

LEAST_RUNS, LEAST_SECONDS = 3, 0.15
# The threads of a BLAS or of OpenMP spin for a while after their work, on the cores that the next contender needs.
PAUSE_SECONDS = 0.12


def raced(case: Case, small: bool) -> Row:
    with warnings.catch_warnings(action="ignore", category=numba.NumbaPerformanceWarning):  # Of no parallel loop.
        ours, fastmath, numpy, *theirs = race(case, small)
    return {
        "Case": case.name,
        "Host, ms": 1e3 * ours,
        **beside(estimate_of(ps.jit(case.function, target="cpu"), case.inputs(small)).seconds, ours),
        "Over fastmath": ours / fastmath,
        "NumPy, ms": 1e3 * numpy,
        "Numba, ms": 1e3 * min(theirs),
        "Numba's best": "serial*" if len(theirs) == 1 else "serial" if theirs[0] <= theirs[1] else "parallel",
        "NumPy / ours": numpy / ours,
        "Numba / ours": min(theirs) / ours,
        "BLAS": "yes" * case.is_blas,
    }


def verdict(rows: Sequence[Row]) -> str:
    mean = geometric_mean(row["Numba / ours"] for row in rows)
    cost = geometric_mean(row["Over fastmath"] for row in rows)
    behind = ", ".join(row["Case"] for row in rows if row["NumPy / ours"] < 1 and not row["BLAS"])
    return (
        f"Speed over that of Numba {numba.__version__}, geometric mean of {len(rows)}: {mean:.2f} (target 2).\n"
        f"Behind NumPy, apart from BLAS products: {behind or 'none'} (target none).\n"
        f"Time over that with fastmath=True, geometric mean: {cost:.3f} (target 1.1 at most).\n"
        f"{agreement(rows)}"
    )


def race(case: Case, small: bool) -> list[float]:
    """Seconds for polysched, the same with `fastmath`, NumPy, `njit`, and `njit(parallel=True)` if that is right."""
    inputs, for_numba = case.inputs(small), by_numba.REWRITTEN.get(case.name, case.function)
    contenders = {
        "polysched": ps.jit(case.function, target="cpu"),
        "polysched with fastmath": ps.jit(case.function, target="cpu", fastmath=True),
        "NumPy": case.by_numpy,
        "Numba": by_numba.compiled(for_numba, parallel=False),
        "parallel Numba": by_numba.compiled(for_numba, parallel=True),
    }
    expected = outcome(case.by_numpy, inputs)
    for who, function in list(contenders.items()):
        try:
            agrees = _agrees(outcome(function, inputs), expected, who.startswith("polysched"))
        except (numba.NumbaError, AssertionError):  # Its parallel loops assert that nothing broadcasts.
            agrees = False
        if not agrees and who != "parallel Numba":
            raise SystemExit(f"{who} fails on {case.name}, or disagrees with NumPy")
        if not agrees:
            del contenders[who]
    return [_fastest(function, inputs, small) for function in contenders.values()]


def _agrees(found: Sequence[np.ndarray], expected: Sequence[np.ndarray], is_ours: bool) -> bool:
    single = 1e-4 if is_ours else 2e-2  # Numba adds the terms of a long float32 sum one by one.
    return all(
        np.abs(one - right).max() <= (single if right.dtype == np.float32 else 1e-9) * np.abs(right).max()
        for one, right in zip(found, expected, strict=True)
    )


def outcome(function: Callable[..., Any], inputs: Sequence[Any]) -> list[np.ndarray]:
    """The arguments after a call, and any result."""
    arguments = _copies(inputs)
    result = function(*arguments)
    return [np.asarray(x) for x in (*arguments, result) if x is not None]


def _fastest(function: Callable[..., Any], inputs: Sequence[Any], small: bool) -> float:
    time.sleep(0 if small else PAUSE_SECONDS)
    best, runs, start = math.inf, 0, time.perf_counter()
    while runs < LEAST_RUNS or time.perf_counter() - start < (0 if small else LEAST_SECONDS):
        best, runs = min(best, timed(function, *_copies(inputs))[0]), runs + 1
    return best


def _copies(inputs: Sequence[Any]) -> list[Any]:
    return [x.copy() if isinstance(x, np.ndarray) else x for x in inputs]
