"""The nests of a sequence as fusion sees them: parallel loops around reductions, and what each one touches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from polysched.analysis.accumulation import Accumulation, accumulation, accumulators, subscripts_in_loops
from polysched.analysis.regrouping import is_serial, may_regroup
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import Span, loop_spans, outer_names
from polysched.model.index import ONE, Index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Mark, Node, Place, loops, statement_names, walk
from polysched.passes.mapping.map_elementwise import spatial_loops


@dataclass(frozen=True)
class LoopAccess:
    """An access, with subscripts in terms of the loops. One that data decides is None."""

    array: str
    subscripts: tuple[Index | None, ...]
    writes: bool

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(name for s in self.subscripts if s is not None for name in s.variables)

    def renamed(self, names: Mapping[str, Index]) -> LoopAccess:
        return LoopAccess(self.array, tuple(s and s.substitute(names) for s in self.subscripts), self.writes)


@dataclass(frozen=True, eq=False)
class RowNest:
    """A nest in which each statement is under all the `spatial` loops, and under its `inner` ones or none.

    The inner loops of all statements have one shape, and carry nothing but `accumulations`. Loops of a single iteration
    are not listed.
    """

    node: Node
    spatial: tuple[Loop, ...]
    inner: Mapping[Place, tuple[Loop, ...]]
    accumulations: Mapping[str, Accumulation]
    uses: Mapping[Place, tuple[LoopAccess, ...]]

    @property
    def is_scan(self) -> bool:
        """Whether it is shared out as a scan is, with the terms in their order."""
        return any(found.keeps_order for found in self.accumulations.values())

    @property
    def arrays(self) -> set[str]:
        return {use.array for uses in self.uses.values() for use in uses}

    @property
    def name(self) -> str:
        """The statement that does most of the work."""
        return max(self.inner, key=lambda place: len(self.inner[place])).leaf.statement


def variable(loop: Loop) -> str:
    return outer_names([loop])[0]


def span_of(state: State, loop: Loop) -> Span:
    return loop_spans(state, loop)[0]


def row_nest_at(state: State, node: Node) -> RowNest | None:
    """The nest at `node`, if it is of that form."""
    places, every = state.places_under(node), loops(node)
    if any(isinstance(inner, Mark) for inner in walk(node)):
        return None
    if any(loop.binding or loop.vector or len(loop.dims) > 1 or needs_exit(state, loop) for loop in every):
        return None
    for name in statement_names(node):
        if not isinstance(state.statements[name].body, Assign) or len(state.places_of(name)) > 1:
            return None

    own = [loop for loop in every if span_of(state, loop).extent != ONE]
    spatial = tuple(loop for loop in (spatial_loops(state, node) if isinstance(node, Loop) else ()) if loop in own)
    inner = {place: tuple(loop for loop in place.loops if loop in own and loop not in spatial) for place in places}
    chains = [chain for chain in dict.fromkeys(inner.values()) if chain]
    shapes = {tuple(span_of(state, loop) for loop in chain) for chain in chains}
    if len(shapes) > 1 or len({chain[0] for chain in chains}) < len(chains):
        return None

    found: dict[str, Accumulation] = {}
    for chain in chains:
        arrays = accumulators(state, chain[0])
        for loop in chain[1:]:
            arrays = [array for array in arrays if array in accumulators(state, loop)]
        found |= {array: accumulation(state, chain[0], array) for array in arrays}
        if is_serial(state, chain, arrays) or (len(chain) > 1 and any(found[array].readers for array in arrays)):
            return None
    if not all(may_regroup(state, one.operator) for one in found.values()):
        return None
    return RowNest(node, spatial, inner, found, {place: tuple(_uses(state, place)) for place in places})


def _uses(state: State, place: Place) -> Iterator[LoopAccess]:
    for access in state.statements[place.leaf.statement].accesses:
        assert access.element is not None
        subscripts = subscripts_in_loops(state, place, access.element.subscripts)
        yield LoopAccess(access.array, tuple(subscripts), access.writes)


def address(state: State, use: LoopAccess) -> Index | None:
    """None if data decides it."""
    subscripts = [s for s in use.subscripts if s is not None]
    return state.arrays[use.array].address(subscripts) if len(subscripts) == len(use.subscripts) else None


def stride(state: State, use: LoopAccess, along: str) -> Index | None:
    """The distance in elements between neighbouring iterations, or None where that varies."""
    at = address(state, use)
    return None if at is None else at.slope(along)
