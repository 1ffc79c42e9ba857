"""Products that NumPy takes a row at a time, over slices that start at the diagonal.

    for i:
      b[i] += a[i, i + 1 :] @ b[i + 1 :]

Counted from the start of its slice, each operand seems to move with the rows, so no tile would share one. And the
rows seem to wait for one another, though each reads only old values. Both are mended here, for `products.py`.
"""

from polysched.analysis.coordinates import coordinates
from polysched.analysis.dependences import carried, is_parallel
from polysched.analysis.folds import update_of
from polysched.auto.nests import name_of
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.cost.shapes.product_tiles import LEAST
from polysched.model.expressions import loads_of, variables_of
from polysched.model.statements import Body
from polysched.model.tree import Place, chain, parts_of


def count_by_subscripts(plan: Plan, statement: str) -> Candidates:
    state = plan.state
    old, place = state.statements[statement], state.places_of(statement)[0]
    if len(old.iterators) < 3 or not _is_long(plan, place) or not update_of(old.body):
        return
    new = coordinates(state, statement)
    if not new.are_iterators and _has_two_sides(new.body) and not _has_two_sides(old.body):
        why = "Counted by rows and columns, an operand is the same for many results."
        yield Candidate(f"The rows of {statement} share no operand", Plan.take, "reindex", statement, why=why)


def store_afterwards(plan: Plan, statement: str) -> Candidates:
    """Where the results of a product overwrite what later rows no longer read, all sums come before all stores."""
    state = plan.state
    body, place = state.statements[statement].body, state.places_of(statement)[0]
    if len(place.loops) < 3 or not _is_long(plan, place) or not _has_two_sides(body):
        return
    rows = place.loops[-3]
    parts = parts_of(chain(rows)[-1].child)
    later = parts[next(n for n, part in enumerate(parts) if place.is_under(part)) + 1 :]
    waits = list(carried(state, [rows])) if later else []
    if waits and all(edge.dependence.kind == "anti" and edge.source is place for edge in waits):
        yield Candidate(f"The rows of {statement} wait for one another", _distribute, rows.name, name_of(later[0]))


def _distribute(plan: Plan, loop: str, store: str) -> None:
    plan.take(
        "distribute", loop, before=[store], why="With the stores after all of the sums, no row waits for another."
    )
    if not is_parallel(plan.state, plan.state.loop(loop)):
        raise Declined("a sum overwrites its own operands")


def _is_long(plan: Plan, place: Place) -> bool:
    """Whether a leaf is in serial loops alone, of which the innermost three could fill a tile."""
    is_plain = not place.is_marked and all(loop.is_serial for loop in place.loops)
    return is_plain and all(plan.length(loop) >= LEAST for loop in place.loops[-3:])


def _has_two_sides(body: Body) -> bool:
    """Whether it is a sum whose operands all lack one or other of two variables of its target, and each one some."""
    if (update := update_of(body)) is None:
        return False
    results = variables_of(update.target)
    lacking = [results - variables_of(load) for load in loads_of(update.term) if variables_of(load) - results]
    return all(lacking) and any(first - second and second - first for first in lacking for second in lacking)
