"""The algebra in which a run of iterations is a linear map of the values that it starts from.

A scan of `s = a*s + x` composes such maps, in `recurrences/`. A chain of folds applies one to its sums whenever their
reference moves, in `chains/`. Both spell the map's entries out with these sums and products.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from polysched.analysis.folds import converted
from polysched.model.dtypes import BOOL, FLOAT64, DType, is_float, is_inexact
from polysched.model.expressions import Apply, Expression, constant, where

Values = Sequence[Expression]


@dataclass(frozen=True)
class Semiring:
    """Two ufuncs on `dtype`, which stands in for the dtypes of these `kinds`.

    A ring of integers may have a `modulus`: a remainder or a mask, and its operand. Where the loop `resets` a
    variable, a factor of 0 stands for that, and takes a NaN with it.
    """

    plus: str
    times: str
    dtype: DType
    kinds: str
    zero: complex
    one: complex
    modulus: tuple[str, Expression] | None = None
    resets: bool = False

    def covers(self, dtype: DType) -> bool:
        return ("f" if is_float(dtype) else dtype.kind) in self.kinds

    def number(self, value: complex) -> Expression:
        return constant(value, self.dtype)

    def lifted(self, value: Expression) -> Expression:
        return self._reduced(converted(value, self.dtype))

    def sum(self, terms: Values) -> Expression:
        terms = [term for term in terms if term is not self.number(self.zero)] or [self.number(self.zero)]
        return reduce(self._joined, sorted(terms, key=_is_product))

    def _joined(self, total: Expression, term: Expression) -> Expression:
        if self.plus == "add" and self.dtype == FLOAT64 and _is_product(term):
            return Apply(FLOAT64, "fma", (*term.children, total))
        return self._reduced(Apply(self.dtype, self.plus, (total, term)))

    def product(self, factor: Expression, value: Expression) -> Expression:
        zero, one = self.number(self.zero), self.number(self.one)
        if zero in (factor, value):
            return zero
        if one in (factor, value):
            return value if factor is one else factor
        result = self._reduced(Apply(self.dtype, self.times, (factor, value)))
        if self.resets and is_inexact(self.dtype):
            return where(Apply(BOOL, "equal", (factor, zero)), zero, result)
        return result

    def _reduced(self, value: Expression) -> Expression:
        if self.modulus is None:
            return value
        return Apply(self.dtype, self.modulus[0], (value, converted(self.modulus[1], self.dtype)))


def _is_product(term: Expression) -> bool:
    return isinstance(term, Apply) and term.operation == "multiply"


def operation_of(node: Apply) -> tuple[str, Values]:
    """An operation with its operands. The many spellings of an extreme are "maximum" or "minimum"."""
    match node.operation, node.operands:
        case "where", (Apply(_, name, (left, right)), then, otherwise) if {left, right} == {then, otherwise}:
            if name.startswith(("greater", "less")):
                return "maximum" if name.startswith("greater") == (then is left) else "minimum", (then, otherwise)
    names = {"fmax": "maximum", "fmin": "minimum", "scalar_multiply": "multiply", "positive": "cast"}
    if node.dtype == BOOL:
        names = {f"bitwise_{x}": f"logical_{x}" for x in ("and", "or", "xor")} | {"not_equal": "logical_xor"}
    return names.get(node.operation, node.operation), node.operands


def as_scaling(name: str, operands: Values, changing: set[Expression], dtype: DType) -> tuple[Expression, ...] | None:
    """The operand that changes and a factor of `dtype`, if the operation amounts to their product."""
    value, *others = operands
    if name == "negative":
        return value, constant(np.asarray(-1).astype(dtype), dtype)
    if name == "multiply" and value not in changing:
        value, others = others[0], [value]
    if name not in ("multiply", "divide", "left_shift") or others[0] in changing:
        return None
    other = converted(others[0], dtype)
    return value, other if name == "multiply" else Apply(dtype, name, (constant(1, dtype), other))
