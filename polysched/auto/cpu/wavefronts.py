"""A wavefront: two loops that both carry dependences, as in an edit distance or a Gauss-Seidel sweep.

    for i                                           for each diagonal of tiles
      for j                                 ->        for tile, in threads
        a[i, j] = f(a[i - 1, j], a[i, j - 1])           for each 8 rows: for j: for row, each behind the one above

A small one has no tiles, and only its rows are interleaved.
"""

from polysched.analysis.dependences import is_parallel
from polysched.analysis.innermost import carried_innermost, patterns_along
from polysched.analysis.regrouping import reducible
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import loop_spans
from polysched.auto.cpu.inner_loops import INTERLEAVED, lag_of_rows
from polysched.auto.cpu.nesting import around, is_innermost, is_settled
from polysched.auto.cpu.time_tiles import in_diagonals
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.cost.choice import fastest, is_clearly_faster
from polysched.cost.host_time import WAKING_SECONDS
from polysched.cost.shapes.host_loops import iteration_seconds
from polysched.model.index import ZERO
from polysched.model.tree import Loop, parts_of, statement_names

# The rows of a tile, and its widths. A wide one reads memory in long runs, and narrow ones give a diagonal more tiles.
ROWS, WIDTHS = 32, (1024, 512, 256)
MOST_PASSES = 4


def run_wavefront(plan: Plan, statement: str) -> Candidates:
    if (lag := lag_of_rows(plan, statement)) is None:
        return
    *outer, rows, columns = around(plan.state, statement)
    has_threads = any(loop.binding or (plan.length(loop) > 1 and is_parallel(plan.state, loop)) for loop in outer)
    if not has_threads and not is_parallel(plan.state, rows) and (width := _width(plan, rows, columns, lag)):
        yield Candidate(f"One thread runs the wavefront of {statement}", _tile, rows.name, columns.name, lag, width)
    yield Candidate(f"The rows of {statement} run one after another", _interleave, rows.name, columns.name, lag)


def _width(plan: Plan, rows: Loop, columns: Loop, lag: int) -> int | None:
    """That of the tiles with which all cores finish soonest, if that is clearly sooner than one core does."""
    height, length = plan.length(rows), plan.length(columns)
    point = iteration_seconds(plan, columns, columns, INTERLEAVED)

    def seconds(width: int) -> float:
        diagonals = height / ROWS + (length + lag * height) / width
        tiles = height / ROWS * (length + lag * ROWS) / width
        # On each diagonal a core idles for half a tile.
        turns = max(tiles / plan.host.cores + diagonals / 2, diagonals)
        return turns * ROWS * width * point + diagonals * WAKING_SECONDS

    best = fastest(WIDTHS, seconds)
    return best if is_clearly_faster(seconds(best), height * length * point) else None


def _tile(plan: Plan, rows: str, columns: str, lag: int, width: int) -> None:
    plan.take("skew", columns, by=rows, factor=lag, why="Each row keeps behind the one above.")
    made = plan.take("tile", {rows: ROWS, columns: width}, why="A tile waits only for those above and to its left.")
    in_diagonals(plan, *made["tile"])
    rows, columns = made["point"]
    (few,) = plan.take("split", rows, INTERLEAVED, why="A few rows run at once.")["inner"]
    plan.take("reorder", columns, few, why="The elements of a diagonal do not wait for one another.")


def _interleave(plan: Plan, rows: str, columns: str, lag: int) -> None:
    (few,) = plan.take("split", rows, INTERLEAVED, why="A few rows run at once.")["inner"]
    plan.take("skew", columns, by=few, factor=lag, why="Each row keeps behind the one above.")
    plan.take("reorder", columns, few, why="The elements of a diagonal do not wait for one another.")


def join_passes(plan: Plan, rows: Loop) -> Candidates:
    """Where each row takes a few quick passes and a recurrence, one loop does them all, and so makes a wavefront."""
    state, parts = plan.state, parts_of(rows.child)
    passes = [part for part in parts if isinstance(part, Loop) and is_innermost(part)]
    if not 1 < len(passes) == len(parts) <= MOST_PASSES or is_settled(plan, rows):
        return
    spans = [loop_spans(state, loop)[0] for loop in passes]
    if len({span.extent for span in spans}) > 1 or not all(span.first.is_constant for span in spans):
        return
    waiting = [loop for loop in passes if not carried_innermost(state, loop, loop) <= reducible(state, loop)]
    if not waiting or min(map(plan.length, (rows, *passes))) < 4 * INTERLEAVED or needs_exit(state, rows):
        return
    if not is_parallel(state, rows):
        yield Candidate(f"The rows of loop {rows.name} run one after another", _join, rows, passes)


def _join(plan: Plan, rows: Loop, passes: list[Loop]) -> None:
    apart = sum(iteration_seconds(plan, loop, loop) for loop in passes)
    firsts = [loop_spans(plan.state, loop)[0].first.constant for loop in passes]
    for loop, first in zip(passes, firsts, strict=True):
        if first != firsts[-1]:
            plan.take("shift", loop.name, firsts[-1] - first, why="The passes over a row count alike.")
    plan.take("fuse", *(loop.name for loop in passes), why="With one pass over each row, rows can run side by side.")
    state, joined = plan.state, plan.state.loop(passes[0].name)
    stores = (one for one in patterns_along(state, joined, state.loop(rows.name)) if one.access.writes)
    if shared := sorted({one.array.name for one in stores if one.slope == ZERO and one.array.role == "temporary"}):
        plan.attempt("The rows share their temporaries", "privatize", *shared, why="Each row needs its own.")
    joined = plan.state.loop(joined.name)
    is_wavefront = lag_of_rows(plan, statement_names(joined)[0]) is not None
    if not is_wavefront or not is_clearly_faster(iteration_seconds(plan, joined, joined, INTERLEAVED), apart):
        raise Declined("as one loop, its passes would be no faster")
