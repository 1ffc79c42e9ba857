"""Numbers whose type depends on the path that the program takes.

After `s = 0.1` and `if c: s = x[i]`, `s` is a Python float or a float32, and `s * 3` is rounded accordingly. Such a
number is an `Either`: a case for each type, and a carrier that has them all in one dtype. These say the same twice. A
reader takes the carrier wherever that gives Python's answer, and what nobody reads is dead code. So the usual
`max(x[i], 0.0)` costs what one float32 does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.magnitudes import wider
from polysched.frontend.tracing.operands import by_case, common_type, constants_of, dtype_of, holds, read
from polysched.frontend.tracing.record import Recorder
from polysched.frontend.tracing.shapes import kept_order
from polysched.frontend.tracing.values import (
    GIVE_A_DTYPE,
    Case,
    Either,
    Size,
    Tensor,
    Wide,
    either_of,
    is_python_number,
    scalar,
    whole,
)
from polysched.frontend.tracing.words import (
    cast,
    is_python_int,
    is_wide,
    lowered,
    narrow_int,
    reach,
    test,
    wide_int,
    words_of,
)
from polysched.model.dtypes import BOOL, FLOAT64, INT64, UINT64, DType, is_float
from polysched.model.expressions import Expression, constant
from polysched.model.index import all_of, at_least, negation

# A number's dtype, and whether it is Python's.
Kind = tuple[DType, bool]
PYTHON_INT: Kind = INT64, True
# Makes the expression that picks one of some numbers, given how to read each.
Chooser = Callable[[Callable[[Any], Expression]], Expression]


def kind_of(value: Any) -> Kind:
    return PYTHON_INT if is_python_int(value) else (dtype_of(value), is_python_number(value))


def kind_order(kind: Kind) -> tuple[bool, bool, int, str]:
    """Python's come first, and the one that the others are promoted to last."""
    dtype, weak = kind
    return not weak, is_float(dtype), dtype.itemsize, dtype.name


def one_of(kind: Kind) -> Any:
    dtype, weak = kind
    return dtype.type(1).item() if weak else dtype.type(1)


def is_constant(value: Any) -> bool:
    return not isinstance(value, Size | Tensor)


def is_same_constant(a: Any, b: Any) -> bool:
    """Tells 0.0 from -0.0 and from 0, and a NaN is itself."""
    return is_constant(a) and type(a) is type(b) and repr(a) == repr(b)


def both_true(a: Any, b: Any) -> Any:
    """`a and b` of Python bools."""
    if isinstance(a, bool) or isinstance(b, bool):
        known, other = (a, b) if isinstance(a, bool) else (b, a)
        return other if known else False
    return a & b


def any_true(conditions: Iterable[Any]) -> Any:
    conditions = [condition for condition in conditions if condition is not False]
    if any(condition is True for condition in conditions):
        return True
    return reduce(lambda a, b: a | b, conditions) if conditions else False


def untrue(condition: Any) -> Any:
    if isinstance(condition, Size):
        return replace(condition, value=negation(condition.value))
    if isinstance(condition, Tensor):
        return scalar(condition.recorder, test("logical_not", condition.at()), weak=True)
    return not condition


def is_possible(recorder: Recorder, when: Any) -> bool:
    return not recorder.facts.proves(negation(when.value)) if isinstance(when, Size) else when is not False


def cases_of(recorder: Recorder, value: Any) -> list[Case]:
    """The cases that may apply here. A value of one type has one."""
    if (either := either_of(value)) is None:
        return [Case(True, value)]
    cases = [case for case in either.cases if is_possible(recorder, case.when)] or [either.cases[-1]]
    return cases if len(cases) > 1 else [Case(True, cases[0].value)]


def narrowed(recorder: Recorder, value: Any) -> Any:
    """`value`, as a number of one type if only one is possible here."""
    first, *others = cases_of(recorder, value)
    return value if others else first.value


def carrier_of(value: Any) -> Any:
    return value if (either := either_of(value)) is None else either.carrier


