"""Logic on Python bools that may be constants, `Size`s or `Tensor`s. Constants are folded."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

from polysched.frontend.tracing.builders import negate
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Size, Tensor, scalar
from polysched.model.index import negation


def both_true(a: Any, b: Any) -> Any:
    """`a and b` of Python bools."""
    if isinstance(a, bool) or isinstance(b, bool):
        known, other = (a, b) if isinstance(a, bool) else (b, a)
        return other if known else False
    return a & b


def any_true(conditions: Iterable[Any]) -> Any:
    """`any(conditions)`"""
    conditions = [condition for condition in conditions if condition is not False]
    if any(condition is True for condition in conditions):
        return True
    return reduce(lambda a, b: a | b, conditions) if conditions else False


def negated(condition: Any) -> Any:
    """`not condition`"""
    if isinstance(condition, Size):
        return replace(condition, value=negation(condition.value))
    if isinstance(condition, Tensor):
        return scalar(condition.recorder, negate(condition.at()), weak=True)
    return not condition


def is_possible(recorder: Recorder, when: Any) -> bool:
    """Whether the condition `when` may be true in the present scope."""
    return not recorder.facts.proves(negation(when.value)) if isinstance(when, Size) else when is not False
