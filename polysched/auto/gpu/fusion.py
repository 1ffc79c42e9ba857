"""Run neighbouring nests of one shape in one kernel."""

from collections.abc import Iterator
from itertools import groupby, pairwise

from polysched.analysis.dependences import edges, occurs
from polysched.analysis.spans import Span, loop_spans
from polysched.auto.nests import Nest, nests
from polysched.auto.plan import Plan
from polysched.model.state import State
from polysched.model.tree import Loop, Node, Sequence, parts_of, statement_names
from polysched.passes.loops.move import parent
from polysched.polyhedra.sets import differing
from polysched.process.libraries import nx

# Each array takes registers for its address and its values, and each statement adds to the time to compile.
MOST_ARRAYS = 24
MOST_NESTS = 32


def fuse_neighbours(plan: Plan) -> None:
    """Fuse runs of nests whose parallel loops match, as long as those loops stay parallel."""
    for fill, user in _fills(plan.state):
        plan.attempt("move", fill, before=user, why="Next to the nest that first uses its array, a fill can be fused.")
    for group in list(_groups(plan.state)):
        for names in zip(*(nest.spatial for nest in group), strict=True):
            plan.take(
                "fuse", *names, why="These loops match and stay parallel together, which saves launches and traffic."
            )


def _fills(state: State) -> list[tuple[str, str]]:
    """Each outermost nest that reads nothing, with the next nest that uses its array, if others stand between them."""
    found = []
    waiting: dict[str, tuple[int, Node]] = {}
    for position, child in enumerate(parts_of(state.tree)):
        accesses = [access for name in statement_names(child) for access in state.statements[name].accesses]
        for array in dict.fromkeys(access.array for access in accesses):
            start, fill = waiting.pop(array, (position, child))
            if start < position - 1 and isinstance(fill, Loop) and isinstance(child, Loop):
                found.append((fill.name, child.name))
        if len(accesses) == 1:
            waiting[accesses[0].array] = position, child
    return found


def _groups(state: State) -> Iterator[list[Nest]]:
    by_home: dict[Node | None, dict[Node, Nest]] = {}
    for nest in nests(state):
        by_home.setdefault(parent(state, state.loop(nest.top)), {})[state.loop(nest.top)] = nest
    for home, found in by_home.items():
        if isinstance(home, Sequence) and len(found) > 1:
            for _, members in groupby(map(found.get, home.children), lambda nest: _shape(state, nest)):
                run = [nest for nest in members if nest]
                for start in range(0, len(run), MOST_NESTS):
                    yield from (group for group in _cut(state, run[start : start + MOST_NESTS]) if len(group) > 1)


def _shape(state: State, nest: Nest | None) -> list[Span] | None:
    return [span for name in nest.spatial for span in loop_spans(state, state.loop(name))] if nest else None


def _cut(state: State, run: list[Nest]) -> Iterator[list[Nest]]:
    """The run in pieces, each as long as it can be."""
    starts = [n for n in range(len(run)) if n == 0 or _kept_apart(state, run[n - 1 : n + 1]).edges]
    for start, end in pairwise([*starts, len(run)]):
        yield from _cut_further(state, run[start:end])


def _cut_further(state: State, run: list[Nest]) -> Iterator[list[Nest]]:
    """Neighbours in `run` can be fused, but those further apart may still keep one another out."""
    apart = _kept_apart(state, run) if len(run) > 2 else nx.Graph()
    group: list[Nest] = []
    arrays: set[str] = set()
    for nest in run:
        used = {a.array for name in statement_names(state.loop(nest.top)) for a in state.statements[name].accesses}
        if len(arrays | used) > MOST_ARRAYS or any(apart.has_edge(nest, other) for other in group):
            yield group
            group, arrays = [], set()
        group.append(nest)
        arrays |= used
    yield group


def _kept_apart(state: State, run: list[Nest]) -> "nx.Graph[Nest]":
    """Links two nests where an instance of one depends on an instance of the other in a different thread."""
    home = {place: nest for nest in run for place in state.places_under(state.loop(nest.top))}
    apart: nx.Graph[Nest] = nx.Graph()
    for edge in edges(state, list(home)):
        first, second = home[edge.source], home[edge.sink]
        if first is not second and not apart.has_edge(first, second):
            ends = (place.values(map(state.loop, home[place].spatial)) for place in (edge.source, edge.sink))
            pairs = edge.within(map(state.loop, first.around))
            if any(occurs(state, crossing) for crossing in differing(pairs, zip(*ends, strict=True))):
                apart.add_edge(first, second)
    return apart
