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

from polysched.analysis.dependences import Edge, carried_if_fused, edges
from polysched.analysis.exits import exit_of
from polysched.analysis.liveness import written_under
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import fixed_span, loop_spans, loop_values
from polysched.auto.nests import arrays_under, name_of
from polysched.auto.plan import Plan
from polysched.model.index import ONE
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, Node, Place, Sequence, parts_of

# The names of the loops that count one axis of a batch.
Batch = frozenset[str]


def batches_in(state: State, top: Loop) -> list[Batch]:
    """The axes of the batch, if there is one. Each has other loops, among which `top` itself may be."""
    found: list[Batch] = []
    while batch := next(_Search(state, top, frozenset().union(*found)).completions({}), None):
        found.append(batch)
    return found


class _Search:
    """Goes through the statements in order, and tries each loop that starts with the next one."""

    def __init__(self, state: State, top: Loop, taken: Collection[str]) -> None:
        self.state, self.taken = state, taken
        self.places = state.places_under(top)
        self.around = self.places[0].loops_above(top)
        self.edges = list(edges(state, self.places))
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


def lift_common_scalars(plan: Plan, time: str) -> str | None:
    """Run the statements that all problems have in common, such as a rate that decays, in a loop ahead of theirs.

    Returns the name that the loop over the problems then has, or None if its body is of another kind.
    """
    state, parts = plan.state, parts_of(plan.state.loop(time).child)
    scalars, nests = [x for x in parts if isinstance(x, Leaf)], [x for x in parts if not isinstance(x, Leaf)]
    if not scalars or not nests or exit_of(state, state.loop(time)):
        return None
    used = {state.arrays[name].storage for leaf in scalars for name in arrays_under(state, leaf)}
    if used & written_under(state, nests):
        return None
    read = {name for nest in nests for name in arrays_under(state, nest)}
    for name in sorted(read & written_under(state, scalars)):
        if not state.arrays[name].shape:
            plan.take("record", name, time, why=f"With each value of {name} kept, no problem waits for the next one.")
    why, first = "These statements need nothing of the problems, and serve them all.", name_of(nests[0])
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
