"""Take a sum in twice the precision of its terms."""

from polysched.analysis.accumulation import accumulation, accumulators, target_variables, unmarked
from polysched.analysis.spans import outer_names
from polysched.errors import IllegalSchedule
from polysched.model.marks import Pack, Pipeline, Reduce, Tensorize
from polysched.model.rewrite import AnySizes, Wider
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Mark, Place, loops, replaced, sequence
from polysched.passes.declaration import declare
from polysched.passes.edits import with_marks_on
from polysched.passes.rewrites.shared.builder import Builder, Iterations


@declare()
def widen(state: State, loop: str) -> State:
    """Keep each sum of floats that `loop` takes in an accumulator of twice the precision, and round it once.

        for j                           s_wide = float64(s)
          s += x[j]             ->      for j
                                          s_wide += float64(x[j])
                                        s = float32(s_wide)

    The terms keep their order, and the error no longer grows with their number. Legal if the loops are serial, and one
    statement adds to one element throughout, which nothing else reads.
    """
    places = [place for place in state.places_under(state.loop(loop)) if may_widen(state, state.loop(loop), place)]
    if not places:
        raise IllegalSchedule(f"needs serial loops that add floats to one element, unlike {loop}")
    for place in places:
        state = widened(state, loop, place.leaf.statement)
    return state


def may_widen(state: State, loop: Loop, place: Place) -> bool:
    body = state.statements[place.leaf.statement].body
    if not isinstance(body, Assign) or len(state.places_of(place.leaf.statement)) > 1:
        return False
    if not all(inner.is_serial for inner in loops(loop)):
        return False
    if any(map(place.labels, (Pack, Pipeline, Tensorize))):
        return False
    # Only a mark just around the loop can pass to the new accumulator.
    above = [node for node, _ in place.path if isinstance(node, Mark) and node.label == Reduce(body.target.array)]
    below = [node for node, _ in place.path if isinstance(node, Mark) and node in loop.contents.nodes]
    if below or any(unmarked(mark)[1] is not loop for mark in above):
        return False
    if body.target.array not in accumulators(state, loop):
        return False
    found = accumulation(state, loop, body.target.array)
    if found.readers or len(found.updates) > 1 or not found.operator.sums:
        return False
    inside = outer_names(place.loops[place.loops.index(loop) :])
    return target_variables(state, place, found.updates[place]).isdisjoint(inside)


def widened(state: State, loop: str, statement: str) -> State:
    """The same for one statement that `may_widen`."""
    along, (place,) = state.loop(loop), state.places_of(statement)
    update = accumulation(state, along, state.statements[statement].accesses[-1].array).updates[place].widened()
    builder, target = Builder(state), update.target
    around = Iterations(builder, place, place.loops_above(along))
    wide = around.array(f"{target.array}_wide", update.operator.dtype)
    load, store = around.load_and_store(around.moved(target), around.element(wide))
    builder.change(statement, body=update.operator.into(around.element(wide, place), update.term), run=None)

    top = next(node for node, _ in place.path if unmarked(node)[1] is along)
    inner = with_marks_on(top, {target.array: wide.name})
    tree = replaced(state.tree, top, sequence([load, inner, store]))
    return builder.finish(tree, assumes=[Wider(target.dtype, [wide.name]), AnySizes()])