def carrier_type(recorder: Recorder, values: Sequence[Any]) -> DType:
    """NumPy's promotion of `values`, but int64 where a Python int among them may not fit that."""
    dtype = common_type(*map(carrier_of, values))
    if is_float(dtype) or dtype == UINT64:
        return dtype
    cases = (case for value in values for case in cases_of(recorder, value))
    return dtype if all(holds(recorder, dtype, case.value) for case in cases) else INT64


def selected(recorder: Recorder, values: Sequence[Any], choose: Chooser) -> Any:
    """One of some numbers of one kind."""
    if all(value is values[0] or is_same_constant(values[0], value) for value in values):
        return values[0]
    dtype, weak = kind = kind_of(values[0])
    if kind != PYTHON_INT:
        return scalar(recorder, choose(lambda value: read(recorder, value, dtype)), weak)
    bound = wider(recorder.facts, *(reach(recorder, value) for value in values))
    if not any(is_wide(lowered(recorder, value)) for value in values):
        return narrow_int(recorder, choose(lambda value: read(recorder, value, INT64)), bound)
    high, low = choose(lambda value: words_of(recorder, value)[0]), choose(lambda value: words_of(recorder, value)[1])
    return wide_int(recorder, high, low, bound)


def grouped(recorder: Recorder, cases: Sequence[Case]) -> list[Case]:
    """One case for each kind."""
    found = []
    for kind in dict.fromkeys(kind_of(case.value) for case in cases):
        alike = [case for case in cases if kind_of(case.value) == kind]
        value = selected(recorder, [case.value for case in alike], partial(by_case, recorder, alike))
        found.append(Case(any_true(case.when for case in alike), value))
    return found


def from_carrier(recorder: Recorder, carrier: Tensor, kind: Kind) -> Tensor:
    """A case that the carrier holds exactly."""
    dtype, weak = kind
    if dtype == carrier.dtype:
        return replace(carrier, weak=weak)
    return scalar(recorder, cast(carrier.at(), dtype), weak)


def either(recorder: Recorder, carrier: Tensor, cases: Sequence[Case]) -> Any:
    """The number that has these cases, each of a kind of its own, and this carrier."""
    cases = sorted(cases, key=lambda case: kind_order(kind_of(case.value)))
    held = [holds(recorder, carrier.dtype, case.value) for case in cases]
    # An integer carrier reports a fault for a value that it cannot hold, so then no case may depend on it.
    if all(held) or is_float(carrier.dtype):
        cases = [_shared(recorder, carrier, case) if fits else case for case, fits in zip(cases, held, strict=True)]
        if len(cases) == 2 and held[0] and _stands_out(*cases):
            cases = told_apart(recorder, carrier, cases)
    if len(cases) == 1:
        return cases[0].value
    carrier = replace(carrier, weak=all(is_python_number(case.value) for case in cases), reach=None)
    strict = (
        carrier
        if all(held)
        else _strictly(recorder, carrier, [c for c, fits in zip(cases, held, strict=True) if not fits])
    )
    return replace(strict, either=Either(carrier, tuple(cases), exact=all(held)))


def _shared(recorder: Recorder, carrier: Tensor, case: Case) -> Case:
    """The case by way of the carrier, unless more is known of it as it is."""
    if not isinstance(case.value, Tensor) or constants_of(recorder, case.value):
        return case
    if kind_of(case.value) == (FLOAT64, True) and not interval(recorder, case.value.at()).magnitude:
        return case
    value = from_carrier(recorder, carrier, kind_of(case.value))
    return Case(case.when, replace(value, reach=reach(recorder, case.value) if is_python_int(value) else None))


def _stands_out(first: Case, second: Case) -> bool:
    """Whether the first case is a constant that the second cannot be equal to, as -1 is beside uint8."""
    dtype = dtype_of(second.value)
    if not (isinstance(first.when, Tensor) and is_constant(first.value) and dtype.kind in "iu"):
        return False
    return bool(first.value < np.iinfo(dtype).min or first.value > np.iinfo(dtype).max)


