"""Map a chain's one pass to the ordinary cores, and the nest that joins its chunks."""

from collections.abc import Sequence
from dataclasses import replace

from polysched.analysis.accumulation import accumulators
from polysched.analysis.spans import is_longer
from polysched.auto.gpu.contractions.chain_loops import ChainLoops
from polysched.auto.nests import arrays_under, outermost_under
from polysched.auto.plan import Plan
from polysched.cost.gpu_time import usual_threads
from polysched.cost.integers import ceiling_power
from polysched.cost.shapes.chain_tiles import NARROW, ChainTile
from polysched.cost.workload import extent_of
from polysched.model.index import ONE


def map_chain(plan: Plan, tile: ChainTile, loops: ChainLoops) -> None:
    """Both kinds of product get slices, panels and a pipeline, as a product by itself does."""
    narrow: Sequence[str] = ()
    if loops.widths and max(plan.iterations([loop]) for loop in loops.widths) <= NARROW:
        narrow = [name for name in loops.widths if plan.state.loop(name).child.contents.loops]
        loops = _as_totals(plan, loops)
    slices = _sliced(plan, tile, loops)
    shares = dict.fromkeys(loops.columns, tile.share(tile.size))
    shares |= {loop: tile.share(plan.iterations([loop])) for loop in loops.widths}
    runs = {loop: run for loop, (_, run) in shares.items()}
    step = [min(tile.own[0], tile.lanes), max(runs.values())]
    at_once = ceiling_power(max(count for count, _ in shares.values())) * tile.threads[1]
    factors = {"block": [tile.rows, at_once], "thread": list(tile.threads), "step": step}
    why = f"Each thread keeps {tile.own[0]} by {tile.own[1]} cells of a tile, and its part of the same rows' results."
    plan.take("map_rows", *loops.batch, loops.row, **factors, columns=runs, why=why)

    if loops.weights:
        why = "Each thread of a row needs all of its weights."
        plan.take("stage", *loops.weights, scope="shared", at=loops.tile, why=why)
    if held := [name for name in loops.cells if name not in loops.weights]:
        plan.take("stage", *held, scope="register", at=loops.tile, why="The folds find their terms in registers.")
    for loop in () if loops.tile in slices else narrow:
        operands = sorted(arrays_under(plan.state, plan.state.loop(loop)) - plan.state.writes.keys())
        plan.stage(operands, "register", loop, "A column's operands serve all the rows of a thread.")
    for loop in slices:
        plan.take("pack", loop, why="The block fetches each operand once, and lays it out to be read in vectors.")
    for loop in (loop for loop in slices if extent_of(plan.state, [loop]) != ONE):
        plan.take("pipeline", loop, blocks=tile.blocks, why="The next slice arrives while this one is used.")


def _as_totals(plan: Plan, loops: ChainLoops) -> ChainLoops:
    """The few results of a row take turns, and its threads share the columns of each."""
    for loop in loops.widths:
        plan.take("unroll", loop, why="Each of a row's few results gets a register.")
    for loop in loops.terms:
        plan.take("reduce", loop, why="The threads of a row share its columns, and combine their shares.")
    return replace(loops, columns=loops.columns + loops.terms, widths=(), terms=(), weights=())


def _sliced(plan: Plan, tile: ChainTile, loops: ChainLoops) -> Sequence[str]:
    """The loops over slices of the operands. If each product has a single one, that is the loop over the tiles."""
    sizes = dict.fromkeys(loops.depths, tile.depth) | dict.fromkeys(loops.terms, tile.terms)
    slices, points = [loops.tile], list(sizes)
    if any(is_longer(plan.state, [plan.state.loop(name)], size) for name, size in sizes.items()):
        made = plan.take("tile", sizes, why="A slice of each operand fits on chip.")
        slices, points = list(made["tile"]), list(made["point"])
    for loop in points:
        plan.take("unroll", loop, why="The loads of one term can then go ahead of the arithmetic of another.")
    return slices


def map_join(plan: Plan, rows: Sequence[str]) -> None:
    """The threads of a row share its chunks, or its results if it has a width."""
    state = plan.state
    inside = outermost_under(state.loop(rows[-1]).child)
    for loop in (loop for loop in inside if accumulators(state, loop)):
        plan.take("reduce", loop.name, why="The chunks may be joined in any order.")
    longest = max(plan.iterations([loop.name]) for loop in inside)
    may_grow = not all(extent_of(state, [loop.name]).is_constant for loop in inside)
    across = state.device.warp_size if may_grow else min(ceiling_power(longest), state.device.warp_size)
    threads = [usual_threads(state.device) // 2 // across, across]
    block = [threads[0], max(ceiling_power(longest), across)]
    runs = {loop.name: 1 for loop in inside}
    why = "A few threads join the chunks of each row."
    plan.take("map_rows", *rows, block=block, thread=threads, step=[1, 1], columns=runs, why=why)
