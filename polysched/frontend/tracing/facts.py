"""What is known of the sizes and iterators at a point of the function, and what may be required of the sizes.

A question such as "is this index in bounds?" never splits the program into cases. Either isl proves it, or the sizes
for which it holds become a `Requirement`: those of the example, or, for a specification, large ones. Where data
decides, it becomes a check that the kernel makes: see `data_sizes`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import islpy as isl

from polysched.errors import Unsupported
from polysched.frontend.tracing.data_sizes import DataSizes
from polysched.model.affine import from_set, to_set, to_sizes
from polysched.model.expressions import Expression
from polysched.model.index import TRUE, Atom, Index, all_of, at_least, equal, index, maximum, minimum, negation, total
from polysched.model.sizes import UNBOUNDED, Requirement, Sizes
from polysched.polyhedra.names import escape, fresh
from polysched.polyhedra.sets import PARAM

LARGE = 720_720  # Stands for a size with no example. Every number up to 16 divides it.


@dataclass(eq=False)
class Specialise(Exception):
    """The trace must start again with `symbols` fixed at their example values."""

    symbols: frozenset[str]
    reason: str


@dataclass(eq=False)
class NeedsSizes(Exception):
    """The trace must start again with these `arguments`, which are NumPy's integers, as sizes."""

    arguments: frozenset[str]


@dataclass(eq=False)
class NeedsCompaction(Exception):
    """The trace must start again, and make arrays of what is read through a mask at these `places`."""

    places: frozenset[str]


@dataclass(frozen=True, eq=False)
class SourceLoop:
    """The iterator never leaves `span`, its lowest and its highest value, if that is given."""

    name: str
    iterator: str
    step: int
    span: tuple[Index, Index] | None = None


@dataclass(frozen=True, eq=False)
class Scope:
    """The enclosing loops, the affine `conditions` on their iterators, and the `predicate` on data, if any."""

    loops: tuple[SourceLoop, ...] = ()
    conditions: tuple[Index, ...] = ()
    predicate: Expression | None = None

    @cached_property
    def iterators(self) -> tuple[str, ...]:
        return tuple(loop.iterator for loop in self.loops)

    @cached_property
    def domain(self) -> isl.Set:
        """`[sizes] -> { [iterators] }`"""
        return to_set(all_of(*self.conditions), None, self.iterators)

    def is_plainly_natural(self, value: Index) -> bool:
        """Whether the loops' own bounds show that `value` is never negative. It spares isl most subscripts."""
        for loop in reversed(self.loops):
            factor = next((factor for atom, factor in value.terms if atom == loop.iterator), 0)
            if factor and loop.span is not None:
                value = total([value, loop.span[factor < 0] * factor, Index(((loop.iterator, -factor),))])
        return value.is_constant and value.constant >= 0

    def where(self, condition: Index) -> Scope:
        return self if condition == TRUE else replace(self, conditions=(*self.conditions, condition))


ROOT = Scope()


