"""Value ranges of expressions, by interval arithmetic. They spare the checks that cannot fail.

In `math.sqrt(x * x + 1.0)` the square is at least 0, so the operand is at least 1, and there is nothing to check.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from polysched.analysis.evaluation import applied
from polysched.frontend.tracing.facts import Scope
from polysched.frontend.tracing.int_bounds import LONGEST
from polysched.frontend.tracing.recorder import Operation, Recorder
from polysched.model.dtypes import BOOL, INT64, DType, is_complex, is_float, is_inexact
from polysched.model.expressions import Apply, Checked, Constant, Element, Expression, IndexValue, postorder
from polysched.model.index import TRUE, Index

_DEEPEST, _SHALLOW = 32, 16
_FEW = 4
_GUESSES = ((0, 2**31), (-(2**31), 2**31), (0, 2**48), (-(2**48), 2**48))
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "absolute", "cast")


class Interval(NamedTuple):
    """The value lies between these ends, which may be infinities, unless it is a NaN. `nan` says if it may be."""

    low: float
    high: float
    nan: bool = False

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_finite(self) -> bool:
        return self.magnitude < math.inf and not self.nan

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def is_within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high

    def fits(self, dtype: DType) -> bool:
        """Whether an integer `dtype` has room for every value."""
        whole = of_dtype(dtype)
        return self.is_within(whole.low, whole.high) and not self.nan


def integer_limits(dtype: DType) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def of_dtype(dtype: DType) -> Interval:
    """That of a complex dtype is for each part."""
    if is_inexact(dtype):
        return Interval(-math.inf, math.inf, nan=True)
    return Interval(0, 1) if dtype == BOOL else Interval(*integer_limits(dtype))


def interval(recorder: Recorder, value: Expression) -> Interval:
    return _Analysis(recorder).of(value, recorder.facts.scope, 0)


def invariant(recorder: Recorder, first: Interval, writes: Sequence[Operation]) -> Interval | None:
    """An interval that an int64 variable never leaves, from its `first` value and all `writes` to it, if one is found.

    A guess holds if no write can leave it, and nothing on the way there can wrap.
    """
    for guess in _GUESSES:
        analysis = _Analysis(recorder, {write.target.array: Interval(*guess) for write in writes})
        found = reduce(_hull, (analysis.of(write.value, write.scope, 0) for write in writes), first)
        if found.is_within(*guess) and of_dtype(INT64) not in analysis.known.values():
            return found
    return None


def possible_values(recorder: Recorder, value: Expression) -> list[Any] | None:
    """All that `value` can be, if it is arithmetic on a choice among a few constants."""
    found: dict[Expression, list[Any] | None] = {}
    for node in postorder([value := recorder.inlined(value, _SHALLOW)]):
        parts = [found[child] for child in node.children]
        values = [node.value] if isinstance(node, Constant) else None
        if isinstance(node, Apply) and node.operation == "where" and parts[1] and parts[2]:
            values = parts[1] + parts[2]
        elif isinstance(node, Apply) and node.operation in _ARITHMETIC and all(parts):
            values = [applied(node.operation, node.dtype, each) for each in itertools.product(*filter(None, parts))]
        distinct = list({each.tobytes(): each for each in values or ()}.values())
        found[node] = distinct if 0 < len(distinct) <= _FEW else None
    return found[value]


class _Analysis:
    def __init__(self, recorder: Recorder, assumed: dict[str, Interval] | None = None) -> None:
        self.recorder, self.assumed = recorder, assumed or {}
        self.known: dict[tuple[Expression, Scope], Interval] = {}

    def of(self, node: Expression, scope: Scope, depth: int) -> Interval:
        if (node, scope) not in self.known:
            found = self._node(node, scope, depth + 1) if depth < _DEEPEST and not is_complex(node.dtype) else None
            self.known[node, scope] = of_dtype(node.dtype) if found is None else _in_dtype(found, node.dtype)
        return self.known[node, scope]

    def _node(self, node: Expression, scope: Scope, depth: int) -> Interval | None:
        match node:
            case Constant():
                value = float(node.value) if is_float(node.dtype) else int(node.value)
                return None if math.isnan(value) else Interval(value, value)
            case IndexValue():
                return self._index(node.value, scope)
            case Checked():  # What a failed check gives does not matter: the first fault is the one that is reported.
                return self.of(node.value, scope, depth)
            case Element() if node.array in self.assumed:
                return self.assumed[node.array]
            case Element():
                storage = self.recorder.storage[node.array]
                # An array of an outer loop may be written further down this one's body.
                steady = (storage.immutable and not storage.extents) or storage.scope.loops == scope.loops
                if storage.upper_bound is not None:
                    return Interval(0, min(self._index(storage.upper_bound, storage.scope).high, LONGEST))
                if storage.value is None or not steady:
                    return None
                found = self.of(storage.value, storage.scope, depth)
                return found if node.guard == TRUE else _hull(found, Interval(0, 0))
            case Apply() if node.dtype != BOOL:
                return _applied(node, [self.of(operand, scope, depth) for operand in node.operands])
        return None

    def _index(self, value: Index, scope: Scope) -> Interval:
        ranges = self.recorder.facts.sizes.ranges
        data_sizes, ends = self.recorder.facts.data_sizes, [end for loop in scope.loops for end in loop.span or ()]
        for name in data_sizes.among(value, *ends):
            known = data_sizes[name]
            ranges = ranges.between(name, known.low or -known.magnitude, known.high or known.magnitude)
        for loop in scope.loops:
            if loop.span is not None:
                ranges = ranges.between(loop.iterator, *loop.span)
        low, high = ranges.interval(value)
        # An index is computed only where it fits.
        return Interval(max(low, -(2**63)), min(high, 2**63 - 1))


def _in_dtype(found: Interval, dtype: DType) -> Interval:
    """The interval once its values are stored in `dtype`. Rounding keeps values in order, and wrapping does not."""
    whole = of_dtype(dtype)
    if math.isnan(found.low) or math.isnan(found.high):
        return whole
    if is_float(dtype):
        low, high = (float(np.asarray(end).astype(dtype)) for end in (found.low, found.high))
        return Interval(low, high, found.nan)
    return Interval(math.trunc(found.low), math.trunc(found.high)) if found.fits(dtype) else whole


def _hull(a: Interval, b: Interval) -> Interval:
    return Interval(min(a.low, b.low), max(a.high, b.high), a.nan or b.nan)


_MONOTONE: dict[str, Callable[[float], float]] = {
    "cast": lambda x: x, "positive": lambda x: x, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc,
    "rint": np.rint, "sqrt": lambda x: math.sqrt(max(x, 0)),
}  # fmt: skip
# Library functions are not rounded correctly, so these are wider than they might be.
_RANGES = {
    "sin": (-1, 1), "cos": (-1, 1), "tanh": (-1, 1), "erf": (-1, 1), "erfc": (0, 2), "arctan": (-2, 2),
    "arctan2": (-4, 4), "cosh": (0.5, math.inf), "hypot": (0, math.inf), "exp": (0, math.inf), "exp2": (0, math.inf),
}  # fmt: skip


def _applied(node: Apply, operands: list[Interval]) -> Interval | None:
    name, a, b = node.operation, operands[0], operands[-1]
    if name == "where":
        return _selected(node, *operands[1:])
    floating = is_float(node.dtype)
    nan = floating and not all(operand.is_finite for operand in operands)
    if name in _MONOTONE and (is_float(node.operands[0].dtype) or name == "cast"):
        return Interval(_MONOTONE[name](a.low), _MONOTONE[name](a.high), a.nan or (name == "sqrt" and a.low < 0))
    if name in _RANGES:
        return Interval(*_RANGES[name], nan)
    least = 0 if a.low <= 0 <= a.high else min(abs(a.low), abs(a.high))
    match name:
        case "negative":
            return Interval(-a.high, -a.low, a.nan)
        case "absolute" | "fabs":
            return Interval(least, a.magnitude, a.nan)
        case "add":
            return Interval(a.low + b.low, a.high + b.high, nan)
        case "subtract":
            return Interval(a.low - b.high, a.high - b.low, nan)
        case "multiply" | "square" if node.operands[0] is node.operands[-1]:
            return Interval(least * least, a.magnitude * a.magnitude, a.nan)
        case "multiply":
            products = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
            return Interval(min(products), max(products), nan)
        case "divide" if not a.magnitude:
            return Interval(0, 0, nan=True)
        case "divide" if b.low > 0:
            return Interval(min(a.low / b.low, 0), max(a.high / b.low, 0), nan)
        case "maximum" | "minimum":
            pick = max if name == "maximum" else min
            return Interval(pick(a.low, b.low), pick(a.high, b.high), a.nan or b.nan)
        case "remainder" if b.low > 0:
            return Interval(0, b.high if floating else b.high - 1, nan)
        case "floor_divide" if b.low > 0 and not floating:
            return Interval(min(a.low // b.low, 0), max(a.high // b.low, 0))
        case "left_shift" if b.is_within(0, 62):
            return Interval(min(a.low * 2**b.high, a.low), max(a.high * 2**b.high, a.high))
        case "right_shift" if b.low >= 0:
            return Interval(min(a.low, 0), max(a.high, 0))
        case "bitwise_and" if max(a.low, b.low) >= 0:
            return Interval(0, min(side.high for side in (a, b) if side.low >= 0))
    return None


def _selected(node: Apply, then: Interval, otherwise: Interval) -> Interval:
    """`a if a > b else b`, which is Python's `max(b, a)`, is never below `b`, nor below `a` unless that is NaN."""
    test, both = node.operands[0], _hull(then, otherwise)
    if not isinstance(test, Apply) or test.operands != node.operands[1:]:
        return both
    if test.operation == "greater":
        return Interval(otherwise.low if then.nan else max(then.low, otherwise.low), both.high, otherwise.nan)
    if test.operation == "less":
        return Interval(both.low, otherwise.high if then.nan else min(then.high, otherwise.high), otherwise.nan)
    return both
