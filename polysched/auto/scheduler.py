"""isl's scheduler, kept from the problems that stall it. It hardly counts its costliest work against a budget."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import islpy as isl

from polysched.analysis.dependences import Dependence, dependences, occurs
from polysched.auto.plan import Declined
from polysched.cost.workload import extent_of
from polysched.model.state import State
from polysched.model.tree import Loop, Node, Sequence, sequence, statement_names, transform
from polysched.polyhedra.context import options
from polysched.polyhedra.generalization import OFFSET, generalized, specialized
from polysched.polyhedra.sets import unite, unite_maps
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
    pieces, actual = [piece for dependence in dependences(state) for piece in _pieces(state, dependence)], None
    if len(pieces) >= MANY_PIECES:
        pieces, actual = generalized(pieces)
    with options(**_OPTIONS, **({} if actual is None else _GENERAL), schedule_serialize_sccs=int(apart)):
        links = unite_maps(pieces)
        constraints = isl.ScheduleConstraints.on_domain(unite(s.domain for s in state.statements.values()))
        root = constraints.set_validity(links).set_coincidence(links).set_proximity(links).compute_schedule().get_root()
    tree = import_tree(root if actual is None else specialized(root, actual), state).tree
    return state.reordered(transform(tree, _in_order))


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
    return sequence(node.children) if isinstance(node, Sequence) else node
