"""A chain of folds over rows that no cache holds, as in the variance of a long signal: one pass over memory.

    for row, chunk, in threads
      for tile
        for column, in vectors: the sum                 the tile comes from memory
        for column, in vectors: the squares             and now from the first cache
    for row: join the chunks

A shorter row is still in a cache when the next fold starts, so it needs no repairs. Those of a search for an extreme
and its position cost next to nothing, so that takes one pass as soon as a core's own cache is too small.
"""

from collections.abc import Iterator
from dataclasses import replace

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.chains.prospects import Fold, Prospect
from polysched.analysis.chains.reading import COLUMN
from polysched.analysis.folds import update_of
from polysched.analysis.innermost import patterns_along
from polysched.analysis.liveness import users, written_under
from polysched.analysis.segments import needs_exit
from polysched.auto.chains import Ready, fuse_chain, prepared
from polysched.auto.cpu.sums import CHUNK, LEAST_TERMS
from polysched.auto.nests import each_prospect, merged
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.auto.scans import is_search
from polysched.auto.tile_folds import reduce_tiles
from polysched.cost.shapes.host_loops import calls_library, strided
from polysched.cost.workload import extent_of
from polysched.model.expressions import loads_of, variables_of
from polysched.model.index import ONE, ZERO, Index
from polysched.model.statements import Access
from polysched.model.tree import Loop, statement_names

# A chunk adds up the sums of so many tiles in turn.
TILES = 32
WIDEST_BYTES = 8


def locate_extreme(plan: Plan, loop: Loop) -> Candidates:
    """A long loop that keeps the position of an extreme becomes the two reductions of NumPy's `argmax`."""
    state, loop = plan.state, plan.state.loop(loop.name)
    if plan.length(loop) < LEAST_TERMS or not is_search(state, loop) or needs_exit(state, loop):
        return
    moving = [pattern for pattern in access_patterns(state, loop) if pattern.slope != ZERO]
    if not strided(moving) and not _searches_one_table(plan, loop, {pattern.access for pattern in moving}):
        why = "The extreme and its position can each be found in vectors."
        yield Candidate(f"The search in loop {loop.name} stays serial", Plan.take, "locate", loop.name, why=why)


def _searches_one_table(plan: Plan, loop: Loop, moving: set[Access]) -> bool:
    """Whether the loop around goes through the same elements many times. Its iterations can then fill the vectors."""
    state = plan.state
    for outer in state.places_under(loop)[0].loops_above(loop)[-1:]:
        patterns = (one for one in patterns_along(state, loop, outer) if one.access in moving)
        loaded = [one for one in patterns if one.array.name not in written_under(state, [outer])]
        if plan.length(outer) >= LEAST_TERMS and loaded and all(one.slope == ZERO for one in loaded):
            return plan.length(loop) < CHUNK
    return False


def long_chains(plan: Plan) -> Iterator[Prospect]:
    """Those that no product feeds, and whose rows might outgrow the cache."""
    for one in each_prospect(plan):
        length = plan.estimate(extent_of(plan.state, one.folds[0].summed), unknown=0)
        most_bytes = length * (WIDEST_BYTES if _is_search(plan, one) else 1)
        if not one.tables and most_bytes > plan.host.core_cache_bytes:
            yield one


def _is_search(plan: Plan, prospect: Prospect) -> bool:
    updates = (update_of(plan.state.statements[name].body) for name in prospect.statements)
    return not any(update is None or update.operator.rounds for update in updates)


def read_rows_once(plan: Plan, prospect: Prospect) -> Candidates:
    is_exact = _is_search(plan, prospect)
    if not (plan.state.reassociate or is_exact) or any(_is_better_stored(plan, prospect, x) for x in prospect.between):
        return
    # Other data leaves half of the last cache.
    cache_bytes = plan.host.core_cache_bytes if is_exact else plan.host.last_cache_bytes // 2
    for wanted in dict.fromkeys((_with_siblings(plan, prospect) if plan.state.reassociate else prospect, prospect)):
        ready = prepared(plan, wanted)
        is_whole = ready is not None and (wanted is prospect or ready.statements == wanted.statements)
        if ready and is_whole and not ready.widths and _outgrows(ready, cache_bytes):
            yield Candidate(f"Each fold up to {prospect.statements[-1]} reads its row from memory", _map, ready)


def _is_better_stored(plan: Plan, prospect: Prospect, array: str) -> bool:
    """To take the exponentials of a softmax again for its result costs a core more than the passes that it saves."""
    (writer, _), *_ = plan.state.writes[array]
    readers = (plan.state.statements[place.leaf.statement] for place in users(plan.state, array)[1:])
    others = (x for x in readers if x.name not in prospect.statements and x.accesses[-1].array not in prospect.between)
    return calls_library(writer) and any(others)


def _with_siblings(plan: Plan, prospect: Prospect) -> Prospect:
    """With the other folds that go over the same rows of an operand, as a `mean` beside a `var` does."""
    state, first = plan.state, prospect.folds[0]

    def operands(fold: Fold) -> set[str]:
        return {access.array for access in state.statements[fold.statement].accesses}

    def shape(fold: Fold) -> tuple[Index, Index]:
        return extent_of(state, fold.kept), extent_of(state, fold.summed)

    read = set().union(*map(operands, prospect.folds))
    alike = (fold for fold in prospect.paths if shape(fold) == shape(first) and not read.isdisjoint(operands(fold)))
    wanted = {*prospect.folds, *(fold for fold in alike if fold.statement not in plan.settled)}
    folds = tuple(fold for fold in prospect.paths if fold in wanted)
    return prospect if folds == prospect.folds else replace(prospect, folds=folds)


def _outgrows(ready: Ready, cache_bytes: int) -> bool:
    """Whether a row is contiguous, and takes more than so many bytes."""
    arrays = ready.fork.state.arrays
    loads = {load for link in ready.chain.folds for load in loads_of(link.update.term) if COLUMN in variables_of(load)}
    steps = (None if x.children else arrays[x.array].address(x.indices).slope(COLUMN) for x in loads)
    row_bytes = ready.columns * sum(arrays[name].dtype.itemsize for name in {load.array for load in loads})
    return row_bytes > cache_bytes and all(step == ONE for step in steps)


def _map(plan: Plan, ready: Ready) -> None:
    fused = fuse_chain(plan, ready, CHUNK, TILES)
    assert fused.chunk is not None
    reduce_tiles(plan, fused.tile)
    statements = statement_names(plan.state.loop(fused.chunk))
    every = merged(plan, [*fused.rows, fused.chunk], "Threads share out the chunks of all rows.")
    plan.take("bind", {every: "block.x"}, why="The chunks are independent.")
    plan.settled = plan.settled.union(statements)
