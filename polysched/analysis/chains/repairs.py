"""Derive what one pass over the columns keeps, and how that is repaired when a reference moves.

    m = max(s);  l = sum(exp(s - m))        keeps  M = max(s)  and  L = sum(exp(s - M))
    when M moves from c to d                L = L*exp(c - d)
    at the end                              l = L*exp(M - m)

    v = sum((x - mean)**2)                  keeps  U0, U1, U2, the sums of the powers of x - c, with c the mean so far
    when that moves by -e                   U2 = U2 + e*(2*U1 + e*U0);  U1 = U1 + e*U0

A move is a linear map of the sums. The same one serves from tile to tile, from a chunk to the whole row, and at the end
from the last reference to the source's own. So it is also the combiner of two runs of columns: move both to the
reference of their union, and add. A search for the place of an extreme forgets what it has found when that moves.

Any reference is right in exact arithmetic. These are the ones that lose no bits and leave no range:

    exponential     the source's extreme, kept finite so that columns of -inf count as 0
    ratio           the largest magnitude
    difference      the mean, or for one such factor the source's extreme
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product as combinations
from math import comb

import numpy as np

from polysched.analysis.chains.factors import EXTREMES, Factor, Product, ProductReader, Unrepairable, bare, reference_in
from polysched.analysis.chains.reading import COLUMN, Chain, Link
from polysched.analysis.chains.totals import Earlier, Total, earlier, totals_in
from polysched.analysis.folds import Operator, converted, identity
from polysched.analysis.semirings import Semiring
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import ACCUMULATORS, BOOL, FLOAT16, HALVES, DType, is_complex, is_float
from polysched.model.expressions import (
    Apply,
    Constant,
    Element,
    Expression,
    IndexValue,
    apply,
    constant,
    loads_of,
    postorder,
    test,
    variables_of,
    where,
    with_parts,
)
from polysched.model.index import maximum

# The terms of a mean are scaled by this, so that their sum is finite if they all are.
_SHRUNK = 2.0**-32


@dataclass(frozen=True)
class Basis:
    """A factor relative to its `reference`. That of a mean has the sum that is finite if all operands are."""

    factor: Factor
    reference: Expression
    finite_sum: Total | None = None

    def value(self, power: int) -> Expression:
        """The factor's power in one column."""
        factor, dtype = self.factor, self.reference.dtype
        if not power:
            value: Expression = constant(1, dtype)
        else:
            once = self.relative(factor.operand)
            value = reduce(lambda a, b: apply("multiply", a, b), [once] * power)
        return value if factor.condition is None else where(factor.condition, value, constant(0, dtype))

    @property
    def step(self) -> Expression:
        """What a move from the earlier reference to this one multiplies the factor by, or adds to it."""
        step, extreme = self.relative(earlier(self.reference)), self.factor.extreme
        if extreme is None:
            return step
        # While no column has been finite, there is nothing to put right, and the distance could overflow.
        is_first = test("equal", earlier(extreme), identity(EXTREMES[extreme.operation], extreme.dtype))
        return where(is_first, constant(self.factor.kind != "difference", step.dtype), step)

    def relative(self, value: Expression) -> Expression:
        if self.factor.kind == "ratio":
            return apply("multiply", value, self.inverse)
        value = apply("subtract", value, self.reference)
        for name, scale in self.factor.scalings:
            value = apply(name, value, scale)
        return value if self.factor.kind == "difference" else apply(self.factor.kind, value)

    @property
    def inverse(self) -> Expression:
        return apply("divide", constant(1, self.reference.dtype), self.reference)


# The power of each basis in a sum.
Powers = Mapping[Basis, int]


