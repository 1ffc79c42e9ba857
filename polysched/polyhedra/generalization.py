"""Large constants as parameters, for isl's scheduler.

Fixed extents make its integer program a knapsack, whose cuts have ever longer numbers. The budget counts the steps, but
not the time that each then takes.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise

import islpy as isl

from polysched.polyhedra.sets import PARAM, integer, val

# Larger constants are taken for extents. Those within this distance of one another are taken for the same one.
OFFSET = 4


def generalized(relations: Sequence[isl.Map]) -> tuple[list[isl.Map], isl.Set]:
    """Relations with only small constants, and the values of the new parameters at which they hold the given ones."""
    pieces = [piece for relation in relations for piece in relation.remove_divs().get_basic_maps()]
    constants = {abs(integer(bound.get_constant_val())) for piece in pieces for bound in piece.get_constraints()}
    large = sorted(constant for constant in constants if constant > OFFSET)
    # `escape` spells no name like this.
    names = {c: f"x___extent{n}" for n, (below, c) in enumerate(pairwise([0, *large])) if c - below > OFFSET}
    actual = _sizes(names.values(), [f"{name} = {c}" for c, name in names.items()])

    def general(piece: isl.BasicMap) -> Iterator[isl.Constraint]:
        for constraint in piece.get_constraints():
            if abs(constant := integer(constraint.get_constant_val())) > OFFSET:
                extent, sign = max(c for c in names if c <= abs(constant)), 1 if constant > 0 else -1
                position = piece.get_space().find_dim_by_name(PARAM, names[extent])
                constraint = constraint.set_coefficient_val(PARAM, position, val(sign))
                constraint = constraint.set_constant_val(val(constant - sign * extent))
            yield constraint

    rising = [f"{b} >= {a} + {OFFSET}" for a, b in pairwise(["0", *names.values()])]
    plausible = _sizes(names.values(), rising)
    aligned = (piece.align_params(actual.get_space()) for piece in pieces)
    found = (reduce(isl.BasicMap.add_constraint, general(x), isl.BasicMap.universe(x.get_space())) for x in aligned)
    return [isl.Map.from_basic_map(piece).intersect_params(plausible) for piece in found], actual


def _sizes(names: Iterable[str], conditions: list[str]) -> isl.Set:
    return isl.Set(f"[{', '.join(names)}] -> {{ : {' and '.join(['true', *conditions])} }}")


def specialized(node: isl.ScheduleNode, actual: isl.Set) -> isl.ScheduleNode:
    """`node` with the parameters of `actual` put into the bands from there down, which lose their flags."""
    if isl.schedule_node_type(node.get_type()) == isl.schedule_node_type.band:
        node = node.delete().insert_partial_schedule(node.band_get_partial_schedule().gist_params(actual))
    for position in range(node.n_children()):
        node = specialized(node.child(position), actual).parent()
    return node
