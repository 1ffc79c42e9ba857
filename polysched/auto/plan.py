"""The steps that `auto` has taken so far and why, and what it has given up."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from polysched.errors import BudgetExceeded, DeviceLimit, IllegalSchedule
from polysched.model.index import Index
from polysched.model.state import State
from polysched.passes.apply import apply
from polysched.passes.lower.kernel import EXCESS
from polysched.passes.step import Step

_T = TypeVar("_T")

REFUSALS = IllegalSchedule, DeviceLimit, BudgetExceeded
# Stands for an extent with no example.
LARGE = 1 << 22
# The same, where the extents of several loops are multiplied.
UNKNOWN_EXTENT = 1024


@dataclass
class Trial:
    succeeded: bool = False


@dataclass
class Plan:
    """`examples` holds the sizes of the call that is being compiled, if there is one.

    `boundaries` says, by array, why the statements that share it are not in one kernel. `partials` are the arrays
    that hold the results of a reduction's chunks.
    """

    state: State
    examples: Mapping[str, int] = field(default_factory=dict)
    reassociate: bool = True
    steps: list[Step] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    choices: Mapping[str, int] = field(default_factory=dict)
    offered: dict[str, int] = field(default_factory=dict)
    partials: set[str] = field(default_factory=set)
    boundaries: dict[str, str] = field(default_factory=dict)

    def take(self, name: str, /, *args: object, why: str, **options: object) -> None:
        step = Step(name, *args, **options)
        state = apply(self.state, step)
        if name == "stage" and EXCESS in state.memo:
            raise state.memo[EXCESS]
        self.state = state
        self.steps.append(step)
        self.reasons.append(why)

    def attempt(self, name: str, /, *args: object, why: str, **options: object) -> str | None:
        """Take the step if it is accepted. Else return the refusal's first line."""
        try:
            self.take(name, *args, why=why, **options)
        except REFUSALS as error:
            return str(error).splitlines()[0]
        return None

    def stage(self, arrays: Sequence[str], scope: str, at: str, why: str) -> None:
        """Stage the arrays together, or failing that each one that is accepted, with a note for any other."""
        if arrays and self.attempt("stage", *arrays, scope=scope, at=at, why=why):
            refusals = [self.attempt("stage", array, scope=scope, at=at, why=why) for array in arrays]
            self.notes += [f"An array stays in global memory: {refusal}" for refusal in refusals if refusal]

    @contextmanager
    def trying(self, otherwise: str) -> Iterator[Trial]:
        """Take all of the steps inside or none. A refusal becomes a note that starts with `otherwise`."""
        trial, state, steps, notes = Trial(), self.state, len(self.steps), len(self.notes)
        try:
            yield trial
            trial.succeeded = True
        except REFUSALS as error:
            self.state = state
            del self.steps[steps:], self.reasons[steps:], self.notes[notes:]
            self.notes.append(f"{otherwise}: {str(error).splitlines()[0]}")

    def choose(self, name: str, *options: _T) -> _T:
        """The first of the distinct `options`, unless `choices` has another position. `offered` notes their number."""
        distinct = [option for n, option in enumerate(options) if option not in options[:n]]
        self.offered[name] = max(len(distinct), self.offered.get(name, 0))
        return distinct[min(self.choices.get(name, 0), len(distinct) - 1)]

    def knows(self, extent: Index) -> bool:
        return self.state.sizes.expand(extent).variables <= self.examples.keys()

    def estimate(self, extent: Index, unknown: int | None = None) -> int:
        """What an extent is worth in the example."""
        return (
            max(self.state.sizes.expand(extent).evaluate(self.examples), 1) if self.knows(extent) else unknown or LARGE
        )
