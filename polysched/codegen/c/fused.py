"""Make one operation, with one rounding, of a product and the addition that takes it.

The compilers are told to fuse nothing, so what fuses is decided here, and is the same on every target and in every copy
of a statement. By default only a term of a sum does, which `lower/multiply_adds.py` has marked "unrounded".
"""

from functools import partial

from polysched.analysis.folds import converted
from polysched.model.dtypes import FLOAT32, FLOAT64, HALVES, is_inexact
from polysched.model.expressions import Apply, Expression, factors_of, postorder
from polysched.model.statements import Assign, Body, rewritten


def fused(body: Body, fastmath: bool) -> Body:
    """With `fastmath`, any product fuses."""
    if not isinstance(body, Assign) or not (fastmath or any(map(_is_marked, postorder([body.value])))):
        return body
    body = rewritten(body, partial(_fused, fastmath=fastmath))
    return rewritten(body, lambda node: node.children[0] if _is_marked(node) else node)


def kept_apart(body: Body, everywhere: bool) -> Body:
    """For the host: with "times" for each product that something is subtracted from, or for all of them.

    GCC fuses `a * b - c` with `a * b + c` in the next lane of a vector, even where it is told to fuse nothing.
    """

    def as_times(node: Expression) -> Expression:
        is_product = isinstance(node, Apply) and node.operation == "multiply" and node.dtype in (FLOAT32, FLOAT64)
        return Apply(node.dtype, "times", node.children) if is_product else node

    def in_difference(node: Expression) -> Expression:
        match node:
            case Apply(dtype, "subtract", (left, right)):
                return Apply(dtype, "subtract", (as_times(left), right))
        return node

    return rewritten(body, as_times if everywhere else in_difference)


def _is_marked(node: Expression) -> bool:
    return isinstance(node, Apply) and node.operation == "unrounded"


def _fused(node: Expression, fastmath: bool) -> Expression:
    if not isinstance(node, Apply) or node.operation not in ("add", "subtract") or not is_inexact(node.dtype):
        return node
    if node.dtype in HALVES and not fastmath:
        return node
    left, right = node.operands
    if node.operation == "subtract":
        right = _negated(right)
    for term, other in (right, left), (left, right):
        if factors := _factors(term, fastmath):
            return Apply(node.dtype, "fma", (*factors, other))
    return node


def _factors(term: Expression, may_fuse: bool) -> tuple[Expression, Expression] | None:
    match term:
        case Apply(_, "unrounded", (inner,)):
            return _factors(inner, True)
        case Apply(_, "negative", (inner,)) if found := _factors(inner, may_fuse):
            return _negated(found[0]), found[1]
        case Apply(dtype, "cast", (inner,)) if dtype == FLOAT32 and inner.dtype in HALVES:
            found = _factors(inner, may_fuse)
            return found and (converted(found[0], dtype), converted(found[1], dtype))
    return factors_of(term) if may_fuse else None


def _negated(value: Expression) -> Expression:
    return Apply(value.dtype, "negative", (value,))
