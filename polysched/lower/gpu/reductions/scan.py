"""Expand a `Reduce` mark whose running value is read: a prefix over lanes, then over warps, then over passes.

A running sum of floats must not fall where its terms are positive. So whenever two runs join, each prefix of the later
one has the last prefix of the earlier one added to it, as in Sklansky's network:

    a, a+b  |  c, c+d       ->      a, a+b, (a+b) + c, (a+b) + (c+d)

Rounding is monotone, so neighbours stay in order at every join, and a term of 0 changes nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from polysched.analysis.accumulation import unmarked
from polysched.analysis.folds import Update, converted
from polysched.analysis.progressions import Lane
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.items import redirected
from polysched.lower.gpu.reductions.thread_group import ThreadGroup
from polysched.lower.gpu.thread_mapping import WARP
from polysched.lower.lowered import Item, Work, box, serial_nest, with_works
from polysched.model.affine import to_sizes
from polysched.model.dtypes import FLOAT16, FLOAT32, FLOAT64, part_type
from polysched.model.expressions import Apply, Element, Shuffle, where
from polysched.model.index import ZERO, Index, at_least, equal, index
from polysched.model.statements import Assign
from polysched.model.tree import VIRTUAL, Loop, chain, loops

_ORDER = [None, VIRTUAL, "thread.x", "vector"]


def scanned(items: Sequence[Item], group: ThreadGroup, array: str) -> tuple[Item, ...]:
    """`items` with the update of `array` made for all threads and lanes at once, and each reader seeing its prefix."""
    if not may_scan(group):
        raise IllegalSchedule(
            f"cannot scan {array} with these loops",
            detail="A scan needs a perfect nest of serial loops, then a virtual thread, thread.x and a vector.",
            array=array,
        )
    ((work, update),) = group.updates(items, [array])
    if not group.mapping.state.fastmath and not _has_room(update):
        update = update.widened()
    scan = _Scan(group, work, update)
    running = converted(update.operator.joined(scan.before, scan.run), update.target.dtype)

    items = with_works(items, {work: [*scan.within_threads(), *scan.within_warps(), *scan.across_warps()]})
    return (*scan.opening(), *redirected(items, [array], lambda _: running), scan.closing())


def _has_room(update: Update) -> bool:
    """Whether a sum's terms come from so narrow a type that no run of them can overflow."""
    match update.term:
        case Apply(dtype, "cast", (narrow,)) if update.operator.sums:
            wide, own = part_type(dtype), part_type(narrow.dtype)
            return (wide, own) == (FLOAT32, FLOAT16) or (wide == FLOAT64 and own.itemsize < 8)
    return False


def may_scan(group: ThreadGroup) -> bool:
    """Whether the hardware's order, passes to lanes, is the order of the loops."""

    def rank(loop: Loop) -> int:
        role = "vector" if loop.vector else loop.binding
        return _ORDER.index(role) if role in _ORDER else -1

    nest = chain(unmarked(group.mark)[1])
    ranks = [rank(loop) for loop in nest]
    in_order = ranks == sorted(ranks) and -1 not in ranks and ranks.count(1) < 2 and len(nest) == len(loops(group.mark))
    count = group.extents[group.threads[0]] if len(group.threads) == 1 else 0
    return in_order and count > 0 and group.has_whole_warps and not (count % WARP and WARP % count)


