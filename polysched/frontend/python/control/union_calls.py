"""Union splitting for any call but a ufunc's or an operator's, and lists whose items have union types.

`np.full(n, max(x[0], 0.0))` is float64 if the Python float wins, and else has the dtype of `x`. So has `np.array` of a
list of such numbers. A call that gets a union array is traced for each case, as if in a branch, and what nobody reads
is dead code.

A call is split on a union number only if its handler has called `assume_type`. Most handlers just `read` the number in
a dtype that the other arguments decide.
"""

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
from polysched.frontend.python.control.conditions import merge_cases
from polysched.frontend.tracing import tracers, unions
from polysched.frontend.tracing.booleans import any_true, both_true, is_possible, negated
from polysched.frontend.tracing.conversions import in_dtype, read
from polysched.frontend.tracing.dtype_rules import Kind, dtype_of, kind_of, unit_of
from polysched.frontend.tracing.handlers import HANDLERS, Handler, handles
from polysched.frontend.tracing.queries import is_array, is_number
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Case, Masked, Size, Tensor
from polysched.model.dtypes import BOOL, DType

# A call is traced for no more combinations of its numbers' types than this.
_MOST_COMBINATIONS = 64


def kinds_in(recorder: Recorder, item: Any) -> dict[Kind, Any]:
    """For each type that a number in a list, or in one of its items, may have: whether any has it.

    Nothing, if the list holds an array.
    """
    if isinstance(item, Tensor) and item.item_kinds:
        return dict(item.item_kinds)
    if is_number(item):
        return {kind_of(value): when for when, value in unions.cases_of(recorder, item)}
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
            just_these = reduce(both_true, (when if kind in kinds else negated(when) for kind, when in present.items()))
            if is_possible(recorder, just_these):
                conditions.setdefault(np.result_type(*(dtype for dtype, _ in promoted)), []).append(just_these)
    if len(conditions) == 1:
        return items if isinstance(items, Tensor) else HANDLERS[np.array](recorder, items, *conditions)
    usual, cases = np.result_type(*map(unit_of, present)), []
    for dtype in sorted(conditions, key=lambda dtype: dtype != usual):
        when = any_true(conditions[dtype])
        with recorder.predicated(read(recorder, when, BOOL)):
            cases.append(Case(when, HANDLERS[np.array](recorder, items, dtype)))
    return unions.union_array(recorder, cases)


@handles(tracers.SPLIT_NUMBERS)
def _split_numbers(
    recorder: Recorder, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any], numbers: Sequence[Tensor]
) -> Any:
    """A call whose handler needs one type for each of `numbers`."""

    def call(values: dict[int, Any]) -> Any:
        return tracers.dispatch(handler, recorder, *_replaced(args, values), **_replaced(kwargs, values))

    def split() -> Any:
        if math.prod(len(unions.cases_of(recorder, number)) for number in numbers) <= _MOST_COMBINATIONS:
            # A handler may count on an argument being traced.
            cases = [Case(when, unions.as_traced(recorder, x)) for when, x in unions.cases_of(recorder, numbers[0])]
            cases.sort(key=lambda case: dtype_of(case.value) != numbers[0].dtype)
            return _joined(recorder, unions.map_cases(recorder, cases, lambda value: call({id(numbers[0]): value})))
        if not (lists := _lists_in(recorder, (*args, *kwargs.values()))):
            raise _NoCommonValue
        return call(lists)

    def checked() -> Any:
        for number in numbers:
            is_usual = any_true(when for when, x in unions.cases_of(recorder, number) if dtype_of(x) == number.dtype)
            recorder.assertion(read(recorder, is_usual, BOOL), unions.other_dtype(number.dtype))
        return handler(recorder, *args, **kwargs)

    return _split_or_check(recorder, args, split, checked)


def _lists_in(recorder: Recorder, values: Sequence[Any]) -> dict[int, Tensor]:
    """The array for each list among `values`, or within them, whose dtype data decides."""
    found: dict[int, Tensor] = {}
    for value in values:
        if isinstance(value, tuple | list) and tracers.union_numbers_in(value):
            array = from_list(recorder, value)
            found |= _lists_in(recorder, value) if array is value else {id(value): array}
    return found


