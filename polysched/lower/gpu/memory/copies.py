"""The work that fills an on-chip buffer, or drains it.

The threads that share the buffer copy its box together. A *round* is one vector, or element, for each of them.
"""

from collections.abc import Sequence
from math import gcd, prod

import islpy as isl

from polysched.analysis.alignment import alignment
from polysched.lower.gpu.memory.footprints import BufferScope, PromotedBuffer
from polysched.lower.lowered import Item, SerialLoop, Work, box, numbered
from polysched.model.affine import from_set, to_set, to_sizes
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.index import ONE, TRUE, Index, all_of, any_of, at_least, index, less
from polysched.model.ranges import Ranges
from polysched.model.sizes import Sizes
from polysched.model.statements import element_coordinates

# A copy of more rounds than this stays a loop.
UNROLLED_ROUNDS = 16
# Up to this many bytes in a thread, which are 8 vectors and a halo, are all loaded before the first is stored.
BYTES_IN_FLIGHT = 144
# So many loads can be in flight under a guard each, and so many single elements from a loop.
GUARDS_IN_FLIGHT, FEW_ELEMENTS = 4, 16


def copy(scope: BufferScope, buffer: PromotedBuffer, elements: isl.Set, *, stores: bool, whole_box: bool) -> list[Item]:
    """Work that moves `elements`, or all of the box that lies in the array, between the array and the buffer.

    Consecutive threads take consecutive vectors, in as many rounds as the box needs. A vector is as wide as alignment
    allows, unless that would leave most threads with none.
    """
    sizes, own = scope.mapping.state.sizes, tuple(scope.lanes[variable] for variable in scope.own_lanes)
    threads = [(variable, extent.constant if extent.is_constant else 1) for variable, extent in scope.sharing]
    size = prod(span.extent.constant for span in buffer.spans)
    share = max(-(-size // prod(extent for _, extent in threads)), 1)
    widest = 1 if any(lane.vector for lane in own) else _width(buffer, sizes.ranges)
    width = min(widest, 1 << (share - 1).bit_length())
    rounds = -(-share // width)
    each_round = scope.mapping.lane("round", rounds)
    vector = [scope.mapping.lane("lane", width, vector=True)] if width > 1 else []
    counters = [(each_round.variable, rounds), *threads, *((lane.variable, lane.extent) for lane in vector)]
    number, ranges = numbered(counters)

    subscripts = _subscripts(buffer, number, ranges)
    guard = _wanted(buffer, subscripts, elements, sizes, whole_box)
    where, in_box = elements.params().intersect(box(counters)), ranges.simplify(less(number, size))
    # The compiler does not know that only the last round can leave the box.
    in_round = in_box if rounds <= GUARDS_IN_FLIGHT else any_of(less(index(each_round.variable), rounds - 1), in_box)

    def at_once(guard: Index, where: isl.Set) -> Item:
        """Rounds that are lanes run in every thread, so that those with a round less still move whole vectors."""
        return Work((buffer.transfer(subscripts, all_of(guard, in_round), stores),), where, (*own, each_round, *vector))

    def in_turn(where: isl.Set, unroll: bool) -> Item:
        work = Work((buffer.transfer(subscripts, guard, stores),), where.intersect(to_sizes(in_box)), (*own, *vector))
        return SerialLoop(each_round.variable, (work,), unroll=unroll)

    if width > 1 and rounds <= GUARDS_IN_FLIGHT:
        return [at_once(guard, where)]
    fits = rounds * max(width * buffer.array.dtype.itemsize, 4) <= BYTES_IN_FLIGHT
    if not fits or (width == 1 and (rounds <= FEW_ELEMENTS or buffer.array.scope != "shared")):
        return [in_turn(where, rounds <= UNROLLED_ROUNDS)]
    if guard == TRUE or buffer.array.scope != "shared":
        return [at_once(guard, where)]
    # Each guard takes a predicate, of which a thread has few. So a box that is wanted whole is copied without them.
    partial = sizes.given(_box(buffer).subtract(_to_move(buffer, elements, whole_box))).params().coalesce()
    whole, edge = where.subtract(partial), where.intersect(partial)
    # A vector that a size may cut short has a branch for each lane, and many of those take too many registers.
    is_rolled = stores or (width > 1 and not guard.variables.isdisjoint(sizes.names))
    items = [(whole, at_once(TRUE, whole)), (edge, in_turn(edge, False) if is_rolled else at_once(guard, edge))]
    return [item for part, item in items if not sizes.given(part).is_empty()]


def _width(buffer: PromotedBuffer, ranges: Ranges) -> int:
    """The most elements to a vector for which the box falls into aligned vectors."""
    array, run, gaps = buffer.view.array, 1, list[Index]()
    for position in reversed(array.memory_order):
        span = buffer.spans[position]
        step = array.strides[position] * span.stride
        if not gaps and step == ONE * run:
            run *= span.extent.constant
        elif span.extent != ONE:
            gaps.append(step)
    corner = array.address([span.first for span in buffer.spans])
    return alignment(array, corner, ranges, gcd(VECTOR_BYTES // array.dtype.itemsize, run), gaps)


def _subscripts(buffer: PromotedBuffer, number: Index, ranges: Ranges) -> list[Index]:
    """The element of the box that has this number, in the order of memory."""
    subscripts = [span.first for span in buffer.spans]
    order = [position for position in buffer.view.array.memory_order if buffer.spans[position].extent != ONE]
    for position in reversed(order):
        span = buffer.spans[position]
        dim = ranges.simplify(number if position == order[0] else number % span.extent)
        subscripts[position] = span.first + dim * span.stride
        number = ranges.simplify(number // span.extent)
    return subscripts


def _box(buffer: PromotedBuffer) -> isl.Set:
    names = element_coordinates(len(buffer.spans))
    points = list(zip(map(index, names), buffer.spans, strict=True))
    from_first = (at_least(e, span.first) for e, span in points)
    return to_set(all_of(*from_first, *(less(span.position(e), span.extent) for e, span in points)), None, names)


def _to_move(buffer: PromotedBuffer, elements: isl.Set, whole_box: bool) -> isl.Set:
    """`elements`, or for the `whole_box` any that the array has."""
    names = element_coordinates(len(buffer.spans))
    points = list(zip(map(index, names), buffer.view.array.shape, strict=True))
    in_array = all_of(*(at_least(e, 0) for e, _ in points), *(less(e, extent) for e, extent in points))
    return to_set(in_array, None, names) if whole_box and in_array.is_affine else elements


def _wanted(
    buffer: PromotedBuffer, subscripts: Sequence[Index], elements: isl.Set, sizes: Sizes, whole_box: bool
) -> Index:
    """The condition that an element of the box is to be moved."""
    names = element_coordinates(len(subscripts))
    known = _box(buffer).intersect_params(sizes.given(elements).params())
    wanted = from_set(_to_move(buffer, elements, whole_box), names, known)
    return wanted.substitute(dict(zip(names, subscripts, strict=True)))
