"""Statements that fold a term into an accumulator, and the operators that let them do so in any order."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from polysched.model.dtypes import BOOL, FLOAT32, HALVES, DType, is_float
from polysched.model.expressions import Apply, Element, Expression, constant, postorder, where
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


def identity(operation: str, dtype: DType) -> Expression:
    """What NumPy starts a reduction from, and for an extreme the value that every other beats."""
    if operation in IDENTITIES:
        return constant(np.asarray(IDENTITIES[operation]).astype(dtype), dtype)
    if is_float(dtype):
        return constant({"maximum": -np.inf, "minimum": np.inf}[operation], dtype)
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
        if is_float(self.dtype) and self.name in ("add", "fmax", "fmin"):
            return constant(-0.0 if self.name == "add" else np.nan, self.dtype)
        return identity(_EXTREME.get(self.name, self.name), self.dtype)

    @property
    def rounds(self) -> bool:
        """Whether the order of the terms shows in the result."""
        return is_float(self.dtype) and self.name in _ROUNDING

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
    """`target = operator(target, term)`, where `term` reads nothing of the target's array."""

    target: Element
    operator: Operator
    term: Expression


def converted(value: Expression, dtype: DType) -> Expression:
    return value if value.dtype == dtype else Apply(dtype, "cast", (value,))


def update_of(body: Body) -> Update | None:
    """The update that a statement amounts to, such as `s += where(c, -x, 0)` for `if c: s -= x`. Halves widen."""
    return None if not isinstance(body, Assign) or body.target.children else update_anywhere(body)


def update_anywhere(body: Assign) -> Update | None:
    """The same, where data may choose the element."""
    target, value = body.target, body.value
    holding: set[Expression] = set()
    for node in postorder([value]):
        if isinstance(node, Element) and node.array == target.array and node is not target:
            return None
        if node is target or not holding.isdisjoint(node.children):
            holding.add(node)
    found = _Reader(target, holding).read(value, _DEEPEST) if value in holding else None
    if found is None or found[0] is None or found[1] is None:
        return None
    operator = Operator(found[0].name, FLOAT32 if found[0].dtype in HALVES else found[0].dtype)
    return Update(target, operator, converted(found[1], operator.dtype))


# An operator and a term. The accumulator by itself has neither.
_Folded = tuple[Operator | None, Expression | None]


@dataclass(frozen=True)
class _Reader:
    """`holding` is the nodes whose value depends on `target`."""

    target: Element
    holding: set[Expression]

    def read(self, node: Expression, depth: int) -> _Folded | None:
        if node is self.target:
            return None, None
        if not isinstance(node, Apply) or not depth or node not in self.holding:
            return None
        if node.operation == "where":
            return self._extreme(node) if node.operands[0] in self.holding else self._branch(node, depth)
        inner = [operand for operand in node.operands if operand in self.holding]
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
        if node.dtype != self.target.dtype and name not in _ROUNDING:
            return None
        return operator, term if found[1] is None else operator(found[1], term)

    def _keeps(self, dtype: DType) -> bool:
        """Whether a sum or a product that is computed in `dtype` is still one of the accumulator's kind."""
        own = self.target.dtype
        return BOOL not in (own, dtype) and is_float(own) == is_float(dtype) and dtype.itemsize >= own.itemsize

    def _branch(self, node: Apply, depth: int) -> _Folded | None:
        condition, *sides = node.operands
        found = [side for side in (self.read(side, depth - 1) for side in sides) if side]
        operators = {operator for operator, _ in found if operator}
        if len(found) < 2 or len(operators) != 1:
            return None
        (operator,) = operators
        return operator, Apply(operator.dtype, "where", (condition, *(term or operator.neutral for _, term in found)))

    def _extreme(self, node: Apply) -> _Folded | None:
        """`term if term > total else total`. With the sides swapped, a NaN would make the order matter."""
        test, then, otherwise = node.operands
        name = test.operation.removesuffix("_equal") if isinstance(test, Apply) else ""
        term = then if otherwise is self.target else otherwise
        if name not in _OPPOSITE or term in self.holding or {then, otherwise} != {term, self.target}:
            return None
        if set(test.children) != {then, otherwise} or (is_float(node.dtype) and term is otherwise):
            return None
        name = name if test.children[0] is then else _OPPOSITE[name]
        return Operator(name if is_float(node.dtype) else _EXTREME[name], node.dtype), term
