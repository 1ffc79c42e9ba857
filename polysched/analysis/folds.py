"""Statements that fold a term into an accumulator, and the operators that let them do so in any order."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from polysched.model.arithmetic.accumulators import NEUTRALS, bounded, is_unbounded, unbounded
from polysched.model.dtypes import (
    ACCUMULATORS,
    BOOL,
    COMPLEX64,
    COMPLEX128,
    COMPLEX_PAIR,
    FLOAT32,
    FLOAT64,
    HALVES,
    PAIR,
    SCALED,
    DType,
    is_complex,
    is_float,
    is_inexact,
)
from polysched.model.expressions import Apply, Element, Expression, constant, depending_on, loads_of, where
from polysched.model.statements import Assign, Body

IDENTITIES = {
    "add": 0, "multiply": 1, "logical_and": 1, "logical_or": 0, "logical_xor": 0, "bitwise_and": -1, "bitwise_or": 0,
    "bitwise_xor": 0, "logaddexp": -np.inf,
}  # fmt: skip
_ASSOCIATIVE = {*IDENTITIES, "maximum", "minimum", "fmax", "fmin"}
_ROUNDING = ("add", "multiply", "logaddexp")
_OPPOSITE = {"greater": "less", "less": "greater"}
_EXTREME = {"greater": "maximum", "less": "minimum", "fmax": "maximum", "fmin": "minimum"}
# An accumulator lies this few operations below the root of any statement that people write.
_DEEPEST = 32
# What a sum is widened to. One that is wide already stays.
_WIDER = {FLOAT32: FLOAT64, FLOAT64: PAIR, COMPLEX64: COMPLEX128, COMPLEX128: COMPLEX_PAIR}


def identity(operation: str, dtype: DType) -> Expression:
    """What NumPy starts a reduction from, and for an extreme the value that every other beats."""
    if operation in IDENTITIES:
        return constant(np.asarray(IDENTITIES[operation]).astype(dtype), dtype)
    if is_inexact(dtype):
        end = {"maximum": -np.inf, "minimum": np.inf}[operation]
        return constant(complex(end, end) if is_complex(dtype) else end, dtype)
    if dtype == BOOL:
        return constant(operation == "minimum", dtype)
    return constant(np.iinfo(dtype).max if operation == "minimum" else np.iinfo(dtype).min, dtype)


@dataclass(frozen=True)
class Operator:
    """A ufunc, or "greater" or "less": Python's `max` and `min` of floats, which take a term only if it compares so."""

    name: str
    dtype: DType

    @property
    def neutral(self) -> Expression:
        """Changes no value, not even the sign of a zero."""
        if self.dtype in NEUTRALS:
            return NEUTRALS[self.dtype]
        if is_complex(self.dtype) and self.name == "add":
            return constant(complex(-0.0, -0.0), self.dtype)
        if is_float(self.dtype) and self.name in ("add", "fmax", "fmin"):
            return constant(-0.0 if self.name == "add" else np.nan, self.dtype)
        return identity(_EXTREME.get(self.name, self.name), self.dtype)

    @property
    def rounds(self) -> bool:
        """Whether the order of the terms shows in the result."""
        return _rounds(self.dtype) and self.name in _ROUNDING

    @property
    def sums(self) -> bool:
        """Whether it adds floats."""
        return self.rounds and self.name == "add"

    @property
    def overflows(self) -> bool:
        """Whether it multiplies floats, where another order of ordinary factors may lead to infinity or to 0."""
        return self.rounds and self.name == "multiply"

    def keeps_order(self, fastmath: bool) -> bool:
        """Whether its terms must stay in the source's order, even where sums may be reordered."""
        return self.overflows and not fastmath

    @property
    def compares(self) -> bool:
        return self.name in _OPPOSITE

    def __call__(self, total: Expression, term: Expression) -> Expression:
        if self.compares:
            return where(Apply(BOOL, self.name, (term, total)), term, total)
        return Apply(self.dtype, self.name, (total, term))

    def prefix(self, term: Expression) -> Expression:
        """What one term adds up to. Python's `max` passes over a NaN among the terms."""
        return self(self.neutral, term) if self.compares else term

    def joined(self, first: Expression, second: Expression) -> Expression:
        """Two runs of a scan as one. Only the accumulator's first value can be a NaN that Python's `max` keeps."""
        if not self.compares:
            return self(first, second)
        return where(Apply(BOOL, "isnan", (second,)), second, self(first, second))

    def into(self, target: Element, term: Expression) -> Assign:
        return Assign(target, converted(self(converted(target, self.dtype), term), target.dtype))


@dataclass(frozen=True)
class Update:
    """`target = operator(target, term)`, where `term` reads nothing that it writes. `value` is as written."""

    target: Element
    operator: Operator
    term: Expression
    value: Expression

    @property
    def is_out_of_order(self) -> bool:
        return is_unbounded(self.term)

    def keeps_order(self, fastmath: bool) -> bool:
        """As its operator does, unless the product has been made one that may be taken `out_of_order`."""
        return self.operator.keeps_order(fastmath) and not self.is_out_of_order

    def widened(self) -> Update:
        """A sum of floats in twice its precision, or a product with no limit to its range. Any other as it is."""
        if self.operator.overflows:
            return self._in(SCALED)
        return self._in(_WIDER.get(self.operator.dtype, self.operator.dtype)) if self.operator.sums else self

    def out_of_order(self) -> Update:
        """A widened product, for partial results that are no runs of consecutive factors."""
        return replace(self, term=unbounded(self.term)) if self.operator.dtype == SCALED else self

    def _in(self, dtype: DType) -> Update:
        """The update in `dtype`. Each term is converted by itself: in `p * a * b`, `a * b` may be out of range."""
        if dtype == self.operator.dtype:
            return self
        found = _FoldMatcher(self.target, self.value, dtype).read(self.value, _DEEPEST)
        assert found is not None and found[1] is not None
        return replace(self, operator=replace(self.operator, dtype=dtype), term=found[1])


