"""Declare that a loop is a reduction or a scan."""

from polysched.analysis.accumulation import accumulation, accumulators, marked
from polysched.errors import IllegalSchedule
from polysched.model.marks import Reduce
from polysched.model.state import State
from polysched.model.tree import Mark, path_to, statement_names
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped


@declare()
def reduce(state: State, loop: str) -> State:
    """Let the terms that `loop` folds into its accumulators be combined in any order.

        for j                   mark Reduce(s)
          s += x[j]     ->        for j
                                    s += x[j]

    The loops under the mark may then be reordered, or bound to threads, which combine their shares in a fixed order.
    If other statements read the running value it is a scan, whose loops may be bound but must keep their order.
    A product of floats that a later step puts out of order gets a wider range, as `free_products.py` explains.
    Always legal where there is an accumulator, though a floating-point sum then rounds differently.
    """
    top = state.loop(loop)
    if not (arrays := accumulators(state, top)):
        for name in statement_names(top):
            accesses = state.statements[name].accesses
            for array in (a.array for a in accesses if a.writes and sum(b.array == a.array for b in accesses) > 1):
                accumulation(state, top, array)
        raise IllegalSchedule(f"needs an element that every iteration of {loop} updates, and there is none")
    declared = [node.label for node, _ in path_to(state.tree, top) if isinstance(node, Mark)]
    new = [array for array in arrays if Reduce(array) not in declared]
    return swapped(state, top, marked(new, top)) if new else state
