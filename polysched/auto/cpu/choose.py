"""The whole of `auto` for the host."""

from collections import Counter
from collections.abc import Mapping

from polysched.auto.cpu import costs
from polysched.auto.cpu.fusion import fuse_rows_and_elements
from polysched.auto.cpu.nesting import fork, parts_of
from polysched.auto.cpu.orders import ordered
from polysched.auto.cpu.sweeps import with_time_tiles
from polysched.auto.cpu.threads import cut_long_reduction, share_out
from polysched.auto.cpu.vectors import (
    declare_reduction,
    first_statements,
    interleave_diagonals,
    order_for_vectors,
    tile_turned,
)
from polysched.auto.plan import Plan
from polysched.model.dependences import is_parallel
from polysched.model.expressions import postorder
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop
from polysched.passes.privatize import webs, worth_privatizing
from polysched.passes.producers import producers


def choose_for_host(state: State, examples: Mapping[str, int], reassociate: bool, choices: Mapping[str, int]) -> Plan:
    """Inline, order each nest for vectors, fuse, tile for the caches, and share out the outer loops."""
    plan = Plan(state, examples, reassociate, choices=choices)
    if inlined := producers(state, _costly(state)):
        plan.take("inline", *inlined, why="These temporaries cost less to compute where they are read than to store.")
    _privatize(plan)
    plan = ordered(plan)
    fuse_rows_and_elements(plan)
    for name in [part.name for part in parts_of(plan.state.tree) if isinstance(part, Loop)]:
        plan = with_time_tiles(plan, name)
    earlier = set(plan.state.statements)
    for strategy in tile_turned, interleave_diagonals, cut_long_reduction:
        for statement in first_statements(plan):
            strategy(plan, statement)
    for strategy in cut_long_reduction, order_for_vectors:  # For the loops that fold a sum's chunks.
        for statement in first_statements(plan):
            if statement not in earlier:
                strategy(plan, statement)
    share_out(plan)
    for statement in first_statements(plan):
        declare_reduction(plan, statement)
    return plan


def _costly(state: State) -> list[str]:
    """The temporaries that are read more than once, and take longer to compute again than to find in the cache."""
    reads = Counter(a.array for statement in state.statements.values() for a in statement.accesses if not a.writes)
    return [
        body.target.array
        for body in (statement.body for statement in state.statements.values())
        if isinstance(body, Assign)
        and reads[body.target.array] > 1
        and any(map(costs.is_slow, postorder([body.value])))
    ]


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
