"""The threads and lanes under a `Reduce` mark, which work on one accumulator together."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod

import islpy as isl

from polysched.analysis.folds import Update, update_of
from polysched.analysis.progressions import Lane
from polysched.analysis.spans import without
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.thread_mapping import WARP, ThreadMapping
from polysched.lower.lowered import Item, Work, box, works
from polysched.model.affine import to_sizes
from polysched.model.dtypes import DType
from polysched.model.expressions import Element
from polysched.model.index import all_of, equal, index
from polysched.model.tree import Mark
from polysched.polyhedra.sets import union


class ThreadGroup:
    """`threads` are the thread variables that tell members apart, and `inner` all the variables under the mark.

    `extents` and `strides` say how each thread variable of the kernel counts in a thread's number.
    """

    def __init__(self, mapping: ThreadMapping, allocator: Allocator, mark: Mark) -> None:
        self.mapping, self.allocator, self.mark = mapping, allocator, mark
        self.inner = mapping.variables_under(mark)
        self.threads = [name for name in mapping.thread_variables if name in self.inner]
        self.extents = mapping.thread_extents("combine a reduction")
        counts = list(self.extents.values())
        self.strides = {name: prod(counts[n + 1 :]) for n, name in enumerate(self.extents)}
        self.has_whole_warps = prod(counts) % WARP == 0

    def updates(self, items: Iterable[Item], arrays: Sequence[str]) -> Iterator[tuple[Work, Update]]:
        for work, _ in works(items):
            if (update := update_of(work.bodies[0])) and update.target.array in arrays:
                if any(not subscript.variables.isdisjoint(self.inner) for subscript in update.target.indices):
                    raise IllegalSchedule(
                        f"needs one element of {update.target.array} for all the loops under its reduction",
                        detail="Move the loops that choose the element outside.",
                        array=update.target.array,
                    )
                yield work, update

    def outer_lanes(self, work: Work) -> tuple[Lane, ...]:
        """The lanes that each have an accumulator of their own."""
        return tuple(lane for lane in work.lanes if lane.variable not in self.inner and lane.loop)

    def uniform(self, pieces: Sequence[Work], kept: Sequence[str] = ()) -> isl.Set:
        """Where any thread of the block has one of the `pieces` to do, for any value of the loops but those `kept`."""
        gone = [*self.inner, *self.extents, *(lane.variable for work in pieces for lane in work.lanes)]
        return union(without(work.where, [x for x in gone if x not in kept]).remove_divs() for work in pieces)

    def everyone(self, pieces: Sequence[Work]) -> isl.Set:
        """The same, for each thread and each of the outer lanes."""
        lanes = {lane.variable: lane.extent for lane in self.outer_lanes(pieces[0])}
        return self.uniform(pieces).intersect(box((self.extents | lanes).items()))

    def leader(self, pieces: Sequence[Work]) -> isl.Set:
        """The first thread of each group that has one of the `pieces` to do."""
        own = self.outer_lanes(pieces[0])
        lanes = [lane.variable for work in pieces for lane in work.lanes if lane not in own]
        some = union(without(work.where, [*self.inner, *lanes]) for work in pieces)
        return some.intersect(to_sizes(all_of(*(equal(index(name), 0) for name in self.threads))))

    def register(self, origin: str, purpose: str, dtype: DType, lanes: Sequence[Lane]) -> Element:
        """A new register for each value of `lanes`, which every thread of the group is to hold alike in the end."""
        element = self.allocator.by_lanes(origin, purpose, dtype, lanes)
        self.allocator.replicated[element.array] = frozenset(self.threads)
        return element
