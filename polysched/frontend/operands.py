"""Any value as an operand: its type under NumPy 2's promotion, and its elements, cast, as expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.record import Recorder, Shape, axes, both
from polysched.frontend.shapes import aligned, broadcast, fit, kept_order
from polysched.frontend.values import (
    HANDLERS,
    Either,
    Masked,
    Size,
    Tensor,
    is_number,
    is_python_number,
    is_traced,
    whole,
)
from polysched.model.dtypes import BOOL, FLOAT64, INT64, NAMES, DType
from polysched.model.expressions import Apply, Constant, Expression, IndexValue, constant, where
from polysched.model.index import ONE, Index, all_of, at_least, index, less

# A constant array is spelled out in the kernel, as a tree of selections.
MAX_CONSTANT_ELEMENTS = 256


def element_type(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    if found not in NAMES:
        raise Unsupported(f"the dtype {found}", hint=f"The element types are {', '.join(NAMES.values())}.")
    return found


def operand(recorder: Recorder, value: Any) -> Any:
    """`value` as a number or a `Tensor`."""
    if isinstance(value, Tensor) or is_number(value):
        return value
    if isinstance(value, Masked):
        raise value.refusal()
    if isinstance(value, tuple | list) and is_traced(value):
        return HANDLERS[np.stack](recorder, value)
    if type(value) is not np.ndarray and not isinstance(value, tuple | list | range):
        raise Unsupported(f"an operand of type {type(value).__name__}")
    array = np.asarray(value)
    element_type(array.dtype)
    return array[()] if array.ndim == 0 else replace(from_constant(recorder, array), writeable=False)


def tensor(recorder: Recorder, value: Any) -> Tensor:
    """`value` as NumPy's functions see it: a Python number is a NumPy scalar."""
    value = operand(recorder, value)
    if isinstance(value, Tensor):
        return replace(value, weak=False) if value.weak else value
    return whole(recorder, recorder.define(read(recorder, value, dtype_of(value))), scalar=True)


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
    return element_type(np.result_type(*map(stand_in, values)))


def cast(value: Expression, dtype: DType) -> Expression:
    if value.dtype == dtype:
        return value
    if isinstance(value, Constant):
        return constant(np.asarray(value.value).astype(dtype), dtype)
    return Apply(dtype, "cast", (value,))


def apply(operation: str, *operands: Expression) -> Expression:
    """An operation whose result has the type of its operands."""
    return Apply(operands[0].dtype, operation, operands)


def test(operation: str, *operands: Expression) -> Expression:
    return Apply(BOOL, operation, operands)


def read(
    recorder: Recorder, value: Any, dtype: DType, shape: Shape = (), point: Sequence[Index] | None = None
) -> Expression:
    """An operand, broadcast to `shape`, at `point` of it. As in NumPy, a Python int must fit an integer `dtype`."""
    if isinstance(value, np.generic):
        return cast(constant(value, value.dtype), dtype)
    if isinstance(value, Tensor) and value.either and not value.either.fits and dtype != value.dtype:
        return _read_either(recorder, value.either, dtype)
    if isinstance(value, Tensor):
        number: Expression = value.at(aligned(recorder.facts, value.extents, shape, point))
        narrowed = value.weak and value.dtype == INT64
    elif isinstance(value, Size):
        number = IndexValue(dtype_of(value), value.value)
        narrowed = not value.boolean
    else:
        try:
            return constant(value, dtype)
        except (OverflowError, ValueError) as error:
            raise ArgumentError(f"{value} does not fit {dtype}, at {recorder.facts.place}") from error
    if narrowed and dtype.kind in "iu" and dtype != INT64:
        low, high = int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)
        if not isinstance(value, Size) or not _fits(recorder, value.value, dtype, low, high):
            above, below = constant(low, INT64), constant(high, INT64)
            valid = test("logical_and", test("greater_equal", number, above), test("less_equal", number, below))
            number = recorder.checked(number, valid, f"a Python integer does not fit {dtype}")
    return cast(number, dtype)


def _read_either(recorder: Recorder, value: Either, dtype: DType) -> Expression:
    is_python, scope = read(recorder, value.is_python, BOOL), recorder.facts.scope
    python = converted(recorder, value.python, INT64, weak=True)
    with recorder.facts.inside(replace(scope, predicate=both(scope.predicate, is_python))):
        return where(is_python, read(recorder, python, dtype), read(recorder, value.typed, dtype))


def in_range(recorder: Recorder, dtype: DType, value: Any) -> bool:
    """Whether the Python int `value` is known to fit a narrow integer type. Sizes are required to fit int32."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if not isinstance(value, Size):
        return isinstance(value, int) and low <= value <= high
    if dtype == np.int32:
        return _fits(recorder, value.value, dtype, low, high)
    return recorder.facts.proves(all_of(at_least(value.value, low), at_least(high, value.value)))


def from_either(recorder: Recorder, value: Either) -> Tensor:
    """The scalar in its NumPy dtype. If the Python int does not fit that, it is a fault to use it so."""
    storage = recorder.define(_read_either(recorder, value, value.typed.dtype))
    return replace(whole(recorder, storage, scalar=True), either=value)


def _fits(recorder: Recorder, value: Index, dtype: DType, low: int, high: int) -> bool:
    fits = at_least(value, low) if high == 2**63 - 1 else all_of(at_least(value, low), at_least(high, value))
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
    fit(recorder.facts, result.extents, out.extents)
    store(recorder, out, result, mask)
    return out
