"""What one iteration of a loop does to the few numbers that it hands to the next.

The body is run on symbols, with its short inner loops written out and its scratch values substituted:

    for t in range(2, N):                       variables   y1 = y[1], y2 = y[0]
        d = x[t] - y[t - 2]             ->      next        y1, y2 = y1 + (x[t] - y2), y1
        y[t] = y[t - 1] + d                     stores      y[t] = y1 + (x[t] - y2)

A variable is an element that every iteration updates, or one that was written a fixed number of iterations ago.
Expressions are in terms of `TIME` and of the `outer_names` of the loops around.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import islpy as isl

from polysched.analysis.exits import is_endless
from polysched.analysis.liveness import users
from polysched.analysis.spans import in_variables, is_longer, loop_spans, loop_values, outer_names, steps_from
from polysched.errors import IllegalSchedule
from polysched.model.affine import from_function, from_set, to_sizes
from polysched.model.dtypes import ACCUMULATORS, BOOL
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    IndexValue,
    Scalar,
    constant,
    postorder,
    rewrite,
    substitute,
    where,
)
from polysched.model.index import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Index,
    all_of,
    any_of,
    at_least,
    equal,
    index,
    maximum,
    minimum,
    negation,
)
from polysched.model.state import State, memoized
from polysched.model.statements import Assign, substituted
from polysched.model.tree import Leaf, Loop, Node, children, loops, statement_names
from polysched.model.tree import Sequence as Nodes
from polysched.polyhedra.sets import SET

# Numbers the iterations, in the direction in which the source's own variable rises.
TIME = "@time"
# An iteration has at most so many statement instances, and looks at most so many iterations back.
MOST_INSTANCES, MOST_LAG = 256, 16


@dataclass(frozen=True)
class Variable:
    """`value` stands for it at the start of an iteration, and `next` is what the iteration leaves.

    It starts as `initial`, which is guarded where the loop never looks at it. If it `is_stored`, its `home` is to get
    its last value.
    """

    value: Scalar
    next: Expression
    initial: Element
    is_stored: bool

    @property
    def home(self) -> Element:
        return replace(self.initial, guard=TRUE)


@dataclass(frozen=True)
class Times:
    """`TIME` runs by a `step` of 1 or -1 through the values that are at least all `lows` and at most all `highs`.

    Those may vary with the loops around, within the `length` values from `lowest` on.
    """

    lows: tuple[Index, ...]
    highs: tuple[Index, ...]
    step: int
    lowest: Index
    length: Index

    @property
    def first(self) -> Index:
        return maximum(*self.lows) if self.step > 0 else minimum(*self.highs)

    @property
    def last(self) -> Index:
        return minimum(*self.highs) if self.step > 0 else maximum(*self.lows)

    def reach(self, time: Index, step: int) -> Index:
        """Whether they go as far as `time`, upwards or downwards."""
        return all_of(*(at_least((end - time) * step, 0) for end in (self.highs if step > 0 else self.lows)))

    def contain(self, time: Index) -> Index:
        return all_of(self.reach(time, -1), self.reach(time, 1))


@dataclass(frozen=True)
class Recurrence:
    """A loop inside the `outer` ones.

    Each iteration makes its `stores`, which no other one reads except as a variable. It may first read what it then
    overwrites: those are the `overwritten` elements. Nothing outside the loop uses the `scratch` arrays.
    """

    outer: tuple[Loop, ...]
    times: Times
    variables: tuple[Variable, ...]
    stores: tuple[Assign, ...]
    overwritten: tuple[Element, ...]
    scratch: frozenset[str]

    @cached_property
    def nodes(self) -> list[Expression]:
        """All that an iteration computes."""
        return postorder([*(variable.next for variable in self.variables), *(store.value for store in self.stores)])

    @property
    def moving(self) -> list[Element]:
        """The elements that are others in each iteration, the written ones first."""
        elements = [*(store.target for store in self.stores), *(x for x in self.nodes if isinstance(x, Element))]
        return [x for x in elements if not x.children and any(TIME in at.variables for at in x.indices)]

    def sources(self, variable: Variable) -> list[Variable]:
        """The variables whose values reach one, in any number of iterations. It is among them if it feeds back."""
        found, reads = set[Expression](), [variable]
        while reads:
            nodes = set(postorder(one.next for one in reads)) - found
            found |= nodes
            reads = [one for one in self.variables if one.value in nodes]
        return [one for one in self.variables if one.value in found]


def depending_on_any(values: Sequence[Expression], nodes: Sequence[Expression]) -> set[Expression]:
    """`values`, and those of `nodes` that are computed from one. `nodes` has children ahead of their parents."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.children):
            found.add(node)
    return found


