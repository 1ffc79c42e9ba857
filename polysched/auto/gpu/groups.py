"""Which nests share a kernel with a reduction, decided on the graph of their conflicts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from math import prod

from polysched.analysis.spans import Span
from polysched.auto.gpu.fusion import MOST_ARRAYS
from polysched.auto.gpu.geometry import Work, chunk, geometry
from polysched.auto.plan import Plan
from polysched.auto.units import Unit, Use, span_of, stride, variable
from polysched.model.arrays import VECTOR_BYTES, magnitude
from polysched.model.index import ONE, ZERO, Index, index
from polysched.model.tree import Loop, Node, Place, statement_names
from polysched.process.libraries import nx

MOST_STATEMENTS = 48
MOST_ORDERS = 24
# Fewer results than this leave most of the device idle under a contraction's tiles.
FEW_RESULTS = 4096


@dataclass(frozen=True, eq=False)
class Member:
    """A unit in a group: for each statement its loops, rows first. `across` is what it accumulates over the rows."""

    unit: Unit
    loops: Mapping[Place, tuple[Loop, ...]]
    rows: int
    across: frozenset[str] = frozenset()

    @cached_property
    def uses(self) -> dict[Place, list[Use]]:
        """In terms of the group's variables: "row 0", "row 1" and so on, and "column 0"."""
        found = {}
        for place, loops in self.loops.items():
            names = {
                variable(x): index(f"row {n}" if n < self.rows else f"column {n - self.rows}")
                for n, x in enumerate(loops)
            }
            found[place] = [use.renamed(names) for use in self.unit.uses[place]]
        return found


@dataclass(frozen=True)
class Group:
    rows: tuple[Span, ...]
    columns: tuple[Span, ...]
    fast: str
    members: tuple[Member, ...]

    @property
    def name(self) -> str:
        return next(member.unit.name for member in self.members if member.unit.accumulations)

    @property
    def uses(self) -> list[Use]:
        return [use for member in self.members for uses in member.uses.values() for use in uses]

    @property
    def across(self) -> frozenset[str]:
        return frozenset().union(*(member.across for member in self.members))


