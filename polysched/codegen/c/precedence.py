"""C expressions as text, with no more parentheses than they need."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

from polysched.model.dtypes import DType


class Precedence(IntEnum):
    """How tightly an expression binds, as in C. Operators that readers confuse share a level and do not associate."""

    CONDITIONAL = 0
    LOGICAL = 1
    BITWISE = 2
    COMPARISON = 3
    SUM = 4
    PRODUCT = 5
    UNARY = 6
    ATOM = 7


@dataclass(frozen=True)
class Code:
    """A C expression. If its value is a half's, `narrow` holds that half, which spares a conversion."""

    text: str
    precedence: int
    narrow: tuple[DType, Code] | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def atom(text: str) -> Code:
        """A name, a call, a subscript, or anything in parentheses."""
        return Code(text, Precedence.ATOM)

    def as_half(self, dtype: DType) -> Code | None:
        """The value as a half of `dtype`, if it is known to be one."""
        return self.narrow[1] if self.narrow is not None and self.narrow[0] == dtype else None

    def within(self, precedence: int) -> str:
        """The text, in parentheses unless it binds at least this tightly."""
        return self.text if self.precedence >= precedence else f"({self.text})"

    def __str__(self) -> str:
        return self.text


_PRECEDENCE = {
    **dict.fromkeys(("&&", "||"), Precedence.LOGICAL),
    **dict.fromkeys("&|^", Precedence.BITWISE),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), Precedence.COMPARISON),
    **dict.fromkeys("+-", Precedence.SUM),
    **dict.fromkeys("*/", Precedence.PRODUCT),
}


def number(text: str) -> Code:
    return Code(text, Precedence.UNARY if text.startswith("-") else Precedence.ATOM)


def call(function: str, *arguments: Code) -> Code:
    return Code.atom(f"{function}({', '.join(map(str, arguments))})")


def prefixed(prefix: str, code: Code) -> Code:
    doubled = prefix == "-" and code.text.startswith("-")
    return Code(prefix + code.within(Precedence.ATOM if doubled else Precedence.UNARY), Precedence.UNARY)


def infix(symbol: str, left: Code, right: Code) -> Code:
    """The right operand keeps its parentheses even under `+` and `*`, since rounding depends on the order."""
    level = _PRECEDENCE[symbol]
    if level >= Precedence.SUM:
        return Code(f"{left.within(level)} {symbol} {right.within(level + 1)}", level)
    tighter = Precedence.UNARY if level == Precedence.BITWISE else level + 1
    return Code(f"{left.within(tighter)} {symbol} {right.within(tighter)}", level)


def conditional(*parts: Code) -> Code:
    """`test ? then : otherwise`"""
    return Code("{} ? {} : {}".format(*(part.within(Precedence.LOGICAL) for part in parts)), Precedence.CONDITIONAL)
