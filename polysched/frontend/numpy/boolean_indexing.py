"""What `x[mask]` can do with no compaction: elementwise arithmetic, reductions, and a way back through the mask.

Those work on every element, and look at the mask in the end. Anything else starts the trace again, in which the lines
that the value came from give compacted arrays.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polysched.analysis.intervals import of_dtype
from polysched.frontend.numpy.compaction import compaction
from polysched.frontend.numpy.shaping import normal_axes, with_rank
from polysched.frontend.tracing.builders import Subscript, cast
from polysched.frontend.tracing.conversions import operand, tensor
from polysched.frontend.tracing.facts import NeedsCompaction
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.shape_rules import aligned, fit, shape_of
from polysched.frontend.tracing.tracers import Masked, Tensor, dispatch, new_array, whole
from polysched.frontend.tracing.value_numbers import numbered
from polysched.model.arrays import dense_strides
from polysched.model.dtypes import INT64
from polysched.model.expressions import apply, constant, where
from polysched.model.index import ONE, ZERO, any_of, equal, total

_ELEMENTWISE = ("where", "clip", "round", "astype", "copy", "nan_to_num", "real", "imag", "conj", "conjugate", "angle")
_REDUCTIONS = ("sum", "prod", "any", "all", "mean", "var", "std", "max", "min")


def lined_up(masked: Masked) -> Tensor:
    """The mask, in a shape that broadcasts to that of the values."""
    return masked.mask.view(masked.mask.extents + (ONE,) * masked.after, axes(masked.mask.ndim))


def _spread(value: Any, like: Masked) -> Any:
    """An operand of `like`, as one of `like.values`."""
    if isinstance(value, Masked):
        if not _is_like(value, like):
            raise NeedsCompaction(value.places | like.places)
        return value.values
    if _has_a_packed_axis(value, like):
        like.compact()
    return value


def _is_like(value: Masked, like: Masked) -> bool:
    """Whether their masks were made by the same operations from the same values, as when `x > 0` is written twice."""
    recorder, a, b = like.recorder, value.mask, like.mask
    is_same_mask = a is b or (a.extents == b.extents and numbered(recorder, a.at()) is numbered(recorder, b.at()))
    return is_same_mask and value.after == like.after


def _has_a_packed_axis(value: Any, like: Masked) -> bool:
    has_axes = isinstance(value, Tensor | np.ndarray | list | tuple)
    return has_axes and len(shape_of(operand(like.recorder, value))) > like.after


def assigned_through(target: Masked, value: Any) -> Any:
    """The value of `target[...] = value` at every element, picked or not. Each looks up its rank among the picked."""
    if isinstance(value, Masked) or not _has_a_packed_axis(value, target):
        return _spread(value, target)
    recorder, facts, extents = target.recorder, target.recorder.facts, target.values.extents
    value, found = tensor(recorder, value), compaction(recorder, target.mask)
    start, end = _before(target), len(extents) - target.after
    packed = (*extents[:start], found.count, *extents[end:])
    extra = max(value.ndim - len(packed), 0)
    fit(facts, value.extents[:extra], (ONE,) * extra)
    value = with_rank(value.view(value.extents[extra:], (ZERO,) * extra + axes(value.ndim - extra)), len(packed))
    length, point = facts.length(value.extents[start]), axes(len(extents))
    facts.require("an assignment through a mask", any_of(equal(length, found.count), equal(length, 1)))
    others = (*packed[:start], value.extents[start], *packed[start + 1 :])
    fit(facts, value.extents, others)
    strides = dense_strides([facts.polynomial(extent) for extent in target.mask.extents])
    flat = total(at * stride for at, stride in zip(point[start:end], strides, strict=True))
    rank = apply("subtract", cast(found.ranks.at([flat]), INT64), constant(1, INT64))
    source: list[Subscript] = list(aligned(facts, value.extents, others, (*point[:start], ZERO, *point[end:])))
    if length != ONE:
        source[start] = rank if length == found.count else where(equal(length, 1), constant(0, INT64), rank)
    return new_array(recorder, value.at(source), extents)


def _masked_in(value: Any) -> list[Masked]:
    if isinstance(value, tuple | list):
        return [masked for item in value for masked in _masked_in(item)]
    return [value] if isinstance(value, Masked) else []


def _call(recorder: Recorder, function: Any, *args: Any, **options: Any) -> Any:
    """`function` is NumPy's or Python's own, or the name of a method."""
    first, *others = _masked_in([*args, *options.values()])
    places = first.places.union(*(other.places for other in others))
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    is_numpy = isinstance(function, str) or getattr(np, name, None) is function
    if function in (len, np.size, np.shape) and len(args) == 1 and not options:
        every = first.values.shape
        shape = (*every[: _before(first)], first.mask.sum().item(), *every[len(every) - first.after :])
        return shape[0] if function is len else math.prod(shape) if function is np.size else shape
    if is_numpy and name in _REDUCTIONS and args[0] is first:
        return _reduced(recorder, name, *args, **options)
    out = options.get("out")
    function = np.absolute if function is abs else function
    is_elementwise = isinstance(function, np.ufunc) and function.signature is None
    if is_elementwise and function.nout == 1 and len(args) == function.nin:
        handler = HANDLERS[np.ufunc.__call__]
        if function is np.power and isinstance(exponent := args[1], Masked) and exponent.values.dtype.kind == "i":
            # A negative exponent that the mask leaves out is no fault.
            kept: Any = np.multiply(exponent.values, lined_up(exponent))
            args = args[0], replace(exponent, values=kept)
        args = (function, *args)
    elif is_numpy and name in _ELEMENTWISE and len(args) <= 3 - (name == "round"):
        handler = HANDLERS[f".{name}" if isinstance(function, str) else function]
    else:
        raise NeedsCompaction(places)
    if out is not None and not isinstance(out, Masked):
        raise NeedsCompaction(places)
    spread = partial(_spread, like=first)
    values = handler(recorder, *map(spread, args), **{name: spread(value) for name, value in options.items()})
    return replace(first, values=values, places=places) if out is None else out


handles(Masked, bind=_call)(dispatch)


def _before(masked: Masked) -> int:
    return masked.values.ndim - masked.mask.ndim - masked.after


def _reduced(recorder: Recorder, name: str, masked: Masked, axis: Any = None, **options: Any) -> Any:
    before, rank = _before(masked), masked.mask.ndim
    over = normal_axes(axis, before + 1 + masked.after)
    if before not in over or not options.keys() <= {"dtype", "ddof", "initial"}:
        masked.compact()
    along = (*range(before, before + rank), *(n if n < before else n + rank - 1 for n in over if n != before))
    if name not in ("max", "min") or "initial" in options:
        return getattr(masked.values, name)(along, where=lined_up(masked), **options)
    limits = of_dtype(masked.values.dtype)
    initial = limits.high if name == "min" else limits.low
    found = getattr(masked.values, name)(along, where=lined_up(masked), initial=initial)
    value = recorder.checked(found.at(), tensor(recorder, masked.mask.any()).at(), f"a {name} is of no elements")
    return whole(recorder, recorder.define(value, found.extents), found.scalar)
