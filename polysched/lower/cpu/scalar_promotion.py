"""A partial result of several fields, held in a variable while a serial loop folds terms into it.

Left in its array, each field would go through memory in each iteration, which takes longer than the arithmetic.
The variable for a product is a `RUNNING`, which converts to and from a `SCALED` and takes a single factor more quickly.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.ir import Declare, For, Node, Run
from polysched.lower.walk import branch
from polysched.model.dtypes import ACCUMULATORS, RUNNING, SCALED
from polysched.model.expressions import Apply, Element, Expression, rewrite, variables_of
from polysched.model.index import ZERO, at_least
from polysched.model.statements import Assign, Body, elements, mapped


def with_running_results(loop: For, memory: Memory) -> Sequence[Node]:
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
            before += [Declare(array), Run((Assign(own[element], element),))]
            after.append(Run((Assign(element, own[element]),)))
    if not own:
        return [loop]

    def held(body: Body) -> Body:
        return mapped(body, lambda root: rewrite(root, lambda node: _in_turn(own.get(node, node))))

    inside = tuple(Run(tuple(map(held, run.bodies))) for run in runs)
    return branch(at_least(loop.last, loop.first), [*before, replace(loop, body=inside), *after])


def _in_turn(node: Expression) -> Expression:
    """`p * (a * b)` as `(p * a) * b`, so that each factor comes singly."""
    match node:
        case Apply(dtype, "multiply", (product, Apply(_, "multiply", (first, second)))) if dtype == SCALED:
            return Apply(dtype, "multiply", (_in_turn(Apply(dtype, "multiply", (product, first))), second))
    return node
