"""Change the order of nested loops."""

from dataclasses import replace
from itertools import pairwise

from polysched.analysis.spans import fixed_span, loop_values
from polysched.errors import IllegalSchedule
from polysched.model.index import ZERO, Index, maximum
from polysched.model.marks import Reduce
from polysched.model.state import State
from polysched.model.tree import Loop, Mark, Node, Sequence, children, leaves, statement_names, with_children
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped
from polysched.passes.site import Offers, Site
from polysched.polyhedra.sets import union


def _offers(at: Site) -> Offers:
    if at.around:
        yield at.offer(at.name, at.pick(*reversed(at.around)))
    if len(at.nest) > 1:
        yield at.offer(*at.pick(at.nest[1::-1], at.nest[::-1], [*at.nest[1:], at.name]))


@declare(_offers, mendable=True)
def reorder(state: State, *loops: str) -> State:
    """Put the named loops in this order, outermost first, in the places that they hold. Other loops stay.

        for i                   for j
          S0(i)         ->        for i
          for j                     S0(i), if j is the first
            S1(i, j)                S1(i, j)

    A statement beside a loop that moves out runs in its first iteration, or in its last if it came after the loop.
    Legal if no dependence is reversed.
    """
    wanted = [state.loop(name) for name in arguments.names(loops, "the loops")]
    path = _path(state, wanted)
    slots = [node for node in path if node in wanted]
    moving = [n for n, (old, new) in enumerate(zip(slots, wanted, strict=True)) if old is not new]
    if not moving:
        return state
    path = path[path.index(slots[moving[0]]) : path.index(slots[moving[-1]]) + 1]

    # A mark directly under a loop, such as a staging, moves with that loop. That of a reduction inside stays with it.
    marks: dict[Loop, list[Mark]] = {}
    body = children(path[-1])[0]
    while isinstance(body, Mark) and not isinstance(body.label, Reduce):
        path.append(body)
        body = body.child
    for node in path:
        if isinstance(node, Loop):
            marks[node] = []
        elif isinstance(node, Mark):
            marks[next(reversed(marks))].append(node)
    for node, below in reversed(list(pairwise(path))):
        if isinstance(node, Sequence):
            body = with_children(node, [body if child is below else child for child in node.children])

    order = [leaf.statement for leaf in leaves(path[0])]
    for place in reversed(marks):
        loop = wanted[slots.index(place)] if place in wanted else place
        for mark in reversed(marks[loop]):
            body = Mark(mark.label, body)
        body = replace(_over_all(state, loop, order), child=body, band=place.band)
    return swapped(state, path[0], body)


def _path(state: State, loops: list[Loop]) -> list[Node]:
    """The nodes from the root to the innermost of `loops`, which must all lie on the way."""
    paths = [[node for node, _ in state.places_under(loop)[0].path] for loop in loops]
    path = max((nodes[: nodes.index(loop) + 1] for nodes, loop in zip(paths, loops, strict=True)), key=len)
    for loop in loops:
        if loop not in path:
            innermost = next(other.name for other in loops if other is path[-1])
            raise IllegalSchedule(f"needs nested loops, but {loop.name} and {innermost} lie side by side")
    return path


def _over_all(state: State, loop: Loop, order: list[str]) -> Loop:
    """`loop` with a value for each statement in `order`, which lists the leaves as they run."""
    own = statement_names(loop)
    if len(state.places_under(loop)) == len(order):
        return loop
    start = order.index(own[0])
    dims = []
    for dim, values in enumerate(loop.dims):
        span = fixed_span(loop_values(state, loop, dim), state.sizes.names)
        last: Index = span.first + maximum(span.extent - 1, ZERO) * span.stride
        filled = {
            name: state.statements[name].function(span.first if n < start else last) for n, name in enumerate(order)
        }
        for name in own:
            inside = union(place.leaf.instances for place in state.places_of(name) if place.is_under(loop))
            elsewhere = filled[name].intersect_domain(state.statements[name].domain.subtract(inside))
            whole = len(state.places_of(name)) == 1
            filled[name] = values[name] if whole else values[name].intersect_domain(inside).union_add(elsewhere)
        dims.append(filled)
    return replace(loop, dims=tuple(dims))
