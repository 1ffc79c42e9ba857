"""Folds of one long array that do not need one another share a pass over it.

for i: low = minimum(low, x[i])             for i
...                                 ->        low = minimum(low, x[i])
for j: high = maximum(high, x[j])             high = maximum(high, x[i])
"""

from polysched.analysis.liveness import written_under
from polysched.analysis.regrouping import reducible
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import loop_spans
from polysched.auto.cpu.nesting import is_innermost, is_settled
from polysched.auto.nests import arrays_under, name_of
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.host_time import dwarfs_a_call
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.cost.workload import extent_of
from polysched.model.tree import Leaf, Loop, Node, parts_of

# The accumulators of so many fit the registers.
MOST_FOLDS = 4


def fuse_sibling_folds(plan: Plan, tree: Node) -> Candidates:
    state, parts = plan.state, parts_of(tree)
    folds = [part for part in parts if isinstance(part, Loop) and _is_long_fold(plan, part)]
    for position, first in enumerate(folds):
        for second in folds[position + 1 :]:
            shared = arrays_under(state, first) & arrays_under(state, second)
            is_small = len(first.contents.leaves) + len(second.contents.leaves) <= MOST_FOLDS
            if not shared or not is_small or loop_spans(state, first) != loop_spans(state, second):
                continue
            # What starts the second's accumulators goes with it.
            passed, sums = parts[parts.index(first) : parts.index(second)], written_under(state, [second])
            starts = [part for part in passed if isinstance(part, Leaf) and arrays_under(state, part) <= sums]
            others = [part for part in passed if part not in starts]
            needs = not arrays_under(state, second).isdisjoint(written_under(state, others))
            if not needs and all(sums.isdisjoint(arrays_under(state, part)) for part in others):
                otherwise = f"Loops {first.name} and {second.name} each read {min(shared)}"
                yield Candidate(otherwise, _fuse, first.name, starts, second.name)


def _is_long_fold(plan: Plan, loop: Loop) -> bool:
    state = plan.state
    if not is_innermost(loop) or is_settled(plan, loop):
        return False
    if plan.knows(extent_of(state, [loop.name])) and not dwarfs_a_call(plain_seconds(plan, loop)):
        return False
    return reducible(state, loop) == written_under(state, [loop]) and not needs_exit(state, loop)


def _fuse(plan: Plan, first: str, starts: list[Leaf], second: str) -> None:
    for start in starts:
        plan.take("move", name_of(start), before=first, why="Both folds start ahead of the pass.")
    plan.take("fuse", first, second, why="One pass over memory serves both folds.")
