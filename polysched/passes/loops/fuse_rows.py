"""Gather statements from several nests into one that works row by row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

from polysched.analysis.accumulation import accumulators, marked
from polysched.analysis.dependences import edges, occurs
from polysched.analysis.spans import Span, loop_spans
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.index import ONE, ZERO
from polysched.model.marks import Reduce
from polysched.model.state import State
from polysched.model.tree import Loop, Mark, Node, Place, Values, sequence, statement_names
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import around_gathered, names_outside, swapped
from polysched.passes.loops.flatten import flattened
from polysched.passes.site import Offers, Site
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import differing

Loops: TypeAlias = Mapping[Place, list[Loop]]


def _offers(at: Site) -> Offers:
    """The loop and the next one are the rows, and all that they hold are columns."""
    if at.around:
        return
    position = at.siblings.index(at.loop)
    places = [place for nest in at.siblings[position : position + 2] for place in at.state.places_under(nest)]
    if len(places) > 1:
        yield at.offer({place.leaf.statement: [loop.name for loop in place.loops] for place in places}, rows=1)


@declare(_offers, makes={"row": "i or row", "columns": "j or column"})
def fuse_rows(state: State, statements: Mapping[str, Sequence[str]], *, rows: int) -> Outcome:
    """Put `statements` under one loop over rows. Each comes with its loops, of which the first `rows` count rows.

        for i: s[i] = 0                         for i
        for i: for j: s[i] += x[i, j]             s[i] = 0
        for k: for l: y[k, l] = x[k, l]/s[k]  ->  mark Reduce(s): for j: s[i] += x[i, j]
                                                  for l: y[i, l] = x[i, l]/s[i]

    The others are its columns. Several loops over rows or over columns are flattened into one, and loops of a single
    iteration need not be named. Loops over columns fuse as far as the dependences allow, and are marked where they
    reduce. Other statements go before or after the new nest. Legal if no dependence is reversed.
    """
    named = _named(state, statements, arguments.whole(rows, "rows", 0))
    top = _top(state, named)
    named = {place: named[place] for place in state.places_under(top) if place in named}
    before, after = around_gathered(state, top, {place.leaf for place in named})
    taken = names_outside(state, top).union(*(node.contents.loops for node in (*before, *after)))
    columns = {place: loops[rows:] for place, loops in named.items() if loops[rows:]}
    parts = _phases(state, list(named), columns)

    def name_for(loops: list[Loop], several: str) -> str:
        taken.add(name := fresh(loops[0].name if len(loops) == 1 else several, taken))
        return name

    row = name_for(next(iter(named.values()))[:rows], "row")
    names = [name_for(columns[part[0]], "column") if part[0] in columns else None for part in parts]

    # All columns are one loop at first, so that one flattening serves them, and their dependences stay exact.
    scalars: list[Node] = [place.leaf for place in named if place not in columns]
    every = fresh("column", taken)
    body = [Loop(every, _dims(columns), sequence(place.leaf for place in columns))] if columns else []
    dims = _dims({place: loops[:rows] for place, loops in named.items()})
    zeros = {place.leaf.statement: state.statements[place.leaf.statement].function(ZERO) for place in named}
    state = swapped(state, top, sequence([*before, Loop(row, dims or (zeros,), sequence([*scalars, *body])), *after]))
    for name in [every] * bool(columns) + [row]:
        if len(state.loop(name).dims) > 1:
            if (flat := flattened(state, state.loop(name))) is None:
                raise IllegalSchedule("needs rectangles of one shape, to flatten several loops over rows or columns")
            state = flat

    nodes: list[Node] = []
    for part, column in zip(parts, names, strict=True):
        inside = sequence(state.leaves[place.leaf.statement][0] for place in part)
        nodes.append(inside if column is None else Loop(column, _only(state.loop(every).dims, inside), inside))
    state = swapped(state, state.loop(row).child, sequence(nodes))
    nodes = [marked(accumulators(state, node), node) if isinstance(node, Loop) else node for node in nodes]
    made = {"row": [row], "columns": [name for name in names if name is not None]}
    return Outcome(swapped(state, state.loop(row).child, sequence(nodes)), made)


def _named(state: State, statements: object, rows: int) -> dict[Place, list[Loop]]:
    if not isinstance(statements, dict) or not statements:
        raise ArgumentError(f"expected a dict from statements to their loops, not {statements!r}")
    named = {}
    for name, loops in statements.items():
        if len(places := state.places_of(name)) != 1:
            raise ArgumentError(f"there is no statement {name!r} that lies in one place")
        named[places[0]] = [state.loop(loop) for loop in arguments.names(loops, f"the loops of {name}", rows)]
        for loop in named[places[0]]:
            if loop not in places[0].loops or len(loop.dims) > 1:
                raise IllegalSchedule(f"needs plain loops around {name}, unlike {loop.name}")
    if len({len(loops) for loops in named.values()} - {rows}) > 1:
        raise IllegalSchedule("needs the same number of loops over columns for each statement that has any")
    return named


def _top(state: State, named: Loops) -> Node:
    """The subtree that is rebuilt. Every loop between it and a statement is named, or has one iteration."""
    first, going = next(iter(named)), {loop for loops in named.values() for loop in loops}

    def stays(node: Node, child: Node) -> bool:
        if isinstance(node, Loop) and (node in going or _is_unit(state, node)):
            return False
        return not _is_reduction(node) and all(place.is_under(child) for place in named)

    way = [*(node for node, _ in first.path), first.leaf]
    top = next((node for node, child in pairwise(way) if not stays(node, child)), first.leaf)
    for place, loops in named.items():
        statement = place.leaf.statement
        for node, _ in place.path[way.index(top) :]:
            if isinstance(node, Loop) and not (node.is_serial and (node in loops or _is_unit(state, node))):
                raise IllegalSchedule(f"needs every loop of {statement} named and serial, unlike {node.name}")
            if isinstance(node, Mark) and not _is_reduction(node):
                raise IllegalSchedule(f"cannot take {statement} out of a mark", detail="Stage afterwards.")
    return top


def _is_unit(state: State, loop: Loop) -> bool:
    return not loop.binding and all(span.extent == ONE for span in loop_spans(state, loop))


def _is_reduction(node: Node) -> bool:
    return isinstance(node, Mark) and isinstance(node.label, Reduce)


def _phases(state: State, places: list[Place], columns: Loops) -> list[list[Place]]:
    """The parts of a row in order: a statement with no columns, or all that share one loop over them.

    Statements with no columns have even levels and the others odd ones. Each has the lowest that it can.
    """
    shapes: dict[Place, tuple[Span, ...]] = {
        place: tuple(span for loop in loops for span in loop_spans(state, loop)) for place, loops in columns.items()
    }
    # Statements that already share their loops over columns stay together, and the first stands for them.
    part = {place: place for place in places}
    for place, loops in columns.items():
        part[place] = next(first for first in columns if columns[first] == loops)
    links = [edge for edge in edges(state, places) if part[edge.source] is not part[edge.sink]]
    levels: dict[Place, int] = {}
    for head in dict.fromkeys(part.values()):
        level = 0
        for edge in (edge for edge in links if part[edge.sink] is head and part[edge.source] in levels):
            apart = edge.source in columns and head in columns
            if apart and shapes[edge.source] == shapes[head]:
                values = zip(*(end.values(columns[end]) for end in (edge.source, edge.sink)), strict=True)
                apart = any(occurs(state, pairs) for pairs in differing(edge.relation, values))
            level = max(level, levels[part[edge.source]] + apart)
        levels[head] = level + (level % 2 != (head in columns))
    phases: dict[object, list[Place]] = {}
    for place in sorted(places, key=lambda place: levels[part[place]]):
        phases.setdefault((levels[part[place]], shapes[place]) if place in columns else place, []).append(place)
    return list(phases.values())


def _dims(loops: Loops) -> tuple[Values, ...]:
    names = [place.leaf.statement for place in loops]
    values = zip(*(place.values(own) for place, own in loops.items()), strict=True)
    return tuple(dict(zip(names, dim, strict=True)) for dim in values)


def _only(dims: tuple[Values, ...], body: Node) -> tuple[Values, ...]:
    return tuple({name: dim[name] for name in statement_names(body)} for dim in dims)
