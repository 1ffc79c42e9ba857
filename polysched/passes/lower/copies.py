"""The work that fills an on-chip buffer, or drains it."""

from __future__ import annotations

from math import prod

import islpy as isl

from polysched.model.affine import from_set, to_set, to_sizes
from polysched.model.arrays import Array
from polysched.model.expressions import Element
from polysched.model.index import all_of, at_least, index, less
from polysched.model.lowered import Item, Repeat, Work, box
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign
from polysched.passes.lower.buffers import (
    Buffer,
)
from polysched.passes.lower.reach import Reach

# A copy of more rounds than this stays a loop.
UNROLLED_ROUNDS = 16


def copy(reach: Reach, array: Array, buffer: Buffer, elements: isl.Set, *, stores: bool, whole_box: bool) -> Item:
    """Work that moves `elements`, or all of the box that lies in the array, between the array and the buffer.

    Consecutive threads take consecutive elements, in as many rounds as the box needs.
    """
    digits = [digit for axis in reach.sharing for digit in axis.digits]
    threads = [(variable, extent.constant if extent.is_constant else 1) for variable, extent in digits]
    size = prod(span.extent.constant for span in buffer.spans)
    rounds = -(-size // prod(extent for _, extent in threads))
    counters = [(reach.layout.variable("round"), rounds), *threads]
    number, ranges = index(0), Ranges()
    for variable, extent in counters:
        number, ranges = number * extent + index(variable), ranges.between(variable, 0, extent - 1)
    where = elements.params().intersect(box(counters)).intersect(to_sizes(less(number, size)))

    subscripts = [index(0)] * len(array.shape)
    for position in reversed(order := array.memory_order):
        span = buffer.spans[position]
        digit = ranges.simplify(number if position == order[0] else number % span.extent)
        subscripts[position] = span.first + digit * span.stride
        number = ranges.simplify(number // span.extent)

    names = [f"@{position}" for position in range(len(array.shape))]
    points = list(zip(map(index, names), buffer.spans, array.shape, strict=True))
    in_box = all_of(
        *(at_least(e, s.first) for e, s, _ in points), *(less(s.position(e), s.extent) for e, s, _ in points)
    )
    if whole_box:
        wanted = to_set(
            all_of(*(at_least(e, 0) for e, _, _ in points), *(less(e, n) for e, _, n in points)), None, names
        )
    else:
        wanted = elements
    known = to_set(in_box, None, names).intersect_params(reach.layout.state.sizes.given(elements).params())
    guard = from_set(wanted, names, known).substitute(dict(zip(names, subscripts, strict=True)))

    outside = Element(array.dtype, array.name, tuple(subscripts), guard)
    inside = buffer.element(outside)
    lanes = tuple(reach.lanes[variable] for variable in reach.own_lanes)
    work = Work((Assign(outside, inside) if stores else Assign(inside, outside),), where, lanes)
    return Repeat(counters[0][0], (work,), unroll=rounds <= UNROLLED_ROUNDS)
