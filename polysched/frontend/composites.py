"""NumPy functions that are short to write in terms of others."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.operands import common_type, store, tensor, writable
from polysched.frontend.record import Recorder, axes
from polysched.frontend.reductions import narrowed
from polysched.frontend.shaping import at_least_1d, given_extents
from polysched.frontend.values import HANDLERS, Tensor, handles, whole
from polysched.model.dtypes import INT64, is_float
from polysched.model.expressions import IndexValue
from polysched.model.index import at_least


@handles(np.append)
def _append(recorder: Recorder, arr: Any, values: Any, axis: Any = None) -> Any:
    return HANDLERS[np.concatenate](recorder, (arr, values), axis)


@handles(np.column_stack)
def _column_stack(recorder: Recorder, tup: Any) -> Any:
    parts = (at_least_1d(recorder, part) for part in tup)
    return HANDLERS[np.concatenate](recorder, [part[:, None] if part.ndim == 1 else part for part in parts], 1)


@handles(np.fill_diagonal)
def _fill_diagonal(recorder: Recorder, a: Any, val: Any) -> None:
    if writable(a).ndim != 2:
        raise Unsupported("fill_diagonal on an array that is not a matrix")
    store(recorder, a.view([recorder.facts.least(*a.extents)], axes(1) * 2), val)


def coordinates(recorder: Recorder, shape: Any, dtype: Any) -> list[Tensor]:
    """For each axis, an array of this shape that holds the position along it."""
    extents = given_extents(recorder, shape)
    counts = (whole(recorder, recorder.define(IndexValue(INT64, at), extents)) for at in axes(len(extents)))
    return [count.astype(dtype, copy=False) for count in counts]


@handles(np.indices, always=True)
def _indices(recorder: Recorder, dimensions: Any, dtype: Any = int) -> Any:
    return HANDLERS[np.stack](recorder, coordinates(recorder, dimensions, dtype))


def _skipping_nan(
    name: str, fill: float, recorder: Recorder, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    a = tensor(recorder, a)
    if not is_float(a.dtype):
        return getattr(a, name)(axis, keepdims=keepdims)
    missing = np.isnan(a)
    filled: Any = np.where(missing, fill, a)
    if name == "mean":
        total = filled.sum(axis, np.promote_types(a.dtype, np.float32), keepdims=keepdims)
        return narrowed(total / narrowed((~missing).sum(axis, keepdims=keepdims), total.dtype), a.dtype)
    result = getattr(filled, name)(axis, keepdims=keepdims)
    return np.where(missing.all(axis, keepdims=keepdims), np.nan, result)[()] if math.isinf(fill) else result


for _name, _fill in ("sum", 0), ("prod", 1), ("mean", 0), ("max", -math.inf), ("min", math.inf):
    HANDLERS[getattr(np, f"nan{_name}")] = partial(_skipping_nan, _name, _fill)


@handles(np.sinc)
def _sinc(recorder: Recorder, x: Any) -> Any:
    angle: Any = tensor(recorder, x)
    angle = angle * np.pi
    return np.where(angle == 0, 1, np.sin(angle) / angle)[()]


def _sliding(flip: bool, recorder: Recorder, a: Any, v: Any, mode: str | None = None) -> Any:
    facts, a, v = recorder.facts, at_least_1d(recorder, a), at_least_1d(recorder, v)
    (length,), (width,) = a.extents, v.extents
    if not facts.require("a convolution", at_least(width, 1)) or not facts.require("a window", at_least(length, width)):
        raise Unsupported("a convolution whose second operand is empty, or longer than its first,")
    n, mode = v.shape[0], mode or ("full" if flip else "valid")
    padding = {"valid": 0, "same": (n // 2, n - 1 - n // 2), "full": n - 1}[mode]
    if mode != "valid":
        # Padding with zeros would make NaN of an infinite weight, where NumPy leaves the term out.
        inside = np.lib.stride_tricks.sliding_window_view(np.pad(np.ones_like(a, bool), padding), n)
        a = np.pad(a, padding)
    terms = np.lib.stride_tricks.sliding_window_view(a, n) * (v[::-1] if flip else v)
    if mode != "valid":
        terms = np.where(inside, terms, False)
    return terms.sum(1, common_type(a, v))


HANDLERS.update({np.convolve: partial(_sliding, True), np.correlate: partial(_sliding, False)})
