"""Where a call finds the arrays that its caller does not pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polysched.arguments.buffers import Buffer, describe
from polysched.arguments.copies import filled
from polysched.arguments.snapshots import Outline, frozen
from polysched.errors import ArgumentError


@dataclass(frozen=True, eq=False)
class Read:
    """A way to read from outside, such as an attribute of an object, and the `outline` of what it gave.

    That is None if it gave an array itself, and not something that holds arrays. It reads from the `owners`.
    """

    name: str
    get: Callable[[], object]
    outline: object
    owners: tuple[object, ...]

    def arrays(self) -> Sequence[object]:
        value = self.get()
        if self.outline is None:
            return (value,)
        if frozen(value, met := Outline()) != self.outline:
            raise ArgumentError(f"{self.name} has changed since the program was traced, in more than its elements")
        return met.arrays


@dataclass(frozen=True, eq=False)
class Place:
    """The array that a read gives at this position."""

    read: Read
    position: int


class ImplicitArrays:
    """Calling it gives the array for each `ImplicitParameter`. A source is a `Place`, or else the array itself.

    A pickle has the arrays as they are at that time.
    """

    def __init__(self, sources: Sequence[object]) -> None:
        self._sources = tuple(sources)
        self._reads = tuple({source.read: None for source in sources if isinstance(source, Place)})

    def __call__(self) -> list[object]:
        found = {read: read.arrays() for read in self._reads}
        return [found[each.read][each.position] if isinstance(each, Place) else each for each in self._sources]

    def reaches(self, container: object) -> bool:
        """Whether a call finds arrays by way of this very container."""
        met = Outline()
        for read in self._reads:
            frozen(read.get(), met)
        return id(container) in met or any(container is owner for read in self._reads for owner in read.owners)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImplicitArrays) and frozen(self()) == frozen(other())

    def __hash__(self) -> int:
        return len(self._sources)

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = self()
        layouts = {
            n: layout for n, each in enumerate(arrays) if isinstance(each, np.ndarray) and (layout := describe(each))
        }
        return _unpickled, (arrays, layouts)


def _unpickled(arrays: list[object], layouts: dict[int, Buffer]) -> ImplicitArrays:
    """A pickle keeps neither the strides nor the alignment that the program is compiled for."""
    copies = dict(zip(layouts, filled(list(layouts.values()), [arrays[n] for n in layouts]), strict=True))
    return ImplicitArrays([copies.get(n, each) for n, each in enumerate(arrays)])
