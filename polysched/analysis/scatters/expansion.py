"""The passes that take the place of a loop of scatters, as a list of statements for a step to build.

The other files here fill such a list in. Every expression is in terms of the old loops' `outer_names`, and of the axes
of tables.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from polysched.analysis.expansions import Axes, Expansion, Line, points_of
from polysched.analysis.scatters.writes import Scatter, checks_in, indexed_arrays, scatters_into
from polysched.analysis.spans import Span, fixed_span, outer_names
from polysched.errors import IllegalSchedule
from polysched.model.arrays import Array
from polysched.model.atomics import InPart
from polysched.model.dtypes import INT64
from polysched.model.expressions import Element, Expression, constant, variables_of, where
from polysched.model.index import ONE, TRUE, Index, all_of, at_least, index, less, maximum, product
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place, shared_loops
from polysched.polyhedra.sets import SET, axis


class ScatterPasses(Expansion):
    """The old loop may hold nothing but scatters, none of which reads an array that another writes. A caller that has
    checked a loop of another kind gives the `scatters` that stand for it, in terms of the `outer_names`.
    """

    def __init__(self, state: State, top: Loop, scatters: Mapping[Place, Scatter] | None = None) -> None:
        super().__init__(state, top)
        self.written = []
        for name in indexed_arrays(state, top):
            if scatters is None:
                own = {at: one.in_loops(state, at) for at, one in scatters_into(state, top, name).items()}
            else:
                own = {at: one for at, one in scatters.items() if one.target.array == name}
            self.written.append(Written(self, name, own))

        scattering = {place for written in self.written for place in written.scatters}
        for place in state.places_under(top):
            name = place.leaf.statement
            if place not in scattering and scatters is None:
                reason = f"needs a loop that only writes through indices, unlike {name}"
                raise IllegalSchedule(reason, detail="Distribute it first." if scattering else "")
            is_plain = all(loop.is_serial and len(loop.dims) == 1 for loop in place.loops)
            if not is_plain or place.is_marked or len(state.places_of(name)) > 1:
                raise IllegalSchedule(f"needs {name} in one place, with no mark and no bound or merged loop around it")

    def add(self, role: str, lines: Sequence[Line]) -> None:
        """A nest, whose lines keep the order of the old statements."""
        order = self.state.places_under(self.top)
        if lines:
            self.nests.append((role, sorted(lines, key=lambda line: order.index(line.places[0]))))


class Part(NamedTuple):
    """The writes keep to so much of an axis. `tests` has the condition that says so, by the subscript that it tests."""

    start: Index
    length: int
    tests: dict[Index | Expression, InPart]


class Written:
    """The `scatters` of the loop into one `array`, whose axes are of three kinds.

    for k:                          t is *fixed*: the loop leaves it alone.
      for c:                        c is a *column*: a loop of its own runs along it, and decides nothing else.
        y[t, i[k], c] += x[k, c]    i[k] is *chosen*. The chosen subscripts name a *row*.

    Where a `sieve` keeps the writes to one of the `parts` of a chosen axis, a table has only that part of it.
    """

    def __init__(self, expansion: Expansion, name: str, scatters: dict[Place, Scatter]) -> None:
        state, self.outer = expansion.state, expansion.outer
        self.state, self.array = state, state.arrays[name]
        self.scatters, self.places = scatters, tuple(scatters)
        self.first = self.scatters[self.places[0]]

        steady = {*outer_names(self.outer), *state.sizes.names}
        is_guarded = any(scatter.target.guard != TRUE for scatter in self.scatters.values())
        alike = {} if is_guarded else self._alike_subscripts()
        self.fixed = {n: at for n, at in alike.items() if at.variables <= steady}
        self.columns: dict[int, Loop] = {}
        for loop in shared_loops(*self.places)[len(self.outer) :]:
            (variable,) = outer_names([loop])[:1]
            along = [n for n, at in alike.items() if at.variables - steady == {variable}]
            if along and alike[along[0]].slope(variable) in (ONE, -ONE) and self._decides_nothing(loop, along[0]):
                self.columns[along[0]] = loop
        self.free = [n for n in self.array.memory_order if n not in self.fixed]
        self.chosen = [n for n in self.free if n not in self.columns]
        self.parts = {n: part for n in self.chosen if (part := self._part(n, steady))}

    def _part(self, axis: int, steady: set[str]) -> Part | None:
        tests, bounds = {}, set()
        for scatter in self.scatters.values():
            subscript = scatter.target.subscripts[axis]
            starts = {one: one.start_for(subscript) for one in scatter.conditions if isinstance(one, InPart)}
            fixed = [(one, start) for one, start in starts.items() if start is not None and start.variables <= steady]
            if not fixed:
                return None
            tests[subscript], start = fixed[-1]
            bounds.add((start, tests[subscript].length))
        return Part(*bounds.pop(), tests) if len(bounds) == 1 else None

    def _alike_subscripts(self) -> dict[int, Index]:
        """Those that do not depend on data, and are the same in all the scatters."""
        along = zip(*(scatter.target.subscripts for scatter in self.scatters.values()), strict=True)
        return {n: some[0] for n, some in enumerate(along) if isinstance(some[0], Index) and len(set(some)) == 1}

    def _decides_nothing(self, loop: Loop, column: int) -> bool:
        """Whether no other subscript and no condition depends on the loop, and every row has all of its iterations."""
        variable, first = outer_names([loop])[0], self.places[0]
        for place, scatter in self.scatters.items():
            others = tuple(at for n, at in enumerate(scatter.target.subscripts) if n != column)
            deciding = Element(self.array.dtype, self.array.name, (*others, *scatter.conditions))
            if variable in variables_of(deciding):
                return False
            points, position = points_of([place], place.loops), len(outer_names(place.loops_above(loop)))
            rows = points.eliminate(SET, position, 1)
            columns = points.eliminate(SET, position + 1, points.dim(SET) - position - 1)
            columns = columns.eliminate(SET, len(self.outer), position - len(self.outer))
            is_alike = points_of([place], [*self.outer, loop]).is_equal(points_of([first], [*self.outer, loop]))
            if not is_alike or not rows.intersect(columns).is_subset(points):
                return False
        return True

    def row_loops(self, place: Place) -> tuple[Loop, ...]:
        """The loops around a scatter, but for those along columns."""
        return tuple(loop for loop in place.loops if loop not in self.columns.values())

    @cached_property
    def spans(self) -> dict[Loop, Span]:
        """For each loop of the nest, one that does not move with the others."""
        loops = dict.fromkeys(loop for place in self.places for loop in place.loops[len(self.outer) :])
        values = {loop: points_of([at for at in self.places if loop in at.loops], [loop]) for loop in loops}
        return {loop: fixed_span(axis(points, 0), self.state.sizes.names) for loop, points in values.items()}

    def position(self, loop: Loop) -> Index:
        return self.spans[loop].position(index(outer_names([loop])[0]))

    @property
    def terms(self) -> Index:
        """A bound on the writes to all rows together."""
        counts = (
            product(maximum(self.spans[x].extent, 0) for x in self.row_loops(at)[len(self.outer) :])
            for at in self.places
        )
        return self.state.sizes.ranges.simplify(sum(counts, index(0)))

    def shape(self, along: Sequence[int]) -> list[Index]:
        """That of a table with some of the array's axes. It has only those columns that the loop runs through."""
        return [self._extent(n) for n in along]

    def _extent(self, n: int) -> Index:
        if n in self.columns:
            return self.spans[self.columns[n]].extent
        whole = self.array.shape[n]
        if n not in self.parts or (whole.is_constant and 0 < whole.constant < self.parts[n].length):
            return whole
        return index(self.parts[n].length)

    def entry(self, table: Array, scatter: Scatter, along: Sequence[int]) -> Element:
        """What stands for the scatter's target in such a table."""
        target = scatter.target
        subscripts = tuple(self._in_table(n, target.subscripts[n]) for n in along)
        return Element(table.dtype, table.name, subscripts, target.guard)

    def _in_table(self, n: int, subscript: Index | Expression) -> Index | Expression:
        if n in self.parts:  # The writes to other parts all look at the first entry, and leave it alone.
            is_inside = self.parts[n].tests[subscript]
            return where(is_inside, is_inside.offset, constant(0, INT64))
        return self.position(self.columns[n]) if n in self.columns else subscript

    def axes(self, along: Sequence[int]) -> Axes:
        return tuple(zip((f"@{self.array.name}.{n}" for n in along), self.shape(along), strict=True))

    def each(self, table: Array, along: Sequence[int]) -> Element:
        """The element of such a table at its `axes`."""
        return Element(table.dtype, table.name, tuple(index(name) for name, _ in self.axes(along)))

    def own(self, along: Sequence[int]) -> Element:
        """The element of the array itself at some `axes`. Its other subscripts are the scatters'."""
        subscripts = list(self.first.target.subscripts)
        for n, (name, _) in zip(along, self.axes(along), strict=True):
            subscripts[n] = self._in_array(n, index(name))
        return Element(self.array.dtype, self.array.name, tuple(subscripts))

    def _in_array(self, n: int, position: Index) -> Index:
        """The subscript that a position along a table's axis stands for."""
        if n not in self.columns:
            return self.parts[n].start + position if n in self.parts else position
        loop, span = self.columns[n], self.spans[self.columns[n]]
        return self._alike_subscripts()[n].substitute({outer_names([loop])[0]: span.first + position * span.stride})

    @property
    def steady_conditions(self) -> tuple[Expression, ...]:
        """Those that the whole loop is under. With them on each write to the array, a loop around keeps its exit."""
        inside = set(outer_names(self.spans))
        shared = (test for test in self.first.conditions if all(test in x.conditions for x in self.scatters.values()))
        return tuple(test for test in shared if inside.isdisjoint(variables_of(test)) and not checks_in([test]))

    def over_table(self, purpose: str, body: Assign, along: Sequence[int]) -> Line:
        """A line for each entry that stands for some of the array. One that clears takes a part as a whole."""
        bounded = [n for n in along if purpose != "clear" or n not in self.parts]
        return Line(purpose, body, self.places, self.outer, self.axes(along), self.within_array(bounded))

    def within_array(self, along: Sequence[int]) -> Index:
        """Where the loops around move the columns or the parts, some of a table may lie outside the array."""
        inside = []
        for n, (name, _) in zip(along, self.axes(along), strict=True):
            if n in self.columns or n in self.parts:
                subscript = self._in_array(n, index(name))
                inside += [at_least(subscript, 0), less(subscript, self.array.shape[n])]
        return all_of(*inside)
