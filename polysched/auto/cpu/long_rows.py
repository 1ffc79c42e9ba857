"""A chain of folds over rows that no cache holds, as in the variance of a long signal: one pass over memory.

    for row, chunk, in threads
      for tile
        for column, in vectors: the sum                 the tile comes from memory
        for column, in vectors: the squares             and now from the first cache
    for row: join the chunks

A shorter row is still in a cache when the next fold starts, so it needs no repairs.
"""

from collections.abc import Iterator
from dataclasses import replace

from polysched.analysis.chains.prospects import Fold, Prospect
from polysched.analysis.chains.reading import COLUMN
from polysched.analysis.liveness import users
from polysched.auto.chains import Ready, fuse_chain, prepared
from polysched.auto.cpu.sums import CHUNK
from polysched.auto.nests import each_prospect, merged
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.auto.tile_folds import reduce_tiles
from polysched.cost.shapes.host_loops import calls_library
from polysched.cost.workload import extent_of
from polysched.model.expressions import loads_of, variables_of
from polysched.model.index import ONE, Index
from polysched.model.tree import statement_names

# A chunk adds up the sums of so many tiles in turn.
TILES = 32


def long_chains(plan: Plan) -> Iterator[Prospect]:
    """Those that no product feeds, and whose rows might outgrow the cache."""
    for one in each_prospect(plan):
        length = plan.estimate(extent_of(plan.state, one.folds[0].summed), unknown=0)
        if not one.tables and length > plan.host.core_cache_bytes:
            yield one


def read_rows_once(plan: Plan, prospect: Prospect) -> Candidates:
    if not plan.state.reassociate or any(_is_better_stored(plan, prospect, name) for name in prospect.between):
        return
    for wanted in dict.fromkeys((_with_siblings(plan, prospect), prospect)):
        ready = prepared(plan, wanted)
        is_whole = ready is not None and (wanted is prospect or ready.statements == wanted.statements)
        if ready and is_whole and not ready.widths and _outgrows_the_cache(ready):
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


def _outgrows_the_cache(ready: Ready) -> bool:
    """Whether a row is contiguous, and takes more than the half of the last cache that other data leaves."""
    arrays = ready.fork.state.arrays
    loads = {load for link in ready.chain.folds for load in loads_of(link.update.term) if COLUMN in variables_of(load)}
    steps = (None if x.children else arrays[x.array].address(x.indices).slope(COLUMN) for x in loads)
    row_bytes = ready.columns * sum(arrays[name].dtype.itemsize for name in {load.array for load in loads})
    return row_bytes > ready.fork.host.last_cache_bytes // 2 and all(step == ONE for step in steps)


def _map(plan: Plan, ready: Ready) -> None:
    fused = fuse_chain(plan, ready, CHUNK, TILES)
    assert fused.chunk is not None
    reduce_tiles(plan, fused.tile)
    statements = statement_names(plan.state.loop(fused.chunk))
    every = merged(plan, [*fused.rows, fused.chunk], "Threads share out the chunks of all rows.")
    plan.take("bind", {every: "block.x"}, why="The chunks are independent.")
    plan.settled = plan.settled.union(statements)
