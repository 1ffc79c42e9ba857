"""Calls on values whose type depends on the path that the program takes, and the arrays that they make.

`np.full(n, max(x[0], 0.0))` is float64 if the Python float wins, and else has the dtype of `x`. So has `np.array` of a
list of such numbers if any does. Such an array is one *variant* for each dtype, with the condition under which it is
the real one. A call is traced on each, as if in a branch, and what nobody reads is dead code.

A number's cases are gone through in the same way, but only if the handler has had to `presume` one dtype for it. Most
just `read` it in a dtype that the other arguments decide, and `paths` sees to the operators.

The tensor's own storage is for whatever knows nothing of this. It is a copy of the first variant, and reading it is a
fault if that is not the real one.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.limits import OverLimit
from polysched.frontend.python.control.conditions import condition_of, merge
from polysched.frontend.tracing.choices import (
    Kind,
    any_true,
    both_true,
    cases_of,
    is_possible,
    kind_of,
    one_of,
    other_dtype,
    untrue,
    variants_of,
    with_variants,
)
from polysched.frontend.tracing.operands import converted, dtype_of, in_dtype, read
from polysched.frontend.tracing.record import Recorder
from polysched.frontend.tracing.values import (
    HANDLERS,
    Case,
    Either,
    Handler,
    Masked,
    Size,
    Tensor,
    dispatch,
    dispatch_on_numbers,
    handles,
    is_array,
    is_number,
    is_traced,
    mixed_in,
    varying_in,
)
from polysched.model.dtypes import BOOL, DType

# A call is traced for no more combinations of its numbers' types than this.
_MOST_COMBINATIONS = 64


def kinds_in(recorder: Recorder, item: Any) -> dict[Kind, Any]:
    """For each type that a number in a list, or in one of its items, may have: whether any has it.

    Nothing, if the list holds an array.
    """
    if isinstance(item, Tensor) and item.listed:
        return dict(item.listed)
    if is_number(item):
        return {kind_of(value): when for when, value in cases_of(recorder, item)}
    if not isinstance(item, tuple | list):
        return {}
    parts = [kinds_in(recorder, part) for part in item]
    if not all(parts):
        return {}
    kinds = dict.fromkeys(kind for part in parts for kind in part)
    return {kind: any_true(part.get(kind, False) for part in parts) for kind in kinds}


def from_list(recorder: Recorder, items: Any) -> Any:
    """The array that NumPy makes of a list, if data decides its dtype. Otherwise `items`."""
    present = kinds_in(recorder, items)
    if not any(isinstance(when, Tensor) for when in present.values()):
        return items
    conditions: dict[DType, list[Any]] = {}
    for count in range(1, len(present) + 1):
        for kinds in itertools.combinations(present, count):
            # Python's numbers alone may as well have the dtype that they would have beside the others.
            promoted = present if all(weak for _, weak in kinds) else kinds
            just_these = reduce(both_true, (when if kind in kinds else untrue(when) for kind, when in present.items()))
            if is_possible(recorder, just_these):
                conditions.setdefault(np.result_type(*(dtype for dtype, _ in promoted)), []).append(just_these)
    if len(conditions) == 1:
        return items if isinstance(items, Tensor) else HANDLERS[np.array](recorder, items, *conditions)
    usual, cases = np.result_type(*map(one_of, present)), []
    for dtype in sorted(conditions, key=lambda dtype: dtype != usual):
        when = any_true(conditions[dtype])
        with recorder.supposing(read(recorder, when, BOOL)):
            cases.append(Case(when, HANDLERS[np.array](recorder, items, dtype)))
    return with_variants(recorder, cases)


@handles(Either)
def _on_each_case(
    recorder: Recorder, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any], numbers: Sequence[Tensor]
) -> Any:
    """A call whose handler needs one type for each of `numbers`."""

    def call(values: dict[int, Any]) -> Any:
        return dispatch(handler, recorder, *_replaced(args, values), **_replaced(kwargs, values))

    def apart() -> Any:
        if math.prod(len(cases_of(recorder, number)) for number in numbers) <= _MOST_COMBINATIONS:
            # A handler may count on an argument being traced.
            cases = [
                Case(when, converted(recorder, x, *kind_of(x)) if not is_traced(x) else x)
                for when, x in cases_of(recorder, numbers[0])
            ]
            cases.sort(key=lambda case: dtype_of(case.value) != numbers[0].dtype)
            return _joined(recorder, _traced(recorder, cases, lambda value: call({id(numbers[0]): value})))
        if not (lists := _lists_in(recorder, (*args, *kwargs.values()))):
            raise _Apart
        return call(lists)

    def together() -> Any:
        for number in numbers:
            is_usual = any_true(when for when, x in cases_of(recorder, number) if dtype_of(x) == number.dtype)
            recorder.insist(read(recorder, is_usual, BOOL), other_dtype(number.dtype))
        return handler(recorder, *args, **kwargs)

    return _either_way(recorder, args, apart, together)


def _lists_in(recorder: Recorder, values: Sequence[Any]) -> dict[int, Tensor]:
    """The array for each list among `values`, or within them, whose dtype data decides."""
    found: dict[int, Tensor] = {}
    for value in values:
        if isinstance(value, tuple | list) and mixed_in(value):
            array = from_list(recorder, value)
            found |= _lists_in(recorder, value) if array is value else {id(value): array}
    return found


@handles(Case)
def _on_each_variant(recorder: Recorder, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call with an argument that has variants."""
    given = varying_in((args, kwargs))
    if handler is HANDLERS[operator.setitem] and len(given) == 1 and given[0] is args[2] and given[0] is not args[0]:
        return handler(recorder, *args[:2], in_dtype(recorder, args[2], args[0].dtype))  # One store does for all.
    leader = given[0].variants
    # The results of one list have the same conditions, and so go through their variants together.
    alike = [array for array in given if _have_same_conditions(array.variants, leader)]

    def call(position: int) -> Any:
        chosen = {id(array): array.variants[position].value for array in alike}
        return dispatch(handler, recorder, *_replaced(args, chosen), **_replaced(kwargs, chosen))

    def apart() -> Any:
        cases = _traced(recorder, [Case(when, position) for position, (when, _) in enumerate(leader)], call)
        for array in alike:
            if all(result is own for (_, result), (_, own) in zip(cases, array.variants, strict=True)):
                return array
        if not _is_view(cases[0].value, alike):
            return _joined(recorder, cases)
        plain = {id(array): replace(array, variants=()) for array in given}
        return _as_views(handler(recorder, *_replaced(args, plain), **_replaced(kwargs, plain)), cases)

    def together() -> Any:
        result = dispatch_on_numbers(handler, recorder, args, kwargs)
        for array in given if isinstance(result, int | np.dtype) else ():  # No element is read for these.
            recorder.insist(read(recorder, array.variants[0].when, BOOL), other_dtype(array.dtype))
        return result

    return _either_way(recorder, args, apart, together)


