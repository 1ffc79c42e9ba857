"""Sums along the rows of a large matrix, a few rows at once.

    for i                               for i in groups of 4
      for j: y[i] += A[i, j] * x[j]  ->   for j: y[i] += A[i, j] * x[j]; ...; y[i + 3] += A[i + 3, j] * x[j]

A core fetches several streams from memory faster than one, and the rows share each load of `x`.
"""

from itertools import pairwise

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.dependences import is_parallel
from polysched.analysis.regrouping import divisible, is_serial
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import loop_spans, outer_names
from polysched.auto.cpu.nesting import innermost_loops, is_innermost, is_settled
from polysched.auto.cpu.sums import JAMMED, LEAST_TERMS, only_sums
from polysched.auto.nests import name_of
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.shapes.host_loops import calls_library, strided
from polysched.model.index import ZERO
from polysched.model.tree import Loop, chain, parts_of, statement_names

# Each is written out for every row of a group.
MOST_STATEMENTS = 12


def jam_rows(plan: Plan, rows: Loop) -> Candidates:
    """For a loop that takes a product of each row of a matrix with one vector, and may then add the row to another."""
    state, names = plan.state, statement_names(rows)
    if is_innermost(rows) or is_settled(plan, rows) or rows.contents.bindings != {None} or len(names) > MOST_STATEMENTS:
        return
    if plan.length(rows) < 4 * JAMMED or any(calls_library(state.statements[name]) for name in names):
        return
    long = [loop for loop in innermost_loops(rows) if plan.length(loop) >= 4 * LEAST_TERMS]
    if not any(_shares_a_vector(plan, rows, loop) for loop in long):
        return
    inside = rows.contents.loops.values()
    if any(loop.unroll or needs_exit(state, loop) for loop in inside) or any(
        strided(access_patterns(state, x)) for x in long
    ):
        return
    counter = set(outer_names([rows]))
    spans = (span for loop in rows.child.contents.loops.values() for span in loop_spans(state, loop))
    is_a_box = all(counter.isdisjoint(span.first.variables | span.extent.variables) for span in spans)
    if is_a_box and not is_serial(state, [rows], divisible(state, rows)):
        yield Candidate(f"Loop {rows.name} takes its rows one by one", jam, rows.name)


def _shares_a_vector(plan: Plan, rows: Loop, inner: Loop) -> bool:
    """Whether `inner` sums along a row of a matrix that outgrows a core's cache, and along a vector for all rows."""
    state = plan.state
    between = state.places_under(inner)[0].loops_above(inner)
    if any(is_parallel(state, loop) and plan.length(loop) >= 4 * JAMMED for loop in between[between.index(rows) + 1 :]):
        return False
    along = {(x.place, x.access) for x in access_patterns(state, inner) if x.is_contiguous}
    across = [x for x in access_patterns(state, rows) if (x.place, x.access) in along]
    sizes = (plan.estimate(x.array.size) * x.array.dtype.itemsize for x in across if x.slope != ZERO)
    is_large = max(sizes, default=0) > plan.host.core_cache_bytes
    return is_large and any(x.slope == ZERO for x in across) and only_sums(plan, inner, inner)


def jam(plan: Plan, rows: str) -> list[str]:
    """Returns the loop over the groups, if there is a whole one."""
    made = plan.take("split_tail", rows, JAMMED, why=f"The rows go in groups of {JAMMED}.")
    for lane in made["lane"]:
        _sink(plan, lane)
    return list(made["groups"])


def _sink(plan: Plan, lane: str) -> None:
    """Make copies of the loop `lane` the innermost around all statements, and write them out."""
    why = "The rows of a group go innermost."
    if inner := [loop.name for loop in chain(plan.state.loop(lane))[1:]]:
        plan.take("reorder", *inner, lane, why=why)
    parts = parts_of(plan.state.loop(lane).child)
    if starts := [name_of(b) for a, b in pairwise(parts) if isinstance(a, Loop) or isinstance(b, Loop)]:
        for copy in plan.take("distribute", lane, before=starts, why=why)["parts"]:
            _sink(plan, copy)
    else:
        plan.take("unroll", lane, why="With the group written out, the loop around it runs in vectors.")
