"""Arrays of positions: grids, and where values fall among others."""

import math
import operator
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.numpy.result_orders import laid_out, restricted
from polysched.frontend.numpy.shaping import given_extents, normal_axes, normal_axis
from polysched.frontend.tracing.conversions import operand, tensor
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.memory_order import UncertainOrder, kept_order, order_like
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.tracers import Tensor, new_array, whole
from polysched.model.dtypes import INT64
from polysched.model.expressions import IndexValue

MAX_RANKED = 128


def coordinates(recorder: Recorder, shape: Any, dtype: Any) -> list[Tensor]:
    """For each axis, an array of this shape that holds the position along it."""
    extents = given_extents(recorder, shape)
    counts = (new_array(recorder, IndexValue(INT64, at), extents) for at in axes(len(extents)))
    return [count.astype(dtype, copy=False) for count in counts]


@handles(np.indices, always=True)
def _indices(recorder: Recorder, dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    if sparse:
        lines = (HANDLERS[np.arange](recorder, extent, dtype=dtype) for extent in dimensions)
        return HANDLERS[np.meshgrid](recorder, *lines, indexing="ij", sparse=True)
    return HANDLERS[np.stack](recorder, coordinates(recorder, dimensions, dtype))


@handles(np.ix_)
def _open_mesh(recorder: Recorder, *lines: Any) -> tuple[Any, ...]:
    arrays = [tensor(recorder, line) for line in lines]
    if any(line.ndim != 1 or line.dtype.kind not in "iub" for line in arrays):
        raise Unsupported("np.ix_ of anything but vectors of integers or bools")
    arrays = [line.nonzero()[0] if line.dtype.kind == "b" else line for line in arrays]
    return tuple(line[(*[None] * n, ..., *[None] * (len(lines) - n - 1))] for n, line in enumerate(arrays))


@handles(type(np.mgrid), bind=True)
@handles(type(np.ogrid), bind=False)
def _grid(dense: bool, recorder: Recorder, key: Any) -> Any:
    """`np.mgrid[...]` and `np.ogrid[...]`"""
    parts = key if isinstance(key, tuple) else (key,)
    if not isinstance(key, tuple):
        return slice_values(recorder, key)
    is_whole = all(dtype_of(operand(recorder, limit)).kind in "iu" for part in parts for limit in _limits(part))
    lines = [slice_values(recorder, part) if is_whole else _stepped(recorder, part) for part in parts]
    grids = np.meshgrid(*lines, indexing="ij", sparse=not dense)
    return np.stack(grids) if dense else grids


def _limits(part: slice) -> tuple[Any, Any, Any]:
    return 0 if part.start is None else part.start, part.stop, 1 if part.step is None else part.step


def slice_values(recorder: Recorder, part: slice) -> Any:
    """The values that a slice stands for in a grid. An imaginary step is their number, and includes the stop."""
    return _stepped(recorder, part) if _is_count(recorder, part) else HANDLERS[np.arange](recorder, *_limits(part))


def _is_count(recorder: Recorder, part: slice) -> bool:
    return dtype_of(operand(recorder, _limits(part)[2])).kind == "c"


def _stepped(recorder: Recorder, part: slice) -> Any:
    start, stop, step = _limits(part)
    if _is_count(recorder, part):
        count = HANDLERS[int](recorder, abs(step))
        step = (stop - start) / (count - 1) if count != 1 else 1
    else:
        count = HANDLERS[math.ceil](recorder, (stop - start) / step)
    return HANDLERS[np.arange](recorder, count, dtype=float) * step + start


@handles(np.triu_indices, bind=True, always=True)
@handles(np.tril_indices, bind=False, always=True)
def _triangle_indices(upper: bool, recorder: Recorder, n: Any, k: Any = 0, m: Any = None) -> Any:
    """A row's first position follows from its number, and a position's row from a count of those before it."""
    rows, columns, k = operator.index(n), operator.index(n if m is None else m), operator.index(k)
    numbers = HANDLERS[np.arange](recorder, rows)

    def lengths(at: Any) -> Any:
        return columns - np.clip(at + k, 0, columns) if upper else np.clip(at + k + 1, 0, columns)

    ends, positions = lengths(numbers).cumsum(), HANDLERS[np.arange](recorder, int(lengths(np.arange(rows)).sum()))
    if not positions.shape[0]:
        return positions, positions.copy()
    row = np.searchsorted(ends, positions, "right")
    return row, positions - ends[row] + (columns if upper else lengths(row))


handles(np.triu_indices_from)(lambda recorder, arr, k=0: _triangle_indices(True, recorder, len(arr), k, arr.shape[1]))
handles(np.tril_indices_from)(lambda recorder, arr, k=0: _triangle_indices(False, recorder, len(arr), k, arr.shape[1]))


@handles(np.diag_indices, always=True)
def _diagonal_indices(recorder: Recorder, n: Any, ndim: Any = 2) -> tuple[Any, ...]:
    return (HANDLERS[np.arange](recorder, n),) * operator.index(ndim)


handles(np.diag_indices_from)(lambda recorder, arr: _diagonal_indices(recorder, len(arr), arr.ndim))


@handles(np.unravel_index)
def _unravel(recorder: Recorder, indices: Any, shape: Any) -> tuple[Any, ...]:
    rest: Any = tensor(recorder, indices).astype(INT64, casting="same_kind")
    inner = []
    for extent in shape[:0:-1]:
        rest, position = np.divmod(rest, extent)
        inner.append(position)
    found = (_below(rest, shape[0], "an index is out of bounds for unravel_index"), *inner[::-1])
    # NumPy interleaves several in one array, so that none is contiguous.
    return tuple(laid_out(each, UncertainOrder(each.storage.order)) if inner else each for each in found)


def _below(values: Any, limit: Any, fault: str) -> Tensor:
    return checked_array(values, (values >= 0) & (values < limit), fault)


def checked_array(values: Tensor, valid: Tensor, fault: str) -> Tensor:
    """A copy of `values`, and a fault of the run unless `valid`, which has their shape, holds everywhere."""
    recorder = values.recorder
    checked = recorder.checked(values.at(), valid.at(), fault)
    return whole(recorder, recorder.define(checked, values.extents, kept_order(values.ndim, [values])), values.scalar)


@handles(np.put_along_axis)
def _put_along_axis(recorder: Recorder, arr: Any, indices: Any, values: Any, axis: Any) -> None:
    key = list(_open_mesh(recorder, *(HANDLERS[np.arange](recorder, extent) for extent in arr.shape)))
    if (indices := tensor(recorder, indices)).ndim != arr.ndim:
        raise ValueError("The indices must have the array's rank.")
    key[normal_axis(axis, arr.ndim)] = indices
    arr[tuple(key)] = values


@handles(np.bincount)
def _bin_count(recorder: Recorder, x: Any, weights: Any = None, minlength: Any = None) -> Any:
    if minlength is None:
        raise Unsupported("np.bincount without minlength", hint="The length of its result depends on data.")
    if (x := tensor(recorder, x)).ndim != 1:
        raise ValueError("np.bincount takes a vector.")
    counts = HANDLERS[np.zeros](recorder, minlength, INT64 if weights is None else float)
    bins = _below(x, minlength, "a value of bincount is negative or not below minlength")
    np.add.at(counts, bins, 1 if weights is None else weights)
    return counts


@handles(np.median)
def _median(recorder: Recorder, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """An element's rank is counted, which suits a filter's window and takes too long for a long axis."""
    a = tensor(recorder, a)
    over = normal_axes(axis, a.ndim)
    count = math.prod(operator.index(a.shape[n]) for n in over)
    if not 1 <= count <= MAX_RANKED:
        raise Unsupported(f"a median of {count} values", hint=f"It takes from 1 to {MAX_RANKED}.")
    kept = [extent for n, extent in enumerate(a.shape) if n not in over]
    lines = np.moveaxis(a, over, range(-len(over), 0)).reshape((*kept, count))
    # The value of rank k is the least that more than k values do not exceed. A NaN makes it NaN.
    reached = (lines[..., None, :] <= lines[..., None]).sum(-1, np.int32)
    greatest = lines.max(-1, keepdims=True)
    middle = [np.where(reached > k, lines, greatest).min(-1) for k in sorted({(count - 1) // 2, count // 2})]
    # NumPy partitions a copy: of the array for one axis, and otherwise of the lines.
    others = [n for n in range(a.ndim) if n not in over]
    source, left = (a, others) if len(over) == 1 else (lines, list(range(len(others))))
    found = laid_out(np.stack(middle).mean(0), restricted(order_like(source), left))
    return found.reshape([1 if n in over else extent for n, extent in enumerate(a.shape)]) if keepdims else found
