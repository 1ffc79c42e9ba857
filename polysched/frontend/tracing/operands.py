"""Any value as an operand: its type under NumPy 2's promotion, and its elements, cast, as expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.tracing.intervals import interval, possible_values
from polysched.frontend.tracing.magnitudes import EXACT_IN_FLOAT, is_proved, is_within
from polysched.frontend.tracing.record import Recorder, Shape, axes
from polysched.frontend.tracing.shapes import aligned, broadcast, fit, kept_order
from polysched.frontend.tracing.values import (
    HANDLERS,
    Case,
    Either,
    Masked,
    Size,
    Tensor,
    either_of,
    is_number,
    is_python_number,
    is_traced,
    presume,
    whole,
)
from polysched.frontend.tracing.words import apply, cast, is_python_int, is_wide, lowered, reach, test, wide_as
from polysched.model.arithmetic.wide import INT64_MAX
from polysched.model.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, NAMES, DType, is_float
from polysched.model.expressions import COMPARISONS, Apply, Expression, IndexValue, constant, where
from polysched.model.index import ONE, Index, all_of, at_least, index, less

# A constant array is spelled out in the kernel, as a tree of selections.
MAX_CONSTANT_ELEMENTS = 256
_DIGITS = {BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24}


def element_type(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    if found not in NAMES:
        raise Unsupported(f"the dtype {found}", hint=f"The element types are {', '.join(NAMES.values())}.")
    return found


def operand(recorder: Recorder, value: Any) -> Any:
    """`value` as a number or a `Tensor`."""
    if isinstance(value, Tensor) and (value.variants or value.listed):
        if value.variants:
            presume(value)
        return replace(value, variants=(), listed=None)
    if isinstance(value, Tensor) or is_number(value):
        return value
    if isinstance(value, Masked):
        raise value.refusal()
    if isinstance(value, tuple | list) and is_traced(value):
        return HANDLERS[np.asarray](recorder, value)
    if type(value) is not np.ndarray and not isinstance(value, tuple | list | range):
        raise Unsupported(f"an operand of type {type(value).__name__}")
    array = np.asarray(value)
    element_type(array.dtype)
    return array[()] if array.ndim == 0 else replace(from_constant(recorder, array), writeable=False)


def tensor(recorder: Recorder, value: Any) -> Tensor:
    """`value` as NumPy's functions see it: a Python number is a NumPy scalar."""
    value = operand(recorder, value)
    if (either := either_of(value)) and any(dtype_of(case) != value.dtype for _, case in either.cases):
        presume(value)
    if isinstance(value, Tensor):
        return Tensor(recorder, value.storage, (), value.subscripts, scalar=True) if value.scalar else value
    return whole(recorder, recorder.define(read(recorder, value, dtype_of(value))), scalar=True)


def has_parts(value: Any) -> bool:
    """Whether `value` is, or a list holds, a number that only `read` can give in any dtype."""
    if isinstance(value, tuple | list):
        return any(map(has_parts, value))
    return (
        isinstance(value, Tensor)
        and value.scalar
        and any(x is not None for x in (value.either, value.wide, value.real))
    )


def as_row(recorder: Recorder, item: Any) -> Tensor:
    """One of many like items that become an array. If a carrier would round some, it has a dtype that rounds none."""
    either = either_of(item)
    if either is None:
        return tensor(recorder, item)
    plain = item if any(isinstance(when, Tensor) for when, _ in either.cases) else replace(item, either=None)
    # Where the position decides, as for the empty sum in a triangle's first row, NumPy does meet each type.
    are_mixed = any(isinstance(when, Size) and recorder.facts.varies(when.value) for when, _ in either.cases)
    if either.exact and not are_mixed:
        return tensor(recorder, plain)
    dtype = np.result_type(*(dtype_of(value) for _, value in either.cases))
    is_exact = all(holds(recorder, dtype, value) for _, value in either.cases)
    if is_exact and plain is item:
        presume(item)
    return converted(recorder, item, dtype) if is_exact else tensor(recorder, plain)


def from_constant(recorder: Recorder, array: Any) -> Tensor:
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
    else:
        raise Unsupported(f"a constant array of more than {MAX_CONSTANT_ELEMENTS} elements", hint="Pass it in.")
    order = tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))
    return whole(recorder, recorder.define(value, tuple(map(index, array.shape)), order))


