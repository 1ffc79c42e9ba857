"""Shapes and axes: the views that rearrange them, and reshapes."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.numpy.result_orders import has_fixed_layout, is_dense, merges
from polysched.frontend.tracing import memory_order
from polysched.frontend.tracing.conversions import copied, tensor
from polysched.frontend.tracing.facts import Facts
from polysched.frontend.tracing.from_data import affine_extent
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.memory_order import Order, UncertainOrder
from polysched.frontend.tracing.recorder import Recorder, Shape, axes
from polysched.frontend.tracing.shape_rules import aligned, broadcast, fit
from polysched.frontend.tracing.tracers import Size, Tensor, as_index, size
from polysched.model.arrays import dense_strides
from polysched.model.index import ONE, ZERO, Index, at_least, equal, product, total


def given_extents(recorder: Recorder, shape: Any) -> Shape:
    """The extents of a shape that the user wrote."""
    extents = []
    for item in listed(shape):
        extent = affine_extent(recorder, as_index(item))
        if not recorder.facts.require("an extent", at_least(extent, 0)):
            raise ArgumentError(f"the extent {extent} is negative, at {recorder.facts.place}")
        extents.append(_unclamped(recorder.facts, extent))
    return tuple(extents)


def _unclamped(facts: Facts, extent: Index) -> Index:
    """The inverse of `Facts.length`. An extent from data stays as it is, as that of a slice does."""
    atom = None if facts.depends_on_data(extent) else extent.atom
    if atom is None or isinstance(atom, str) or atom.operator != "max" or len(atom.operands) != 2:
        return extent
    return total(atom.operands) if ZERO in atom.operands else extent


@handles(".shape", attribute=True)
@handles(np.shape)
def _shape(recorder: Recorder, a: Any) -> tuple[Size | int, ...]:
    return tuple(size(recorder, recorder.facts.length(extent)) for extent in tensor(recorder, a).extents)


@handles(".size", attribute=True)
@handles(np.size)
def _size(recorder: Recorder, a: Any, axis: Any = None) -> Size | int:
    shape = _shape(recorder, a)
    counted = (recorder.facts.polynomial(as_index(shape[n])) for n in normal_axes(axis, len(shape)))
    return size(recorder, product(counted))


@handles(np.ndim)
def _ndim(recorder: Recorder, a: Any) -> int:
    return tensor(recorder, a).ndim


@handles(".T", attribute=True)
@handles(np.transpose)
def transpose(recorder: Recorder, a: Any, axes: Any = None) -> Tensor:
    a = tensor(recorder, a)
    order = range(a.ndim)[::-1] if axes is None else normal_axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise ArgumentError(f"the axes {axes} do not fit an array of {a.ndim} dimensions, at {recorder.facts.place}")
    return _arranged(a, order)


def _arranged(a: Tensor, sources: Sequence[int | None]) -> Tensor:
    return as_array(a).arranged(sources) if sources or a.ndim else a


def as_array(a: Tensor) -> Tensor:
    """`a`, or a 0-d array with its value: no view may write to a scalar."""
    return replace(copied(a), scalar=False, weak=False) if a.scalar else a


@handles(".transpose")
def _transpose_method(recorder: Recorder, a: Tensor, *order: Any) -> Tensor:
    packed = len(order) == 1 and not isinstance(order[0], int)
    return transpose(recorder, a, order[0] if packed else order or None)


@handles(np.swapaxes, ".swapaxes")
def swap_axes(recorder: Recorder, a: Any, axis1: Any, axis2: Any) -> Tensor:
    a = tensor(recorder, a)
    first, second = normal_axis(axis1, a.ndim), normal_axis(axis2, a.ndim)
    return _arranged(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@handles(np.moveaxis)
def move_axis(recorder: Recorder, a: Any, source: Any, destination: Any) -> Tensor:
    a = tensor(recorder, a)
    moved = dict(zip(normal_axes(destination, a.ndim), normal_axes(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return _arranged(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@handles(np.expand_dims)
def expand_dims(recorder: Recorder, a: Any, axis: Any) -> Tensor:
    a = tensor(recorder, a)
    rank = a.ndim + len(listed(axis))
    new, old = normal_axes(axis, rank), iter(range(a.ndim))
    return _arranged(a, [None if n in new else next(old) for n in range(rank)])


@handles(np.squeeze, ".squeeze")
def _squeeze(recorder: Recorder, a: Any, axis: Any = None) -> Tensor:
    a = tensor(recorder, a)
    units = [n for n in normal_axes(axis, a.ndim) if _is_unit(recorder.facts, a.extents[n], axis is not None)]
    return _arranged(a, [n for n in range(a.ndim) if n not in units])


def _is_unit(facts: Facts, extent: Index, must: bool) -> bool:
    if not must:
        return facts.decide("squeeze", equal(extent, 1))
    if not facts.require("squeeze", equal(extent, 1)):
        raise ArgumentError(f"an axis of extent {extent} cannot be squeezed, at {facts.place}")
    return True


@handles(np.atleast_1d, bind=1)
@handles(np.atleast_2d, bind=2)
def _at_least(rank: int, recorder: Recorder, a: Any) -> Tensor:
    return with_rank(tensor(recorder, a), rank)


def with_rank(a: Tensor, rank: int) -> Tensor:
    """`a` with new axes in front, if it has fewer than `rank`."""
    return a if a.ndim >= rank else _arranged(a, [*[None] * (rank - a.ndim), *range(a.ndim)])


@handles(np.flip)
def _flip(recorder: Recorder, m: Any, axis: Any = None) -> Any:
    m = tensor(recorder, m)
    return m[tuple(slice(None, None, -1 if n in normal_axes(axis, m.ndim) else 1) for n in range(m.ndim))]


handles(np.flipud)(lambda recorder, m: _flip(recorder, m, 0))
handles(np.fliplr)(lambda recorder, m: _flip(recorder, m, 1))


@handles(np.broadcast_to)
def broadcast_to(recorder: Recorder, array: Any, shape: Any) -> Tensor:
    a, extents = as_array(tensor(recorder, array)), given_extents(recorder, shape)
    fit(recorder.facts, a.extents, extents)
    return _stretched(a, extents)


def _stretched(a: Tensor, extents: Shape) -> Tensor:
    return replace(a.view(extents, aligned(a.recorder.facts, a.extents, extents)), writeable=False)


@handles(np.broadcast_arrays)
def _broadcast_arrays(recorder: Recorder, *arrays: Any) -> tuple[Tensor, ...]:
    views = [as_array(tensor(recorder, a)) for a in arrays]
    shape = broadcast(recorder.facts, *(view.extents for view in views))
    return tuple(view if view.extents == shape else _stretched(view, shape) for view in views)


@handles(np.diagonal, ".diagonal")
def diagonal(recorder: Recorder, a: Tensor, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    a, offset = tensor(recorder, a), operator.index(offset)
    starts = dict(zip(normal_axes((axis1, axis2), a.ndim), (max(-offset, 0), max(offset, 0)), strict=True))
    others = [axis for axis in range(a.ndim) if axis not in starts]
    extent = recorder.facts.least(*(a.extents[axis] - start for axis, start in starts.items()))
    new = axes(a.ndim - 1)
    point = [new[-1] + starts[axis] if axis in starts else new[others.index(axis)] for axis in range(a.ndim)]
    extents = [*(a.extents[axis] for axis in others), recorder.facts.length(extent) if extent.is_constant else extent]
    return replace(a.view(extents, point), writeable=False)


@handles(np.lib.stride_tricks.sliding_window_view)
def _windows(recorder: Recorder, x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    x, widths = tensor(recorder, x), given_extents(recorder, window_shape)
    extents, new = list(x.extents), axes(x.ndim + len(widths))
    point = list(new[: x.ndim])
    for over, width, within in zip(normal_axes(axis, x.ndim), widths, new[x.ndim :], strict=True):
        if not recorder.facts.require("a window", at_least(extents[over], width)):
            raise ArgumentError(f"a window is larger than the array, at {recorder.facts.place}")
        extents[over] -= width - 1
        point[over] += within
    return replace(x.view([*extents, *widths], point), writeable=False)


@handles(np.reshape)
def reshape(recorder: Recorder, array: Any, shape: Any, order: Any = "C") -> Tensor:
    facts, a = recorder.facts, tensor(recorder, array)
    items = listed(shape)
    if order == "F":
        return transpose(recorder, reshape(recorder, transpose(recorder, a), items[::-1]))
    if order != "C":
        raise Unsupported(f"reshaping in order {order!r}", hint="Use order 'C' or 'F'.")
    if not items and not a.ndim:
        return a
    a = as_array(a)
    old = [facts.polynomial(facts.length(extent)) for extent in a.extents]
    new = _new_extents(recorder, old, items)
    groups = _groups(old, new)
    point = [ZERO] * a.ndim
    for sources, targets in groups if ZERO not in (*old, *new) else ():
        steps = dense_strides([new[n] for n in targets])
        flat = total(axes(len(new))[n] * step for n, step in zip(targets, steps, strict=True))
        for axis in reversed(sources):
            point[axis], flat = (flat, ZERO) if axis == sources[0] else (flat % old[axis], flat // old[axis])
    extents = [_unclamped(facts, affine_extent(recorder, extent, ZERO)) for extent in new]
    view = a.view(extents, point)
    merged = [sources for sources, _ in groups if len(sources) > 1]
    if not merged or ZERO in old or merges(a, merged):
        return view
    return copy_unless_view(a, view)


def _new_extents(recorder: Recorder, old: list[Index], items: list[Any]) -> list[Index]:
    facts = recorder.facts
    unknown = [n for n, item in enumerate(items) if isinstance(item, int | np.integer) and item < 0]
    known = given_extents(recorder, [item for n, item in enumerate(items) if n not in unknown])
    new = [facts.polynomial(facts.length(extent)) for extent in known]
    count, given = product(old), product(new)
    if len(unknown) == 1:
        fits = facts.require("reshape", at_least(given, 1)) and facts.require("reshape", equal(count % given, 0))
        new.insert(unknown[0], count // given)
    else:
        fits = not unknown and facts.require("reshape", equal(count, given))
    if not fits:
        wanted = facts.shown(tuple(map(as_index, items)), clamp=False)
        raise ArgumentError(f"shape {facts.shown(tuple(old))} cannot be reshaped to {wanted}, at {facts.place}")
    return new


def _groups(old: list[Index], new: list[Index]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements. Axes of extent 1 are in none."""
    sources, targets = ([n for n, extent in enumerate(shape) if extent != ONE] for shape in (old, new))

    def split(from_end: bool) -> list[tuple[list[int], list[int]]]:
        found: list[tuple[list[int], list[int]]] = []
        step = -1 if from_end else 1
        while True:
            ours, theirs = sources[::step], targets[::step]
            counts = list(accumulate((new[n] for n in theirs), operator.mul))
            products = enumerate(accumulate((old[n] for n in ours), operator.mul), 1)
            if (cut := next(((k, counts.index(p) + 1) for k, p in products if p in counts), None)) is None:
                return found
            found.append((sorted(ours[: cut[0]]), sorted(theirs[: cut[1]])))
            sources[:], targets[:] = sorted(ours[cut[0] :]), sorted(theirs[cut[1] :])

    return [*split(from_end=False), *split(from_end=True), (sources, targets)]


