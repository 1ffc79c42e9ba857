"""Building, reading and rewriting the items of a kernel. Until `isolation.py` joins them, each `Work` has one body."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.progressions import Lane
from polysched.lower.lowered import Item, Items, SerialLoop, Work, box, with_works, works
from polysched.model.arrays import Array
from polysched.model.expressions import Element, Expression
from polysched.model.index import ZERO, Index
from polysched.model.statements import Access, Body, accesses_of, with_elements


def lane_box(lanes: Iterable[Lane]) -> isl.Set:
    return box((lane.variable, lane.extent) for lane in lanes)


def work_over(body: Body, where: isl.Set, *lanes: Lane) -> Work:
    """`body` for all values of `lanes`."""
    return Work((body,), where.intersect(lane_box(lanes)), lanes)


def accesses(*items: Item) -> list[Access]:
    return [access for work, _ in works(items) for body in work.bodies for access in accesses_of(body)]


def reads(item: Item, array: str) -> bool:
    return any(access.array == array and not access.writes for access in accesses(item))


def writes(item: Item, array: str) -> bool:
    return any(access.array == array and access.writes for access in accesses(item))


def works_using(items: Iterable[Item], *arrays: str) -> list[Work]:
    return [work for work, _ in works(items) if any(access.array in arrays for access in accesses(work))]


def redirected(items: Sequence[Item], arrays: Iterable[str], change: Callable[[Element], Expression]) -> Items:
    """`items` with `change` applied to every element of `arrays`."""
    names = frozenset(arrays)
    new = {}
    for work in works_using(items, *names):
        body = with_elements(work.bodies[0], lambda element: change(element) if element.array in names else element)
        new[work] = [replace(work, bodies=(body,))]
    return with_works(items, new)


def spelt_alike(items: Items, array: Array) -> Items:
    """`items` with one spelling for each address in `array`. The two sides of a reshape have different subscripts."""
    first: dict[Index, Element] = {}
    new: dict[Element, Element] = {}
    for access in accesses(*works_using(items, array.name)):
        if access.array == array.name and (element := access.element) and not element.children:
            model = first.setdefault(array.address(element.indices), element)
            if model.subscripts != element.subscripts and ZERO not in array.strides:
                new[element] = replace(element, subscripts=model.subscripts)
    return redirected(items, [array.name], lambda element: new.get(element, element)) if new else items


def with_loops(items: Iterable[Item], change: Callable[[SerialLoop], SerialLoop]) -> Items:
    """`items` with `change` applied to each serial loop, inner ones first."""
    return tuple(change(replace(x, body=with_loops(x.body, change))) if isinstance(x, SerialLoop) else x for x in items)


def rolled(items: Iterable[Item]) -> Items:
    """`items` with no loop unrolled. What is partial, and runs seldom, is not worth a second copy of long code."""
    return with_loops(items, lambda loop: replace(loop, unroll=False))


def restricted_to(items: Iterable[Item], iterations: isl.Set) -> Items:
    """What `items` do in some of their `iterations`."""
    kept: list[Item] = []
    for item in items:
        if isinstance(item, Work):
            if not (where := item.where.intersect(iterations).coalesce()).is_empty():
                kept.append(replace(item, where=where))
        elif inside := restricted_to(item.body, iterations):
            kept.append(replace(item, body=inside))
    return tuple(kept)
