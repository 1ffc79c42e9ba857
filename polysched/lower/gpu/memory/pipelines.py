"""Expand a `Pipeline` mark: two buffers, a first fill ahead of the loop, and a last use after it.

No barrier is placed here. `barriers.py` finds from the buffers' subscripts that one to an iteration is enough.
"""

from collections.abc import Set
from dataclasses import replace

import islpy as isl

from polysched.analysis.progressions import Lane
from polysched.analysis.spans import keeping, without
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.items import accesses, redirected, restricted_to, rolled, writes
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, Items, SerialLoop, Work, works
from polysched.model.affine import to_sizes
from polysched.model.arrays import dense_strides
from polysched.model.expressions import Element, Expression, loads_of, replacing, rewrite, variables_of
from polysched.model.index import equal, index
from polysched.model.marks import Pipeline
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, substituted
from polysched.model.tree import Loop, labels_under, marks_under
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import PARAM, one_piece, union


def pipelined(body: Items, loop: Loop, mapping: ThreadMapping, allocator: Allocator, fresh: Set[str]) -> Items:
    """The loop around `body`, whose own buffers are the `fresh` ones."""
    if len(mapping.serial.get(loop, ())) != 1:
        raise IllegalSchedule(f"needs a plain serial loop for a pipeline, unlike {loop.name}")
    (counter,) = mapping.serial[loop]
    fills = {item: fill for item in body if (fill := _as_fill(item, body, mapping, allocator, fresh))}
    if not fills:
        raise IllegalSchedule(
            f"finds nothing to load ahead in {loop.name}",
            detail="Pack there first, or stage in shared memory an array that the kernel only reads.",
        )
    buffers = {fill.assignment.target.array for fill in fills.values()}
    for name in buffers:
        old = allocator.buffers[name]
        shape, order = (index(2), *old.shape), [0, *(axis + 1 for axis in old.memory_order)]
        allocator.buffers[name] = replace(old, shape=shape, strides=dense_strides(shape, order))

    def in_own_half(element: Element) -> Element:
        return replace(element, subscripts=(index(counter) % 2, *element.subscripts))

    filling = redirected(list(fills.values()), buffers, in_own_half)
    rest = redirected([item for item in body if item not in fills], buffers, in_own_half)
    around = mapping.serial_variables(mapping.state.places_under(loop)[0].loops_above(loop))
    uniform = [*mapping.state.sizes.names, *mapping.block_variables, *around, counter]
    iterations = one_piece(union(keeping(work.where, uniform) for work, _ in works(body)).remove_divs())
    first = iterations.subtract(_ahead(iterations, counter, -1))
    followed = iterations.intersect(_ahead(iterations, counter, 1))

    loads, stores = list[Work](), list[Work]()
    for fill, _ in works(filling):
        following = substituted(fill.bodies[0], {counter: index(counter) + 1})
        *own, store = _through_registers(Work((following,), _ahead(fill.where, counter, 1), fill.lanes), allocator)
        loads, stores = [*loads, *own], [*stores, store]
    parts = (
        SerialLoop(counter, restricted_to(filling, first)),
        SerialLoop(counter, restricted_to([*loads, *rest, *stores], followed), loop.unroll),
        SerialLoop(counter, rolled(restricted_to(rest, iterations.subtract(followed)))),
    )
    return tuple(part for part in parts if part.body)


def resident_blocks(mapping: ThreadMapping) -> int | None:
    """The blocks that the kernel's pipelines want on a multiprocessor. Raises if one has no loop in the kernel."""
    inside = (loop for loop in mapping.loops if loop not in mapping.region.host)
    wanted = [label.blocks for loop in inside for label in marks_under(loop) if isinstance(label, Pipeline)]
    if len(wanted) < len(labels_under(mapping.region.nodes, Pipeline)):
        raise IllegalSchedule("needs the body of a pipeline directly in a loop, and that loop inside a kernel")
    return min(wanted, default=None)


def _as_fill(item: Item, body: Items, mapping: ThreadMapping, allocator: Allocator, fresh: Set[str]) -> Work | None:
    """The item as one piece of work, if it alone fills a shared buffer of the loop, from what the kernel only reads."""
    (work, rounds), *others = works([item])
    if others or not isinstance(work.bodies[0], Assign) or work.is_collective:
        return None
    *sources, write = accesses(work)
    if write.array not in fresh or allocator.buffers[write.array].scope == "register":
        return None
    arrays, own = mapping.state.arrays, mapping.serial_variables(mapping.loops)
    may_change = any(read.array not in arrays or arrays[read.array].storage in mapping.written for read in sources)
    if may_change and write.array not in allocator.panels:  # `pack` has taken only steady reads.
        return None
    writers = [other for other, _ in works(body) if writes(other, write.array)]
    if len(writers) > 1 or any(loop.variable in own for loop in rounds):
        return None
    ranges = Ranges.of_sizes(work.where) if rounds else Ranges()
    lanes = (Lane(loop.variable, int(ranges.bounds[loop.variable][1]) + 1) for loop in rounds)
    return replace(work, lanes=(*lanes, *work.lanes))


def _through_registers(fill: Work, allocator: Allocator) -> list[Work]:
    """A load for each element that `fill` reads, and then `fill` on what was loaded, which is the first to wait."""
    body = fill.assignment
    held: dict[Expression, Element] = {}
    loads = []
    for read in (load for load in loads_of(body.value) if not load.children):
        lanes = tuple(lane for lane in fill.lanes if lane.variable in variables_of(read))
        held[read] = allocator.by_lanes(read.array, "next", read.dtype, lanes)
        if body.target.array in allocator.panels:
            allocator.fetched.add(held[read].array)
        where = without(fill.where, [lane.variable for lane in fill.lanes if lane not in lanes])
        loads.append(Work((Assign(held[read], read),), where, lanes))
    return [*loads, replace(fill, bodies=(Assign(body.target, rewrite(body.value, replacing(held))),))]


def _ahead(points: isl.Set, counter: str, distance: int) -> isl.Set:
    """Where `points` holds `distance` iterations of `counter` later."""
    points = points.intersect(to_sizes(equal(index("@moved"), index(counter) - distance)))
    points = without(points, [counter])
    return points.set_dim_name(PARAM, points.find_dim_by_name(PARAM, escape("@moved")), escape(counter))
