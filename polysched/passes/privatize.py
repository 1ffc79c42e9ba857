"""Give each iteration of a loop its own copy of a temporary."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

import networkx as nx

from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function
from polysched.model.arrays import Array, dense_strides
from polysched.model.dependences import Edge, edges, occurs
from polysched.model.expressions import Element, Expression, rewrite
from polysched.model.index import Index, maximum
from polysched.model.spans import fixed_span, values_at
from polysched.model.state import State
from polysched.model.statements import Access, Assign, Statement
from polysched.model.tree import Loop, Place, Values
from polysched.passes import arguments
from polysched.passes.values import check_reads
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import differing, union

# A statement's reads of an array, or its write.
Use = tuple[str, bool]


def privatize(state: State, *arrays: str) -> State:
    """Expand temporaries along the loops across which none of their values lives, which frees those loops.

        for i                           for i
          t = x[i] + 1          ->        t[i] = x[i] + 1
          y[i] = t*t                      y[i] = t[i]*t[i]

    Uses that exchange no value get separate arrays. `lower` keeps the copies in registers, or folds them again, where
    the final schedule allows. Always legal for a temporary: every read still sees the write that it saw.
    """
    for name in arguments.names(arrays, "the arrays"):
        if state.array(name).role != "temporary":
            raise IllegalSchedule(f"needs a temporary, but the caller sees {name}", array=name)
    new_arrays, statements = dict(state.arrays), dict(state.statements)
    for name in arrays:
        old = new_arrays.pop(name)
        for web, loops in webs(state, name):
            array, leading = _expanded(state, old, fresh(name, new_arrays, "_"), web, loops)
            new_arrays[array.name] = array
            for user, writes in web:
                statements[user] = _redirected(statements[user], writes, name, f"@{array.name}", leading[user])
        for user in {place.leaf.statement for place in users(state, name)}:
            statements[user] = statements[user].with_elements(_unmarked)
    after = state.rewritten(arrays=new_arrays, statements=statements)
    for user in sorted({place.leaf.statement for name in arrays for place in users(state, name)}):
        check_reads(state, after, user, arrays)
    return after


def worth_privatizing(state: State, array: Array) -> bool:
    """Whether iterations or separate uses of a temporary would otherwise wait for one another to be done with it."""
    places = users(state, array.name)
    if array.role != "temporary" or not all(
        isinstance(state.statements[p.leaf.statement].body, Assign) for p in places
    ):
        return False
    if not places or all(edge.dependence.kind == "flow" for edge in edges(state, places, array.name)):
        return False
    found = webs(state, array.name)
    reused = [edge for edge in edges(state, places, array.name) if edge.dependence.kind != "flow"]
    return len(found) > 1 or len(_uncrossed(state, found[0][1], reused)) < len(found[0][1])


def users(state: State, array: str) -> list[Place]:
    """The leaves that touch `array`."""
    if "users" not in state.memo:
        found: dict[str, list[Place]] = {}
        for place in state.places:
            for name in {access.array for access in state.statements[place.leaf.statement].accesses}:
                found.setdefault(name, []).append(place)
        state.memo["users"] = found
    return list(state.memo["users"].get(array, ()))


def private_loops(state: State, array: str) -> list[Loop]:
    """The outermost loops around all uses of a temporary, as far as no value of it outlives their iterations."""
    places = users(state, array)
    return _uncrossed(state, _common_loops(places), _flows(state, array))


def webs(state: State, array: str) -> list[tuple[list[Use], list[Loop]]]:
    """The uses of an array, grouped by the values that pass between them, each group with its private loops."""
    graph: nx.Graph[Use] = nx.Graph()
    for place in users(state, array):
        statement = state.statements[place.leaf.statement]
        if not isinstance(statement.body, Assign):
            raise IllegalSchedule(f"cannot change {array}, which opaque C uses", array=array)
        graph.add_nodes_from((statement.name, a.writes) for a in statement.accesses if a.array == array)
    flows = _flows(state, array)
    graph.add_edges_from(((e.dependence.source, True), (e.dependence.sink, False)) for e in flows)
    found = []
    for members in nx.connected_components(graph):
        web = [use for use in graph if use in members]
        places = [place for name, _ in web for place in state.places_of(name)]
        inside = [edge for edge in flows if (edge.dependence.source, True) in members]
        found.append((web, _uncrossed(state, _common_loops(places), inside)))
    return found


def counts(digit: Values, axis: int, accesses: Iterable[tuple[Statement, Access]]) -> bool:
    """Whether every subscript along `axis` is a loop's value plus one offset, so that an iteration uses only one."""
    offsets = set()
    for statement, access in accesses:
        if not isinstance(subscript := access.element.subscripts[axis] if access.element else None, Index):
            return False
        offsets.add(offset := subscript - from_function(digit[statement.name], statement.iterators))
        if not offset.variables.isdisjoint(statement.iterators):
            return False
    return len(offsets) == 1


