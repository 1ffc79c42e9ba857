"""A statement as a sweep: each cell of a grid gets a value from cells at fixed offsets."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import islpy as isl

from polysched.analysis.dependences import edges, occurs
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_map, to_set
from polysched.model.arrays import Array
from polysched.model.expressions import Checked, Element, Expression, loads_of, postorder, substitute
from polysched.model.index import ONE, TRUE, Index, index
from polysched.model.state import State, memoized
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Node, Place
from polysched.passes.rewrites.stencils.wrapping import FURTHEST, wrapped_offset
from polysched.polyhedra.sets import SET, graph

Offset = tuple[int, ...]

TIME = "@time"


def coordinates(rank: int) -> list[str]:
    """The variables that stand for a cell."""
    return [f"@cell{axis}" for axis in range(rank)]


def clocks(count: int) -> list[str]:
    """The variables that stand for so many loops around a sweep. The innermost is `TIME`."""
    return [*(f"@outer{n}" for n in range(count - 1)), TIME][:count]


def bounds(array: Array) -> Index:
    """The condition that the cell lies in `array`."""
    return array.contains(list(map(index, coordinates(len(array.shape)))))


@dataclass(frozen=True, eq=False)
class Sweep:
    """`array[cell] = value` for each of `cells`. `instances` is `{ [the loops around, cell] }`.

    `value`, and the statement's instance `point`, are in terms of the `coordinates` and `clocks`. So is `target`,
    which has a constant along each axis that the sweep does not move along. `offsets` has each element that `value`
    reads at a fixed distance from the cell, and `others` the arrays of its other reads. Along the axes that it
    `wraps`, some of those distances are around the edge of the grid.
    """

    statement: str
    array: str
    cells: isl.Set
    instances: isl.Set
    point: tuple[Index, ...]
    target: Element
    value: Expression
    offsets: Mapping[Element, Offset]
    others: frozenset[str]
    wraps: frozenset[int] = frozenset()


@memoized
def sweep_at(state: State, place: Place, around: tuple[Loop, ...] = ()) -> Sweep:
    """Raises unless the leaf's loops, other than those `around`, are each one subscript of its target."""
    statement = state.statements[place.leaf.statement]
    body, own = statement.body, place.loops[len(around) :]

    def refuse(why: str) -> IllegalSchedule:
        return IllegalSchedule(f"needs sweeps over a grid, but {statement.name} {why}")

    if not isinstance(body, Assign) or body.target.children or body.target.guard != TRUE or not body.target.subscripts:
        raise refuse("does not assign to the cells of an array")
    if not is_plain(state, place):
        raise refuse("is not under plain loops")
    if any(state.arrays[access.array].overlap for access in statement.accesses):
        raise refuse("uses arguments that overlap")
    if any(isinstance(node, Checked) for node in postorder([body.value])):
        raise refuse("checks its data, which a halo could fail")
    if not all(subscript.is_affine for subscript in body.target.indices):
        raise refuse("writes at a subscript that is not affine")
    iterators, names = in_loops(state, place), coordinates(len(body.target.subscripts))
    subscripts = [s.substitute(iterators) for s in body.target.indices]
    # Solve each subscript for its loop. `values` gets the solutions, and `left` has the loops that remain.
    values = dict(zip(outer_names(around), map(index, clocks(len(around))), strict=True))
    left = set(outer_names(own)) & {name for value in iterators.values() for name in value.variables}
    cell = list(subscripts)
    for n, (name, subscript) in enumerate(zip(names, subscripts, strict=True)):
        if moving := sorted(subscript.variables.difference(state.sizes.names)):
            if len(moving) > 1 or moving[0] not in left or (slope := subscript.slope(moving[0])) not in (ONE, -ONE):
                raise refuse("has a subscript that is not a loop of its own")
            left.remove(moving[0])
            cell[n] = index(name)
            values[moving[0]] = (index(name) - subscript.substitute({moving[0]: 0})) * (slope or ONE)
    if left:
        raise refuse("writes a cell more than once")

    point = {name: at.substitute(values) for name, at in iterators.items()}
    value = substitute(body.value, point)
    reads = loads_of(value)
    offsets = {read: found for read in reads if (found := _offset(read, cell)) is not None}
    functions = [statement.function(s) for s in body.target.indices]
    instances = state.sizes.given(graph(place.leaf.instances, [*place.values(around), *functions]).range()).coalesce()
    cells = instances.project_out(SET, 0, len(around)).coalesce()
    target = Element(body.target.dtype, body.target.array, tuple(cell))
    variables = [*clocks(len(around)), *names]
    for read in (read for read in reads if read.array == target.array and read.subscripts != target.subscripts):
        if not is_affine(read):
            raise refuse("may read cells that it also writes")
        elsewhere = reached(read, instances, variables).subtract(reached(target, instances, variables))
        if not elsewhere.range().is_disjoint(cells):
            raise refuse("reads cells that it also writes")
    others = frozenset(read.array for read in reads if read not in offsets)
    return Sweep(statement.name, target.array, cells, instances, tuple(point.values()), target, value, offsets, others)


