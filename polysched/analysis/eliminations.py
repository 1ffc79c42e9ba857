"""Loop nests in which each pivot, once it is final, updates the rows or columns that come after it.

    for i:                                      for k:
      for j < i:                                  for i > k:
        for k < j:                      ->          D: a[i, k] /= a[k, k]
          U: a[i, j] -= a[i, k] * a[k, j]         for i > k, for j > k:
        D: a[i, j] /= a[j, j]                       U: a[i, j] -= a[i, k] * a[k, j]

However the source nests them, such statements can run pivot by pivot, as on the right. The pivot of an update is the
coordinate that its target does not move with. Any other statement has the pivot of those that read its result. Whether
that order is right is asked of the dependences, so it does not matter what the statements compute.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import product

import islpy as isl

from polysched.analysis.coordinates import coordinates
from polysched.analysis.dependences import Kind, edges, occurs
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function
from polysched.model.expressions import loads_of, variables_of
from polysched.model.index import Index
from polysched.model.state import State, memoized
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place, statement_names
from polysched.polyhedra.sets import constant_bounds
from polysched.process.libraries import nx

# The dependences among more statements than this take seconds to find.
MOST_STATEMENTS = 24


@dataclass(frozen=True)
class Axis:
    """A coordinate beside the pivot. No value passes along one that `is_free`, as along the columns of a right side."""

    iterator: str
    value: Index
    is_free: bool


@dataclass(frozen=True, eq=False)
class Member:
    """Instances of a statement, and their coordinates by their part. Those are in terms of its iterators."""

    statement: str
    instances: isl.Set
    pivot: Index
    batch: tuple[Axis, ...]
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Elimination:
    """The `members` in the order in which they run at one pivot, and the loop's other statements around them all.

    Those come in groups that can run one after another. The pivots go up, or down if they are `falling`.
    The updates in `backwards` take their terms in the opposite order.
    """

    members: tuple[Member, ...]
    falling: bool
    backwards: tuple[str, ...]
    before: tuple[frozenset[str], ...]
    after: tuple[frozenset[str], ...]


@dataclass(frozen=True)
class _Link:
    """The dependent pairs of two statements, in one run of the loop."""

    source: str
    sink: str
    kind: Kind
    pairs: isl.Map


def has_updates(state: State, loop: Loop) -> bool:
    """Whether some statement in it looks like an elimination's update. This asks nothing of the dependences."""
    names = statement_names(loop)
    if any(len(state.leaves[name]) > 1 or not isinstance(state.statements[name].body, Assign) for name in names):
        return False
    nest = _Nest(state, loop)
    return any(nest.direction(name) is not None for name in names)


@memoized
def elimination(state: State, loop: Loop) -> Elimination | None:
    """None if no update under `loop` is of this kind. Raises `IllegalSchedule` if one is, but must keep its order."""
    names = statement_names(loop)
    if len(names) > MOST_STATEMENTS or any(len(state.leaves[name]) > 1 for name in names):
        return None
    if not all(isinstance(state.statements[name].body, Assign) for name in names):
        return None
    nest = _Nest(state, loop)
    updates = {name: falling for name in names if (falling := nest.direction(name)) is not None}
    if not updates:
        return None
    links = list(nest.links())
    graph = nx.DiGraph([(link.source, link.sink) for link in links])
    graph.add_nodes_from(names)
    feeding = [name for name in updates if nest.feeds_itself(name, graph, links)]
    if not feeding:
        return None
    main = max(feeding, key=lambda name: len(nest.own[name]))

    # A second system that the same pivots solve, such as a right side, goes along.
    downstream = {main} | nx.descendants(graph, main)
    upstream = {name for end in feeding if end in downstream for name in {end} | nx.ancestors(graph, end)}
    members = [name for name in names if name in downstream and name in upstream]
    links = [link for link in links if link.source in members and link.sink in members]
    for name in members:
        if nest.spans_a_line(name, updates[main]):
            raise IllegalSchedule(f"finds that at each pivot {name} needs a whole row or column, with all its updates")
        if name in feeding and nest.overwrites_operands(name, links):
            raise IllegalSchedule(f"finds that later pivots change the row or column that {name} reads at each pivot")
    pivots = nest.pivots(members, links)
    backwards = nest.backwards(pivots, links, updates[main])
    batch = max(len(nest.unshared(main)), len(nest.own[main]) - 3)
    seeds = ({name: x} for name in feeding if name in members for x in nest.free(name))
    free = {pair for seed in seeds for pair in nest.matching(seed, links).items()}
    groups = [group for group in _in_order(graph, names) if group.isdisjoint(members)]
    return Elimination(
        _at_one_pivot(state, [nest.member(name, pivots[name], batch, free) for name in members], links),
        updates[main],
        backwards,
        before=tuple(group for group in groups if group <= upstream),
        after=tuple(group for group in groups if not group <= upstream),
    )


