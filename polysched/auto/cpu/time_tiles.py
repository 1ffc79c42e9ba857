"""Time tiles: several iterations of a loop of sweeps run over a band of rows while it is in the cache."""

from collections.abc import Iterable
from dataclasses import replace

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.dependences import edges, is_parallel
from polysched.analysis.spans import keeping
from polysched.auto.cpu.nesting import is_innermost, is_settled
from polysched.auto.nests import arrays_under, name_of
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost import host_time
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.cost.workload import Workload
from polysched.isl_tree.export import tree_text
from polysched.model.arrays import Array
from polysched.model.index import ZERO, Index
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, parts_of, sequence, statement_names
from polysched.passes.edits import swapped
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import constant_bounds

# The iterations of the time loop in a tile, and the most rows that a dependence may span.
DEPTH, FURTHEST = 4, 4
MOST_SWEEPS = 6
# The tile of an elimination: so many updates of so many rows.
UPDATES, UPDATED_ROWS = 32, 4


def tile_time_loop(plan: Plan, time: Loop) -> Candidates:
    """For an outermost loop that sweeps more than the cache holds again and again."""
    if plain_seconds(plan, time) < host_time.CALL_SECONDS or is_parallel(plan.state, time):
        return
    if is_settled(plan, time):
        return
    state = _with_rows(plan.state, time)
    workload, time = Workload(state, plan.examples), state.loop(time.name)
    parts = parts_of(time.child)
    sweeps = [part for part in parts if isinstance(part, Loop)]
    if not 1 < len(sweeps) == len(parts) <= MOST_SWEEPS or not all(is_parallel(state, sweep) for sweep in sweeps):
        return

    def bytes_of(arrays: Iterable[Array]) -> int:
        return sum(workload.estimate(array.size) * array.dtype.itemsize for array in arrays)

    # What a tile may touch, in a cache that two hardware threads may share. Smaller arrays need no tiles.
    tile_bytes = plan.host.core_cache_bytes * 3 // 8
    otherwise = f"Loop {time.name} sweeps memory once for each iteration"
    size = bytes_of(map(state.array, arrays_under(state, time)))
    if workload.length(time) >= 2 * DEPTH and size >= 4 * tile_bytes and (radius := _radius(state, sweeps)):
        rows = max(map(workload.length, sweeps))
        band = max(min(tile_bytes * rows // size, 2048), 2 * len(sweeps) * radius)
        yield Candidate(otherwise, _tile_sweeps, state, time, radius, band)
    stores = (pattern for pattern in access_patterns(state, time) if pattern.access.writes)
    updated = {store.array for store in stores if store.slope == ZERO}
    if not all(map(is_innermost, sweeps)) and bytes_of(updated) >= 2 * tile_bytes:
        yield Candidate(otherwise, _tile_updates, state, time)


def _tile_sweeps(plan: Plan, with_rows: State, time: Loop, radius: int, band: int) -> None:
    """Each sweep lags behind the one before by the stencil's radius. Threads share the tiles of a diagonal."""
    depth = plan.choose(f"{statement_names(time)[0]}.depth", DEPTH, 2, 8)
    rows = _fuse_sweeps(plan, with_rows, time, radius)
    lag = len(parts_of(time.child)) * radius
    plan.take("skew", rows, by=time.name, factor=lag, why="Each iteration keeps behind the one before.")
    made = plan.take("tile", {time.name: depth, rows: band}, why="A band of rows stays in the cache for some steps.")
    plan.take("distribute", made["point"][1], why="Within a tile, one sweep follows another.")
    in_diagonals(plan, *made["tile"])


def _tile_updates(plan: Plan, with_rows: State, time: Loop) -> None:
    """For a loop whose iterations all update the same rows, as in an elimination: a few rows take many in turn."""
    rows = _fuse_sweeps(plan, with_rows, time, 0)
    sizes = {time.name: UPDATES, rows: plan.choose(f"{statement_names(time)[0]}.rows", UPDATED_ROWS, 8)}
    made = plan.take("tile", sizes, why="A few rows stay in the first cache for many updates.")
    in_diagonals(plan, *made["tile"])


def _fuse_sweeps(plan: Plan, with_rows: State, time: Loop, lag: int) -> str:
    """Returns the one loop over rows, in which each sweep keeps `lag` rows behind the one before."""
    if with_rows is not plan.state:
        plan.take("adopt", tree_text(with_rows), why="A sweep of one row gets a loop over rows too.")
    sweeps = [name_of(sweep) for sweep in parts_of(time.child)]
    for position, sweep in enumerate(sweeps):
        if position * lag:
            plan.take("shift", sweep, position * lag, why="This sweep keeps behind the one before.")
    plan.take("fuse", *sweeps, why="One loop over rows runs all the sweeps.")
    return sweeps[0]


def _with_rows(state: State, time: Loop) -> State:
    """Among the sweeps in a loop, one that writes a single row gets a loop over that row, by which it can be fused."""
    old = parts_of(time.child)
    if all(len(part.contents.loops) < 2 for part in old):
        return state
    new = tuple(_in_row(state, part) for part in old)
    return state if new == old else swapped(state, time, replace(time, child=sequence(new)))


def _in_row(state: State, sweep: Node) -> Node:
    if not isinstance(sweep, Loop) or not isinstance(sweep.child, Leaf):
        return sweep
    statement = state.statements[sweep.child.statement]
    store = access_patterns(state, sweep)[-1]
    if not store.is_contiguous or not store.access.element or len(store.array.shape) != 2:
        return sweep
    row = store.access.element.subscripts[store.array.memory_order[0]]
    if not isinstance(row, Index) or not row.is_affine:
        return sweep
    return Loop(fresh(f"{sweep.name}.row", state.loops), ({statement.name: statement.function(row)},), sweep)


def in_diagonals(plan: Plan, passes: str, bands: str) -> None:
    plan.take("skew", passes, by=bands, why="The tiles of a diagonal do not wait for one another.")
    plan.take("bind", {bands: "block.x"}, why="Threads share out the tiles of a diagonal.")


def _radius(state: State, sweeps: list[Loop]) -> int | None:
    """How many rows any dependence spans, if that is few."""
    sweep_of = {place: sweep for sweep in sweeps for place in state.places_under(sweep)}
    radius = 0
    for edge in edges(state, list(sweep_of)):
        source, sink = (place.times([sweep_of[place]]) for place in (edge.source, edge.sink))
        deltas = keeping(state.sizes.given(edge.relation).apply_domain(source).apply_range(sink).deltas(), ())
        for end in () if deltas.is_empty() else constant_bounds(deltas):
            if end is None or abs(end) > FURTHEST:
                return None
            radius = max(radius, abs(end))
    return radius
