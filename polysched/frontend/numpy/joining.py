"""New arrays made of pieces of others: concatenation, padding, rolling, repetition and triangles."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.limits import unrolled
from polysched.frontend.numpy import shaping
from polysched.frontend.numpy.result_orders import contiguous_order, joined_order, may_overlap
from polysched.frontend.numpy.writes import range_checked, writable, write_out
from polysched.frontend.tracing.builders import guarded
from polysched.frontend.tracing.conversions import converted, copied, operand, read, tensor
from polysched.frontend.tracing.dtype_rules import common_type, element_type
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.memory_order import derived_order, in_c_order, iterator_order, order_like
from polysched.frontend.tracing.queries import is_python_number, is_traced
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.tracers import Tensor, as_index, new_array, size, whole
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Expression, constant, where
from polysched.model.index import ONE, TRUE, ZERO, Index, all_of, at_least, equal, less, select


def _parts(recorder: Recorder, arrays: Any) -> list[Tensor]:
    return [tensor(recorder, arrays[n]) for n in unrolled(len(arrays))]


@handles(np.concatenate)
def _concatenate(recorder: Recorder, arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    facts, parts = recorder.facts, _parts(recorder, arrays)
    if axis is None:
        if dtype is None and any(map(is_python_number, arrays)):  # Only here may one stand, and it is weak.
            dtype = common_type(*(operand(recorder, each) for each in arrays))
            parts = [converted(recorder, operand(recorder, each), dtype) for each in arrays]
        parts, axis = [shaping.reshape(recorder, part, -1) for part in parts], 0
    first = parts[0]
    axis, point = shaping.normal_axis(axis, first.ndim), axes(first.ndim)
    for part in parts:
        pairs = [pair for n, pair in enumerate(zip(first.extents, part.extents, strict=False)) if n != axis]
        if part.ndim != first.ndim or not all(facts.require("joining arrays", equal(*pair)) for pair in pairs):
            shapes = f"{facts.shown(first.extents)} and {facts.shown(part.extents)}"
            raise ArgumentError(f"shapes {shapes} cannot be joined along axis {axis}, at {facts.place}")
    dtype = common_type(*parts) if dtype is None else element_type(dtype)
    if not all(np.can_cast(part.dtype, dtype, "same_kind") for part in parts):
        raise ArgumentError(f"the arrays joined at {facts.place} cannot be cast to {dtype}")
    starts = list(accumulate((facts.length(part.extents[axis]) for part in parts), initial=ZERO))

    def pieces(low: int, high: int) -> Expression:
        if high - low > 1:
            middle = (low + high) // 2
            return where(less(point[axis], starts[middle]), pieces(low, middle), pieces(middle, high))
        if starts[low] == starts[high]:
            return constant(0, dtype)
        has_begun = at_least(point[axis], starts[low]) if low > 0 else TRUE
        goes_on = less(point[axis], starts[high]) if high < len(parts) else TRUE
        at = [position - starts[low] if n == axis else position for n, position in enumerate(point)]
        return guarded(read(recorder, parts[low], dtype, parts[low].extents, at), all_of(has_begun, goes_on))

    extents = (*first.extents[:axis], starts[-1], *first.extents[axis + 1 :])
    if out is not None and any(may_overlap(writable(recorder, out), part) for part in parts):
        if out.shape != tuple(size(recorder, facts.length(extent)) for extent in extents):
            raise ArgumentError(f"out= has not the shape {facts.shown(extents)}, at {facts.place}")
        for part, start in zip(parts, starts, strict=False):  # NumPy reads each after it has written those before.
            write_out(recorder, part, out.view(part.extents, _moved(out, axis, point[axis] + start)))
        return out
    return write_out(recorder, new_array(recorder, pieces(0, len(parts)), extents, joined_order(parts)), out)


@handles(np.stack)
def _stack(recorder: Recorder, arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    if (
        isinstance(arrays, Tensor)
        and dtype is None
        and (out is None or arrays.storage is not writable(recorder, out).storage)
    ):
        if not recorder.facts.require("np.stack", at_least(arrays.extents[0], 1)):
            raise ArgumentError(f"np.stack is given no arrays, at {recorder.facts.place}")
        part = shaping.move_axis(recorder, arrays.view((ONE, *arrays.extents[1:]), _moved(arrays, 0, ZERO)), 0, axis)
        return write_out(recorder, copied(shaping.move_axis(recorder, arrays, 0, axis), joined_order([part])), out)
    parts = _parts(recorder, arrays)
    return _concatenate(recorder, [shaping.expand_dims(recorder, a, axis) for a in parts], axis, out, dtype=dtype)


@handles(np.hstack)
def _hstack(recorder: Recorder, tup: Any, *, dtype: Any = None) -> Any:
    parts = [shaping.with_rank(tensor(recorder, a), 1) for a in tup]
    return _concatenate(recorder, parts, int(parts[0].ndim > 1), dtype=dtype)


@handles(np.vstack)
def _vstack(recorder: Recorder, tup: Any, *, dtype: Any = None) -> Any:
    return _concatenate(recorder, [shaping.with_rank(tensor(recorder, a), 2) for a in tup], dtype=dtype)


@handles(np.split)
def _split(recorder: Recorder, ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    ary = tensor(recorder, ary)
    axis, cuts = shaping.normal_axis(axis, ary.ndim), indices_or_sections
    if getattr(cuts, "ndim", 0):
        cuts = list(cuts)
    if not isinstance(cuts, tuple | list):
        count, extent = operator.index(cuts), recorder.facts.length(ary.extents[axis])
        if count < 1 or not recorder.facts.require("split", equal(extent % count, 0)):
            raise ArgumentError(f"an axis of extent {extent} has no {count} equal parts, at {recorder.facts.place}")
        extents = [extent // count if n == axis else whole for n, whole in enumerate(ary.extents)]
        return [ary.view(extents, _moved(ary, axis, axes(ary.ndim)[axis] + extents[axis] * n)) for n in unrolled(count)]
    return [shaping.along(ary, axis, slice(a, b)) for a, b in zip([None, *cuts], [*cuts, None], strict=True)]


def _moved(a: Tensor, axis: int, position: Index) -> list[Index]:
    return [position if n == axis else at for n, at in enumerate(axes(a.ndim))]


@handles(np.roll)
def _roll(recorder: Recorder, a: Any, shift: Any, axis: Any = None) -> Tensor:
    facts, a = recorder.facts, tensor(recorder, a)
    if axis is None and a.ndim != 1:
        return shaping.reshape(recorder, _roll(recorder, shaping.reshape(recorder, a, -1), shift), a.shape)
    shifts, over = shaping.listed(shift), shaping.listed(axis or 0)
    count = max(len(shifts), len(over))
    order = order_like(a)
    for by, each in zip(shifts * (count // len(shifts)), over * (count // len(over)), strict=True):
        n = shaping.normal_axis(each, a.ndim)
        extent, at = a.extents[n], axes(a.ndim)[n] - as_index(by)
        small = all_of(at_least(extent, as_index(by)), at_least(extent, -as_index(by)))
        # One turn at most is affine for any extent, and `%` only for a constant one.
        if not extent.is_constant and as_index(by).is_constant and (abs(by) <= 1 or facts.settled("roll", small)):
            at = select(less(at, 0), at + extent, at) if by > 0 else select(less(at, extent), at, at - extent)
        else:
            at %= extent
        a = a.view(a.extents, _moved(a, n, at))
    return copied(a, order)


@handles(np.repeat, ".repeat")
def _repeat(recorder: Recorder, a: Any, repeats: Any, axis: Any = None) -> Tensor:
    a, axis = shaping.with_axis(recorder, a, axis)
    if isinstance(repeats, tuple | list | np.ndarray) and not is_traced(repeats):
        return copied(shaping.along(a, axis, np.repeat(np.arange(operator.index(a.shape[axis])), repeats)))
    (count,) = shaping.given_extents(recorder, (repeats,))
    extents = list(a.extents)
    extents[axis] = recorder.facts.bound(recorder.facts.length(extents[axis]) * count, "an extent")
    return copied(a.view(extents, _moved(a, axis, axes(a.ndim)[axis] // count)))


@handles(np.tile)
def _tile(recorder: Recorder, A: Any, reps: Any) -> Tensor:
    facts, counts = recorder.facts, shaping.given_extents(recorder, reps)
    a = shaping.with_rank(tensor(recorder, A), len(counts))
    order = derived_order([a], tuple(range(a.ndim)))
    # With nothing to repeat, NumPy makes a copy that keeps the layout.
    if not in_c_order(a) and (once := facts.settled("np.tile", all_of(*(equal(n, 1) for n in counts)))) is not False:
        order = derived_order([a], order_like(a), uncertain=once is None)
    extents, point = list(a.extents), list(axes(a.ndim))
    for axis, count in enumerate(counts, a.ndim - len(counts)):
        if count != ONE:
            point[axis] %= extents[axis]
            extents[axis] = facts.bound(facts.length(extents[axis]) * count, "an extent")
    return copied(a.view(extents, point), order)


@handles(np.pad)
def _pad(recorder: Recorder, array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Tensor:
    facts, array = recorder.facts, tensor(recorder, array)
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise Unsupported(f"np.pad with mode={mode!r}", hint="Pad with a constant, and then assign to the borders.")
    widths = _widths(recorder, pad_width, array.ndim)
    if isinstance(constant_values, tuple | list):
        return _pad_each_side(recorder, array, widths, _pairs(constant_values, array.ndim))
    extents, point, inside = [], [], []
    for extent, at, (before, after) in zip(array.extents, axes(array.ndim), widths, strict=True):
        extent, at = facts.length(extent), at - before
        extents.append(before + extent + after)
        if before != ZERO or after != ZERO:
            copied_from = facts.greatest(before, after) + (mode == "reflect")
            least = {"constant": ZERO, "edge": ONE}.get(mode, copied_from)
            if not facts.require("np.pad", at_least(extent, least)):
                hint = "Pad in several steps."
                raise Unsupported(f"np.pad with mode={mode!r} and an axis shorter than its padding", hint=hint)
            inside += [at_least(at, 0), less(at, extent)]
            sides = {
                "edge": (ZERO, extent - 1),
                "wrap": (at + extent, at - extent),
                "reflect": (-at, 2 * extent - 2 - at),
                "symmetric": (-at - 1, 2 * extent - 1 - at),
            }
            if mode in sides:
                at = select(less(at, 0), sides[mode][0], select(less(at, extent), at, sides[mode][1]))
        point.append(at)
    value: Expression = array.at(point)
    if mode == "constant":
        fill = read(recorder, range_checked(recorder, operand(recorder, constant_values), array.dtype), array.dtype)
        value = where(all_of(*inside), guarded(value, all_of(*inside)), fill)
    return new_array(recorder, value, tuple(extents), contiguous_order(array))


def _widths(recorder: Recorder, widths: Any, rank: int) -> Sequence[tuple[Index, ...]]:
    return [tuple(map(recorder.facts.length, shaping.given_extents(recorder, pair))) for pair in _pairs(widths, rank)]


def _pairs(given: Any, rank: int) -> list[list[Any]]:
    """A pair for each axis, from a number, a pair, or pairs."""
    pairs = list(map(shaping.listed, given if isinstance(shaping.listed(given)[0], tuple | list) else [given]))
    return [pair * (2 // len(pair)) for pair in pairs] * (rank if len(pairs) == 1 else 1)


def _pad_each_side(
    recorder: Recorder, a: Tensor, widths: Sequence[tuple[Index, ...]], fills: list[list[Any]]
) -> Tensor:
    """A corner gets the value of its last axis."""
    for axis, (pair, values) in enumerate(zip(widths, fills, strict=True)):
        before, after = (size(recorder, width) for width in pair)
        for sides, value in zip([(before, 0), (0, after)], values, strict=True):
            a = _pad(recorder, a, [sides if n == axis else (0, 0) for n in range(a.ndim)], constant_values=value)
    return a


@handles(np.tril, bind=True)
@handles(np.triu, bind=False)
def _triangle(lower: bool, recorder: Recorder, m: Any, k: Any = 0) -> Tensor:
    m = tensor(recorder, m)
    if m.ndim < 2:
        raise Unsupported("a triangle of an array with fewer than two dimensions", hint="Use np.broadcast_to first.")
    row, column = axes(m.ndim)[-2:]
    kept = at_least(row + as_index(k), column) if lower else at_least(column, row + as_index(k))
    mask = whole(recorder, recorder.allocate(BOOL, m.extents[-2:]))  # NumPy's own mask affects the layout.
    order = iterator_order(m.ndim, [mask, m])
    return new_array(recorder, where(kept, m.at(), constant(0, m.dtype)), m.extents, order)


@handles(np.diag)
def _diag(recorder: Recorder, v: Any, k: Any = 0) -> Tensor:
    v, k = tensor(recorder, v), operator.index(k)
    if v.ndim == 2:
        return shaping.diagonal(recorder, v, k)
    (extent,), (row, column) = v.extents, axes(2)
    on = equal(row + k, column)
    value = where(on, guarded(v.at([row if k >= 0 else column]), on), constant(0, v.dtype))
    return new_array(recorder, value, (recorder.facts.length(extent) + abs(k),) * 2)


@handles(np.diff)
def _diff(recorder: Recorder, a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    a = tensor(recorder, a)
    axis = shaping.normal_axis(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = tuple(1 if k == axis else extent for k, extent in enumerate(a.shape))
        parts = (tensor(recorder, part) for part in (prepend, a, append) if part is not None)
        a = _concatenate(recorder, [part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis)
    for _ in unrolled(n):
        later, earlier = shaping.along(a, axis, slice(1, None)), shaping.along(a, axis, slice(-1))
        a = later != earlier if a.dtype == np.bool_ else later - earlier
    return a
