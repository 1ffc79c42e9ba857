"""Keep checks out of the innermost loops, where a branch to report a fault would keep them out of vectors.

One that is the same in every iteration is made before the loop. For the others the loop only notes, by a fold, which
is the first to fail, and the fault is reported after it.
"""

from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import bodies_in, expressions_in, with_expressions
from polysched.lower.ir import Declare, For, Node, Run
from polysched.model.dtypes import BOOL, INT32
from polysched.model.expressions import (
    Apply,
    Checked,
    Element,
    Expression,
    constant,
    postorder,
    rewrite,
    variables_of,
    where,
)
from polysched.model.index import TRUE, ZERO
from polysched.model.statements import Assign, Body, accesses_of


def checked_once(loop: For, memory: Memory) -> tuple[list[Node], For]:
    """What must run first if the loop has any iteration, and the loop, as for the row in `table[at[i], j]`."""
    if (check := _steady_check(loop, memory)) is None:
        return [], loop
    array = memory.registers("checked", check.dtype, [1])
    value = Element(array.dtype, array.name, (ZERO,))
    body = with_expressions(loop.body, lambda node: value if node is check else node)
    others, loop = checked_once(replace(loop, body=body), memory)
    return [Declare(array), Run((Assign(value, check),)), *others], loop


def checked_after(loop: For, memory: Memory) -> tuple[list[str], list[Node], For, list[Node]] | None:
    """The variables that `loop` is to fold its faults into, and what runs before it, in its place and after it.

    Each statement has its own, or GCC could not put the copies of an unrolled one in a vector together.
    None if data picks elements there, which gain nothing from vectors.
    """
    nodes = expressions_in(loop.body)
    plain = all(isinstance(body, Assign) and body.target.guard == TRUE for body in bodies_in(loop.body))
    if not plain or any(isinstance(node, Element) and node.children for node in nodes):
        return None
    if not all(isinstance(node, Run | Declare) for node in loop.body):
        return None
    messages = dict.fromkeys(node.message for node in nodes if isinstance(node, Checked))
    numbers = {message: n for n, message in enumerate(messages)}
    none, notes, before = constant(len(numbers), INT32), list[Element](), list[Node]()

    def unchecked(value: Expression) -> Expression:
        return rewrite(value, lambda node: node.value if isinstance(node, Checked) else node)

    def noting(body: Body) -> list[Body]:
        assert isinstance(body, Assign)
        failed: Expression = none
        for check in (node for node in reversed(postorder([body.value])) if isinstance(node, Checked)):
            failed = where(unchecked(check.valid), failed, constant(numbers[check.message], INT32))
        if failed is none:
            return [body]
        array = memory.registers("failed", INT32, [1])
        notes.append(note := Element(INT32, array.name, (ZERO,)))
        before.extend([Declare(array), Run((Assign(note, none),))])
        return [Assign(note, _earlier(note, failed)), Assign(body.target, unchecked(body.value))]

    def with_notes(node: Node) -> Node:
        return Run(tuple(new for old in node.bodies for new in noting(old))) if isinstance(node, Run) else node

    loop = replace(loop, body=tuple(map(with_notes, loop.body)))
    first: Expression = notes[0]
    for note in notes[1:]:
        first = _earlier(first, note)
    reported = first
    for message, number in numbers.items():
        reported = Checked(INT32, reported, Apply(BOOL, "not_equal", (first, constant(number, INT32))), message)
    return [note.array for note in notes], before, loop, [Run((Assign(notes[0], reported),))]


def _earlier(a: Expression, b: Expression) -> Expression:
    return Apply(INT32, "minimum", (a, b))


def _steady_check(loop: For, memory: Memory) -> Checked | None:
    accesses = (access for body in bodies_in(loop.body) for access in accesses_of(body))
    changing = {memory.arrays[access.array].storage for access in accesses if access.writes}
    changing |= {node.array.storage for node in loop.body if isinstance(node, Declare)}
    runs = (node for node in loop.body if isinstance(node, Run))
    always = [run for run in runs if all(isinstance(x, Assign) and x.target.guard == TRUE for x in run.bodies)]
    for node in expressions_in(always):
        if isinstance(node, Checked) and loop.variable not in variables_of(node):
            read = {memory.arrays[x.array].storage for x in postorder([node]) if isinstance(x, Element)}
            if changing.isdisjoint(read):
                return node
    return None
