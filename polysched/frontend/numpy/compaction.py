"""Compaction: the positions where a mask holds, in C's order, as arrays whose length is a data size.

A scan numbers the elements that the mask picks. Each position is then found by bisecting those ranks, so that every
element of the result is computed by itself, and none is scattered:

    mask       0 1 1 0 1
    ranks      0 1 2 2 3        the count is the last
    positions  1 2 4            for each n, how many ranks are at most n

The step `compact` makes one serial pass of this. `analysis/compactions.py` knows the statements by their form.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from polysched.errors import ArgumentError
from polysched.frontend.numpy.shaping import reshape, with_axis
from polysched.frontend.tracing.builders import cast, guarded
from polysched.frontend.tracing.conversions import copied, tensor
from polysched.frontend.tracing.facts import ROOT
from polysched.frontend.tracing.from_data import data_size, most_elements
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.int_bounds import LONGEST
from polysched.frontend.tracing.recorder import Operation, Recorder, axes
from polysched.frontend.tracing.tracers import Tensor, new_array, whole
from polysched.frontend.tracing.value_numbers import numbered
from polysched.model.dtypes import BOOL, INT32, INT64
from polysched.model.expressions import Expression, IndexValue, apply, constant, test, where
from polysched.model.index import ZERO, Index, at_least, index, less, total


@dataclass(frozen=True)
class Compaction:
    """Of a flattened mask. Nothing may write to its arrays, which every use of an equal mask shares."""

    ranks: Tensor
    count: Index
    positions: Tensor


def compaction(recorder: Recorder, mask: Tensor) -> Compaction:
    facts = recorder.facts
    key = Compaction, facts.scope, mask.extents, numbered(recorder, mask.at())
    if isinstance(known := recorder.recall(key), Compaction):
        return known
    flat, most = reshape(recorder, mask, -1), most_elements(recorder, mask.extents)
    most = most and facts.affine(facts.sizes.ranges.simplify(most))
    with facts.inside(ROOT):
        is_short = most is not None and facts.proves(less(most, 2**31))
    ranks = flat.cumsum(dtype=INT32 if is_short else INT64)
    ranks.storage.name = "ranks"
    (length,) = flat.extents
    is_filled = at_least(length, 1)
    last = where(is_filled, cast(guarded(ranks.at([length - 1]), is_filled), INT64), constant(0, INT64))
    is_dense = facts.data_sizes.are_dense(length)
    count = data_size(recorder, last, ZERO, most, "count", is_dense=is_dense)
    found = Compaction(ranks, count, _bisected(recorder, ranks, count, _halvings(recorder, most)))
    recorder.remember(key, found)
    return found


def _halvings(recorder: Recorder, length: Index | None) -> Index:
    """How many bits a position below `length` has."""
    facts = recorder.facts
    longest = LONGEST if length is None else min(facts.sizes.ranges.interval(length)[1], LONGEST)
    bits = max(int(longest) - 1, 0).bit_length()
    if length is None or length.is_constant:
        return index(bits)
    needed = total(less(2**bit, length) for bit in range(bits))
    facts.sizes, name = facts.sizes.derive(needed, "bits", frozenset(facts.iterators))
    return name


def _bisected(recorder: Recorder, ranks: Tensor, count: Index, halvings: Index) -> Tensor:
    """The positions, bit by bit from the highest. The last rank is the count, so no probe past it succeeds."""
    number, halving = axes(2)
    positions = recorder.define(constant(0, INT64), (count,))
    positions.name, positions.closed_form, one = "positions", None, constant(1, INT64)
    further = apply("add", positions.whole, apply("left_shift", one, IndexValue(INT64, halvings - 1 - halving)))
    probe = apply("subtract", apply("minimum", further, IndexValue(INT64, ranks.extents[0])), one)
    is_before = test("less_equal", cast(ranks.at([probe]), INT64), IndexValue(INT64, number))
    value = where(is_before, further, positions.whole)
    recorder.emit(Operation("update", recorder.facts.scope, (count, halvings), positions.whole, value, shared=1))
    return whole(recorder, positions)


def _as_mask(recorder: Recorder, a: Any) -> Tensor:
    mask: Tensor = tensor(recorder, a).astype(BOOL, copy=False)
    return mask


@handles(np.nonzero, ".nonzero")
def nonzero(recorder: Recorder, a: Any) -> tuple[Tensor, ...]:
    mask = _as_mask(recorder, a)
    if not mask.ndim:
        raise ArgumentError(f"nonzero needs an array with an axis, at {recorder.facts.place}")
    positions = compaction(recorder, mask).positions
    rest: Expression = positions.at()
    coordinates = []
    for extent in reversed(mask.extents[1:]):
        length = IndexValue(INT64, extent)
        coordinates.append(apply("remainder", rest, length))
        rest = apply("floor_divide", rest, length)
    return tuple(new_array(recorder, value, positions.extents) for value in (rest, *reversed(coordinates)))


@handles(np.flatnonzero)
def _flat_nonzero(recorder: Recorder, a: Any) -> Tensor:
    return copied(compaction(recorder, _as_mask(recorder, a)).positions)


@handles(np.argwhere)
def _argwhere(recorder: Recorder, a: Any) -> Any:
    return np.stack(nonzero(recorder, a)).T


@handles(np.extract)
def _extract(recorder: Recorder, condition: Any, arr: Any) -> Any:
    return reshape(recorder, arr, -1)[_flat_nonzero(recorder, condition)]


@handles(np.compress)
def _compress(recorder: Recorder, condition: Any, a: Any, axis: Any = None) -> Any:
    if tensor(recorder, condition).ndim != 1:
        raise ArgumentError(f"the condition of compress must have one axis, at {recorder.facts.place}")
    a, axis = with_axis(recorder, a, axis)
    return a.take(_flat_nonzero(recorder, condition), axis)


handles(".compress")(lambda recorder, a, condition, axis=None: _compress(recorder, condition, a, axis))