def copy_unless_view(a: Tensor, view: Tensor, order: Order | None = None) -> Tensor:
    """The copy of `view` that NumPy makes since `a` is not contiguous. Unless that is certain, it may make none."""
    is_certain = has_fixed_layout(a)
    if order is None:
        # If NumPy makes a view after all, that has the steps of `a`, unless its last axis drops out.
        steady = is_certain or view.ndim < 2
        steady = steady or (memory_order.in_c_order(view) and not memory_order.may_be_unit(a, a.extents[-1:]))
        order = memory_order.derived_order([a], tuple(range(view.ndim)), uncertain=not steady)
    copy = copied(view, order)
    copy.storage.superseded = isinstance(a.storage.order, UncertainOrder)  # An uncertain order costs no statement.
    if not is_certain:
        hint = "Whether NumPy makes a view or a copy here depends on the sizes, or on NumPy. Add .copy()."
        a.recorder.alias(a.storage, copy.storage, "writing to an array that was reshaped, or to its reshape,", hint)
    return copy


@handles(".shape =")
def _set_shape(recorder: Recorder, a: Tensor, shape: Any) -> None:
    """The one change to a tracer itself, which all that hold it must see. No trace is rolled back past it alone."""
    if a.storage.is_argument or a.storage.scope is not recorder.facts.scope or a.scalar or a.cases:
        construct = "assigning to the shape of an array that was made outside this loop, branch or function"
        raise Unsupported(construct, hint="Use `a = a.reshape(...)`.")
    view = reshape(recorder, a, shape)
    if view.storage is not a.storage:
        raise Unsupported("assigning a shape that may need a copy", hint="Use `a = a.reshape(...)`.")
    vars(a).update(extents=view.extents, subscripts=view.subscripts, lens=view.lens)


