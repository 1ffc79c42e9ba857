"""Turn a set of offending pairs into a refusal that names two concrete instances."""

from collections.abc import Mapping, Sequence

import islpy as isl

from polysched.analysis.dependences import Dependence
from polysched.errors import IllegalSchedule, Instance
from polysched.model.affine import to_set
from polysched.model.index import Index, all_of, equal, index
from polysched.model.state import State
from polysched.model.statements import Access, Statement
from polysched.model.tree import Loop, Place
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import graph, smallest_point

_WRITES = {"flow": (True, False), "anti": (False, True), "output": (True, True)}


def refusal(
    states: Sequence[State], dependence: Dependence, pairs: isl.Map, action: str, consequence: str
) -> IllegalSchedule:
    """`action` and `consequence` complete "<step> <action> a dependence on A" and "S1 reads it, and <consequence>".

    The pair is the one at the smallest sizes. Its distance is along the loops that its two instances share, in the
    first of `states` where those loops tell them apart, or else in the last.
    """
    state = states[0]
    parameters, point = smallest_point(pairs.intersect_params(state.sizes.context).wrap())
    sizes = {unescape(name): value for name, value in parameters.items()}
    first, second = state.statements[dependence.source], state.statements[dependence.sink]
    source = Instance(first.name, dict(zip(first.iterators, point, strict=False)))
    sink = Instance(second.name, dict(zip(second.iterators, point[len(first.iterators) :], strict=True)))
    distances = [_distance(candidate, source, sink, sizes) for candidate in states]
    distance = next(filter(any, distances), distances[-1])
    early, late, element = _meeting(state, dependence, source, sink, sizes)
    verbs = ["writes" if access.writes else "reads" for access in (early, late)]
    if element is None:
        touched = f"{source} {verbs[0]} {early.array}; {sink} {verbs[1]} {late.array}, perhaps at the same place"
    else:
        touched = f"{source} {verbs[0]} {early.array}[{', '.join(map(str, element)) or '()'}]; {sink} {verbs[1]} it"
    return IllegalSchedule(
        f"{action} a dependence on {early.array}" + (f", distance {distance}" if distance else ""),
        detail=f"{touched}, and {consequence}.",
        array=early.array,
        element=element,
        distance=distance,
        source=source,
        sink=sink,
        sizes=sizes,
    )


def place_of(state: State, instance: Instance, sizes: Mapping[str, int]) -> tuple[Place, isl.Set]:
    """The leaf that holds an instance, and the instance as a set."""
    fixed = all_of(*(equal(index(name), value) for name, value in {**sizes, **instance.iterators}.items()))
    point = to_set(fixed, instance.statement, list(instance.iterators))
    return next(p for p in state.places_of(instance.statement) if not point.is_disjoint(p.leaf.instances)), point


def shared_loops(first: Place, second: Place) -> list[Loop]:
    return [a for a, b in zip(first.loops, second.loops, strict=False) if a is b]


def _distance(state: State, source: Instance, sink: Instance, sizes: Mapping[str, int]) -> tuple[int, ...]:
    ends = [place_of(state, instance, sizes) for instance in (source, sink)]
    loops = shared_loops(ends[0][0], ends[1][0])
    early, late = (smallest_point(graph(point, place.values(loops)).range())[1] for place, point in ends)
    return tuple(b - a for a, b in zip(early, late, strict=True))


def _meeting(
    state: State, dependence: Dependence, source: Instance, sink: Instance, sizes: Mapping[str, int]
) -> tuple[Access, Access, tuple[int, ...] | None]:
    """The two accesses that make the dependence, and their element unless data or an overlap decides it."""
    early, late = (
        [
            (access, _element(access, {**sizes, **instance.iterators}))
            for access in _accesses(state, state.statements[instance.statement], dependence.storage)
            if access.writes == writes
        ]
        for instance, writes in zip((source, sink), _WRITES[dependence.kind], strict=True)
    )
    met = ((a, b, x) for a, x in early for b, y in late if x is not None and (a.array, x) == (b.array, y))
    return next(met, (early[0][0], late[0][0], None))


def _accesses(state: State, statement: Statement, storage: str) -> list[Access]:
    return [access for access in statement.accesses if state.arrays[access.array].storage == storage]


def _element(access: Access, values: Mapping[str, int]) -> tuple[int, ...] | None:
    if access.element is None:
        return None
    subscripts = [s for s in access.element.subscripts if isinstance(s, Index) and s.variables <= values.keys()]
    if len(subscripts) < len(access.element.subscripts):
        return None
    return tuple(subscript.evaluate(values) for subscript in subscripts)