def dtype_of(value: Any) -> DType:
    """The dtype of an operand on its own."""
    if isinstance(value, Tensor | np.generic):
        return value.dtype
    if isinstance(value, Size):
        return BOOL if value.boolean else INT64
    if isinstance(value, float):
        return FLOAT64
    return BOOL if isinstance(value, bool) else np.dtype(np.uint64) if value >= 2**63 else INT64


def shape_of(value: Any) -> Shape:
    return value.extents if isinstance(value, Tensor) else ()


def promotion_type(value: Any) -> Any:
    """What `ufunc.resolve_dtypes` takes for an operand."""
    dtype = dtype_of(value)
    if not is_python_number(value) or dtype == BOOL:
        return dtype
    return float if dtype == FLOAT64 else int


def stand_in(value: Any) -> Any:
    """A constant of the same type as an operand, for NumPy to work out the type of a result from."""
    dtype = dtype_of(value)
    return np.ones((), dtype).item() if is_python_number(value) else np.ones(1, dtype)


def common_type(*values: Any) -> DType:
    return element_type(promoted(np.result_type, values))


def promoted(promote: Callable[..., DType], values: Sequence[Any]) -> DType:
    """`promote` of stand-ins for `values`. The type of a number that has several is presumed if it has a say."""
    usual = [stand_in(value) for value in values]
    dtype = promote(*usual)
    others = {n: [stand_in(x) for _, x in found.cases] for n, found in enumerate(map(either_of, values)) if found}
    # One number may give way to the rest, which yet all give way together. Python's types come first.
    trials = [{n: each} for n in others for each in others[n]] + [{n: others[n][0] for n in others}]
    for trial in filter(None, trials):
        if promote(*(trial.get(n, each) for n, each in enumerate(usual))) != dtype:
            for n in trial:
                presume(values[n])
    return dtype


def loop_types(
    ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any = None, casting: Any = "same_kind"
) -> tuple[DType, ...]:
    """The types of the loop that NumPy would run: those of its inputs, then those of its outputs."""
    types = [promotion_type(value) for value in inputs]
    if ufunc.__name__ in COMPARISONS and all(map(is_python_number, inputs)):
        types = [dtype_of(value) for value in inputs]
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    found = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=signature, casting=casting)
    return tuple(map(element_type, found))


def read(
    recorder: Recorder, value: Any, dtype: DType, shape: Shape = (), point: Sequence[Index] | None = None
) -> Expression:
    """An operand, broadcast to `shape`, at `point` of it. As in NumPy, a Python number must fit an integer `dtype`."""
    if (either := either_of(value)) is not None:
        if not _is_carried(recorder, either, dtype):
            return by_case(recorder, either.cases, lambda case: read(recorder, case, dtype, shape, point))
        value = replace(either.carrier, weak=False)
    value = lowered(recorder, value)
    if isinstance(value, np.generic):
        return cast(constant(value, value.dtype), dtype)
    if not isinstance(value, Size | Tensor):
        return _python_constant(recorder, value, dtype)
    if isinstance(value, Size):
        number: Expression = IndexValue(dtype_of(value), value.value)
    else:
        number = value.at(aligned(recorder.facts, value.extents, shape, point))
    if not is_python_number(value) or number.dtype == BOOL:
        return cast(number, dtype)
    if is_python_int(value):
        # NumPy takes a Python int to any float by way of float64.
        step = FLOAT64 if is_float(dtype) else dtype
        if isinstance(value, Tensor) and (value.wide or value.real is not None):
            if (exact := wide_as(recorder, value, step)) is not None:
                return cast(exact, dtype)
        elif step != dtype and not is_within(recorder.facts, reach(recorder, value), EXACT_IN_FLOAT):
            number = cast(number, step)
    return cast(_in_range(recorder, value, number, dtype) if dtype.kind in "iu" else number, dtype)


def _python_constant(recorder: Recorder, value: Any, dtype: DType) -> Expression:
    try:
        return constant(value, dtype)
    except (OverflowError, ValueError) as error:
        if recorder.taken() is None:
            raise ArgumentError(f"{value} does not fit {dtype}, at {recorder.facts.place}") from error
        return recorder.checked(constant(0, dtype), constant(False, BOOL), f"{value} does not fit {dtype}")


