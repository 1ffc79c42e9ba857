"""A small tile that loops update again and again, held in registers while they run.

For a product of NumPy's the tile starts from zero, and is added to the results at the end. The terms are then summed in
blocks, as BLAS sums them, and a long depth loses few bits.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from math import prod

from polysched.analysis.folds import Operator
from polysched.lower.addresses import Memory
from polysched.lower.cpu.interiors import where_none_is_negative
from polysched.lower.cpu.nodes import in_vectors, may_fault
from polysched.lower.ir import Declare, For, Node, Run
from polysched.lower.walk import branch, operands_of
from polysched.model.expressions import Element, constant, rewrite, variables_of
from polysched.model.index import ZERO, Index, all_of, at_least, index
from polysched.model.statements import Assign, Body, elements, mapped

MOST_HELD_BYTES = 1024


@dataclass(frozen=True)
class _Tile:
    """The `terms` loops run `statement` on the same elements, which the `points` inside them run through.

    The tile is full where none of `slacks` is negative. If it `is_padded`, its rows need only have an element.
    """

    terms: list[For]
    points: list[For]
    statement: Assign
    extents: dict[str, int]
    slacks: list[Index]
    is_padded: bool


def held(
    loop: For,
    general: For,
    memory: Memory,
    panels: Collection[str],
    is_legal: Callable[[Collection[str]], bool],
    in_blocks: bool,
) -> Sequence[Node]:
    """`loop` with its tile in registers for the iterations in which that is full, and `general` for the others."""
    tile = _tile(loop, memory, panels)
    if tile is None or prod(tile.extents.values()) * tile.statement.target.dtype.itemsize > MOST_HELD_BYTES:
        return [general]
    span = where_none_is_negative(loop, [x for x in tile.slacks if loop.variable in x.variables])
    if span is None or not is_legal([term.variable for term in tile.terms]):
        return [general]
    start, end = span
    head = [] if start == loop.first else [replace(general, last=start - 1)]
    tail = [] if end == loop.last else [replace(general, first=end + 1)]
    if (head or tail) and loop.step != 1:
        return [general]
    tile = replace(tile, terms=[replace(loop, first=start, last=end), *tile.terms[1:]])
    tests = [at_least(x, 0) for x in (end - start, *tile.slacks) if loop.variable not in x.variables]
    if in_blocks and not any(loop.variable in x.first.variables | x.last.variables for x in tile.points):
        return branch(all_of(*tests), _in_registers(tile, memory, True), _in_block(tile, memory))
    return branch(all_of(*tests), [*head, *_in_registers(tile, memory, False), *tail], [general])


def _tile(loop: For, memory: Memory, panels: Collection[str]) -> _Tile | None:
    nest = [loop]
    while len(nest[-1].body) == 1 and isinstance(nest[-1].body[0], For):
        nest.append(nest[-1].body[0])
    match nest[-1].body:
        case (Run((Assign() as statement,)),) if not may_fault(nest[-1].body):
            target = statement.target
        case _:
            return None
    terms = list(takewhile(lambda x: x.variable not in variables_of(target), nest))
    if not terms or not (points := nest[len(terms) :]):
        return None
    row, inner_terms = points[-1], {x.variable for x in terms[1:]}
    along = [x.array for x in elements([statement]) if x is not target and row.variable in variables_of(x)]
    is_padded = bool(along) and all(array in panels for array in along)
    is_padded &= loop.variable not in row.first.variables | row.last.variables
    extents, slacks = {}, [x.last - x.first for x in terms[1:]]
    for point in points:
        starts, ends = operands_of(point.first, "max"), operands_of(point.last, "min")
        if point is row and is_padded:
            extents[row.variable] = min(memory.arrays[array].shape[-1].constant for array in along)
            slacks += [end - start for start in starts for end in ends]
        elif point.step == 1 and ZERO in starts and any(end.is_constant and end.constant > 0 for end in ends):
            last = min(end.constant for end in ends if end.is_constant)
            extents[point.variable] = last + 1
            slacks += [-start for start in starts] + [end - last for end in ends]
        else:
            return None
    if any(inner_terms & (x.first.variables | x.last.variables) for x in nest):
        return None
    if any(index(call).variables & extents.keys() for slack in slacks for call in slack.calls()):
        return None
    corners = [dict(x) for x in product(*([(name, 0), (name, extent - 1)] for name, extent in extents.items()))]
    at_corners = dict.fromkeys(slack.substitute(corner) for slack in slacks for corner in corners)
    return _Tile(terms, points, statement, extents, list(at_corners), is_padded)


def _buffer(tile: _Tile, memory: Memory) -> tuple[Declare, Element, Body]:
    """Room for the tile, the element of it that stands for the target, and the statement that updates that."""
    target = tile.statement.target
    array = memory.registers(f"{target.array}.tile", target.dtype, list(tile.extents.values()))
    own = Element(array.dtype, array.name, (array.address(list(map(index, tile.extents))),))
    return Declare(array), own, mapped(tile.statement, lambda root: rewrite(root, lambda x: own if x is target else x))


def _in_block(tile: _Tile, memory: Memory) -> list[Node]:
    """A tile that is not full, with the same sums as one that is."""
    (declared, own, update), add = _buffer(tile, memory), Operator("add", tile.statement.target.dtype)

    def each(body: Body, *outer: For) -> Node:
        node: Node = in_vectors(replace(tile.points[-1], body=(Run((body,)),)))
        for loop in reversed([*outer, *tile.points[:-1]]):
            node = replace(loop, body=(node,))
        return node

    total = add.into(tile.statement.target, own)
    has_terms = all_of(*(at_least(term.last, term.first) for term in tile.terms))
    return [*branch(has_terms, [declared, each(Assign(own, add.neutral)), each(update, *tile.terms), each(total)])]


def _in_registers(tile: _Tile, memory: Memory, in_blocks: bool) -> list[Node]:
    target, (*rows, row) = tile.statement.target, tile.points
    declared, own, statement = _buffer(tile, memory)
    whole = For(row.variable, ZERO, index(tile.extents[row.variable] - 1), 1, ())

    def each(body: Body, columns: For) -> Node:
        node: Node = in_vectors(replace(columns, body=(Run((body,)),)))
        for point in reversed(rows):
            node = For(point.variable, ZERO, index(tile.extents[point.variable] - 1), 1, (node,), unroll=True)
        return node

    update = each(statement, whole)
    for term in reversed(tile.terms):
        update = replace(term, body=(update,))
    kept = row if tile.is_padded else whole
    if in_blocks:
        add = Operator("add", own.dtype)
        return [declared, each(Assign(own, add.neutral), whole), update, each(add.into(target, own), kept)]
    clear = [] if (kept.first, kept.last) == (ZERO, whole.last) else [each(Assign(own, constant(0, own.dtype)), whole)]
    return [declared, *clear, each(Assign(own, target), kept), update, each(Assign(target, own), kept)]
