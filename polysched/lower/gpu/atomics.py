"""Expand the marks `Atomic` and `Bins`.

Under the first, `h[b] = where(valid, h[b] + 1, h[b])` becomes an `AtomicUpdate`, which reads nothing and does nothing
unless it is valid. Under the second it goes to a bin in shared memory:

    bins[...] = 0;  barrier
    ...             bins[b, thread % copies] += 1
    barrier;        h[n] += bins[n, 0] + bins[n, 1] + ..., unless that is 0
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import inf, prod

import islpy as isl
import numpy as np

from polysched.analysis.folds import Operator, converted
from polysched.analysis.scatters.writes import all_hold, atomic_mark, commuting_operator, scatter_of
from polysched.analysis.spans import Span, keeping, loop_spans
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.items import works_using
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Item, Items, SerialLoop, Work, box, numbered, with_works
from polysched.model.affine import to_sizes
from polysched.model.arrays import dense_strides
from polysched.model.atomics import AtomicUpdate
from polysched.model.dtypes import BOOL, FLOAT32, HALVES, INT32, INT64, DType
from polysched.model.expressions import Apply, Constant, Element, Expression, IndexValue, constant, subscript_value
from polysched.model.index import ONE, ZERO, Index, all_of, at_least, delinearize, index, less, product
from polysched.model.marks import Bins
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.model.statements import Assign, Barrier, Body
from polysched.model.tree import BLOCKS, Mark, Place, labels_under
from polysched.polyhedra.sets import union

_TRUE = constant(True, BOOL)


def atomic_body(state: State, place: Place) -> Body:
    """The leaf's statement, as an `AtomicUpdate` if a mark asks for one."""
    body = state.statements[place.leaf.statement].body
    if not isinstance(body, Assign) or (mark := atomic_mark(place, body.target.array)) is None:
        return body
    operator, scatter = commuting_operator(state, mark, body.target.array), scatter_of(body)
    assert scatter is not None
    target, conditions, term = scatter.target, scatter.conditions, scatter.value
    if operator not in ("store", "alone"):
        assert scatter.update is not None
        term = converted(scatter.update.term, target.dtype)
        if target.dtype == BOOL:  # Only the terms that are not neutral change a bool, and all to one value.
            sets = Operator(operator, BOOL).neutral is not _TRUE
            conditions += (term if sets else Apply(BOOL, "logical_not", (term,)),)
            operator, term = "store", constant(sets, BOOL)
    return _atomically(target, operator, all_hold(conditions), term)


def _atomically(target: Element, operator: str, condition: Expression, term: Expression) -> Assign:
    """The target's subscripts pass for data, so that no later stage takes it for part of a vector."""
    subscripts = target.subscripts if target.children else tuple(map(subscript_value, target.subscripts))
    return Assign(replace(target, subscripts=subscripts), AtomicUpdate(target.dtype, operator, condition, term))


def bin_type(state: State, array: str, terms: Sequence[Expression], operator: str, count: float) -> DType:
    """Shared memory is quickest with 32 bits. Those hold a sum of 64, if `count` of each of the `terms` fit."""
    dtype = state.arrays[array].dtype
    if dtype.itemsize < 4:
        return FLOAT32 if dtype in HALVES else INT32
    if dtype.kind not in "iu" or operator != "add":
        return dtype
    return INT32 if count * sum(map(_largest, terms)) < 2**31 else dtype


def _largest(term: Expression) -> int:
    """A bound on the magnitude of an integer."""
    match term:
        case Constant():
            return abs(int(term.value))
        case Apply(_, "where", (_, then, otherwise)):
            return max(_largest(then), _largest(otherwise))
        case Apply(dtype, "cast" | "negative", (inner,)) if dtype.kind == "i" and inner.dtype.kind in "biu":
            return _largest(inner)
    return 1 if term.dtype == BOOL else 1 << 8 * term.dtype.itemsize


