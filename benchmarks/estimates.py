"""The estimate of a call, set beside its measured time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import polysched as ps
from benchmarks.reporting import Row
from polysched.runtime.binding import bind

RATIO = "Estimate / measured"
WITHIN = 2


def estimated_seconds(function: Callable[..., Any], arguments: Sequence[Any], target: str, **options: Any) -> float:
    """For the schedule that `jit` takes, with these `options`, at its first call with the `arguments`."""
    schedule = ps.jit(function, target=target, **options).schedule(*arguments)
    executable = schedule.compile(target).executable
    sizes = bind(executable, arguments).sizes
    return schedule.estimate({name: sizes[name] for name in executable.sizes.symbols}, target=target).seconds


def beside(estimate: float, measured: float) -> Row:
    """Both in seconds."""
    return {"Estimate, ms": 1e3 * estimate, RATIO: estimate / measured}


def agreement(rows: Iterable[Row]) -> str:
    ratios = [row[RATIO] for row in rows]
    close = sum(1 / WITHIN <= ratio <= WITHIN for ratio in ratios)
    return (
        f"The estimate is within {WITHIN} times of the measured time for {close} of {len(ratios)} (aim: nine in ten)."
    )