class Grouper:
    """Grows a group from each reduction in turn. `graph` has a node for each nest or group, and stays acyclic."""

    def __init__(self, plan: Plan, nodes: Sequence[Node], units: Mapping[Node, Unit]) -> None:
        self.plan, self.state, self.free = plan, plan.state, dict(units)
        self.order = {node: n for n, node in enumerate(nodes)}
        self.graph: nx.DiGraph[Node] = nx.DiGraph()
        self.graph.add_nodes_from(nodes)
        writer: dict[str, Node] = {}
        readers: dict[str, list[Node]] = {}
        for node in nodes:
            for access in (a for name in statement_names(node) for a in self.state.statements[name].accesses):
                storage = self.state.arrays[access.array].storage
                earlier = [
                    *([writer[storage]] if storage in writer else []),
                    *(readers.pop(storage, []) if access.writes else []),
                ]
                self.graph.add_edges_from((other, node) for other in earlier if other is not node)
                if access.writes:
                    writer[storage] = node
                else:
                    readers.setdefault(storage, []).append(node)

    def groups(self) -> Iterator[Group]:
        """Reductions along contiguous columns go first: one along the other axis can join them, but not the reverse."""
        seeds = [seed for unit in self.free.values() if unit.accumulations and (seed := self._seed(unit))]
        for group in sorted(seeds, key=lambda seed: seed.fast == "rows" or not seed.rows):
            if self.free.pop(home := group.members[0].unit.node, None):
                while grown := self._grown(group, home):
                    group = grown
                yield group

    def _seed(self, unit: Unit) -> Group | None:
        """None for a contraction, which has no operand as large as its loops, and gains more from tiles."""
        place = max(unit.inner, key=lambda place: len(unit.inner[place]))
        every = [*unit.spatial, *unit.inner[place]]
        reads = [use for own in unit.uses.values() for use in own]
        main = max(
            reads,
            key=lambda use: (sum(variable(x) in use.variables for x in every), not use.writes, self._itemsize(use)),
        )
        results = prod(self.plan.estimate(span_of(self.state, loop).extent) for loop in unit.spatial)
        if (
            len(unit.spatial) > 1
            and results > FEW_RESULTS
            and None not in main.subscripts
            and any(variable(x) not in main.variables for x in every)
        ):
            return None
        place = next((p for p, own in unit.uses.items() if main in own and unit.inner[p]), place)

        def distance(loop: Loop) -> tuple[int, int]:
            step = stride(self.state, main, variable(loop))
            return (9, 0) if step in (None, ZERO) else magnitude(step or ZERO)

        rows = sorted(unit.spatial, key=distance, reverse=True)
        order = sorted(range(len(unit.inner[place])), key=lambda n: distance(unit.inner[place][n]), reverse=True)
        order = sorted(order) if unit.is_scan else order  # Its terms keep their order.
        columns = [unit.inner[place][n] for n in order]
        spans = [tuple(span_of(self.state, loop) for loop in loops) for loops in (rows, columns)]
        short = self._count(spans[1]) < self.state.device.warp_size
        by_rows = bool(rows) and (distance(rows[-1]), not short) < (distance(columns[-1]), True)
        by_rows = by_rows and not (unit.is_scan and results < self.state.device.warp_size)
        loops = {p: (*rows, *(inner[n] for n in order if inner)) for p, inner in unit.inner.items()}
        return Group(spans[0], spans[1], "rows" if by_rows else "columns", (Member(unit, loops, len(rows)),))

    def _grown(self, group: Group, home: Node) -> Group | None:
        """The group with one more unit that shares data with it."""
        arrays = {use.array for use in group.uses}
        for node, unit in self.free.items():
            if not (shared := arrays.intersection(use.array for uses in unit.uses.values() for use in uses)):
                continue
            objections = []
            for member in islice(self._members(group, unit), MOST_ORDERS):
                if self._is_linked(group, member):
                    larger = replace(
                        group, members=tuple(sorted([*group.members, member], key=lambda m: self.order[m.unit.node]))
                    )
                    if not (why := self._objection(larger, member, home)):
                        nx.contracted_nodes(self.graph, home, node, self_loops=False, copy=False)
                        del self.free[node]
                        return larger
                    objections.append(why)
            why = objections[0] if objections else "it runs over another shape, or needs other rows than its own"
            for array in shared:
                self.plan.boundaries.setdefault(
                    array, f"{unit.name} cannot join the reduction in {group.name}, since {why}"
                )
        return None

    def _members(self, group: Group, unit: Unit) -> Iterator[Member]:
        """Each way to lay the unit's loops on the group's."""
        count, every = len(group.rows), group.rows + group.columns
        longest = max(unit.inner.values(), key=len)
        if not longest:
            for loops in (*self._orders(unit.spatial, every), *self._orders(unit.spatial, group.rows)):
                yield Member(unit, dict.fromkeys(unit.inner, loops), count)
            return
        for rows in self._orders(unit.spatial, group.rows):
            for columns in self._orders(longest, group.columns):
                order = [longest.index(loop) for loop in columns]
                yield Member(
                    unit, {p: (*rows, *(own[n] for n in order if own)) for p, own in unit.inner.items()}, count
                )
        *starts, last = unit.inner
        if (
            len(unit.accumulations) == 1
            and not any(unit.inner[p] for p in starts)
            and group.fast == "columns"
            and not unit.is_scan
        ):
            for loops in self._orders((*unit.spatial, *longest), every):
                if count and [x for x in loops if x in longest] == list(longest) and set(loops[:count]) <= set(longest):
                    yield Member(unit, {last: loops}, count, frozenset(unit.accumulations))

    def _orders(self, loops: Sequence[Loop], spans: tuple[Span, ...]) -> Iterator[tuple[Loop, ...]]:
        if len(loops) != len(spans):
            return
        if not loops:
            yield ()
        for loop in loops:
            if span_of(self.state, loop) == spans[0]:
                yield from ((loop, *rest) for rest in self._orders([x for x in loops if x is not loop], spans[1:]))

    def _is_linked(self, group: Group, member: Member) -> bool:
        """Whether values pass between the two only within a row, and there are some, or both read one large operand."""
        rows = {f"row {n}" for n in range(len(group.rows))}
        every = rows | {f"column {n}" for n in range(len(group.columns))}
        across, linked = group.across | member.across, False
        for mine in (use for uses in member.uses.values() for use in uses):
            for theirs in group.uses:
                if self.state.arrays[mine.array].storage != self.state.arrays[theirs.array].storage:
                    continue
                if not (mine.writes or theirs.writes):
                    linked |= (mine.array, mine.subscripts) == (
                        theirs.array,
                        theirs.subscripts,
                    ) and mine.variables >= every
                    continue
                axes = [
                    [s if s is None or s.variables & rows else ZERO for s in use.subscripts] for use in (mine, theirs)
                ]
                alone = {name for s in axes[0] if s and len(s.terms) == 1 and isinstance(name := s.terms[0][0], str)}
                if mine.array != theirs.array or mine.array in across or axes[0] != axes[1] or not alone >= rows:
                    return False
                linked = True
        return linked

    def _objection(self, group: Group, member: Member, home: Node) -> str:
        node = member.unit.node
        for a, b in (home, node), (node, home):
            if any(other is not b and nx.has_path(self.graph, other, b) for other in self.graph.successors(a)):
                return "another nest has to run between them"
        if (
            sum(len(m.loops) for m in group.members) > MOST_STATEMENTS
            or len({u.array for u in group.uses if self.state.arrays[u.array].role != "temporary"}) > MOST_ARRAYS
        ):
            return "the kernel would have too many statements or arrays"
        along = f"row {len(group.rows) - 1}" if group.fast == "rows" else f"column {len(group.columns) - 1}"
        for use in (use for uses in member.uses.values() for use in uses):
            steps = {
                name: stride(self.state, use, name) for name in use.variables if name.startswith(("row ", "column "))
            }
            large = (
                len(steps) == len(group.rows) + len(group.columns) and self.state.arrays[use.array].role != "temporary"
            )
            if large and steps.get(along) not in (ONE, -ONE) and {ONE, -ONE} & set(steps.values()):
                return f"it would touch {use.array} with a stride"
        phases = _phases(group)
        itemsize = max(
            self._itemsize(use)
            for use in group.uses
            if any(x.startswith("column ") for x in use.variables) or not use.writes
        )
        work = Work(
            self._count(group.rows),
            self._count(group.columns, bool(group.rows) and group.fast == "columns"),
            group.fast,
            max(VECTOR_BYTES // itemsize, 1),
            itemsize,
            scans=any(m.unit.is_scan for m in group.members),
        )
        words = -(-itemsize // 4) * (bool(phases > 1) + 2 * len(group.across))
        shape = geometry(replace(work, words=words), self.state.device)
        if group.across and not shape.holds:
            return "a row of partial results does not fit on chip"
        if not shape.holds and chunk(shape, self.state.device) and shape.blocks < self.state.device.multiprocessors:
            if phases > 1:
                return "the reduction takes many blocks, and they cannot wait for one another"
            if work.scans and sum(bool(m.unit.accumulations) for m in group.members) > 1:
                return "a scan over many blocks takes several kernels"
        return ""

    def _count(self, spans: Sequence[Span], short: bool = False) -> int:
        """Unknown columns count as `short` where a version of the kernel will be made for that case."""
        count = prod((span.extent for span in spans), start=ONE)
        return self.plan.estimate(count, 1024 if short else None)

    def _itemsize(self, use: Use) -> int:
        return self.state.arrays[use.array].dtype.itemsize


def _phases(group: Group) -> int:
    """How often the columns must be gone through: again to use a whole row's result, or to overwrite other columns."""
    read: dict[Use, int] = {}
    ready: dict[str, tuple[int, tuple[Index | None, ...] | None]] = {}
    most = 0
    for member in group.members:
        for place, uses in member.uses.items():
            has_columns = len(member.loops[place]) > member.rows
            phase = 0
            for use in uses:
                if use.array in ready and not (use.array in member.unit.accumulations and has_columns):
                    written, subscripts = ready[use.array]
                    phase = max(
                        phase, written + (subscripts is not None and (not has_columns or subscripts != use.subscripts))
                    )
            target = uses[-1]
            for use, when in read.items() if has_columns else ():
                phase = max(phase, when + (use.subscripts != target.subscripts)) if use.array == target.array else phase
            read |= {use: max(phase, read.get(use, 0)) for use in uses[:-1] if has_columns}
            reduces = has_columns and target.array in member.unit.accumulations and not member.across
            ready[target.array] = phase + reduces, target.subscripts if has_columns and not reduces else None
            most = max(most, phase + 1 if has_columns else 0)
    return most
