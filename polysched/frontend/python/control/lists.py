"""Lists that only become arrays, made as arrays by a traced loop: comprehensions, and one `append` an iteration."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Flag
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.limits import MAX_ITERATIONS, check_limit
from polysched.frontend.tracing.conversions import as_row, in_dtype, read, tensor
from polysched.frontend.tracing.dtype_rules import Kind
from polysched.frontend.tracing.handlers import HANDLERS
from polysched.frontend.tracing.iteration_spaces import IterationSpace, space_of
from polysched.frontend.tracing.memory_order import derived_order, in_c_order
from polysched.frontend.tracing.queries import is_array, is_number, is_union_array
from polysched.frontend.tracing.recorder import Operation, Recorder, Shape, axes
from polysched.frontend.tracing.tracers import Tensor, new_array, whole
from polysched.frontend.tracing.unions import cases_by_dtype
from polysched.model.dtypes import BOOL, INT32, DType
from polysched.model.expressions import Expression, apply, constant, where
from polysched.model.index import Index, at_least, index
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.numpy.shaping import as_array, move_axis, normal_axis
    from polysched.frontend.python.control.conditions import Condition
    from polysched.frontend.python.control.union_calls import from_list, kinds_in

# These make an array of a list before anything else.
ON_ARRAYS = (np.array, np.asarray, np.stack, np.sum, np.prod, np.mean, np.max, np.min, np.argmax, np.argmin)
# These do the same with a list and with the array of its items.
ON_ITEMS = (len, sum, min, max)
_LONGEST_UNROLLED = 8


class ListUse(Flag):
    """What becomes of a list."""

    AS_ARRAY = 1
    AS_RESULT = 2
    AS_ITEMS = 4


def is_worth_a_loop(space: IterationSpace) -> bool:
    return not space.count.is_constant or space.count.constant > _LONGEST_UNROLLED


def listed_arguments(recorder: Recorder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments of a call, with the array in place of a list if data decides its dtype and that may matter."""
    if not args or function not in ON_ARRAYS or function in (np.argmax, np.argmin):
        return args
    first, *others = args
    dtype = kwargs.get("dtype", others[0] if others else None)
    is_list = isinstance(first, tuple | list) or (isinstance(first, Tensor) and first.item_kinds)
    if not is_list or (function in (np.array, np.asarray) and dtype is not None):
        return args
    return from_list(recorder, first), *others


