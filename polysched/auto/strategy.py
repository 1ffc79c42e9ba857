"""The one shape of a strategy, and the driver that runs the strategies of both targets.

A strategy takes a region: a loop, a nest, a statement or the whole tree. It yields candidates, the best first:

    def widen_sum(plan: Plan, statement: str) -> Candidates:
        if loop := sum_to_widen(plan.state, statement):
            yield Candidate(f"{statement} is not widened", Plan.take, "widen", loop.name, why="...")

The first candidate whose steps are all accepted stays. Each that is refused, or raises `Declined`, is undone and leaves
a note. A strategy yields nothing for a region of another kind. For one of its own kind it says why, with `plan.note`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, TypeVar

from polysched.auto.plan import Candidates, Plan
from polysched.polyhedra.context import budget

_P = ParamSpec("_P")
_Region = TypeVar("_Region")

Strategy = Callable[Concatenate[Plan, _Region, _P], Candidates]

# isl's operations, at about four million a second, for one strategy.
STRATEGY_BUDGET = 14_000_000
# A phase also ends after as many seconds of CPU as its operations would take at this rate.
SLOWEST_RATE = 2_400_000


def run(
    plan: Plan, strategy: Strategy[_Region, _P], regions: Iterable[_Region], *args: _P.args, **options: _P.kwargs
) -> bool:
    """Run a strategy at each region in turn, under one budget. Returns whether any candidate was taken.

    `regions` may be a generator, which then finds each in the tree that the earlier ones have left.
    """
    with as_one(plan, strategy.__name__):
        taken = [plan.take_first(strategy(plan, region, *args, **options)) for region in regions]
        return any(taken)
    return False


def run_each(plan: Plan, strategy: Strategy[_Region, []], regions: Iterable[_Region]) -> None:
    """The same, with a budget for each region."""
    for region in regions:
        run(plan, strategy, [region])


@contextmanager
def as_one(plan: Plan, name: str) -> Iterator[None]:
    """Give the block a strategy's budget. If it runs out, or the block fails, all of its steps are undone."""
    with plan.trying(f"The schedule goes without {name.strip('_')}"), budget("this strategy", STRATEGY_BUDGET):
        yield


@contextmanager
def phase(plan: Plan, otherwise: str, operations: int) -> Iterator[None]:
    """Share a budget among strategies. When it ends, the steps so far stay, and a note starts with `otherwise`."""
    with plan.trying(otherwise, undo=False), budget("choosing the schedule", operations, operations / SLOWEST_RATE):
        yield
