"""Keep the conditions of a chain's last tile, and of a mask's edge, out of the work on its other cells.

A cell is a register that gets a new element in each tile of columns. If it were set only where its column exists, its
old value would stay alive throughout the loop, and every array of cells would need registers of its own. So

    if column < N: e = exp(s)       ->      e = exp(s)                  nothing reads the others
    if column < N: f = s + bias[j]  ->      f = 0; if column < N: ...   the load needs its guard

A mask sets a cell to a constant, which only the tiles at its edge have to do:

    f = where(row >= column, s, -inf)   ->      f = s; if row < column: f = -inf
"""

from dataclasses import replace

from polysched.analysis.chains.masks import index_tests
from polysched.analysis.spans import keeping, without
from polysched.lower.gpu.items import reads, works_using
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Items, Work, box, with_works, works
from polysched.model.affine import to_sizes
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    constant,
    loads_of,
    postorder,
    rewrite,
    variables_of,
)
from polysched.model.index import ZERO, index, negation
from polysched.model.statements import Assign


def with_lean_cells(items: Items, mapping: ThreadMapping, allocator: Allocator) -> Items:
    new: dict[Work, list[Work]] = {}
    for work, loops in works(items):
        body = work.bodies[0]
        if not isinstance(body, Assign) or not _is_by_lanes(body.target, work, allocator):
            continue
        chosen_by = allocator.renewed.get(body.target.array, frozenset())
        if not loops or loops[-1].variable not in chosen_by or work.is_collective:
            continue
        named = [lane for lane in work.lanes if lane.variable in variables_of(body.target)]
        spread = [*mapping.thread_dims, *((lane.variable, index(lane.extent)) for lane in named)]
        everyone = without(work.where, dict(spread)).intersect(box(spread)).coalesce()
        own = [*mapping.uniform_variables, *(loop.variable for loop in loops), *dict(spread)]
        readers = (other for other in works_using(items, body.target.array) if reads(other, body.target.array))
        is_unread = all(keeping(other.where, own).is_subset(keeping(work.where, own)) for other in readers)

        runs, first = work.where, []
        if is_unread and not everyone.is_subset(work.where):
            if not _may_fault(body) and all(_is_by_lanes(load, work, allocator) for load in loads_of(body.value)):
                runs = everyone
            elif not reads(work, body.target.array):
                first = [replace(work, bodies=(Assign(body.target, constant(0, body.target.dtype)),), where=everyone)]
        new[work] = [*first, *_unmasked(replace(work, where=runs), loops[-1].variable)]
    return with_works(items, new)


def _is_by_lanes(element: Element, work: Work, allocator: Allocator) -> bool:
    """Whether it is a register that is there for every value of the lanes of `work`."""
    buffer = allocator.buffers.get(element.array)
    if buffer is None or buffer.scope != "register" or element.children:
        return False
    extents = {index(lane.variable): lane.extent for lane in work.lanes} | {ZERO: 1}
    places = zip(element.indices, buffer.shape, strict=True)
    return all(subscript in extents and extents[subscript] <= room.constant for subscript, room in places)


def _unmasked(work: Work, tile: str) -> list[Work]:
    """The work as if its mask let all cells through, and then the work that sets the others to their constant."""
    body = work.assignment
    masks = index_tests([body.value], tile)
    if len(masks) != 1 or _may_fault(body):
        return [work]
    ((mask, holds),) = masks.items()
    for is_kept, hides in (True, negation(holds)), (False, holds):
        kept, hidden = (_given(body.value, mask, truth) for truth in (is_kept, not is_kept))
        if not loads_of(hidden):
            edge = replace(work, bodies=(Assign(body.target, hidden),), where=work.where.intersect(to_sizes(hides)))
            return [replace(work, bodies=(Assign(body.target, kept),)), *([] if edge.where.is_empty() else [edge])]
    return [work]


def _may_fault(body: Assign) -> bool:
    return any(isinstance(node, Checked) for node in postorder([body.value]))


def _given(value: Expression, mask: Expression, truth: bool) -> Expression:
    """`value` with the side that each choice by the mask then takes."""

    def change(node: Expression) -> Expression:
        is_choice = isinstance(node, Apply) and node.operation == "where" and node.operands[0] is mask
        return node.children[1 if truth else 2] if is_choice else node

    return rewrite(value, change)
