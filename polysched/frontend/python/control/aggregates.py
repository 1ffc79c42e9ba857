"""Python's `sum`, `math.prod`, `all`, `any`, `min` and `max` of traced values."""

import math
import operator
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.numpy.reducing import fold
from polysched.frontend.numpy.ufuncs import resolve
from polysched.frontend.python.control.conditions import condition_of, merge_numbers, merge_union
from polysched.frontend.python.numbers.int_arithmetic import stays_index
from polysched.frontend.python.numbers.scalar_functions import number, to_bool
from polysched.frontend.tracing import unions
from polysched.frontend.tracing.booleans import both_true, negated
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.conversions import can_hold, operand, read
from polysched.frontend.tracing.dtype_rules import PYTHON_INT, dtype_of, kind_of
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.int_bounds import EXACT_IN_FLOAT
from polysched.frontend.tracing.memory_order import iterator_order
from polysched.frontend.tracing.python_ints import abs_bound, common_bound, legalised
from polysched.frontend.tracing.queries import is_array, is_constant, is_number, is_python_number, is_traced
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.shape_rules import aligned, broadcast, shape_of
from polysched.frontend.tracing.tracers import Case, Size, Tensor, exact_index, scalar, size
from polysched.model.dtypes import BOOL, is_complex, is_float, is_inexact
from polysched.model.expressions import Apply, test, where
from polysched.model.index import ZERO, Index, at_least


@handles(sum)
def _sum(recorder: Recorder, values: Any, start: Any = 0) -> Any:
    """`start + values[0] + values[1] + ...`, in the dtype of the first addition, which the others keep."""
    if not isinstance(values, Tensor):
        return reduce(operator.add, values, start)
    if not values.ndim:
        raise TypeError("A scalar cannot be gone through.")
    facts, start, count, row = recorder.facts, operand(recorder, start), values.extents[0], values.extents[1:]
    is_zero = (
        is_number(start) and not is_traced(start) and start == 0 and not np.signbit([start.real, start.imag]).any()
    )
    if (has_terms := facts.settled("a sum", at_least(count, 1))) is False:
        return start
    dtype = resolve(recorder, np.add, [start, values])[-1]
    apart = is_zero or not is_inexact(dtype)  # Whether `start` may as well be added last.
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
        cases = [Case(both_true(side, own), x) for side, value in sides for own, x in unions.cases_of(recorder, value)]
        is_alike = len({kind_of(case.value) for case in cases}) == 1
        if is_alike:
            return total
        return unions.union_number(recorder, unions.unified_of(total), unions.grouped_by_kind(recorder, cases))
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


def _as_number(recorder: Recorder, value: Any) -> Any:
    value = number(recorder, value)
    return value[()] if is_array(value) else legalised(recorder, unions.narrowed(recorder, value))


def _better_number(recorder: Recorder, greatest: bool, a: Any, b: Any) -> Any:
    values = [case.value for side in (a, b) for case in unions.cases_of(recorder, side)]
    kinds, dtype = set(map(kind_of, values)), unions.unified_type(recorder, [a, b])
    # Rounding keeps numbers in order, so the unified values can be compared, unless a comparison rounds more coarsely.
    unified = None
    if is_complex(dtype):
        return merge_numbers(recorder, condition_of(recorder, b > a if greatest else b < a), b, a)
    if is_float(dtype):
        if all(kind[0] == dtype for kind in kinds if is_float(kind[0]) and not kind[1]) or len(values) == 2:
            x, y = read(recorder, a, dtype), read(recorder, b, dtype)
            unified = scalar(recorder, where(test("greater" if greatest else "less", y, x), y, x))
    elif all(can_hold(recorder, dtype, value) for value in values):
        operands = read(recorder, a, dtype), read(recorder, b, dtype)
        unified = scalar(recorder, Apply(dtype, "maximum" if greatest else "minimum", operands))
    if unified is not None and len(kinds) == 1:
        bound = _extreme_bound(recorder, a, b, unified) if kinds == {PYTHON_INT} else None
        return replace(unified, weak=is_python_number(a), abs_bound=bound)
    beats = condition_of(recorder, b > a if greatest else b < a)
    if beats.decided is not None:
        return b if beats.decided else a
    if unified is None:
        return merge_numbers(recorder, beats, b, a)
    # A constant that another certainly beats is no case of the result.
    order = operator.gt if greatest else operator.lt
    of_b, of_a = unions.cases_of(recorder, b), unions.cases_of(recorder, a)
    winners = [c for c in of_b if not (is_constant(a) and is_constant(c.value)) or order(c.value, a)]
    keepers = [c for c in of_a if not (is_constant(b) and is_constant(c.value) and order(b, c.value))]
    return merge_union(recorder, beats, winners, keepers, unified)


def _extreme_bound(recorder: Recorder, a: Any, b: Any, result: Tensor) -> Index:
    """Clamping an int between two constants bounds it, however large it was."""
    bound, clamped = common_bound(recorder, a, b), abs_bound(recorder, result)
    return clamped if clamped.constant <= EXACT_IN_FLOAT else bound


@handles(max, bind=True)
@handles(min, bind=False)
def _extreme(greatest: bool, recorder: Recorder, *values: Any) -> Any:
    """Python's `max` and `min` keep the first of two values unless the second beats it, which a NaN never does."""

    def better(a: Any, b: Any) -> Any:
        if all(isinstance(value, Size | int) and dtype_of(value) != BOOL for value in (a, b)):
            found = (recorder.facts.greatest if greatest else recorder.facts.least)(*map(exact_index, (a, b)))
            if stays_index(recorder, found):
                return size(recorder, found)
        if not (is_number(a) or is_array(a)):
            raise Unsupported(f"min or max of values of type {type(a).__name__}", hint="Use np.argmin or np.argmax.")
        return _better_number(recorder, greatest, *(_as_number(recorder, value) for value in (a, b)))

    if len(values) == 1 and isinstance(items := values[0], Tensor) and items.ndim == 1:
        name = "max" if greatest else "min"
        if not is_inexact(items.dtype):
            return getattr(items, name)()
        return better(items[0], HANDLERS[getattr(np, f"nan{name}")](recorder, items))
    return reduce(better, values[0] if len(values) == 1 else values)
