"""Copy what many register tiles read into dense panels, which stay in the caches.

    for rows                                    for k, for columns, for j: right[columns, k, j] = f(B[k, columns + j])
      for columns                               for rows
        for k, and any more terms         ->      for i, for k: left[i, k] = A[rows + i, k]
          for i, for j                            for columns, for k, for i, for j
            C[...] += A[...] * f(B[...])            C[...] += left[i, k] * right[columns, k, j]

A panel holds any part of the value that loads along one side of a tile, and is the same along the other side and for a
loop that goes from tile to tile. It has room for whole tiles, with zeros past the end. It is filled outside the serial
loops that leave its values as they are. `_verify` checks what all this relies on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from polysched.analysis.contractions import shared_parts
from polysched.analysis.liveness import written_under
from polysched.analysis.spans import without
from polysched.analysis.steady_reads import has_steady_operands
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

# No second cache holds more. A row along a tile's columns is a multiple of so many bytes.
MOST_PANEL_BYTES, ROW_MULTIPLE = 1 << 22, 32


@dataclass(frozen=True)
class _Operand:
    """The `parts` that load along the tile's `side`. Each serves all iterations of the loops that are `reusing` it.

    Those are the other side, the loop `served`, and any around that up to `top`. The loops `between` go through tiles.
    """

    parts: list[Expression]
    side: str
    terms: list[str]
    between: list[str]
    reusing: set[str]
    served: str
    top: Loop
    is_along_columns: bool


def pack_panels(nest: LoopNest) -> LoopNest:
    for place in nest.works:
        for operand in filter(None, [_operand(nest, place, position) for position in (-1, -2)]):
            nest = _packed(nest, place, operand)
    return nest


def _operand(nest: LoopNest, place: Place, position: int) -> _Operand | None:
    """That of the tile's point loop at `position`. A tile of one row has none, since it uses each value once."""
    work, variables = nest.works[place], nest.variables_of(place.loops)
    terms, points = terms_and_points(variables, work.assignment.target)
    if len(points) < 2 or not terms or may_fault([Run(work.bodies)]):
        return None
    side, outer = points[position], variables[: -len(terms + points)]
    # The columns' operand may be packed for a whole row of tiles.
    for depth in range(len(outer) - 1, max(len(outer) - (3 if position == -1 else 2), -1), -1):
        above, served, between = outer[:depth], outer[depth], outer[depth + 1 :]
        top, inside = nest.loops[served], chain(nest.loops[served])
        if inside[-1].child is not place.leaf or any(len(x.dims) > 1 or (x.binding and x is not top) for x in inside):
            return None
        reusing = {served, *points} - {side}
        written, steady = written_under(nest.state, [top]), _steady(nest, place, top, work.assignment)
        parts = shared_parts(nest.state, work.assignment.value, written, reusing.isdisjoint, steady)
        parts = [part for part in parts if any(side in variables_of(load) for load in loads_of(part))]
        while parts and above and _leaves_alone(nest, loop := nest.loops[above[-1]], parts):
            top = loop
            reusing.add(above.pop())
        if parts:
            return _Operand(parts, side, terms, between, reusing, served, top, position == -1)
    return None


def _steady(nest: LoopNest, place: Place, top: Loop, body: Assign) -> list[Element]:
    """The loads of an update in place, if `top` holds nothing else and never writes what they read."""
    is_alone = len(top.contents.leaves) == 1
    if is_alone and has_steady_operands(nest.state, place, top):
        return [load for load in loads_of(body.value) if load is not body.target]
    return []


def _leaves_alone(nest: LoopNest, loop: Loop, parts: Sequence[Expression]) -> bool:
    """Whether the parts have the same values in all iterations of a serial loop."""
    state, written = nest.state, written_under(nest.state, [loop])
    if loop.binding or len(loop.dims) > 1 or loop in nest.exits:
        return False
    are_steady = all(state.arrays[load.array].storage not in written for part in parts for load in loads_of(part))
    return are_steady and all(variables_of(part).isdisjoint(nest.variables[loop]) for part in parts)


