"""Keep GCC from loads under a mask that are not contiguous. Release 12.2 puts such loads in the wrong lanes.

So no load waits for a choice between values, and a loop that could still have one is fenced off from vectors.
"""

from collections.abc import Sequence

from polysched.codegen.c.precedence import Code
from polysched.codegen.c.statement_printer import StatementPrinter
from polysched.model.expressions import Apply, Element, Expression, postorder


class EagerStatements(StatementPrinter):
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
