"""Give each iteration of a loop its own copy of a temporary."""

from collections.abc import Iterator
from dataclasses import replace

from polysched.analysis.liveness import Use, counts, users, webs, worth_privatizing
from polysched.analysis.spans import fixed_span, values_at
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element, Expression, rewrite
from polysched.model.index import Index, maximum
from polysched.model.rewrite import Rewrite
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Loop
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.site import Site
from polysched.passes.step import Step
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import union


def _offers(at: Site) -> Iterator[Step]:
    for array in at.arrays:
        if worth_privatizing(at.state, at.state.arrays[array]):
            yield Step("privatize", array)


@declare(_offers)
def privatize(state: State, *arrays: str) -> State:
    """Expand temporaries along the loops across which none of their values lives, which frees those loops.

        for i                           for i
          t = x[i] + 1          ->        t[i] = x[i] + 1
          y[i] = t*t                      y[i] = t[i]*t[i]

    Uses that exchange no value get separate arrays. `lower` keeps the copies in registers, or folds them again, where
    the final schedule allows. Legal if the arrays are temporaries.
    """
    for name in arguments.names(arrays, "the arrays"):
        if state.array(name).role != "temporary":
            raise IllegalSchedule(f"needs a temporary, but the caller sees {name}", array=name)
    new_arrays, statements = dict(state.arrays), dict(state.statements)
    for name in arrays:
        old = new_arrays.pop(name)
        for web, loops in webs(state, name):
            array, leading = _expanded(state, old, fresh(name, new_arrays, "_"), web, loops)
            new_arrays[array.name] = array
            for user, writes in web:
                statements[user] = _redirected(statements[user], writes, name, f"@{array.name}", leading[user])
        for user in {place.leaf.statement for place in users(state, name)}:
            statements[user] = statements[user].with_elements(_unmarked)
    return state.rewritten(Rewrite(), arrays=new_arrays, statements=statements)


def _expanded(
    state: State, old: Array, name: str, web: list[Use], loops: list[Loop]
) -> tuple[Array, dict[str, list[Index]]]:
    """An array with a leading axis for each dimension of `loops`, and each statement's subscripts along those.

    A loop whose iterations have their own elements already needs no axis.
    """
    uses = ((state.statements[user], writes) for user, writes in web)
    accesses = [(s, a) for s, writes in uses for a in s.accesses if (a.array, a.writes) == (old.name, writes)]
    places = [place for user in dict.fromkeys(user for user, _ in web) for place in state.places_of(user)]
    leading: dict[str, list[Index]] = {place.leaf.statement: [] for place in places}
    extents = []
    for dim in (dim for loop in loops for dim in loop.dims):
        if any(counts(dim, axis, accesses) for axis in range(len(old.shape))):
            continue
        values = union(values_at(place, (), dim[place.leaf.statement]) for place in places)
        span = fixed_span(values, state.sizes.names)
        extents.append(maximum(span.extent, 0))
        for user, subscripts in leading.items():
            subscripts.append(span.position(from_function(dim[user], state.statements[user].iterators)))
    shape = (*extents, *old.shape)
    order = [*range(len(extents)), *(len(extents) + axis for axis in old.memory_order)]
    return replace(old, name=name, shape=shape, strides=dense_strides(shape, order)), leading


def _redirected(statement: Statement, writes: bool, old: str, new: str, leading: list[Index]) -> Statement:
    """The statement with its write to `old`, or else its reads of it, going to `new`."""

    def change(node: Expression) -> Expression:
        if not isinstance(node, Element) or node.array != old:
            return node
        return Element(node.dtype, new, (*leading, *node.subscripts), node.guard)

    assert isinstance(statement.body, Assign)
    target, value = statement.body.target, statement.body.value
    if writes:
        changed = change(target)
    else:
        changed, value = target.rebuilt(lambda child: rewrite(child, change), lambda i: i), rewrite(value, change)
    assert isinstance(changed, Element)
    return replace(statement, body=Assign(changed, value))


def _unmarked(element: Element) -> Element:
    """The first of the new arrays keeps the old name, so the new names carry a mark until every use has moved."""
    return Element(element.dtype, element.array.removeprefix("@"), element.subscripts, element.guard)
