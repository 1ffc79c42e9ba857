"""Keep the part of an array that a loop body uses on chip."""

from polysched.analysis.liveness import users
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.arrays import Scope
from polysched.model.marks import Stage
from polysched.model.state import State
from polysched.model.tree import SPANNED, Mark, Node
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped
from polysched.passes.site import Offers, Site

ON_CHIP: tuple[Scope, ...] = ("shared", "warp", "register")


def _offers(at: Site) -> Offers:
    for array in at.arrays:
        yield at.offer(array, scope=at.pick("shared", "shared", "warp"), at=at.name)
        yield at.offer(array, scope="register", at=at.name)


@declare(_offers)
def stage(state: State, *arrays: str, scope: Scope, at: str | None = None) -> State:
    """Let each iteration of `at`, or the whole program, work on copies of what it touches of `arrays`.

        for k.tile                      for k.tile
          for k.point           ->        A_shared[...] = A[...], by all the threads; barrier
            S reads A                     for k.point
                                            S reads A_shared

    The step leaves marks, which `lower` expands. Legal if each part has a constant size, and no dependence on the
    array inside the iteration links two instances that have different copies.
    """
    if scope not in ON_CHIP:
        raise ArgumentError(f"scope must be one of {', '.join(ON_CHIP)}, not {scope!r}", argument="scope")
    body: Node = state.tree if at is None else state.loop(at).child
    statements = [state.statements[place.leaf.statement] for place in state.places_under(body)]
    used = {access.array for statement in statements for access in statement.accesses}
    staged = body
    for name in reversed(arguments.names(arrays, "the arrays")):
        if state.array(name).name not in used:
            raise IllegalSchedule(f"has nothing to do: no statement in {at or 'the program'} uses {name}", array=name)
        staged = _marked(staged, Stage(name, scope))
    return swapped(state, body, staged)


def _marked(body: Node, label: Stage) -> Node:
    """At one loop, a copy in a narrower scope is made from the copy in a wider one, whichever was asked for first."""
    if isinstance(body, Mark) and isinstance(body.label, Stage):
        if body.label == label:
            return body
        if ON_CHIP.index(body.label.scope) <= ON_CHIP.index(label.scope):
            return Mark(body.label, _marked(body.child, label))
    return Mark(label, body)


def spanned_loops(state: State, array: str, scope: Scope) -> tuple[str, ...]:
    """The bound loops around the accesses to `array` whose iterations share one copy of it in `scope`."""
    if scope not in SPANNED:
        raise ArgumentError(f"scope must be one of {', '.join(SPANNED)}, not {scope!r}", argument="scope")
    around = (loop for place in users(state, state.array(array).name) for loop in place.loops)
    return tuple(dict.fromkeys(loop.name for loop in around if loop.binding in SPANNED[scope]))
