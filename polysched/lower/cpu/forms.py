"""Rewrite operations into forms that have the same values, and that GCC can put in vectors."""

from collections.abc import Iterable
from dataclasses import replace

from polysched.analysis.folds import converted
from polysched.lower.cpu.choices import chosen_once
from polysched.lower.cpu.nodes import map_statements
from polysched.lower.ir import Node
from polysched.model import expressions
from polysched.model.dtypes import BOOL, BY_NAME, FLOAT32, FLOAT64, INT32, INT64, DType
from polysched.model.expressions import Apply, Checked, Element, Expression, IndexValue, Unspecified
from polysched.model.statements import Assign, Body, Leave

BYTE = BY_NAME["u8"]

# C's `&&` and `||` are branches.
_ON_BYTES = {
    **dict.fromkeys(("add", "bitwise_or", "fmax", "logical_or", "maximum"), "bitwise_or"),
    **dict.fromkeys(("bitwise_and", "fmin", "logical_and", "minimum", "multiply"), "bitwise_and"),
}
_BEATS = {"maximum": "greater", "minimum": "less", "fmax": "greater", "fmin": "less"}
# The exponential of anything less rounds to zero.
_VANISHING = {FLOAT32: -104, FLOAT64: -746}
_EXPONENTIALS = "exp", "exp2", "expm1"
_BITS = {FLOAT32: INT32, FLOAT64: INT64}


def stored_as(dtype: DType) -> DType:
    """GCC has no vectors of `bool` in memory."""
    return BYTE if dtype == BOOL else dtype


def use_vector_forms(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return map_statements(nodes, _statement)


def _statement(body: Body) -> Body:
    if isinstance(body, Leave):
        return replace(body, test=expressions.rewrite(body.test, _form))
    assert isinstance(body, Assign)
    target = body.target.rebuilt(lambda child: expressions.rewrite(child, _form), lambda same: same)
    assert isinstance(target, Element)
    dtype = stored_as(target.dtype)
    value = expressions.rewrite(expressions.rewrite(_whenever(body.value), chosen_once), _form)
    return Assign(replace(target, dtype=dtype), converted(value, dtype))


def _whenever(value: Expression) -> Expression:
    """An element past its array's length may get any value, so it needs no test."""
    match value:
        case Apply(_, "where", (Apply(_, "less", (IndexValue(), Element())), Element() as then, Unspecified())):
            if not any(isinstance(node, Checked) for node in expressions.postorder([value])):
                return then
    return value


def _form(node: Expression) -> Expression:
    match node:
        case Element() if node.dtype == BOOL:
            return _is_set(replace(node, dtype=BYTE))
        case Apply(_, "where", (IndexValue(_, condition), then, otherwise)) if condition.is_constant:
            return expressions.where(condition, then, otherwise)
        case Apply(dtype, "where", (test, then, otherwise)) if dtype.kind in "iu" and _loads_after(*node.operands):
            # GCC would branch around the load, and data that decides a branch is seldom predictable.
            return _chosen_by_bits(test, then, otherwise)
        case Apply(dtype, "where", (test, then, otherwise)) if dtype in _BITS and _takes_exponential(then, otherwise):
            # GCC would branch around the call, and puts no loop with such a branch in vectors.
            sides = (Apply(_BITS[dtype], "view", (side,)) for side in (then, otherwise))
            return Apply(dtype, "view", (_chosen_by_bits(test, *sides),))
        case Apply(_, name, operands) if node.dtype == BOOL and name in _ON_BYTES:
            return _is_set(Apply(BYTE, _ON_BYTES[name], tuple(converted(converted(x, BOOL), BYTE) for x in operands)))
        case Apply(dtype, name, (a, b)) if name in _BEATS and dtype in (FLOAT32, FLOAT64):
            # The inner choice is one instruction, which gives `b` if either is NaN.
            is_missing = Apply(BOOL, "isnan", (b if name.startswith("f") else a,))
            return expressions.where(is_missing, a, expressions.where(Apply(BOOL, _BEATS[name], (a, b)), a, b))
        case Apply(dtype, "exp" | "rough_exp", (Apply(_, "subtract") as power,)) if dtype in _VANISHING:
            # glibc takes such lanes one by one, and a mask leaves a softmax many of them.
            zero = expressions.constant(0, dtype)
            vanishes = Apply(BOOL, "less", (power, expressions.constant(_VANISHING[dtype], dtype)))
            elsewhere = Apply(dtype, "exp", (expressions.where(vanishes, zero, power),))
            return _form(expressions.where(vanishes, zero, elsewhere))
    return node


def _chosen_by_bits(test: Expression, then: Expression, otherwise: Expression) -> Expression:
    dtype = then.dtype
    mask = Apply(dtype, "negative", (converted(converted(test, BOOL), dtype),))
    flipped = Apply(dtype, "bitwise_and", (Apply(dtype, "bitwise_xor", (then, otherwise)), mask))
    return Apply(dtype, "bitwise_xor", (otherwise, flipped))


def _takes_exponential(*sides: Expression) -> bool:
    nodes = expressions.postorder(sides)
    is_checked = any(isinstance(node, Checked) for node in nodes)
    return not is_checked and any(isinstance(node, Apply) and node.operation in _EXPONENTIALS for node in nodes)


def _loads_after(test: Expression, *sides: Expression) -> bool:
    """Whether data decides `test`, and a side loads something else. Checks have branches anyway."""
    if any(isinstance(node, Checked) for node in expressions.postorder(sides)):
        return False
    before = set(expressions.loads_of(test))
    return bool(before) and not all(before.issuperset(expressions.loads_of(side)) for side in sides)


def _is_set(byte: Expression) -> Expression:
    return Apply(BOOL, "not_equal", (byte, expressions.constant(0, BYTE)))
