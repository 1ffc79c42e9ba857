"""Subscripts that wrap around the grid, however they are written.

Along an axis of `N` cells, each of these is the offset 1 from the cell `j`:

    (j + 1) % N             j + 1 if j + 1 < N else 0             0, in a statement that writes only j = N - 1
"""

import islpy as isl

from polysched.model.affine import to_set
from polysched.model.index import Index, at_least, equal, less, select

# A subscript that lies further than this from its cell is no neighbour.
FURTHEST = 16
# Stands for a size, to guess an offset in the middle of a grid.
_LARGE = 1 << 12


def wrapped(at: Index, extent: Index, below: bool = True, above: bool = True) -> Index:
    """The cell that `at` stands for. It may lie up to one `extent` `below` the grid, or `above` it."""
    inside = select(at_least(at, extent), at - extent, at) if above else at
    return select(less(at, 0), at + extent, inside) if below else inside


def neighbour(at: Index, offset: int, extent: Index) -> Index:
    """The cell at an `offset` from the cell `at`."""
    return wrapped(at + offset, extent, offset < 0, offset > 0)


def wrapped_offset(subscript: Index, at: Index, extent: Index, points: isl.Set, names: list[str]) -> int | None:
    """The offset of the `neighbour` of `at` that `subscript` is at all `points`, whose coordinates are `names`."""
    if not subscript.is_affine or not extent.is_affine:
        return None
    sample = dict.fromkeys(subscript.variables | at.variables | extent.variables, _LARGE)
    if (length := extent.evaluate(sample)) < 1:
        return None
    sample |= dict.fromkeys(names, length // 2)
    offset = ((subscript - at).evaluate(sample) + length // 2) % length - length // 2
    if abs(offset) > FURTHEST:
        return None
    return offset if points.is_subset(to_set(equal(subscript, neighbour(at, offset, extent)), None, names)) else None
