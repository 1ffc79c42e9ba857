"""Let the threads of a partial tile compute all of their accumulators, so that the inner loop has no guards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.spans import keeping, without
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.peeling import restricted_to, rolled
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, SerialLoop, Work, box, with_works, works
from polysched.model.expressions import Checked, Element, constant, postorder, variables_of
from polysched.model.index import index
from polysched.model.statements import Assign, accesses_of, elements
from polysched.polyhedra.sets import union


def without_guards(items: tuple[Item, ...], mapping: ThreadMapping, allocator: Allocator) -> tuple[Item, ...]:
    """`items` where the work that goes from panels to registers runs in every thread and lane.

    That is done only where it is proved harmless: no other work reads a register that an added instance writes. Where
    a triangle's edge crosses the tile, the turns that it crosses keep their guards, in a loop of their own.
    """
    targets = (
        body.target
        for work, _ in works(items)
        if isinstance(body := work.bodies[0], Assign) and any(a.array in allocator.panels for a in accesses_of(body))
    )
    for target in dict.fromkeys(targets) if allocator.panels else ():
        buffer = allocator.buffers.get(target.array)
        if buffer and buffer.scope == "register" and buffer.name not in allocator.panels:
            items = _padded(items, target, mapping, allocator)
    return items


def _padded(items: Sequence[Item], register: Element, mapping: ThreadMapping, allocator: Allocator) -> tuple[Item, ...]:
    name, threads = register.array, [dim for axis in mapping.thread_axes for dim in axis.dims]
    using = [work for work, _ in works(items) if any(a.array == name for a in accesses_of(work.bodies[0]))]
    named = {element for work in using for element in elements(work.bodies) if element.array == name}
    lanes = tuple(dict.fromkeys(x for work in using for x in work.lanes if x.variable in variables_of(register)))
    if named != {register} or len(lanes) != len(variables_of(register)):
        return tuple(items)
    own = [*mapping.state.sizes.names, *mapping.host, *mapping.block_variables, *mapping.thread_variables]
    own += [lane.variable for lane in lanes]
    closed = [work for work in using if _stays_on_chip(work, register, allocator)]
    live = [keeping(work.where, own) for work in using if work not in closed and _reads(work, name)]

    starts, widened = False, []
    for work in closed:
        counters = [*threads, *((lane.variable, index(lane.extent)) for lane in work.lanes)]
        spread = [variable for variable, _ in counters]
        everyone = replace(work, where=without(work.where, spread).intersect(box(counters)).coalesce())
        added = mapping.state.sizes.given(everyone.where.subtract(work.where))
        if added.is_empty():
            continue
        harmful = [clash for read in live if not (clash := added.intersect(read)).is_empty()]
        loops = next((loops for other, loops in works(items) if other is work), None)
        if loops is None:  # It shared a loop that has been cut in two.
            continue
        if not harmful:
            items, starts = with_works(items, {work: [everyone]}), starts or work is using[0]
        elif loops and loops[-1].unroll:
            short = without(union(harmful), [*spread, loops[-1].variable]).remove_divs().coalesce()
            items = _in_two(items, loops[-1], {work: [everyone]}, short)
        else:
            continue
        widened.append(work)
    if not widened or (starts and not _reads(using[0], name)):
        return tuple(items)
    # What is loaded only where it exists would leave the other registers without a value.
    counted = box([*threads, *((lane.variable, lane.extent) for lane in lanes)])
    where = (
        keeping(union(work.where for work in widened), [*mapping.state.sizes.names, *mapping.host])
        .remove_divs()
        .intersect(counted)
    )
    where = where.intersect(box(dim for axis in mapping.axes if axis.is_block for dim in axis.dims))
    return (Work((Assign(register, constant(0, register.dtype)),), where, lanes), *items)


def _in_two(
    items: Sequence[Item], loop: SerialLoop, new: Mapping[Work, list[Work]], short: isl.Set
) -> tuple[Item, ...]:
    """`items` with `loop` as it is, but rolled, in the turns that are `short`, and with `new` work in all others."""
    found: list[Item] = []
    for item in items:
        if item is loop:
            found += [
                *restricted_to(with_works([loop], new), short.complement()),
                *rolled(restricted_to([loop], short)),
            ]
        else:
            found.append(item if isinstance(item, Work) else replace(item, body=_in_two(item.body, loop, new, short)))
    return tuple(found)


def _stays_on_chip(work: Work, register: Element, allocator: Allocator) -> bool:
    """Whether the work sets the register from itself and from panels alone, which are filled throughout."""
    body = work.bodies[0]
    if not isinstance(body, Assign) or body.target is not register or work.is_collective:
        return False
    return not any(
        isinstance(node, Checked)
        or (isinstance(node, Element) and node is not register and node.array not in allocator.panels)
        for node in postorder([body.value])
    )


def _reads(work: Work, array: str) -> bool:
    return any(access.array == array and not access.writes for access in accesses_of(work.bodies[0]))
