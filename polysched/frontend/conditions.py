"""Conditions that Python cannot decide while tracing: the scope of each side, and the value that the sides merge to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.facts import Scope
from polysched.frontend.operands import common_type, converted, from_either, in_range, read, test
from polysched.frontend.record import Recorder, both, guarded
from polysched.frontend.scalars import joined_type, number, to_bool
from polysched.frontend.shapes import kept_order
from polysched.frontend.values import (
    HANDLERS,
    Either,
    Size,
    Tensor,
    as_index,
    is_array,
    is_number,
    is_python_number,
    size,
    whole,
)
from polysched.frontend.variables import Cell, Deferred, Unreadable
from polysched.model.dtypes import BOOL, is_float
from polysched.model.expressions import Apply, Expression, where
from polysched.model.index import FALSE, TRUE, Index, all_of, any_of, negation, select


@dataclass(frozen=True)
class Condition:
    """`holds` is true wherever the condition is, and `fails` wherever it is not. Without `data` they are exact."""

    holds: Index
    fails: Index
    data: Tensor | None = None

    @property
    def decided(self) -> bool | None:
        return False if self.holds == FALSE else True if self.fails == FALSE else None

    def negated(self) -> Condition:
        data = self.data
        if data is not None:
            data = whole(data.recorder, data.recorder.define(test("logical_not", data.at())), scalar=True, weak=True)
        return Condition(self.fails, self.holds, data)

    def side(self, scope: Scope, taken: bool) -> Scope:
        predicate: Expression | None = None
        if self.data is not None:
            predicate = self.data.at() if taken else test("logical_not", self.data.at())
        return replace(scope.where(self.holds if taken else self.fails), predicate=both(scope.predicate, predicate))

    def value(self, recorder: Recorder) -> Any:
        return size(recorder, self.holds, boolean=True) if self.data is None else self.data


def condition_of(recorder: Recorder, value: Any) -> Condition:
    facts, value = recorder.facts, to_bool(recorder, value)
    if isinstance(value, Size):
        if (settled := facts.settled("a condition", value.value)) is not None:
            value = settled
        elif (form := facts.affine(value.value)).is_affine:
            return Condition(form, negation(form))
        else:
            value = converted(recorder, value, BOOL, weak=True)
    if isinstance(value, Tensor):
        return Condition(TRUE, TRUE, value)
    return Condition(TRUE, FALSE) if value else Condition(FALSE, TRUE)


def joined(recorder: Recorder, first: Condition, second: Condition, conjunction: bool) -> Condition:
    """`first and second`, or `first or second`, where `second` was found on the side that needs it."""
    for_holds, for_fails = (all_of, any_of) if conjunction else (any_of, all_of)
    holds, fails = for_holds(first.holds, second.holds), for_fails(first.fails, second.fails)
    if first.data is None and second.data is None:
        return condition_of(recorder, size(recorder, holds, boolean=True))
    sides = (second.value(recorder), False) if conjunction else (True, second.value(recorder))
    data = merge(recorder, first, *sides)
    return Condition(holds, fails, data) if isinstance(data, Tensor) else condition_of(recorder, data)


def merge(recorder: Recorder, condition: Condition, a: Any, b: Any) -> Any:
    """`a if condition else b`, each made on its own side. Raises `Unsupported` if no one value can stand for both."""
    if a is b or (isinstance(a, Tensor) and a.is_same_view(b)):
        return a
    if isinstance(a, Cell) and isinstance(b, Cell):
        return Cell(a.holder)
    if isinstance(a, int | float | str) and type(a) is type(b) and repr(a) == repr(b):
        return a
    if type(a) is tuple and type(b) is tuple and len(a) == len(b):
        return tuple(merge(recorder, condition, *pair) for pair in zip(a, b, strict=True))
    if condition.data is None and isinstance(a, Size | int) and isinstance(b, Size | int):
        x, y = as_index(a), as_index(b)
        if all(isinstance(side, bool) or getattr(side, "boolean", False) for side in (a, b)):
            return size(recorder, any_of(all_of(condition.holds, x), all_of(condition.fails, y)), boolean=True)
        return size(recorder, select(condition.holds, x, y))
    scalars = [is_number(side) or (isinstance(side, Tensor) and not side.ndim) for side in (a, b)]
    if not all(scalars) and not (is_array(a) and is_array(b) and _alike(recorder, a, b)):
        raise Unsupported("a value whose kind, shape or dtype depends on a condition")
    extents, (dtype, weak) = () if all(scalars) else a.extents, joined_type(a, b)
    if (either := _either(recorder, condition, a, b)) is not None and not either.fits:
        return from_either(recorder, either)
    sides = []
    for value, taken in (a, True), (b, False):
        with recorder.facts.inside(condition.side(outer := recorder.facts.scope, taken)):
            element = read(recorder, value, dtype, extents)
        earlier = isinstance(value, Tensor) and value.scalar and not value.weak
        earlier = earlier and len(value.storage.scope.conditions) <= len(outer.conditions)
        sides.append(element if earlier else guarded(element, condition.holds if taken else condition.fails))
    chosen = where(condition.holds if condition.data is None else condition.data.at(), *sides)
    storage = recorder.define(chosen, extents, kept_order(len(extents), (a, b)))
    for value in filter(is_array, (a, b)):
        hint = "Write to the array inside each branch."
        recorder.alias(value.storage, storage, "writing to an array after a condition has chosen it", hint)
    return _with_either(whole(recorder, storage, scalar=not (is_array(a) or is_array(b)), weak=weak), either)


def _with_either(value: Tensor, either: Either | None) -> Tensor:
    return value if either is None else replace(value, either=replace(either, typed=value))


def _is_mixed(a: Any, b: Any) -> bool:
    """Whether one of two values may be a Python int, where the other may be a narrower integer of NumPy's."""
    if not (is_number(a) and is_number(b)) or (dtype := common_type(a, b)).kind not in "iu" or dtype.itemsize == 8:
        return False
    return any(is_python_number(side) or (isinstance(side, Tensor) and side.either) for side in (a, b))


