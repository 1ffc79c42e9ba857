"""Small operations on isl's sets and maps that islpy lacks or makes easy to get wrong."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import pairwise
from typing import Any, TypeVar

import islpy as isl

from polysched.polyhedra.context import CONTEXT
from polysched.polyhedra.names import unescape

PARAM, IN, OUT, SET = isl.dim_type.param, isl.dim_type.in_, isl.dim_type.out, isl.dim_type.set

_T = TypeVar("_T")
_Member = TypeVar("_Member", isl.Set, isl.Map)


def val(number: int) -> isl.Val:
    """islpy takes only what fits a C long directly."""
    return isl.Val.int_from_si(CONTEXT, number) if abs(number) < 2**31 else isl.Val(str(number))


def integer(value: isl.Val) -> int:
    """islpy never frees a text that isl prints, so only a number past a C long, which reads as 0, is printed."""
    if value.is_int() and ((number := value.get_num_si()) or value.is_zero()):
        return number
    return int(value.to_str())


def finite(value: isl.Val) -> int | None:
    """None for an infinity, and for the NaN that isl gives as the extreme of an empty set."""
    return integer(value) if value.is_int() else None


def dimension_names(space: isl.Space, kind: isl.dim_type) -> list[str | None]:
    return [space.get_dim_name(kind, n) for n in range(space.dim(kind))]


def to_parameters(relation: isl.Map, names: Sequence[str]) -> isl.Set:
    """The image of one point of the domain, whose coordinates become parameters called `names`."""
    assert relation.dim(IN) == len(names)
    for position, name in enumerate(names):
        relation = relation.set_dim_name(IN, position, name)
    return relation.move_dims(PARAM, relation.dim(PARAM), IN, 0, len(names)).range()


def as_relation(points: isl.Set, inputs: int) -> isl.Map:
    """`{ [the first so many coordinates] -> [the others] }`"""
    return isl.Map.from_range(points).move_dims(IN, 0, OUT, 0, inputs)


def axis(points: isl.Set, position: int) -> isl.Set:
    """The values of one coordinate."""
    return points.project_out(SET, position + 1, points.dim(SET) - position - 1).project_out(SET, 0, position)


def between(points: isl.Set, position: int, first: int, last: int) -> isl.Set:
    """The points at which one coordinate is from `first` to `last`."""
    return points.lower_bound_val(SET, position, val(first)).upper_bound_val(SET, position, val(last))


def only(points: isl.Set, values: Sequence[int]) -> isl.Set:
    """The points whose first coordinates are `values`."""
    for position, value in enumerate(values):
        points = points.fix_val(SET, position, val(value))
    return points


def at_sizes(relation: _Member, sizes: Mapping[str, int]) -> _Member:
    """The set or map without parameters that `relation` is at these sizes."""
    names = dimension_names(relation.get_space(), PARAM)
    for position, name in enumerate(names):
        relation = relation.fix_val(PARAM, position, val(sizes[unescape(name or "")]))
    return relation.project_out(PARAM, 0, len(names))


def enumerated(points: isl.Set) -> list[tuple[int, ...]]:
    """The points of a finite set that has no parameters, in order."""
    texts: list[str] = []
    # A point's text is quicker to read than its coordinates, and `str` cannot raise inside isl's callback.
    points.flatten().reset_tuple_id().foreach_point(lambda point: texts.append(str(point)))
    return sorted(tuple(map(int, re.findall(r"(?<![\w'])-?\d+", text))) for text in texts)


def graph(points: isl.Set, functions: Iterable[isl.PwAff]) -> isl.Map:
    """`{ point -> [f(point) for f in functions] }`"""
    return reduce(isl.Map.flat_range_product, map(isl.Map.from_pw_aff, functions), isl.Map.from_domain(points))


def coordinate(space: isl.Space, position: int) -> isl.PwAff:
    """The function that picks one coordinate of the points of `space`."""
    return isl.PwAff.var_on_domain(isl.LocalSpace.from_space(space), SET, position)


def plus(function: isl.PwAff, number: int) -> isl.PwAff:
    constant = isl.Aff.val_on_domain(isl.LocalSpace.from_space(function.get_domain_space()), val(number))
    return function.add(isl.PwAff.from_aff(constant))


def quotient(function: isl.PwAff, divisor: int) -> isl.PwAff:
    return function.scale_down_val(val(divisor)).floor()


def shifted(points: isl.Set, offset: Sequence[int]) -> isl.Set:
    """The points, each moved by `offset`."""
    if not any(offset):
        return points
    return graph(points, (plus(coordinate(points.get_space(), n), by) for n, by in enumerate(offset))).range()


def following(first: isl.Set, second: isl.Set) -> isl.Map:
    """From each of `first` to those of `second` that lie further along the last coordinate, and agree in the rest."""
    last = first.dim(SET) - 1
    pairs = isl.Map.from_domain_and_range(first, second).order_lt(IN, last, OUT, last)
    for n in range(last):
        pairs = pairs.equate(IN, n, OUT, n)
    return pairs


def simplest_on(function: isl.PwAff, points: isl.Set) -> isl.PwAff:
    """A function that equals `function` on `points`, and is defined on no fewer of them: one case, if that will do."""
    inside = function.intersect_domain(points)
    if inside.n_piece() == 1 and points.is_subset(function.domain()):
        return isl.PwAff.from_aff(inside.get_pieces()[0][1])
    return inside.gist(points) if points.is_subset(function.domain()) and inside.n_piece() else function


def constant_bounds(points: isl.Set, position: int = 0) -> tuple[int | None, int | None]:
    """The least and the greatest value of one coordinate, over all values of the parameters."""
    points = without_empty_pieces(points)
    return finite(points.dim_min_val(position)), finite(points.dim_max_val(position))


def without_empty_pieces(points: isl.Set) -> isl.Set:
    """The same set, safe to take extremes of: isl counts an empty first piece as one that reaches zero."""
    if points.n_basic_set() < 2:
        return points
    pieces = points.get_basic_sets()
    full = [isl.Set.from_basic_set(piece) for piece in pieces if not piece.is_empty()]
    return points if len(full) == len(pieces) else reduce(isl.Set.union, full, isl.Set.empty(points.get_space()))


def union(parts: Iterable[_Member]) -> _Member:
    """Sets, or maps, of one space as one."""
    return reduce(lambda a, b: a.union(b), parts).coalesce()


def simplified(points: isl.Set) -> isl.Set:
    """The form in which to keep a set. isl drops redundant constraints in place, whenever a query comes upon them."""
    return points.coalesce().detect_equalities().remove_redundancies()


def one_piece(points: isl.Set) -> isl.Set:
    """A convex set around `points`. As a context, it spares isl from working through cases."""
    return points if points.n_basic_set() == 1 else isl.Set.from_basic_set(points.simple_hull())


def is_unit(relation: isl.Map) -> bool:
    """Whether it has no quotient, no coefficient but 1 and -1, and no equality of more than two coordinates."""
    points = relation.wrap()
    positions = range(points.dim(SET))
    for piece in points.get_basic_sets():
        if piece.dim(isl.dim_type.div):
            return False
        for constraint in piece.get_constraints():
            factors = [abs(integer(constraint.get_coefficient_val(SET, n))) for n in positions]
            if max(factors, default=0) > 1 or (constraint.is_equality() and sum(factors) > 2):
                return False
    return True


def are_tangled(factors: Iterable[int]) -> bool:
    """Whether three or more of the factors are neither 0 nor 1, and are not, like strides, multiples of one another."""
    sizes = sorted(set(map(abs, factors)) - {0, 1})
    return len(sizes) > 2 and any(larger % smaller for smaller, larger in pairwise(sizes))


def is_tangled(points: isl.Set) -> bool:
    """Whether the coefficients of one of its constraints `are_tangled`. isl's numbers then grow without bound."""
    for piece in points.get_basic_sets():
        lifted = piece.lift()  # Its existential variables become coordinates.
        for constraint in lifted.get_constraints():
            if are_tangled(integer(constraint.get_coefficient_val(SET, n)) for n in range(lifted.dim(SET))):
                return True
    return False


