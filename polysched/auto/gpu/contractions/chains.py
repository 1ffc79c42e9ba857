"""The strategy for a product that feeds folds, and perhaps further products: one kernel that never stores it.

for i, j: s[i, j] = q[i] @ k[j]                   for a tile of rows, on blocks
for i: m[i] = max(s[i])                   ->        for a tile of columns
for i, d: o[i, d] = f(s[i], m[i]) @ v[:, d]           s in registers;  m by shuffles;  repair o;  o += f(s, m) @ v

With too few rows for the device, chunks of the columns go to blocks too, and a second kernel joins their results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, prod
from typing import Any, Generic, Protocol, TypeVar

from polysched.analysis.accumulation import accumulators, folds_under
from polysched.analysis.chains.prospects import Prospect
from polysched.analysis.chains.reading import COLUMN, Link
from polysched.analysis.contractions import as_product
from polysched.analysis.liveness import users
from polysched.analysis.spans import is_longer
from polysched.auto.chains import Fused, Ready, fuse_chain, prepared
from polysched.auto.gpu.contractions.chain_kernels import map_chain, map_join
from polysched.auto.gpu.contractions.chain_loops import ChainLoops, chain_loops, nested_axes
from polysched.auto.gpu.contractions.tensor_chains import map_tensor_chain, second_products, tensor_tiles
from polysched.auto.nests import accesses_under
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.integers import ceil_div, ceiling_power
from polysched.cost.operations import operations
from polysched.cost.shapes.chain_tiles import ChainShape, best_chunks, chain_tiles, is_better_stored, seconds_apart
from polysched.cost.shapes.product_tiles import LEAST
from polysched.cost.workload import LARGE, extent_of
from polysched.lower.gpu.reductions.combine import LONGEST_SHARE
from polysched.model.dtypes import HALVES
from polysched.model.expressions import loads_of, variables_of
from polysched.model.marks import Stage
from polysched.model.tree import BLOCKS

# Tuning tries no more tiles than these.
TUNED_TILES = 6
# An axis with so many rows fills any tile by itself.
_ENOUGH_ROWS = 256
# Columns that change from call to call, while the rows do not, are planned for as at least so many. A cache grows.
_GROWN_COLUMNS = 4096


class _Tile(Protocol):
    @property
    def rows(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def seconds(self) -> float: ...


_T = TypeVar("_T", bound=_Tile)


@dataclass(frozen=True)
class _Way(Generic[_T]):
    """A kind of core. `tiles` ranks those of a shape, and `map` takes the steps for one."""

    otherwise: str
    tiles: Callable[[ChainShape], Sequence[_T]]
    map: Callable[[Plan, _T, ChainLoops], None]

    def seconds(self, shape: ChainShape) -> float:
        return next((tile.seconds for tile in self.tiles(shape)), inf)


def keep_product_on_chip(plan: Plan, prospect: Prospect) -> Candidates:
    if (ready := prepared(plan, prospect)) is None or not ready.chain.tables:
        return
    tables = [link.target.array for link in ready.chain.tables]

    def stays_stored(why: str) -> None:
        plan.boundaries |= dict.fromkeys([*tables, *sorted(prospect.between)], why)

    device, tiled = plan.state.device, _tiled_rows(ready)
    shape = _shape(ready, tiled)
    widths = (ready.chain.extents[axis] for axis in ready.chain.width_axes)
    if not plan.state.reassociate:
        return stays_stored("one pass over it would reorder the terms of its folds")
    if min(shape.columns, *shape.depths) < LEAST or shape.rows < 2:
        return stays_stored("it has too few rows, columns or terms for tiles that would feed its folds")
    if not all(map(plan.knows, widths)):
        return stays_stored("nothing bounds the results in a row, which would have to fit a block's registers")

    on_cores = _Way(f"{tables[0]} is stored", lambda cut: chain_tiles(cut, device), map_chain)
    otherwise = f"The product in {tables[0]} does not feed its folds on the tensor cores"
    on_tensor_cores = _Way(otherwise, partial(tensor_tiles, ready), map_tensor_chain)
    ways: list[_Way[Any]] = [way for way in (on_tensor_cores, on_cores) if way.tiles(shape)]
    if not ways:
        return stays_stored("the results in a row do not fit a block's registers")
    apart = seconds_apart(shape, _suits_tensor_cores(ready), device)
    # Without an example nothing bounds the table, nor the partial results of chunks.
    is_known = all(plan.knows(ready.chain.extents[axis]) for axis in (*ready.chain.rows, COLUMN))
    for way in ways:
        chunks, seconds = best_chunks(shape, way.seconds, device) if is_known else (1, way.seconds(shape))
        if is_known and is_better_stored(shape, apart, seconds, device):
            stays_stored("separate kernels are estimated to be faster than one that keeps it on chip")
        else:
            yield Candidate(way.otherwise, _fuse_and_map, ready, tiled, shape, way, chunks)


def _tiled_rows(ready: Ready) -> list[str]:
    """The axes of rows that share the columns' operands, as heads may share their keys. One, if that is long enough."""
    chain, moving = ready.chain, set[str]()
    for link in chain.links:
        own = set(chain.own_axes(link.main))
        for variables in map(variables_of, loads_of(link.main.body.value)):
            moving |= variables if COLUMN in variables and own & variables else set()
    sharing = [axis for axis in chain.rows if axis not in moving]
    return [axis for axis in sharing if ready.extent(axis) >= _ENOUGH_ROWS][-1:] or sharing