def is_plain(state: State, place: Place) -> bool:
    """Whether the whole statement is here, under serial loops of one dimension."""
    is_whole = len(state.places_of(place.leaf.statement)) == 1
    return is_whole and all(loop.is_serial and len(loop.dims) == 1 for loop in place.loops)


def is_affine(read: Element) -> bool:
    return not read.children and all(at.is_affine for at in (*read.indices, read.guard))


def reached(read: Element, points: isl.Set, names: Sequence[str]) -> isl.Map:
    """`{ point -> cell }`, for an affine read at the `points` where its guard holds."""
    active = points if read.guard == TRUE else points.intersect(to_set(read.guard, None, names))
    return to_map(read.indices, None, names).intersect_domain(active)


def with_wrapping(state: State, sweep: Sweep, arrays: Collection[str]) -> Sweep:
    """The sweep with offsets also for those of its reads of `arrays` that go around the edge of the grid."""
    offsets, wraps, shape = dict(sweep.offsets), set[int](), state.arrays[sweep.array].shape
    names = coordinates(len(shape))

    @cache
    def around_edge(axis: int, subscript: Index) -> int | None:
        return wrapped_offset(subscript, sweep.target.indices[axis], shape[axis], sweep.cells, names)

    for read in loads_of(sweep.value):
        if read.array not in arrays or state.arrays[read.array].shape != shape or not is_affine(read):
            continue
        distances = [at - own for at, own in zip(read.indices, sweep.target.indices, strict=True)]
        far = [axis for axis, d in enumerate(distances) if not d.is_constant or abs(d.constant) > FURTHEST]
        found = {axis: offset for axis in far if (offset := around_edge(axis, read.indices[axis])) is not None}
        if far and len(found) == len(far):
            offsets[read] = tuple(found.get(axis, d.constant) for axis, d in enumerate(distances))
            wraps.update(axis for axis in far if found[axis])
    others = frozenset(read.array for read in loads_of(sweep.value) if read not in offsets)
    return replace(sweep, offsets=offsets, others=others, wraps=frozenset(wraps))


def _offset(read: Element, cell: Sequence[Index]) -> Offset | None:
    if len(read.subscripts) != len(cell) or read.children:
        return None
    distances = [s - at for s, at in zip(read.indices, cell, strict=True)]
    return tuple(d.constant for d in distances) if all(d.is_constant for d in distances) else None


def check_consecutive(state: State, places: Sequence[Place], time: Sequence[Loop]) -> None:
    """Raise unless each sweep may finish before the next starts, as it does anyway if they share no loop."""
    nests: dict[Node, list[Place]] = {}
    for place in places:
        nests.setdefault(next(iter(place.loops[len(time) :]), place.leaf), []).append(place)
    for together in (group for group in nests.values() if len(group) > 1):
        for edge in edges(state, together):
            if together.index(edge.source) > together.index(edge.sink) and occurs(state, edge.within(time)):
                raise IllegalSchedule(
                    f"needs sweeps one after another, but {edge.dependence.sink} waits for {edge.dependence.source}"
                )
