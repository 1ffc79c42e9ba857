"""Footprints, and the on-chip buffers that hold them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.progressions import Lane
from polysched.analysis.spans import Span, constant_span, steps_from, without
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.items import accesses
from polysched.lower.gpu.memory.collapsed_axes import CollapsedView, view_for
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, Work, over, with_works, works
from polysched.model.arrays import Array, Scope
from polysched.model.expressions import Element, Expression
from polysched.model.index import ZERO, Index, index
from polysched.model.sizes import Sizes
from polysched.model.statements import Access, Assign, Statement, with_elements
from polysched.model.tree import SPANNED, VIRTUAL, Loop
from polysched.polyhedra.sets import SET, axis, constant_bounds, union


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

    def transfer(self, subscripts: Sequence[Index], guard: Index, stores: bool) -> Assign:
        """The copy of one element of the view into the buffer, or if it `stores`, back out."""
        outside = self.view.original_element(subscripts, guard)
        return Assign(outside, self.element(outside)) if stores else Assign(self.element(outside), outside)


def uses_of(items: Iterable[Item], array: Array, spanned: Sequence[str]) -> list[ArrayReference]:
    """Every access to `array`, with what it touches for all values of the `spanned` variables."""
    made = [(work, access) for work, _ in works(items) for access in accesses(work) if access.array == array.name]
    view, found = view_for(array, [access.element for _, access in made]), []
    for work, access in made:
        # A statement of no dimension, whose variables are parameters.
        statement = Statement("W", (), over(work.where, "W", ()), work.bodies[0])
        touched = touch(statement, replace(access, element=access.element and view.element(access.element)), view.array)
        footprint = without(touched.relation.range(), spanned).coalesce()
        found.append(ArrayReference(work, access, footprint, touched.exact, view))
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
    """`span` from the least of `values`. If they come in whole vectors, isl's bound may be most of one too low."""
    if span.first.is_constant or not any(piece.dim(isl.dim_type.div) for piece in values.get_basic_sets()):
        return span
    slack = max(constant_bounds(steps_from(values, span.first))[0] or 0, 0) // span.stride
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


def on_buffers(items: Iterable[Item], buffers: Mapping[ReferenceGroup, PromotedBuffer]) -> tuple[Item, ...]:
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

        return replace(work, bodies=(with_elements(work.bodies[0], change),))

    return with_works(items, {work: [moved(work)] for work in homes})


def _identity(element: Element) -> tuple[str, object, Index]:
    """What decides an element's footprint. A subscript that is data may itself have been redirected meanwhile."""
    return element.array, tuple(s if isinstance(s, Index) else None for s in element.subscripts), element.guard


class BufferScope:
    """One iteration of the `outer` loops, as one copy of a buffer sees it.

    The copy's footprint covers every value of the `spanned` variables. Each value of the `private` ones has its own.
    `sharing` has the thread variables that one copy serves, with their extents.
    """

    def __init__(self, mapping: ThreadMapping, items: Sequence[Item], outer: Sequence[Loop], name: Scope) -> None:
        self.mapping, self.outer, self.name = mapping, outer, name
        pieces = list(works(items))
        fixed = mapping.serial_variables(outer)
        inner = [loop.variable for _, loops in pieces for loop in loops if loop.variable not in fixed]
        self.lanes: dict[str, Lane] = {}
        for lane in sorted((lane for work, _ in pieces for lane in work.lanes), key=lambda lane: lane.extent):
            self.lanes[lane.variable] = lane
        vectors = [lane.variable for lane in self.lanes.values() if lane.loop in {a.name for a in outer if a.vector}]
        separate = [] if VIRTUAL in SPANNED[name] else [*mapping.virtual, *vectors]
        self.own_lanes = [variable for variable in separate if variable in self.lanes]
        self.sharing = [dim for axis in mapping.thread_axes if axis.name in SPANNED[name] for dim in axis.dims]
        shared_by = [variable for variable, _ in self.sharing]
        own_threads = [variable for variable in mapping.thread_variables if variable not in shared_by]
        self.private = [*mapping.block_variables, *own_threads, *self.own_lanes]
        self.spanned = list(dict.fromkeys([*inner, *shared_by, *(v for v in self.lanes if v not in self.own_lanes)]))

    def copies(self, uses: Sequence[ArrayReference]) -> dict[str, int]:
        """The private variables that the hardware does not tell apart by itself, with their extents."""
        found: dict[str, int] = {}
        between_warps = [along for along in self.mapping.thread_axes if along.name not in SPANNED["warp"]]
        for along in between_warps if self.name == "warp" else ():
            if not along.extent.is_constant:
                raise IllegalSchedule(f"needs a constant extent along {along.name} for warp storage")
            found |= {variable: extent.constant for variable, extent in along.dims}
        for variable in self.own_lanes:
            found[variable] = max(lane.extent for use in uses for lane in use.work.lanes if lane.variable == variable)
        return found
