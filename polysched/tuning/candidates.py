"""From choices to a compiled schedule: the part of tuning that any thread, process or machine can do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from polysched.model.device import Device
from polysched.model.numerics import Numerics
from polysched.model.signature import ArrayParameter, ConstantParameter, Parameter, Signature
from polysched.module import Module
from polysched.program import Program
from polysched.saved.steps import Steps

Choices = dict[str, int]


@dataclass(frozen=True)
class CompiledCandidate:
    """`offered` has the number of options for each parameter that the strategies came to."""

    choices: Choices
    offered: dict[str, int]
    steps: Steps
    reasons: list[str]
    notes: list[str]
    module: Module
    spill_bytes: int


def without_constants(program: Program, values: Sequence[Any]) -> tuple[Program, tuple[Any, ...]]:
    """The program and its arguments with None for each constant, which tracing has used up.

    A function or an object among them might not pickle, and the copy that came back would not be the caller's. The
    leaves of trees and the implicit arrays are passed one by one.
    """
    signature = program._state.signature
    given = [*zip(signature.parameters, values, strict=True)]
    parameters = tuple(map(_bare, signature.parameters))
    state = replace(program._state, signature=Signature(signature.name, parameters, signature.result), before=None)
    return Program(state, program._notes), tuple(None if isinstance(p, ConstantParameter) else x for p, x in given)


def _bare(parameter: Parameter) -> Parameter:
    if isinstance(parameter, ArrayParameter):
        return ArrayParameter(parameter.name, parameter.array)
    return replace(parameter, value=None) if isinstance(parameter, ConstantParameter) else parameter


def build(program: Program, target: str, device: Device, numerics: Numerics, choices: Choices) -> CompiledCandidate:
    """Schedule, generate and compile. The compiler's output stays in the cache, where the first call finds it."""
    plan = program._plan(target, device, numerics, {}, choices)
    schedule = program._planned(plan)
    module = schedule.compile(target=target)
    module._build()
    spills = sum(kernel.spill_bytes for kernel in module.resources()) if target == "cuda" else 0
    return CompiledCandidate(choices, plan.offered, schedule.steps, plan.reasons, plan.notes, module, spills)