class ListBuilder:
    """An array with a row for each item of `space`. It is made outside the loop, and `append` is called inside.

    If it is `filtered`, an iteration may append nothing. A mask then says which rows there are, to be compacted.
    """

    def __init__(self, space: IterationSpace, filtered: bool = False) -> None:
        self._space, self._recorder, self._scope = space, space.recorder, space.recorder.facts.scope
        # An empty list has no dtype to give. One that data leaves empty gets that of the items which it might have had.
        if not filtered and not self._recorder.facts.depends_on_data(space.is_entered):
            self._require_an_item(space.is_entered)
        self._start = len(self._recorder.operations)
        # A loop's body may be traced more than once, with other types.
        self._arrays: dict[tuple[DType, Shape], Tensor] = {}
        # An item has a bit for each type that it holds. With each write of those: when it holds which.
        self._bits: dict[Kind, int] = {}
        self._types = whole(self._recorder, self._recorder.allocate(INT32, (space.count,)))
        self._kept = new_array(self._recorder, constant(False, BOOL), (space.count,)) if filtered else None
        self._is_by_data = False
        self._kinds: dict[Operation, dict[Kind, Any]] = {}
        self._has_union_arrays = False
        self._items: dict[Operation, Any] = {}  # By the write of its row.
        self.at = space.start

    def _require_an_item(self, has_one: Index) -> None:
        if not self._recorder.facts.require("an array from a list", has_one):
            raise Unsupported("an array from a list that may be empty", hint="Fill an array from np.empty instead.")

    def append(self, item: Any) -> None:
        recorder, space, given = self._recorder, self._space, item
        if is_union_array(item):
            self._has_union_arrays, item = True, _with_item_kinds(item)
        row = as_row(recorder, item)
        inner = recorder.facts.scope.iterators[len(self._scope.loops) :]
        if any(extent.variables.intersection(inner) for extent in row.extents):
            raise Unsupported("an array from rows whose lengths differ", hint="Pad them to one length.")
        if (kind := (row.dtype, row.extents)) not in self._arrays:
            with recorder.facts.inside(self._scope):
                self._arrays[kind] = whole(recorder, recorder.allocate(row.dtype, (space.count, *row.extents)))
        rows = self._arrays[kind]
        # `np.stack` would keep the rows' own order, and `np.array` would not.
        rows.storage.order = derived_order([rows, row], rows.storage.order, uncertain=not in_c_order(row))
        position = (self.at - space.start) // space.step
        recorder.write("rebind", row.extents, rows.at([position, *axes(row.ndim)]), row.at())
        self._items[recorder.operations[-1]] = given
        if self._kept is not None:
            recorder.write("rebind", (), self._kept.at([position]), constant(True, BOOL))
            self._is_by_data |= recorder.facts.scope.predicate is not self._scope.predicate
        self._hold(given, rows)
        self._note_types(kinds_in(recorder, item), position)

    def _note_types(self, kinds: dict[Kind, Any], position: Index) -> None:
        recorder, none = self._recorder, constant(0, INT32)
        bits: Expression = none
        for kind, when in kinds.items():
            bit = constant(self._bits.setdefault(kind, 1 << len(self._bits)), INT32)
            bits = apply("bitwise_or", bits, where(read(recorder, when, BOOL), bit, none))
        recorder.write("rebind", (), self._types.at([position]), bits)
        self._kinds[recorder.operations[-1]] = kinds

    def _listed(self) -> dict[Kind, Any]:
        """For each type that an item may have, whether any has it. That is worked out only where data decides."""
        writes = self._recorder.operations[self._start :]
        cases = [case for operation in writes for case in self._kinds.get(operation, {}).items()]
        if not self._has_union_arrays and not any(isinstance(when, Tensor) for _, when in cases):
            return {kind: True for kind, _ in cases}
        seen: Any = np.bitwise_or.reduce(self._types, where=True if self._kept is None else self._kept)
        return {kind: (seen & self._bits[kind] != 0).item() for kind in dict(cases)}

    def _hold(self, item: Any, rows: Tensor) -> None:
        for part in item if isinstance(item, tuple | list) else ():
            self._hold(part, rows)
        for _, part in cases_by_dtype(item).values() if is_array(item) else ():
            construct = "writing to an array that a list holds"
            self._recorder.alias(part.storage, rows.storage, construct, "Append a copy.", replaces=False)

    def check_for(self, use: ListUse, first: list[Any]) -> None:
        """Refuse unless the rows are as good as the items. A short loop over other items is better unrolled."""
        if use == ListUse.AS_ARRAY:
            return
        recorder = self._recorder
        appended = [self._items[write] for write in recorder.operations[self._start :] if write in self._items]
        items = [*first, *appended]
        kinds = {kind for item in items for kind in kinds_in(recorder, item)}
        kinds |= {(dtype, False) for item in filter(is_array, items) for dtype in cases_by_dtype(item)}
        are_alike = len({dtype for dtype, _ in kinds}) == 1 and all(is_number(x) or is_array(x) for x in items)
        if not are_alike or (ListUse.AS_ITEMS in use and any(is_pythons for _, is_pythons in kinds)):
            hint = "Append numbers or arrays of one of NumPy's dtypes."
            raise Unsupported("this use of a list that a loop appends these items to", hint=hint)
        count = self._space.count
        is_fresh = (isinstance(x, Tensor) and (x.scalar or (x.is_whole and not x.storage.name)) for x in appended)
        if count.is_constant and count.constant <= MAX_ITERATIONS and not self._is_by_data and not all(is_fresh):
            raise Unsupported("a list of constants, or of arrays that have names")

    def finished(self, first: list[Any], use: ListUse = ListUse.AS_ARRAY) -> Tensor:
        """The array of a list that held `first` before the loop."""
        self._hold(first, rows := self.array())
        if self._kept is not None:
            rows = self._compacted(rows, self._kept)
        if rows.ndim > 1 and not first and ListUse.AS_ARRAY in use:  # With no item it would not have the rows' axes.
            self._require_an_item(at_least(rows.extents[0], 1))
        if self._has_union_arrays:
            first = [_with_item_kinds(item if is_array(item) else tensor(self._recorder, item)) for item in first]
        parts = [tensor(self._recorder, first)] if first else []
        joined: Tensor = HANDLERS[np.concatenate](self._recorder, [*parts, rows])
        return replace(joined, item_kinds=kinds_in(self._recorder, [*first, replace(rows, item_kinds=self._listed())]))

    def _compacted(self, rows: Tensor, kept: Tensor) -> Tensor:
        facts, count = self._recorder.facts, self._space.count
        iterations = facts.example(count)
        if not self._is_by_data and iterations is not None and iterations <= MAX_ITERATIONS:
            facts.specialise(count, "a list that a condition filters")  # Unrolled, it has a static length.
            raise Unsupported("a list that a condition filters")
        found: Tensor = rows[np.flatnonzero(kept)]
        return found

    def array(self) -> Tensor:
        written = self._recorder.written_since(self._start)
        found = [rows for rows in self._arrays.values() if rows.storage.key in written]
        if len(found) > 1 or not self._arrays:
            raise Unsupported("an array from a list whose items differ in shape or dtype", hint="Convert them to one.")
        return (found or list(self._arrays.values()))[0]


