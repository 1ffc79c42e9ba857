"""Take sums of floats through an index in integers, whose order does not show.

    for k: y[i[k]] += x[k]    ->      peak[...] = 0;  digit[...] = 0
                                      for k: peak[i[k]] = max(peak[i[k]], level(x[k]))
                                      for k: digit[i[k]] += round(x[k] * 2**shift(peak[i[k]]))
                                      for n: y[n] += digit[n] / 2**shift(peak[n])

Each element has a scale of its own, at which its largest term has `width` bits. That leaves just enough room in an
int64 for all terms: ten million have 38 bits each, where a float32 has 24. Terms of float64 have a second digit.

A term's *level* is the upper 32 of its bits, with the sign moved to the end and flipped. So levels rise from -0.0,
which changes no sum, over 0.0 and the finite magnitudes to the infinities. Once the peak is not finite, the digit
counts the terms that make the sum a NaN.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from polysched.analysis.folds import Update, converted
from polysched.analysis.scatters.elections import Election
from polysched.analysis.scatters.expansion import Expansion, Line, Written
from polysched.analysis.scatters.writes import Scatter, all_hold, retargeted, shared_operator
from polysched.errors import IllegalSchedule
from polysched.model.arrays import Array
from polysched.model.atomics import SeldomElected
from polysched.model.dtypes import (
    BOOL,
    BY_NAME,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    NAMES,
    PARTS,
    UINT64,
    is_complex,
    part_type,
)
from polysched.model.expressions import Apply, Element, Expression, IndexValue, apply, constant, loads_of, test, where
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place

# Which elements have accumulators, and are cleared and read: all, those of the rows that are written, or as many rows
# as there are terms, each of which serves the row whose last term that is.
Rows = Literal["all", "written", "by_term"]

UINT32 = BY_NAME["u32"]
# The sum of the terms' magnitudes stays below two to this power.
ROOM = 62
# Where there may be more terms than this, each element counts its own.
MOST_UNCOUNTED = 2**32


def fixed_point_sums(state: State, top: Loop, rows: Rows) -> Expansion:
    """The passes of the step `fixed_point`. Writes to other arrays stay as they are, beside the search for peaks."""
    expansion, sums, others = Expansion(state, top), list[_Sum](), list[Line]()
    for written in expansion.written:
        if is_float_sum(written):
            sums.append(_Sum(expansion, written, rows))
        else:
            others += [Line("write", one.body, (place,), place.loops) for place, one in written.scatters.items()]
    if not sums:
        raise IllegalSchedule(f"needs a sum of floats through an index, and {top.name} has none")
    for one in sums:
        expansion.add("clear", one.clearing())
    expansion.add("measure", [*others, *(line for one in sums for line in one.measuring())])
    expansion.add("add", [line for one in sums for line in one.adding()])
    for one in sums:
        expansion.add("finish", one.finishing())
    return expansion


def is_float_sum(written: Written) -> bool:
    update = shared_operator(written.scatters.values())
    return update is not None and update.operator.sums and update.operator.dtype in NAMES


@dataclass(frozen=True)
class _Accumulators:
    """Those of real numbers, or of one part of complex ones."""

    part: str | None
    peak: Array
    digits: tuple[Array, ...]


class _Sum:
    """The lines for one array. A `place` of None stands for the loops over all of its elements."""

    def __init__(self, expansion: Expansion, written: Written, rows: Rows) -> None:
        self.written, self.rows, array = written, rows, written.array
        self.updates = {place: one.update for place, one in written.scatters.items() if one.update}
        is_double = any(part_type(update.operator.dtype) == FLOAT64 for update in self.updates.values())
        self.dtype = FLOAT64 if is_double else FLOAT32

        shape = written.shape(written.free)
        if rows != "all":
            self.election = Election(expansion, written)
            (self.owner,) = self.election.last()
        if rows == "by_term":
            shape = [self.election.count, *written.shape([n for n in written.free if n in written.columns])]
        digits = ("high", "low") if part_type(array.dtype) == FLOAT64 else ("sum",)
        self.parts = []
        for part in PARTS if is_complex(array.dtype) else (None,):
            name = f"{array.name}_{part}" if part else array.name
            peak = expansion.array(f"{name}_peak", UINT32, shape)
            self.parts.append(
                _Accumulators(part, peak, tuple(expansion.array(f"{name}_{x}", INT64, shape) for x in digits))
            )
        is_bounded = expansion.sizes.ranges.interval(written.terms)[1] < MOST_UNCOUNTED
        self.count = None if is_bounded else expansion.array(f"{array.name}_count", INT64, shape)

        # A term that has to be looked up is kept for the second pass.
        self.kept: dict[Place, Element] = {}
        for place, update in self.updates.items() if is_bounded and not written.columns else ():
            loops = place.loops[len(written.outer) :]
            if len(loops) == 1 and any(load.children for load in loads_of(update.term)):
                terms = expansion.array(f"{array.name}_terms", update.term.dtype, [written.spans[loops[0]].extent])
                self.kept[place] = Element(terms.dtype, terms.name, (written.position(loops[0]),))

    def clearing(self) -> list[Line]:
        tables = [table for one in self.parts for table in (one.peak, *one.digits)] + [self.count] * bool(self.count)
        return [
            self._once("clear", place, self._at(table, place), constant(0, table.dtype))
            for place in self._representatives()
            for table in tables
            if table
        ]

    def measuring(self) -> Iterator[Line]:
        for place, update in self.updates.items():
            if place in self.kept:
                yield Line("term", Assign(self.kept[place], update.term), (place,), place.loops)
            for one in self.parts:
                yield self._fold("peak", place, one.peak, "maximum", _level(self._term(place, update, one)))
            if self.count:
                yield self._fold("count", place, self.count, "add", constant(1, INT64))

    def adding(self) -> Iterator[Line]:
        for place, update in self.updates.items():
            for one in self.parts:
                term, peak, width = self._term(place, update, one), self._at(one.peak, place), self._width(place)
                scaled = apply("ldexp", term, _shift(peak, width, self.dtype))
                high = apply("rint", scaled)
                is_other_infinity = test("logical_and", test("isinf", term), test("not_equal", _level(term), peak))
                spoils = test("logical_or", test("isnan", term), is_other_infinity)
                digits = [where(_is_finite(peak, self.dtype), converted(high, INT64), converted(spoils, INT64))]
                digits.append(converted(apply("rint", apply("ldexp", apply("subtract", scaled, high), width)), INT64))
                for table, digit in zip(one.digits, digits, strict=False):
                    yield self._fold("add", place, table, "add", digit)

    def finishing(self) -> list[Line]:
        lines = []
        for place in self._representatives():
            target = self.written.own(self.written.free) if place is None else self.written.scatters[place].target
            totals = tuple(self._total(one, place) for one in self.parts)
            total = Apply(COMPLEX128, "complex", totals) if len(totals) > 1 else totals[0]
            value = converted(apply("add", converted(target, total.dtype), total), target.dtype)
            is_empty = all_hold([self._is_empty(one, place) for one in self.parts])
            lines.append(self._once("finish", place, target, where(is_empty, target, value)))
        return lines

    def _total(self, one: _Accumulators, place: Place | None) -> Expression:
        """The sum of an element's terms, in float64."""
        peak, width = self._at(one.peak, place), self._width(place)
        high, *lower = (self._at(table, place) for table in one.digits)
        total = converted(high, FLOAT64)
        for low in lower:
            total = apply("add", total, apply("ldexp", converted(low, FLOAT64), apply("negative", width)))
        total = apply("ldexp", total, apply("negative", _shift(peak, width, self.dtype)))
        if len(self.parts) > 1:
            total = where(self._is_empty(one, place), constant(-0.0, FLOAT64), total)

        is_negative = _is_zero(apply("bitwise_and", peak, constant(1, UINT32)))
        infinity = where(is_negative, constant(-np.inf, FLOAT64), constant(np.inf, FLOAT64))
        unbounded = where(_is_zero(high), infinity, constant(np.nan, FLOAT64))
        return where(_is_finite(peak, self.dtype), total, unbounded)

    def _is_empty(self, one: _Accumulators, place: Place | None) -> Expression:
        """Whether the terms change nothing, as where there is none but -0.0."""
        return all_hold([_is_zero(self._at(table, place)) for table in (one.peak, *one.digits)])

    def _term(self, place: Place, update: Update, one: _Accumulators) -> Expression:
        term = self.kept.get(place, update.term)
        return converted(Apply(part_type(term.dtype), one.part, (term,)) if one.part else term, self.dtype)

    def _width(self, place: Place | None) -> Expression:
        """The bits of a digit."""
        terms = self.written.terms
        if terms.is_constant and not self.count:
            return constant(ROOM - terms.constant.bit_length(), INT32)
        count = self._at(self.count, place) if self.count else IndexValue(INT64, terms)
        # A float32 has the count's length, or by rounding one more, in its exponent.
        exponent = apply("right_shift", Apply(INT32, "view", (converted(count, FLOAT32),)), constant(23, INT32))
        return apply("minimum", apply("subtract", constant(ROOM + 126, INT32), exponent), constant(ROOM, INT32))

    def _at(self, table: Array, place: Place | None) -> Element:
        written = self.written
        if place is None:
            return written.each(table, written.free)
        if self.rows != "by_term":
            return written.entry(table, written.scatters[place], written.free)
        owner = apply("maximum", converted(self.election.entry(self.owner, place), INT64), constant(0, INT64))
        entry = written.entry(table, written.scatters[place], [n for n in written.free if n in written.columns])
        return replace(entry, subscripts=(owner, *entry.subscripts))

    def _representatives(self) -> tuple[Place | None, ...]:
        return self.written.places if self.rows == "by_term" else (None,)

    def _once(self, purpose: str, place: Place | None, target: Element, value: Expression) -> Line:
        """An assignment that is made once for each element that has accumulators."""
        written = self.written
        if place is not None:
            conditions = (*written.scatters[place].conditions, self.election.wins(self.owner, place))
            return Line(purpose, Scatter(target, conditions, value).body, (place,), place.loops)
        conditions = written.steady_conditions if target.array == written.array.name else ()
        if self.rows == "written":
            owner = written.each(self.owner, written.chosen)
            conditions += (SeldomElected(BOOL, "greater_equal", (owner, constant(0, owner.dtype))),)
        return written.over_table(purpose, Scatter(target, conditions, value).body, written.free)

    def _fold(self, purpose: str, place: Place, table: Array, operator: str, term: Expression) -> Line:
        body = retargeted(self.written.scatters[place], self._at(table, place), operator, term)
        return Line(purpose, body, (place,), place.loops)


