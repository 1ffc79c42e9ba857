"""The nests of a sequence as fusion sees them: parallel loops around reductions, and what each one touches."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from polysched.analysis.accumulation import Accumulation, accumulation, accumulators
from polysched.analysis.dependences import Edge, edges, occurs
from polysched.analysis.spans import Span, in_loops, loop_spans, outer_names
from polysched.model.index import ONE, Index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Mark, Node, Place, loops, walk
from polysched.passes.mapping.map_elementwise import spatial_loops
from polysched.polyhedra.sets import differing


@dataclass(frozen=True)
class Use:
    """An access, with subscripts in terms of the loops. One that data decides is None."""

    array: str
    subscripts: tuple[Index | None, ...]
    writes: bool

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(name for s in self.subscripts if s is not None for name in s.variables)

    def renamed(self, names: Mapping[str, Index]) -> Use:
        return Use(self.array, tuple(s and s.substitute(names) for s in self.subscripts), self.writes)


@dataclass(frozen=True, eq=False)
class Unit:
    """A nest in which each statement is under all the `spatial` loops, and under its `inner` ones or none.

    The inner loops of all statements have one shape, and carry nothing but `accumulations`. Loops of a single iteration
    are not listed.
    """

    node: Node
    spatial: tuple[Loop, ...]
    inner: Mapping[Place, tuple[Loop, ...]]
    accumulations: Mapping[str, Accumulation]
    uses: Mapping[Place, tuple[Use, ...]]

    @property
    def is_scan(self) -> bool:
        """Whether it is shared out as a scan is, with the terms in their order."""
        return any(found.keeps_order for found in self.accumulations.values())

    @property
    def name(self) -> str:
        """The statement that does most of the work."""
        return max(self.inner, key=lambda place: len(self.inner[place])).leaf.statement


def variable(loop: Loop) -> str:
    return outer_names([loop])[0]


def span_of(state: State, loop: Loop) -> Span:
    return loop_spans(state, loop)[0]


def unit_at(state: State, node: Node, reassociate: bool) -> Unit | None:
    """The nest as a unit, if it is one."""
    places = state.places_under(node)
    if any(
        isinstance(x, Mark) or (isinstance(x, Loop) and (x.binding or x.vector or len(x.dims) > 1)) for x in walk(node)
    ):
        return None
    if not all(
        isinstance(state.statements[p.leaf.statement].body, Assign) and len(state.places_of(p.leaf.statement)) == 1
        for p in places
    ):
        return None
    own = [loop for loop in loops(node) if span_of(state, loop).extent != ONE]
    spatial = tuple(loop for loop in (spatial_loops(state, node) if isinstance(node, Loop) else ()) if loop in own)
    inner = {place: tuple(loop for loop in place.loops if loop in own and loop not in spatial) for place in places}
    chains = [chain for chain in dict.fromkeys(inner.values()) if chain]
    if len({tuple(span_of(state, loop) for loop in chain) for chain in chains}) > 1:
        return None
    if len({chain[0] for chain in chains}) < len(chains):
        return None
    found: dict[str, Accumulation] = {}
    for chain in chains:
        arrays = [
            array for array in accumulators(state, chain[0]) if all(array in accumulators(state, x) for x in chain[1:])
        ]
        found |= {array: accumulation(state, chain[0], array) for array in arrays}
        if any(carried_by(state, chain, arrays)) or (len(chain) > 1 and any(found[array].readers for array in arrays)):
            return None
    if not reassociate and any(one.operator.rounds for one in found.values()):
        return None
    return Unit(node, spatial, inner, found, {place: tuple(_uses(state, place)) for place in places})


def carried_by(state: State, chain: Sequence[Loop], apart_from: Collection[str] = ()) -> Iterator[Edge]:
    """The dependences that move along some of the nested loops, other than those on the storages `apart_from`."""
    places = state.places_under(chain[0])
    for edge in edges(state, places):
        if edge.dependence.storage not in apart_from:
            values = (pair for loop in chain for pair in edge.values(loop))
            if any(occurs(state, pairs) for pairs in differing(edge.within(places[0].loops_above(chain[0])), values)):
                yield edge


def _uses(state: State, place: Place) -> Iterator[Use]:
    iterators = in_loops(place, state)
    for access in state.statements[place.leaf.statement].accesses:
        assert access.element is not None
        subscripts = (s.substitute(iterators) if isinstance(s, Index) else None for s in access.element.subscripts)
        yield Use(access.array, tuple(subscripts), access.writes)


def stride(state: State, use: Use, along: str) -> Index | None:
    """The distance in elements between neighbouring iterations, or None where that varies."""
    subscripts = [s for s in use.subscripts if s is not None]
    return state.arrays[use.array].address(subscripts).slope(along) if len(subscripts) == len(use.subscripts) else None
