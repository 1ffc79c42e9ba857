"""Drop the checks that cannot fail, as that of a subscript which has just been clipped.

    t = clip(k[i], 0, 255);  h[checked(t + 256 if t < 0 else t)] += 1      ->      h[clip(k[i], 0, 255)] += 1

Interval arithmetic decides the comparisons. Of floats it follows only the operations that do not round, so that it
holds whether or not a product fuses with a sum.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from polysched.analysis.intervals import Interval, hull, in_dtype, of_dtype, of_operation
from polysched.lower.cpu.nodes import map_innermost, map_statements, may_fault
from polysched.lower.ir import For, Node
from polysched.model.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from polysched.model.expressions import Apply, Checked, Constant, Expression, IndexValue, apply, constant, postorder
from polysched.model.ranges import Ranges
from polysched.model.statements import rewritten

_TRUE, _FALSE = constant(True, BOOL), constant(False, BOOL)
_UNKNOWN = Interval(-math.inf, math.inf, nan=True)
_ON_FLOATS = frozenset({"cast", "ceil", "floor", "maximum", "minimum", "rint", "trunc", "where"})


def drop_safe_checks(nodes: Iterable[Node], ranges: Ranges) -> tuple[Node, ...]:
    def visit(loop: For, around: Ranges) -> Sequence[Node]:
        if not may_fault(loop.body):
            return [loop]
        simplified = _Simplifier(around.between(loop.variable, loop.first, loop.last))
        return [replace(loop, body=map_statements(loop.body, lambda body: rewritten(body, simplified)))]

    with np.errstate(all="ignore"):
        return map_innermost(nodes, ranges, visit)


class _Simplifier:
    """A `change` for `rewrite`. It sees each node after its children, and notes its interval."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.known: dict[Expression, Interval] = {_TRUE: Interval(1, 1), _FALSE: Interval(0, 0)}

    def __call__(self, node: Expression) -> Expression:
        node = self._wrapped(self._decided(node))
        if node not in self.known:
            self.known[node] = _UNKNOWN
            if node.dtype.kind in "biu" or node.dtype in (FLOAT32, FLOAT64):
                found = self._interval(node)
                self.known[node] = of_dtype(node.dtype) if found is None else in_dtype(found, node.dtype)
        return node

    def _decided(self, node: Expression) -> Expression:
        match node:
            case Checked(_, value, valid) if valid is _TRUE and not _has_choice(value):
                return value
            case Apply(_, "less" | "greater_equal" as name, (a, b)) if a.dtype.kind == "i":
                left, right = self.known[a], self.known[b]
                if left.high < right.low or left.low >= right.high:
                    holds = (left.high < right.low) == (name == "less")
                    return node if self._may_fail(node) else constant(holds, BOOL)
            case Apply(_, "logical_and", (a, b)) if a is _TRUE and b.dtype == BOOL:
                return b
            case Apply(_, "logical_and", (a, b)) if b is _TRUE and a.dtype == BOOL:
                return a
            case Apply(_, "logical_or", operands) if _TRUE in operands and not self._may_fail(node):
                return _TRUE
            case Apply(_, "where", (test, then, otherwise)) if test in (_TRUE, _FALSE):
                taken, dropped = (then, otherwise) if test is _TRUE else (otherwise, then)
                return node if self._may_fail(dropped) else taken
        return node

    @staticmethod
    def _may_fail(node: Expression) -> bool:
        """A check that can fail has to stay, even if its value is of no use."""
        return any(isinstance(part, Checked) for part in postorder([node]))

    def _interval(self, node: Expression) -> Interval | None:
        match node:
            case Constant():
                value = float(node.value) if node.dtype.kind == "f" else int(node.value)
                return None if math.isnan(value) else Interval(value, value)
            case IndexValue():
                return Interval(*self.ranges.interval(node.value))
            case Apply(dtype, name, operands) if dtype != BOOL:
                parts = [self.known[operand] for operand in operands]
                if name in ("fmax", "fmin"):
                    return _ignoring_nan(name, *parts)
                if name in _ON_FLOATS or all(operand.dtype.kind in "biu" for operand in (node, *operands)):
                    return of_operation(node, parts)
        return None

    def _wrapped(self, node: Expression) -> Expression:
        """`t + n if t < 0 else t`, which counts a subscript from the end, with no choice if `t` is bounded."""
        match node:
            case Apply(dtype, "where", (Apply(_, "less", (at, zero)), Apply(_, "add", (same, length)), other)):
                value, added = self.known[at], self.known[length]
                is_wrap = at is same and at is other and self.known[zero] == Interval(0, 0) and dtype == INT64
                if is_wrap and added.low >= 0 and -added.low <= value.low < 0:
                    sign = self(apply("right_shift", at, self(constant(63, INT64))))
                    wrapped = apply("add", at, self(apply("bitwise_and", sign, length)))
                    self.known[wrapped] = Interval(0, max(value.high, added.high - 1))
                    return wrapped
        return node


def _has_choice(value: Expression) -> bool:
    """A choice keeps no subscript in bounds: it may be left out later, under another by the same test."""
    return any(isinstance(node, Apply) and node.operation == "where" for node in postorder([value]))


def _ignoring_nan(name: str, a: Interval, b: Interval) -> Interval:
    """Where one operand is a NaN, `fmax` and `fmin` give the other."""
    pick = max if name == "fmax" else min
    found = Interval(pick(a.low, b.low), pick(a.high, b.high))
    for missing, other in (a, b), (b, a):
        found = hull(found, other) if missing.nan else found
    return found._replace(nan=a.nan and b.nan)
