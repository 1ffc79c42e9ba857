"""The steps that `auto` has taken so far and why, and what it has given up.

Every refusal ends up in `Plan.trying`, which undoes the steps that led to it and leaves a note for the user.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Concatenate, ParamSpec, TypeVar

from polysched.analysis.exits import exit_of
from polysched.analysis.liveness import users
from polysched.analysis.segments import is_along_a_segment, iterators_of, needs_exit
from polysched.cost.workload import Workload
from polysched.errors import BudgetExceeded, DeviceLimit, IllegalSchedule
from polysched.lower.gpu.kernel import check_registers
from polysched.model.expressions import variables_of
from polysched.model.state import State
from polysched.model.tree import Place, parts_of, shared_loops
from polysched.passes.apply import apply
from polysched.passes.declaration import Made
from polysched.passes.step import Step
from polysched.polyhedra.context import is_starved

_P = ParamSpec("_P")
_T = TypeVar("_T")

_LOG = logging.getLogger("polysched")
FAULT = "a fault in polysched, which we ask you to report"


class Declined(Exception):
    """A strategy gives a candidate up, though no step was refused. The message is the reason, as a clause."""


class Candidate:
    """The steps that `steps(plan, *args, **options)` takes. `otherwise` tells the user what happens without them."""

    def __init__(
        self, otherwise: str, steps: Callable[Concatenate[Plan, _P], object], /, *args: _P.args, **options: _P.kwargs
    ) -> None:
        self.otherwise = otherwise
        self.take: Callable[[Plan], object] = lambda plan: steps(plan, *args, **options)


# What a strategy returns: its candidates for one region, the best first.
Candidates = Iterator[Candidate]


@dataclass
class Plan(Workload):
    """`choices` and `offered` are tuning's: see `choose`.

    `boundaries` says, by array, why the statements that share it are not in one kernel. `partials` are the arrays
    that hold the results of a reduction's chunks. The loops around `settled` statements have their final order.
    """

    steps: list[Step] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    choices: Mapping[str, int] = field(default_factory=dict)
    offered: dict[str, int] = field(default_factory=dict)
    partials: set[str] = field(default_factory=set)
    boundaries: dict[str, str] = field(default_factory=dict)
    settled: frozenset[str] = frozenset()

    def take(self, name: str, /, *args: object, why: str, **options: object) -> Made:
        """Take a step, and return the loops that it made."""
        step = Step(name, *args, **options)
        state, made = apply(self.state, step)
        if name == "stage":
            check_registers(self.state, state)
        if self.has_exits:
            _check_exits(self.state, state)
            _check_row_copies(self.state, state)
        self.state = state
        self.steps.append(step)
        self.reasons.append(why)
        return made

    @cached_property
    def has_exits(self) -> bool:
        """Whether some loop has to keep its exit."""
        return any(needs_exit(self.state, loop) for loop in self.state.loops.values())

    def attempt(self, otherwise: str, name: str, /, *args: object, why: str, **options: object) -> Made | None:
        """Take a step that a candidate can do without. None if it is refused."""
        with self.trying(otherwise):
            return self.take(name, *args, why=why, **options)
        return None

    def take_first(self, candidates: Iterable[Candidate]) -> bool:
        """Take the first of the candidates that is accepted. False if there is none."""
        older = set(self.notes)
        for candidate in candidates:
            refusals = [note for note in self.notes if note not in older]
            with self.trying(candidate.otherwise):
                candidate.take(self)
                # This one has averted what the notes of earlier ones with the same aim say.
                self.withdraw([note for note in refusals if candidate.otherwise in note])
                return True
        return False

    def stage(self, arrays: Sequence[str], scope: str, at: str, why: str) -> Sequence[str]:
        """Stage the arrays together, or failing that one by one. Returns those that were accepted."""

        def is_accepted(*some: str) -> bool:
            made = self.attempt("An array stays in global memory", "stage", *some, scope=scope, at=at, why=why)
            return made is not None

        notes = len(self.notes)
        if not arrays or is_accepted(*arrays):
            return arrays
        del self.notes[notes:]  # Each array gets its own answer.
        return [array for array in arrays if is_accepted(array)]

    def note(self, *notes: str) -> None:
        """Tell the user, once, what was given up and why."""
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    def withdraw(self, notes: Collection[str]) -> None:
        """Take back notes that a later step has made untrue."""
        self.notes = [note for note in self.notes if note not in notes]

    @contextmanager
    def trying(self, otherwise: str, undo: bool = True) -> Iterator[None]:
        """A failure of any kind leaves the block, and becomes a note that starts with `otherwise`.

        A budget around the block that has run out is no failure of this one, and passes on.
        """
        state, steps, notes = self.state, len(self.steps), list(self.notes)
        try:
            yield
        except Exception as error:
            if undo:
                self.state, self.notes = state, notes
                del self.steps[steps:], self.reasons[steps:]
            if is_starved():
                raise
            self.note(f"{otherwise}: {cause(error)}")

    def fork(self) -> Plan:
        """A plan in which to see what steps lead to, without changing this one."""
        return replace(self, steps=list(self.steps), reasons=list(self.reasons), notes=list(self.notes))

    def follow(self, fork: Plan) -> None:
        """Take the steps that a fork of this plan has taken."""
        self.state, self.steps, self.reasons = fork.state, fork.steps, fork.reasons
        self.settled = fork.settled
        self.note(*fork.notes)

    def choose(self, name: str, *options: _T) -> _T:
        """The first of the distinct `options`, unless `choices` has another position. `offered` notes their number."""
        distinct = [option for n, option in enumerate(options) if option not in options[:n]]
        self.offered[name] = max(len(distinct), self.offered.get(name, 0))
        return distinct[min(self.choices.get(name, 0), len(distinct) - 1)]


def _check_exits(before: State, after: State) -> None:
    """Decline a step after which a statement would idle through the rest of a loop that it used to leave."""

    def leaves_along(state: State, place: Place, is_needed: bool) -> Iterator[str]:
        """The iterators whose outermost loop has an exit, from the outside in."""
        seen = set[str]()
        for loop in place.loops:
            moving = iterators_of(state, place, loop)
            if needs_exit(state, loop) if is_needed else exit_of(state, loop):
                yield from moving - seen
            seen |= moving

    changed = (nest for nest in parts_of(after.tree) if nest not in before.tree.contents.nodes)
    for place in (place for nest in changed for place in after.places_under(nest)):
        earlier = before.places_of(place.leaf.statement)
        needed = len(list(leaves_along(before, earlier[0], True))) if earlier else 0
        if len(list(islice(leaves_along(after, place, False), needed))) < needed:
            raise Declined(f"{place.leaf.statement} could no longer leave its loop early")


def _check_row_copies(before: State, after: State) -> None:
    """Decline a step that parts the uses of a temporary along a segment, whose copies then cannot be folded."""

    def shared_iterators(state: State, array: str) -> dict[str, set[str]]:
        """For each statement that uses the array, the iterators that only loops around all of the uses move."""
        places = users(state, array)
        shared, found = shared_loops(*places), {}
        for place in places:
            own = (iterators_of(state, place, loop) for loop in place.loops if loop not in shared)
            found[place.leaf.statement] = set(state.statements[place.leaf.statement].iterators).difference(*own)
        return found

    for name, array in before.arrays.items():
        if array.role != "temporary" or len(array.shape) < 2 or not is_along_a_segment(before, name):
            continue
        old = shared_iterators(before, name)
        for statement, iterators in shared_iterators(after, name).items():
            elements = (access.element for access in after.statements[statement].accesses if access.array == name)
            lost = old.get(statement, set()) - iterators
            if any(element and not lost.isdisjoint(variables_of(element)) for element in elements):
                raise Declined(f"each row would keep a copy of {name}, with room for all rows")


def recognised(analysis: Callable[_P, _T], *args: _P.args, **options: _P.kwargs) -> _T | None:
    """What an analysis finds, or None if the code is of another kind. No step was proposed, so nothing is given up."""
    try:
        return analysis(*args, **options)
    except IllegalSchedule:
        return None


def cause(error: Exception) -> str:
    """One line for a note. Anything but a refusal is also logged, since it should not have happened."""
    line = next(iter(str(error).splitlines()), "")
    if isinstance(error, Declined):
        return f"{line}."
    if isinstance(error, IllegalSchedule | DeviceLimit | BudgetExceeded):
        return line
    _LOG.warning("polysched: auto takes a plainer schedule, because of a fault in polysched", exc_info=error)
    return f"{FAULT}: {type(error).__name__}: {line}"
