"""Which statements are sums over all pairs, at the sizes of the example."""

from __future__ import annotations

from typing import NamedTuple

from polysched.analysis.all_pairs import share_no_operand
from polysched.analysis.contractions import sum_at
from polysched.analysis.folds import update_of
from polysched.analysis.regrouping import may_regroup
from polysched.auto.plan import Plan
from polysched.model.tree import Loop, Place
from polysched.passes.rewrites.spell_out import MOST_ITERATIONS

# Stands for the rows or the columns where they have no example.
UNKNOWN_COUNT = 1 << 15


def row_of_pairs(plan: Plan, place: Place) -> Loop | None:
    """The loop over rows, if the statement is a sum over all pairs with a result for each row."""
    found = pair_loops(plan, place)
    return plan.state.loop(found.row) if found and not found.is_total else None


class PairLoops(NamedTuple):
    """A sum that `is_total` adds up the rows as well as the columns."""

    row: str
    column: str
    is_total: bool


def pair_loops(plan: Plan, place: Place) -> PairLoops | None:
    """The two innermost long loops around a statement, if it is a sum over all their pairs."""
    if len(place.loops) < 2 or not update_of(plan.state.statements[place.leaf.statement].body):
        return None
    long = [loop.name for loop in long_loops(plan, place)[-2:]]
    if len(long) < 2 or any(loop.binding for loop in place.loops):
        return None
    one = sum_at(plan.state, place, long)
    if one is None or long[1] not in one.depth or not may_regroup(plan.state, one.update.operator):
        return None
    return PairLoops(long[0], long[1], len(one.depth) == 2) if share_no_operand(plan.state, place, *long) else None


def long_loops(plan: Plan, place: Place) -> list[Loop]:
    return [loop for loop in place.loops if plan.iterations([loop.name]) > MOST_ITERATIONS]


def without_tiles(statement: str) -> str:
    return f"The sum over pairs in {statement} shares no tiles"
