"""Which nests share a kernel with a reduction.

    for i: for j: s[i] += x[i, j]               rows: i, columns: j
    for k: for l: y[k, l] = x[k, l] / s[k]      joins it, with k as its rows and l as its columns

A group starts from one reduction, its seed. A nest joins if its loops can be laid on the group's rows and columns so
that values pass only within a row, and if no other nest has to run between them.
"""

from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, product
from math import prod

from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users
from polysched.analysis.spans import Span
from polysched.auto.gpu.contractions.pair_loops import row_of_pairs
from polysched.auto.gpu.fusion import MOST_ARRAYS
from polysched.auto.gpu.reductions.geometry import are_few_for_a_scan, geometry, is_better_apart
from polysched.auto.gpu.reductions.row_nests import LoopAccess, RowNest, address, span_of, stride, variable
from polysched.auto.nests import accesses_under
from polysched.auto.plan import Plan
from polysched.cost.gpu_time import filling_blocks
from polysched.cost.integers import ceil_div
from polysched.cost.shapes.row_tiles import Geometry, RowWork, tiles_beat_teams
from polysched.cost.workload import LARGE, UNKNOWN_EXTENT
from polysched.model.arrays import VECTOR_BYTES, magnitude
from polysched.model.index import ONE, ZERO, Index, index
from polysched.model.state import State
from polysched.model.tree import Loop, Node, Place
from polysched.process.libraries import nx

# Each nest that joins is compared with all the statements so far.
MOST_STATEMENTS = 48
# So many ways to lay the loops of a nest on a group are tried.
MOST_ORDERS = 24


@dataclass(frozen=True, eq=False)
class Member:
    """A nest in a group: for each statement its loops, rows first. `across` is what it accumulates over the rows."""

    nest: RowNest
    loops: Mapping[Place, tuple[Loop, ...]]
    rows: int
    across: frozenset[str] = frozenset()

    @property
    def row_loops(self) -> list[str]:
        return [loop.name for loop in next(iter(self.loops.values()))[: self.rows]]

    @cached_property
    def uses(self) -> dict[Place, list[LoopAccess]]:
        """In terms of the group's variables: "row 0", "row 1" and so on, and "column 0"."""
        found = {}
        for place, loops in self.loops.items():
            axes = [*_axes("row", loops[: self.rows]), *_axes("column", loops[self.rows :])]
            names = dict(zip(map(variable, loops), map(index, axes), strict=True))
            found[place] = [use.renamed(names) for use in self.nest.uses[place]]
        return found


@dataclass(frozen=True)
class Group:
    """Nests that become one kernel. Memory is contiguous along the `fast` axis, "rows" or "columns".

    The `misfits` share data with it, but their loops have another shape. If it `needs_one_pass`, its rows are too few
    for a block each, so it has to come apart unless its folds can share a pass.
    """

    rows: tuple[Span, ...]
    columns: tuple[Span, ...]
    fast: str
    members: tuple[Member, ...]
    in_memory_order: tuple[Span, ...]
    misfits: tuple[RowNest, ...] = ()
    needs_one_pass: bool = False

    @property
    def name(self) -> str:
        return next(member.nest.name for member in self.members if member.nest.accumulations)

    @property
    def uses(self) -> list[LoopAccess]:
        return [use for member in self.members for uses in member.uses.values() for use in uses]

    @property
    def statements(self) -> dict[str, list[str]]:
        """Each with its loops, as `fuse_rows` takes them."""
        places = (item for member in self.members for item in member.loops.items())
        return {place.leaf.statement: [loop.name for loop in loops] for place, loops in places}

    @property
    def has_chain(self) -> bool:
        """Whether a fold needs the result of another."""
        folding = (place for member in self.members if member.nest.accumulations for place in member.loops)
        return any(map(_phase_of_each(self).get, folding))

    @property
    def across(self) -> frozenset[str]:
        return frozenset().union(*(member.across for member in self.members))


