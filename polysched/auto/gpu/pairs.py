"""The strategy for sums over all pairs, such as forces between bodies: tiles of columns that a block's rows share.

    for i, for c in range(3), for j:                 for chunk and i.block, on blocks
        f[i, c] += w(i, j) * (p[j, c] - p[i, c])       for i.vthread, then i.thread
                                                ->       for j.tile: p[j, 0], p[j, 1] and p[j, 2] go to panels
                                                           for j.point: three sums in registers, and one w(i, j)

Short axes are spelled out first, so that each coordinate is a sum of its own. `rows.py` then gathers the sums that run
over the same pairs, as it does any reductions, and offers the group here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

from polysched.analysis.all_pairs import share_no_operand
from polysched.analysis.contractions import sum_at
from polysched.analysis.liveness import users
from polysched.auto.nests import outermost_loops
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.auto.strategy import run
from polysched.cost.integers import ceiling_power
from polysched.cost.loop_orders import may_regroup
from polysched.cost.pair_tiles import PairTile, pair_tiles
from polysched.model.index import ONE
from polysched.model.state import State
from polysched.model.tree import Loop, Place, leaves, loops, parts_of, statement_names
from polysched.passes.declaration import Made
from polysched.passes.loops.assume import extent_in_sizes
from polysched.passes.rewrites.spell_out import MOST_ITERATIONS, short_values

if TYPE_CHECKING:
    from polysched.auto.gpu.row_fusion import Group

# Stands for the rows or the columns where they have no example.
UNKNOWN_COUNT = 1 << 15
# So many columns of a panel are loaded as one vector.
UNROLLED = 4
# A thread adds its terms one by one. Past this many, each slice gets a sum of its own, for the sake of accuracy.
LONGEST_RUN = 1024


def prepare_pairs(plan: Plan) -> None:
    """Bring sums over all pairs to the form that `map_pairs` takes."""
    run(plan, _spell_out_short_axes, outermost_loops(plan))
    run(plan, _split_total, plan.state.statements)


def _spell_out_short_axes(plan: Plan, nest: Loop) -> Candidates:
    """Those around a sum over all pairs, and the others in the same loop over its rows."""
    state = plan.state
    rows = {row.name: place for place in state.places_under(nest) if (row := row_of_pairs(plan, place))}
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


def row_of_pairs(plan: Plan, place: Place) -> Loop | None:
    """The loop over rows, if the statement is a sum over all pairs with no other long loop inside that one."""
    long = _long_loops(plan, place)
    if len(long) < 2 or (one := sum_at(plan.state, place, [loop.name for loop in long[-2:]])) is None:
        return None
    row, column = long[-2:]
    is_sum = one.depth == (column.name,) and may_regroup(plan.state, one.update.operator)
    return row if is_sum and share_no_operand(plan.state, place, row.name, column.name) else None


def _long_loops(plan: Plan, place: Place) -> list[Loop]:
    return [loop for loop in place.loops if plan.iterations([loop.name]) > MOST_ITERATIONS]


def _split_total(plan: Plan, statement: str) -> Candidates:
    """A sum of all pairs into one number, such as an energy, gets a partial result for each row."""
    state, place = plan.state, plan.state.places_of(statement)[0]
    long = _long_loops(plan, place)[-2:]
    names = tuple(loop.name for loop in long)
    if len(long) < 2 or len(long[0].contents.leaves) > 1 or not all(loop.is_serial for loop in loops(long[0])):
        return
    if (one := sum_at(state, place, names)) is None or one.depth != names:
        return
    operator = one.update.operator
    if not may_regroup(state, operator) or operator.keeps_order(state.fastmath):
        return
    rows, columns = (plan.iterations([name], UNKNOWN_COUNT) for name in names)
    if share_no_operand(state, place, *names) and pair_tiles(1, rows, columns, operator.dtype.itemsize, state.device):
        why = "With a result for each row, a block's rows can share tiles of the columns."
        yield Candidate(_without_tiles(statement), Plan.take, "split_reduction", names[0], 1, why=why)


def _without_tiles(statement: str) -> str:
    return f"The sum over pairs in {statement} shares no tiles"


@dataclass(frozen=True)
class _Pairs:
    """A group whose first `batch` loops over rows move the columns' operands. `locals` hold a value for each pair."""

    group: Group
    batch: int
    locals: tuple[str, ...]
    tiles: list[PairTile]


def map_pairs(plan: Plan, group: Group, mapped: set[str]) -> Candidates:
    """Adds the statements that it maps to `mapped`, and takes out those that are left to fold its chunks."""
    if found := _as_pairs(plan, group):
        yield Candidate(_without_tiles(group.name), _map, found, mapped)


