"""Load what several lanes of a thread read from shared memory into registers first, once for them all.

                                                    for i: fragment[i] = weights[i, j]
for i, d: o[i, d] += weights[i, j] * panel[j, d]    for i, d: o[i, d] += fragment[i] * panel[j, d]

Every thread loads every element of its fragment, so the arithmetic on it needs no guards. See `padding.py`.
"""

from collections.abc import Sequence
from dataclasses import replace

import islpy as isl

from polysched.analysis.progressions import Lane
from polysched.analysis.spans import without
from polysched.lower.gpu.items import works_using
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Items, Work, box, with_works
from polysched.model.affine import to_sizes
from polysched.model.dtypes import is_float
from polysched.model.expressions import Element, loads_of, replacing, rewrite, variables_of
from polysched.model.index import TRUE, all_of, at_least, less
from polysched.model.statements import Assign


def fragment(work: Work, source: Element, lanes: Sequence[Lane], mapping: ThreadMapping, allocator: Allocator) -> Work:
    """The work that loads `source` for each value of `lanes`, wherever any thread has `work` to do."""
    held = allocator.by_lanes(allocator.origins[source.array], "fragment", source.dtype, lanes)
    allocator.panels.add(held.array)
    return Work((Assign(held, source),), _everyone(work, lanes, mapping), tuple(lanes))


def with_fragments(items: Items, buffers: Sequence[str], mapping: ThreadMapping, allocator: Allocator) -> Items:
    """`items` where the work that reads panels has fragments of these shared `buffers` too."""
    new = {}
    for work in works_using(items, *allocator.panels):
        if not isinstance(body := work.bodies[0], Assign) or body.target.array in buffers:
            continue
        loads, held = [], {}
        for source in (load for load in loads_of(body.value) if load.array in buffers):
            lanes = [lane for lane in work.lanes if lane.variable in variables_of(source)]
            is_reused = any(lane.extent > 1 for lane in work.lanes if lane not in lanes)
            if is_reused and is_harmless(source, _everyone(work, lanes, mapping), mapping, allocator):
                loads.append(fragment(work, source, lanes, mapping, allocator))
                held[source] = loads[-1].assignment.target
        if loads:
            new[work] = [*loads, replace(work, bodies=(Assign(body.target, rewrite(body.value, replacing(held))),))]
    return with_works(items, new)


def is_harmless(load: Element, where: isl.Set, mapping: ThreadMapping, allocator: Allocator) -> bool:
    """Whether it stays within a buffer of floats in shared memory. Whatever lies there raises no fault."""
    buffer = allocator.buffers.get(load.array)
    if buffer is None or buffer.scope != "shared" or not is_float(load.dtype) or load.children or load.guard != TRUE:
        return False
    bounds = (all_of(at_least(at, 0), less(at, extent)) for at, extent in zip(load.indices, buffer.shape, strict=True))
    inside = all_of(*bounds)
    return inside.is_affine and mapping.state.sizes.given(where).is_subset(to_sizes(inside))


def _everyone(work: Work, lanes: Sequence[Lane], mapping: ThreadMapping) -> isl.Set:
    threads = mapping.thread_extents("fill a fragment")
    anyone = without(work.where, [*threads, *(lane.variable for lane in work.lanes)])
    return anyone.intersect(box([*threads.items(), *((lane.variable, lane.extent) for lane in lanes)])).coalesce()
