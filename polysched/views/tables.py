"""A schedule's loops and dependences as plain records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import islpy as isl

from polysched.model.dependences import Kind, edges, is_parallel, occurs
from polysched.model.index import Index, product
from polysched.model.spans import loop_spans
from polysched.model.state import State
from polysched.model.tree import Loop, statement_names
from polysched.polyhedra.context import locked
from polysched.polyhedra.sets import SET, constant_bounds
from polysched.views.text import loop_text


@dataclass(frozen=True)
class LoopInfo:
    """`extent` is the most iterations that the loop has in one iteration of those around it, which are `outer`."""

    name: str
    extent: int | Index
    parallel: bool
    binding: str | None
    vector: bool
    unroll: bool
    outer: tuple[str, ...]
    statements: tuple[str, ...]


class Loops(Mapping[str, LoopInfo]):
    """The loops by name, outermost first. It prints as the loop nest."""

    def __init__(self, state: State) -> None:
        self._state = state

    @locked
    def __getitem__(self, name: str) -> LoopInfo:
        state, loop = self._state, self._state.loops[name]
        extent = product(span.extent for span in loop_spans(state, loop))
        return LoopInfo(
            name=name,
            extent=extent.constant if extent.is_constant else extent,
            parallel=is_parallel(state, loop),
            binding=loop.binding,
            vector=loop.vector,
            unroll=loop.unroll,
            outer=tuple(outer.name for outer in state.places_under(loop)[0].loops_above(loop)),
            statements=tuple(statement_names(loop)),
        )

    def __contains__(self, name: object) -> bool:
        return name in self._state.loops

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.loops)

    def __len__(self) -> int:
        return len(self._state.loops)

    def __repr__(self) -> str:
        return loop_text(self._state)


@dataclass(frozen=True, eq=False)
class DependenceInfo:
    """`relation` maps instances of `source` to those of `sink` that must come after them.

    `distance` has an entry for each of the `loops` around both: a number, or else "+", "0+", "-", "0-" or "*".
    """

    kind: Kind
    array: str
    source: str
    sink: str
    loops: tuple[str, ...]
    distance: tuple[int | str, ...]
    relation: isl.Map

    def __repr__(self) -> str:
        along = f", distance ({', '.join(map(str, self.distance))}) along {', '.join(self.loops)}" if self.loops else ""
        return f"{self.source} -> {self.sink}: {self.kind} on {self.array}{along}"


class Dependences(tuple[DependenceInfo, ...]):
    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "no dependences"


@locked
def dependence_table(state: State) -> Dependences:
    rows = []
    for edge in edges(state, state.places):
        if occurs(state, edge.relation):
            loops = [node for node, _, _ in edge.common_path() if isinstance(node, Loop)]
            times = edge.relation.apply_domain(edge.source.times(loops)).apply_range(edge.sink.times(loops))
            deltas = state.sizes.given(times.deltas())
            distance = tuple(_direction(*constant_bounds(deltas, n)) for n in range(deltas.dim(SET)))
            link = edge.dependence
            names = tuple(loop.name for loop in loops for _ in loop.digits)
            rows.append(DependenceInfo(link.kind, link.storage, link.source, link.sink, names, distance, edge.relation))
    return Dependences(rows)


def _direction(low: int | None, high: int | None) -> int | str:
    if low is not None and low >= 0:
        return low if low == high else "+" if low else "0+"
    if high is not None and high <= 0:
        return high if low == high else "-" if high else "0-"
    return "*"
