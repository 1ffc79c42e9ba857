"""Bring a recurrence into one loop, with the loops over independent recurrences around it.

for t: for j: h[j] = a*h[j] + x[t, j]       ->      for j: for t
for t: y[t] = a*y[t - 100] + x[t]           ->      for t.point in range(100): for t.tile
for i: for j: s = a*s + x[i, j]             ->      for f
"""

from math import gcd

import islpy as isl

from polysched.analysis.dependences import carried, is_parallel
from polysched.analysis.spans import constant_span, keeping
from polysched.auto.nests import accesses_under, name_of
from polysched.auto.plan import Plan
from polysched.errors import IllegalSchedule
from polysched.model.expressions import variables_of
from polysched.model.index import ONE
from polysched.model.state import State
from polysched.model.tree import Loop, chain, parts_of

# A limit on the time to compile: up to so many interleaved recurrences are variables of one, with statements for each.
MOST_INTERLEAVED = 4


def as_one_recurrence(plan: Plan, loop: Loop) -> Loop:
    """Take the steps, and return the loop that then carries the recurrence."""
    name = loop.name
    if (period := _period(plan.state, loop)) > MOST_INTERLEAVED:
        (name,) = plan.take("tile", {name: period}, why=f"{period} recurrences take turns in this loop.")["tile"]
    _sink(plan, name)
    return plan.state.loop(name)


def as_one_loop(plan: Plan, loop: Loop) -> Loop:
    """Flatten a perfect nest that only changes scalars, such as a hash of a matrix."""
    state, nest = plan.state, chain(loop)
    writes = [access.element for access in accesses_under(state, loop) if access.writes]
    if len(nest) == 1 or nest[-1].child.contents.loops or not all(x and not variables_of(x) for x in writes):
        return loop
    try:
        made = plan.take("flatten", *(inner.name for inner in nest), why="One recurrence runs through all of these.")
    except IllegalSchedule:
        return loop
    return plan.state.loop(made["merged"][0])


def _period(state: State, loop: Loop) -> int:
    """The greatest common divisor of the distances over which an innermost loop hands values on."""
    period = 0
    for edge in () if loop.child.contents.loops else carried(state, [loop]):
        times = edge.relation.apply_domain(edge.source.times([loop])).apply_range(edge.sink.times([loop]))
        for piece in keeping(times.deltas(), ()).get_basic_sets():
            span = constant_span(isl.Set.from_basic_set(piece))
            step = span.stride if span and span.extent != ONE else 0
            if span is None or (period := gcd(period, span.first.constant, step)) == 1:
                return 1
    return period


def _sink(plan: Plan, name: str) -> None:
    """Bring out the inner loops along which the recurrences are independent, as those of `h = a[t]*h + b[t]` are."""
    while all(isinstance(part, Loop) for part in parts_of(plan.state.loop(name).child)):
        trial, inner = plan.fork(), [name_of(part) for part in parts_of(plan.state.loop(name).child)]
        try:
            if len(inner) > 1:
                trial.take("fuse", *inner, why=f"These go over the same elements, in each iteration of {name}.")
            trial.take("reorder", inner[0], name, why=f"Each iteration of {inner[0]} has a recurrence of its own.")
        except IllegalSchedule:
            return
        if not is_parallel(trial.state, trial.state.loop(inner[0])):
            return
        plan.follow(trial)
