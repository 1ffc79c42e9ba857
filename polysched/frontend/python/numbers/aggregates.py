"""Python's `sum`, `math.prod`, `all` and `any` of traced values."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from polysched.frontend.numpy.reducing import fold
from polysched.frontend.numpy.ufuncs import resolve
from polysched.frontend.python.numbers.scalar_functions import to_bool
from polysched.frontend.tracing.booleans import both_true, negated
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.conversions import operand, read
from polysched.frontend.tracing.dtype_rules import kind_of
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.memory_order import iterator_order
from polysched.frontend.tracing.queries import is_array, is_number, is_traced, shape_of
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.shape_rules import aligned, broadcast
from polysched.frontend.tracing.tracers import Case, Tensor, size
from polysched.frontend.tracing.unions import cases_of, grouped_by_kind, unified_of, union_number
from polysched.model.dtypes import is_float
from polysched.model.index import ZERO, Index, at_least


@handles(sum)
def _sum(recorder: Recorder, values: Any, start: Any = 0) -> Any:
    """`start + values[0] + values[1] + ...`, in the dtype of the first addition, which the others keep."""
    if not isinstance(values, Tensor):
        return reduce(operator.add, values, start)
    if not values.ndim:
        raise TypeError("A scalar cannot be gone through.")
    facts, start, count, row = recorder.facts, operand(recorder, start), values.extents[0], values.extents[1:]
    is_zero = is_number(start) and not is_traced(start) and start == 0 and math.copysign(1, start) > 0
    if (has_terms := facts.settled("a sum", at_least(count, 1))) is False:
        return start
    dtype = resolve(recorder, np.add, [start, values])[-1]
    apart = is_zero or not is_float(dtype)  # Whether `start` may as well be added last.
    shape = row if apart else broadcast(facts, shape_of(start), row)
    *point, position = axes(len(shape) + 1)
    term = cast(values.at([position, *aligned(facts, row, shape, point)]), dtype)
    order = iterator_order(len(shape), [None if apart else start, values.view(row, [ZERO, *axes(len(row))])])
    total = fold(recorder, "add", term, shape, (count,), order, None if apart else read(recorder, start, dtype, shape))
    total = start + total if apart and not (type(start) is int and is_zero) else total
    return total if has_terms else _unless_empty(recorder, at_least(count, 1), total, start)


def _unless_empty(recorder: Recorder, has_terms: Index, total: Tensor, start: Any) -> Any:
    """With no terms the sum is `start` itself. A number can have either type, but an array has one shape and dtype."""
    if is_number(total) and is_number(start):
        when = size(recorder, has_terms, boolean=True)
        sides = (negated(when), start), (when, total)
        cases = [Case(both_true(side, own), x) for side, value in sides for own, x in cases_of(recorder, value)]
        is_alike = len({kind_of(case.value) for case in cases}) == 1
        return total if is_alike else union_number(recorder, unified_of(total), grouped_by_kind(recorder, cases))
    is_alike = is_array(start) and (start.dtype, start.extents) == (total.dtype, total.extents)
    if not is_alike and not recorder.facts.varies(has_terms):
        recorder.facts.require("a sum of rows", has_terms)
    return total


@handles(math.prod)
def _prod(recorder: Recorder, values: Any, *, start: Any = 1) -> Any:
    return reduce(operator.mul, values, start)


@handles(all, bind="all")
@handles(any, bind="any")
def _quantify(name: str, recorder: Recorder, values: Any) -> Any:
    if isinstance(values, Tensor) and values.ndim == 1:
        return to_bool(recorder, getattr(values, name)())
    join = operator.and_ if name == "all" else operator.or_
    return reduce(join, (to_bool(recorder, value) for value in values), name == "all")
