"""Accumulators in registers: one for each lane of a reduction, and one for each element of a small tile."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import product, takewhile
from math import prod

from polysched.codegen.cpu.nodes import Vectors, in_vectors
from polysched.codegen.ir import Declare, For, If, Let, Node, Run
from polysched.codegen.memory import Memory
from polysched.codegen.walk import branch, operands_of
from polysched.model.expressions import Element, constant, rewrite, variables_of
from polysched.model.index import ZERO, Index, all_of, at_least, index
from polysched.model.reductions import update_of
from polysched.model.statements import Assign, Body, elements, mapped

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
    rest = loop.first + (loop.last - loop.first + 1) // lanes * lanes
    whole = For(start, loop.first, loop.last - (lanes - 1), lanes, (each(lanes, *turn),))
    ragged = Let(start, rest), each(lanes, If(at_least(loop.last - index(start), lane), turn))
    return branch(at_least(loop.last, loop.first), [*before, whole, *branch(at_least(loop.last, rest), ragged), *after])


def held(
    loop: For, memory: Memory, panels: Collection[str], is_legal: Callable[[list[str]], bool]
) -> tuple[Index, list[Node]] | None:
    """For loops around a small tile that they update again and again: when the tile is full, and the code for that.

    Its rows need not be full if all that is read along them comes from `panels`, which are padded.
    """
    nest = [loop]
    while len(nest[-1].body) == 1 and isinstance(nest[-1].body[0], For):
        nest.append(nest[-1].body[0])
    match nest[-1].body:
        case (Run((Assign() as statement,)),):
            target = statement.target
        case _:
            return None
    terms = list(takewhile(lambda x: x.variable not in _moves(target), nest))
    points, turning = nest[len(terms) :], {x.variable for x in terms}
    if not terms or not points or any(turning & (x.first.variables | x.last.variables) for x in nest):
        return None
    row = points[-1]
    along = [x.array for x in elements([statement]) if x is not target and row.variable in variables_of(x)]
    is_padded = bool(along) and all(array in panels for array in along)
    extents, slacks = {}, [x.last - x.first for x in terms]
    for point in points:
        starts, ends = operands_of(point.first, "max"), operands_of(point.last, "min")
        if point is row and is_padded:
            extents[row.variable] = min(memory.arrays[array].shape[-1].constant for array in along)
            slacks += [end - start for start in starts for end in ends]
        elif point.step == 1 and ZERO in starts and any(end.is_constant and end.constant > 0 for end in ends):
            last = min(end.constant for end in ends if end.is_constant)
            extents[point.variable] = last + 1
            slacks += [-start for start in starts] + [end - last for end in ends]
        else:
            return None
    if any(index(call).variables & extents.keys() for slack in slacks for call in slack.calls()):
        return None
    corners = [dict(x) for x in product(*([(name, 0), (name, extent - 1)] for name, extent in extents.items()))]
    tests = [at_least(slack.substitute(corner), 0) for slack in slacks for corner in corners]
    if prod(extents.values()) * target.dtype.itemsize > MOST_HELD_BYTES or not is_legal(sorted(turning)):
        return None
    array = memory.registers(f"{target.array}.tile", target.dtype, list(extents.values()))
    own = Element(array.dtype, array.name, (array.address(list(map(index, extents))),))
    whole = For(row.variable, ZERO, index(extents[row.variable] - 1), 1, ())

    def tile(one: Body, columns: For) -> Node:
        node: Node = in_vectors(replace(columns, body=(Run((one,)),)))
        for point in reversed(points[:-1]):
            node = For(point.variable, ZERO, index(extents[point.variable] - 1), 1, (node,), unroll=True)
        return node

    inside = tile(mapped(statement, lambda root: rewrite(root, lambda x: own if x is target else x)), whole)
    for term in reversed(terms):
        inside = replace(term, body=(inside,))
    kept = row if is_padded else whole
    clear = [] if (kept.first, kept.last) == (ZERO, whole.last) else [tile(Assign(own, constant(0, own.dtype)), whole)]
    load, store = tile(Assign(own, target), kept), tile(Assign(target, own), kept)
    return all_of(*tests), [Declare(array), *clear, load, inside, store]


def _moves(element: Element) -> set[str]:
    return {name for subscript in element.subscripts if isinstance(subscript, Index) for name in subscript.variables}
