"""Writes in place, to a subscript or to a function's `out=`, and the range checks that NumPy makes on the way.

NumPy raises for a NumPy scalar that a signed dtype cannot hold, since it goes by way of a Python int: in `a[i] = x[j]`,
`a[:] = x[j]`, `fill`, `np.pad` and the items of a list. It wraps an array, a scalar that goes through index arrays or a
mask, and any NumPy scalar that goes into an unsigned dtype. A Python number must always fit, which `read` checks,
except in a list.
"""

from typing import Any

import numpy as np

from polysched.analysis.folds import update_anywhere
from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.tracing.builders import negate
from polysched.frontend.tracing.conversions import by_case, converted, has_parts, in_dtype, operand, range_test, read
from polysched.frontend.tracing.dtype_rules import check_cast, dtype_of
from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.queries import is_number, is_python_number, is_traced, is_union_array, is_union_number
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.shape_rules import fit, shape_of
from polysched.frontend.tracing.tracers import Tensor, scalar, whole
from polysched.model.dtypes import BOOL, FLOAT64, DType, is_complex
from polysched.model.expressions import Element, Expression
from polysched.model.index import ONE, Index, index
from polysched.model.statements import Assign


def writable(recorder: Recorder, target: Any) -> Tensor:
    if isinstance(target, np.ndarray):
        recorder.ask_to_write(target)
    if isinstance(target, np.ndarray) or (isinstance(target, Tensor) and not target.writeable):
        hint = "Write to a .copy(), or pass the array as an argument."
        raise Unsupported(
            "writing to a broadcast view, or to an array that the function neither made nor was given", hint=hint
        )
    if not isinstance(target, Tensor) or target.scalar:
        raise TypeError("Only an array can be written to.")
    return target


def store(recorder: Recorder, target: Any, value: Any, mask: Any = True) -> None:
    """`target[...] = value` where `mask` holds, with both broadcast, and any cast allowed."""
    if is_union_array(value):
        value = in_dtype(recorder, value, writable(recorder, target).dtype)
    target, value = writable(recorder, target), operand(recorder, value)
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


def write_out(recorder: Recorder, result: Any, out: Any, casting: Any = "same_kind", mask: Any = True) -> Any:
    """`result`, or `out` after it has received `result`."""
    if out is None:
        return result
    check_cast(recorder, result.dtype, writable(recorder, out).dtype, casting)
    for when, case in result.cases if is_union_array(result) else ():
        if not np.can_cast(case.dtype, out.dtype, casting):
            recorder.assertion(negate(read(recorder, when, BOOL)), f"cannot cast {case.dtype} to {out.dtype}")
    fit(recorder.facts, result.extents, out.extents)
    store(recorder, out, result, mask)
    return out


def range_checked(recorder: Recorder, value: Any, dtype: DType) -> Any:
    """`value`, which is about to go into `dtype`, with the checks that NumPy makes if it is a scalar or a list."""
    if dtype.kind not in "iu":
        return value
    if isinstance(value, tuple | list):
        return [_range_checked_item(recorder, item, dtype) for item in value]
    if isinstance(value, Tensor) and value.item_kinds:
        are_python = all(weak for _, weak in value.item_kinds)
        return _checked(recorder, value, dtype) if are_python or dtype.kind == "i" else value
    if dtype.kind == "u" or not is_number(value) or is_python_number(value):
        return value
    if is_complex(dtype_of(value)):
        value = converted(recorder, value, FLOAT64)
    if not is_union_number(value):
        return _checked(recorder, value, dtype)
    if all(is_python_number(case) or _test(recorder, case, dtype) is None for _, case in value.cases):
        return value
    if not value.exact:
        each = by_case(recorder, value.cases, lambda case: read(recorder, range_checked(recorder, case, dtype), dtype))
        return scalar(recorder, each)
    if (valid := _test(recorder, value.unified, dtype)) is None:
        return value
    return scalar(recorder, recorder.raising(read(recorder, value, dtype), valid, _fault(value, dtype)))


def _range_checked_item(recorder: Recorder, item: Any, dtype: DType) -> Any:
    if not is_python_number(item) or has_parts(item):
        return range_checked(recorder, item, dtype)
    if is_traced(item):
        return _checked(recorder, item, dtype)
    return item if np.iinfo(dtype).min <= item <= np.iinfo(dtype).max else converted(recorder, item, dtype)


def _checked(recorder: Recorder, value: Any, dtype: DType) -> Any:
    """`value` in its own dtype, with a fault wherever `dtype` cannot hold it."""
    if (valid := _test(recorder, value, dtype)) is None:
        return value
    shape = shape_of(value)
    number = recorder.raising(read(recorder, value, dtype_of(value), shape), valid, _fault(value, dtype))
    return whole(recorder, recorder.define(number, shape), scalar=not shape)


def _test(recorder: Recorder, value: Any, dtype: DType) -> Expression | None:
    """Where `dtype` can hold `value`. None if that is everywhere."""
    if (own := dtype_of(value)) == BOOL or np.can_cast(own, dtype):
        return None
    number = read(recorder, value, own, shape_of(value))
    return None if interval(recorder, number).fits(dtype) else range_test(number, dtype)


def _fault(value: Any, dtype: DType) -> str:
    return f"a value of type {dtype_of(value)} does not fit {dtype}"


def is_reduction(recorder: Recorder, target: Expression, value: Any) -> bool:
    """Whether `target = value` folds many iterations into one element, as `total[i] += x[i, j]` does.

    Checking each partial result would put the iterations in order, so these wrap, as NumPy's own reductions do.
    """
    if not isinstance(target, Element):
        return False
    if not isinstance(value, Tensor) or not value.scalar or np.can_cast(value.dtype, target.dtype):
        return False
    iterators = set(recorder.facts.scope.iterators)
    plain = [at for at in target.subscripts if isinstance(at, Index) and not any(at.calls())]
    uses = [at.variables & iterators for at in plain]
    if all({iterator} in uses for iterator in iterators):
        return False
    stored, accumulator = recorder.inlined(read(recorder, value, target.dtype)), recorder.inlined(target)
    assert isinstance(accumulator, Element)
    return update_anywhere(Assign(accumulator, stored)) is not None
