"""One side of a race, whichever library it belongs to."""

import dis
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Contender:
    """`function` returns when its results are ready. `placed` copies an array to where the function wants it."""

    function: Callable[..., Any]
    placed: Callable[[np.ndarray], Any] = np.copy

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        return [self.placed(x) if isinstance(x, np.ndarray) else x for x in inputs]

    def refreshed(self, arguments: Sequence[Any], inputs: Sequence[Any], written: Collection[int]) -> list[Any]:
        """The `arguments`, with fresh copies at the positions that a call has `written`."""
        return [self.placed(inputs[n]) if n in written else x for n, x in enumerate(arguments)]


def with_namespace(function: Callable[..., Any], namespace: ModuleType) -> Callable[..., Any]:
    """The same text with another library as `np`, also in the functions that it calls."""
    called = {name: with_namespace(one, namespace) for name, one in callees(function).items()}
    return FunctionType(function.__code__, {**function.__globals__, **called, "np": namespace}, function.__name__)


def callees(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The Python functions among the globals that it uses."""
    used = {one.argval for one in dis.get_instructions(function) if one.opname == "LOAD_GLOBAL"}
    return {name: x for name, x in function.__globals__.items() if name in used and isinstance(x, FunctionType)}
