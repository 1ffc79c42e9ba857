"""Let the threads of a partial tile compute all of their accumulators, so that the inner loop has no guards."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.progressions import Lane
from polysched.analysis.spans import keeping, without
from polysched.lower.gpu.items import reads, restricted_to, rolled, works_using
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.memory.fragments import is_harmless
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, Items, SerialLoop, Work, box, with_works, works
from polysched.model.expressions import Checked, Element, constant, loads_of, postorder, variables_of
from polysched.model.index import index
from polysched.model.marks import Pack, Tensorize
from polysched.model.statements import Assign, elements
from polysched.model.tree import labels_under, shared_loops
from polysched.polyhedra.sets import union


def without_guards(items: Items, mapping: ThreadMapping, allocator: Allocator) -> Items:
    """`items` where the work that goes from panels to registers runs in every thread and lane.

    That is done only where it is proved harmless: no other work reads a register that an added instance writes. Where
    a triangle's edge crosses the tile, the iterations that it crosses keep their guards, in a loop of their own.
    """
    bodies = [work.bodies[0] for work in works_using(items, *allocator.panels)]
    for target in dict.fromkeys(body.target for body in bodies if isinstance(body, Assign)):
        buffer = allocator.buffers.get(target.array)
        if buffer and buffer.scope == "register" and buffer.name not in allocator.panels:
            items = _padded(items, target, mapping, allocator)
    return _with_absent_rows(items, mapping, allocator)


def _with_absent_rows(items: Items, mapping: ThreadMapping, allocator: Allocator) -> Items:
    """`items` where a thread that holds several rows does its work on registers for those that do not exist too.

    The rows are what the threads and lanes around all of the kernel count. No value passes from one to another.
    """
    around = shared_loops(*mapping.places)
    names = {loop.name for loop in around}
    lanes = [lane for lane in mapping.lanes[mapping.places[0]] if lane.loop in names]
    threads = [dim for axis in mapping.thread_axes if axis.loops[0] in names for dim in axis.dims]
    extents = dict([*threads, *((lane.variable, index(lane.extent)) for lane in lanes)])
    folded = {variable for variables in mapping.reduced_over.values() for variable in variables}
    if labels_under(mapping.region.nodes, Tensorize):
        is_chain = len(threads) < len(mapping.thread_dims)
    else:
        is_chain = bool(folded and labels_under(mapping.region.nodes, Pack))
    if not (lanes and is_chain and folded.isdisjoint(extents)):
        return items
    wheres = (mapping.in_variables(place)[0] for place in mapping.places)
    present = union(keeping(where, [*mapping.uniform_variables, *extents]) for where in wheres)

    new = {}
    for work, _ in works(items):
        if _sets_register_of_a_row(work, lanes, allocator):
            # A lane that has only one row is in no subscript, and its other values would share that row's register.
            unnamed = {lane.variable for lane in lanes} - variables_of(work.assignment.target)
            spread = {name: extent for name, extent in extents.items() if name not in unnamed}
            everyone = without(work.where, spread).intersect(box(spread.items())).coalesce()
            added = mapping.state.sizes.given(everyone.subtract(work.where))
            others = (load for load in loads_of(work.assignment.value) if not _is_in_register(load, work, allocator))
            is_absent = not added.is_empty() and added.is_disjoint(present)
            if is_absent and all(is_harmless(load, added, mapping, allocator) for load in others):
                new[work] = [replace(work, where=everyone)]
    return with_works(items, new)


def _sets_register_of_a_row(work: Work, rows: Sequence[Lane], allocator: Allocator) -> bool:
    """Whether it does nothing else, and can raise no fault."""
    body = work.bodies[0]
    if not isinstance(body, Assign) or work.is_collective or _may_fault(body):
        return False
    is_of_row = {lane.variable for lane in rows} <= {lane.variable for lane in work.lanes}
    return is_of_row and _is_in_register(body.target, work, allocator)


def _is_in_register(element: Element, work: Work, allocator: Allocator) -> bool:
    """Whether it is a register that the lanes of `work` alone choose."""
    buffer = allocator.buffers.get(element.array)
    by_lanes = variables_of(element) <= {lane.variable for lane in work.lanes} and not element.children
    return buffer is not None and buffer.scope == "register" and by_lanes


def _may_fault(body: Assign) -> bool:
    return any(isinstance(node, Checked) for node in postorder([body.value]))


def _padded(items: Items, register: Element, mapping: ThreadMapping, allocator: Allocator) -> Items:
    name, threads = register.array, mapping.thread_dims
    using = works_using(items, name)
    named = {element for work in using for element in elements(work.bodies) if element.array == name}
    lanes = tuple(
        {x.variable: x for work in using for x in work.lanes if x.variable in variables_of(register)}.values()
    )
    if named != {register} or len(lanes) != len(variables_of(register)):
        return items
    own = [*mapping.uniform_variables, *mapping.thread_variables, *(lane.variable for lane in lanes)]
    # No value outlives an iteration of the loops that choose the register's element.
    own += sorted(allocator.renewed.get(name, frozenset()).difference(own))
    on_chip = [work for work in using if _stays_on_chip(work, register, allocator)]
    live = [keeping(work.where, own) for work in using if work not in on_chip and reads(work, name)]

    is_initialised, widened = False, []
    for work in on_chip:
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
            items, is_initialised = with_works(items, {work: [everyone]}), is_initialised or work is using[0]
        elif loops and loops[-1].unroll:
            short = without(union(harmful), [*spread, loops[-1].variable]).remove_divs().coalesce()
            items = _split_loop(items, loops[-1], {work: [everyone]}, short)
        else:
            continue
        widened.append(work)
    if not widened or (is_initialised and not reads(using[0], name)):
        return items
    # What is loaded only where it exists would leave the other registers without a value.
    counted = box([*threads, *((lane.variable, lane.extent) for lane in lanes)])
    launched = keeping(union(work.where for work in widened), [*mapping.state.sizes.names, *mapping.host])
    where = launched.remove_divs().intersect(counted).intersect(box(mapping.block_dims))
    return (Work((Assign(register, constant(0, register.dtype)),), where, lanes), *items)


def _split_loop(items: Items, loop: SerialLoop, new: Mapping[Work, list[Work]], short: isl.Set) -> Items:
    """`items` with `loop` twice: rolled where it is `short`, and with the `new` work everywhere else."""
    found: list[Item] = []
    for item in items:
        if item is loop:
            found += restricted_to(with_works([loop], new), short.complement())
            found += rolled(restricted_to([loop], short))
        elif isinstance(item, Work):
            found.append(item)
        else:
            found.append(replace(item, body=_split_loop(item.body, loop, new, short)))
    return tuple(found)


def _stays_on_chip(work: Work, register: Element, allocator: Allocator) -> bool:
    """Whether the work sets the register from itself and from panels alone, which are filled throughout."""
    body = work.bodies[0]
    if not isinstance(body, Assign) or body.target is not register or work.is_collective:
        return False
    is_filled = (load is register or load.array in allocator.panels for load in loads_of(body.value))
    return not _may_fault(body) and all(is_filled)