def _have_same_conditions(ours: Sequence[Case], theirs: Sequence[Case]) -> bool:
    return len(ours) == len(theirs) and all(a.when is b.when for a, b in zip(ours, theirs, strict=True))


def _traced(recorder: Recorder, cases: Sequence[Case], call: Callable[[Any], Any]) -> list[Case]:
    """`call` of each case, as if in a branch."""
    results = []
    for when, value in cases:
        with recorder.supposing(read(recorder, when, BOOL)):
            results.append(Case(when, call(value)))
    return results


def _either_way(recorder: Recorder, args: Sequence[Any], apart: Callable[[], Any], together: Callable[[], Any]) -> Any:
    """Trace a call for each type `apart`. Failing that, do so for the usual one, and let the others be faults."""
    if not any(isinstance(arg, Iterator) for arg in args):
        checkpoint = recorder.checkpoint()
        try:
            return apart()
        except OverLimit:
            raise
        except (ArgumentError, Unsupported, TypeError, ValueError, _Apart):
            recorder.roll_back(checkpoint)
    return together()


class _Apart(Exception):
    """No one value stands for the results, as none does for two dtypes."""


def _replaced(value: Any, arrays: dict[int, Any]) -> Any:
    if id(value) in arrays:
        return arrays[id(value)]
    if isinstance(value, Masked):
        return replace(value, values=_replaced(value.values, arrays))
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, arrays) for item in value)
    if type(value) is dict:
        return {key: _replaced(item, arrays) for key, item in value.items()}
    return value


def _is_view(result: Any, arrays: Sequence[Tensor]) -> bool:
    if isinstance(result, tuple | list):
        return any(_is_view(item, arrays) for item in result)
    return is_array(result) and any(result.storage is array.variants[0].value.storage for array in arrays)


def _as_views(plain: Any, cases: Sequence[Case]) -> Any:
    """`plain`, which is made of views of the tensors' own storage, with the same views of their variants."""
    if isinstance(plain, tuple | list):
        return type(plain)(_as_views(item, _items_at(cases, n)) for n, item in enumerate(plain))
    if not all(is_array(value) and not value.variants for _, value in cases):
        raise _Apart
    return plain if plain.is_same_view(cases[0].value) else replace(plain, variants=tuple(cases))


def _items_at(cases: Sequence[Case], position: int) -> list[Case]:
    return [Case(when, items[position]) for when, items in cases]


def _joined(recorder: Recorder, cases: Sequence[Case]) -> Any:
    """One value for the results of the variants."""
    first = cases[0].value
    if isinstance(first, Size):
        return first
    if type(first) in (tuple, list):
        return type(first)(_joined(recorder, _items_at(cases, n)) for n in range(len(first)))
    if first is None or first is NotImplemented or isinstance(first, int | np.dtype):
        if any(value != first for _, value in cases):
            raise _Apart
        return first
    if is_number(first):
        return _one_of(recorder, cases)
    if isinstance(first, Masked):
        return replace(first, values=_joined(recorder, [Case(when, masked.values) for when, masked in cases]))
    if not is_array(first):
        raise _Apart
    by_dtype: dict[DType, list[Case]] = {}
    for outer, array in cases:
        for when, value in variants_of(array).values():
            by_dtype.setdefault(value.dtype, []).append(Case(both_true(outer, when), value))
    found = [Case(any_true(case.when for case in group), _one_of(recorder, group)) for group in by_dtype.values()]
    return with_variants(recorder, found)


def _one_of(recorder: Recorder, cases: Sequence[Case]) -> Any:
    found = cases[-1].value
    for when, value in reversed(cases[:-1]):
        found = merge(recorder, condition_of(recorder, when), value, found)
    return found
