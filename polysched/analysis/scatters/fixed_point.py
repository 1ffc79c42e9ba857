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

The 14 bits to spare also make each term within 2**14 of the *top*, the largest term of all elements, an exact integer
at the top's scale. With a `common` scale, such terms need no peak, and so one atomic update and not two:

    for k: top = max(top, level(x[k]))
    for k: common[i[k]] += x[k] * 2**shift(top), if x[k] is near the top, and else it goes the way above

An infinite top leaves no term near it. It is also made so where an element is -0.0, since terms that cancel would have
to turn that into 0.0, and leave no trace in `common`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from polysched.analysis.expansions import Line
from polysched.analysis.folds import Update, converted
from polysched.analysis.scatters.elections import Election
from polysched.analysis.scatters.expansion import ScatterPasses, Written
from polysched.analysis.scatters.writes import Scatter, all_hold, retargeted, shared_operator
from polysched.errors import IllegalSchedule
from polysched.model.arrays import Array
from polysched.model.atomics import Seldom, SeldomElected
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


def fixed_point_sums(state: State, top: Loop, rows: Rows, keep: bool, common: bool) -> ScatterPasses:
    """The passes of the step `fixed_point`. Writes to other arrays stay as they are, beside the search for peaks."""
    expansion, sums, others = ScatterPasses(state, top), list[_Sum](), list[Line]()
    for written in expansion.written:
        if is_float_sum(written):
            sums.append(_Sum(expansion, written, rows, keep, common))
        else:
            others += [Line("write", one.body, (place,), place.loops) for place, one in written.scatters.items()]
    if not sums:
        raise IllegalSchedule(f"needs a sum of floats through an index, and {top.name} has none")
    for one in sums:
        expansion.add("clear", one.clearing())
    for one in sums if common else ():
        expansion.add("survey", [one.surveying_elements()])
    expansion.add("survey", [line for one in sums if common for line in one.surveying_terms()])
    expansion.add("measure", [*others, *(line for one in sums for line in one.measuring())])
    expansion.add("add", [line for one in sums for line in one.adding()])
    for one in sums:
        expansion.add("finish", one.finishing())
    return expansion


def is_float_sum(written: Written) -> bool:
    update = shared_operator(written.scatters.values())
    return update is not None and update.operator.sums and update.operator.dtype in NAMES


@dataclass(frozen=True)
class Layout:
    """What the sums into an array take. An element has `parts` of a peak and some `digits`, for terms of `dtype`.

    Where the terms have no bound, it also `counts` them. Those of the `looked_up` places may be kept between passes.
    """

    dtype: np.dtype[np.floating]
    parts: tuple[str | None, ...]
    digits: tuple[str, ...]
    counts: bool
    looked_up: dict[Place, Update]

    @property
    def may_have_common_scale(self) -> bool:
        return len(self.parts) == 1 and not self.counts

    def spare_bits(self, terms: int) -> int:
        """Those that the digits have beyond a term's own."""
        return len(self.digits) * (ROOM - terms.bit_length()) - np.finfo(self.dtype).nmant - 1


def layout_of(written: Written) -> Layout:
    updates = {place: one.update for place, one in written.scatters.items() if one.update}
    is_double = any(part_type(update.operator.dtype) == FLOAT64 for update in updates.values())
    counts = written.state.sizes.ranges.interval(written.terms)[1] >= MOST_UNCOUNTED
    looked_up = {}
    for place, update in () if counts or written.columns or written.parts else updates.items():
        if len(place.loops) == len(written.outer) + 1 and any(load.children for load in loads_of(update.term)):
            looked_up[place] = update
    return Layout(
        FLOAT64 if is_double else FLOAT32,
        tuple(PARTS) if is_complex(written.array.dtype) else (None,),
        ("high", "low") if part_type(written.array.dtype) == FLOAT64 else ("sum",),
        counts,
        looked_up,
    )


@dataclass(frozen=True)
class _Accumulators:
    """Those of real numbers, or of one part of complex ones."""

    part: str | None
    peak: Array
    digits: tuple[Array, ...]


