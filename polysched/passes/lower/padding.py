"""Let the threads of a partial tile compute all of their accumulators, so that the inner loop has no guards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from polysched.model.expressions import Checked, Element, constant, postorder, variables_of
from polysched.model.index import index
from polysched.model.lowered import Item, Work, box, with_works, works
from polysched.model.spans import keeping, without
from polysched.model.statements import Assign, accesses_of, elements
from polysched.passes.lower.layout import Layout
from polysched.passes.lower.storage import Storage


def without_guards(items: tuple[Item, ...], layout: Layout, storage: Storage) -> tuple[Item, ...]:
    """`items` where the work that goes from panels to registers runs in every thread and lane.

    That is done only where it is proved harmless: no other work reads a register that an added instance writes.
    """
    targets = (
        body.target
        for work, _ in works(items)
        if isinstance(body := work.bodies[0], Assign) and any(a.array in storage.panels for a in accesses_of(body))
    )
    for target in dict.fromkeys(targets) if storage.panels else ():
        buffer = storage.buffers.get(target.array)
        if buffer and buffer.scope == "register" and buffer.name not in storage.panels:
            items = _padded(items, target, layout, storage)
    return items


def _padded(items: Sequence[Item], register: Element, layout: Layout, storage: Storage) -> tuple[Item, ...]:
    name, threads = register.array, [digit for axis in layout.thread_axes for digit in axis.digits]
    using = [work for work, _ in works(items) if any(a.array == name for a in accesses_of(work.bodies[0]))]
    named = {element for work in using for element in elements(work.bodies) if element.array == name}
    lanes = tuple(dict.fromkeys(x for work in using for x in work.lanes if x.variable in variables_of(register)))
    if named != {register} or len(lanes) != len(variables_of(register)):
        return tuple(items)
    own = [*layout.state.sizes.names, *layout.host, *layout.block_variables, *layout.thread_variables]
    own += [lane.variable for lane in lanes]
    closed = [work for work in using if _stays_on_chip(work, register, storage)]
    live = [keeping(work.where, own) for work in using if work not in closed and _reads(work, name)]

    new: dict[Work, list[Work]] = {}
    for work in closed:
        counters = [*threads, *((lane.variable, index(lane.extent)) for lane in work.lanes)]
        everyone = without(work.where, [variable for variable, _ in counters]).intersect(box(counters)).coalesce()
        added = layout.state.sizes.given(everyone.subtract(work.where))
        if not added.is_empty() and all(_apart(added, read) for read in live):
            new[work] = [replace(work, where=everyone)]
    if not new or (using[0] in new and not _reads(using[0], name)):
        return with_works(items, new)
    # What is loaded only where it exists would leave the other registers without a value.
    counted = box([*threads, *((lane.variable, lane.extent) for lane in lanes)])
    where = keeping(next(iter(new)).where, [*layout.state.sizes.names, *layout.host]).remove_divs().intersect(counted)
    where = where.intersect(box(digit for axis in layout.axes if axis.is_block for digit in axis.digits))
    return (Work((Assign(register, constant(0, register.dtype)),), where, lanes), *with_works(items, new))


def _stays_on_chip(work: Work, register: Element, storage: Storage) -> bool:
    """Whether the work sets the register from itself and from panels alone, which are filled throughout."""
    body = work.bodies[0]
    if not isinstance(body, Assign) or body.target is not register or work.is_collective:
        return False
    return not any(
        isinstance(node, Checked)
        or (isinstance(node, Element) and node is not register and node.array not in storage.panels)
        for node in postorder([body.value])
    )


def _reads(work: Work, array: str) -> bool:
    return any(access.array == array and not access.writes for access in accesses_of(work.bodies[0]))


def _apart(a: isl.Set, b: isl.Set) -> bool:
    return a.intersect(b).is_empty()
