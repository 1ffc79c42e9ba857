"""Free a loop whose dependences all go through one iteration, its pivot: copy the pivot, or cut the loop there."""

import islpy as isl

from polysched.analysis.dependences import edges, is_parallel, occurs
from polysched.analysis.spans import at_place, constant_span, loop_spans, values_at
from polysched.auto.gpu.elementwise import THREADS, row_width
from polysched.auto.nests import Nest, extent_of, nests_under, order_for_memory
from polysched.auto.plan import Plan
from polysched.errors import IllegalSchedule
from polysched.model.index import ONE, Index
from polysched.model.state import State
from polysched.model.tree import (
    Leaf,
    Loop,
    Node,
    Place,
    is_empty,
    loops,
    parts_of,
    restricted,
    sequence,
    statement_names,
)
from polysched.passes.edits import names_outside, swapped, with_unique_names
from polysched.passes.rewrites.shared.producers import producers
from polysched.passes.rewrites.snapshot import overwrites_pivots
from polysched.polyhedra.sets import differing

# Any iteration of a shorter loop may pass for a pivot.
SHORTEST = 5
# Each cut can triple the kernels.
MOST_CUTS = 4
# Each may be computed again for every pivot that is read.
MOST_STATEMENTS = 6
# The elements that a thread has in flight, in a sweep of symbolic size.
IN_FLIGHT = 8


def copy_pivots(plan: Plan) -> None:
    """Make one parallel sweep of each iteration of an outermost loop that overwrites the rows or columns it shares."""
    for name in [x.name for x in parts_of(plan.state.tree) if isinstance(x, Loop)]:
        loop = plan.state.loops.get(name)
        if not loop or len(statement_names(loop)) > MOST_STATEMENTS or not overwrites_pivots(plan.state, loop):
            continue
        with plan.trying(f"The pivots of loop {name} are read in place"):
            plan.take("snapshot", name, why="With the pivots in copies, no element of a sweep waits for another.")
            written = {plan.state.statements[s].accesses[-1].array for s in statement_names(plan.state.loop(name))}
            if inlined := producers(plan.state, plan.state.arrays.keys() - written):
                plan.take("inline", *inlined, why="The sweep can now update its array in place.")
            if serial := [x.name for x in loops(plan.state.loop(name).child) if not is_parallel(plan.state, x)]:
                raise IllegalSchedule(f"loop {serial[0]} would still carry a dependence")
            for nest in list(nests_under(plan.state, plan.state.loop(name), ())):
                _map_symbolic(plan, nest)


def _map_symbolic(plan: Plan, nest: Nest) -> None:
    """A flat loop would divide by the length of a row at each element to find the pivot. Tiles need no division."""
    if len(nest.spatial) < 2 or not nest.is_innermost or extent_of(plan.state, nest.spatial).is_constant:
        return
    order_for_memory(plan, nest)
    statement = statement_names(plan.state.loop(nest.top))[0]
    top, *_, row = plan.state.places_of(statement)[0].loops[-len(nest.spatial) :]
    width, threads = row_width(plan.state, row), min(THREADS, plan.state.device.threads_per_block)
    threads = plan.choose(f"{statement}.threads", threads, threads // 2 or 1, threads // 4 or 1)
    in_flight = plan.choose(f"{statement}.in_flight", IN_FLIGHT, 2 * IN_FLIGHT, IN_FLIGHT // 2)
    factors = {"block": [in_flight // width or 1, threads * width], "thread": [1, threads], "step": [1, width]}
    why = "A thread takes the same columns of several rows, and reads the pivot row once for them all."
    plan.take("map_elementwise", loop=top.name, why=why, **factors)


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