class Summary:
    """What a pass keeps for a chain. `results` has each fold's value in terms of totals, leaving out its start.

    `repairs` has the value of each relative total after a move, in terms of `Earlier` ones and the new references. Each
    comes before those that it reads. `of_rows` and `of_cells` are the parts that are worth computing once.
    """

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.results: dict[Link, Expression] = {}
        self.repairs: dict[Total, Expression] = {}
        self.of_rows: dict[Expression, str] = {}
        self.of_cells: dict[Expression, str] = {}
        self.references: set[Expression] = set()
        self._earlier: dict[Element, Total | None] = {}
        products = {link: product for link in chain.folds if (product := self._read(link))}
        # Only a table's values already carry the error of a sum in another order.
        self.has_half_weights = bool(chain.tables) and any(map(_meets_halves, products.values()))
        # Sums of the same factors all get the headroom that one of them needs, and so share their weights.
        cramped = {_bounded(product) for product in products.values() if _may_overflow(product)}
        for link, product in products.items():
            self.results[link] = self._sum(link, product, _bounded(product) in cramped)
        self.repairs = dict(sorted(self.repairs.items(), key=lambda item: -_sums_read(item[1])))
        for total in self.totals:
            if not total.is_relative:
                self._note_weights(total.term)

    @property
    def totals(self) -> list[Total]:
        return totals_in(*(self.results[link] for link in self.chain.folds), *self.repairs.values())

    def _note_weights(self, term: Expression) -> None:
        """In a term that has a width, the largest parts that are computed from a table and are the same across it."""
        tables = {link.target for link in self.chain.tables}
        for part in map(bare, same_across(term, self.chain.width_axes)):
            if not tables.isdisjoint(loads_of(part)):
                self.of_cells[part] = "weight"

    def _read(self, link: Link) -> Product | None:
        """Note the result of a fold that is no relative sum. For one that is, return its term."""
        update, operator = link.update, link.update.operator
        if operator.overflows or operator.dtype in ACCUMULATORS or is_complex(operator.dtype):
            raise IllegalSchedule(f"needs folds of real numbers in any order, unlike {link.main.name}")
        total, product = None, None
        if self._earlier.keys().isdisjoint(loads_of(update.term)):
            self.results[link] = total = Total(operator.dtype, operator.name, update.term)
        elif (search := self._search(operator, update.term)) is not None:
            self.results[link] = search
        elif operator.sums:
            product = ProductReader(update.term, self._earlier, {COLUMN, *self.chain.own_axes(link.main)}).product()
        else:
            raise Unrepairable(f"the {operator.name} in {link.main.name}")
        self._earlier[link.target] = total
        return product

    def _search(self, operator: Operator, term: Expression) -> Expression | None:
        """A fold over the columns that equal an extreme, as in argmin. None if the term is of another kind."""
        match term:
            case Apply(_, "where", (is_hit, found, missed)):
                pass
            case Apply(dtype, "cast", (is_hit,)) if is_hit.dtype == BOOL:
                found, missed = constant(1, dtype), constant(0, dtype)
            case _:
                return None
        if (tie := self._tie(is_hit)) is None:
            return None
        operand, result, extreme = tie
        is_nothing = missed is operator.neutral or (
            operator.name == "add" and isinstance(missed, Constant) and not missed.value
        )
        # With a place for each hit, the total is neutral only before the first column.
        is_a_bound = operator.name in ("minimum", "maximum") and isinstance(found, IndexValue)
        is_plain = self._earlier.keys().isdisjoint(loads_of(found) + loads_of(missed))
        if not is_plain or COLUMN in variables_of(missed) or not (is_nothing or is_a_bound):
            return None

        def hits(value: Expression, best: Expression) -> Expression:
            return with_parts(is_hit, {operand: converted(value, operand.dtype), result: converted(best, result.dtype)})

        def kept(so_far: Expression, is_still_hit: Expression) -> Expression:
            if not is_nothing:
                is_still_hit = test("logical_or", is_still_hit, test("equal", so_far, operator.neutral))
            return where(is_still_hit, so_far, missed)

        total = Total(operator.dtype, operator.name, where(hits(operand, extreme), found, missed))
        self.of_cells[operand] = "value"
        self.repairs[total] = kept(Earlier(total.dtype, total), hits(earlier(extreme), extreme))
        return kept(total, hits(extreme, result))

    def _tie(self, is_hit: Expression) -> tuple[Expression, Element, Total] | None:
        """The operand, the result and the total of a test for being the extreme. A NaN may count as that."""
        nan: Expression | None = None
        match is_hit:
            case Apply(_, "logical_or" | "bitwise_or", (is_equal, Apply(_, "isnan") as is_nan)):
                is_hit, nan = is_equal, is_nan.children[0]
        if not isinstance(is_hit, Apply) or is_hit.operation != "equal":
            return None
        for operand, other in is_hit.operands, is_hit.operands[::-1]:
            result = other.operands[0] if isinstance(other, Apply) and other.operation == "cast" else other
            extreme = self._earlier.get(result) if isinstance(result, Element) else None
            if not isinstance(result, Element) or extreme is None or extreme.operation not in EXTREMES:
                continue
            keeps_nan = extreme.operation in ("minimum", "maximum")
            if bare(extreme.term) is bare(operand) and (nan is None or (nan is operand and keeps_nan)):
                return operand, result, extreme
        return None

    def _sum(self, link: Link, product: Product, has_headroom: bool) -> Expression:
        """Note the sums that a product needs, and return the source's sum in terms of them."""
        dtype, own = product.factors[0].operand.dtype, set(self.chain.own_axes(link.main))
        differences = [factor for factor in product.factors if factor.kind == "difference"]
        by_mean = len(differences) > 1 or any(factor.extreme is None for factor in differences)
        if by_mean and (product.plain or len(differences) < len(product.factors)):
            raise Unrepairable("weighted differences, whose sums would cancel")
        parts = [part for x in product.factors for part in (x.operand, x.condition, *dict(x.scalings).values()) if part]
        if any(not own.isdisjoint(variables_of(part)) for part in (*parts, *(x.at_reference for x in product.factors))):
            raise Unrepairable("a factor that differs within a row and a column")

        ends: dict[Basis, Expression] = {}
        powers = Counter[Basis]()
        for factor in product.factors:
            basis = _basis(factor, by_mean)
            end = with_parts(factor.at_reference, {reference_in(dtype): basis.reference})
            if ends.setdefault(basis, end) is not end:
                raise Unrepairable("two factors that shift one operand differently")
            powers[basis] += 1
            self.of_cells[basis.factor.operand] = "value"
            self.references.add(basis.reference)
            self.of_rows |= {basis.reference: "reference"} | (
                {basis.inverse: "inverse"} if factor.kind == "ratio" else {}
            )
            self.of_rows[basis.step] = "step"

        headroom = self._headroom(dtype) if has_headroom else None
        sums = _Sums(product, dtype, own, headroom, self.of_cells)
        for lower in _lower_powers(powers):
            total = sums.total(lower)
            if total.is_relative:
                self.repairs[total] = sums.moved(lower, {basis: basis.step for basis in lower}, earlier)
        result = sums.moved(powers, ends, lambda total: total)
        result = _at_the_limits(result, powers, ends) if by_mean else result
        result = result if headroom is None else apply("divide", result, headroom)
        return converted(result, link.update.operator.dtype)

    def _headroom(self, dtype: DType) -> Expression:
        """A scale at which the weights of a row, each at most 1, add up to at most 1."""
        columns = self.chain.extents[COLUMN]
        if columns.is_constant:
            return constant(0.5 ** max(columns.constant - 1, 0).bit_length(), dtype)
        value = apply("divide", constant(1, dtype), IndexValue(dtype, maximum(columns, 1)))
        self.of_rows[value] = "headroom"
        return value


