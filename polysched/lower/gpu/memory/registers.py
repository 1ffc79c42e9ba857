"""Keep an array in registers where every use of it names the same element for a thread and a lane.

Such a buffer is indexed by the lanes themselves. It needs no footprint, so it serves subscripts that isl cannot hold,
and its copies are as wide as the work that it serves.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from math import prod

import islpy as isl

from polysched.analysis.dependences import edges
from polysched.analysis.liveness import users
from polysched.analysis.progressions import Lane
from polysched.analysis.spans import without
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Items, Work, box, with_works, works
from polysched.model.arrays import Array
from polysched.model.expressions import Element, Expression, rewrite, substitute
from polysched.model.index import TRUE, ZERO, Index
from polysched.model.statements import Assign, accesses_of, mapped
from polysched.model.tree import Mark
from polysched.polyhedra.sets import union


@dataclass(frozen=True)
class _Slot:
    """An element in terms of the kernel's variables, the lanes that it moves with, and the work that uses it."""

    element: Element
    variables: frozenset[str]
    lanes: tuple[Lane, ...]
    users: list[Work]
    writers: list[Work]

    @property
    def size(self) -> int:
        return prod(lane.extent for lane in self.lanes)


class RegisterPromoter:
    def __init__(self, mapping: ThreadMapping, allocator: Allocator) -> None:
        self.mapping, self.allocator, self.state = mapping, allocator, mapping.state

    def contracted(self, items: Items, array: Array, most: int) -> Items | None:
        """`items` with a temporary in at most `most` registers, if no value passes between threads or launches."""
        slots = _slots(items, array, by_guard=False)
        if slots is None or len(slots) != 1 or slots[0].size > most:
            return None
        (slot,) = slots
        around = next(loops for work, loops in works(items) if work is slot.users[0])
        depth = max((n + 1 for n, loop in enumerate(around) if loop.variable in slot.variables), default=0)
        if any(loops[:depth] != around[:depth] for work, loops in works(items) if work in slot.users):
            return None
        copies = self._replicas(slot)
        apart = [*self.mapping.host, *(loop.variable for loop in around[:depth]), *self._private(slot, copies)]
        flows = (e for e in edges(self.state, users(self.state, array.name), array.name) if e.dependence.kind == "flow")
        if self.mapping.crossing(flows, (), apart):
            return None
        return self._redirected(items, {slot.element: self._register(slot, "", copies)}, slot.writers, copies)

    def staged(self, items: Items, mark: Mark, array: Array) -> Items | None:
        """`items` on registers, between the work that loads them and the work that stores them.

        Registers cannot be indexed by data, so such a read of an array that is only read still goes to memory.
        """
        inner = [loop.variable for _, loops in works(items) for loop in loops]
        writes = any(
            a.writes and a.array == array.name for work, _ in works(items) for a in accesses_of(work.bodies[0])
        )
        slots = _slots(items, array, by_guard=True, gathers=not writes)
        if not slots or array.overlap or any(not slot.variables.isdisjoint(inner) for slot in slots):
            return None
        # Neighbours in a stencil share their loads only in a box.
        shapes = {tuple(s - s.constant for s in slot.element.subscripts if isinstance(s, Index)) for slot in slots}
        if len(shapes) < len(slots) or (writes and (len(slots) > 1 or slots[0].element.guard != TRUE)):
            return None
        if writes:
            return self._updated(items, mark, slots[0], inner)
        registers = {slot.element: self._register(slot, "register") for slot in slots}
        loads = (_copy(registers[slot.element], slot.element, slot, slot.users, inner) for slot in slots)
        return (*loads, *self._redirected(items, registers))

    def _updated(self, items: Items, mark: Mark, slot: _Slot, inner: Sequence[str]) -> Items | None:
        """The old value is not loaded if the first work replaces it for all."""
        first, copies, array = slot.users[0], self._replicas(slot), slot.element.array
        replaced = (
            (first in items or len(slot.users) == 1)
            and not any(access.array == array and not access.writes for access in accesses_of(first.bodies[0]))
            and _needing(slot, slot.users, inner).is_subset(without(_needing(slot, [first], inner), sorted(copies)))
        )
        copies, places = copies if replaced else frozenset(), self.state.places_under(mark)
        links = edges(self.state, places, array)
        if self.mapping.crossing(links, places[0].loops_above(mark), self._private(slot, copies)):
            return None
        register = self._register(slot, "register", copies)
        load = [] if replaced else [_copy(register, slot.element, slot, slot.users, inner)]
        store = _copy(slot.element, register, slot, slot.writers, inner)
        return (*load, *self._redirected(items, {slot.element: register}, slot.writers, copies), store)

    def _register(self, slot: _Slot, purpose: str, copies: frozenset[str] = frozenset()) -> Element:
        register = self.allocator.by_lanes(f"{slot.element.array}.{purpose}", slot.element.dtype, slot.lanes)
        self.allocator.replicated[register.array] = copies
        return register

    def _private(self, slot: _Slot, copies: frozenset[str]) -> list[str]:
        """The variables of which each value has a register of its own, with a value of its own."""
        threads = (name for name in self.mapping.thread_variables if name not in copies)
        return [*self.mapping.block_variables, *threads, *(lane.variable for lane in slot.lanes)]

    def _idle(self, pieces: Iterable[Work]) -> list[str]:
        """The thread variables at whose first value alone all of `pieces` run."""
        names = self.mapping.thread_variables
        for work in pieces:
            names = [name for name in names if work.where.is_subset(box([(name, 1)]))]
        return names

    def _replicas(self, slot: _Slot) -> frozenset[str]:
        """The thread variables along which every thread can compute the value itself, in place of waiting for it."""
        copies = frozenset(self._idle(slot.writers) if slot.writers else ()) - slot.variables
        for work in slot.writers:
            for name in {access.array for access in accesses_of(work.bodies[0])} - {slot.element.array}:
                if name not in self.state.arrays or self.state.arrays[name].storage in self.mapping.written:
                    copies &= self.allocator.replicated.get(name, frozenset())
        return copies

    def _redirected(
        self,
        items: Items,
        registers: Mapping[Element, Element],
        writers: Sequence[Work] = (),
        copies: Set[str] = frozenset(),
    ) -> Items:
        """`items` on `registers`, with `writers` running for every value of the thread variables in `copies`."""
        homes = {(element.array, element.subscripts): register for element, register in registers.items()}
        dims = [dim for axis in self.mapping.thread_axes for dim in axis.dims if dim[0] in copies]
        arrays = {element.array for element in registers}

        def change(node: Expression) -> Expression:
            if isinstance(node, Element) and (node.array, node.subscripts) in homes:
                return replace(homes[node.array, node.subscripts], guard=node.guard)
            return node

        def moved(work: Work) -> Work:
            body = mapped(work.bodies[0], lambda root: rewrite(root, change))
            if dims and work in writers:
                first = dict.fromkeys(copies, ZERO)
                where = without(work.where, sorted(copies)).intersect(box(dims))
                return replace(work, bodies=(mapped(body, lambda root: substitute(root, first)),), where=where)
            return replace(work, bodies=(body,))

        using = (work for work, _ in works(items) if any(a.array in arrays for a in accesses_of(work.bodies[0])))
        return with_works(items, {work: [moved(work)] for work in using})