class _Sum:
    """The lines for one array. A `place` of None stands for the loops over all of its elements."""

    def __init__(self, expansion: ScatterPasses, written: Written, rows: Rows, keep: bool, common: bool) -> None:
        self.written, self.rows, array = written, rows, written.array
        self.updates = {place: one.update for place, one in written.scatters.items() if one.update}
        layout = layout_of(written)
        self.dtype = layout.dtype
        if common and (rows != "all" or not layout.may_have_common_scale):
            needs = "real terms, a bound on their number, and accumulators for all rows"
            raise IllegalSchedule(f"needs {needs} for a common scale in {array.name}", array=array.name)

        shape = written.shape(written.free)
        if rows != "all":
            self.election = Election(expansion, written)
            (self.owner,) = self.election.last()
        if rows == "by_term":
            shape = [self.election.count, *written.shape([n for n in written.free if n in written.columns])]
        self.parts = []
        for part in layout.parts:
            name = f"{array.name}_{part}" if part else array.name
            peak = expansion.array(f"{name}_peak", UINT32, shape)
            digits = tuple(expansion.array(f"{name}_{digit}", INT64, shape) for digit in layout.digits)
            self.parts.append(_Accumulators(part, peak, digits))
        self.count = expansion.array(f"{array.name}_count", INT64, shape) if layout.counts else None

        # The digits at the common scale.
        self.common = [expansion.array(f"{array.name}_common_{x}", INT64, shape) for x in layout.digits if common]
        if common:
            self.top = Element(UINT32, expansion.array(f"{array.name}_top", UINT32, []).name, ())

        # A term that has to be looked up is kept for the second pass.
        self.kept: dict[Place, Element] = {}
        for place, update in layout.looked_up.items() if keep else ():
            terms = expansion.array(f"{array.name}_terms", update.term.dtype, [written.spans[place.loops[-1]].extent])
            self.kept[place] = Element(terms.dtype, terms.name, (written.position(place.loops[-1]),))

    def clearing(self) -> list[Line]:
        tables = [table for one in self.parts for table in (one.peak, *one.digits)] + self.common
        tables += [self.count] if self.count else []
        lines = [self.written.over_table("clear", Assign(self.top, constant(0, UINT32)), [])] if self.common else []
        for place in self._representatives():
            lines += [self._once("clear", place, self._at(table, place), constant(0, table.dtype)) for table in tables]
        return lines

    def surveying_elements(self) -> Line:
        element = converted(self.written.own(self.written.free), self.dtype)
        is_negative_zero = test("logical_and", _is_zero(element), test("signbit", element))
        level = where(is_negative_zero, constant(np.iinfo(UINT32).max, UINT32), constant(0, UINT32))
        body = Scatter(self.top, self.written.steady_conditions, apply("maximum", self.top, level)).body
        return self.written.over_table("top", body, self.written.free)

    def surveying_terms(self) -> Iterator[Line]:
        for place, update in self.updates.items():
            yield from self._keeping(place)
            level = _level(self._term(place, update, self.parts[0]))
            yield Line(
                "top", retargeted(self.written.scatters[place], self.top, "maximum", level), (place,), place.loops
            )

    def measuring(self) -> Iterator[Line]:
        for place, update in self.updates.items():
            if self.common:
                term = self._term(place, update, self.parts[0])
                for table, digit in zip(self.common, _digits(term, self.top, self._width(place)), strict=False):
                    yield self._fold("common", place, table, "add", digit, self._is_near_top(place))
            else:
                yield from self._keeping(place)
            for one in self.parts:
                level = _level(self._term(place, update, one))
                yield self._fold("peak", place, one.peak, "maximum", level, *self._needs_own_scale(place))
            if self.count:
                yield self._fold("count", place, self.count, "add", constant(1, INT64))

    def adding(self) -> Iterator[Line]:
        for place, update in self.updates.items():
            for one in self.parts:
                term, peak, width = self._term(place, update, one), self._at(one.peak, place), self._width(place)
                high, low = _digits(term, peak, width)
                is_other_infinity = test("logical_and", test("isinf", term), test("not_equal", _level(term), peak))
                spoils = test("logical_or", test("isnan", term), is_other_infinity)
                digits = [where(_is_finite(peak, self.dtype), high, converted(spoils, INT64)), low]
                for table, digit in zip(one.digits, digits, strict=False):
                    yield self._fold("add", place, table, "add", digit, *self._needs_own_scale(place))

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

    def _keeping(self, place: Place) -> Iterator[Line]:
        if place in self.kept:
            yield Line("term", Assign(self.kept[place], self.updates[place].term), (place,), place.loops)

    def _is_near_top(self, place: Place) -> Expression:
        """Whether the term is an exact integer at the common scale, as a zero is too."""
        bits = apply("multiply", self._width(place), constant(len(self.common), INT32))
        spare = apply("subtract", bits, constant(np.finfo(self.dtype).nmant + 1, INT32))
        term = self._term(place, self.updates[place], self.parts[0])
        exponent = _exponent(_level(term), self.dtype)
        is_near = test("greater_equal", apply("add", exponent, spare), _exponent(self.top, self.dtype))
        return test("logical_and", _is_finite(self.top, self.dtype), test("logical_or", is_near, _is_zero(term)))

    def _needs_own_scale(self, place: Place) -> list[Expression]:
        return [Seldom(BOOL, "logical_not", (self._is_near_top(place),))] if self.common else []

    def _total(self, one: _Accumulators, place: Place | None) -> Expression:
        """The sum of an element's terms, in float64."""
        peak, width = self._at(one.peak, place), self._width(place)
        digits = [self._at(table, place) for table in one.digits]
        total = _value(digits, peak, width, self.dtype)
        if self.common:
            common = _value([self._at(table, place) for table in self.common], self.top, width, self.dtype)
            total = apply("add", total, common)
        if len(self.parts) > 1:
            total = where(self._is_empty(one, place), constant(-0.0, FLOAT64), total)

        is_negative = _is_zero(apply("bitwise_and", peak, constant(1, UINT32)))
        infinity = where(is_negative, constant(-np.inf, FLOAT64), constant(np.inf, FLOAT64))
        unbounded = where(_is_zero(digits[0]), infinity, constant(np.nan, FLOAT64))
        return where(_is_finite(peak, self.dtype), total, unbounded)

    def _is_empty(self, one: _Accumulators, place: Place | None) -> Expression:
        """Whether the terms change nothing, as where there is none but -0.0."""
        return all_hold([_is_zero(self._at(table, place)) for table in (one.peak, *one.digits, *self.common)])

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

    def _fold(
        self, purpose: str, place: Place, table: Array, operator: str, term: Expression, *tests: Expression
    ) -> Line:
        scatter = self.written.scatters[place]
        scatter = replace(scatter, conditions=(*scatter.conditions, *tests))
        body = retargeted(scatter, self._at(table, place), operator, term)
        return Line(purpose, body, (place,), place.loops)


def _digits(term: Expression, peak: Expression, width: Expression) -> tuple[Expression, Expression]:
    """The high digit of a term at the scale of a `peak`, and the low one."""
    scaled = apply("ldexp", term, _shift(peak, width, term.dtype))
    high = apply("rint", scaled)
    low = apply("rint", apply("ldexp", apply("subtract", scaled, high), width))
    return converted(high, INT64), converted(low, INT64)


def _value(
    digits: Sequence[Expression], peak: Expression, width: Expression, dtype: np.dtype[np.floating]
) -> Expression:
    """What digits at the scale of a `peak` stand for, in float64."""
    total = converted(digits[0], FLOAT64)
    for low in digits[1:]:
        total = apply("add", total, apply("ldexp", converted(low, FLOAT64), apply("negative", width)))
    return apply("ldexp", total, apply("negative", _shift(peak, width, dtype)))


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
