"""Elementwise operators, reductions, matrix products and views.

Dtypes are no concern here: `lowering` casts the operands and the result.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np

_erf = {dtype: np.vectorize(math.erf, otypes=[dtype]) for dtype in ("f", "d")}
_erfc = {dtype: np.vectorize(math.erfc, otypes=[dtype]) for dtype in ("f", "d")}


def widened(x: Any) -> Any:
    """Halves in float32, and anything else as it is."""
    return x.astype(np.float32) if x.dtype in (np.float16, ml_dtypes.bfloat16) else x


def add(x: Any, other: Any, alpha: Any = 1) -> Any:
    return x + _scaled(other, alpha)


def sub(x: Any, other: Any, alpha: Any = 1) -> Any:
    return x - _scaled(other, alpha)


def rsub(x: Any, other: Any, alpha: Any = 1) -> Any:
    return other - _scaled(x, alpha)


def fma(x: Any, y: Any, z: Any) -> Any:
    return x * y + z


def div(x: Any, other: Any, rounding_mode: str | None) -> Any:
    if rounding_mode == "floor":
        return x // other
    if rounding_mode is None:
        return x / other
    return np.trunc(x / other) if np.result_type(x, other).kind == "f" else (x - np.fmod(x, other)) // other


def sign(x: Any) -> Any:
    """That of NaN is 0."""
    return np.where(x > 0, 1, np.where(x < 0, -1, 0)).astype(x.dtype)


def rsqrt(x: Any) -> Any:
    return 1 / np.sqrt(x)


def erf(x: Any) -> Any:
    return _erf[x.dtype.char](x)


def erfc(x: Any) -> Any:
    return _erfc[x.dtype.char](x)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def relu(x: Any) -> Any:
    return np.maximum(x, 0)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    raised = x if min is None else np.maximum(x, min)
    return raised if max is None else np.minimum(raised, max)


def isneginf(x: Any) -> Any:
    return x == -np.inf


def same(x: Any) -> Any:
    """A copy too, since no operator of a graph writes in place and each result goes to a tensor of its own."""
    return x


def copy(x: Any, src: Any, non_blocking: bool = False) -> Any:
    return np.broadcast_to(src, x.shape)


def _reduction(function: Any) -> Any:
    def reduced(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return function(x, _axes(x, dim), keepdims=keepdim)

    return reduced


sum = _reduction(np.sum)
prod = _reduction(np.prod)
mean = _reduction(np.mean)
amax = _reduction(np.max)
amin = _reduction(np.min)
argmax = _reduction(np.argmax)
argmin = _reduction(np.argmin)


def var(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return np.var(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def any(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """Here an empty list means no axis."""
    return np.any(x, dim if x.ndim else None, keepdims=keepdim)


def all(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return np.all(x, dim if x.ndim else None, keepdims=keepdim)


def cumsum(x: Any, dim: int) -> Any:
    return np.cumsum(x, dim) if x.ndim else x


def addmm(bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a `beta` of 0, NaN in the bias is ignored. Halves are rounded once, after the bias is added."""
    product = _scaled(widened(a) @ widened(b), alpha)
    return product if beta == 0 else product + _scaled(widened(bias), beta)


def full(size: Any, fill_value: Any, dtype: Any) -> Any:
    return np.full(size, fill_value, dtype)


def full_like(x: Any, fill_value: Any, dtype: Any) -> Any:
    return np.full(x.shape, fill_value, dtype)


def scalar_tensor(s: Any, dtype: Any) -> Any:
    return np.full((), s, dtype)


def cat(tensors: Any, dim: int = 0) -> Any:
    """An empty vector may stand among tensors of any rank."""
    return np.concatenate([x for x in tensors if x.ndim > 1] or tensors, dim)


def flip(x: Any, dims: Any) -> Any:
    return np.flip(x, dims) if x.ndim else x


def roll(x: Any, shifts: Any, dims: Any = ()) -> Any:
    return np.roll(x, shifts, dims or None) if x.ndim else x


def constant_pad_nd(x: Any, pad: Any, value: Any = 0) -> Any:
    """`pad` starts at the last axis. A negative width cuts elements off."""
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + [(pad[n - 2], pad[n - 1]) for n in range(len(pad), 0, -2)]
    kept = x[tuple([slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(x.shape, widths, strict=True)])]
    return np.pad(kept, [(max(a, 0), max(b, 0)) for a, b in widths], constant_values=value) if x.ndim else x


def select_scatter(x: Any, src: Any, dim: int, index: Any) -> Any:
    return _replaced(x, dim, index, src)


def slice_scatter(x: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return _replaced(x, dim, slice(start, end, step), src)


def select_backward(gradient: Any, input_sizes: Any, dim: int, index: Any) -> Any:
    return _replaced(np.zeros(input_sizes, gradient.dtype), dim, index, gradient)


def slice_backward(gradient: Any, input_sizes: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    return _replaced(np.zeros(input_sizes, gradient.dtype), dim, slice(start, end, step), gradient)


def transpose(x: Any, dim0: int, dim1: int) -> Any:
    return np.swapaxes(x, dim0, dim1) if x.ndim else x


def expand(x: Any, size: Any, implicit: bool = False) -> Any:
    new = len(size) - x.ndim
    return np.broadcast_to(x, [x.shape[axis - new] if n == -1 else n for axis, n in enumerate(size)])


def squeeze(x: Any, dim: Any = None) -> Any:
    axes = range(x.ndim) if dim is None or not x.ndim else (dim,) if isinstance(dim, int) else dim
    return np.squeeze(x, tuple([axis for axis in axes if x.shape[axis] == 1]))


def select(x: Any, dim: int, index: Any) -> Any:
    return x[_along(x, dim, index)]


def narrow(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[_along(x, dim, slice(start, end, step))]


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else factor * x


def _axes(x: Any, dim: Any) -> Any:
    """An empty list means every axis, and a scalar may be given one."""
    return None if dim == () or not x.ndim else dim


def _replaced(x: Any, dim: int, key: Any, part: Any) -> Any:
    whole = x.copy()
    whole[_along(whole, dim, key)] = part
    return whole


def _along(x: Any, dim: int, key: Any) -> Any:
    return (slice(None),) * (dim % x.ndim) + (key, ...)
