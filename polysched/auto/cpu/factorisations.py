"""Factorisations and triangular solves: a tile of pivots at a time, so that most of the work is a product.

    for each tile of pivots
      the updates of its rows and columns by all earlier pivots       a product, in threads
      its diagonal block                                              in one thread
      its panels                                                      in threads

The updates wait until their results are needed, so each sum has many terms, and is stored once for every run of them.
With a single right side they are products of some rows and a vector.
"""

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.accumulation import accumulators
from polysched.analysis.dependences import is_parallel
from polysched.analysis.eliminations import MOST_STATEMENTS, Elimination, elimination, has_updates
from polysched.analysis.liveness import worth_privatizing
from polysched.auto.cpu.nesting import innermost_loops, is_settled
from polysched.auto.cpu.products import tile_product
from polysched.auto.cpu.rows import jam
from polysched.auto.cpu.threads import share_out, shared_loops
from polysched.auto.eliminations import check_temporaries, elimination_at, tile_pivots
from polysched.auto.nests import arrays_under, name_of
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.cost.host_time import LINE_BYTES, dwarfs_a_call
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.model.tree import Leaf, Loop, chain, parts_of, statement_names
from polysched.passes.rewrites.accumulate import obstacle

# The work outside the products grows with the pivots of a tile. With fewer, the products wait for memory.
PIVOTS = 32
# For a single right side, where that work is little.
LONE_PIVOTS = 64
# With fewer tiles than this, the products are not most of the work.
FEWEST_TILES = 6
# A thread's part of a panel: the rows that take turns, or the cache lines of a row that go in vectors.
ROWS, LINES = 8, 8


def tile_elimination(plan: Plan, loop: Loop) -> Candidates:
    is_long = plan.length(loop) >= FEWEST_TILES * PIVOTS and dwarfs_a_call(plain_seconds(plan, loop))
    if not is_long or is_settled(plan, loop):
        return
    otherwise = f"Loop {loop.name} takes its pivots one at a time"
    trial = _with_own_temporaries(plan, loop)
    found = elimination_at(trial, trial.state.loop(loop.name), otherwise)
    plan.note(*trial.notes)
    if not found or any(member.batch for member in found.members):
        return
    around = plan.state.places_under(loop)[0].loops_above(loop)
    if any(is_parallel(plan.state, outer) and plan.length(outer) > 1 for outer in around):
        return  # Each thread has systems of its own.
    if any(len(member.axes) > 1 for member in found.members):
        # Each tile of pivots reads all that the earlier ones have made. From memory, that takes longer than the panels.
        itemsize = max(plan.state.arrays[name].dtype.itemsize for name in arrays_under(plan.state, loop))
        is_cached = plan.length(loop) ** 2 * itemsize <= 4 * plan.host.last_cache_bytes
        size = plan.choose(f"{loop.name}.pivots", PIVOTS if is_cached else 2 * PIVOTS, PIVOTS, 2 * PIVOTS)
        yield Candidate(otherwise, _tile, trial, loop.name, found, size)
    elif plan.state.reassociate and plan.length(loop) >= 2 * FEWEST_TILES * LONE_PIVOTS and _sums_rows(plan, loop):
        yield Candidate(otherwise, _tile_lone_side, trial, loop.name)


def _tile_lone_side(plan: Plan, trial: Plan, loop: str) -> None:
    trial = trial.fork()
    for inner in innermost_loops(trial.state.loop(loop)):
        if not accumulators(trial.state, inner) and not obstacle(trial.state, inner):
            trial.take("accumulate", inner.name, why="With an accumulator of its own, the loop is a reduction.")
    if (found := elimination(trial.state, trial.state.loop(loop))) is None:
        raise Declined("with accumulators, it has no update whose results come back as pivots")
    _tile(plan, trial, loop, found, LONE_PIVOTS)


