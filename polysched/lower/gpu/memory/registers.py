"""Keep an array in registers where every use of it names the same element for a thread and a lane.

Such a buffer is indexed by the lanes themselves. It needs no footprint, so it serves subscripts that isl cannot hold,
and its copies are as wide as the work that it serves.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import islpy as isl

from polysched.analysis.dependences import edges
from polysched.analysis.liveness import flows_of, is_flag, users
from polysched.analysis.progressions import Lane
from polysched.analysis.spans import without
from polysched.lower.gpu.items import accesses, reads, redirected, writes
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Items, Work, box, with_works, works
from polysched.model.arrays import Array
from polysched.model.expressions import Element
from polysched.model.index import TRUE, ZERO
from polysched.model.marks import Atomic, Stage
from polysched.model.statements import Assign, Leave, substituted
from polysched.model.tree import Mark
from polysched.polyhedra.sets import union

# A temporary moves to registers unasked only if it is small enough to stay there.
MOST_CONTRACTED = 64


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

    def contracted(self, items: Items, array: Array, most: int, *, is_whole_kernel: bool = False) -> Items | None:
        """`items` with a temporary in at most `most` registers, if no value passes between threads or launches."""
        if (slot := _only_slot(items, array, most)) is None:
            return None
        sources = self._sources(items, slot) if is_whole_kernel else []
        copies = self._replicas(slot, sources) if sources else frozenset()
        if copies and (held := self._contracted(items, [*sources, slot], copies)):
            return held
        return self._contracted(items, [slot], self._replicas(slot))

    def _contracted(self, items: Items, slots: Sequence[_Slot], copies: frozenset[str]) -> Items | None:
        """`items` with all of `slots` in registers, or None. The threads along `copies` each compute the values."""
        if not all(self._stays_in_thread(items, slot, copies) for slot in slots):
            return None
        items = self._replicated(items, [work for slot in slots for work in slot.writers], copies)
        for slot in slots:
            items = _on_registers(items, {slot.element: self._register(slot, "", copies)})
        return items

    def _stays_in_thread(self, items: Items, slot: _Slot, copies: frozenset[str]) -> bool:
        """Whether each value of a temporary is read by the thread that has it, before its register holds the next."""
        around = next(loops for work, loops in works(items) if work is slot.users[0])
        depth = max((n + 1 for n, loop in enumerate(around) if loop.variable in slot.variables), default=0)
        if any(loops[:depth] != around[:depth] for work, loops in works(items) if work in slot.users):
            return False
        apart = [*self.mapping.host, *(loop.variable for loop in around[:depth]), *self._private(slot, copies)]
        return not self.mapping.crossing(flows_of(self.state, slot.element.array), (), apart)

    def _sources(self, items: Items, slot: _Slot) -> list[_Slot]:
        """The temporaries that a value of a whole row is computed from, directly or not, and that are still in memory.

        A row's statements may read one another's results in a circle, so their arrays go to registers all at once.
        There are none unless each is written by the row's first thread, and is used by this kernel alone.
        """
        found, threads = [slot], set(self._single_threads(slot.writers)) - slot.variables
        for known in found if threads else ():
            for name in self._changing_inputs(known):
                if name in self.state.arrays and all(name != other.element.array for other in found):
                    source = _only_slot(items, self.state.arrays[name], MOST_CONTRACTED)
                    if source is None or not source.writers or not self._is_own(name):
                        return []
                    found.append(source)
        return found[1:]

    def _is_own(self, name: str) -> bool:
        """Whether an array is a temporary of this kernel alone, which no mark moves and which ends no loop."""
        places = users(self.state, name)
        is_marked = any(label.array == name for place in places for label in place.labels(Stage))
        is_marked |= any(label.array == name for place in places for label in place.labels(Atomic))
        is_here = all(place in self.mapping.values for place in places)
        return (
            self.state.arrays[name].role == "temporary" and is_here and not is_marked and not is_flag(self.state, name)
        )

    def staged(self, items: Items, mark: Mark, array: Array) -> Items | None:
        """`items` on registers, between the work that loads them and the work that stores them.

        Registers cannot be indexed by data, so such a read of an array that is only read still goes to memory.
        """
        inner = [loop.variable for _, loops in works(items) for loop in loops]
        is_written = any(writes(item, array.name) for item in items)
        # What goes to a panel is none of the elements that the kernel writes.
        using = with_works(items, dict.fromkeys(self._panel_fills(items), ())) if is_written else items
        slots = _slots(using, array, by_guard=True, gathers=not is_written)
        if not slots or array.overlap or any(not slot.variables.isdisjoint(inner) for slot in slots):
            return None
        # Neighbours in a stencil share their loads only in a box.
        shapes = {tuple(s - s.constant for s in slot.element.indices) for slot in slots}
        if len(shapes) < len(slots) or (is_written and (len(slots) > 1 or slots[0].element.guard != TRUE)):
            return None
        if is_written:
            return self._updated(items, mark, slots[0], inner)
        registers = {slot.element: self._register(slot, "register") for slot in slots}
        loads = (_copy(registers[slot.element], slot.element, slot, slot.users, inner) for slot in slots)
        return (*loads, *_on_registers(items, registers))

    def _panel_fills(self, items: Items) -> list[Work]:
        filled = self.allocator.panels | self.allocator.fetched
        return [work for work, _ in works(items) if any(a.writes and a.array in filled for a in accesses(work))]

    def _updated(self, items: Items, mark: Mark, slot: _Slot, inner: Sequence[str]) -> Items | None:
        """`staged`, for an element that is written. It is not loaded if the first work overwrites it everywhere."""
        first, copies, array = slot.users[0], self._replicas(slot), slot.element.array
        replaced = (first in items or len(slot.users) == 1) and not reads(first, array)
        if replaced:
            covered = without(_needing(slot, [first], inner), sorted(copies))
            replaced = _needing(slot, slot.users, inner).is_subset(covered)
        copies, places = copies if replaced else frozenset(), self.state.places_under(mark)
        links = edges(self.state, places, array)
        if self.mapping.crossing(links, places[0].loops_above(mark), self._private(slot, copies)):
            return None
        register = self._register(slot, "register", copies)
        load = [] if replaced else [_copy(register, slot.element, slot, slot.users, inner)]
        store = _copy(slot.element, register, slot, slot.writers, inner)
        return (*load, *_on_registers(self._replicated(items, slot.writers, copies), {slot.element: register}), store)

    def _register(self, slot: _Slot, purpose: str, copies: frozenset[str] = frozenset()) -> Element:
        register = self.allocator.by_lanes(slot.element.array, purpose, slot.element.dtype, slot.lanes)
        self.allocator.replicated[register.array] = copies
        self.allocator.renewed[register.array] = slot.variables
        return register

    def _private(self, slot: _Slot, copies: frozenset[str]) -> list[str]:
        """The variables along which the register holds different values."""
        threads = (name for name in self.mapping.thread_variables if name not in copies)
        return [*self.mapping.block_variables, *threads, *(lane.variable for lane in slot.lanes)]

    def _single_threads(self, pieces: Iterable[Work]) -> list[str]:
        """The thread variables that are 0 wherever one of `pieces` runs."""
        names = self.mapping.thread_variables
        for work in pieces:
            names = [name for name in names if work.where.is_subset(box([(name, 1)]))]
        return names

    def _replicas(self, slot: _Slot, sources: Sequence[_Slot] = ()) -> frozenset[str]:
        """The thread variables along which every thread can compute the value itself, in place of waiting for it.

        The same threads are then to compute its `sources`.
        """
        together = {one.element.array for one in (slot, *sources)}
        copies = frozenset(self.mapping.thread_variables if slot.writers else ())
        for one in slot, *sources:
            copies &= set(self._single_threads(one.writers)) - one.variables
            for name in self._changing_inputs(one):
                if name not in together:
                    copies &= self.allocator.replicated.get(name, frozenset())
        return copies

    def _changing_inputs(self, slot: _Slot) -> list[str]:
        """The buffers, and the other arrays that the kernel writes, which the slot's values are computed from."""
        arrays = self.state.arrays
        names = dict.fromkeys(access.array for access in accesses(*slot.writers) if access.array != slot.element.array)
        return [name for name in names if name not in arrays or arrays[name].storage in self.mapping.written]

    def _replicated(self, items: Items, writers: Sequence[Work], copies: frozenset[str]) -> Items:
        """`items` with `writers` running for every value of the thread variables in `copies`, as they did for 0."""
        dims = [dim for dim in self.mapping.thread_dims if dim[0] in copies]
        new = {}
        for work in writers if dims else ():
            body = substituted(work.bodies[0], dict.fromkeys(copies, ZERO))
            new[work] = [replace(work, bodies=(body,), where=without(work.where, sorted(copies)).intersect(box(dims)))]
        return with_works(items, new)


