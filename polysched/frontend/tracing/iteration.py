"""What a traced loop can run over: ranges and arrays, and `zip`, `enumerate` and `reversed` of them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.tracing.facts import Scope, SourceLoop
from polysched.frontend.tracing.record import Recorder, guarded
from polysched.frontend.tracing.values import (
    AS_INT,
    Symbolic,
    Tensor,
    as_index,
    handles,
    is_traced,
    size,
    unrolled,
    whole,
)
from polysched.model.dtypes import INT64
from polysched.model.expressions import where
from polysched.model.index import ZERO, Index, at_least, equal, index, less


class _Pairs:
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
            first = whole(recorder, recorder.define(value), scalar=True)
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
        written = (self._recorder.storage[each.target.array] for each in self._recorder.operations[since:])
        # Arguments may overlap, but not in a function with loops.
        unrolled = self._last is not None and self._last[0].is_constant and self._vector.storage.is_argument
        return any(storage is self._vector.storage or (unrolled and storage.is_argument) for storage in written)


@dataclass(frozen=True, eq=False)
class Walk(Symbolic):
    """`item(i) for i in range(start, stop, step)`. With no `item` it is that range. An iterator can be used `once`."""

    recorder: Recorder
    start: Index
    stop: Index
    step: int
    item: Callable[[Index], Any] | None = None
    once: bool = False
    pairs: tuple[_Pairs, ...] = ()

    @property
    def count(self) -> Index:
        """How many items there are. It may be negative if there are none."""
        distance = self.stop - self.start if self.step > 0 else self.start - self.stop
        return (distance + abs(self.step) - 1) // abs(self.step)

    @property
    def last(self) -> Index:
        return self.start + (self.count - 1) * self.step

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
        """That of a loop over every `period`-th item, inside the present scope."""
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
class Grid(Symbolic):
    """Every tuple of one item from each of `walks`, the last changing fastest: a nest of loops.

    If `rising`, the walks are one range, and each item is greater than the one before.
    """

    recorder: Recorder
    walks: tuple[Walk, ...]
    item: Callable[[tuple[Any, ...]], Any] = tuple
    rising: bool = False

    def inside(self, items: tuple[Any, ...]) -> Walk:
        """The next loop, where those around it have these items."""
        walk = self.walks[len(items)]
        return replace(walk, start=as_index(items[-1]) + 1) if self.rising and items else walk

    def __iter__(self) -> Iterator[Any]:
        if self.rising:
            return itertools.combinations(self.walks[0], len(self.walks))
        return map(self.item, itertools.product(*self.walks))


def walk_of(recorder: Recorder, value: Any) -> Walk | None:
    if isinstance(value, range):
        return Walk(recorder, index(value.start), index(value.stop), value.step)
    if isinstance(value, Tensor) and value.ndim:
        value.storage.unchanging |= value.storage.name is None and value.dtype == INT64
        return Walk(recorder, ZERO, value.extents[0], 1, lambda at: value[size(recorder, at)])
    return value if isinstance(value, Walk) else None


@handles(range)
def _range(recorder: Recorder, *limits: Any) -> Walk | range:
    start, stop, step = {1: (0, *limits, 1), 2: (*limits, 1)}.get(len(limits), limits)
    if (step := operator.index(step)) == 0:
        raise ArgumentError(f"a range has a step of zero, at {recorder.facts.place}")
    if not is_traced((start, stop)):
        return range(start, stop, step)
    if any(isinstance(limit, Tensor) and not limit.ndim and limit.position() is None for limit in (start, stop)):
        hint = f"{AS_INT} Or loop up to a size, with `if` or `break` inside; for sparse rows, use np.add.at."
        raise Unsupported("a loop bound that depends on data", hint=hint)
    start, stop = (recorder.facts.bound(as_index(limit), "a loop bound") for limit in (start, stop))
    return Walk(recorder, start, stop, step)


@handles(itertools.product, always=True)
def _product(recorder: Recorder, *iterables: Any, repeat: int = 1) -> Any:
    ranges = [each for each in iterables if isinstance(each, range) or (isinstance(each, Walk) and each.item is None)]
    walks = tuple(walk for each in ranges if (walk := walk_of(recorder, each)) is not None) * repeat
    return (
        Grid(recorder, walks)
        if walks and len(ranges) == len(iterables)
        else itertools.product(*iterables, repeat=repeat)
    )


@handles(itertools.combinations, always=True)
def _combinations(recorder: Recorder, iterable: Any, r: Any) -> Any:
    walk = walk_of(recorder, iterable) if isinstance(iterable, range | Walk) else None
    if walk is None or walk.item or walk.step != 1 or r < 1:
        return itertools.combinations(iterable, r)
    return Grid(recorder, (walk,) * r, rising=True)


@handles(np.ndindex, always=True)
def _nd_index(recorder: Recorder, *shape: Any) -> Any:
    extents = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return _product(recorder, *(_range(recorder, extent) for extent in extents))


@handles(np.ndenumerate)
def _nd_enumerate(recorder: Recorder, arr: Tensor) -> Any:
    if not arr.ndim:
        return iter([((), arr[()])])
    return replace(_nd_index(recorder, arr.shape), item=lambda point: (point, arr[point]))


@handles(len)
def _len(recorder: Recorder, value: Any) -> Any:
    if not isinstance(value, Tensor | Walk):
        return len(value)
    if isinstance(value, Tensor) and not value.ndim:
        raise TypeError("A scalar has no length.")
    if isinstance(value, Walk) and value.once:
        raise TypeError("An iterator has no length.")
    return size(recorder, recorder.facts.length(value.count if isinstance(value, Walk) else value.extents[0]))


@handles(reversed, always=True)
def _reversed(recorder: Recorder, values: Any) -> Any:
    if (walk := walk_of(recorder, values)) is None:
        return reversed(values)
    if walk.once:
        raise TypeError("An iterator cannot be reversed.")
    return replace(walk, start=walk.last, stop=walk.start - (1 if walk.step > 0 else -1), step=-walk.step, once=True)


@handles(enumerate, always=True)
def _enumerate(recorder: Recorder, iterable: Any, start: Any = 0) -> Any:
    if (walk := walk_of(recorder, iterable)) is None:
        return enumerate(iterable, start)
    first = as_index(start)

    def item(at: Index) -> tuple[Any, Any]:
        return size(recorder, at), walk.at(walk.start + (at - first) * walk.step)

    return Walk(recorder, first, first + walk.count, 1, item, once=True, pairs=walk.pairs)


@handles(itertools.pairwise)
def _pairwise(recorder: Recorder, values: Any) -> Any:
    if not isinstance(values, Tensor):
        return itertools.pairwise(values)
    walk = _zip(recorder, values, values[1:])
    if values.ndim > 1:  # Rows are views, which see every write.
        return walk
    pairs = _Pairs(values)
    return replace(walk, item=pairs.at, pairs=(pairs,))


@handles(zip, always=True)
def _zip(recorder: Recorder, *iterables: Any, strict: bool = False) -> Any:
    facts, walks = recorder.facts, [walk for each in iterables if (walk := walk_of(recorder, each)) is not None]
    if not walks or len(walks) < len(iterables):
        return zip(*iterables, strict=strict)
    counts = [walk.count for walk in walks]
    if strict and not all(facts.require("zip", equal(facts.length(n), facts.length(counts[0]))) for n in counts):
        raise ArgumentError(f"the arguments of zip differ in length, at {facts.place}")

    def item(at: Index) -> tuple[Any, ...]:
        return tuple(walk.at(walk.start + at * walk.step) for walk in walks)

    pairs = tuple(each for walk in walks for each in walk.pairs)
    return Walk(recorder, ZERO, reduce(facts.least, counts), 1, item, once=True, pairs=pairs)