def _shape(ready: Ready, tiled: Sequence[str]) -> ChainShape:
    chain, summary = ready.chain, ready.summary
    rows = prod(ready.extent(axis, LARGE) for axis in tiled)
    tables = [link for link in chain.tables if chain.own_axes(link.main)]
    products = [link for link in chain.links if chain.own_axes(link.main)]
    operands = [load for link in tables for load in loads_of(link.update.term)]
    widths = set(chain.width_axes)
    totals = [total for total in summary.totals if widths.isdisjoint(variables_of(total.term))]
    is_tied = chain.extents[COLUMN].variables <= {name for axis in tiled for name in chain.extents[axis].variables}
    values = [*totals, *summary.of_rows]
    return ChainShape(
        batch=prod(ready.extent(axis) for axis in chain.rows if axis not in tiled),
        rows=rows,
        columns=ready.columns if is_tied else max(ready.columns, _GROWN_COLUMNS),
        depths=tuple(ready.depths),
        widths=tuple(ready.widths),
        itemsize=max(4, *(link.update.operator.dtype.itemsize for link in products)),
        operand_itemsize=max(load.dtype.itemsize for load in operands),
        term_instructions=max(1 if _is_product(ready, link) else 2 for link in tables),
        cell_instructions=operations(tuple(link.main.body for link in chain.folds)).instructions,
        totals=len(totals),
        row_words=sum(ceil_div(value.dtype.itemsize, 4) for value in values),
        is_symbolic=not all(extent.is_constant for extent in chain.extents.values()),
        cell_words=max((ceil_div(value.dtype.itemsize, 4) for value in summary.of_cells), default=1),
    )


def _is_product(ready: Ready, table: Link) -> bool:
    """Whether each of its terms is one multiply-add."""
    depth = set(ready.chain.own_axes(table.main))
    factors = as_product(table.update.term, depth) if table.update.operator.name == "add" else None
    return factors is not None and any(COLUMN not in variables_of(factor) for factor in factors[:2])


def _suits_tensor_cores(ready: Ready) -> bool:
    """Whether they would compute the products in kernels of their own."""
    kind, tables = ready.fork.state.device.tensor_cores, ready.chain.tables
    if ready.widths and not ready.chain.has_column.variables.isdisjoint(ready.chain.rows):
        return False  # Over a triangle the second product, which needs the same terms for all rows, gets none.
    if not all(second_products(ready)):
        return False
    are_halves = all(load.dtype in HALVES for link in tables for load in loads_of(link.update.term))
    return kind != "none" and (are_halves or kind == "tf32") and all(_is_product(ready, link) for link in tables)


