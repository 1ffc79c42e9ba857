"""Give statements that sit in no loop a band, so that later passes find one."""

from polysched.analysis.dependences import is_parallel
from polysched.model.marks import EmptyBand, Kernel
from polysched.model.state import State
from polysched.model.tree import Loop, Mark, Node, is_empty, walk
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped
from polysched.passes.loops.move import parent
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    yield at.offer()


@declare(_offers)
def mark_scalars(state: State, *, coincident: bool = False) -> State:
    """Put an empty permutable band and a `Kernel` mark over loop-free statements.

        sequence             mark Kernel
          S0[]        ->       band [] permutable
          S1[]                   sequence
                                   S0[]
                                   S1[]

    A tree is returned as it is if a statement has a dimension, if it is marked already, or if it has a permutable band
    of one member or more; with `coincident`, only a band whose first member is coincident counts.
    Always legal: no instance moves.
    """
    arguments.flag(coincident, "coincident")
    if is_empty(state.tree) or any(statement.iterators for statement in state.statements.values()):
        return state
    for node in walk(state.tree):
        if isinstance(node, Mark) and node.label == Kernel():
            return state
        if isinstance(node, Loop) and _opens_permutable_band(state, node, coincident):
            return state
    outer: Node = state.tree
    while isinstance(outer, Mark) and outer.label != EmptyBand():
        outer = outer.child
    band = outer if isinstance(outer, Mark) else Mark(EmptyBand(), outer)
    return swapped(state, outer, Mark(Kernel(), band))


def _opens_permutable_band(state: State, loop: Loop, coincident: bool) -> bool:
    if loop.band is None and isinstance(parent(state, loop), Loop):
        return False
    if loop.band is not None and loop.band.permutable is False:
        return False
    return not coincident or (is_parallel(state, loop) if loop.coincident is None else loop.coincident)
