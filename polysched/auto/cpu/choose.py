"""The whole of `auto` for the host."""

from collections import Counter
from collections.abc import Mapping

from polysched.analysis.dependences import is_parallel
from polysched.analysis.liveness import webs, worth_privatizing
from polysched.auto.accuracy import widen_sums
from polysched.auto.cpu import costs
from polysched.auto.cpu.fusion import fuse_rows_and_elements
from polysched.auto.cpu.nesting import fork
from polysched.auto.cpu.orders import ordered
from polysched.auto.cpu.outer_sums import cut_outer_sum, fuse_rows_into_sums
from polysched.auto.cpu.substitutions import overlap_sums
from polysched.auto.cpu.sums import cut_long_reduction, declare_reduction, jam_terms
from polysched.auto.cpu.sweeps import with_time_tiles
from polysched.auto.cpu.threads import LEAST_WORK, share_out
from polysched.auto.cpu.vectors import (
    first_statements,
    interleave_diagonals,
    order_for_vectors,
    tile_turned,
)
from polysched.auto.plan import PREPARING_BUDGET, TOTAL_BUDGET, Plan
from polysched.auto.short_sums import write_out_short_sums
from polysched.model.state import State
from polysched.model.tree import Loop, parts_of, statement_names
from polysched.passes.rewrites.shared.producers import producers
from polysched.passes.rewrites.snapshot import overwrites_pivots

# A call of fewer accesses is quick under any schedule, so its sizes say nothing of the calls whose time matters.
SMALL_CALL = 1 << 18


def choose_for_host(state: State, examples: Mapping[str, int], choices: Mapping[str, int]) -> Plan:
    """Inline, order each nest for vectors, fuse, tile for the caches, and share out the outer loops."""
    plan = Plan(state, examples, choices=choices)
    with plan.phase("The remaining loops keep their shape", TOTAL_BUDGET):
        if costs.work(plan, state.tree) < SMALL_CALL:
            plan.examples = {}
        with plan.phase("No further strategy prepares the nests", PREPARING_BUDGET):
            _prepare(plan)
        share_out(plan)
        for strategy in jam_terms, declare_reduction:
            for statement in dict.fromkeys(first_statements(plan)):
                plan.run(strategy, statement)
    return plan


def _prepare(plan: Plan) -> None:
    plan.run(widen_sums)
    plan.run(_inline)
    if plan.run(write_out_short_sums):
        plan.run(_inline)
    for strategy in _privatize, _copy_pivots, ordered, fuse_rows_and_elements:
        plan.run(strategy)
    for name in _outermost(plan):
        plan.run(with_time_tiles, name)
    plan.run(fuse_rows_into_sums)
    earlier = set(plan.state.statements)
    for reshape in tile_turned, interleave_diagonals, overlap_sums, cut_long_reduction:
        for statement in first_statements(plan):
            plan.run(reshape, statement)
    for name in _outermost(plan):
        if statement_names(plan.state.loop(name))[0] in earlier:
            plan.run(cut_outer_sum, name)
    for reshape in cut_long_reduction, order_for_vectors:  # For the loops that fold a sum's chunks.
        for statement in first_statements(plan):
            if statement not in earlier:
                plan.run(reshape, statement)


def _outermost(plan: Plan) -> list[str]:
    return [part.name for part in parts_of(plan.state.tree) if isinstance(part, Loop)]


def _inline(plan: Plan) -> None:
    if inlined := producers(plan.state, _costly(plan.state)):
        plan.take("inline", *inlined, why="These temporaries cost less to compute where they are read than to store.")


def _costly(state: State) -> list[str]:
    """The temporaries that are read more than once, and take longer to compute again than to find in the cache."""
    reads = Counter(a.array for statement in state.statements.values() for a in statement.accesses if not a.writes)
    written = (statement.accesses[-1].array for statement in state.statements.values() if costs.is_slow(statement))
    return [array for array in written if reads[array] > 1]


def _copy_pivots(plan: Plan) -> None:
    """Where each iteration sweeps into a temporary and back, only because it overwrites a row that it shares."""
    for name in _outermost(plan):
        loop = plan.state.loop(name)
        if (
            len(parts_of(loop.child)) == 2
            and costs.work(plan, loop) >= LEAST_WORK
            and overwrites_pivots(plan.state, loop)
        ):
            with plan.trying(f"The pivots of loop {name} are read in place"):
                plan.take("snapshot", name, why="With the pivots in copies, no element of a sweep waits for another.")
                if inlined := producers(plan.state, _costly(plan.state)):
                    plan.take("inline", *inlined, why="The sweep can now update its array in place.")
                for core in costs.innermost(plan.state.loop(name)):
                    if len(core.contents.leaves) > 1:
                        plan.take("distribute", core.name, why="The next pivots are copied after each row.")


def _privatize(plan: Plan) -> None:
    """Only the temporaries that keep a loop from being parallel, since the copies of any other would cost memory."""
    state, trial = plan.state, fork(plan)
    waiting = {
        name: [loop.name for _, loops in webs(state, name) for loop in loops if not is_parallel(state, loop)]
        for name, array in state.arrays.items()
        if worth_privatizing(state, array)
    }
    why = "Iterations would otherwise wait for one another to reuse these temporaries."
    if any(waiting.values()) and not trial.attempt("privatize", *waiting, why=why):
        after = trial.state
        if freed := [name for name, loops in waiting.items() if any(is_parallel(after, after.loop(x)) for x in loops)]:
            plan.take("privatize", *freed, why=why)
