"""The integers that a program takes at the call, and what it requires of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import islpy as isl

from polysched.errors import ArgumentError, BroadcastError
from polysched.model.affine import to_sizes
from polysched.model.index import TRUE, Call, Index, all_of, at_least, equal, factors, index
from polysched.polyhedra.names import fresh


@dataclass(frozen=True)
class Requirement:
    """A precondition on the sizes. `reason` says who needs it, such as "x[1:] at model.py:12"."""

    condition: Index
    reason: str

    def error(self, values: Mapping[str, int]) -> ArgumentError:
        found = ", ".join(f"{name} = {values[name]}" for name in sorted(self.condition.variables))
        return ArgumentError(f"{self.reason} needs {self.condition}, but {found}")


@dataclass(frozen=True)
class Assumption(Requirement):
    """What the context node of an adopted tree assumes. It is a context node again in the tree's text."""


@dataclass(frozen=True)
class Broadcastable(Requirement):
    """That two shapes broadcast along `axis`. isl never sees it: each one would triple the cases."""

    left: tuple[Index, ...]
    right: tuple[Index, ...]
    axis: int

    def error(self, values: Mapping[str, int]) -> ArgumentError:
        left, right = (tuple(extent.evaluate(values) for extent in shape) for shape in (self.left, self.right))
        return BroadcastError(left, right, self.axis)


@dataclass(frozen=True)
class Sizes:
    """`symbols` are read off the arguments. `derived` sizes, such as `M*N`, are computed by the host, in order."""

    symbols: tuple[str, ...] = ()
    derived: tuple[tuple[str, Index], ...] = ()
    requirements: tuple[Requirement, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.symbols + tuple(name for name, _ in self.derived)

    def require(self, requirement: Requirement) -> Sizes:
        if requirement.condition == TRUE or any(old.condition == requirement.condition for old in self.requirements):
            return self
        return replace(self, requirements=(*self.requirements, requirement))

    def extent(self, value: Index, name: str, taken: frozenset[str] = frozenset()) -> tuple[Sizes, Index]:
        """An expression that isl can hold for an extent, which is never negative: itself, or a new derived size."""
        if value.is_affine and all(call.operator in ("div", "mod") for call in value.calls()):
            return self, value
        for old, definition in self.derived:
            if definition == value:
                return self, index(old)
        name = fresh(name, {*self.names, *taken}, "_")
        return replace(self, derived=(*self.derived, (name, value))), index(name)

    def expand(self, value: Index) -> Index:
        """`value` in terms of the symbols alone."""
        for name, definition in reversed(self.derived):
            value = value.substitute({name: definition})
        return value

    @cached_property
    def context(self) -> isl.Set:
        """What isl may assume of the sizes: one conjunction, so that it never splits cases."""
        named = {definition.atom: index(name) for name, definition in self.derived if definition.atom is not None}
        facts = [r.condition.rewrite(named.get) for r in self.requirements if not isinstance(r, Broadcastable)]
        context = to_sizes(all_of(*(at_least(index(name), 0) for name, _ in self.derived)))
        for fact in facts:
            if fact.is_affine and (holds := to_sizes(fact)).n_basic_set() == 1:
                context = context.intersect(holds)
        for name, definition in self.derived:
            context = context.intersect(to_sizes(_divisibility(name, definition, context)))
        return context

    def complete(self, values: Mapping[str, int]) -> dict[str, int]:
        """The value of every size, from those of the symbols. Raises `ArgumentError` if a requirement fails."""
        values = dict(values)
        for name, definition in self.derived:
            values[name] = definition.evaluate(values)
        for requirement in self.requirements:
            if not requirement.condition.evaluate(values):
                raise requirement.error(values)
        return values

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "context"}


def _divisibility(name: str, definition: Index, context: isl.Set) -> Index:
    """A product is a multiple of whatever power of two, up to the widest vector, divides one of its factors."""
    if len(definition.terms) != 1 or definition.constant:
        return TRUE
    atom, scale = definition.terms[0]
    parts = [index(scale), *(index(part) for part in factors(atom) if not isinstance(part, Call))]
    for power in 16, 8, 4, 2:
        if any(context.is_subset(to_sizes(equal(part % power, 0))) for part in parts):
            return equal(index(name) % power, 0)
    return TRUE
