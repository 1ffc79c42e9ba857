"""Let a copy in registers hold the zeros around an array, so that its reads need no guards.

    if 0 <= i - 1 + r < N: held[r] = x[i - 1 + r]          held[r] = x[i - 1 + r] if 0 <= i - 1 + r < N else 0
    for k: s += held[k] if 0 <= i - 1 + k < N else 0  ->   for k: s += held[k]

A window of 7 by 7 would otherwise test each element again for each of 49 results.
"""

from collections.abc import Iterable
from dataclasses import replace

from polysched.lower.gpu.items import accesses
from polysched.lower.lowered import Item, Items, Work, with_works, works
from polysched.model import expressions
from polysched.model.affine import to_sizes
from polysched.model.arrays import Array
from polysched.model.expressions import Apply, Constant, Element, Expression, IndexValue
from polysched.model.index import TRUE, Index
from polysched.model.sizes import Sizes
from polysched.model.statements import Assign, rewritten


def without_edge_guards(items: Items, array: Array, sizes: Sizes) -> Items | None:
    """`items` without the guards that only keep reads inside `array`, which nothing writes. None if there are none.

    They may then run only on a copy that `filled_with_zeros` has made.
    """
    reads = [(work, x.element) for work, _ in works(items) for x in accesses(work) if x.array == array.name]
    edges: dict[Work, dict[Expression, Expression]] = {}
    for work, read in reads:
        if read is None or not all(isinstance(at, Index) and not any(at.calls()) for at in read.subscripts):
            return None
        if only_keeps_inside(work, read, array, sizes):
            edges.setdefault(work, {})[read] = replace(read, guard=TRUE)

    def unguarded(work: Work) -> Work:
        body = rewritten(work.bodies[0], without_zero_padding)
        return replace(work, bodies=(rewritten(body, expressions.replacing(edges[work])),))

    return with_works(items, {work: [unguarded(work)] for work in edges}) if edges else None


def only_keeps_inside(work: Work, read: Element, array: Array, sizes: Sizes) -> bool:
    """Whether the read has a guard, which holds wherever the element lies in `array`."""
    inside = array.contains(read.indices)
    if read.guard == TRUE or not read.guard.is_affine or not inside.is_affine:
        return False
    skipped = work.where.intersect(to_sizes(inside)).subtract(to_sizes(read.guard))
    return sizes.given(skipped).is_empty()


def filled_with_zeros(copies: Iterable[Item]) -> Items:
    """Copies into registers, which now also set those whose load is guarded away."""
    items = tuple(copies)
    new = {}
    for work, _ in works(items):
        body = work.assignment
        new[work] = [replace(work, bodies=(Assign(replace(body.target, guard=TRUE), body.value),))]
    return with_works(items, new)


def without_zero_padding(node: Expression) -> Expression:
    """`load` for `where(load.guard, load, 0)`, since a load gives zero where its guard fails."""
    match node:
        case Apply(_, "where", (IndexValue(_, condition), Element() as load, Constant(_, bits))):
            return load if load.guard == condition and not any(bits) else node
    return node