def _slots(items: Items, array: Array, by_guard: bool, gathers: bool = False) -> list[_Slot] | None:
    """The different elements of `array` that `items` name, or None if C decides one, or data unless it `gathers`."""
    found: dict[Element, tuple[list[Work], list[Work]]] = {}
    for work, _ in works(items):
        for access in accesses_of(work.bodies[0]):
            if access.array == array.name and not (gathers and access.element and access.element.children):
                if access.element is None or access.element.children or not isinstance(work.bodies[0], Assign):
                    return None
                readers, writers = found.setdefault(
                    access.element if by_guard else replace(access.element, guard=TRUE), ([], [])
                )
                readers += [work] * (work not in readers)
                writers += [work] * access.writes
    slots = []
    for element, (readers, writers) in found.items():
        variables = element.guard.variables.union(*(s.variables for s in element.subscripts if isinstance(s, Index)))
        by_extent = sorted((lane for work in readers for lane in work.lanes), key=lambda lane: lane.extent)
        lanes = {lane.variable: lane for lane in by_extent if lane.variable in variables}
        order = dict.fromkeys(lane.variable for work in readers for lane in work.lanes if lane.variable in lanes)
        slots.append(_Slot(element, variables, tuple(map(lanes.__getitem__, order)), readers, writers))
    return slots


def _needing(slot: _Slot, pieces: Sequence[Work], inner: Sequence[str]) -> isl.Set:
    """The threads and lanes of the slot for which one of `pieces` runs at some time."""
    others = (lane.variable for work in pieces for lane in work.lanes if lane.variable not in slot.variables)
    gone = [*inner, *others]
    return union(without(work.where, gone) for work in pieces)


def _copy(target: Element, source: Element, slot: _Slot, pieces: Sequence[Work], inner: Sequence[str]) -> Work:
    return Work((Assign(target, source),), _needing(slot, pieces, inner), slot.lanes)
