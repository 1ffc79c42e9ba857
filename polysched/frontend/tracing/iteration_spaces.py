"""What a traced loop runs over: an affine range, with a function from its positions to the loop's items."""

import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from polysched.frontend.limits import unrolled
from polysched.frontend.tracing.builders import guarded
from polysched.frontend.tracing.facts import Scope, SourceLoop
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Tensor, Tracer, as_index, scalar, size, whole
from polysched.model.dtypes import INT64
from polysched.model.expressions import where
from polysched.model.index import ZERO, Index, at_least, equal, index, less


class Pairwise:
    """`itertools.pairwise` of a vector. The first of a pair is the second of the pair before, as it was read then.

    Reading it again keeps the iterations apart, and is the same unless the vector has been written since.
    """

    def __init__(self, vector: Tensor) -> None:
        self._vector, self._recorder = vector, vector.recorder
        # What a loop that writes to the vector carries from one iteration to the next.
        self._held: Tensor | None = None
        # For a loop that is unrolled: the position that was read last, its value, and the operations up to then.
        self._last: tuple[Index, Any, int] | None = None

    def at(self, position: Index) -> tuple[Any, Any]:
        recorder, vector = self._recorder, self._vector
        if self._held is not None:
            later = at_least(position, 1)
            value = where(later, guarded(self._held.at(), later), vector[0].at())
            first = scalar(recorder, value)
        elif self._last is not None and self._last[0] == position and self._is_written(self._last[2]):
            first = self._last[1]
        else:
            first = vector[size(recorder, position)]
        second = vector[size(recorder, position + 1)]
        if self._held is not None:
            recorder.write("rebind", (), self._held.at(), second.at())
        self._last = position + 1, second, len(recorder.operations)
        return first, second

    def must_carry(self, since: int) -> bool:
        if self._held is not None or not self._is_written(since):
            return False
        self._held = whole(self._recorder, self._recorder.allocate(self._vector.dtype, ()))
        return True

    def _is_written(self, since: int) -> bool:
        written = (self._recorder.storage[key] for key in self._recorder.written_since(since))
        # Arguments may overlap, but not in a function with loops.
        unrolled = self._last is not None and self._last[0].is_constant and self._vector.storage.is_argument
        return any(storage is self._vector.storage or (unrolled and storage.is_argument) for storage in written)


@dataclass(frozen=True, eq=False)
class IterationSpace(Tracer):
    """`item(i) for i in range(start, stop, step)`. With no `item` it is that range. An iterator can be used `once`."""

    recorder: Recorder
    start: Index
    stop: Index
    step: int
    item: Callable[[Index], Any] | None = None
    once: bool = False
    pairs: tuple[Pairwise, ...] = ()

    @property
    def count(self) -> Index:
        """How many items there are. It may be negative if there are none."""
        return range_length(self.start, self.stop, self.step)

    @property
    def last(self) -> Index:
        return self.start + (self.count - 1) * self.step

    @property
    def is_entered(self) -> Index:
        """The condition that there is a first item."""
        return self.includes(self.start)

    def is_never_empty(self) -> bool:
        return self.recorder.facts.proves(self.is_entered)

    def includes(self, at: Index) -> Index:
        """Whether `at`, a whole number of steps from the start, comes before the stop."""
        return less(at, self.stop) if self.step > 0 else less(self.stop, at)

    def at(self, at: Index) -> Any:
        return size(self.recorder, at) if self.item is None else self.item(at)

    def must_carry(self, since: int) -> bool:
        """Whether the loop recorded from operation `since` on overwrote what it read, and must be traced again."""
        changed = [pairs for pairs in self.pairs if pairs.must_carry(since)]
        return bool(changed)

    def scope(self, name: str, iterator: str, period: int = 1) -> Scope:
        """The scope of a loop over every `period`-th item, inside the present scope."""
        at, step, outer = index(iterator), self.step * period, self.recorder.facts.scope
        limits = (
            at_least((at - self.start) * step // abs(step), 0),
            self.includes(at),
            equal((at - self.start) % abs(step), 0),
        )
        span = (self.start, self.stop - 1) if step > 0 else (self.stop + 1, self.start)
        return Scope(
            (*outer.loops, SourceLoop(name, iterator, step, span)),
            (*outer.conditions, *(limit for limit in limits if not limit.is_constant)),
            outer.predicate,
        )

    def __iter__(self) -> Iterator[Any]:
        count = operator.index(size(self.recorder, self.count))
        return (self.at(self.start + n * self.step) for n in unrolled(count))


@dataclass(frozen=True, eq=False)
class Elements(IterationSpace):
    """`a.flat`. Its `line` is a view of the elements of `a`, whatever their layout."""

    line: Tensor = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class ProductSpace(Tracer):
    """Every tuple of one item from each of `spaces`, the last changing fastest: a nest of loops.

    If `rising`, the spaces are one range, and each item is greater than the one before.
    """

    recorder: Recorder
    spaces: tuple[IterationSpace, ...]
    item: Callable[[tuple[Any, ...]], Any] = tuple
    rising: bool = False

    def inside(self, items: tuple[Any, ...]) -> IterationSpace:
        """The next loop, where those around it have these items."""
        space = self.spaces[len(items)]
        return replace(space, start=as_index(items[-1]) + 1) if self.rising and items else space

    def __iter__(self) -> Iterator[Any]:
        if self.rising:
            return itertools.combinations(self.spaces[0], len(self.spaces))
        return map(self.item, itertools.product(*self.spaces))


def is_range(value: object) -> bool:
    return isinstance(value, range) or (isinstance(value, IterationSpace) and value.item is None)


def range_length(start: Index, stop: Index, step: int) -> Index:
    """`len(range(start, stop, step))`, except that it may be negative where that is zero."""
    distance = stop - start if step > 0 else start - stop
    return (distance + abs(step) - 1) // abs(step)


def space_of(recorder: Recorder, value: Any) -> IterationSpace | None:
    if isinstance(value, range):
        return IterationSpace(recorder, index(value.start), index(value.stop), value.step)
    if isinstance(value, Tensor) and value.ndim:
        value.storage.immutable |= value.storage.name is None and value.dtype == INT64
        return IterationSpace(recorder, ZERO, value.extents[0], 1, lambda at: value[size(recorder, at)])
    return value if isinstance(value, IterationSpace) else None
