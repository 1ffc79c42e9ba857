"""Handlers of `range`, `zip`, `enumerate`, `itertools` and the like, which give the iteration space of a loop."""

import itertools
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from polysched.errors import ArgumentError
from polysched.frontend.tracing.data_ranges import range_count, step_of
from polysched.frontend.tracing.from_data import is_from_data, is_static, without_data
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.int_bounds import LONGEST
from polysched.frontend.tracing.iteration_spaces import IterationSpace, Pairwise, ProductSpace, is_range, space_of
from polysched.frontend.tracing.queries import is_traced
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Tensor, as_index, size
from polysched.model.index import ONE, ZERO, Index, equal, less


@handles(range)
def _range(recorder: Recorder, *limits: Any) -> IterationSpace | range:
    start, stop, step = {1: (0, *limits, 1), 2: (*limits, 1)}.get(len(limits), limits)
    start, stop, stride = without_data(start), without_data(stop), step_of(recorder, step, "a range")
    if not is_traced((start, stop)) and stride.is_constant:
        return range(start, stop, stride.constant)
    if stride.is_constant and is_static(start, "a loop bound") and is_static(stop, "a loop bound"):
        start, stop = (recorder.facts.bound(as_index(limit), "a loop bound") for limit in (start, stop))
        return IterationSpace(recorder, start, stop, stride.constant)
    # Any other loop counts up from zero, whatever its items are.
    count = range_count(recorder, start, stop, stride)
    first, by = (_python_int(recorder, each) for each in (start, step))
    if not is_traced(first) and first == 0 and stride == ONE:
        return IterationSpace(recorder, ZERO, count, 1)
    return IterationSpace(recorder, ZERO, count, 1, lambda at: first + size(recorder, at) * by)


def _python_int(recorder: Recorder, value: Any) -> Any:
    return HANDLERS[int](recorder, value) if is_traced(value) else int(value)


def _exact_count(space: IterationSpace) -> Index:
    """The count of a space, where more rests on it than the end of a loop. See `range_count`."""
    facts = space.recorder.facts
    if facts.data_sizes.bound(space.count, upper=True) is None:
        facts.require("the length of a range", less(space.count, LONGEST))
    return space.count


@handles(itertools.product, always=True)
def _product(recorder: Recorder, *iterables: Any, repeat: int = 1) -> Any:
    spaces = tuple(space for each in filter(is_range, iterables) if (space := space_of(recorder, each)) is not None)
    if repeat < 1 or not spaces or len(spaces) < len(iterables):
        return itertools.product(*iterables, repeat=repeat)
    return ProductSpace(recorder, spaces * repeat)


@handles(itertools.combinations, always=True)
def _combinations(recorder: Recorder, iterable: Any, r: Any) -> Any:
    space = space_of(recorder, iterable) if isinstance(iterable, range | IterationSpace) else None
    if space is None or space.item or space.step != 1 or r < 1:
        return itertools.combinations(iterable, r)
    return ProductSpace(recorder, (space,) * r, rising=True)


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
    if not isinstance(value, Tensor | IterationSpace):
        return len(value)
    if isinstance(value, Tensor) and not value.ndim:
        raise TypeError("A scalar has no length.")
    if isinstance(value, IterationSpace) and value.once:
        raise TypeError("An iterator has no length.")
    count = _exact_count(value) if isinstance(value, IterationSpace) else value.extents[0]
    return size(recorder, recorder.facts.length(count))


@handles(reversed, always=True)
def _reversed(recorder: Recorder, values: Any) -> Any:
    if (space := space_of(recorder, values)) is None:
        return reversed(values)
    if space.once:
        raise TypeError("An iterator cannot be reversed.")
    if recorder.facts.data_sizes.among(space.count):
        count = _exact_count(space)
        return IterationSpace(recorder, ZERO, count, 1, lambda at: space.at(space.last - at * space.step), once=True)
    stop = space.start - (1 if space.step > 0 else -1)
    return replace(space, start=space.last, stop=stop, step=-space.step, once=True)


@handles(enumerate, always=True)
def _enumerate(recorder: Recorder, iterable: Any, start: Any = 0) -> Any:
    if (space := space_of(recorder, iterable)) is None:
        return enumerate(iterable, start)
    start = without_data(start)
    first, offset = (ZERO, HANDLERS[int](recorder, start)) if is_from_data(start) else (as_index(start), None)

    def item(at: Index) -> tuple[Any, Any]:
        number = size(recorder, at) if offset is None else offset + size(recorder, at)
        return number, space.at(space.start + (at - first) * space.step)

    return IterationSpace(recorder, first, first + space.count, 1, item, once=True, pairs=space.pairs)


@handles(itertools.repeat, always=True)
def _repeat(recorder: Recorder, object: Any, times: Any = None) -> Any:
    if times is None or (space := space_of(recorder, _range(recorder, times))) is None:
        return itertools.repeat(object)
    return replace(space, item=lambda _: object, once=True)


@handles(itertools.pairwise)
def _pairwise(recorder: Recorder, values: Any) -> Any:
    if not isinstance(values, Tensor):
        return itertools.pairwise(values)
    space = _zip(recorder, values, values[1:])
    if values.ndim > 1:  # Rows are views, which see every write.
        return space
    pairs = Pairwise(values)
    return replace(space, item=pairs.at, pairs=(pairs,))


@handles(zip, always=True)
def _zip(recorder: Recorder, *iterables: Any, strict: bool = False) -> Any:
    facts, spaces = recorder.facts, [space for each in iterables if (space := space_of(recorder, each)) is not None]
    if not spaces or len(spaces) < len(iterables):
        return zip(*iterables, strict=strict)
    counts = [space.count for space in spaces]
    if strict and not all(facts.require("zip", equal(facts.length(n), facts.length(counts[0]))) for n in counts):
        raise ArgumentError(f"the arguments of zip differ in length, at {facts.place}")

    def item(at: Index) -> tuple[Any, ...]:
        return tuple(space.at(space.start + at * space.step) for space in spaces)

    pairs = tuple(each for space in spaces for each in space.pairs)
    return IterationSpace(recorder, ZERO, reduce(facts.least, counts), 1, item, once=True, pairs=pairs)
