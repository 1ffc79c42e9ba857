"""Cut a loop in two."""

from collections.abc import Sequence
from dataclasses import replace

from polysched.analysis.spans import at_place, loop_spans
from polysched.errors import ArgumentError
from polysched.model.state import State
from polysched.model.tree import BLOCKS, Loop, Values
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import mapped, swapped
from polysched.passes.loops.merge import one_dimensional
from polysched.passes.site import Offers, Site
from polysched.polyhedra.sets import quotient, val


def _offers(at: Site) -> Offers:
    yield at.offer(at.name, at.factor(4))


@declare(_offers, per_loop="factor", makes={"outer": "i.outer", "inner": "i.inner"})
def split(state: State, loop: str, factor: int, *, names: Sequence[str] | None = None) -> Outcome:
    """Run `loop` as an outer loop over an inner one of `factor` iterations, counted from its first.

        for i in range(3, 50)      ->      for i.outer in range(4)
          S(i)                               for i.inner in range(12)
                                               S(3 + 12*i.outer + i.inner), if that is below 50

    Always legal: no instance moves.
    """
    if names is not None and len(arguments.names(names, "names", 2)) != 2:
        raise ArgumentError(f"a split makes two loops, so it takes two names, not {names}", argument="names")
    outer, inner = (
        arguments.new_name(state, given, f"{loop}.{part}", [loop])
        for given, part in zip(names or (None, None), ("outer", "inner"), strict=True)
    )
    state = cut(state, loop, arguments.whole(factor, "a factor", 1), outer, inner, from_first=True)
    return Outcome(state, {"outer": [outer], "inner": [inner]})


def cut(state: State, name: str, size: int, outer: str, inner: str, *, from_first: bool = False) -> State:
    """Group the iterations by `size`, at multiples of it unless `from_first`.

    A binding to blocks stays on the outer loop. Any other role stays on the inner one.
    """
    state, loop = one_dimensional(state, name)
    counts = counted(state, loop, from_first)
    low = replace(loop, name=inner, band=None, dims=(subindex(counts, 1, size),))
    high = Loop(outer, ({key: quotient(n, size) for key, n in counts.items()},), low, band=loop.band)
    if loop.binding in BLOCKS:
        high = replace(high, binding=loop.binding, child=replace(low, binding=None))
    return swapped(state, loop, high)


def counted(state: State, loop: Loop, from_first: bool) -> Values:
    """The loop's values, scaled so that one iteration follows another at a distance of 1."""
    (values,) = loop_spans(state, loop)
    counts = loop.dims[0]
    if from_first and not any(values.first.calls()):
        places = {place.leaf.statement: place for place in state.places_under(loop)}
        counts = mapped(loop, lambda key, value: value.sub(at_place(values.first, places[key], state)))
    return counts if values.stride == 1 else {key: quotient(n, values.stride) for key, n in counts.items()}


def subindex(counts: Values, below: int, size: int) -> Values:
    """`count // below % size`, with no remainder taken for a size of 0."""
    dims = {name: count if below == 1 else quotient(count, below) for name, count in counts.items()}
    return {name: dim.mod_val(val(size)) if size else dim for name, dim in dims.items()}
