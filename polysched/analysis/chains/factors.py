"""Read a term as a product, each of whose factors compares a column's value with an earlier fold's result.

    exp(s - m)/l * v        an exponential of `s`, and the plain factor `v`
    (x - t/n)**2            a difference from `x`, twice
    s/l * v                 a ratio to `s`

Such a factor is a function `G(s)` that needs the result. It can be taken relative to any *reference* `c` instead, and
put right later by the source's own function at the reference:

    exponential     G(s) = exp(s - c) * G(c)
    ratio           G(s) = s/c * G(c)
    difference      G(s) = (s - c) + G(c)

`repairs.py` picks the references, and moves sums from one to another.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from polysched.analysis.chains.totals import Total
from polysched.analysis.folds import converted
from polysched.analysis.recurrences.transition import depending_on_any
from polysched.analysis.semirings import operation_of
from polysched.errors import IllegalSchedule
from polysched.model.dtypes import BOOL, FLOAT32, HALVES, DType, is_float
from polysched.model.expressions import (
    Apply,
    Checked,
    Constant,
    Element,
    Expression,
    Scalar,
    constant,
    loads_of,
    postorder,
    variables_of,
    where,
)

# Each further factor may double the sums that are kept. No statement that people write nests them deeper.
MOST_FACTORS, _DEEPEST = 4, 32
EXTREMES = {"maximum": "maximum", "fmax": "maximum", "greater": "maximum"}
EXTREMES |= {"minimum": "minimum", "fmin": "minimum", "less": "minimum"}

# "multiply" or "divide", and the second operand.
Scaling = tuple[str, Expression]


@dataclass(frozen=True)
class Factor:
    """A function of `operand`, which is 0 where the `condition` fails. `at_reference` is `G(c)`, of `reference_in`.

    The `scalings` apply to `s - c`, inside any `exponential`. `extreme` is the earlier maximum or minimum of the
    operand, if the factor reads one.
    """

    kind: Literal["difference", "ratio", "exp", "exp2"]
    operand: Expression
    at_reference: Expression
    scalings: tuple[Scaling, ...] = ()
    condition: Expression | None = None
    extreme: Total | None = None


@dataclass(frozen=True)
class Product:
    """The `factors`, and then the `plain` ones, which need no result.

    The source rounds the former to `narrow`, together with the first `rounded` of the latter.
    """

    factors: tuple[Factor, ...]
    plain: tuple[Scaling, ...] = ()
    narrow: DType | None = None
    rounded: int = 0


def reference_in(dtype: DType) -> Expression:
    return Scalar(dtype, "@reference")


def bare(value: Expression) -> Expression:
    """Without the conversions that change no value."""
    while isinstance(value, Apply) and value.operation == "cast" and is_float(value.dtype):
        inner = value.operands[0]
        if not is_float(inner.dtype) or inner.dtype.itemsize >= value.dtype.itemsize:
            break
        value = inner
    return value


class Unrepairable(IllegalSchedule):
    def __init__(self, what: str) -> None:
        super().__init__(f"knows no repair for {what}")


class ProductReader:
    """Reads one `term`. `results` has the total of each earlier fold by its element, and `moving` are the variables
    that change within a row. Factors are computed in `dtype`: the widest that the term has, and float32 at least.
    """

    def __init__(self, term: Expression, results: Mapping[Element, Total | None], moving: set[str]) -> None:
        self.term, self.results, self.moving = term, results, moving
        self.dependent = depending_on_any(list(results), postorder([term]))
        if any(isinstance(node, Checked) for node in self.dependent):
            raise Unrepairable("a check that needs a fold's result")
        along = [node.dtype for node in self.dependent if self._moves(node) and is_float(node.dtype)]
        self.dtype = max([FLOAT32, *along], key=lambda dtype: dtype.itemsize)

    def product(self) -> Product:
        return self._read(self.term, None, _DEEPEST)

    def _moves(self, node: Expression) -> bool:
        return not self.moving.isdisjoint(variables_of(node))

    def _is_plain(self, node: Expression) -> bool:
        return node not in self.dependent

    def _is_of_the_row(self, node: Expression) -> bool:
        return not self._moves(node)

    def _wide(self, node: Expression) -> Expression:
        return converted(bare(node), self.dtype)

    def _read(self, node: Expression, under: Expression | None, depth: int) -> Product:
        """`node` needs a result and a column. It counts only `under` a condition."""
        if not isinstance(node, Apply) or not is_float(node.dtype) or not depth or self._is_of_the_row(node):
            raise Unrepairable("a term that is no product of exponentials, differences and ratios")
        name, operands = operation_of(node)
        first, last = operands[0], operands[-1]
        if name == "cast":
            inner = self._read(first, under, depth - 1)
            return replace(inner, narrow=first.dtype, rounded=len(inner.plain)) if first.dtype in HALVES else inner
        if name == "where" and self._is_plain(first):
            return self._chosen(node, under, depth)
        if name == "negative":
            return self._scaled(self._read(first, under, depth - 1), ("multiply", constant(-1, self.dtype)))
        if name in ("add", "subtract") and self._is_of_the_row(first) != self._is_of_the_row(last):
            return self._shifted(node, under, depth)
        if name in ("exp", "exp2"):
            factor = self._lone(self._read(first, under, depth - 1), "difference", name)
            factor = replace(factor, extreme=self._bounding(factor, under))
            value = Apply(self.dtype, name, (factor.at_reference,))
            return Product((replace(factor, kind="exp" if name == "exp" else "exp2", at_reference=value),))
        if name == "square" or (name == "power" and isinstance(last, Constant) and last.value in (2, 3, 4)):
            base = self._read(first, under, depth - 1)
            return _joined(*[base] * (int(last.value) if isinstance(last, Constant) else 2))
        if name == "multiply" or (name == "divide" and (self._is_plain(last) or self._is_of_the_row(last))):
            return self._multiplied(name, first, last, under, depth)
        raise Unrepairable(f"{name} of a column and a fold's result")

    def _multiplied(self, name: str, a: Expression, b: Expression, under: Expression | None, depth: int) -> Product:
        def rank(node: Expression) -> tuple[bool, bool]:
            return self._moves(node), not self._is_plain(node)

        if name == "multiply" and rank(a) < rank(b):
            a, b = b, a
        if all(rank(b)):
            return _joined(self._read(a, under, depth - 1), self._read(b, under, depth - 1))
        if self._is_plain(a):  # The result scales a plain operand.
            value = Apply(self.dtype, name, (reference_in(self.dtype), self._wide(b)))
            return Product((Factor("ratio", self._wide(a), value),))
        return self._scaled(self._read(a, under, depth - 1), (name, b))

    def _scaled(self, product: Product, scaling: Scaling) -> Product:
        """A scale of the whole row joins a factor, if one can take it. Any other is a plain factor."""
        name, scale = scaling[0], self._wide(scaling[1])
        factors, is_plain = list(product.factors), self._is_plain(scaling[1])
        bounded = [n for n, factor in enumerate(factors) if factor.kind != "difference"]
        is_lone = len(factors) == 1 and factors[0].condition is None
        if self._moves(scale) or (is_plain and not (is_lone and not bounded) and not _is_sign(scale)):
            return replace(product, plain=(*product.plain, (name, scale)))
        if not bounded and not is_plain:
            raise Unrepairable("a difference that another result scales, whose powers could leave the range")
        factor = factors[position := bounded[0] if bounded else 0]
        value = Apply(self.dtype, name, (factor.at_reference, scale))
        scalings = factor.scalings if bounded else (*factor.scalings, (name, scale))
        factors[position] = replace(factor, at_reference=value, scalings=scalings)
        return replace(product, factors=tuple(factors))

    def _shifted(self, node: Apply, under: Expression | None, depth: int) -> Product:
        """The sum or difference of something that moves and a value of the row."""
        side = 0 if self._moves(node.operands[0]) else 1
        moving, fixed = node.operands[side], node.operands[1 - side]
        if self._is_plain(moving):
            extreme = next(self._extremes(moving, fixed, under), None)
            factor = Factor("difference", self._wide(moving), reference_in(self.dtype), extreme=extreme)
        else:
            factor = self._lone(self._read(moving, under, depth - 1), "difference", node.operation)
        operands = (factor.at_reference, self._wide(fixed))[:: -1 if side else 1]
        turned = [("multiply", constant(-1, self.dtype))] if side and node.operation == "subtract" else []
        value = Apply(self.dtype, node.operation, operands)
        return Product((replace(factor, at_reference=value, scalings=(*factor.scalings, *turned)),))

    def _bounding(self, exponent: Factor, under: Expression | None) -> Total:
        """The extreme at which the exponent is largest. From the other, the weights could overflow."""
        extremes = list(self._extremes(exponent.operand, exponent.at_reference, under))
        signs = [scale.value < 0 for _, scale in exponent.scalings if isinstance(scale, Constant)]
        if len(signs) == len(exponent.scalings):
            wanted = "minimum" if sum(signs) % 2 else "maximum"
            extremes = [total for total in extremes if EXTREMES[total.operation] == wanted]
        if len({EXTREMES[total.operation] for total in extremes}) != 1:
            raise Unrepairable("an exponential that is not taken from an extreme that bounds it")
        return extremes[0]

    def _extremes(self, operand: Expression, reading: Expression, under: Expression | None) -> Iterator[Total]:
        """Those that `reading` reads, of the operand in all the columns that count."""
        for total in (self.results.get(load) for load in loads_of(reading)):
            if total is None or total.operation not in EXTREMES:
                continue
            term = bare(total.term)
            if isinstance(term, Apply) and term.operation == "where" and term.operands[0] is under:
                term = term.operands[1] if bare(term) is not bare(operand) else term
            if bare(term) is bare(operand):
                yield total

    def _chosen(self, node: Apply, under: Expression | None, depth: int) -> Product:
        """A choice between a product and zero."""
        condition, then, otherwise = node.operands
        if _is_zero(then):
            condition, then, otherwise = Apply(BOOL, "logical_not", (condition,)), otherwise, then
        if not _is_zero(otherwise) or under is not None:
            raise Unrepairable("a choice that is not between one product and zero")
        product, one = self._read(then, condition, depth - 1), constant(1, self.dtype)
        is_met = Total(BOOL, "logical_or", condition)
        factors = (
            replace(x, condition=condition, at_reference=where(is_met, x.at_reference, constant(0, self.dtype)))
            for x in product.factors
        )
        plain = tuple((name, where(condition, value, one)) for name, value in product.plain)
        return replace(product, factors=tuple(factors), plain=plain)

    def _lone(self, product: Product, kind: str, operation: str) -> Factor:
        (factor, *others) = product.factors
        if others or product.plain or factor.kind != kind or factor.condition is not None:
            raise Unrepairable(f"{operation} of anything but a {kind}")
        return factor


def _joined(*products: Product) -> Product:
    factors = tuple(factor for product in products for factor in product.factors)
    if len(factors) > MOST_FACTORS:
        raise Unrepairable(f"more than {MOST_FACTORS} factors that need a result")
    return Product(factors, tuple(one for product in products for one in product.plain))


def _is_zero(value: Expression) -> bool:
    return isinstance(number := bare(value), Constant) and bool(number.value == 0)


def _is_sign(value: Expression) -> bool:
    return isinstance(value, Constant) and bool(value.value == -1)
