"""Declare that the writes of a loop to an array may come in any order, and at once."""

from polysched.analysis.scatters.writes import commuting_operator, indexed_arrays
from polysched.errors import IllegalSchedule
from polysched.model.marks import Atomic
from polysched.model.state import State
from polysched.model.tree import Mark, Node, path_to
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    if indexed_arrays(at.state, at.loop):
        yield at.offer(at.name)


@declare(_offers)
def atomic(state: State, loop: str, *arrays: str) -> State:
    """Make the writes of `loop` to `arrays` atomic: by default, to those that it writes through an index.

        for k                       mark Atomic(h)
          h[b[k]] += 1      ->        for k
                                        h[b[k]] += 1

    The loops under the mark may then be reordered, or bound to any blocks and threads. Legal if nothing else there
    uses the arrays, and no order changes a result: the writes to each are updates by one operator that rounds nothing,
    stores of one value, or those that `elect` has left. With `fastmath`, sums of float32 and float64 are legal too.
    """
    top = state.loop(loop)
    names = arguments.names(arrays, "the arrays") if arrays else indexed_arrays(state, top)
    if not names:
        raise IllegalSchedule(f"needs a write through an index, and {loop} has none")
    declared = [node.label for node, _ in path_to(state.tree, top) if isinstance(node, Mark)]
    marked: Node = top
    for array in reversed(names):
        commuting_operator(state, top, array)
        if Atomic(array) not in declared:
            marked = Mark(Atomic(array), marked)
    return state if marked is top else swapped(state, top, marked)
