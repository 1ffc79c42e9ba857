"""Find the independent problems that a serial loop advances side by side, and bring their loop outside it.

    for t                                   for b
      for b: for j: y[b, j] = f(x[b, :])      for t
      for c: for k: x[c, k] = g(y[c, :])  ->    for j: y[b, j] = f(x[b, :])
                                                for k: x[b, k] = g(y[b, :])

A batch is a choice of one loop around each statement, such that both ends of every dependence have the same value of
theirs. Here that is `b` and `c`. The loops `j` and `k` are parallel too, but values cross them.
"""

from collections.abc import Collection, Iterator
from itertools import dropwhile

from polysched.analysis.dependences import Edge, carried_if_fused, edges, is_parallel
from polysched.analysis.exits import exit_of
from polysched.analysis.liveness import written_under
from polysched.analysis.regrouping import divisible
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import fixed_span, loop_spans, loop_values
from polysched.auto.nests import arrays_under, name_of
from polysched.auto.plan import Plan
from polysched.cost.shapes.block_work import is_shareable
from polysched.model.index import ONE
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, Place, Sequence, parts_of

# The names of the loops that count one axis of a batch.
Batch = frozenset[str]


def batches_in(state: State, top: Loop) -> list[Batch]:
    """The axes of the batch, if there is one. Each has other loops, among which `top` itself may be."""
    found, places = list[Batch](), state.places_under(top)
    while batch := next(_Search(state, top, frozenset().union(*found), places).completions({}), None):
        found.append(batch)
    return found


class _Search:
    """Goes through the statements in order, and tries each loop that starts with the next one, unless it is `taken`."""

    def __init__(
        self, state: State, top: Loop, taken: Collection[str], places: list[Place], sums: Collection[str] = ()
    ) -> None:
        self.state, self.taken, self.places = state, taken, places
        self.around = self.places[0].loops_above(top)
        self.edges = [edge for edge in edges(state, self.places) if edge.dependence.storage not in sums]
        self.crossings: dict[tuple[Edge, Loop, Loop], bool] = {}

    def completions(self, chosen: dict[Place, Loop]) -> Iterator[Batch]:
        if len(chosen) == len(self.places):
            yield frozenset(loop.name for loop in chosen.values())
            return
        place = self.places[len(chosen)]
        for loop in place.loops[len(self.around) :]:
            under = self.state.places_under(loop)
            if under[0] is place and self._may_count(loop, next(iter(chosen.values()), loop)):
                longer = chosen | dict.fromkeys(under, loop)
                if not any(self._crosses(edge, longer) for edge in self.edges):
                    yield from self.completions(longer)

    def _may_count(self, loop: Loop, first: Loop) -> bool:
        state = self.state
        if loop.name in self.taken or len(loop.dims) > 1 or needs_exit(state, loop):
            return False
        (span,) = loop_spans(state, loop)
        if span.extent == ONE or [span] != loop_spans(state, first):
            return False
        return span == fixed_span(loop_values(state, loop), state.sizes.names)

    def _crosses(self, edge: Edge, chosen: dict[Place, Loop]) -> bool:
        if edge.source not in chosen or edge.sink not in chosen:
            return False
        source, sink = chosen[edge.source], chosen[edge.sink]
        if (key := (edge, source, sink)) not in self.crossings:
            self.crossings[key] = carried_if_fused(self.state, edge, [source], [sink], self.around)
        return self.crossings[key]


