"""Broadcasting between traced arrays, whose extents may be symbolic."""

from collections.abc import Sequence
from typing import Any

from polysched.analysis import broadcasting
from polysched.errors import BroadcastError
from polysched.frontend.tracing.facts import Facts
from polysched.frontend.tracing.recorder import Shape, axes
from polysched.frontend.tracing.tracers import Tensor
from polysched.model.index import ONE, ZERO, Index, any_of, at_least, equal, select
from polysched.model.sizes import Broadcastable


def shape_of(value: Any) -> Shape:
    return value.extents if isinstance(value, Tensor) else ()


def broadcast(facts: Facts, *shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape and shape != result:
            result = _broadcast_pair(facts, result, shape) if result else shape
    return result


def _is_open(facts: Facts, a: Index, b: Index, shapes: Shape) -> bool:
    """Whether `a` against `b` is left to the call: there is no example, and no iterator makes them vary."""
    return facts.example(a - b) is None and not any(map(facts.varies, shapes))


def _broadcast_pair(facts: Facts, left: Shape, right: Shape) -> Shape:
    pair = [list(left), list(right)]
    unsettled = False
    for axis in range(-min(len(left), len(right)), 0):
        a, b = left[axis], right[axis]
        if a == b or ONE in (a, b):
            continue
        if facts.same(a, b):
            case: int | None = 0
        elif _stretches(facts, b, a):
            case = 1
        elif _stretches(facts, a, b):
            case = 2
        elif _is_open(facts, a, b, left + right):
            pair[0][axis], pair[1][axis] = facts.length(a), facts.length(b)
            unsettled = True
            continue
        else:
            case = facts.choose("broadcasting", equal(a, b), equal(b, 1), equal(a, 1), _both_empty(facts, a, b))
        if case is None:
            raise BroadcastError(facts.shown(left), facts.shown(right), axis)
        is_plainer = b.is_constant or (facts.data_sizes.among(a) and not facts.data_sizes.among(b))
        pair[0][axis] = pair[1][axis] = b if case == 2 or (case == 0 and is_plainer) else a
    shape, sizes = broadcasting.broadcast(tuple(pair[0]), tuple(pair[1]), facts.sizes, frozenset(facts.iterators))
    if unsettled:
        facts.sizes = sizes
    return shape


def _stretches(facts: Facts, short: Index, other: Index) -> bool:
    """Whether `short` comes from data and is at most 1, as that of `x[k:][:1]` is. It must then fit `other`.

    Any other two lengths from data are required to be equal, which keeps their subscripts affine.
    """
    if not facts.depends_on_data(short) or not facts.proves(at_least(1, short)) or facts.proves(at_least(1, other)):
        return False
    return facts.require("broadcasting", any_of(equal(short, 1), at_least(0, other)))


def _both_empty(facts: Facts, a: Index, b: Index) -> Index:
    found = facts.example(a), facts.example(b)
    return equal(facts.length(a) + facts.length(b), 0) if all(n is not None and n <= 0 for n in found) else ZERO


def fit(facts: Facts, shape: Shape, target: Shape) -> None:
    """Require that `shape` broadcasts to `target` itself."""
    if len(shape) > len(target):
        raise BroadcastError(
            facts.shown(shape), ("none",) * (len(shape) - len(target)) + facts.shown(target), -len(shape)
        )
    for axis in range(-len(shape), 0):
        a, b = shape[axis], target[axis]
        if a == ONE or facts.same(a, b) or _stretches(facts, a, b):
            continue
        if _is_open(facts, a, b, shape + target):
            left, right = (tuple(map(facts.length, each)) for each in (shape, target))
            fits = any_of(equal(left[axis], right[axis]), equal(a, 1))
            facts.demand(Broadcastable(fits, f"the assignment at {facts.place}", left, right, axis))
        elif facts.choose("broadcasting", equal(a, b), equal(a, 1), _both_empty(facts, a, b)) is None:
            raise BroadcastError(facts.shown(shape), facts.shown(target), axis)


def aligned(facts: Facts, shape: Shape, result: Shape, point: Sequence[Index] | None = None) -> Shape:
    """The point of an operand of `shape` that `point` of the result reads."""
    point = axes(len(result)) if point is None else point
    skipped = len(result) - len(shape)

    def along(extent: Index, whole: Index, at: Index) -> Index:
        if extent == whole or (extent != ONE and facts.same(extent, whole)):
            return at
        return ZERO if facts.same(extent, ONE) else select(equal(extent, 1), 0, at)

    return tuple(map(along, shape, result[skipped:], point[skipped:]))