def _as_pairs(plan: Plan, group: Group) -> _Pairs | None:
    state = plan.state
    if not group.rows or group.across or any(member.nest.is_scan for member in group.members):
        return None
    results = {name for member in group.members for name in member.nest.accumulations}
    in_columns = [use for use in group.uses if any(name.startswith("column") for name in use.variables)]
    own = tuple(dict.fromkeys(use.array for use in in_columns if use.writes))
    for name in own:
        is_private = all(place.leaf.statement in group.statements for place in users(state, name))
        if state.arrays[name].role != "temporary" or not is_private:
            return None

    moving = {name for use in in_columns if use.array not in own for name in use.variables}
    batch = max((n + 1 for n in range(len(group.rows)) if f"row {n}" in moving), default=0)
    if batch == len(group.rows):
        return None
    spans = (group.rows[:batch], group.rows[batch:], group.columns)
    extents = [prod((span.extent for span in part), start=ONE) for part in spans]
    batches, rows, columns = (plan.estimate(extent, UNKNOWN_COUNT) for extent in extents)
    itemsize = max(state.arrays[name].dtype.itemsize for name in results)
    tiles = pair_tiles(batches, rows, columns, itemsize, state.device) if columns > MOST_ITERATIONS else []
    if tiles and not all(map(plan.knows, extents)):  # Nothing would bound the partial results of chunks.
        tiles = [PairTile(tiles[0].threads // 2, 1, None)]
    return _Pairs(group, batch, own, tiles) if tiles else None


def _map(plan: Plan, found: _Pairs, mapped: set[str]) -> None:
    tile = plan.choose(f"{found.group.name}.tile", *found.tiles)
    batch, row, column = _fused(plan, found)
    top, of_chunk, of_slice = [*batch, row][0], list[str](), list[str]()
    if tile.chunk:
        top, of_chunk = _in_chunks(plan, batch, row, column, tile.chunk)
    if tile.chunk and tile.chunk <= LONGEST_RUN:
        (slices,) = plan.take("tile", {column: tile.threads}, why="A slice of the columns fits on chip.")["tile"]
    else:
        made, of_slice = _split(plan, column, tile.threads, "A slice that fits on chip is summed by itself.")
        plan.take("fuse", *made["chunk"], *made["fold"], why="Its sum joins the others at once.")
        (slices,) = made["chunk"]
    statements = statement_names(plan.state.loop(top))

    plan.take("unroll", loops(plan.state.loop(slices))[1].name, UNROLLED, why="Columns are then loaded in vectors.")
    why = f"Each thread keeps {tile.each} of the rows, so that a column's loads feed as many pairs."
    made = plan.take("map_elementwise", block=tile.rows, thread=tile.threads, step=1, loop=top, why=why)
    plan.take("pack", slices, why="The block fetches each column once, for all of its rows.")
    for sums, at in (of_slice, slices), (of_chunk, made["step"][-1]):
        if sums:
            plan.take("stage", *sums, scope="register", at=at, why="A sum stays in a register until it is whole.")
    mapped.difference_update(found.group.statements)
    mapped.update(statements)


def _fused(plan: Plan, found: _Pairs) -> tuple[list[str], str, str]:
    """The loops over the batch, the rows and the columns, of one nest in which nothing is stored for each pair."""
    statements, batch = found.group.statements, []
    for depth in range(found.batch):
        alike = list(dict.fromkeys(names[depth] for names in statements.values()))
        if len(alike) > 1:
            plan.take("fuse", *alike, why="These run over the same batch.")
        batch.append(alike[0])
    inner = {statement: names[found.batch :] for statement, names in statements.items()}
    why = "These run over the same pairs, so one kernel serves them all."
    made = plan.take("fuse_rows", inner, rows=len(found.group.rows) - found.batch, why=why)
    if len(made["columns"]) > 1:
        raise Declined("its statements need several passes over the columns")
    if found.locals:
        plan.take("inline", *found.locals, why="What the sums have in common is still computed once for each pair.")
    return batch, made["row"][0], made["columns"][0]


def _in_chunks(plan: Plan, batch: Sequence[str], row: str, column: str, size: int) -> tuple[str, list[str]]:
    """The chunks get a nest of their own, and another folds them. Returns its first loop, and its results."""
    for name in row, column:
        if not (extent := extent_in_sizes(plan.state, name)).is_constant and plan.knows(extent):
            why = "The partial results grow with the square of the size, so a larger one gets another schedule."
            plan.take("assume", name, most=2 * ceiling_power(plan.estimate(extent)), why=why)

    size = plan.choose(f"{statement_names(plan.state.loop(column))[0]}.chunk", size, 2 * size)
    why = "The rows are too few to fill the device, so blocks share the columns out."
    made, partials = _split(plan, column, size, why)
    plan.partials.update(partials)
    for name in partials:
        plan.boundaries[name] = "it holds the partial results of blocks, which cannot wait for one another"

    (chunk,), parts = made["chunk"], parts_of(plan.state.loop(row).child)
    position = parts.index(plan.state.loop(chunk))
    starts = [leaves(part)[0].statement for part in parts[max(position, 1) : position + 2]]
    why = "Blocks cannot wait for one another, so another kernel folds the chunks."
    plan.take("distribute", [*batch, row][0], before=starts, why=why)

    around = plan.state.places_under(plan.state.loop(chunk))[0].loops_above(plan.state.loop(chunk))
    *batch, row = (loop.name for loop in around[-len(batch) - 1 :])
    plan.take("reorder", chunk, row, why="A block takes a tile of rows, for one chunk.")
    return [*batch, chunk][0], partials


def _split(plan: Plan, column: str, size: int, why: str) -> tuple[Made, list[str]]:
    """The loops that `split_reduction` makes, and the arrays of partial results."""
    old = plan.state.arrays
    made = plan.take("split_reduction", column, size, why=why)
    return made, [name for name in plan.state.arrays if name not in old]
