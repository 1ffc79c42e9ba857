"""Load ahead of a loop in vectors the subscripts from data that it leaves as they are.

    vector for j                              row = at[i]
      y[i, j] = x[at[i], j]           ->      vector for j: y[i, j] = x[row, j]

GCC cannot tell that the stores miss `at`, and so would gather the elements of the row one by one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import Vectors, bodies_in, loops_in, map_expressions, map_loops, may_fault
from polysched.lower.ir import Declare, For, Node, Run
from polysched.lower.walk import branch
from polysched.model.expressions import Element, Expression, loads_of, replacing, variables_of
from polysched.model.index import TRUE, ZERO
from polysched.model.statements import Assign, elements


def hoist_subscripts(nodes: Iterable[Node], memory: Memory) -> tuple[Node, ...]:
    def visit(loop: For) -> Sequence[Node]:
        if loops_in(loop.body):
            return [replace(loop, body=map_loops(loop.body, visit))]
        if type(loop) is not Vectors or not (loads := _steady_subscripts(loop, memory)):
            return [loop]
        before, held = list[Node](), dict[Expression, Expression]()
        for load in loads:
            array = memory.registers("subscript", load.dtype, [1])
            held[load] = variable = Element(load.dtype, array.name, (ZERO,))
            before += [Declare(array), Run((Assign(variable, load),))]
        return branch(loop.has_iterations, [*before, replace(loop, body=map_expressions(loop.body, replacing(held)))])

    return map_loops(nodes, visit)


def _steady_subscripts(loop: For, memory: Memory) -> list[Element]:
    """The integers in addresses that every iteration loads from one place in memory, which the loop does not write."""
    bodies = [body for body in bodies_in(loop.body) if isinstance(body, Assign)]
    indirect = [element for element in elements(bodies) if element.children]
    always = all(isinstance(node, Run) for node in loop.body) and all(body.target.guard == TRUE for body in bodies)
    if not indirect or not always or may_fault(loop.body):
        return []
    written = {memory.arrays[body.target.array].storage for body in bodies}

    def is_steady(load: Element) -> bool:
        array = memory.arrays[load.array]
        is_plain = load.dtype.kind in "iu" and not load.children and loop.variable not in variables_of(load)
        return is_plain and array.scope == "global" and array.storage not in written

    loads = (load for element in indirect if element.guard == TRUE for load in loads_of(element.children[0]))
    return list(filter(is_steady, dict.fromkeys(loads)))
