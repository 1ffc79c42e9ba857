"""The estimate of a call, set beside its measured time."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.reporting import Row
from polysched.runtime.binding import bind

RATIO = "Estimate / measured"
WITHIN = 2


def estimate_of(jitted: Any, arguments: Sequence[Any]) -> Any:
    """For the schedule that a call with the `arguments` takes."""
    module = jitted.module(*arguments)
    sizes, symbols = bind(module.executable, arguments).sizes, module.executable.sizes.symbols
    return jitted.schedule(*arguments).estimate({name: sizes[name] for name in symbols}, target=module.target)


def beside(estimate: float, measured: float) -> Row:
    """Both in seconds."""
    return {"Estimate, ms": 1e3 * estimate, RATIO: estimate / measured}


def agreement(rows: Iterable[Row]) -> str:
    ratios = [row[RATIO] for row in rows]
    close = sum(1 / WITHIN <= ratio <= WITHIN for ratio in ratios)
    return (
        f"The estimate is within {WITHIN} times of the measured time for {close} of {len(ratios)} (aim: nine in ten)."
    )
