"""The value that a pass takes and returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from polysched.errors import ArgumentError
from polysched.model.arrays import Array
from polysched.model.device import Device
from polysched.model.flattening import Flattening
from polysched.model.numerics import DEFAULT, Numerics
from polysched.model.rewrite import Rewrite
from polysched.model.signature import Signature
from polysched.model.sizes import Sizes
from polysched.model.statements import Access, Statement
from polysched.model.tree import Leaf, Loop, Node, Place, parts_of, path_to, places, statement_names

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(frozen=True)
class RoutineCall:
    """The outermost `nests` at these positions run as a routine. `arrays` maps each of its arrays to the program's."""

    routine: int
    nests: range
    arrays: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class State:
    """Statements and arrays under a schedule tree. Each instance of each statement is in exactly one leaf.

    After a reordering, `before` is the state whose order the dependences come from. They are carried over the
    `flattenings` that have been made since. After a rewrite, and until the verifier has seen it, `unproved` holds the
    state that it was made from and what the step says of it.

    A program with `calls` runs as those, one after another. Its own tree then stays as it was, and each of its
    `routines` is scheduled as a program in its own right.
    """

    signature: Signature
    sizes: Sizes
    arrays: Mapping[str, Array]
    statements: Mapping[str, Statement]
    tree: Node
    device: Device = field(default_factory=Device)
    before: State | None = None
    flattenings: tuple[Flattening, ...] = ()
    numerics: Numerics = DEFAULT
    unproved: tuple[State, Rewrite] | None = None
    routines: tuple[State, ...] = ()
    calls: tuple[RoutineCall, ...] = ()

    @property
    def source(self) -> State:
        return self.before or self

    def reordered(self, tree: Node) -> State:
        """The same statements, with the same dependences, under a tree that has yet to be verified."""
        return replace(self, tree=tree, before=self.source, unproved=None)

    @property
    def fastmath(self) -> bool:
        return self.numerics.fastmath

    @property
    def reassociate(self) -> bool:
        return self.numerics.reassociate

    def on(self, device: Device, numerics: Numerics | None = None) -> State:
        numerics, routines = numerics or self.numerics, tuple(one.on(device, numerics) for one in self.routines)
        return replace(self, device=device, numerics=numerics, before=self.source, unproved=None, routines=routines)

    def rewritten(self, rewrite: Rewrite, **changes: Any) -> State:
        """Other statements or arrays, which have yet to be proved to compute the same."""
        return replace(self.as_source(**changes), unproved=(self, rewrite))

    def as_source(self, **changes: Any) -> State:
        """A program in its own right, whose dependences come from its own tree. No step may return one."""
        return replace(self, before=None, flattenings=(), unproved=None, **changes)

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """What analyses have worked out about this state."""
        return {}

    @cached_property
    def places(self) -> list[Place]:
        return self.places_under(self.tree)

    @cached_property
    def loops(self) -> Mapping[str, Loop]:
        return self.tree.contents.loops

    @cached_property
    def written(self) -> frozenset[str]:
        """The names of the arrays that some statement writes."""
        return frozenset(a.array for statement in self.statements.values() for a in statement.accesses if a.writes)

    @cached_property
    def writes(self) -> Mapping[str, list[tuple[Statement, Access]]]:
        """The accesses that write to each storage."""
        found: dict[str, list[tuple[Statement, Access]]] = {}
        for statement in self.statements.values():
            for access in statement.accesses:
                if access.writes:
                    found.setdefault(self.arrays[access.array].storage, []).append((statement, access))
        return found

    def loop(self, name: str) -> Loop:
        if not isinstance(name, str) or name not in self.loops:
            raise ArgumentError(f"there is no loop {name!r}; the loops are {_listed(self.loops)}")
        return self.loops[name]

    def array(self, name: str) -> Array:
        if not isinstance(name, str) or name not in self.arrays:
            raise ArgumentError(f"there is no array {name!r}; the arrays are {_listed(self.arrays)}")
        return self.arrays[name]

    def places_under(self, node: Node) -> list[Place]:
        """The leaves under a node of the tree. A leaf always comes as the same `Place`."""
        if node not in self._under:
            found = places(node, path_to(self.tree, node)) if node in self.tree.contents.nodes else []
            self._under[node] = [self._under.setdefault(place.leaf, [place])[0] for place in found]
        return self._under[node]

    def places_of(self, statement: str) -> list[Place]:
        return [self.places_under(leaf)[0] for leaf in self.leaves.get(statement, ())]

    @cached_property
    def leaves(self) -> Mapping[str, list[Leaf]]:
        found: dict[str, list[Leaf]] = {}
        for leaf in self.tree.contents.leaves:
            found.setdefault(leaf.statement, []).append(leaf)
        return found

    @cached_property
    def nests(self) -> Mapping[str, list[int]]:
        """The positions of the outermost nests that hold each statement."""
        found: dict[str, list[int]] = {}
        for position, nest in enumerate(parts_of(self.tree)):
            for name in statement_names(nest):
                found.setdefault(name, []).append(position)
        return found

    @cached_property
    def _under(self) -> dict[Node, list[Place]]:
        return {}

    def __getstate__(self) -> dict[str, object]:
        return {item.name: getattr(self, item.name) for item in fields(self)}


def memoized(analysis: Callable[Concatenate[State, _P], _T]) -> Callable[Concatenate[State, _P], _T]:
    """Run a pure function of a state once for each set of other arguments. Callers must not change its result."""

    @wraps(analysis)
    def cached(state: State, /, *args: _P.args, **options: _P.kwargs) -> _T:
        key = analysis, args, *options.items()
        if key not in state.memo:
            state.memo[key] = analysis(state, *args, **options)
        result: _T = state.memo[key]
        return result

    return cached


def _listed(names: Mapping[str, object]) -> str:
    return ", ".join(list(names)[:40]) + (", ..." if len(names) > 40 else "") or "none"