def _either(recorder: Recorder, condition: Condition, a: Any, b: Any) -> Either | None:
    if not _is_mixed(a, b):
        return None
    dtype = common_type(a, b)

    def parts(value: Any) -> tuple[Any, Any, Any]:
        if is_python_number(value):
            return True, value, dtype.type(0)
        found = value.either if isinstance(value, Tensor) else None
        return (False, None, value) if found is None else (found.is_python, found.python, found.typed)

    (first, x, typed), (second, y, other) = parts(a), parts(b)
    known = next((side for side in (x, y) if isinstance(side, Size | int)), 0)
    python = merge(recorder, condition, known if x is None else x, known if y is None else y)
    typed = converted(recorder, merge(recorder, condition, typed, other), dtype)
    fits = all(side is None or in_range(recorder, dtype, side) for side in (x, y))
    return Either(merge(recorder, condition, first, second), python, typed, fits)


def _alike(recorder: Recorder, a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.ndim) == (b.dtype, b.ndim) and all(map(recorder.facts.same, a.extents, b.extents))


def merge_variable(recorder: Recorder, condition: Condition, name: str, a: Any, b: Any) -> Any:
    if a is not b and any(isinstance(side, Unreadable | Deferred) for side in (a, b)):
        signal = next((side.signal for side in (a, b) if isinstance(side, Unreadable) and side.signal), None)
        return Unreadable(
            f"reading `{name}`, which only one branch assigns,", "Give it a value before the `if`.", signal
        )
    try:
        return merge(recorder, condition, a, b)
    except Unsupported:
        return Unreadable(f"reading `{name}`, whose kind, shape or dtype depends on a condition,")


def _extreme(greatest: bool, recorder: Recorder, *values: Any) -> Any:
    """Python's `max` and `min` keep the first of two values unless the second beats it, which a NaN never does."""

    def better(a: Any, b: Any) -> Any:
        if all(isinstance(value, Size | int) for value in (a, b)):
            return size(
                recorder, (recorder.facts.greatest if greatest else recorder.facts.least)(*map(as_index, (a, b)))
            )
        if not (is_number(a) or is_array(a)):
            raise Unsupported(f"min or max of values of type {type(a).__name__}")
        a, b = number(recorder, a), number(recorder, b)
        (dtype, weak), either = joined_type(a, b), None
        if _is_mixed(a, b):
            either = _either(recorder, condition_of(recorder, b > a if greatest else b < a), b, a)
            if either is not None and not either.fits:
                return from_either(recorder, either)
        x, y = read(recorder, a, dtype), read(recorder, b, dtype)
        if is_float(dtype):
            value: Expression = where(test("greater" if greatest else "less", y, x), y, x)
        else:
            value = Apply(dtype, "maximum" if greatest else "minimum", (x, y))
        return _with_either(whole(recorder, recorder.define(value), scalar=True, weak=weak), either)

    if len(values) == 1 and isinstance(items := values[0], Tensor) and items.ndim == 1:
        name = "max" if greatest else "min"
        if not is_float(items.dtype):
            return getattr(items, name)()
        return better(items[0], HANDLERS[getattr(np, f"nan{name}")](recorder, items))
    return reduce(better, values[0] if len(values) == 1 else values)


HANDLERS.update({max: partial(_extreme, True), min: partial(_extreme, False)})
