"""The distance vectors of the dependences in a nest."""

from collections.abc import Sequence

import islpy as isl

from polysched.analysis.dependences import edges
from polysched.analysis.spans import keeping
from polysched.model.state import State
from polysched.model.tree import Loop, Place
from polysched.polyhedra.sets import constant_bounds, only, smallest_point

# A tile's halo and its skew grow with the distances.
LONGEST = 8
# No tile has more axes than this, and along more a deep nest has exponentially many distances.
MOST_AXES = 3

Distance = tuple[int, ...]


def distances(
    state: State, places: Sequence[Place], loops: Sequence[Loop], storage: str | None = None
) -> set[Distance] | None:
    """The distances other than zero among `places`, in one run of the nested `loops`. None if no tile holds them."""
    found: set[Distance] = set()
    for edge in edges(state, places, storage):
        pairs = state.sizes.given(edge.within(edge.source.loops_above(loops[0])))
        deltas = keeping(pairs.apply_domain(edge.source.times(loops)).apply_range(edge.sink.times(loops)).deltas(), ())
        if deltas.is_empty():
            continue
        bounds = [ends for n in range(len(loops)) if (ends := constant_bounds(deltas, n)) != (0, 0)]
        if len(bounds) > MOST_AXES or any(end is None or abs(end) > LONGEST for ends in bounds for end in ends):
            return None
        while not deltas.is_empty():
            found.add(distance := tuple(smallest_point(deltas)[1]))
            deltas = deltas.subtract(only(isl.Set.universe(deltas.get_space()), distance))
    return set(filter(any, found))
