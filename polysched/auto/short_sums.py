"""Short sums, as over coordinates or colours, that would otherwise pass through memory to what reads them."""

from collections.abc import Collection

from polysched.analysis.folds import update_of
from polysched.auto.plan import Plan
from polysched.model.expressions import variables_of


def write_out_short_sums(plan: Plan, neighbourhoods: Collection[str] = ()) -> bool:
    """Those over all pairs, which take far more room than their operands, and those that a stencil reads."""
    state, count = plan.state, len(plan.steps)
    for statement in state.statements.values():
        update = update_of(statement.body)
        if update is None or state.arrays[update.target.array].role != "temporary":
            continue
        array, axes = update.target.array, set(statement.iterators) & variables_of(update.target)
        operands = [x.element for x in statement.accesses if x.element and x.array != array]
        if array in neighbourhoods or (len(axes) > 1 and not any(axes <= variables_of(x) for x in operands)):
            own = [loop for loop in state.places_of(statement.name)[0].loops if len(loop.contents.leaves) == 1]
            if own:
                plan.attempt("write_out", own[0].name, why=f"As one expression, {array} can join what reads it.")
    return len(plan.steps) > count