def _fuse_and_map(
    plan: Plan, ready: Ready, tiled: Sequence[str], whole: ChainShape, way: _Way[_T], chunks: int
) -> None:
    name = ready.statements[0]
    counts = [chunks, 2 * chunks, chunks // 2] if chunks > 1 else [chunks]
    shape = whole.in_chunks(plan.choose(f"{name}.chunks", *(n for n in counts if way.tiles(whole.in_chunks(n)))))
    tile = plan.choose(f"{name}.chain_tile", *way.tiles(shape)[:TUNED_TILES])
    chunk = ceil_div(shape.columns, tile.size) if shape.batch > whole.batch else None
    fused = fuse_chain(plan, ready, tile.size, chunk, tile.rows)

    loop_of = dict(zip(ready.chain.rows, fused.rows, strict=True))
    rows = [loop_of[axis] for axis in tiled]
    if chunk or whole.rows < _ENOUGH_ROWS:
        _bound(plan, rows, "The tiles and the chunks suit few rows, so many more get another schedule.", spare=2)
    loops = _as_batch_of_rows(plan, fused, rows)
    _bound(plan, loops.widths, "A row's results then fit the registers of its threads.")
    for loop in _folding_loops(plan, loops, tile.size):
        plan.take("reduce", loop, why="The threads of a row share its columns, and combine their shares.")
    way.map(plan, tile, loops)
    if chunk:
        _hold_partials(plan, loops)
    if fused.join:
        plan.take_first([Candidate("The chunks are joined by the kernels for reductions", map_join, fused.join)])


def _hold_partials(plan: Plan, loops: ChainLoops) -> None:
    """The results of a chunk go to memory once, when they are whole."""
    place = plan.state.places_under(plan.state.loop(loops.tile))[0]
    block = next(loop for loop in place.loops if loop.binding in BLOCKS)
    for array in dict.fromkeys(access.array for access in accesses_under(plan.state, block) if access.writes):
        if not all(user.is_under(block) for user in users(plan.state, array)):
            plan.partials.add(array)
            plan.boundaries[array] = "it holds the partial results of blocks, which cannot wait for one another"
    staged = {label.array for label in place.labels(Stage)}
    if arrays := [name for name in loops.partials if name not in staged]:
        plan.take("stage", *arrays, scope="register", at=block.name, why="A chunk's results are stored when whole.")


def _bound(plan: Plan, loops: Sequence[str], why: str, spare: int = 0) -> None:
    """Require of each symbolic extent that it is at most its example, or else a power of two with room to `spare`."""
    bounded = set()
    for loop in loops:
        if not (extent := extent_of(plan.state, [loop])).is_constant and plan.knows(extent) and extent not in bounded:
            bounded.add(extent)
            example = plan.estimate(extent)
            plan.take("assume", loop, most=spare * ceiling_power(example) or example, why=why)


def _as_batch_of_rows(plan: Plan, fused: Fused, rows: Sequence[str]) -> ChainLoops:
    """With one loop of rows inside the others, and one loop for each depth and each width."""
    present = [*fused.rows, *([fused.chunk] if fused.chunk else [])]
    order = [*(name for name in present if name not in rows), *rows]
    if order != present:
        plan.take("reorder", *order, why="The rows that share the columns' operands go innermost.")
    if len(rows) > 1:
        made = plan.take("flatten", *rows, why="These rows share the columns' operands, so one tile covers them.")
        order[-len(rows) :] = made["merged"]
    for names in nested_axes(plan.state, order[-1], fused.tile):
        plan.take("flatten", *names, why="The same operands move with these loops, so they are one axis of a matrix.")
    return chain_loops(plan.state, order[:-1], order[-1], fused.tile)


def _folding_loops(plan: Plan, loops: ChainLoops, size: int) -> Sequence[str]:
    """If nothing reads a total before the last tile, the threads combine only then, unless a long sum loses bits."""
    state, tiles = plan.state, plan.state.loop(loops.tile)
    folded = {array for name in loops.folding for array in accumulators(state, state.loop(name))}
    written = {access.array for access in accesses_under(state, tiles) if access.writes}.difference(loops.cells)
    updates = [folds_under(state, tiles, array) for array in sorted(folded)]
    if not folded or written != folded or not all(updates):
        return loops.folding
    sums = any(update.operator.sums for some in updates for update in some.values())
    return loops.folding if sums and is_longer(state, [tiles], LONGEST_SHARE // min(size, 8)) else [loops.tile]
