"""Branches that cannot be decided while tracing: the scope of each side, and the value that the sides merge to.

An affine condition narrows the scope of each side. One on data becomes a predicate, and the merge a selection.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from polysched.arguments.trees import built
from polysched.errors import Unsupported
from polysched.frontend.numpy.result_orders import mark_if_uncertain
from polysched.frontend.python.control.scalar_phis import PhiValue
from polysched.frontend.python.control.variables import (
    UNASSIGNED,
    Deferred,
    PartlyAssigned,
    Placeholder,
    Unreadable,
    resolved,
    storages_of,
)
from polysched.frontend.python.numbers.int_arithmetic import stays_index
from polysched.frontend.python.numbers.scalar_functions import to_bool
from polysched.frontend.tracing import queries, unions
from polysched.frontend.tracing.booleans import any_true, both_true, negated
from polysched.frontend.tracing.builders import both, guarded, negate
from polysched.frontend.tracing.conversions import can_hold, converted, read, tensor
from polysched.frontend.tracing.dtype_rules import dtype_of, kind_of, unit_of
from polysched.frontend.tracing.facts import Scope
from polysched.frontend.tracing.from_data import data_size, differ_by_data
from polysched.frontend.tracing.int_bounds import index_fits
from polysched.frontend.tracing.memory_order import kept_order
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.recorder import Recorder, TensorStorage, axes
from polysched.frontend.tracing.tracers import Case, Size, Tensor, exact_index, new_array, scalar, size, whole
from polysched.model.dtypes import BOOL, INT64, DType, is_inexact
from polysched.model.expressions import Checked, Expression, IndexValue, constant, postorder, where
from polysched.model.index import FALSE, TRUE, ZERO, Index, all_of, any_of, less, negation, select


class Condition(NamedTuple):
    """`holds` is true wherever the condition is, and `fails` wherever it is not. Without `data` they are exact."""

    holds: Index
    fails: Index
    data: Tensor | None = None

    @property
    def decided(self) -> bool | None:
        return False if self.holds == FALSE else True if self.fails == FALSE else None

    @property
    def is_affine_in_part(self) -> bool:
        """Whether one side is not traced at every point of the loops."""
        return self.data is None or (self.holds, self.fails) != (TRUE, TRUE)

    def negated(self) -> Condition:
        return Condition(self.fails, self.holds, None if self.data is None else negated(self.data))

    def side(self, scope: Scope, taken: bool) -> Scope:
        predicate: Expression | None = None
        if self.data is not None:
            predicate = self.data.at() if taken else negate(self.data.at())
        return replace(scope.where(self.holds if taken else self.fails), predicate=both(scope.predicate, predicate))

    def value(self, recorder: Recorder) -> Any:
        return size(recorder, self.holds, boolean=True) if self.data is None else self.data


def condition_of(recorder: Recorder, value: Any) -> Condition:
    facts, value = recorder.facts, to_bool(recorder, value)
    if isinstance(value, Size):
        if (settled := facts.settled("a condition", value.value)) is not None:
            value = settled
        elif facts.data_sizes.among(value.value):
            value = converted(recorder, value, BOOL, weak=True)
        elif (form := facts.affine(value.value)).is_affine and index_fits(facts, value.value):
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
    if queries.is_same_value(a, b):
        return a
    if isinstance(a, PhiValue) and isinstance(b, PhiValue):
        return a.joined(b)
    if isinstance(a, int | float | complex | str) and queries.is_same_constant(a, b):
        return a
    if (container := _merged_containers(recorder, condition, a, b)) is not None:
        return container
    if not condition.is_affine_in_part and any(side is None or isinstance(side, OrNone) for side in (a, b)):
        values = [side.value if isinstance(side, OrNone) else side for side in (a, b) if side is not None]
        whens = (side.when if isinstance(side, OrNone) else side is not None for side in (a, b))
        if all(queries.is_number(each) or isinstance(each, Tensor | tuple) for each in values):
            value = merge(recorder, condition, values[0], values[-1])
            return OrNone(recorder, value, tensor(recorder, _merged_bools(recorder, condition, *whens)))
    if condition.data is None and isinstance(a, Size | int) and isinstance(b, Size | int):
        x, y = exact_index(a), exact_index(b)
        bools = [dtype_of(side) == BOOL for side in (a, b)]
        if all(bools):
            return size(recorder, any_of(all_of(condition.holds, x), all_of(condition.fails, y)), boolean=True)
        if not any(bools) and stays_index(recorder, chosen := select(condition.holds, x, y)):
            return size(recorder, chosen)
    if queries.is_number(a) and queries.is_number(b):
        return merge_numbers(recorder, condition, a, b)
    if queries.is_array(a) and queries.is_array(b) and (queries.is_union_array(a) or queries.is_union_array(b)):
        return _merged_arrays(recorder, condition, a, b)
    if queries.is_array(a) and queries.is_array(b) and differ_by_data(a, b, condition.data is not None):
        a, b = _to_one_shape(recorder, condition, a, b)
    scalars = [queries.is_number(side) or (isinstance(side, Tensor) and not side.ndim) for side in (a, b)]
    if not all(scalars) and not (queries.is_array(a) and queries.is_array(b) and _alike(recorder, a, b)):
        hint = "Give it one shape and dtype in both branches."
        if isinstance(a, list | dict) and type(a) is type(b):
            hint = "Give it one length, or the same keys in one order, in both branches."
        raise Unsupported("a value whose kind, shape or dtype depends on a condition", hint=hint)
    if all(scalars) and any(kind_of(side) != kind_of(a) or queries.is_union_number(side) for side in (a, b)):
        return merge_numbers(recorder, condition, *(side[()] if queries.is_array(side) else side for side in (a, b)))
    extents = () if all(scalars) else a.extents
    value = _selection(recorder, condition, a, b, lambda side: read(recorder, side, dtype_of(a), extents))
    storage = recorder.define(value, extents, kept_order(len(extents), (a, b)))
    test = IndexValue(BOOL, condition.holds) if condition.data is None else condition.data.at()
    for side, when in (a, test), (b, negate(test)):
        if queries.is_array(side):
            mark_if_uncertain(whole(recorder, storage), side)
            _note_choice(side, storage, when)
    return whole(recorder, storage)


def _merged_containers(recorder: Recorder, condition: Condition, a: Any, b: Any) -> Any:
    """A container of the merged items, or None unless the two have one structure.

    In Python the result is one of the two, and shows any change to it. So from here on none of the three may change.
    """
    owned = recorder.ownership
    a, b = owned.unwrap(a), owned.unwrap(b)
    if type(a) is not type(b) or not (ours := owned.opened(a)) or not (theirs := owned.opened(b)):
        return None
    if ours[0] != theirs[0] or len(ours[1]) != len(theirs[1]):
        return None
    if owned.is_borrowed(a) or owned.is_borrowed(b):
        raise Unsupported("choosing a container that the loop changes", hint="Choose a copy of it.")
    pairs = zip(map(owned.unwrap, ours[1]), map(owned.unwrap, theirs[1]), strict=True)
    made = built(ours[0], [merge(recorder, condition, *pair) for pair in pairs])
    if isinstance(made, tuple):
        return made
    for side in filter(owned.owns, (a, b)):
        owned.seal(side)
    return owned.seal(made)


def _note_choice(side: Tensor, copy: TensorStorage, when: Expression | None = None) -> None:
    construct = "writing to a view, or to its array, after a condition has chosen it"
    hint, is_whole = "Write to the array inside each branch.", side.is_whole and side.writeable
    side.recorder.alias(side.storage, copy, construct, hint, is_whole=is_whole, when=when)


def _to_one_shape(recorder: Recorder, condition: Condition, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Copies of two arrays whose lengths data decides, each in the shape of the one that `condition` picks."""
    facts, extents = recorder.facts, []
    picks_a = condition.holds if condition.data is None else condition.data.at()
    for ours, theirs in zip(a.extents, b.extents, strict=True):
        if not facts.same(ours, theirs):
            lengths = facts.length(ours), facts.length(theirs)
            value = where(picks_a, *(IndexValue(INT64, length) for length in lengths))
            is_dense = all(map(facts.data_sizes.are_dense, lengths))
            ours = data_size(recorder, value, ZERO, facts.greatest(*lengths), "count", is_dense)
        extents.append(ours)

    def stretched(side: Tensor, taken: bool) -> Tensor:
        inside = all_of(
            *(less(at, n) for at, n, new in zip(axes(a.ndim), side.extents, extents, strict=True) if n != new)
        )
        with facts.inside(condition.side(facts.scope, taken)):
            copy = new_array(recorder, guarded(side.at(), inside), tuple(extents), kept_order(a.ndim, [side]))
        _note_choice(side, copy.storage)
        return copy

    return stretched(a, True), stretched(b, False)


