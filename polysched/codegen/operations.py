"""The C form of each dtype, constant and operation, with NumPy's values.

Every call is qualified, since a user's array may have any name. Those in namespace `ps` come from `prelude`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from polysched.errors import InternalError
from polysched.model.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    NAMES,
    DType,
    is_float,
)
from polysched.model.expressions import Apply, Constant, Element, Expression, Scalar, constant

_TYPES = {
    "bool": "bool",
    "i8": "signed char", "i16": "short", "i32": "int", "i64": "long long",
    "u8": "unsigned char", "u16": "unsigned short", "u32": "unsigned", "u64": "unsigned long long",
    "f16": "ps::Half", "bf16": "ps::BFloat16", "f32": "float", "f64": "double",
}  # fmt: skip
_SUFFIXES = {"i32": "", "u32": "u", "i64": "LL", "u64": "ULL"}
_HALF_NAMES = {FLOAT16: "half", BFLOAT16: "bfloat16"}


class Precedence(IntEnum):
    """How tightly an expression binds, as in C. Operators that readers confuse share a level and do not associate."""

    CONDITIONAL = 0
    LOGICAL = 1
    BITWISE = 2
    COMPARISON = 3
    SUM = 4
    PRODUCT = 5
    UNARY = 6
    ATOM = 7


@dataclass(frozen=True)
class Code:
    """A C expression. If it only widens a half, `narrow` holds that half, so that a store need not convert it back."""

    text: str
    precedence: int
    narrow: tuple[DType, Code] | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def atom(text: str) -> Code:
        """A name, a call, a subscript, or anything in parentheses."""
        return Code(text, Precedence.ATOM)

    def within(self, precedence: int) -> str:
        """The text, in parentheses unless it binds at least this tightly."""
        return self.text if self.precedence >= precedence else f"({self.text})"

    def __str__(self) -> str:
        return self.text


def memory_type(dtype: DType) -> str:
    """The C type of an array's element."""
    return _TYPES[NAMES[dtype]]


def value_type(dtype: DType) -> str:
    """The C type in which values of `dtype` are computed."""
    return "float" if dtype in HALVES else memory_type(dtype)


def loaded(dtype: DType, code: Code) -> Code:
    """From `memory_type` to `value_type`."""
    if dtype not in HALVES:
        return code
    return Code(f"ps::from_{_HALF_NAMES[dtype]}({code})", Precedence.ATOM, (dtype, code))


def stored(dtype: DType, code: Code) -> Code:
    """From `value_type` to `memory_type`, rounding to nearest."""
    if dtype not in HALVES:
        return code
    if code.narrow is not None and code.narrow[0] == dtype:
        return code.narrow[1]
    return _call(f"ps::to_{_HALF_NAMES[dtype]}", code)


def literal(constant: Constant) -> Code:
    """Exactly the constant's value, in its `value_type`."""
    dtype, value = constant.dtype, constant.value
    if dtype == BOOL:
        return Code.atom("true" if value else "false")
    if is_float(dtype):
        return _float_literal(np.float32(value) if dtype in HALVES else value)
    if dtype.itemsize < 4:
        return _converted(dtype, _number(str(value)))
    suffix = _SUFFIXES[NAMES[dtype]]
    if dtype.kind == "i" and value == np.iinfo(dtype).min:  # Its magnitude does not fit the type.
        return Code(f"{value + 1}{suffix} - 1", Precedence.SUM)
    return _number(f"{value}{suffix}")


def _float_literal(value: np.floating) -> Code:
    kind, single = value_type(value.dtype), value.dtype == FLOAT32
    if np.isnan(value):
        return Code.atom(f"ps::bit_cast<{kind}>({value.view(f'u{value.itemsize}'):#x}{'u' if single else 'ULL'})")
    if np.isinf(value):
        return _number(f"{'-' * bool(value < 0)}ps::infinity<{kind}>()")
    plain = value == 0 or 1e-4 <= abs(value) < 1e9
    digits = np.format_float_positional(value, trim="0") if plain else np.format_float_scientific(value, trim="-")
    return _number(digits + "f" * single)


