"""The evenly spaced run of integers that covers a loop's values, or one axis of a footprint."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import islpy as isl

from polysched.model.affine import from_function, from_points, size_names, to_function, to_sizes
from polysched.model.index import ONE, ZERO, Index, at_least, index
from polysched.model.state import State, memoized
from polysched.model.tree import Loop, Place, shared_memo
from polysched.polyhedra import sets
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import PARAM, SET


@dataclass(frozen=True)
class Span:
    """`first`, `first + stride`, ... : `extent` values in all. Where there is no value, the fields mean nothing."""

    first: Index
    stride: int
    extent: Index

    def position(self, value: Index) -> Index:
        return (value - self.first) // self.stride


def constant_span(values: isl.Set) -> Span | None:
    """The shortest span of constant extent around a set of one dimension. Its start may depend on any parameter."""
    if values.is_empty():
        return Span(ZERO, 1, ZERO)
    offset, stride, steps = _without_stride(values)
    low, high = sets.constant_bounds(steps)
    best: tuple[int, isl.Aff | int] | None = None if low is None or high is None else (high - low + 1, low)
    if steps.dim(PARAM):
        for start in _lower_bounds(steps):
            distance = isl.Aff.var_on_domain(start.get_domain_local_space(), SET, 0).sub(start)
            widest = sets.finite(steps.max_val(distance))
            if widest is not None and (best is None or widest + 1 < best[0]):
                best = widest + 1, start
    if best is None:
        return None
    extent, lowest = best
    first = index(lowest) if isinstance(lowest, int) else from_function(isl.PwAff.from_aff(lowest), ["@"])
    return Span(offset + first * stride, stride, index(extent))


def _lower_bounds(values: isl.Set) -> list[isl.Aff]:
    """Functions of the parameters that no value lies below."""
    return [
        constraint.get_bound(SET, 0).ceil()
        for constraint in values.compute_divs().remove_divs().simple_hull().get_constraints()
        if constraint.involves_dims(SET, 0, 1) and (constraint.is_equality() or constraint.is_lower_bound(SET, 0))
    ]


def span(values: isl.Set, sizes: Collection[str]) -> Span:
    """A span of constant extent if there is one, else the tightest whose extent depends on `sizes` alone."""
    return constant_span(values) or fixed_span(values, sizes)


def fixed_span(values: isl.Set, sizes: Collection[str]) -> Span:
    """The tightest span that depends on no parameter but `sizes`."""
    values = keeping(values, sizes)
    if values.is_empty():
        return Span(ZERO, 1, ZERO)
    offset, stride, steps = _without_stride(values)
    # The hull's bounds have fewer cases than the set's own.
    steps = isl.Set.from_basic_set(hull) if (hull := steps.remove_divs().simple_hull()).is_bounded() else steps
    first, last = (from_function(end.coalesce()) for end in (steps.dim_min(0), steps.dim_max(0)))
    return Span(offset + first * stride, stride, last - first + ONE)


def _without_stride(values: isl.Set) -> tuple[Index, int, isl.Set]:
    """`offset`, `stride`, and the set of `n` for which `offset + stride*n` is a value."""
    info = isl.Map.from_range(values).get_range_stride_info(0)
    stride = sets.integer(info.get_stride())
    if stride == 1:
        return ZERO, 1, values
    offset = from_function(isl.PwAff.from_aff(info.get_offset()))
    return offset, stride, steps_from(values, offset, stride)


def steps_from(values: isl.Set, first: Index, stride: int = 1) -> isl.Set:
    """`(value - first) // stride` for each of `values`."""
    return values.apply(isl.Map.from_pw_aff(to_function((index("@") - first) // stride, None, ["@"])))


def keeping(points: isl.Set, names: Collection[str]) -> isl.Set:
    """`points` for any value of the parameters other than `names`."""
    return without(points, [name for name in size_names(points.get_space()) if name not in names])


def without(points: isl.Set, names: Iterable[str]) -> isl.Set:
    """`points` for any value of the parameters called `names`."""
    for name in names:
        if (position := points.find_dim_by_name(PARAM, escape(name))) >= 0:
            points = points.project_out(PARAM, position, 1)
    return points


def outer_names(loops: Iterable[Loop]) -> list[str]:
    """A variable for each dimension of `loops`. No size or iterator has such a name."""
    return [f"@{loop.name}@{n}" for loop in loops for n in range(len(loop.dims))]


def values_at(place: Place, outer: Sequence[Loop], value: isl.PwAff) -> isl.Set:
    """The values that a function takes on a leaf, with the `outer_names` of the `outer` loops as parameters."""
    names = [escape(name) for name in outer_names(outer)]
    points = sets.graph(place.leaf.instances, [*place.values(outer), value]).range()
    return sets.to_parameters(sets.as_relation(points, len(names)), names)


def loop_values(state: State, loop: Loop, dim: int = 0) -> isl.Set:
    """The values of one dimension of a loop, with the `outer_names` of the loops around it as parameters."""
    places = state.places_under(loop)
    outer = places[0].loops_above(loop)
    return sets.union(values_at(place, outer, loop.dims[dim][place.leaf.statement]) for place in places)


@memoized
def loop_spans(state: State, loop: Loop) -> list[Span]:
    """A span for each dimension of `loop`, with an extent that depends on the sizes alone."""
    return spans_by(_shortest, state, loop, state.sizes.names)


def spans_by(
    find: Callable[[isl.Set, Collection[str]], Span], state: State, loop: Loop, free: Sequence[str]
) -> list[Span]:
    """What `find` makes of each dimension of `loop` and the `free` variables. Later states reuse the answer."""
    memo, key = shared_memo(state.places_under(loop)), (find, loop.name, *free)
    if key not in memo:
        memo[key] = tuple(find(loop_values(state, loop, dim), free) for dim in range(len(loop.dims)))
    return list(memo[key])


def _shortest(values: isl.Set, sizes: Collection[str]) -> Span:
    """`span`, or one that moves with the loops around, as a skewed loop does, if that is shorter."""
    best = span(values, sizes)
    if best.extent.is_constant:
        return best
    for start in _lower_bounds(values):
        first = from_function(isl.PwAff.from_aff(start), ["@"])
        if not first.variables.issubset(sizes):
            moved = fixed_span(steps_from(values, first), sizes)
            if _is_shorter(moved, best, values.params()):
                best = Span(first + moved.first, moved.stride, moved.extent)
    return best


def _is_shorter(a: Span, b: Span, where: isl.Set) -> bool:
    """Whether `a` is never longer than `b`, and at some sizes shorter."""
    difference = b.extent - a.extent
    return where.is_subset(to_sizes(at_least(difference, 0))) and not where.is_subset(to_sizes(at_least(0, difference)))


def at_place(value: Index, place: Place, state: State) -> isl.PwAff:
    """An expression of the sizes and the `outer_names` of a leaf's loops, as a function of its instances."""
    known = dict(zip(outer_names(place.loops), place.values(place.loops), strict=True))
    used = sorted(value.variables & known.keys())
    if not used:
        return state.statements[place.leaf.statement].function(value)
    inner = reduce(isl.MultiPwAff.flat_range_product, (isl.MultiPwAff.from_pw_aff(known[name]) for name in used))
    return to_function(value, None, used).pullback_multi_pw_aff(inner)