def _with_own_temporaries(plan: Plan, loop: Loop) -> Plan:
    """A fork in which each pivot has its own copy of the rows and columns that the loop keeps apart."""
    state, trial = plan.state, plan.fork()
    if len(loop.contents.leaves) <= MOST_STATEMENTS and has_updates(state, loop):
        kept = [state.arrays[name] for name in sorted(arrays_under(state, loop))]
        if reused := [array.name for array in kept if len(array.shape) < 2 and worth_privatizing(state, array)]:
            why = "The sums of several pivots are under way at once."
            trial.attempt("The pivots share their temporaries", "privatize", *reused, why=why)
    return trial


def _sums_rows(plan: Plan, loop: Loop) -> bool:
    """Whether an innermost loop folds terms that lie along memory into one element."""
    for inner in (place.loops[-1] for place in plan.state.places_under(loop) if place.loops[-1] is not loop):
        *reads, write = access_patterns(plan.state, inner)
        operands = (read for read in reads if read.access.element is not write.access.element)
        if not write.is_contiguous and all(operand.is_contiguous for operand in operands):
            return True
    return False


def _tile(plan: Plan, trial: Plan, loop: str, found: Elimination, size: int) -> None:
    plan.follow(trial.fork())
    check_temporaries(plan, found)
    why = f"With {size} pivots at a time, most of the work is a product."
    made = tile_pivots(plan, loop, found, size, why, lazy=True)
    for top in made["panel"]:
        with plan.trying(f"One thread runs the panels of loop {loop}"):
            _map_panel(plan, top)
    for top in made["trailing"]:
        _map_update(plan, top)
    plan.settled = plan.settled.union(statement_names(plan.state.loop(made["tile"][0])))


def _map_update(plan: Plan, top: str) -> None:
    nest = chain(plan.state.loop(top))
    leaf, depth = nest[-1].child, len(plan.state.places_under(nest[0])[0].loops_above(nest[0]))
    assert isinstance(leaf, Leaf)
    if len(nest) == 2:
        _map_rows(plan, top)
        return
    if not plan.take_first(tile_product(plan, leaf)):
        raise Declined(f"the updates of {leaf.statement} make no tiles of sums")
    for loops in list(shared_loops(plan, plan.state.places_under(leaf)[0].loops[depth].name)):
        plan.take_first(share_out(plan, loops))


def _map_rows(plan: Plan, rows: str) -> None:
    """Products of rows and a vector."""
    terms = chain(plan.state.loop(rows))[1].name
    plan.take("reduce", terms, why="Each lane of a vector sums its share of the terms.")
    for groups in jam(plan, rows):
        plan.take("bind", {groups: "block.x"}, why="Threads share out the groups of rows.")


def _map_panel(plan: Plan, top: str) -> None:
    """Its rows or columns do not wait for one another. They go in vectors if they lie side by side."""
    across, pivots = chain(plan.state.loop(top))[:2]
    stores = [pattern for pattern in access_patterns(plan.state, across) if pattern.access.writes]
    update = max(stores, key=lambda store: len(store.place.loops))
    in_vectors, is_dense = update.is_contiguous, all(store.is_contiguous for store in stores)
    count = LINES * LINE_BYTES // update.array.dtype.itemsize if is_dense else ROWS
    made = plan.take("tile", {top: count}, why="A thread takes a part of the panel at a time.")
    (parts,), (lane,) = made["tile"], made["point"]
    plan.take("reorder", pivots.name, lane, why="While one row or column waits for a pivot, the others go on.")
    if in_vectors:
        starts = [name_of(part) for part in parts_of(chain(plan.state.loop(lane))[-1].child)[1:]]
        why = "Each statement gets its vectors."
        copies = plan.take("distribute", lane, before=starts, why=why)["parts"] if starts else [lane]
        for copy in copies:
            if inner := [loop.name for loop in chain(plan.state.loop(copy))[1:]]:
                plan.take("reorder", *inner, copy, why="The panel's columns lie side by side.")
    plan.take("bind", {parts: "block.x"}, why="The parts of a panel are independent.")
