"""The steps that `auto` has taken so far and why, and what it has given up."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, TypeVar

from polysched.errors import BudgetExceeded, DeviceLimit, IllegalSchedule
from polysched.lower.gpu.kernel import check_registers
from polysched.model.index import Index
from polysched.model.state import State
from polysched.passes.apply import apply
from polysched.passes.declaration import Made
from polysched.passes.step import Step
from polysched.polyhedra.context import budget, is_starved
from polysched.polyhedra.names import fresh

_P = ParamSpec("_P")
_T = TypeVar("_T")

_LOG = logging.getLogger("polysched")

REFUSALS = IllegalSchedule, DeviceLimit, BudgetExceeded
# Stands for an extent with no example.
LARGE = 1 << 22
# The same, where the extents of several loops are multiplied.
UNKNOWN_EXTENT = 1024
# isl's operations, at about four million a second: for one strategy, for all that prepare the mapping, and in all.
STRATEGY_BUDGET, PREPARING_BUDGET, TOTAL_BUDGET = 14_000_000, 22_000_000, 36_000_000
# A phase also ends after as many seconds of CPU as its operations would take at this rate.
SLOWEST_RATE = 3_000_000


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
    steps: list[Step] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    choices: Mapping[str, int] = field(default_factory=dict)
    offered: dict[str, int] = field(default_factory=dict)
    partials: set[str] = field(default_factory=set)
    boundaries: dict[str, str] = field(default_factory=dict)

    @property
    def reassociate(self) -> bool:
        return self.state.reassociate

    def take(self, name: str, /, *args: object, why: str, **options: object) -> Made:
        """Take a step, and return the loops that it made."""
        step = Step(name, *args, **options)
        state, made = apply(self.state, step)
        if name == "stage":
            check_registers(self.state, state)
        self.state = state
        self.steps.append(step)
        self.reasons.append(why)
        return made

    def attempt(self, name: str, /, *args: object, why: str, **options: object) -> str | None:
        """Take the step if it is accepted. Else return the refusal's first line."""
        try:
            self.take(name, *args, why=why, **options)
        except Exception as error:
            if is_starved():
                raise
            return cause(error)
        return None

    def stage(self, arrays: Sequence[str], scope: str, at: str, why: str) -> None:
        """Stage the arrays together, or failing that each one that is accepted, with a note for any other."""
        if arrays and self.attempt("stage", *arrays, scope=scope, at=at, why=why):
            refusals = [self.attempt("stage", array, scope=scope, at=at, why=why) for array in arrays]
            self.notes += [f"An array stays in global memory: {refusal}" for refusal in refusals if refusal]

    @contextmanager
    def trying(self, otherwise: str) -> Iterator[Trial]:
        """Take all of the steps inside or none. A failure of any kind becomes a note that starts with `otherwise`."""
        trial, state, steps, notes = Trial(), self.state, len(self.steps), len(self.notes)
        try:
            yield trial
            trial.succeeded = True
        except Exception as error:
            self.state = state
            del self.steps[steps:], self.reasons[steps:], self.notes[notes:]
            if is_starved():
                raise
            self.notes.append(f"{otherwise}: {cause(error)}")

    def run(self, strategy: Callable[Concatenate["Plan", _P], _T], *args: _P.args, **options: _P.kwargs) -> _T | None:
        """What a strategy returns. If it fails or passes its budget, None, and a note in place of its steps."""
        name = strategy.__name__.strip("_")
        with self.trying(f"The schedule goes without {name}"), budget("this strategy", STRATEGY_BUDGET):
            result = strategy(self, *args, **options)
            if isinstance(result, Plan):  # One that has compared several plans returns the best.
                self.state, self.steps, self.reasons = result.state, result.steps, result.reasons
                self.notes = result.notes
            return result
        return None

    @contextmanager
    def phase(self, otherwise: str, operations: int) -> Iterator[None]:
        """Share a budget among strategies. When it ends, the steps so far stay, and a note starts with `otherwise`."""
        try:
            with budget("choosing the schedule", operations, operations / SLOWEST_RATE):
                yield
        except Exception as error:
            if is_starved():
                raise
            self.notes.append(f"{otherwise}: {cause(error)}")

    def new_name(self, name: str, freed: Sequence[str] = ()) -> str:
        """What the next step will call a loop that it would like to call `name`, once it has removed the `freed`."""
        return fresh(name, self.state.loops.keys() - freed)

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


def cause(error: Exception) -> str:
    """One line for a note. Anything but a refusal is also logged, since it should not have happened."""
    line = next(iter(str(error).splitlines()), "")
    if isinstance(error, REFUSALS):
        return line
    _LOG.warning("polysched: auto takes a plainer schedule, because of a fault in polysched", exc_info=error)
    return f"a fault in polysched, which we ask you to report: {type(error).__name__}: {line}"
