"""The whole of `auto` for the host."""

from collections.abc import Mapping
from copy import copy

from polysched.auto.cpu import costs
from polysched.auto.cpu.fusion import fuse_rows_and_elements
from polysched.auto.cpu.products import tile_product
from polysched.auto.cpu.sweeps import tile_sweeps
from polysched.auto.cpu.threads import cut_long_reduction, share_out
from polysched.auto.cpu.vectors import (
    declare_reduction,
    first_statements,
    interleave_diagonals,
    order_for_vectors,
    tile_turned,
)
from polysched.auto.parallelism import expose_parallelism
from polysched.auto.plan import Plan
from polysched.model.state import State
from polysched.model.tree import Loop, Sequence
from polysched.passes.privatize import worth_privatizing
from polysched.passes.producers import producers

# isl's scheduler is asked only about programs of this much work, and followed only for this much gain.
WORTH_SCHEDULING, GAIN = 1 << 20, 1.5


def choose_for_host(state: State, examples: Mapping[str, int], reassociate: bool, choices: Mapping[str, int]) -> Plan:
    """Inline, order each nest for vectors, tile for the caches, fuse, and share out the outer loops."""
    plan = Plan(state, examples, reassociate, choices=choices)
    if inlined := producers(state):
        plan.take("inline", *inlined, why="These temporaries cost less to compute where they are read than to store.")
    if private := [name for name, array in plan.state.arrays.items() if worth_privatizing(plan.state, array)]:
        plan.take("privatize", *private, why="Iterations would otherwise wait to reuse these temporaries.")
    plan = _ordered(plan)
    fuse_rows_and_elements(plan)
    tree = plan.state.tree
    for name in [x.name for x in (tree.children if isinstance(tree, Sequence) else [tree]) if isinstance(x, Loop)]:
        tile_sweeps(plan, name)
    for strategy in tile_turned, interleave_diagonals, cut_long_reduction:
        for statement in first_statements(plan):
            strategy(plan, statement)
    share_out(plan)
    for statement in first_statements(plan):
        declare_reduction(plan, statement)
    return plan


def _ordered(start: Plan) -> Plan:
    """The source's nests with their best loops innermost, or those of isl's scheduler if that leaves costly ones."""
    plan = _fork(start)
    cost = _order(plan)
    if costs.work(start, start.state.tree) < WORTH_SCHEDULING or cost < 2 * GAIN * costs.iterations(start):
        return plan
    other = _fork(start)
    expose_parallelism(other)
    return other if other.state is not start.state and GAIN * _order(other) < cost else plan


def _order(plan: Plan) -> float:
    """Returns what the nests cost then."""
    cost = 0.0
    for statement in first_statements(plan):
        count = costs.count(plan, statement)
        if tile_product(plan, statement):
            cost += count * costs.IN_VECTORS
        else:
            order_for_vectors(plan, statement)
            core = plan.state.places_of(statement)[0].loops[-1]
            cost += count * costs.iteration_cost(plan, core, core)
    return cost


def _fork(plan: Plan) -> Plan:
    other = copy(plan)
    other.steps, other.reasons, other.notes = list(plan.steps), list(plan.reasons), list(plan.notes)
    return other
