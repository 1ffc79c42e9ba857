"""Whether an access can be made in aligned vectors.

Addresses count elements. An array starts `misalignment` bytes past a boundary of `VECTOR_BYTES`, so everything here is
about one number, an element's `offset` from that boundary, and about which divisors of it the ranges prove.

    x: f32[M, 12], which starts 8 bytes past a boundary

    x[i, 4*v]        offset 12*i + 4*v + 2      aligned for 2 elements, and always 2 past a multiple of 4
    x[i, 4*v + 2]    offset 12*i + 4*v + 4      aligned for 4
    x[i, j]          offset 12*i + j + 2        aligned for 1, though it may be for 4
"""

from collections.abc import Iterable
from math import gcd

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.spans import loop_spans, outer_names
from polysched.model.arrays import Array
from polysched.model.index import ONE, Index, index
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.model.tree import Loop


def offset(array: Array, address: Index) -> Index:
    """How many elements past an aligned address the element at `address` lies."""
    return address + array.misalignment // array.dtype.itemsize


def alignment(array: Array, address: Index, ranges: Ranges, width: int, steps: Iterable[Index] = ()) -> int:
    """The widest vector that divides `width`, and is aligned at `address` and any number of `steps` on from there."""
    if array.is_half_aligned:
        return 1
    return gcd(width, ranges.divisor(offset(array, address)), *map(ranges.divisor, steps))


def is_aligned(array: Array, address: Index, ranges: Ranges, width: int, steps: Iterable[Index] = ()) -> bool:
    """Whether a vector of `width` elements is aligned at `address`, and any number of `steps` on from there."""
    return alignment(array, address, ranges, width, steps) == width


def may_be_aligned(array: Array, address: Index, ranges: Ranges, width: int) -> bool:
    """False only if no values of the variables align it, so that a test at run time would be wasted."""
    start = offset(array, address)
    return not array.is_half_aligned and start.constant % gcd(width, ranges.divisor(start - start.constant)) == 0


def vector_start(
    address: Index, variable: str, width: int, ranges: Ranges, first: Index | int = 0, step: int = 1
) -> Index | None:
    """The lowest address of any vector, if `variable` is cut into vectors of `width` from `first` on.

    None unless each lane lies `step` elements past the one before, which is 1 or -1. The result counts the vectors in
    the variable "@vector". Only a vector has to be contiguous: `x[j // 8, j % 8]` is for 4 lanes, whatever its strides.
    """
    address = address.substitute({variable: index("@vector") * width + index("@lane") + first})
    address = ranges.between("@lane", 0, width - 1).simplify(address)
    if address.slope("@lane") != index(step):
        return None
    return address.substitute({"@lane": 0 if step == 1 else width - 1})


def row_start(state: State, loop: Loop, array: str) -> Index | None:
    """The `offset` of what the first iteration of `loop` touches of `array`, if it is contiguous along the loop."""
    (span,), (variable,) = loop_spans(state, loop), outer_names([loop])
    for pattern in access_patterns(state, loop):
        if pattern.array.name == array and pattern.slope == ONE and pattern.address and pattern.address.is_affine:
            return offset(pattern.array, pattern.address.substitute({variable: span.first}))
    return None


def store_offset(state: State, loop: Loop, width: int) -> int | None:
    """What to add to the loop's count so that its widest store is aligned at each multiple of `width`, if anything."""
    contiguous = [pattern for pattern in access_patterns(state, loop) if pattern.is_contiguous]
    stores = [pattern for pattern in contiguous if pattern.access.writes and pattern.array.role != "temporary"]
    if not stores or loop_spans(state, loop)[-1].stride != 1:
        return None
    store = max(stores, key=lambda pattern: pattern.array.dtype.itemsize)
    assert store.address is not None
    start = offset(store.array, store.address.substitute({outer_names([loop])[-1]: 0}))
    if state.sizes.ranges.divisor(start - start.constant) % width:
        return None
    return (start.constant if store.slope == ONE else -start.constant - 1) % width
