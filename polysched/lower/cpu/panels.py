"""Copy what many register tiles read into a dense panel, which stays in the first cache.

    for rows                                for k, for j
      for k, and any more terms               panel[k, j] = f(B[j, k])
        for i                       ->      for rows, for k, for i, for j
          for j                               C[rows + i, j] += A[rows + i, k] * panel[k, j]
            C[rows + i, j] += A[rows + i, k] * f(B[j, k])

A panel holds any part of the value that loads along a tile's last loop, and is the same for its other points and for
the loop that goes from tile to tile. A tile of one row gets none, since it would use each value once. A panel's rows
are whole vectors, with zeros past the end of `j`. It is filled outside the serial loops that leave its values as they
are. `_verify` checks what all this relies on.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from polysched.analysis.contractions import shared_parts
from polysched.analysis.liveness import written_under
from polysched.analysis.spans import without
from polysched.lower.cpu.loop_nest import LocalBuffer, LoopNest
from polysched.lower.cpu.nodes import may_fault
from polysched.lower.cpu.proofs import require
from polysched.lower.cpu.register_tiles import terms_and_points
from polysched.lower.ir import Comment, Run
from polysched.lower.lowered import Item, Work, box, serial_nest, works
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element, Expression, constant, loads_of, variables_of, with_parts
from polysched.model.index import ONE, Index, index
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place, chain
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import union

MOST_PANEL_BYTES, VECTOR_BYTES = 1 << 15, 64


def pack_panels(nest: LoopNest) -> LoopNest:
    for place in nest.works:
        nest = _packed(nest, place)
    return nest


def _packed(nest: LoopNest, place: Place) -> LoopNest:
    state, work, variables = nest.state, nest.works[place], nest.variables_of(place.loops)
    body = work.assignment
    terms, points = terms_and_points(variables, body.target)
    if len(points) < 2 or len(terms + points) == len(variables) or may_fault([Run(work.bodies)]):
        return nest
    (*above, rows), columns = variables[: -len(terms + points)], points[-1]
    top, inside = nest.loops[rows], chain(nest.loops[rows])
    if inside[-1].child is not place.leaf or any(len(x.dims) > 1 or (x.binding and x is not top) for x in inside):
        return nest

    axes, reusing = [*terms, columns], {rows, *points[:-1]}
    parts = shared_parts(state, body.value, written_under(state, [top]), reusing.isdisjoint)
    parts = [part for part in parts if any(columns in variables_of(load) for load in loads_of(part))]
    while parts and above and _leaves_alone(nest, outer := nest.loops[above[-1]], parts):
        top = outer
        reusing.add(above.pop())
    used = without(work.where, sorted(reusing)).coalesce()
    ranges = Ranges.of_sizes(state.sizes.given(used))
    if ranges.divisors[columns] != 1 or any(ranges.bounds[x][0] != 0 or ranges.bounds[x][1] == inf for x in axes):
        return nest
    *depths, length = (int(ranges.bounds[name][1]) + 1 for name in axes)
    lanes = VECTOR_BYTES // body.target.dtype.itemsize
    shape = tuple(map(index, (*depths, -(-length // lanes) * lanes)))
    padded = without(used, [columns]).intersect(box([(columns, shape[-1])]))

    buffers, preludes, panels = dict(nest.buffers), list[Item](), dict[Expression, Expression]()
    threaded = {name for name in above if nest.loops[name].binding}
    for part in parts:
        loads = loads_of(part)
        name = fresh(f"{loads[0].array}.panel", {*state.arrays, *buffers})
        array = Array(name, part.dtype, shape, dense_strides(shape), "temporary", scope="register")
        scope = nest.scope(name, place.loops_above(top))
        is_shared_by_threads = bool(threaded) and threaded.isdisjoint(scope)
        if array.bytes > MOST_PANEL_BYTES or is_shared_by_threads:
            continue
        comment = Comment(f"A panel of {' x '.join(map(str, shape))} from {loads[0].array} serves all of {rows}.")
        buffers[name] = LocalBuffer(array, scope, (comment,), columns)
        own = panels[part] = Element(part.dtype, name, tuple(map(index, axes)))
        if not padded.is_subset(used):
            # Whole rows are quicker to clear than their ends, and a full panel needs neither.
            padding = padded.intersect(without(padded.subtract(used), [columns])).coalesce()
            preludes += serial_nest(axes, (Work((Assign(own, constant(0, part.dtype)),), padding),))
        order = axes if all(_is_contiguous(nest, load, columns) for load in loads) else [columns, *terms]
        preludes += serial_nest(order, (Work((Assign(own, part),), used),))

    reader = replace(work, bodies=(Assign(body.target, with_parts(body.value, panels)),))
    new = replace(nest, works={**nest.works, place: reader}, preludes={**nest.preludes, top: preludes}, buffers=buffers)
    _verify(new, place, top, body)
    return replace(new, preludes={**nest.preludes, top: [*nest.preludes.get(top, ()), *preludes]})


def _leaves_alone(nest: LoopNest, loop: Loop, parts: Sequence[Expression]) -> bool:
    """Whether the parts have the same values in all iterations of a serial loop."""
    state, written = nest.state, written_under(nest.state, [loop])
    if loop.binding or len(loop.dims) > 1 or loop in nest.exits:
        return False
    are_steady = all(state.arrays[load.array].storage not in written for part in parts for load in loads_of(part))
    return are_steady and all(variables_of(part).isdisjoint(nest.variables[loop]) for part in parts)


def _verify(nest: LoopNest, place: Place, top: Loop, original: Assign) -> None:
    """A panel's source stays as it is while `top` runs, and each read of it sees the value that it stands for."""
    state, reader, inner = nest.state, nest.works[place], set(nest.variables_of(top.contents.loops.values()))
    written = written_under(state, [top])
    fills: dict[Element, list[Work]] = {}
    for work, _ in works(nest.preludes[top]):
        fills.setdefault(work.assignment.target, []).append(work)

    for own, found in fills.items():
        fill, value, panel = found[-1], found[-1].assignment.value, nest.buffers[own.array]
        axes, name = list(map(str, own.subscripts)), own.array
        others = inner.difference(axes)
        require(all(state.arrays[x.array].storage not in written for x in loads_of(value)), f"{name} goes stale")
        require(others.isdisjoint(variables_of(value)), f"{name} holds a value that changes between its reads")
        require(fill.where.is_equal(without(reader.where, others)), f"{name} is not filled just where it is read")
        room = box(zip(axes, panel.array.shape, strict=True))
        require(state.sizes.given(fill.where).is_subset(room), f"{name} is too small")
        whole_rows = without(fill.where, axes[-1:]).intersect(room)
        require(whole_rows.is_subset(union(work.where for work in found)), f"the padding of {name} is not cleared")
    restored = with_parts(reader.assignment.value, {own: found[-1].assignment.value for own, found in fills.items()})
    require(restored is original.value, f"panels change the value of {place.leaf.statement}")


def _is_contiguous(nest: LoopNest, element: Element, variable: str) -> bool:
    array = nest.buffers[element.array].array if element.array in nest.buffers else nest.state.arrays[element.array]
    if not element.children and array.address(element.indices).slope(variable) in (ONE, -ONE):
        return True  # As after a reshape, where several subscripts move.
    pairs = zip(element.subscripts, array.strides, strict=True)
    return all(stride in (ONE, -ONE) for s, stride in pairs if isinstance(s, Index) and variable in s.variables)