def guarded(root: Expression, condition: Index) -> Expression:
    """`root`, which reads memory only where `condition` holds."""
    return rewrite(root, lambda x: replace(x, guard=all_of(x.guard, condition)) if isinstance(x, Element) else x)


@memoized
def recurrence_in(state: State, loop: Loop) -> Recurrence:
    """Raises `IllegalSchedule` unless all that the loop hands on is in variables."""
    if any(not inner.is_serial or len(inner.dims) > 1 for inner in loops(loop)) or is_endless(state, loop):
        raise IllegalSchedule(f"needs plain serial loops with a bound, unlike {loop.name}")
    for name in statement_names(loop):
        if not isinstance(state.statements[name].body, Assign) or len(state.leaves[name]) > 1:
            raise IllegalSchedule(f"needs assignments that are each in one place, unlike {name}")
    for place in state.places_under(loop):
        if is_longer(state, place.loops[place.loops.index(loop) + 1 :], MOST_INSTANCES):
            raise IllegalSchedule(f"needs inner loops of a constant extent, and at most {MOST_INSTANCES} iterations")
    return _Execution(state, loop).recurrence()


def _bounds(values: isl.Set) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
    """The lower and the upper bounds of a set of one dimension. Its least and greatest values would have cases."""
    hull = values.remove_divs().simple_hull()
    own = [constraint for constraint in hull.get_constraints() if constraint.involves_dims(SET, 0, 1)]
    if not values.is_equal(isl.Set.from_basic_set(hull)) or any(constraint.is_equality() for constraint in own):
        return (from_function(values.dim_min(0).coalesce()),), (from_function(values.dim_max(0).coalesce()),)
    lows, highs = [], []
    for constraint in own:
        if constraint.is_lower_bound(SET, 0):
            lows.append(from_function(isl.PwAff.from_aff(constraint.get_bound(SET, 0).ceil()), [TIME]))
        else:
            highs.append(from_function(isl.PwAff.from_aff(constraint.get_bound(SET, 0).floor()), [TIME]))
    return tuple(lows), tuple(highs)


@dataclass(frozen=True)
class _Instance:
    """A statement in one iteration of the inner loops. `fixed` has the `TIME`, if it runs at only one."""

    body: Assign
    condition: Index
    fixed: Mapping[str, Index]


@dataclass
class _Cell:
    """An element that an iteration writes. So far it has been given `value`, in the iterations that are `written`."""

    element: Element
    value: Expression | None = None
    written: Index = FALSE

    @property
    def slopes(self) -> list[Index | None]:
        return [subscript.slope(TIME) for subscript in self.element.indices]

    @property
    def moves(self) -> bool:
        return any(slope != ZERO for slope in self.slopes)


