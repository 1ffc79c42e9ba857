"""Choose the innermost loop of each nest, which runs in vectors."""

from collections.abc import Collection
from math import prod

from polysched.analysis.dependences import is_parallel
from polysched.analysis.distances import distances
from polysched.analysis.innermost import carried_innermost, patterns_along
from polysched.analysis.regrouping import reducible
from polysched.analysis.segments import needs_exit
from polysched.auto.cpu.nesting import around, is_settled, isolate
from polysched.auto.cpu.sums import only_sums
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.choice import fastest, is_clearly_faster
from polysched.cost.host_time import FEWEST_LANES
from polysched.cost.shapes.host_loops import is_strided, iteration_seconds, strided
from polysched.cost.workload import extent_of
from polysched.lower.cpu.unrolling import MOST_COPIES
from polysched.model.index import ZERO
from polysched.model.tree import Loop, chain

# Recurrences that run side by side, so that one goes on while another waits. More would fight for the cache's sets.
INTERLEAVED = 8
# A tile of a transposed operand: a cache line of each of many rows. Of fewer, if the lines share the cache's sets.
LINE, ROWS, CROWDED_ROWS, CROWDING_BYTES = 16, 256, 32, 1024


def unroll_short_loops(plan: Plan, loop: Loop, tiled: Collection[str]) -> Candidates:
    """Where a loop that could run in vectors holds only loops too short for one, it becomes the innermost itself."""
    state, places = plan.state, plan.state.places_under(loop)
    extents = {name: extent_of(state, [name]) for name, inner in loop.child.contents.loops.items() if not inner.unroll}
    if not extents or not all(extent.is_constant and extent.constant < FEWEST_LANES for extent in extents.values()):
        return
    if plan.length(loop) < FEWEST_LANES or is_settled(plan, loop) or any(x.leaf.statement in tiled for x in places):
        return
    if any(needs_exit(state, state.loop(name)) for name in extents):
        return
    copies = sum(prod(extents[x.name].constant for x in place.loops if x.name in extents) for place in places)
    if copies <= MOST_COPIES and (is_parallel(state, loop) or only_sums(plan, loop, loop)):
        yield Candidate(f"Loop {loop.name} keeps its short loops", _unroll, loop.name, extents)


def _unroll(plan: Plan, name: str, short: Collection[str]) -> None:
    for inner in short:
        plan.take("unroll", inner, why=f"With its short loops written out, {name} runs in vectors.")


def order_for_vectors(plan: Plan, statement: str) -> Candidates:
    """Move inwards the loop that costs least there. One with strided accesses goes in short strips."""
    *outer, inner = loops = around(plan.state, statement)
    prices = [iteration_seconds(plan, inner, loop) for loop in loops]
    # No loop can go inside one that data ends, and nor can that one be cut apart.
    first = max((depth + 1 for depth, loop in enumerate(loops) if needs_exit(plan.state, loop)), default=0)
    better = [depth for depth in range(first, len(outer)) if is_clearly_faster(prices[depth], prices[-1])]
    is_across = {depth: bool(strided(patterns_along(plan.state, inner, outer[depth]))) for depth in better}
    better.sort(key=lambda depth: (is_across[depth], prices[depth], -depth))
    while better:
        better.remove(depth := fastest(better, prices.__getitem__))
        in_strips = is_across[depth] and plan.length(outer[depth]) > FEWEST_LANES
        otherwise = f"Loop {outer[depth].name} does not become the innermost around {statement}"
        yield Candidate(otherwise, _move_inwards, statement, depth, in_strips)


def _move_inwards(plan: Plan, statement: str, depth: int, in_strips: bool) -> None:
    moved, *others = isolate(plan, statement, depth)
    if in_strips:
        rows = plan.choose(f"{statement}.interleaved", INTERLEAVED, 4, 16)
        why = f"The cache holds a line for each of {rows} iterations."
        (moved,) = plan.take("split", moved, rows, why=why)["inner"]
    plan.take("reorder", *others, moved, why=f"Along {moved}, iterations are independent and cost least.")


def seconds_in_order(plan: Plan, statement: str) -> float:
    """Those of an iteration of the innermost loop around `statement`, with its rows interleaved if they will be."""
    inner = around(plan.state, statement)[-1]
    side_by_side = INTERLEAVED if lag_of_rows(plan, statement) else 1
    return iteration_seconds(plan, inner, inner, side_by_side)


def tile_transposed(plan: Plan, statement: str) -> Candidates:
    """Where an operand lies along another loop than the innermost, use its cache lines whole while they are there."""
    state = plan.state
    *outer, inner = around(state, statement)
    across = list(filter(is_strided, patterns_along(state, inner, inner)))
    if not across or plan.length(inner) <= 2 * CROWDED_ROWS or carried_innermost(state, inner, inner):
        return
    for loop in reversed(outer):
        along = {pattern.array.name for pattern in patterns_along(state, inner, loop) if pattern.is_contiguous}
        if inner in chain(loop) and (transposed := along & strided(across)):
            strides = [plan.estimate(one.slope) * one.array.dtype.itemsize for one in across if one.slope]
            is_crowded = any(stride % CROWDING_BYTES == 0 for stride in strides)
            rows = plan.choose(f"{statement}.tile", CROWDED_ROWS if is_crowded else ROWS, CROWDED_ROWS, ROWS)
            array, sizes = min(transposed), {loop.name: LINE, inner.name: rows}
            why = f"{array} lies along {loop.name}, and a tile of it stays in the cache."
            yield Candidate(f"{array} is read across its cache lines", Plan.take, "tile", sizes, why=why)
            return


def lag_of_rows(plan: Plan, statement: str) -> int | None:
    """Where both of the last two loops carry dependences, how far behind the one above a row may run beside it."""
    state = plan.state
    *outer, inner = around(state, statement)
    if not outer or outer[-1].child is not inner or carried_innermost(state, inner, inner) <= reducible(state, inner):
        return None
    rows = outer[-1]
    if min(plan.length(rows), plan.length(inner)) < 4 * INTERLEAVED:
        return None
    stays = any(pattern.access.writes and pattern.slope == ZERO for pattern in patterns_along(state, inner, inner))
    if stays or not (found := distances(state, state.places_under(inner), [rows, inner])):
        return None
    return max([1, *(-across // down + 1 for down, across in found if down)])
