"""Follow a read back, through any copies, to the old instances whose values it gives."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple

import islpy as isl

from polysched.analysis.value_flow import flow, opaque_axes
from polysched.model.affine import to_map, to_set
from polysched.model.expressions import Constant, Element, Expression, choice_by_index
from polysched.model.index import Index, any_of, index
from polysched.model.rewrite import Origin, Rewrite, Untouched
from polysched.model.state import State
from polysched.model.statements import Access, Assign, Statement, read_of
from polysched.passes.proof.assumptions import Arithmetic, fold_of
from polysched.passes.proof.window import Window
from polysched.polyhedra.sets import OUT

# Copies of copies that a step may make. More are a circle.
MOST_COPIES = 150


class Source(NamedTuple):
    """Where a value comes from, and what its coordinates are.

    "written" by an old statement: its instance. "initial" in an array: the element. A "constant" has none, nor has
    what is "undefined". Nothing in the old program is like a value that is "computed" by a new statement with no
    origin, or a term that is "repeated" in a fold.
    """

    kind: Literal["written", "initial", "constant", "undefined", "computed", "repeated"]
    name: object = None


# For each source, `{ the instance that is being proved -> [coordinates] }`. A fold or an opaque write gives several.
Sources = dict[Source, isl.Map]


class Tracker:
    """Every `relation` here leads from the instance that is being proved to an instance of the statement at hand."""

    def __init__(self, window: Window, rewrite: Rewrite, arithmetic: Arithmetic) -> None:
        self.window, self.rewrite, self.arithmetic = window, rewrite, arithmetic
        self._claims, self.relation, self._set = cache(self._claims_of), cache(to_map), cache(to_set)

    def origins(self, name: str) -> Sequence[Origin | Untouched]:
        old = self.window.old.statements.get(name)
        return self.rewrite.origins.get(name, [Origin(name, tuple(map(index, old.iterators)))] if old else [])

    def sources(self, state: State, reader: str, access: Access, relation: isl.Map) -> Sources:
        """What a read sees, in the old program or in the new one. `relation` gives its element too."""
        found: Sources = {}
        self._read(found, state, reader, access, relation, 0)
        return found

    def value(self, statement: Statement, relation: isl.Map) -> Sources:
        """What new instances copy."""
        found: Sources = {}
        self._copy(found, statement, relation, 0)
        return found

    def initial(self, array: str, elements: isl.Map) -> tuple[Source, isl.Map]:
        if array in self.window.defined:
            return Source("initial", array), elements
        return Source("undefined"), _without_coordinates(elements)

    def _claims_of(self, name: str, dimensions: int) -> tuple[list[tuple[Source, isl.Map]], isl.Set]:
        """A relation for each origin of a new statement, and the instances that have one."""
        iterators = self.window.new.statements[name].iterators
        opaque = [f"@opaque{n}" for n in range(dimensions - len(iterators))]
        variables, claims = [*iterators, *opaque], []

        for origin in self.origins(name):
            if isinstance(origin, Origin):
                point = [*origin.point, *map(index, opaque)]
                claims.append((Source("written", origin.statement), _relation(variables, origin.condition, point)))
            else:
                subscripts = [at for at in origin.element.subscripts if isinstance(at, Index)]
                claims.append(self.initial(origin.element.array, _relation(variables, origin.condition, subscripts)))
        claimed = any_of(*(origin.condition for origin in self.origins(name)))
        return claims, to_set(claimed, None, variables)

    def _read(self, found: Sources, state: State, reader: str, access: Access, relation: isl.Map, depth: int) -> None:
        is_old = state is self.window.old
        seen = flow(state, reader, access, self.arithmetic.old_folds if is_old else self.arithmetic.new_folds)
        self._add(found, *self.initial(access.array, self._follow(found, relation, seen.initial)))
        for name, pairs in seen.writers.items():
            reached = self._follow(found, relation, pairs)
            if is_old:
                self._add(found, Source("written", name), reached)
            elif not reached.is_empty():
                claims, claimed = self._claims(name, reached.dim(OUT))
                for source, claim in claims:
                    self._add(found, source, self._follow(found, reached, claim))
                # The pieces of a difference are disjoint. Those of a negated condition overlap, and multiply.
                self._copy(found, state.statements[name], reached.subtract_range(claimed), depth + 1)

    def _copy(self, found: Sources, statement: Statement, relation: isl.Map, depth: int) -> None:
        """Go on to the elements that instances with no origin copy, or fold."""
        state, name, body = self.window.new, statement.name, statement.body
        if not isinstance(body, Assign) or relation.dim(OUT) > len(statement.iterators) or depth > MOST_COPIES:
            self._add(found, Source("computed", name), _without_coordinates(relation))
            return
        update = fold_of(statement) if name in self.arithmetic.new_folds else None
        parts: list[tuple[Expression, isl.Map]] = [(update.term if update else body.value, relation)]
        while parts:
            node, relation = parts.pop()
            node = self.arithmetic.unconverted(node, body.target.array)
            if relation.is_empty():
                continue
            if (choice := choice_by_index(node)) and choice.condition.is_affine:
                holds = self._set(choice.condition, None, statement.iterators)
                parts.append((choice.then, relation.intersect_range(holds)))
                parts.append((choice.otherwise, relation.subtract_range(holds)))
            elif (terms := self.arithmetic.terms(name, node)) is not None:
                parts += [(term, relation) for term in terms]
            elif isinstance(node, Element) and not choice and not opaque_axes(state, read_of(node)):
                point = [*map(index, statement.iterators), *(at for at in node.subscripts if isinstance(at, Index))]
                reads = relation.apply_range(self.relation(tuple(point), None, statement.iterators))
                self._read(found, state, name, read_of(node), reads, depth)
            else:
                source = Source("constant", node) if isinstance(node, Constant) else Source("computed", name)
                self._add(found, source, _without_coordinates(relation))

    def _follow(self, found: Sources, relation: isl.Map, step: isl.Map) -> isl.Map:
        """`relation` and then `step`. A fold must not come to one term by two ways."""
        if self.arithmetic.new_folds and not step.is_injective() and not relation.is_single_valued():
            meeting = step.apply_range(step.reverse()).intersect(isl.Map.lex_lt(step.get_space().domain()))
            twice = self.window.new.sizes.given(relation.apply_range(meeting.coalesce()).intersect(relation))
            if not twice.is_empty():
                found[Source("repeated")] = _without_coordinates(twice)
        return relation.apply_range(step)

    def _add(self, found: Sources, source: Source, relation: isl.Map) -> None:
        if relation.is_empty():
            return
        if source in found and self.arithmetic.new_folds and source.kind != "undefined":
            twice = _without_coordinates(found[source].intersect(relation))
            found[Source("repeated")] = twice.union(found.get(Source("repeated"), twice))
        found[source] = found[source].union(relation) if source in found else relation


def _relation(variables: Sequence[str], condition: Index, values: Sequence[Index]) -> isl.Map:
    return to_map(values, None, variables).intersect_domain(to_set(condition, None, variables))


def _without_coordinates(relation: isl.Map) -> isl.Map:
    return isl.Map.from_domain(relation.domain())
