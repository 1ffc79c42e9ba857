"""Time tiles: several iterations of a loop of sweeps run over a band of rows while it is in the cache."""

from dataclasses import replace

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.dependences import edges, is_parallel
from polysched.analysis.spans import keeping
from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import around, fork, is_flat
from polysched.auto.plan import Plan
from polysched.isl_tree.export import tree_text
from polysched.model.index import ZERO, Index
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, parts_of, replaced, sequence, statement_names
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import constant_bounds

# What a tile may touch, in a second cache of 512 KB or more. Smaller arrays need no tiles.
TILE_BYTES = 3 << 17
DEPTH = 4
FURTHEST = 4
MOST_SWEEPS = 6
UPDATES, UPDATED_ROWS = 32, 4


def with_time_tiles(plan: Plan, name: str) -> Plan:
    """`plan` with the outermost loop `name` in tiles, if it sweeps more than the cache holds again and again."""
    if costs.work(plan, plan.state.loop(name)) < TILE_BYTES or is_parallel(plan.state, plan.state.loop(name)):
        return plan
    tiled = fork(plan)
    with tiled.trying(f"Loop {name} sweeps memory once for each iteration"):
        _give_rows(tiled, name)
        if _tile_sweeps(tiled, name) or _tile_updates(tiled, name):
            return tiled
    return replace(plan, notes=tiled.notes)


def _tile_sweeps(plan: Plan, name: str) -> bool:
    """Each sweep lags behind the one before by the stencil's reach. Threads share the tiles of a diagonal."""
    state, time = plan.state, plan.state.loop(name)
    parts = parts_of(time.child)
    sweeps = [part for part in parts if isinstance(part, Loop)]
    if not 1 < len(sweeps) == len(parts) <= MOST_SWEEPS or costs.length(plan, time) < 2 * DEPTH:
        return False
    used = {a.array for statement in statement_names(time) for a in state.statements[statement].accesses}
    arrays = [state.arrays[array] for array in sorted(used)]
    rows = max(costs.length(plan, sweep) for sweep in sweeps)
    size = sum(plan.estimate(array.size) * array.dtype.itemsize for array in arrays)
    if size < 4 * TILE_BYTES or is_parallel(state, time) or not all(is_parallel(state, sweep) for sweep in sweeps):
        return False
    if not (reach := _reach(state, sweeps)):
        return False
    depth = plan.choose(f"{statement_names(time)[0]}.depth", DEPTH, 2, 8)
    band = max(min(TILE_BYTES * rows // size, 2048), 2 * len(sweeps) * reach)
    statement = statement_names(time)[0]
    with plan.trying(f"Loop {name} sweeps memory once for each iteration") as trial:
        for position, sweep in enumerate(sweeps[1:], 1):
            plan.take("shift", sweep.name, position * reach, why="This sweep keeps behind the one before.")
        plan.take("fuse", *(sweep.name for sweep in sweeps), why="One loop over rows runs all the sweeps.")
        why = "Each iteration keeps behind the one before."
        plan.take("skew", sweeps[0].name, by=name, factor=len(sweeps) * reach, why=why)
        plan.take("tile", {name: depth, sweeps[0].name: band}, why="A band of rows stays in the cache for some steps.")
        passes, bands, _, points = (loop.name for loop in around(plan.state, statement)[:4])
        plan.take("distribute", points, why="Within a tile, one sweep follows another.")
        in_diagonals(plan, passes, bands)
    return trial.succeeded


def _tile_updates(plan: Plan, name: str) -> bool:
    """For a loop whose iterations all update the same rows, as in an elimination: a few rows take many in turn."""
    state, time = plan.state, plan.state.loop(name)
    parts = parts_of(time.child)
    sweeps = [part for part in parts if isinstance(part, Loop)]
    if not 1 < len(sweeps) == len(parts) <= MOST_SWEEPS or all(map(is_flat, sweeps)):
        return False
    updated = {
        pattern.array for pattern in access_patterns(state, time) if pattern.access.writes and pattern.slope == ZERO
    }
    size = sum(plan.estimate(array.size) * array.dtype.itemsize for array in updated)
    if size < 2 * TILE_BYTES or is_parallel(state, time) or not all(is_parallel(state, sweep) for sweep in sweeps):
        return False
    statement = statement_names(time)[0]
    with plan.trying(f"Loop {name} sweeps memory once for each iteration") as trial:
        plan.take("fuse", *(sweep.name for sweep in sweeps), why="One loop over rows runs all the sweeps.")
        sizes = {name: UPDATES, sweeps[0].name: plan.choose(f"{statement}.rows", UPDATED_ROWS, 8)}
        plan.take("tile", sizes, why="A few rows stay in the first cache for many updates.")
        in_diagonals(plan, *(loop.name for loop in around(plan.state, statement)[:2]))
    return trial.succeeded


def _give_rows(plan: Plan, name: str) -> None:
    """Among the sweeps in a loop, one that writes a single row gets a loop over that row, by which it can be fused."""
    state, time = plan.state, plan.state.loop(name)
    old = parts_of(time.child)
    if all(len(part.contents.loops) < 2 for part in old):
        return
    parts = [_in_row(state, part) for part in old]
    if parts != list(old):
        tree = replaced(state.tree, time, replace(time, child=sequence(parts)))
        plan.take("adopt", tree_text(state.reordered(tree)), why="A sweep of one row gets a loop over rows too.")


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
