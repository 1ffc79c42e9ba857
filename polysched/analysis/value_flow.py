"""Whose value a read sees: the write that made it, or the one that the array held at the start.

    S: a[i] = x[i]          i < 4           T[i] -> S[i]      i < 4
    T: y[i] = a[i]          i < 8           T[i] -> a[i]      i >= 4, as it was at the start

Subscripts that isl cannot hold, such as `a[p[i]]`, are opaque. The relations hold the element too, so
`T[i, e] -> S[e]` is still exact. An opaque write may or may not hit, so it hides no earlier one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import islpy as isl

from polysched.analysis.accesses import Touch, are_apart, storage_touch, touch
from polysched.analysis.dataflow import last_writes
from polysched.analysis.dependences import last_writers
from polysched.analysis.execution_order import order_tree
from polysched.model.affine import from_function, to_set
from polysched.model.expressions import Element, substitute
from polysched.model.index import TRUE, Index, all_of, index
from polysched.model.state import State, memoized
from polysched.model.statements import Access, Assign, Statement, read_of
from polysched.model.tree import shared_loops
from polysched.polyhedra.names import escape, unescape
from polysched.polyhedra.sets import IN, OUT, agreeing, differing, graph, maps_of

# Among so few writes it is cheaper to subtract those that are overwritten than to have isl search for the last.
FEW_WRITES = 6
# In the instance that a read sees, this variable stands for the subscript that data decides.
GATHERED = "@gathered"


@dataclass(frozen=True)
class Flow:
    """Each relation starts from `[the reader's iterators, the element]`.

    `writers` lead, by statement, to `[its iterators, its opaque subscripts]`, and `initial` to the element.
    """

    writers: dict[str, isl.Map]
    initial: isl.Map


def opaque_axes(state: State, access: Access) -> list[int]:
    """The axes along which isl cannot follow the access."""
    if access.element is None:
        return list(range(len(state.arrays[access.array].shape)))
    subscripts = enumerate(access.element.subscripts)
    return [axis for axis, subscript in subscripts if not (isinstance(subscript, Index) and subscript.is_affine)]


def flow(state: State, name: str, read: Access, folds: frozenset[str] = frozenset()) -> Flow:
    """What a read of the statement `name` sees, in the order of the state's own tree.

    The writes of `folds` hide nothing either, so a read of a sum sees each of its terms, and the value before them.
    """
    # The reads of a stencil are analysed as one.
    neighbours = [other for other in state.statements[name].accesses if _are_neighbours(read, other)]
    if len(state.writes.get(read.array, ())) > FEW_WRITES:
        neighbours = [other for other in neighbours if not are_apart(read, other)]
    return _flow(state, name, tuple(neighbours) if len(neighbours) > 1 else (read,), folds)


def _are_neighbours(read: Access, other: Access) -> bool:
    if other.writes or other.array != read.array or read.element is None or other.element is None:
        return False
    pairs = zip(read.element.subscripts, other.element.subscripts, strict=True)
    return all(isinstance(a, Index) and isinstance(b, Index) and a.terms == b.terms for a, b in pairs)


@memoized
def touch_in(state: State, name: str, access: Access) -> Touch:
    """An access of the statement `name`, in its array's own coordinates."""
    return touch(state.statements[name], access, state.arrays[access.array])


@memoized
def _writes(state: State, storage: str, folds: frozenset[str]) -> list[Touch]:
    writes = []
    for writer, write in state.writes.get(storage, ()):
        array = state.arrays[write.array]
        found = storage_touch(writer, write, array) if array.overlap else touch_in(state, writer.name, write)
        writes.append(replace(found, exact=False) if writer.name in folds else found)
    return writes


@memoized
def _flow(state: State, name: str, reads: tuple[Access, ...], folds: frozenset[str]) -> Flow:
    reader, array = state.statements[name], state.arrays[reads[0].array]
    unguarded = [read_of(replace(read.element, guard=TRUE)) if read.element else read for read in reads]
    read, *others = (touch_in(state, name, one) for one in unguarded)
    if others:
        hull = reduce(isl.Map.union, (other.relation for other in others), read.relation).simple_hull()
        read = replace(read, relation=isl.Map.from_basic_map(hull).intersect_domain(reader.domain))
    touched, writes = read.relation, _writes(state, array.storage, folds)
    if array.overlap is None and len(writes) > FEW_WRITES:
        writes = [write for write in writes if not are_apart(reads[0], write.access)]
    read = read if array.overlap is None else storage_touch(reader, read.access, array)

    # Both start from [instance -> element].
    instance, element = touched.domain_map(), touched.range_map()
    start = touched.wrap().flatten_map().reverse().reset_tuple_id(IN)

    writers, unwritten = {}, touched.wrap()
    for seen in _last_writes(state, read, writes):
        writer = state.statements[unescape(seen.get_tuple_name(OUT) or "")]
        if array.overlap is not None:
            seen = instance.apply_range(seen.domain_factor_domain())
        elif all(found.exact for found in writes if found.statement is writer):
            unwritten = unwritten.subtract(seen.domain())
        seen = seen.reset_tuple_id(OUT)
        if array.overlap is None:
            # C may write several elements, and is told apart by all of their subscripts.
            write = writer.accesses[-1] if isinstance(writer.body, Assign) else Access(array.name, None, True)
            seen = seen.flat_range_product(_along(element, opaque_axes(state, write)))
        writers[writer.name] = start.apply_range(seen).compute_divs()
    return Flow(writers, start.apply_range(element.intersect_domain(unwritten)))