def spell(node: Apply, operands: Sequence[Code]) -> Code:
    """`node` applied to the code of its operands. They and the result have the `value_type` of their dtypes.

    No operand is written twice. One may go unevaluated, so any with an effect should be a variable by now.
    """
    name, dtype = node.operation, node.operands[0].dtype
    if name in _DISCONTINUOUS or (name == "cast" and not is_float(node.dtype)):
        operands = [_as_in_numpy(*pair) for pair in zip(node.operands, operands, strict=True)]
    if name == "cast":
        return cast(dtype, node.dtype, operands[0])
    if name == "where":
        parts = (part.within(Precedence.LOGICAL) for part in (_truth(dtype, operands[0]), *operands[1:]))
        return Code("{} ? {} : {}".format(*parts), Precedence.CONDITIONAL)
    if name in ("positive", "conjugate"):
        return operands[0]
    if name in _COMPARISONS:
        return _comparison(_COMPARISONS[name], node, *operands)
    if name.startswith("logical_"):
        return _on_bools(name, [_truth(at.dtype, code) for at, code in zip(node.operands, operands, strict=True)])
    if is_float(dtype):
        return _on_floats(node, operands)
    if name in ("isfinite", "isinf", "isnan"):
        return literal(constant(name == "isfinite", BOOL))
    if name in ("ceil", "floor", "trunc") or (name == "absolute" and dtype.kind != "i"):
        return operands[0]
    return _on_bools(name, operands) if dtype == BOOL else _on_integers(name, dtype, operands)


def cast(source: DType, target: DType, code: Code) -> Code:
    """`astype`, from one `value_type` to another. It rounds once."""
    if target == BOOL:
        return _truth(source, code)
    if is_float(source) and not is_float(target):
        return _call(f"ps::to_integer<{value_type(target)}>", code)
    if target not in HALVES or source.itemsize == 1:
        return code if value_type(source) == value_type(target) else _converted(target, code)
    # The way to a half leads through float, which must not round first. Integers that it would round overflow float16.
    if source == FLOAT64 or (target == BFLOAT16 and not is_float(source) and source.itemsize >= 4):
        wide = source != FLOAT64 and source.itemsize == 8
        code = _call("ps::round_to_odd", _call("ps::integer_to_odd", code) if wide else code)
    return loaded(target, stored(target, code))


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
_PRECEDENCE = {
    **dict.fromkeys(("&&", "||"), Precedence.LOGICAL),
    **dict.fromkeys(_BITWISE.values(), Precedence.BITWISE),
    **dict.fromkeys(_COMPARISONS.values(), Precedence.COMPARISON),
    **dict.fromkeys("+-", Precedence.SUM),
    **dict.fromkeys("*/", Precedence.PRODUCT),
}

# These would turn the last bits of an unrounded half into a different answer.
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
_FLOAT_HELPERS = {
    **{name: name for name in (
        "floor_divide", "frexp_exponent", "frexp_mantissa", "heaviside", "hypot", "logaddexp", "logaddexp2",
        "maximum", "minimum", "modf_fraction", "remainder", "sign", "spacing",
    )},
    "isfinite": "is_finite", "isinf": "is_inf", "isnan": "is_nan", "signbit": "sign_bit",
}  # fmt: skip
_C_FUNCTIONS = {
    **{name: name for name in (
        "cbrt", "ceil", "copysign", "cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1", "fabs", "floor", "fmax",
        "fmin", "fmod", "ldexp", "log", "log10", "log1p", "log2", "nextafter", "rint", "sin", "sinh", "sqrt", "tan",
        "tanh", "trunc",
    )},
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    "absolute": "fabs", "power": "pow", "float_power": "pow",
}  # fmt: skip

# Repeated products for these exponents are within the error of CUDA's `powf`, 4 units in the last place.
_SMALL_POWERS = range(-4, 9)


def _on_bools(name: str, operands: Sequence[Code]) -> Code:
    if name in ("invert", "logical_not"):
        return _prefixed("!", operands[0])
    return _infix(_look_up(_BOOL_OPERATORS, name, BOOL), *operands)


def _on_integers(name: str, dtype: DType, operands: Sequence[Code]) -> Code:
    if name in _BITWISE or name == "invert":
        code = _prefixed("~", *operands) if name == "invert" else _infix(_BITWISE[name], *operands)
        return _converted(dtype, code) if dtype.itemsize < 4 else code
    if name in _ARITHMETIC and dtype.kind == "u" and dtype.itemsize >= 4:  # Only these wrap by themselves.
        return _infix(_ARITHMETIC[name], *operands)
    if name == "square":
        return _call("ps::integer_power", *operands, literal(constant(2, dtype)))
    if name == "reciprocal":
        return cast(FLOAT32, dtype, _infix("/", Code.atom("1.0f"), _converted(FLOAT32, *operands)))
    return _call(f"ps::{_look_up(_INTEGER_HELPERS, name, dtype)}", *operands)


