"""Loop bounds to show. Unlike those of isl's AST, they keep every loop of the tree, and keep it in one piece."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import islpy as isl

from polysched.model.affine import from_function
from polysched.model.index import ZERO, Index, index, maximum, minimum
from polysched.polyhedra.sets import IN, SET, coordinate, integer, union, val

# Each bound on one side of a variable, with the set in which it holds.
_Side = dict[Index, isl.Set]

# Comparing bounds takes quadratic time, so more than this many are all shown.
_COMPARED = 32


@dataclass(frozen=True)
class Bounds:
    """`range(start, stop, step)` holds every value of a loop. Inside it, the loop variables lie in `known`."""

    start: Index
    stop: Index
    step: int
    known: isl.Set

    def __str__(self) -> str:
        shown = [self.start, self.stop, self.step]
        return f"range({', '.join(map(str, shown if self.step > 1 else shown[self.start == ZERO : 2]))})"


def loop_bounds(times: Sequence[isl.Set], names: Sequence[str], outer: isl.Set) -> Bounds | None:
    """The bounds of the last of `names`, or None if it has none.

    `times` are the values of all loops at each leaf under it, and `outer` is what is known of the loops above it.
    """
    depth, known = len(names) - 1, outer.add_dims(SET, 1)
    projected = (points.project_out(SET, depth + 1, points.dim(SET) - depth - 1) for points in times)
    distinct = list({str(points): points for points in projected}.values())
    hulls = (points.remove_divs().coalesce().gist(known) for points in distinct)
    sides = [_sides(piece, names) for hull in hulls for piece in hull.get_basic_sets()]
    if not sides:
        return Bounds(ZERO, ZERO, 1, known)
    if not all(starts and stops for starts, stops in sides):
        return None
    starts, stops = (_widest([side[n] for side in sides], known) for n in (0, 1))
    start = minimum(*(maximum(*side) for side in starts))
    stop = maximum(*(minimum(*side) for side in stops))
    for first, *others in starts, stops:
        for bound, holds in first.items():
            if all(bound in other for other in others):
                known = known.intersect(holds)
    step = 1
    if any(piece.dim(isl.dim_type.div) for points in distinct for piece in points.get_basic_sets()):
        stride = union(distinct).get_stride_info(depth)
        step, offset = integer(stride.get_stride()), isl.PwAff.from_aff(stride.get_offset())
        if step > 1 and offset.as_aff().get_denominator_val().is_one():
            start += (from_function(offset, names) - start) % step
            known = known.intersect(coordinate(known.get_space(), depth).sub(offset).mod_val(val(step)).zero_set())
        else:
            step = 1
    return Bounds(start, stop, step, known)


def _sides(piece: isl.BasicSet, names: Sequence[str]) -> tuple[_Side, _Side]:
    """What the last of `names` is at least, and what it is less than."""
    starts: _Side = {}
    stops: _Side = {}
    for constraint in piece.remove_divs().get_constraints():
        slack = constraint.get_aff()
        for side in [slack, slack.neg()] if constraint.is_equality() else [slack]:
            if factor := integer(side.get_coefficient_val(IN, len(names) - 1)):
                rest = from_function(isl.PwAff.from_aff(side), names) - index(names[-1]) * factor
                holds = isl.PwAff.from_aff(side).nonneg_set()
                if factor > 0:
                    starts[(factor - 1 - rest) // factor] = holds
                else:
                    stops[rest // -factor + 1] = holds
    return starts, stops


def _widest(sides: list[_Side], known: isl.Set) -> list[_Side]:
    """Of the same side of several pieces, those that no other one reaches beyond."""
    distinct = list({frozenset(side): side for side in sides}.values())
    if not 1 < len(distinct) <= _COMPARED:
        return distinct
    kept: list[tuple[_Side, isl.Set]] = []
    for side in distinct:
        region = reduce(isl.Set.intersect, side.values(), known)
        if not any(region.is_subset(other) for _, other in kept):
            kept = [*(pair for pair in kept if not pair[1].is_subset(region)), (side, region)]
    return [side for side, _ in kept]
