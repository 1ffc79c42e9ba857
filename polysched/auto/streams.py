"""How an access moves along a loop for most of its way, though it may wrap around or stop at an edge."""

from dataclasses import replace

from polysched.codegen.progressions import progression, steadied
from polysched.model.index import ONE, TRUE, Atom, Index, index
from polysched.model.lowered import Lane
from polysched.model.spans import outer_names
from polysched.model.state import State
from polysched.model.tree import Loop
from polysched.passes.widths import Motion


def is_guarded(motion: Motion) -> bool:
    return motion.access.element is not None and motion.access.element.guard != TRUE


def unwrapped(motion: Motion, loop: Loop) -> Motion:
    """`motion` with the slope that it has between the seams of a roll, or away from the edges of a padding."""
    if motion.slope is not None or motion.address is None:
        return motion
    variable = outer_names([loop])[-1]

    def change(atom: Atom) -> Index | None:
        if isinstance(atom, str) or atom.operator not in ("mod", "select") or variable not in index(atom).variables:
            return None
        if atom.operator == "mod":
            return atom.operands[0]
        return max(atom.operands[1:], key=lambda side: (side.slope(variable) == ONE, variable in side.variables))

    return replace(motion, slope=motion.address.rewrite(change).slope(variable))


def moves_whole(state: State, loop: Loop, motion: Motion, width: int, first: Index | int = 0) -> bool:
    """Whether the access goes in aligned vectors, if the loop is cut into pieces of `width` from `first` on."""
    if motion.address is None:
        return False
    lane = Lane("@lane", width, True, loop.name)
    ranges = state.sizes.ranges.between(lane.variable, 0, width - 1)
    position = index("@vector") * width + index(lane.variable) + first
    address = ranges.simplify(motion.address.substitute({outer_names([loop])[-1]: position}))
    if (run := progression(steadied(address, lane, ranges), lane)) is None or abs(run.step) != 1:
        return False
    start = run.first + (run.step < 0) + motion.array.misalignment // motion.array.dtype.itemsize
    return ranges.divisor(start) % width == 0
