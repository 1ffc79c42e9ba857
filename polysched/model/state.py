"""The value that a pass takes and returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from polysched.errors import ArgumentError
from polysched.model.arrays import Array
from polysched.model.device import Device
from polysched.model.signature import Signature
from polysched.model.sizes import Sizes
from polysched.model.statements import Statement
from polysched.model.tree import Loop, Node, Place, loops, places


@dataclass(frozen=True, eq=False)
class State:
    """Statements and arrays under a schedule tree. Each instance of each statement is in exactly one leaf."""

    signature: Signature
    sizes: Sizes
    arrays: Mapping[str, Array]
    statements: Mapping[str, Statement]
    tree: Node
    device: Device = field(default_factory=Device)

    @cached_property
    def places(self) -> list[Place]:
        return places(self.tree)

    @cached_property
    def loops(self) -> Mapping[str, Loop]:
        return {loop.name: loop for loop in loops(self.tree)}

    @cached_property
    def written(self) -> frozenset[str]:
        """The names of the arrays that some statement writes."""
        return frozenset(a.array for statement in self.statements.values() for a in statement.accesses if a.writes)

    def loop(self, name: str) -> Loop:
        if not isinstance(name, str) or name not in self.loops:
            raise ArgumentError(f"there is no loop {name!r}; the loops are {_listed(self.loops)}")
        return self.loops[name]

    def array(self, name: str) -> Array:
        if not isinstance(name, str) or name not in self.arrays:
            raise ArgumentError(f"there is no array {name!r}; the arrays are {_listed(self.arrays)}")
        return self.arrays[name]

    def places_under(self, node: Node) -> list[Place]:
        return self._under.get(node, [])

    @cached_property
    def _under(self) -> Mapping[Node, list[Place]]:
        under: dict[Node, list[Place]] = {}
        for place in self.places:
            for node in (*(ancestor for ancestor, _ in place.path), place.leaf):
                under.setdefault(node, []).append(place)
        return under


def _listed(names: Mapping[str, object]) -> str:
    return ", ".join(list(names)[:40]) + (", ..." if len(names) > 40 else "") or "none"
