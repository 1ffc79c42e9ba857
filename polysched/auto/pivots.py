"""Free a loop whose dependences all go through one iteration, its pivot: copy the pivot, or cut the loop there."""

from collections.abc import Callable, Collection

import islpy as isl

from polysched.analysis.dependences import Edge, carried, occurs
from polysched.analysis.spans import at_place, constant_span, loop_spans, values_at
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.model.index import ONE, Index
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, Place, is_empty, restricted, sequence
from polysched.passes.edits import names_outside, swapped, with_unique_names
from polysched.passes.rewrites.shared.producers import producers
from polysched.passes.rewrites.snapshot import overwrites_pivots

# Any iteration of a shorter loop may pass for a pivot.
SHORTEST = 5
# Each cut can triple the kernels.
MOST_CUTS = 4


def copy_pivots(
    plan: Plan, loop: Loop, kept: Callable[[State, str], Collection[str]], finish: Callable[[Plan, str], None]
) -> Candidates:
    """Make one parallel sweep of each iteration of a loop that overwrites the rows or columns that it shares.

    The target says which of the temporaries are `kept`, and takes the steps that `finish` the sweep.
    """

    def steps(plan: Plan) -> None:
        plan.take("snapshot", loop.name, why="With the pivots in copies, no element of a sweep waits for another.")
        if inlined := producers(plan.state, kept(plan.state, loop.name)):
            plan.take("inline", *inlined, why="The sweep can now update its array in place.")
        finish(plan, loop.name)

    if overwrites_pivots(plan.state, loop):
        yield Candidate(f"The pivots of loop {loop.name} are read in place", steps)


def cut_at_pivots(state: State) -> State:
    """The state with each such loop as three parallel ones: before the pivot, at it, and after it.

    for i: x[i] /= x[k]     ->      for i < k: ...;  for i == k: ...;  for i > k: ...
    """
    done: set[str] = set()
    cuts = 0
    while cuts < MOST_CUTS and (loop := next((x for x in state.loops.values() if x.name not in done), None)):
        done.add(loop.name)
        if (pivot := _pivot(state, loop)) is not None:
            parts = with_unique_names(_parts(state, loop, pivot), names_outside(state, loop))
            state, cuts = swapped(state, loop, sequence(parts)), cuts + 1
    return state


def _pivot(state: State, loop: Loop) -> Index | None:
    """A value, in terms of the loops around, at which each dependence that `loop` carries starts or ends."""
    extent = loop_spans(state, loop)[0].extent
    if len(loop.dims) > 1 or (extent.is_constant and extent.constant < SHORTEST):
        return None
    outer = state.places_under(loop)[0].loops_above(loop)
    if not (edges := list(carried(state, [loop]))):
        return None
    first = edges[0]
    for place, ends in (first.source, first.relation.domain()), (first.sink, first.relation.range()):
        at_ends = Place(Leaf(place.leaf.statement, ends), place.path)
        span = constant_span(values_at(at_ends, outer, place.values([loop])[0]))
        if span is not None and span.extent == ONE and not any(_avoids(state, e, loop, span.first) for e in edges):
            return span.first
    return None


def _avoids(state: State, edge: Edge, loop: Loop, pivot: Index) -> bool:
    """Whether some pair neither starts nor ends at the pivot."""
    sources, sinks = (_offset(state, place, loop, pivot).non_zero_set() for place in (edge.source, edge.sink))
    return occurs(state, edge.relation.intersect_domain(sources).intersect_range(sinks))


def _offset(state: State, place: Place, loop: Loop, pivot: Index) -> isl.PwAff:
    return place.values([loop])[0].sub(at_place(pivot, place, state))


def _parts(state: State, loop: Loop, pivot: Index) -> list[Node]:
    offsets = {place.leaf: _offset(state, place, loop, pivot) for place in state.places_under(loop)}
    sides = [
        {leaf: leaf.instances.intersect(side(offset)) for leaf, offset in offsets.items()}
        for side in (lambda offset: offset.neg().pos_set(), isl.PwAff.zero_set, isl.PwAff.pos_set)
    ]
    return [part for side in sides if not is_empty(part := restricted(loop, side.get))]
