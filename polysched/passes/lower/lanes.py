"""Take virtual threads and vector lanes out of isl's hands, and tell full tiles from partial ones."""

from dataclasses import replace

import islpy as isl

from polysched.model.affine import from_set
from polysched.model.index import FALSE, TRUE
from polysched.model.lowered import Item, Work, box
from polysched.model.spans import without
from polysched.model.statements import Barrier


def isolated(items: tuple[Item, ...], context: isl.Set) -> tuple[Item, ...]:
    """`items` with neighbours joined that run for the same values, and with no lane in any `where`.

    Lanes are independent, so they may run innermost. Each piece of work gets the guard of a single lane, and the
    condition under which no lane needs it. `context` is what holds throughout the kernel.
    """
    joined: list[Item] = []
    for item in items:
        last = joined[-1] if joined else None
        if isinstance(item, Work) and isinstance(last, Work) and _together(last, item):
            joined[-1] = replace(last, bodies=last.bodies + item.bodies)
        else:
            joined.append(item)
    return tuple(
        _isolated(item, context) if isinstance(item, Work) else replace(item, body=isolated(item.body, context))
        for item in joined
    )


def _together(first: Work, second: Work) -> bool:
    if isinstance(first.bodies[0], Barrier) or isinstance(second.bodies[0], Barrier):
        return False
    return first.lanes == second.lanes and first.where.is_equal(second.where)


def _isolated(work: Work, context: isl.Set) -> Work:
    if not work.lanes:
        return work
    variables = [lane.variable for lane in work.lanes]
    some = without(work.where, variables).coalesce()
    known = some.intersect(context)
    every = known.intersect(box((lane.variable, lane.extent) for lane in work.lanes))
    short = without(every.subtract(work.where), variables).coalesce()
    if short.is_empty():
        return replace(work, where=some, guard=TRUE, full=TRUE)
    whole = known.subtract(short).coalesce()
    full = FALSE if whole.is_empty() else from_set(whole, known=known)
    return replace(work, where=some, guard=from_set(work.where, known=every), full=full)
