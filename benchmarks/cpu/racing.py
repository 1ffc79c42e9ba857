"""One case, checked against NumPy and timed on the host beside its peers."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import polysched as ps
from benchmarks.cpu.cases import Case
from benchmarks.cpu.contender import Contender
from benchmarks.reporting import timed

OURS, FASTMATH = "polysched", "polysched with fastmath"
# The packages beside NumPy. Each has a file, as by_jax.py.
PEERS = "numba", "jax", "torch"
# A contender's turn lasts so long. Those within `CLOSE` times the best peer's time get several, in rounds.
TURN_SECONDS, ROUNDS, CLOSE = 0.1, 3, 2
# The threads of a BLAS or of OpenMP spin for a while after their work, on the cores that the next contender needs.
PAUSE_SECONDS = 0.12
# Of the largest element, by the bytes of a float. Integers must be equal.
TOLERANCES = {2: 4e-3, 4: 1e-4, 8: 1e-9}


def race(
    case: Case, inputs: Sequence[Any], peers: Iterable[str], small: bool, fastmath: bool = False
) -> dict[str, float | str]:
    """The seconds of each contender's fastest call. A peer that "fails" or is "wrong" has that word instead."""
    numpy = Contender(case.by_numpy)
    arguments = numpy.arguments(inputs)
    result = numpy.function(*arguments)
    written = [n for n, x in enumerate(inputs) if not np.array_equal(x, arguments[n])]
    expected = _outcome(result, arguments, written)

    contenders = {OURS: Contender(ps.jit(case.function, target="cpu")), "NumPy": numpy}
    if fastmath:
        contenders[FASTMATH] = Contender(ps.jit(case.function, target="cpu", fastmath=True))
    for peer in peers:
        contenders |= import_module(f"benchmarks.cpu.by_{peer}").contenders(case, written)

    turns, faults = {}, {}
    for who, contender in contenders.items():
        arguments = contender.arguments(inputs)
        if contender is not numpy and (fault := _fault(who, contender, arguments, written, expected)):
            faults[who] = fault
        else:
            turns[who] = partial(fastest, contender.function, partial(contender.refreshed, arguments, inputs, written))
    if faults.keys() & {OURS, FASTMATH}:
        raise SystemExit(f"polysched disagrees with NumPy on {case.name}")
    return {**_in_rounds(turns, small), **faults}


def _fault(
    who: str, contender: Contender, arguments: Sequence[Any], written: Collection[int], expected: Sequence[np.ndarray]
) -> str:
    """Makes the first call, which compiles. Empty if all is well."""
    try:
        with warnings.catch_warnings(action="ignore"):
            found = _outcome(contender.function(*arguments), arguments, written)
    except Exception as error:
        if who in (OURS, FASTMATH):
            raise
        print(f"{who} fails: {error!r:.300}", file=sys.stderr)
        return "fails"
    return "" if len(found) == len(expected) and all(map(_agrees, found, expected)) else "wrong"


def _outcome(result: Any, arguments: Sequence[Any], written: Collection[int]) -> list[np.ndarray]:
    """What a call returned, or else the arguments that it updated."""
    if result is None:
        result = tuple(arguments[n] for n in written)
    return [np.asarray(x) for x in (result if isinstance(result, tuple) else [result])]


def _agrees(found: np.ndarray, right: np.ndarray) -> bool:
    if right.dtype.kind != "f" or found.shape != right.shape:
        return np.array_equal(found, right)
    return bool(np.abs(found - right).max() <= TOLERANCES[right.itemsize] * np.abs(right).max())


def _in_rounds(turns: Mapping[str, Callable[[bool], float]], small: bool) -> dict[str, float]:
    """A machine's speed drifts, so each contender that matters is timed at several moments."""
    seconds = {who: turn(small) for who, turn in turns.items()}
    for _ in range(0 if small else ROUNDS - 1):
        best_peer = min(x for who, x in seconds.items() if who not in (OURS, FASTMATH))
        for who, turn in turns.items():
            if who in (OURS, FASTMATH) or seconds[who] <= CLOSE * best_peer:
                seconds[who] = min(seconds[who], turn(small))
    return seconds


def fastest(function: Callable[..., Any], arguments: Callable[[], Sequence[Any]], small: bool) -> float:
    """The seconds of the fastest call in one turn. Making its `arguments` does not count."""
    time.sleep(0 if small else PAUSE_SECONDS)
    best, end = math.inf, time.perf_counter() + (0 if small else TURN_SECONDS)
    while best == math.inf or time.perf_counter() < end:
        best = min(best, timed(function, *arguments())[0])
    return best
