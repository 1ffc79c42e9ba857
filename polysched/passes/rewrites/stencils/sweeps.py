"""A statement as a sweep: each cell of a grid gets a value from cells at fixed offsets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import islpy as isl

from polysched.analysis.dependences import edges, occurs
from polysched.analysis.spans import in_loops, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.arrays import Array
from polysched.model.expressions import Checked, Element, Expression, loads_of, postorder, substitute
from polysched.model.index import ONE, TRUE, Index, index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Node, Place
from polysched.polyhedra.sets import SET, graph, shifted

Offset = tuple[int, ...]

TIME = "@time"


def coordinates(rank: int) -> list[str]:
    """The variables that stand for a cell."""
    return [f"@cell{axis}" for axis in range(rank)]


def bounds(array: Array) -> Index:
    """The condition that the cell lies in `array`."""
    return array.contains(list(map(index, coordinates(len(array.shape)))))


@dataclass(frozen=True, eq=False)
class Sweep:
    """`array[cell] = value` for each of `cells`. `instances` is `{ [time, cell] }`.

    `value`, and the statement's instance `point`, are in terms of the `coordinates` and of `TIME`. `offsets` has each
    element that `value` reads at a fixed distance from the cell, and `others` the arrays of its other reads.
    """

    statement: str
    array: str
    cells: isl.Set
    instances: isl.Set
    point: tuple[Index, ...]
    value: Expression
    offsets: Mapping[Element, Offset]
    others: frozenset[str]


def sweep_at(state: State, place: Place, time: Loop | None = None) -> Sweep:
    """Raises unless the leaf's loops, other than `time`, are each one subscript of its target."""
    statement = state.statements[place.leaf.statement]
    body, own = statement.body, [loop for loop in place.loops if loop is not time]

    def refuse(why: str) -> IllegalSchedule:
        return IllegalSchedule(f"needs sweeps over a grid, but {statement.name} {why}")

    if not isinstance(body, Assign) or body.target.children or body.target.guard != TRUE or not body.target.subscripts:
        raise refuse("does not assign to the cells of an array")
    if len(state.places_of(statement.name)) > 1 or any(not x.is_serial or len(x.dims) > 1 for x in place.loops):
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
    values = {variable: index(TIME) for variable in outer_names([time] if time else [])}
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
    clock = place.values([time]) if time else [statement.function(index(0))]
    instances = state.sizes.given(graph(place.leaf.instances, [*clock, *functions]).range()).coalesce()
    cells = instances.project_out(SET, 0, 1).coalesce()
    for read, offset in offsets.items():
        if read.array == body.target.array and any(offset) and not shifted(cells, offset).is_disjoint(cells):
            raise refuse("reads cells that it also writes")
    others = frozenset(read.array for read in reads if read not in offsets)
    return Sweep(statement.name, body.target.array, cells, instances, tuple(point.values()), value, offsets, others)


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
