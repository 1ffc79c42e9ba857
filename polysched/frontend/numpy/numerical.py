"""NumPy's numerical analysis and statistics, in terms of slices, products and sums."""

import operator
from functools import reduce
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.limits import unrolled
from polysched.frontend.numpy.positions import checked_array
from polysched.frontend.numpy.result_orders import laid_out
from polysched.frontend.numpy.shaping import along, move_axis, normal_axes, normal_axis, with_rank
from polysched.frontend.numpy.ufuncs import by_parts
from polysched.frontend.tracing.conversions import operand, tensor
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.memory_order import order_like
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.shape_rules import shape_of
from polysched.frontend.tracing.tracers import as_index
from polysched.model.dtypes import FLOAT64, is_complex, is_inexact
from polysched.model.index import all_of, at_least, equal


def _floats(recorder: Recorder, value: Any) -> Any:
    a = tensor(recorder, value)
    return a if is_inexact(a.dtype) else a.astype(FLOAT64)


@handles(np.gradient)
def _gradient(recorder: Recorder, f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = _floats(recorder, f)
    over, slopes = normal_axes(axis, f.ndim), []
    for n, step in zip(over, spacings if spacings[1:] else (spacings or (1.0,)) * len(over), strict=True):
        if edge_order not in (1, 2) or not recorder.facts.require("a gradient", at_least(f.extents[n], edge_order + 1)):
            raise ValueError("A gradient needs an edge_order of 1 or 2, and more elements than that along each axis.")
        lines = move_axis(recorder, f, n, -1)
        if shape_of(operand(recorder, step)):
            parts = _slopes_at(lines, np.diff(_floats(recorder, step)), edge_order)
        else:
            parts = _even_slopes(lines, step, edge_order)
        joined: Any = np.concatenate([move_axis(recorder, part, -1, n) for part in parts], n, dtype=f.dtype)
        slopes.append(laid_out(joined, order_like(f)))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _even_slopes(f: Any, step: Any, order: int) -> list[Any]:
    """At the first point of the last axis, at the inner ones, and at the last."""
    inner = (f[..., 2:] - f[..., :-2]) / (2.0 * step)
    if order == 1:
        return [(f[..., 1:2] - f[..., :1]) / step, inner, (f[..., -1:] - f[..., -2:-1]) / step]
    first = -1.5 / step * f[..., :1] + 2.0 / step * f[..., 1:2] + -0.5 / step * f[..., 2:3]
    last = 0.5 / step * f[..., -3:-2] + -2.0 / step * f[..., -2:-1] + 1.5 / step * f[..., -1:]
    return [first, inner, last]


def _slopes_at(f: Any, gaps: Any, order: int) -> list[Any]:
    """The same with these gaps between the points, by the parabola through each three."""
    chords = (f[..., 1:] - f[..., :-1]) / gaps
    bends = (chords[..., 1:] - chords[..., :-1]) / (gaps[1:] + gaps[:-1])
    first, last = chords[..., :1], chords[..., -1:]
    if order == 2:
        first, last = first - bends[..., :1] * gaps[:1], last + bends[..., -1:] * gaps[-1:]
    return [first, chords[..., :-1] + bends * gaps[:-1], last]


@handles(np.trapezoid)
def _trapezoid(recorder: Recorder, y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    y = tensor(recorder, y)
    n = normal_axis(axis, y.ndim)
    if x is not None:
        x = tensor(recorder, x)
        dx = np.diff(x)[(..., *[None] * (y.ndim - n - 1))] if x.ndim == 1 else np.diff(x, axis=axis)
    return (dx * (along(y, n, slice(1, None)) + along(y, n, slice(None, -1))) / 2.0).sum(axis)


@handles(np.polyval)
def _polynomial(recorder: Recorder, p: Any, x: Any) -> Any:
    x = tensor(recorder, x)
    value = np.zeros_like(x)
    for coefficient in tensor(recorder, p):
        value = value * x + coefficient
    return value


@handles(np.vander)
def _powers(recorder: Recorder, x: Any, N: Any = None, increasing: bool = False) -> Any:
    x = tensor(recorder, x)
    factors = HANDLERS[np.ones](recorder, (x.shape[0], x.shape[0] if N is None else N), np.promote_types(x.dtype, int))
    factors[:, 1:] = x[:, None]
    return factors.cumprod(1) if increasing else factors.cumprod(1)[:, ::-1].copy()


@handles(np.polyfit)
def _fit(recorder: Recorder, x: Any, y: Any, deg: int) -> Any:
    """Least squares by Gram and Schmidt's method, in its stable form. Powers that are not independent are a fault."""
    x, y = (_floats(recorder, each) for each in (x, y))
    if x.ndim != 1 or y.ndim != 1 or x.dtype != FLOAT64 or y.dtype != FLOAT64:
        raise Unsupported("np.polyfit of anything but two vectors of float64", hint="Convert them, and fit each alone.")
    columns = [*(x**power for power in reversed(unrolled(deg + 1))), y]
    factors: dict[tuple[int, int], Any] = {}
    lengths = [np.linalg.norm(column) for column in columns[:-1]]
    for n, length in enumerate(lengths):
        left: Any = np.linalg.norm(columns[n])
        factors[n, n] = checked_array(left, ~(left <= length * 1e-13), "the points of polyfit do not fix a polynomial")
        unit = columns[n] / factors[n, n]
        for later in range(n + 1, deg + 2):
            factors[n, later] = unit @ columns[later]
            columns[later] = columns[later] - factors[n, later] * unit
    found: dict[int, Any] = {}
    for n in reversed(range(deg + 1)):
        found[n] = (factors[n, deg + 1] - sum(factors[n, k] * value for k, value in found.items())) / factors[n, n]
    return np.stack(list(found.values())[::-1])


@handles(np.unwrap)
def _unwrap(recorder: Recorder, p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Any:
    if not is_inexact((p := tensor(recorder, p)).dtype):
        raise Unsupported("np.unwrap of integers", hint="Convert them with .astype.")
    steps, half = np.diff(p, axis=axis), period / 2
    short = (steps + half) % period - half
    jumps = np.where((short == -half) & (steps > 0), half, short) - steps
    result, axis = p.copy("K"), normal_axis(axis, p.ndim)
    later = along(result, axis, slice(1, None))
    later += np.where(abs(steps) < (half if discont is None else discont), 0, jumps).cumsum(axis)
    return result


@handles(np.cross)
def _cross(recorder: Recorder, a: Any, b: Any, *, axis: Any = -1) -> Any:
    a, b = (move_axis(recorder, each, axis, -1) for each in (a, b))
    if not all(recorder.facts.require("a cross product", equal(each.extents[-1], 3)) for each in (a, b)):
        raise Unsupported("a cross product in other than three dimensions", hint="Write out its terms.")
    parts = [a[..., j] * b[..., k] - a[..., k] * b[..., j] for j, k in ((1, 2), (2, 0), (0, 1))]
    return move_axis(recorder, laid_out(HANDLERS[np.stack](recorder, parts, -1)), -1, axis)


@handles(np.kron)
def _kronecker(recorder: Recorder, a: Any, b: Any) -> Any:
    a, b = tensor(recorder, a), tensor(recorder, b)
    rank = max(a.ndim, b.ndim)
    a, b = with_rank(a, rank), with_rank(b, rank)
    blocks = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return blocks.reshape(tuple(map(operator.mul, a.shape, b.shape)))


@handles(np.average)
def _average(recorder: Recorder, a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = tensor(recorder, a)
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    weights = tensor(recorder, weights)
    over = normal_axes(axis, a.ndim)
    if weights.ndim == len(over) == 1 < a.ndim:
        weights = np.expand_dims(weights, [n for n in range(a.ndim) if n not in over])
    elif weights.shape != a.shape:
        raise ValueError("The weights must have the array's shape, or lie along its axis.")
    dtype = np.result_type(a.dtype, weights.dtype, *([] if is_inexact(a.dtype) else [FLOAT64]))
    if not recorder.facts.require("an average", all_of(*(equal(a.extents[n], weights.extents[n]) for n in over))):
        raise ValueError("The weights must have the length of the axis.")
    scale = weights.sum(axis, dtype, keepdims=keepdims)
    scale = checked_array(scale, scale != 0, "the weights of an average sum to zero")
    total = np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims)
    return total / scale


@handles(np.cov)
def _covariance(
    recorder: Recorder, m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None
) -> Any:
    ddof = int(not bias) if ddof is None else ddof
    m = tensor(recorder, m)
    parts = [with_rank(m if rowvar else m.T, 2)]
    if y is not None:
        y = with_rank(tensor(recorder, y), 2)
        parts.append(y if rowvar or y.shape[0] == 1 else y.T)
    if any(part.ndim > 2 for part in parts):
        raise ValueError("A covariance takes vectors or matrices.")
    rows: Any = np.concatenate([part.astype(np.promote_types(part.dtype, FLOAT64)) for part in parts])
    centred = rows - rows.mean(1, keepdims=True)
    freedom = HANDLERS[max](recorder, rows.shape[1] - ddof, 0)
    return np.squeeze(centred @ centred.T.conj() * np.divide(1, freedom))


@handles(np.corrcoef)
def _correlation(recorder: Recorder, x: Any, y: Any = None, rowvar: bool = True) -> Any:
    found = _covariance(recorder, x, y, rowvar)
    if not found.ndim:
        return found / found
    deviations = np.sqrt(np.diag(found).real)
    scaled = found / deviations[:, None] / deviations
    return by_parts(scaled, lambda x: x.clip(-1, 1)) if is_complex(scaled.dtype) else np.clip(scaled, -1, 1)


@handles(np.logspace)
def _log_space(
    recorder: Recorder, start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0
) -> Any:
    return np.power(base, HANDLERS[np.linspace](recorder, start, stop, num, endpoint))


@handles(np.hanning, bind=(0.5, 0.5))
@handles(np.hamming, bind=(0.54, 0.46))
@handles(np.blackman, bind=(0.42, 0.5, 0.08))
def _window(weights: tuple[float, ...], recorder: Recorder, M: Any) -> Any:
    """A sum of cosines."""
    angles = np.pi * HANDLERS[np.arange](recorder, 1 - M, M, 2) / HANDLERS[max](recorder, M - 1, 1)
    window = sum((weight * np.cos(k * angles) for k, weight in enumerate(weights[1:], 1)), weights[0])
    # A window of one point is 1, which the weights may miss by a rounding.
    is_exact = reduce(operator.add, weights) == 1 or recorder.facts.proves(at_least(as_index(M), 2))
    return window if is_exact else np.where(M == 1, 1.0, window)
