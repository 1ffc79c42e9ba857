"""Subscripts: integers, slices, `None`, `...`, index arrays and masks."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, DataError, Unsupported
from polysched.frontend.numpy.boolean_indexing import assigned_through, lined_up
from polysched.frontend.numpy.compaction import nonzero
from polysched.frontend.numpy.result_orders import gathered_order, laid_out
from polysched.frontend.numpy.shaping import along, move_axis, normal_axis, with_axis, with_rank
from polysched.frontend.numpy.slices import sliced
from polysched.frontend.numpy.ufuncs import operation_name, resolve
from polysched.frontend.numpy.writes import is_reduction, range_checked, store, writable
from polysched.frontend.tracing.builders import Subscript, cast
from polysched.frontend.tracing.conversions import copied, operand, read, tensor
from polysched.frontend.tracing.facts import Facts, Scope, SourceLoop
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.iteration_spaces import is_range
from polysched.frontend.tracing.memory_order import iterator_order, order_like, signed_steps
from polysched.frontend.tracing.queries import is_array, is_traced
from polysched.frontend.tracing.recorder import Recorder, Shape, axes
from polysched.frontend.tracing.shape_rules import aligned, broadcast, fit, shape_of
from polysched.frontend.tracing.tracers import Masked, Size, Tensor, as_index, size
from polysched.model.dtypes import BOOL, INT64
from polysched.model.expressions import Expression, IndexValue, apply, constant, test, where
from polysched.model.index import ONE, ZERO, Index, all_of, any_of, at_least, equal, index, less, negation, select

# Each line that needs a compaction starts the trace again. After so many, every line gets one.
_MOST_RESTARTS = 8
# By its position among the items, what each subscript is in terms of the axes, unless data decides it.
_ClosedForms = dict[int, Index | None]


def _items(recorder: Recorder, key: Any, rank: int) -> list[Any]:
    """One item for each axis, apart from `None` and masks. The `...` stays as a marker after the slices it means."""
    items = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, Masked):
            item.compact()
        if is_range(item):
            limits = (size(recorder, index(limit)) for limit in (item.start, item.stop))
            item = HANDLERS[np.arange](recorder, *limits, item.step)
        if isinstance(item, list | tuple | np.ndarray):
            item = operand(recorder, item if isinstance(item, np.ndarray) or len(item) else np.zeros(0, int))
        if isinstance(item, bool | np.bool_) or (isinstance(item, Size) and item.boolean):
            raise Unsupported("True or False as a subscript", hint="Convert it with int.")
        if isinstance(item, Tensor) and item.dtype.kind not in "iub":
            raise DataError(f"an index must be an integer, not {item.dtype}, at {recorder.facts.place}")
        if isinstance(item, Tensor) and item.scalar and (known := item.position()) is not None:
            item = size(recorder, known)
        elif isinstance(item, Tensor) and not item.ndim and not item.scalar:
            item = copied(item)  # A 0-d array may change while the view lives.
        items.append(item)
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    gaps = [n for n, item in enumerate(items) if item is ...]
    if used > rank or len(gaps) > 1:
        raise DataError(f"too many indices for an array of {rank} dimensions, at {recorder.facts.place}")
    gap = gaps[0] if gaps else len(items)
    return items[:gap] + [slice(None)] * (rank - used) + items[gap:]


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == BOOL


def _picked_axes(items: list[Any]) -> range:
    """The axes that the index arrays give. They take their place if they are neighbours, and otherwise come first."""
    ranks = [item.ndim for item in items if is_array(item)]
    start = _adjacent_from(items) if ranks else None
    first = sum(item is not ... for item in items[: start or 0])
    return range(first, first + max(ranks, default=0))


def _adjacent_from(items: list[Any]) -> int | None:
    """Where the integers, index arrays and masks start among `items`. None if something lies between them."""
    places = [n for n, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    return places[0] if places[-1] - places[0] < len(places) else None


def _locate(recorder: Recorder, array: Tensor, items: list[Any], reading: bool = False) -> Tensor:
    """The view that `items` pick. With index arrays it is none in NumPy, and must be used at once.

    An index array with a closed form gives an affine subscript, unless a write could then repeat an element unseen.
    """
    facts = recorder.facts
    picked = broadcast(facts, *(item.extents for item in items if is_array(item)))
    first = _picked_axes(items).start
    rank = len(picked) + sum(item is None or isinstance(item, slice) for item in items)
    free = [axis for axis in range(rank) if not first <= axis < first + len(picked)]
    among = axes(rank)[first : first + len(picked)]
    tensors = {n: item for n, item in enumerate(items) if isinstance(item, Tensor)}
    closed_forms = {n: item.position(aligned(facts, item.extents, picked, among)) for n, item in tensors.items()}
    if not reading:
        of_arrays = {n: closed_forms[n] for n in tensors if is_array(items[n])}
        closed_forms = _like_slices(facts, of_arrays, among, picked)
    extents: list[Index] = []
    point: list[Subscript] = []
    for n, item in enumerate(items):
        if item is None:
            extents.append(ONE)
        elif isinstance(item, slice):
            start, step, extent = sliced(recorder, item, array.extents[len(point)])
            point.append(start + axes(rank)[free[len(extents)]] * step)
            extents.append(extent)
        elif isinstance(item, Tensor):
            value = read(recorder, item, INT64, picked, among)
            with facts.inside(_over(facts.scope, among, picked)):
                if item.storage.needs_no_check:
                    point.append(value)
                elif (known := closed_forms.get(n)) is None:
                    point.append(_checked(recorder, value, array, len(point), signed=item.dtype.kind == "i"))
                else:
                    point.append(_position(recorder, known, array, len(point)))
        elif item is not ...:
            point.append(_position(recorder, as_index(item), array, len(point)))
        if item is not None and item is not ... and not isinstance(item, slice):
            _check_not_empty(recorder, array.extents[len(point) - 1], picked)
    extents[first:first] = picked
    return array.view(extents, point)


def _check_not_empty(recorder: Recorder, extent: Index, picked: Shape) -> None:
    """A statement that indexes an empty axis is dropped with its checks, so this one reports that data reaches it."""
    if extent == ZERO and not recorder.facts.proves(picks_nothing := any_of(*(equal(n, 0) for n in picked))):
        recorder.assertion(IndexValue(BOOL, picks_nothing), "an index is out of bounds for an empty axis")


def _like_slices(facts: Facts, closed_forms: _ClosedForms, among: Shape, picked: Shape) -> _ClosedForms:
    """The closed forms that step evenly along one axis, and never count from the end.

    A write with no index array left must show that its elements differ, so then every axis needs one of them.
    """
    kept: _ClosedForms = {}
    missing = {str(at) for at, extent in zip(among, picked, strict=True) if extent != ONE}
    for n, at in closed_forms.items():
        if at is not None and at.is_affine and not any(at.calls()) and len(at.variables & set(map(str, among))) <= 1:
            with facts.inside(_over(facts.scope, among, picked)):
                if facts.proves(at_least(at, 0)):
                    kept[n] = at
                    missing -= at.variables
    return {} if missing and len(kept) == len(closed_forms) else kept


def _over(scope: Scope, point: Shape, extents: Shape) -> Scope:
    """The scope of each point of an array, as if loops ran over it."""
    loops = tuple(SourceLoop(str(at), str(at), 1, (ZERO, n - 1)) for at, n in zip(point, extents, strict=True))
    limits = (all_of(at_least(at, 0), less(at, n)) for at, n in zip(point, extents, strict=True))
    return Scope(scope.loops + loops, (*scope.conditions, *limits), scope.predicate) if loops else scope


def _position(recorder: Recorder, at: Index, array: Tensor, axis: int) -> Subscript:
    facts, extent = recorder.facts, array.extents[axis]
    at = facts.linear(at, "a subscript")
    if facts.scope.is_plainly_natural(at) and facts.scope.is_plainly_natural(extent - at - 1):
        return at
    inside, from_end = all_of(at_least(at, 0), less(at, extent)), all_of(less(at, 0), at_least(at, -extent))
    in_range = all_of(less(at, extent), at_least(at, -extent))
    if facts.proves(inside):
        return at
    # A branch on data may never be taken where the index is bad, so only what typically holds is required there.
    is_static = at.is_affine and not facts.depends_on_data(inside)
    if is_static and (not facts.is_under_data or _typical(facts, in_range)):
        picks_a_row = extent.is_constant and not facts.varies(at)
        case = facts.choose("a subscript", inside, from_end, in_range, smallest=0 if picks_a_row else 2)
        if case is not None:
            return (at, at + extent, select(less(at, 0), at + extent, at))[case]
        if not facts.is_under_data and facts.is_reachable(facts.scope):
            shown = facts.shown(array.extents)
            raise DataError(f"index {at} is out of bounds for axis {axis} of shape {shown}, at {facts.place}")
    is_natural = facts.depends_on_data(inside) and facts.proves(at_least(at, 0))
    return _checked(recorder, IndexValue(INT64, at), array, axis, signed=not is_natural)


def _typical(facts: Facts, condition: Index) -> bool:
    needed = facts.needs(condition)
    return needed is not None and bool(facts.typical(needed))


def _checked(recorder: Recorder, at: Expression, array: Tensor, axis: int, signed: bool) -> Expression:
    facts, extent = recorder.facts, array.extents[axis]
    # A bad index reads element zero in place of its own, so there must be one. `static_domains` guards one that a
    # data size may leave unread, and keeps every access from an axis that is known to be empty.
    is_guarded = facts.data_sizes.among(extent, *facts.scope.conditions) or (facts.is_under_data and extent == ZERO)
    is_reached = not is_guarded and facts.is_reachable(facts.scope)
    if is_reached and not facts.require("indexing by data", at_least(extent, 1)):
        raise DataError(f"an axis that may be empty is indexed by data, at {facts.place}")
    zero, limit = constant(0, INT64), IndexValue(INT64, extent)
    if signed:
        at = where(test("less", at, zero), apply("add", at, limit), at)
    valid = test("logical_and", test("greater_equal", at, zero), test("less", at, limit))
    of = f" of {array.storage.name}" if array.storage.name else ""
    return recorder.checked(at, valid, f"an index is out of bounds for axis {axis}{of}")


@handles(operator.getitem)
def get_item(recorder: Recorder, array: Any, key: Any) -> Any:
    array = tensor(recorder, array)
    items = _items(recorder, key, array.ndim)
    place, compacted = recorder.facts.place, recorder.compacted
    may_stay_masked = recorder.can_start_again and place not in compacted and len(compacted) < _MOST_RESTARTS
    if _has_a_lone_mask(items) and may_stay_masked:
        recorder.left_masked.add(place)
        masked = _masked(recorder, array, items)
        return replace(masked, values=copied(masked.values, order_like(masked.values)), places=frozenset([place]))
    items = _without_masks(recorder, array, items)
    view = _locate(recorder, array, items, reading=True)
    if not view.ndim and not any(item is ... for item in items):
        return copied(replace(view, scalar=True))
    if indices := list(filter(is_array, items)):
        return laid_out(copied(view), gathered_order(view, _picked_axes(items), indices), incidental=True)
    return copied(view) if array.scalar else view


def _has_a_lone_mask(items: list[Any]) -> bool:
    picking = [item for item in items if isinstance(item, Tensor) and (item.ndim > 0 or _is_mask(item))]
    return len(picking) == 1 and _is_mask(picking[0])


def _check_mask(facts: Facts, mask: Tensor, covered: Shape) -> None:
    if not all(facts.require("a mask", equal(a, b)) for a, b in zip(covered, mask.extents, strict=True)):
        given, wanted = map(facts.shown, (mask.extents, covered))
        raise DataError(f"a mask of shape {given} is used on axes of shape {wanted}, at {facts.place}")


def _without_masks(recorder: Recorder, array: Tensor, items: list[Any]) -> list[Any]:
    """`items` with the coordinates of its true elements in place of each mask, as NumPy defines it."""
    found: list[Any] = []
    for item in items:
        if not _is_mask(item):
            found.append(item)
            continue
        if not item.ndim:
            raise Unsupported("this use of True or False as a subscript", hint="Use `if`, or np.where.")
        axis = sum(each is not None and each is not ... for each in found)
        _check_mask(recorder.facts, item, array.extents[axis : axis + item.ndim])
        for coordinates in nonzero(recorder, item):
            coordinates.storage.needs_no_check = True
            found.append(coordinates)
    return found


def _masked(recorder: Recorder, array: Tensor, items: list[Any]) -> Masked:
    """What `items` pick, as a view of `array` and a copy of the mask."""
    at, mask = next((n, item) for n, item in enumerate(items) if _is_mask(item))
    view = _locate(recorder, array, items[:at] + [slice(None)] * mask.ndim + items[at + 1 :])
    after = sum(item is None or isinstance(item, slice) for item in items[at + 1 :])
    covered = view.extents[view.ndim - after - mask.ndim : view.ndim - after]
    _check_mask(recorder.facts, mask, covered)
    if _adjacent_from(items) is None:  # Apart from an integer index, the mask's axis comes first.
        start = view.ndim - after - mask.ndim
        view = move_axis(recorder, view, range(start, start + mask.ndim), range(mask.ndim))
        after = view.ndim - mask.ndim
    return Masked(recorder, view, copied(mask.view(covered, axes(mask.ndim))), after)


@handles(operator.setitem)
def set_item(recorder: Recorder, array: Any, key: Any, value: Any) -> None:
    items = _items(recorder, key, writable(recorder, array).ndim)
    if isinstance(value, tuple | list) and array.dtype.kind in "iu":
        as_given = HANDLERS[np.array] if is_traced(value) else range_checked
        value = as_given(recorder, value, array.dtype)
    if _has_a_lone_mask(items):
        masked = _masked(recorder, array, items)
        store(recorder, masked.values, assigned_through(masked, value), lined_up(masked))
    elif any(map(is_array, items)):
        if len(items) == array.ndim and not any(isinstance(item, slice) or shape_of(item) for item in items):
            value = range_checked(recorder, value, array.dtype)  # A 0-d array counts as an integer here.
        _scatter(recorder, array, _without_masks(recorder, array, items), operand(recorder, value))
    else:
        view = _locate(recorder, array, items)
        if isinstance(value, Tensor) and _overwrites_source(view, value):
            hint = "NumPy then reads what it has just written. Add .copy()."
            raise Unsupported("assigning a vector to one that overlaps it with another stride", hint=hint)
        if view.ndim or view.dtype.kind != "i" or not is_reduction(recorder, view.at(), value):
            value = range_checked(recorder, value, view.dtype)
        store(recorder, view, value)


def _scatter(recorder: Recorder, array: Tensor, items: list[Any], value: Any) -> None:
    """Of the values for an index that repeats, the last stays, so they are taken in NumPy's order.

    That is C's, unless each index picks one element. Then NumPy follows the memory of the indices and the values.
    """
    view, picked = _locate(recorder, array, items), _picked_axes(items)
    indices = list(filter(is_array, items))
    single = all(extent == ONE for axis, extent in enumerate(view.extents) if axis not in picked)
    if single and sum(each.ndim for each in indices) > 1 and 0 < len(shape_of(value)) <= view.ndim:
        value = with_rank(value, view.ndim)
        line = value[tuple(slice(None) if axis in picked else 0 for axis in range(view.ndim))]
        walked = [with_rank(each, len(picked)) for each in (*indices, line)]
        order, steps = iterator_order(len(picked), walked), list(map(signed_steps, walked))
        down = [n for n, each in enumerate(zip(*steps, strict=True)) if min(each) < 0 and max(each) <= 0]

        def in_order(a: Any, own: range) -> Tensor:
            return move_axis(recorder, np.flip(a, tuple(own[n] for n in down)), [own[n] for n in order], own)

        if down or order != tuple(range(len(picked))):
            rank = len(picked)
            items = [in_order(with_rank(x, rank), range(rank)) if is_array(x) else x for x in items]
            view, value = _locate(recorder, array, items), in_order(value, picked)
    store(recorder, view, value)


def _overwrites_source(target: Tensor, source: Tensor) -> bool:
    """Whether NumPy may write an element before it has read it, as in `x[::2] = x[:5]`.

    Between vectors whose strides have one sign it makes no temporary. It goes up through memory, or down if the source
    starts below the target, which is safe only where the strides are equal.
    """
    if target.storage is not source.storage or not target.ndim == source.ndim == 1:
        return False
    facts, (ours,), (theirs,) = target.recorder.facts, signed_steps(target), signed_steps(source)
    if ours * theirs <= 0 or ours == theirs:
        return False
    written, fetched = axes(2)
    pairs = zip(target.view((), [written]).subscripts, source.view((), [fetched]).subscripts, strict=True)
    meet = [equal(a, b) for a, b in pairs if isinstance(a, Index) and isinstance(b, Index) and (a - b).is_affine]
    # The positions, counted from the lowest address.
    p, q = (at if ours > 0 else target.extents[0] - 1 - at for at in (written, fetched))
    down = less(p * abs(ours), q * abs(theirs))
    too_early = any_of(all_of(down, less(q, p)), all_of(negation(down), less(p, q)))
    with facts.inside(_over(facts.scope, axes(2), target.extents * 2)):
        return not facts.proves(negation(all_of(*meet, too_early)))


_UPDATES_AT = frozenset({
    "add", "subtract", "multiply", "maximum", "minimum", "fmax", "fmin", "bitwise_and", "bitwise_or", "bitwise_xor",
    "logical_and", "logical_or", "logical_xor",
})  # fmt: skip


@handles(np.ufunc.at)
def _at(recorder: Recorder, ufunc: np.ufunc, array: Any, key: Any, value: Any) -> None:
    """Unlike `array[key] += value`, this sees each of its own earlier writes."""
    items = _items(recorder, key, writable(recorder, array).ndim)
    if operation_name(ufunc) not in _UPDATES_AT:
        raise Unsupported(f"{ufunc.__name__}.at with these arguments", hint="Use a loop.")
    items = [copied(item) if isinstance(item, Tensor) else item for item in _without_masks(recorder, array, items)]
    view, value = _locate(recorder, array, items), copied(tensor(recorder, value))
    fit(recorder.facts, value.extents, view.extents)
    dtype = resolve(recorder, ufunc, [view, value])[-1]
    new = apply(ufunc.__name__, cast(view.at(), dtype), read(recorder, value, dtype, view.extents))
    recorder.write("update", view.extents, view.at(), cast(new, array.dtype))


@handles(np.take, ".take")
def _take(recorder: Recorder, a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    a, axis = with_axis(recorder, a, axis)
    if mode != "raise":
        indices, length = tensor(recorder, indices).astype(INT64, casting="same_kind"), a.shape[axis]
        indices = indices % length if {"wrap": True, "clip": False}[mode] else indices.clip(0, length - 1)
    return copied(along(a, axis, indices))


@handles(np.take_along_axis)
def _take_along_axis(recorder: Recorder, arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, indices = tensor(recorder, arr), tensor(recorder, indices)
    axis = normal_axis(axis, arr.ndim)
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise ArgumentError(f"take_along_axis needs integer indices of the array's rank, at {recorder.facts.place}")
    others = (*arr.extents[:axis], ONE, *arr.extents[axis + 1 :])
    shape = broadcast(recorder.facts, others, indices.extents)
    point: list[Subscript] = list(aligned(recorder.facts, others, shape))
    point[axis] = _checked(recorder, read(recorder, indices, INT64, shape), arr, axis, signed=True)
    return copied(arr.view(shape, point), iterator_order(arr.ndim, [indices]))
