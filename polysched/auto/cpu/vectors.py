"""Choose the innermost loop of each nest, which runs in vectors."""

from collections.abc import Collection
from math import prod

from polysched.analysis.dependences import is_parallel
from polysched.analysis.distances import distances
from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import around, isolate
from polysched.auto.cpu.sums import only_sums
from polysched.auto.nests import extent_of
from polysched.auto.plan import Plan
from polysched.lower.cpu.unrolling import MOST_COPIES
from polysched.model.index import ZERO
from polysched.model.tree import Loop, chain, statement_names

# Recurrences that run side by side, so that one goes on while another waits. More would fight for the cache's sets.
INTERLEAVED = 8
# A tile of a turned operand: a cache line of each of many rows. Of fewer, if the lines share the cache's sets.
TURNED, ROWS, CROWDED_ROWS, CROWDING_BYTES = 16, 256, 32, 1024


def first_statements(plan: Plan) -> list[str]:
    """One for each innermost loop, by which it is found again after steps."""
    return [statement_names(core)[0] for core in costs.innermost(plan.state.tree)]


def unroll_short_loops(plan: Plan, tiled: Collection[str]) -> None:
    """Where a loop that could run in vectors holds only loops too short for one, it becomes the innermost itself."""
    for name in list(plan.state.loops):
        state, loop = plan.state, plan.state.loop(name)
        extents = {x.name: extent_of(state, [x.name]) for x in loop.child.contents.loops.values() if not x.unroll}
        if not extents or not all(x.is_constant and x.constant < costs.SHORT for x in extents.values()):
            continue
        places = state.places_under(loop)
        copies = sum(prod(extents[x.name].constant for x in place.loops if x.name in extents) for place in places)
        is_free = not any(place.leaf.statement in tiled for place in places)
        is_worth = is_free and copies <= MOST_COPIES and costs.length(plan, loop) >= costs.SHORT
        if is_worth and (is_parallel(state, loop) or only_sums(plan, loop, loop)):
            for inner in extents:
                plan.take("unroll", inner, why=f"With its short loops written out, {name} runs in vectors.")


def order_for_vectors(plan: Plan, statement: str) -> None:
    """Move inwards the loop that costs least there. One with strided accesses goes in short strips."""
    *outer, core = loops = around(plan.state, statement)
    prices = [costs.iteration_cost(plan, core, loop) for loop in loops]
    for depth in sorted(range(len(outer)), key=lambda depth: (prices[depth], -depth)):
        if prices[depth] >= prices[-1]:
            return
        scattered = costs.strided(costs.moves(plan.state, core, outer[depth]))
        is_long = costs.length(plan, outer[depth]) > costs.SHORT
        with plan.trying(f"Loop {outer[depth].name} does not become the innermost around {statement}") as trial:
            moved, *others = isolate(plan, statement, depth)
            if scattered and is_long:
                rows = plan.choose(f"{statement}.interleaved", INTERLEAVED, 4, 16)
                plan.take("split", moved, rows, why=f"The cache holds a line for each of {rows} iterations.")
                moved = around(plan.state, statement)[depth + 1].name
            plan.take("reorder", *others, moved, why=f"Along {moved}, iterations are independent and cost least.")
        if trial.succeeded:
            return


def tile_turned(plan: Plan, statement: str) -> None:
    """Where an operand lies along another loop than the innermost, use its cache lines whole while they are there."""
    *outer, core = around(plan.state, statement)
    scattered = costs.strided(costs.moves(plan.state, core, core))
    if not scattered or costs.length(plan, core) <= 2 * CROWDED_ROWS or costs.carried(plan.state, core, core):
        return
    for loop in reversed(outer):
        along = {pattern.array.name for pattern in costs.moves(plan.state, core, loop) if pattern.is_contiguous}
        if core in chain(loop) and along & scattered:
            steps = [
                (m.slope, m.array.dtype.itemsize) for m in costs.moves(plan.state, core, core) if costs.strided([m])
            ]
            crowded = any(step and plan.estimate(step) * size % CROWDING_BYTES == 0 for step, size in steps)
            rows = plan.choose(f"{statement}.tile", CROWDED_ROWS if crowded else ROWS, CROWDED_ROWS, ROWS)
            with plan.trying(f"{min(along & scattered)} is read across its cache lines"):
                why = f"{min(along & scattered)} lies along {loop.name}, and a tile of it stays in the cache."
                plan.take("tile", {loop.name: TURNED, core.name: rows}, why=why)
            return


def interleave_diagonals(plan: Plan, statement: str) -> None:
    """Where both of the last two loops carry dependences, run a few rows at once, each behind the one above."""
    state = plan.state
    *outer, core = around(state, statement)
    if not outer or outer[-1].child is not core or costs.iteration_cost(plan, core, core) < costs.WAITING:
        return
    rows = outer[-1]
    if min(costs.length(plan, rows), costs.length(plan, core)) < 4 * INTERLEAVED:
        return
    stays = any(pattern.access.writes and pattern.slope == ZERO for pattern in costs.moves(state, core, core))
    if stays or not (found := distances(state, state.places_under(core), [rows, core])):
        return
    lag = max([1, *(-across // down + 1 for down, across in found if down)])
    with plan.trying(f"The rows of {statement} run one after another"):
        plan.take("split", rows.name, INTERLEAVED, why="A few rows run at once.")
        inner: Loop = around(plan.state, statement)[-2]
        plan.take("skew", core.name, by=inner.name, factor=lag, why="Each row keeps behind the one above.")
        plan.take("reorder", core.name, inner.name, why="The elements of a diagonal do not wait for one another.")
