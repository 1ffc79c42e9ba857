"""Searches in sorted tables, interpolation and histograms. Their loops are in `library`.

In a table that is out of order, NumPy's answer turns on the path of its search, so that is a fault. The check reads the
whole table, and so is made once for a loop that leaves the table alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, DataError, Unsupported
from polysched.frontend.library import bisection, histograms
from polysched.frontend.tracing.conversions import operand, tensor
from polysched.frontend.tracing.dtype_rules import common_type
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.int_bounds import index_bound
from polysched.frontend.tracing.queries import is_integer, is_traced
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Tensor, as_index, size
from polysched.model.dtypes import FLOAT64, INT64, is_complex, is_float
from polysched.model.index import all_of, at_least, equal, total

# No memory holds a table whose length has more bits.
_MOST_BITS = 48


def _bits(table: Tensor) -> Any:
    """The number of bits that the length of `table` may have. If sizes decide it, the host computes it."""
    facts, length = table.recorder.facts, table.extents[0]
    if (length := index_bound(facts, length) if facts.varies(length) else length).is_constant:
        return max(length.constant, 0).bit_length()
    count = total(at_least(length, 2**bit) for bit in range(_MOST_BITS))
    facts.sizes, bits = facts.sizes.derive(count, "bits", frozenset(facts.iterators))
    return size(table.recorder, bits)


def _sorted_table(recorder: Recorder, table: Any, is_in_order: Callable[[Any], Any], function: str) -> Any:
    """`table`, which must be in order. A constant one is checked while tracing."""
    fault = f"the table of {function} is out of order"
    with recorder.hoistable():
        given = tensor(recorder, table) if is_traced(table) else np.asarray(table)
        if given.ndim != 1:
            raise ValueError("The table to search must be a vector.")
        is_sorted, table = is_in_order(given), tensor(recorder, given)
    if is_traced(is_sorted):
        recorder.assertion(is_sorted.at(), fault).name = "check"
    elif not is_sorted:
        raise DataError(f"{fault} at {recorder.facts.place}")
    return table


def _rises(table: Any) -> Any:
    """Whether a table is sorted, with no NaN unless that is its one value."""
    return (table[:-1] <= table[1:]).all()


def _rises_to_nans(table: Any) -> Any:
    return ((table[:-1] <= table[1:]) | (table[1:] != table[1:])).all()


def _positions(table: Any, values: Any, inclusive: bool) -> Any:
    recorder = table.recorder
    values = tensor(recorder, values)
    values = values.astype(np.result_type(table.dtype, values.dtype), copy=False)
    return recorder.run(bisection.search, table, values, _bits(table), inclusive).copy()[()]


@handles(np.searchsorted, ".searchsorted")
def _search_sorted(recorder: Recorder, a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    if sorter is not None:
        a = tensor(recorder, a)[sorter]
    table = _sorted_table(recorder, a, _rises_to_nans, "searchsorted")
    return _positions(table, v, inclusive={"left": False, "right": True}[side])


@handles(np.digitize)
def _digitize(recorder: Recorder, x: Any, bins: Any, right: bool = False) -> Any:
    bins = _sorted_table(recorder, bins, lambda table: _rises(table) | _rises(table[::-1]), "digitize")
    with recorder.hoistable():
        falls = (bins[:-1] > bins[1:]).any()
        rising = np.where(falls, bins[::-1], bins)
    positions = _positions(rising, x, inclusive=not right)
    return np.where(falls, bins.shape[0] - positions, positions)[()]


@handles(np.interp)
def _interpolate(recorder: Recorder, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    xp = _sorted_table(recorder, xp, _rises, "interp")
    with recorder.hoistable():
        fp = tensor(recorder, fp)
    if fp.ndim != 1 or not recorder.facts.require("interp", equal(xp.extents[0], fp.extents[0])):
        raise ValueError("xp and fp must be vectors of one length.")
    x, dtype = tensor(recorder, x).astype(FLOAT64, "C", "safe"), np.result_type(fp.dtype, FLOAT64)
    after = _positions(xp, x, inclusive=True)
    around = np.maximum(after - 1, 0), np.minimum(after, xp.shape[0] - 1)
    x0, x1 = (xp[at].astype(FLOAT64, casting="safe") for at in around)
    f0, f1 = (fp[at].astype(dtype) for at in around)
    slope = (f1 - f0) / (x1 - x0)
    # As in NumPy, an infinity at one end of a piece does not spoil what the other end gives.
    forward, backward = slope * (x - x0) + f0, slope * (x - x1) + f1
    inside = np.select([x == x0, forward == forward, f0 == f1], [f0, forward, f0], backward)
    ends = [f0 if left is None else left, f1 if right is None else right]
    return np.select([x < x0, x > x1, (x != x) & (xp.shape[0] > 1)], [*ends, x], inside)[()]


def _axis(recorder: Recorder, values: Any, bins: Any, limits: Any, like_values: bool) -> histograms.Axis:
    """Even edges have the type of the `limits`, which with `like_values` is promoted with that of the values."""
    if is_complex(values.dtype):
        raise Unsupported("a histogram of complex numbers", hint="Take their parts, or their absolute values.")
    if isinstance(bins, str):
        raise Unsupported(f"a histogram with bins={bins!r}", hint="Its length depends on data. Give a number of bins.")
    if not is_integer(bins) and (edges := tensor(recorder, bins)).ndim:
        if edges.ndim != 1 or not recorder.facts.require("a histogram", at_least(edges.extents[0], 2)):
            raise ValueError("The edges of a histogram must be a vector of two or more.")
        recorder.run(histograms.check_edges, edges)
        return histograms.Axis(values, edges if is_traced(bins) else edges.copy(), _bits(edges[1:-1]))
    if not recorder.facts.require("a histogram", at_least(as_index(bins), 1)):
        raise ValueError("A histogram needs a bin.")
    ends = _extremes(values) if limits is None else [operand(recorder, end) for end in limits]
    computed = common_type(*ends, 1.0)
    dtype = common_type(*ends, values) if like_values else computed
    first, last = (tensor(recorder, end).astype(computed) for end in ends)
    edges, spaced = recorder.run(histograms.even_edges, first, last, bins, dtype if is_float(dtype) else FLOAT64)
    return histograms.Axis(values, edges, None, spaced)


def _extremes(values: Any) -> list[Any]:
    """The range of a histogram that is given none. For no values it is from 0 to 1."""
    floats = values if is_float(values.dtype) else values.astype(FLOAT64)
    is_empty = values.size == 0
    least, greatest = floats.min(initial=np.inf), floats.max(initial=-np.inf)
    return [np.where(is_empty, 0, least)[()], np.where(is_empty, 1, greatest)[()]]


def _counts(recorder: Recorder, axes: Sequence[histograms.Axis], weights: Any) -> Any:
    """The sums in each bin, in 64 bits."""
    values = axes[0].values
    for other in [*(axis.values for axis in axes[1:]), *([] if weights is None else [weights])]:
        same = other.ndim == values.ndim and all_of(*map(equal, other.extents, values.extents))
        if same is False or not recorder.facts.require("a histogram", same):
            shapes = " and ".join(str(recorder.facts.shown(each.extents)) for each in (values, other))
            raise ArgumentError(f"a histogram is given arrays of shapes {shapes}, at {recorder.facts.place}")
    is_counted = weights is None or weights.dtype.kind in "biu"
    dtype = INT64 if is_counted else np.result_type(weights.dtype, FLOAT64)
    counts = HANDLERS[np.zeros](recorder, tuple(axis.edges.shape[0] - 1 for axis in axes), dtype)
    counts.storage.name = "counts"
    recorder.run(
        histograms.add_samples, counts, tuple(axes), None if weights is None else weights.astype(dtype, copy=False)
    )
    return counts


@handles(np.histogram_bin_edges)
def _bin_edges(recorder: Recorder, a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    return _axis(recorder, tensor(recorder, a), bins, range, like_values=True).edges


@handles(np.histogram)
def _histogram(
    recorder: Recorder, a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    axis = _axis(recorder, tensor(recorder, a), bins, range, like_values=True)
    weights = None if weights is None else tensor(recorder, weights)
    counts = _counts(recorder, [axis], weights)
    counts = counts if weights is None else counts.astype(weights.dtype, copy=False)
    return counts / np.diff(axis.edges).astype(FLOAT64) / counts.sum() if density else counts, axis.edges


@handles(np.histogramdd)
def _histogram_nd(
    recorder: Recorder, sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, list[Any]]:
    if isinstance(sample, tuple | list):
        lines = [tensor(recorder, line) for line in sample]
        dtype = np.result_type(*(line.dtype for line in lines))
        lines = [line.astype(dtype, copy=False) for line in lines]
    else:
        points = tensor(recorder, sample)
        lines = [points] if points.ndim == 1 else list(points.T)
    if any(line.ndim != 1 for line in lines):
        raise ValueError("The coordinates of a histogram must be vectors.")
    each = zip(lines, [bins] * len(lines) if np.isscalar(bins) or is_integer(bins) else bins, strict=True)
    limits = [None] * len(lines) if range is None else range
    axes = [_axis(recorder, *pair, ends, like_values=False) for pair, ends in zip(each, limits, strict=True)]
    counts = _counts(recorder, axes, None if weights is None else tensor(recorder, weights)).astype(FLOAT64)
    if density:
        everything = counts.sum()
        for number, axis in enumerate(axes):
            counts = counts / np.diff(axis.edges)[(..., *[None] * (len(axes) - number - 1))]
        counts = counts / everything
    return counts, [axis.edges for axis in axes]


@handles(np.histogram2d)
def _histogram_2d(
    recorder: Recorder, x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, ...]:
    if not (np.isscalar(bins) or is_integer(bins)) and HANDLERS[len](recorder, bins) != 2:
        bins = [bins, bins]
    counts, edges = _histogram_nd(recorder, [x, y], bins, range, density, weights)
    return counts, *edges
