"""Rows of sums that each wait for the one before, as in a factorisation or a substitution with many right sides."""

from dataclasses import replace

from polysched.analysis.dependences import is_parallel
from polysched.analysis.innermost import patterns_along
from polysched.auto.cpu.nesting import around, isolate
from polysched.auto.cpu.sums import only_sums
from polysched.auto.cpu.time_tiles import in_diagonals
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.host_time import dwarfs_a_call
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.isl_tree.export import tree_text
from polysched.model.index import ZERO
from polysched.model.tree import Loop, parts_of, replaced, sequence, statement_names

# The first cache holds so many rows, while each of the others passes them.
ROWS, COLUMNS = 16, 16


def overlap_sums(plan: Plan, statement: str) -> Candidates:
    """Take the sums of a few rows in turn: those need not wait for one another, and have an operand in common."""
    state = plan.state
    if len(loops := around(state, statement)) != 3:
        return
    rows, columns, inner = loops
    if len(rows.dims) > 1 or rows.contents.bindings != {None} or columns not in parts_of(rows.child):
        return
    if not dwarfs_a_call(plain_seconds(plan, rows)):
        return
    along = zip(*(patterns_along(state, inner, loop) for loop in loops), strict=True)
    shares = any(down.slope == ZERO != across.slope and term.is_contiguous for down, across, term in along)
    if not shares or min(plan.length(loop) for loop in loops) < 4 * COLUMNS:
        return
    if not is_parallel(state, columns) and only_sums(plan, inner, inner):
        yield Candidate(f"The sums of {statement} wait for one another", _interleave, statement, rows, columns)


def _interleave(plan: Plan, statement: str, rows: Loop, columns: Loop) -> None:
    _end_on_diagonal(plan, rows, columns)
    down, across = isolate(plan, statement, 0, 2)
    height, why = plan.choose(f"{statement}.rows", ROWS, 4, 8), "A few rows stay in the cache."
    if is_parallel(plan.state, plan.state.loop(down)):
        made = plan.take("split", down, height, why=why)
        (down,) = made["inner"]
    else:
        made = plan.take("tile", {down: height, across: COLUMNS}, why=why)
        down, across = made["point"]
    plan.take("reorder", across, down, why="The sums of a column do not wait for one another.")
    if "tile" in made:
        in_diagonals(plan, *made["tile"])


def _end_on_diagonal(plan: Plan, rows: Loop, columns: Loop) -> None:
    """What follows the columns of a row becomes one more column, since the rows below need it."""
    parts = parts_of(rows.child)
    position = parts.index(columns)
    if after := parts[position + 1 :]:
        diagonal = {name: rows.dims[0][name] for part in after for name in statement_names(part)}
        longer = replace(columns, dims=({**columns.dims[0], **diagonal},), child=sequence([columns.child, *after]))
        tree = replaced(plan.state.tree, rows, replace(rows, child=sequence([*parts[:position], longer])))
        plan.take("adopt", tree_text(plan.state.reordered(tree)), why="The end of a row is its column on the diagonal.")
