"""Outermost loops that carry nothing but sums, as in a gradient or a histogram, whatever else they hold."""

from itertools import pairwise

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.accumulation import accumulators, scatters
from polysched.analysis.dependences import is_parallel
from polysched.analysis.spans import loop_spans
from polysched.auto.carried import MOST_STATEMENTS, only_accumulates
from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import fork, is_flat, name_of
from polysched.auto.cpu.sums import LEAST_TERMS, LONG_RUN, multiplies_rows, terms_in_chunk
from polysched.auto.cpu.threads import shareable
from polysched.auto.plan import Plan
from polysched.model.index import ZERO
from polysched.model.tree import Loop, parts_of

# With more sums than this, each iteration has enough work for threads to share.
MOST_SUMS = 1 << 16


def fuse_rows_into_sums(plan: Plan) -> Plan:
    """Where a sum down the rows of a matrix follows another pass over them, read each row once."""
    parts = parts_of(plan.state.tree)
    nests = [n for n, part in enumerate(parts) if isinstance(part, Loop) and not is_flat(part)]
    for start, end in pairwise(nests):
        first, second = parts[start], parts[end]
        assert isinstance(first, Loop) and isinstance(second, Loop)
        if len(first.contents.leaves) + len(second.contents.leaves) > MOST_STATEMENTS:
            continue
        if _matrices(plan, first).isdisjoint(_matrices(plan, second)) or not _chunk(plan, second):
            continue
        if loop_spans(plan.state, first) != loop_spans(plan.state, second):
            continue
        fused = fork(plan)
        with fused.trying("") as trial:
            for part in parts[start + 1 : end]:
                fused.take("move", name_of(part), before=first.name, why="The two passes become neighbours.")
            fused.take("fuse", first.name, second.name, why="Each row is summed while it is in the cache.")
        if trial.succeeded and cut_outer_sum(fork(fused), first.name):
            return fuse_rows_into_sums(fused)
    return plan


def cut_outer_sum(plan: Plan, name: str) -> bool:
    """Unless threads can share a loop of its perfect nest, they take chunks, each with sums of its own."""
    loop = plan.state.loop(name)
    if not (size := _chunk(plan, loop)) or shareable(plan, loop):
        return False
    with plan.trying(f"The sums of loop {name} stay serial") as trial:
        plan.take("split_reduction", name, size, why="Each chunk has sums of its own, which are then folded.")
    return trial.succeeded


def _chunk(plan: Plan, loop: Loop) -> int | None:
    """The iterations of a chunk, if `loop` carries only sums, and is long enough to be cut."""
    state = plan.state
    if loop.contents.bindings != {None} or len(loop.contents.leaves) > MOST_STATEMENTS:
        return None
    updates, sums = scatters(state, loop).values(), [state.arrays[name] for name in accumulators(state, loop)]
    if costs.work(plan, loop) < LONG_RUN or not (updates or sums) or multiplies_rows(plan, loop):
        return None
    bins = [state.arrays[update.target.array].size for update in updates]
    # Copies of any other could take any amount of memory, at a later call's sizes.
    if not all(size.is_constant for size in (*bins, *(array.size for array in sums if len(array.shape) > 1))):
        return None
    if any(plan.estimate(array.size, costs.TYPICAL) > MOST_SUMS for array in sums):
        return None
    size = max([terms_in_chunk(plan, loop), *(LEAST_TERMS * size.constant for size in bins)])
    is_long = costs.length(plan, loop) >= 4 * size
    return size if is_long and not is_parallel(state, loop) and only_accumulates(plan, loop, updates) else None


def _matrices(plan: Plan, loop: Loop) -> set[str]:
    """The arrays of which each iteration goes through a long row of its own."""
    state = plan.state
    cores = [core for core in costs.innermost(loop) if costs.length(plan, core) >= LEAST_TERMS]
    along = {(x.place, x.access) for core in cores for x in access_patterns(state, core) if x.is_contiguous}
    return {x.array.name for x in access_patterns(state, loop) if x.slope != ZERO and (x.place, x.access) in along}
