"""Footprints, and the on-chip buffers that hold them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.spans import Span, axis, constant_span, without
from polysched.lower.gpu.memory.collapsed_axes import CollapsedView, view_for
from polysched.lower.lowered import Item, Work, over, with_works, works
from polysched.model.affine import to_function
from polysched.model.arrays import Array, Scope, dense_strides
from polysched.model.expressions import Element, Expression
from polysched.model.index import ZERO, Index, index
from polysched.model.sizes import Sizes
from polysched.model.statements import Access, Body, Statement
from polysched.polyhedra.sets import SET, constant_bounds, union


@dataclass(frozen=True, eq=False)
class ArrayReference:
    """An access by a piece of work. `footprint` holds what one copy of the buffer must have for it, in `view`."""

    work: Work
    access: Access
    footprint: isl.Set
    exact: bool
    view: CollapsedView


@dataclass(frozen=True, eq=False)
class ReferenceGroup:
    """Uses of one array that share a buffer. `spans` box their footprints, or are None if no constant box does."""

    uses: tuple[ArrayReference, ...]
    footprint: isl.Set
    spans: tuple[Span, ...] | None

    @property
    def size(self) -> float:
        return float("inf") if self.spans is None else prod(span.extent.constant for span in self.spans)

    @property
    def writes(self) -> bool:
        return any(use.access.writes for use in self.uses)


@dataclass(frozen=True)
class PromotedBuffer:
    """`array` holds a box of `view`: its axes are `copies`, one for each value of a variable, then the box's."""

    array: Array
    copies: tuple[str, ...]
    spans: tuple[Span, ...]
    view: CollapsedView

    def element(self, original: Element) -> Element:
        subscripts = (
            span.position(subscript) if isinstance(subscript, Index) else subscript
            for subscript, span in zip(self.view.element(original).subscripts, self.spans, strict=True)
        )
        return Element(original.dtype, self.array.name, (*map(index, self.copies), *subscripts), original.guard)


def as_statement(body: Body, where: isl.Set) -> Statement:
    """A statement of no dimension, whose variables are parameters."""
    return Statement("W", (), over(where, "W", ()), body)


def uses_of(items: Iterable[Item], array: Array, spanned: Sequence[str]) -> list[ArrayReference]:
    """Every access to `array`, with what it touches for all values of the `spanned` variables."""
    statements = [(work, as_statement(work.bodies[0], work.where)) for work, _ in works(items)]
    made = [(work, s, access) for work, s in statements for access in s.accesses if access.array == array.name]
    view, found = view_for(array, [access.element for *_, access in made]), []
    for work, statement, access in made:
        touched = touch(statement, replace(access, element=access.element and view.element(access.element)), view.array)
        found.append(
            ArrayReference(work, access, without(touched.relation.range(), spanned).coalesce(), touched.exact, view)
        )
    return found


def boxed(uses: Sequence[ArrayReference], sizes: Sizes) -> ReferenceGroup:
    footprint = union(use.footprint for use in uses)
    seen = [use.view.element(use.access.element) for use in uses if use.access.element]
    spans = []
    for position in range(footprint.dim(SET)):
        values = axis(footprint, position)
        span = constant_span(values) or constant_span(sizes.given(values))
        by_data = any(isinstance(element.subscripts[position], Expression) for element in seen)
        if span is None or (by_data and (span.first, span.stride) != (ZERO, 1)):
            return ReferenceGroup(tuple(uses), footprint, None)
        spans.append(span if by_data else _tightened(span, values))
    return ReferenceGroup(tuple(uses), footprint, tuple(spans))


def _tightened(span: Span, values: isl.Set) -> Span:
    """Where the values come in whole vectors, isl's bound on them may lie most of a vector too low."""
    if span.first.is_constant or not any(piece.dim(isl.dim_type.div) for piece in values.get_basic_sets()):
        return span
    offsets = values.apply(isl.Map.from_pw_aff(to_function(index("@") - span.first, None, ["@"])))
    slack = max(constant_bounds(offsets)[0] or 0, 0) // span.stride
    return Span(span.first + slack * span.stride, span.stride, span.extent - slack)


def grouped(uses: Sequence[ArrayReference], sizes: Sizes) -> list[ReferenceGroup]:
    """Uses share a buffer if they must, since one writes what the other touches, or if that takes no more room."""
    alike: dict[str, list[ArrayReference]] = {}
    for use in uses:
        alike.setdefault(str(use.footprint), []).append(use)
    groups = [boxed(same, sizes) for same in alike.values()]
    if len(groups) > 2 and (whole := boxed(uses, sizes)).size <= sum(group.size for group in groups):
        return [whole]
    while True:
        for a, b in combinations(groups, 2):
            both = boxed(a.uses + b.uses, sizes)
            if both.size <= a.size + b.size or ((a.writes or b.writes) and not a.footprint.is_disjoint(b.footprint)):
                groups = [both if group is a else group for group in groups if group is not b]
                break
        else:
            return groups


def buffer_for(
    group: ReferenceGroup, array: Array, name: str, scope: Scope, copies: Mapping[str, int]
) -> PromotedBuffer:
    """A dense buffer, laid out in the array's own order."""
    assert group.spans is not None
    shape = (*map(index, copies.values()), *(span.extent for span in group.spans))
    view = group.uses[0].view
    order = [*range(len(copies)), *(len(copies) + position for position in view.array.memory_order)]
    held = Array(name, array.dtype, shape, dense_strides(shape, order), "temporary", scope=scope)
    return PromotedBuffer(held, tuple(copies), group.spans, view)


def redirected(items: Iterable[Item], buffers: Mapping[ReferenceGroup, PromotedBuffer]) -> tuple[Item, ...]:
    """`items` with each use of each group going to its buffer."""
    homes: dict[Work, dict[tuple[str, object, Index], PromotedBuffer]] = {}
    for group, buffer in buffers.items():
        for use in group.uses:
            assert use.access.element is not None
            homes.setdefault(use.work, {})[_identity(use.access.element)] = buffer

    def moved(work: Work) -> Work:
        def change(element: Element) -> Element:
            buffer = homes[work].get(_identity(element))
            return buffer.element(element) if buffer else element

        return replace(work, bodies=(as_statement(work.bodies[0], work.where).with_elements(change).body,))

    return with_works(items, {work: [moved(work)] for work in homes})


def _identity(element: Element) -> tuple[str, object, Index]:
    """What decides an element's footprint. A subscript that is data may itself have been redirected meanwhile."""
    return element.array, tuple(s if isinstance(s, Index) else None for s in element.subscripts), element.guard
