"""Cut a loop around the one iteration through which all of its dependences go."""

import islpy as isl

from polysched.model.dependences import edges, occurs
from polysched.model.index import ONE, Index
from polysched.model.spans import at_place, constant_span, loop_spans, values_at
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, Place, is_empty, restricted, sequence
from polysched.passes.edits import names_outside, swapped, with_unique_names
from polysched.polyhedra.sets import differing

# Any iteration of a shorter loop may pass for a pivot.
SHORTEST = 5
# Each cut can triple the kernels.
MOST_CUTS = 4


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
    if len(loop.digits) > 1 or (extent.is_constant and extent.constant < SHORTEST):
        return None
    places = state.places_under(loop)
    outer = places[0].loops_above(loop)
    found = (
        (edge, pairs) for edge in edges(state, places) for pairs in differing(edge.within(outer), edge.values(loop))
    )
    carried = [(edge, pairs) for edge, pairs in found if occurs(state, pairs)]
    for edge, pairs in carried[:1]:
        for place, ends in (edge.source, pairs.domain()), (edge.sink, pairs.range()):
            at_ends = Place(Leaf(place.leaf.statement, ends), place.path)
            span = constant_span(values_at(at_ends, outer, place.values([loop])[0]))
            if span is not None and span.extent == ONE:
                others = (
                    pairs.intersect_domain(
                        _offset(state, edge.source, loop, span.first).non_zero_set()
                    ).intersect_range(_offset(state, edge.sink, loop, span.first).non_zero_set())
                    for edge, pairs in carried
                )
                if not any(occurs(state, pairs) for pairs in others):
                    return span.first
    return None


def _offset(state: State, place: Place, loop: Loop, pivot: Index) -> isl.PwAff:
    return place.values([loop])[0].sub(at_place(pivot, place, state))


def _parts(state: State, loop: Loop, pivot: Index) -> list[Node]:
    offsets = {place.leaf: _offset(state, place, loop, pivot) for place in state.places_under(loop)}
    sides = [
        {leaf: leaf.instances.intersect(side(offset)) for leaf, offset in offsets.items()}
        for side in (lambda offset: offset.neg().pos_set(), isl.PwAff.zero_set, isl.PwAff.pos_set)
    ]
    return [part for side in sides if not is_empty(part := restricted(loop, side.get))]
