"""Any value as an operand, and its elements as expressions in a given dtype. `read` is the centre."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.analysis.intervals import integer_limits
from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.tracing import queries, tracers
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.dtype_rules import dtype_of, element_type, promotion_type
from polysched.frontend.tracing.handlers import HANDLERS
from polysched.frontend.tracing.int_bounds import EXACT_IN_FLOAT, assume_within, proved_within
from polysched.frontend.tracing.intervals import interval, possible_values
from polysched.frontend.tracing.iteration_spaces import Elements
from polysched.frontend.tracing.memory_order import kept_order
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.python_ints import abs_bound, is_wide, legalised, wide_as
from polysched.frontend.tracing.recorder import Recorder, Shape, axes
from polysched.frontend.tracing.shape_rules import aligned, broadcast, shape_of
from polysched.frontend.tracing.tracers import Case, Masked, Size, Tensor
from polysched.model.arithmetic.wide import INT64_MAX
from polysched.model.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    is_complex,
    is_float,
    is_inexact,
    part_type,
)
from polysched.model.expressions import Apply, Expression, IndexValue, apply, constant, test, where
from polysched.model.index import Index, all_of, at_least, index, less

# A constant array of up to this size is spelled out in the kernel, as a tree of selections.
MAX_CONSTANT_ELEMENTS = 256
_DIGITS = {BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24}


def operand(recorder: Recorder, value: Any) -> Any:
    """`value` as a number or a `Tensor`."""
    if queries.is_union_array(value):
        tracers.assume_type(value)
        return replace(value, cases=(), item_kinds=None)
    if isinstance(value, Tensor) and value.item_kinds is not None:
        return replace(value, item_kinds=None)
    if isinstance(value, Tensor) or queries.is_number(value):
        return value
    if isinstance(value, OrNone):
        raise value.refusal()
    if isinstance(value, Elements):
        return HANDLERS[np.ravel](recorder, value.line)
    if isinstance(value, Masked):
        value.compact()
    if isinstance(value, tuple | list) and queries.is_traced(value):
        return HANDLERS[np.asarray](recorder, value)
    if type(value) is not np.ndarray and not isinstance(value, tuple | list | range):
        raise Unsupported(f"an operand of type {type(value).__name__}", hint="Use a number or a NumPy array.")
    array = np.asarray(value)
    element_type(array.dtype)
    return array[()] if array.ndim == 0 else replace(_constant_array(recorder, array), writeable=False)


def tensor(recorder: Recorder, value: Any) -> Tensor:
    """`value` as NumPy's functions see it: a Python number is a NumPy scalar."""
    value = operand(recorder, value)
    if queries.is_union_number(value) and any(dtype_of(case) != value.dtype for _, case in value.cases):
        tracers.assume_type(value)
    if isinstance(value, Tensor):
        return replace(value.view((), ()), scalar=True, writeable=True) if value.scalar else value
    return tracers.scalar(recorder, read(recorder, value, dtype_of(value)))


def has_parts(value: Any) -> bool:
    """Whether `value` is, or a list holds, a union number or an int that may not fit int64."""
    if isinstance(value, tuple | list):
        return any(map(has_parts, value))
    parts = (value.unified, value.wide, value.as_float) if isinstance(value, Tensor) and value.scalar else ()
    return any(part is not None for part in parts)


def as_row(recorder: Recorder, item: Any) -> Tensor:
    """An item of a list that becomes an array. A union number gets a dtype that holds every case, if there is one."""
    if not queries.is_union_number(item):
        return tensor(recorder, item)
    plain = item if any(isinstance(when, Tensor) for when, _ in item.cases) else tracers.without_cases(item)
    # Where the position decides, as for the empty sum in a triangle's first row, NumPy does meet each type.
    are_mixed = any(isinstance(when, Size) and recorder.facts.varies(when.value) for when, _ in item.cases)
    if item.exact and not are_mixed:
        return tensor(recorder, plain)
    dtype = np.result_type(*(dtype_of(value) for _, value in item.cases))
    is_exact = all(can_hold(recorder, dtype, value) for _, value in item.cases)
    if is_exact and plain is item:
        tracers.assume_type(item)
    return converted(recorder, item, dtype) if is_exact else tensor(recorder, plain)


def from_constant(recorder: Recorder, array: Any) -> Tensor:
    """A new array with these elements."""
    found = _constant_array(recorder, array)
    return copied(found, _axis_order(array)) if found.storage.is_kept else found


