"""A workload as the GPU report sees it: the ways to run it, and the check that each must pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import polysched as ps
from benchmarks.estimates import estimate_of
from benchmarks.floors import Floor
from benchmarks.gpu import Gpu

OURS = "polysched"


class WrongResult(Exception):
    def __init__(self, who: str, workload: str) -> None:
        super().__init__(f"{who} gives a wrong result for {workload}")


# Takes a contender's name and its result, and raises `WrongResult`.
Check = Callable[[str, Any], None]


@dataclass(frozen=True)
class Contender:
    """A workload that is ready to run on arrays already on the GPU. `fetch` turns its result into NumPy's.

    A library with a stream of its own has to `wait` for its last result. Its first call has the GPU to itself, unless
    it compiles for long and `takes_own_turns` for the kernels that it tries.
    """

    call: Callable[[], Any]
    fetch: Callable[[Any], Any]
    wait: Callable[[Any], object] = lambda _: None
    takes_own_turns: bool = False
    estimate: Callable[[], Any] | None = None


# Makes a contender, or gives None if its library is not installed or does not see the GPU.
Entrant = Callable[[], Contender | None]


@dataclass(frozen=True)
class Contest:
    """The first of the `entrants` is `OURS`. Those that are not peers are other schedules of ours."""

    floor: Floor | None
    check: Check
    entrants: Mapping[str, Entrant]


def returning(gpu: Gpu, compiled: Callable[..., Any], inputs: Sequence[Any]) -> Contender:
    """For a function of ours that returns its result."""
    return replace(calling(gpu, compiled, inputs, lambda result, _: [result]), fetch=lambda result: result.get())


def updating(gpu: Gpu, compiled: Callable[..., Any], inputs: Sequence[Any]) -> Contender:
    """For one that updates its arguments. Its result is the list of its arrays."""
    positions = [position for position, given in enumerate(inputs) if isinstance(given, np.ndarray)]
    return calling(gpu, compiled, inputs, lambda _, arguments: [arguments[position] for position in positions])


def calling(gpu: Gpu, compiled: Any, inputs: Sequence[Any], outputs: Callable[..., Sequence[Any]]) -> Contender:
    """`outputs` picks what is checked from the result and the arguments.

    The kernels are compiled now, so that the first call's turn is short.
    """
    arguments = gpu.upload(inputs)
    is_module = isinstance(compiled, ps.Module)
    (compiled if is_module else compiled.module(*arguments)).resources()
    return Contender(
        lambda: compiled(*arguments),
        lambda result: [x.get() for x in outputs(result, arguments)],
        estimate=None if is_module else lambda: estimate_of(compiled, arguments),
    )
