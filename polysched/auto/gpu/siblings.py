"""Give neighbouring elementwise nests one order of loops, where they go over one array in different orders."""

from dataclasses import replace

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.spans import Span, loop_spans
from polysched.auto.nests import Nest, nests
from polysched.auto.plan import Plan
from polysched.model.index import ONE, ZERO, Index
from polysched.model.state import State

Course = tuple[tuple[Index | None, Span], ...]


def align_siblings(plan: Plan) -> None:
    """Such nests can then be fused, and read the array once. A result in the other order leaves by a shared tile."""
    found, why = nests(plan.state), "In the order of the nest before, this one can share its loads."
    for n in range(1, len(found)):
        order = _matching_order(plan.state, found[n - 1], found[n])
        if order and order != found[n].spatial and not plan.attempt("reorder", *order, why=why):
            found[n] = replace(found[n], top=order[0], spatial=order)


def _matching_order(state: State, first: Nest, second: Nest) -> tuple[str, ...] | None:
    """The loops of `second`, each where `first` has the loop that goes the same way through an array of both."""
    if not (first.is_innermost and second.is_innermost and first.around == second.around):
        return None
    if not 1 < len(first.spatial) == len(second.spatial):
        return None
    orders = [
        tuple(second.spatial[course.index(step)] for step in wanted)
        for array, wanted in _courses(state, first)
        for other, course in _courses(state, second)
        if array == other and len(set(wanted)) == len(wanted) and set(wanted) == set(course)
    ]
    if second.spatial in orders:
        return second.spatial
    # A tile has two sides, so it cannot serve a third fast axis.
    fitting = (order for order in orders if len(_fast(state, first.spatial) | _fast(state, order)) <= 2)
    return next(fitting, None)


def _fast(state: State, order: tuple[str, ...]) -> set[int]:
    """The positions of the loops along which some access is contiguous."""
    return {n for n, name in enumerate(order) if any(m.is_contiguous for m in access_patterns(state, state.loop(name)))}


def _courses(state: State, nest: Nest) -> list[tuple[str, Course]]:
    """For each access that moves along every loop of the nest: its array, and its slope and span along each."""
    loops = [state.loop(name) for name in nest.spatial]
    spans = [loop_spans(state, loop)[-1] for loop in loops]
    return [
        (moves[0].array.name, tuple(zip((pattern.slope for pattern in moves), spans, strict=True)))
        for moves in zip(*(access_patterns(state, loop) for loop in loops), strict=True)
        if all(m.slope not in (None, ZERO) or span.extent == ONE for m, span in zip(moves, spans, strict=True))
    ]
