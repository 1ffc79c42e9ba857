"""Run neighbouring loops as one."""

from dataclasses import replace
from itertools import pairwise

import islpy as isl

from polysched.errors import IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import Sequence, sequence, statement_names
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped
from polysched.passes.loops.move import parent
from polysched.passes.site import Offers, Site
from polysched.polyhedra.sets import union


def _offers(at: Site) -> Offers:
    for first, second in pairwise(at.siblings):
        if at.loop in (first, second):
            yield at.offer(*at.pick([first.name, second.name], [second.name, first.name]))


@declare(_offers, mendable=True)
def fuse(state: State, *loops: str) -> State:
    """Replace loops of one sequence by a single one, which has the name and the place of the first one named.

        for i                   for i
          S0(i)         ->        S0(i)
        for j                     S1(i)
          S1(j)

    Iterations of equal value run together; the ranges need not be equal. Legal if no dependence is reversed.
    """
    first, *others = members = [state.loop(name) for name in arguments.names(loops, "the loops", 2)]
    home = parent(state, first)
    for other in others:
        if not isinstance(home, Sequence) or other not in home.children:
            raise IllegalSchedule(
                f"needs loops side by side, but {first.name} and {other.name} are not",
                detail="Fuse the loops around them first.",
            )
        if (len(other.dims), other.binding, other.vector) != (len(first.dims), first.binding, first.vector):
            raise IllegalSchedule(f"needs loops that are merged and bound alike, unlike {first.name} and {other.name}")
    assert isinstance(home, Sequence)
    members.sort(key=home.children.index)
    dims: list[dict[str, isl.PwAff]] = [{} for _ in first.dims]
    for member in members:
        for name in statement_names(member):
            here = union(place.leaf.instances for place in state.places_of(name) if place.is_under(member))
            for joined, dim in zip(dims, member.dims, strict=True):
                value = dim[name] if len(state.places_of(name)) == 1 else dim[name].intersect_domain(here)
                joined[name] = joined[name].union_add(value) if name in joined else value
    fused = replace(first, dims=tuple(dims), child=sequence(member.child for member in members))
    kept = [fused if child is first else child for child in home.children if child not in others]
    return swapped(state, home, sequence(kept, home.ordered))