class _Execution:
    """Runs one iteration on symbols. `symbols` has one for each cell and lag that is read; a steady cell has lag 1."""

    def __init__(self, state: State, loop: Loop) -> None:
        self.state, self.loop = state, loop
        self.cells: list[_Cell] = []
        self.symbols: dict[tuple[Element, int], Scalar] = {}
        # Each read of what a cell held so many iterations ago, with the condition under which it happens.
        self.lookups: list[tuple[_Cell, int, Index]] = []
        self.checks: set[Expression] = set()

        (span,), (self.counter,) = loop_spans(state, loop), outer_names([loop])
        values = loop_values(state, loop).coalesce()
        step = -1 if span.stride == 1 and self._counts_down() else 1
        # The loop's own value, at each time.
        self.count, lowest = index(TIME) * step, span.first if step > 0 else ONE - span.first - span.extent
        if span.stride > 1:
            lowest = ZERO
            self.count, values = span.first + index(TIME) * span.stride, steps_from(values, span.first, span.stride)
        self.times = Times(*_bounds(values if step > 0 else values.neg()), step, lowest, span.extent)
        self.domain = state.sizes.given(to_sizes(self.times.contain(index(TIME))).intersect(values.params()))

    def recurrence(self) -> Recurrence:
        instances = []
        for instance in self._instances(self.loop.child, {self.counter: self.count}):
            instances.append(instance)
            if len(instances) > MOST_INSTANCES:
                raise IllegalSchedule(f"needs at most {MOST_INSTANCES} statement instances in an iteration")
        # `y[0] = ...` in the first iteration is the cell `y[t]` of the others.
        for instance in sorted(instances, key=lambda one: bool(one.fixed)):
            self._add_cell(instance)
        for instance in instances:
            self._run(instance)

        # A temporary that only this loop uses is not stored, unless a later run of the loop reads it.
        local = {cell.element.array for cell in self.cells if self._is_local(cell.element.array)}
        while True:
            found = self._without_stores(local)
            reads = [*(x for x in found.nodes if isinstance(x, Element)), *(one.initial for one in found.variables)]
            if not (needed := local & {read.array for read in reads if read.guard != FALSE}):
                break
            local -= needed
        self._check_faults(found)
        return replace(found, scratch=frozenset(local - {read.array for read in reads}))

    def _without_stores(self, local: set[str]) -> Recurrence:
        """The recurrence, if nothing needs what it writes to the `local` arrays."""
        kept = [cell for cell in self.cells if cell.element.array not in local]
        stores, results = [self._store(cell) for cell in kept if cell.moves], [x for x in kept if not x.moves]
        variables = self._variables([*(store.value for store in stores), *map(self._final, results)], local)
        stored = {variable.home for variable in variables if variable.is_stored}
        for cell in (cell for cell in results if cell.element not in stored):
            stores.append(Assign(replace(cell.element, guard=equal(index(TIME), self.times.last)), self._final(cell)))

        outer = self.state.places_under(self.loop)[0].loops_above(self.loop)
        found = Recurrence(outer, self.times, variables, tuple(stores), (), frozenset())
        overwritten = (node for node in found.nodes if isinstance(node, Element) and self._find(node, {}))
        return replace(found, overwritten=tuple(overwritten))

    def _counts_down(self) -> bool:
        places = self.state.places_under(self.loop)
        slopes = {at.slope(self.counter) for place in places for at in self._in_loops(place.leaf)[1].values()}
        return slopes - {ZERO} == {index(-1)}

    def _in_loops(self, leaf: Leaf) -> tuple[isl.Set, dict[str, Index]]:
        (place,) = self.state.places_under(leaf)
        values = dict(zip(outer_names(place.loops), place.values(place.loops), strict=True))
        return in_variables(place, values, self.state)

    def _instances(self, node: Node, values: dict[str, Index]) -> Iterator[_Instance]:
        if isinstance(node, Leaf):
            points, iterators = self._in_loops(node)
            condition = self._simplified(from_set(points).substitute(values))
            if condition != FALSE:
                body = substituted(substituted(self.state.statements[node.statement].body, iterators), values)
                assert isinstance(body, Assign)
                yield _Instance(body, condition, self._only_time(condition))
        elif isinstance(node, Loop):
            (span,), (counter,) = loop_spans(self.state, node), outer_names([node])
            if not span.extent.is_constant:
                raise IllegalSchedule(f"needs inner loops of a constant extent, unlike {node.name}")
            for position in range(span.extent.constant):
                value = span.first.substitute(values) + position * span.stride
                yield from self._instances(node.child, values | {counter: value})
        elif isinstance(node, Nodes):
            for child in children(node):
                yield from self._instances(child, values)
        else:
            raise IllegalSchedule(f"needs a body with no marks, unlike that of {self.loop.name}")

    def _simplified(self, condition: Index) -> Index:
        """`condition`, for the iterations of the loop."""
        if condition.is_constant or not condition.is_affine:
            return condition
        points = to_sizes(condition)
        if self.domain.is_subset(points):
            return TRUE
        return FALSE if self.domain.intersect(points).is_empty() else from_set(points, known=self.domain)

    def _only_time(self, condition: Index) -> dict[str, Index]:
        """The one time at which `condition` holds, if that is among the first few."""
        for time in (self.times.first + n * self.times.step for n in range(4 * (condition != TRUE))):
            if self._implies(condition, equal(index(TIME), time)):
                return {TIME: time}
        return {}

    def _implies(self, condition: Index, other: Index) -> bool:
        return other == TRUE or self._simplified(any_of(negation(condition), other)) == TRUE

    def _add_cell(self, instance: _Instance) -> None:
        target = replace(instance.body.target, guard=TRUE)
        if target.children or target.dtype in ACCUMULATORS or self.state.arrays[target.array].overlap is not None:
            raise IllegalSchedule(f"needs plain stores with no index from data and no overlap, unlike {target.array}")
        if (found := self._find(target, instance.fixed)) is None:
            self.cells.append(_Cell(target))
        elif found[1]:
            raise IllegalSchedule(f"needs one iteration for each element that is written, unlike {target.array}")

    def _find(self, element: Element, fixed: Mapping[str, Index]) -> tuple[_Cell, int] | None:
        """The cell that `element` is, and how many iterations ago it was that. None if the loop never writes it."""
        for cell in (cell for cell in self.cells if cell.element.array == element.array):
            refusal = IllegalSchedule(
                f"needs accesses of {element.array} at most {MOST_LAG} iterations behind its stores, and none ahead"
            )
            if element.children or not all(slope is not None and slope.is_constant for slope in cell.slopes):
                raise refusal
            pairs = zip(cell.element.indices, element.indices, strict=True)
            gaps = [(written - read).substitute(fixed) for written, read in pairs]
            moves = [slope.constant * self.times.step for slope in cell.slopes if slope is not None]
            for gap, move in zip(gaps, moves, strict=True):
                if gap.is_constant and (gap.constant % move if move else gap.constant):
                    break
            else:
                for lag in range(MOST_LAG + 1):
                    if gaps == [index(lag * move) for move in moves]:
                        return cell, lag
                raise refusal
        return None

    def _run(self, instance: _Instance) -> None:
        target, condition = instance.body.target, instance.condition

        def evaluated(node: Expression) -> Expression:
            if isinstance(node, Element):
                return self._read(node, instance)
            if isinstance(node, Checked):
                if condition != TRUE:
                    is_idle = IndexValue(BOOL, negation(condition))
                    node = replace(node, valid=Apply(BOOL, "logical_or", (is_idle, node.valid)))
                self.checks.add(node)
            return node

        value = rewrite(instance.body.value, evaluated)
        found = self._find(replace(target, guard=TRUE), instance.fixed)
        assert found is not None
        cell, writes = found[0], self._simplified(all_of(condition, target.guard))
        cell.value = value if cell.value is None else where(writes, value, cell.value)
        cell.written = self._simplified(any_of(cell.written, writes))

    def _read(self, element: Element, instance: _Instance) -> Expression:
        happens = all_of(instance.condition, element.guard)
        if (found := self._find(element, instance.fixed)) is None:
            return replace(element, guard=happens)
        cell, lag = found
        if lag:
            value: Expression = self._symbol(cell, lag)
            self.lookups.append((cell, lag, happens))
        elif cell.value is not None and self._implies(happens, cell.written):
            value = cell.value
        else:
            old = replace(cell.element, guard=happens) if cell.moves else self._symbol(cell, 1)
            self.lookups.append((cell, int(not cell.moves), all_of(happens, negation(cell.written))))
            value = old if cell.value is None else where(cell.written, cell.value, old)
        return where(element.guard, value, constant(0, element.dtype))

    def _symbol(self, cell: _Cell, lag: int) -> Scalar:
        return self.symbols.setdefault((cell.element, lag), Scalar(cell.element.dtype, f"@{len(self.symbols)}"))

    def _final(self, cell: _Cell) -> Expression:
        """What the cell holds when the iteration is over."""
        assert cell.value is not None
        if cell.written == TRUE:
            return cell.value
        old = self._in_bounds(cell.element) if cell.moves else self._symbol(cell, 1)
        return where(cell.written, cell.value, old)

    def _store(self, cell: _Cell) -> Assign:
        assert cell.value is not None
        return Assign(replace(cell.element, guard=cell.written), cell.value)

    def _in_bounds(self, element: Element) -> Element:
        inside = self.state.arrays[element.array].contains(element.indices)
        return replace(element, guard=self._simplified(all_of(inside, element.guard)))

    def _initial(self, cell: _Cell, lag: int) -> Element:
        """What the cell held so many iterations before the first. What the loop never reads may be undefined."""
        first, step = self.times.first, self.times.step
        needs = [] if cell.moves else [negation(cell.written).substitute({TIME: first})]
        for other, back, happens in self.lookups:
            if other is cell and back >= lag:
                needs.append(happens.substitute({TIME: first + (back - lag) * step}))
        element = substitute(cell.element, {TIME: first - lag * step})
        return self._in_bounds(replace(element, guard=any_of(*needs)))

    def _variables(self, roots: list[Expression], local: set[str]) -> tuple[Variable, ...]:
        """Those that `roots` depend on, in this iteration or through later ones."""
        found: dict[Scalar, Variable] = {}
        cells = {cell.element: cell for cell in self.cells}
        while roots:
            nodes, roots = set(postorder(roots)), []
            for (element, lag), symbol in list(self.symbols.items()):
                if symbol in nodes and symbol not in found:
                    cell = cells[element]
                    following = self._final(cell) if lag == 1 else self._symbol(cell, lag - 1)
                    initial = self._initial(cell, lag)
                    found[symbol] = Variable(symbol, following, initial, not cell.moves and element.array not in local)
                    roots.append(following)
        order = {symbol: (list(cells).index(element), lag) for (element, lag), symbol in self.symbols.items()}
        return tuple(found[symbol] for symbol in sorted(found, key=order.__getitem__))

    def _is_local(self, array: str) -> bool:
        is_temporary = self.state.arrays[array].role == "temporary"
        return is_temporary and all(place.is_under(self.loop) for place in users(self.state, array))

    def _check_faults(self, found: Recurrence) -> None:
        """A chunk may start from wrong values before it is run again, so those must not reach a check or an address."""
        changing = depending_on_any([variable.value for variable in found.variables], found.nodes)
        if any(isinstance(node, Checked | Element) for node in changing) or not self.checks <= set(found.nodes):
            raise IllegalSchedule(
                f"needs a loop whose values go into no check and no subscript, unlike {self.loop.name}"
            )