def _flows(state: State, array: str) -> list[Edge]:
    return [edge for edge in edges(state, users(state, array), array) if edge.dependence.kind == "flow"]


def _common_loops(places: Iterable[Place]) -> list[Loop]:
    nests = (list(place.loops) for place in places)
    return reduce(lambda first, second: [a for a, b in zip(first, second, strict=False) if a is b], nests)


def _uncrossed(state: State, loops: Sequence[Loop], links: Sequence[Edge]) -> list[Loop]:
    """The longest start of `loops` along which no pair of `links` differs."""
    for depth, loop in enumerate(loops):
        if any(occurs(state, pairs) for edge in links for pairs in differing(edge.relation, edge.values(loop))):
            return list(loops[:depth])
    return list(loops)


def _expanded(
    state: State, old: Array, name: str, web: list[Use], loops: list[Loop]
) -> tuple[Array, dict[str, list[Index]]]:
    """An array with a leading axis for each digit of `loops`, and each statement's subscripts along those.

    A loop whose iterations have their own elements already needs no axis.
    """
    uses = ((state.statements[user], writes) for user, writes in web)
    accesses = [(s, a) for s, writes in uses for a in s.accesses if (a.array, a.writes) == (old.name, writes)]
    places = [place for user in dict.fromkeys(user for user, _ in web) for place in state.places_of(user)]
    leading: dict[str, list[Index]] = {place.leaf.statement: [] for place in places}
    extents = []
    for digit in (digit for loop in loops for digit in loop.digits):
        if any(counts(digit, axis, accesses) for axis in range(len(old.shape))):
            continue
        values = union(values_at(place, (), digit[place.leaf.statement]) for place in places)
        span = fixed_span(values, state.sizes.names)
        extents.append(maximum(span.extent, 0))
        for user, subscripts in leading.items():
            subscripts.append(span.position(from_function(digit[user], state.statements[user].iterators)))
    shape = (*extents, *old.shape)
    order = [*range(len(extents)), *(len(extents) + axis for axis in old.memory_order)]
    return replace(old, name=name, shape=shape, strides=dense_strides(shape, order)), leading


def _redirected(statement: Statement, writes: bool, old: str, new: str, leading: list[Index]) -> Statement:
    """The statement with its write to `old`, or else its reads of it, going to `new`."""

    def change(node: Expression) -> Expression:
        if not isinstance(node, Element) or node.array != old:
            return node
        return Element(node.dtype, new, (*leading, *node.subscripts), node.guard)

    assert isinstance(statement.body, Assign)
    target, value = statement.body.target, statement.body.value
    if writes:
        changed = change(target)
    else:
        changed, value = target.rebuilt(lambda child: rewrite(child, change), lambda i: i), rewrite(value, change)
    assert isinstance(changed, Element)
    return replace(statement, body=Assign(changed, value))


def _unmarked(element: Element) -> Element:
    """The first of the new arrays keeps the old name, so the new names carry a mark until every use has moved."""
    return Element(element.dtype, element.array.removeprefix("@"), element.subscripts, element.guard)
