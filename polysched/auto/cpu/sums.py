"""Long reductions: in chunks for threads and for accuracy, and in the lanes of a vector.

An outer sum is an outermost loop that carries nothing but sums, as in a gradient or a histogram, whatever it holds.
"""

from collections.abc import Iterable
from itertools import pairwise
from math import prod

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.accumulation import accumulators, scatters
from polysched.analysis.dependences import is_parallel
from polysched.analysis.innermost import carried_innermost, patterns_along
from polysched.analysis.regrouping import divisible, reducible
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import loop_spans, outer_names
from polysched.auto.accumulations import MOST_STATEMENTS, limit_bins, only_accumulates
from polysched.auto.cpu.nesting import around, innermost_loops, is_innermost, is_settled, plain_price
from polysched.auto.cpu.threads import shareable
from polysched.auto.nests import name_of
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.cost import host_time
from polysched.cost.host_time import FEWEST_LANES, dwarfs_a_call
from polysched.cost.shapes.host_loops import calls_library, plain_seconds, strided
from polysched.cost.workload import UNKNOWN_EXTENT, extent_of
from polysched.model.arrays import Array
from polysched.model.index import ONE, ZERO
from polysched.model.tree import Leaf, Loop, Node, Place, chain, parts_of

# A lane adds its terms one by one, so past these a sum loses more bits than NumPy's.
CHUNK = 2048
# A chunk with a whole row of partial sums needs so many terms for each, to repay storing it.
LEAST_TERMS = 64
# With so many of those, threads have enough to share.
CHUNKS = 32
# Rows that are read side by side.
JAMMED = 4
# The copies of a histogram have at most so many bins for each term.
MOST_BINS_A_TERM = 8
# With more sums than this, each iteration has enough work for threads to share.
MOST_SUMS = 1 << 16
# A histogram whose bins have no example gets a version for up to each of these numbers, and one thread beyond them.
# A chunk has so many terms for each bin that it may have.
FEW_BINS, MANY_BINS, TERMS_A_BIN = 1 << 12, 1 << 18, 8


def only_sums(plan: Plan, inner: Loop, loop: Loop) -> bool:
    """Whether `loop` carries reductions that may be cut, and nothing else, around the statements of `inner`."""
    own = divisible(plan.state, loop)
    are_all_divisible = bool(own) and own == set(accumulators(plan.state, loop))
    return are_all_divisible and carried_innermost(plan.state, inner, loop) <= own


def _multiplies_rows(plan: Plan, loop: Loop) -> bool:
    """Whether it multiplies floats into a row. That goes in vectors, and would cost many times as much in chunks."""
    products = divisible(plan.state, loop) - reducible(plan.state, loop)
    inside = loop.child.contents.loops.values() if products else ()
    patterns = (pattern for inner in inside for pattern in access_patterns(plan.state, inner))
    return any(pattern.array.name in products and pattern.slope != ZERO for pattern in patterns)


