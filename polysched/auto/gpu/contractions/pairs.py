"""Prepare sums over all pairs, such as forces between bodies, so that each has one result for a row.

    for i, for j, for c: d[i, j, c] = p[j, c] - p[i, c]         for i
    for i, for c in range(2), for j:                      ->      for j: f[i, 0] += w(i, j) * (p[j, 0] - p[i, 0])
        f[i, c] += w(i, j) * d[i, j, c]                           for j: f[i, 1] += w(i, j) * (p[j, 1] - p[i, 1])

`rows.py` then gathers the sums that run over the same pairs, as it does any reductions, and `pair_kernel.py` maps them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from polysched.analysis.all_pairs import share_no_operand
from polysched.analysis.contractions import sum_at
from polysched.analysis.folds import update_of
from polysched.auto.gpu.contractions.pair_loops import (
    long_loops,
    pair_loops,
    pairs_of,
    row_of_pairs,
    without_tiles,
)
from polysched.auto.gpu.reductions.rows import shared_with_reductions
from polysched.auto.nests import outermost_loops
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.auto.strategy import as_one, run
from polysched.auto.temporaries import inline, write_out_short_sum
from polysched.cost.shapes.block_work import is_shareable
from polysched.cost.shapes.pair_tiles import repays_sums_of_rows
from polysched.cost.workload import extent_of
from polysched.model.state import State
from polysched.model.tree import Loop, Place, loops
from polysched.passes.rewrites.spell_out import short_values


def prepare_pairs(plan: Plan) -> None:
    """Bring sums over all pairs to the form that `map_pairs` takes.

    An array that is updated in place, as in `d -= np.round(d)`, can be inlined only now that it has been privatised.
    """
    with as_one(plan, "prepare_pairs"):
        if not any(pair_loops(plan, place) for place in plan.state.places):
            return
        changed = run(plan, _inline_pair_values, list(plan.state.arrays)[::-1])
        if run(plan, write_out_short_sum, plan.state.statements):
            run(plan, _inline_pair_values, list(plan.state.arrays)[::-1])
            changed = True
        if changed:
            run(plan, inline, [plan.state.tree], shared_with_reductions(plan.state))
        run(plan, _spell_out_short_axes, outermost_loops(plan))
        run(plan, _split_total, plan.state.statements)


def _inline_pair_values(plan: Plan, array: str) -> Candidates:
    """Those that a kernel cannot hold: with coordinates, or with a line overwritten, as by `np.fill_diagonal`."""
    state = plan.state
    if array not in state.arrays or state.arrays[array].role != "temporary" or array not in state.writes:
        return
    if any(update_of(writer.body) for writer, _ in state.writes[array]):
        return
    first, *patches = (state.places_of(writer.name)[0] for writer, _ in state.writes[array])
    if any(loop.binding for loop in first.loops):
        return  # Its kernel is finished.
    long = [loop.name for loop in long_loops(plan, first)]
    if len(long) < 2 or any(len(long_loops(plan, patch)) >= len(long) for patch in patches):
        return
    has_coordinates = any(len(short_values(state, loop)) > 1 for loop in first.loops)
    if (patches or has_coordinates) and share_no_operand(state, first, long[-2], long[-1]):
        why = "A pair's value costs less to compute where it is read than to store."
        yield Candidate(f"{array} is stored for each pair", Plan.take, "inline", array, why=why)


def _spell_out_short_axes(plan: Plan, nest: Loop) -> Candidates:
    """Those around a sum over all pairs, and the others in the same loop over its rows."""
    state = plan.state
    rows = {row.name: place for place in state.places_under(nest) if (row := row_of_pairs(plan, place))}
    # A time loop around a sum looks like its rows, but no threads can take it.
    rows = {row: place for row, place in rows.items() if is_shareable(state, state.loop(row))}
    around = {row: outer for row, place in rows.items() if (outer := _coordinates_around(state, place, row))}
    if names := [*around.values(), *(name for row in rows for name in _short_loops(state, row))]:
        otherwise = f"What the iterations of {names[0]} have in common is computed for each"
        yield Candidate(otherwise, _spell_out, list(rows), around)


def _spell_out(plan: Plan, rows: Sequence[str], around: Mapping[str, str]) -> None:
    for row, outer in around.items():
        plan.take("reorder", row, outer, why="A thread takes all the coordinates of its row.")
    why = "As statements of one thread, the coordinates share the work on each pair."
    for row in rows:
        for name in reversed(_short_loops(plan.state, row)):
            plan.take("spell_out", name, why=why)


def _short_loops(state: State, row: str) -> list[str]:
    return [loop.name for loop in loops(state.loop(row)) if len(short_values(state, loop)) > 1]


def _coordinates_around(state: State, place: Place, row: str) -> str | None:
    """A short loop just outside the rows, as in `f[c, i]`, if its iterations read the same operand of a column."""
    outer = next(iter(reversed(place.loops_above(state.loop(row)))), None)
    if outer is None or outer.child is not state.loop(row) or len(short_values(state, outer)) < 2:
        return None
    one = sum_at(state, place, [loop.name for loop in place.loops])
    is_shared = one and outer.name not in one.depth and one.reused(place.loops[-1].name, outer.name)
    return outer.name if is_shared else None


def _split_total(plan: Plan, statement: str) -> Candidates:
    """A sum of all pairs into one number, such as an energy, gets a partial result for each row."""
    state = plan.state
    found = pair_loops(plan, state.places_of(statement)[0])
    if not found or not found.is_total or len(state.loop(found.row).contents.leaves) > 1:
        return
    update = update_of(state.statements[statement].body)
    assert update is not None
    batch = state.places_of(statement)[0].loops_above(state.loop(found.row))
    extents = [
        extent_of(state, names)
        for names in ([x.name for x in batch if is_shareable(state, x)], [found.row], [found.column])
    ]
    has_tiles = repays_sums_of_rows(pairs_of(plan, extents, [statement]), state.device)
    if has_tiles and not update.operator.keeps_order(state.fastmath):
        why = "With a result for each row, a block's rows can share tiles of the columns."
        yield Candidate(without_tiles(statement), Plan.take, "split_reduction", found.row, 1, why=why)
