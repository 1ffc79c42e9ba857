"""Keep GCC from loads under a mask that are not contiguous. Release 12.2 puts such loads in the wrong lanes.

So no load waits for a choice between values, and a loop that could still have one is fenced off from vectors.
"""

from collections.abc import Iterable, Iterator, Sequence

from polysched.codegen.c.code import Code
from polysched.codegen.c.statements import Statements
from polysched.codegen.cpu.nodes import Vectors, bodies_in, descendants
from polysched.lower.ir import For, If, Let, Node
from polysched.model.expressions import Apply, Element, Expression, postorder
from polysched.model.index import TRUE, Index
from polysched.model.statements import Assign, elements


class EagerStatements(Statements):
    """Both sides of a choice are loaded ahead of it."""

    def _begin(self, roots: Sequence[Expression]) -> None:
        super()._begin(roots)
        choices = (node for node in postorder(roots) if isinstance(node, Apply) and node.operation == "where")
        self._chosen = set(postorder(side for choice in choices for side in choice.operands[1:]))

    def _node(self, node: Expression) -> Code:
        code = super()._node(node)
        if not isinstance(node, Element) or node not in self._chosen or code.text.isidentifier():
            return code
        return self._named(node, code)


def needs_fence(loop: For) -> bool:
    """GCC may unroll an inner loop whole, with its tests, and then put the loop around it in vectors."""
    if any(isinstance(node, For) for node in descendants(loop.body)):
        return True
    addresses = [element.subscripts[0] for element in _under_conditions(loop.body)]
    if not isinstance(loop, Vectors):
        return bool(addresses)
    moving = [loop.variable, *(node.variable for node in descendants(loop.body) if isinstance(node, Let))]
    slopes = (x.slope(name) if isinstance(x, Index) else None for x in addresses for name in moving)
    return any(slope is None or (slope.is_constant and abs(slope.constant * loop.step) > 1) for slope in slopes)


def _under_conditions(nodes: Iterable[Node]) -> Iterator[Element]:
    for node in nodes:
        for body in bodies_in([node]):
            always = not isinstance(node, If) and isinstance(body, Assign) and body.target.guard == TRUE
            yield from (element for element in elements([body]) if not always or element.guard != TRUE)
