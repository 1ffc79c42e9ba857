"""Check a subscript before a loop, if every iteration would check the same one."""

from dataclasses import replace

from polysched.codegen.cpu.nodes import bodies_in, expressions_in, with_expressions
from polysched.codegen.ir import Declare, For, Node, Run
from polysched.codegen.memory import Memory
from polysched.model.expressions import Checked, Element, postorder, variables_of
from polysched.model.index import TRUE, ZERO
from polysched.model.statements import Assign, accesses_of


def checked_once(loop: For, memory: Memory) -> tuple[list[Node], For]:
    """What must run first if the loop has any iteration, and the loop, as for the row in `table[at[i], j]`."""
    if (check := _steady_check(loop, memory)) is None:
        return [], loop
    array = memory.registers("checked", check.dtype, [1])
    value = Element(array.dtype, array.name, (ZERO,))
    body = with_expressions(loop.body, lambda node: value if node is check else node)
    others, loop = checked_once(replace(loop, body=body), memory)
    return [Declare(array), Run((Assign(value, check),)), *others], loop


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
