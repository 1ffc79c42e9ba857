"""Short sums over all pairs, such as distances in space, which would take far more memory than their operands."""

from collections.abc import Collection
from dataclasses import replace

from polysched.auto.plan import Plan
from polysched.model.expressions import variables_of
from polysched.model.reductions import update_of
from polysched.model.state import State
from polysched.passes.privatize import users
from polysched.passes.producers import producers


def inline_short_sums(plan: Plan, kept: Collection[str]) -> None:
    """Write each one out, if it is then cheap enough to compute where it is read."""
    for name in list(plan.state.statements):
        if name not in plan.state.statements or not (loop := _over_pairs(plan.state, name)):
            continue
        array, trial = plan.state.statements[name].accesses[-1].array, replace(plan, steps=[], reasons=[])
        if trial.attempt("write_out", loop, why=f"As one expression, {array} need not be stored for each pair."):
            continue
        if array in (inlined := producers(trial.state, kept)):
            trial.take("inline", *inlined, why="These cost less to compute where they are read than to store.")
            plan.state = trial.state
            plan.steps += trial.steps
            plan.reasons += trial.reasons


def _over_pairs(state: State, name: str) -> str | None:
    """The outermost loop of a sum into a temporary that a reduction reads, if no operand has all of that one's axes."""
    statement = state.statements[name]
    if (update := update_of(statement.body)) is None or state.arrays[update.target.array].role != "temporary":
        return None
    axes = set(statement.iterators) & variables_of(update.target)
    operands = [x.element for x in statement.accesses if x.element and x.array != update.target.array]
    if len(axes) < 2 or any(axes <= variables_of(operand) for operand in operands):
        return None
    readers = (place.leaf.statement for place in users(state, update.target.array) if place.leaf.statement != name)
    if not any(update_of(state.statements[reader].body) for reader in readers):
        return None
    loops = state.places_of(name)[0].loops
    return next((loop.name for loop in loops if len(loop.contents.leaves) == 1), None)
