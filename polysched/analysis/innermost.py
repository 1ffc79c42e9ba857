"""What the statements of an innermost loop would see, if another loop around them took its place."""

from dataclasses import replace

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.dependences import carried, edges
from polysched.analysis.liveness import users
from polysched.analysis.spans import in_loops, outer_names
from polysched.model.expressions import Element, substitute, variables_of
from polysched.model.state import State
from polysched.model.tree import Loop


def patterns_along(state: State, inner: Loop, loop: Loop) -> list[AccessPattern]:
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


def carried_innermost(state: State, inner: Loop, loop: Loop) -> set[str]:
    """The storages whose dependences `loop` would carry, if it were the innermost around the statements of `inner`."""
    places = state.places_under(inner)
    others = [other for other in (*places[0].loops_above(inner), inner) if other is not loop]
    return {edge.dependence.storage for edge in carried(state, [loop], edges(state, places), within=others)}
