"""Give a reduction an accumulator for each lane of a vector.

    for k: s += x[k]      ->      for start in steps of 32, vector lane: lanes[lane] += x[start + lane]
                                  s += the lanes, combined in pairs

The terms change their grouping, which the tree's `Reduce` mark allows. isl proves that each is still taken once.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from polysched.analysis.folds import update_of
from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import Vectors, bodies_in, map_statements
from polysched.lower.cpu.proofs import prove_same_iterations
from polysched.lower.ir import Comment, Declare, For, If, Let, Node, Run
from polysched.lower.walk import branch
from polysched.model.expressions import Element, variables_of
from polysched.model.index import ZERO, Index, at_least, index, minimum
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, Body

# Two of the widest vectors, so that one addition need not wait for the other. The same on every host, as the bits are.
LANE_BYTES, MOST_LANES = 128, 32
# The lanes start afresh after so many terms, so that a long sum keeps its low bits.
BLOCK = 1 << 14


def with_accumulators(loop: For, arrays: Collection[str], memory: Memory, ranges: Ranges) -> Sequence[Node] | None:
    """A loop that reduces into `arrays`. Iteration `n` goes to lane `n % lanes`."""
    if loop.step != 1 or any(isinstance(node, If) for node in loop.body):
        return None
    bodies = bodies_in(loop.body)
    updates = {body: update_of(body) for body in bodies if isinstance(body, Assign) and body.target.array in arrays}
    found = {body: x for body, x in updates.items() if x and loop.variable not in variables_of(x.target)}
    if not found or len(found) < len(updates):
        return None
    lanes = min(MOST_LANES, *(LANE_BYTES // update.operator.dtype.itemsize for update in found.values()))
    if (span := loop.last - loop.first).is_constant:
        lanes = min(lanes, 1 << max(span.constant + 1, 1).bit_length() - 1)
    lane, start = index(memory.variable("lane")), memory.variable(loop.variable)

    def each(count: int, *body: Node) -> Node:
        return Vectors(str(lane), ZERO, index(count - 1), 1, body)

    before, after, changed = list[Node](), list[Node](), dict[Body, Body]()
    for body, update in found.items():
        operator = update.operator
        array = memory.registers(f"{update.target.array}.lanes", operator.dtype, [lanes])
        own = Element(array.dtype, array.name, (lane,))
        changed[body] = operator.into(own, update.term)
        before.append(Comment(f"{update.target.array} has {lanes} accumulators along {loop.variable}."))
        before += [Declare(array), each(lanes, Run((Assign(own, operator.neutral),)))]
        for half in (lanes >> n for n in range(1, lanes.bit_length())):
            after.append(each(half, Run((operator.into(own, replace(own, subscripts=(lane + half,))),))))
        after.append(Run((operator.into(update.target, replace(own, subscripts=(ZERO,))),)))
    iteration = (
        Let(loop.variable, index(start) + lane),
        *map_statements(loop.body, lambda body: changed.get(body, body)),
    )

    def run(first: Index, last: Index) -> tuple[Node, ...]:
        rest = first + (last - first + 1) // lanes * lanes
        whole = For(start, first, last - (lanes - 1), lanes, (each(lanes, *iteration),))
        ragged = Let(start, rest), each(lanes, If(at_least(last - index(start), lane), iteration))
        return *before, whole, *branch(at_least(last, rest), ragged), *after

    # A half is rounded only once.
    rounds = [x.operator.rounds and x.operator.dtype == x.target.dtype for x in found.values()]
    if ranges.interval(span)[1] < BLOCK or not all(rounds):
        nodes = branch(loop.has_iterations, run(loop.first, loop.last))
    else:
        block = index(memory.variable("block"))
        nodes = (For(str(block), loop.first, loop.last, BLOCK, run(block, minimum(loop.last, block + BLOCK - 1))),)
    prove_same_iterations([loop], nodes)
    return nodes
