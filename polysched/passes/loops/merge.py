"""Make one loop of a perfect nest."""

from dataclasses import replace

from polysched.analysis.spans import loop_spans, position
from polysched.errors import IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import THREADS, Loop
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.loops.flatten import flattened, merged, nest_offers


@declare(nest_offers, makes={"merged": "i*j"})
def merge(state: State, *loops: str, name: str | None = None) -> Outcome:
    """Replace perfectly nested loops by one that runs through all of their iterations.

        for i in range(M)               for i*j in range(M*N)
          for j in range(N)     ->        S(i*j // N, i*j % N)
            S(i, j)

    The new loop keeps a dimension for each, since `i*N + j` is not affine. Legal if the loops are unbound.
    """
    state, loop = merged(state, loops, name)
    return Outcome(state, {"merged": [loop.name]})


def as_one_loop(state: State, loops: list[str]) -> tuple[State, str]:
    """Merge the loops if there are several, and give the name of the one that is left."""
    state, loop = merged(state, loops) if len(loops) > 1 else (state, state.loop(loops[0]))
    return state, loop.name


def one_dimensional(state: State, name: str) -> tuple[State, Loop]:
    """The named loop with a single value for each iteration, as steps that do arithmetic on it need."""
    loop = state.loop(name)
    if len(loop.dims) == 1:
        return state, loop
    flat = flattened(state, loop)
    if flat is None:
        spans = loop_spans(state, loop)
        if not all(span.extent.is_constant for span in spans[1:]):
            raise IllegalSchedule(
                f"needs a count of the iterations of {name}, which is not affine",
                detail="Its merged loops have symbolic extents, and are not a plain rectangle. Merge them afterwards.",
            )
        if loop.binding in THREADS and len(spans) > 2:
            # isl can take minutes to tell the dimensions apart again.
            raise IllegalSchedule(
                f"needs a count of the iterations of {name}, which merges {len(spans)} loops and is bound to threads",
                detail="Take this step before merging and binding them.",
            )
        values = {place.leaf.statement: position(state, place, loop, spans) for place in state.places_under(loop)}
        flat = swapped(state, loop, replace(loop, dims=(values,)))
    return flat, flat.loop(name)
