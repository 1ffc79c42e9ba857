"""A schedule's loops and dependences, and a program's statements, as plain records."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf, prod

import islpy as isl

from polysched.analysis.dependences import Kind, edges, is_parallel, occurs
from polysched.analysis.spans import loop_spans
from polysched.isl_tree.renaming import named_set
from polysched.model.index import Index, product
from polysched.model.state import State
from polysched.model.statements import Statement
from polysched.model.tree import Loop, statement_names
from polysched.polyhedra.canonical_text import set_text
from polysched.polyhedra.context import locked
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import PARAM, SET, constant_bounds, enumerated
from polysched.views.graph import Link, graph
from polysched.views.highlighting import LOOPS, highlighted, listing
from polysched.views.html import Html, View, markup, note, size, table, tag
from polysched.views.notation import expression_text, statement_text
from polysched.views.text import loop_text

# More than this make a picture that no one can follow.
_MOST_NODES, _MOST_LINKS, _MOST_DISTANCES = 16, 40, 4


@dataclass(frozen=True)
class LoopInfo:
    """`extent` is the most iterations that the loop has in one iteration of those around it, which are `outer`."""

    name: str
    extent: int | Index
    parallel: bool
    binding: str | None
    vector: bool
    unroll: bool
    outer: tuple[str, ...]
    statements: tuple[str, ...]


class LoopTable(Mapping[str, LoopInfo], View):
    """The loops by name, outermost first. It prints as the loop nest."""

    def __init__(self, state: State) -> None:
        self._state = state

    @locked
    def __getitem__(self, name: str) -> LoopInfo:
        state, loop = self._state, self._state.loops[name]
        extent = product(span.extent for span in loop_spans(state, loop))
        return LoopInfo(
            name=name,
            extent=extent.constant if extent.is_constant else extent,
            parallel=is_parallel(state, loop),
            binding=loop.binding,
            vector=loop.vector,
            unroll=loop.unroll,
            outer=tuple(outer.name for outer in state.places_under(loop)[0].loops_above(loop)),
            statements=tuple(statement_names(loop)),
        )

    def __contains__(self, name: object) -> bool:
        return name in self._state.loops

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.loops)

    def __len__(self) -> int:
        return len(self._state.loops)

    def __repr__(self) -> str:
        return loop_text(self._state)

    def _html(self, room: int) -> Html:
        return listing(repr(self), LOOPS, room)


@dataclass(frozen=True, eq=False)
class DependenceInfo:
    """`relation` maps instances of `source` to those of `sink` that must come after them.

    `distance` has an entry for each of the `loops` around both: a number, or else "+", "0+", "-", "0-" or "*".
    `distances` lists the exact ones, if there are no more than four.
    """

    kind: Kind
    array: str
    source: str
    sink: str
    loops: tuple[str, ...]
    distance: tuple[int | str, ...]
    relation: isl.Map
    distances: tuple[tuple[int, ...], ...] = ()

    def __repr__(self) -> str:
        along = f", distance ({', '.join(map(str, self.distance))}) along {', '.join(self.loops)}" if self.loops else ""
        return f"{self.source} -> {self.sink}: {self.kind} on {self.array}{along}"


class DependenceTable(tuple[DependenceInfo, ...], View):
    """A row for each dependence. In a notebook they are drawn as a graph too."""

    _state: State

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "no dependences"

    def _html(self, room: int) -> Html:
        if not self:
            return note(repr(self))
        picture = self._graph()
        rows = ((row.source, row.sink, row.kind, row.array, _distance(row), ", ".join(row.loops)) for row in self)
        columns = ["from", "to", "kind", "array", "distance", "along"]
        return markup(picture, table(columns, rows, len(self), "dependence", room - size(picture)))

    def _graph(self) -> Html:
        involved = {name for row in self for name in (row.source, row.sink)}
        names = [name for name in statement_names(self._state.tree) if name in involved]
        position = {name: n for n, name in enumerate(names[:_MOST_NODES])}
        pairs: dict[tuple[int, int], list[DependenceInfo]] = {}
        for row in self:
            if row.source in position and row.sink in position:
                pairs.setdefault((position[row.source], position[row.sink]), []).append(row)
        links = [
            Link(*pair, ", ".join(dict.fromkeys(map(_label, rows))), any(row.kind == "flow" for row in rows))
            for pair, rows in sorted(pairs.items(), key=lambda item: max(item[0]))[:_MOST_LINKS]
        ]
        nodes = [f"{name}: {statement_text(self._state.statements[name])}" for name in position]
        legend = "An arrow has its array and distance. A dashed one carries no value."
        if len(names) > len(nodes) or len(pairs) > len(links):
            legend += f" Only {len(links)} arrows among the first {len(nodes)} of {len(names)} statements are drawn."
        return markup(graph(nodes, links), note(legend))


def _distance(row: DependenceInfo) -> str:
    return " ".join(f"({', '.join(map(str, each))})" for each in row.distances or [row.distance] if each)


def _label(row: DependenceInfo) -> str:
    return f"{row.array} {_distance(row)}".rstrip()


@locked
def dependence_table(state: State) -> DependenceTable:
    rows = []
    for edge in edges(state, state.places):
        if occurs(state, edge.relation):
            loops = [node for node, _, _ in edge.common_path() if isinstance(node, Loop)]
            times = edge.relation.apply_domain(edge.source.times(loops)).apply_range(edge.sink.times(loops))
            deltas = state.sizes.given(times.deltas())
            bounds = [constant_bounds(deltas, n) for n in range(deltas.dim(SET))]
            distance = tuple(_direction(*pair) for pair in bounds)
            link = edge.dependence
            names = tuple(loop.name for loop in loops for _ in loop.dims)
            facts = link.kind, link.storage, link.source, link.sink, names, distance
            rows.append(DependenceInfo(*facts, edge.relation, _exact(deltas, bounds)))
    found = DependenceTable(rows)
    found._state = state
    return found


def _exact(deltas: isl.Set, bounds: list[tuple[int | None, int | None]]) -> tuple[tuple[int, ...], ...]:
    if prod(inf if low is None or high is None else high - low + 1 for low, high in bounds) > 100:
        return ()
    found = enumerated(deltas.project_out(PARAM, 0, deltas.dim(PARAM)))
    return tuple(found) if len(found) <= _MOST_DISTANCES else ()


def _direction(low: int | None, high: int | None) -> int | str:
    if low is not None and low >= 0:
        return low if low == high else "+" if low else "0+"
    if high is not None and high <= 0:
        return high if low == high else "-" if high else "0-"
    return "*"


@dataclass(frozen=True, eq=False)
class StatementInfo:
    """`body`, `reads` and `writes` are text. An access through a pointer is `A[...]`."""

    name: str
    iterators: tuple[str, ...]
    domain: isl.Set
    body: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    def __repr__(self) -> str:
        facts = {"domain": _constraints(self.domain), "reads": ", ".join(self.reads), "writes": ", ".join(self.writes)}
        return "\n".join([f"{_instance(self)}: {self.body}", *(f"  {k:6}  {v}" for k, v in facts.items() if v)])


class StatementTable(tuple[StatementInfo, ...], View):
    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "no statements"

    def _html(self, room: int) -> Html:
        def cells(row: StatementInfo) -> list[str]:
            name, body = tag("em", _instance(row)), highlighted(row.body, LOOPS)
            return [name, body, _constraints(row.domain), ", ".join(row.reads), ", ".join(row.writes)]

        rows = map(cells, self)
        return table(["statement", "does", "domain", "reads", "writes"], rows, len(self), "statement", room)


@locked
def statement_table(state: State) -> StatementTable:
    return StatementTable(_info(state.statements[name]) for name in statement_names(state.tree))


def _info(statement: Statement) -> StatementInfo:
    reads, writes = dict[str, None](), dict[str, None]()
    for access in statement.accesses:
        text = expression_text(access.element) if access.element else f"{access.array}[...]"
        (writes if access.writes else reads)[text] = None
    domain = named_set(statement.domain, statement)
    return StatementInfo(statement.name, statement.iterators, domain, statement_text(statement), (*reads,), (*writes,))


def _instance(row: StatementInfo) -> str:
    return f"{row.name}({', '.join(row.iterators)})"


@locked
def _constraints(domain: isl.Set) -> str:
    """isl's text, less the tuple where that only lists the iterators."""
    text = set_text(domain).body
    head, _, constraints = text.partition(" : ")
    if "=" not in head and ";" not in text:
        text = constraints or "once"
    return re.sub(r"x__\w+", lambda name: unescape(name[0]), text)
