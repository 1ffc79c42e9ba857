"""A rising budget, on work whose operations are counted out one by one."""

import islpy as isl
import pytest

from polysched.errors import BudgetExceeded
from polysched.polyhedra import context
from polysched.polyhedra.context import CONTEXT, with_rising_budget


def allocating(count, tries):
    def compute():
        tries.append(count)
        for _ in range(count):
            isl.Val.zero(CONTEXT)
        return "done"

    return compute


@pytest.mark.parametrize(("count", "expected"), [(800, 1), (2000, 2), (8000, 3)])
def test_only_long_work_starts_over(count, expected):
    tries = []
    assert with_rising_budget("counting", 9000, allocating(count, tries)) == "done"
    assert len(tries) == expected


def test_work_past_the_whole_budget_is_given_up():
    with pytest.raises(BudgetExceeded):
        with_rising_budget("counting", 9000, allocating(10_000, []))


def test_slow_work_gets_no_more(monkeypatch):
    monkeypatch.setattr(context, "_SLOW_SECONDS", -1)
    tries = []
    with pytest.raises(BudgetExceeded):
        with_rising_budget("counting", 9000, allocating(2000, tries))
    assert len(tries) == 1
