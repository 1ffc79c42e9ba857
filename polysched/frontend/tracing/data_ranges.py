"""Ranges and slices whose limits or steps are not affine. Each has a count that is a data size."""

import operator
from typing import Any

from polysched.errors import ArgumentError
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.from_data import MOST_BY_TYPE, data_size, integer, upper_bound, without_data
from polysched.frontend.tracing.int_bounds import LONGEST
from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Size, Tensor, as_index
from polysched.frontend.tracing.value_numbers import numbered
from polysched.model.dtypes import INT64, UINT64
from polysched.model.expressions import Apply, Constant, Element, Expression, IndexValue, apply, constant, test, where
from polysched.model.index import ONE, ZERO, Index, at_least, equal, index, less, maximum, negation

_NOUGHT = constant(0, INT64)


def step_of(recorder: Recorder, step: Any, use: str) -> Index:
    """The step of a range or a slice. One that sizes decide is made a constant, if there is an example."""
    facts, step = recorder.facts, without_data(step)
    found = as_index(step) if isinstance(step, Size | Tensor) else index(operator.index(step))
    if not facts.varies(found):
        facts.specialise(found, f"the step of {use}")
    if not facts.require(f"the step of {use}", negation(equal(found, 0))):
        raise ArgumentError(f"{use} has a step of zero, at {facts.place}")
    return found


def goes_up(recorder: Recorder, step: Index) -> bool | None:
    """Whether a step is positive, if that is known."""
    return True if recorder.facts.proves(at_least(step, 0)) else False if recorder.facts.proves(less(step, 1)) else None


def range_count(recorder: Recorder, start: Any, stop: Any, step: Index) -> Index:
    """`len(range(start, stop, step))` as a data size, or `LONGEST` if that is less. No loop gets so far."""
    if (is_rising := goes_up(recorder, step)) is not None:
        count, most = _count(recorder, start, stop, step) if is_rising else _count(recorder, stop, start, -step)
        return data_size(recorder, count, ZERO, most, "count")
    (up, most_up), (down, most_down) = _count(recorder, start, stop, step), _count(recorder, stop, start, -step)
    count = where(test("greater", IndexValue(INT64, step), _NOUGHT), up, down)
    return data_size(recorder, count, ZERO, most_up and most_down and maximum(most_up, most_down), "count")


def _count(recorder: Recorder, first: Any, last: Any, stride: Index) -> tuple[Expression, Index | None]:
    """The count of a range that goes up, and its bound."""
    low, high = integer(recorder, first), integer(recorder, last)
    if low is _NOUGHT and stride == ONE:
        count = apply("minimum", apply("maximum", high, low), constant(LONGEST, INT64))
    else:
        # The distance between two int64 may need the 64th bit.
        count = _steps(apply("subtract", cast(high, UINT64), cast(low, UINT64)), stride)
        count = where(test("less", low, high), cast(apply("minimum", count, constant(LONGEST, UINT64)), INT64), _NOUGHT)
    most, least, greatest = upper_bound(recorder, last), interval(recorder, low).low, interval(recorder, high).high
    if most is None and greatest <= MOST_BY_TYPE:
        most = index(int(greatest))
    distance = _width(recorder, first, last)
    if distance is None and most is not None and least >= -MOST_BY_TYPE:
        distance = maximum(most - int(least), 0)
    return count, distance and _most_steps(distance, stride)


def _steps(distance: Expression, stride: Index) -> Expression:
    """How many steps start within a distance that is positive."""
    if stride == ONE:
        return distance
    one, length = constant(1, distance.dtype), cast(IndexValue(INT64, stride), distance.dtype)
    return apply("add", apply("floor_divide", apply("subtract", distance, one), length), one)


def _most_steps(distance: Index, stride: Index) -> Index:
    return (distance + stride - 1) // stride if stride.is_constant else distance


def slice_from_data(
    recorder: Recorder, start: Any, stop: Any, stride: Index, is_rising: bool, extent: Index
) -> tuple[Index, Index]:
    """The first position and the length of a slice. A limit is a traced integer, or else its clamped position."""
    facts, length = recorder.facts, recorder.facts.length(extent)
    low, high = (ZERO, length) if is_rising else (index(-1), length - 1)

    def position(limit: Any) -> Expression:
        if isinstance(limit, Index):
            return IndexValue(INT64, limit)
        at = integer(recorder, limit)
        if interval(recorder, at).low < 0:
            at = where(test("less", at, _NOUGHT), apply("add", at, IndexValue(INT64, length)), at)
        return apply("minimum", apply("maximum", at, IndexValue(INT64, low)), IndexValue(INT64, high))

    first = start if isinstance(start, Index) else data_size(recorder, position(start), low, high, "start")
    direction = 1 if is_rising else -1
    lower, upper = [IndexValue(INT64, first), position(stop)][::direction]
    distance = upper if lower is IndexValue(INT64, ZERO) else apply("subtract", upper, lower)
    are_traced = not isinstance(start, Index) and not isinstance(stop, Index)
    width = _width(recorder, *[start, stop][::direction]) if are_traced else None
    most = _most_steps(length if width is None else facts.least(length, width), stride)
    return first, data_size(recorder, apply("maximum", _steps(distance, stride), _NOUGHT), ZERO, most, "count")


def _width(recorder: Recorder, lower: Any, upper: Any) -> Index | None:
    """How far apart limits such as those of `x[k - 1:k + 2]` are, if that follows from sizes alone."""
    first, last = (_linear(recorder, integer(recorder, limit)) for limit in (lower, upper))
    return None if recorder.facts.varies(last - first) else maximum(last - first, 0)


def _linear(recorder: Recorder, value: Expression) -> Index:
    """`value` as a sum of sizes and of variables that stand for data. A narrow sum, which may wrap, is one of those."""
    is_wide = value.dtype.kind == "i" and value.dtype.itemsize >= 4
    match value:
        case Constant() if value.dtype.kind in "iu":
            return index(int(value.value))
        case IndexValue():
            return value.value
        case Apply(_, "add" | "subtract" as operation, (a, b)) if is_wide:
            return _linear(recorder, a) + _linear(recorder, b) * (1 if operation == "add" else -1)
        case Apply(dtype, "cast", (source,)) if is_wide and source.dtype.kind == "i" and source.dtype <= dtype:
            return _linear(recorder, source)
        case Element() if (storage := recorder.storage[value.array]).immutable and not storage.extents:
            # What a sum reads is a scalar, which is the same now as then.
            if isinstance(storage.value, Apply | Constant | IndexValue):
                return _linear(recorder, storage.value)
    numbers = recorder.value_numbers
    return index("@" + numbers.setdefault(numbered(recorder, value), str(len(numbers))))
