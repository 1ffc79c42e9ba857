"""Compute the subscripts and the terms of a scatter in vectors, a strip at a time.

    for i                                   for each strip of 256
      h[bin(x[i])] += w[i] * w[i]     ->      vector for i: at[i] = bin(x[i]); term[i] = w[i] * w[i]
                                              for i: h[at[i]] += term[i]

What goes ahead reads nothing that the loop writes, and the updates keep their order. So no bit changes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.cpu.accumulators import with_accumulators
from polysched.lower.cpu.checks import flag_checks
from polysched.lower.cpu.nodes import Vectors, bodies_in, expressions_in, map_innermost, may_fault, recast
from polysched.lower.cpu.proofs import prove_same_iterations
from polysched.lower.ir import Comment, Declare, For, Let, Node, Run
from polysched.model.dtypes import FLOAT32, FLOAT64
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    loads_of,
    postorder,
    variables_of,
    with_parts,
)
from polysched.model.index import ONE, TRUE, index, minimum
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, elements

# The buffers of a strip stay in the first cache. A loop of under the least is not worth them.
STRIP, LEAST_STRIP = 256, 32
MOST_BUFFERS = 12
# Fewer operations than this hide behind the updates. One that takes many cycles counts as the second number.
LEAST_OPERATIONS, SLOW = 14, 8
_SLOW_OPERATIONS = frozenset(
    {"arctan2", "cos", "divide", "exp", "hypot", "log", "log10", "log2", "power", "sin", "sqrt"}
)


def scatter_from_strips(nodes: Iterable[Node], memory: Memory, ranges: Ranges) -> tuple[Node, ...]:
    return map_innermost(nodes, ranges, lambda loop, around: _in_strips(loop, memory, around) or [loop])


def _in_strips(loop: For, memory: Memory, ranges: Ranges) -> Sequence[Node] | None:
    if not _is_plain_scatter(loop) or min(ranges.interval(span)[1] for span in loop.spans) < LEAST_STRIP:
        return None
    lets = [node for node in loop.body if isinstance(node, Let)]
    updates = _without_variables(loop, memory)
    ahead = _independent_parts(updates, memory, {loop.variable, *(let.variable for let in lets)})
    if len(ahead) > MOST_BUFFERS or _operations(ahead) < LEAST_OPERATIONS:
        return None

    start = index(memory.variable("strip"))
    strip = replace(loop, first=start, last=minimum(loop.last, start + STRIP - 1))
    buffers = {part: memory.registers("ahead", part.dtype, [STRIP]) for part in ahead}
    kept = {part: Element(part.dtype, x.name, (index(loop.variable) - start,)) for part, x in buffers.items()}

    def from_buffers(update: Assign) -> Node:
        target = with_parts(update.target, kept)
        assert isinstance(target, Element)
        return Run((Assign(target, with_parts(update.value, kept)),))

    computing = replace(strip, body=(*lets, Run(tuple(Assign(own, part) for part, own in kept.items()))))
    if (vectors := _in_vectors(computing, memory, ranges)) is None:
        return None
    updating = replace(strip, body=(*(x for x in loop.body if not isinstance(x, Run)), *map(from_buffers, updates)))
    strips = For(str(start), loop.first, loop.last, STRIP, (updating,))
    prove_same_iterations([loop], [strips])
    comment = Comment(f"What {loop.variable} scatters is computed in vectors, for {STRIP} iterations at a time.")
    return [comment, replace(strips, body=(*map(Declare, buffers.values()), *vectors, updating))]


def _is_plain_scatter(loop: For) -> bool:
    bodies = bodies_in(loop.body)
    if loop.step != 1 or loop.unroll or not all(isinstance(x, Comment | Declare | Let | Run) for x in loop.body):
        return False
    if any(len(node.bodies) > 1 for node in loop.body if isinstance(node, Run)):
        return False
    if not all(isinstance(body, Assign) for body in bodies) or any(x.guard != TRUE for x in elements(bodies)):
        return False
    variables = [node.variable for node in loop.body if isinstance(node, Let)]
    is_scatter = any(isinstance(body, Assign) and body.target.children for body in bodies)
    return is_scatter and len(set(variables)) == len(variables)


def _without_variables(loop: For, memory: Memory) -> list[Assign]:
    """The loop's statements, with the value in place of each variable of an iteration that waits for no other."""
    bodies = [body for body in bodies_in(loop.body) if isinstance(body, Assign)]
    written = {memory.arrays[body.target.array].storage for body in bodies}
    variables = {node.array.name for node in loop.body if isinstance(node, Declare) and node.array.size == ONE}
    read = {load.array for body in bodies for root in (*body.target.children, body.value) for load in loads_of(root)}
    values: dict[Expression, Expression] = {}
    found = []
    for body in bodies:
        target = body.target.rebuilt(lambda subscript: with_parts(subscript, values))
        value = with_parts(body.value, values)
        waits = any(memory.arrays[load.array].storage in written for load in loads_of(value))
        is_only_write = sum(other.target.array == target.array for other in bodies) == 1
        if target.array in variables & read and is_only_write and not waits and _has_vectors(value):
            values[target] = value
        else:
            found.append(Assign(target, value))
    is_lost = _checks(values.values()) - _checks(expressions_in([Run(tuple(found))]))
    is_read = any(
        x.array == variable.array for x in elements(found) for variable in values if isinstance(variable, Element)
    )
    return bodies if is_lost or is_read else found


def _checks(roots: Iterable[Expression]) -> set[Expression]:
    return {node for node in postorder(roots) if isinstance(node, Checked)}


def _independent_parts(updates: Sequence[Assign], memory: Memory, moving: set[str]) -> list[Expression]:
    """The largest parts that change with the `moving` variables, take some work, and read nothing that is updated."""
    written = {memory.arrays[update.target.array].storage for update in updates}
    nodes = expressions_in([Run(tuple(updates))])
    # A product that may fuse with its sum stays with it.
    fusing = (node for node in nodes if isinstance(node, Apply) and node.operation == "unrounded")
    staying: set[Expression] = {part for node in fusing for part in (node, *node.operands)}
    for node in nodes:
        is_updated = isinstance(node, Element) and memory.arrays[node.array].storage in written
        if is_updated or not _has_vectors(node) or not staying.isdisjoint(node.children):
            staying.add(node)
    parts = [child for node in nodes if node in staying for child in node.children]
    parts += [update.value for update in updates]
    worked = (part for part in dict.fromkeys(parts) if part not in staying and part.children)
    return [part for part in worked if not moving.isdisjoint(variables_of(part))]


def _has_vectors(node: Expression) -> bool:
    return node.dtype.kind in "biu" or node.dtype in (FLOAT32, FLOAT64)


def _operations(parts: Sequence[Expression]) -> int:
    applied = (node for node in postorder(parts) if isinstance(node, Apply))
    return sum(SLOW if node.operation in _SLOW_OPERATIONS else 1 for node in applied)


def _in_vectors(loop: For, memory: Memory, ranges: Ranges) -> Sequence[Node] | None:
    if not may_fault(loop.body):
        return [recast(loop, Vectors)]
    flags, before, unchecked, after = flag_checks(loop, memory, guards_memory=True)
    folded = with_accumulators(unchecked, flags, memory, ranges)
    return None if folded is None else [*before, *folded, *after]