def merge_cases(recorder: Recorder, cases: Sequence[Case]) -> Any:
    """The value of the case that applies."""
    found = cases[-1].value
    for when, value in reversed(cases[:-1]):
        found = merge(recorder, condition_of(recorder, when), value, found)
    return found


def _selection(
    recorder: Recorder, condition: Condition, a: Any, b: Any, get: Callable[[Any], Expression]
) -> Expression:
    """`get(a)` or `get(b)`. A side that is made under an affine condition is not touched outside it."""
    sides = []
    for value, taken in (a, True), (b, False):
        with recorder.facts.inside(condition.side(outer := recorder.facts.scope, taken)):
            element = get(value)
        is_numpy_scalar = isinstance(value, Tensor) and value.scalar and not value.weak
        is_made_outside = is_numpy_scalar and len(value.storage.scope.conditions) <= len(outer.conditions)
        is_safe = is_made_outside and not any(isinstance(node, Checked) for node in postorder([element]))
        sides.append(element if is_safe else guarded(element, condition.holds if taken else condition.fails))
    return where(condition.holds if condition.data is None else condition.data.at(), *sides)


def merge_numbers(recorder: Recorder, condition: Condition, a: Any, b: Any) -> Any:
    a, b = unions.narrowed(recorder, a), unions.narrowed(recorder, b)
    if not (queries.is_union_number(a) or queries.is_union_number(b)) and kind_of(a) == kind_of(b):
        return unions.select_number(recorder, [a, b], partial(_selection, recorder, condition, a, b))
    dtype = unions.unified_type(recorder, [a, b])
    unified = scalar(recorder, _selection(recorder, condition, a, b, partial(_unified_side, recorder, dtype)))
    return merge_union(recorder, condition, unions.cases_of(recorder, a), unions.cases_of(recorder, b), unified)