def _axis_order(array: Any) -> tuple[int, ...]:
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def _constant_array(recorder: Recorder, array: Any) -> Tensor:
    def select(part: Any, axis: int, start: int) -> Expression:
        if part.ndim == 0:
            return constant(part, array.dtype)
        if len(part) == 1:
            return select(part[0], axis + 1, 0)
        half = len(part) // 2
        sides = select(part[:half], axis, start), select(part[half:], axis, start + half)
        return where(less(axes(array.ndim)[axis], start + half), *sides)

    first = array.flat[:1] if array.size else np.zeros(1, array.dtype)
    if array.tobytes() == first.tobytes() * array.size:
        value: Expression = constant(first[0], array.dtype)
    elif array.size <= MAX_CONSTANT_ELEMENTS:
        value = select(array, 0, 0)
    elif recorder.keep is not None:
        kept: Tensor = recorder.keep(array)
        return kept
    else:
        raise Unsupported(f"a constant array of more than {MAX_CONSTANT_ELEMENTS} elements", hint="Pass it in.")
    return tracers.new_array(recorder, value, tuple(map(index, array.shape)), _axis_order(array))


def read(
    recorder: Recorder, value: Any, dtype: DType, shape: Shape = (), point: Sequence[Index] | None = None
) -> Expression:
    """An operand, broadcast to `shape`, at `point` of it. As in NumPy, a Python number must fit an integer `dtype`."""
    if isinstance(value, Tensor) and value.unified is not None:
        if not _unified_serves(recorder, value, value.unified.dtype, dtype):
            return by_case(recorder, value.cases, lambda case: read(recorder, case, dtype, shape, point))
        value = replace(value.unified, weak=False)
    value = legalised(recorder, value)
    if isinstance(value, np.generic):
        return cast(constant(value, value.dtype), dtype)
    if queries.is_python_number(value) and is_complex(dtype_of(value)) and dtype.kind not in "cb":
        raise TypeError(f"A Python complex number cannot be converted to {dtype}.")
    if not isinstance(value, Size | Tensor):
        return _python_constant(recorder, value, dtype)
    if isinstance(value, Size):
        number: Expression = IndexValue(dtype_of(value), value.value)
    else:
        number = value.at(aligned(recorder.facts, value.extents, shape, point))
    if not queries.is_python_number(value) or number.dtype == BOOL:
        return cast(number, dtype)
    if queries.is_python_int(value):
        # NumPy takes a Python int to any float by way of float64.
        step = FLOAT64 if is_inexact(dtype) else dtype
        if isinstance(value, Tensor) and (value.wide or value.as_float is not None):
            if (exact := wide_as(recorder, value, step)) is not None:
                return cast(exact, dtype)
        elif step != dtype and not assume_within(recorder.facts, abs_bound(recorder, value), EXACT_IN_FLOAT):
            number = cast(number, step)
    return cast(_in_range(recorder, value, number, dtype) if dtype.kind in "iu" else number, dtype)


def _python_constant(recorder: Recorder, value: Any, dtype: DType) -> Expression:
    try:
        return constant(value, dtype)
    except (OverflowError, ValueError) as error:
        if not recorder.facts.is_under_data:
            raise ArgumentError(f"{value} does not fit {dtype}, at {recorder.facts.place}") from error
        return recorder.checked(constant(0, dtype), constant(False, BOOL), f"{value} does not fit {dtype}")


def _in_range(recorder: Recorder, value: Any, number: Expression, dtype: DType) -> Expression:
    """`number`, which is the Python int or float `value`, checked against the range of an integer `dtype`."""
    if dtype == number.dtype:
        return number
    if isinstance(value, Size) and _size_fits(recorder, value.value, dtype):
        return number
    if interval(recorder, number).fits(dtype):
        return number
    check, kind = (recorder.checked, "integer") if number.dtype == INT64 else (recorder.reported, "float")
    return check(number, range_test(number, dtype), f"a Python {kind} does not fit {dtype}")


def range_test(number: Expression, dtype: DType) -> Expression:
    """Whether the whole part of `number` is a value of the integer `dtype`."""
    low, high = integer_limits(dtype)
    if is_float(number.dtype):
        # A half may have no room for the ends, which are powers of two.
        real = number if number.dtype == FLOAT64 else cast(number, FLOAT32)
        above = test("greater_equal", apply("trunc", real), constant(low, real.dtype))
        return test("logical_and", above, test("less", real, constant(high + 1, real.dtype)))
    own = np.iinfo(number.dtype)
    above = test("greater_equal", number, constant(max(low, own.min), number.dtype))
    below = test("less_equal", number, constant(min(high, own.max), number.dtype))
    return test("logical_and", above, below) if own.min else below


def _unified_serves(recorder: Recorder, value: Tensor, own: DType, dtype: DType) -> bool:
    """Whether casting the unified value gives what converting each case does."""
    if dtype == own or (value.exact and dtype.kind not in "iu"):
        return True
    # A Python number must fit, and an integer of NumPy's wraps where a float does not.
    checked = (x for _, x in value.cases if queries.is_python_number(x) or is_inexact(dtype_of(x)) != is_inexact(own))
    return value.exact and all(can_hold(recorder, dtype, x) for x in checked)


