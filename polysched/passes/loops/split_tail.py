"""Cut a loop into whole vectors and what is left over."""

from dataclasses import replace

import islpy as isl

from polysched.analysis.access_patterns import fitting_width
from polysched.analysis.alignment import store_offset
from polysched.analysis.spans import outer_names
from polysched.errors import IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, Place, is_empty, restricted, sequence
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import names_outside, swapped, with_unique_names
from polysched.passes.loops.merge import one_dimensional
from polysched.passes.loops.split import counted, subindex
from polysched.passes.site import Offers, Site
from polysched.polyhedra.sets import SET, between, following, graph, plus, quotient, union


def _offers(at: Site) -> Offers:
    yield at.offer(at.name, width=at.pick(None, 2, 3, 4))


@declare(_offers, per_loop="width", makes={"head": "j.head", "groups": "j", "lane": "j.lane", "tail": "j.tail"})
def split_tail(state: State, loop: str, width: int | None = None) -> Outcome:
    """Run `loop` as groups of exactly `width` iterations, with a loop of their own for those before and after.

                                        for j.head in range(1):  S(3)
        for j in range(3, 14)     ->    for j in range(1, 3):
          S(j)                            for j.lane in range(4):  S(4*j + j.lane)
                                        for j.tail in range(2):  S(12 + j.tail)

    The head ends where the loop's store is aligned. Without a `width` it is what fills 16 bytes of the widest operand,
    or less for a short loop. If even 4 bytes are too much, the loop around it is split instead.
    Legal if the loop is unbound.
    """
    state, cut = one_dimensional(state, loop)
    if width is None:
        cut, width = fitting_width(state, cut)
        state, cut = one_dimensional(state, cut.name)
    return with_tail(state, cut, arguments.whole(width, "width", 1))


def with_tail(state: State, loop: Loop, width: int) -> Outcome:
    """The split itself. A loop that would have no iteration is not made."""
    if not loop.is_serial:
        raise IllegalSchedule(f"needs a serial loop, but {loop.name} is {arguments.role(loop)}")
    offset = store_offset(state, loop, width)
    counts = {name: plus(n, offset or 0) for name, n in counted(state, loop, from_first=offset is None).items()}
    groups = {name: quotient(n, width) for name, n in counts.items()}
    lanes = subindex(counts, 1, width)

    places = {place.leaf: place for place in state.places_under(loop)}
    outer = next(iter(places.values())).loops_above(loop)

    def times(place: Place, *values: isl.PwAff) -> isl.Map:
        """`{ instance -> [outer loops, values] }`"""
        return graph(place.leaf.instances, [*place.values(outer), *values])

    depth = len(outer_names(outer))
    # `present` and `every` are { [outer loops, group, lane] }. A group is `short` if it lacks a lane.
    present = union(times(p, groups[leaf.statement], lanes[leaf.statement]).range() for leaf, p in places.items())
    every = between(present.project_out(SET, depth + 1, 1).add_dims(SET, 1), depth + 1, 0, width - 1)
    short = every.subtract(present).project_out(SET, depth + 1, 1)
    whole = every.project_out(SET, depth + 1, 1).subtract(short).coalesce()
    head = following(short, whole).domain()

    def part(kept: isl.Set) -> Node:
        def instances(leaf: Leaf) -> isl.Set | None:
            found = times(places[leaf], groups[leaf.statement]).intersect_range(kept).domain()
            return None if state.sizes.given(found).is_empty() else found

        return restricted(loop.child, instances)

    lane, *ends = (arguments.new_name(state, None, f"{loop.name}.{end}") for end in ("lane", "head", "tail"))
    taken = {*names_outside(state, loop), loop.name, lane, *ends}
    bodies = with_unique_names([part(whole), part(head), part(short.subtract(head))], taken)
    main = Loop(loop.name, (groups,), Loop(lane, (lanes,), bodies[0], unroll=loop.unroll), band=loop.band)
    before, after = (replace(loop, name=name, child=body) for name, body in zip(ends, bodies[1:], strict=True))
    parts = {"head": (before, bodies[1]), "groups": (main, bodies[0]), "tail": (after, bodies[2])}
    pieces = {role: piece for role, (piece, body) in parts.items() if not is_empty(body)}
    made = {role: [piece.name] for role, piece in pieces.items()}
    if "groups" in pieces:
        made["lane"] = [lane]
    return Outcome(swapped(state, loop, sequence(pieces.values())), made)
