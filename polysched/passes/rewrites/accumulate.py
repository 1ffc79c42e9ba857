"""Give a loop that updates one element of an array, and reads others, an accumulator of its own."""

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import occurs
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.expressions import replacing, rewrite, substitute, variables_of
from polysched.model.index import TRUE
from polysched.model.rewrite import AnySizes
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, replaced, sequence
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.builder import Builder, Iterations


@declare()
def accumulate(state: State, loop: str) -> State:
    """Keep the element that the one statement in `loop` updates in a scalar, until the loop ends.

        for j in range(i)                       x_running = x[i]
          x[i] -= L[i, j] * x[j]        ->      for j in range(i)
                                                  x_running -= L[i, j] * x[j]
                                                x[i] = x_running

    That shows `reduce` a reduction. Legal if none of the statement's other reads meets that element.
    """
    along = state.loop(loop)
    if reason := obstacle(state, along):
        raise IllegalSchedule(f"needs a loop that updates one element, but {reason}")
    (place,) = state.places_under(along)
    body = state.statements[place.leaf.statement].body
    assert isinstance(body, Assign)
    builder, target = Builder(state), body.target
    around = Iterations(builder, place, place.loops[:-1])
    running = around.array(f"{target.array}_running", target.dtype)
    load, store = around.load_and_store(around.moved(target), around.element(running))
    held = around.element(running, place)
    builder.change(place.leaf.statement, body=Assign(held, rewrite(body.value, replacing({target: held}))))
    return builder.finish(replaced(state.tree, along, sequence([load, along, store])), assumes=[AnySizes()])


def obstacle(state: State, loop: Loop) -> str | None:
    """Why `accumulate` does not apply, if it does not."""
    if not isinstance(loop.child, Leaf) or len(state.places_of(loop.child.statement)) > 1:
        return f"{loop.name} is not around all of one statement"
    (place,) = state.places_under(loop)
    statement = state.statements[place.leaf.statement]
    if not loop.is_serial or place.is_marked:
        return f"{loop.name} is bound, or under a mark"
    if not isinstance(statement.body, Assign) or statement.body.target.guard != TRUE or statement.body.target.children:
        return f"{statement.name} is C, or writes under a condition or at a computed subscript"
    target, (*reads, write) = statement.body.target, statement.accesses
    array, in_place = state.arrays[target.array], substitute(target, in_loops(state, place))
    if not variables_of(in_place).isdisjoint(outer_names([loop])):
        return f"{statement.name} writes another element in each iteration"
    if array.overlap is not None:
        return f"{array.name} overlaps another argument"
    written = touch(statement, write, array).relation
    for read in reads:
        is_other = read.array == array.name and read.element is not target
        if is_other and occurs(state, touch(statement, read, array).relation.intersect(written)):
            return f"another read of {array.name} may meet it"
    return None
