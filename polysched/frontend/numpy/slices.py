"""Where a slice starts and how long it is, with Python's clamping and counting from the end."""

from collections.abc import Callable
from typing import Any

from polysched.errors import ArgumentError
from polysched.frontend.tracing.data_ranges import goes_up, slice_from_data, step_of
from polysched.frontend.tracing.facts import Facts
from polysched.frontend.tracing.from_data import is_static, without_data
from polysched.frontend.tracing.iteration_spaces import range_length
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Size, as_index
from polysched.model.index import ONE, ZERO, Index, at_least, index, less, negation, select


def sliced(recorder: Recorder, part: slice, extent: Index) -> tuple[Index, Index, Index]:
    """Start, step and extent. A bound that can only make the slice empty is left as it is, and the extent negative."""
    facts = recorder.facts
    step = ONE if part.step is None else step_of(recorder, part.step, "a slice")
    is_rising = goes_up(recorder, step) is not False
    if is_rising and not facts.require("a slice, which takes only a positive step from data,", at_least(step, 1)):
        raise ArgumentError(f"the step of a slice changes its sign, at {facts.place}")
    # Going up, positions run from 0 to the extent; going down, from one less to -1.
    low, high = (ZERO, extent) if is_rising else (index(-1), extent - 1)

    def position(at: Index, lower: bool) -> Index:
        def from_start() -> Index:
            return at if lower else _pick(facts, at_least(high, at), at, high, facts.least)

        def from_end() -> Index:
            return _pick(facts, at_least(at + extent, low), at + extent, low, facts.greatest) if lower else at + extent

        if facts.depends_on_data(at):
            case = 0 if facts.proves(at_least(at, 0)) else None
        else:
            case = facts.choose("a slice", at_least(at, 0), less(at, 0))
        if case is not None:
            return from_end() if case else from_start()
        return facts.greatest(low, facts.least(high, select(less(at, 0), at + extent, at)))

    def limit(given: Any, lower: bool) -> Any:
        """Its position, if that is affine."""
        if given is None:
            return low if lower else high
        value = without_data(given)
        if is_static(value, "a slice bound") or (isinstance(value, Size) and value.value.is_affine):
            return position(facts.bound(as_index(value), "a slice bound"), lower)
        return value

    start, stop = limit(part.start, lower=is_rising), limit(part.stop, lower=not is_rising)
    if not (isinstance(start, Index) and isinstance(stop, Index) and step.is_constant):
        start, count = slice_from_data(recorder, start, stop, step if is_rising else -step, is_rising, extent)
        return start, step, count
    count = range_length(start, stop, step.constant)
    if facts.depends_on_data(count):  # Two that are empty must be equal, for the checks that compare them.
        return start, step, facts.length(count)
    return (ZERO, step, ZERO) if count.is_constant and count.constant <= 0 else (start, step, count)


def _pick(facts: Facts, within: Index, at: Index, limit: Index, clamp: Callable[[Index, Index], Index]) -> Index:
    """`at` if it can be required to lie `within` its limit, else the clamped value."""
    if facts.proves(within):
        return at
    if facts.depends_on_data(within):
        return clamp(at, limit)
    if not facts.varies(within):
        case = facts.choose("a slice", within, negation(within))
        return clamp(at, limit) if case is None else (at, limit)[case]
    # The last tile of `x[i:i + 4]` is whole only for some sizes. That is no case to require without an example.
    needed = facts.needs(within)
    if needed is None or facts.needs_divisibility(needed):
        return clamp(at, limit)
    return at if facts.require("a slice", within) else clamp(at, limit)
