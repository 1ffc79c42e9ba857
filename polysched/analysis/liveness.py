"""Where the values of a temporary are live: its uses, and the loops in whose iterations it is private."""

from collections.abc import Iterable, Iterator, Sequence

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import Edge, carried, edges
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function
from polysched.model.arrays import Array
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Apply, Element, Expression, conjuncts
from polysched.model.index import Index
from polysched.model.state import State, memoized
from polysched.model.statements import Access, Assign, Statement
from polysched.model.tree import Loop, Node, Place, Values, leaves, shared_loops
from polysched.polyhedra.context import budget, if_possible
from polysched.process.libraries import nx

# A statement's reads of an array, or its write.
Use = tuple[str, bool]
# A short cut gets few of isl's operations.
_FILLING_BUDGET = 200_000


def worth_privatizing(state: State, array: Array) -> bool:
    """Whether iterations or separate uses of a temporary would otherwise wait for one another to be done with it."""
    places = users(state, array.name)
    is_opaque = any(not isinstance(state.statements[place.leaf.statement].body, Assign) for place in places)
    if array.role != "temporary" or is_opaque:
        return False
    if not (reused := [edge for edge in edges(state, places, array.name) if edge.dependence.kind != "flow"]):
        return False
    (_, private), *other_webs = webs(state, array.name)
    return bool(other_webs) or len(outside_carriers(state, private, reused)) < len(private)


def users(state: State, array: str) -> list[Place]:
    """The leaves that touch `array`."""
    return list(_users(state).get(array, ()))


@memoized
def _users(state: State) -> dict[str, list[Place]]:
    found: dict[str, list[Place]] = {}
    for place in state.places:
        for name in {access.array for access in state.statements[place.leaf.statement].accesses}:
            found.setdefault(name, []).append(place)
    return found


def private_loops(state: State, array: str) -> list[Loop]:
    """The outermost loops around all uses of a temporary, as far as no value of it outlives their iterations."""
    shared = shared_loops(*users(state, array))
    if not shared or _is_filled_first(state, array):
        return list(shared)
    return outside_carriers(state, shared, flows_of(state, array))


@memoized
def _is_filled_first(state: State, array: str) -> bool:
    """Whether the first nest to use the array writes all that the later ones read of it in the same iteration.

    That needs no search for the last write, which can be too much for isl once the nests are cut into chunks.
    """
    first, *later = places = users(state, array)
    shared = shared_loops(*places)
    if state.arrays[array].overlap or any(len(shared_loops(first, place)) > len(shared) for place in later):
        return False

    def elements(place: Place, writes: bool) -> Iterator[tuple[isl.Map, bool]]:
        """For each access, `{ [iteration] -> [element] }` and whether that is exact."""
        statement = state.statements[place.leaf.statement]
        for access in statement.accesses:
            if access.array == array and access.writes == writes:
                found = touch(statement, access, state.arrays[array])
                yield place.times(shared).reverse().apply_range(found.relation), found.exact

    written = [relation for relation, is_exact in elements(first, writes=True) if is_exact]
    if len(written) != 1 or any(elements(first, writes=False)):
        return False
    reads = (relation for place in later for relation, _ in elements(place, writes=False))
    with if_possible(), budget(f"finding what is read of {array}", _FILLING_BUDGET):
        return all(state.sizes.given(relation).is_subset(written[0]) for relation in reads)
    return False


def webs(state: State, array: str) -> list[tuple[list[Use], list[Loop]]]:
    """The uses of an array, grouped by the values that pass between them, each group with its private loops."""
    graph: nx.Graph[Use] = nx.Graph()
    for place in users(state, array):
        statement = state.statements[place.leaf.statement]
        if not isinstance(statement.body, Assign):
            raise IllegalSchedule(f"cannot change {array}, which opaque C uses", array=array)
        graph.add_nodes_from((statement.name, a.writes) for a in statement.accesses if a.array == array)
        # What a stopped loop leaves as it is has to stay where it is.
        flags = (x for x in _conditions_of_write(statement.body) if isinstance(x, Element) and is_flag(state, x.array))
        if statement.body.target.array == array and any(flags):
            graph.add_edge((statement.name, False), (statement.name, True))
    flows = flows_of(state, array)
    graph.add_edges_from(((e.dependence.source, True), (e.dependence.sink, False)) for e in flows)
    found = []
    for members in nx.connected_components(graph):
        web = [use for use in graph if use in members]
        places = [place for name, _ in web for place in state.places_of(name)]
        inside = [edge for edge in flows if (edge.dependence.source, True) in members]
        found.append((web, outside_carriers(state, shared_loops(*places), inside)))
    return found


def is_flag(state: State, array: str) -> bool:
    """Whether some statement changes an element of the array only while that is true. See `exits.py`."""
    if state.arrays[array].dtype != BOOL:
        return False
    bodies = (statement.body for statement, _ in state.writes.get(state.arrays[array].storage, ()))
    return any(isinstance(body, Assign) and body.target in _conditions_of_write(body) for body in bodies)


def _conditions_of_write(body: Assign) -> list[Expression]:
    match body.value:
        case Apply(_, "where", (condition, _, otherwise)) if otherwise is body.target:
            return conjuncts(condition)
    return []


def counts(dim: Values, axis: int, accesses: Iterable[tuple[Statement, Access]]) -> bool:
    """Whether every subscript along `axis` is a loop's value plus one offset, so that an iteration uses only one."""
    offsets = set()
    for statement, access in accesses:
        if not isinstance(subscript := access.element.subscripts[axis] if access.element else None, Index):
            return False
        offsets.add(offset := subscript - from_function(dim[statement.name], statement.iterators))
        if not offset.variables.isdisjoint(statement.iterators):
            return False
    return len(offsets) == 1


def flows_of(state: State, array: str) -> list[Edge]:
    """The flow dependences on an array, leaf by leaf."""
    return [edge for edge in edges(state, users(state, array), array) if edge.dependence.kind == "flow"]


def outside_carriers(state: State, loops: Sequence[Loop], links: Sequence[Edge]) -> list[Loop]:
    """The outermost of `loops`, up to the first that carries one of `links`."""
    for depth, loop in enumerate(loops):
        if any(carried(state, [loop], links, within=())):
            return list(loops[:depth])
    return list(loops)


def written_under(state: State, nodes: Iterable[Node]) -> set[str]:
    """The storage that the statements under `nodes` write."""
    statements = (state.statements[leaf.statement] for node in nodes for leaf in leaves(node))
    return {state.arrays[a.array].storage for statement in statements for a in statement.accesses if a.writes}
