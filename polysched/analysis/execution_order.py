"""The order in which some statements run, as a tree for isl's analyses.

isl's dataflow analysis must be given the tree. From a map it works out which statement comes first by looking for
constant coordinates, and so misses a later write once a statement lies in two places.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby, pairwise

import islpy as isl

from polysched.model.state import State, memoized
from polysched.model.tree import Loop, Place, shared_loops, shared_memo
from polysched.polyhedra.sets import is_tangled, is_unit, unite, unite_functions


@dataclass(frozen=True, eq=False)
class Order:
    """A tree of nothing but bands and sequences. If it `is_unit`, no loop is skewed, strided, tiled or scaled.

    It `is_tangled` if the instances of a leaf are. `trusted` has the verdict on each search that was checked,
    and `flows` its answer. `unchecked` has each answer of isl's that went into those.
    """

    tree: isl.Schedule
    is_unit: bool
    is_tangled: bool
    trusted: dict[Hashable, bool] = field(default_factory=dict)
    flows: dict[Hashable, isl.UnionFlow] = field(default_factory=dict)
    unchecked: dict[Hashable, isl.UnionFlow] = field(default_factory=dict)


def order_tree(state: State, names: Iterable[str]) -> Order:
    """The order of the named statements alone. States in which they run alike share one."""
    places = [place for name in names for place in state.places_of(name)]
    places.sort(key=lambda place: [position for _, position in place.path])
    nesting = tuple(len(shared_loops(*neighbours)) for neighbours in pairwise(places))
    memo = shared_memo(places) if places else {}
    if (key := (Order, nesting)) not in memo:
        memo[key] = _order(state, places)
    order: Order = memo[key]
    return order


def _order(state: State, places: Sequence[Place]) -> Order:
    root = isl.Schedule.from_domain(_instances(places)).get_root()
    is_plain = all(_is_unit(state, place) for place in places)
    is_hard = not is_plain and any(is_tangled(place.leaf.instances) for place in places)
    return Order(_grown(root.child(0), places, 0).get_schedule(), is_plain, is_hard)


@memoized
def _is_unit(state: State, place: Place) -> bool:
    return is_unit(place.times(place.loops))


def _instances(places: Sequence[Place]) -> isl.UnionSet:
    return unite(place.leaf.instances for place in places)


def _grown(leaf: isl.ScheduleNode, places: Sequence[Place], depth: int) -> isl.ScheduleNode:
    """`leaf` replaced by the subtree of `places`, which are in order and share their first `depth` ancestors."""
    if not places or depth == len(places[0].path):
        return leaf
    node = places[0].path[depth][0]
    if isinstance(node, Loop):
        band = leaf.insert_partial_schedule(_members(node, places))
        return _grown(band.child(0), places, depth + 1).parent()
    branches = [list(branch) for _, branch in groupby(places, lambda place: place.path[depth][1])]
    if len(branches) == 1:
        return _grown(leaf, places, depth + 1)
    filters = isl.UnionSetList.alloc(leaf.get_ctx(), len(branches))
    for branch in branches:
        filters = filters.add(_instances(branch))
    sequence = leaf.insert_sequence(filters)
    for position, branch in enumerate(branches):
        sequence = _grown(sequence.child(position).child(0), branch, depth + 1).parent().parent()
    return sequence


def _members(loop: Loop, places: Sequence[Place]) -> isl.MultiUnionPwAff:
    """The dimensions of `loop`. Where a statement has one leaf, they go without the cases that serve its others."""
    values: dict[str, list[isl.PwAff]] = {}
    for place in places:
        name = place.leaf.statement
        values[name] = [dim[name] for dim in loop.dims] if name in values else place.values([loop])
    members = map(unite_functions, zip(*values.values(), strict=True))
    return reduce(isl.MultiUnionPwAff.flat_range_product, map(isl.MultiUnionPwAff.from_union_pw_aff, members))
