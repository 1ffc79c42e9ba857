"""How the accesses under a loop move with it, and the vector width that follows."""

from dataclasses import dataclass

from polysched.analysis.spans import in_loops, loop_spans, outer_names
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.index import ONE, ZERO, Index
from polysched.model.state import State, memoized
from polysched.model.statements import Access
from polysched.model.tree import Loop, Place

# A narrower access than this is no gain over single elements.
LEAST_BYTES = 4


@dataclass(frozen=True)
class AccessPattern:
    """From one iteration to the next, the access's `address` rises by `slope`. None stands for "it depends"."""

    place: Place
    access: Access
    array: Array
    address: Index | None
    slope: Index | None

    @property
    def statement(self) -> str:
        return self.place.leaf.statement

    @property
    def is_contiguous(self) -> bool:
        return self.slope in (ONE, -ONE)


@memoized
def access_patterns(state: State, loop: Loop) -> list[AccessPattern]:
    """Each access under `loop`, with its address in terms of the loops' `outer_names`."""
    variable = outer_names([loop])[-1]
    span = loop_spans(state, loop)[-1]
    ranges = state.sizes.ranges
    if span.extent.is_constant and span.first.is_constant and span.extent.constant > 1:
        ranges = ranges.between(variable, span.first, span.first + (span.extent - 1) * span.stride)
    patterns = []
    for place in state.places_under(loop):
        statement, iterators = state.statements[place.leaf.statement], in_loops(state, place)
        for access in statement.accesses:
            array, address, slope = state.arrays[access.array], None, None
            if access.element and not access.element.children:
                address = ranges.simplify(array.address(access.element.indices).substitute(iterators))
                if (slope := address.slope(variable)) is not None:
                    slope *= span.stride
            patterns.append(AccessPattern(place, access, array, address, slope))
    return patterns


def full_width(state: State, loop: Loop) -> tuple[int, int]:
    """The lanes that fill a vector of the widest operand that is contiguous along `loop`, and that operand's size."""
    found = [pattern for pattern in access_patterns(state, loop) if pattern.slope != ZERO]
    moving = [pattern for pattern in found if pattern.is_contiguous and pattern.array.role != "temporary"] or found
    itemsize = max((pattern.array.dtype.itemsize for pattern in moving), default=LEAST_BYTES)
    return max(VECTOR_BYTES // itemsize, 1), itemsize


def fitting_width(state: State, loop: Loop) -> tuple[Loop, int]:
    """The widest vector that `loop` fills. If it is too short for any, the loop around it, with the full width."""
    width, itemsize = full_width(state, loop)
    extent = loop_spans(state, loop)[-1].extent
    if not extent.is_constant or extent.constant >= width:
        return loop, width
    narrower = 1 << max(extent.constant.bit_length() - 1, 0)
    above = state.places_under(loop)[0].loops_above(loop)
    if (narrower > 1 and narrower * itemsize >= LEAST_BYTES) or not above:
        return loop, narrower
    if extent == ONE:
        width = full_width(state, above[-1])[0]
    return above[-1], width
