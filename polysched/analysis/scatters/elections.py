"""Find out which of the writes to an element is its last, or its first, so that no thread has to wait for another.

The instances are numbered in their order. A table takes the largest number that comes to each element, which is an
update that commutes. Of stores, only that one then has to be made:

    for k: y[i[k]] = x[k]     ->      writer[...] = -1
                                      for k: writer[i[k]] = max(writer[i[k]], k)
                                      for k: y[i[k]] = x[k], if writer[i[k]] == k

To *gather* is to go over the elements instead, as in `y[n] = x[writer[n]]`. An update needs the old value, so there the
least number goes first, and each further *round* finds the next. The old loop stays for what is left after the last
round, and ends where nothing is. Every element sees its updates in their old order, and so gets the old bits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import numpy as np

from polysched.analysis.expansions import Line, points_of
from polysched.analysis.folds import converted
from polysched.analysis.scatters.expansion import ScatterPasses, Written
from polysched.analysis.scatters.writes import Scatter, all_hold, checks_in, retargeted, shared_operator
from polysched.analysis.spans import outer_names
from polysched.errors import IllegalSchedule
from polysched.model.affine import to_set
from polysched.model.arrays import Array
from polysched.model.atomics import Elected, Seldom
from polysched.model.dtypes import BOOL, INT32, INT64
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    IndexValue,
    Reported,
    constant,
    rewrite,
    variables_of,
    where,
    with_parts,
)
from polysched.model.index import TRUE, Call, Index, all_of, at_least, index, less, maximum, product
from polysched.model.sizes import Headroom
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place
from polysched.polyhedra.sets import SET

# Numbers are below this. A row that only data ends gets room for `LONGEST_ROW` of them.
MOST_NUMBERS, LONGEST_ROW = 2**62, 2**32
_ON_DATA = {"mul": "multiply", "div": "floor_divide", "mod": "remainder", "min": "minimum", "max": "maximum"}
_TRUE = constant(True, BOOL)


def elections(state: State, top: Loop, rounds: int, gather: bool, parts: int) -> ScatterPasses:
    """The passes of the step `elect`."""
    expansion = ScatterPasses(state, top)
    for written in expansion.written:
        election = Election(expansion, written)
        if any(scatter.checks_its_target for scatter in written.scatters.values()):
            raise IllegalSchedule(f"needs updates of {written.array.name} that cannot fail by its old value")
        only_stores = all(scatter.is_store for scatter in written.scatters.values())
        checks = _checks_of_values(written) if gather else ()
        tables = election.last(checks, parts) if only_stores else election.first(rounds, checks, parts)
        if gather:
            expansion.add("write", [_gathered(election, tables, only_stores)])
        for table in () if gather else tables:
            expansion.add("write", [_by_winner(election, table, place) for place in written.places])
        if not only_stores:
            _add_rest(election, tables[-1])
    return expansion


class Election:
    """Numbers the writes to the rows of one array, and makes tables with a number for each row."""

    def __init__(self, expansion: ScatterPasses, written: Written) -> None:
        self.expansion, self.written, first = expansion, written, written.places[0]
        if any(place.loops != first.loops for place in written.places):
            raise IllegalSchedule(f"needs all writes to {written.array.name} in the same loops")
        self.loops = written.row_loops(first)[len(written.outer) :]
        self.extents = [maximum(written.spans[loop].extent, 0) for loop in self.loops]

        sizes = expansion.sizes
        endless = [not sizes.unbounded.isdisjoint(extent.variables) for extent in self.extents]
        if any(endless[:-1]):
            raise IllegalSchedule("cannot number the iterations inside a loop that only data ends")
        self.is_endless = any(endless)
        if self.is_endless:
            self.extents[-1] = index(LONGEST_ROW)
        self.extents = [sizes.ranges.simplify(extent) for extent in self.extents]
        self._waits: dict[Place, Element] = {}
        self.count = product(self.extents) * len(written.places)
        most = sizes.ranges.interval(self.count)[1]
        self.dtype = INT32 if most < np.iinfo(INT32).max else INT64
        if most > MOST_NUMBERS:
            reason = f"numbering the writes to {written.array.name}"
            expansion.sizes = sizes.require(
                Headroom(at_least(MOST_NUMBERS, self.count), reason, self.count, MOST_NUMBERS)
            )

    def number(self, place: Place) -> Expression:
        number = index(0)
        for loop, extent in zip(self.loops, self.extents, strict=True):
            number = number * extent + self.written.position(loop)
        return IndexValue(self.dtype, number * len(self.written.places) + self.written.places.index(place))

    def entry(self, table: Array, place: Place) -> Element:
        return self.written.entry(table, self.written.scatters[place], self.written.chosen)

    def wins(self, table: Array, place: Place) -> Expression:
        return Elected(BOOL, "equal", (self.entry(table, place), self.number(place)))

    def still_waits(self, table: Array, place: Place) -> tuple[Expression, ...]:
        """The conditions under which the rounds up to that of `table` have not made a write."""
        is_after = Seldom(BOOL, "greater", (self.number(place), self.entry(table, place)))
        noted = [self._waits[place]] if place in self._waits else []
        return *noted, *self.written.scatters[place].conditions, is_after

    def last(self, checks: Sequence[Expression] = (), parts: int = 1) -> list[Array]:
        """The table of each row's last writer. It has -1 for a row with none."""
        (table,) = self._tables(1, -1)
        self._vote(table, "maximum", self._all_voters(checks), parts)
        return [table]

    def first(self, rounds: int, checks: Sequence[Expression], parts: int) -> list[Array]:
        """The tables of each row's first writer, its second and so on. They have the largest integer for none."""
        tables = self._tables(rounds, np.iinfo(self.dtype).max)
        self._vote(tables[0], "minimum", self._all_voters(checks), parts)
        for before, table in pairwise(tables):
            conditions = {place: self.still_waits(before, place) for place in self.written.places}
            notes = [] if self.is_endless else [self._note(place, tests) for place, tests in conditions.items()]
            conditions |= {place: (Seldom(BOOL, "cast", (waits,)),) for place, waits in self._waits.items()}
            self._vote(table, "minimum", conditions, parts, notes)
        return tables

    def among(self, condition: Expression, last: bool) -> Array:
        """The table of each row's first writer, or its `last`, among those that meet a further condition."""
        (table,) = self._tables(1, -1 if last else np.iinfo(self.dtype).max)
        self._vote(table, "maximum" if last else "minimum", self._all_voters([condition]), 1)
        return table

    def _all_voters(self, checks: Sequence[Expression]) -> dict[Place, tuple[Expression, ...]]:
        scatters = self.written.scatters.items()
        return {place: (*one.conditions, *checks, *self._has_room(one)) for place, one in scatters}

    def _note(self, place: Place, conditions: Sequence[Expression]) -> Line:
        """Note whether a write still waits, so that one that does not need not look its row up again."""
        if place not in self._waits:
            waits = self.expansion.array(f"{self.written.array.name}_waits", BOOL, self.extents)
            self._waits[place] = Element(BOOL, waits.name, tuple(map(self.written.position, self.loops)))
        body = Assign(self._waits[place], _unchecked(all_hold(conditions)))
        return Line("waits", body, (place,), self.written.row_loops(place))

    def _tables(self, count: int, nobody: int) -> list[Array]:
        written, rows = self.written, self.written.chosen
        name = f"{written.array.name}_writer"
        tables = [self.expansion.array(name, self.dtype, written.shape(rows)) for _ in range(count)]
        bodies = (Assign(written.each(table, rows), constant(nobody, self.dtype)) for table in tables)
        self.expansion.add("clear", [written.over_table("clear", body, rows) for body in bodies])
        return tables

    def _vote(
        self,
        table: Array,
        operator: str,
        conditions: Mapping[Place, tuple[Expression, ...]],
        parts: int,
        notes: Sequence[Line] = (),
    ) -> None:
        """A nest for each of the `parts` of the table's slowest axis. The first starts with the `notes`."""
        for part in range(parts):
            lines = [] if part else list(notes)
            for place, scatter in self.written.scatters.items():
                entry, tests = self.entry(table, place), conditions[place]
                entry = entry.rebuilt(_unchecked) if notes else entry
                if parts > 1:
                    row, length = _as_data(entry.subscripts[0], {}), (table.shape[0] + parts - 1) // parts
                    start, end = (IndexValue(INT64, length * n) for n in (part, part + 1))
                    tests += (Apply(BOOL, "greater_equal", (row, start)), Apply(BOOL, "less", (row, end)))
                body = retargeted(replace(scatter, conditions=tests), entry, operator, self.number(place))
                lines.append(Line("vote", body, (place,), self.written.row_loops(place)))
            self.expansion.add("vote", lines)

    def _has_room(self, scatter: Scatter) -> list[Expression]:
        if not self.is_endless:
            return []
        fits = IndexValue(BOOL, less(self.written.position(self.loops[-1]), LONGEST_ROW))
        valid = Apply(BOOL, "logical_or", (fits, Apply(BOOL, "logical_not", (scatter.condition,))))
        message = f"a loop that writes to {self.written.array.name} has over {LONGEST_ROW} iterations"
        return [Checked(BOOL, _TRUE, valid, message)]