class Facts:
    """What is known of the sizes in one trace, and its present scope and line."""

    def __init__(self, sizes: Sizes, examples: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.examples = examples
        self.scope = ROOT
        self.place = "the function"
        self.iterators: set[str] = set()
        # The symbols that are extents of arrays, and so are bounded by memory.
        self.extents: frozenset[str] = frozenset()
        # For `int_bounds`: the symbol for the bound of each loop-carried int, with its value once its loop has been
        # traced, and the bounds that are assumed to be within a limit until then.
        self.phi_bounds: dict[str, Index | None] = {}
        self.assumed_bounds: list[tuple[Index, int]] = []
        # Whether to keep ints in int64 even if that needs a low limit on a size with no example, and whether doing so
        # would have changed this trace.
        self.force_int64 = self.could_force_int64 = False
        self.data_sizes = DataSizes()
        # Records a check of a condition on data sizes, with its fault.
        self.check: Callable[[Index, str], object] | None = None
        self._has_checks = False
        self._true: set[tuple[Scope, Index]] = set()

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    def new_iterator(self, name: str) -> str:
        self.iterators.add(found := fresh(name, {*self.sizes.names, *self.scope.iterators}, "_"))
        return found

    def unbounded(self) -> Index:
        """The size that bounds a loop which only data ends."""
        self.sizes, size = self.sizes.derive(UNBOUNDED, "unbounded", frozenset(self.iterators))
        return size

    def restore(self, sizes: Sizes) -> None:
        if sizes is not self.sizes or self._has_checks:
            self.sizes = sizes
            self._true.clear()

    def varies(self, value: Index) -> bool:
        """Whether `value` depends on more than sizes."""
        return not value.variables.issubset(self.sizes.names)

    def depends_on_data(self, value: Index) -> bool:
        """Whether `value` has a data size in it, or an iterator whose bounds have."""
        decided = set(self.data_sizes)
        for condition in self.scope.conditions if decided else ():
            if not decided.isdisjoint(condition.variables):
                decided.update([name for name in self.scope.iterators if name in condition.variables][-1:])
        return not decided.isdisjoint(value.variables)

    @property
    def is_under_data(self) -> bool:
        """Whether data decides if the present code runs."""
        return self.scope.predicate is not None or bool(self.data_sizes.among(*self.scope.conditions))

    def example(self, value: Index) -> int | None:
        """What `value` is worth in the example call, if that decides it."""
        value = self.sizes.expand(value)
        return int(value.evaluate(self.examples)) if value.variables.issubset(self.examples) else None

    def typical(self, value: Index) -> int:
        """`value` at the example's sizes, and at large ones where there is no example."""
        if value.is_constant:
            return value.constant
        value = self.sizes.expand(value)
        return value.evaluate({name: self.examples.get(name, LARGE) for name in value.variables})

    def polynomial(self, value: Index) -> Index:
        """`value` with the products that `affine` named written out."""
        for name, definition in reversed(self.sizes.derived):
            if not definition.is_affine:
                value = value.substitute({name: definition})
        return value

    def affine(self, value: Index) -> Index:
        """`value` with a derived size for each product or quotient of sizes. With iterators in one, it stays."""

        def named(atom: Atom) -> Index | None:
            part = index(atom)
            if isinstance(atom, str) or part.is_affine or self.varies(part):
                return None
            with self.inside(ROOT):
                if not all(self.proves(at_least(operand, 0)) for operand in atom.operands):
                    return None
            self.sizes, size = self.sizes.extent(part, "_".join(sorted(part.variables)), frozenset(self.iterators))
            return size

        return value if value.is_affine else self.polynomial(value).rewrite(named)

    def specialise(self, value: Index, use: str) -> None:
        """Start again with the example's values for the symbols in `value`. Returns if there are none."""
        if symbols := self.sizes.expand(value).variables.intersection(self.examples):
            raise Specialise(symbols, f"{use} at {self.place}")

    def linear(self, value: Index, use: str) -> Index:
        """`value` in an affine form if sizes can be named or specialised to give it one, else as it is."""
        value = self.affine(value)
        for call in value.calls():
            if call.operator == "mul":
                self.specialise(index(call), use)
            elif call.operator in ("div", "mod"):
                self.specialise(call.operands[1], use)
        return value

    def bound(self, value: Index, use: str) -> Index:
        """The affine form of something that bounds a loop."""
        if not (value := self.linear(value, use)).is_affine:
            raise Unsupported(f"{use} that is not affine ({value})", hint="Loop up to a size, with an `if` inside.")
        return value

    def _failing(self, condition: Index) -> isl.Set:
        """The sizes for which `condition` fails at some point of the scope."""
        from_data = self.data_sizes.among(condition, *self.scope.conditions)
        fails = to_set(all_of(negation(condition), self.data_sizes.known(from_data)), None, self.scope.iterators)
        sizes = self.scope.domain.intersect(fails).params()
        for name in from_data:
            if (position := sizes.find_dim_by_name(PARAM, escape(name))) >= 0:
                sizes = sizes.project_out(PARAM, position, 1)
        return sizes

    def proves(self, condition: Index) -> bool:
        """Whether `condition` holds throughout the scope."""
        if condition.is_constant:
            return bool(condition.constant)
        if (self.scope, condition) in self._true or (ROOT, condition) in self._true:
            return True
        form = self.affine(condition)
        if form.is_affine and self._failing(form).is_disjoint(self.sizes.context):
            self._true.add((self.scope, condition))
            return True
        return False

    def is_reachable(self, scope: Scope) -> bool:
        return not scope.domain.params().is_disjoint(self.sizes.context)

    def needs(self, condition: Index) -> Index | None:
        """The condition on sizes under which `condition` holds throughout the scope, if isl can tell."""
        form = self.affine(condition)
        if not self.varies(form) and (not self.scope.conditions or not form.is_affine or self.example(form)):
            return form
        if not form.is_affine:
            return None
        return from_set(self._failing(form).complement(), known=self.sizes.context)

    def _possible(self, needed: Index, least: int) -> bool:
        if (found := self.example(needed)) is not None:
            return bool(found)
        if not needed.is_affine:
            return True
        sizes = (at_least(index(name), least) for name in sorted(needed.variables) if name not in self.examples)
        return not to_sizes(all_of(needed, *sizes)).is_disjoint(self.sizes.context)

    def needs_divisibility(self, needed: Index) -> bool:
        """Whether a condition on sizes has a quotient or a remainder, and no example to decide it."""
        return self.example(needed) is None and any(call.operator in ("div", "mod") for call in needed.calls())

    def choose(self, use: str, *cases: Index, smallest: int = 2) -> int | None:
        """The position of the first case that holds or can be required, which it then is.

        A case that only sizes below `smallest` can meet is not taken: it is a fault in the function.
        """
        if any(map(self.depends_on_data, cases)):
            return self._choose_by_check(use, cases)
        candidates = []
        for number, case in enumerate(cases):
            if self.proves(case):
                return number
            if not case.is_constant and (needed := self.needs(case)) is not None:
                candidates.append((number, needed))
                if not self.needs_divisibility(needed) and self._possible(needed, LARGE):
                    break
        for least in LARGE, smallest:
            for number, needed in sorted(candidates, key=lambda candidate: self.needs_divisibility(candidate[1])):
                if self._possible(needed, least):
                    self.demand(Requirement(needed, f"{use} at {self.place}"))
                    self._true.add((self.scope, cases[number]))
                    return number
        return None

    def _choose_by_check(self, use: str, cases: tuple[Index, ...]) -> int | None:
        for number, case in enumerate(cases):
            if self.proves(case):
                return number
        for number, case in enumerate(cases):
            if self.check is not None and not self.proves(negation(case)):
                self.check(case, f"a length or a bound from data does not suit {use}")
                self._true.add((self.scope, case))
                self._has_checks = True
                return number
        return None

    def require(self, use: str, condition: Index) -> bool:
        """Whether `condition` is proved, or can be required of the sizes, which it then is."""
        return self.choose(use, condition) is not None

    def demand(self, requirement: Requirement) -> None:
        self.sizes = self.sizes.require(requirement)

    def settled(self, use: str, condition: Index) -> bool | None:
        """The truth of `condition`, if it is proved or the example decides it. It is then required to stay so."""
        if self.proves(condition):
            return True
        if self.proves(negation(condition)):
            return False
        if (found := self.example(condition)) is None:
            return None
        self.require(use, condition if found else negation(condition))
        return bool(found)

    def decide(self, use: str, condition: Index) -> bool:
        """The truth of `condition`, which must be the same throughout the scope."""
        if (found := self.settled(use, condition)) is not None:
            return found
        if self.data_sizes.among(condition):
            hint = "Test each length by itself, in an `if` of a function whose source file can be read."
            raise Unsupported(f"{use} on a length that comes from data, here", hint=hint)
        likely = bool(self.typical(condition))
        cases = (condition, negation(condition)) if likely else (negation(condition), condition)
        if self.varies(condition) or (case := self.choose(use, *cases)) is None:
            hint = "Test for each case with an `if`."
            raise Unsupported(f"{use} that changes inside a loop ({condition})", hint=hint)
        return likely == (case == 0)

    def least(self, a: Index, b: Index) -> Index:
        return a if self.proves(at_least(b, a)) else b if self.proves(at_least(a, b)) else minimum(a, b)

    def greatest(self, a: Index, b: Index) -> Index:
        return a if self.proves(at_least(a, b)) else b if self.proves(at_least(b, a)) else maximum(a, b)

    def length(self, extent: Index) -> Index:
        """An extent as a number. Until it is used as one, that of an empty slice may be negative."""
        found = self.settled("a slice", at_least(extent, 0))
        return maximum(extent, 0) if found is None else extent if found else index(0)

    def same(self, a: Index, b: Index) -> bool:
        return a == b or self.proves(equal(a, b))

    def shown(self, shape: tuple[Index, ...], clamp: bool = True) -> tuple[int | str, ...]:
        """A shape for a message, in the example's numbers where it has them."""

        def text(extent: Index) -> int | str:
            if (number := self.example(extent)) is not None:
                return max(number, 0) if clamp else number
            return "from data" if self.data_sizes.among(extent) else str(extent)

        return tuple(map(text, shape))