def told_apart(recorder: Recorder, carrier: Tensor, cases: Sequence[Case]) -> list[Case]:
    """Two cases, where the carrier is equal to the first one's constant just when that applies."""
    first, second = cases
    applies = scalar(recorder, test("equal", carrier.at(), constant(first.value, carrier.dtype)), weak=True)
    return [Case(applies, first.value), Case(untrue(applies), second.value)]


def _strictly(recorder: Recorder, carrier: Tensor, lossy: Sequence[Case]) -> Tensor:
    """The carrier for whatever knows nothing of cases: it is a fault to read it where it has lost something."""
    value: Expression = carrier.at()
    for when, original in lossy:
        dtype = dtype_of(original)
        with recorder.supposing(read(recorder, when, BOOL)):
            own = read(recorder, original, dtype)
            kept = test("equal", cast(carrier.at(), dtype), own)
            kept = test("logical_or", kept, test("isnan", own)) if is_float(carrier.dtype) else kept
        excused = test("logical_or", kept, test("logical_not", read(recorder, when, BOOL)))
        fault = f"a value whose type depends on the path taken is used as {carrier.dtype}, which cannot hold it,"
        value = recorder.checked(value, excused, fault)
    return scalar(recorder, value, carrier.weak)


def with_variants(recorder: Recorder, cases: Sequence[Case]) -> Tensor:
    """The array that is one of these, each of a dtype of its own. What knows nothing of variants needs the first."""
    cases = [case for case in cases if _matters(recorder, case)] or cases[:1]
    when, first = cases[0]
    if len(cases) == 1:
        array: Tensor = first
        return array
    recorder.has_variants = True
    value = recorder.reported(first.at(), read(recorder, when, BOOL), other_dtype(first.dtype))
    copy = recorder.define(value, first.extents, kept_order(first.ndim, [first]))
    recorder.alias(first.storage, copy, "this use of an array whose dtype depends on data", GIVE_A_DTYPE)
    return replace(whole(recorder, copy), variants=tuple(cases))


def other_dtype(needed: DType) -> str:
    return f"give dtype= or convert a value whose type depends on the path taken: it is not {needed}, as is needed"


def _matters(recorder: Recorder, variant: Case) -> bool:
    """Where sizes decide, an example settles it, and an array with no elements may have either dtype."""
    if not isinstance(variant.when, Size):
        return variant.when is not False
    facts, when = recorder.facts, variant.when.value
    is_filled = all_of(when, *(at_least(extent, 1) for extent in variant.value.extents))
    return not facts.proves(negation(is_filled)) and facts.settled("a dtype", when) is not False


def variant_in(array: Tensor, dtype: DType) -> Case:
    """If the array has none of this dtype, one that is never the real one."""
    if (found := variants_of(array).get(dtype)) is not None:
        return found
    zeros = array.recorder.define(constant(0, dtype), array.extents, kept_order(array.ndim, [array]))
    return Case(False, whole(array.recorder, zeros))


def variants_of(array: Tensor) -> dict[DType, Case]:
    return {case.value.dtype: case for case in array.variants or [Case(True, array)]}


def with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """A number with `change` applied to each `Size` in it, and to each tensor once that has its new parts."""
    if not isinstance(value, Tensor):
        return change(value) if isinstance(value, Size) else value
    inner = partial(with_parts, change=change)
    if value.either is not None:
        cases = tuple(Case(inner(when), inner(part)) for when, part in value.either.cases)
        value = replace(value, either=replace(value.either, carrier=inner(value.either.carrier), cases=cases))
    if value.variants:
        value = replace(value, variants=tuple(Case(inner(when), inner(part)) for when, part in value.variants))
    if value.wide is not None:
        value = replace(value, wide=Wide(inner(value.wide.high), inner(value.wide.low)))
    return change(replace(value, real=inner(value.real)))
