"""New arrays: filled, counted out, copied or converted."""

import math
import operator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.numpy.result_orders import is_dense, laid_out, resized_order
from polysched.frontend.numpy.shaping import as_array, copy_unless_view, given_extents, with_rank
from polysched.frontend.numpy.ufuncs import compute_dtype
from polysched.frontend.numpy.writes import range_checked
from polysched.frontend.tracing import conversions
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.data_ranges import range_count
from polysched.frontend.tracing.dtype_rules import check_cast, common_type, dtype_of, element_type
from polysched.frontend.tracing.from_data import is_from_data, note_count, without_data
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.iteration_spaces import is_range, range_length
from polysched.frontend.tracing.memory_order import named_order
from polysched.frontend.tracing.queries import is_traced
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.shape_rules import fit, shape_of
from polysched.frontend.tracing.tracers import Size, Tensor, as_index, new_array, scalar, size, whole
from polysched.model.dtypes import BFLOAT16, BOOL, FLOAT64, INT64, DType, is_complex, is_float, is_inexact, part_type
from polysched.model.expressions import Constant, Expression, IndexValue, apply, constant, test, unspecified, where
from polysched.model.index import ZERO, Index, all_of, at_least, equal, index, less


def _filled(recorder: Recorder, extents: Any, fill: Any, dtype: Any, order: tuple[int, ...]) -> Tensor:
    if fill is None and recorder.facts.scope.loops and recorder.facts.scope.predicate is not None:
        # This shows that no iteration reads what an earlier one has left there, so the loop may end early.
        return new_array(recorder, unspecified(element_type(dtype)), extents, order)
    if fill is None:
        return whole(recorder, recorder.allocate(element_type(dtype), extents, order))
    fit(recorder.facts, shape_of(fill := conversions.operand(recorder, fill)), extents)
    if dtype is None and conversions.has_parts(fill):
        fill = conversions.tensor(recorder, fill)
    value = conversions.read(recorder, fill, dtype_of(fill) if dtype is None else element_type(dtype), extents)
    return new_array(recorder, value, extents, order)