def _by_winner(election: Election, table: Array, place: Place) -> Line:
    scatter = election.written.scatters[place]
    body = replace(scatter, conditions=(*scatter.conditions, election.wins(table, place))).body
    return Line("elected", body, (place,), place.loops)


def _add_rest(election: Election, table: Array) -> None:
    """The updates that no round has reached. Their checks have been made.

    A sum that may be regrouped can go on to `fixed_point`. Any other loop stays serial, so it is told where to `end`.
    """
    expansion, written = election.expansion, election.written
    later = {}
    for place, scatter in written.scatters.items():
        later[place] = replace(scatter, conditions=election.still_waits(table, place))
    update, ahead = shared_operator(later.values()), list[Expression]()
    if election.loops and not (update and update.operator.sums and expansion.state.reassociate):
        end = Element(INT64, expansion.array(f"{written.array.name}_end", INT64, []).name, ())
        position = written.position(election.loops[0])
        bodies = {at: retargeted(one, end, "maximum", IndexValue(INT64, position + 1)) for at, one in later.items()}
        expansion.add("clear", [written.over_table("clear", Assign(end, constant(0, INT64)), [])])
        expansion.add("vote", [Line("end", body, (at,), written.row_loops(at)) for at, body in bodies.items()])
        ahead = [Apply(BOOL, "less", (IndexValue(INT64, position), Seldom(INT64, "positive", (end,))))]
    lines = []
    for place, scatter in later.items():
        body = replace(scatter, conditions=(*ahead, *scatter.conditions)).body
        lines.append(
            Line("rest", Assign(body.target.rebuilt(_unchecked), _unchecked(body.value)), (place,), place.loops)
        )
    expansion.add("rest", lines)


