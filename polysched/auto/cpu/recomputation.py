"""What the host computes again where it is read, and what it stores.

A root or a call of a library takes longer than to find its result in the cache. So it is inlined only if that computes
each element about once:

    t = exp(v)                  stored, since each row of `m` would compute all of it again
    u = 2 * t                   inlined
    y = u[None, :] * m
"""

from collections import Counter
from functools import partial
from math import prod

from polysched.analysis.spans import in_loops, outer_names
from polysched.auto.cpu.nesting import instances
from polysched.auto.plan import Candidates, Plan
from polysched.auto.temporaries import inline
from polysched.cost import host_time
from polysched.cost.shapes.host_loops import calls_library
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.model.tree import Node
from polysched.passes.rewrites.inline import Recomputation
from polysched.passes.rewrites.shared.producers import Evaluations

# So many evaluations of each element, on average, cost more than a store and the loads.
REPEATS = 1.5


def inline_cheap(plan: Plan, tree: Node) -> Candidates:
    spare = host_time.spare_instructions(plan.host)
    return inline(plan, tree, read_twice(plan.state), spare, partial(_repeats_a_call, plan))


def read_twice(state: State) -> list[str]:
    """The costly temporaries that are read in more than one place."""
    reads = Counter(a.array for statement in state.statements.values() for a in statement.accesses if not a.writes)
    written = (statement.accesses[-1].array for statement in state.statements.values() if calls_library(statement))
    return [array for array in written if reads[array] > 1]


def _repeats_a_call(plan: Plan, producer: Statement, evaluations: Evaluations) -> bool:
    if not calls_library(producer):
        return False
    return sum(_times(plan, *evaluation) for evaluation in evaluations) > REPEATS * instances(plan, producer.name)


def _times(plan: Plan, consumer: str, call: Recomputation) -> int:
    """How often a statement computes a value. The compiler hoists it from innermost loops that leave it as it is."""
    place = plan.state.places_of(consumer)[0]
    values = in_loops(plan.state, place)
    moving = {name for at in call.point for name in at.substitute(values).variables}
    loops = list(place.loops)
    while loops and moving.isdisjoint(outer_names(loops[-1:])):
        loops.pop()
    return prod(map(plan.length, loops))