def _level(term: Expression) -> Expression:
    if term.dtype == FLOAT32:
        bits: Expression = Apply(UINT32, "view", (term,))
    else:
        bits = converted(apply("right_shift", Apply(UINT64, "view", (term,)), constant(32, UINT64)), UINT32)
    is_positive = apply("right_shift", apply("invert", bits), constant(31, UINT32))
    return apply("bitwise_or", apply("left_shift", bits, constant(1, UINT32)), is_positive)


def _exponent(level: Expression, dtype: np.dtype[np.floating]) -> Expression:
    """The exponent's field."""
    return converted(apply("right_shift", level, constant(32 - np.finfo(dtype).nexp, UINT32)), INT32)


def _is_finite(level: Expression, dtype: np.dtype[np.floating]) -> Expression:
    return test("less", _exponent(level, dtype), constant(2 ** np.finfo(dtype).nexp - 1, INT32))


def _shift(peak: Expression, width: Expression, dtype: np.dtype[np.floating]) -> Expression:
    """The power of two that takes every magnitude up to the peak's to below `2**width`."""
    length = apply("subtract", _exponent(peak, dtype), constant(np.finfo(dtype).maxexp - 2, INT32))
    return apply("subtract", width, length)


def _is_zero(value: Expression) -> Expression:
    return test("equal", value, constant(0, value.dtype))
