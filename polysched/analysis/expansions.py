"""The statements that take the place of a loop, as a list for a step to build.

An analysis that knows some algebra fills the list in. The verifier asks it again, and compares the list with what the
step has built. Every expression is in terms of the old loops' `outer_names`, and of the new axes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import islpy as isl

from polysched.analysis.spans import outer_names
from polysched.model.affine import to_set
from polysched.model.arrays import Array, dense_strides
from polysched.model.dtypes import DType
from polysched.model.index import TRUE, Index, all_of, at_least, index, less, maximum
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Node, Place
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import SET, union

# A variable and its extent, for each further loop around a statement.
Axes = tuple[tuple[str, Index], ...]


@dataclass(frozen=True)
class Line:
    """A new statement, under some of the old `loops` and then `axes`. It runs wherever one of `places` does.

    With a `depth`, the axes go after only so many of the loops. `run` is that of a `Statement`.
    """

    purpose: str
    body: Assign
    places: tuple[Place, ...]
    loops: tuple[Loop, ...]
    axes: Axes = ()
    only: Index = TRUE
    depth: int | None = None
    run: int | None = None

    @property
    def variables(self) -> list[str]:
        return [*outer_names(self.loops), *(name for name, _ in self.axes)]

    @property
    def levels(self) -> list[Loop | str]:
        """The loops and the axes, outermost first."""
        depth = len(self.loops) if self.depth is None else self.depth
        return [*self.loops[:depth], *(name for name, _ in self.axes), *self.loops[depth:]]

    @property
    def points(self) -> isl.Set:
        """The values of the `variables`."""
        inside = (test for name, extent in self.axes for test in (at_least(index(name), 0), less(index(name), extent)))
        iterations = points_of(self.places, self.loops).add_dims(SET, len(self.axes))
        return iterations.intersect(to_set(all_of(self.only, *inside), None, self.variables))


def points_of(places: Sequence[Place], loops: Sequence[Loop]) -> isl.Set:
    return union(place.times(loops).range() for place in places).coalesce()


class Expansion:
    """The new `arrays`, and the lines of each of the new `nests`, in order. A nest comes with its role.

    They take the place of the `replaced` nodes, which are neighbours. Only those used the `dropped` arrays.
    """

    def __init__(self, state: State, top: Loop) -> None:
        self.state, self.top, self.sizes = state, top, state.sizes
        self.outer = state.places_under(top)[0].loops_above(top)
        self.replaced: tuple[Node, ...] = (top,)
        self.dropped: set[str] = set()
        self.arrays: dict[str, Array] = {}
        self.nests: list[tuple[str, list[Line]]] = []

    def array(self, name: str, dtype: DType, extents: Sequence[Index]) -> Array:
        """A new temporary, in C's order."""
        shape = []
        for extent in extents:
            self.sizes, affine = self.sizes.extent(self.sizes.ranges.simplify(maximum(extent, 0)), "terms", self._taken)
            shape.append(affine)
        name = fresh(name, {*self.state.arrays, *self.arrays}, "_")
        self.arrays[name] = Array(name, dtype, tuple(shape), dense_strides(shape), "temporary")
        return self.arrays[name]

    @property
    def all_arrays(self) -> dict[str, Array]:
        return {name: array for name, array in self.state.arrays.items() if name not in self.dropped} | self.arrays

    @property
    def _taken(self) -> frozenset[str]:
        return frozenset(name for statement in self.state.statements.values() for name in statement.iterators)
