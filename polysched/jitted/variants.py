"""The programs that a jitted function has compiled, and which calls each serves."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polysched.arguments.buffers import describe, identical, overlapping
from polysched.errors import ArgumentError, DeviceLimit
from polysched.frontend.parameters import BoundArguments
from polysched.frontend.trace import Traced
from polysched.module import Module
from polysched.runtime.argument_parts import with_parts
from polysched.runtime.binding import with_implicit
from polysched.saved.records import Record
from polysched.schedule import Schedule

# An extent, as (parameter, axis), or an integer, as (parameter, None).
Size = tuple[str, int | None]


@dataclass(frozen=True)
class Variant:
    """One compiled program. It serves a call of the same `kind` while its trace is current and its checks pass."""

    kind: object
    traced: Traced
    schedule: Schedule
    module: Module
    record: Record | None

    def values(self, leaves: Iterable[object]) -> tuple[object, ...]:
        return with_implicit(self.traced.state.signature, leaves)

    def prepared(self, leaves: Sequence[object]) -> Callable[[], Any] | None:
        """What runs a call of its kind, unless something has changed that the variant depends on."""
        if not self.traced.guards.is_current(leaves):
            return None
        try:
            plan, slots = self.module._plan(values := self.values(leaves))
        except (ArgumentError, DeviceLimit):
            return None
        return functools.partial(self.module._run, plan, values, slots)

    def finished(self, call: BoundArguments, run: Callable[[], Any]) -> Any:
        return with_parts(self.traced.state.signature, call.values.values(), run, self.traced.guards.reaches)


def call_kind(call: BoundArguments) -> object:
    """What a trace depends on and a module does not insist on: the types of scalars, and which arrays overlap."""
    buffers = {name: buffer for name, value in call.values.items() if (buffer := describe(value))}
    types = [(name, None if name in buffers else type(value)) for name, value in call.values.items()]
    arrays = list(buffers.values())
    return types, call.positional, call.trees, [(m, n, identical(arrays[m], arrays[n])) for m, n in overlapping(arrays)]


def sizes_of(call: BoundArguments) -> Iterator[tuple[Size, int]]:
    for name, value in call.values.items():
        if type(value) is int or isinstance(value, np.integer):
            yield (name, None), int(value)
        elif buffer := describe(value):
            yield from (((name, axis), extent) for axis, extent in enumerate(buffer.shape))


def named_sizes(varying: object) -> frozenset[Size]:
    """Those of `jit`'s option, such as {"x": [0, 2], "n": None}."""
    wrong = ArgumentError(f"varying must be like {{'x': [0, 2], 'n': None}}, not {varying!r}", argument="varying")
    if not isinstance(varying, Mapping):
        raise wrong
    sizes: set[Size] = set()
    for name, axes in varying.items():
        if axes is not None and not (isinstance(axes, list | tuple) and all(type(axis) is int for axis in axes)):
            raise wrong
        sizes |= {(name, None)} if axes is None else {(name, axis) for axis in axes}
    return frozenset(sizes)