def sees_the_same(
    state: State, later: Statement, reader: Statement, point: Sequence[Index], guard: Index, read: Access
) -> bool:
    """Whether `later`, where `guard` holds, could make the `read` that `reader` made at `point`, to the same effect."""
    assert read.element is not None
    moved = substitute(read.element, dict(zip(reader.iterators, point, strict=True)))
    active = later.domain.intersect(to_set(guard, later.name, later.iterators))
    origin = graph(active, map(later.function, point)).set_tuple_name(OUT, escape(reader.name))
    expected = isl.UnionMap.from_map(origin).apply_range(last_writers(state, reader, read)[0])
    present = state.as_source() if state.before else state
    found = last_writers(present, later, read_of(replace(moved, guard=all_of(guard, moved.guard))))[0]
    return state.sizes.given(found).is_equal(state.sizes.given(expected))


def writer_point(reader: Statement, element: Element, writer: Statement, pairs: isl.Map) -> tuple[Index, ...]:
    """The instance of `writer` that the read of `element` sees, in the reader's iterators. `pairs` leads there."""
    if (point := solved_point(writer, element)) is not None:
        return point
    # To isl, a subscript such as `(i + 2) % N` may be any. An iterator that it names is therefore taken from it.
    known = {name: at for name, at in _named_iterators(writer, element).items() if not at.is_affine}
    for name in known:
        pairs = pairs.eliminate(OUT, writer.iterators.index(name), 1).fix_val(OUT, writer.iterators.index(name), 0)
    instance = isl.PwMultiAff.from_map(pairs)
    return tuple(
        known[name] if name in known else from_function(instance.get_pw_aff(n), reader.iterators)
        for n, name in enumerate(writer.iterators)
    )


def gathered_point(writer: Statement, element: Element) -> tuple[Index, ...] | None:
    """`solved_point`, with the variable `GATHERED` in place of the one subscript that data decides."""
    subscripts = tuple(at if isinstance(at, Index) else index(GATHERED) for at in element.subscripts)
    is_plain = len(element.children) == 1 and element.guard == TRUE
    return solved_point(writer, replace(element, subscripts=subscripts)) if is_plain else None


def solved_point(writer: Statement, element: Element) -> tuple[Index, ...] | None:
    """The instance of an assignment that writes `element`, if each of its iterators is one of its subscripts."""
    known = _named_iterators(writer, element)
    return tuple(known[name] for name in writer.iterators) if len(known) == len(writer.iterators) else None


def _named_iterators(writer: Statement, element: Element) -> dict[str, Index]:
    """Those of an assignment that are subscripts of its target, with their values where it writes `element`."""
    assert isinstance(writer.body, Assign)
    known = {}
    for written, read in zip(writer.body.target.subscripts, element.subscripts, strict=True):
        if isinstance(written, Index) and isinstance(read, Index):
            known[written.atom] = read
    return {name: known[name] for name in writer.iterators if name in known}


def _along(element: isl.Map, axes: Sequence[int]) -> isl.Map:
    for axis in reversed(range(element.dim(OUT))):
        if axis not in axes:
            element = element.project_out(OUT, axis, 1)
    return element


def _last_writes(state: State, read: Touch, writes: list[Touch]) -> list[isl.Map]:
    """`{ [reader -> element] -> writer }`, for each writer."""
    if len(writes) > FEW_WRITES:
        writes = [found for found in writes if not found.relation.range().is_disjoint(read.relation.range())]
    names = [found.statement.name for found in writes]
    in_one_place = all(len(state.leaves[name]) == 1 for name in (read.statement.name, *names))
    if not in_one_place or len(names) > FEW_WRITES or len(set(names)) < len(names):
        order = order_tree(state, {read.statement.name, *names})
        return maps_of(last_writes(read, writes, order).reverse()) if writes else []
    instance, element = read.relation.domain_map(), read.relation.range_map()
    earlier = {}
    for write in writes:
        if not (pairs := _earlier(state, read, write)).is_empty():
            earlier[write] = instance.apply_range(pairs).intersect(element.apply_range(write.relation.reverse()))
    last = dict(earlier)
    for write, later in product(earlier, earlier):
        if later.exact and not (later is write and write.relation.is_injective()):
            last[write] = last[write].subtract(earlier[later].apply_range(_earlier(state, later, write)))
    return [pairs.coalesce() for pairs in last.values() if not pairs.is_empty()]


@memoized
def _earlier(state: State, access: Touch, write: Touch) -> isl.Map:
    """`{ instance -> writer }`, for every write of its element that comes before an access."""
    (place,), (writer,) = (state.places_of(found.statement.name) for found in (access, write))
    pairs = access.relation.apply_range(write.relation.reverse())
    loops = shared_loops(place, writer)
    times = list(zip(place.values(loops), writer.values(loops), strict=True))
    earlier = list(differing(pairs, times))[1::2]
    if state.places.index(writer) < state.places.index(place):
        earlier.append(agreeing(pairs, times))
    return reduce(isl.Map.union, earlier, isl.Map.empty(pairs.get_space()))