def _unchecked(root: Expression) -> Expression:
    def change(node: Expression) -> Expression:
        if not isinstance(node, Checked):
            return node
        return node.value if isinstance(node, Reported) else where(node.valid, node.value, constant(0, node.dtype))

    return rewrite(root, change)


def _checks_of_values(written: Written) -> list[Expression]:
    """A gather computes only the winners' values, so the vote makes the checks of all."""
    made = checks_in([written.first.target, *written.first.conditions])
    checks = [check for check in checks_in([written.first.value]) if check not in made]
    if any(not variables_of(check.valid).isdisjoint(outer_names(written.columns.values())) for check in checks):
        raise IllegalSchedule(f"cannot gather into {written.array.name}, whose values are checked column by column")
    return [Checked(BOOL, _TRUE, check.valid, check.message) for check in checks]


def _gathered(election: Election, tables: Sequence[Array], is_last: bool) -> Line:
    """One statement over the array, which makes the writes of all the rounds."""
    written, scatter = election.written, election.written.first
    if len(written.places) > 1 or scatter.target.guard != TRUE or election.is_endless or not _is_rectangle(election):
        raise IllegalSchedule(f"needs one statement in a rectangle of loops to gather into {written.array.name}")
    target = written.own(written.chosen)
    value: Expression = target
    for table in tables:
        writer = written.each(table, written.chosen)
        nobody = constant(-1 if is_last else np.iinfo(table.dtype).max, table.dtype)
        is_written = Apply(BOOL, "not_equal", (writer, nobody))
        iteration = _iteration(election, converted(where(is_written, writer, constant(0, table.dtype)), INT64))
        old = Element(target.dtype, "@old", ())
        new = _at_data(_unchecked(with_parts(scatter.value, {scatter.target: old})), iteration)
        value = where(is_written, with_parts(new, {old: value}), value)
    columns = tuple(loop for loop in written.places[0].loops if loop in written.columns.values())
    return Line(
        "gather",
        Scatter(target, written.steady_conditions, value).body,
        written.places,
        (*written.outer, *columns),
        written.axes(written.chosen),
        written.within_array(written.chosen),
    )


