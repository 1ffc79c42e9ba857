"""Rough costs on the host, which only have to put alternatives in order."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.accumulation import accumulation, accumulators
from polysched.analysis.dependences import edges, occurs
from polysched.analysis.liveness import users
from polysched.analysis.spans import in_loops, outer_names
from polysched.auto.cpu.nesting import deepest, is_flat
from polysched.auto.nests import extent_of
from polysched.auto.plan import Plan
from polysched.model.expressions import Apply, Constant, Element, postorder, substitute, variables_of
from polysched.model.index import ZERO, Index
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Loop, Node
from polysched.polyhedra.sets import differing

# Stands for an extent with no example.
TYPICAL = 1024
# A loop shorter than this fills no vector.
SHORT = 8
# For one iteration: in a vector, in a vector that is then summed, and waiting for the one before.
IN_VECTORS, IN_LANES, WAITING = 1.0, 1.5, 16.0
# For each stream of strided accesses. However many there are, they cost less than waiting.
STRIDED, MOST_STRIDED = 3.0, 4
# For one whose stride is at most `NEAR` elements.
SHUFFLED, NEAR = 0.5, 4

_SLOW = frozenset({
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cbrt", "cos", "cosh", "erf", "erfc",
    "exp", "exp2", "expm1", "float_power", "hypot", "log", "log10", "log1p", "log2", "logaddexp", "logaddexp2", "power",
    "sin", "sinh", "sqrt", "tan", "tanh",
})  # fmt: skip


def is_slow(statement: Statement) -> bool:
    """Whether it takes a root, or calls the mathematical library."""
    nodes = postorder([statement.body.value] if isinstance(statement.body, Assign) else [])
    return any(isinstance(node, Apply) and node.operation in _SLOW and not _is_product(node) for node in nodes)


def _is_product(node: Apply) -> bool:
    exponent = node.operands[-1]
    return node.operation == "power" and isinstance(exponent, Constant) and float(exponent.value).is_integer()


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
    return [loop for loop in node.contents.loops.values() if is_flat(loop)]


def moves(state: State, core: Loop, loop: Loop) -> list[AccessPattern]:
    """How the accesses in `core` move with `loop`, but for temporaries that it has to itself."""

    def is_own(pattern: AccessPattern) -> bool:
        return pattern.array.role == "temporary" and all(p.is_under(core) for p in users(state, pattern.array.name))

    found = (
        pattern for pattern in access_patterns(state, loop) if pattern.place.is_under(core) and not is_own(pattern)
    )
    return [pattern if pattern.address else _gathered(state, loop, pattern) for pattern in found]


def _gathered(state: State, loop: Loop, pattern: AccessPattern) -> AccessPattern:
    """A subscript that comes from data, and stays the same along `loop`, does not change how the access moves."""
    if pattern.access.element is None:
        return pattern
    element = substitute(pattern.access.element, in_loops(pattern.place, state))
    assert isinstance(element, Element)
    variable = outer_names([loop])[-1]
    if any(variable in variables_of(subscript) for subscript in element.children):
        return pattern
    address = pattern.array.address([s if isinstance(s, Index) else ZERO for s in element.subscripts])
    return replace(pattern, address=address, slope=address.slope(variable))


def strided(found: Iterable[AccessPattern]) -> set[str]:
    """The arrays that move too far to be loaded in vectors and shuffled."""
    return {m.array.name for m in found if not (m.slope and m.slope.is_constant and abs(m.slope.constant) <= NEAR)}


def carried(state: State, core: Loop, loop: Loop) -> set[str]:
    """The storages whose dependences `loop` would carry, if it were the innermost around the statements of `core`."""
    places, found = state.places_under(core), set()
    for edge in edges(state, places):
        inside = edge.within(other for other in (*places[0].loops_above(core), core) if other is not loop)
        if any(occurs(state, pairs) for pairs in differing(inside, edge.values(loop))):
            found.add(edge.dependence.storage)
    return found


def divisible(plan: Plan, loop: Loop) -> set[str]:
    """The accumulators of `loop` whose terms may be folded in chunks."""
    found = {name: accumulation(plan.state, loop, name) for name in accumulators(plan.state, loop)}
    return {name for name, one in found.items() if not one.readers and (plan.reassociate or not one.operator.rounds)}


def reducible(plan: Plan, loop: Loop) -> set[str]:
    """Those whose terms may be folded in any order."""
    return {name for name in divisible(plan, loop) if not accumulation(plan.state, loop, name).keeps_order}


def iteration_cost(plan: Plan, core: Loop, loop: Loop) -> float:
    """What the body of `core` would cost with `loop` innermost."""
    state = plan.state
    waits = carried(state, core, loop)
    if waits and not (loop is core and waits <= reducible(plan, core)):
        base = WAITING
    else:
        base = (IN_LANES if waits else IN_VECTORS) * max(1, (4 if waits else 2) * SHORT / length(plan, loop))
    streams = {
        (pattern.array.name, pattern.address and pattern.address.terms): STRIDED if strided([pattern]) else SHUFFLED
        for pattern in moves(state, core, loop)
        if pattern.slope != ZERO and not pattern.is_contiguous
    }
    return base + min(sum(streams.values()), MOST_STRIDED * STRIDED)


def count(plan: Plan, statement: str) -> int:
    return prod(length(plan, loop) for loop in deepest(plan.state, statement).loops)
