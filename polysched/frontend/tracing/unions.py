"""Union types: numbers and arrays whose type depends on the path that the program takes.

After `s = 0.1` and `if c: s = x[i]`, `s` is a Python float or a float32, and `s * 3` is rounded accordingly. So `s` has
a `Case` for each type:

    cases      not c: 0.1 (Python's float)      c: x[i] (float32)
    unified    where(c, x[i], float32(0.1))

A number also has its *unified* value: the case that applies, converted to one dtype. It is `exact` if that changes no
case. A reader takes it wherever it gives Python's answer, and the unread cases are dead code. So the usual `max(x[i],
0.0)` costs what one float32 does.

An array has a case for each dtype, and no unified value. Its own storage is a copy of its first case.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polysched.frontend.tracing import dtype_rules, python_ints, queries
from polysched.frontend.tracing.booleans import any_true, is_possible, negated
from polysched.frontend.tracing.builders import any_holds, cast, negate
from polysched.frontend.tracing.conversions import array_like, by_case, can_hold, constants_of, converted, read
from polysched.frontend.tracing.dtype_rules import Kind
from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Case, Size, Tensor, Wide, scalar
from polysched.model.dtypes import BOOL, INT64, UINT64, DType, is_inexact
from polysched.model.expressions import Expression, constant, test
from polysched.model.index import all_of, at_least, negation

# Makes the expression that picks one of some numbers, given how to read each.
Chooser = Callable[[Callable[[Any], Expression]], Expression]


def cases_of(recorder: Recorder, value: Any) -> list[Case]:
    """The cases of a number that may apply here. One of a single type has one."""
    if not queries.is_union_number(value):
        return [Case(True, value)]
    cases = [case for case in value.cases if is_possible(recorder, case.when)] or [value.cases[-1]]
    return cases if len(cases) > 1 else [Case(True, cases[0].value)]


def cases_by_kind(recorder: Recorder, value: Any) -> dict[Kind, Case]:
    return {dtype_rules.kind_of(case.value): case for case in cases_of(recorder, value)}


def map_cases(recorder: Recorder, cases: Sequence[Case], call: Callable[[Any], Any]) -> list[Case]:
    """`call` of each case, traced as if in a branch."""
    results = []
    for when, value in cases:
        with recorder.predicated(read(recorder, when, BOOL)):
            results.append(Case(when, call(value)))
    return results


def as_traced(recorder: Recorder, number: Any) -> Any:
    """A number of one type as a tracer, even if it is a constant."""
    return number if queries.is_traced(number) else converted(recorder, number, *dtype_rules.kind_of(number))


def narrowed(recorder: Recorder, value: Any) -> Any:
    """`value`, as a number of one type if only one is possible here."""
    first, *others = cases_of(recorder, value)
    return value if others else first.value


def unified_of(value: Any) -> Any:
    return value.unified if queries.is_union_number(value) else value


def unified_type(recorder: Recorder, values: Sequence[Any]) -> DType:
    """NumPy's promotion of `values`, but int64 where a Python int among them may not fit that."""
    dtype = dtype_rules.common_type(*map(unified_of, values))
    if is_inexact(dtype) or dtype == UINT64:
        return dtype
    cases = (case for value in values for case in cases_of(recorder, value))
    return dtype if all(can_hold(recorder, dtype, case.value) for case in cases) else INT64


def select_number(recorder: Recorder, values: Sequence[Any], choose: Chooser) -> Any:
    """One of some numbers of one kind."""
    if all(value is values[0] or queries.is_same_constant(values[0], value) for value in values):
        return values[0]
    dtype, weak = kind = dtype_rules.kind_of(values[0])
    if kind != dtype_rules.PYTHON_INT:
        return scalar(recorder, choose(lambda value: read(recorder, value, dtype)), weak)
    bound = python_ints.common_bound(recorder, *values)
    if not any(python_ints.is_wide(python_ints.legalised(recorder, value)) for value in values):
        return python_ints.narrow_int(recorder, choose(lambda value: read(recorder, value, INT64)), bound)
    high = choose(lambda value: python_ints.limbs_of(recorder, value)[0])
    low = choose(lambda value: python_ints.limbs_of(recorder, value)[1])
    return python_ints.wide_int(recorder, high, low, bound)


def _select_case(recorder: Recorder, cases: Sequence[Case]) -> Any:
    """The value of the case that applies, where all are of one kind."""
    values = [case.value for case in cases]
    if not queries.is_array(values[-1]):
        return select_number(recorder, values, partial(by_case, recorder, cases))
    return values[-1] if len(values) == 1 else array_like(values[-1], by_case(recorder, cases, Tensor.at))


def grouped_by_kind(recorder: Recorder, cases: Sequence[Case]) -> list[Case]:
    """One case for each kind of number, or dtype of array."""
    groups = defaultdict(list)
    for case in cases:
        groups[dtype_rules.kind_of(case.value)].append(case)
    found = []
    for alike in groups.values():
        value = _select_case(recorder, alike)
        found.append(Case(any_true(case.when for case in alike), value))
    return found


def from_unified(recorder: Recorder, unified: Tensor, kind: Kind) -> Tensor:
    """The value of a case that `unified` holds exactly."""
    dtype, weak = kind
    if dtype == unified.dtype:
        return replace(unified, weak=weak)
    return scalar(recorder, cast(unified.at(), dtype), weak)


