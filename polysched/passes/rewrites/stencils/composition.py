"""A run of sweeps as one piecewise definition of each result, from the arrays as they are before the run.

    q[i] = p[i]                         0 <= i < N
    p[i] = q[i - 1] + q[i + 1]          0 < i < N - 1           p'[i] = p[0] + p[2]             if i == 0
    p[0] = p[1]                                                         p[i - 1] + p[i + 1]     if 0 < i < N - 1

A read gives way to the value of the last sweep that has the cell. isl finds, once for each read, which sweeps can be
the last. The rest is substitution, and a value that is needed twice is one expression.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import islpy as isl

from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, from_set, to_map, to_set
from polysched.model.arrays import Array
from polysched.model.expressions import (
    Apply,
    Element,
    Expression,
    IndexValue,
    constant,
    loads_of,
    postorder,
    rewrite,
    substitute,
    where,
    with_parts,
)
from polysched.model.index import TRUE, Index, all_of, at_least, index, less, negation
from polysched.model.rewrite import Origin
from polysched.model.state import State, memoized
from polysched.model.statements import Assign, Statement
from polysched.model.tree import Loop, Place
from polysched.passes.rewrites.stencils.sweeps import (
    Sweep,
    bounds,
    check_consecutive,
    clocks,
    coordinates,
    is_affine,
    is_plain,
    reached,
    sweep_at,
)
from polysched.passes.rewrites.stencils.wrapping import neighbour, wrapped_offset
from polysched.polyhedra.sets import SET, one_piece, shifted, union

# Stencils of stencils multiply. Past so many values of sweeps, the kernel would take minutes to compile.
MOST_VALUES = 2000
# An axis that is no longer may count fields, such as the velocities of a lattice.
MOST_FIELDS = 27
# So many cells from the end of a grid count as its edge.
EDGE_CELLS = 3

Cell = tuple[Index, ...]
# Where a read may get its value, the first that applies: a condition, and the number of a sweep. None is memory.
_Cases = list[tuple[Index, int | None]]


@dataclass(frozen=True)
class Piece:
    """`target = value` at each of the `points`, `{ [the loops around, a coordinate for each of the axes] }`."""

    axes: tuple[int, ...]
    points: isl.Set
    target: Element
    value: Expression
    origins: list[Origin]


class Composition:
    """The statements at `places`, in one iteration of the loops `around` them. Each is a sweep or a fold.

    `results` has the pieces of each array that is still needed after the run: one, or one for each of its fields.
    `folds` has each fold's new value. Those that are `clashing` are read where they are written.
    """

    def __init__(self, state: State, places: Sequence[Place], around: tuple[Loop, ...]) -> None:
        self.state, self.clocks = state, clocks(len(around))
        self.members = {place.leaf.statement for place in places}
        self.sweeps: list[Sweep] = []
        folds: dict[Statement, int] = {}
        self._around = around
        for place in places:
            statement = state.statements[place.leaf.statement]
            if place.is_marked or not is_plain(state, place):
                raise IllegalSchedule(f"needs statements under plain loops and no mark, unlike {statement.name}")
            if is_fold(statement):
                folds[statement] = len(self.sweeps)
            else:
                self.sweeps.append(sweep_at(state, place, around))
        if not self.sweeps:
            raise IllegalSchedule("needs a sweep over a grid")
        check_consecutive(state, places, around)
        self._totals = {fold.accesses[-1].array: fold.name for fold in folds}
        self._check_reads()
        self.times = self._common_times()
        self.written = {name: self._cells_written(name) for name in dict.fromkeys(one.array for one in self.sweeps)}

        self._values: dict[tuple[int, Cell], Expression] = {}
        self._cases = cache(self._cases_in_sweep)
        self._dropped = set[str]()
        self.folds = {statement.name: self._fold(statement, before) for statement, before in folds.items()}
        needed = [name for name in self.written if self._is_needed(name)]
        self._dropped = self.written.keys() - needed
        self.results = {name: list(self._pieces(state.arrays[name])) for name in needed}
        if not self.results and not self.folds:
            raise IllegalSchedule("has nothing to do: nothing uses what the sweeps write")
        self.clashing = [name for name in self.results if self._clashes(name)]
        for name in self.clashing:
            if box := self._box_with_edges(name):
                self.written[name] = box
                self.results[name] = list(self._pieces(state.arrays[name]))

    def names(self, axes: Sequence[int]) -> list[str]:
        """The variables of a piece."""
        return [*self.clocks, *(coordinates(max(axes, default=0) + 1)[axis] for axis in axes)]

    def during(self, cells: isl.Set) -> isl.Set:
        """`{ [the loops around, cell] }`"""
        return self.times.flat_product(cells)

    def _check_reads(self) -> None:
        for statement in map(self.state.statements.__getitem__, sorted(self.members)):
            for element in (access.element for access in statement.accesses if access.element):
                if self._totals.get(element.array, statement.name) != statement.name:
                    raise IllegalSchedule(f"needs all of {element.array} before {statement.name}", array=element.array)
                if not is_affine(element) or self.state.arrays[element.array].overlap:
                    raise IllegalSchedule(f"cannot tell which cells of {element.array} {statement.name} uses")

    def _common_times(self) -> isl.Set:
        count = len(self.clocks)
        times = union(s.instances.project_out(SET, count, s.instances.dim(SET) - count) for s in self.sweeps)
        for sweep in self.sweeps:
            if not times.flat_product(sweep.cells).is_subset(sweep.instances):
                raise IllegalSchedule(f"needs the same cells at each time, unlike {sweep.statement}")
        return times

    def _cells_written(self, array: str) -> isl.Set:
        """A grid and its edges are one box, which isl does not find by itself. All that follows is quicker with it."""
        cells = union(sweep.cells for sweep in self.sweeps if sweep.array == array)
        if (inside := bounds(self.state.arrays[array])).is_affine:
            cells = cells.intersect(to_set(inside, None, coordinates(cells.dim(SET)))).coalesce()
        box = one_piece(cells)
        return box if box.is_subset(cells) else cells

    def _box_with_edges(self, array: str) -> isl.Set | None:
        """The whole array, or else the box around the written cells, if only cells at its edges are missing.

        Those then keep their values. A spare that lacked them would make each read a choice between two buffers. And
        with some of its faces, a volume is many pieces to isl.
        """
        cells, inside = self.written[array], bounds(self.state.arrays[array])
        if not inside.is_affine:
            return None
        rank = cells.dim(SET)
        whole = to_set(inside, None, coordinates(rank)).intersect_params(one_piece(cells.params()))
        for box in whole, one_piece(cells).intersect(whole):
            inner = box
            for axis, distance in product(range(rank), (-EDGE_CELLS, EDGE_CELLS)):
                inner = inner.intersect(shifted(box, [distance * (other == axis) for other in range(rank)]))
            if not inner.is_empty() and inner.is_subset(cells):
                return None if cells.n_basic_set() == 1 and box.is_subset(cells) else box
        return None

    def _is_needed(self, array: str) -> bool:
        """Whether the caller, another statement or the next iteration may read what the run leaves in the array."""
        if self.state.arrays[array].role != "temporary":
            return True
        for name in {place.leaf.statement for place in users(self.state, array)} - self.members:
            if any(access.array == array and not access.writes for access in self.state.statements[name].accesses):
                return True
        for number, sweep in enumerate(self.sweeps):
            for read in (read for read in loads_of(sweep.value) if read.array == array):
                if self._cases(number, read)[-1][1] is None and self._sees_old_values(number, read):
                    return True
        return any(read.array == array for value in self.folds.values() for read in loads_of(value))

    def _sees_old_values(self, number: int, read: Element) -> bool:
        """Whether a sweep reads a cell that only it or a later one writes."""
        sweep = self.sweeps[number]
        cells = reached(read, sweep.instances, self._variables(sweep)).range()
        for earlier in (one for one in self.sweeps[:number] if one.array == read.array):
            cells = cells.subtract(earlier.cells)
        return not cells.is_disjoint(self.written[read.array])

    def _clashes(self, array: str) -> bool:
        """Whether any instance reads a cell of the array that another writes."""
        if any(read.array == array for value in self.folds.values() for read in loads_of(value)):
            return True
        for piece in (piece for pieces in self.results.values() for piece in pieces):
            for read in (read for read in loads_of(piece.value) if read.array == array and read is not piece.target):
                if not reached(read, piece.points, self.names(piece.axes)).range().is_disjoint(self.written[array]):
                    return True
        return False

    def _variables(self, sweep: Sweep) -> list[str]:
        return [*self.clocks, *coordinates(len(sweep.target.subscripts))]

    def _cases_in_sweep(self, number: int, read: Element) -> _Cases:
        sweep = self.sweeps[number]
        return self._last_writers(number, read, sweep.instances, self._variables(sweep))

    def _last_writers(self, before: int, read: Element, points: isl.Set, names: Sequence[str]) -> _Cases:
        """Among the sweeps `before` a number, for a read at `points`. The conditions need only be right there."""
        writers = [number for number in range(before) if self.sweeps[number].array == read.array]
        if not writers:
            return [(TRUE, None)]
        left = everywhere = reached(read, points, names)
        cases = _Cases()
        for number in reversed(writers):
            cells = self.sweeps[number].cells
            if left.intersect_range(cells).is_empty():
                continue
            if (rest := left.subtract_range(cells)).is_empty():
                return [*cases, (TRUE, number)]
            cases.append((from_set(everywhere.intersect_range(cells).domain(), names, points), number))
            left = rest
        return [*cases, (TRUE, None)]

    def _value(self, number: int, cell: Cell) -> Expression:
        """What a sweep gives to a cell. It means nothing unless the sweep has that cell."""
        if (number, cell) not in self._values:
            if len(self._values) > MOST_VALUES:
                raise IllegalSchedule(f"would evaluate the sweeps more than {MOST_VALUES} times for each cell")
            sweep, at = self.sweeps[number], dict(zip(coordinates(len(cell)), cell, strict=True))
            reads = {}
            for read in loads_of(sweep.value):
                # A write under a flag keeps the cell, and `exit_of` sees that only if it is named alike.
                source = cell if read is sweep.target else tuple(s.substitute(at) for s in read.indices)
                reads[read] = self._read(read, source, self._cases(number, read), at)
            self._values[number, cell] = _without_decided(with_parts(sweep.value, reads, at))
        return self._values[number, cell]

    def _read(self, read: Element, cell: Cell, cases: _Cases, at: Mapping[str, Index]) -> Expression:
        """The value of a read of `cell`, whose guard and `cases` are taken `at` some values."""
        guard, taken = read.guard.substitute(at), []
        if cases == [(TRUE, None)]:
            return Element(read.dtype, read.array, cell, guard)
        for condition, number in ((condition.substitute(at), number) for condition, number in cases):
            if not condition.is_constant or condition.constant:
                value = Element(read.dtype, read.array, cell) if number is None else self._value(number, cell)
                taken.append((condition, value))
            if condition == TRUE:
                break
        value = taken.pop()[1]
        for condition, then in reversed(taken):
            value = where(condition, then, value)
        return where(guard, value, constant(0, read.dtype))

    def _fold(self, fold: Statement, before: int) -> Expression:
        assert isinstance(fold.body, Assign)
        points, reads = self.state.sizes.given(fold.domain).reset_tuple_id(), {}
        for read in loads_of(fold.body.value):
            cases = self._last_writers(before, read, points, fold.iterators)
            reads[read] = self._read(read, tuple(read.indices), cases, {})
        (place,) = self.state.places_of(fold.name)
        times = (from_function(value, fold.iterators) for value in place.values(self._around))
        value = substitute(with_parts(fold.body.value, reads), dict(zip(self.clocks, times, strict=True)))
        return self._made_safe(value, points, list(fold.iterators))

    def _pieces(self, array: Array) -> Iterator[Piece]:
        fields = self._field_axes(array)
        axes = tuple(axis for axis in array.memory_order if axis not in fields)
        names, everywhere = self.names(axes), list(map(index, coordinates(len(array.shape))))
        for field in product(*(range(array.shape[axis].constant) for axis in fields)):
            cell = [index(field[fields.index(axis)]) if axis in fields else at for axis, at in enumerate(everywhere)]
            target = Element(array.dtype, array.name, tuple(cell))
            grid = to_map(cell, None, names[len(self.clocks) :]).intersect_range(self.written[array.name]).domain()
            if not (points := self.during(grid).coalesce()).is_empty():
                piece = self._piece(target, axes, points)
                pushed = self._pushed(piece)
                yield piece if pushed is target else self._piece(pushed, axes, points)

    def _piece(self, target: Element, axes: tuple[int, ...], points: isl.Set) -> Piece:
        names, cell = self.names(axes), tuple(target.indices)
        cases = self._last_writers(len(self.sweeps), target, points, names)
        origins, unclaimed, at = [], TRUE, dict(zip(coordinates(len(cell)), cell, strict=True))
        for condition, number in cases:
            if number is None:  # The last case: a copy of the cell, which stands for no old instance.
                break
            point = tuple(value.substitute(at) for value in self.sweeps[number].point)
            origins.append(Origin(self.sweeps[number].statement, point, all_of(unclaimed, condition)))
            unclaimed = all_of(unclaimed, negation(condition))
        return Piece(axes, points, target, self._made_safe(self._read(target, cell, cases, {}), points, names), origins)

    def _field_axes(self, array: Array) -> list[int]:
        """The short axes along which the statements name each position of such an array by a constant."""
        named: dict[int, set[int]] = {}
        for access in (access for name in self.members for access in self.state.statements[name].accesses):
            if access.element and self.state.arrays[access.array].shape == array.shape:
                for axis, subscript in enumerate(access.element.indices):
                    named.setdefault(axis, set()).update([subscript.constant] * subscript.is_constant)
        short = {axis: n.constant for axis, n in enumerate(array.shape) if n.is_constant and n.constant <= MOST_FIELDS}
        fields = [axis for axis, count in short.items() if len(named[axis]) >= max(count - 1, 1)]
        return fields[: len(array.shape) - 1][:1]

    def _pushed(self, piece: Piece) -> Element:
        """The cell to compute at a point, so that most reads are of the point itself.

        Fields that move in different directions then share what they are computed from.
        """
        array, names, cell = self.state.arrays[piece.target.array], self.names(piece.axes), piece.target.indices
        reads = [read for read in loads_of(piece.value) if len(read.subscripts) == len(cell)]
        for axis in piece.axes if len(reads) > 1 and len(piece.axes) < len(cell) else ():
            ((subscript, count),) = Counter(read.indices[axis] for read in reads).most_common(1)
            offset = wrapped_offset(subscript, cell[axis], array.shape[axis], piece.points, names)
            if offset and 2 * count > len(reads):
                # isl takes a remainder in one piece, but only by a constant.
                at, extent = cell[axis], array.shape[axis]
                cell[axis] = (at - offset) % extent if extent.is_constant else neighbour(at, -offset, extent)
        pushed = replace(piece.target, subscripts=tuple(cell))
        if pushed is piece.target:
            return pushed
        covered = (reached(target, piece.points, names).range() for target in (piece.target, pushed))
        return pushed if isl.Set.is_equal(*covered) else piece.target

    def _made_safe(self, value: Expression, points: isl.Set, names: list[str]) -> Expression:
        """Both sides of a choice are evaluated, so a read gets a guard unless it is in bounds at all the `points`."""

        @cache
        def simplest(subscript: Index, extent: Index) -> Index:
            moving = sorted(subscript.variables.intersection(names))
            if len(moving) != 1 or next(subscript.calls(), None) is None:
                return subscript
            offset = wrapped_offset(subscript, index(moving[0]), extent, points, names)
            return subscript if offset is None else neighbour(index(moving[0]), offset, extent)

        @cache
        def unless_certain(condition: Index) -> Index:
            if not condition.is_affine:
                raise IllegalSchedule("needs arrays with affine extents")
            return TRUE if points.is_subset(to_set(condition, None, names)) else condition

        def safe(node: Expression) -> Expression:
            if not isinstance(node, Element) or node.array in self._totals:
                return node
            shape = self.state.arrays[node.array].shape
            cell = tuple(map(simplest, node.indices, shape))
            tests = (
                test for at, extent in zip(cell, shape, strict=True) for test in (at_least(at, 0), less(at, extent))
            )
            guard = all_of(node.guard, *map(unless_certain, tests))
            if node.array in self._dropped:  # Only the cells that no sweep writes still hold values.
                axes = coordinates(len(cell))
                is_written = from_set(self.written[node.array], axes).substitute(dict(zip(axes, cell, strict=True)))
                guard = all_of(guard, negation(is_written))
            return Element(node.dtype, node.array, cell, guard)

        return rewrite(value, safe)


@memoized
def composed(state: State, statements: tuple[str, ...], around: tuple[Loop, ...]) -> Composition:
    return Composition(state, [place for place in state.places if place.leaf.statement in statements], around)


def is_fold(statement: Statement) -> bool:
    """Whether it joins a term to one element for the whole of a grid, or for each iteration of the loops around."""
    update = update_of(statement.body)
    if update is None:
        return False
    # Those of the loops around come first, and each subscript has one of them.
    around = statement.iterators[: len(update.target.subscripts)]
    moving = [at.variables.intersection(statement.iterators) for at in update.target.indices]
    return len(around) < len(statement.iterators) and moving == [{name} for name in around]


def _without_decided(value: Expression) -> Expression:
    """`value` without the choices whose conditions have become constants."""

    def chosen(node: Expression) -> Expression:
        match node:
            case Apply(_, "where", (IndexValue(_, condition), then, otherwise)) if condition.is_constant:
                return then if condition.constant else otherwise
        return node

    is_decided = any(chosen(node) is not node for node in postorder([value]))
    return rewrite(value, chosen) if is_decided else value