def _with_item_kinds(array: Tensor) -> Tensor:
    """A union array as a row in a dtype that holds all its cases, with `item_kinds` to say which applies."""
    by_dtype = cases_by_dtype(array)
    row = in_dtype(array.recorder, array, np.result_type(*by_dtype)) if is_union_array(array) else array
    return replace(row, item_kinds={(dtype, False): when for dtype, (when, _) in by_dtype.items()})


def tabulate(
    space: IterationSpace, name: str, row: Callable[[Any], Any], test: Callable[[Any], Condition] | None = None
) -> Tensor:
    """`np.array([row(item) for item in space if test(item)])`, with each function traced once."""
    recorder, facts = space.recorder, space.recorder.facts
    check_limit("nested loops", len(facts.scope.loops) + 1, recorder.file, recorder.line)
    checkpoint, rows, iterator = recorder.checkpoint(), ListBuilder(space, test is not None), facts.new_iterator(name)
    with facts.inside(space.scope(name, iterator)):
        rows.at = index(iterator)
        item = space.at(rows.at)
        with facts.inside(facts.scope if test is None else test(item).side(facts.scope, True)):
            rows.append(row(item))
    if space.must_carry(checkpoint[0]):
        recorder.retry(checkpoint)
        return tabulate(space, name, row, test)
    return rows.finished([])


def filling(space: IterationSpace, lists: Iterable[ListBuilder]) -> IterationSpace:
    """`space`, which also tells `lists` the present position."""

    def item(at: Index) -> Any:
        for rows in lists:
            rows.at = at
        return space.at(at)

    return replace(space, item=item)


def along_axis(recorder: Recorder, function: Callable[[Tensor], Any], axis: Any, array: Any) -> Any:
    """`np.apply_along_axis`"""
    array = tensor(recorder, array)
    axis = normal_axis(axis, array.ndim)

    def rows(part: Any) -> Any:
        space = space_of(recorder, part)
        if space is None or part.ndim == 1:
            return tensor(recorder, function(part))
        recorder.facts.require("apply_along_axis", space.is_entered)
        return tabulate(space, "i", rows)

    found = rows(move_axis(recorder, array, axis, -1))
    made = range(array.ndim - 1, found.ndim)
    return move_axis(recorder, found, made, range(axis, axis + len(made))) if found.ndim else as_array(found)