def _in_range(recorder: Recorder, value: Any, number: Expression, dtype: DType) -> Expression:
    """`number`, which is the Python int or float `value`, checked against the range of an integer `dtype`."""
    if dtype == number.dtype:
        return number
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if isinstance(value, Size) and _fits(recorder, value.value, dtype, low, min(high, INT64_MAX)):
        return number
    if (span := interval(recorder, number)).is_within(low, high) and not span.nan:
        return number
    check, kind = (recorder.checked, "integer") if number.dtype == INT64 else (recorder.reported, "float")
    return check(number, range_test(number, dtype), f"a Python {kind} does not fit {dtype}")


def range_test(number: Expression, dtype: DType) -> Expression:
    """Whether the whole part of `number` is a value of the integer `dtype`."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if is_float(number.dtype):
        # A half may have no room for the ends, which are powers of two.
        real = number if number.dtype == FLOAT64 else cast(number, FLOAT32)
        above = test("greater_equal", apply("trunc", real), constant(low, real.dtype))
        return test("logical_and", above, test("less", real, constant(high + 1, real.dtype)))
    own = np.iinfo(number.dtype)
    above = test("greater_equal", number, constant(max(low, own.min), number.dtype))
    below = test("less_equal", number, constant(min(high, own.max), number.dtype))
    return test("logical_and", above, below) if own.min else below


def _is_carried(recorder: Recorder, value: Either, dtype: DType) -> bool:
    """Whether casting the carrier gives what converting each case does."""
    own = value.carrier.dtype
    if dtype == own or (value.exact and dtype.kind not in "iu"):
        return True
    # A Python number must fit, and an integer of NumPy's wraps where a float does not.
    checked = (x for _, x in value.cases if is_python_number(x) or is_float(dtype_of(x)) != is_float(own))
    return value.exact and all(holds(recorder, dtype, x) for x in checked)


def by_case(recorder: Recorder, cases: Sequence[Case], get: Callable[[Any], Expression]) -> Expression:
    """`get(value)` for the case that applies. The others report no fault."""
    found: Expression | None = None
    for when, value in reversed(cases):
        applies = read(recorder, when, BOOL)
        with recorder.supposing(applies):
            found = get(value) if found is None else where(applies, get(value), found)
    assert found is not None
    return found


def holds(recorder: Recorder, dtype: DType, value: Any) -> bool:
    """Whether `dtype` has room for exactly `value`, which is of one type. Sizes are required to fit int32."""
    if not isinstance(value, Size | Tensor):
        exact = value.item() if isinstance(value, np.generic) else value
        try:
            kept = np.asarray(exact, dtype).item()
        except (OverflowError, ValueError):
            return False
        return bool(kept == exact or (kept != kept and exact != exact))
    if not is_python_int(value):
        own = dtype_of(value)
        if np.can_cast(own, dtype) and (own == dtype or own.itemsize < 8):
            return True
        if constants := constants_of(recorder, value):
            return all(holds(recorder, dtype, each) for each in constants)
        is_python_float = isinstance(value, Tensor) and value.weak and is_float(dtype)
        return is_python_float and _is_short(recorder, dtype, recorder.inlined(read(recorder, value, FLOAT64), 12))
    facts = recorder.facts
    if is_float(dtype):
        if dtype == FLOAT64:
            return is_within(facts, reach(recorder, value), EXACT_IN_FLOAT)
        return is_proved(facts, reach(recorder, value), 2 ** _DIGITS[dtype])
    if dtype == BOOL or is_wide(value := lowered(recorder, value)):
        return False
    low, high = int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), INT64_MAX)
    if dtype == INT64:
        return True
    if isinstance(value, Tensor):
        return interval(recorder, value.at()).is_within(low, high)
    if dtype == np.int32:
        return _fits(recorder, value.value, dtype, low, high)
    return facts.proves(all_of(at_least(value.value, low), at_least(high, value.value)))


def constants_of(recorder: Recorder, value: Any) -> list[Any] | None:
    """What a constant or a Python float can be, if there are only a few possibilities, as after a clamp."""
    if not isinstance(value, Size | Tensor):
        return [value]
    found = (
        possible_values(recorder, value.at()) if isinstance(value, Tensor) and promotion_type(value) is float else None
    )
    return found and [float(each) for each in found]


def _is_short(recorder: Recorder, dtype: DType, value: Expression) -> bool:
    """Whether a float64 has come from `dtype`, or is the zero or the NaN that scaling 0.0 leaves, or is their sum."""
    match value:
        case Apply(_, "cast", (source,)) if source.dtype == dtype:
            return True
        case Apply(_, "add" | "subtract", (a, b)) if not interval(recorder, b).magnitude:
            return _is_short(recorder, dtype, a)
    return not interval(recorder, value).magnitude


def _fits(recorder: Recorder, value: Index, dtype: DType, low: int, high: int) -> bool:
    fits = at_least(value, low) if high == INT64_MAX else all_of(at_least(value, low), at_least(high, value))
    return recorder.facts.proves(fits) or (
        recorder.facts.scope.predicate is None and recorder.facts.require(f"a conversion to {dtype}", fits)
    )


def elementwise(
    recorder: Recorder, build: Callable[..., Expression], operands: Sequence[Any], dtypes: Sequence[DType]
) -> Tensor:
    """A new array, or a scalar where it has no axis, from the broadcast operands, each cast to its dtype."""
    shape = broadcast(recorder.facts, *map(shape_of, operands))
    value = build(*(read(recorder, each, dtype, shape) for each, dtype in zip(operands, dtypes, strict=True)))
    return whole(recorder, recorder.define(value, shape, kept_order(len(shape), operands)), scalar=not shape)


def converted(recorder: Recorder, value: Any, dtype: DType, weak: bool = False) -> Tensor:
    return replace(elementwise(recorder, lambda x: x, [value], [dtype]), weak=weak)


def in_dtype(recorder: Recorder, array: Tensor, dtype: DType) -> Tensor:
    """Whichever variant of an array is the real one, cast."""
    value = by_case(recorder, array.variants, lambda each: cast(each.at(), dtype))
    return whole(recorder, recorder.define(value, array.extents, kept_order(array.ndim, [array])))


def copied(view: Tensor, order: tuple[int, ...] | None = None, dtype: DType | None = None) -> Tensor:
    value = cast(view.at(), view.dtype if dtype is None else dtype)
    return whole(
        view.recorder, view.recorder.define(value, view.extents, order), view.scalar, view.weak and dtype is None
    )


def writable(target: Any) -> Tensor:
    if isinstance(target, np.ndarray) or (isinstance(target, Tensor) and not target.writeable):
        raise Unsupported("writing to a broadcast view, or to an array that the function neither made nor was given")
    if not isinstance(target, Tensor) or target.scalar:
        raise TypeError("Only an array can be written to.")
    return target


def store(recorder: Recorder, target: Any, value: Any, mask: Any = True) -> None:
    """`target[...] = value` where `mask` holds, with both broadcast, and any cast allowed."""
    if isinstance(value, Tensor) and value.variants:
        value = in_dtype(recorder, value, writable(target).dtype)
    target, value = writable(target), operand(recorder, value)
    if target.is_same_view(value):
        return
    if (extra := len(shape_of(value)) - target.ndim) > 0 and set(value.extents[:extra]) == {ONE}:
        value = value.view(value.extents[extra:], (index(0),) * extra + axes(target.ndim))
    fit(recorder.facts, shape_of(value), target.extents)
    taken = None
    if mask is not True:
        if dtype_of(mask := operand(recorder, mask)) != BOOL:
            raise ArgumentError(f"the mask at {recorder.facts.place} is {dtype_of(mask)}, not bool")
        fit(recorder.facts, shape_of(mask), target.extents)
        taken = read(recorder, mask, BOOL, target.extents)
    for subscript in target.subscripts:
        if isinstance(subscript, Index):
            recorder.facts.linear(subscript, "a write through a reshape")
    recorder.write("store", target.extents, target.at(), read(recorder, value, target.dtype, target.extents), taken)


def deliver(recorder: Recorder, result: Any, out: Any, casting: Any = "same_kind", mask: Any = True) -> Any:
    """`result`, or `out` after it has received `result`."""
    if out is None:
        return result
    if not np.can_cast(result.dtype, writable(out).dtype, casting):
        place = recorder.facts.place
        raise ArgumentError(f"cannot cast {result.dtype} to {out.dtype} under the rule {casting!r}, at {place}")
    for when, variant in result.variants:
        if not np.can_cast(variant.dtype, out.dtype, casting):
            recorder.insist(
                test("logical_not", read(recorder, when, BOOL)), f"cannot cast {variant.dtype} to {out.dtype}"
            )
    fit(recorder.facts, result.extents, out.extents)
    store(recorder, out, result, mask)
    return out
