"""Read a factor as parts of arrays with zeros around them, which copies can fetch with no arithmetic.

np.pad(x, 1)[k]             one piece     x[k - 1], guarded by 1 <= k <= N
np.concatenate([a, b])[k]   two pieces    a[k] in the region k < N, and b[k - N] in the region k >= N
"""

from dataclasses import replace
from typing import NamedTuple

from polysched.model.expressions import Constant, Element, Expression, choice_by_index
from polysched.model.index import TRUE, Index, all_of, negation

# Each piece is a copy of its own in the kernel's inner loop.
MOST_PIECES = 4


class Piece(NamedTuple):
    """In `region`, which is affine, the factor is `element`: zero where its guard fails."""

    region: Index
    element: Element


def pieces_of(factor: Expression) -> list[Piece]:
    """Pieces whose regions cover every index once. None exist if the factor computes, or data picks an element."""
    if isinstance(factor, Element):
        return [] if factor.children else [Piece(TRUE, factor)]
    if (choice := choice_by_index(factor)) is None:
        return []
    sides = [(choice.condition, choice.then), (negation(choice.condition), choice.otherwise)]
    sides = [(condition, value) for condition, value in sides if not _is_zero(value)]
    found = []
    for condition, value in sides:
        if not (inner := pieces_of(value)):
            return []
        for region, element in inner:
            if len(sides) == 1:
                found.append(Piece(region, replace(element, guard=all_of(condition, element.guard))))
            else:
                found.append(Piece(all_of(condition, region), element))
    return found if len(found) <= MOST_PIECES and all(piece.region.is_affine for piece in found) else []


def _is_zero(value: Expression) -> bool:
    """-0.0 is not: a copy fills with zero bits."""
    return isinstance(value, Constant) and not any(value.bits)
