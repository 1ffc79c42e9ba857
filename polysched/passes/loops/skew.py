"""Add a multiple of one loop's value to another's."""

from dataclasses import replace

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import statement_names
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import mapped, swapped
from polysched.passes.loops.merge import one_dimensional
from polysched.passes.site import Offers, Site
from polysched.polyhedra.sets import val


def _offers(at: Site) -> Offers:
    for outer in at.around[-1:]:
        loop, by = at.pick((at.name, outer), (at.name, outer), (outer, at.name))
        yield at.offer(loop, by=by, factor=at.pick(None, None, 2, -1))


@declare(_offers, named=("by",), mendable=True)
def skew(state: State, loop: str, by: str, factor: int = 1) -> State:
    """Let `loop` count `loop + factor*by`.

        for i in range(M)                 for i in range(M)
          for j in range(N)       ->        for j in range(i, i + N)
            S(i, j)                           S(i, j - i)

    By an inner loop it makes a wavefront. Legal if `by` is an outer loop, or no dependence is reversed.
    """
    if loop == by:
        raise ArgumentError(f"{loop!r} cannot be skewed by itself")
    times = val(arguments.whole(factor, "factor"))
    state, _ = one_dimensional(state, by)
    state, skewed = one_dimensional(state, loop)
    other = state.loop(by)
    under = statement_names(other)
    if not any(other in place.loops for place in state.places_under(skewed)):
        raise IllegalSchedule(f"needs nested loops, but {loop} and {by} lie side by side")
    values = mapped(skewed, lambda name, v: v.add(other.dims[0][name].scale_val(times)) if name in under else v)
    return swapped(state, skewed, replace(skewed, dims=(values,)))
