"""Move arrays on chip: the copies that a `Stage` mark asks for, and temporaries that a thread keeps to itself."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import islpy as isl

from polysched.analysis.dependences import edges
from polysched.analysis.liveness import flows_of, private_loops, users
from polysched.analysis.progressions import Lane
from polysched.analysis.witness import refusal
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.items import spelt_alike, works_using
from polysched.lower.gpu.memory import footprints, wavefront_copies
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.memory.copies import copy
from polysched.lower.gpu.memory.footprints import ArrayReference, BufferScope, PromotedBuffer, ReferenceGroup
from polysched.lower.gpu.memory.fragments import with_fragments
from polysched.lower.gpu.memory.patches import in_patches
from polysched.lower.gpu.memory.registers import MOST_CONTRACTED, RegisterPromoter
from polysched.lower.gpu.memory.rings import EarlyLoad
from polysched.lower.gpu.memory.windows import windowed
from polysched.lower.gpu.memory.zero_fill import filled_with_zeros, without_edge_guards
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, Items, box, with_works, works
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.marks import Stage
from polysched.model.tree import SPANNED, VIRTUAL, Loop, Mark, labels_under
from polysched.polyhedra.sets import union


class Promoter:
    """Makes the buffers of one kernel. Registers are tried as a stencil's patch, lane by lane, and last as a box."""

    def __init__(self, mapping: ThreadMapping) -> None:
        self.mapping, self.state = mapping, mapping.state
        self.allocator = Allocator(self.state)
        self.registers = RegisterPromoter(mapping, self.allocator)
        self.staged: set[str] = set()
        self.early: list[EarlyLoad] = []

    def stage(self, items: Items, mark: Mark, label: Stage) -> Items:
        """The items under `mark` on copies of an array, between the work that fills them and the work that drains."""
        state, array = self.state, self.state.arrays[label.array]
        places = state.places_under(mark)
        outer = places[0].loops_above(mark)
        _check_nesting(mark, label)
        inside = array.role == "temporary" and all(place.is_under(mark) for place in users(state, array.name))
        is_local = inside and len(private_loops(state, array.name)) >= len(outer)
        is_restaged = array.name in self.staged
        self.staged.add(array.name)
        if label.scope == "register":
            items = spelt_alike(items, array)
            if is_local and not is_restaged:
                held = self.registers.contracted(items, array, state.device.registers_per_thread)
            else:
                held = in_patches(items, array, self.mapping, self.allocator)
                held = held or self.registers.staged(items, mark, array)
            if held:
                return held

        if VIRTUAL not in SPANNED[label.scope]:
            items = self._with_virtual_lanes(items, array, outer)
        may_fill = label.scope == "register" and array.storage not in state.writes
        unguarded = without_edge_guards(items, array, state.sizes) if may_fill else None
        items = unguarded or items
        scope = BufferScope(self.mapping, items, outer, label.scope)
        uses = footprints.uses_of(items, array, scope.spanned)
        if not uses:
            return items
        if any(use.access.element is None for use in uses):
            raise IllegalSchedule(f"cannot stage {array.name}, which opaque C reaches by a pointer", array=array.name)
        if array.overlap is not None and array.storage in state.writes:
            raise IllegalSchedule(f"cannot stage {array.name}, which overlaps another argument", array=array.name)
        if found := self.mapping.crossing(edges(state, places, array.storage), scope.outer, scope.private):
            why = f"has another copy of {array.name}, since {label.scope} storage is not shared between the two"
            raise refusal([state], found[0].dependence, found[1], "breaks", why)

        buffers = {}
        in_wavefronts = wavefront_copies.serves_wavefronts(scope)
        for group in (wavefront_copies.groups if in_wavefronts else footprints.grouped)(uses, state.sizes):
            if group.spans is None:
                raise IllegalSchedule(
                    f"needs a part of {array.name} of constant size for {label.scope} storage",
                    detail="What is touched there grows with the sizes. Tile the loops, and stage at a tile loop.",
                    array=array.name,
                )
            # What feeds a product keeps its rows aligned for vectors, even if one ragged tile is all there is.
            feeds_product = is_local and label.scope == "shared" and bool(self.allocator.panels)
            grain = max(VECTOR_BYTES // array.dtype.itemsize, 1) if feeds_product else 1
            buffers[group] = self._buffer(group, array, scope, label.scope, grain)
        if is_local:
            names = [buffer.array.name for buffer in buffers.values() if label.scope == "shared"]
            return with_fragments(footprints.on_buffers(items, buffers), names, self.mapping, self.allocator)

        before, after = list[Item](), list[Item]()
        for group, buffer in buffers.items():
            if in_wavefronts:
                before += wavefront_copies.loads(scope, items, array, group, buffer)
                after += wavefront_copies.stores(scope, group, buffer)
                continue
            if not (needed := _read_first(items, group.uses)).is_empty():
                whole = array.name not in state.written
                before += copy(scope, buffer, needed, stores=False, whole_box=whole)
            if group.writes:
                written = union(use.footprint for use in group.uses if use.access.writes)
                after += copy(scope, buffer, written, stores=True, whole_box=False)
        return (*(filled_with_zeros(before) if unguarded else before), *footprints.on_buffers(items, buffers), *after)

    def contract(self, items: Items, array: Array) -> Items:
        """`items` with a temporary in registers, if each thread reads only what it wrote, and needs few at a time."""
        places = users(self.state, array.name)
        if array.name in self.staged or any(place not in self.mapping.values for place in places):
            return items
        if not works_using(items, array.name):  # It went to registers with another value of its row.
            return items
        items = spelt_alike(items, array)
        if held := self.registers.contracted(items, array, MOST_CONTRACTED, is_whole_kernel=True):
            return held
        outer = private_loops(self.state, array.name)
        if len(outer) < len(self.mapping.region.host):
            return items
        if self.mapping.thread_variables and (held := windowed(items, array, self.mapping, self.allocator, self.early)):
            return held
        scope = BufferScope(self.mapping, items, outer, "register")
        if self.mapping.crossing(flows_of(self.state, array.name), outer, scope.private):
            return items
        items = self._with_virtual_lanes(items, array, outer)
        uses = footprints.uses_of(items, array, scope.spanned)
        if not uses or any(use.access.element is None for use in uses):
            return items
        group = footprints.boxed(uses, self.state.sizes)
        words = group.size * prod(scope.copies(uses).values()) * array.dtype.itemsize / 4
        if group.size > MOST_CONTRACTED or words > self.state.device.registers_per_thread:
            return items
        return footprints.on_buffers(items, {group: self._buffer(group, array, scope, "")})

    def _buffer(
        self, group: ReferenceGroup, array: Array, scope: BufferScope, purpose: str, grain: int = 1
    ) -> PromotedBuffer:
        """A dense buffer, laid out in the array's own order. Its rows have room for a multiple of `grain` elements."""
        assert group.spans is not None
        copies, view = scope.copies(group.uses), group.uses[0].view
        extents = [*copies.values(), *(span.extent.constant for span in group.spans)]
        order = [*range(len(copies)), *(len(copies) + position for position in view.array.memory_order)]
        for fastest in order[-1:]:
            extents[fastest] += -extents[fastest] % grain
        buffer = self.allocator.dense(array.name, purpose, array.dtype, extents, scope.name, order)
        return PromotedBuffer(buffer, tuple(copies), group.spans, view)

    def _with_virtual_lanes(self, items: Items, array: Array, outer: Sequence[Loop]) -> Items:
        """`items` where each use of `array` has all virtual and `outer` lanes. One that it lacked stays at 0."""
        vectors = {loop.name for loop in outer if loop.vector}
        around = (lane.variable for work, _ in works(items) for lane in work.lanes if lane.loop in vectors)
        new, names = {}, dict.fromkeys([*self.mapping.virtual, *around])
        for work in works_using(items, array.name):
            missing = [name for name in names if name not in (lane.variable for lane in work.lanes)]
            if missing:
                lanes = (*(Lane(name, 1) for name in missing), *work.lanes)
                new[work] = [replace(work, where=work.where.intersect(box((name, 1) for name in missing)), lanes=lanes)]
        return with_works(items, new)


def _check_nesting(mark: Mark, label: Stage) -> None:
    """Raise if the array is staged in a wider scope inside, since threads cannot read one another's copies."""
    for inner in labels_under([mark.child], Stage):
        if inner.array == label.array and len(SPANNED[inner.scope]) > len(SPANNED[label.scope]):
            reason = f"cannot fill {inner.scope} storage for {label.array} from {label.scope} storage around it"
            raise IllegalSchedule(reason, detail="Stage in the wider scope further out.", array=label.array)


def _read_first(items: Items, uses: Sequence[ArrayReference]) -> isl.Set:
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