@handles(tracers.SPLIT_ARRAYS)
def _split_arrays(recorder: Recorder, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call with a union array among its arguments."""
    given = tracers.union_arrays_in((args, kwargs))
    if handler is HANDLERS[operator.setitem] and len(given) == 1 and given[0] is args[2] and given[0] is not args[0]:
        return handler(recorder, *args[:2], in_dtype(recorder, args[2], args[0].dtype))  # One store does for all.
    leader = given[0].cases
    # The results of one list have the same conditions, and so go through their cases together.
    alike = [array for array in given if _have_same_conditions(array.cases, leader)]

    def call(position: int) -> Any:
        chosen = {id(array): array.cases[position].value for array in alike}
        return tracers.dispatch(handler, recorder, *_replaced(args, chosen), **_replaced(kwargs, chosen))

    def split() -> Any:
        cases = unions.map_cases(recorder, [Case(when, position) for position, (when, _) in enumerate(leader)], call)
        for array in alike:
            if all(result is own for (_, result), (_, own) in zip(cases, array.cases, strict=True)):
                return array
        if not _is_view(cases[0].value, alike):
            return _joined(recorder, cases)
        plain = {id(array): replace(array, cases=()) for array in given}
        return _as_views(handler(recorder, *_replaced(args, plain), **_replaced(kwargs, plain)), cases)

    def checked() -> Any:
        result = tracers.dispatch_on_numbers(handler, recorder, args, kwargs)
        for array in given if isinstance(result, int | np.dtype) else ():  # No element is read for these.
            recorder.assertion(read(recorder, array.cases[0].when, BOOL), unions.other_dtype(array.dtype))
        return result

    return _split_or_check(recorder, args, split, checked)


def _have_same_conditions(ours: Sequence[Case], theirs: Sequence[Case]) -> bool:
    return len(ours) == len(theirs) and all(a.when is b.when for a, b in zip(ours, theirs, strict=True))


def _split_or_check(
    recorder: Recorder, args: Sequence[Any], split: Callable[[], Any], checked: Callable[[], Any]
) -> Any:
    """Trace a call `split` into cases. If that fails, trace it for the usual type, `checked` at run time."""
    if not any(isinstance(arg, Iterator) for arg in args):
        checkpoint = recorder.checkpoint()
        try:
            return split()
        except OverLimit:
            raise
        except (ArgumentError, Unsupported, TypeError, ValueError, _NoCommonValue):
            recorder.roll_back(checkpoint)
    return checked()


class _NoCommonValue(Exception):
    """The results of the cases cannot be merged into one value, as when they are two dtypes."""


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
    return is_array(result) and any(result.storage is array.cases[0].value.storage for array in arrays)


def _as_views(plain: Any, cases: Sequence[Case]) -> Any:
    """`plain`, which is made of views of the tensors' own storage, with the same views of their cases."""
    if isinstance(plain, tuple | list):
        return type(plain)(_as_views(item, _items_at(cases, n)) for n, item in enumerate(plain))
    if not all(is_array(value) and not value.cases for _, value in cases):
        raise _NoCommonValue
    return plain if plain.is_same_view(cases[0].value) else replace(plain, cases=tuple(cases))


def _items_at(cases: Sequence[Case], position: int) -> list[Case]:
    return [Case(when, items[position]) for when, items in cases]


def _joined(recorder: Recorder, cases: Sequence[Case]) -> Any:
    """One value for the results of the cases."""
    first = cases[0].value
    if isinstance(first, Size):
        return first
    if type(first) in (tuple, list):
        return type(first)(_joined(recorder, _items_at(cases, n)) for n in range(len(first)))
    if first is None or first is NotImplemented or isinstance(first, int | np.dtype):
        if any(value != first for _, value in cases):
            raise _NoCommonValue
        return first
    if is_number(first):
        return merge_cases(recorder, cases)
    if isinstance(first, Masked):
        return replace(first, values=_joined(recorder, [Case(when, masked.values) for when, masked in cases]))
    if not is_array(first):
        raise _NoCommonValue
    by_dtype: dict[DType, list[Case]] = {}
    for outer, array in cases:
        for when, value in unions.cases_by_dtype(array).values():
            by_dtype.setdefault(value.dtype, []).append(Case(both_true(outer, when), value))
    found = [Case(any_true(case.when for case in group), merge_cases(recorder, group)) for group in by_dtype.values()]
    return unions.union_array(recorder, found)
