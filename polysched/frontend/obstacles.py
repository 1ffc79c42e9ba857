"""One refusal for all that stands in a function's way."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.errors import Error, Obstacle, Unsupported
from polysched.frontend.caller_containers import CallerContainers
from polysched.frontend.constants import Choice
from polysched.frontend.implicit_arguments import ImplicitArguments, StaleConstant
from polysched.frontend.parameters import Arguments, BoundArguments
from polysched.frontend.python.interpreter.locations import FAULTS, located_in, too_deep
from polysched.frontend.python.interpreter.survey import Findings, Survey
from polysched.frontend.python.outside.guards import Guards
from polysched.frontend.sharing import Sharing
from polysched.frontend.tracing.facts import Facts
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.refusals import OUTSIDE
from polysched.polyhedra.context import budget

# No pass starts once those before it have taken this much of the recorder's work, which is some seconds'.
_MOST_WORK = 400_000


def with_later_obstacles(
    first: Unsupported, function: Callable[..., Any], call: BoundArguments, specs: bool, choice: Choice
) -> Unsupported:
    """The refusal to give for a call whose trace has ended in `first`."""
    found: dict[object, Obstacle] = {}
    later = _surveyed(function, call, specs, choice)
    has_better_line = first.construct == too_deep().construct and any(x.construct == first.construct for x in later)
    for refusal in later if has_better_line else [first, *later]:
        (each,) = refusal.obstacles
        found.setdefault((each.file, each.line, each.construct), replace(each, hint=each.hint or OUTSIDE))
    head, *others = found.values()
    return Unsupported(head.construct, file=head.file, line=head.line, hint=head.hint, others=others)


def _surveyed(function: Callable[..., Any], call: BoundArguments, specs: bool, choice: Choice) -> list[Unsupported]:
    """The obstacles of a call that has been refused, as far as they can be found. The first may be among them."""
    findings, work, is_complete = Findings(), 0, False
    while not is_complete and work < _MOST_WORK:
        arguments = Arguments(call, frozenset(), specs, frozenset(), choice)
        recorder = Recorder(Facts(arguments.sizes, arguments.examples))
        recorder.facts.force_int64 = True
        values, guards = arguments.values(recorder), Guards(call.values)
        implicit = ImplicitArguments(arguments, values, recorder, guards, choice, keeps=False)
        survey, at_the_end = Survey(recorder, guards, implicit.traced, findings), []
        containers = CallerContainers(recorder, call, values)
        survey.are_identical_arguments = containers.are_identical
        is_complete = True  # An error that no line is to blame for, such as a limit, ends the search.
        with suppress(Error, RecursionError, *FAULTS), budget("tracing"), np.errstate(all="ignore"):
            try:
                is_complete, result = survey.run(function, containers.args, containers.keywords)
            except StaleConstant:
                is_complete = False
            at_the_end = _at_the_end(function, survey, containers, result) if is_complete else []
        work += recorder.work
    return [*survey.obstacles.values(), *at_the_end]


def _at_the_end(
    function: Callable[..., Any], survey: Survey, containers: CallerContainers, result: Any
) -> list[Unsupported]:
    """Those that show only when the whole function has run."""
    recorder, returned, found = survey.recorder, list[str](), []
    try:
        if result is not survey.unknown:
            containers.describe(result, returned)
    except Unsupported as refusal:
        found.append(located_in(function, refusal))
    return [*Sharing(recorder, returned).refusals, *(each for each in found if isinstance(each, Unsupported))]
