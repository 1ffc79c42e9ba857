"""Arrays with elements put in, taken out or picked: `insert`, `delete`, `block`, `choose` and their kin."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.numpy.positions import checked_array
from polysched.frontend.numpy.result_orders import contiguous_order, laid_out
from polysched.frontend.numpy.shaping import along, listed, move_axis, normal_axis, with_axis, with_rank
from polysched.frontend.tracing.conversions import copied, operand, tensor
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.queries import is_traced
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.shape_rules import shape_of
from polysched.frontend.tracing.tracers import Size, Tensor, as_index, size
from polysched.model.dtypes import BOOL, INT64
from polysched.model.index import all_of, at_least, less, select


def _position(recorder: Recorder, at: Any, length: Any, past: int) -> Any:
    """`at` counted from the start. It may lie `past` the last element by so many."""
    if isinstance(at, Tensor):
        at = tensor(recorder, at).astype(INT64, casting="same_kind")
        at = checked_array(at, (at >= -length) & (at < length + past), "an index is out of bounds")
        return np.where(at < 0, at + length, at)[()]
    given, extent = as_index(at), as_index(length)
    if not recorder.facts.require("an index", all_of(at_least(given, -extent), less(given, extent + past))):
        raise IndexError(f"The index {given} is out of bounds for an axis of extent {extent}.")
    is_natural = recorder.facts.proves(at_least(given, 0))
    return size(recorder, given if is_natural else select(less(given, 0), given + extent, given))


def _around(recorder: Recorder, a: Any, axis: int, positions: Any) -> Any:
    """A new array of the elements of `a` at these positions along `axis`, laid out as `insert` and `delete` do."""
    return laid_out(copied(along(a, axis, positions)), contiguous_order(a))


@handles(np.delete)
def _delete(recorder: Recorder, arr: Any, obj: Any, axis: Any = None) -> Any:
    a, axis = with_axis(recorder, arr, axis)
    length, arange = a.shape[axis], HANDLERS[np.arange]
    if isinstance(obj, Size | int | np.integer) or (isinstance(obj, Tensor) and not obj.ndim and obj.dtype != BOOL):
        at, kept = _position(recorder, obj, length, 0), arange(recorder, length - 1)
        if isinstance(at, Tensor):
            return _around(recorder, a, axis, kept + (kept >= at))
        parts = along(a, axis, slice(at)), along(a, axis, slice(at + 1, None))
        return laid_out(HANDLERS[np.concatenate](recorder, parts, axis), contiguous_order(a))
    if not is_traced(obj) and not is_traced(length):
        return _around(recorder, a, axis, np.delete(np.arange(length), obj))
    is_kept = HANDLERS[np.ones](recorder, length, BOOL)
    is_kept[obj] = False
    return _around(recorder, a, axis, np.flatnonzero(is_kept))


@handles(np.insert)
def _insert(recorder: Recorder, arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    a, axis = with_axis(recorder, arr, axis)
    if isinstance(obj, slice):
        obj = np.arange(*obj.indices(a.shape[axis]))
    values, places = tensor(recorder, values).astype(a.dtype), tensor(recorder, obj)
    if places.dtype == BOOL or places.ndim > 1:
        raise Unsupported("np.insert at a mask or a matrix of positions", hint="Give a vector of positions.")
    if not places.ndim or recorder.facts.decide("np.insert", at_least(1, places.extents[0])):
        # All the values go to one place. For a number, their first axis counts them.
        values = with_rank(values, a.ndim) if places.ndim else move_axis(recorder, with_rank(values, a.ndim), 0, axis)
        count = values.shape[axis] if not places.ndim or places.shape[0] == 1 else 0
        first = _position(recorder, places[0] if places.ndim and count else 0 if places.ndim else obj, a.shape[axis], 1)
        new = first + HANDLERS[np.arange](recorder, count)
        starts = new - HANDLERS[np.arange](recorder, count)
    else:
        starts, count = _position(recorder, places, a.shape[axis], 1), places.shape[0]
        turn = HANDLERS[np.arange](recorder, count)
        new = starts + ((starts < starts[:, None]) | ((starts == starts[:, None]) & (turn < turn[:, None]))).sum(1)
    shape = [extent + count if n == axis else extent for n, extent in enumerate(a.shape)]
    result = laid_out(HANDLERS[np.empty](recorder, shape, a.dtype), contiguous_order(a))
    old, before = HANDLERS[np.arange](recorder, a.shape[axis]), (slice(None),) * axis
    result[(*before, old + (starts <= old[:, None]).sum(1))] = a
    result[(*before, new)] = values
    return result


def _depth(blocks: Any) -> int:
    return 1 + _depth(blocks[0]) if isinstance(blocks, list) else 0


def _highest_rank(recorder: Recorder, blocks: Any) -> int:
    if isinstance(blocks, list):
        return max(_highest_rank(recorder, each) for each in blocks)
    return len(shape_of(operand(recorder, blocks)))


@handles(np.block)
def _block(recorder: Recorder, arrays: Any) -> Any:
    rank = max(_depth(arrays), _highest_rank(recorder, arrays))

    def joined(blocks: Any, depth: int) -> Any:
        if _depth(blocks) != depth or isinstance(blocks, tuple):
            raise ValueError("The blocks must be in lists that are nested to one depth.")
        if not depth:
            return with_rank(tensor(recorder, blocks), rank)
        return np.concatenate([joined(each, depth - 1) for each in blocks], -depth)

    return joined(arrays, _depth(arrays)) if _depth(arrays) else copied(tensor(recorder, arrays))


def within(recorder: Recorder, indices: Any, length: Any, mode: str, function: str) -> Any:
    """Indices as the `mode` of `take`, `choose` and the like treats those that are out of bounds."""
    indices = tensor(recorder, indices).astype(INT64, casting="same_kind")
    if mode == "raise":
        return checked_array(indices, (indices >= 0) & (indices < length), f"an index of {function} is out of bounds")
    return {"wrap": lambda: indices % length, "clip": lambda: indices.clip(0, length - 1)}[mode]()


@handles(np.choose, ".choose")
def _choose(recorder: Recorder, a: Any, choices: Any, *, mode: str = "raise") -> Any:
    picked, sides = within(recorder, a, len(choices), mode, "choose"), list(choices)
    return HANDLERS[np.select](recorder, [picked == n for n in range(len(sides))], sides, sides[0])[()]


@handles(np.put, ".put")
def _put(recorder: Recorder, a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    a.flat[tensor(recorder, ind).reshape(-1) if mode == "raise" else within(recorder, ind, a.size, mode, "put")] = v


@handles(np.ravel_multi_index)
def _ravel_index(recorder: Recorder, multi_index: Any, dims: Sequence[Any], mode: str = "raise") -> Any:
    pairs = zip(multi_index, listed(dims), strict=True)
    terms = [within(recorder, indices, extent, mode, "ravel_multi_index") for indices, extent in pairs]
    return sum(term * math.prod(listed(dims)[n + 1 :]) for n, term in enumerate(terms))


@handles(np.isin)
def _is_in(
    recorder: Recorder, element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    """All pairs are compared."""
    found = (tensor(recorder, element)[..., None] == tensor(recorder, test_elements).reshape(-1)).any(-1)
    return HANDLERS[np.array](recorder, ~found if invert else found, order="C")


@handles(np.atleast_3d)
def _at_least_3d(recorder: Recorder, a: Any) -> Any:
    a = with_rank(tensor(recorder, a), 2)
    return a[..., None] if a.ndim == 2 else a


@handles(np.rollaxis)
def _roll_axis(recorder: Recorder, a: Any, axis: Any, start: Any = 0) -> Any:
    axis, start = normal_axis(axis, a.ndim), start + a.ndim if start < 0 else start
    return move_axis(recorder, a, axis, start - (axis < start))


@handles(np.ediff1d)
def _differences(recorder: Recorder, ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    line = tensor(recorder, ary).reshape(-1)
    parts = [tensor(recorder, part) for part in (to_begin, line[1:] - line[:-1], to_end) if part is not None]
    return HANDLERS[np.concatenate](recorder, parts, None, dtype=line.dtype)


handles(np.diagflat)(lambda recorder, v, k=0: np.diag(tensor(recorder, v).reshape(-1), k))
handles(np.matrix_transpose, np.linalg.matrix_transpose)(lambda recorder, x: x.mT)
