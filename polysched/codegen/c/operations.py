"""The C form of each operation, with NumPy's values.

Every call is qualified, since a user's array may have any name. Those in namespace `ps` come from `prelude`.
"""

from collections.abc import Sequence
from dataclasses import replace

from polysched.codegen.c.constants import (
    aggregate,
    cast,
    converted,
    literal,
    memory_type,
    rounded,
    stored,
    truth,
    viewed,
)
from polysched.codegen.c.float_operations import Dialect, look_up, on_floats
from polysched.codegen.c.precedence import Code, Precedence, call, conditional, infix, prefixed
from polysched.model.arithmetic.wide import PARTS, WIDE_OPERATIONS
from polysched.model.dtypes import ACCUMULATORS, BOOL, FLOAT32, HALVES, INT64, DType, is_float
from polysched.model.expressions import Apply, Constant, Element, Expression, Scalar, constant


def spell(node: Apply, operands: Sequence[Code], dialect: Dialect) -> Code:
    """`node` applied to the code of its operands. They and the result have the `value_type` of their dtypes.

    No operand is written twice. One may go unevaluated, so any with an effect should be a variable by now.
    """
    name, dtype = node.operation, node.operands[0].dtype
    if name == "complex":
        return aggregate(node.dtype, *operands)
    if name in ("real", "imag"):
        return Code.atom(f"{operands[0].within(Precedence.ATOM)}.{name}")
    if name == "view":
        return viewed(dtype, node.dtype, operands[0])
    if node.dtype in ACCUMULATORS and name != "where":
        return call(f"{memory_type(node.dtype)}::{'of' if name == 'cast' else name}", *operands)
    if dtype in ACCUMULATORS:
        return call(f"{memory_type(dtype)}::value", *operands)
    if dialect.fastmath and (name in _DISCONTINUOUS or (name == "cast" and not is_float(node.dtype))):
        operands = [_as_in_numpy(*pair) for pair in zip(node.operands, operands, strict=True)]
    if name == "cast":
        return cast(dtype, node.dtype, operands[0])
    if name == "where":
        return choice(node.dtype, truth(dtype, operands[0]), *operands[1:], dialect=dialect)
    if name in PARTS:
        function, part = PARTS[name]
        return Code.atom(f"{call(f'ps::wide_{function}', *operands)}.{part}")
    if name in WIDE_OPERATIONS:
        return call(f"ps::{name}", *operands)
    if name in ("positive", "conjugate"):
        return operands[0]
    if name in _COMPARISONS:
        return _comparison(_COMPARISONS[name], node, *operands)
    if name.startswith("logical_"):
        return _on_bools(name, [truth(at.dtype, code) for at, code in zip(node.operands, operands, strict=True)])
    if is_float(dtype):
        return on_floats(node, operands, dialect)
    if name in ("isfinite", "isinf", "isnan"):
        return literal(constant(name == "isfinite", BOOL))
    if name in ("ceil", "floor", "trunc") or (name == "absolute" and dtype.kind != "i"):
        return operands[0]
    return _on_bools(name, operands) if dtype == BOOL else _on_integers(name, dtype, operands)


def choice(dtype: DType, test: Code, *sides: Code, dialect: Dialect) -> Code:
    """One of two values. A GPU picks between halves as they are."""
    code = conditional(test, *sides)
    if dialect.is_exact_cuda and dtype in HALVES and any(side.narrow for side in sides):
        return replace(code, narrow=(dtype, conditional(test, *(stored(dtype, side) for side in sides))))
    return code


_COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*"}
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
# With `fastmath`, these would turn the last bits of an unrounded half into a different answer.
_DISCONTINUOUS = frozenset({
    *_COMPARISONS, "ceil", "floor", "floor_divide", "fmod", "frexp_exponent", "frexp_mantissa", "heaviside", "isfinite",
    "isinf", "logical_and", "logical_not", "logical_or", "logical_xor", "modf_fraction", "nextafter", "remainder",
    "rint", "sign", "spacing", "trunc",
})  # fmt: skip

_BOOL_OPERATORS = {
    **dict.fromkeys(("add", "bitwise_or", "fmax", "logical_or", "maximum"), "||"),
    **dict.fromkeys(("bitwise_and", "fmin", "logical_and", "minimum", "multiply"), "&&"),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), "!="),
}
_INTEGER_HELPERS = {
    **{name: name for name in (
        *_ARITHMETIC, "absolute", "bitwise_count", "gcd", "lcm", "left_shift", "negative", "right_shift", "sign",
    )},
    "floor_divide": "quotient", "remainder": "modulo", "fmod": "truncated_modulo", "power": "integer_power",
    "maximum": "larger", "fmax": "larger", "minimum": "smaller", "fmin": "smaller",
}  # fmt: skip


def _on_bools(name: str, operands: Sequence[Code]) -> Code:
    if name in ("invert", "logical_not"):
        return prefixed("!", operands[0])
    return infix(look_up(_BOOL_OPERATORS, name, BOOL), *operands)


def _on_integers(name: str, dtype: DType, operands: Sequence[Code]) -> Code:
    if name in _BITWISE or name == "invert":
        code = prefixed("~", *operands) if name == "invert" else infix(_BITWISE[name], *operands)
        return converted(dtype, code) if dtype.itemsize < 4 else code
    if name in _ARITHMETIC and dtype.kind == "u" and dtype.itemsize >= 4:  # Only these wrap by themselves.
        return infix(_ARITHMETIC[name], *operands)
    if name == "square":
        return call("ps::integer_power", *operands, literal(constant(2, dtype)))
    if name == "reciprocal":
        return cast(FLOAT32, dtype, infix("/", Code.atom("1.0f"), converted(FLOAT32, *operands)))
    return call(f"ps::{look_up(_INTEGER_HELPERS, name, dtype)}", *operands)


def _comparison(symbol: str, node: Apply, left: Code, right: Code) -> Code:
    first, second = (operand.dtype for operand in node.operands)
    if {first.kind, second.kind} != {"i", "u"}:
        return infix(symbol, left, right)
    if first == INT64:
        return infix(symbol, call("ps::compare", left, right), Code.atom("0"))
    return infix(symbol, Code.atom("0"), call("ps::compare", right, left))


def _as_in_numpy(node: Expression, code: Code) -> Code:
    """`code` rounded to the dtype of `node`, unless it is known to be."""
    exact = isinstance(node, Constant | Element | Scalar) or (isinstance(node, Apply) and node.operation == "cast")
    return code if exact else rounded(node.dtype, code)
