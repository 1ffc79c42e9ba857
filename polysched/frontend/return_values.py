"""What the function returned, as the signature describes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.tracing.conversions import converted, copied, from_constant
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.memory_order import order_like, placement
from polysched.frontend.tracing.queries import is_python_number, is_union_array
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Case, Masked, Size, Tensor, Tracer, whole
from polysched.frontend.tracing.unions import cases_of
from polysched.model.dtypes import BOOL
from polysched.model.index import ZERO, all_of, at_least, select
from polysched.model.signature import ArrayResult, ConstantResult, Result, Results, SizeResult

_CONSTANTS = (type(None), bool, int, float, complex, str, np.generic, np.dtype, np.ufunc, type, Enum)


def describe_result(recorder: Recorder, value: Any, returned: list[str]) -> Result:
    """For a leaf. `returned` gains the storage of its arrays. The result calls arrays by their storage's key."""
    if isinstance(value, Size) and recorder.facts.data_sizes.among(value.value):
        value = converted(recorder, value, dtype_of(value))
    if isinstance(value, Size) and not value.boolean:
        return SizeResult(value.value)
    if isinstance(value, _CONSTANTS):
        return ConstantResult(value)
    if isinstance(value, Tensor) and (number := _composite_number(recorder, value, returned)) is not None:
        return number
    if isinstance(value, Tensor) and value.item_kinds is not None:  # It stands for a list that a loop has appended to.
        return Results("rows", (describe_result(recorder, replace(value, item_kinds=None), returned),))
    if is_union_array(value):
        return _choice(recorder, value.cases, returned)
    if isinstance(value, Size):
        value = converted(recorder, value, BOOL)
    elif type(value) is np.ndarray:
        value = from_constant(recorder, value)
    if isinstance(value, Masked):
        value.compact()
    if not isinstance(value, Tensor):
        hint = "Return arrays and numbers, in tuples, lists, dicts or dataclasses."
        kind = "range" if isinstance(value, Tracer) else type(value).__name__
        raise Unsupported(f"returning a value of type {kind}", hint=hint)
    if value.storage.is_kept:
        value = copied(value, order_like(value))
    if recorder.facts.data_sizes.among(*value.extents):
        return _cut(recorder, value, returned)
    placed = None if value.is_whole else placement(value)
    if placed is not None and recorder.facts.data_sizes.among(*placed[0], placed[1], *value.storage.extents):
        placed = None
    if placed is None and not value.is_whole:
        value = copied(value)
    returned.append(value.storage.key)
    if placed is None:
        return ArrayResult(value.storage.key, scalar=value.scalar)
    facts = recorder.facts
    shape, (strides, offset) = tuple(map(facts.length, value.extents)), placed
    if offset != ZERO:  # An empty slice may start past the end.
        is_filled = all_of(*(at_least(extent, 1) for extent in shape))
        known = facts.settled("a choice between sizes", is_filled)
        offset = select(is_filled, offset, ZERO) if known is None else offset if known else ZERO
    return ArrayResult(value.storage.key, shape, strides, offset, value.scalar, value.dtype if value.lens else None)


def _cut(recorder: Recorder, value: Tensor, returned: list[str]) -> Result:
    """An array whose shape comes from data. It is made at its capacity, and the host cuts it."""
    array = value if value.is_whole else copied(value, order_like(value))
    returned.append(array.storage.key)
    lengths = []
    for extent in array.extents:
        length = recorder.facts.length(extent)
        if length.atom in recorder.facts.data_sizes:
            lengths.append(describe_result(recorder, whole(recorder, recorder.storage[str(length)], True), returned))
        else:
            lengths.append(describe_result(recorder, Size(recorder, length), returned))
    return Results("cut", (ArrayResult(array.storage.key), *lengths))


def _composite_number(recorder: Recorder, value: Tensor, returned: list[str]) -> Result | None:
    """A number that no one dtype holds, or whose dtype depends on the path. The host puts it together."""
    if value.wide is not None:
        return Results("wide", tuple(describe_result(recorder, x, returned) for x in (value.wide.high, value.wide.low)))
    if value.unified is None:
        return None
    cases = cases_of(recorder, value)
    # A Python number that is equal to a value of the one NumPy type may as well be returned as that.
    dtypes = {dtype_of(case.value) for case in cases if not is_python_number(case.value)}
    if value.exact and dtypes <= {value.dtype}:
        return None
    return _choice(recorder, cases, returned)


def _choice(recorder: Recorder, cases: Sequence[Case], returned: list[str]) -> Result:
    result = describe_result(recorder, cases[-1].value, returned)
    for when, case in reversed(cases[:-1]):
        is_static = isinstance(when, Size) and not recorder.facts.data_sizes.among(when.value)
        test = SizeResult(when.value) if is_static else describe_result(recorder, when, returned)
        result = Results("choice", (test, describe_result(recorder, case, returned), result))
    return result


def renamed(result: Result, names: Mapping[str, str]) -> Result:
    if isinstance(result, Results):
        return replace(result, items=tuple(renamed(item, names) for item in result.items))
    return replace(result, array=names[result.array]) if isinstance(result, ArrayResult) else result
