"""Expand a `Pipeline` mark: two buffers, a first fill ahead of the loop, and a last use after it.

No barrier is placed here. `barriers.py` finds from the buffers' subscripts that one to an iteration is enough.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

import islpy as isl

from polysched.analysis.progressions import Lane
from polysched.analysis.spans import keeping, without
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.memory.footprints import as_statement
from polysched.lower.gpu.peeling import restricted_to, rolled
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, SerialLoop, Work, with_works, works
from polysched.model.affine import to_sizes
from polysched.model.arrays import dense_strides
from polysched.model.expressions import Element, Expression, postorder, rewrite, substitute, variables_of
from polysched.model.index import equal, index
from polysched.model.marks import Pipeline
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, accesses_of, elements, mapped
from polysched.model.tree import Loop, Mark, marks_under, walk
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import PARAM, one_piece, union


def pipelined(
    body: Sequence[Item], loop: Loop, mapping: ThreadMapping, allocator: Allocator, fresh: Set[str]
) -> tuple[Item, ...]:
    """The loop around `body`, whose own buffers are the `fresh` ones."""
    if len(mapping.serial.get(loop, ())) != 1:
        raise IllegalSchedule(f"needs a plain serial loop for a pipeline, unlike {loop.name}")
    (turn,) = mapping.serial[loop]
    fills = {item: fill for item in body if (fill := _as_fill(item, body, mapping, allocator, fresh))}
    if not fills:
        raise IllegalSchedule(
            f"finds nothing to load ahead in {loop.name}",
            detail="Pack there first, or stage in shared memory an array that the kernel only reads.",
        )
    buffers = {_assignment(fill).target.array for fill in fills.values()}
    for name in buffers:
        old = allocator.buffers[name]
        shape, order = (index(2), *old.shape), [0, *(axis + 1 for axis in old.memory_order)]
        allocator.buffers[name] = replace(old, shape=shape, strides=dense_strides(shape, order))
    filling = [_alternating(fill, buffers, turn) for fill in fills.values()]
    rest = [item for item in body if item not in fills]
    rest = list(with_works(rest, {work: [_alternating(work, buffers, turn)] for work, _ in works(rest)}))

    around = [
        name
        for outer in mapping.state.places_under(loop)[0].loops_above(loop)
        for name in mapping.serial.get(outer, ())
    ]
    uniform = [*mapping.state.sizes.names, *mapping.block_variables, *around, turn]
    turns = one_piece(union(keeping(work.where, uniform) for work, _ in works(body)).remove_divs())
    first, followed = turns.subtract(_ahead(turns, turn, -1)), turns.intersect(_ahead(turns, turn, 1))

    loads, stores = list[Work](), list[Work]()
    for fill in filling:
        following = mapped(fill.bodies[0], lambda root: substitute(root, {turn: index(turn) + 1}))
        *own, store = _through_registers(Work((following,), _ahead(fill.where, turn, 1), fill.lanes), allocator)
        loads, stores = [*loads, *own], [*stores, store]
    loops = (
        SerialLoop(turn, restricted_to(filling, first)),
        SerialLoop(turn, restricted_to([*loads, *rest, *stores], followed), loop.unroll),
        SerialLoop(turn, rolled(restricted_to(rest, turns.subtract(followed)))),
    )
    return tuple(repeat for repeat in loops if repeat.body)


def resident_blocks(mapping: ThreadMapping) -> int | None:
    """The blocks that the kernel's pipelines want on a multiprocessor. Raises if one has no loop in the kernel."""
    wanted = [
        label.blocks
        for x in mapping.loops
        if x not in mapping.region.host
        for label in marks_under(x)
        if isinstance(label, Pipeline)
    ]
    nodes = (node for top in mapping.region.nodes for node in walk(top))
    if len(wanted) < sum(isinstance(node, Mark) and isinstance(node.label, Pipeline) for node in nodes):
        raise IllegalSchedule("needs the body of a pipeline directly in a loop, and that loop inside a kernel")
    return min(wanted, default=None)


def _as_fill(
    item: Item, body: Sequence[Item], mapping: ThreadMapping, allocator: Allocator, fresh: Set[str]
) -> Work | None:
    """The item as one piece of work, if it alone fills a shared buffer of the loop, from what the kernel only reads."""
    (work, rounds), *others = works([item])
    if others or not isinstance(work.bodies[0], Assign) or work.is_collective:
        return None
    *reads, write = accesses_of(work.bodies[0])
    if write.array not in fresh or allocator.buffers[write.array].scope == "register":
        return None
    arrays, own = mapping.state.arrays, {name for names in mapping.serial.values() for name in names}
    if any(read.array not in arrays or arrays[read.array].storage in mapping.written for read in reads):
        return None
    writers = [w for w, _ in works(body) if any(a.writes and a.array == write.array for a in accesses_of(w.bodies[0]))]
    if len(writers) > 1 or any(loop.variable in own for loop in rounds):
        return None
    ranges = Ranges.of_sizes(work.where) if rounds else Ranges()
    lanes = (Lane(loop.variable, int(ranges.bounds[loop.variable][1]) + 1, False, "") for loop in rounds)
    return replace(work, lanes=(*lanes, *work.lanes))


def _assignment(work: Work) -> Assign:
    assert isinstance(work.bodies[0], Assign)
    return work.bodies[0]


def _alternating(work: Work, buffers: Set[str], turn: str) -> Work:
    """`work` on the half of each of `buffers` that belongs to its turn."""

    def change(element: Element) -> Element:
        if element.array not in buffers:
            return element
        return replace(element, subscripts=(index(turn) % 2, *element.subscripts))

    if buffers.isdisjoint(element.array for element in elements(work.bodies)):
        return work
    return replace(work, bodies=(as_statement(work.bodies[0], work.where).with_elements(change).body,))


def _through_registers(fill: Work, allocator: Allocator) -> list[Work]:
    """A load for each element that `fill` reads, and then `fill` on what was loaded, which is the first to wait."""
    body = _assignment(fill)
    reads = [node for node in postorder([body.value]) if isinstance(node, Element) and not node.children]
    held: dict[Expression, Element] = {}
    loads = []
    for read in reads:
        lanes = tuple(lane for lane in fill.lanes if lane.variable in variables_of(read))
        held[read] = allocator.by_lanes(f"{read.array}.next", read.dtype, lanes)
        where = without(fill.where, [lane.variable for lane in fill.lanes if lane not in lanes])
        loads.append(Work((Assign(held[read], read),), where, lanes))
    return [*loads, replace(fill, bodies=(Assign(body.target, rewrite(body.value, lambda x: held.get(x, x))),))]


def _ahead(points: isl.Set, turn: str, distance: int) -> isl.Set:
    """Where `points` holds `distance` turns later."""
    points = points.intersect(to_sizes(equal(index("@turn"), index(turn) - distance)))
    points = without(points, [turn])
    return points.set_dim_name(PARAM, points.find_dim_by_name(PARAM, escape("@turn")), escape(turn))