def converted(value: Expression, dtype: DType) -> Expression:
    if value.dtype == dtype:
        return value
    widest = COMPLEX128 if is_complex(dtype) else FLOAT64
    if widest not in (value.dtype, dtype) and (value.dtype in ACCUMULATORS or dtype in ACCUMULATORS):
        value = converted(value, widest)
    return Apply(dtype, "cast", (value,))


def _rounds(dtype: DType) -> bool:
    return is_inexact(dtype) or dtype in ACCUMULATORS


def update_of(body: Body, steady: Collection[Element] = ()) -> Update | None:
    """The update that a statement amounts to, such as `s += where(c, -x, 0)` for `if c: s -= x`. Halves widen.

    The `steady` elements are known to be none that it writes.
    """
    return None if isinstance(body, Assign) and body.target.children else update_anywhere(body, steady)


def update_anywhere(body: Body, steady: Collection[Element] = ()) -> Update | None:
    """The same, where data may choose the element."""
    if not isinstance(body, Assign):
        return None
    target, value = body.target, body.value
    if any(load.array == target.array and load is not target and load not in steady for load in loads_of(value)):
        return None
    found = _FoldMatcher(target, value).read(value, _DEEPEST)
    if found is None or found[0] is None or found[1] is None:
        return None
    update = Update(target, found[0], found[1], value)
    return update._in(FLOAT32) if update.operator.dtype in HALVES else update


# An operator and a term. The accumulator by itself has neither.
_Folded = tuple[Operator | None, Expression | None]


class _FoldMatcher:
    """Splits `value` into an operator and a term that it folds into `target`. Terms come in `wide`, if it is given."""

    def __init__(self, target: Element, value: Expression, wide: DType | None = None) -> None:
        self.target, self.wide = target, wide
        self.dependent = depending_on(target, value)
        # Both sides of a branch may hold the same inner one, which would double the work at each level.
        self._known: dict[tuple[Expression, int], _Folded | None] = {}

    def read(self, node: Expression, depth: int) -> _Folded | None:
        if (node, depth) not in self._known:
            self._known[node, depth] = self._read(node, depth)
        return self._known[node, depth]

    def _read(self, node: Expression, depth: int) -> _Folded | None:
        if node is self.target:
            return None, None
        if not isinstance(node, Apply) or not depth or node not in self.dependent:
            return None
        if node.operation == "where":
            return self._extreme(node) if node.operands[0] in self.dependent else self._branch(node, depth)
        inner = [operand for operand in node.operands if operand in self.dependent]
        if len(inner) > 1 or (found := self.read(inner[0], depth - 1)) is None:
            return None
        if node.operation == "cast":
            return found if self._keeps(node.dtype) and (found[0] is None or found[0].name in _ROUNDING) else None
        name, term = node.operation, node.operands[-1 if node.operands[0] is inner[0] else 0]
        if name == "subtract" and node.operands[0] is inner[0]:
            name, term = "add", Apply(node.dtype, "negative", (term,))
        operator = Operator(name, node.dtype)
        if name not in _ASSOCIATIVE or found[0] not in (None, operator) or term.dtype != node.dtype:
            return None
        # No accumulator keeps a complex product in range.
        if is_complex(node.dtype) and name not in ("add", "maximum", "minimum"):
            return None
        if node.dtype != self.target.dtype and name not in _ROUNDING:
            return None
        term = self._term(term)
        return operator, term if found[1] is None else self._widened(operator)(found[1], term)

    def _term(self, term: Expression) -> Expression:
        if self.wide is None:
            return term
        if self.wide == SCALED:
            return bounded(converted(term, FLOAT64), self.target.dtype)
        return converted(term, self.wide)

    def _widened(self, operator: Operator) -> Operator:
        return operator if self.wide is None else replace(operator, dtype=self.wide)

    def _keeps(self, dtype: DType) -> bool:
        """Whether a sum or a product that is computed in `dtype` is still one of the accumulator's kind."""
        own = self.target.dtype
        is_alike = _rounds(own) == _rounds(dtype) and is_complex(own) == is_complex(dtype)
        return BOOL not in (own, dtype) and is_alike and dtype.itemsize >= own.itemsize

    def _branch(self, node: Apply, depth: int) -> _Folded | None:
        condition, *sides = node.operands
        found = [side for side in (self.read(side, depth - 1) for side in sides) if side]
        operators = {operator for operator, _ in found if operator}
        if len(found) < 2 or len(operators) != 1:
            return None
        (operator,) = operators
        neutral = self._term(operator.neutral)
        return operator, Apply(neutral.dtype, "where", (condition, *(term or neutral for _, term in found)))

    def _extreme(self, node: Apply) -> _Folded | None:
        """`term if term > total else total`. With the sides swapped, a NaN would make the order matter."""
        test, then, otherwise = node.operands
        name = test.operation.removesuffix("_equal") if isinstance(test, Apply) else ""
        term = then if otherwise is self.target else otherwise
        if is_complex(node.dtype):
            return None
        if name not in _OPPOSITE or term in self.dependent or {then, otherwise} != {term, self.target}:
            return None
        if set(test.children) != {then, otherwise} or (is_float(node.dtype) and term is otherwise):
            return None
        name = name if test.children[0] is then else _OPPOSITE[name]
        return Operator(name if is_float(node.dtype) else _EXTREME[name], node.dtype), self._term(term)