def part_from_common_work(plan: Plan, time: str) -> str:
    """Take out of a loop what ties its problems together, if that is all that keeps them from being a batch.

    Scalars that they all read, such as a rate that decays, go to a loop ahead. Sums over all of them that none reads,
    such as a history of the loss, are finished in a loop after. Returns the name of the loop over the problems.
    """
    state, loop = plan.state, plan.state.loop(time)
    scalars = [part for part in parts_of(loop.child) if isinstance(part, Leaf)]
    nests = [part for part in parts_of(loop.child) if isinstance(part, Loop)]
    if not scalars or not nests or exit_of(state, loop):
        return time
    sums = [nest for nest in nests if is_shareable(state, nest) and not is_parallel(state, nest)]
    totals = {name for nest in sums for name in divisible(state, nest)}
    places = [place for nest in nests for place in state.places_under(nest)]
    batch = next(_Search(state, loop, [time], places, totals).completions({}), None)
    if batch is None or any(nest.name not in batch for nest in sums):
        return time

    late, results = _following(state, scalars, totals)
    early = [leaf for leaf in scalars if leaf not in late]
    is_read_back = any(arrays_under(state, nest) & (results - divisible(state, nest)) for nest in nests)
    used = {name for leaf in scalars for name in arrays_under(state, leaf)}
    if is_read_back or (used - totals) & written_under(state, nests):
        return time
    if sums:
        _finish_afterwards(plan, time, sums, late)
    return _start_ahead(plan, time, early) if early else time


def _following(state: State, scalars: list[Leaf], totals: set[str]) -> tuple[list[Leaf], set[str]]:
    """The statements that touch the `totals`, or what such statements write, and all of those arrays."""
    late = [leaf for leaf in scalars if arrays_under(state, leaf) & totals]
    results = totals | written_under(state, late)
    return (late, results) if results == totals else _following(state, scalars, results)


def _finish_afterwards(plan: Plan, time: str, sums: list[Loop], scalars: list[Leaf]) -> None:
    why = "Each problem takes its own part of the sum, and a later loop folds those."
    folds = [plan.take("split_reduction", nest.name, 1, why=why)["fold"][0] for nest in sums]
    parts = [name_of(part) for part in parts_of(plan.state.loop(time).child)]
    late = [name for name in parts if name in (*folds, *(leaf.statement for leaf in scalars))]
    last = next(name for name in reversed(parts) if name not in late)
    for name in reversed(parts[: parts.index(last)]):
        if name in late:
            plan.take("move", name, after=last, why=why)
    plan.take("distribute", time, before=late[:1], why=why)


def _start_ahead(plan: Plan, time: str, scalars: list[Leaf]) -> str:
    state = plan.state
    nests = [part for part in parts_of(state.loop(time).child) if isinstance(part, Loop)]
    read = {name for nest in nests for name in arrays_under(state, nest)}
    for name in sorted(read & written_under(state, scalars)):
        if not state.arrays[name].shape:
            plan.take("record", name, time, why=f"With each value of {name} kept, no problem waits for the next one.")
    why, first = "These statements need nothing of the problems, and serve them all.", nests[0].name
    for part in dropwhile(lambda part: isinstance(part, Leaf), parts_of(plan.state.loop(time).child)):
        if isinstance(part, Leaf):
            plan.take("move", part.statement, before=first, why=why)
    return plan.take("distribute", time, before=[first], why=why)["parts"][1]


def bring_out(plan: Plan, top: str, batches: list[Batch]) -> list[str]:
    """Make one loop of each axis, and a perfect nest of those in the place of `top`. Returns their names."""
    names: list[str] = []
    for batch in batches:
        names.append(_lifted(plan, plan.state.loop(names[-1]).child if names else plan.state.loop(top), batch))
    return names


def _lifted(plan: Plan, node: Node, batch: Batch) -> str:
    """The one loop of the batch that takes the place of `node`."""
    if isinstance(node, Sequence):
        parts = [_lifted(plan, part, batch) for part in node.children]
        plan.take("fuse", *parts, why="These loops count the same independent problems.")
        return parts[0]
    assert isinstance(node, Loop)
    passed = []
    while isinstance(node, Loop) and node.name not in batch:
        passed.append(node.name)
        node = node.child
    name = node.name if isinstance(node, Loop) else _lifted(plan, node, batch)
    if passed:
        plan.take("reorder", name, *passed, why=f"No value passes from one iteration of {name} to another.")
    return name