def binned(items: Items, mark: Mark, label: Bins, mapping: ThreadMapping, allocator: Allocator) -> Items:
    """The items under `mark` on bins, between the work that clears them and the work that folds them."""
    using = works_using(items, label.array)
    if not using:
        return items
    bins = _Bins(using, mark, label, mapping, allocator)
    items = with_works(items, {work: bins.redirected(work) for work in using})
    cleared, filled, folded = (bins.barrier(verb) for verb in ("cleared", "updated", "folded"))
    return (bins.clearing(), *cleared, *items, *filled, bins.folding(), *folded)


class _Bins:
    """They cover a window of the array, which is one element wide along all but its `free` axes."""

    def __init__(
        self, using: list[Work], mark: Mark, label: Bins, mapping: ThreadMapping, allocator: Allocator
    ) -> None:
        state, self.mapping, self.label = mapping.state, mapping, label
        self.array, outer = state.arrays[label.array], state.places_under(mark)[0].loops_above(mark)
        updates = [work.assignment.value for work in using if isinstance(work.bodies[0], Assign)]
        atomic = [update for update in updates if isinstance(update, AtomicUpdate)]
        if len(atomic) < len(using) or {update.operator for update in atomic} & {"store", "alone"}:
            raise IllegalSchedule(f"needs atomic updates of numbers in {label.array} for bins", array=label.array)
        if len({update.operator for update in atomic}) > 1:
            raise IllegalSchedule(f"needs one operator for the bins of {label.array}", array=label.array)
        if any(loop.vector or loop.binding not in (None, *BLOCKS) for loop in outer):
            raise IllegalSchedule(f"needs the bins of {label.array} outside the loops of threads", array=label.array)
        if any(inner.array == label.array for inner in labels_under([mark.child], Bins)):
            raise IllegalSchedule(f"cannot give {label.array} bins twice", array=label.array)

        steady = {*mapping.uniform_variables, *mapping.serial_variables(outer)}
        threads = mapping.thread_extents("share bins")
        self.thread, self.threads = numbered(threads.items())[0], prod(threads.values())
        by_extent = sorted((lane for work in using for lane in work.lanes), key=lambda lane: lane.extent)
        lanes = {lane.variable: lane.extent for lane in by_extent}
        ranges = numbered([*threads.items(), *lanes.items()])[1]
        along = zip(*(work.assignment.target.subscripts for work in using), strict=True)
        self.windows = [
            _window(some, extent, steady, ranges) for some, extent in zip(along, self.array.shape, strict=True)
        ]
        self.free = [n for n in self.array.memory_order if self.windows[n].extent != ONE]
        self.extents = [self.windows[n].extent for n in self.free]
        self.size = product(self.extents)
        most = state.sizes.ranges.interval(self.size)[1]
        self.count, self.holds_all = max(int(min(most, label.bins)), 1), most <= label.bins

        name = atomic[0].operator
        spans = (span for loop in mark.contents.loops.values() for span in loop_spans(state, loop))
        iterations = prod(max(state.sizes.ranges.interval(span.extent)[1], 1) for span in spans)
        self.operator = Operator(name, bin_type(state, label.array, [x.term for x in atomic], name, iterations))
        self.buffer = allocator.managed(label.array, "bins", self.operator.dtype, [self.count * label.copies])
        self.block = union(keeping(work.where, steady) for work in using).coalesce()
        self.everyone = self.block.intersect(box(threads.items()))

    def redirected(self, work: Work) -> list[Work]:
        target, update = work.assignment.target, work.assignment.value
        assert isinstance(update, AtomicUpdate)
        strides = dense_strides(self.extents)
        offsets = (_offset(target.subscripts[n], self.windows[n].first) for n in self.free)
        position = _sum([_times(offset, stride) for offset, stride in zip(offsets, strides, strict=True)])
        copies = self.label.copies
        address = _sum(
            [_times(position, index(copies)), *([subscript_value(self.thread % copies)] if copies > 1 else [])]
        )
        own = Element(self.buffer.dtype, self.buffer.name, (address,), target.guard)
        term = converted(update.term, own.dtype)
        if self.holds_all:
            return [replace(work, bodies=(_atomically(own, update.operator, update.condition, term),))]
        inside, beyond = (
            all_hold([update.condition, Apply(BOOL, comparison, (position, constant(self.count, INT64)))])
            for comparison in ("less", "greater_equal")
        )
        bodies = _atomically(own, update.operator, inside, term), Assign(target, replace(update, condition=beyond))
        return [replace(work, bodies=(body,)) for body in bodies]

    def clearing(self) -> Item:
        variable, number, where = self._shared_out(self.count * self.label.copies)
        return SerialLoop(variable, (Work((Assign(self._at(number), self.operator.neutral),), where),))

    def folding(self) -> Item:
        """A bin that is still neutral is left out, and so are all that lie past the array's end."""
        variable, number, where = self._shared_out(self.count)
        copies = self.label.copies
        # Each lane starts at another copy, and so in another bank.
        parts: list[Expression] = [self._at(number * copies + (self.thread + n) % copies) for n in range(copies)]
        total = reduce(self.operator, parts)
        bits = np.dtype(f"u{total.dtype.itemsize}")
        is_used = Apply(BOOL, "not_equal", tuple(Apply(bits, "view", (x,)) for x in (total, self.operator.neutral)))
        offsets = dict(zip(self.free, delinearize(number, self.extents[1:]), strict=False))
        subscripts = tuple(window.first + offsets.get(n, 0) for n, window in enumerate(self.windows))
        target = Element(self.array.dtype, self.array.name, subscripts)
        body = _atomically(target, self.operator.name, is_used, converted(total, target.dtype))
        return SerialLoop(variable, (Work((body,), where),))

    def barrier(self, verb: str) -> Items:
        reason = f"Wait until every thread has {verb} the bins of {self.array.name}."
        return (Work((Barrier(reason),), self.block),) if self.mapping.thread_variables else ()

    def _shared_out(self, count: int) -> tuple[str, Index, isl.Set]:
        """A loop's variable, the number below `count` that a thread takes in an iteration, and where it takes one."""
        variable = self.mapping.variable("bin")
        number = index(variable) * self.threads + self.thread
        return (
            variable,
            number,
            self.everyone.intersect(to_sizes(all_of(at_least(index(variable), 0), less(number, count)))),
        )

    def _at(self, address: Index) -> Element:
        return Element(self.buffer.dtype, self.buffer.name, (address,))


def _window(subscripts: Sequence[Index | Expression], extent: Index, steady: set[str], ranges: Ranges) -> Span:
    """What a block's `subscripts` reach of an axis: a few elements past a start in the `steady` variables, or all."""
    first, *others = {at.value if isinstance(at, IndexValue) else at for at in subscripts}
    if isinstance(first, Index) and not others:
        moving = Index(tuple(term for term in first.terms if not index(term[0]).variables <= steady))
        low, high = ranges.interval(moving)
        if high - low < (extent.constant - 1 if extent.is_constant else inf):
            return Span(first - moving + int(low), 1, index(int(high - low) + 1))
    return Span(ZERO, 1, extent)


def _offset(subscript: Index | Expression, first: Index) -> Expression:
    value = subscript.value if isinstance(subscript, IndexValue) else subscript
    return subscript_value(value - first) if isinstance(value, Index) else value


def _times(value: Expression, factor: Index) -> Expression:
    return value if factor == ONE else Apply(INT64, "multiply", (value, subscript_value(factor)))


def _sum(terms: Sequence[Expression]) -> Expression:
    return reduce(lambda a, b: Apply(INT64, "add", (a, b)), terms) if terms else constant(0, INT64)
