"""Show that a new statement computes what its origin did, by walking the two expressions side by side.

A condition on indices splits the instances. A read of a value that the step computes again gives way to the old
writer's expression. Any other two reads must have the same sources.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import islpy as isl

from polysched.analysis.value_flow import GATHERED, flow, gathered_point, opaque_axes, touch_in, writer_point
from polysched.errors import IllegalSchedule, InternalError
from polysched.model.affine import as_affine, to_set
from polysched.model.dtypes import BOOL
from polysched.model.expressions import (
    Constant,
    Element,
    Expression,
    IndexValue,
    choice_by_index,
    constant,
    subscript_value,
)
from polysched.model.index import TRUE, Index, equal, index
from polysched.model.rewrite import Origin, Untouched
from polysched.model.state import State
from polysched.model.statements import Access, Assign, Opaque, Statement, read_of
from polysched.passes.proof.refusals import Mismatch, refusal
from polysched.passes.proof.sources import Source, Sources, Tracker
from polysched.polyhedra.sets import OUT

_Points = TypeVar("_Points", isl.Set, isl.Map)

# Stands in for the children of a node, when only the node itself is compared.
_CHILD = constant(False, BOOL)


@dataclass(frozen=True)
class _Term:
    """A `node` of a statement's body at `point`, which is in terms of the statement that is being proved.

    The variable `GATHERED` in the point stands for the value of `data`.
    """

    statement: Statement
    point: tuple[Index, ...]
    node: Expression
    data: _Term | None = None

    def at(self, value: Index) -> Index:
        moved = {name: at for name, at in zip(self.statement.iterators, self.point, strict=True) if at.atom != name}
        return value.substitute(moved) if moved else value

    def part(self, node: Expression) -> _Term:
        return _Term(self.statement, self.point, node, self.data)


class Comparison:
    """Shows that the instances of one new statement compute what their origins did.

    `pending` holds what is still to be shown: that on some instances a new term equals an old one.
    """

    def __init__(self, tracker: Tracker, statement: Statement, origin: Origin | Untouched) -> None:
        self.tracker, self.window, self.statement, self.origin = tracker, tracker.window, statement, origin
        self.pending: list[tuple[isl.Set, _Term, _Term]] = []
        # Expressions share nodes. The same object for the same instances lets each pair be compared once.
        self.instances: dict[int, isl.Set] = {}
        self.halves = cache(self._halves)

    def run(self, instances: isl.Set) -> None:
        if (points := self._split(instances, self.origin.condition)[0]) is None:
            return
        own = _Term(self.statement, tuple(map(index, self.statement.iterators)), _CHILD)
        if isinstance(self.origin, Origin):
            stood_for = self.window.old.statements[self.origin.statement]
            self._compare_bodies(points, own, _Term(stood_for, self.origin.point, _CHILD))
        else:
            self._compare_with_initial(points, own, self.origin.element)
        done = set()
        while self.pending:
            points, new, old = self.pending.pop()
            self.instances[id(points)] = points
            if (id(points), new, old) not in done:
                done.add((id(points), new, old))
                self._compare(points, new, old)

    def _compare_bodies(self, points: isl.Set, new: _Term, old: _Term) -> None:
        if not self._never(self._graph(points, old.point).subtract_range(old.statement.domain.reset_tuple_id())):
            raise self._fault(f"stands for an instance that {old.statement.name} does not have")
        now, was = new.statement.body, old.statement.body
        if isinstance(now, Assign) and isinstance(was, Assign):
            pairs = self.tracker.arithmetic.values(new.statement, old.statement)
            self._compare_targets(points, new.part(now.target), old.part(was.target))
        elif isinstance(now, Opaque) and isinstance(was, Opaque) and now.code == was.code:
            pairs = []
            for mine, theirs in zip(now.references, was.references, strict=True):
                if isinstance(mine.value, Expression) and isinstance(theirs.value, Expression):
                    pairs.append((mine.value, theirs.value))
                elif mine != theirs:
                    raise self._fault(f"has another {mine.name}")
                if mine.written and isinstance(mine.value, Element) and isinstance(theirs.value, Element):
                    self._compare_subscripts(points, new.part(mine.value), old.part(theirs.value), None)
            for access in (access for access in new.statement.accesses if not access.element and not access.writes):
                anywhere = [index(f"@any{axis}") for axis in opaque_axes(self.window.new, access)]
                self._compare_sources(points, (new, access, anywhere), (old, access, anywhere))
        else:
            raise self._fault(f"is not like {old.statement.name}")
        self.pending += [(points, new.part(mine), old.part(theirs)) for mine, theirs in pairs]

    def _compare_targets(self, points: isl.Set, new: _Term, old: _Term) -> None:
        """The reads show that an affine write is right. An opaque one must hit as before, and after the same others."""
        assert isinstance(new.node, Element) and isinstance(old.node, Element)
        sides = (self.window.new, new.node), (self.window.old, old.node)
        if any(state.arrays[target.array].overlap or not target.guard.is_affine for state, target in sides):
            self._compare_indices(points, new.at(new.node.guard), old.at(old.node.guard))
            self._compare_subscripts(points, new, old, None)
        elif axes := [opaque_axes(state, read_of(target)) for state, target in sides if _is_opaque(state, target)]:
            self._compare_subscripts(points, new, old, axes)
        else:
            return
        if new.statement.name not in self.tracker.arithmetic.new_folds:
            self.pending.append((points, new, old))

    def _compare_subscripts(self, points: isl.Set, new: _Term, old: _Term, axes: list[list[int]] | None) -> None:
        """Those along the `axes` of each of two elements, or else all that the old one has, from the last."""
        assert isinstance(new.node, Element) and isinstance(old.node, Element)
        now, was = list(new.node.subscripts), list(old.node.subscripts)
        if axes is None:
            now = now[len(now) - len(was) :]
        elif len(axes) == 2:
            now, was = [now[axis] for axis in axes[0]], [was[axis] for axis in axes[1]]
        if len(now) != len(was) or (axes is not None and len(axes) < 2):
            raise self._fault(f"does not write where {old.statement.name} did")
        self.pending += [
            (points, new.part(subscript_value(a)), old.part(subscript_value(b))) for a, b in zip(now, was, strict=True)
        ]

    def _compare_with_initial(self, points: isl.Set, own: _Term, element: Element) -> None:
        subscripts = [subscript for subscript in element.subscripts if isinstance(subscript, Index)]
        found = self.tracker.value(self.statement, self._graph(points, own.point))
        source, elements = self.tracker.initial(element.array, self._graph(points, subscripts))
        if difference := self._difference(found, {source: elements}):
            raise self._refusal(difference, element.array, subscripts)

    def _compare(self, points: isl.Set, new: _Term, old: _Term) -> None:
        if isinstance(old.node, Element):
            new = new.part(self.tracker.arithmetic.unconverted(new.node))
        if self._is_gone(old.node):
            self._recompute(points, new, old)
        elif self._has_split(points, new, old):
            return
        elif old.data and isinstance(new.node, Element) and len(new.node.children) == 1 and _is_gathered(old):
            self.pending.append((points, new.part(new.node.children[0]), old.data))
            at = [new.at(x) if isinstance(x, Index) else index(GATHERED) for x in new.node.subscripts]
            self._compare_sources(points, (new, read_of(new.node), at), _reading(old))
        elif _is_leaf(new.node) and _is_leaf(old.node) and len(new.node.children) == len(old.node.children):
            self._compare_leaves(points, new, old)
        elif isinstance(old.node, Element):
            self._recompute(points, new, old)
        elif isinstance(new.node, IndexValue) and isinstance(old.node, IndexValue) and new.node.dtype == old.node.dtype:
            self._compare_indices(points, new.at(new.node.value), old.at(old.node.value))
        elif _without_children(new.node) is _without_children(old.node):
            self._compare_children(points, new, old)
        else:
            raise self._fault(f"does not compute what {old.statement.name} did")

    def _is_gone(self, node: Expression) -> bool:
        """Whether it reads an array that has been inlined. Its value is then no choice for the new term to make."""
        is_read = isinstance(node, Element) and node.guard == TRUE and node.array not in self.window.new.arrays
        return is_read and bool(self.tracker.rewrite.recomputed)

    def _compare_children(self, points: isl.Set, new: _Term, old: _Term) -> None:
        pairs = zip(new.node.children, old.node.children, strict=True)
        self.pending += [(points, new.part(mine), old.part(theirs)) for mine, theirs in pairs]

    def _has_split(self, points: isl.Set, new: _Term, old: _Term) -> bool:
        """Take the sides of a choice by index apart, unless both terms make it: that would multiply the cases."""
        mine, theirs = choice_by_index(new.node), choice_by_index(old.node)
        if mine:
            halves = self._split(points, new.at(mine.condition))
            is_shared = theirs is not None and new.at(mine.condition) == old.at(theirs.condition)
            if is_shared and all(half is not None for half in halves) and not any(_is_leaf(t.node) for t in (new, old)):
                return False
            pairs = [(new.part(mine.then), old), (new.part(mine.otherwise), old)]
        elif theirs:
            halves = self._split(points, old.at(theirs.condition))
            pairs = [(new, old.part(theirs.then)), (new, old.part(theirs.otherwise))]
        else:
            return False
        self.pending += [(half, *pair) for half, pair in zip(halves, pairs, strict=True) if half is not None]
        return True

    def _compare_leaves(self, points: isl.Set, new: _Term, old: _Term) -> None:
        """Two reads or constants. Subscripts from data are compared in pairs, and then stand for any number."""
        self._compare_children(points, new, old)
        if isinstance(new.node, Element) and isinstance(old.node, Element) and new.node.array == old.node.array:
            readers = old.statement.name, new.statement.name, old.point == new.point[: len(old.point)]
            if _subscripts(new) == _subscripts(old) and self.window.is_same_memory(old.node.array, *readers):
                return
        elif new.node is old.node:
            return
        self._compare_sources(points, _reading(new), _reading(old))

    def _compare_sources(self, points: isl.Set, new: _Reading, old: _Reading) -> None:
        expected = self._sources(self.window.old, points, *old)
        # An opaque subscript stands for any number, but only for one that was in bounds.
        defined = _domain(points, list(expected.values()))
        if not (difference := self._difference(self._sources(self.window.new, defined, *new), expected)):
            return
        recomputed = [pairs for source, pairs in expected.items() if source.name in self.tracker.rewrite.recomputed]
        if self._never(difference.pairs.subtract_domain(_domain(points, recomputed))) and old[1] is not None:
            wrong = difference.pairs.domain()
            self._recompute(wrong, new[0], old[0])
            self.pending.append((points.subtract(wrong), new[0], old[0]))
            return
        _, read, subscripts = old if old[1] else new
        if read is None:
            raise self._fault("has another constant")
        raise self._refusal(difference, read.array, subscripts)

    def _sources(self, state: State, points: isl.Set, term: _Term, read: Access | None, at: list[Index]) -> Sources:
        if read is None:
            return {Source("constant", term.node): self._graph(points, [])}
        return self.tracker.sources(state, term.statement.name, read, self._graph(points, [*term.point, *at]))

    def _recompute(self, points: isl.Set, new: _Term, old: _Term) -> None:
        """Go on with the expression that made the value of an old read."""
        state, (_, read, subscripts) = self.window.old, _reading(old)
        assert read is not None and read.element is not None
        seen = flow(state, old.statement.name, read, self.tracker.arithmetic.old_folds)
        cases: Sequence[tuple[str, isl.Set]] = [(name, points) for name in seen.writers]
        if len(cases) != 1 or not seen.initial.is_empty():
            reads = self._graph(points, [*old.point, *subscripts])
            cases = [(name, reads.apply_range(pairs).domain()) for name, pairs in seen.writers.items()]
            cases = [(name, part) for name, part in cases if not self._never(part)]
            if not self._never(reads.apply_range(seen.initial)):
                raise self._fault(f"computes what {old.statement.name} read from {read.array}")
        for name, part in cases:
            writer = state.statements[name]
            is_exact = touch_in(state, name, writer.accesses[-1]).exact
            if name not in self.tracker.rewrite.recomputed or not isinstance(writer.body, Assign) or not is_exact:
                raise self._fault(f"computes what {old.statement.name} read from {read.array}")
            if read.element.children:
                if old.data or len(cases) > 1 or (point := gathered_point(writer, read.element)) is None:
                    raise self._fault(f"computes what {old.statement.name} gathered from {read.array}")
                data = old.part(read.element.children[0])
                self.pending.append((part, new, _Term(writer, tuple(map(old.at, point)), writer.body.value, data)))
                continue
            own = touch_in(state, old.statement.name, read).relation
            pairs = own.domain_map().reverse().flatten_range().reset_tuple_id(OUT).apply_range(seen.writers[name])
            point = writer_point(old.statement, read.element, writer, pairs)
            self.pending.append((part, new, _Term(writer, tuple(map(old.at, point)), writer.body.value, old.data)))

    def _compare_indices(self, points: isl.Set, new: Index, old: Index) -> None:
        if new != old and self._split(points, equal(new, old))[1] is not None:
            raise self._fault(f"has {new} in place of {old}")

    def _split(self, points: isl.Set, condition: Index) -> tuple[isl.Set | None, isl.Set | None]:
        """The instances that meet a condition, and those that do not. None stands for no instance at all."""
        if condition.is_constant:
            return (points, None) if condition.constant else (None, points)
        self.instances[id(points)] = points
        return self.halves(id(points), condition)

    def _halves(self, key: int, condition: Index) -> tuple[isl.Set | None, isl.Set | None]:
        points, holds = self.instances[key], to_set(as_affine(condition), self.statement.name, self.statement.iterators)
        if self._never(rest := points.subtract(holds)):
            return points, None
        return (None, points) if self._never(part := points.intersect(holds)) else (part, rest)

    def _graph(self, points: isl.Set, values: Sequence[Index]) -> isl.Map:
        relation = self.tracker.relation(tuple(map(as_affine, values)), self.statement.name, self.statement.iterators)
        return relation.intersect_domain(points)

    def _never(self, points: _Points) -> bool:
        return points.is_empty() or self.window.new.sizes.given(points).is_empty()

    def _difference(self, found: Sources, expected: Sources) -> Mismatch | None:
        """The mismatch that tells most, if there is any."""
        mismatches = []
        for verb, some, others in ("miss", expected, found), ("see", found, expected):
            for source, pairs in some.items():
                if not self._never(pairs := pairs.subtract(others[source]) if source in others else pairs):
                    mismatches.append(Mismatch(verb, source, pairs))
        overwritten = (one for one in mismatches if one.verb == "see" and one.source.kind == "written")
        return next(overwritten, mismatches[0] if mismatches else None)

    def _fault(self, what: str) -> InternalError:
        return InternalError(f"the rewritten statement {self.statement.name} {what}")

    def _refusal(self, mismatch: Mismatch, array: str, subscripts: Sequence[Index]) -> IllegalSchedule:
        return refusal(self.tracker, self.statement, self.origin, mismatch, array, subscripts)


# A term, with its read and the subscripts of that. A constant has no read.
_Reading = tuple[_Term, Access | None, list[Index]]


def _reading(term: _Term) -> _Reading:
    return (term, read_of(term.node), _subscripts(term)) if isinstance(term.node, Element) else (term, None, [])


def _is_opaque(state: State, element: Element) -> bool:
    return bool(opaque_axes(state, read_of(element)))


def _is_gathered(term: _Term) -> bool:
    return isinstance(term.node, Element) and not term.node.children and index(GATHERED) in _subscripts(term)


def _is_leaf(node: Expression) -> bool:
    return isinstance(node, Element | Constant)


def _subscripts(term: _Term) -> list[Index]:
    assert isinstance(term.node, Element)
    from_data = (index(f"@data{n}") for n in range(len(term.node.subscripts)))
    return [term.at(at) if isinstance(at, Index) else next(from_data) for at in term.node.subscripts]


def _without_children(node: Expression) -> Expression:
    return node.rebuilt(lambda _: _CHILD, lambda value: value)


def _domain(points: isl.Set, relations: list[isl.Map]) -> isl.Set:
    found = isl.Set.empty(points.get_space())
    for relation in relations:
        found = found.union(relation.domain())
    return found
