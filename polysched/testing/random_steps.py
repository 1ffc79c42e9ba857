"""Random steps, drawn from the candidates that each step offers. Most suit the schedule at hand."""

from collections.abc import Sequence
from contextlib import suppress
from random import Random

from polysched.errors import BudgetExceeded, DeviceLimit
from polysched.passes.declaration import STEPS
from polysched.passes.moves import REFUSALS, candidates, changes
from polysched.passes.step import Step
from polysched.polyhedra.context import locked
from polysched.schedule import Schedule

# Random programs repeat nothing.
KINDS = tuple(name for name, group in STEPS.items() if group != "repeats")
REORDERING = [name for name in KINDS if STEPS[name] != "mapping"]
MAPPING = [name for name in KINDS if STEPS[name] == "mapping"]
# How many candidates are tried for one that is accepted.
TRIES = 4


def random_kinds(rng: Random) -> list[str]:
    """The names of some steps: in any order at all, or roughly as a person would map a nest to a GPU."""
    if rng.random() < 0.4:
        return rng.choices(KINDS, k=rng.randint(5, 12))
    first = [*rng.choices(REORDERING, k=rng.randrange(4)), rng.choice(["tile", "tile", "split", "reduce"])]
    rest = ["bind", "bind", "stage", *rng.choices(MAPPING, k=rng.randint(1, 4)), *rng.sample(REORDERING, 2)]
    return first + rng.sample(rest, len(rest))


@locked
def random_step(rng: Random, schedule: Schedule, kind: str) -> Step | None:
    """A step of this kind, or None if the schedule has nothing to try it on. One in five is not tried first."""
    state = schedule._state
    loops: list[str | None] = [*rng.sample(list(state.loops), len(state.loops))] or [None]
    drawn: list[Step] = []
    for loop in loops:
        if offered := list(candidates(state, kind, loop, rng)):
            drawn.append(rng.choice(offered))
            if rng.random() >= 0.8 or len(drawn) == TRIES or changes(state, drawn[-1]):
                break
    return drawn[-1] if drawn else None


def random_schedule(rng: Random, schedule: Schedule) -> Schedule:
    """The schedule after those of a few random steps that it accepts."""
    way = [schedule]
    for kind in random_kinds(rng):
        if step := random_step(rng, way[-1], kind):
            with suppress(*REFUSALS):
                way.append(way[-1].apply(step))
    return last_that_fits(way)


def last_that_fits(way: Sequence[Schedule]) -> Schedule:
    """Some limits show only when a schedule is compiled."""
    for schedule in reversed(way[1:]):
        with suppress(BudgetExceeded, DeviceLimit):
            schedule.compile(target="sim")
            return schedule
    return way[0]