class _Scan:
    """A thread has a `run` of consecutive terms for each virtual thread. `before` is all that precedes the run.

    If the operator rounds, `run` takes in the earlier threads of its warp, join by join, and `before` only the rest.
    """

    def __init__(self, group: ThreadGroup, work: Work, update: Update) -> None:
        self.group, self.work, self.update, self.operator = group, work, update, update.operator
        self.outer = group.outer_lanes(work)
        own = [lane for lane in work.lanes if lane.variable in group.inner]
        self.virtual = tuple(lane for lane in own if not lane.vector)
        self.vector = tuple(lane for lane in own if lane.vector)
        self.runs = (*self.outer, *self.virtual)
        name, dtype = update.target.array, self.operator.dtype
        self.run = group.allocator.by_lanes(name, "run", dtype, (*self.runs, *self.vector))
        self.total, self.before, self.earlier = (
            group.allocator.by_lanes(name, purpose, dtype, self.runs) for purpose in ("total", "before", "earlier")
        )
        self.start = group.allocator.by_lanes(name, "start", dtype, self.outer)
        self.carry = group.register(name, "carry", dtype, self.outer)
        (self.thread,) = group.threads
        self.width = min(group.extents[self.thread], WARP)
        self.passes = group.mapping.serial_variables(group.mapping.loops)

    def opening(self) -> list[Work]:
        """The first thread takes the accumulator's old value, to put it ahead of its first term."""
        everyone, neutral = self.group.everyone([self.work]), self.operator.neutral
        old = Assign(self.start, converted(self.update.target, self.operator.dtype))
        return [
            Work((Assign(self.carry, neutral),), everyone, self.outer),
            Work((Assign(self.start, neutral),), everyone, self.outer),
            Work((old,), self.group.leader([self.work]), self.outer),
        ]

    def closing(self) -> Work:
        last = Assign(self.update.target, converted(self.carry, self.update.target.dtype))
        return Work((last,), self.group.leader([self.work]), self.outer)

    def within_threads(self) -> list[Work]:
        first = _at(self.run, {lane.variable: ZERO for lane in (*self.virtual, *self.vector)})
        run = [_at(self.run, {lane.variable: index(n)}) for lane in self.vector for n in range(lane.extent)]
        return [
            self._by_all(Assign(self.run, self.operator.neutral), (*self.runs, *self.vector)),
            replace(self.work, bodies=(Assign(self.run, self.operator.prefix(self.update.term)),)),
            self._by_all(Assign(first, self.operator.joined(self.start, first)), self.outer),
            self._by_all(Assign(self.start, self.operator.neutral), self.outer),
            *(self._by_all(Assign(b, self.operator.joined(a, b)), self.runs) for a, b in pairwise(run)),
            self._by_all(Assign(self.total, run[-1] if run else self.run), self.runs),
        ]

    def within_warps(self) -> list[Work]:
        """Each step doubles the number of runs that a thread's `total` covers."""
        total, earlier, joined = self.total, self.earlier, self.operator.joined
        uniform = self.group.uniform([self.work], self.passes)
        if self.operator.rounds and not self.group.mapping.state.fastmath:
            prefix, lanes = self.run, (*self.runs, *self.vector)
        else:
            prefix, lanes = self.before, self.runs
        steps = [self._by_all(Assign(self.before, self.operator.neutral), self.runs)]
        for half in (1 << bit for bit in range(self.width.bit_length() - 1)):
            is_later = at_least(index(self.thread) % (2 * half), half)
            steps += [
                Work((Assign(earlier, Shuffle(total.dtype, "from", total, half - 1, 2 * half)),), uniform, self.runs),
                self._by_all(Assign(prefix, where(is_later, joined(earlier, prefix), prefix)), lanes),
                self._by_all(Assign(total, where(is_later, joined(earlier, total), total)), self.runs),
            ]
        if self.width == self.group.extents[self.thread]:
            last = Shuffle(total.dtype, "from", total, self.width - 1, self.width)
            steps.append(Work((Assign(total, last),), uniform, self.runs))
        return steps

    def across_warps(self) -> list[Item]:
        """Every thread folds the totals of all warps and virtual threads in order, and notes those before its own."""
        group, warps = self.group, self.group.extents[self.thread] // self.width
        counters = {group.mapping.variable("run"): lane.extent for lane in self.virtual}
        at_run = {lane.variable: index(counter) for lane, counter in zip(self.virtual, counters, strict=True)}
        before, total = _at(self.before, at_run), _at(self.total, at_run)
        ahead = self.operator.joined(self.carry, before)
        stores = []
        if warps > 1:
            rows = [name for name in group.extents if name != self.thread]
            extents = [*(lane.extent for lane in self.runs), *map(group.extents.__getitem__, rows), warps]
            scratch = group.allocator.dense(self.update.target.array, "warps", total.dtype, extents, "shared")
            own_warp, is_last_lane = index(self.thread) // WARP, equal(index(self.thread) % WARP, WARP - 1)
            mine = Element(scratch.dtype, scratch.name, (*self.total.subscripts, *map(index, rows), own_warp))
            store = self._by_all(Assign(mine, self.total), self.runs)
            stores.append(replace(store, where=store.where.intersect(to_sizes(is_last_lane))))
            counters[warp := group.mapping.variable("warp")] = warps
            total = _at(replace(mine, subscripts=(*mine.subscripts[:-1], index(warp))), at_run)
            ahead = where(equal(index(warp), own_warp), ahead, before)
        onward = Assign(self.carry, self.operator.joined(self.carry, total))
        folds = (self._by_all(body, self.outer) for body in (Assign(before, ahead), onward))
        body = tuple(replace(fold, where=fold.where.intersect(box(counters.items()))) for fold in folds)
        return [*stores, *serial_nest(list(counters), body, unroll=True)]

    def _by_all(self, body: Assign, lanes: tuple[Lane, ...]) -> Work:
        extents = {**self.group.extents, **{lane.variable: lane.extent for lane in lanes}}
        return Work((body,), self.group.uniform([self.work], self.passes).intersect(box(extents.items())), lanes)


def _at(element: Element, values: dict[str, Index]) -> Element:
    return replace(element, subscripts=tuple(subscript.substitute(values) for subscript in element.indices))