class Grouper:
    """Grows a group from each reduction in turn. `graph` has a node for each nest or group, and stays acyclic.

    The statements that are `unchained` are known to share no pass with the folds before them.
    """

    def __init__(self, plan: Plan, nodes: Sequence[Node], nests: Mapping[Node, RowNest], unchained: Set[str]) -> None:
        self.plan, self.state, self.free, self.unchained = plan, plan.state, dict(nests), unchained
        self.order = {node: n for n, node in enumerate(nodes)}
        self.graph: nx.DiGraph[Node] = nx.DiGraph()
        self.graph.add_nodes_from(nodes)
        writer: dict[str, Node] = {}
        readers: dict[str, list[Node]] = {}
        for node in nodes:
            for access in accesses_under(self.state, node):
                storage = self.state.arrays[access.array].storage
                earlier = [writer[storage]] if storage in writer else []
                if access.writes:
                    earlier += readers.pop(storage, [])
                    writer[storage] = node
                else:
                    readers.setdefault(storage, []).append(node)
                self.graph.add_edges_from((other, node) for other in earlier if other is not node)

    def groups(self) -> Iterator[Group]:
        """Reductions along contiguous columns go first: one along the other axis can join them, but not the reverse."""
        seeds = [seed for nest in self.free.values() if nest.accumulations and (seed := self._seed(nest))]
        for group in sorted(seeds, key=lambda seed: seed.fast == "rows" or not seed.rows):
            if self.free.pop(seed_node := group.members[0].nest.node, None):
                while grown := self._grown(group, seed_node):
                    group = grown
                arrays = {use.array for use in group.uses}
                sharing = (nest for nest in self.free.values() if not arrays.isdisjoint(nest.arrays))
                misfits = tuple(nest for nest in sharing if not any(self._members(group, nest)))
                needs_one_pass = _phases(group) > 1 and self._is_better_apart(group, self._geometry(group))
                yield replace(group, misfits=misfits, needs_one_pass=needs_one_pass)

    def _seed(self, nest: RowNest) -> Group | None:
        """None for a contraction, which has no operand as large as its loops, and gains more from tiles."""
        place = max(nest.inner, key=lambda place: len(nest.inner[place]))
        variables = set(map(variable, (*nest.spatial, *nest.inner[place])))
        uses = [use for own in nest.uses.values() for use in own]
        results = prod(self.plan.iterations([loop.name]) for loop in nest.spatial)
        # Between an operand of the rows and one of the terms, the latter leads where the rows are too few for a device.
        are_few = results < self.state.device.multiprocessors * self.state.device.lanes
        terms = set(map(variable, nest.inner[place] if are_few else ()))

        def weight(use: LoopAccess) -> tuple[int, bool, int, int]:
            return len(use.variables & variables), not use.writes, self._itemsize(use), len(use.variables & terms)

        main = max(uses, key=weight)
        is_reused = None not in main.subscripts and not variables <= main.variables
        if len(nest.spatial) > 1 and is_reused and not row_of_pairs(self.plan, place):
            depth = self.plan.iterations((loop.name for loop in nest.inner[place]), UNKNOWN_EXTENT)
            if tiles_beat_teams(results, depth, self._itemsize(main), self.state.device):
                return None
        place = next((p for p, own in nest.uses.items() if main in own and nest.inner[p]), place)

        def distance(loop: Loop) -> tuple[int, int]:
            """The magnitude of the main operand's stride. Where it has none, more than any other."""
            step = stride(self.state, main, variable(loop))
            return (9, 0) if step in (None, ZERO) else magnitude(step or ZERO)

        rows = sorted(nest.spatial, key=distance, reverse=True)
        order = sorted(range(len(nest.inner[place])), key=lambda n: distance(nest.inner[place][n]), reverse=True)
        order = sorted(order) if nest.is_scan else order  # Its terms keep their order.
        columns = [nest.inner[place][n] for n in order]
        row_spans, column_spans = (tuple(span_of(self.state, loop) for loop in loops) for loops in (rows, columns))

        # Threads run along the axis with the shorter stride. In a tie, as in a sliding window, along the rows if those
        # fill the device, since threads then combine nothing, or if the columns fill no warp.
        warp, fast = self.state.device.warp_size, "columns"
        # All pairs have no operand to follow, and their columns give more threads than a few rows do.
        may_be_pairs = results <= self._count(column_spans) and main.array not in self.plan.partials
        is_pairs = may_be_pairs and row_of_pairs(self.plan, place)
        is_narrow_scan = nest.is_scan and are_few_for_a_scan(results, self._itemsize(main))
        if rows and not is_pairs and not is_narrow_scan:
            down, along = distance(rows[-1]), distance(columns[-1])
            slides = down == magnitude(ONE) and not nest.is_scan
            fills = slides and results >= filling_blocks(self.state.device, warp) * warp
            if down < along or (down == along and (fills or self._count(column_spans) < warp)):
                fast = "rows"
        loops = {p: (*rows, *(inner[n] for n in order if inner)) for p, inner in nest.inner.items()}
        in_memory = tuple(span_of(self.state, loop) for loop in sorted([*rows, *columns], key=distance, reverse=True))
        return Group(row_spans, column_spans, fast, (Member(nest, loops, len(rows)),), in_memory)

    def _grown(self, group: Group, seed_node: Node) -> Group | None:
        """The group with one more nest that shares data with it."""
        arrays = {use.array for use in group.uses}
        for node, nest in self.free.items():
            if arrays.isdisjoint(nest.arrays):
                continue
            objections = []
            for member in islice(self._members(group, nest), MOST_ORDERS):
                if self._is_linked(group, member):
                    members = sorted([*group.members, member], key=lambda member: self.order[member.nest.node])
                    larger = replace(group, members=tuple(members))
                    if not (why := self._objection(larger, member, seed_node) or self._objection_on_chip(larger)):
                        nx.contracted_nodes(self.graph, seed_node, node, self_loops=False, copy=False)
                        del self.free[node]
                        return larger
                    objections.append(why)
            why = objections[0] if objections else "it runs over another shape, or needs other rows than its own"
            reason = f"{nest.name} cannot join the reduction in {group.name}, since {why}"
            for array in arrays & nest.arrays:
                self.plan.boundaries.setdefault(array, reason)
        return None

    def _members(self, group: Group, nest: RowNest) -> Iterator[Member]:
        """Each way to lay the nest's loops on the group's."""
        count, every = len(group.rows), group.rows + group.columns
        longest = max(nest.inner.values(), key=len)
        if not longest:
            for loops in (*self._orders(nest.spatial, every), *self._orders(nest.spatial, group.rows)):
                yield Member(nest, dict.fromkeys(nest.inner, loops), count)
            return
        for rows in self._orders(nest.spatial, group.rows):
            for columns in self._orders(longest, group.columns):
                order = [longest.index(loop) for loop in columns]
                laid = {place: (*rows, *(own[n] for n in order if own)) for place, own in nest.inner.items()}
                yield Member(nest, laid, count)
        # A lone sum may also run across the group's rows, with a result for each column.
        *starts, last = nest.inner
        is_lone_sum = len(nest.accumulations) == 1 and not nest.is_scan and not any(map(nest.inner.get, starts))
        if is_lone_sum and group.fast == "columns":
            for loops in self._orders((*nest.spatial, *longest), every):
                if count and [x for x in loops if x in longest] == list(longest) and set(loops[:count]) <= set(longest):
                    yield Member(nest, {last: loops}, count, frozenset(nest.accumulations))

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
        rows, columns = set(_axes("row", group.rows)), set(_axes("column", group.columns))
        across, linked = group.across | member.across, False
        for mine, theirs in product(chain(*member.uses.values()), group.uses):
            if self.state.arrays[mine.array].storage != self.state.arrays[theirs.array].storage:
                continue
            # The rows of a nest are parallel, so no other row touches what one of them writes at the same address.
            is_same = _is_same_element(self.state, mine, theirs)
            if not (mine.writes or theirs.writes):
                linked |= (is_same or mine == theirs) and mine.variables >= rows | columns
            elif mine.array not in across and (is_same or _in_one_row(mine, theirs, rows)):
                linked = True
            else:
                return False
        return linked

    def _objection(self, group: Group, member: Member, seed_node: Node) -> str:
        """Why the new `member` should not be in the group, if there is a reason."""
        node, arrays = member.nest.node, self.state.arrays
        for first, second in (seed_node, node), (node, seed_node):
            others = (other for other in self.graph.successors(first) if other is not second)
            if any(nx.has_path(self.graph, other, second) for other in others):
                return "another nest has to run between them"
        in_memory = {use.array for use in group.uses if arrays[use.array].role != "temporary"}
        if len(group.statements) > MOST_STATEMENTS or len(in_memory) > MOST_ARRAYS:
            return "the kernel would have too many statements or arrays"
        rows, columns = _axes("row", group.rows), _axes("column", group.columns)
        fast = (rows if group.fast == "rows" else columns)[-1]
        for use in chain(*member.uses.values()):
            if use.array in in_memory and use.variables >= {*rows, *columns}:
                contiguous = {axis for axis in (*rows, *columns) if stride(self.state, use, axis) in (ONE, -ONE)}
                if contiguous and fast not in contiguous:
                    return f"it would touch {use.array} with a stride"
        return ""

    def _geometry(self, group: Group) -> Geometry:
        phases, columns = _phases(group), _axes("column", group.columns)
        uses = (use for use in group.uses if not use.writes or use.variables.intersection(columns))
        itemsize = max(map(self._itemsize, uses))
        # Contiguous columns of unknown number will get a version of the kernel for short rows.
        length = self._count(group.columns, UNKNOWN_EXTENT if group.rows and group.fast == "columns" else LARGE)
        width, scans = max(VECTOR_BYTES // itemsize, 1), any(member.nest.is_scan for member in group.members)
        words = ceil_div(itemsize, 4) * ((phases > 1) + 2 * len(group.across))
        work = RowWork(self._count(group.rows), length, group.fast, width, itemsize, words, scans, phases=phases)
        return geometry(work, self.state.device)

    def _objection_on_chip(self, group: Group) -> str:
        """Why the group's rows could not be shared out well, if there is a reason."""
        shape = self._geometry(group)
        work = shape.work
        if group.across and not shape.holds:
            return "a row of partial results does not fit on chip"
        if self._is_better_apart(group, shape):
            if work.phases > 1 and not self._may_take_one_pass(group):
                return "the reduction takes many blocks, and they cannot wait for one another"
            if work.scans and sum(bool(member.nest.accumulations) for member in group.members) > 1:
                return "a scan over many blocks takes several kernels"
            if _feeds_a_scan(group):
                return "a scan over many blocks needs all of its terms beforehand"
        return ""

    def _is_better_apart(self, group: Group, shape: Geometry) -> bool:
        """Partial results of unknown number are few."""
        are_few = not all(self.plan.knows(span.extent) for span in group.columns) and self._has_partials(group)
        return (shape.work.scans or not are_few) and is_better_apart(shape)

    def _has_partials(self, group: Group) -> bool:
        return any(use.array in self.plan.partials for use in group.uses)

    def _may_take_one_pass(self, group: Group) -> bool:
        """Whether all that waits for a result of the row is a fold, or a temporary that one reads."""
        has_scan = any(member.nest.is_scan for member in group.members)
        if has_scan or self._has_partials(group) or not self.unchained.isdisjoint(group.statements):
            return False
        waiting = (place for place, phase in _phase_of_each(group).items() if phase)
        return all(_serves_a_fold(self.state, place) for place in waiting)

    def _count(self, spans: Sequence[Span], unknown: int = LARGE) -> int:
        return self.plan.estimate(prod((span.extent for span in spans), start=ONE), unknown)

    def _itemsize(self, use: LoopAccess) -> int:
        return self.state.arrays[use.array].dtype.itemsize


def _axes(kind: str, loops: Sized) -> list[str]:
    return [f"{kind} {n}" for n in range(len(loops))]


def _is_same_element(state: State, first: LoopAccess, second: LoopAccess) -> bool:
    """A reshape spells it with other subscripts."""
    at = address(state, first)
    return first.array == second.array and at is not None and at == address(state, second)


def _in_one_row(first: LoopAccess, second: LoopAccess, rows: set[str]) -> bool:
    """Whether the two can meet only in one row: their subscripts that follow the rows agree, and fix the row."""
    mine, theirs = ([s if s is None or s.variables & rows else ZERO for s in use.subscripts] for use in (first, second))
    alone = {subscript.terms[0][0] for subscript in mine if subscript and len(subscript.terms) == 1}
    return first.array == second.array and mine == theirs and alone >= rows


def _serves_a_fold(state: State, place: Place) -> bool:
    """Whether the statement folds, or makes a temporary that a fold reads."""
    statement = state.statements[place.leaf.statement]
    target = state.arrays[statement.accesses[-1].array]
    using = users(state, target.name) if target.role == "temporary" else [place]
    return any(update_of(state.statements[user.leaf.statement].body) for user in using)


def _feeds_a_scan(group: Group) -> bool:
    """Whether a nest writes, column by column, what a later one scans."""
    written = set[str]()
    for member in group.members:
        uses = [use for place, own in member.uses.items() if len(member.loops[place]) > member.rows for use in own]
        if member.nest.is_scan and any(use.array in written and not use.writes for use in uses):
            return True
        written.update(use.array for use in uses if use.writes)
    return False


def _phases(group: Group) -> int:
    """How often the columns must be gone through: again to use a whole row's result, or to overwrite other columns."""
    return max(_phase_of_each(group).values(), default=-1) + 1


def _phase_of_each(group: Group) -> dict[Place, int]:
    """For each statement that has columns, the first time through them at which it can run."""
    # The last phase of each read. For each array, the phase from which it is ready, and the column that was written.
    read: dict[LoopAccess, int] = {}
    ready: dict[str, tuple[int, tuple[Index | None, ...] | None]] = {}
    found = {}
    for member in group.members:
        for place, uses in member.uses.items():
            has_columns, target, phase = len(member.loops[place]) > member.rows, uses[-1], 0
            for use in uses:
                if use.array in ready and not (use.array in member.nest.accumulations and has_columns):
                    written, column = ready[use.array]
                    needs_others = column is not None and (not has_columns or column != use.subscripts)
                    phase = max(phase, written + needs_others)
            if not has_columns:
                ready[target.array] = phase, None
                continue
            for use, when in read.items():
                if use.array == target.array:
                    phase = max(phase, when + (use.subscripts != target.subscripts))
            read |= {use: max(phase, read.get(use, 0)) for use in uses[:-1]}
            reduces = target.array in member.nest.accumulations and not member.across
            ready[target.array] = (phase + 1, None) if reduces else (phase, target.subscripts)
            found[place] = phase
    return found
