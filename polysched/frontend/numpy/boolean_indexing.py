"""What `x[mask]` can do without knowing its length: elementwise arithmetic, reductions, and a way back through it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.frontend.numpy.shaping import normal_axes
from polysched.frontend.tracing.conversions import operand, tensor
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.intervals import of_dtype
from polysched.frontend.tracing.recorder import Recorder, axes
from polysched.frontend.tracing.shape_rules import shape_of
from polysched.frontend.tracing.tracers import Masked, Tensor, dispatch, whole
from polysched.frontend.tracing.value_numbers import numbered
from polysched.model.index import ONE

_ELEMENTWISE = ("where", "clip", "round", "astype", "copy", "nan_to_num")
_REDUCTIONS = ("sum", "prod", "any", "all", "mean", "var", "std", "max", "min")


def lined_up(masked: Masked) -> Tensor:
    """The mask, in a shape that broadcasts to that of the values."""
    return masked.mask.view(masked.mask.extents + (ONE,) * masked.after, axes(masked.mask.ndim))


def spread(value: Any, like: Masked) -> Any:
    """An operand of `like`, as one of `like.values`."""
    if isinstance(value, Masked):
        if value.after != like.after or not _is_same_mask(value.mask, like.mask):
            raise like.refusal()
        return value.values
    has_axes = isinstance(value, Tensor | np.ndarray | list | tuple)
    if has_axes and len(shape_of(operand(like.recorder, value))) > like.after:
        raise like.refusal()
    return value


def _call(recorder: Recorder, function: Any, *args: Any, **options: Any) -> Any:
    """`function` is NumPy's or Python's own, or the name of a method."""
    first = next(value for value in (*args, *options.values()) if isinstance(value, Masked))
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
        raise first.refusal()
    if out is not None and not isinstance(out, Masked):
        raise first.refusal()
    values = handler(recorder, *(spread(a, first) for a in args), **{k: spread(v, first) for k, v in options.items()})
    return replace(first, values=values) if out is None else out


handles(Masked, bind=_call)(dispatch)


def _before(masked: Masked) -> int:
    return masked.values.ndim - masked.mask.ndim - masked.after


def _reduced(recorder: Recorder, name: str, masked: Masked, axis: Any = None, **options: Any) -> Any:
    before, rank = _before(masked), masked.mask.ndim
    over = normal_axes(axis, before + 1 + masked.after)
    if before not in over or not options.keys() <= {"dtype", "ddof", "initial"}:
        raise masked.refusal()
    along = (*range(before, before + rank), *(n if n < before else n + rank - 1 for n in over if n != before))
    if name not in ("max", "min") or "initial" in options:
        return getattr(masked.values, name)(along, where=lined_up(masked), **options)
    limits = of_dtype(masked.values.dtype)
    initial = limits.high if name == "min" else limits.low
    found = getattr(masked.values, name)(along, where=lined_up(masked), initial=initial)
    value = recorder.checked(found.at(), tensor(recorder, masked.mask.any()).at(), f"a {name} is of no elements")
    return whole(recorder, recorder.define(value, found.extents), found.scalar)


def _is_same_mask(a: Tensor, b: Tensor) -> bool:
    """Whether two masks were made by the same operations from the same values, as when `x > 0` is written twice."""
    return a is b or numbered(a.recorder, a.at()) is numbered(a.recorder, b.at())
