"""NumPy's own sums where no sum may be reordered: they keep their order, and make up for it in precision."""

from polysched.auto.plan import Plan
from polysched.passes.rewrites.widen import long_sum


def widen_sums(plan: Plan) -> None:
    """This comes before any tiling, which would take the terms of one sum apart."""
    if plan.reassociate or plan.state.fastmath:
        return
    for name, statement in plan.state.statements.items():
        if statement.run and (loop := long_sum(plan.state, name, statement.run)):
            plan.attempt("widen", loop.name, why="Taken in turn, the terms would lose more bits than NumPy's do.")
