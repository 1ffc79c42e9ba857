"""The order in which a target's strategies run, on a whole program or on each of its routines."""

from collections.abc import Callable
from dataclasses import replace

from polysched.auto.plan import Plan
from polysched.auto.strategy import phase
from polysched.passes.step import Step
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.auto.repeats import share_repeats

Phase = Callable[[Plan], None]

# isl's operations: for all the strategies that prepare the mapping, and in all.
PREPARING_BUDGET, TOTAL_BUDGET = 22_000_000, 36_000_000
# A program with fewer compiles quickly, whatever it repeats.
FEWEST_STATEMENTS = 16


def run_phases(plan: Plan, prepare: Phase, map_loops: Phase, otherwise: str, finish: Phase | None = None) -> None:
    """Run the strategies that rewrite and reorder the nests, and then those that map them to the target.

    All the routines share one budget. What is to `finish` the schedule runs even when that has ended.
    """
    if len(plan.state.statements) >= FEWEST_STATEMENTS:
        share_repeats(plan)
    routines = [
        Plan(state, plan.examples, host=plan.host, choices=plan.choices, offered=plan.offered)
        for state in plan.state.routines
    ]
    parts = routines or [plan]
    with phase(plan, otherwise, TOTAL_BUDGET):
        with phase(plan, "No further strategy prepares the nests", PREPARING_BUDGET):
            for part in parts:
                prepare(part)
        for part in parts:
            map_loops(part)
    if finish:
        for part in parts:
            finish(part)
    if routines:
        _gather(plan, routines)


def _gather(plan: Plan, routines: list[Plan]) -> None:
    """Record the steps of the routines as the program's. They have been taken, and lead to the same state again."""
    for number, routine in enumerate(routines):
        for step in routine.steps:
            plan.steps.append(Step("within", number, step.name, args=step.args or None, options=step.options or None))
        plan.reasons += routine.reasons
        plan.note(*routine.notes)
    plan.state = replace(plan.state, routines=tuple(routine.state for routine in routines))
