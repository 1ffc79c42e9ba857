"""Keep checks out of the innermost loops, where a branch to report a fault would keep them out of vectors.

    for j                                         row = checked(at[i]); failed = none
      y[j] = sqrt(checked(table[at[i], j]))  ->   for j: note in `failed`; y[j] = sqrt(table[row, j])
                                                  report `failed`

One that reads nothing that the loop changes is hoisted. For the others the loop only flags, by a fold, which is the
first to fail, and the fault is reported after it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from polysched.analysis.folds import converted
from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import bodies_in, expressions_in, map_expressions, map_innermost
from polysched.lower.ir import Comment, Declare, For, If, Node, Run
from polysched.lower.walk import branch
from polysched.model import expressions
from polysched.model.dtypes import BOOL, INT32
from polysched.model.expressions import Apply, Checked, Element, Expression
from polysched.model.index import TRUE, ZERO
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, Body, accesses_of


def hoist_checks(nodes: Iterable[Node], memory: Memory, ranges: Ranges) -> tuple[Node, ...]:
    def visit(loop: For, _: Ranges) -> Sequence[Node]:
        before, loop = _hoisted(loop, memory)
        return branch(loop.has_iterations, [*before, loop]) if before else [loop]

    return map_innermost(nodes, ranges, visit)


def _hoisted(loop: For, memory: Memory) -> tuple[list[Node], For]:
    """What must run first if the loop has any iteration, and the loop."""
    if loop.may_leave or (check := _invariant_check(loop, memory)) is None:
        return [], loop
    array = memory.registers("checked", check.dtype, [1])
    value = Element(array.dtype, array.name, (ZERO,))
    body = map_expressions(loop.body, expressions.replacing({check: value}))
    others, loop = _hoisted(replace(loop, body=body), memory)
    comment = Comment(f"One check serves all of {loop.variable}.")
    return [comment, Declare(array), Run((Assign(value, check),)), *others], loop


def defer_checks(loop: For, memory: Memory) -> tuple[list[str], list[Node], For, list[Node]] | None:
    """The variables that `loop` is to fold its faults into, and what runs before it, in its place and after it.

    Each statement has its own, or GCC could not put the copies of an unrolled one in a vector together.
    None if data picks elements there, which gain nothing from vectors.
    """
    nodes = expressions_in(loop.body)
    plain = all(isinstance(body, Assign) and body.target.guard == TRUE for body in bodies_in(loop.body))
    if not plain or any(isinstance(node, Element) and node.children for node in nodes):
        return None
    if any(isinstance(node, If) for node in loop.body):
        return None
    return flag_checks(loop, memory)


def flag_checks(
    loop: For, memory: Memory, guards_memory: bool = False
) -> tuple[list[str], list[Node], For, list[Node]]:
    """The same, for any loop of plain assignments. With `guards_memory`, an integer is still 0 where it fails."""
    nodes = expressions_in(loop.body)
    messages = dict.fromkeys(node.message for node in nodes if isinstance(node, Checked))
    numbers = {message: expressions.constant(n, INT32) for n, message in enumerate(messages)}
    none, flags = expressions.constant(len(numbers), INT32), list[Element]()
    before: list[Node] = [Comment(f"A check that fails in {loop.variable} is reported after the loop.")]

    def silent(node: Expression) -> Expression:
        if not isinstance(node, Checked):
            return node
        if not guards_memory or node.dtype.kind not in "iu":
            return node.value
        # A choice could be left out later, under another by the same test, and both sides of that are loaded.
        mask = expressions.apply("negative", converted(converted(node.valid, BOOL), node.dtype))
        return expressions.apply("bitwise_and", node.value, mask)

    def unchecked(value: Expression) -> Expression:
        return expressions.rewrite(value, silent)

    def flagging(body: Body) -> list[Body]:
        assert isinstance(body, Assign)
        failed: Expression = none
        for check in (node for node in reversed(expressions.postorder([body.value])) if isinstance(node, Checked)):
            failed = expressions.where(unchecked(check.valid), failed, numbers[check.message])
        if failed is none:
            return [body]
        array = memory.registers("failed", INT32, [1])
        flags.append(flag := Element(INT32, array.name, (ZERO,)))
        before.extend([Declare(array), Run((Assign(flag, none),))])
        return [Assign(flag, _earlier(flag, failed)), Assign(body.target, unchecked(body.value))]

    def with_flags(node: Node) -> Node:
        return Run(tuple(new for old in node.bodies for new in flagging(old))) if isinstance(node, Run) else node

    loop = replace(loop, body=tuple(map(with_flags, loop.body)))
    first: Expression = flags[0]
    for flag in flags[1:]:
        first = _earlier(first, flag)
    reported = first
    for message, number in numbers.items():
        reported = Checked(INT32, reported, Apply(BOOL, "not_equal", (first, number)), message)
    return [flag.array for flag in flags], before, loop, [Run((Assign(flags[0], reported),))]


def _earlier(a: Expression, b: Expression) -> Expression:
    return Apply(INT32, "minimum", (a, b))


def _invariant_check(loop: For, memory: Memory) -> Checked | None:
    accesses = (access for body in bodies_in(loop.body) for access in accesses_of(body))
    changing = {memory.arrays[access.array].storage for access in accesses if access.writes}
    changing |= {node.array.storage for node in loop.body if isinstance(node, Declare)}
    runs = (node for node in loop.body if isinstance(node, Run))
    always = [run for run in runs if all(isinstance(x, Assign) and x.target.guard == TRUE for x in run.bodies)]
    for node in expressions_in(always):
        if isinstance(node, Checked) and loop.variable not in expressions.variables_of(node):
            read = {memory.arrays[x.array].storage for x in expressions.loads_of(node)}
            if changing.isdisjoint(read):
                return node
    return None
