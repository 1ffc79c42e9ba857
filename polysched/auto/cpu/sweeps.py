"""Time tiles: several iterations of a loop of sweeps run over a band of rows while it is in the cache."""

from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import around
from polysched.auto.plan import Plan
from polysched.model.dependences import edges, is_parallel
from polysched.model.spans import keeping
from polysched.model.state import State
from polysched.model.tree import Loop, Sequence, children, statement_names
from polysched.polyhedra.sets import constant_bounds

# What a tile may touch, in a second cache of 512 KB or more. Smaller arrays need no tiles.
TILE_BYTES = 3 << 17
DEPTH = 4
FURTHEST = 4
MOST_SWEEPS = 6


def tile_sweeps(plan: Plan, name: str) -> None:
    """Each sweep lags behind the one before by the stencil's reach. Threads share the tiles of a diagonal."""
    state, time = plan.state, plan.state.loop(name)
    parts = children(time.child) if isinstance(time.child, Sequence) else (time.child,)
    sweeps = [part for part in parts if isinstance(part, Loop)]
    if not 1 < len(sweeps) == len(parts) <= MOST_SWEEPS or costs.length(plan, time) < 2 * DEPTH:
        return
    used = {a.array for statement in statement_names(time) for a in state.statements[statement].accesses}
    arrays = [state.arrays[array] for array in sorted(used)]
    rows = max(costs.length(plan, sweep) for sweep in sweeps)
    size = sum(plan.estimate(array.size) * array.dtype.itemsize for array in arrays)
    if size < 4 * TILE_BYTES or is_parallel(state, time) or not all(is_parallel(state, sweep) for sweep in sweeps):
        return
    if not (reach := _reach(state, sweeps)):
        return
    depth = plan.choose(f"{statement_names(time)[0]}.depth", DEPTH, 2, 8)
    band = max(min(TILE_BYTES * rows // size, 2048), 2 * len(sweeps) * reach)
    statement = statement_names(time)[0]
    with plan.trying(f"Loop {name} sweeps memory once for each iteration"):
        for position, sweep in enumerate(sweeps[1:], 1):
            plan.take("shift", sweep.name, position * reach, why="This sweep keeps behind the one before.")
        plan.take("fuse", *(sweep.name for sweep in sweeps), why="One loop over rows runs all the sweeps.")
        why = "Each iteration keeps behind the one before."
        plan.take("skew", sweeps[0].name, by=name, factor=len(sweeps) * reach, why=why)
        plan.take("tile", {name: depth, sweeps[0].name: band}, why="A band of rows stays in the cache for some steps.")
        passes, bands, _, points = (loop.name for loop in around(plan.state, statement)[:4])
        plan.take("distribute", points, why="Within a tile, one sweep follows another.")
        plan.take("skew", passes, by=bands, why="The tiles of a diagonal do not wait for one another.")
        plan.take("bind", {bands: "block.x"}, why="Threads share out the tiles of a diagonal.")


def _reach(state: State, sweeps: list[Loop]) -> int | None:
    """How many rows any dependence spans, if that is few."""
    home = {place: sweep for sweep in sweeps for place in state.places_under(sweep)}
    reach = 0
    for edge in edges(state, list(home)):
        source, sink = (place.times([home[place]]) for place in (edge.source, edge.sink))
        deltas = keeping(state.sizes.given(edge.relation).apply_domain(source).apply_range(sink).deltas(), ())
        for end in () if deltas.is_empty() else constant_bounds(deltas):
            if end is None or abs(end) > FURTHEST:
                return None
            reach = max(reach, abs(end))
    return reach
