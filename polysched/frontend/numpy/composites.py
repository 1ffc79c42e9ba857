"""NumPy functions that are short to write in terms of others."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.limits import unrolled
from polysched.frontend.numpy.editing import within
from polysched.frontend.numpy.einsum import conjugated
from polysched.frontend.numpy.positions import checked_array
from polysched.frontend.numpy.reducing import as_dtype
from polysched.frontend.numpy.result_orders import laid_out, may_overlap, restricted
from polysched.frontend.numpy.shaping import move_axis, normal_axes, with_rank
from polysched.frontend.numpy.ufuncs import compute_dtype
from polysched.frontend.numpy.writes import store, writable
from polysched.frontend.tracing.conversions import converted, copied, operand, read, tensor
from polysched.frontend.tracing.dtype_rules import common_type
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.iteration_spaces import IterationSpace
from polysched.frontend.tracing.memory_order import order_like
from polysched.frontend.tracing.queries import is_number
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.shape_rules import fit, shape_of
from polysched.model.dtypes import is_complex, is_inexact
from polysched.model.index import ZERO, all_of, at_least, index, select


@handles(np.append)
def _append(recorder: Recorder, arr: Any, values: Any, axis: Any = None) -> Any:
    return HANDLERS[np.concatenate](recorder, (tensor(recorder, arr), tensor(recorder, values)), axis)


@handles(np.column_stack, bind=1)
@handles(np.dstack, bind=2)
def _stack_along(axis: int, recorder: Recorder, tup: Any) -> Any:
    parts = (with_rank(tensor(recorder, part), axis) for part in tup)
    return HANDLERS[np.concatenate](recorder, [part[..., None] if part.ndim == axis else part for part in parts], axis)


@handles(type(np.r_), bind=False)
@handles(type(np.c_), bind=True)
def _side_by_side(columns: bool, recorder: Recorder, key: Any) -> Any:
    """`np.r_[...]` and `np.c_[...]`, of arrays, numbers and slices."""
    given = key if isinstance(key, tuple) else (key,)
    parts = [_spaced(recorder, part) if isinstance(part, slice) else operand(recorder, part) for part in given]
    dtype = common_type(*parts)
    typed = (part.astype(dtype) if shape_of(part) else converted(recorder, part, dtype) for part in parts)
    arrays = [with_rank(tensor(recorder, part), 1) for part in typed]
    arrays = [part[:, None] if columns and part.ndim == 1 else part for part in arrays]
    return HANDLERS[np.concatenate](recorder, arrays, -1 if columns else 0)


def _spaced(recorder: Recorder, part: slice) -> Any:
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):
        return HANDLERS[np.linspace](recorder, start, part.stop, int(abs(part.step)))
    return HANDLERS[np.arange](recorder, start, part.stop, 1 if part.step is None else part.step)


@handles(np.vsplit, bind=0)
@handles(np.hsplit, bind=1)
@handles(np.dsplit, bind=2)
def _split_along(axis: int, recorder: Recorder, ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, axis if ary.ndim > 1 else 0)


@handles(np.array_split)
def _split_unevenly(recorder: Recorder, ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    if not isinstance(cuts := indices_or_sections, tuple | list):
        each, extra = ary.shape[axis] // cuts, ary.shape[axis] % cuts
        cuts = [n * each + HANDLERS[min](recorder, n, extra) for n in unrolled(operator.index(cuts))[1:]]
    return np.split(ary, cuts, axis)


@handles(np.rot90)
def _rotate(recorder: Recorder, m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    for _ in range(operator.index(k) % 4):
        m = np.swapaxes(np.flip(m, axes[1]), *axes)
    return m


@handles(np.putmask)
def _put_mask(recorder: Recorder, a: Any, mask: Any, values: Any) -> None:
    mask, values = tensor(recorder, mask), operand(recorder, values)
    if mask.extents != writable(recorder, a).extents or shape_of(values) not in ((), a.extents):
        raise Unsupported("putmask with shapes that differ", hint="Use np.where.")
    store(recorder, a, values, mask.astype(bool))


@handles(np.allclose)
def _all_close(recorder: Recorder, *args: Any, **options: Any) -> Any:
    return HANDLERS[np.isclose](recorder, *args, **options).all().item()


@handles(np.array_equal)
def _array_equal(recorder: Recorder, a1: Any, a2: Any) -> Any:
    a1, a2 = tensor(recorder, a1), tensor(recorder, a2)
    if a1.ndim == a2.ndim and recorder.facts.data_sizes.among(*a1.extents, *a2.extents):
        common = [recorder.facts.least(*pair) for pair in zip(a1.extents, a2.extents, strict=True)]
        equal_corners = (a1.view(common, axes(a1.ndim)) == a2.view(common, axes(a2.ndim))).all().item()
        return reduce(operator.and_, map(operator.eq, a1.shape, a2.shape), equal_corners)
    return a1.shape == a2.shape and (a1 == a2).all().item()


@handles(np.isposinf, bind=np.inf)
@handles(np.isneginf, bind=-np.inf)
def _is_infinity(infinity: float, recorder: Recorder, x: Any) -> Any:
    if is_complex((x := tensor(recorder, x)).dtype):
        raise TypeError("A complex infinity has no sign.")
    return x == infinity


@handles(".tolist")
def _to_list(recorder: Recorder, a: Any) -> Any:
    return [_to_list(recorder, row) for row in a] if a.ndim else a.item()


@handles(np.fill_diagonal)
def _fill_diagonal(recorder: Recorder, a: Any, val: Any) -> None:
    if writable(recorder, a).ndim != 2:
        raise Unsupported("fill_diagonal on an array that is not a matrix", hint="Assign through np.diag_indices.")
    line = a.view([recorder.facts.least(*a.extents)], axes(1) * 2)
    if may_overlap(a, val) and val.ndim == 1:  # NumPy reads each value after it has written those before.
        fit(recorder.facts, val.extents, line.extents)
        recorder.write("update", line.extents, line.at(), read(recorder, val, a.dtype, line.extents))
    else:
        store(recorder, line, val)


@handles(np.nansum, bind="sum")
@handles(np.nanprod, bind="prod")
@handles(np.nanmean, bind="mean")
@handles(np.nanmax, bind="max")
@handles(np.nanmin, bind="min")
def _skipping_nan(name: str, recorder: Recorder, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a, fill = tensor(recorder, a), {"prod": 1, "max": -math.inf, "min": math.inf}.get(name, 0)
    if not is_inexact(a.dtype):
        return getattr(a, name)(axis, keepdims=keepdims)
    missing = np.isnan(a)
    filled: Any = np.where(missing, complex(fill, fill) if is_complex(a.dtype) and math.isinf(fill) else fill, a)
    if not math.isinf(fill):  # NumPy fills a copy.
        laid_out(filled, order_like(a))
    if name == "mean":
        total = filled.sum(axis, np.promote_types(a.dtype, np.float32), keepdims=keepdims)
        mean = as_dtype(total / as_dtype((~missing).sum(axis, keepdims=keepdims), total.dtype), a.dtype)
        return laid_out(mean, total.storage.order)
    result = getattr(filled, name)(axis, keepdims=keepdims)
    return np.where(missing.all(axis, keepdims=keepdims), np.nan, result)[()] if math.isinf(fill) else result


@handles(np.nanvar, bind="var")
@handles(np.nanstd, bind="std")
def _spread_skipping_nan(
    name: str, recorder: Recorder, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Any:
    a = tensor(recorder, a)
    if not is_inexact(a.dtype):
        return getattr(a, name)(axis, ddof=ddof, keepdims=keepdims)
    present = a == a
    found = getattr(a, name)(axis, ddof=ddof, keepdims=keepdims, where=present)
    result: Any = np.where(present.sum(axis, keepdims=keepdims) > ddof, found, np.nan)
    kept = [n for n in range(a.ndim) if keepdims or n not in normal_axes(axis, a.ndim)]
    return laid_out(result, restricted(order_like(a), kept))[()]


@handles(np.nancumsum, bind=0)
@handles(np.nancumprod, bind=1)
def _scan_skipping_nan(fill: int, recorder: Recorder, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a = tensor(recorder, a)
    filled = laid_out(HANDLERS[np.where](recorder, a != a, fill, a), order_like(a)) if is_inexact(a.dtype) else a
    return (filled.cumprod if fill else filled.cumsum)(axis, dtype)


@handles(np.nanargmax, bind=-math.inf)
@handles(np.nanargmin, bind=math.inf)
def _position_skipping_nan(fill: float, recorder: Recorder, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = tensor(recorder, a)
    filled: Any = np.where(a != a, fill, a) if is_inexact(a.dtype) else a
    found = (filled.argmax if fill < 0 else filled.argmin)(axis, keepdims=keepdims)
    return checked_array(found, (a == a).any(axis, keepdims=keepdims), "all the values of a search are NaN")


@handles(np.ufunc.reduceat)
def _reduce_segments(recorder: Recorder, ufunc: Any, array: Any, indices: Any, axis: Any = 0, dtype: Any = None) -> Any:
    """A segment that does not end after its start is that one element."""
    array = tensor(recorder, array)
    a, starts = move_axis(recorder, array, axis, 0), within(recorder, indices, array.shape[axis], "raise", "reduceat")
    ends = np.maximum(np.append(starts[1:], a.shape[0]), starts + 1)
    space = IterationSpace(recorder, ZERO, starts.extents[0], 1)
    dtype = ufunc.reduce(np.ones(1, a.dtype), 0, dtype).dtype
    result = HANDLERS[np.empty](recorder, (starts.shape[0], *a.shape[1:]), dtype)
    with recorder.facts.inside(space.scope("segment", iterator := recorder.facts.new_iterator("segment"))):
        at = space.at(index(iterator))
        result[at] = ufunc.reduce(a[starts[at] : ends[at]], 0, dtype)
    return laid_out(copied(move_axis(recorder, result, 0, axis)))


handles(np.fix)(lambda recorder, x: np.trunc(tensor(recorder, x)))
handles(np.iterable)(lambda recorder, y: not is_number(y) and getattr(y, "ndim", 1) > 0)


@handles(np.sinc)
def _sinc(recorder: Recorder, x: Any) -> Any:
    angle: Any = tensor(recorder, x)
    angle = angle * np.pi
    return np.where(angle == 0, 1, np.sin(angle) / angle)[()]


@handles(np.convolve, bind=True)
@handles(np.correlate, bind=False)
def _sliding(flip: bool, recorder: Recorder, a: Any, v: Any, mode: str | None = None) -> Any:
    facts, a, v = recorder.facts, with_rank(tensor(recorder, a), 1), with_rank(tensor(recorder, v), 1)
    (length,), (width,) = a.extents, v.extents
    if not facts.require("a convolution", all_of(at_least(length, 1), at_least(width, 1))):
        raise ArgumentError(f"a convolution is given an empty array, at {facts.place}")
    mode, fits = mode or ("full" if flip else "valid"), at_least(length, width)
    if flip and not facts.depends_on_data(fits) and facts.settled("a convolution", fits) is False:
        return _sliding(flip, recorder, v, a, mode)
    if mode == "full" or (not facts.depends_on_data(fits) and facts.require("a window", fits)):
        return _window_sums(flip, a, v, mode)
    # NumPy swaps the operands if the second is longer, which for a correlation moves the middle of an even one.
    shorter, longer = facts.least(length, width), facts.greatest(length, width)
    middle = (shorter - 1) // 2 if flip else select(fits, (width - 1) // 2, length // 2)
    start, count = {"same": (middle, longer), "valid": (shorter - 1, longer - shorter + 1)}[mode]
    return copied(_window_sums(flip, a, v, "full").view((count,), [start + axes(1)[0]]))


def _window_sums(flip: bool, a: Any, v: Any, mode: str) -> Any:
    """Unless `mode` is "full", `a` must be at least as long as `v`."""
    n = v.shape[0]
    padding = {"valid": 0, "same": (n // 2, n - 1 - n // 2), "full": n - 1}[mode]
    if mode != "valid":
        # Padding with zeros would make NaN of an infinite weight, where NumPy leaves the term out.
        inside = np.lib.stride_tricks.sliding_window_view(np.pad(np.ones_like(a, bool), padding), n)
        a = np.pad(a, padding)
    dtype, v = common_type(a, v), v if flip else conjugated(v)
    terms = np.multiply(
        np.lib.stride_tricks.sliding_window_view(a, n), v[::-1] if flip else v, dtype=compute_dtype(dtype)
    )
    if mode != "valid":
        terms = np.where(inside, terms, False)
    return as_dtype(terms.sum(1, compute_dtype(dtype)), dtype)
