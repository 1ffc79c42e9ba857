"""Keep the last value of a recurrence in a scalar."""

from dataclasses import replace

from polysched.analysis.spans import in_loops, outer_names, steps_from, values_at
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, to_set
from polysched.model.dtypes import BOOL
from polysched.model.expressions import (
    Apply,
    Constant,
    Expression,
    IndexValue,
    loads_of,
    postorder,
    replacing,
    rewrite,
    substitute,
)
from polysched.model.index import FALSE, ONE, TRUE, Index, all_of, at_least, index
from polysched.model.rewrite import AnySizes
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, Place, replaced, sequence
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.builder import Builder, Iterations


@declare()
def carry(state: State, loop: str) -> State:
    """Let the one statement in `loop` take what it wrote last from a scalar, and not from its array.

        for j in range(1, N)                    y_last = y[0]
          y[j] = y[j - 1] + x[j]        ->      for j in range(1, N)
                                                  y_last += x[j]
                                                  y[j] = y_last

    That saves a load, and shows `reduce` a scan. Legal if the statement reads nothing else of its array.
    """
    along = state.loop(loop)
    if not isinstance(along.child, Leaf) or len(state.places_of(along.child.statement)) > 1 or not along.is_serial:
        raise IllegalSchedule(f"needs a serial loop around all of one statement, unlike {loop}")
    (place,) = state.places_under(along)
    old = state.statements[place.leaf.statement]
    if (previous := previous_value(state, along)) is None:
        raise IllegalSchedule(
            f"needs a statement that reads of its own array only what it wrote last, unlike {old.name}"
        )
    assert isinstance(old.body, Assign)
    builder, target = Builder(state), old.body.target
    around = Iterations(builder, place, place.loops[:-1])
    initial = around.moved(previous, {outer_names([along])[0]: _first_iteration(state, place, previous, target.array)})
    if initial.children[:1] == (IndexValue(BOOL, FALSE),):
        initial = initial.children[-1]
    last = around.array(f"{target.array}_last", target.dtype)
    start, held = around.statement("first", Assign(around.element(last), initial)), around.element(last, place)
    value = rewrite(old.body.value, replacing({previous: held}))
    update = builder.beside(place, f"{old.name}_next", Assign(held, value))
    builder.stands_for(update, old)
    # The old statement is left with a copy.
    builder.change(old.name, body=Assign(target, held))
    builder.origins[old.name] = []
    new = sequence([start, replace(along, child=sequence([update, along.child]))])
    return builder.finish(replaced(state.tree, along, new), assumes=[AnySizes()])


def _first_iteration(state: State, place: Place, previous: Expression, array: str) -> Index:
    """The first value of the innermost loop. Raises unless `previous` reads `array` in each later iteration."""
    *outer, loop = place.loops
    (variable,) = outer_names([loop])
    values = values_at(place, outer, place.values([loop])[0]).coalesce()
    first = from_function(values.dim_min(0).coalesce())
    later = values.intersect(to_set(at_least(index(variable), first + 1), None, [variable]))
    conditions = [read.guard for read in loads_of(previous) if read.array == array]
    conditions += [node.value for node in previous.children[:1] if isinstance(node, IndexValue)]
    reads = all_of(*conditions).substitute(in_loops(state, place))
    has_gaps = not steps_from(later, ONE).is_subset(values)
    if has_gaps or not reads.is_affine or not later.is_subset(to_set(reads, None, [variable])):
        reason = f"needs a loop in which each iteration but the first reads the one before, unlike {loop.name}"
        raise IllegalSchedule(reason)
    return first


def previous_value(state: State, loop: Loop) -> Expression | None:
    """The part of the one statement under `loop` that reads the target of the iteration before, with its default."""
    place = state.places_under(loop)[0]
    body, iterators = state.statements[place.leaf.statement].body, in_loops(state, place)
    if not isinstance(body, Assign) or len(loop.dims) > 1 or state.arrays[body.target.array].overlap is not None:
        return None
    nodes, (variable,) = postorder([body.value]), outer_names([loop])
    target = body.target
    reads = [read for read in loads_of(body.value) if read.array == target.array]
    if len(reads) != 1 or reads[0].subscripts == target.subscripts or target.children or target.guard != TRUE:
        return None
    earlier = substitute(substitute(target, iterators), {variable: index(variable) - 1})
    if substitute(replace(reads[0], guard=TRUE), iterators) is not earlier:
        return None
    match [node for node in nodes if reads[0] in node.children]:
        case [Apply(_, "where", (IndexValue(), then, Constant())) as chosen] if then is reads[0]:
            return chosen
    return reads[0]
