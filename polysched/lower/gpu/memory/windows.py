"""Keep a temporary in registers though threads read it at offsets: as a rolling window of rows, with a halo.

A thread holds its own cells of the last few rows. Just before they are read, it loads the cells next to those from
its neighbours: by shuffles along the axis that lies within a warp, and through shared memory along another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from polysched.analysis.progressions import Lane
from polysched.analysis.spans import without
from polysched.lower.gpu.items import accesses, work_over, works_using
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.memory.rings import EarlyLoad
from polysched.lower.gpu.thread_mapping import WARP, ThreadMapping
from polysched.lower.lowered import Items, SerialLoop, Work, box, with_works, works
from polysched.model.arrays import Array
from polysched.model.expressions import Element, Expression, Shuffle, replacing
from polysched.model.index import TRUE, ZERO, Index, at_least, index, less
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, elements, rewritten
from polysched.polyhedra.sets import one_piece, union

MOST_REGISTERS = 1024


@dataclass(frozen=True)
class _ThreadAxis:
    """An axis of the array along which each of `threads` has `size` cells, one for each value of `lane`."""

    axis: int
    thread: str
    threads: int
    lane: Lane | None

    @property
    def size(self) -> int:
        return self.lane.extent if self.lane else 1

    @property
    def position(self) -> Index:
        return index(self.lane.variable) if self.lane else ZERO


@dataclass(frozen=True)
class _Offset:
    """How far a read lies from the write: in rows, along the axis of shared memory, and along that of shuffles."""

    row: int
    far: int
    near: int


def windowed(
    items: Items, array: Array, mapping: ThreadMapping, allocator: Allocator, early: list[EarlyLoad]
) -> Items | None:
    """None unless every write is to one element for a thread and a lane, and the reads follow, at fixed offsets.

    If the rows are written some iterations before their first use, that is added to `early`.
    """
    uses = [(work, loops, a) for work, loops in works(items) for a in accesses(work) if a.array == array.name]
    (writer, loops, first), writes = uses[0], sum(access.writes for _, _, access in uses)
    lanes = {lane.variable: lane.extent for lane in writer.lanes}
    offsets: dict[Element, list[int]] = {}
    for n, (work, around, access) in enumerate(uses):
        element = access.element
        if element is None or first.element is None or element.children or element.guard != TRUE:
            return None
        if around != loops or access.writes != (n < writes) or (access.writes and element is not first.element):
            return None
        if not isinstance(work.bodies[0], Assign) or any(x.extent > lanes.get(x.variable, 1) for x in work.lanes):
            return None
        distances = [a - b for a, b in zip(element.indices, first.element.indices, strict=True)]
        if not all(distance.is_constant for distance in distances):
            return None
        offsets[element] = [distance.constant for distance in distances]
    using = works_using(items, array.name)
    axes = _window_axes(next(iter(offsets)).indices, writer, using, loops, mapping)
    if axes is None or any(d for row in offsets.values() for axis, d in enumerate(row) if axis not in axes.moving):
        return None
    reads = {element: axes.read(row) for element, row in offsets.items()}
    if any(not -axes.rows < read.row <= 0 for read in reads.values()):
        return None
    window = _Window(axes, array, reads, using, allocator)
    read_rows = (reads[access.element] for _, _, access in uses[writes:] if access.element)
    # What goes to other warps is handed on at the start of an iteration, ahead of the loads.
    if axes.streamed is not None and (lead := -max((read.row + bool(read.far) for read in read_rows), default=0)) > 0:
        iteration = next(iter(offsets)).indices[axes.streamed].terms_in(loop.variable for loop in loops)
        writers = [window.rewritten[work] for work, _, _ in uses[:writes]]
        early.append(EarlyLoad(writers, iteration, lead, window.own_cell(-lead), window.everyone))
    return window.applied(items)


@dataclass(frozen=True)
class _WindowAxes:
    """The array's `streamed` axis moves with the `unrolled` loop, which goes through as many `rows`.

    Neighbours along the `near` axis are in one warp, and those along the `far` one meet in shared memory.
    """

    streamed: int | None
    unrolled: SerialLoop | None
    rows: int
    far: _ThreadAxis | None
    near: _ThreadAxis | None
    threads: dict[str, int]

    @property
    def moving(self) -> list[int | None]:
        return [self.streamed, *(side.axis if side else None for side in (self.far, self.near))]

    def read(self, distance: Sequence[int]) -> _Offset:
        return _Offset(*(0 if axis is None else distance[axis] for axis in self.moving))


def _window_axes(
    target: Sequence[Index], writer: Work, using: list[Work], loops: Sequence[SerialLoop], mapping: ThreadMapping
) -> _WindowAxes | None:
    """None unless each subscript of the write is constant, or counts rows, or counts the cells of threads."""
    if not all(extent.is_constant for _, extent in mapping.thread_dims) or len(loops) > 2:
        return None
    threads = {name: extent.constant for name, extent in mapping.thread_dims}
    lanes = {lane.variable: lane for lane in writer.lanes}
    serial = [loop.variable for loop in loops]
    sides, streamed, rows = [], None, 1
    for axis, subscript in enumerate(target):
        if subscript.variables.isdisjoint([*threads, *lanes, *serial]):
            continue
        terms = {atom: factor for atom, factor in subscript.terms if isinstance(atom, str)}
        if len(terms) < len(subscript.terms):
            return None
        thread = next((name for name in threads if name in terms), None)
        lane = next((lanes[name] for name in lanes if name in terms), None)
        if thread and terms == ({thread: lane.extent, lane.variable: 1} if lane else {thread: 1}):
            sides.append(_ThreadAxis(axis, thread, threads[thread], lane))
            continue
        counts_rows = loops and loops[-1].unroll and terms.keys() <= set(serial) and terms.get(serial[-1]) == 1
        if not counts_rows or streamed is not None:
            return None
        low, high = Ranges.of_sizes(union(work.where for work in using)).bounds[serial[-1]]
        streamed, rows = axis, terms[serial[0]] if len(terms) > 1 else int(min(high, MOST_REGISTERS)) + 1
        if low < 0 or high >= rows:
            return None

    named = [side.thread for side in sides] + [side.lane.variable for side in sides if side.lane]
    extents = threads | {name: lane.extent for name, lane in lanes.items()}
    has_unnamed = any(extent > 1 and name not in named for name, extent in extents.items())
    if has_unnamed or len(set(named)) < len(named) or (loops and streamed is None):
        return None
    fastest = mapping.thread_variables[-1] if prod(threads.values()) % WARP == 0 else None
    near = next((side for side in sides if side.thread == fastest and WARP % side.threads == 0), None)
    far = [side for side in sides if side is not near]
    if len(far) > 1:
        return None
    return _WindowAxes(streamed, loops[-1] if loops else None, rows, far[0] if far else None, near, threads)


class _Window:
    """The registers are `[row][far][near]`. Along the last two, a thread's own cells lie between those of its halo."""

    def __init__(
        self, axes: _WindowAxes, array: Array, offsets: dict[Element, _Offset], using: list[Work], allocator: Allocator
    ) -> None:
        self.axes, self.array, self.offsets, self.using, self.allocator = axes, array, offsets, using, allocator
        self.reads = list(dict.fromkeys(offsets.values()))
        self.far, self.near = (side or _ThreadAxis(0, "", 1, None) for side in (axes.far, axes.near))
        self.cells = [
            range(min(0, *distances), side.size + max(0, *distances))
            for side, distances in ((self.far, [r.far for r in self.reads]), (self.near, [r.near for r in self.reads]))
        ]
        self.registers = allocator.dense(array.name, "", array.dtype, [axes.rows, *map(len, self.cells)], "register")
        allocator.windows.add(self.registers.name)
        own = [*axes.threads, *(lane.variable for work in using for lane in work.lanes)]
        self.uniform = one_piece(union(without(work.where, own) for work in using))
        self.everyone = self.uniform.intersect(box(axes.threads.items()))
        homes: dict[Expression, Expression] = {
            element: self._register(read.row, self.far.position + read.far, self.near.position + read.near)
            for element, read in self.offsets.items()
        }
        self.rewritten = {work: replace(work, bodies=(rewritten(work.bodies[0], replacing(homes)),)) for work in using}

    def own_cell(self, row: int) -> Element:
        return self._register(row, self.far.position, self.near.position)

    def applied(self, items: Items) -> Items:
        new = {work: [changed] for work, changed in self.rewritten.items()}
        beyond = {element for element, read in self.offsets.items() if read.far or read.near}
        first = next((work for work in self.using if not beyond.isdisjoint(elements(work.bodies))), None)
        if first is None:
            return with_works(items, new)
        row = max((read.row for read in self.reads if read.far), default=0)
        stores, loads = self._through_shared(row)
        new[first][:0] = [*(stores if row == 0 else ()), *loads, *self._shuffles()]
        if row < 0:
            # With every store at the start of the iteration, one barrier serves them all.
            start = next(work for work, loops in works(items) if loops[-1:] == (self.axes.unrolled,))
            new[start] = [*stores, *new.get(start, [start])]
        return with_works(items, new)

    def _register(self, row: int, far: Index | int, near: Index | int) -> Element:
        newest = index(self.axes.unrolled.variable) if self.axes.unrolled else ZERO
        slot = (newest + row % self.axes.rows) % self.axes.rows if row else newest
        subscripts = slot, index(far) - self.cells[0].start, index(near) - self.cells[1].start
        return Element(self.array.dtype, self.registers.name, subscripts)

    def _through_shared(self, row: int) -> tuple[list[Work], list[Work]]:
        """The work that stores the cells that others need, and the work that loads this thread's halo."""
        far, near = self.far, self.near
        halo = [cell for cell in self.cells[0] if not 0 <= cell < far.size]
        shared = sorted({cell % far.size for cell in halo})
        if not halo:
            return [], []
        extents = [far.threads, len(shared), near.threads * near.size]
        scratch = self.allocator.dense(self.array.name, "edges", self.array.dtype, extents, "shared")
        column = (index(near.thread) * near.size if near.thread else ZERO) + near.position
        lanes = (near.lane,) if near.lane else ()

        def in_scratch(cell: int) -> Element:
            thread = index(far.thread) + cell // far.size
            guard = at_least(thread, 0) if cell < 0 else less(thread, far.threads) if cell >= far.size else TRUE
            return Element(scratch.dtype, scratch.name, (thread, index(shared.index(cell % far.size)), column), guard)

        stores = (Assign(in_scratch(cell), self._register(row, cell, near.position)) for cell in shared)
        loads = (Assign(self._register(row, cell, near.position), in_scratch(cell)) for cell in halo)
        where = self.everyone
        return [work_over(body, where, *lanes) for body in stores], [work_over(body, where, *lanes) for body in loads]

    def _shuffles(self) -> Iterator[Work]:
        """Each cell of the halo is fetched once, in the newest row that needs it."""
        newest: dict[tuple[int, int], int] = {}
        for read in self.reads:
            for far, near in product(range(self.far.size), range(self.near.size)):
                if not 0 <= (cell := (far + read.far, near + read.near))[1] < self.near.size:
                    newest[cell] = max(newest.get(cell, read.row), read.row)
        for (far, near), row in sorted(newest.items()):
            distance, own = divmod(near, self.near.size)
            source = self._register(row, far, own)
            value = Shuffle(source.dtype, "up" if distance < 0 else "down", source, abs(distance), self.near.threads)
            yield Work((Assign(self._register(row, far, near), value),), self.uniform)
