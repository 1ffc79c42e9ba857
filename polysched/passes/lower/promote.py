"""Move arrays on chip: the copies that a `Stage` mark asks for, and temporaries that a thread keeps to itself."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import islpy as isl

from polysched.errors import IllegalSchedule
from polysched.model.affine import from_set, to_set, to_sizes
from polysched.model.arrays import Array, Scope
from polysched.model.dependences import edges
from polysched.model.expressions import Element
from polysched.model.index import all_of, at_least, index, less
from polysched.model.lowered import Item, Lane, Repeat, Work, box, works
from polysched.model.marks import Stage
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign
from polysched.model.tree import SPANNED, VIRTUAL, Loop, Mark
from polysched.passes.lower.buffers import (
    Buffer,
    Group,
    Use,
    boxed,
    buffer_for,
    grouped,
    redirected,
    uses_of,
)
from polysched.passes.lower.layout import Layout
from polysched.passes.privatize import private_loops, users
from polysched.passes.witness import refusal
from polysched.polyhedra.names import fresh
from polysched.polyhedra.sets import union

Items = tuple[Item, ...]

# A temporary moves to registers unasked only if it is small enough to stay there.
SMALL = 64
# A copy of more rounds than this stays a loop.
UNROLLED_ROUNDS = 16


class Promoter:
    """Makes the `buffers` of one kernel."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.state = layout, layout.state
        self.buffers: dict[str, Array] = {}
        self.staged: dict[str, str] = {}

    def stage(self, items: Items, mark: Mark, label: Stage) -> Items:
        """The items under `mark` on copies of an array, between the work that fills them and the work that drains."""
        state, array = self.state, self.state.arrays[label.array]
        places = state.places_under(mark)
        scope = _Scope(self.layout, items, places[0].loops_above(mark), label.scope)
        uses = uses_of(items, array, scope.spanned)
        if not uses:
            return items
        if any(use.access.element is None for use in uses):
            raise IllegalSchedule(f"cannot stage {array.name}, which opaque C reaches by a pointer", array=array.name)
        if array.overlap is not None and array.storage in state.writes:
            raise IllegalSchedule(f"cannot stage {array.name}, which overlaps another argument", array=array.name)
        if found := self.layout.crossing(edges(state, places, array.storage), scope.outer, scope.private):
            why = f"has another copy of {array.name}, since {label.scope} storage is not shared between the two"
            raise refusal([state], found[0].dependence, found[1], "breaks", why)
        buffers = {}
        for group in grouped(uses, state.sizes):
            if group.spans is None:
                raise IllegalSchedule(
                    f"needs a part of {array.name} of constant size for {label.scope} storage",
                    detail="What is touched there grows with the sizes. Tile the loops, and stage at a tile loop.",
                    array=array.name,
                )
            buffers[group] = self._buffer(group, array, scope)
        stays = array.role == "temporary" and all(place.is_under(mark) for place in users(state, array.name))
        if stays and len(private_loops(state, array.name)) >= len(scope.outer):
            return redirected(items, buffers)
        before, after = [], []
        for group, buffer in buffers.items():
            if not (needed := _read_first(items, group.uses)).is_empty():
                whole = array.name not in state.written
                before.append(scope.copy(array, buffer, needed, stores=False, whole_box=whole))
            if group.writes:
                written = union(use.footprint for use in group.uses if use.access.writes)
                after.append(scope.copy(array, buffer, written, stores=True, whole_box=False))
        return (*before, *redirected(items, buffers), *after)

    def contract(self, items: Items, array: Array) -> Items:
        """`items` with a temporary in registers, if each thread reads only what it wrote, and needs few at a time."""
        places, outer = users(self.state, array.name), private_loops(self.state, array.name)
        if array.name in self.staged.values() or any(place not in self.layout.values for place in places):
            return items
        if len(outer) < len(self.layout.region.host):
            return items
        scope = _Scope(self.layout, items, outer, "register")
        flows = [edge for edge in edges(self.state, places, array.name) if edge.dependence.kind == "flow"]
        if self.layout.crossing(flows, outer, scope.private):
            return items
        uses = uses_of(items, array, scope.spanned)
        if not uses or any(use.access.element is None for use in uses):
            return items
        group = boxed(uses, self.state.sizes)
        if group.size > SMALL:
            return items
        return redirected(items, {group: self._buffer(group, array, scope, name=f"{array.name}.")})

    def _buffer(self, group: Group, array: Array, scope: _Scope, name: str = "") -> Buffer:
        name = fresh(name or f"{array.name}.{scope.name}", {*self.state.arrays, *self.buffers})
        buffer = buffer_for(group, array, name, scope.name, scope.copies(group.uses))
        self.buffers[name], self.staged[name] = buffer.array, array.name
        return buffer


