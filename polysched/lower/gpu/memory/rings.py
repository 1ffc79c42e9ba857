"""Rows that are loaded some iterations before their use wait in a ring in shared memory, and not in registers.

    for row                                     for row
      window[row] = a[row]              ->        wait for all copies but the latest two
      ... window[row - 3] ...                     window[row - 3] = ring[row % 3]
                                                  start to copy a[row] to ring[row % 3]

A warp has six counters for its loads in flight, and the assembler gives loads under a condition the same one. So a wait
for the oldest row would be a wait for the newest too. Asynchronous copies are waited for in order. Each thread has its
own part of the ring, which needs no barrier.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import islpy as isl

from polysched.analysis.alignment import is_aligned, vector_start
from polysched.analysis.dependences import edges, occurs
from polysched.analysis.progressions import lane_invariant
from polysched.analysis.spans import without
from polysched.lower.gpu.items import lane_box, work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, Items, SerialLoop, Work, numbered, with_works, works
from polysched.model.arrays import VECTOR_BYTES, room
from polysched.model.expressions import Element
from polysched.model.index import Index, at_least, index
from polysched.model.state import State
from polysched.model.statements import Assign, Instruction
from polysched.polyhedra.sets import union

# `cp.async` came with this architecture, and copies no fewer bytes than these.
FIRST_ARCHITECTURE, LEAST_BYTES = 80, 4


@dataclass(frozen=True)
class EarlyLoad:
    """In `iteration`, one of the `writers` loads a row into registers. It is first used `lead` iterations later.

    `due` is the register that holds the row which is then that old, and `everywhere` all threads and iterations.
    """

    writers: Sequence[Work]
    iteration: Index
    lead: int
    due: Element
    everywhere: isl.Set


def with_rings(items: Items, loads: Sequence[EarlyLoad], mapping: ThreadMapping, allocator: Allocator) -> Items:
    """`items` with a ring for each of the `loads` that can have one, while shared memory lasts."""
    if mapping.state.device.architecture < FIRST_ARCHITECTURE:
        return items
    loops_of = dict(works(items))
    loads = [load for load in loads if _may_be_late(load, mapping) and all(x in loops_of for x in load.writers)]
    new: dict[Work, list[Item]] = {}
    ringed: list[EarlyLoad] = []
    for load in sorted(loads, key=lambda load: -len(load.writers)):  # Arrays that take turns are read in every block.
        is_in_the_loop = not ringed or loops_of[load.writers[0]] == loops_of[ringed[0].writers[0]]
        if is_in_the_loop and (changed := _through_ring(load, mapping, allocator)):
            new |= changed
            ringed.append(load)
    if not ringed:
        return items

    # An iteration's copies are one group.
    in_order = [work for work in loops_of if work in new]
    first, last = in_order[0], in_order[-1]
    everywhere, pending = ringed[0].everywhere, min(load.lead for load in ringed) - 1
    new[first].insert(0, Work((_call(f"await_copies<{pending}>"),), everywhere))
    new[last].append(Work((_call("commit_copies"),), everywhere))
    return _drained(with_works(items, new), loops_of[first][0].variable)


def _may_be_late(load: EarlyLoad, mapping: ThreadMapping) -> bool:
    """Whether every row is a plain copy of global memory, which nothing in the launch overwrites."""
    state, lanes = mapping.state, load.writers[0].lanes
    for writer in load.writers:
        source = writer.assignment.value
        if not isinstance(source, Element) or source.children or source.array not in state.arrays:
            return False
        array = state.arrays[source.array]
        if array.dtype.kind not in "fiu" or array.dtype.itemsize < LEAST_BYTES:
            return False
        if any(occurs(state, edge.within(mapping.region.host)) for edge in edges(state, mapping.places, array.storage)):
            return False
    every_lane = state.sizes.given(load.everywhere.intersect(lane_box(lanes)))
    return bool(lanes) and every_lane.is_subset(union(writer.where for writer in load.writers))


def _through_ring(load: EarlyLoad, mapping: ThreadMapping, allocator: Allocator) -> dict[Work, list[Item]]:
    """What takes the place of each writer. Nothing if the ring does not fit."""
    # Threads lie side by side in the ring, each with what one copy brings, so that they meet no bank twice.
    lanes = load.writers[0].lanes
    if not all(_is_one_copy(writer, mapping.state) for writer in load.writers):
        lanes = tuple(replace(lane, vector=False) for lane in lanes)
    dims = [(lane.variable, lane.extent) for lane in lanes if not lane.vector]
    dims += [(variable, extent.constant) for variable, extent in mapping.thread_dims]
    dims += [(lane.variable, lane.extent) for lane in lanes if lane.vector]
    extents = [load.lead, prod(extent for _, extent in dims)]
    if room(allocator.shared()) + prod(extents) * load.due.dtype.itemsize > allocator.shared_limit:
        return {}
    ring = allocator.managed(allocator.origins[load.due.array], "ring", load.due.dtype, extents)
    slot = Element(ring.dtype, ring.name, (load.iteration % index(load.lead), numbered(dims)[0]))

    new: dict[Work, list[Item]] = {
        writer: [replace(writer, bodies=(Assign(slot, writer.assignment.value),), lanes=lanes, is_async=True)]
        for writer in load.writers
    }
    arrived = replace(slot, guard=at_least(load.iteration, load.lead))
    new[load.writers[0]].insert(0, work_over(Assign(load.due, arrived), load.everywhere, *lanes))
    return new


def _is_one_copy(writer: Work, state: State) -> bool:
    """Whether a thread's vector is aligned, and is there as a whole or not at all."""
    source, lane, ranges = writer.assignment.value, writer.lanes[-1], state.sizes.ranges
    assert isinstance(source, Element)
    array = state.arrays[source.array]
    start = vector_start(array.address(source.static_subscripts), lane.variable, lane.extent, ranges)
    if start is None or lane.extent * array.dtype.itemsize not in (8, VECTOR_BYTES):
        return False
    is_whole = lane.variable not in lane_invariant(source.guard, lane, ranges).variables
    return is_whole and is_aligned(array, start, ranges, lane.extent)


def _drained(items: Items, variable: str) -> Items:
    """The last copies are waited for after their loop, since the block may go on to another tile."""
    found: list[Item] = []
    for item in items:
        found.append(item)
        if isinstance(item, SerialLoop) and item.variable == variable:
            inside = {loop.variable for _, loops in works([item]) for loop in loops}
            waits = next(work for work, _ in works([item]) if isinstance(work.bodies[0], Instruction))
            found.append(Work((_call("await_copies<0>"),), without(waits.where, inside)))
    return tuple(found)


def _call(helper: str) -> Instruction:
    return Instruction(helper, (), (), collective=False)