def _is_rectangle(election: Election) -> bool:
    """Whether the first number is that of an instance wherever any is, and so can stand in for nobody."""
    written = election.written
    loops = (*written.outer, *election.loops)
    points, names = points_of(written.places, loops), outer_names(loops)
    starts = [at_least(0, written.position(loop)) for loop in election.loops]
    firsts = points.intersect(to_set(all_of(*starts), None, names))
    around, with_first = (one.project_out(SET, len(written.outer), len(election.loops)) for one in (points, firsts))
    return written.state.sizes.given(around).is_subset(with_first)


def _iteration(election: Election, number: Expression) -> dict[str, Expression]:
    """The value of each loop at a `number`."""
    values = {}
    for loop, extent in reversed(list(zip(election.loops, election.extents, strict=True))):
        span, length = election.written.spans[loop], IndexValue(INT64, extent)
        position = number if loop is election.loops[0] else Apply(INT64, "remainder", (number, length))
        values[outer_names([loop])[0]] = _as_data(
            span.first + index("@position") * span.stride, {"@position": position}
        )
        number = Apply(INT64, "floor_divide", (number, length))
    return values


def _at_data(root: Expression, values: Mapping[str, Expression]) -> Expression:
    """`root` where some variables have `values` that come from data."""

    def moves(at: Index | Expression) -> bool:
        return isinstance(at, Index) and not at.variables.isdisjoint(values)

    def change(node: Expression) -> Expression:
        if isinstance(node, IndexValue) and moves(node.value):
            return converted(_as_data(node.value, values), node.dtype)
        if not isinstance(node, Element):
            return node
        if moves(node.guard):
            raise IllegalSchedule(f"cannot gather a value that reads {node.array} under a condition on its loops")
        return replace(node, subscripts=tuple(_as_data(at, values) if moves(at) else at for at in node.subscripts))

    return rewrite(root, change)


def _as_data(value: Index | Expression, values: Mapping[str, Expression]) -> Expression:
    if isinstance(value, Expression):
        return value
    moving = [(atom, factor) for atom, factor in value.terms if not index(atom).variables.isdisjoint(values)]
    steady = value - Index(tuple(moving))
    terms: list[Expression] = [IndexValue(INT64, steady)] if steady != index(0) or not moving else []
    for atom, factor in moving:
        if not isinstance(atom, Call):
            term = values[atom]
        elif atom.operator in _ON_DATA:
            term = _folded(_ON_DATA[atom.operator], [_as_data(operand, values) for operand in atom.operands])
        else:
            raise IllegalSchedule("cannot gather a value that depends on a condition on its loops")
        terms.append(term if factor == 1 else _folded("multiply", [term, constant(factor, INT64)]))
    return _folded("add", terms)


def _folded(operation: str, operands: Sequence[Expression]) -> Expression:
    return reduce(lambda a, b: Apply(INT64, operation, (a, b)), operands)
