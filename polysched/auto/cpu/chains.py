"""A product that feeds folds or another product, in one pass that keeps a tile of it in the first cache.

    for block of rows, in threads
      for tile of columns
        for column, depth, row: the table
        for column, row: each fold
        for width, column, row: a second product

The rows of a block are the lanes of the vectors throughout. So no fold ever adds across a vector, the statements of a
row run in vectors too, and each product is a register tile whose other operand is read as it lies.
"""

from collections.abc import Iterator
from itertools import pairwise
from math import prod

from polysched.analysis.chains.prospects import Prospect
from polysched.analysis.chains.reading import COLUMN
from polysched.analysis.contractions import loops_of
from polysched.analysis.folds import update_of
from polysched.analysis.spans import is_longer, loop_spans
from polysched.auto.chains import Ready, fuse_chain, prepared
from polysched.auto.fed_chains import fed_chains
from polysched.auto.nests import merged, name_of
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.host_time import repays_threads
from polysched.cost.shapes.host_chains import HostChain, is_faster_in_one_pass
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.cost.workload import LARGE, UNKNOWN_EXTENT
from polysched.model.expressions import Apply, loads_of, postorder, variables_of
from polysched.model.index import ZERO, index
from polysched.model.statements import Assign
from polysched.model.tree import Loop, chain, parts_of, statement_names
from polysched.passes.accuracy.long_sums import LONGEST_RUN
from polysched.passes.rewrites.write_out import MOST_TERMS as MOST_WRITTEN_OUT

# The columns of a tile, and those that share the registers. Powers of two, since lengths and widths mostly are.
SIZE, HELD = 128, 8
# The vectors that a block of rows fills.
VECTORS = 2


def keep_product_in_cache(plan: Plan, prospect: Prospect) -> Candidates:
    state, table = plan.state, prospect.tables[0]
    array = state.arrays[state.statements[table.statement].accesses[-1].array]
    if array.size.is_constant and array.bytes <= plan.host.first_cache_bytes:
        return
    otherwise = f"All of {array.name} is stored"
    if not state.reassociate:
        plan.note(f"{otherwise}: one pass would reorder the terms of its sums.")
        return
    ready = prepared(plan, prospect)
    if ready is None or not ready.chain.tables:
        plan.note(f"{otherwise}: {plan.boundaries[array.name]}.")
    elif shared := _rows_that_share(ready):
        axis, lanes = max(reversed(shared), key=ready.rows.__getitem__), VECTORS * plan.host.lanes(array.dtype.itemsize)
        if is_faster_in_one_pass(plan.host, _shape(ready, axis, array.dtype.itemsize), lanes):
            size = plan.choose(f"{table.statement}.columns", SIZE, 64, 256)
            yield Candidate(otherwise, _map, ready, axis, lanes, size)


def searched_tables(plan: Plan) -> Iterator[Prospect]:
    """The large tables of a few terms, as distances in space are, in which the place of an extreme is looked for.

    Other short sums are written out and inlined. These would stay stored, since a search compares them.
    """
    for prospect in fed_chains(plan):
        state, table = plan.state, prospect.tables[0]
        array = state.arrays[state.statements[table.statement].accesses[-1].array]
        is_short = not is_longer(state, [state.loop(name) for name in table.summed], MOST_WRITTEN_OUT)
        is_large = plan.estimate(array.size) * array.dtype.itemsize > plan.host.last_cache_bytes
        bodies = (state.statements[fold.statement].body for fold in prospect.folds)
        nodes = postorder(body.value for body in bodies if isinstance(body, Assign))
        if is_short and is_large and any(isinstance(node, Apply) and node.operation == "equal" for node in nodes):
            yield prospect


def _shape(ready: Ready, axis: int, itemsize: int) -> HostChain:
    """A table with two symbolic sides may grow with the square of a later call's length, and counts as large."""
    found, rows, columns = ready.chain, ready.rows[axis], ready.columns
    batch = prod(ready.rows) // rows * prod(map(ready.fork.length, found.outer))
    depth, width = sum(ready.depths), sum(ready.widths)
    if not found.extents[found.rows[axis]].is_constant and not found.extents[COLUMN].is_constant:
        # Without examples, only a product of three matrices may be as deep and wide as it is long.
        is_known = all(map(ready.fork.knows, found.extents.values())) or len(ready.widths) == len(found.folds)
        rows = columns = max(rows, columns, UNKNOWN_EXTENT if is_known else LARGE)
    return HostChain(batch, rows, columns, depth, width, itemsize)


