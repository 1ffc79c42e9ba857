"""Turn a set of offending pairs into a refusal that names two concrete instances."""

from collections.abc import Mapping, Sequence
from itertools import product

import islpy as isl

from polysched.analysis.dependences import Dependence
from polysched.errors import IllegalSchedule, Instance
from polysched.model.affine import to_set
from polysched.model.index import all_of, equal, index
from polysched.model.state import State
from polysched.model.statements import Access
from polysched.model.tree import Place, shared_loops
from polysched.polyhedra.names import unescape
from polysched.polyhedra.sets import graph, smallest_point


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


def _distance(state: State, source: Instance, sink: Instance, sizes: Mapping[str, int]) -> tuple[int, ...]:
    ends = [place_of(state, instance, sizes) for instance in (source, sink)]
    loops = shared_loops(ends[0][0], ends[1][0])
    early, late = (smallest_point(graph(point, place.values(loops)).range())[1] for place, point in ends)
    return tuple(b - a for a, b in zip(early, late, strict=True))


def _meeting(
    state: State, dependence: Dependence, source: Instance, sink: Instance, sizes: Mapping[str, int]
) -> tuple[Access, Access, tuple[int, ...] | None]:
    """The two accesses that make the dependence, and their element unless data or an overlap decides it."""

    def candidates(instance: Instance, writes: bool) -> list[Access]:
        accesses = state.statements[instance.statement].accesses
        return [a for a in accesses if a.writes == writes and state.arrays[a.array].storage == dependence.storage]

    early, late = candidates(source, dependence.kind != "anti"), candidates(sink, dependence.kind != "flow")
    for first, second in product(early, late):
        element = _element(first, {**sizes, **source.iterators})
        is_same = first.array == second.array and element == _element(second, {**sizes, **sink.iterators})
        if element is not None and is_same:
            return first, second, element
    return early[0], late[0], None


def _element(access: Access, values: Mapping[str, int]) -> tuple[int, ...] | None:
    element = access.element
    if element is None or element.children or not all(s.variables <= values.keys() for s in element.indices):
        return None
    return tuple(subscript.evaluate(values) for subscript in element.indices)
