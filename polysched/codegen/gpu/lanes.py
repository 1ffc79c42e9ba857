"""The IR of one piece of work: its statements in terms of addresses, inside the loops over its lanes."""

from collections.abc import Mapping, Sequence

from polysched.analysis.progressions import lane_invariant
from polysched.codegen.gpu.vectors import lane_loops, vectorized
from polysched.lower.addresses import Memory
from polysched.lower.ir import Comment, Node, Run
from polysched.lower.lowered import Work
from polysched.lower.walk import branch
from polysched.model.index import FALSE, TRUE, Index, negation
from polysched.model.ranges import Ranges
from polysched.model.statements import elements


def expand_work(work: Work, values: Mapping[str, Index], ranges: Ranges, memory: Memory) -> Sequence[Node]:
    """A full tile has no guards, and uses vectors. A partial one tests each vector, or failing that each lane."""
    for lane in work.lanes:
        ranges = ranges.between(lane.variable, 0, lane.extent - 1)
    lanes = [lane for lane in work.lanes if lane.extent > 1]
    full, guard = (ranges.simplify(condition.substitute(values)) for condition in (work.full, work.guard))

    whole: Sequence[Node] = ()
    if full != FALSE:
        known = ranges.assuming(full)
        bodies = memory.addressed(work.bodies, values, known)
        whole = (
            vectorized(bodies, lanes, known, memory) if lanes and lanes[-1].vector else lane_loops(lanes, [Run(bodies)])
        )
    if full == TRUE:
        return whole
    guard = lane_invariant(guard, lanes[-1], ranges) if lanes else guard
    bodies = memory.addressed(work.bodies, values, ranges.assuming(negation(full)))
    in_registers = any(memory.arrays[element.array].scope == "register" for element in elements(bodies))
    in_memory = any(memory.arrays[element.array].scope != "register" for element in elements(bodies))
    is_vector = bool(lanes) and lanes[-1].vector
    if is_vector and lanes[-1].variable not in guard.variables:
        partial = lane_loops(lanes[:-1], branch(guard, vectorized(bodies, lanes[-1:], ranges, memory)), in_registers)
    elif is_vector and in_memory and work.whole is not None:
        filled = ranges.simplify(work.whole.substitute(values))
        ragged = lane_loops(lanes[-1:], branch(guard, [Run(bodies)]))
        partial = lane_loops(lanes[:-1], branch(filled, vectorized(bodies, lanes[-1:], ranges, memory), ragged))
    else:
        partial = lane_loops(lanes, branch(guard, [Run(bodies)]), unroll=in_registers)
    return partial if full == FALSE else branch(full, whole, [Comment("A partial tile."), *partial])
