"""Give a loop that updates one element of an array, and reads others, an accumulator of its own."""

from collections.abc import Iterator
from dataclasses import replace

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import occurs
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.expressions import Element, rewrite, substitute
from polysched.model.index import TRUE, Index
from polysched.model.rewrite import AnySizes, Rewrite
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Mark, replaced, sequence
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.derived import Frame, leaf_of, with_values
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import fresh


def _offers(at: Site) -> Iterator[Step]:
    yield Step("accumulate", at.name)


@declare(_offers)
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
    old = state.statements[place.leaf.statement]
    assert isinstance(old.body, Assign)
    target, frame = old.body.target, Frame(state, place, place.loops[:-1])
    running = frame.array(fresh(f"{target.array}_running", state.arrays, "_"), target.dtype)
    home, held = frame.moved(target), frame.element(running, place)
    assert isinstance(home, Element)
    load = frame.statement(fresh(f"{old.name}_load", state.statements, "_"), Assign(frame.element(running), home))
    store = frame.statement(fresh(f"{old.name}_store", state.statements, "_"), Assign(home, frame.element(running)))
    update = replace(old, body=Assign(held, rewrite(old.body.value, lambda node: held if node is target else node)))
    tree = replaced(state.tree, along, sequence([leaf_of(load), along, leaf_of(store)]))
    return state.rewritten(
        Rewrite(assumes=[AnySizes()]),
        arrays={**state.arrays, running.name: running},
        statements={**state.statements, load.name: load, old.name: update, store.name: store},
        tree=with_values(tree, {new.name: frame.values(new) for new in (load, store)}),
    )


def obstacle(state: State, loop: Loop) -> str | None:
    """Why `accumulate` does not apply, if it does not."""
    if not isinstance(loop.child, Leaf) or len(state.places_of(loop.child.statement)) > 1:
        return f"{loop.name} is not around all of one statement"
    (place,) = state.places_under(loop)
    statement = state.statements[place.leaf.statement]
    if loop.binding or loop.vector or any(isinstance(node, Mark) for node, _ in place.path):
        return f"{loop.name} is bound, or under a mark"
    if not isinstance(statement.body, Assign) or statement.body.target.guard != TRUE or statement.body.target.children:
        return f"{statement.name} is C, or writes under a condition or at a computed subscript"
    target, (*reads, write) = statement.body.target, statement.accesses
    array, in_place = state.arrays[target.array], substitute(target, in_loops(state, place))
    assert isinstance(in_place, Element)
    if any(isinstance(s, Index) and not s.variables.isdisjoint(outer_names([loop])) for s in in_place.subscripts):
        return f"{statement.name} writes another element in each iteration"
    if array.overlap is not None:
        return f"{array.name} overlaps another argument"
    written = touch(statement, write, array).relation
    for read in reads:
        is_other = read.array == array.name and read.element is not target
        if is_other and occurs(state, touch(statement, read, array).relation.intersect(written)):
            return f"another read of {array.name} may meet it"
    return None
