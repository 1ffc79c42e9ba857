"""From choices to a compiled schedule: the part of tuning that any thread, process or machine can do."""

from __future__ import annotations

from dataclasses import dataclass

from polysched.faces import Module
from polysched.model.device import Device
from polysched.passes.saved import Steps
from polysched.program import Program

Choices = dict[str, int]


@dataclass(frozen=True)
class Candidate:
    """`offered` has the number of options for each parameter that the strategies came to."""

    choices: Choices
    offered: dict[str, int]
    steps: Steps
    reasons: list[str]
    notes: list[str]
    module: Module
    spill_bytes: int


def build(program: Program, target: str, device: Device, reassociate: bool, choices: Choices) -> Candidate:
    """Schedule, generate and compile. The compiler's output stays in the cache, where the first call finds it."""
    plan = program._plan(target, device, reassociate, {}, choices)
    schedule = program._planned(plan)
    module = schedule.compile(target=target)
    module._build()
    spills = sum(kernel.spill_bytes for kernel in module.resources()) if target == "cuda" else 0
    return Candidate(choices, plan.offered, schedule.steps, plan.reasons, plan.notes, module, spills)
