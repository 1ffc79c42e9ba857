"""Bring out the reductions and scans that a loop spells as a search or as a recurrence."""

from polysched.analysis.folds import update_of
from polysched.auto.carried import is_starved
from polysched.auto.plan import Plan
from polysched.model.expressions import rewrite
from polysched.model.statements import Assign
from polysched.model.tree import Loop, chain, statement_names
from polysched.passes.rewrites.carry import previous_value
from polysched.passes.rewrites.locate import restart_in, search_in


def expose_searches(plan: Plan) -> None:
    """A loop that keeps the position of an extreme becomes two reductions, and so does a long one that NaNs restart."""
    for name in [name for name, loop in plan.state.loops.items() if len(loop.contents.loops) == 1]:
        state, loop = plan.state, plan.state.loops[name]
        bodies = [state.statements[statement].body for statement in statement_names(loop)]
        choices = sum(isinstance(body, Assign) and body.target in body.value.children[2:] for body in bodies)
        if choices > 1 and search_in(state, loop):
            plan.attempt("locate", name, why="The extreme and its position can each be found in parallel.")
        elif restart_in(state, loop) and is_starved(plan, [loop]):
            plan.attempt("locate", name, why="The last NaN and the extreme after it can each be found in parallel.")


def expose_scans(plan: Plan) -> None:
    """A recurrence that folds a term into the element before becomes an accumulator and a store."""
    for name in statement_names(plan.state.tree):
        *reads, write = plan.state.statements[name].accesses or [None]
        if write is None or not any(a and a.array == write.array and a.element is not write.element for a in reads):
            continue
        place = plan.state.places_of(name)[0]
        own = [loop.name for loop in place.loops if chain(loop)[-1].child is place.leaf]
        for loop in (loop for loop in own if _is_scan(plan, name, plan.state.loop(loop))):
            with plan.trying(f"The recurrence in {name} stays serial"):
                if inside := own[own.index(loop) + 1 :]:
                    plan.take("reorder", *inside, loop, why=f"A scan runs along {loop}, so that goes innermost.")
                plan.take("carry", loop, why="With its last value in a scalar, this recurrence is a scan.")
            break


def _is_scan(plan: Plan, statement: str, loop: Loop) -> bool:
    body, previous = plan.state.statements[statement].body, previous_value(plan.state, loop)
    if previous is None or not isinstance(body, Assign):
        return False
    update = update_of(Assign(body.target, rewrite(body.value, lambda x: body.target if x is previous else x)))
    return update is not None and (plan.reassociate or not update.operator.rounds)
