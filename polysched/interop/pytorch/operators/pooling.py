"""Maxima and means over windows, and their gradients. `rank` is the number of axes that are pooled.

A maximum's index counts through those axes of the input in C's order. It is that of the first maximum or the last NaN.
An adaptive window runs from floor(i * length / count) to ceil((i + 1) * length / count).
"""

import math
from typing import Any

import numpy as np

from polysched.interop.pytorch.operators.aten import widened
from polysched.interop.pytorch.operators.indexing import scatter_add
from polysched.interop.pytorch.operators.windows import Window, spread, taps_of, windows


def max_pool(
    x: Any, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False, *, rank: int
) -> Any:
    axes, lengths = windows(rank, kernel, stride, padding, dilation), x.shape[-rank:]
    taps = taps_of(x, axes, np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf, ceil_mode)
    places = []
    for n in range(rank):
        starts = np.arange(taps.shape[n - 2 * rank]) * axes[n].stride - axes[n].padding
        places.append(_among_taps(starts[:, None] + np.arange(axes[n].kernel) * axes[n].dilation, n, rank))
    return _maxima(taps, places, lengths)


def adaptive_max_pool(x: Any, counts: Any, *, rank: int) -> Any:
    lengths = x.shape[-rank:]
    places = [_among_taps(_adaptive_places(lengths[n], counts[n])[0], n, rank) for n in range(rank)]
    return _maxima(x[(..., *places)], places, lengths)


def max_pool_backward(gradient: Any, x: Any, *rest: Any, rank: int) -> Any:
    """The last of the other arguments holds the indices."""
    planes, count = x.shape[:-rank], math.prod(gradient.shape[-rank:])
    zeros = np.zeros((*planes, math.prod(x.shape[-rank:])), x.dtype)
    return scatter_add(zeros, -1, rest[-1].reshape(*planes, count), gradient.reshape(*planes, count)).reshape(x.shape)


def avg_pool(
    x: Any, kernel: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False, counts_padding: bool = True,
    divisor: Any = None, *, rank: int,
) -> Any:  # fmt: skip
    axes = windows(rank, kernel, stride, padding, 1)
    sums = widened(taps_of(x, axes, 0, ceil_mode)).sum(axis=tuple(range(-rank, 0)))
    return sums / (divisor or _window_sizes(axes, x.shape[-rank:], sums, counts_padding))


def avg_pool_backward(
    gradient: Any, x: Any, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, counts_padding: bool, divisor: Any,
    *, rank: int,
) -> Any:  # fmt: skip
    axes, lengths, gradient = windows(rank, kernel, stride, padding, 1), x.shape[-rank:], widened(gradient)
    shares = gradient / (divisor or _window_sizes(axes, lengths, gradient, counts_padding))
    taps = np.broadcast_to(shares[(..., *[None] * rank)], (*shares.shape, *[axis.kernel for axis in axes]))
    return spread(taps, axes, lengths)


def adaptive_avg_pool(x: Any, counts: Any, *, rank: int) -> Any:
    """An axis at a time: each turn pools the last one, and moves it before the others."""
    x = widened(x)
    for count in counts[::-1]:
        places, is_inside = _adaptive_places(x.shape[-1], count)
        sums = np.where(is_inside, x[..., places], 0).sum(axis=-1)
        starts, ends = _adaptive_bounds(x.shape[-1], count)
        x = np.moveaxis(sums / (ends - starts).astype(x.dtype), -1, -rank)
    return x


def adaptive_avg_pool_backward(gradient: Any, x: Any, *, rank: int) -> Any:
    gradient = widened(gradient)
    for length in x.shape[-rank:][::-1]:
        starts, ends = _adaptive_bounds(length, gradient.shape[-1])
        shares, places = gradient / (ends - starts).astype(gradient.dtype), np.arange(length)[:, None]
        sums = np.where((starts <= places) & (places < ends), shares[..., None, :], 0).sum(axis=-1)
        gradient = np.moveaxis(sums, -1, -rank)
    return gradient


def _maxima(taps: Any, places: Any, lengths: Any) -> Any:
    """`places` says where the taps lie along each axis of the input. They may be outside it."""
    rank, size = len(lengths), math.prod(lengths)
    flat, is_inside = places[0], (places[0] >= 0) & (places[0] < lengths[0])
    for n in range(1, rank):
        flat, is_inside = flat * lengths[n] + places[n], is_inside & (places[n] >= 0) & (places[n] < lengths[n])
    over_taps = tuple(range(-rank, 0))
    best = taps.max(axis=over_taps)
    # The least key wins. Those of NaN are negative, and fall as the index rises.
    keys = np.where(is_inside & (taps == best[(..., *[None] * rank)]), flat, size)
    key = np.where(taps != taps, -1 - flat, keys).min(axis=over_taps)
    return best, np.where(key < 0, -1 - key, key)


def _among_taps(table: Any, axis: int, rank: int) -> Any:
    """One axis's [position, tap], shaped to broadcast against [*positions, *kernel]."""
    return table[tuple([slice(None) if n % rank == axis else None for n in range(2 * rank)])]


def _window_sizes(axes: list[Window], lengths: Any, pooled: Any, counts_padding: bool) -> Any:
    rank, sizes = len(axes), 1
    for n in range(rank):
        starts = np.arange(pooled.shape[n - rank]) * axes[n].stride - axes[n].padding
        margin = axes[n].padding if counts_padding else 0
        along = np.minimum(starts + axes[n].kernel, lengths[n] + margin) - np.maximum(starts, -margin)
        sizes = sizes * along[(..., *[None] * (rank - 1 - n))]
    return np.asarray(sizes, pooled.dtype)


def _adaptive_bounds(length: int, count: int) -> Any:
    windows = np.arange(count)
    return windows * length // count, ((windows + 1) * length + count - 1) // count


def _adaptive_places(length: int, count: int) -> Any:
    """[position, tap], and whether the window reaches that far. A short one repeats its last place."""
    starts, ends = _adaptive_bounds(length, count)
    longest = length // count + (2 if length % count else 0)
    places = starts[:, None] + np.arange(longest)
    return np.minimum(places, ends[:, None] - 1), places < ends[:, None]