def by_case(recorder: Recorder, cases: Sequence[Case], get: Callable[[Any], Expression]) -> Expression:
    """`get(value)` for the case that applies. The others report no fault."""
    found: Expression | None = None
    for when, value in reversed(cases):
        applies = read(recorder, when, BOOL)
        with recorder.predicated(applies):
            found = get(value) if found is None else where(applies, get(value), found)
    assert found is not None
    return found


def can_hold(recorder: Recorder, dtype: DType, value: Any) -> bool:
    """Whether `dtype` has room for exactly `value`, which is of one type. Sizes are required to fit int32."""
    if not isinstance(value, Size | Tensor):
        exact = value.item() if isinstance(value, np.generic) else value
        try:
            kept = np.asarray(exact, dtype).item()
        except (OverflowError, TypeError, ValueError):
            return False
        return bool(kept == exact or (kept != kept and exact != exact))
    if not queries.is_python_int(value):
        own = dtype_of(value)
        if np.can_cast(own, dtype) and (own == dtype or own.itemsize < 8 or is_inexact(own)):
            return True
        if constants := constants_of(recorder, value):
            return all(can_hold(recorder, dtype, each) for each in constants)
        if not (isinstance(value, Tensor) and value.weak and own == FLOAT64 and is_inexact(dtype)):
            return False
        return _is_short(recorder, part_type(dtype), recorder.inlined(read(recorder, value, FLOAT64), 12))
    facts, dtype = recorder.facts, part_type(dtype)
    if is_float(dtype):
        if dtype == FLOAT64:
            return assume_within(facts, abs_bound(recorder, value), EXACT_IN_FLOAT)
        return proved_within(facts, abs_bound(recorder, value), 2 ** _DIGITS[dtype])
    if dtype == BOOL or is_wide(value := legalised(recorder, value)):
        return False
    low, high = integer_limits(dtype)
    high = min(high, INT64_MAX)
    if dtype == INT64:
        return True
    if isinstance(value, Tensor):
        return interval(recorder, value.at()).is_within(low, high)
    if dtype == np.int32:
        return _size_fits(recorder, value.value, dtype)
    return facts.proves(all_of(at_least(value.value, low), at_least(high, value.value)))


def constants_of(recorder: Recorder, value: Any) -> list[Any] | None:
    """What a constant or a Python float can be, if there are only a few possibilities, as after a clamp."""
    if not isinstance(value, Size | Tensor):
        return [value]
    if not isinstance(value, Tensor) or promotion_type(value) is not float:
        return None
    found = possible_values(recorder, value.at())
    return found and [float(each) for each in found]


def _is_short(recorder: Recorder, dtype: DType, value: Expression) -> bool:
    """Whether a float64 is exact in `dtype`: it was cast from that, or is a zero or a NaN, or is such a sum."""
    match value:
        case Apply(_, "cast", (source,)) if source.dtype == dtype:
            return True
        case Apply(_, "add" | "subtract", (a, b)) if not interval(recorder, b).magnitude:
            return _is_short(recorder, dtype, a)
    return not interval(recorder, value).magnitude


def _size_fits(recorder: Recorder, value: Index, dtype: DType) -> bool:
    """Whether `value` is in the range of `dtype`. Outside a branch on data, that may become a requirement."""
    facts, (low, high) = recorder.facts, integer_limits(dtype)
    fits = at_least(value, low) if high >= INT64_MAX else all_of(at_least(value, low), at_least(high, value))
    return facts.proves(fits) or (not facts.is_under_data and facts.require(f"a conversion to {dtype}", fits))


def elementwise(
    recorder: Recorder, build: Callable[..., Expression], operands: Sequence[Any], dtypes: Sequence[DType]
) -> Tensor:
    """A new array, or a scalar where it has no axis, from the broadcast operands, each cast to its dtype."""
    shape = broadcast(recorder.facts, *map(shape_of, operands))
    value = build(*(read(recorder, each, dtype, shape) for each, dtype in zip(operands, dtypes, strict=True)))
    return tracers.whole(recorder, recorder.define(value, shape, kept_order(len(shape), operands)), scalar=not shape)


def converted(recorder: Recorder, value: Any, dtype: DType, weak: bool = False) -> Tensor:
    return replace(elementwise(recorder, lambda x: x, [value], [dtype]), weak=weak)


def in_dtype(recorder: Recorder, array: Tensor, dtype: DType) -> Tensor:
    """A union array as a plain array of `dtype`."""
    return array_like(array, by_case(recorder, array.cases, lambda each: cast(each.at(), dtype)))


def array_like(array: Tensor, value: Expression) -> Tensor:
    """A new array with the extents of `array`, and the layout that an elementwise function of it has."""
    return tracers.new_array(array.recorder, value, array.extents, kept_order(array.ndim, [array]))


def copied(view: Tensor, order: tuple[int, ...] | None = None, dtype: DType | None = None) -> Tensor:
    value = cast(view.at(), view.dtype if dtype is None else dtype)
    storage = view.recorder.define(value, view.extents, order)
    return tracers.whole(view.recorder, storage, view.scalar, view.weak and dtype is None)
