"""Index expressions in C. Arithmetic is 32-bit wherever the ranges prove that it fits, and 64-bit elsewhere."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from polysched.codegen.c.precedence import Code, Precedence, call, conditional, infix, prefixed
from polysched.model.index import Atom, Call, Index, factors, index, total
from polysched.model.ranges import Interval, Ranges

INT_MAX = 2**31 - 1


def _operands(atom: Call) -> Iterator[Index]:
    """Those of `(a && b) && c` are `a`, `b` and `c`."""
    for operand in atom.operands:
        inner = operand.atom
        is_nested = atom.operator in ("and", "or") and isinstance(inner, Call) and inner.operator == atom.operator
        yield from _operands(inner) if isinstance(inner, Call) and is_nested else [operand]


def fits(interval: Interval) -> bool:
    return interval[0] >= -INT_MAX and interval[1] <= INT_MAX


@dataclass(frozen=True)
class Number:
    """C code of type `long long` if it is `wide`, else of type `int` or `bool`."""

    code: Code
    wide: bool

    def widened(self) -> Number:
        if self.wide:
            return self
        if self.code.text.isdigit():
            return Number(Code.atom(f"{self.code}LL"), True)
        return Number(prefixed("(long long)", self.code), True)


@dataclass(frozen=True)
class Indices:
    """Spells indices at one point of a kernel, where `ranges` hold. `variable` gives the code of a name.

    `sums` holds variables that are defined there as sums of others.

    `eager` says which conditions evaluate all of their parts. NVRTC makes a branch of each `&&` and `||`. Those of
    alternatives nest until the assembler goes wrong, and those of a choice take the arithmetic that it selects.
    """

    ranges: Ranges
    variable: Callable[[str], Number]
    sizes: Collection[str]
    sums: Mapping[str, Index]
    eager: Literal["none", "alternatives", "all"] = "none"

    def spell(self, value: Index) -> Number:
        """A sum. Products that share a size are gathered, so that `N*a + N*b + c` reads `(a + b) * N + c`."""
        value = self._shortened(value)
        if value.atom is not None and len(factors(value.atom)) == 1:
            return self._atom(value.atom)
        terms = self._gathered(value)
        if value.constant or not terms:
            terms.append(([], value.constant))
        if terms[0][1] < 0:
            terms = sorted(terms, key=lambda term: term[1] < 0)
        text, wide, magnitude, precedence = "", False, 0.0, int(Precedence.SUM)
        for n, (parts, factor) in enumerate(terms):
            term, largest = self._product(parts, abs(factor))
            magnitude += largest
            if magnitude > INT_MAX and not wide:
                term = term.widened()
            wide |= term.wide
            if n:
                text += f" {'-' if factor < 0 else '+'} {term.code.within(Precedence.PRODUCT)}"
            elif factor < 0:
                is_product = len(parts) + (factor != -1) > 1
                text = f"-{term.code.within(Precedence.PRODUCT if is_product else Precedence.ATOM)}"
            else:
                text = term.code.within(Precedence.PRODUCT)
                precedence = term.code.precedence if len(terms) == 1 else precedence
        return Number(Code(text, max(precedence, Precedence.SUM)), wide)

    def _shortened(self, value: Index) -> Index:
        """`value` with the name of each of `sums` that it holds a multiple of."""
        for name, terms in self.sums.items():
            (atom, step), coefficients = terms.terms[0], dict(value.terms)
            times = coefficients.get(atom, 0) // step
            if times and all(coefficients.get(other) == n * times for other, n in terms.terms):
                value += (index(name) - terms) * times
        return value

    def _gathered(self, value: Index) -> list[tuple[list[Index], int]]:
        """The terms as factors and a coefficient, those with the largest steps first."""
        products = (factors(atom) for atom, _ in value.terms if len(factors(atom)) > 1)
        counts = Counter(part for part in chain.from_iterable(products) if part in self.sizes)
        if not counts:
            terms = sorted(value.terms, key=lambda term: -abs(term[1]))
            return [(list(map(index, factors(atom))), factor) for atom, factor in terms]
        size = max(counts, key=lambda part: (counts[part], str(part)))
        multiples = total(index(atom) * factor for atom, factor in value.terms if size in factors(atom))
        return [([multiples // index(size), index(size)], 1), *self._gathered(value - multiples)]

    def _product(self, parts: list[Index], factor: int) -> tuple[Number, float]:
        """A term, and a bound on its magnitude."""
        numbers = [self.spell(part) for part in parts]
        magnitude = float(factor)
        for part in parts:
            magnitude *= max(1, *map(abs, self.ranges.interval(part)))
        if factor != 1 or not parts:
            numbers.insert(0, Number(Code.atom(str(factor)), factor > INT_MAX))
        if len(numbers) == 1:
            return numbers[0], magnitude
        if magnitude > INT_MAX and not (numbers[0].wide or numbers[1].wide):
            numbers[0] = numbers[0].widened()
        text = " * ".join(number.code.within(Precedence.UNARY) for number in numbers)
        return Number(Code(text, Precedence.PRODUCT), any(number.wide for number in numbers)), magnitude

    def _atom(self, atom: Atom) -> Number:
        if isinstance(atom, str):
            return self.variable(atom)
        if atom.operator in ("ge", "eq"):
            return Number(self._comparison(atom), False)
        if atom.operator in ("div", "mod"):
            return self._division(atom)
        numbers = [self.spell(operand) for operand in _operands(atom)]
        codes = [number.code for number in numbers]
        match atom.operator:
            case "not":
                return Number(prefixed("!", *codes), False)
            case "and" | "or" if index(atom).is_affine and self._is_eager(atom):
                symbol = " & " if atom.operator == "and" else " | "
                return Number(Code(symbol.join(x.within(Precedence.UNARY) for x in codes), Precedence.BITWISE), False)
            case "and" | "or":
                parts = (code.within(Precedence.COMPARISON) for code in codes)
                symbol = " && " if atom.operator == "and" else " || "
                return Number(Code(symbol.join(parts), Precedence.LOGICAL), False)
            case "select":
                code = conditional(*codes)
            case _:
                code = call(f"ps::{atom.operator}", *codes)
        return Number(code, any(number.wide for number in numbers))

    def _is_eager(self, condition: Call) -> bool:
        has_alternatives = any(call.operator in ("or", "not") for call in index(condition).calls())
        return self.eager == "all" or (self.eager == "alternatives" and has_alternatives)

    def _comparison(self, atom: Call) -> Code:
        """With the sizes on the right, and `a < b` for `a <= b - 1`."""
        left, right = atom.operands[0].sides()
        symbol = "==" if atom.operator == "eq" else ">="
        if left.variables <= set(self.sizes) and not right.is_constant:
            left, right, symbol = right, left, symbol.replace(">", "<")
            if symbol == "<=" and left.constant > 0:
                left, symbol = left - 1, "<"
            elif symbol == "<=" and right.is_constant:
                right, symbol = right + 1, "<"
        return infix(symbol, self.spell(left).code, self.spell(right).code)

    def _division(self, atom: Call) -> Number:
        """C's own operators round towards zero, so they serve only where nothing is negative."""
        dividend, divisor = (self.spell(operand) for operand in atom.operands)
        wide, by = dividend.wide or divisor.wide, atom.operands[1]
        left = dividend.code.within(Precedence.UNARY)
        if self.ranges.interval(atom.operands[0])[0] >= 0 and self.ranges.interval(by)[0] > 0:
            symbol = "/" if atom.operator == "div" else "%"
            return Number(Code(f"{left} {symbol} {divisor.code.within(Precedence.UNARY)}", Precedence.PRODUCT), wide)
        if by.is_constant and by.constant.bit_count() == 1 and not divisor.wide:
            tail = f">> {by.constant.bit_length() - 1}" if atom.operator == "div" else f"& {by.constant - 1}"
            return Number(Code(f"{left} {tail}", Precedence.BITWISE), wide)
        return Number(call(f"ps::floor_{atom.operator}", dividend.code, divisor.code), wide)
