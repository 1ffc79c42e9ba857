"""isl's scheduler, kept from the problems that stall it. It hardly counts its costliest work against a budget."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import islpy as isl

from polysched.analysis.dependences import Dependence, dependences, is_parallel, occurs
from polysched.analysis.folds import update_of
from polysched.auto.plan import Declined
from polysched.auto.time_loops import is_time_loop
from polysched.cost.workload import extent_of
from polysched.model import tree
from polysched.model.state import State
from polysched.model.tree import Loop, Node, sequence, statement_names, transform
from polysched.polyhedra.context import options
from polysched.polyhedra.generalization import OFFSET, generalized, specialized
from polysched.polyhedra.sets import IN, OUT, unite, unite_functions, unite_maps
from polysched.process.imports import lazy_imports
from polysched.process.libraries import nx

with lazy_imports():
    from polysched.isl_tree.import_tree import import_tree

# Its time grows with the cube of the statements, so past this it would only use its budget up.
MOST_STATEMENTS = 40
# It enumerates the vertices of each dependence, which double with each loop.
DEEPEST, MANY_INEQUALITIES = 8, 4
# The convex pieces of dependences: so many that fixed extents can stall it, and so many in one cycle that anything can.
MANY_PIECES, MOST_PIECES = 10, 80

_OPTIONS = {
    "schedule_outer_coincidence": 1,
    "schedule_maximize_coincidence": 1,
    "schedule_maximize_band_depth": 1,
}
# Against coalescing, isl bounds the coefficients by the extents, which would bring those back. One bound does for all.
_GENERAL = {"schedule_treat_coalescing": 0, "schedule_max_coefficient": 8}


def check_size(state: State, nest: Loop) -> None:
    """Raises if the scheduler must not be given `nest`."""
    if len(names := statement_names(nest)) > MOST_STATEMENTS:
        raise Declined(f"it has {len(names)} statements")
    if (depth := max(len(place.loops) for place in state.places_under(nest))) > DEEPEST:
        raise Declined(f"it is {depth} loops deep")
    links = [(x.source, x.sink) for x in dependences(state, names) for _ in _occurring(state, x)]
    cycle = nx.condensation(nx.DiGraph(links)).graph["mapping"]
    most = max(Counter(cycle[source] for source, sink in links if cycle[source] == cycle[sink]).values(), default=0)
    if most < MANY_PIECES:
        return
    # Such extents cannot be told from offsets, so they would stay in the problem. Nor is there much to gain.
    extents = (extent_of(state, [name]) for name in nest.contents.loops)
    is_tiny = all(extent.is_constant and extent.constant <= OFFSET + 2 for extent in extents)
    if is_tiny or most > MOST_PIECES:
        raise Declined(f"a cycle of its dependences has {most} pieces")


def scheduled(state: State, apart: bool = True) -> State:
    """If `apart`, each cycle of dependences gets its own nest. They fuse later if that costs no parallel loop."""
    pieces = [piece for dependence in dependences(state) for piece in _pieces(state, dependence)]
    if is_time_loop(state, pieces) and (found := _inside_time_loop(state, pieces, apart)):
        return found
    return _imported(state, _computed([statement.domain for statement in state.statements.values()], pieces, apart))


def _imported(state: State, root: isl.ScheduleNode) -> State:
    return state.reordered(transform(import_tree(root, state).tree, _in_order))


def _computed(domains: Sequence[isl.Set], pieces: list[isl.Map], apart: bool) -> isl.ScheduleNode:
    pieces, actual = generalized(pieces) if len(pieces) >= MANY_PIECES else (pieces, None)
    with options(**_OPTIONS, **({} if actual is None else _GENERAL), schedule_serialize_sccs=int(apart)):
        links, constraints = unite_maps(pieces), isl.ScheduleConstraints.on_domain(unite(domains))
        root = constraints.set_validity(links).set_coincidence(links).set_proximity(links).compute_schedule().get_root()
    return root if actual is None else specialized(root, actual)


def _inside_time_loop(state: State, pieces: Sequence[isl.Map], apart: bool) -> State | None:
    """The outermost loop around a schedule for one of its iterations. None if that leaves a nest with no parallel loop.

    A wavefront through the iterations may then find one.
    """
    assert isinstance(state.tree, Loop)
    # { statement[time, others] -> statement[others] }
    within = {}
    for name, statement in state.statements.items():
        identity = isl.MultiAff.identity(statement.domain.get_space().map_from_set())
        within[name] = identity.drop_dims(OUT, 0, 1).set_tuple_id(OUT, statement.domain.get_tuple_id())
    untimed = reduce(isl.UnionPwMultiAff.union_add, map(isl.UnionPwMultiAff.from_multi_aff, within.values()))
    domains = [
        statement.domain.apply(isl.Map.from_multi_aff(within[name])) for name, statement in state.statements.items()
    ]
    at_once = (piece.equate(IN, 0, OUT, 0) for piece in pieces)
    inner = [_without_time(piece) for piece in at_once if occurs(state, piece)]

    schedule = _computed(domains, inner, apart).get_schedule().pullback_union_pw_multi_aff(untimed)
    schedule = schedule.intersect_domain(unite(statement.domain for statement in state.statements.values()))
    time = unite_functions(state.tree.dims[0][name] for name in state.statements)
    schedule = schedule.insert_partial_schedule(isl.MultiUnionPwAff.from_union_pw_aff(time))
    result = _imported(state, schedule.get_root())
    for place in result.places:
        is_fold = update_of(state.statements[place.leaf.statement].body) is not None
        if place.loops[1:] and not is_fold and not any(is_parallel(result, loop) for loop in place.loops[1:]):
            return None
    return result


def _without_time(piece: isl.Map) -> isl.Map:
    source, sink = piece.get_tuple_id(IN), piece.get_tuple_id(OUT)
    return piece.project_out(IN, 0, 1).project_out(OUT, 0, 1).set_tuple_id(IN, source).set_tuple_id(OUT, sink)


def _occurring(state: State, dependence: Dependence) -> list[isl.Map]:
    pieces = map(isl.Map.from_basic_map, dependence.relation.get_basic_maps())
    return [piece for piece in pieces if occurs(state, piece)]


def _pieces(state: State, dependence: Dependence) -> Iterator[isl.Map]:
    """A stencil's shape cut by the loops' bounds has thousands of vertices, so such a piece goes without the bounds."""
    source, sink = state.statements[dependence.source].domain, state.statements[dependence.sink].domain
    for piece in _occurring(state, dependence):
        shape = piece.gist_domain(source).gist_range(sink)
        parts = shape.remove_divs().get_basic_maps()
        inequalities = sum(not constraint.is_equality() for part in parts for constraint in part.get_constraints())
        yield shape if inequalities >= MANY_INEQUALITIES else piece


def _in_order(node: Node) -> Node:
    if isinstance(node, Loop):
        return replace(node, band=None, coincident=None)
    return sequence(node.children) if isinstance(node, tree.Sequence) else node
