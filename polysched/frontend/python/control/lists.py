"""Lists that only become arrays, made as arrays by a traced loop: comprehensions, and one `append` an iteration."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.limits import check_limit
from polysched.frontend.numpy.shaping import as_array, move_axis
from polysched.frontend.python.control.variants import from_list, kinds_in
from polysched.frontend.python.syntax.nodes import own_nodes
from polysched.frontend.python.syntax.routines import Routine, jumps
from polysched.frontend.tracing.choices import Kind, variants_of
from polysched.frontend.tracing.iteration import Walk, walk_of
from polysched.frontend.tracing.operands import as_row, in_dtype, read, tensor
from polysched.frontend.tracing.record import Operation, Recorder, Shape, axes
from polysched.frontend.tracing.shapes import guessed_from, in_c_order
from polysched.frontend.tracing.values import HANDLERS, Tensor, is_array, normal_axis, whole
from polysched.frontend.tracing.words import apply
from polysched.model.dtypes import BOOL, INT32, DType
from polysched.model.expressions import Expression, constant, where
from polysched.model.index import Index, index

# These make an array of a list before anything else.
ON_ARRAYS = (np.array, np.asarray, np.stack, np.sum, np.prod, np.mean, np.max, np.min, np.argmax, np.argmin)
_LONGEST_UNROLLED = 8


def is_long(walk: Walk) -> bool:
    return not walk.count.is_constant or walk.count.constant > _LONGEST_UNROLLED


def listed_arguments(recorder: Recorder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments of a call, with the array in place of a list if data decides its dtype and that may matter."""
    if not args or function not in ON_ARRAYS or function in (np.argmax, np.argmin):
        return args
    first, *others = args
    dtype = kwargs.get("dtype", others[0] if others else None)
    is_list = isinstance(first, tuple | list) or (isinstance(first, Tensor) and first.listed)
    if not is_list or (function in (np.array, np.asarray) and dtype is not None):
        return args
    return from_list(recorder, first), *others


