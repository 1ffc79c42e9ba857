"""The work in a serial loop as the threads of one block would take it: a list of phases.

    for t                               phase   rows    columns
      for j                             1       j       k, a sum
        for k: y[j] += a[j, k]*x[k]
      for i: s += y[i]*y[i]             2       i, a sum
      r = 1/sqrt(s)                     3
      for m: x[m] = r*y[m]              4       m

Rows and columns are loops that threads can share, since they are parallel or only fold terms. A thread runs any deeper
loop by itself. A phase `waits` if it needs what other threads have just done: that takes a barrier, or else a launch.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod

from polysched.analysis.accumulation import accumulation, subscripts_in_loops, target_variables
from polysched.analysis.dependences import is_parallel
from polysched.analysis.liveness import is_flag, private_loops, users, written_under
from polysched.analysis.regrouping import divisible, is_serial
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import fixed_span, keeping, loop_spans, loop_values, outer_names
from polysched.cost.operations import Operations, operations
from polysched.cost.workload import Workload
from polysched.model.arrays import Array
from polysched.model.index import ONE, ZERO, Index
from polysched.model.ranges import Ranges
from polysched.model.state import State, memoized
from polysched.model.tree import Leaf, Loop, Node, Place, children, loops


@dataclass(frozen=True)
class Axis:
    """A loop that threads can share. Unless it `is_bounded`, `most` is only an estimate. `fill` is the mean share."""

    name: str
    most: int = 1
    fill: float = 1
    is_bounded: bool = True
    is_sum: bool = False


NO_AXIS = Axis("")


@dataclass(frozen=True)
class Use:
    """An access, with its steps in elements along the rows and the columns. None stands for long or unknown ones.

    Accesses of one `form` name the same element in the same row and column. A `steady` one moves with no other loop.
    """

    array: str
    writes: bool
    row_step: int | None
    column_step: int | None
    form: tuple[Index | None, ...]
    is_steady: bool


@dataclass(frozen=True)
class Task:
    """A statement. A thread runs it so many `turns` for each of its rows and columns."""

    columns: Axis
    turns: float
    operations: Operations
    uses: tuple[Use, ...]


@dataclass(frozen=True)
class Phase:
    rows: Axis
    repeats: float
    tasks: tuple[Task, ...]
    waits: bool = True

    @property
    def columns(self) -> list[Axis]:
        return list(dict.fromkeys(task.columns for task in self.tasks if task.columns != NO_AXIS))


_ROW, _COLUMN = "@row", "@column"


@memoized
def is_shareable(state: State, loop: Loop) -> bool:
    """Whether the loop is parallel, or only folds terms into elements that no loop in it moves."""
    if len(loop.dims) > 1 or loop_spans(state, loop)[0].extent == ONE or needs_exit(state, loop):
        return False
    if is_parallel(state, loop):
        return True
    sums, inside = divisible(state, loop), outer_names(loops(loop))
    for found in (accumulation(state, loop, name) for name in sums):
        moving = (target_variables(state, place, update) for place, update in found.updates.items())
        if found.keeps_order or not all(variables.isdisjoint(inside) for variables in moving):
            return False
    return bool(sums) and not is_serial(state, [loop], sums)


class BlockWork:
    """What `top` does for one value of the `batch` loops. `time` is the serial loop that holds the most of it."""

    def __init__(self, workload: Workload, top: Loop, batch: Collection[str], time: Loop) -> None:
        self.workload, self.state = workload, workload.state
        self.top, self.batch, self.time = top, batch, time
        self.written = written_under(self.state, [top])
        self.phases = self._with_waits(list(self._phases(top, 1)))
        self._footprints: dict[tuple[str, int, float], float] = {}

    @cached_property
    def uses(self) -> dict[str, list[Use]]:
        found: dict[str, list[Use]] = {}
        for use in (use for phase in self.phases for task in phase.tasks for use in task.uses):
            found.setdefault(use.array, []).append(use)
        return found

    @cached_property
    def movable(self) -> list[Array]:
        """The arrays that are read, and that could be kept on chip."""
        state, found = self.state, []
        for name, uses in self.uses.items():
            array = state.arrays[name]
            accesses = (a for place in users(state, name) for a in state.statements[place.leaf.statement].accesses)
            is_plain = array.overlap is None and all(access.element for access in accesses if access.array == name)
            if is_plain and not is_flag(state, name) and not all(use.writes for use in uses):
                found.append(array)
        return found

    @cached_property
    def locals(self) -> set[str]:
        """The temporaries of which no value outlives an iteration of the time loop."""
        temporaries = (array.name for array in self.movable if array.role == "temporary")
        return {name for name in temporaries if self.time in private_loops(self.state, name)}

    @cached_property
    def privates(self) -> list[str]:
        """The locals of which each row has its own elements."""
        owners: dict[str, set[object]] = {}
        for phase in self.phases:
            for use in (use for task in phase.tasks for use in task.uses if use.array in self.locals):
                owners.setdefault(use.array, set()).add(_owner(use, phase) if use.row_step != 0 else None)
        return [name for name, found in owners.items() if len(found) == 1 and None not in found]

    def footprint(self, array: str, problems: int = 1, iterations: float = inf) -> float:
        """The elements in the box around what so many problems touch, in so many iterations of the time loop."""
        if (key := (array, problems, iterations)) not in self._footprints:
            self._footprints[key] = self._footprint(self.state.arrays[array], problems, iterations)
        return self._footprints[key]

    def _footprint(self, array: Array, problems: int, iterations: float) -> float:
        state, scope = self.state, self.top if iterations == inf else self.time
        ends: list[list[float]] = [[] for _ in array.shape]
        for place in (place for place in users(state, array.name) if place.is_under(scope)):
            ranges = self._ranges(place, problems, iterations)
            for access in state.statements[place.leaf.statement].accesses:
                if access.array == array.name and access.element:
                    for axis, subscript in enumerate(subscripts_in_loops(state, place, access.element.subscripts)):
                        ends[axis] += (-inf, inf) if subscript is None else ranges.interval(subscript)
        lengths = (state.sizes.ranges.interval(extent)[1] for extent in array.shape)
        widths = (max(found) - min(found) + 1 if found else 0 for found in ends)
        return prod(max(min(width, length), 1) for width, length in zip(widths, lengths, strict=True))

    def _ranges(self, place: Place, problems: int, iterations: float) -> Ranges:
        """Loops outside the block stand still. So do sizes that have no bound, except where they end a loop."""
        known = self.state.sizes.ranges
        bounds = {name: (low, high if high < inf else low) for name, (low, high) in known.bounds.items()}
        for loop in place.loops:
            count = problems if loop.name in self.batch else iterations if loop is self.time else inf
            count = count if loop.name in self.top.contents.loops else 1
            for dim, variable in enumerate(outer_names([loop])):
                first, most, stride = _range_of(self.state, loop, dim)
                start = Ranges(bounds).interval(first)[0]
                bounds[variable] = start, start + (min(count, most) - 1) * stride
        return Ranges(bounds)

    def _phases(self, node: Node, repeats: float) -> Iterator[Phase]:
        if self._depth(node) == 0:
            yield Phase(NO_AXIS, repeats, tuple(self._tasks(node, None, None, 1)))
        elif isinstance(node, Loop) and self._is_worth_sharing(node, 2):
            yield Phase(self._axis(node), repeats, tuple(self._tasks(node.child, node, None, 1)))
        else:
            for child in children(node):
                yield from self._phases(child, repeats * self._trips(node))

    def _tasks(self, node: Node, rows: Loop | None, columns: Loop | None, turns: float) -> Iterator[Task]:
        if isinstance(node, Leaf):
            (place,) = self.state.places_under(node)
            axis = self._axis(columns) if columns else NO_AXIS
            if rows and columns and axis.is_sum and self._is_part_of_sum(columns, rows):
                axis = replace(axis, is_sum=False)
            body = self.state.statements[node.statement].body
            yield Task(axis, turns, operations((body,)), tuple(self._uses(place, rows, columns)))
        elif isinstance(node, Loop) and rows and not columns and self._is_worth_sharing(node, 1):
            yield from self._tasks(node.child, rows, node, turns)
        else:
            for child in children(node):
                yield from self._tasks(child, rows, columns, turns * self._trips(node))

    def _is_part_of_sum(self, columns: Loop, rows: Loop) -> bool:
        return is_shareable(self.state, rows) and divisible(self.state, columns) <= divisible(self.state, rows)

    def _is_shareable(self, node: Node) -> bool:
        return isinstance(node, Loop) and node.name not in self.batch and is_shareable(self.state, node)

    def _depth(self, node: Node, longer_than: int = 0) -> int:
        """The most shareable loops around one statement."""
        counts = isinstance(node, Loop) and self._is_shareable(node) and self.workload.length(node) > longer_than
        return counts + max((self._depth(child, longer_than) for child in children(node)), default=0)

    def _is_worth_sharing(self, loop: Loop, axes_left: int) -> bool:
        """Not if there are enough loops inside that are much longer."""
        return self._is_shareable(loop) and self._depth(loop.child, 2 * self.workload.length(loop)) < axes_left

    def _trips(self, node: Node) -> float:
        if not isinstance(node, Loop) or node.name in self.batch:
            return 1
        return self.workload.length(node) * _fill(self.state, node)

    def _axis(self, loop: Loop) -> Axis:
        state = self.state
        is_bounded = loop_spans(state, loop)[0].extent.is_constant
        return Axis(loop.name, self.workload.length(loop), _fill(state, loop), is_bounded, not is_parallel(state, loop))

    def _uses(self, place: Place, rows: Loop | None, columns: Loop | None) -> Iterator[Use]:
        state = self.state
        roles = {loop: role for loop, role in ((rows, _ROW), (columns, _COLUMN)) if loop}
        roles |= {loop: f"@batch{n}" for n, loop in enumerate(x for x in place.loops if x.name in self.batch)}
        renamed = {outer_names([loop])[0]: Index(((role, 1),)) for loop, role in roles.items()}
        others = outer_names(x for x in place.loops if x not in roles and x.name in self.top.contents.loops)
        for access in state.statements[place.leaf.statement].accesses:
            subscripts = subscripts_in_loops(state, place, access.element.subscripts) if access.element else [None]
            form = tuple(subscript and subscript.substitute(renamed) for subscript in subscripts)
            known = [subscript for subscript in form if subscript is not None]
            address = state.arrays[access.array].address(known) if len(known) == len(form) else None
            is_steady = address is not None and address.variables.isdisjoint(others)
            yield Use(access.array, access.writes, _step(address, _ROW), _step(address, _COLUMN), form, is_steady)

    def _with_waits(self, phases: list[Phase]) -> list[Phase]:
        """The second time through, the first phases follow the last ones, as they do in a loop."""
        pending: dict[str, set[tuple[object, bool]]] = {}
        for position in [*range(len(phases))] * 2:
            phase = phases[position]
            uses = [use for task in phase.tasks for use in task.uses if use.array in self.written]
            own = [(use.array, _owner(use, phase), use.writes) for use in uses]
            waits = any(_conflicts(pending, *one) for one in own)
            pending = {} if waits else pending
            for array, owner, writes in own:
                pending.setdefault(array, set()).add((owner, writes))
            phases[position] = replace(phase, waits=waits)
        return phases


def _owner(use: Use, phase: Phase) -> object:
    """Equal for two accesses if the same row makes both for each element. None if any row may make it."""
    if phase.rows == NO_AXIS:
        return "the first thread"
    along_rows = ((axis, at) for axis, at in enumerate(use.form) if at is not None and _ROW in at.variables)
    return tuple(along_rows) or None


def _conflicts(pending: Mapping[str, set[tuple[object, bool]]], array: str, owner: object, writes: bool) -> bool:
    return any((writes or wrote) and (owner is None or owner != other) for other, wrote in pending.get(array, ()))


def _step(address: Index | None, variable: str) -> int | None:
    slope = None if address is None else address.slope(variable)
    return abs(slope.constant) if slope is not None and slope.is_constant else None


@memoized
def _range_of(state: State, loop: Loop, dim: int) -> tuple[Index, float, int]:
    """The first value that the loop ever has, the most values, and their stride."""
    span = fixed_span(loop_values(state, loop, dim), state.sizes.names)
    most = loop_spans(state, loop)[dim].extent
    is_fixed = most.is_constant and span.first == loop_spans(state, loop)[dim].first
    return span.first, state.sizes.ranges.interval(most if is_fixed else span.extent)[1], span.stride


def _fill(state: State, loop: Loop) -> float:
    """A loop whose length changes with the loops around it is taken for a triangle."""
    return 1 if is_rectangular(state, loop) else 0.5


@memoized
def is_rectangular(state: State, loop: Loop) -> bool:
    """Whether the loop has the same values in all iterations of those around it."""
    values = loop_values(state, loop)
    if loop_spans(state, loop)[0].first.variables - {*state.sizes.names} or loop_spans(state, loop)[0].extent == ZERO:
        return False
    return keeping(values, state.sizes.names).intersect_params(values.params()).is_subset(values)
