"""Long reductions: in chunks for threads and for accuracy, and in the lanes of a vector."""

from math import prod

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.accumulation import accumulators
from polysched.analysis.spans import outer_names
from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import around, is_flat
from polysched.auto.nests import extent_of
from polysched.auto.plan import Plan
from polysched.model.index import ONE, ZERO
from polysched.model.tree import Leaf, Loop, chain

# A lane adds its terms one by one, so past these a sum loses more bits than NumPy's.
CHUNK = 2048
# A chunk with a whole row of partial sums needs so many terms for each, to repay storing it.
LEAST_TERMS = 64
# With so many of those, threads have enough to share.
CHUNKS = 32
# A loop in the middle of a nest is cut only if one run of it has so many accesses.
LONG_RUN = 1 << 20
# Rows that are read side by side.
JAMMED = 4


def only_sums(plan: Plan, core: Loop, loop: Loop) -> bool:
    """Whether `loop` carries reductions that may be cut, and nothing else, around the statements of `core`."""
    own = costs.divisible(plan, loop)
    return bool(own) and own == set(accumulators(plan.state, loop)) and costs.carried(plan.state, core, loop) <= own


def multiplies_rows(plan: Plan, loop: Loop) -> bool:
    """Whether it multiplies floats into a row. That goes in vectors, and would cost many times as much in chunks."""
    products = costs.divisible(plan, loop) - costs.reducible(plan, loop)
    inner = (x for x in loop.child.contents.loops.values() if products)
    return any(m.array.name in products and m.slope != ZERO for x in inner for m in access_patterns(plan.state, x))


def terms_in_chunk(plan: Plan, loop: Loop) -> int:
    """Enough for the partial sums to be few beside the terms that they stand for."""
    if is_flat(loop):
        return CHUNK
    state, terms, sums = plan.state, costs.length(plan, loop), accumulators(plan.state, loop)

    def elements(pattern: AccessPattern) -> int:
        moving = pattern.address.variables if pattern.address else set()
        inner = (x for x in pattern.place.loops if x in loop.child.contents.nodes)
        return prod(costs.length(plan, x) for x in inner if not moving.isdisjoint(outer_names([x])))

    least = 16 * CHUNK // max(costs.work(plan, loop) // terms, 1)
    if (held := max((elements(x) for x in access_patterns(state, loop) if x.array.name in sums), default=1)) == 1:
        return max(least, 2)
    read = max(
        (elements(x) for x in access_patterns(state, loop) if x.slope != ZERO and x.array.role != "temporary"),
        default=1,
    )
    wanted = max(LEAST_TERMS * held // read, terms // CHUNKS // LEAST_TERMS * LEAST_TERMS)
    return max(least, LEAST_TERMS, min(wanted, CHUNK))


def cut_long_reduction(plan: Plan, statement: str) -> None:
    """Sum chunks apart: threads can then share a lone sum, and any long one loses fewer bits."""
    state = plan.state
    core = (loops := around(state, statement))[-1]
    loops = tuple(loop for loop in loops if extent_of(state, [loop.name]) != ONE)
    for loop in loops:
        if core not in chain(loop) or not only_sums(plan, core, loop):
            continue
        extent, terms = extent_of(state, [loop.name]), costs.length(plan, loop)
        inside = max(costs.work(plan, loop) // terms, 1)
        has_row = any(m.access.writes and m.slope != ZERO for x in chain(loop) for m in costs.moves(state, core, x))
        size = terms_in_chunk(plan, loop)
        is_long = terms >= 4 * size
        if multiplies_rows(plan, loop):
            is_long = False
        elif loop is loops[0]:
            is_long |= not extent.is_constant and (not has_row or size > LEAST_TERMS)  # A later call may have more.
        elif not costs.reducible(plan, loop):  # Threads have the rows, and a product gains no accuracy.
            is_long = False
        elif loop is not core:
            is_long &= plan.knows(extent) and terms * inside >= LONG_RUN
        if is_long:
            with plan.trying(f"The reduction in {statement} stays serial"):
                plan.take("split_reduction", loop.name, size, why="Chunks of the terms are summed apart.")
            return


def jam_terms(plan: Plan, statement: str) -> None:
    """Where row after row is added to the same one, add a few in each pass. The terms keep their order."""
    state = plan.state
    *outer, core = around(state, statement)
    if not outer or (terms := outer[-1]).child is not core or not isinstance(core.child, Leaf) or terms.binding:
        return
    if costs.count(plan, statement) < LONG_RUN or min(costs.length(plan, x) for x in (terms, core)) < LEAST_TERMS:
        return
    stays = [pattern.slope == ZERO for pattern in costs.moves(state, core, terms) if pattern.access.writes]
    if stays != [True] or costs.strided(costs.moves(state, core, core)) or costs.carried(state, core, core):
        return
    if costs.is_slow(state.statements[statement]) or len(state.places_of(statement)) > 1:
        return
    with plan.trying(f"Each term of {statement} takes a pass of its own"):
        rows = plan.choose(f"{statement}.jammed", JAMMED, 8)
        plan.take("split_tail", terms.name, rows, why=f"The terms go in groups of {rows}.")
        *_, lane, core = around(plan.state, statement)
        plan.take("reorder", core.name, lane.name, why="A sum is loaded and stored once for each group.")
        plan.take("unroll", lane.name, why=f"With the group written out, {core.name} runs in vectors.")


def declare_reduction(plan: Plan, statement: str) -> None:
    core = around(plan.state, statement)[-1]
    waits = costs.carried(plan.state, core, core)
    own = costs.reducible(plan, core) if waits else set()
    exact = plan.reassociate or own == set(accumulators(plan.state, core))
    is_long = costs.length(plan, core) >= 2 * costs.SHORT
    if waits and waits <= own and exact and is_long:
        plan.take("reduce", core.name, why="Each lane of a vector sums its share of the terms.")
