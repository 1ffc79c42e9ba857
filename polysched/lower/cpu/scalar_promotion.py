"""Keep a partial result of several fields in a variable while a serial loop folds terms into it.

    for k: p[i] *= x[k]      ->      running = p[i];  for k: running *= x[k];  p[i] = running

Left in its array, each field would go through memory in each iteration, which takes longer than the arithmetic.
The variable for a product is a `RUNNING`, which converts to and from a `SCALED` and takes a single factor more quickly.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import map_expressions
from polysched.lower.ir import Comment, Declare, For, Node, Run
from polysched.lower.walk import branch
from polysched.model.dtypes import ACCUMULATORS, RUNNING, SCALED
from polysched.model.expressions import Apply, Element, Expression, variables_of
from polysched.model.index import ZERO
from polysched.model.statements import Assign, elements


def promote_scalars(loop: For, memory: Memory) -> Sequence[Node]:
    """An innermost loop, with a variable for each such array of which it uses one element throughout."""
    runs = [node for node in loop.body if isinstance(node, Run)]
    if len(runs) < len(loop.body):
        return [loop]
    used = dict.fromkeys(x for run in runs for x in elements(run.bodies) if x.dtype in ACCUMULATORS)
    written = {body.target for run in runs for body in run.bodies if isinstance(body, Assign)}
    counts = Counter(element.array for element in used)
    own: dict[Expression, Element] = {}
    before, after = list[Node](), list[Node]()
    for element in (element for element in used if element in written):
        stays = counts[element.array] == 1 and not element.children and loop.variable not in variables_of(element)
        if stays and memory.arrays[element.array].scope == "global":
            dtype = RUNNING if element.dtype == SCALED else element.dtype
            array = memory.registers(f"{element.array}.running", dtype, [1])
            own[element] = Element(element.dtype, array.name, (ZERO,))
            before.append(Comment(f"{element.array} stays in a variable along {loop.variable}."))
            before += [Declare(array), Run((Assign(own[element], element),))]
            after.append(Run((Assign(element, own[element]),)))
    if not own:
        return [loop]

    inside = map_expressions(loop.body, lambda node: _left_associated(own.get(node, node)))
    return branch(loop.has_iterations, [*before, replace(loop, body=inside), *after])


def _left_associated(node: Expression) -> Expression:
    """`p * (a * b)` as `(p * a) * b`, so that each factor comes singly."""
    match node:
        case Apply(dtype, "multiply", (product, Apply(_, "multiply", (first, second)))) if dtype == SCALED:
            return Apply(dtype, "multiply", (_left_associated(Apply(dtype, "multiply", (product, first))), second))
    return node
