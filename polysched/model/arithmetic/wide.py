"""Operations on integers of 128 bits, in which a Python int is held when 64 may be too few.

No array has such a dtype. An integer is two int64 words, `high * 2**64 + unsigned(low)`, and an operation takes the
words of each of its operands, high first. It gives one part of its result: "wide_add_high" is the high word of a sum,
and "wide_add_fits" says whether the sum has 128 bits. So passes see nothing but int64, bool and float64.
"""

import operator
from collections.abc import Callable, Sequence

WORD = 2**64
INT64_MAX = 2**63 - 1
WIDE_MAX = 2**127 - 1


def _power(base: int, exponent: int) -> int:
    return int(base ** max(exponent, 0)) if abs(base) < 2 or exponent < 128 else WIDE_MAX + 1


# Each is total: where Python would raise, the front end has put a check.
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "left_shift": lambda a, b: a << min(max(b, 0), 128),
    "right_shift": lambda a, b: a >> min(max(b, 0), 128),
    "power": _power,
}
# These give a float64, rounded once. "wide_excess" is the sign of what the nearest float leaves out.
_TO_FLOAT: dict[str, Callable[..., float]] = {
    "wide_to_float": float,
    "wide_excess": lambda a: (a > float(a)) - (a < float(a)),
    "wide_divide": lambda a, b: a / b if b else 0.0,
}
# By operation: the function that computes it, and the part of that function's result.
PARTS = {f"wide_{name}_{part}": (name, part) for name in _ARITHMETIC for part in ("high", "low", "fits")}
WIDE_OPERATIONS = frozenset({*PARTS, *_TO_FLOAT})


def words(value: int) -> tuple[int, int]:
    """The high and the low word of `value` modulo 2**128, both signed."""
    half = WORD // 2
    return (value // WORD + half) % WORD - half, (value + half) % WORD - half


def from_words(high: int, low: int) -> int:
    return high * WORD + low % WORD


def evaluate_wide(operation: str, operands: Sequence[int]) -> int | float:
    """One of `WIDE_OPERATIONS`. A word of a result that does not fit means nothing."""
    numbers = [from_words(high, low) for high, low in zip(operands[::2], operands[1::2], strict=True)]
    if operation in _TO_FLOAT:
        return _TO_FLOAT[operation](*numbers)
    name, part = PARTS[operation]
    result = _ARITHMETIC[name](*numbers)
    return -WIDE_MAX - 1 <= result <= WIDE_MAX if part == "fits" else words(result)[part == "low"]