def _terms_in_chunk(plan: Plan, loop: Loop) -> int:
    """Enough for the partial sums to be few beside the terms that they stand for."""
    if is_innermost(loop):
        return CHUNK
    state, terms, sums = plan.state, plan.length(loop), accumulators(plan.state, loop)

    def elements(pattern: AccessPattern) -> int:
        moving = pattern.address.variables if pattern.address else set()
        inside = (inner for inner in pattern.place.loops if inner in loop.child.contents.nodes)
        return prod(plan.length(inner) for inner in inside if not moving.isdisjoint(outer_names([inner])))

    # A chunk takes no less time than to hand it to a thread.
    least, patterns = int(host_time.WAKING_SECONDS * terms / plain_seconds(plan, loop)), access_patterns(state, loop)
    held = max((elements(pattern) for pattern in patterns if pattern.array.name in sums), default=1)
    if held == 1:
        return max(least, 2)
    operands = (pattern for pattern in patterns if pattern.slope != ZERO and pattern.array.role != "temporary")
    read = max(map(elements, operands), default=1)
    wanted = max(LEAST_TERMS * held // read, terms // CHUNKS // LEAST_TERMS * LEAST_TERMS)
    return max(least, LEAST_TERMS, min(wanted, CHUNK))


def cut_long_reduction(plan: Plan, statement: str) -> Candidates:
    """Sum chunks apart: threads can then share a lone sum, and any long one loses fewer bits."""
    state = plan.state
    inner = around(state, statement)[-1]
    loops = [loop for loop in around(state, statement) if extent_of(state, [loop.name]) != ONE]
    for loop in loops:
        if inner not in chain(loop) or not only_sums(plan, inner, loop) or _multiplies_rows(plan, loop):
            continue
        if needs_exit(state, loop):
            continue
        extent, terms, size = extent_of(state, [loop.name]), plan.length(loop), _terms_in_chunk(plan, loop)
        is_long = terms >= 4 * size
        if loop is loops[0]:
            patterns = (pattern for other in chain(loop) for pattern in patterns_along(state, inner, other))
            has_row = any(pattern.access.writes and pattern.slope != ZERO for pattern in patterns)
            is_long |= not extent.is_constant and (not has_row or size > LEAST_TERMS)  # A later call may have more.
        elif not reducible(plan.state, loop):  # Threads have the rows, and a product gains no accuracy.
            is_long = False
        elif loop is not inner:
            is_long &= plan.knows(extent) and dwarfs_a_call(plain_seconds(plan, loop))
        if is_long:
            otherwise, why = f"The reduction in {statement} stays serial", "Chunks of the terms are summed apart."
            yield Candidate(otherwise, Plan.take, "split_reduction", loop.name, size, why=why)
            return


def jam_terms(plan: Plan, statement: str) -> Candidates:
    """Unroll and jam: where row after row is added to the same one, add a few in each pass, in their order."""
    state = plan.state
    *outer, inner = around(state, statement)
    if not outer or (terms := outer[-1]).child is not inner or not isinstance(inner.child, Leaf) or terms.binding:
        return
    if not dwarfs_a_call(plain_price(plan, statement)) or min(plan.length(terms), plan.length(inner)) < LEAST_TERMS:
        return
    stays = [pattern.slope == ZERO for pattern in patterns_along(state, inner, terms) if pattern.access.writes]
    if stays != [True] or needs_exit(state, terms):
        return
    if strided(patterns_along(state, inner, inner)) or carried_innermost(state, inner, inner):
        return
    if not calls_library(state.statements[statement]) and len(state.places_of(statement)) == 1:
        rows = plan.choose(f"{statement}.jammed", JAMMED, 8)
        yield Candidate(f"Each term of {statement} takes a pass of its own", _jam, terms.name, rows)


def _jam(plan: Plan, terms: str, rows: int) -> None:
    made = plan.take("split_tail", terms, rows, why=f"The terms go in groups of {rows}.")
    lane, *_ = made["lane"] or made["head"] or made["tail"]  # With no whole group, an end holds the terms.
    inner = chain(plan.state.loop(lane))[1].name
    plan.take("reorder", inner, lane, why="A sum is loaded and stored once for each group.")
    plan.take("unroll", lane, why=f"With the group written out, {inner} runs in vectors.")


def declare_reduction(plan: Plan, statement: str) -> Candidates:
    state, inner = plan.state, around(plan.state, statement)[-1]
    if plan.length(inner) < 2 * FEWEST_LANES or not (waits := carried_innermost(state, inner, inner)):
        return
    own = reducible(state, inner)
    if waits <= own and (state.reassociate or own == set(accumulators(state, inner))):
        why = "Each lane of a vector sums its share of the terms."
        otherwise = f"The reduction in {statement} does not run in vectors"
        yield Candidate(otherwise, Plan.take, "reduce", inner.name, why=why)


def fuse_rows_into_sum(plan: Plan, tree: Node) -> Candidates:
    """Where a sum down the rows of a matrix is next to another pass over them, read each row once."""
    parts = parts_of(tree)
    for first, second in pairwise(part for part in parts if isinstance(part, Loop) and not is_innermost(part)):
        if len(first.contents.leaves) + len(second.contents.leaves) > MOST_STATEMENTS:
            continue
        if is_settled(plan, first) or is_settled(plan, second):
            continue
        shared = _matrices(plan, first) & _matrices(plan, second)
        are_alike = bool(shared) and loop_spans(plan.state, first) == loop_spans(plan.state, second)
        if are_alike and (_chunk(plan, second) or _chunk(plan, first)):
            between = parts[parts.index(first) + 1 : parts.index(second)]
            otherwise = f"Loops {first.name} and {second.name} each read {min(shared)}"
            yield Candidate(otherwise, _fuse, first.name, between, second.name)


def _fuse(plan: Plan, first: str, between: Iterable[Node], second: str) -> None:
    for part in between:
        plan.take("move", name_of(part), before=first, why="The two passes become neighbours.")
    plan.take("fuse", first, second, why="Each row is summed while it is in the cache.")
    if (cut := next(cut_outer_sum(plan, plan.state.loop(first)), None)) is None:
        raise Declined("as one loop, they would not be cut into chunks for threads")
    cut.take(plan.fork())  # The cut itself comes later, but the fusion is a loss if that is refused.


def bound_bins(plan: Plan, loop: Loop) -> Candidates:
    """Where nothing tells the number of bins, only the versions of the loop that have few enough get copies of them."""
    state = plan.state
    if loop.contents.bindings != {None} or len(loop.contents.leaves) > MOST_STATEMENTS or not is_innermost(loop):
        return
    updates = scatters(state, loop).values()
    arrays = [state.arrays[name] for name in dict.fromkeys(update.target.array for update in updates)]
    unknown = [array for array in arrays if not plan.knows(array.size)]
    if not unknown or len({array.shape for array in unknown}) > 1 or needs_exit(state, loop):
        return
    is_long = plan.iterations([loop.name]) >= 4 * TERMS_A_BIN * FEW_BINS
    if is_long and not is_parallel(state, loop) and only_accumulates(state, loop, updates):
        others = sum(plan.estimate(array.size) for array in arrays if array not in unknown)
        yield Candidate(f"The sums of loop {loop.name} stay serial", _cut_versions, loop.name, unknown[0], others)


def _cut_versions(plan: Plan, name: str, bins: Array, other_bins: int) -> None:
    fixed = prod(extent.constant for extent in bins.shape if extent.is_constant)
    symbolic = sum(not extent.is_constant for extent in bins.shape)
    for most in FEW_BINS, MANY_BINS:
        if extent := round((most // max(fixed, 1)) ** (1 / symbolic)):
            why = "With more bins than this, the copies would take too much memory."
            made = plan.take("branch", name, by=bins.name, most=extent, why=why)
            why = "Each chunk has sums of its own, which are then folded."
            plan.take("split_reduction", name, TERMS_A_BIN * (most + other_bins), why=why)
            name = made["long"][0]


def cut_outer_sum(plan: Plan, loop: Loop) -> Candidates:
    """Unless threads can share a loop of its perfect nest, they take chunks, each with sums of its own."""
    if (size := _chunk(plan, loop)) and not shareable(plan, loop):
        yield Candidate(f"The sums of loop {loop.name} stay serial", _cut, loop, size)


def _cut(plan: Plan, loop: Loop, size: int) -> None:
    arrays = [plan.state.arrays[update.target.array] for update in scatters(plan.state, loop).values()]
    made = plan.take("split_reduction", loop.name, size, why="Each chunk has sums of its own, which are then folded.")
    if arrays:
        limit_bins(plan, made, [extent for array in arrays for extent in array.shape])


def _chunk(plan: Plan, loop: Loop) -> int | None:
    """The iterations of a chunk, if `loop` carries only sums, and is long enough to be cut."""
    state = plan.state
    if loop.contents.bindings != {None} or len(loop.contents.leaves) > MOST_STATEMENTS:
        return None
    scattered = scatters(state, loop)
    updates, sums = scattered.values(), [state.arrays[name] for name in accumulators(state, loop)]
    may_be_long = bool(updates) and not plan.knows(extent_of(state, [loop.name]))
    if not (updates or sums) or _multiplies_rows(plan, loop):
        return None
    if not may_be_long and not dwarfs_a_call(plain_seconds(plan, loop)):
        return None
    bins = [state.arrays[update.target.array].size for update in updates]
    # Copies of any other could take any amount of memory, at a later call's sizes.
    if not all(map(plan.knows, bins)) or not all(array.size.is_constant for array in sums if len(array.shape) > 1):
        return None
    if any(plan.estimate(array.size, UNKNOWN_EXTENT) > MOST_SUMS for array in sums):
        return None
    least = (_iterations_for_bins(plan, loop, at, plan.estimate(n)) for at, n in zip(scattered, bins, strict=True))
    size = max([_terms_in_chunk(plan, loop), *least])
    is_long = may_be_long or plan.length(loop) >= 4 * size
    return size if is_long and not is_parallel(state, loop) and only_accumulates(state, loop, updates) else None


def _iterations_for_bins(plan: Plan, loop: Loop, update: Place, bins: int) -> int:
    """So many iterations have enough terms to repay a copy of the bins. Each may have a whole row of terms."""
    rows = [inner for inner in update.loops[update.loops.index(loop) + 1 :] if not is_parallel(plan.state, inner)]
    iterations = -(-LEAST_TERMS * bins // prod(map(plan.length, rows)))
    is_fixed = all(extent_of(plan.state, [inner.name]).is_constant for inner in rows)
    return iterations if is_fixed else max(iterations, bins // MOST_BINS_A_TERM)  # A later call may have short rows.


def _matrices(plan: Plan, loop: Loop) -> set[str]:
    """The arrays of which each iteration goes through a long row of its own."""
    state = plan.state
    rows = [inner for inner in innermost_loops(loop) if plan.length(inner) >= LEAST_TERMS]
    patterns = (pattern for row in rows for pattern in access_patterns(state, row))
    contiguous = {(pattern.place, pattern.access) for pattern in patterns if pattern.is_contiguous}
    moving = (pattern for pattern in access_patterns(state, loop) if pattern.slope != ZERO)
    return {pattern.array.name for pattern in moving if (pattern.place, pattern.access) in contiguous}