@handles(".reshape")
def _reshape_method(recorder: Recorder, a: Tensor, *shape: Any, order: Any = "C") -> Tensor:
    return reshape(recorder, a, shape[0] if len(shape) == 1 else shape, order)


@handles(np.ravel, ".ravel")
def ravel(recorder: Recorder, a: Any, order: Any = "C") -> Tensor:
    flat = reshape(recorder, a, -1, order)
    return flat if is_dense(flat, (0,)) else copy_unless_view(flat, flat)


@handles(".flatten")
def _flatten(recorder: Recorder, a: Tensor, order: Any = "C") -> Tensor:
    return reshape(recorder, copied(a, memory_order.named_order(order, a.ndim)), -1, order)


handles(".mT", attribute=True)(lambda recorder, a: swap_axes(recorder, a, -1, -2))
handles(".nbytes", attribute=True)(lambda recorder, a: _size(recorder, a) * a.dtype.itemsize)
handles(".itemsize", attribute=True)(lambda recorder, a: a.dtype.itemsize)


def normal_axis(axis: Any, rank: int) -> int:
    if not -rank <= (axis := operator.index(axis)) < rank:
        raise ArgumentError(f"axis {axis} is out of bounds for an array of {rank} dimensions")
    return int(axis % rank)


def normal_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """An axis, several, or None for all, as positions from 0 up."""
    found = tuple(normal_axis(each, rank) for each in (range(rank) if axis is None else listed(axis)))
    if len(set(found)) < len(found):
        raise ArgumentError(f"the axes {axis} repeat one")
    return found


def listed(given: Any) -> list[Any]:
    """The items of an argument that may be one number or several."""
    is_vector = isinstance(given, np.ndarray | Tensor) and given.ndim == 1
    return list(given) if is_vector or isinstance(given, tuple | list | range) else [given]


def with_axis(recorder: Recorder, a: Any, axis: Any) -> tuple[Tensor, int]:
    """The array and the axis that a function works along. With None, that is the one axis of the flattened array."""
    if axis is None:
        return reshape(recorder, a, -1), 0
    array = tensor(recorder, a)
    return array, normal_axis(axis, array.ndim)


def along(a: Any, axis: int, key: Any) -> Any:
    """`a[:, ..., :, key]`, where `key` applies to `axis`."""
    return a[(*[slice(None)] * axis, key)]
