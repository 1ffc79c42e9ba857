"""Interval arithmetic: the range of an operation's value, from those of its operands."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polysched.model.dtypes import BOOL, DType, is_float, is_inexact
from polysched.model.expressions import Apply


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


def in_dtype(found: Interval, dtype: DType) -> Interval:
    """The interval once its values are stored in `dtype`. Rounding keeps values in order, and wrapping does not."""
    whole = of_dtype(dtype)
    if math.isnan(found.low) or math.isnan(found.high):
        return whole
    if is_float(dtype):
        low, high = (float(np.asarray(end).astype(dtype)) for end in (found.low, found.high))
        return Interval(low, high, found.nan)
    return Interval(math.trunc(found.low), math.trunc(found.high)) if found.fits(dtype) else whole


def hull(a: Interval, b: Interval) -> Interval:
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


def of_operation(node: Apply, operands: list[Interval]) -> Interval | None:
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
    test, both = node.operands[0], hull(then, otherwise)
    if not isinstance(test, Apply) or test.operands != node.operands[1:]:
        return both
    if test.operation == "greater":
        return Interval(otherwise.low if then.nan else max(then.low, otherwise.low), both.high, otherwise.nan)
    if test.operation == "less":
        return Interval(both.low, otherwise.high if then.nan else min(then.high, otherwise.high), otherwise.nan)
    return both
