"""The answers of isl's dataflow analysis are kept, but none that a budget has cut short."""

from contextlib import suppress

import polysched as ps
from polysched.analysis import dataflow
from polysched.analysis.accesses import touch
from polysched.analysis.execution_order import order_tree
from polysched.errors import BudgetExceeded
from polysched.polyhedra.context import budget


def test_an_answer_is_whole_wherever_earlier_budgets_have_ended():
    def shifting(x):
        for i in range(1, len(x)):
            x[i] = x[i - 1] * 2

    state = ps.trace(shifting, "f32[9]").schedule()._state
    (statement,) = state.statements.values()
    read, write = (touch(statement, access, state.arrays["x"]) for access in statement.accesses)
    order = order_tree(state, [statement.name])
    for operations in range(1, 100_000, 20):
        with suppress(BudgetExceeded), budget("a search", operations):
            dataflow._computed([read], [write], (), order)
            break
    pairs = dataflow._computed([read], [write], (), order).get_may_dependence()
    assert pairs.wrap().as_set().count_val() == 7