def _on_floats(node: Apply, operands: Sequence[Code]) -> Code:
    name, dtype = node.operation, node.operands[0].dtype
    computed = FLOAT32 if dtype in HALVES else dtype
    suffix = "f" if computed == FLOAT32 else ""
    match name, node.operands[-1]:
        case "add" | "subtract" | "multiply" | "divide", _:
            return _infix(_ARITHMETIC.get(name, "/"), *operands)
        case "negative", _:
            return _prefixed("-", *operands)
        case "reciprocal", _:
            return _infix("/", literal(constant(1, computed)), *operands)
        case "deg2rad" | "radians" | "rad2deg" | "degrees", _:
            return _infix("*", operands[0], literal(constant(getattr(np, name)(computed.type(1)), computed)))
        case "square", _:
            return _call("ps::power<2>", *operands)
        case "power" | "float_power", Constant(value=exponent) if float(exponent) in _SMALL_POWERS:
            return _call(f"ps::power<{int(exponent)}>", operands[0])
        case "power" | "float_power", Constant(value=exponent) if float(exponent) == -0.5:
            return _call("ps::inverse_root", operands[0])
        case "power", Constant(value=exponent) if float(exponent) == 0.5:  # As in NumPy: (-inf) ** 0.5 is NaN.
            return _call(f"::sqrt{suffix}", operands[0])
        case "exp" | "exp2" | "tanh", _ if dtype in HALVES:
            return _call(f"ps::quick_{name}", *operands)
        case "nextafter" | "spacing", _ if dtype in HALVES:
            return _call(f"ps::{name}_{_HALF_NAMES[dtype]}", *operands)
        case "ldexp", exponents if exponents.dtype != INT32:
            operands = [operands[0], _call("ps::clamp_exponent", operands[1])]
    if name in _FLOAT_HELPERS:
        return _call(f"ps::{_FLOAT_HELPERS[name]}", *operands)
    return _call(f"::{_look_up(_C_FUNCTIONS, name, dtype)}{suffix}", *operands)


def _comparison(symbol: str, node: Apply, left: Code, right: Code) -> Code:
    first, second = (operand.dtype for operand in node.operands)
    if {first.kind, second.kind} != {"i", "u"}:
        return _infix(symbol, left, right)
    if first == INT64:
        return _infix(symbol, _call("ps::compare", left, right), Code.atom("0"))
    return _infix(symbol, Code.atom("0"), _call("ps::compare", right, left))


def _as_in_numpy(node: Expression, code: Code) -> Code:
    """`code` rounded to the dtype of `node`, unless it is known to be."""
    exact = isinstance(node, Constant | Element | Scalar) or (isinstance(node, Apply) and node.operation == "cast")
    return code if exact else loaded(node.dtype, stored(node.dtype, code))


def _look_up(table: dict[str, str], name: str, dtype: DType) -> str:
    if name not in table:
        raise InternalError(f"NumPy has no {name} on {dtype}, so it has no C form")
    return table[name]


def _truth(dtype: DType, code: Code) -> Code:
    return code if dtype == BOOL else _infix("!=", code, Code.atom("0"))


def _number(text: str) -> Code:
    return Code(text, Precedence.UNARY if text.startswith("-") else Precedence.ATOM)


def _call(function: str, *arguments: Code) -> Code:
    return Code.atom(f"{function}({', '.join(map(str, arguments))})")


def _converted(dtype: DType, code: Code) -> Code:
    return _prefixed(f"({value_type(dtype)})", code)


def _prefixed(prefix: str, code: Code) -> Code:
    doubled = prefix == "-" and code.text.startswith("-")
    return Code(prefix + code.within(Precedence.ATOM if doubled else Precedence.UNARY), Precedence.UNARY)


def _infix(symbol: str, left: Code, right: Code) -> Code:
    """The right operand keeps its parentheses even under `+` and `*`, since rounding depends on the order."""
    level = _PRECEDENCE[symbol]
    if level >= Precedence.SUM:
        return Code(f"{left.within(level)} {symbol} {right.within(level + 1)}", level)
    tighter = Precedence.UNARY if level == Precedence.BITWISE else level + 1
    return Code(f"{left.within(tighter)} {symbol} {right.within(tighter)}", level)
