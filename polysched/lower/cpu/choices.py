"""Choose once, where the side of a choice holds another by the same test, as the two sides of an `if` leave.

    t = where(c, a, x)
    x = where(not c, t >> 1, t)      ->      x = where(c, a, x >> 1)

GCC makes a conditional move of one choice. Of the two it makes a branch, which data seldom lets a core predict.
"""

from polysched.model.dtypes import BOOL
from polysched.model.expressions import Apply, Checked, Element, Expression, postorder, rewrite


def chosen_once(node: Expression) -> Expression:
    """`node`, or a smaller choice with its value. No check is dropped, and no shared part is computed twice."""
    if not isinstance(node, Apply) or node.operation != "where":
        return node
    test, then, otherwise = _without_negation(node)
    parts = postorder([node])
    repeats = (x for x in parts[:-1] if isinstance(x, Apply) and x.operation == "where")
    if not any(_without_negation(x)[0] is test for x in repeats) or any(isinstance(x, Checked) for x in parts):
        return node
    # Both sides are loaded, so a choice within a subscript may be what keeps that in bounds.
    if any(isinstance(x, Element) and x.children for x in parts):
        return node
    simpler = Apply(node.dtype, "where", (test, _given(then, test, holds=True), _given(otherwise, test, holds=False)))
    return simpler if len(postorder([simpler])) < len(parts) else node


def _without_negation(choice: Apply) -> tuple[Expression, Expression, Expression]:
    test, then, otherwise = choice.operands
    while isinstance(test, Apply) and test.operation == "logical_not" and test.operands[0].dtype == BOOL:
        test, then, otherwise = test.operands[0], otherwise, then
    return test, then, otherwise


def _given(root: Expression, test: Expression, holds: bool) -> Expression:
    def decided(node: Expression) -> Expression:
        if isinstance(node, Apply) and node.operation == "where":
            own, then, otherwise = _without_negation(node)
            if own is test:
                return then if holds else otherwise
        return node

    return rewrite(root, decided)
