"""The tiles of pivots of a substitution with a single right side: a serial loop around little work.

    for i.tile                          # 256 pivots
      for slice: for i.point            # one block, with 16 columns of the matrix on chip
        x[i] = b[i] / L[i, i]
        for row in the tile: ...        # threads, and a barrier
      for row beyond the tile           # blocks and threads
        for slice: for i.point: b[row] -= L[row, i] * x[i]

There is no contraction, and a tile's pivots take longer than its launches only if they are many. So the tiles are too
large for shared memory, and the matrix passes through it in slices. `contractions/eliminations.py` finds such loops.
"""

from math import prod

from polysched.analysis.coordinates import coordinates
from polysched.analysis.eliminations import Elimination, Member
from polysched.analysis.liveness import written_under
from polysched.analysis.spans import fixed_span, values_at
from polysched.auto.gpu.serial.block_loops import seconds_in_blocks
from polysched.auto.nests import arrays_under, merged
from polysched.auto.plan import Plan
from polysched.cost.choice import fastest, is_clearly_faster
from polysched.cost.operations import operations
from polysched.cost.shapes.pivot_tiles import Substitution
from polysched.cost.workload import UNKNOWN_EXTENT
from polysched.model.expressions import loads_of, variables_of
from polysched.model.index import Index
from polysched.model.statements import Assign
from polysched.model.tree import Loop, chain, parts_of
from polysched.passes.declaration import Made

# The pivots of a tile, among which the estimate chooses.
SIZES = (256, 128, 64, 32, 512)

_SLICES = "One wait for global memory serves a slice of pivots."


def extent(plan: Plan, member: Member, value: Index) -> int:
    """How many values it takes in the example."""
    state, name = plan.state, member.statement
    values = values_at(state.places_of(name)[0], (), state.statements[name].function(value))
    return plan.estimate(fixed_span(values, state.sizes.names).extent, UNKNOWN_EXTENT)


def tile_size(plan: Plan, loop: Loop, found: Elimination) -> int | None:
    """None if the loop is better left to `block_loops.py`, which runs it in one launch."""
    device, work = plan.state.device, _work(plan, found)
    most = min(device.threads_per_block, device.block_limits[0])
    sizes = [size for size in SIZES if size <= most] or [most]
    best = fastest(sizes, lambda size: work.seconds(size, device))
    around = plan.state.places_under(loop)[0].loops_above(loop)
    is_on_host = any("block.x" in outer.contents.bindings for outer in around)
    has_panels = work.pivots > best
    gains = is_on_host or (has_panels and is_clearly_faster(work.seconds(best, device), seconds_in_blocks(plan, loop)))
    is_tiled = plan.choose(f"{loop.name}.tiled", gains, not gains)
    return plan.choose(f"{loop.name}.pivots", best, *sizes) if is_tiled else None


def _work(plan: Plan, found: Elimination) -> Substitution:
    state, first = plan.state, found.members[0]
    reach, term_bytes = 1, 0
    for member in found.members:
        target = state.arrays[state.statements[member.statement].accesses[-1].array]
        for axis in member.axes:
            reach = max(reach, extent(plan, member, axis.value - member.pivot))
            term_bytes += target.dtype.itemsize
    problems = prod(extent(plan, first, axis.value) for axis in first.batch)
    statements = [operations((state.statements[member.statement].body,)) for member in found.members]
    return Substitution(problems, extent(plan, first, first.pivot), reach, max(term_bytes, 1), statements)


def part_from_matrix(plan: Plan, loop: str, found: Elimination) -> None:
    """Where the right side is a column of the matrix's array, the matrix is read from a copy."""
    state, matrices = plan.state, set[str]()
    for member in found.members:
        body = coordinates(state, member.statement).body
        assert isinstance(body, Assign)
        rows = {axis.iterator for axis in member.axes}
        pivots = coordinates(state, member.statement).values.keys() - variables_of(body.target)
        matrices |= {
            load.array for load in loads_of(body.value) if rows & variables_of(load) and pivots & variables_of(load)
        }
    for array in sorted(matrices & written_under(state, [state.loop(loop)])):
        why = "With the matrix in a copy, the right side beside it can stay on chip."
        plan.attempt(f"{array} holds both a matrix and its right side", "preserve", array, loop, why=why)


def map_tiles(plan: Plan, found: Elimination, made: Made, size: int) -> None:
    """Map what `tile_pivots` has `made`."""
    device, work, batch = plan.state.device, _work(plan, found), len(found.members[0].batch)
    for top in made["diagonal"]:
        _map_diagonal(plan, chain(plan.state.loop(top))[: batch + 2], size, work.slice_length(size, device))
    for top in made["panel"]:
        _map_panel(plan, chain(plan.state.loop(top))[: batch + 2], work.slice_length(device.warp_size, device))


def _map_diagonal(plan: Plan, nest: list[Loop], size: int, length: int) -> None:
    *outer, pivots = nest
    block = merged(plan, [loop.name for loop in outer], "A block takes one matrix of the batch.")
    plan.take("bind", {block: "block.x"}, why="One block takes the diagonal block.")
    (slices,) = plan.take("tile", {pivots.name: length}, why=_SLICES)["tile"]
    if rows := [part.name for part in parts_of(pivots.child) if isinstance(part, Loop)]:
        plan.take("map_threads", *rows, x=size, why="A thread takes each row, with a barrier in place of each launch.")
    _stage(plan, block, slices)


def _map_panel(plan: Plan, nest: list[Loop], length: int) -> None:
    *outer, rows, pivots = nest
    made = plan.take("tile", {rows.name: plan.state.device.warp_size, pivots.name: length}, why=_SLICES)
    (tiles, slices), (row, terms) = made["tile"], made["point"]
    block = merged(plan, [*(loop.name for loop in outer), tiles], "One axis of blocks covers the batch too.")
    plan.take("bind", {block: "block.x", row: "thread.x"}, why="A thread takes one row, which needs no other.")
    _stage(plan, block, slices)
    plan.take("unroll", terms, why="The compiler can then keep a thread's sum in a register.")


def _stage(plan: Plan, block: str, slices: str) -> None:
    top = plan.state.loop(block)
    written = written_under(plan.state, [top])
    plan.stage(sorted(written), "shared", block, "Each pivot waits for the one before, so these stay on chip.")
    plan.stage(sorted(arrays_under(plan.state, top) - written), "shared", slices, _SLICES)
