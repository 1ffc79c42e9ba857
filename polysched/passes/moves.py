"""The steps that are legal at a loop."""

from collections.abc import Iterator
from contextlib import suppress
from random import Random

from polysched.errors import ArgumentError, BudgetExceeded, DeviceLimit, IllegalSchedule
from polysched.model.state import State
from polysched.passes.apply import apply
from polysched.passes.declaration import STEPS, declaration
from polysched.passes.site import Site
from polysched.passes.step import Step

REFUSALS = ArgumentError, BudgetExceeded, DeviceLimit, IllegalSchedule


def moves(state: State, loop: str | None) -> list[Step]:
    """The candidates of every step that are accepted, and change something. Their factors are examples."""
    return [step for name in STEPS for step in candidates(state, name, loop) if changes(state, step)]


def candidates(state: State, name: str, loop: str | None, rng: Random | None = None) -> Iterator[Step]:
    """What the step offers at `loop`. Without a loop, that is the step itself if it needs no argument."""
    declared = declaration(name)
    if loop is not None:
        yield from dict.fromkeys(declared.offers(Site(name, state, state.loop(loop), rng)))
    elif all(parameter.default is not parameter.empty for parameter in declared.signature.parameters.values()):
        yield Step(name)


def changes(state: State, step: Step) -> bool:
    """Whether the step is accepted, and does something."""
    with suppress(*REFUSALS):
        return apply(state, step).state is not state
    return False
