"""Take some of the turns of a lowered loop apart from the others."""

from collections.abc import Iterable
from dataclasses import replace

import islpy as isl

from polysched.lower.lowered import Item, SerialLoop, Work


def restricted_to(items: Iterable[Item], turns: isl.Set) -> tuple[Item, ...]:
    """What `items` do in some of the turns."""
    kept: list[Item] = []
    for item in items:
        if isinstance(item, Work):
            if not (where := item.where.intersect(turns).coalesce()).is_empty():
                kept.append(replace(item, where=where))
        elif inside := restricted_to(item.body, turns):
            kept.append(replace(item, body=inside))
    return tuple(kept)


def rolled(items: Iterable[Item]) -> tuple[Item, ...]:
    """`items` with no loop unrolled. What is partial, and runs seldom, is not worth a second copy of long code."""
    return tuple(replace(x, body=rolled(x.body), unroll=False) if isinstance(x, SerialLoop) else x for x in items)
