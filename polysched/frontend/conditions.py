"""Conditions that Python cannot decide while tracing: the scope of each side, and the value that the sides merge to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from polysched.errors import Unsupported
from polysched.frontend.facts import Scope
from polysched.frontend.operands import converted, read, test
from polysched.frontend.record import Recorder, both, guarded
from polysched.frontend.scalars import joined_type, to_bool
from polysched.frontend.shapes import kept_order
from polysched.frontend.values import Size, Tensor, as_index, is_array, is_number, size, whole
from polysched.frontend.variables import Cell, Deferred, Unreadable
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Expression, where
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
    return whole(recorder, storage, scalar=not (is_array(a) or is_array(b)), weak=weak)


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
