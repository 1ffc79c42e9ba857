"""How an access moves along a loop for most of its way, though it may wrap around or stop at an edge."""

from dataclasses import replace

from polysched.analysis.access_patterns import AccessPattern
from polysched.analysis.progressions import Lane, lane_invariant, progression
from polysched.analysis.spans import outer_names
from polysched.model.index import ONE, TRUE, Atom, Index, index
from polysched.model.state import State
from polysched.model.tree import Loop


def is_guarded(pattern: AccessPattern) -> bool:
    return pattern.access.element is not None and pattern.access.element.guard != TRUE


def unwrapped(pattern: AccessPattern, loop: Loop) -> AccessPattern:
    """`pattern` with the slope that it has between the seams of a roll, or away from the edges of a padding."""
    if pattern.slope is not None or pattern.address is None:
        return pattern
    variable = outer_names([loop])[-1]

    def change(atom: Atom) -> Index | None:
        if isinstance(atom, str) or atom.operator not in ("mod", "select") or variable not in index(atom).variables:
            return None
        if atom.operator == "mod":
            return atom.operands[0]
        return max(atom.operands[1:], key=lambda side: (side.slope(variable) == ONE, variable in side.variables))

    return replace(pattern, slope=pattern.address.rewrite(change).slope(variable))


def moves_whole(state: State, loop: Loop, pattern: AccessPattern, width: int, first: Index | int = 0) -> bool:
    """Whether the access goes in aligned vectors, if the loop is cut into pieces of `width` from `first` on."""
    if pattern.address is None:
        return False
    lane = Lane("@lane", width, True, loop.name)
    ranges = state.sizes.ranges.between(lane.variable, 0, width - 1)
    position = index("@vector") * width + index(lane.variable) + first
    address = ranges.simplify(pattern.address.substitute({outer_names([loop])[-1]: position}))
    if (run := progression(lane_invariant(address, lane, ranges), lane)) is None or abs(run.step) != 1:
        return False
    start = run.first + (run.step < 0) + pattern.array.misalignment // pattern.array.dtype.itemsize
    return ranges.divisor(start) % width == 0
