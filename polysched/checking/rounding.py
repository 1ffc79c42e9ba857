"""How far rounding alone can move each element of a result.

A sum that cancels has a large relative error in any order, and no fixed bound suits both that and a small quotient. So
the reference is asked: it runs again on inputs whose last bits have changed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polysched.checking.comparison import TOLERANCES, Outcome, Tolerance, in_doubles
from polysched.checking.samples import copied_arguments
from polysched.model.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES, DType, is_complex, is_inexact, part_type
from polysched.model.expressions import postorder
from polysched.model.marks import Tensorize
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Mark, walk

# A float may differ by this many times as much as the reference moves in so many runs.
SLACK, RUNS = 8, 8

# Runs the reference on these values, and with True computes halves in float32. None if it raises.
Rerun = Callable[[Sequence[Any], bool], Outcome | None]


def tolerances(
    source: State, scheduled: State, values: Sequence[Any], expected: Outcome, rerun: Rerun
) -> Iterator[Tolerance]:
    """Ever wider tolerances. The first costs nothing, and each of the others one run of the reference."""
    bodies = (statement.body for statement in source.statements.values())
    nodes = postorder(body.value for body in bodies if isinstance(body, Assign))
    dtypes = {part_type(node.dtype) for node in nodes if is_inexact(node.dtype)}
    nodes_run = (node for part in scheduled.routines or [scheduled] for node in walk(part.tree))
    labels = (node.label for node in nodes_run if isinstance(node, Mark))
    # TF32 keeps as many bits of each factor as float16 has.
    coarse = {FLOAT16 for label in labels if isinstance(label, Tensorize) and label.instruction == "tf32"}
    rtol = max((TOLERANCES[dtype] for dtype in dtypes | coarse), default=0)
    floats = {name: value for name, value in expected.items() if _is_floats(value)}
    # In `1 + tanh(x)` a constant cancels, and no change to x shows what the last bit of `tanh` is worth.
    magnitudes = [np.median(np.abs(in_doubles(value))) for value in values if _is_floats(value) and value.size]
    scale = max((min(float(each), 1) for each in magnitudes if np.isfinite(each)), default=1)
    least = 4 * scale * _step(1, FLOAT64 if dtypes == {FLOAT64} else FLOAT32)
    allowances = {name: np.full(value.shape, max(least, _step(0, value.dtype))) for name, value in floats.items()}
    yield Tolerance(rtol, 0, allowances, by_dtype=True)
    if not floats:
        return
    for moved, slack in _reruns(values, rerun, not dtypes.isdisjoint(HALVES), coarse):
        if moved:
            for name, value in floats.items():
                change = slack * _distance(np.asarray(moved[name]).astype(value.dtype), value)
                allowances = allowances | {name: np.maximum(allowances[name], change)}
            yield Tolerance(rtol, 0, allowances, by_dtype=True)


def _reruns(values: Sequence[Any], rerun: Rerun, halves: bool, coarse: set[DType]) -> Iterator[tuple[Any, int]]:
    """Other outcomes that are as right as the reference's, each with how many times its distance is allowed."""
    if halves:
        yield rerun(values, True), 2
    for seed in range(RUNS):
        yield rerun(_perturbed(values, seed, coarse), False), SLACK


def _distance(first: Any, second: Any) -> NDArray[np.float64]:
    """Infinite where one is NaN or infinite and the other is not the same."""
    a, b = in_doubles(first), in_doubles(second)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(a - b), np.inf, np.abs(a - b)))


def _is_floats(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and is_inexact(value.dtype)


def _step(number: int, dtype: DType) -> float:
    """The distance from `number` to the next float above it."""
    real = part_type(dtype).type
    return float(np.nextafter(real(number), real(np.inf))) - number


def _perturbed(values: Sequence[Any], seed: int, coarse: set[DType]) -> list[Any]:
    """Copies in which each float has moved by a unit or so in its last place, or in that of a `coarse` dtype."""
    random, copies = np.random.default_rng(seed), copied_arguments(values)
    for copy in copies:
        if isinstance(copy, np.ndarray) and is_inexact(copy.dtype):
            copy.flags.writeable = True
            unit = max(_step(1, dtype) for dtype in (copy.dtype, *coarse))
            for part in (copy.real, copy.imag) if is_complex(copy.dtype) else (copy,):
                part[...] = in_doubles(part) * (1 + unit * random.uniform(-1, 1, copy.shape))
    return copies
