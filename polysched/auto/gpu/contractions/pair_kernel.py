"""The strategy for a group of sums over all pairs: tiles of columns that a block's rows share.

for i                                   for chunk and i.block, on blocks
  for j: fx[i] += w(i, j) * x[j]          for i.vthread, then i.thread
  for j: fy[i] += w(i, j) * y[j]    ->      for j.tile: x[j] and y[j] go to panels
                                              for j.point: both sums in registers, and one w(i, j)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from polysched.analysis.liveness import users
from polysched.auto.gpu.contractions.pair_loops import pairs_of, without_tiles
from polysched.auto.gpu.reductions.row_fusion import Group
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.integers import ceil_div, ceiling_power, round_up
from polysched.cost.shapes.pair_tiles import PairTile, pair_tiles
from polysched.model.index import ONE
from polysched.model.tree import leaves, loops, parts_of, statement_names
from polysched.passes.declaration import Made
from polysched.passes.loops.assume import extent_in_sizes
from polysched.passes.rewrites.spell_out import MOST_ITERATIONS

# So many columns of a panel are loaded as one vector.
UNROLLED = 4
# A thread adds its terms one by one. Past this many, each slice gets a sum of its own, for the sake of accuracy.
LONGEST_RUN = 1024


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
        yield Candidate(without_tiles(group.name), _map, found, mapped)


def _as_pairs(plan: Plan, group: Group) -> _Pairs | None:
    state = plan.state
    if not group.rows or group.across or any(member.nest.is_scan for member in group.members):
        return None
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
    pairs = pairs_of(plan, extents, (name for name, names in group.statements.items() if len(names) > len(group.rows)))
    tiles = pair_tiles(pairs, state.device) if pairs.columns > MOST_ITERATIONS else []
    if tiles and not all(map(plan.knows, extents)):
        # Nothing would bound the partial results of chunks. Small blocks then spread even few rows over the device.
        tiles = [PairTile(tiles[0].threads // 2, 1, None)]
    return _Pairs(group, batch, own, tiles) if tiles else None


def _map(plan: Plan, found: _Pairs, mapped: set[str]) -> None:
    tile = plan.choose(f"{found.group.name}.tile", *found.tiles)
    batch, row, columns = _fused(plan, found)
    if len(columns) > 1:
        why = "A later pass needs whole results of an earlier one, so each has a kernel."
        plan.take("distribute", [*batch, row][0], before=columns[1:], why=why)
    statements = []
    for column in columns:
        *batch, row = _around(plan, column, len(batch) + 1)
        statements += _map_pass(plan, batch, row, column, tile)
    mapped.difference_update(found.group.statements)
    mapped.update(statements)


def _map_pass(plan: Plan, batch: Sequence[str], row: str, column: str, tile: PairTile) -> list[str]:
    """Returns the statements of the kernel."""
    top, of_chunk, of_slice = [*batch, row][0], list[str](), list[str]()
    if tile.chunk:
        top, of_chunk = _in_chunks(plan, batch, row, column, tile.chunk)
    if tile.chunk and tile.chunk <= LONGEST_RUN:
        (slices,) = plan.take("tile", {column: tile.threads}, why="A slice of the columns fits on chip.")["tile"]
    else:
        # A loop over one slice would count as parallel, and be given threads.
        size = min(tile.threads, round_up(ceil_div(plan.iterations([column]), 2), UNROLLED))
        made, of_slice = _split(plan, column, size, "A slice that fits on chip is summed by itself.")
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
    return statements


def _fused(plan: Plan, found: _Pairs) -> tuple[list[str], str, Sequence[str]]:
    """The loops over the batch, the rows and the columns of each pass, in a nest that stores nothing for a pair."""
    statements, batch = found.group.statements, []
    for depth in range(found.batch):
        alike = list(dict.fromkeys(names[depth] for names in statements.values()))
        if len(alike) > 1:
            plan.take("fuse", *alike, why="These run over the same batch.")
        batch.append(alike[0])
    inner = {statement: names[found.batch :] for statement, names in statements.items()}
    why = "These run over the same pairs, so one kernel serves them all."
    made = plan.take("fuse_rows", inner, rows=len(found.group.rows) - found.batch, why=why)
    if found.locals:  # Each pass gets the same expression and the same panels, so `argmin` finds the same bits again.
        plan.take("inline", *found.locals, why="What the sums have in common is still computed once for each pair.")
    return batch, made["row"][0], made["columns"]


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

    *batch, row = _around(plan, chunk, len(batch) + 1)
    plan.take("reorder", chunk, row, why="A block takes a tile of rows, for one chunk.")
    return [*batch, chunk][0], partials


def _around(plan: Plan, name: str, count: int) -> list[str]:
    """The innermost loops around one, by the names that `distribute` has left them."""
    loop = plan.state.loop(name)
    return [outer.name for outer in plan.state.places_under(loop)[0].loops_above(loop)[-count:]]


def _split(plan: Plan, column: str, size: int, why: str) -> tuple[Made, list[str]]:
    """The loops that `split_reduction` makes, and the arrays of partial results."""
    old = plan.state.arrays
    made = plan.take("split_reduction", column, size, why=why)
    return made, [name for name in plan.state.arrays if name not in old]
