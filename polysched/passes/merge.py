"""Make one loop of a perfect nest."""

from dataclasses import replace

import islpy as isl

from polysched.errors import IllegalSchedule
from polysched.model.spans import Span, at_place, loop_spans
from polysched.model.state import State
from polysched.model.tree import THREADS, Loop, Place
from polysched.passes import arguments
from polysched.passes.edits import swapped
from polysched.passes.flatten import flattened
from polysched.polyhedra.sets import quotient, val


def merge(state: State, *loops: str, name: str | None = None) -> State:
    """Replace perfectly nested loops by one that runs through all of their iterations.

        for i in range(M)               for i*j in range(M*N)
          for j in range(N)     ->        S(i*j // N, i*j % N)
            S(i, j)

    The loops stay apart inside as the new one's digits, since `i*N + j` is not affine. Always legal: no instance moves.
    """
    nest = arguments.perfect_nest(state, loops)
    digits = tuple(digit for loop in nest for digit in loop.digits)
    merged = Loop(arguments.new_name(state, name, "*".join(loops), loops), digits, nest[-1].child, band=nest[0].band)
    return swapped(state, nest[0], merged)


def one_digit(state: State, name: str) -> tuple[State, Loop]:
    """The named loop with a single value for each iteration, as steps that do arithmetic on it need."""
    loop = state.loop(name)
    if len(loop.digits) == 1:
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
            # isl can take minutes to tell the digits apart again.
            raise IllegalSchedule(
                f"needs a count of the iterations of {name}, which merges {len(spans)} loops and is bound to threads",
                detail="Take this step before merging and binding them.",
            )
        values = {place.leaf.statement: position(state, place, loop, spans) for place in state.places_under(loop)}
        flat = swapped(state, loop, replace(loop, digits=(values,)))
    return flat, flat.loop(name)


def positions(state: State, place: Place, loop: Loop, spans: list[Span]) -> list[isl.PwAff]:
    """Each digit of `loop` at a leaf, counted from 0 along its span."""
    return [
        quotient(value.sub(at_place(span.first, place, state)), span.stride)
        for value, span in zip(place.values([loop]), spans, strict=True)
    ]


def position(state: State, place: Place, loop: Loop, spans: list[Span]) -> isl.PwAff:
    """The digits as one number. All spans but the first have a constant extent."""
    number, *digits = positions(state, place, loop, spans)
    for digit, span in zip(digits, spans[1:], strict=True):
        number = number.scale_val(val(span.extent.constant)).add(digit)
    return number
