"""Keep the elements that loops update again and again in registers while those loops run.

    for k                                   if the tile is full:
      for i in range(min(6, M))               tile[:6, :32] = C[:6, :32]
        for j in range(min(32, N))    ->      for k, unrolled i, vector j: tile[i, j] += A[i, k] * B[k, j]
          C[i, j] += A[i, k] * B[k, j]        C[:6, :32] = tile[:6, :32]
                                            else: the loops as they were

The target stays the same along the `terms` (k) and moves with the `points` (i, j). Any statement will do, if constant
spans bound its points and the tile is small. Dependences show that the points write distinct elements, which nothing
else touches meanwhile. isl proves that the new loops run the same instances.

A sum of NumPy's starts from zero instead, and the tile is added to the results at the end. The terms are then summed in
blocks, as BLAS sums them, and a long depth loses few bits.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from math import prod

from polysched.analysis.contractions import sum_at
from polysched.analysis.dependences import comparable, occurs, parallel_loops
from polysched.analysis.folds import Operator
from polysched.lower.addresses import Memory
from polysched.lower.cpu.interiors import narrowed
from polysched.lower.cpu.loop_nest import LoopNest
from polysched.lower.cpu.nodes import Vectors, map_loops, may_fault, recast
from polysched.lower.cpu.prefetches import prefetch_of, prefetch_streams
from polysched.lower.cpu.proofs import prove, prove_same_iterations, within
from polysched.lower.ir import Comment, Declare, For, Node, Run
from polysched.lower.walk import branch, covering
from polysched.model.expressions import Element, constant, replacing, variables_of
from polysched.model.index import FALSE, TRUE, ZERO, Index, all_of, any_of, at_least, index
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.model.statements import Assign, Body, elements, rewritten
from polysched.model.tree import Loop, chain
from polysched.polyhedra.context import budget

# All the registers of the widest processor.
MOST_TILE_BYTES = 2048


@dataclass(frozen=True)
class _RegisterTile:
    """`box` has the points' loops of a full tile. The tile is full where none of `slacks` is negative.

    Along the `padded` points it reads only panels, which have room for the whole box. There it need only be `occupied`.
    """

    terms: list[For]
    points: list[For]
    statement: Assign
    box: list[For]
    slacks: list[Index]
    padded: list[For]
    occupied: Index

    @property
    def shape(self) -> list[int]:
        return [(side.last - side.first).constant + 1 for side in self.box]


def keep_tiles_in_registers(nodes: Iterable[Node], nest: LoopNest, memory: Memory) -> tuple[Node, ...]:
    def visit(loop: For) -> Sequence[Node]:
        general = replace(loop, body=map_loops(loop.body, visit))
        tile, state, top = _tile_at(loop, nest), nest.state, nest.loops[loop.variable]
        if tile is None or prod(tile.shape) * tile.statement.target.dtype.itemsize > MOST_TILE_BYTES:
            return [general]
        with budget(f"making a register tile of {top.name}"):
            if not _is_private(state, top, [nest.loops[term.variable] for term in tile.terms]):
                return [general]
            (place,) = state.places_under(top)
            one = sum_at(state, place, top.contents.loops) if state.statements[place.leaf.statement].run else None
        in_blocks = state.reassociate and one is not None and one.update.operator.name == "add"
        return _versions(tile, general, memory, in_blocks)

    return map_loops(nodes, visit)


def terms_and_points(variables: Sequence[str], target: Element) -> tuple[list[str], list[str]]:
    """Of nested loops, the innermost that all move `target`, and first those around them that all leave it."""
    outer, moving = list(variables), variables_of(target)
    terms, points = list[str](), list[str]()
    while outer and outer[-1] in moving:
        points.insert(0, outer.pop())
    while outer and outer[-1] not in moving:
        terms.insert(0, outer.pop())
    return terms, points


def _tile_at(loop: For, nest: LoopNest) -> _RegisterTile | None:
    """The tile of a perfect nest of serial loops, if `loop` is one of its terms."""
    loops = [loop]
    while len(loops[-1].body) == 1 and isinstance(loops[-1].body[0], For):
        loops.append(loops[-1].body[0])
    match loops[-1].body:
        case (Run((Assign() as statement,)),) if all(type(x) is For for x in loops) and not may_fault([loop]):
            variables = [x.variable for x in loops]
        case _:
            return None
    depth, rank = map(len, terms_and_points(variables, statement.target))
    if not depth or not rank or depth + rank < len(loops):
        return None
    terms, points, row = loops[:depth], loops[depth:], loops[-1]
    if any(not _bounded_by(x).isdisjoint(variables[1:depth]) for x in loops):
        return None

    box, padded, slacks = [], [], [term.last - term.first for term in terms[1:]]
    for point in points:
        # A padded point is stored if it is real, so that must not change from term to term.
        may_pad = point in points[-2:] and all(loop.variable not in _bounded_by(x) for x in (point, row))
        if may_pad and (width := _padded_width(statement, point.variable, nest)):
            side: For | None = replace(point, first=ZERO, last=width - 1, step=1)
            padded.append(point)
        elif point.step == 1 and (side := covering(point, Ranges())) and (side.last - side.first).constant > 0:
            slacks += _slacks(point, side)
        else:
            return None
        if side is None or not _bounded_by(side).isdisjoint(variables):
            return None
        box.append(side)

    occupied = TRUE
    if len(padded) == 2:  # On a diagonal some rows are empty.
        rows = padded[0]
        slacks += rows.spans
        occupied = any_of(*(row.has_iterations.substitute({rows.variable: end}) for end in (rows.first, rows.last)))
        if not occupied.variables.isdisjoint(variables):
            return None
    else:
        slacks += [span for point in padded for span in point.spans]
    at_corners = _at_corners(slacks, box)
    return None if at_corners is None else _RegisterTile(terms, points, statement, box, at_corners, padded, occupied)


def _slacks(point: For, side: For) -> list[Index]:
    """None of these is negative if the loop `point` runs through all of the `side`."""
    return [*(side.first - start for start in point.starts), *(end - side.last for end in point.ends)]


def _at_corners(slacks: Sequence[Index], box: Sequence[For]) -> list[Index] | None:
    """A slack that is linear in the points is least at a corner of the box. None if one is not linear."""
    points = [side.variable for side in box]
    if any(not index(call).variables.isdisjoint(points) for slack in slacks for call in slack.calls()):
        return None
    corners = [dict(x) for x in product(*([(side.variable, side.first), (side.variable, side.last)] for side in box))]
    return list(dict.fromkeys(slack.substitute(corner) for slack in slacks for corner in corners))


def _bounded_by(loop: For) -> frozenset[str]:
    return loop.first.variables | loop.last.variables


def _padded_width(statement: Assign, side: str, nest: LoopNest) -> Index | None:
    """How far the variable `side` may run, if each load that moves with it is from a panel for that side."""
    loads = [x for x in elements([statement]) if x is not statement.target and side in variables_of(x)]
    panels = [nest.buffers[load.array] for load in loads if load.array in nest.buffers]
    if not loads or len(panels) < len(loads) or any(panel.side != side for panel in panels):
        return None
    return index(min(panel.width for panel in panels))


def _is_private(state: State, top: Loop, terms: Sequence[Loop]) -> bool:
    """Whether the loops in `top`, but for `terms`, write distinct elements, which no other access touches."""
    place, *others = state.places_under(top)
    if others or len(chain(top)) < len(top.contents.loops) or any(len(loop.dims) > 1 for loop in chain(top)):
        return False
    statement = state.statements[place.leaf.statement]
    *reads, write = statement.accesses
    if write.element is None or write.element.guard != TRUE or write.element.children:
        return False
    runs = place.times(place.loops_above(top)).reverse()  # [the loops around] -> instance
    for read in reads:
        if state.arrays[read.array].storage == state.arrays[write.array].storage and read.element is not write.element:
            loaded, stored = map(runs.apply_range, comparable(statement, read, statement, write, state))
            if occurs(state, loaded.intersect(stored)):
                return False
    points = [loop for loop in chain(top) if loop not in terms]
    return parallel_loops(state, top, points) == points


def _versions(tile: _RegisterTile, general: For, memory: Memory, in_blocks: bool) -> Sequence[Node]:
    """The tile in registers for the terms at which it is full, and the `general` loop for the others."""
    loop, *inner = tile.terms
    middle = narrowed(loop, [x for x in tile.slacks if loop.variable in x.variables])
    if middle is None or (middle != loop and loop.step != 1):
        return [general]
    steady = (at_least(slack, 0) for slack in tile.slacks if loop.variable not in slack.variables)
    is_full = all_of(middle.has_iterations, *steady, tile.occupied)
    in_blocks &= not any(loop.variable in _bounded_by(point) for point in tile.points)
    tile = replace(tile, terms=[middle, *inner])

    shape = " x ".join(map(str, tile.shape))
    comment = Comment(f"A tile of {shape} from {tile.statement.target.array} stays in registers along {loop.variable}.")
    full = [comment, *_in_registers(tile, [replace(side, unroll=True) for side in tile.box], memory, in_blocks)]
    # A sum in blocks has the same bits on a tile that is not full.
    has_terms = all_of(*(term.has_iterations for term in tile.terms))
    partial = branch(has_terms, _in_registers(tile, tile.points, memory, in_blocks)) if in_blocks else None

    def around(rest: For) -> Sequence[Node]:
        head = [] if middle.first == loop.first else [replace(rest, last=middle.first - 1)]
        tail = [] if middle.last == loop.last else [replace(rest, first=middle.last + 1)]
        return branch(is_full, [*head, *full, *tail], [rest] if partial is None else partial)

    # The panels answer for the padded sides. Tiles within `general` have had proofs of their own.
    plain = [side for point, side in zip(tile.points, tile.box, strict=True) if point not in tile.padded]
    prove(within(*tile.points), within(*plain), f"the tile of loop {loop.variable} is too small")
    leading = list(takewhile(lambda point: point not in tile.padded, tile.points))
    prove_same_iterations([loop, *inner, *leading], around(loop))
    if len(leading) < len(plain):
        stored = all_of(is_full, within(*tile.terms, *tile.padded, *plain))
        prove(stored, within(*tile.points), f"the tile of loop {loop.variable} adds iterations")
    return around(general)


def _in_registers(tile: _RegisterTile, points: list[For], memory: Memory, in_blocks: bool) -> list[Node]:
    """Start the tile, run the terms on its `points`, and store it. Padding is never loaded or stored."""
    target = tile.statement.target
    array = memory.registers(f"{target.array}.tile", target.dtype, tile.shape)
    own = Element(array.dtype, array.name, (array.address([index(x.variable) - x.first for x in tile.box]),))
    update = _nested(tile.terms + points, rewritten(tile.statement, replacing({target: own})))

    kept = [real if real in tile.padded else point for real, point in zip(tile.points, points, strict=True)]
    pairs = [(real, point) for real, point in zip(kept, points, strict=True) if real is not point]
    slacks = _at_corners([slack for real, point in pairs for slack in _slacks(real, point)], tile.box)
    is_whole = FALSE if slacks is None or any(x.step != 1 for x in kept) else all_of(*(at_least(x, 0) for x in slacks))

    def on_kept(body: Body, *first: Node) -> Sequence[Node]:
        """Loops of a constant length are quicker, so a tile with no padding has its own."""
        return branch(is_whole, [_nested(points, body)], [*first, _nested(kept, body)])

    if in_blocks:
        add = Operator("add", own.dtype)
        ahead = filter(None, [prefetch_of(target, tile.box, tile.shape, memory)])
        start, store = [*ahead, _nested(points, Assign(own, add.neutral))], add.into(target, own)
    else:
        clear = _nested(points, Assign(own, constant(0, own.dtype)))
        start, store = [*on_kept(Assign(own, target), clear)], Assign(target, own)
    streamed = prefetch_streams(tile.statement, tile.terms, tile.box, memory)
    return [Declare(array), *streamed, *start, update, *on_kept(store)]


def _nested(loops: Sequence[For], body: Body) -> Node:
    """`body` in `loops`, the last of which runs in vectors."""
    node: For = recast(replace(loops[-1], body=(Run((body,)),), unroll=None), Vectors)
    for loop in reversed(loops[:-1]):
        node = replace(loop, body=(node,))
    return node