class _Scope:
    """One iteration of the `outer` loops, as one copy of a buffer sees it.

    The copy's footprint covers every value of the `spanned` variables. Each value of the `private` ones has its own.
    """

    def __init__(self, layout: Layout, items: Items, outer: Sequence[Loop], name: Scope) -> None:
        self.layout, self.outer, self.name = layout, outer, name
        pieces = list(works(items))
        fixed = {variable for loop in outer for variable in layout.serial.get(loop, ())}
        inner = [loop.variable for _, loops in pieces for loop in loops if loop.variable not in fixed]
        self.lanes: dict[str, Lane] = {}
        for lane in sorted((lane for work, _ in pieces for lane in work.lanes), key=lambda lane: lane.extent):
            self.lanes[lane.variable] = lane
        vectors = [lane.variable for lane in self.lanes.values() if lane.loop in {a.name for a in outer if a.vector}]
        self.own_lanes = [] if VIRTUAL in SPANNED[name] else [v for v in (*layout.virtual, *vectors) if v in self.lanes]
        self.sharing = [a for a in layout.thread_axes if a.name in SPANNED[name]]
        shared_by = [variable for axis in self.sharing for variable in axis.variables]
        own_threads = [variable for variable in layout.thread_variables if variable not in shared_by]
        self.private = [*layout.block_variables, *own_threads, *self.own_lanes]
        self.spanned = list(dict.fromkeys([*inner, *shared_by, *(v for v in self.lanes if v not in self.own_lanes)]))

    def copies(self, uses: Sequence[Use]) -> dict[str, int]:
        """The private variables that the hardware does not tell apart by itself, with their extents."""
        found: dict[str, int] = {}
        for axis in self.layout.thread_axes if self.name == "warp" else ():
            if axis not in self.sharing and not axis.extent.is_constant:
                raise IllegalSchedule(f"needs a constant extent along {axis.name} for warp storage")
            found |= {variable: extent.constant for variable, extent in axis.digits if axis not in self.sharing}
        for variable in self.own_lanes:
            found[variable] = max(lane.extent for use in uses for lane in use.work.lanes if lane.variable == variable)
        return found

    def copy(self, array: Array, buffer: Buffer, elements: isl.Set, *, stores: bool, whole_box: bool) -> Item:
        """Work that moves `elements`, or all of the box that lies in the array, between the array and the buffer.

        Consecutive threads take consecutive elements, in as many rounds as the box needs.
        """
        digits = [digit for axis in self.sharing for digit in axis.digits]
        threads = [(variable, extent.constant if extent.is_constant else 1) for variable, extent in digits]
        size = prod(span.extent.constant for span in buffer.spans)
        rounds = -(-size // prod(extent for _, extent in threads))
        counters = [(self.layout.variable("round"), rounds), *threads]
        number, ranges = index(0), Ranges()
        for variable, extent in counters:
            number, ranges = number * extent + index(variable), ranges.between(variable, 0, extent - 1)
        where = elements.params().intersect(box(counters)).intersect(to_sizes(less(number, size)))

        subscripts = [index(0)] * len(array.shape)
        for position in reversed(order := array.memory_order):
            span = buffer.spans[position]
            digit = ranges.simplify(number if position == order[0] else number % span.extent)
            subscripts[position] = span.first + digit * span.stride
            number = ranges.simplify(number // span.extent)

        names = [f"@{position}" for position in range(len(array.shape))]
        points = list(zip(map(index, names), buffer.spans, array.shape, strict=True))
        in_box = all_of(
            *(at_least(e, s.first) for e, s, _ in points), *(less(s.position(e), s.extent) for e, s, _ in points)
        )
        if whole_box:
            wanted = to_set(
                all_of(*(at_least(e, 0) for e, _, _ in points), *(less(e, n) for e, _, n in points)), None, names
            )
        else:
            wanted = elements
        known = to_set(in_box, None, names).intersect_params(self.layout.state.sizes.given(elements).params())
        guard = from_set(wanted, names, known).substitute(dict(zip(names, subscripts, strict=True)))

        outside = Element(array.dtype, array.name, tuple(subscripts), guard)
        inside = buffer.element(outside)
        lanes = tuple(self.lanes[variable] for variable in self.own_lanes)
        work = Work((Assign(outside, inside) if stores else Assign(inside, outside),), where, lanes)
        return Repeat(counters[0][0], (work,), unroll=rounds <= UNROLLED_ROUNDS)


def _read_first(items: Items, uses: Sequence[Use]) -> isl.Set:
    """The elements whose old value may be needed: all that are read, or may be written, before a certain write."""
    needed = written = isl.Set.empty(uses[0].footprint.get_space())
    for item in items:
        inside = {work for work, _ in works([item])}
        here = [use for use in uses if use.work in inside]
        for use in here:
            if not use.access.writes or not use.exact:
                needed = needed.union(use.footprint.subtract(written))
        written = union([written, *(use.footprint for use in here if use.access.writes and use.exact)])
    return needed.coalesce()
