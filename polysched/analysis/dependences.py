"""Exact dependences between statement instances, and which loops of a tree carry them.

    for t:                          flow:  S[t, i] -> S[t + 1, i - 1]
      for i:                        anti:  S[t, i] -> S[t, i + 1]
        S: a[i] = f(a[i + 1])

A `Dependence` belongs to the program, and an `Edge` is its part between two leaves of a tree. A loop carries the pairs
that lie in one iteration of the loops around it, and in different iterations of its own: here `t` carries the flow,
and `i` the anti-dependence. `carried` is how to ask. A loop that carries nothing is parallel.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby, permutations, product
from typing import Literal, TypeVar

import islpy as isl

from polysched.analysis.accesses import Touch, anywhere, are_apart, sharpest_touch, storage_touch, touch
from polysched.analysis.dataflow import check_pairs, last_writes, reaching
from polysched.analysis.execution_order import order_tree
from polysched.analysis.scatters.writes import atomic_mark
from polysched.errors import BudgetExceeded
from polysched.model.arrays import Array
from polysched.model.flattening import Flattening
from polysched.model.index import TRUE, Index
from polysched.model.state import State, memoized
from polysched.model.statements import Access, Statement
from polysched.model.tree import Loop, Node, Place, shared_loops
from polysched.polyhedra.context import budget, if_possible, is_starved
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import IN, OUT, agreeing, differing, maps_of, one_piece, union, unless_plainly_agreeing

Kind = Literal["flow", "anti", "output"]
_Relation = TypeVar("_Relation", isl.Set, isl.Map)

# A few statements are usually enough to show that a loop is not parallel, and all of them take quadratic time.
FEW = 6
# With more guarded reads of one array in a statement, finding what each sees takes isl seconds.
FEW_GUARDS = 3

# The search for an element's last write is exponential in the number of loops that write it again.
REWRITING_LOOPS = 4


@dataclass(frozen=True, eq=False)
class Dependence:
    """`relation` is `{ source instance -> sink instance }`: both touch an element of `storage`, the source first."""

    kind: Kind
    storage: str
    source: str
    sink: str
    relation: isl.Map


@dataclass(frozen=True, eq=False)
class Edge:
    """The part of a dependence that goes from one leaf to another."""

    dependence: Dependence
    source: Place
    sink: Place
    relation: isl.Map

    def common_path(self) -> Iterator[tuple[Node, int, int]]:
        """The shared ancestors from the root down, each with the child that the source and the sink lie under."""
        for (node, first), (_, second) in zip(self.source.path, self.sink.path, strict=False):
            yield node, first, second
            if first != second:
                return

    def values(self, loop: Loop) -> list[tuple[isl.PwAff, isl.PwAff]]:
        return list(zip(self.source.values([loop]), self.sink.values([loop]), strict=True))

    def within(self, loops: Iterable[Loop]) -> isl.Map:
        """The pairs that lie in one iteration of `loops`."""
        values = (pair for loop in loops for pair in self.values(loop))
        return agreeing(self.relation, unless_plainly_agreeing(self.relation, values))


def dependences(state: State, statements: Iterable[str] | None = None, storage: str | None = None) -> list[Dependence]:
    """The dependences among `statements`, as if no other existed: mostly the direct ones. All conflicts follow."""
    base = state.source
    users: dict[str, list[str]] = {}
    written = set()
    for name in sorted(state.statements if statements is None else set(statements)):
        accesses = state.statements[name].accesses
        written |= {state.arrays[access.array].storage for access in accesses if access.writes}
        for used in dict.fromkeys(state.arrays[access.array].storage for access in accesses):
            users.setdefault(used, []).append(name)
    found: list[Dependence] = []
    for used, names in users.items():
        if used in written and storage in (None, used):
            outcome = _on_storage(base, used, tuple(names))
            if isinstance(outcome, BudgetExceeded):
                raise BudgetExceeded(outcome.work, outcome.operations)
            found += outcome
    for flattening in state.flattenings:
        found = [_after_flattening(base, dependence, flattening) for dependence in found]
    return found


@memoized
def _on_storage(state: State, storage: str, names: tuple[str, ...]) -> list[Dependence] | BudgetExceeded:
    """An analysis that has used up a budget of its own would do so again for each caller, so that is kept too."""
    try:
        with budget(f"finding the dependences on {storage}"):
            return list(_analyse(state, storage, names))
    except BudgetExceeded as error:
        if is_starved():  # The caller's budget ran out, which says nothing about this analysis.
            raise
        return BudgetExceeded(error.work, error.operations)  # Without the traceback, and all that its frames hold.


@memoized
def _after_flattening(_: State, dependence: Dependence, flattening: Flattening) -> Dependence:
    """A dependence between the new instances that holds every old pair, and keeps the order of their counts."""
    source, sink, pairs, images = dependence.source, dependence.sink, dependence.relation, flattening.images

    def image(part: isl.Map) -> isl.Map:
        part = part.apply_domain(images[source]) if source in images else part
        return part.apply_range(images[sink]) if sink in images else part

    if source not in images and sink not in images:
        return dependence
    if source not in images or sink not in images:
        return replace(dependence, relation=image(pairs))
    around = [(dim[source], dim[sink]) for loop in flattening.outer for dim in loop.dims]
    own = [(dim[source], dim[sink]) for dim in flattening.loop.dims]
    inside = agreeing(pairs, around)
    counts = IN, images[source].dim(OUT) - 1, OUT, images[sink].dim(OUT) - 1
    parts = [image(part) for part in differing(pairs, around)]
    for n, part in enumerate(map(image, differing(inside, own))):
        parts.append(part.order_gt(*counts) if n % 2 else part.order_lt(*counts))
    return replace(dependence, relation=union([*parts, image(agreeing(inside, own)).equate(*counts)]))


def edges(state: State, places: Sequence[Place], storage: str | None = None) -> Iterator[Edge]:
    """The dependences among `places`, leaf by leaf."""
    by_name: dict[str, list[Place]] = {}
    for place in places:
        by_name.setdefault(place.leaf.statement, []).append(place)
    for dependence in dependences(state, by_name, storage):
        for source, sink in product(by_name[dependence.source], by_name[dependence.sink]):
            relation = dependence.relation
            if len(state.places_of(dependence.source)) > 1 or len(state.places_of(dependence.sink)) > 1:
                relation = relation.intersect_domain(source.leaf.instances).intersect_range(sink.leaf.instances)
            yield from _beyond_atomics(state, Edge(dependence, source, sink, relation))


def _beyond_atomics(state: State, edge: Edge) -> Iterator[Edge]:
    """The edge without its pairs in one run of an `Atomic` mark, which need no order."""
    mark = atomic_mark(edge.source, edge.dependence.storage)
    if mark is None or not edge.sink.is_under(mark):
        yield edge
        return
    values = (pair for loop in edge.source.loops_above(mark) for pair in edge.values(loop))
    if parts := list(apart(state, edge.relation, values)):
        yield replace(edge, relation=union(parts))


def occurs(state: State, found: _Relation) -> bool:
    """Whether there is a pair, or a point, for some sizes that the program accepts."""
    return not found.is_empty() and not state.sizes.given(found).is_empty()


def apart(state: State, pairs: isl.Map, values: Iterable[tuple[isl.PwAff, isl.PwAff]]) -> Iterator[isl.Map]:
    """Parts of `pairs`, each of which occurs, that together hold those whose ends differ in one of `values`."""
    return (part for part in differing(pairs, unless_plainly_agreeing(pairs, values)) if occurs(state, part))


def carried(
    state: State, loops: Sequence[Loop], among: Iterable[Edge] | None = None, within: Sequence[Loop] | None = None
) -> Iterator[Edge]:
    """What the nested `loops` carry: edges cut down to the pairs that differ along one of them. None is empty.

    An edge may come in several parts. Only those `among` are looked at, by default all under the first loop. The
    pairs lie in one iteration of the loops `within`, by default those around the first. Others there ask what the
    loops would carry after an interchange.
    """
    for edge in edges(state, state.places_under(loops[0])) if among is None else among:
        pairs = edge.within(edge.source.loops_above(loops[0]) if within is None else within)
        values = (pair for loop in loops for pair in edge.values(loop))
        for part in apart(state, pairs, values):
            yield replace(edge, relation=part)


def carried_if_fused(
    state: State, edge: Edge, first: Iterable[Loop], second: Iterable[Loop], within: Iterable[Loop] = ()
) -> bool:
    """Whether the loops `first` around the source and `second` around the sink would carry `edge`, if they were one."""
    values = zip(edge.source.values(first), edge.sink.values(second), strict=True)
    return next(apart(state, edge.within(within), values), None) is not None


def is_parallel(state: State, loop: Loop) -> bool:
    """Whether `loop` carries no dependence, so that its iterations may run at once."""
    return bool(parallel_loops(state, loop, [loop]))


def parallel_loops(state: State, top: Loop, candidates: Iterable[Loop]) -> list[Loop]:
    """Those of the perfectly nested `candidates` that would carry nothing even in the place of `top`, the outermost."""
    places, parallel = state.places_under(top), list(candidates)
    with if_possible():
        for some in (places[:FEW], places) if len(places) > 2 * FEW else (places,):
            for edge in edges(state, some) if parallel else ():
                inside = replace(edge, relation=edge.within(places[0].loops_above(top)))
                parallel = [loop for loop in parallel if not any(carried(state, [loop], [inside], within=()))]
                if not parallel:
                    break
        return parallel
    return []


def is_permutable(state: State, loops: Sequence[Loop]) -> bool:
    """Whether no dependence inside a perfect nest goes backwards along any of its loops, so that it may be tiled."""
    with if_possible():
        for edge in edges(state, state.places_under(loops[0])):
            inside = edge.within(edge.source.loops_above(loops[0]))
            if any(occurs(state, inside.intersect(a.gt_map(b))) for loop in loops for a, b in edge.values(loop)):
                return False
        return True
    return False


def last_writers(state: State, reader: Statement, access: Access) -> tuple[isl.UnionMap, bool]:
    """`{ instance of reader -> the instances whose value the access may see }`, and whether that is exact."""
    base, array = state if state.flattenings else state.source, state.arrays[access.array]
    read = storage_touch(reader, access, array)
    writes = [
        storage_touch(statement, write, base.arrays[write.array])
        for statement, write in base.writes.get(array.storage, ())
        if array.overlap is not None or not are_apart(access, write)
    ]
    order = order_tree(base, {reader.name, *(write.statement.name for write in writes)})
    pairs = last_writes(read, writes, order).range_factor_domain().reverse()
    return pairs, all(found.exact for found in [read, *writes])


def _analyse(state: State, storage: str, names: Sequence[str]) -> Iterator[Dependence]:
    spaces: dict[Hashable, list[Touch]] = {}
    for statement in map(state.statements.__getitem__, names):
        for access in statement.accesses:
            if (array := state.arrays[access.array]).storage == storage:
                found = sharpest_touch(statement, access, array)
                spaces.setdefault(found.space, []).append(found)
    (first, *others), *other_spaces = spaces.values()
    if not others and not other_spaces and first.relation.is_injective():
        return
    relations: list[tuple[Kind, isl.UnionMap]] = []
    for touches in (part for whole in spaces.values() for part in _by_constant_subscripts(whole)):
        # A write that counts as uncertain hides no earlier one. The extra pairs follow from the direct ones anyway.
        touches = [replace(t, exact=False) if _last_is_costly(t) else t for t in touches]
        reads, writes = ([t for t in touches if t.access.writes == wanted] for wanted in (False, True))
        if not writes:
            continue
        check_pairs(len(touches), len(writes))
        schedule = order_tree(state, {t.statement.name for t in touches})
        relations.append(("output", reaching(writes, writes, [], schedule)))
        if reads:
            reads = list(_with_hulls(state, reads, writes))
            relations.append(("flow", reaching(reads, writes, [], schedule)))
            relations.append(("anti", reaching(writes, reads, writes, schedule)))
    for early, late in permutations(spaces.values(), 2):
        check_pairs(len(early), len(late))
        times = order_tree(state, {t.statement.name for t in early + late}).tree.get_map()
        for source, sink in product(early, late):
            if source.access.writes or sink.access.writes:
                kind: Kind = "anti" if not source.access.writes else "output" if sink.access.writes else "flow"
                relations.append((kind, _conflicts(source, sink, state, times)))
    if other_spaces and any(kind == "flow" for kind, _ in relations) and _is_made_in_a_loop(state, storage, names):
        # A flattened read meets the writes of every iteration above, though the last may have covered the whole array.
        touches = [found for whole in spaces.values() for found in whole]
        visible = _unhidden(state, state.arrays[storage], touches)
        relations = [(kind, pairs.intersect(visible) if kind == "flow" else pairs) for kind, pairs in relations]
    for kind, pairs in relations:
        for relation in maps_of(pairs):
            if not relation.is_empty():
                ends = [unescape(relation.get_tuple_name(side) or "") for side in (IN, OUT)]
                yield Dependence(kind, storage, ends[0], ends[1], relation.coalesce())


def _with_hulls(state: State, reads: list[Touch], writes: list[Touch]) -> Iterator[Touch]:
    """The many guarded reads of a piecewise sweep count as one around them all, unless its nest writes the array."""
    nests = {place.loops[-1:] for write in writes for place in state.places_of(write.statement.name)}
    for statement, group in groupby(reads, lambda read: read.statement):
        own = list(group)
        is_piecewise = sum(bool(x.access.element and x.access.element.guard != TRUE) for x in own) > FEW_GUARDS
        if is_piecewise and nests.isdisjoint(place.loops[-1:] for place in state.places_of(statement.name)):
            whole = reduce(isl.Map.union, (read.relation for read in own))
            hull = isl.Map.from_basic_map(whole.plain_unshifted_simple_hull()).intersect_domain(statement.domain)
            own = [replace(own[0], relation=hull.intersect_range(one_piece(whole.range())), exact=False)]
        yield from own


def _is_made_in_a_loop(state: State, storage: str, names: Sequence[str]) -> bool:
    is_temporary = storage in state.arrays and state.arrays[storage].role == "temporary"
    return is_temporary and bool(shared_loops(*(place for name in names for place in state.places_of(name))))


def _unhidden(state: State, array: Array, touches: Sequence[Touch]) -> isl.UnionMap:
    """`{ write -> read }`, without the writes that certainly lose all their elements before the read."""

    def in_own_coordinates(found: Touch) -> Touch:
        is_plain = found.space == array.name and not _last_is_costly(found)
        return found if is_plain else anywhere(found.statement, found.access, array)

    reads = [anywhere(found.statement, found.access, array) for found in touches if not found.access.writes]
    writes = [in_own_coordinates(found) for found in touches if found.access.writes]
    return reaching(reads, writes, [], order_tree(state, {found.statement.name for found in touches}))


def _by_constant_subscripts(touches: list[Touch]) -> Iterable[list[Touch]]:
    """Touches that cannot meet those of another list. isl would compare every row of unrolled code with every other."""
    rows = [t.access.element.subscripts if t.access.element else () for t in touches]
    axes = [axis for axis in zip(*rows, strict=False) if all(isinstance(s, Index) and s.is_constant for s in axis)]
    parts: dict[Hashable, list[Touch]] = {}
    for n, found in enumerate(touches):
        parts.setdefault(tuple(axis[n] for axis in axes), []).append(found)
    return parts.values()


def _last_is_costly(found: Touch) -> bool:
    """Whether it is a write whose last instance takes isl seconds to find, or hours. Knowing it would free no loop."""
    element, relation = found.access.element, found.relation
    guarded = element is not None and element.guard != TRUE
    return found.access.writes and (guarded or relation.dim(IN) - relation.dim(OUT) > REWRITING_LOOPS)


def _conflicts(source: Touch, sink: Touch, state: State, times: isl.UnionMap) -> isl.UnionMap:
    """Every ordered pair that may meet, for touches whose coordinates cannot be compared."""
    first, second = comparable(source.statement, source.access, sink.statement, sink.access, state)
    pairs = isl.UnionMap.from_map(first.apply_range(second.reverse()))
    early, late = times.intersect_domain(pairs.domain()), times.intersect_domain(pairs.range())
    return pairs.intersect(early.lex_lt_union_map(late))


def comparable(a: Statement, first: Access, b: Statement, second: Access, state: State) -> tuple[isl.Map, isl.Map]:
    """Two accesses to one storage, in the same coordinates."""
    relate = touch if first.array == second.array else storage_touch
    return relate(a, first, state.arrays[first.array]).relation, relate(b, second, state.arrays[second.array]).relation
