"""Integer expressions over sizes and iterators, in a normal form: extents, strides, subscripts and conditions.

An `Index` is a sum of atoms with integer coefficients. An atom is a variable or a `Call`. Equal polynomials are equal
values. A condition is an `Index` worth 0 or 1. Division rounds down, as in Python, and dividing by zero gives zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Literal

Operator = Literal["mul", "div", "mod", "min", "max", "select", "ge", "eq", "not", "and", "or", "bit"]
CONDITIONS = ("ge", "eq", "not", "and", "or", "bit")


@dataclass(frozen=True)
class Call:
    """An operation that is not linear. "ge" and "eq" compare their one operand with zero.

    "bit" tests a bit of a mask. Only code that is about to be printed has it.
    """

    operator: Operator
    operands: tuple[Index, ...]

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def text(self) -> str:
        first, *rest = self.operands
        match self.operator:
            case "mul":
                return "*".join(_grouped(operand) for operand in self.operands)
            case "div" | "mod":
                return f"{_grouped(first)} {'//' if self.operator == 'div' else '%'} {_grouped(rest[0])}"
            case "ge" | "eq":
                left, right = first.sides()
                return f"{left} {'>=' if self.operator == 'ge' else '=='} {right}"
            case "and" | "or":
                return f" {self.operator} ".join(f"({operand})" for operand in self.operands)
            case "not":
                return f"not ({first})"
            case "select":
                return f"{rest[0]} if {first} else {rest[1]}"
        return f"{self.operator}({', '.join(map(str, self.operands))})"


Atom = str | Call


@dataclass(frozen=True)
class Index:
    """`constant + sum(coefficient * atom)`. Build one with `index` and the operators, not with this constructor."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    def __add__(self, other: Index | int) -> Index:
        other = index(other)
        if not self.terms or not other.terms:
            return Index(self.terms or other.terms, self.constant + other.constant)
        return _sum(self.terms + other.terms, self.constant + other.constant)

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + index(other) * -1

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: Index | int) -> Index:
        other = index(other)
        if not other.terms:
            n = other.constant
            if n in (0, 1):
                return self if n else ZERO
            return Index(tuple((atom, m * n) for atom, m in self.terms), self.constant * n)
        terms = [(atom, factor * other.constant) for atom, factor in self.terms]
        terms += [(atom, factor * self.constant) for atom, factor in other.terms]
        terms += [(_product([*factors(a), *factors(b)]), m * n) for a, m in self.terms for b, n in other.terms]
        return _sum(terms, self.constant * other.constant)

    __rmul__ = __mul__

    def __floordiv__(self, other: Index | int) -> Index:
        return _divide(self, index(other))[0]

    def __mod__(self, other: Index | int) -> Index:
        return _divide(self, index(other))[1]

    @property
    def is_constant(self) -> bool:
        return not self.terms

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression consists of, if it is no more than that."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant:
            return self.terms[0][0]
        return None

    @cached_property
    def variables(self) -> frozenset[str]:
        names = {atom for atom, _ in self.terms if isinstance(atom, str)}
        return frozenset(names.union(*(operand.variables for operand in self._operands())))

    @cached_property
    def is_affine(self) -> bool:
        """Whether isl can hold it: no product of variables, and division by constants alone."""
        return all(
            call.operator != "mul" and (call.operator not in ("div", "mod") or call.operands[1].is_constant)
            for call in self.calls()
        )

    def _operands(self) -> Iterator[Index]:
        return (operand for atom, _ in self.terms if isinstance(atom, Call) for operand in atom.operands)

    def calls(self) -> Iterator[Call]:
        """Every call, at any depth, operands first."""
        for operand in self._operands():
            yield from operand.calls()
        yield from (atom for atom, _ in self.terms if isinstance(atom, Call))

    def slope(self, name: str) -> Index | None:
        """How much the value rises when `name` rises by one, or None where that depends on `name`."""
        difference = self.substitute({name: index(name) + 1}) - self
        return None if name in difference.variables else difference

    def terms_in(self, names: Iterable[str]) -> Index:
        """The sum of the terms that depend on one of `names`."""
        wanted = frozenset(names)
        return Index(tuple(term for term in self.terms if index(term[0]).variables & wanted))

    def sides(self) -> tuple[Index, Index]:
        """Two expressions with no negative coefficient whose difference is this one."""
        left = Index(tuple(term for term in self.terms if term[1] > 0), 0)
        if not left.terms:
            left += self.constant
        return left, left - self

    def rewrite(self, change: Callable[[Atom], Index | None]) -> Index:
        """Replace atoms from the inside out, wherever `change` returns a replacement."""
        parts = [Index((), self.constant)]
        for atom, factor in self.terms:
            if isinstance(atom, str):
                new = change(atom) or index(atom)
            else:
                new = call(atom.operator, *(operand.rewrite(change) for operand in atom.operands))
                changed = [(change(a) if isinstance(a, Call) else None) or index(a) for a, _ in new.terms]
                new = total(part * n for part, (_, n) in zip(changed, new.terms, strict=True)) + new.constant
            parts.append(new * factor)
        return total(parts)

    def substitute(self, values: Mapping[str, Index | int]) -> Index:
        if self.variables.isdisjoint(values):
            return self
        parts = [Index((), self.constant)]
        for atom, factor in self.terms:
            if isinstance(atom, str):
                parts.append(index(values.get(atom, atom)) * factor)
            else:
                parts.append(call(atom.operator, *(operand.substitute(values) for operand in atom.operands)) * factor)
        return total(parts)

    def evaluate(self, values: Mapping[str, int]) -> int:
        result = self.constant
        for atom, factor in self.terms:
            if isinstance(atom, str):
                result += factor * values[atom]
            else:
                result += factor * _EVALUATE[atom.operator]([operand.evaluate(values) for operand in atom.operands])
        return result

    def __str__(self) -> str:
        if self.atom is not None:
            return _text(self.atom)
        parts = [(_grouped(index(atom)), factor) for atom, factor in self.terms]
        return spell_sum(parts, self.constant, "*")

    def __repr__(self) -> str:
        return str(self)