def _on_registers(items: Items, registers: Mapping[Element, Element]) -> Items:
    """`items` with elements of one array in their `registers`, under whatever guard they are named."""
    homes = {element.subscripts: register for element, register in registers.items()}

    def change(element: Element) -> Element:
        return replace(homes[element.subscripts], guard=element.guard) if element.subscripts in homes else element

    return redirected(items, {element.array for element in registers}, change)


def _only_slot(items: Items, array: Array, most: int) -> _Slot | None:
    """The one element of `array` that `items` name, if it takes at most `most` registers."""
    slots = _slots(items, array, by_guard=False)
    return slots[0] if slots and len(slots) == 1 and slots[0].size <= most else None


def _slots(items: Items, array: Array, by_guard: bool, gathers: bool = False) -> list[_Slot] | None:
    """The different elements of `array` that `items` name. None if opaque C or data chooses one.

    With `gathers`, those that data chooses are left out instead.
    """
    found: dict[Element, tuple[list[Work], list[Work]]] = {}
    for work, _ in works(items):
        for access in accesses(work):
            if access.array == array.name and not (gathers and access.element and access.element.children):
                if access.element is None or access.element.children or not isinstance(work.bodies[0], Assign | Leave):
                    return None
                element = access.element if by_guard else replace(access.element, guard=TRUE)
                using, writers = found.setdefault(element, ([], []))
                using += [work] * (work not in using)
                writers += [work] * access.writes
    slots = []
    for element, (using, writers) in found.items():
        variables = element.guard.variables.union(*(s.variables for s in element.indices))
        by_extent = sorted((lane for work in using for lane in work.lanes), key=lambda lane: lane.extent)
        lanes = {lane.variable: lane for lane in by_extent if lane.variable in variables}
        order = dict.fromkeys(lane.variable for work in using for lane in work.lanes if lane.variable in lanes)
        slots.append(_Slot(element, variables, tuple(map(lanes.__getitem__, order)), using, writers))
    return slots


def _needing(slot: _Slot, pieces: Sequence[Work], inner: Sequence[str]) -> isl.Set:
    """The threads and lanes of the slot for which one of `pieces` runs at some time."""
    others = (lane.variable for work in pieces for lane in work.lanes if lane.variable not in slot.variables)
    gone = [*inner, *others]
    return union(without(work.where, gone) for work in pieces)


def _copy(target: Element, source: Element, slot: _Slot, pieces: Sequence[Work], inner: Sequence[str]) -> Work:
    return Work((Assign(target, source),), _needing(slot, pieces, inner), slot.lanes)