def agreeing(pairs: isl.Map, values: Iterable[tuple[isl.PwAff, isl.PwAff]]) -> isl.Map:
    """The pairs whose two points agree in each of `values`: a function of the first point, and one of the second."""
    for first, second in values:
        pairs = pairs.intersect(first.eq_map(second))
    return pairs


def unless_plainly_agreeing(
    pairs: isl.Map, values: Iterable[tuple[isl.PwAff, isl.PwAff]]
) -> Iterator[tuple[isl.PwAff, isl.PwAff]]:
    """`values` without those that are one function of coordinates that the two points of every pair have in common.

    A tile's number is the same at `S[i, j]` and `T[i, j, k]`, which isl would take a search with remainders to find.
    """
    shared = min(pairs.dim(IN), pairs.dim(OUT))

    @cache
    def is_common(position: int) -> bool:
        return position < shared and pairs.is_subset(pairs.equate(IN, position, OUT, position))

    def bare(function: isl.PwAff) -> isl.PwAff | None:
        count = function.dim(IN)
        if not all(is_common(n) for n in range(count) if function.involves_dims(IN, n, 1)):
            return None
        return function.drop_dims(IN, shared, count - shared).reset_tuple_id(IN)

    for first, second in values:
        one, other = bare(first), bare(second)
        if one is None or other is None or not one.plain_is_equal(other):
            yield first, second