def in_variables(place: Place, variables: Mapping[str, isl.PwAff], state: State) -> tuple[isl.Set, dict[str, Index]]:
    """A leaf in other coordinates: the values that `variables` take, and each iterator as an expression of them."""
    instance_at = sets.graph(place.leaf.instances, variables.values()).reverse()
    points = sets.to_parameters(instance_at, list(map(escape, variables)))
    iterators = state.statements[place.leaf.statement].iterators
    where = points.params().coalesce()
    if (key := (in_variables, str(points))) not in place.memo:
        place.memo[key] = from_points(points)
    return where, dict(zip(iterators, place.memo[key], strict=True))


@memoized
def in_loops(state: State, place: Place) -> dict[str, Index]:
    """Each iterator of a leaf as an expression of the `outer_names` of its loops."""
    values = dict(zip(outer_names(place.loops), place.values(place.loops), strict=True))
    return in_variables(place, values, state)[1]


def positions(state: State, place: Place, loop: Loop, spans: list[Span]) -> list[isl.PwAff]:
    """Each dimension of `loop` at a leaf, counted from 0 along its span."""
    return [
        sets.quotient(value.sub(at_place(span.first, place, state)), span.stride)
        for value, span in zip(place.values([loop]), spans, strict=True)
    ]


def position(state: State, place: Place, loop: Loop, spans: list[Span]) -> isl.PwAff:
    """The dimensions as one number. All spans but the first have a constant extent."""
    number, *dims = positions(state, place, loop, spans)
    for dim, span in zip(dims, spans[1:], strict=True):
        number = number.scale_val(sets.val(span.extent.constant)).add(dim)
    return number


def is_longer(state: State, loops: Iterable[Loop], most: int) -> bool:
    """Whether nested `loops` may have over `most` iterations, for some sizes."""
    extents = (span.extent for loop in loops for span in loop_spans(state, loop))
    return prod(state.sizes.ranges.interval(extent)[1] for extent in extents) > most
