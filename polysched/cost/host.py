"""What loops cost on the host, counted in accesses, and what an iteration costs by the loop that is innermost."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.dependences import carried, edges
from polysched.analysis.liveness import users
from polysched.analysis.regrouping import reducible
from polysched.analysis.spans import in_loops, outer_names
from polysched.cost.operations import operations
from polysched.cost.workload import Workload
from polysched.model.expressions import Element, substitute, variables_of
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.model.tree import Loop, Node

# A loop shorter than this fills no vector.
SHORT = 8
# For one iteration: in a vector, in a vector that is then summed, and waiting for the one before.
IN_VECTORS, IN_LANES, WAITING = 1.0, 1.5, 16.0
# For each stream of strided accesses. However many there are, they cost less than waiting.
STRIDED, MOST_STRIDED = 3.0, 4
# For one whose stride is at most `NEAR` elements.
SHUFFLED, NEAR = 0.5, 4


def is_slow(statement: Statement) -> bool:
    """Whether it takes a root, or calls the mathematical library."""
    return operations((statement.body,)).library > 0


def work(workload: Workload, node: Node) -> int:
    """The accesses in one run of `node`."""
    total = 0
    for place in workload.state.places_under(node):
        instances = prod(workload.length(loop) for loop in place.loops if loop in node.contents.nodes)
        total += instances * len(workload.state.statements[place.leaf.statement].accesses)
    return total


def patterns(state: State, inner: Loop, loop: Loop) -> list[AccessPattern]:
    """How the accesses in `inner` move with `loop`, but for temporaries that it has to itself."""
    found = []
    for pattern in access_patterns(state, loop):
        array = pattern.array
        is_own = array.role == "temporary" and all(place.is_under(inner) for place in users(state, array.name))
        if pattern.place.is_under(inner) and not is_own:
            found.append(pattern if pattern.address else _gathered(state, loop, pattern))
    return found


def _gathered(state: State, loop: Loop, pattern: AccessPattern) -> AccessPattern:
    """A subscript that comes from data, and stays the same along `loop`, does not change how the access moves."""
    if pattern.access.element is None:
        return pattern
    element = substitute(pattern.access.element, in_loops(state, pattern.place))
    assert isinstance(element, Element)
    variable = outer_names([loop])[-1]
    if any(variable in variables_of(subscript) for subscript in element.children):
        return pattern
    address = pattern.array.address(element.static_subscripts)
    return replace(pattern, address=address, slope=address.slope(variable))


def is_strided(pattern: AccessPattern) -> bool:
    """Whether it moves too far to be loaded in vectors and shuffled."""
    return not (pattern.slope and pattern.slope.is_constant and abs(pattern.slope.constant) <= NEAR)


def strided(found: Iterable[AccessPattern]) -> set[str]:
    return {pattern.array.name for pattern in found if is_strided(pattern)}


def carried_innermost(state: State, inner: Loop, loop: Loop) -> set[str]:
    """The storages whose dependences `loop` would carry, if it were the innermost around the statements of `inner`."""
    places = state.places_under(inner)
    others = [other for other in (*places[0].loops_above(inner), inner) if other is not loop]
    return {edge.dependence.storage for edge in carried(state, [loop], edges(state, places), within=others)}


def iteration_cost(workload: Workload, inner: Loop, loop: Loop) -> float:
    """What the body of `inner` would cost with `loop` innermost."""
    state = workload.state
    waits = carried_innermost(state, inner, loop)
    if not waits:
        base = IN_VECTORS * max(1, 2 * SHORT / workload.length(loop))
    elif loop is inner and waits <= reducible(state, inner):
        base = IN_LANES * max(1, 4 * SHORT / workload.length(loop))
    else:
        base = WAITING
    streams = {}
    for pattern in patterns(state, inner, loop):
        if pattern.slope != ZERO and not pattern.is_contiguous:
            stream = pattern.array.name, pattern.address and pattern.address.terms
            streams[stream] = STRIDED if is_strided(pattern) else SHUFFLED
    return base + min(sum(streams.values()), MOST_STRIDED * STRIDED)
