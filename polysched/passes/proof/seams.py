"""The check of `Seams`: the new statements are predictions, which touch nothing else, and the rows that test them."""

from collections.abc import Iterable, Sequence

import islpy as isl

from polysched.analysis.recurrences.chunks import CHUNK, Axis, Chunks, Row
from polysched.analysis.recurrences.seams import checked_rows
from polysched.analysis.recurrences.transition import recurrence_in
from polysched.analysis.spans import fixed_span, outer_names
from polysched.errors import InternalError
from polysched.model.affine import to_map, to_set
from polysched.model.expressions import Element, Expression, loads_of, variables_of
from polysched.model.index import TRUE, index
from polysched.model.rewrite import Seams
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place, shared_loops
from polysched.passes.proof.window import Window
from polysched.polyhedra.sets import IN, SET, axis, union


def check_seams(before: State, after: State, window: Window, assumed: Seams) -> None:
    """Raise unless `after` is `before` with the checked rows, statement for statement, in place of the loop."""
    loop = before.loop(assumed.loop)
    recurrence, old = recurrence_in(before, loop), before.places_under(loop)
    outer = recurrence.outer
    points = union(place.times(outer).range() for place in old).coalesce()
    spans = [fixed_span(axis(points, n), before.sizes.names) for n in range(points.dim(SET))]
    chunks = Chunks(recurrence, assumed.size, assumed.chunks, spans, lambda purpose, *_: assumed.temporaries[purpose])
    rows = checked_rows(chunks, assumed.by_tile, assumed.by_chunk, assumed.kept)

    start, count = before.places.index(old[0]), len(after.places) - len(before.places) + len(old)
    new = after.places[start : start + count]
    names = {place.leaf.statement for place in new}
    others = [place.leaf for place in before.places if place not in old]
    is_local = others == [place.leaf for place in after.places if place not in new] and all(
        name in window.unmoved and statement is window.old.statements[name]
        for name, statement in window.new.statements.items()
        if name not in names
    )
    is_local &= all(after.arrays.get(x) == array for x, array in before.arrays.items() if x not in recurrence.scratch)
    around = [one.name for one in outer]
    if not is_local or count < len(rows) or any([x.name for x in place.loops[: len(outer)]] != around for place in new):
        raise InternalError(f"the chunks are not all that has taken the place of {loop.name}")

    own = [*assumed.temporaries.values(), *assumed.kept]
    if len(set(own)) < len(own) or not before.arrays.keys().isdisjoint(own):
        raise InternalError(f"the chunks of {loop.name} need temporaries of their own")
    predicting, checking = new[: -len(rows)], new[-len(rows) :]
    loops: dict[tuple[Axis, ...], Loop] = {}
    for row, place in zip(rows, checking, strict=True):
        is_placed = len(place.loops) == len(outer) + len(row.axes)
        for depth, inner in enumerate(place.loops[len(outer) :]):
            is_placed &= loops.setdefault(row.axes[: depth + 1], inner) is inner
        if not is_placed or not _is_row(after, place, row, outer, points):
            raise InternalError(f"{place.leaf.statement} is not the step {row.purpose!r} of the chunks of {loop.name}")
    if len(set(loops.values())) < len(loops):
        raise InternalError(f"a loop of the chunks of {loop.name} runs two of their phases")
    for place in predicting:
        _check_prediction(after, place, checking[0], assumed, {*before.arrays, *own}, outer)


def _is_row(state: State, place: Place, row: Row, outer: Sequence[Loop], points: isl.Set) -> bool:
    """Whether the leaf has the row's body and instances, in their order. `points` are those of the `outer` loops."""
    statement, counters = state.statements[place.leaf.statement], [str(one.counter) for one in row.axes]
    names = [*outer_names(outer), *counters]
    if len(statement.iterators) != len(names):
        return False
    instances = points.flat_product(to_set(TRUE, None, counters)).intersect(to_set(row.domain, None, names))
    order = [*map(index, outer_names(outer)), *(one.counter * one.step for one in row.axes)]
    times = to_map(order, None, names).intersect_domain(instances)
    body = statement.substituted(dict(zip(statement.iterators, map(index, names), strict=True))).body
    return body == row.body and place.times(place.loops).reset_tuple_id(IN).is_equal(times)


def _check_prediction(
    state: State, place: Place, first_row: Place, assumed: Seams, taken: set[str], outer: Sequence[Loop]
) -> None:
    """A prediction may be any value, if it stays the same from its check to its use.

    One of a tile is checked in the tile before, so it is made ahead of the loop over tiles.
    """
    body = state.statements[place.leaf.statement].body
    if not isinstance(body, Assign) or body.target.array in taken:
        raise InternalError(f"{place.leaf.statement} writes more than a prediction")
    shared = len(shared_loops(place, first_row)) - len(outer)
    of_tiles, of_chunks = (_reads(some.values()) for some in (assumed.by_tile, assumed.by_chunk))
    is_steady = all(CHUNK.variables.isdisjoint(variables_of(read)) for read in of_tiles)
    is_steady &= all(read.array not in taken for read in (*of_tiles, *of_chunks))
    if not is_steady or shared > 1 or (shared and any(read.array == body.target.array for read in of_tiles)):
        raise InternalError(f"{place.leaf.statement} may change a prediction between its check and its use")


def _reads(values: Iterable[Expression]) -> list[Element]:
    return [read for value in values for read in loads_of(value)]
