"""Ask for the source of the next panel while the tiles work on this one.

    for rows                                    for rows
      for i, for k: left[i, k] = A[rows + i, k]     (the same)
      for columns                         ->      for columns
        ...                                         prefetch a part of A[rows + 6 : rows + 12, :]

The processor would not guess those lines, and would wait for each. A prefetch changes no value, and cannot fault.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf

from polysched.lower.addresses import Memory
from polysched.lower.cpu.loop_nest import LoopNest
from polysched.lower.cpu.nodes import loops_in, map_loops
from polysched.lower.ir import For, If, Node, Prefetch, Run
from polysched.model.expressions import Element, loads_of, variables_of
from polysched.model.index import ONE, Index, index
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign

# The caches hold a smaller array anyway.
LEAST_BYTES = 1 << 20
# A larger panel's source would drive out what is in use.
MOST_PANEL_BYTES = 1 << 15
MOST_STREAMS, TILES_AHEAD = 16, 4


def prefetch_panels(nodes: Iterable[Node], nest: LoopNest, memory: Memory) -> tuple[Node, ...]:
    def visit(loop: For) -> Sequence[Node]:
        *before, user = body = map_loops(loop.body, visit)
        fills = [fill for node in before if (fill := _fill(node, nest))]
        if not fills or not isinstance(user, For) or (trips := _most_trips(user)) is None:
            return [replace(loop, body=body)]
        wanted = [_next_source(load, inner, loop, user, trips, memory) for loads, inner in fills for load in loads]
        user = replace(user, body=(*filter(None, wanted), *user.body))
        return [replace(loop, body=(*before, user))]

    return map_loops(nodes, visit)


def prefetch_streams(update: Assign, terms: Sequence[For], box: Sequence[For], memory: Memory) -> list[Prefetch]:
    """For a tile that reads a few rows of an operand as they lie: the same rows, some tiles further on."""
    columns, points = box[-1], [side.variable for side in box]
    rows, width = _most_trips(terms[0]), _most_trips(columns)
    if len(terms) > 1 or not rows or not width or rows > MOST_STREAMS:
        return []
    later = replace(columns, first=columns.first + TILES_AHEAD * width)
    loads = (x for x in loads_of(update.value) if {terms[0].variable, columns.variable} <= variables_of(x))
    found = (prefetch_of(load, [terms[0], later], [rows, width], memory) for load in loads)
    return [one for one in found if one and variables_of(one.first).isdisjoint(points)]


def prefetch_of(element: Element, loops: Sequence[For], lengths: Sequence[int], memory: Memory) -> Prefetch | None:
    """For the elements that two `loops` of these `lengths` go through, if one of the two runs along memory."""
    array, (address,) = memory.arrays[element.array], element.subscripts
    is_small = array.size.is_constant and array.bytes < LEAST_BYTES
    if len(loops) != 2 or not isinstance(address, Index) or array.scope != "global" or is_small:
        return None
    slopes = [address.slope(loop.variable) for loop in loops]
    if ONE not in slopes or (stride := slopes[1 - (along := slopes.index(ONE))]) is None:
        return None
    for loop in reversed(loops):
        address = address.substitute({loop.variable: loop.first})
    first = Element(element.dtype, element.array, (address,))
    return Prefetch(first, lengths[along] * array.dtype.itemsize, lengths[1 - along], stride)


def _fill(node: Node, nest: LoopNest) -> tuple[list[Element], list[For]] | None:
    """The loads and the loops of a nest that fills a small panel."""
    if isinstance(node, If) or not (loops := loops_in([node])):
        return None
    match loops[-1].body:
        case (Run((Assign(target, value),)),) if (buffer := nest.buffers.get(target.array)) and buffer.side:
            return (loads_of(value), loops) if buffer.array.bytes <= MOST_PANEL_BYTES else None
    return None


def _next_source(load: Element, fill: list[For], outer: For, user: For, trips: int, memory: Memory) -> Prefetch | None:
    """Each of the `trips` iterations of the panel's `user` takes some rows."""
    lengths = [length for loop in fill if (length := _most_trips(loop))]
    if len(lengths) < len(fill) or (whole := prefetch_of(load, fill, lengths, memory)) is None:
        return None
    (address,), rows = whole.first.subscripts, -(-whole.rows // trips)
    assert isinstance(address, Index)
    following = address.substitute({outer.variable: index(outer.variable) + outer.step})
    row = (index(user.variable) - user.first) * rows % whole.rows
    return replace(whole, first=replace(whole.first, subscripts=(following + row * whole.stride,)), rows=rows)


def _most_trips(loop: For) -> int | None:
    longest = min(Ranges().interval(span)[1] for span in loop.spans)
    return None if longest == inf or longest < 0 else int(longest) // loop.step + 1
