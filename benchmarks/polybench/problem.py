"""A kernel together with its inputs, its sizes and its floor."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.floors import Floor
from polysched.model.dtypes import BY_NAME

Sizes = Mapping[str, int]
Maker = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Problem:
    """`parameters` describes the function's, in order: a float, "[M,N]" for an array, or "T" for a size.

    `extents` gives each size a small, ragged value and a large one. `elements` counts what must be read, plus what must
    be written; `operations` counts instructions, to leading order. Arrays are `uniform` unless `makers` names another
    maker, and hold floats unless the problem is `integral`.
    """

    function: Callable[..., Any]
    parameters: tuple[float | str, ...]
    extents: Mapping[str, tuple[int, int]]
    elements: Callable[..., int]
    operations: Callable[..., int]
    makers: Mapping[str, Maker] = field(default_factory=dict)
    integral: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def small(self) -> Sizes:
        return {name: small for name, (small, _) in self.extents.items()}

    @property
    def large(self) -> Sizes:
        return {name: large for name, (_, large) in self.extents.items()}

    def inputs(self, sizes: Sizes, precision: str = "f32") -> list[Any]:
        """Well-conditioned arguments, the same on every call and, up to rounding, in every precision."""
        random = np.random.default_rng(0)

        def make(name: str, parameter: float | str) -> Any:
            if not _is_array(parameter):
                return sizes[parameter] if isinstance(parameter, str) else parameter
            shape = tuple(sizes[extent] for extent in str(parameter)[1:-1].split(","))
            return self.makers.get(name, uniform)(random, shape).astype(BY_NAME[self._dtype(precision)])

        return [make(*pair) for pair in zip(inspect.signature(self.function).parameters, self.parameters, strict=True)]

    def specification(self, precision: str = "f32") -> list[Any]:
        """Arguments for `ps.trace` that leave the extents of the arrays symbolic."""
        return [
            f"{self._dtype(precision)}{parameter}" if _is_array(parameter) else example
            for parameter, example in zip(self.parameters, self.inputs(self.small), strict=True)
        ]

    def floor(self, sizes: Sizes) -> Floor:
        """For four-byte elements."""
        return Floor(4 * self.elements(**sizes), self.operations(**sizes))

    def _dtype(self, precision: str) -> str:
        return "i32" if self.integral else precision


def _is_array(parameter: float | str) -> bool:
    return isinstance(parameter, str) and parameter.startswith("[")


def uniform(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.uniform(-1, 1, shape)


def dominant(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Close to twice the identity, so that factoring it needs no pivots."""
    return uniform(random, shape) / max(shape) + 2 * np.eye(*shape)


def positive_definite(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    matrix = dominant(random, shape)
    return (matrix + matrix.T) / 2


def triangle(n: int) -> int:
    """The elements on and below the diagonal."""
    return n * (n + 1) // 2