def _packed(nest: LoopNest, place: Place, operand: _Operand) -> LoopNest:
    state, work, side, top = nest.state, nest.works[place], operand.side, operand.top
    body, between, terms = work.assignment, operand.between, operand.terms
    used = without(work.where, sorted(operand.reusing)).coalesce()
    ranges = Ranges.of_sizes(state.sizes.given(used))
    bounds = {name: ranges.bounds[name] for name in (*between, *terms, side)}
    if ranges.divisors[side] != 1 or any(low < 0 or high == inf for low, high in bounds.values()):
        return nest
    extents = {name: int(high) + 1 for name, (_, high) in bounds.items()}
    if operand.is_along_columns:
        lanes = max(ROW_MULTIPLE // body.target.dtype.itemsize, 4)
        extents[side] += -extents[side] % lanes
    padded = without(used, [side]).intersect(box([(side, extents[side])]))

    buffers, preludes, panels = dict(nest.buffers), list[Item](), dict[Expression, Expression]()
    above = place.loops_above(top)
    threaded = set(nest.variables_of(loop for loop in above if loop.binding))
    for part in operand.parts:
        loads = loads_of(part)
        lies_along_side = all(_is_contiguous(nest, load, side) for load in loads)
        # The tile takes a row's values one by one, so they may stay in the order that they have.
        axes = [*between, *terms, side] if operand.is_along_columns or lies_along_side else [side, *terms]
        name, shape = (
            fresh(f"{loads[0].array}.panel", {*state.arrays, *buffers}),
            tuple(index(extents[x]) for x in axes),
        )
        array = Array(name, part.dtype, shape, dense_strides(shape), "temporary", scope="register")
        scope = nest.scope(name, above)
        is_shared_by_threads = bool(threaded) and threaded.isdisjoint(scope)
        if array.bytes > MOST_PANEL_BYTES or is_shared_by_threads:
            continue
        text = f"A panel of {' x '.join(map(str, shape))} from {loads[0].array} serves all of {operand.served}."
        buffers[name] = LocalBuffer(array, scope, (Comment(text),), side, extents[side])
        own = panels[part] = Element(part.dtype, name, tuple(map(index, axes)))
        if not padded.is_subset(used):
            # Whole rows are quicker to clear than their ends, and a full panel needs neither.
            padding = padded.intersect(without(padded.subtract(used), [side])).coalesce()
            preludes += serial_nest(axes, (Work((Assign(own, constant(0, part.dtype)),), padding),))
        order = [*terms, *between, side] if lies_along_side else [*between, side, *terms]
        preludes += serial_nest(order, (Work((Assign(own, part),), used),))

    reader = replace(work, bodies=(Assign(body.target, with_parts(body.value, panels)),))
    new = replace(nest, works={**nest.works, place: reader}, preludes={**nest.preludes, top: preludes}, buffers=buffers)
    _verify(new, place, top, body)
    return replace(new, preludes={**nest.preludes, top: [*nest.preludes.get(top, ()), *preludes]})


def _verify(nest: LoopNest, place: Place, top: Loop, original: Assign) -> None:
    """A panel's source stays as it is while `top` runs, and each read of it sees the value that it stands for."""
    state, reader, inner = nest.state, nest.works[place], set(nest.variables_of(top.contents.loops.values()))
    written, steady = written_under(state, [top]), _steady(nest, place, top, original)
    fills: dict[Element, list[Work]] = {}
    for work, _ in works(nest.preludes[top]):
        fills.setdefault(work.assignment.target, []).append(work)

    for own, found in fills.items():
        fill, value, panel = found[-1], found[-1].assignment.value, nest.buffers[own.array]
        axes, name = list(map(str, own.subscripts)), own.array
        others = inner.difference(axes)
        is_fresh = all(x in steady or state.arrays[x.array].storage not in written for x in loads_of(value))
        require(is_fresh, f"{name} goes stale")
        require(others.isdisjoint(variables_of(value)), f"{name} holds a value that changes between its reads")
        require(fill.where.is_equal(without(reader.where, others)), f"{name} is not filled just where it is read")
        room = box(zip(axes, panel.array.shape, strict=True))
        require(state.sizes.given(fill.where).is_subset(room), f"{name} is too small")
        whole_rows = without(fill.where, [panel.side or ""]).intersect(room)
        require(whole_rows.is_subset(union(work.where for work in found)), f"the padding of {name} is not cleared")
    restored = with_parts(reader.assignment.value, {own: found[-1].assignment.value for own, found in fills.items()})
    require(restored is original.value, f"panels change the value of {place.leaf.statement}")


def _is_contiguous(nest: LoopNest, element: Element, variable: str) -> bool:
    array = nest.buffers[element.array].array if element.array in nest.buffers else nest.state.arrays[element.array]
    if not element.children and array.address(element.indices).slope(variable) in (ONE, -ONE):
        return True  # As after a reshape, where several subscripts move.
    pairs = zip(element.subscripts, array.strides, strict=True)
    return all(stride in (ONE, -ONE) for s, stride in pairs if isinstance(s, Index) and variable in s.variables)