class Rows:
    """An array with a row for each item of `walk`. It is made outside the loop, and `append` is called inside."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._recorder, self._scope = walk, walk.recorder, walk.recorder.facts.scope
        # An empty list has no dtype to give.
        if not self._recorder.facts.require("an array from a list", walk.includes(walk.start)):
            raise Unsupported("an array from a list that may be empty")
        self._start = len(self._recorder.operations)
        # A loop's body may be traced more than once, with other types.
        self._arrays: dict[tuple[DType, Shape], Tensor] = {}
        # An item has a bit for each type that it holds. With each write of those: when it holds which.
        self._bits: dict[Kind, int] = {}
        self._types = whole(self._recorder, self._recorder.allocate(INT32, (walk.count,)))
        self._kinds: dict[Operation, dict[Kind, Any]] = {}
        self._has_variants = False
        self.at = walk.start

    def append(self, item: Any) -> None:
        recorder, walk, given = self._recorder, self._walk, item
        if is_array(item) and item.variants:
            self._has_variants, item = True, _as_listed(item)
        row = as_row(recorder, item)
        inner = recorder.facts.scope.iterators[len(self._scope.loops) :]
        if any(extent.variables.intersection(inner) for extent in row.extents):
            raise Unsupported("an array from rows whose lengths differ")
        if (kind := (row.dtype, row.extents)) not in self._arrays:
            with recorder.facts.inside(self._scope):
                self._arrays[kind] = whole(recorder, recorder.allocate(row.dtype, (walk.count, *row.extents)))
        rows = self._arrays[kind]
        # `np.stack` would keep the rows' own order, and `np.array` would not.
        rows.storage.order = guessed_from([rows, row], rows.storage.order, doubt=not in_c_order(row))
        position = (self.at - walk.start) // walk.step
        recorder.write("rebind", row.extents, rows.at([position, *axes(row.ndim)]), row.at())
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
        if not self._has_variants and not any(isinstance(when, Tensor) for _, when in cases):
            return {kind: True for kind, _ in cases}
        seen: Any = np.bitwise_or.reduce(self._types)
        return {kind: (seen & self._bits[kind] != 0).item() for kind in dict(cases)}

    def _hold(self, item: Any, rows: Tensor) -> None:
        for part in item if isinstance(item, tuple | list) else ():
            self._hold(part, rows)
        for _, part in variants_of(item).values() if is_array(item) else ():
            self._recorder.alias(part.storage, rows.storage, "writing to an array that a list holds", "Append a copy.")

    def behind(self, first: list[Any]) -> Tensor:
        """The array of a list that held `first` before the loop."""
        self._hold(first, rows := self.array())
        if self._has_variants:
            first = [_as_listed(item if is_array(item) else tensor(self._recorder, item)) for item in first]
        parts = [tensor(self._recorder, first)] if first else []
        joined: Tensor = HANDLERS[np.concatenate](self._recorder, [*parts, rows])
        return replace(joined, listed=kinds_in(self._recorder, [*first, replace(rows, listed=self._listed())]))

    def array(self) -> Tensor:
        written = {operation.target.array for operation in self._recorder.operations[self._start :]}
        found = [rows for rows in self._arrays.values() if rows.storage.key in written]
        if len(found) > 1 or not self._arrays:
            raise Unsupported("an array from a list whose items differ in shape or dtype")
        return (found or list(self._arrays.values()))[0]


def _as_listed(array: Tensor) -> Tensor:
    """A row in a dtype that serves all of its variants. Like a list, it says which is the real one."""
    variants = variants_of(array)
    row = in_dtype(array.recorder, array, np.result_type(*variants)) if array.variants else array
    return replace(row, listed={(dtype, False): when for dtype, (when, _) in variants.items()})


def tabulate(walk: Walk, name: str, row: Callable[[Any], Any]) -> Tensor:
    """`np.array([row(item) for item in walk])`, with `row` traced once."""
    recorder, facts = walk.recorder, walk.recorder.facts
    check_limit("nested loops", len(facts.scope.loops) + 1, recorder.file, recorder.line)
    checkpoint, rows, iterator = recorder.checkpoint(), Rows(walk), facts.new_iterator(name)
    with facts.inside(walk.scope(name, iterator)):
        rows.at = index(iterator)
        rows.append(row(walk.at(rows.at)))
    if walk.must_carry(checkpoint[0]):
        recorder.retry(checkpoint)
        return tabulate(walk, name, row)
    return rows.behind([])


def filling(walk: Walk, lists: Iterable[Rows]) -> Walk:
    """`walk`, which tells `lists` where it is."""

    def item(at: Index) -> Any:
        for rows in lists:
            rows.at = at
        return walk.at(at)

    return replace(walk, item=item)


@lru_cache(maxsize=1024)
def appended(routine: Routine, loop: ast.For) -> dict[str, list[ast.expr]]:
    """The lists that get one item in each iteration of `loop`, and the functions that they are passed to after it.

    Such a list is made in the loop's own block, and the function has no other use for it.
    """
    calls = (node.value for node in loop.body if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
    owners = [call.func.value for call in calls if isinstance(call.func, ast.Attribute) and call.func.attr == "append"]
    if not owners or any(map(jumps, loop.body)):
        return {}
    blocks = (getattr(node, field, []) for node in own_nodes(routine.body) for field in ("body", "orelse"))
    block = next((each for each in blocks if isinstance(each, list) and loop in each), routine.body)
    before, after = block[: block.index(loop)], block[block.index(loop) + 1 :]
    mentions = Counter(node.id for root in routine.body for node in ast.walk(root) if isinstance(node, ast.Name))
    found = {}
    for name in (owner.id for owner in owners if isinstance(owner, ast.Name)):
        takers = [
            node.func
            for node in own_nodes(after)
            if isinstance(node, ast.Call) and node.args and getattr(node.args[0], "id", None) == name
        ]
        if any(_makes(node, name) for node in before) and takers and mentions[name] == 2 + len(takers):
            found[name] = takers
    return found


def _makes(node: ast.stmt, name: str) -> bool:
    """Whether a statement gives `name` a new list."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = list(zip(targets, values, strict=True))
        case ast.Assign([target], value):
            pairs = [(target, value)]
        case _:
            return False
    return any(getattr(target, "id", None) == name and isinstance(value, ast.List) for target, value in pairs)


def along_axis(recorder: Recorder, function: Callable[[Tensor], Any], axis: Any, array: Any) -> Any:
    """`np.apply_along_axis`"""
    array = tensor(recorder, array)
    axis = normal_axis(axis, array.ndim)

    def rows(part: Any) -> Any:
        walk = walk_of(recorder, part)
        return tensor(recorder, function(part)) if walk is None or part.ndim == 1 else tabulate(walk, "i", rows)

    found = rows(move_axis(recorder, array, axis, -1))
    made = range(array.ndim - 1, found.ndim)
    return move_axis(recorder, found, made, range(axis, axis + len(made))) if found.ndim else as_array(found)
