"""Handlers of `range`, `zip`, `enumerate`, `itertools` and the like, which give the iteration space of a loop."""

import itertools
import operator
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from polysched.errors import ArgumentError, Unsupported
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.iteration_spaces import IterationSpace, Pairwise, ProductSpace, is_range, space_of
from polysched.frontend.tracing.queries import is_traced
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import AS_INT, Tensor, as_index, size
from polysched.model.index import ZERO, Index, equal


@handles(range)
def _range(recorder: Recorder, *limits: Any) -> IterationSpace | range:
    start, stop, step = {1: (0, *limits, 1), 2: (*limits, 1)}.get(len(limits), limits)
    if (step := operator.index(step)) == 0:
        raise ArgumentError(f"a range has a step of zero, at {recorder.facts.place}")
    if not is_traced((start, stop)):
        return range(start, stop, step)
    if any(isinstance(limit, Tensor) and not limit.ndim and limit.position() is None for limit in (start, stop)):
        hint = f"{AS_INT} Or loop up to a size, with `if` or `break` inside; for sparse rows, use np.add.at."
        raise Unsupported("a loop bound that depends on data", hint=hint)
    start, stop = (recorder.facts.bound(as_index(limit), "a loop bound") for limit in (start, stop))
    return IterationSpace(recorder, start, stop, step)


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
    return size(recorder, recorder.facts.length(value.count if isinstance(value, IterationSpace) else value.extents[0]))


@handles(reversed, always=True)
def _reversed(recorder: Recorder, values: Any) -> Any:
    if (space := space_of(recorder, values)) is None:
        return reversed(values)
    if space.once:
        raise TypeError("An iterator cannot be reversed.")
    stop = space.start - (1 if space.step > 0 else -1)
    return replace(space, start=space.last, stop=stop, step=-space.step, once=True)


@handles(enumerate, always=True)
def _enumerate(recorder: Recorder, iterable: Any, start: Any = 0) -> Any:
    if (space := space_of(recorder, iterable)) is None:
        return enumerate(iterable, start)
    first = as_index(start)

    def item(at: Index) -> tuple[Any, Any]:
        return size(recorder, at), space.at(space.start + (at - first) * space.step)

    return IterationSpace(recorder, first, first + space.count, 1, item, once=True, pairs=space.pairs)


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