def _in_order(graph: "nx.DiGraph[str]", names: Sequence[str]) -> list[frozenset[str]]:
    """The cycles of dependences, and the statements in none, each after all that it waits for."""
    cycles = nx.condensation(graph)
    groups = {node: frozenset(cycles.nodes[node]["members"]) for node in cycles}
    order = nx.lexicographical_topological_sort(cycles, key=lambda node: min(map(names.index, groups[node])))
    return [groups[node] for node in order]


class _Nest:
    """`own` has each statement's coordinates, without those that have one value in a run of `loop`."""

    def __init__(self, state: State, loop: Loop) -> None:
        self.state, self.places = state, state.places_under(loop)
        self.outer = self.places[0].loops_above(loop)
        self.own = {place.leaf.statement: self._own(place) for place in self.places}
        self.written = {self._body(name).target.array for name in self.own}

    def _own(self, place: Place) -> dict[str, Index]:
        statement = self.state.statements[place.leaf.statement]
        around = (from_function(value, statement.iterators) for value in place.values(self.outer))
        fixed = {variable for value in around for variable in value.variables}
        for position, iterator in enumerate(statement.iterators):
            least, most = constant_bounds(statement.domain, position)
            if least is not None and least == most:
                fixed.add(iterator)
        values = coordinates(self.state, statement.name).values
        written = variables_of(self._body(statement.name).target)
        for iterator, subscript in product(values.keys() - written, values.keys() & written):
            if statement.domain.is_subset(statement.function(values[iterator] - values[subscript]).zero_set()):
                fixed.add(iterator)  # It is another name for that subscript.
        return {x: value for x, value in values.items() if x not in fixed}

    def _body(self, name: str) -> Assign:
        body = coordinates(self.state, name).body
        assert isinstance(body, Assign)
        return body

    def _function(self, name: str, iterator: str) -> isl.PwAff:
        return self.state.statements[name].function(self.own[name][iterator])

    def depths(self, name: str) -> list[str]:
        """The coordinates along which a statement writes one element again and again."""
        return [iterator for iterator in self.own[name] if iterator not in variables_of(self._body(name).target)]

    def _sides(self, name: str, iterator: str, pivot: str) -> set[bool]:
        """Where a coordinate may lie: below the pivot (True), or above it (False)."""
        value, at = self._function(name, iterator), self._function(name, pivot)
        sides = {True: value.lt_set(at), False: value.gt_set(at)}
        domain = self.state.statements[name].domain
        return {side for side, points in sides.items() if occurs(self.state, domain.intersect(points))}

    def free(self, name: str) -> list[str]:
        """The coordinates that an update has in common with each operand that the loop writes."""
        loads = (load for load in loads_of(self._body(name).value) if load.array in self.written)
        common = set(self.own[name]).intersection(*map(variables_of, loads))
        return [iterator for iterator in self.own[name] if iterator in common]

    def unshared(self, name: str) -> set[str]:
        """The coordinates that all of an update's operands have."""
        return set(self.own[name]).intersection(*map(variables_of, loads_of(self._body(name).value)))

    def direction(self, name: str) -> bool | None:
        """Whether an update goes to the rows below its pivot (True), or above. None for a statement of another kind."""
        if len(depths := self.depths(name)) != 1:
            return None
        free = self.free(name)
        sides = [self._sides(name, iterator, depths[0]) for iterator in self.own[name] if iterator not in free]
        one_sided = {side for found in sides if len(found) == 1 for side in found}
        return one_sided.pop() if len(one_sided) == 1 else None

    def spans_a_line(self, name: str, falling: bool) -> bool:
        """Whether it sums or searches along another coordinate than the pivot, as a norm or a choice of a row does."""
        others = [iterator for iterator in self.own[name] if iterator not in self.depths(name)]
        for depth in self.depths(name) if others else ():
            if not any(self._sides(name, iterator, depth) <= {falling} for iterator in others):
                return True
        return False

    def links(self) -> Iterator[_Link]:
        for edge in edges(self.state, self.places):
            if occurs(self.state, pairs := edge.within(self.outer)):
                yield _Link(edge.dependence.source, edge.dependence.sink, edge.dependence.kind, pairs)

    def feeds_itself(self, name: str, graph: "nx.DiGraph[str]", links: Iterable[_Link]) -> bool:
        """Whether what an update computes comes back to it as an operand."""
        if nx.descendants(graph, name) & nx.ancestors(graph, name):
            return True
        own = (link for link in links if link.kind == "flow" and link.source == link.sink == name)
        return any(occurs(self.state, link.pairs.subtract(self._same_target(name, link.pairs))) for link in own)

    def overwrites_operands(self, name: str, links: Iterable[_Link]) -> bool:
        """Whether an update goes on to change what it has read at an earlier pivot, as in Gauss-Jordan elimination."""
        pivot = self._function(name, self.depths(name)[0])
        own = (link.pairs for link in links if link.kind == "anti" and link.source == link.sink == name)
        elsewhere = (pairs.subtract(self._same_target(name, pairs)) for pairs in own)
        return any(occurs(self.state, pairs.subtract(pivot.eq_map(pivot))) for pairs in elsewhere)

    def _same_target(self, name: str, pairs: isl.Map) -> isl.Map:
        for iterator in self.own[name]:
            if iterator not in self.depths(name):
                pairs = pairs.intersect(self._function(name, iterator).eq_map(self._function(name, iterator)))
        return pairs

    def pivots(self, members: Sequence[str], links: Sequence[_Link]) -> dict[str, str]:
        """The coordinate that is each member's pivot."""
        pivots = self.matching({name: self.depths(name)[0] for name in members if self.depths(name)}, links)
        if missing := [name for name in members if name not in pivots]:
            raise IllegalSchedule(f"cannot tell to which pivot {missing[0]} belongs")
        return {name: pivots[name] for name in members}

    def matching(self, known: Mapping[str, str], links: Sequence[_Link]) -> dict[str, str]:
        """A coordinate of the `known` statements, and for each that they wait for, the one that always equals it.

        A statement whose result nobody reads, such as a check, goes with the one that overwrites its operand.
        """
        found = dict(known)
        for some in [link for link in links if link.kind == "flow"], links:
            sinks = list(found)
            for sink in sinks:  # The list grows on the way.
                for link in some:
                    if link.sink == sink and link.source not in found and (equal := self._equal(link, found[sink])):
                        found[link.source] = equal
                        sinks.append(link.source)
        return found

    def _equal(self, link: _Link, coordinate: str) -> str | None:
        """The coordinate of the source that equals one of the sink in every pair."""
        at = self._function(link.sink, coordinate)
        for iterator in self.own[link.source]:
            if not occurs(self.state, link.pairs.subtract(self._function(link.source, iterator).eq_map(at))):
                return iterator
        return None

    def backwards(self, pivots: Mapping[str, str], links: Iterable[_Link], falling: bool) -> tuple[str, ...]:
        """The updates whose own terms go against the pivots. Raises if any other dependence does."""
        found = dict[str, None]()
        for link in links:
            early, late = (self._function(name, pivots[name]) for name in (link.source, link.sink))
            if occurs(
                self.state, against := link.pairs.intersect(early.lt_map(late) if falling else early.gt_map(late))
            ):
                if link.source != link.sink or not against.is_subset(self._same_target(link.source, against)):
                    raise IllegalSchedule(f"finds that {link.sink} waits for what {link.source} does at a later pivot")
                found[link.source] = None
        return tuple(found)

    def member(self, name: str, pivot: str, batch: int, free: Set[tuple[str, str]]) -> Member:
        """`free` has pairs of a statement and a coordinate. The first so many of this one's are its `batch`."""
        beside = [iterator for iterator in self.own[name] if self._sides(name, iterator, pivot)]
        axes = [Axis(iterator, self.own[name][iterator], (name, iterator) in free) for iterator in beside]
        leading = [axis for axis in axes if axis.is_free][:batch]
        others = [axis for axis in axes if axis not in leading]
        if len(leading) < batch or len(others) > 2:
            raise IllegalSchedule(f"finds that {name} has other axes than the update")
        return Member(name, self.state.statements[name].domain, self.own[name][pivot], tuple(leading), tuple(others))


