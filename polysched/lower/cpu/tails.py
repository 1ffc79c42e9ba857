"""End a short row with one more whole vector, which overlaps the one before, in place of single elements.

    vector for j in range(38)             vector for j in range(32): y[j] = f(x, j)
      y[j] = f(x, j)              ->      vector for j in range(30, 38): y[j] = f(x, j)

The iterations are independent. So one may run twice, provided that it reads nothing that it overwrites.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import Vectors, bodies_in, loops_in, map_loops, may_fault
from polysched.lower.ir import Comment, Declare, For, Node, Run
from polysched.model.dtypes import part_type
from polysched.model.expressions import Element, loads_of
from polysched.model.index import TRUE
from polysched.model.statements import Assign, elements

# The widest vector of any host. Each narrower one divides it.
WIDEST_BYTES = 64
# Beside more vectors than this, a few single elements take no time.
MOST_VECTORS = 32


def overlap_tails(nodes: Iterable[Node], memory: Memory) -> tuple[Node, ...]:
    def visit(loop: For) -> Sequence[Node]:
        if loops_in(loop.body):
            return [replace(loop, body=map_loops(loop.body, visit))]
        return _with_whole_vectors(loop, memory) if type(loop) is Vectors else [loop]

    # A loop with none around it runs once.
    return map_loops(nodes, lambda loop: visit(loop) if loops_in(loop.body) else [loop])


def _with_whole_vectors(loop: For, memory: Memory) -> Sequence[Node]:
    length, dtypes = loop.last - loop.first + 1, [x.dtype for x in elements(bodies_in(loop.body))]
    if loop.step != 1 or not length.is_constant or not dtypes:
        return [loop]
    lanes = max(WIDEST_BYTES // min((part_type(x) if x.kind == "c" else x).itemsize for x in dtypes), 1)
    vectors, rest = divmod(length.constant, lanes)
    # GCC takes half a vector in one go.
    if not 1 <= vectors <= MOST_VECTORS or rest in (0, 1, lanes // 2) or not _may_repeat(loop, memory):
        return [loop]
    return [replace(loop, last=loop.last - rest), replace(loop, first=loop.last - lanes + 1)]


def _may_repeat(loop: For, memory: Memory) -> bool:
    """Whether an iteration reads, of the arrays that the loop writes, only elements that it has already written."""
    bodies = [body for body in bodies_in(loop.body) if isinstance(body, Assign)]
    if may_fault(loop.body) or not all(isinstance(node, Run | Declare | Comment) for node in loop.body):
        return False
    changed = {memory.arrays[body.target.array].storage for body in bodies}
    written = set[Element]()
    for body in bodies:
        if any(memory.arrays[x.array].storage in changed and x not in written for x in loads_of(body.value)):
            return False
        if body.target.guard != TRUE or body.target.children:
            return False
        written.add(body.target)
    return True
