"""Rough costs on the host, which only have to put alternatives in order."""

from collections.abc import Iterable
from math import prod

from polysched.auto.nests import extent_of
from polysched.auto.plan import Plan
from polysched.model.dependences import edges, occurs
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, Node, statement_names
from polysched.passes.accumulation import accumulation, accumulators
from polysched.passes.privatize import users
from polysched.passes.widths import Motion, motions
from polysched.polyhedra.sets import differing

# Stands for an extent with no example.
TYPICAL = 1024
# A loop shorter than this fills no vector.
SHORT = 8
# For one iteration: in a vector, in a vector that is then summed, and waiting for the one before.
IN_VECTORS, IN_LANES, WAITING = 1.0, 1.5, 16.0
# For each stream of strided accesses. However many there are, they cost less than waiting.
STRIDED, MOST_STRIDED = 3.0, 4


def length(plan: Plan, loop: Loop) -> int:
    return plan.estimate(extent_of(plan.state, [loop.name]), TYPICAL)


def work(plan: Plan, node: Node) -> int:
    """The accesses in one run of `node`."""
    state = plan.state
    return sum(
        len(state.statements[place.leaf.statement].accesses)
        * prod(length(plan, loop) for loop in place.loops if loop in node.contents.nodes)
        for place in state.places_under(node)
    )


def innermost(node: Node) -> list[Loop]:
    return [loop for loop in node.contents.loops.values() if len(loop.contents.loops) == 1]


def moves(state: State, core: Loop, loop: Loop) -> list[Motion]:
    """How the accesses in `core` move with `loop`, but for temporaries that it has to itself."""
    names = statement_names(core)

    def is_own(motion: Motion) -> bool:
        return motion.array.role == "temporary" and all(p.is_under(core) for p in users(state, motion.array.name))

    return [motion for motion in motions(state, loop) if motion.statement in names and not is_own(motion)]


def strided(found: Iterable[Motion]) -> set[str]:
    return {motion.array.name for motion in found if motion.slope != ZERO and not motion.is_contiguous}


def carried(state: State, core: Loop, loop: Loop) -> set[str]:
    """The storages whose dependences `loop` would carry, if it were the innermost around the statements of `core`."""
    places, found = state.places_under(core), set()
    for edge in edges(state, places):
        inside = edge.within(other for other in places[0].loops if other is not loop)
        if any(occurs(state, pairs) for pairs in differing(inside, edge.values(loop))):
            found.add(edge.dependence.storage)
    return found


def reducible(plan: Plan, loop: Loop) -> set[str]:
    """The accumulators of `loop` whose terms may be added in another order."""
    found = {name: accumulation(plan.state, loop, name) for name in accumulators(plan.state, loop)}
    return {name for name, one in found.items() if not one.readers and (plan.reassociate or not one.operator.rounds)}


def iteration_cost(plan: Plan, core: Loop, loop: Loop) -> float:
    """What the body of `core` would cost with `loop` innermost."""
    state = plan.state
    waits = carried(state, core, loop)
    if waits and not (loop is core and waits <= reducible(plan, core)):
        base = WAITING
    else:
        base = (IN_LANES if waits else IN_VECTORS) * max(1, (4 if waits else 2) * SHORT / length(plan, loop))
    across = (motion for motion in moves(state, core, loop) if strided([motion]))
    lines = {(motion.array.name, motion.address and motion.address.terms) for motion in across}
    return base + STRIDED * min(len(lines), MOST_STRIDED)


def count(plan: Plan, statement: str) -> int:
    return prod(length(plan, loop) for loop in plan.state.places_of(statement)[0].loops)