ZERO = FALSE = Index((), 0)
ONE = TRUE = Index((), 1)

_EVALUATE: dict[Operator, Callable[[list[int]], int]] = {
    "mul": math.prod,
    "div": lambda v: v[0] // v[1] if v[1] else 0,
    "mod": lambda v: v[0] % v[1] if v[1] else 0,
    "min": min,
    "max": max,
    "select": lambda v: v[1] if v[0] else v[2],
    "ge": lambda v: v[0] >= 0,
    "eq": lambda v: v[0] == 0,
    "not": lambda v: not v[0],
    "and": all,
    "or": any,
    "bit": lambda v: v[0] >> v[1] & 1,
}


def index(value: Index | Atom | int) -> Index:
    """A constant, a variable by its name, or a call, as an `Index`."""
    if isinstance(value, Index):
        return value
    return Index(((value, 1),)) if isinstance(value, str | Call) else Index((), int(value))


def total(parts: Iterable[Index]) -> Index:
    parts = list(parts)
    return _sum([term for part in parts for term in part.terms], sum(part.constant for part in parts))


def product(parts: Iterable[Index]) -> Index:
    return reduce(Index.__mul__, parts, ONE)


def delinearize(number: Index, extents: Iterable[Index | int]) -> list[Index]:
    """The coordinates of `number` in a box, slowest first. The slowest has no extent: it takes what is left."""
    coordinates: list[Index] = []
    for extent in reversed(list(extents)):
        coordinates.insert(0, number % extent)
        number //= extent
    return [number, *coordinates]


def factors(atom: Atom) -> list[Atom]:
    """The atoms whose product is `atom`."""
    if isinstance(atom, Call) and atom.operator == "mul":
        return [operand.terms[0][0] for operand in atom.operands]
    return [atom]


def minimum(*operands: Index | int) -> Index:
    return call("min", *map(index, operands))


def maximum(*operands: Index | int) -> Index:
    return call("max", *map(index, operands))


def select(condition: Index, then: Index | int, otherwise: Index | int) -> Index:
    return call("select", condition, index(then), index(otherwise))


def at_least(left: Index | int, right: Index | int) -> Index:
    return call("ge", index(left) - right)


def less(left: Index | int, right: Index | int) -> Index:
    return at_least(right, index(left) + 1)


def equal(left: Index | int, right: Index | int) -> Index:
    return call("eq", index(left) - right)


def negation(condition: Index) -> Index:
    return call("not", condition)


def all_of(*conditions: Index) -> Index:
    return call("and", *conditions)


def any_of(*conditions: Index) -> Index:
    return call("or", *conditions)


