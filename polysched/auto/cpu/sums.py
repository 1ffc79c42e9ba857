"""Long reductions: in chunks for threads and for accuracy, and in the lanes of a vector."""

from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import around
from polysched.auto.nests import extent_of
from polysched.auto.plan import Plan
from polysched.model.index import ONE, ZERO
from polysched.model.tree import Loop, chain
from polysched.passes.accumulation import accumulators

# A lane adds its terms one by one, so past these a sum loses more bits than NumPy's.
CHUNK = 2048
# A chunk with a whole row of partial sums needs so many terms for each, to repay storing it.
LEAST_TERMS = 64
# A loop in the middle of a nest is cut only if one run of it has so many accesses.
LONG_RUN = 1 << 20


def only_sums(plan: Plan, core: Loop, loop: Loop) -> bool:
    """Whether `loop` carries reductions that may be reordered, and nothing else, around the statements of `core`."""
    own = costs.reducible(plan, loop)
    return bool(own) and own == set(accumulators(plan.state, loop)) and costs.carried(plan.state, core, loop) <= own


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
        size = CHUNK if loop is core else max(LEAST_TERMS if has_row else 2, 16 * CHUNK // inside)
        is_long = terms >= 4 * size
        if loop is loops[0]:
            is_long |= not extent.is_constant and (not has_row or size > LEAST_TERMS)  # A later call may have more.
        elif loop is not core:
            is_long &= plan.knows(extent) and terms * inside >= LONG_RUN
        if is_long:
            with plan.trying(f"The reduction in {statement} stays serial"):
                plan.take("split_reduction", loop.name, size, why="Chunks of the terms are summed apart.")
            return


def declare_reduction(plan: Plan, statement: str) -> None:
    core = around(plan.state, statement)[-1]
    waits = costs.carried(plan.state, core, core)
    own = costs.reducible(plan, core) if waits else set()
    exact = plan.reassociate or own == set(accumulators(plan.state, core))
    is_long = costs.length(plan, core) >= 2 * costs.SHORT
    if waits and waits <= own and exact and is_long:
        plan.take("reduce", core.name, why="Each lane of a vector sums its share of the terms.")