def _rows_that_share(ready: Ready) -> list[int]:
    """The axes of rows along which the first table reuses what it reads for a column."""
    link = ready.chain.tables[0]
    loads = (variables_of(load) for load in loads_of(link.main.body.value) if load is not link.target)
    moving = {name for names in loads if COLUMN in names for name in names}
    return [n for n, name in enumerate(ready.chain.rows) if name not in moving]


def _map(plan: Plan, ready: Ready, axis: int, lanes: int, size: int) -> None:
    fused = fuse_chain(plan, ready, size, rows=lanes)
    rows, others = fused.rows[axis], [name for n, name in enumerate(fused.rows) if n != axis]
    if rows != fused.rows[-1]:
        plan.take("reorder", *others, rows, why="The rows that share an operand come last.")
    made = plan.take("tile", {rows: lanes}, why="A block of rows fills the vectors.")
    (blocks,), (lane,) = made["tile"], made["point"]
    if not ready.chain.extents[COLUMN].is_constant or ready.columns > LONGEST_RUN:
        _sum_by_tiles(plan, fused.tile, size)

    _sink(plan, lane, fused.tile)
    for name in statement_names(plan.state.loop(fused.tile)):
        _tile_product(plan, name, fused.tile)

    outermost = plan.state.places_under(plan.state.loop(blocks))[0].loops[0]
    is_outermost = outermost.name in (*others, blocks)
    statements = statement_names(plan.state.loop(blocks))
    if is_outermost and repays_threads(plain_seconds(plan, outermost)):
        every = merged(plan, [*others, blocks], "Threads share out all the blocks.")
        plan.take("bind", {every: "block.x"}, why="The blocks of rows are independent.")
    plan.settled = plan.settled.union(statements)


def _sum_by_tiles(plan: Plan, tiles: str, size: int) -> None:
    """A row's sum would otherwise take all its terms in turn, and lose more bits than NumPy's."""
    for loop in parts_of(plan.state.loop(tiles).child):
        are_sums = all(plan.state.statements[name].run for name in statement_names(loop))
        if isinstance(loop, Loop) and len(loop.contents.loops) == 1 and are_sums:
            plan.take("split_reduction", loop.name, size, why="Each tile's terms are summed apart.")


def _sink(plan: Plan, lane: str, tiles: str) -> None:
    """Make copies of the loop `lane` the innermost around all statements, but for those after the loop over `tiles`."""
    why = "The rows of a block go innermost, where they are independent."
    loop = plan.state.loop(lane)
    if inner := [one.name for one in chain(loop)[1:]]:
        plan.take("reorder", *inner, lane, why=why)
    parts = parts_of(plan.state.loop(lane).child)
    end = next((n + 1 for n, part in enumerate(parts) if name_of(part) == tiles), len(parts))
    starts = [name_of(b) for a, b in pairwise(parts[: end + 1]) if isinstance(a, Loop) or isinstance(b, Loop)]
    if starts:
        copies = plan.take("distribute", lane, before=starts, why=why)["parts"]
        for copy in copies[: -1 if end < len(parts) else None]:
            _sink(plan, copy, tiles)


def _tile_product(plan: Plan, statement: str, tiles: str) -> None:
    """For a fold with loops over results and over terms, around the rows: a few results share each vector of terms."""

    def roles() -> tuple[list[Loop], list[str], list[str]]:
        (place,) = plan.state.places_of(statement)
        inside = list(place.loops[place.loops.index(plan.state.loop(tiles)) + 1 : -1])
        moving = loops_of(plan.state, place, update.target) if update else ()
        results = [loop.name for loop in inside if loop.name in moving and plan.length(loop) > 1]
        return inside, results, [loop.name for loop in inside if loop.name not in moving]

    update = update_of(plan.state.statements[statement].body)
    inside, results, terms = roles()
    if not results or not terms:
        return
    if len(inside[0].contents.leaves) > 1:
        plan.take("distribute", inside[0].name, why=f"{statement} gets a nest of its own.")
        inside, results, terms = roles()
    held = HELD if plan.host.registers >= VECTORS * (HELD + 2) else HELD // 2
    made = plan.take("tile", {results[-1]: held}, why="A tile of sums stays in registers.")
    order, (span,) = [*made["tile"], *terms, *made["point"]], loop_spans(plan.state, plan.state.loop(terms[-1]))
    # A panel holds what the rows read for all the terms, if those count from 0 and are sure to fit.
    most = min(span.extent.constant, LONGEST_RUN) if span.extent.is_constant else LONGEST_RUN
    if len(terms) == 1 and (span.first != ZERO or span.extent != index(most)):
        made = plan.take("tile", {terms[0]: most}, why="A panel of the terms stays in the first cache.")
        order = [*made["tile"], order[0], *made["point"], order[-1]]
    plan.take("reorder", *order, why="Each term updates the whole tile.")