def call(operator: Operator, *operands: Index) -> Index:
    """Apply an operator, and simplify what needs no knowledge of the variables."""
    if all(operand.is_constant for operand in operands):
        return index(_EVALUATE[operator]([operand.constant for operand in operands]))
    first = operands[0]
    match operator:
        case "mul":
            return product(operands)
        case "div":
            return first // operands[1]
        case "mod":
            return first % operands[1]
        case "min" | "max":
            best: dict[object, Index] = {}
            for operand in operands:
                rival = best.get(operand.terms, operand)
                best[operand.terms] = Index(operand.terms, _EVALUATE[operator]([rival.constant, operand.constant]))
            operands = tuple(sorted(best.values(), key=str))
            if len(operands) == 1:
                return operands[0]
        case "select" if first.is_constant or operands[1] == operands[2]:
            return operands[1] if first.constant else operands[2]
        case "eq" if first.terms[0][1] < 0:
            operands = (-first,)
        case "not" if isinstance(first.atom, Call) and first.atom.operator in ("not", "ge"):
            inner = first.atom.operands[0]
            return inner if first.atom.operator == "not" else less(inner, 0)
        case "and" | "or":
            decisive = FALSE if operator == "and" else TRUE
            operands = tuple(dict.fromkeys(c for c in operands if c == decisive or not c.is_constant))
            if decisive in operands:
                return decisive
            if len(operands) == 1:
                return operands[0]
    return index(Call(operator, operands))


def spell_sum(parts: Iterable[tuple[str, int]], constant: int, times: str) -> str:
    """`2*a - b + 3` from texts and their coefficients. What is added comes before what is subtracted."""
    signed = [(text if abs(n) == 1 else f"{abs(n)}{times}{text}", n) for text, n in parts]
    if constant or not signed:
        signed.append((str(abs(constant)), constant))
    if signed[0][1] < 0:
        signed.sort(key=lambda part: part[1] < 0)
    head = ("-" if signed[0][1] < 0 else "") + signed[0][0]
    return head + "".join(f" {'-' if n < 0 else '+'} {text}" for text, n in signed[1:])


def _text(atom: Atom) -> str:
    return atom if isinstance(atom, str) else atom.text


def _grouped(value: Index) -> str:
    atom = value.atom
    bare = value.is_constant or isinstance(atom, str) or (atom is not None and atom.operator in ("min", "max"))
    return str(value) if bare else f"({value})"


def _sum(terms: Iterable[tuple[Atom, int]], constant: int) -> Index:
    factor_of: dict[Atom, int] = {}
    for atom, factor in terms:
        factor_of[atom] = factor_of.get(atom, 0) + factor
    kept = [term for term in factor_of.items() if term[1]]
    return Index(tuple(sorted(kept, key=lambda term: (isinstance(term[0], Call), _text(term[0])))), constant)


def _product(atoms: list[Atom]) -> Atom:
    return atoms[0] if len(atoms) == 1 else Call("mul", tuple(index(atom) for atom in sorted(atoms, key=_text)))


@lru_cache(maxsize=4096)
def _divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """Quotient and remainder. Whole multiples of the divisor move out of both."""
    if ZERO in (dividend, divisor):
        return ZERO, ZERO
    if divisor.is_constant and divisor.constant < 0:
        quotient, remainder = _divide(-dividend, -divisor)
        return quotient, -remainder
    whole = _multiples(dividend, divisor)
    rest = dividend - whole * divisor
    if rest == ZERO or (rest.is_constant and divisor.is_constant):
        return whole, rest
    return whole + index(Call("div", (rest, divisor))), index(Call("mod", (rest, divisor)))


def _multiples(dividend: Index, divisor: Index) -> Index:
    """The terms of `dividend` that `divisor` divides as polynomials, divided by it."""
    if divisor.is_constant:
        n = divisor.constant
        return Index(tuple((atom, m // n) for atom, m in dividend.terms if m % n == 0), dividend.constant // n)
    if len(divisor.terms) > 1 or divisor.constant:
        return ONE if dividend == divisor else ZERO
    atom, n = divisor.terms[0]
    whole = ZERO
    for term, m in dividend.terms:
        left = factors(term)
        if m % n == 0 and all(left.count(factor) >= factors(atom).count(factor) for factor in factors(atom)):
            for factor in factors(atom):
                left.remove(factor)
            whole += product(map(index, left)) * (m // n)
    return whole
