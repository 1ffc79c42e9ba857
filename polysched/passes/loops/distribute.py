"""Give the parts of a loop's body loops of their own."""

from collections import abc
from itertools import pairwise

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import Leaf, Node, Sequence, leaves, restricted, sequence
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import names_outside, swapped, with_unique_names
from polysched.passes.loops.move import way_to
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    if len(at.loop.contents.leaves) > 1:
        yield at.offer(at.name)


@declare(_offers, makes={"parts": "i, i#2"})
def distribute(state: State, loop: str, *, before: abc.Sequence[str] | None = None) -> Outcome:
    """Repeat `loop`, and the loops perfectly nested in it, around each part of its body.

        for i                   for i
          S0(i)         ->        S0(i)
          S1(i)                 for i#2
                                  S1(i)

    `before` names the loops or statements that start a new part; by default every child does. The first part keeps
    the names. Legal if no dependence goes from a later part to an earlier one.
    """
    top = state.loop(loop)
    body: Node = top
    while not isinstance(body, Sequence | Leaf):
        body = body.child
    if isinstance(body, Leaf):
        raise IllegalSchedule(f"needs a loop with several parts, but {loop} holds {body.statement} alone")
    starts = set(range(len(body.children)))
    if before is not None:
        starts = {0}
        for name in arguments.names(before, "before"):
            ways = [dict(way_to(state, name)), *(dict(place.path) for place in state.places_of(name))]
            if not (positions := [way[body] for way in ways if body in way]):
                raise ArgumentError(f"{name} is not in the body of {loop}")
            starts.add(positions[0])
    bounds = pairwise([*sorted(starts), len(body.children)])
    parts = [_with_only(top, set(leaves(Sequence(body.children[start:end])))) for start, end in bounds]
    parts = with_unique_names(parts, names_outside(state, top))
    return Outcome(swapped(state, top, sequence(parts)), {"parts": [next(iter(part.contents.loops)) for part in parts]})


def _with_only(node: Node, kept: set[Leaf]) -> Node:
    return restricted(node, lambda leaf: leaf.instances if leaf in kept else None)
