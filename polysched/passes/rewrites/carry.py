"""Keep the last value of a recurrence in a scalar."""

from collections.abc import Iterator
from dataclasses import replace

import islpy as isl

from polysched.analysis.spans import in_loops, outer_names, values_at
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, to_function, to_set
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Apply, Constant, Element, Expression, IndexValue, postorder, rewrite, substitute
from polysched.model.index import FALSE, TRUE, at_least, index
from polysched.model.rewrite import AnySizes, Rewrite
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, replaced, sequence
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.derived import Frame, copied_values, copy_of, leaf_of, origin_of, with_values
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import fresh


def _offers(at: Site) -> Iterator[Step]:
    yield Step("carry", at.name)


@declare(_offers)
def carry(state: State, loop: str) -> State:
    """Let the one statement in `loop` take what it wrote last from a scalar, and not from its array.

        for j in range(1, N)                    y_last = y[0]
          y[j] = y[j - 1] + x[j]        ->      for j in range(1, N)
                                                  y_last += x[j]
                                                  y[j] = y_last

    That saves a load, and shows `reduce` a scan. Legal if the statement reads nothing else of its array.
    """
    along = state.loop(loop)
    if (
        not isinstance(along.child, Leaf)
        or len(state.places_of(along.child.statement)) > 1
        or along.binding
        or along.vector
    ):
        raise IllegalSchedule(f"needs a serial loop around all of one statement, unlike {loop}")
    (place,) = state.places_under(along)
    old = state.statements[place.leaf.statement]
    if (previous := previous_value(state, along)) is None:
        raise IllegalSchedule(
            f"needs a statement that reads of its own array only what it wrote last, unlike {old.name}"
        )
    assert isinstance(old.body, Assign)
    target, (variable,) = old.body.target, outer_names([along])

    values = values_at(place, place.loops[:-1], place.values([along])[0]).coalesce()
    first = from_function(values.dim_min(0).coalesce())
    later = values.intersect(to_set(at_least(index(variable), first + 1), None, [variable]))
    conditions = [
        node.guard for node in postorder([previous]) if isinstance(node, Element) and node.array == target.array
    ]
    conditions += [node.value for node in previous.children[:1] if isinstance(node, IndexValue)]
    conditions = [condition.substitute(in_loops(state, place)) for condition in conditions]
    stepped = later.preimage_pw_multi_aff(
        isl.PwMultiAff.from_pw_aff(to_function(index(variable) + 1, None, [variable]))
    )
    if not stepped.is_subset(values) or not all(
        c.is_affine and later.is_subset(to_set(c, None, [variable])) for c in conditions
    ):
        raise IllegalSchedule(f"needs a loop in which each iteration but the first reads the one before, unlike {loop}")

    frame = Frame(state, place, place.loops[:-1])
    last = frame.array(fresh(f"{target.array}_last", state.arrays, "_"), target.dtype)
    held = frame.element(last, place)
    initial = frame.moved(previous, {variable: first})
    if initial.children[:1] == (IndexValue(BOOL, FALSE),):
        initial = initial.children[-1]
    start = Assign(frame.element(last), initial)
    opening = frame.statement(fresh(f"{old.name}_first", state.statements, "_"), start)
    value = rewrite(old.body.value, lambda node: held if node is previous else node)
    update = copy_of(old, fresh(f"{old.name}_next", state.statements, "_"), Assign(held, value))
    new = sequence([leaf_of(opening), replace(along, child=sequence([leaf_of(update), along.child]))])
    dims = {opening.name: frame.values(opening), update.name: copied_values(place, update.name)}
    return state.rewritten(
        Rewrite({update.name: [origin_of(old)], old.name: []}, assumes=[AnySizes()]),
        arrays={**state.arrays, last.name: last},
        statements={
            **state.statements,
            opening.name: opening,
            update.name: update,
            old.name: replace(old, body=Assign(target, held)),
        },
        tree=with_values(replaced(state.tree, along, new), dims),
    )


def previous_value(state: State, loop: Loop) -> Expression | None:
    """The part of the one statement under `loop` that reads the target of the iteration before, with its default."""
    place = state.places_under(loop)[0]
    body, iterators = state.statements[place.leaf.statement].body, in_loops(state, place)
    if not isinstance(body, Assign) or len(loop.dims) > 1 or state.arrays[body.target.array].overlap is not None:
        return None
    nodes, (variable,) = postorder([body.value]), outer_names([loop])
    reads = [node for node in nodes if isinstance(node, Element) and node.array == body.target.array]
    if (
        len(reads) != 1
        or reads[0].subscripts == body.target.subscripts
        or body.target.children
        or body.target.guard != TRUE
    ):
        return None
    earlier = substitute(substitute(body.target, iterators), {variable: index(variable) - 1})
    if substitute(replace(reads[0], guard=TRUE), iterators) is not earlier:
        return None
    match [node for node in nodes if reads[0] in node.children]:
        case [Apply(_, "where", (IndexValue(), then, Constant())) as chosen] if then is reads[0]:
            return chosen
    return reads[0]
