"""Writes in place: to a subscript, or to a function's `out=`."""

from __future__ import annotations

from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.tracing.builders import negate
from polysched.frontend.tracing.conversions import in_dtype, operand, read
from polysched.frontend.tracing.dtype_rules import check_cast
from polysched.frontend.tracing.queries import dtype_of, is_union_array, shape_of
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.shape_rules import fit
from polysched.frontend.tracing.tracers import Tensor
from polysched.model.dtypes import BOOL
from polysched.model.index import ONE, Index, index


def writable(target: Any) -> Tensor:
    if isinstance(target, np.ndarray) or (isinstance(target, Tensor) and not target.writeable):
        raise Unsupported("writing to a broadcast view, or to an array that the function neither made nor was given")
    if not isinstance(target, Tensor) or target.scalar:
        raise TypeError("Only an array can be written to.")
    return target


def store(recorder: Recorder, target: Any, value: Any, mask: Any = True) -> None:
    """`target[...] = value` where `mask` holds, with both broadcast, and any cast allowed."""
    if is_union_array(value):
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


def write_out(recorder: Recorder, result: Any, out: Any, casting: Any = "same_kind", mask: Any = True) -> Any:
    """`result`, or `out` after it has received `result`."""
    if out is None:
        return result
    check_cast(recorder, result.dtype, writable(out).dtype, casting)
    for when, case in result.cases if is_union_array(result) else ():
        if not np.can_cast(case.dtype, out.dtype, casting):
            recorder.assertion(negate(read(recorder, when, BOOL)), f"cannot cast {case.dtype} to {out.dtype}")
    fit(recorder.facts, result.extents, out.extents)
    store(recorder, out, result, mask)
    return out
