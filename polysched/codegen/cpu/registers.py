"""Accumulators in registers: one for each lane of a reduction, and one for each element of a small tile."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from polysched.codegen.cpu.nodes import Vectors
from polysched.codegen.ir import Declare, For, If, Let, Node, Run
from polysched.codegen.memory import Memory
from polysched.codegen.walk import branch, operands_of
from polysched.model.expressions import Element, rewrite
from polysched.model.index import ZERO, Index, all_of, at_least, index
from polysched.model.reductions import update_of
from polysched.model.statements import Assign, Body, mapped

# Two of the widest vectors, so that one addition need not wait for the other. The same on every host, as the bits are.
LANE_BYTES, MOST_LANES = 128, 32
MOST_HELD_BYTES = 1024


def in_lanes(loop: For, arrays: Collection[str], memory: Memory) -> Sequence[Node] | None:
    """A loop that reduces into `arrays`. Iteration `n` goes to lane `n % lanes`, and the lanes combine in pairs."""
    if loop.step != 1 or not all(isinstance(node, Run | Declare) for node in loop.body):
        return None
    bodies = (body for node in loop.body if isinstance(node, Run) for body in node.bodies)
    updates = {body: update_of(body) for body in bodies if isinstance(body, Assign) and body.target.array in arrays}
    found = {body: update for body, update in updates.items() if update and loop.variable not in _moves(update.target)}
    if not found or len(found) < len(updates):
        return None
    lanes = min(MOST_LANES, *(LANE_BYTES // update.operator.dtype.itemsize for update in found.values()))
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
    rest = loop.first + (loop.last - loop.first + 1) // lanes * lanes
    whole = For(start, loop.first, loop.last - (lanes - 1), lanes, (each(lanes, *turn),))
    ragged = Let(start, rest), each(lanes, If(at_least(loop.last - index(start), lane), turn))
    return branch(at_least(loop.last, loop.first), [*before, whole, *branch(at_least(loop.last, rest), ragged), *after])


def held(loop: For, memory: Memory, is_legal: Callable[[], bool]) -> tuple[Index, list[Node]] | None:
    """For a loop around a small tile that it updates again and again: when the tile is full, and the code for that."""
    points: list[For] = []
    body = loop.body
    while len(body) == 1 and isinstance(body[0], For):
        points.append(body[0])
        body = body[0].body
    match body:
        case (Run((Assign() as statement,)),) if points and loop.variable not in _moves(statement.target):
            target = statement.target
        case _:
            return None
    extents, tests = {}, [at_least(loop.last, loop.first)]
    for point in points:
        starts, ends = operands_of(point.first, "max"), operands_of(point.last, "min")
        if point.step != 1 or ZERO not in starts or not any(end.is_constant and end.constant > 0 for end in ends):
            return None
        extents[point.variable] = min(end.constant for end in ends if end.is_constant) + 1
        for slack in [-start for start in starts] + [end + 1 - extents[point.variable] for end in ends]:
            curved = any(index(call).variables & extents.keys() for call in slack.calls())
            if curved or loop.variable in slack.variables:
                return None
            corners = product(*([(name, 0), (name, extent - 1)] for name, extent in extents.items()))
            tests += [at_least(slack.substitute(dict(corner)), 0) for corner in corners]
    if prod(extents.values()) * target.dtype.itemsize > MOST_HELD_BYTES or not is_legal():
        return None
    array = memory.registers(f"{target.array}.tile", target.dtype, list(extents.values()))
    own = Element(array.dtype, array.name, (array.address(list(map(index, extents))),))

    def tile(one: Body) -> Node:
        *rows, (name, extent) = extents.items()
        node: Node = Vectors(name, ZERO, index(extent - 1), 1, (Run((one,)),))
        for name, extent in reversed(rows):
            node = For(name, ZERO, index(extent - 1), 1, (node,), unroll=True)
        return node

    update = mapped(statement, lambda root: rewrite(root, lambda node: own if node is target else node))
    inside = replace(loop, body=(tile(update),))
    return all_of(*tests), [Declare(array), tile(Assign(own, target)), inside, tile(Assign(target, own))]


def _moves(element: Element) -> set[str]:
    return {name for subscript in element.subscripts if isinstance(subscript, Index) for name in subscript.variables}
