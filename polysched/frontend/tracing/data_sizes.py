"""Data sizes: the variables of an `Index` whose values are known only as the kernel runs.

In `x[p[i]:p[i + 1]]` the start and the length are two of them. Each is named by the key of the scalar that holds it,
and has static bounds where any are known: both of these lie between 0 and `len(x)`. While the function is traced they
are sizes like any other, so every handler works on an array of such a length. `static_domains` then takes them out.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from polysched.model.index import CONDITIONS, ONE, TRUE, ZERO, Atom, Call, Index, all_of, at_least, call, index, maximum


@dataclass(frozen=True)
class DataSize:
    """`low` and `high` are in terms of sizes alone, or None. Its absolute value is at most `magnitude` in any case.

    Work up to the bound of one that `is_dense` costs no more than making its array did. The rows of a ragged array are
    not: each is short, and their bound is the length of all.
    """

    low: Index | None
    high: Index | None
    magnitude: int
    file: str | None
    line: int | None
    is_dense: bool = False


class DataSizes(dict[str, DataSize]):
    """The data sizes of one trace, by name."""

    def among(self, *values: Index) -> list[str]:
        """Those that `values` mention."""
        return sorted({name for value in values for name in value.variables if name in self}) if self else []

    def are_dense(self, value: Index) -> bool:
        return all(self[name].is_dense for name in self.among(value))

    def known(self, names: Iterable[str]) -> Index:
        """The condition that these lie within their bounds."""
        limits = []
        for name in names:
            low, high = self[name].low, self[name].high
            limits += [] if low is None else [at_least(index(name), low)]
            limits += [] if high is None else [at_least(high, index(name))]
        return all_of(TRUE, *limits)

    def bound(self, value: Index, upper: bool, infinity: Index | None = None) -> Index | None:
        """An upper or a lower bound of `value` with no data size in it. `infinity` stands for one that is unknown."""
        found = index(value.constant)
        for atom, factor in value.terms:
            if (part := self._atom_bound(atom, upper == (factor > 0), infinity)) is None:
                return None
            found += part * factor
        return found

    def _atom_bound(self, atom: Atom, upper: bool, infinity: Index | None) -> Index | None:
        if not self.among(index(atom)):
            return index(atom)
        unknown = infinity if upper or infinity is None else -infinity
        if isinstance(atom, str):
            return (self[atom].high if upper else self[atom].low) or unknown
        if atom.operator in CONDITIONS:
            return ONE if upper else ZERO
        first, last = atom.operands[0], atom.operands[-1]
        if atom.operator in ("div", "mod") and last.is_constant:
            if atom.operator == "mod":
                return last - 1 if upper else ZERO
            dividend = self.bound(first, upper, infinity)
            return None if dividend is None else dividend // last
        if atom.operator == "mul":
            return self._product_bound(atom.operands, upper) or unknown
        if atom.operator not in ("min", "max", "select"):
            return unknown
        options = atom.operands[1:] if atom.operator == "select" else atom.operands
        if atom.operator == ("min" if upper else "max"):  # The bound of any one operand will do.
            parts = [part for option in options if (part := self.bound(option, upper)) is not None]
            return call(atom.operator, *parts) if parts else unknown
        parts = [part for option in options if (part := self.bound(option, upper, infinity)) is not None]
        return call("max" if upper else "min", *parts) if len(parts) == len(options) else None

    def _product_bound(self, factors: Iterable[Index], upper: bool) -> Index | None:
        most = ONE
        for factor in factors:
            low, high = self.bound(factor, upper=False), self.bound(factor, upper=True)
            if low is None or high is None:
                return None
            most *= maximum(high, -low)
        return most if upper else -most

    def relaxed(self, condition: Index, infinity: Index | None) -> Index:
        """A condition with no data size in it, which holds wherever `condition` may."""
        if not self.among(condition):
            return condition
        match condition.atom:
            case Call("ge", (value,)) if (most := self.bound(value, True, infinity)) is not None:
                return at_least(most, 0)
            case Call("and" | "or" as operator, parts):
                return call(operator, *(self.relaxed(part, infinity) for part in parts))
        return TRUE
