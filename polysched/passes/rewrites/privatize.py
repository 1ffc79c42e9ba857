"""Give each iteration of a loop its own copy of a temporary."""

from dataclasses import replace
from typing import NamedTuple

from polysched.analysis.exits import is_endless
from polysched.analysis.liveness import Use, counts, webs, worth_privatizing
from polysched.analysis.spans import fixed_span, values_at
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function
from polysched.model.arrays import Array
from polysched.model.expressions import Element
from polysched.model.index import Index, maximum
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.rewrites.shared.builder import Builder
from polysched.passes.site import Offers, Site
from polysched.polyhedra.sets import union


def _offers(at: Site) -> Offers:
    for array in at.arrays:
        if worth_privatizing(at.state, at.state.arrays[array]):
            yield at.offer(array)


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
    builder = Builder(state)
    for name in arrays:
        old = builder.arrays.pop(name)
        homes: dict[Use, _Home] = {}
        for web, loops in webs(state, name):
            array, leading = _expanded(builder, old, web, loops)
            homes |= {(user, writes): _Home(array.name, leading[user]) for user, writes in web}
        for user in {user for user, _ in homes}:
            body = builder.statements[user].body
            assert isinstance(body, Assign)
            if (user, False) in homes:
                body = body.with_reads(name, homes[user, False].element)
            if (user, True) in homes:
                body = Assign(homes[user, True].element(body.target), body.value)
            builder.change(user, body=body)
    return builder.finish(state.tree)


class _Home(NamedTuple):
    """The new `array` of a use, and its `leading` subscripts there."""

    array: str
    leading: list[Index]

    def element(self, old: Element) -> Element:
        return replace(old, array=self.array, subscripts=(*self.leading, *old.subscripts))


def _expanded(builder: Builder, old: Array, web: list[Use], loops: list[Loop]) -> tuple[Array, dict[str, list[Index]]]:
    """An array with a leading axis for each dimension of `loops`, and each statement's subscripts along those.

    A loop whose iterations have their own elements already needs no axis, and one that only data ends can have none.
    """
    state = builder.state
    uses = ((state.statements[user], writes) for user, writes in web)
    accesses = [(s, a) for s, writes in uses for a in s.accesses if (a.array, a.writes) == (old.name, writes)]
    places = [place for user in dict.fromkeys(user for user, _ in web) for place in state.places_of(user)]
    leading: dict[str, list[Index]] = {place.leaf.statement: [] for place in places}
    extents = []
    for dim in (dim for loop in loops if not is_endless(state, loop) for dim in loop.dims):
        if any(counts(dim, axis, accesses) for axis in range(len(old.shape))):
            continue
        values = union(values_at(place, (), dim[place.leaf.statement]) for place in places)
        span = fixed_span(values, state.sizes.names)
        extents.append(maximum(span.extent, 0))
        for user, subscripts in leading.items():
            subscripts.append(span.position(from_function(dim[user], state.statements[user].iterators)))
    order = [*range(len(extents)), *(len(extents) + axis for axis in old.memory_order)]
    return builder.array(old.name, old.dtype, [*extents, *old.shape], order), leading