def _at_one_pivot(state: State, members: Sequence[Member], links: Iterable[_Link]) -> tuple[Member, ...]:
    """The members in order. One whose instance on the diagonal serves its others is parted in two."""
    pivots = {one.statement: state.statements[one.statement].function(one.pivot) for one in members}
    links = (replace(x, pairs=x.pairs.intersect(pivots[x.source].eq_map(pivots[x.sink]))) for x in links)
    links = [link for link in links if occurs(state, link.pairs)]
    for is_parted in False, True:
        parts = [part for one in members for part in (_parted(state, one) if is_parted else [one])]
        graph: nx.DiGraph[int] = nx.DiGraph()
        graph.add_nodes_from(range(len(parts)))
        for link, (first, source), (second, sink) in product(links, enumerate(parts), enumerate(parts)):
            if (source.statement, sink.statement) != (link.source, link.sink):
                continue
            if occurs(state, link.pairs.intersect_domain(source.instances).intersect_range(sink.instances)):
                graph.add_edge(first, second)
        if nx.is_directed_acyclic_graph(graph):
            return tuple(parts[n] for n in nx.lexicographical_topological_sort(graph))
    waiting = parts[nx.find_cycle(graph)[0][0]].statement
    raise IllegalSchedule(f"finds that at one pivot, {waiting} waits for its own results")


def _parted(state: State, member: Member) -> list[Member]:
    """The instances of a member with one axis whose coordinate is the pivot, and the others."""
    if len(member.axes) != 1 or member.axes[0].is_free:
        return [member]
    on_diagonal = state.statements[member.statement].function(member.axes[0].value - member.pivot).zero_set()
    first = replace(member, instances=member.instances.intersect(on_diagonal), axes=())
    rest = replace(member, instances=member.instances.subtract(on_diagonal))
    return [part for part in (first, rest) if not part.instances.is_empty()]