def merge_union(recorder: Recorder, condition: Condition, a: list[Case], b: list[Case], unified: Tensor) -> Any:
    ours, theirs = ({kind_of(case.value): case for case in side} for side in (a, b))
    cases = []
    for kind in ours | theirs:
        given = (ours.get(kind) or theirs[kind]).value
        # On the side that has no such case, any value will do that is safe to compute there.
        filler = Case(False, unit_of(kind) if isinstance(given, Tensor) and condition.is_affine_in_part else given)
        first, second = ours.get(kind, filler), theirs.get(kind, filler)
        when = _merged_bools(recorder, condition, first.when, second.when)
        cases.append(Case(when, merge(recorder, condition, first.value, second.value)))
    return unions.union_number(recorder, unified, cases)


def _merged_arrays(recorder: Recorder, condition: Condition, a: Tensor, b: Tensor) -> Tensor:
    cases = []
    for dtype in unions.cases_by_dtype(a) | unions.cases_by_dtype(b):
        first, second = unions.case_in(a, dtype), unions.case_in(b, dtype)
        when = _merged_bools(recorder, condition, first.when, second.when)
        cases.append(Case(when, merge(recorder, condition, first.value, second.value)))
    return unions.union_array(recorder, cases)


def _unified_side(recorder: Recorder, dtype: DType, value: Any) -> Expression:
    """One side of a unified value. If it does not fit `dtype`, that is no fault until the value is read."""
    with recorder.predicated(None if is_inexact(dtype) or can_hold(recorder, dtype, value) else constant(True, BOOL)):
        return read(recorder, value, dtype)


def _merged_bools(recorder: Recorder, condition: Condition, a: Any, b: Any) -> Any:
    """With `and` and `or` where that is safe, since a loop can fold those."""
    if condition.is_affine_in_part:
        return merge(recorder, condition, a, b)
    return any_true([both_true(condition.data, a), b is not False and both_true(negated(condition.data), b)])


def _alike(recorder: Recorder, a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.ndim) == (b.dtype, b.ndim) and all(map(recorder.facts.same, a.extents, b.extents))


def _partly_assigned(recorder: Recorder, condition: Condition, name: str, *sides: Any) -> Unreadable:
    """A variable keeps its value under a condition on data alone, whose sides are both computed everywhere."""
    construct, hint = f"reading `{name}`, which only one branch assigns,", "Give it a value before the `if`."
    whens = [x.when if isinstance(x, PartlyAssigned) else x is not UNASSIGNED for x in sides]
    values = [x.value if isinstance(x, PartlyAssigned) else x for x in sides if x is not UNASSIGNED]
    if not condition.is_affine_in_part and all(queries.is_number(x) or queries.is_array(x) for x in values):
        with suppress(Unsupported):
            value = merge(recorder, condition, values[0], values[-1])
            return PartlyAssigned(construct, hint, None, value, _merged_bools(recorder, condition, *whens))
    return Unreadable(construct, hint, next((x.peel for x in sides if isinstance(x, Unreadable) and x.peel), None))


def _merge_late(recorder: Recorder, scope: Scope, condition: Condition, name: str, a: Any, b: Any) -> Any:
    """For a variable that a loop in one of the branches has left, once it is read."""
    now, sides = recorder.facts.scope, []
    is_carried = any(isinstance(side, Placeholder) and not isinstance(side, Deferred) for side in (a, b))
    if is_carried or now.loops[: len(scope.loops)] != scope.loops:
        raise Unsupported(f"reading `{name}` after the loop that assigns it", hint="Give it a value before the loop.")
    for side, taken in (a, True), (b, False):
        with recorder.facts.inside(condition.side(now, taken)):
            sides.append(resolved(side))
    return merge(recorder, condition, *sides)


def merge_variable(recorder: Recorder, condition: Condition, name: str, a: Any, b: Any) -> Any:
    if a is not b and any(isinstance(side, Unreadable) for side in (a, b)):
        return _partly_assigned(recorder, condition, name, a, b)
    if a is not b and any(isinstance(side, Deferred) for side in (a, b)):
        return Deferred(partial(_merge_late, recorder, recorder.facts.scope, condition, name, a, b))
    try:
        value = merge(recorder, condition, a, b)
    except Unsupported as refusal:
        return Unreadable(f"reading `{name}`, whose kind, shape or dtype depends on a condition,", refusal.hint)
    for storage in storages_of(value) if value is not a else ():
        storage.name = name
    return value