def union_number(recorder: Recorder, unified: Tensor, cases: Sequence[Case]) -> Any:
    """The number with these cases, each of a kind of its own. With only one, it is that case's value."""
    cases = sorted(cases, key=lambda case: dtype_rules.kind_order(dtype_rules.kind_of(case.value)))
    held = [can_hold(recorder, unified.dtype, case.value) for case in cases]
    # An integer unified value reports a fault for a value that it cannot hold, so then no case may depend on it.
    if all(held) or is_inexact(unified.dtype):
        cases = [_via_unified(recorder, unified, case) if held[n] else case for n, case in enumerate(cases)]
        if len(cases) == 2 and held[0] and _is_sentinel(*cases):
            cases = tagged_by_value(recorder, unified, cases)
    if len(cases) == 1:
        return cases[0].value
    unified = replace(unified, weak=all(queries.is_python_number(case.value) for case in cases), abs_bound=None)
    lossy = [case for case, fits in zip(cases, held, strict=True) if not fits]
    own = _checked_unified(recorder, unified, lossy) if lossy else unified
    return replace(own, cases=tuple(cases), unified=unified, exact=not lossy)


def _via_unified(recorder: Recorder, unified: Tensor, case: Case) -> Case:
    """The case as a cast of `unified`, unless that would hide that it is zero or one of a few constants."""
    if not isinstance(case.value, Tensor) or constants_of(recorder, case.value):
        return case
    kind = dtype_rules.kind_of(case.value)
    if kind == dtype_rules.PYTHON_FLOAT and not interval(recorder, case.value.at()).magnitude:
        return case
    value = from_unified(recorder, unified, kind)
    bound = python_ints.abs_bound(recorder, case.value) if queries.is_python_int(value) else None
    return Case(case.when, replace(value, abs_bound=bound))


def _is_sentinel(first: Case, second: Case) -> bool:
    """Whether the first case is a constant that the second cannot be equal to, as -1 is beside uint8."""
    dtype = dtype_rules.dtype_of(second.value)
    if not (isinstance(first.when, Tensor) and queries.is_constant(first.value) and dtype.kind in "iu"):
        return False
    return bool(first.value < np.iinfo(dtype).min or first.value > np.iinfo(dtype).max)


def tagged_by_value(recorder: Recorder, unified: Tensor, cases: Sequence[Case]) -> list[Case]:
    """Two cases, told apart by whether `unified` equals the first one's constant. That spares a tag."""
    first, second = cases
    applies = scalar(recorder, test("equal", unified.at(), constant(first.value, unified.dtype)), weak=True)
    return [Case(applies, first.value), Case(negated(applies), second.value)]


def _checked_unified(recorder: Recorder, unified: Tensor, lossy: Sequence[Case]) -> Tensor:
    """`unified` for code that ignores cases: reading it is a fault where it has lost a `lossy` one's value."""
    value: Expression = unified.at()
    for when, original in lossy:
        dtype = dtype_rules.dtype_of(original)
        with recorder.predicated(read(recorder, when, BOOL)):
            own = read(recorder, original, dtype)
            kept = test("equal", cast(unified.at(), dtype), own)
            kept = test("logical_or", kept, test("isnan", own)) if is_inexact(unified.dtype) else kept
        valid = any_holds(kept, negate(read(recorder, when, BOOL)))
        fault = f"a value whose type depends on the path taken is used as {unified.dtype}, which cannot hold it,"
        value = recorder.checked(value, valid, fault)
    return scalar(recorder, value, unified.weak)


def union_array(recorder: Recorder, cases: Sequence[Case]) -> Tensor:
    """The array with these cases, each of a dtype of its own. Code that ignores cases needs the first to apply."""
    cases = [case for case in cases if _may_occur(recorder, case)] or cases[:1]
    when, first = cases[0]
    if len(cases) == 1:
        array: Tensor = first
        return array
    recorder.has_union_arrays = True
    value = recorder.reported(first.at(), read(recorder, when, BOOL), other_dtype(first.dtype))
    copy = array_like(first, value)
    hint = "Give dtype= where the array is made, or convert the number that it is made from."
    recorder.alias(first.storage, copy.storage, "this use of an array whose dtype depends on data", hint)
    return replace(copy, cases=tuple(cases))


def other_dtype(needed: DType) -> str:
    return f"give dtype= or convert a value whose type depends on the path taken: it is not {needed}, as is needed"


def _may_occur(recorder: Recorder, case: Case) -> bool:
    """Whether an array's case matters. The example decides a condition on sizes, and an empty array needs none."""
    if not isinstance(case.when, Size):
        return case.when is not False
    facts, when = recorder.facts, case.when.value
    is_filled = all_of(when, *(at_least(extent, 1) for extent in case.value.extents))
    return not facts.proves(negation(is_filled)) and facts.settled("a dtype", when) is not False


def case_in(array: Tensor, dtype: DType) -> Case:
    """The case of an array with this dtype. If there is none, zeros that never apply."""
    return cases_by_dtype(array).get(dtype) or Case(False, array_like(array, constant(0, dtype)))


def cases_by_dtype(array: Tensor) -> dict[DType, Case]:
    return {case.value.dtype: case for case in (array.cases if queries.is_union_array(array) else [Case(True, array)])}


def with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """A number with `change` applied to each `Size` in it, and to each tensor once that has its new parts."""
    if not isinstance(value, Tensor):
        return change(value) if isinstance(value, Size) else value
    inner = partial(with_parts, change=change)
    cases = tuple(Case(inner(when), inner(part)) for when, part in value.cases)
    value = replace(value, cases=cases, unified=inner(value.unified))
    if value.wide is not None:
        value = replace(value, wide=Wide(inner(value.wide.high), inner(value.wide.low)))
    return change(replace(value, as_float=inner(value.as_float)))
