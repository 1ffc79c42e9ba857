"""Move a loop or a statement within its sequence."""

from polysched.errors import ArgumentError
from polysched.model.state import State
from polysched.model.tree import Node, Sequence, path_to
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    position = at.siblings.index(at.loop)
    if position:
        yield at.offer(at.name, before=at.siblings[position - 1].name)
    if position + 1 < len(at.siblings):
        yield at.offer(at.name, after=at.siblings[position + 1].name)
    if len(at.statements) > 1:
        yield at.offer(at.pick(*at.statements[1:]), before=at.statements[0])


@declare(_offers)
def move(state: State, item: str, *, before: str | None = None, after: str | None = None) -> State:
    """Run `item` just before or just after another. Each is named by a loop or a statement in it.

        S0                      S2
        for i: S1       ->      S0
        S2                      for i: S1

    What moves is the child of the sequence where the two part. Legal if no dependence is reversed.
    """
    if (before is None) == (after is None):
        raise ArgumentError("move takes one of before= and after=")
    other = after if before is None else before
    for (node, position), (_, target) in zip(way_to(state, item), way_to(state, other), strict=False):
        if isinstance(node, Sequence) and position != target:
            kept = [child for n, child in enumerate(node.children) if n != position]
            kept.insert(kept.index(node.children[target]) + (before is None), node.children[position])
            return swapped(state, node, Sequence(tuple(kept)))
    raise ArgumentError(f"{item} and {other} do not lie side by side: one holds the other")


def way_to(state: State, name: object) -> tuple[tuple[Node, int], ...]:
    """The way from the root to the loop, or else the first leaf of the statement, that has this name."""
    if isinstance(name, str) and name in state.loops:
        return path_to(state.tree, state.loops[name])
    if not isinstance(name, str) or not state.places_of(name):
        raise ArgumentError(f"there is no loop or statement {name!r}")
    return state.places_of(name)[0].path


def parent(state: State, node: Node) -> Node | None:
    path = path_to(state.tree, node)
    return path[-1][0] if path else None