class _Sums:
    """The sums of one product, with any powers of its differences."""

    def __init__(
        self,
        product: Product,
        dtype: DType,
        own: set[str],
        headroom: Expression | None,
        of_cells: dict[Expression, str],
    ) -> None:
        self.product, self.own, self.headroom, self.of_cells = product, own, headroom, of_cells
        self.ring = Semiring("add", "multiply", dtype, "f", -0.0, 1)

    def total(self, powers: Powers) -> Total:
        ring, product = self.ring, self.product
        bounded = [basis.value(power) for basis, power in powers.items() if basis.factor.kind != "difference"]
        term = reduce(ring.product, [*bounded, *([self.headroom] if self.headroom else [])], ring.number(1))
        if bounded:
            self.of_cells[term] = "weight"
        for basis, power in powers.items():
            term = ring.product(term, basis.value(power)) if basis.factor.kind == "difference" else term
        across = [one for one in product.plain if not self.own.isdisjoint(variables_of(one[1]))]
        for name, value in (one for one in product.plain if one not in across):
            term = ring.product(term, value) if name == "multiply" else apply(name, term, value)
        if across:
            # The weight is the same across the width. Rounded as in the source, it may suit a matrix instruction.
            self.of_cells[term] = "weight"
            # With a scale that the source's weights do not have, it could leave the range of a half.
            is_scaled = any(one not in across for one in product.plain[product.rounded :])
            if product.narrow and bounded and not is_scaled and not (self.headroom and product.narrow == FLOAT16):
                term = converted(converted(term, product.narrow), ring.dtype)
        return Total(ring.dtype, "add", reduce(lambda term, one: apply(one[0], term, one[1]), across, term))

    def moved(
        self, powers: Powers, steps: Mapping[Basis, Expression], read: Callable[[Total], Expression]
    ) -> Expression:
        """The sum with these `powers` after each basis has taken its step, from the sums as `read` gives them."""
        ring, shifts = self.ring, [basis for basis in powers if basis.factor.kind == "difference"]

        def shifted(powers: Powers, left: Sequence[Basis]) -> Expression:
            if not left:  # Scaling comes first: it may take a sum to 0 that a shift would take to infinity.
                scales = (steps[basis] for basis, power in powers.items() if basis not in shifts for _ in range(power))
                return reduce(ring.product, scales, read(self.total(powers)))
            basis, degree = left[0], powers[left[0]]
            sums = [shifted({**powers, basis: power}, left[1:]) for power in range(degree + 1)]
            value = sums[0]
            for power in range(1, degree + 1):  # The binomial theorem, by Horner's rule.
                times = ring.product(ring.number(comb(degree, power)), sums[power])
                value = apply("add", times, ring.product(steps[basis], value))
            if not degree or basis.finite_sum is None:
                return value
            # A sum that has overflowed stays infinite, where the repair would make a NaN of it.
            return where(test("isinf", sums[-1]), sums[-1], value)

        return shifted(powers, shifts)


