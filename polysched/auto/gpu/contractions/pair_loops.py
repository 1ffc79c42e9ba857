"""Which statements are sums over all pairs, at the sizes of the example."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from polysched.analysis.all_pairs import share_no_operand
from polysched.analysis.contractions import sum_at
from polysched.analysis.folds import update_of
from polysched.analysis.regrouping import may_regroup
from polysched.auto.plan import Plan
from polysched.cost.integers import ceil_div
from polysched.cost.operations import operations
from polysched.cost.shapes.pair_tiles import Pairs
from polysched.model.expressions import Element, postorder
from polysched.model.index import Index
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Place
from polysched.passes.rewrites.spell_out import MOST_ITERATIONS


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


def pairs_of(plan: Plan, extents: Sequence[Index], statements: Iterable[str]) -> Pairs:
    """The work of `statements` that run for each pair, over the `extents` of a batch, of rows and of columns."""
    bodies = tuple(plan.state.statements[name].body for name in statements)
    updates = [update for body in bodies if (update := update_of(body))]
    written = {body.target.array for body in bodies if isinstance(body, Assign)}
    values = (body.value for body in bodies if isinstance(body, Assign))
    loads = {node for node in postorder(values) if isinstance(node, Element) and node.array not in written}
    # An operand belongs to a row or to a column, and most belong to both in turn.
    column_bytes = ceil_div(sum(load.dtype.itemsize for load in loads), 2)
    batch, rows, columns = (plan.estimate(extent) for extent in extents)
    itemsize = max((update.operator.dtype.itemsize for update in updates), default=4)
    return Pairs(batch, rows, columns, operations(bodies).instructions, column_bytes, max(len(updates), 1), itemsize)


def long_loops(plan: Plan, place: Place) -> list[Loop]:
    return [loop for loop in place.loops if plan.iterations([loop.name]) > MOST_ITERATIONS]


def without_tiles(statement: str) -> str:
    return f"The sum over pairs in {statement} shares no tiles"
