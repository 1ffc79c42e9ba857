"""Spell operations in the forms that GCC can put in vectors."""

from collections.abc import Iterable
from dataclasses import replace

from polysched.codegen.cpu.nodes import changed
from polysched.codegen.ir import Node
from polysched.model.dtypes import BOOL, BY_NAME, FLOAT32, FLOAT64, DType
from polysched.model.expressions import Apply, Element, Expression, IndexValue, constant, rewrite, where
from polysched.model.reductions import converted
from polysched.model.statements import Assign, Body

BYTE = BY_NAME["u8"]

# C's `&&` and `||` are branches.
_ON_BYTES = {
    **dict.fromkeys(("add", "bitwise_or", "fmax", "logical_or", "maximum"), "bitwise_or"),
    **dict.fromkeys(("bitwise_and", "fmin", "logical_and", "minimum", "multiply"), "bitwise_and"),
}
_BEATS = {"maximum": "greater", "minimum": "less"}


def stored_as(dtype: DType) -> DType:
    """GCC has no vectors of `bool` in memory."""
    return BYTE if dtype == BOOL else dtype


def plainly(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return changed(nodes, _statement)


def _statement(body: Body) -> Body:
    assert isinstance(body, Assign)
    target = body.target.rebuilt(lambda child: rewrite(child, _form), lambda same: same)
    assert isinstance(target, Element)
    dtype = stored_as(target.dtype)
    return Assign(replace(target, dtype=dtype), converted(rewrite(body.value, _form), dtype))


def _form(node: Expression) -> Expression:
    match node:
        case Element() if node.dtype == BOOL:
            return _is_set(replace(node, dtype=BYTE))
        case Apply(_, "where", (IndexValue(_, condition), then, otherwise)) if condition.is_constant:
            return where(condition, then, otherwise)
        case Apply(_, name, operands) if node.dtype == BOOL and name in _ON_BYTES:
            return _is_set(Apply(BYTE, _ON_BYTES[name], tuple(converted(converted(x, BOOL), BYTE) for x in operands)))
        case Apply(dtype, name, (a, b)) if name in _BEATS and dtype in (FLOAT32, FLOAT64):
            # The inner choice is one instruction, which gives `b` if either is NaN.
            return where(Apply(BOOL, "isnan", (a,)), a, where(Apply(BOOL, _BEATS[name], (a, b)), a, b))
    return node


def _is_set(byte: Expression) -> Expression:
    return Apply(BOOL, "not_equal", (byte, constant(0, BYTE)))