@handles(np.full, always=True)
def _full(recorder: Recorder, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tensor:
    extents = given_extents(recorder, shape)
    return _filled(recorder, extents, fill_value, dtype, named_order(order, len(extents)))


@handles(np.full_like, always=True)
def _full_like(
    recorder: Recorder, a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Tensor:
    a = conversions.tensor(recorder, a)
    extents = a.extents if shape is None else given_extents(recorder, shape)
    resized = order == "K" and extents != a.extents and len(extents) == a.ndim > 1
    layout = resized_order(a) if resized else named_order(order, len(extents), a)
    return _filled(recorder, extents, fill_value, a.dtype if dtype is None else dtype, layout)


def _uniform(fill: Any, recorder: Recorder, shape: Any, dtype: Any = None, order: str = "C") -> Tensor:
    return _full(recorder, shape, fill, np.dtype(dtype), order)


def _uniform_like(fill: Any, recorder: Recorder, a: Any, *args: Any, **options: Any) -> Tensor:
    return _full_like(recorder, a, fill, *args, **options)


for _fill, _plain, _like in (None, np.empty, np.empty_like), (0, np.zeros, np.zeros_like), (1, np.ones, np.ones_like):
    handles(_plain, always=True)(partial(_uniform, _fill))
    handles(_like, always=True)(partial(_uniform_like, _fill))


@handles(np.ndarray, always=True)
def _uninitialised(recorder: Recorder, shape: Any, dtype: Any = None, *, order: str | None = None) -> Tensor:
    return _uniform(None, recorder, shape, dtype, order or "C")


@handles(np.arange, always=True)
def _arange(recorder: Recorder, start: Any = None, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    facts, (at,) = recorder.facts, axes(1)
    kinds = [dtype_of(conversions.operand(recorder, limit)) for limit in (start, stop, step)]
    dtype = element_type(np.result_type(INT64, *kinds) if dtype is None else dtype)
    if is_complex(dtype):
        if any(map(is_complex, kinds)):
            raise Unsupported("arange over complex numbers", hint="Scale an arange over real ones.")
        return conversions.copied(_arange(recorder, start, stop, step, part_type(dtype)), dtype=dtype)
    if all(kind.kind in "iu" for kind in kinds) or all(isinstance(x, Size | int) for x in (start, stop, step)):
        start, stop = without_data(start), without_data(stop)
        first, step = as_index(start), operator.index(step)
        if step == 0:
            raise ArgumentError(f"arange has a step of zero, at {facts.place}")
        if is_from_data(start) or is_from_data(stop):
            count = range_count(recorder, start, stop, index(step))
        else:
            count = facts.bound(range_length(first, as_index(stop), step), "a count")
        value = cast(IndexValue(INT64, first + at * step), dtype)
        if is_float(dtype) and not _counts_exactly(recorder, first, as_index(stop), step, dtype):
            value = _progression(*(cast(IndexValue(INT64, each), dtype) for each in (first, first + step)))
    else:
        for limit in start, stop, step:
            if isinstance(limit, Size):
                facts.specialise(limit.value, "arange over floats")
            elif isinstance(limit, Tensor):
                note_count(limit)
        if is_traced((start, stop, step)):
            raise Unsupported("arange over floats that are given at the call", hint="Scale an arange over integers.")
        has_first = start < stop if step > 0 else start > stop  # Even if the quotient rounds to zero.
        count = index(max(math.ceil((stop - start) / step), int(has_first)))
        if not is_float(dtype):
            raise Unsupported("arange over floats with an integer dtype", hint="Convert it with .astype.")
        value = _progression(*(constant(each, dtype) for each in np.array([start, start + step], dtype)))
    return new_array(recorder, value, (facts.length(count) if count.is_constant else count,))


def _counts_exactly(recorder: Recorder, first: Index, stop: Index, step: int, dtype: DType) -> bool:
    """Whether `_progression` gives the floats that are nearest to the integers of a range."""
    if first == ZERO and abs(step).bit_count() == 1:
        return True
    if dtype == FLOAT64 and (first.variables or stop.variables):  # No array is long enough to tell.
        return True
    most = 2 ** (7 if dtype == BFLOAT16 else np.finfo(dtype).nmant)
    return recorder.facts.proves(all_of(*(at_least(most, end * sign) for end in (first, stop) for sign in (1, -1))))


def _progression(first: Expression, second: Expression) -> Expression:
    """An element of `arange` over floats. NumPy takes the step from the first two elements, after rounding them."""
    dtype, (at,) = first.dtype, axes(1)
    base, following = cast(first, compute_dtype(dtype)), cast(second, compute_dtype(dtype))
    step, gives_both = apply("subtract", following, base), False
    if isinstance(base, Constant) and isinstance(following, Constant):
        step = constant(difference := following.value - base.value, base.dtype)
        gives_both = np.isfinite(difference) and base.value + difference == following.value
    value = cast(apply("add", base, apply("multiply", cast(IndexValue(INT64, at), base.dtype), step)), dtype)
    return value if gives_both else where(at_least(at, 2), value, where(at_least(at, 1), second, first))


@handles(np.linspace, always=True)
def _linspace(
    recorder: Recorder,
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
) -> Any:
    (count,), (at,) = given_extents(recorder, (num,)), axes(1)
    ends = [conversions.operand(recorder, end) for end in (start, stop)]
    if any(map(shape_of, ends)):
        raise Unsupported("linspace between arrays", hint="Scale np.linspace(0, 1, num).")
    computed = common_type(*ends, 1.0)
    low, high = (conversions.read(recorder, end, computed) for end in ends)
    parts = cast(IndexValue(INT64, recorder.facts.greatest(count - int(endpoint), index(1))), computed)
    span, position = apply("subtract", high, low), cast(IndexValue(INT64, at), computed)
    step = apply("divide", span, parts)
    offset = apply("multiply", position, step)
    if _step_may_vanish(low, high, count):
        vanishes = test("equal", step, constant(0, computed))
        offset = where(vanishes, apply("multiply", apply("divide", position, parts), span), offset)
    value = apply("add", offset, low)
    if endpoint:
        value = where(equal(at, recorder.facts.greatest(count - 1, index(1))), high, value)
    dtype = computed if dtype is None else element_type(dtype)
    points = new_array(recorder, cast(apply("floor", value) if dtype.kind in "iu" else value, dtype), (count,))
    if not retstep:
        return points
    return points, scalar(recorder, step) if recorder.facts.decide("linspace", less(int(endpoint), count)) else math.nan


def _step_may_vanish(low: Expression, high: Expression, count: Index) -> bool:
    """Whether the step of a `linspace` may round to zero though its ends differ. NumPy then divides first."""
    if not (isinstance(low, Constant) and isinstance(high, Constant)):
        return True
    parts = count.constant if count.is_constant else 2**62
    return bool(
        0 < abs(complex(high.value) - complex(low.value)) <= parts * float(np.finfo(low.dtype).smallest_subnormal)
    )


@handles(np.eye, bind=equal, always=True)
@handles(np.tri, bind=at_least, always=True)
def _band(
    relation: Any, recorder: Recorder, N: Any, M: Any = None, k: Any = 0, dtype: Any = FLOAT64, order: str = "C"
) -> Tensor:
    row, column = axes(2)
    value = cast(IndexValue(BOOL, relation(row + as_index(k), column)), element_type(dtype))
    return new_array(recorder, value, given_extents(recorder, (N, N if M is None else M)), named_order(order, 2))


handles(np.identity, always=True)(lambda recorder, n, dtype=None: _band(equal, recorder, n, dtype=dtype))


@handles(np.meshgrid, always=True)
def _meshgrid(recorder: Recorder, *xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Tensor, ...]:
    arrays = (_arange(recorder, *_limits(recorder, line)) if is_range(line) else line for line in xi)
    lines = [conversions.tensor(recorder, line).reshape(-1) for line in arrays]
    places = list(range(len(lines)))
    if {"xy": True, "ij": False}[indexing]:
        places[:2] = places[:2][::-1]
    extents = [lines[place].extents[0] for place in places]
    point = axes(len(lines))
    views = (line.view(extents, [point[place]]) for line, place in zip(lines, places, strict=True))
    if sparse:
        pairs = zip(lines, places, strict=True)
        views = (line.arranged([0 if n == place else None for n in range(len(lines))]) for line, place in pairs)
    return tuple(map(conversions.copied, views))


def _limits(recorder: Recorder, values: Any) -> tuple[Any, ...]:
    return size(recorder, index(values.start)), size(recorder, index(values.stop)), values.step


@handles(np.array, always=True)
def _array(
    recorder: Recorder, object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Any:
    if ndmin:
        return with_rank(conversions.tensor(recorder, _array(recorder, object, dtype, copy=copy, order=order)), ndmin)
    if is_range(object) and (is_traced(object) or len(object) > 1):
        return _arange(recorder, *_limits(recorder, object)).astype(INT64 if dtype is None else dtype, copy=False)
    if not is_traced(object):
        if isinstance(object, np.ndarray) and not copy:
            return np.asarray(object, dtype, order)
        dtype = element_type(np.array(object, dtype).dtype)
        return conversions.from_constant(recorder, np.array(object, dtype, order=order))
    if dtype is not None and (isinstance(object, tuple | list) or (isinstance(object, Tensor) and object.item_kinds)):
        object = range_checked(recorder, object, element_type(dtype))
    if dtype is not None and conversions.has_parts(object):
        if isinstance(object, tuple | list):
            object = [_array(recorder, item, dtype) for item in object]
        else:
            object = conversions.converted(recorder, object, element_type(dtype))
    elif isinstance(object, tuple | list) and all(map(conversions.has_parts, object)):
        object = [conversions.as_row(recorder, item) for item in object]
    if isinstance(object, tuple | list):
        stacked = HANDLERS[np.stack](recorder, object)
        if dtype is not None and is_inexact(stacked.dtype) and not is_inexact(element_type(dtype)):
            # An integer among floats keeps all of its digits.
            stacked = HANDLERS[np.stack](recorder, [_array(recorder, item, dtype) for item in object])
        object = laid_out(stacked)
    a = as_array(conversions.tensor(recorder, object))
    dtype = a.dtype if dtype is None else element_type(dtype)
    layout = named_order(order, a.ndim, a)
    if copy or dtype != a.dtype:
        return conversions.copied(a, layout, dtype)
    return a if order in (None, "K", "k") or is_dense(a, layout) else copy_unless_view(a, a, layout)


@handles(np.asarray, np.asanyarray, always=True)
def _as_array(recorder: Recorder, a: Any, dtype: Any = None, order: Any = None) -> Any:
    return _array(recorder, a, dtype, copy=None, order=order)


@handles(np.ascontiguousarray, bind="C")
@handles(np.asfortranarray, bind="F")
def _contiguous(order: str, recorder: Recorder, a: Any, dtype: Any = None) -> Any:
    return _as_array(recorder, with_rank(conversions.tensor(recorder, a), 1), dtype, order)


@handles(np.copy, always=True)
def _copy(recorder: Recorder, a: Any, order: Any = "K") -> Any:
    return _array(recorder, a, order=order)


@handles(".copy")
def _copy_method(recorder: Recorder, a: Tensor, order: Any = "C") -> Tensor:
    return conversions.copied(a, named_order(order, a.ndim, a))


@handles(".astype", np.astype)
def _astype(
    recorder: Recorder, a: Any, dtype: Any, order: Any = "K", casting: Any = "unsafe", *, copy: bool = True
) -> Any:
    a = conversions.tensor(recorder, a)
    check_cast(recorder, a.dtype, element_type(dtype), casting)
    return replace(_array(recorder, a, element_type(dtype), copy=copy, order=order), scalar=a.scalar)
