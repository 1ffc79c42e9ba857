"""Expand a `Pack` mark: operands go to panels in shared memory, and from there to each thread's registers.

A panel is indexed by the statement's iterators and not by an array's subscripts. So it needs no footprint, and holds
a transposed operand, the windows of a convolution or the values of a producer all alike.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from math import gcd, isinf, prod

import islpy as isl

from polysched.analysis.alignment import is_aligned, vector_start
from polysched.analysis.contractions import shared_parts
from polysched.analysis.progressions import Lane
from polysched.analysis.spans import Span, without
from polysched.analysis.steady_reads import steady_operands
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.memory.fragments import fragment
from polysched.lower.gpu.memory.zero_fill import without_zero_padding
from polysched.lower.gpu.thread_mapping import WARP, ThreadMapping
from polysched.lower.lowered import Item, Work, box, numbered, with_works, works
from polysched.model import expressions
from polysched.model.affine import from_set, to_sizes
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.dtypes import BOOL
from polysched.model.expressions import Apply, Checked, Element, Expression, IndexValue
from polysched.model.index import ONE, TRUE, ZERO, Index, all_of, index, less, negation
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign
from polysched.model.tree import Mark, Place
from polysched.polyhedra.sets import SET

# An operand that is stored transposed is fetched in runs of so many elements: a sector, and few enough to miss banks.
TRANSPOSED_RUN = 8
# Stands for a size, to tell along which iterator an operand's elements lie closest.
_LARGE = 1 << 10

# Each iterator of a statement, in terms of the kernel's variables.
_Iterators = Mapping[str, Index]


@dataclass(frozen=True)
class _PanelAxis:
    """The values of an iterator under the mark. A piece of work reads the one at `position`."""

    iterator: str
    span: Span
    position: Index
    is_serial: bool

    @property
    def extent(self) -> int:
        return self.span.extent.constant


def packed(items: Sequence[Item], mark: Mark, mapping: ThreadMapping, allocator: Allocator) -> tuple[Item, ...]:
    """`items` on panels, after the work that fills those."""
    packer = _Packer(items, mapping, allocator)
    for place in mapping.state.places_under(mark):
        packer.add(place)
    if not packer.fills:
        raise IllegalSchedule(
            "finds no operand that threads or lanes have in common, and that the kernel only reads",
            detail="Bind the loops around it first, as map_warps does.",
        )
    return (*packer.loads, *packer.fills, *packer.items)


class _Packer:
    def __init__(self, items: Sequence[Item], mapping: ThreadMapping, allocator: Allocator) -> None:
        self.items, self.mapping, self.allocator = tuple(items), mapping, allocator
        self.state, self.fills, self.loads = mapping.state, list[Work](), list[Work]()
        self.threads = mapping.thread_extents("fill a panel")
        self.serial = {loop.variable for _, loops in works(items) for loop in loops}
        # The operands that are on chip already, in terms of the kernel's variables, by where they are needed.
        self.packed: list[tuple[Expression, isl.Set, Element]] = []

    def add(self, place: Place) -> None:
        """Pack the operands of one leaf."""
        statement, instances = self.state.statements[place.leaf.statement], place.leaf.instances
        if not isinstance(statement.body, Assign) or self.state.sizes.given(instances).is_empty():
            return
        where, at = self.mapping.in_variables(place)
        spread = {**self.threads, **{lane.variable: lane.extent for lane in self.mapping.lanes[place]}}
        spanned = self.serial | spread.keys()
        ranges = Ranges.of_sizes(without(where, spread))
        for name, extent in spread.items():
            ranges = ranges.between(name, 0, extent - 1)
        moving = {name for name, value in at.items() if value.variables & spanned}
        changing = {name for name in moving if at[name].variables & self.serial}
        uniform = without(where, sorted(spanned)).remove_divs().coalesce()

        def spread_of(names: Set[str]) -> set[str]:
            return {variable for name in names & moving for variable in at[name].variables & spread.keys()}

        def is_shared(used: Set[str]) -> bool:
            """Whether a value of these variables changes in the loop, and several threads or lanes use it."""
            return bool(used & moving and spread_of(moving) - spread_of(used))

        def is_operand(used: Set[str]) -> bool:
            """Whether it is shared, or is a thread's own and the same throughout the loops."""
            return is_shared(used) or bool(changing and len(used & moving) == 1 and used.isdisjoint(changing))

        steady = steady_operands(self.state, place, self.mapping.places, self.mapping.region.host)
        for operand in shared_parts(self.state, statement.body.value, self.mapping.written, is_operand, steady):
            own = expressions.substitute(operand, at)
            users = [work for work, _ in works(self.items) if work.where.is_equal(where) and _computes(work, own)]
            if not users:
                continue
            used = [name for name in statement.iterators if name in expressions.variables_of(operand)]
            element = next((x for value, there, x in self.packed if value is own and there.is_equal(where)), None)
            needed = _projected(instances, statement.iterators, used)
            if element is None and not is_shared(set(used)):
                element = self._held(operand, {x: at[x] for x in used}, needed, users[0].lanes, uniform)
            elif element is None:
                axes = [self._axis(name, at[name], spanned, ranges) for name in used if name in moving]
                element = self._in_panel(operand, axes, {x: at[x] for x in used}, needed, uniform)
            self.packed.append((own, where, element))
            self.items = with_works(self.items, {work: self._reading(work, own, element) for work in users})

    def _in_panel(
        self, operand: Expression, axes: list[_PanelAxis], at: _Iterators, needed: Index, uniform: isl.Set
    ) -> Element:
        axes = sorted(axes, key=lambda axis: not axis.is_serial)
        origin = expressions.loads_of(operand)[-1].array
        panel = self.allocator.dense(origin, "panel", operand.dtype, [axis.extent for axis in axes], "shared")
        self.allocator.panels.add(panel.name)
        self.fills.append(self._fill(panel, operand, axes, at, needed, uniform))
        return Element(panel.dtype, panel.name, tuple(axis.position for axis in axes))

    def _held(
        self, operand: Expression, at: _Iterators, needed: Index, lanes: Sequence[Lane], uniform: isl.Set
    ) -> Element:
        """A register for each lane that the operand moves with. As in a panel, all of them get a value."""
        value = expressions.substitute(operand, at)
        own = tuple(lane for lane in lanes if lane.variable in expressions.variables_of(value))
        held = self.allocator.by_lanes(expressions.loads_of(operand)[-1].array, "own", operand.dtype, own)
        self.allocator.panels.add(held.array)
        everyone = uniform.intersect(box([*self.threads.items(), *((lane.variable, lane.extent) for lane in own)]))
        guard = from_set(to_sizes(needed.substitute(at)), known=self.state.sizes.given(everyone))
        self.loads.append(Work((Assign(held, _guarded(value, guard)),), everyone, own))
        return held

    def _axis(self, iterator: str, value: Index, spanned: Set[str], ranges: Ranges) -> _PanelAxis:
        part = value.terms_in(spanned)
        low, high = ranges.interval(part)
        if isinf(high - low):
            raise IllegalSchedule(
                f"needs a panel of constant size, but {iterator} grows with the sizes there",
                detail="Tile the loops, and pack at a tile loop.",
            )
        stride = gcd(*(factor for _, factor in part.terms))
        span = Span(value - part + int(low), stride, index(int(high - low) // stride + 1))
        return _PanelAxis(iterator, span, (part - int(low)) // stride, not part.variables.isdisjoint(self.serial))

    def _fill(
        self, panel: Array, operand: Expression, axes: list[_PanelAxis], at: _Iterators, needed: Index, uniform: isl.Set
    ) -> Work:
        """The work that writes all of the panel. It loads only where some instance needs the operand."""
        names = {axis.iterator: f"@panel{n}" for n, axis in enumerate(axes)}
        at = {**at, **{a.iterator: a.span.first + index(names[a.iterator]) * a.span.stride for a in axes}}
        known = self.state.sizes.given(uniform.intersect(box((names[a.iterator], a.extent) for a in axes)))
        guard = from_set(to_sizes(needed.substitute(at)), known=known)
        value = _guarded(expressions.substitute(expressions.rewrite(operand, without_zero_padding), at), guard)

        loads = reversed(expressions.loads_of(value))
        main = max(loads, key=lambda load: len(expressions.variables_of(load) & {*names.values()}))
        array = self.state.arrays[main.array]
        address = array.address(main.static_subscripts)
        distances = {iterator: _distance(address, name, names.values()) for iterator, name in names.items()}
        order = sorted(axes, key=lambda axis: (distances[axis.iterator], axis.is_serial))
        share = -(-panel.size.constant // prod(self.threads.values()))
        widest = gcd(VECTOR_BYTES // max(array.dtype.itemsize, panel.dtype.itemsize), order[0].extent)
        width = self._width(array, address, names[order[0].iterator], min(widest, 1 << (share - 1).bit_length()))
        run = WARP if order[0] is axes[-1] else max(TRANSPOSED_RUN // width, 1)
        positions, lanes, busy = self._distribute(order, width, run)

        target = Element(panel.dtype, panel.name, tuple(positions[axis.iterator] for axis in axes))
        value = expressions.substitute(value, {names[iterator]: position for iterator, position in positions.items()})
        counted = box([*self.threads.items(), *((lane.variable, lane.extent) for lane in lanes)])
        return Work((Assign(target, value),), uniform.intersect(counted).intersect(to_sizes(busy)), lanes)

    def _width(self, array: Array, address: Index, along: str, width: int) -> int:
        """The widest vector, up to `width`, that is contiguous and aligned wherever it starts."""
        ranges = self.state.sizes.ranges
        while width > 1:
            start = vector_start(address, along, width, ranges)
            if start is not None and is_aligned(array, start, ranges, width):
                break
            width //= 2
        return width

    def _distribute(
        self, order: Sequence[_PanelAxis], width: int, run: int
    ) -> tuple[dict[str, Index], tuple[Lane, ...], Index]:
        """Each thread's positions, the lanes that run through them, and the condition that a thread has any.

        Neighbouring threads take a `run` of vectors along the first axis, and then go on along the others.
        """
        number, ranges = numbered(self.threads.items())
        slots = [axis.extent // (width if axis is order[0] else 1) for axis in order]
        threads = prod(self.threads.values())
        counts = max((_counts(slots, most, run) for most in (threads, 1 << (threads.bit_length() - 1))), key=prod)

        positions, lanes, below = {}, [], 1
        for axis, slot, count in zip(order, slots, counts, strict=True):
            position, below = ranges.simplify(ranges.simplify(number // below) % count), below * count
            if slot > count:
                lanes.append(self.mapping.lane("round", slot // count))
                position += index(lanes[-1].variable) * count
            positions[axis.iterator] = position
        lanes.reverse()
        if width > 1:
            lanes.append(self.mapping.lane("lane", width, vector=True))
            positions[order[0].iterator] = positions[order[0].iterator] * width + index(lanes[-1].variable)
        return positions, tuple(lanes), ranges.simplify(less(number, below))

    def _reading(self, work: Work, operand: Expression, element: Element) -> list[Work]:
        """`work` on a panel. What is contiguous along a lane other than the vector's is first loaded in vectors too."""
        last, body, ahead = (ZERO, *element.indices)[-1], work.assignment, []
        is_in_panel = self.allocator.buffers[element.array].scope == "shared"
        own = [lane for lane in work.lanes if lane.variable in expressions.variables_of(element)]
        along = next((lane for lane in own if lane.extent > 1 and last.slope(lane.variable) == ONE), None)
        if is_in_panel and along and not any(lane.vector for lane in own):
            lanes = (*(lane for lane in own if lane is not along), replace(along, vector=True))
            ahead = [fragment(work, element, lanes, self.mapping, self.allocator)]
            element = ahead[0].assignment.target
        value = expressions.rewrite(body.value, expressions.replacing({operand: element}))
        return [*ahead, replace(work, bodies=(Assign(body.target, value),))]


def _counts(slots: Sequence[int], threads: int, run: int) -> list[int]:
    """Threads along each axis. They divide its `slots`, so that no round is partial."""
    counts = []
    for n, slot in enumerate(slots):
        counts.append(gcd(slot, threads, 0 if n else run))
        threads //= counts[-1]
    counts[0] *= gcd(slots[0] // counts[0], threads)
    return counts


def _computes(work: Work, value: Expression) -> bool:
    return value in expressions.postorder(body.value for body in work.bodies if isinstance(body, Assign))


def _projected(instances: isl.Set, iterators: Sequence[str], kept: Sequence[str]) -> Index:
    """The condition on the `kept` iterators that there is an instance with those values."""
    for position, name in enumerate(iterators):
        instances = instances if name in kept else instances.eliminate(SET, position, 1)
    return from_set(instances, iterators)


def _guarded(value: Expression, guard: Index) -> Expression:
    """`value` where `guard` holds. Elsewhere it loads nothing, reports no fault, and is worth anything."""

    def change(node: Expression) -> Expression:
        if isinstance(node, Checked):
            return replace(node, valid=Apply(BOOL, "logical_or", (node.valid, IndexValue(BOOL, negation(guard)))))
        return replace(node, guard=all_of(node.guard, guard)) if isinstance(node, Element) else node

    return value if guard == TRUE else expressions.rewrite(value, change)


def _distance(address: Index, along: str, positions: Iterable[str]) -> float:
    """How far apart in memory eight neighbours lie `along` one of a panel's `positions`."""
    values = defaultdict(lambda: _LARGE, dict.fromkeys(positions, 0))
    start = address.evaluate(values)
    return max(abs(address.evaluate(values | {along: n}) - start) for n in range(8)) or float("inf")
