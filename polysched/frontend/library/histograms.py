"""Histograms. A bin holds its left edge, and the last one its right edge too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polysched.frontend.library.bisection import count_before


class Axis(NamedTuple):
    """A coordinate of the samples, and its bins. Even ones are `spaced`. Of others, the number of edges has `bits`."""

    values: Any
    edges: Any
    bits: int | None
    spaced: tuple[Any, Any] | None = None


def even_edges(first: Any, last: Any, count: int, dtype: Any) -> tuple[Any, tuple[Any, Any]]:
    """The edges, and the start and the step from which `np.linspace` computes them."""
    if first > last:
        raise ValueError("the range of a histogram ends before it starts")
    if ~np.isfinite(first) | ~np.isfinite(last):
        raise ValueError("the range of a histogram is not finite")
    is_a_point = first == last
    low, high = np.where(is_a_point, first - 0.5, first), np.where(is_a_point, last + 0.5, last)
    edges = np.linspace(low, high, count + 1, dtype=dtype)
    for edge in range(count):
        if not edges[edge] < edges[edge + 1]:
            raise ValueError("a histogram has too many bins for its range")
    return edges, (low[()], (high - low) / count)


def check_edges(edges: Any) -> None:
    for edge in range(len(edges) - 1):
        if edges[edge] > edges[edge + 1]:
            raise ValueError("the bins of a histogram must increase monotonically")


def add_samples(counts: Any, axes: Sequence[Axis], weights: Any) -> None:
    for sample in np.ndindex(axes[0].values.shape):
        is_inside, bins = np.True_, []
        for values, edges, bits, spaced in axes:
            value = values[sample]
            is_inside = is_inside & (edges[0] <= value) & (value <= edges[-1])
            bins.append(
                _even_bin(edges, spaced, value) if bits is None else count_before(edges[1:-1], value, bits, True)
            )
        if is_inside:
            counts[tuple(bins)] += 1 if weights is None else weights[sample]


def _even_bin(edges: Any, spaced: Any, value: Any) -> Any:
    """Arithmetic comes within one bin, and the edges, as they have been rounded, decide.

    Those two edges are computed again, which vectors do faster than they gather them.
    """
    last, start = len(edges) - 2, np.float64(edges[0])
    fraction = (np.float64(value) - start) / (np.float64(edges[-1]) - start)
    guess = np.int64(np.fmin(np.fmax(fraction * (last + 1), 0), last))
    low, step = spaced
    left = (guess.astype(step.dtype) * step + low).astype(edges.dtype)
    right = ((guess + 1).astype(step.dtype) * step + low).astype(edges.dtype)
    return np.minimum(guess - (value < left) + (value >= right), last)