def same_across(value: Expression, widths: Collection[str]) -> list[Expression]:
    """The largest parts of `value` that load something and do not move along these axes, if it does."""
    moving = {node: None for node in postorder([value]) if not variables_of(node).isdisjoint(widths)}
    return [child for node in moving for child in node.children if child not in moving and loads_of(child)]


def _basis(factor: Factor, by_mean: bool) -> Basis:
    """Without what only the end needs, so that equal sums of different folds are one."""
    dtype, condition = factor.operand.dtype, factor.condition
    limits, zero = np.finfo(dtype), constant(0, dtype)

    def counted(value: Expression) -> Expression:
        return value if condition is None else where(condition, value, zero)

    def clipped(value: Expression, least: float, most: float) -> Expression:
        return apply("minimum", apply("maximum", value, constant(least, dtype)), constant(most, dtype))

    factor = replace(factor, at_reference=zero)
    if factor.kind == "ratio":  # Its inverse has to be a normal number too.
        largest = Total(dtype, "maximum", counted(apply("absolute", factor.operand)))
        return Basis(factor, clipped(largest, float(limits.tiny), 1 / float(limits.tiny)))
    if factor.extreme is not None and not by_mean:
        return Basis(factor, clipped(converted(factor.extreme, dtype), float(limits.min), float(limits.max)))
    shrunk = constant(_SHRUNK, dtype)
    total = Total(dtype, "add", counted(apply("multiply", factor.operand, shrunk)))
    mean = apply("divide", total, apply("multiply", Total(dtype, "add", counted(constant(1, dtype))), shrunk))
    return Basis(replace(factor, extreme=None), where(test("isfinite", mean), mean, zero), total)


def _at_the_limits(result: Expression, powers: Powers, ends: Mapping[Basis, Expression]) -> Expression:
    """A sum of powers of differences, as the source has it where it is zero, or where a mean is not finite."""
    (basis, degree), *others = powers.items()
    nan = constant(np.nan, result.dtype)
    if all(power % 2 == 0 for power in powers.values()):  # Rounding must not take it below zero.
        result = apply("maximum", result, constant(0, result.dtype))
    # If the source's mean is infinite, each difference is that infinity, unless an infinite operand cancels it.
    assert basis.finite_sum is not None
    with_operand = apply("add", ends[basis], basis.relative(basis.finite_sum))
    each = where(test("isfinite", basis.finite_sum), ends[basis], with_operand)
    otherwise = nan if others else reduce(lambda a, b: apply("multiply", a, b), [each] * degree)
    are_finite = reduce(lambda a, b: test("logical_and", a, b), (test("isfinite", end) for end in ends.values()))
    return where(are_finite, result, otherwise)


def _sums_read(repair: Expression) -> int:
    """A sum's repair reads it and all the lower ones, so this orders the repairs."""
    return sum(isinstance(node, Earlier) and node.total.is_relative for node in postorder([repair]))


def _lower_powers(powers: Powers) -> Iterator[Powers]:
    """All that shifts lead to, the highest first."""
    ranges = [range(n, -1, -1) if basis.factor.kind == "difference" else [n] for basis, n in powers.items()]
    return (dict(zip(powers, some, strict=True)) for some in combinations(*ranges))


def _bounded(product: Product) -> frozenset[tuple[str, Expression]]:
    return frozenset((factor.kind, factor.operand) for factor in product.factors if factor.kind != "difference")


def _meets_halves(product: Product) -> bool:
    """Whether the source rounds its weights to halves, or multiplies them by halves."""
    return product.narrow is not None or any(bare(value).dtype in HALVES for _, value in product.plain)


def _may_overflow(product: Product) -> bool:
    """Whether a sum of weights times plain factors could, although the source's, with smaller weights, does not."""
    unbounded = product.plain[product.rounded :] if product.narrow == FLOAT16 else product.plain
    sources = [(name, bare(value)) for name, value in unbounded]
    sources = [(name, x.operands[0] if isinstance(x, Apply) and x.operation == "cast" else x) for name, x in sources]
    are_small = all(name == "multiply" and (x.dtype == FLOAT16 or not is_float(x.dtype)) for name, x in sources)
    return bool(_bounded(product)) and not (are_small and len(sources) < 3)
