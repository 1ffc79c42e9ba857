"""The IR of a kernel's body, in which all threads of a block reach each barrier and shuffle together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import islpy as isl

from polysched.analysis.progressions import lane_invariant
from polysched.analysis.spans import without
from polysched.codegen.gpu.vectors import lane_loops, started_copies, vectorized
from polysched.lower.addresses import Memory
from polysched.lower.ir import Comment, Node, Run
from polysched.lower.lowered import Item, LoweredKernel, SerialLoop, Work
from polysched.lower.walk import branch, walk
from polysched.model.index import FALSE, TRUE, Index, negation
from polysched.model.ranges import Ranges
from polysched.model.statements import Barrier, elements
from polysched.polyhedra.sets import one_piece


@dataclass(frozen=True)
class ThreadCode:
    """isl may put any code under a condition on a thread, so it is never shown a barrier beside the `threads`."""

    memory: Memory
    threads: Sequence[str]

    def of(self, items: Sequence[Item], context: isl.Set, ranges: Ranges, outer: Mapping[str, Index]) -> list[Node]:
        nodes: list[Node] = []
        expand = partial(_expand, self.memory)
        for together, run in groupby(items, _is_together):
            if not together:
                nodes += walk(list(run), context, ranges, expand, outer)
                continue
            for item in run:
                if not isinstance(item, Work):
                    nodes += self._loop(item, context, ranges, outer)
                elif isinstance(item.bodies[0], Barrier):
                    nodes.append(Run(item.bodies))
                else:
                    nodes += walk([item], without(context, self.threads), ranges, expand, outer)
        return nodes

    def _loop(self, loop: Item, context: isl.Set, ranges: Ranges, outer: Mapping[str, Index]) -> Sequence[Node]:
        """The loop's bounds first, with no thread in sight, and then its body for one iteration."""
        assert isinstance(loop, SerialLoop) and loop.together is not None
        inside = context.intersect(one_piece(loop.together))

        def body(_: Work | LoweredKernel, values: Mapping[str, Index], known: Ranges) -> Sequence[Node]:
            return self.of(loop.body, inside, known, values)

        alone = replace(loop, body=(Work((), loop.together),))
        return walk([alone], without(context, self.threads), ranges, body, outer)


def _is_together(item: Item) -> bool:
    if isinstance(item, Work):
        return item.is_collective
    return isinstance(item, SerialLoop) and item.together is not None


def _expand(memory: Memory, work: Item, values: Mapping[str, Index], ranges: Ranges) -> Sequence[Node]:
    """The statements of `work` in terms of addresses, inside the loops over its lanes.

    A full tile has no guards, and uses vectors. A partial one tests each vector, or failing that each lane.
    """
    assert isinstance(work, Work)
    for lane in work.lanes:
        ranges = ranges.between(lane.variable, 0, lane.extent - 1)
    lanes = [lane for lane in work.lanes if lane.extent > 1]
    is_vector = bool(lanes) and lanes[-1].vector
    full, guard = (ranges.simplify(condition.substitute(values)) for condition in (work.full, work.guard))

    whole: Sequence[Node] = ()
    if full != FALSE:
        known = ranges.assuming(full)
        bodies = memory.addressed(work.bodies, values, known)
        if work.is_async and full == TRUE and (started := started_copies(bodies[0], lanes, known, memory)):
            return started
        whole = vectorized(bodies, lanes, known, memory) if is_vector else lane_loops(lanes, [Run(bodies)])
    if full == TRUE:
        return whole
    guard = lane_invariant(guard, lanes[-1], ranges) if lanes else guard
    bodies = memory.addressed(work.bodies, values, ranges.assuming(negation(full)))
    in_registers = any(memory.arrays[element.array].scope == "register" for element in elements(bodies))
    in_memory = any(memory.arrays[element.array].scope != "register" for element in elements(bodies))

    if is_vector and lanes[-1].variable not in guard.variables:
        guarded = lane_loops(lanes[:-1], branch(guard, vectorized(bodies, lanes[-1:], ranges, memory)), in_registers)
    elif is_vector and in_memory and work.whole is not None:
        filled = ranges.simplify(work.whole.substitute(values))
        ragged = lane_loops(lanes[-1:], branch(guard, [Run(bodies)]))
        guarded = lane_loops(lanes[:-1], branch(filled, vectorized(bodies, lanes[-1:], ranges, memory), ragged))
    else:
        guarded = lane_loops(lanes, branch(guard, [Run(bodies)]), unroll=in_registers)
    return guarded if full == FALSE else branch(full, whole, [Comment("A partial tile."), *guarded])
