"""What is known about integer variables, their bounds and their divisors, and what follows for expressions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import islpy as isl

from polysched.model.affine import size_names
from polysched.model.index import CONDITIONS, FALSE, TRUE, ZERO, Atom, Call, Index, call, index
from polysched.polyhedra.sets import PARAM, SET, axis, constant_bounds, integer

# Whole numbers, or an infinity.
Interval = tuple[float, float]
ANY: Interval = (-math.inf, math.inf)


@dataclass(frozen=True)
class Ranges:
    """`bounds` holds the least and the greatest value of variables, and `divisors` a number that divides each."""

    bounds: Mapping[str, Interval] = field(default_factory=dict)
    divisors: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of_sizes(context: isl.Set) -> Ranges:
        """What isl proves of each parameter of `context`."""
        names = size_names(context.get_space())
        points = context.from_params().move_dims(SET, 0, PARAM, 0, len(names))
        bounds, divisors = {}, {}
        for position, name in enumerate(names):
            low, high = constant_bounds(points, position)
            bounds[name] = (-math.inf if low is None else low, math.inf if high is None else high)
            divisors[name] = 1 if low is None else math.gcd(low, integer(axis(points, position).get_stride(0))) or 1
        return Ranges(bounds, divisors)

    def between(self, variable: str, first: Index | int, last: Index | int) -> Ranges:
        """With a new variable, which runs from `first` to `last`."""
        low, high = self.interval(index(first))[0], self.interval(index(last))[1]
        return Ranges({**self.bounds, variable: (low, max(low, high))}, {**self.divisors, variable: 1})

    def meeting(self, other: Ranges) -> Ranges:
        """With what `other` knows too. Where both speak of a variable, `other` knows no less."""
        return Ranges({**self.bounds, **other.bounds}, {**self.divisors, **other.divisors})

    def defining(self, variable: str, value: Index) -> Ranges:
        return Ranges(self.between(variable, value, value).bounds, {**self.divisors, variable: self.divisor(value)})

    def assuming(self, condition: Index) -> Ranges:
        """With the bounds that `condition` puts on single variables."""
        match condition.atom:
            case Call("and", parts):
                known = self
                for part in parts:
                    known = known.assuming(part)
                return known
            case Call("ge", (Index(((str(name), factor),), constant),)):
                low, high = self.bounds.get(name, ANY)
                limit = -(constant // factor) if factor > 0 else constant // -factor
                narrowed = (max(low, limit), high) if factor > 0 else (low, min(high, limit))
                return Ranges({**self.bounds, name: narrowed}, self.divisors) if narrowed[0] <= narrowed[1] else self
        return self

    def interval(self, value: Index) -> Interval:
        parts = [_times(self.atom_interval(atom), (factor, factor)) for atom, factor in value.terms]
        return value.constant + sum(low for low, _ in parts), value.constant + sum(high for _, high in parts)

    def atom_interval(self, atom: Atom) -> Interval:
        if isinstance(atom, str):
            return self.bounds.get(atom, ANY)
        if atom.operator in CONDITIONS:
            return 0, 1
        first, *others = parts = [self.interval(operand) for operand in atom.operands]
        match atom.operator:
            case "mul":
                for other in others:
                    first = _times(first, other)
                return first
            case "min":
                return min(low for low, _ in parts), min(high for _, high in parts)
            case "max":
                return max(low for low, _ in parts), max(high for _, high in parts)
            case "select":
                return _hull(others)
        (low, high), (least, most) = parts
        if least < 0:
            largest = max(abs(low), abs(high)) if atom.operator == "div" else max(-least, most)
            return -largest, largest
        if atom.operator == "mod":
            return 0, max(0, min(high, most - 1) if low >= 0 else most - 1)
        ends = [_floor(low, max(least, 1)), _floor(high, max(least, 1))]
        return _hull([(end, end) for end in (ends if least == most else [*ends, 0])])

    def divisor(self, value: Index) -> int:
        """A number that divides `value`, or 0 if `value` is 0."""
        return math.gcd(value.constant, *(factor * self._atom_divisor(atom) for atom, factor in value.terms))

    def _atom_divisor(self, atom: Atom) -> int:
        if isinstance(atom, str):
            return self.divisors.get(atom, 1)
        if atom.operator == "mul":
            return math.prod(map(self.divisor, atom.operands))
        if atom.operator in ("mod", "min", "max", "select"):
            return math.gcd(*map(self.divisor, atom.operands[atom.operator == "select" :]))
        return 1

    def simplify(self, value: Index) -> Index:
        """An equal expression, without the divisions, comparisons and extremes that the ranges decide."""
        return value.rewrite(self._simplified)

    def _simplified(self, atom: Atom) -> Index | None:
        if isinstance(atom, str):
            low, high = self.bounds.get(atom, ANY)
            return index(int(low)) if low == high else None
        match atom.operator:
            case "div" | "mod":
                return self._divide(*atom.operands)[atom.operator == "mod"]
            case "ge":
                low, high = self.interval(atom.operands[0])
                return TRUE if low >= 0 else FALSE if high < 0 else None
            case "eq":
                low, high = self.interval(atom.operands[0])
                return FALSE if low > 0 or high < 0 else None
            case "min" | "max":
                sign = 1 if atom.operator == "min" else -1
                kept = list(atom.operands)
                for operand in atom.operands:
                    if any(other != operand and self.interval((operand - other) * sign)[0] >= 0 for other in kept):
                        kept.remove(operand)
                return call(atom.operator, *kept)
        return None

    def _divide(self, dividend: Index, divisor: Index) -> tuple[Index, Index]:
        """`(4*g + s) // N` is `4*g // N` where 4 divides `N` and `s` is below 4, and `s` moves out of the remainder."""
        least = self.interval(divisor)[0]
        low, high = self.interval(dividend)
        if low >= 0 and high < least:
            return ZERO, dividend
        if least > 0:
            grains = {math.gcd(self.divisor(index(a) * n), self.divisor(divisor)) for a, n in dividend.terms}
            for grain in sorted(grains - {1}, reverse=True):
                whole = Index(tuple((a, n) for a, n in dividend.terms if self.divisor(index(a) * n) % grain == 0))
                whole += dividend.constant // grain * grain
                low, high = self.interval(dividend - whole)
                if low >= 0 and high < grain:
                    common = math.gcd(whole.constant, divisor.constant, *(n for _, n in whole.terms + divisor.terms))
                    top, bottom = whole // common, divisor // common
                    return top // bottom, top % bottom * common + dividend - whole
        return dividend // divisor, dividend % divisor


def _times(a: Interval, b: Interval) -> Interval:
    products = [x * y if x and y else 0 for x in a for y in b]
    return min(products), max(products)


def _floor(number: float, divisor: float) -> float:
    return number if math.isinf(number) else number // divisor


def _hull(intervals: Iterable[Interval]) -> Interval:
    lows, highs = zip(*intervals, strict=True)
    return min(lows), max(highs)
