"""Large constants as parameters, for isl's scheduler.

Fixed extents make its integer program a knapsack, whose cuts have ever longer numbers. The budget counts the steps, but
not the time that each then takes.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise

import islpy as isl

from polysched.polyhedra.sets import PARAM, integer, val

# Larger constants are taken for extents. Those within this distance of one another are taken for the same one.
OFFSET = 4


def generalized(relations: Sequence[isl.Map]) -> tuple[list[isl.Map], isl.Set]:
    """Relations with only small constants, and the values of the new parameters at which they hold the given ones."""
    pieces = [piece for relation in relations for piece in relation.remove_divs().get_basic_maps()]
    faces = [piece.get_constraints() for piece in pieces]
    large = sorted({c for some in faces for face in some if (c := abs(integer(face.get_constant_val()))) > OFFSET})
    # `escape` spells no name like this.
    names = {c: f"x___extent{n}" for n, (below, c) in enumerate(pairwise([0, *large])) if c - below > OFFSET}
    declared = f"[{', '.join(names.values())}] -> "
    actual = isl.Set(f"{declared}{{ : {' and '.join(['true', *(f'{name} = {c}' for c, name in names.items())])} }}")

    def general(piece: isl.BasicMap) -> Iterator[isl.Constraint]:
        for face in piece.get_constraints():
            if abs(constant := integer(face.get_constant_val())) > OFFSET:
                extent, sign = max(c for c in names if c <= abs(constant)), 1 if constant > 0 else -1
                position = piece.get_space().find_dim_by_name(PARAM, names[extent])
                face = face.set_coefficient_val(PARAM, position, val(sign))
                face = face.set_constant_val(val(constant - sign * extent))
            yield face

    rising = [f"{b} >= {a} + {OFFSET}" for a, b in pairwise(["0", *names.values()])]
    plausible = isl.Set(f"{declared}{{ : {' and '.join(['true', *rising])} }}")
    aligned = (piece.align_params(actual.get_space()) for piece in pieces)
    found = (reduce(isl.BasicMap.add_constraint, general(x), isl.BasicMap.universe(x.get_space())) for x in aligned)
    return [isl.Map.from_basic_map(piece).intersect_params(plausible) for piece in found], actual


def specialized(node: isl.ScheduleNode, actual: isl.Set) -> isl.ScheduleNode:
    """`node` with the parameters of `actual` put into the bands from there down, which lose their flags."""
    if isl.schedule_node_type(node.get_type()) == isl.schedule_node_type.band:
        node = node.delete().insert_partial_schedule(node.band_get_partial_schedule().gist_params(actual))
    for position in range(node.n_children()):
        node = specialized(node.child(position), actual).parent()
    return node
