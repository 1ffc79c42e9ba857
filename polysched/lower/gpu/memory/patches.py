"""Stage an array in registers where a thread has a patch of cells, and reads their neighbours at fixed offsets.

    . a a a a .         A thread has 2 rows of 4 cells, `x`, and reads the four neighbours of each. It loads 4 vectors:
    s x x x x s         its own rows, and those marked `a`. The cells `s` belong to the threads beside it, and come by
    s x x x x s         shuffles. Only the first and the last thread of a warp load theirs.
    . a a a a .

So each cell is loaded about once, and not once for each read of it. A register for a place outside the array holds
the cell that the reads wrap around to, or are clamped to, and else zero.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import islpy as isl

from polysched.analysis.neighbours import in_the_middle
from polysched.analysis.progressions import Lane
from polysched.analysis.spans import without
from polysched.lower.gpu.items import accesses, work_over, works_using
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.memory.zero_fill import only_keeps_inside
from polysched.lower.gpu.thread_mapping import WARP, ThreadMapping
from polysched.lower.lowered import Items, Work, box, with_works
from polysched.model.affine import from_set, to_sizes
from polysched.model.arrays import Array
from polysched.model.expressions import Element, Expression, Shuffle, replacing, where
from polysched.model.index import TRUE, ZERO, Index, all_of, any_of, at_least, equal, index, less, select
from polysched.model.statements import Assign, rewritten
from polysched.polyhedra.sets import one_piece, union

# With more loads than this in a thread, those threads that meet no edge get a version without guards.
MOST_GUARDED = 12


@dataclass(frozen=True)
class _Plane:
    """The reads that differ only by constants along the array's fastest axis, and along the `row_axis` if it has one.

    `corner` is their subscripts without those constants, and without the lanes. Only the `repeats` stay in it: virtual
    threads that lie further along the fastest axis, each with a patch of its own.
    """

    corner: tuple[Index, ...]
    row_axis: int | None
    rows: Lane | None
    columns: Lane | None
    repeats: tuple[Lane, ...]


@dataclass(frozen=True)
class _Read:
    """An `element` of some `work`, so many rows and columns from the corner of its plane."""

    work: Work
    element: Element
    row: int
    column: int


def in_patches(items: Items, array: Array, mapping: ThreadMapping, allocator: Allocator) -> Items | None:
    """`items` with the reads of neighbours in registers, after the work that fills those. None if there are none.

    Any other read of the array still goes to memory, which the kernel does not write.
    """
    if array.storage in mapping.written or not array.shape or not _has_fixed_threads(mapping):
        return None
    readers = works_using(items, array.name)
    if not all(work in items and isinstance(work.bodies[0], Assign) for work in readers):
        return None
    planes: dict[_Plane, list[_Read]] = {}
    for work in readers:
        for element in dict.fromkeys(access.element for access in accesses(work) if access.array == array.name):
            if element and (found := _placed(work, element, array, mapping)):
                planes.setdefault(found[0], []).append(found[1])

    fills: list[Work] = []
    homes: dict[Work, dict[Expression, Expression]] = {}
    for plane, reads in planes.items():
        if len({read.element for read in reads}) > 1:
            patch = _Patch(array, plane, reads, mapping, allocator)
            fills += patch.fills()
            for read in filter(patch.serves, reads):
                homes.setdefault(read.work, {})[read.element] = patch.home(read)
    new = {work: [replace(work, bodies=(rewritten(work.bodies[0], replacing(own)),))] for work, own in homes.items()}
    # Shuffles come last, so that all loads are in flight together.
    return (*sorted(fills, key=lambda work: work.is_collective), *with_works(items, new)) if fills else None


def _has_fixed_threads(mapping: ThreadMapping) -> bool:
    return bool(mapping.thread_dims) and all(extent.is_constant for _, extent in mapping.thread_dims)


def _has_whole_warps(mapping: ThreadMapping) -> bool:
    """Whether the fastest threads fill warps, or equal parts of them."""
    counts = [extent.constant for _, extent in mapping.thread_dims]
    return prod(counts) % WARP == 0 and counts[-1] > 1 and (counts[-1] % WARP == 0 or WARP % counts[-1] == 0)


def _placed(work: Work, element: Element, array: Array, mapping: ThreadMapping) -> tuple[_Plane, _Read] | None:
    """None unless a vector's cells lie side by side, and any other lane counts rows or repeats.

    Threads share cells only if theirs lie side by side too. Otherwise each column of a thread is a plane of its own.
    """
    if element.children or not all(at.is_affine for at in (*element.indices, *array.shape)):
        return None
    *slower, fastest = array.memory_order
    corner = list(map(in_the_middle, element.indices, array.shape))
    columns = next((lane for lane in work.lanes if lane.vector and lane.extent > 1), None)
    repeats = tuple(lane for lane in work.lanes if not lane.vector and lane.variable in corner[fastest].variables)
    thread, own = mapping.thread_variables[-1], {lane.variable for lane in work.lanes if lane not in repeats}
    side_by_side = index(thread) * _count(columns) + _position(columns)
    may_share = _has_whole_warps(mapping) and all(thread not in element.indices[axis].variables for axis in slower)
    if may_share and corner[fastest].terms_in({thread, *own}) == side_by_side:
        column = corner[fastest].constant
    elif element.indices[fastest].terms_in(own) == _position(columns):
        column, corner[fastest] = 0, element.indices[fastest]
    else:
        return None
    corner[fastest] -= _position(columns) + column
    for axis in (axis for axis in slower if own.isdisjoint(element.indices[axis].variables)):
        corner[axis] = element.indices[axis]

    match [axis for axis in slower if not own.isdisjoint(corner[axis].variables)]:
        case []:
            return _Plane(tuple(corner), None, None, columns, repeats), _Read(work, element, 0, column)
        case [axis]:
            moving = corner[axis].terms_in(own)
            rows = next((lane for lane in work.lanes if not lane.vector and index(lane.variable) == moving), None)
            row = corner[axis].constant
            corner[axis] -= moving + row
            plane = _Plane(tuple(corner), axis, rows, columns, repeats)
            return (plane, _Read(work, element, row, column)) if rows else None
    return None


def _count(lane: Lane | None) -> int:
    return lane.extent if lane else 1


def _position(lane: Lane | None) -> Index:
    return index(lane.variable) if lane else ZERO


class _Patch:
    """The registers of one plane. They hold the `rows` and `columns`, of which a thread loads the `own` columns."""

    def __init__(
        self, array: Array, plane: _Plane, reads: Sequence[_Read], mapping: ThreadMapping, allocator: Allocator
    ) -> None:
        self.array, self.plane, self.reads, self.mapping = array, plane, reads, mapping
        self.width = _count(plane.columns)
        self.rows = self._rows_of(reads)
        first, last = min(read.column for read in reads), max(read.column for read in reads)
        # The whole vector that is nearest to the middle of the reads.
        start = (first + last + self.width) // (2 * self.width) * self.width
        self.own = range(start, start + self.width)
        self.columns = range(min(first, start), max(last, start) + self.width)
        extents = [*(lane.extent for lane in plane.repeats), len(self.rows), len(self.columns)]
        self.registers = allocator.dense(array.name, "patch", array.dtype, extents, "register")

        self.thread, threads = mapping.thread_dims[-1]
        self.side_by_side = min(threads.constant, WARP)
        users = dict.fromkeys(read.work for read in reads)
        within = [lane.variable for work in users for lane in work.lanes if lane not in plane.repeats]
        self.reading = union(without(work.where, within) for work in users).coalesce()
        self.uniform = one_piece(without(self.reading, mapping.thread_variables))
        self.everyone = self.uniform.intersect(box((name, extent.constant) for name, extent in mapping.thread_dims))

    def serves(self, read: _Read) -> bool:
        """Whether its register gets the very cell that it reads, at the edges too."""
        held = self._cell(*self._place(read))
        if held == read.element.indices:
            return True
        is_same = all_of(*map(equal, held, read.element.indices))
        reading = read.work.where.intersect(to_sizes(read.element.guard if read.element.guard.is_affine else TRUE))
        return self.mapping.state.sizes.given(reading.subtract(to_sizes(is_same))).is_empty()

    def home(self, read: _Read) -> Element:
        """The register of a read. Its zeros stand for a guard that only keeps the read inside the array."""
        held, sizes = self._register(*self._place(read)), self.mapping.state.sizes
        has_zeros = self._cell(*self._place(read)) == read.element.indices
        is_spared = has_zeros and only_keeps_inside(read.work, read.element, self.array, sizes)
        return held if is_spared else replace(held, guard=read.element.guard)

    def fills(self) -> Iterator[Work]:
        """A thread loads its own columns if it reads them, or if a thread beside it does."""
        distances = {(column - self.own.start) // self.width for column in self.columns}
        reads = self._condition(self.reading)
        is_wanted = any_of(*(reads.substitute({self.thread: index(self.thread) - d}) for d in sorted(distances)))
        is_wanted = self._condition(to_sizes(is_wanted).union(self.reading))
        lane, vector = self.mapping.lane("row", len(self.rows)), self.mapping.lane("column", self.width, vector=True)
        row, column = index(lane.variable) + self.rows.start, index(vector.variable) + self.own.start
        lanes, at_edges = (*self.plane.repeats, lane, vector), self.everyone
        if prod(lane.extent for lane in lanes[:-1]) > MOST_GUARDED:
            plain, loading = self._plain_cell(row, column), self.everyone if any(distances) else self.reading
            outside = loading.intersect(box((lane.variable, lane.extent) for lane in lanes))
            outside = outside.subtract(to_sizes(all_of(is_wanted, self.array.contains(plain))))
            at_edges = without(outside, [lane.variable for lane in lanes]).intersect(loading).coalesce()
            load = Assign(self._register(row, column), Element(self.array.dtype, self.array.name, tuple(plain)))
            yield work_over(load, loading.subtract(at_edges).coalesce(), *lanes)
        yield work_over(self._load(row, column, is_wanted), at_edges, *lanes)
        for beside in (one for one in self.columns if one not in self.own):
            yield from self._from_neighbour(beside, reads)

    def _from_neighbour(self, column: int, is_wanted: Index) -> Iterator[Work]:
        """The work that fills one column of the halo, in the rows that need it."""
        if not (reads := [read for read in self.reads if read.column <= column < read.column + self.width]):
            return
        rows = self._rows_of(reads)
        lane = self.mapping.lane("row", len(rows))
        row = index(lane.variable) + rows.start
        distance, position = divmod(column - self.own.start, self.width)
        owner = index(self.thread) % self.side_by_side + distance
        is_beyond_warp = less(owner, 0) if distance < 0 else at_least(owner, self.side_by_side)
        lanes = *self.plane.repeats, lane
        yield work_over(self._load(row, index(column), all_of(is_beyond_warp, is_wanted)), self.everyone, *lanes)
        if abs(distance) < self.side_by_side:
            held, theirs = self._register(row, index(column)), self._register(row, index(self.own[position]))
            shuffled = Shuffle(held.dtype, "up" if distance < 0 else "down", theirs, abs(distance), self.side_by_side)
            yield work_over(Assign(held, where(is_beyond_warp, held, shuffled)), self.uniform, *lanes)

    def _place(self, read: _Read) -> tuple[Index, Index]:
        return _position(self.plane.rows) + read.row, _position(self.plane.columns) + read.column

    def _rows_of(self, reads: Sequence[_Read]) -> range:
        return range(min(read.row for read in reads), max(read.row for read in reads) + _count(self.plane.rows))

    def _condition(self, threads: isl.Set) -> Index:
        return from_set(threads, known=self.everyone)

    def _register(self, row: Index, column: Index) -> Element:
        place = *map(_position, self.plane.repeats), row - self.rows.start, column - self.columns.start
        return Element(self.array.dtype, self.registers.name, place)

    def _plain_cell(self, row: Index, column: Index) -> list[Index]:
        """The subscripts of what a register holds, if that lies inside the array."""
        moves = {self.array.memory_order[-1]: column, self.plane.row_axis: row}
        return [corner + moves.get(axis, 0) for axis, corner in enumerate(self.plane.corner)]

    def _cell(self, row: Index, column: Index) -> list[Index]:
        """The subscripts of what a register holds."""
        subscripts = list(self.plane.corner)
        fastest = self.array.memory_order[-1]
        subscripts[fastest] = self._along(fastest, self.plane.columns, column, lambda read: read.column)
        if (axis := self.plane.row_axis) is not None:
            subscripts[axis] = self._along(axis, self.plane.rows, row, lambda read: read.row)
        return subscripts

    def _along(self, axis: int, lane: Lane | None, position: Index, offset: Callable[[_Read], int]) -> Index:
        """Beyond each end of the axis, it is the subscript of the read that reaches furthest there."""
        subscript = plain = self.plane.corner[axis] + position
        first, last = min(self.reads, key=offset), max(self.reads, key=offset)
        for read, is_beyond in (first, less(plain, 0)), (last, at_least(plain, self.array.shape[axis])):
            if any(read.element.indices[axis].calls()) and self._is_by_cell(read, axis, lane):
                # With one column to a thread, it is the thread that counts columns.
                name, start = (lane.variable, ZERO) if lane else (self.thread, index(self.thread))
                moved = read.element.indices[axis].substitute({name: start + position - offset(read)})
                subscript = select(is_beyond, moved, subscript)
        return subscript

    def _is_by_cell(self, read: _Read, axis: int, lane: Lane | None) -> bool:
        """Whether a subscript depends on the place along its axis alone, and not on which thread has that place."""
        subscript, thread = read.element.indices[axis], index(self.thread)
        others = (other for other in read.work.lanes if other != lane and other not in self.plane.repeats)
        if any(other.variable in subscript.variables for other in others):
            return False
        if axis == self.plane.row_axis:
            return self.thread not in subscript.variables
        in_next_thread = subscript.substitute({self.thread: thread + 1})
        return not lane or in_next_thread == subscript.substitute({lane.variable: _position(lane) + self.width})

    def _load(self, row: Index, column: Index, is_wanted: Index) -> Assign:
        subscripts = self._cell(row, column)
        guard = all_of(is_wanted, self.array.contains(subscripts))
        return Assign(self._register(row, column), Element(self.array.dtype, self.array.name, tuple(subscripts), guard))
