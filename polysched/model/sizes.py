"""The integers that a program takes at the call, and what it requires of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from typing import TypeVar

import islpy as isl

from polysched.errors import ArgumentError, BroadcastError
from polysched.model.affine import size_names, to_sizes
from polysched.model.expressions import Checked
from polysched.model.index import TRUE, Index, at_least, equal, factors, index
from polysched.model.ranges import Ranges
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import balanced

_Relation = TypeVar("_Relation", isl.Set, isl.Map, isl.UnionMap)

# The length of a loop that only data ends. At an iteration a nanosecond, it would take two years to get there.
UNBOUNDED = index(2**56)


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
    """What a step, or the context node of an adopted tree, assumes. It is a context node in the tree's text."""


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
class Headroom(Requirement):
    """That a Python int stays within the bits that it is computed in. isl never sees it: no schedule rests on it.

    It holds if `magnitude` is at most `limit`, and that is what a host without Python's ints has to ask for.
    """

    magnitude: Index
    limit: int


@dataclass(frozen=True)
class Sizes:
    """`symbols` are read off the arguments. `derived` sizes, such as `M*N`, are computed by the host, in order.

    The host also makes the `checks`, which read only sizes and scalar arguments, before any kernel runs.
    """

    symbols: tuple[str, ...] = ()
    derived: tuple[tuple[str, Index], ...] = ()
    requirements: tuple[Requirement, ...] = ()
    checks: tuple[Checked, ...] = ()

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
        return self.derive(value, name, taken)

    def derive(self, value: Index, name: str, taken: frozenset[str] = frozenset()) -> tuple[Sizes, Index]:
        """The size that the host computes as `value`, which is never negative."""
        for old, definition in self.derived:
            if definition == value:
                return self, index(old)
        name = fresh(name, {*self.names, *taken}, "_")
        return replace(self, derived=(*self.derived, (name, value))), index(name)

    @cached_property
    def unbounded(self) -> frozenset[str]:
        """The derived size that is `UNBOUNDED`, if the program has a loop of that length, and those made from it."""
        found: set[str] = set()
        for name, definition in self.derived:
            if definition == UNBOUNDED or not found.isdisjoint(definition.variables):
                found.add(name)
        return frozenset(found)

    def with_bound(self, iterations: int) -> Sizes:
        """For those who go through every instance: these sizes, with so many iterations in place of `UNBOUNDED`."""
        derived = ((name, index(iterations) if value == UNBOUNDED else value) for name, value in self.derived)
        return replace(self, derived=tuple(derived)) if self.unbounded else self

    def expand(self, value: Index) -> Index:
        """`value` in terms of the symbols alone."""
        for name, definition in reversed(self.derived):
            value = value.substitute({name: definition})
        return value

    @cached_property
    def context(self) -> isl.Set:
        """What isl may assume of the sizes: one conjunction, so that it never splits cases."""
        return self.about(self._facts)

    def about(self, names: Iterable[str]) -> isl.Set:
        """The part of `context` that bears on `names`. isl's work grows with every size that it has to carry."""
        return balanced([to_sizes(TRUE), *_distinct(self._facts, names)], isl.Set.intersect)

    def given(self, relation: _Relation) -> _Relation:
        """A set or a map at the sizes that the program accepts."""
        return relation.intersect_params(self.about(size_names(relation.get_space())))

    @cached_property
    def ranges(self) -> Ranges:
        return reduce(Ranges.meeting, map(Ranges.of_sizes, _distinct(self._facts, self._facts)), Ranges())

    @cached_property
    def _facts(self) -> dict[str, isl.Set]:
        """For each size, what is known of it and of all the sizes that some requirement ties to it."""
        facts: dict[str, isl.Set] = {}

        def add(fact: Index) -> None:
            if fact.is_affine and fact.variables and (holds := to_sizes(fact)).n_basic_set() == 1:
                for known in _distinct(facts, sorted(fact.variables)):
                    holds = known.intersect(holds)
                facts.update(dict.fromkeys(size_names(holds.get_space()), holds))

        named = {definition.atom: index(name) for name, definition in self.derived if definition.atom is not None}
        for name, _ in self.derived:
            add(at_least(index(name), 0))
        for requirement in self.requirements:
            if not isinstance(requirement, Broadcastable | Headroom):
                add(requirement.condition.rewrite(named.get))
        for name, definition in self.derived:
            add(_divisibility(name, definition, facts))
        return facts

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
        return {item.name: getattr(self, item.name) for item in fields(self)}


def _distinct(facts: Mapping[str, isl.Set], names: Iterable[str]) -> Iterable[isl.Set]:
    """The facts about `names`, each once. Sizes that are tied together share one set."""
    return {id(facts[name]): facts[name] for name in names if name in facts}.values()


def _divisibility(name: str, definition: Index, facts: Mapping[str, isl.Set]) -> Index:
    """A product is a multiple of whatever power of two, up to the widest vector, divides one of its factors."""
    if len(definition.terms) != 1 or definition.constant:
        return TRUE
    atom, scale = definition.terms[0]
    known = [part for part in factors(atom) if isinstance(part, str) and part in facts]
    for power in 16, 8, 4, 2:
        if scale % power == 0 or any(facts[part].is_subset(to_sizes(equal(index(part) % power, 0))) for part in known):
            return equal(index(name) % power, 0)
    return TRUE
