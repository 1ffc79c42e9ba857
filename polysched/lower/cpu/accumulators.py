"""A reduction with an accumulator for each lane of a vector."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from polysched.analysis.folds import update_of
from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import Vectors
from polysched.lower.ir import Declare, For, If, Let, Node, Run
from polysched.lower.walk import branch
from polysched.model.expressions import Element, variables_of
from polysched.model.index import ZERO, Index, at_least, index, minimum
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, Body

# Two of the widest vectors, so that one addition need not wait for the other. The same on every host, as the bits are.
LANE_BYTES, MOST_LANES = 128, 32
# The lanes start afresh after so many terms, so that a long sum keeps its low bits.
BLOCK = 1 << 14


def in_lanes(loop: For, arrays: Collection[str], memory: Memory, ranges: Ranges) -> Sequence[Node] | None:
    """A loop that reduces into `arrays`. Iteration `n` goes to lane `n % lanes`, and the lanes combine in pairs."""
    if loop.step != 1 or not all(isinstance(node, Run | Declare) for node in loop.body):
        return None
    bodies = (body for node in loop.body if isinstance(node, Run) for body in node.bodies)
    updates = {body: update_of(body) for body in bodies if isinstance(body, Assign) and body.target.array in arrays}
    found = {
        body: update for body, update in updates.items() if update and loop.variable not in variables_of(update.target)
    }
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
        before += [Declare(array), each(lanes, Run((Assign(own, operator.neutral),)))]
        for half in (lanes >> n for n in range(1, lanes.bit_length())):
            after.append(each(half, Run((operator.into(own, replace(own, subscripts=(lane + half,))),))))
        after.append(Run((operator.into(update.target, replace(own, subscripts=(ZERO,))),)))
    inner = [
        Run(tuple(changed.get(b, b) for b in node.bodies)) if isinstance(node, Run) else node for node in loop.body
    ]
    turn = Let(loop.variable, index(start) + lane), *inner

    def run(first: Index, last: Index) -> list[Node]:
        rest = first + (last - first + 1) // lanes * lanes
        whole = For(start, first, last - (lanes - 1), lanes, (each(lanes, *turn),))
        ragged = Let(start, rest), each(lanes, If(at_least(last - index(start), lane), turn))
        return [*before, whole, *branch(at_least(last, rest), ragged), *after]

    # A half is rounded only once.
    rounds = [x.operator.rounds and x.operator.dtype == x.target.dtype for x in found.values()]
    if ranges.interval(span)[1] < BLOCK or not all(rounds):
        return branch(at_least(loop.last, loop.first), run(loop.first, loop.last))
    block = index(memory.variable("block"))
    return [For(str(block), loop.first, loop.last, BLOCK, tuple(run(block, minimum(loop.last, block + BLOCK - 1))))]