def differing(pairs: isl.Map, values: Iterable[tuple[isl.PwAff, isl.PwAff]]) -> Iterator[isl.Map]:
    """Subsets of `pairs` that together hold all those that are not `agreeing`: rising and falling ones alternate."""
    for first, second in values:
        if pairs.plain_is_empty():
            return
        yield pairs.intersect(first.lt_map(second))
        yield pairs.intersect(first.gt_map(second))
        pairs = pairs.intersect(first.eq_map(second))


def maps_of(relations: isl.UnionMap) -> list[isl.Map]:
    return _by_name(relations.get_map_list())


def sets_of(sets: isl.UnionSet) -> list[isl.Set]:
    return _by_name(sets.get_set_list())


def _by_name(listed: Any) -> list[Any]:
    """The members of a union in order of name; isl's own order follows its hash table."""
    members = [listed.get_at(n) for n in range(len(listed))]
    return sorted(members, key=lambda member: str(member.get_space())) if len(members) > 1 else members


def unite(sets: Iterable[isl.Set]) -> isl.UnionSet:
    return balanced([isl.UnionSet.from_set(member) for member in sets] or [isl.UnionSet("{ }")], isl.UnionSet.union)


def unite_maps(maps: Iterable[isl.Map]) -> isl.UnionMap:
    return balanced([isl.UnionMap.from_map(member) for member in maps] or [isl.UnionMap("{ }")], isl.UnionMap.union)


def unite_functions(functions: Iterable[isl.PwAff]) -> isl.UnionPwAff:
    return balanced([isl.UnionPwAff.from_pw_aff(member) for member in functions], isl.UnionPwAff.union_add)


def balanced(items: list[_T], join: Callable[[_T, _T], _T]) -> _T:
    """islpy copies both operands of a union, so joining members one by one takes quadratic time."""
    while len(items) > 1:
        items = [reduce(join, items[n : n + 2]) for n in range(0, len(items), 2)]
    return items[0]


def nearest(points: isl.Set, position: int, wanted: int) -> int:
    """The least value of a coordinate from `wanted` up, or failing that its greatest. The set is not empty."""
    above = points.lower_bound_val(SET, position, val(wanted))
    value = constant_bounds(points, position)[1] if above.is_empty() else constant_bounds(above, position)[0]
    assert value is not None
    return value


def smallest_point(points: isl.Set) -> tuple[dict[str, int], list[int]]:
    """The parameters and coordinates of a point of a set that is not empty, each as close to zero as it can be."""
    names = [name or "" for name in dimension_names(points.get_space(), PARAM)]
    points = points.flatten().move_dims(SET, 0, PARAM, 0, len(names))
    values = []
    for position in range(points.dim(SET)):
        value = nearest(points, position, 0)
        points = points.fix_val(SET, position, val(value))
        values.append(value)
    return dict(zip(names, values, strict=False)), values[len(names) :]
