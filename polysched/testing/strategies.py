"""Hypothesis strategies for programs, steps and schedules."""

from collections.abc import Sequence
from random import Random
from typing import TypeVar

from polysched.errors import ArgumentError, ToolError
from polysched.model.device import Device
from polysched.passes.step import Step
from polysched.program import Program
from polysched.schedule import Schedule
from polysched.testing.random_programs import RandomProgram, random_program
from polysched.testing.random_steps import KINDS, random_schedule, random_step

try:
    from hypothesis import note
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ToolError("hypothesis", "strategies need Hypothesis: pip install 'polysched[testing]'") from error

__all__ = ["RandomProgram", "programs", "schedules", "steps"]

_T = TypeVar("_T")


def programs() -> st.SearchStrategy[RandomProgram]:
    """Loop nests in integers, with fixed or symbolic sizes. Each has `source`, `function` and `program`."""
    return _randoms().map(random_program)


def steps(start: Program | Schedule, kinds: Sequence[str] = KINDS) -> st.SearchStrategy[Step]:
    """One step of one of these kinds, on the loops and arrays of `start`. It may be one that is refused."""
    schedule = _schedule(start)
    if not kinds or not set(kinds) <= set(KINDS):
        raise ArgumentError(f"kinds must be a list of some of {', '.join(KINDS)}, not {kinds!r}", argument="kinds")
    drawn = _randoms().map(lambda rng: random_step(rng, schedule, rng.choice(kinds)))
    return drawn.flatmap(lambda step: st.nothing() if step is None else st.just(step))


def schedules(start: Program | Schedule) -> st.SearchStrategy[Schedule]:
    """`start` after up to a dozen steps that it accepts."""
    schedule = _schedule(start)

    def drawn(rng: Random) -> Schedule:
        found = random_schedule(rng, schedule)
        note(f"Steps: schedule{''.join(f'.{step}' for step in found.steps)}")
        return found

    return _randoms().map(drawn)


def _schedule(start: Program | Schedule) -> Schedule:
    if not isinstance(start, Program | Schedule):
        raise ArgumentError(f"expected a Program or a Schedule, not a value of type {type(start).__name__}")
    # An example that was found on one machine has to mean the same on another.
    return start.schedule(device=Device()) if isinstance(start, Program) else start


class _Drawn(Random):
    """Chance that Hypothesis decides. It shrinks towards the first of any choice, and towards no event happening.

    Its own `randoms()` favours 0.0, at which every rare event would happen at once.
    """

    def __init__(self, draw: st.DrawFn) -> None:
        super().__init__(0)
        self._draw = draw

    def _randbelow(self, n: int) -> int:
        return self._draw(st.integers(0, n - 1))

    def random(self) -> float:
        return 1 - (self._randbelow(100) + 0.5) / 100

    def sample(self, population: Sequence[_T], k: int) -> list[_T]:  # type: ignore[override]
        """From a long list, `Random` draws until it has different members, and the simplest draws are all the same."""
        left = list(population)
        return [left.pop(self._randbelow(len(left))) for _ in range(k)]


@st.composite
def _randoms(draw: st.DrawFn) -> Random:
    return _Drawn(draw)
