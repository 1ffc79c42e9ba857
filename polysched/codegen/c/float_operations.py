"""The C form of each operation on floats. Each rounds to its dtype, as in NumPy.

A half is computed in float32 and then rounded. For `+ - * /` and `sqrt` that is the correctly rounded result, so a
GPU's own instructions on halves give the same bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from polysched.codegen.c.constants import HALF_NAMES, literal, loaded, rounded, stored
from polysched.codegen.c.powers import constant_power, inverse_root
from polysched.codegen.c.precedence import Code, call, infix, prefixed
from polysched.errors import InternalError
from polysched.model.dtypes import FLOAT16, FLOAT32, HALVES, INT32, DType
from polysched.model.expressions import Apply, Constant, Expression, constant


@dataclass(frozen=True)
class Dialect:
    """CUDA or the host's C++. With `fastmath`, halves stay in float32, and some functions of them are approximate."""

    is_cuda: bool = True
    fastmath: bool = False

    @property
    def is_exact_cuda(self) -> bool:
        return self.is_cuda and not self.fastmath


_ARITHMETIC = {"add": "+", "subtract": "-", "divide": "/"}
_FLOAT_HELPERS = {
    **{name: name for name in (
        "floor_divide", "frexp_exponent", "frexp_mantissa", "heaviside", "hypot", "logaddexp", "logaddexp2",
        "maximum", "minimum", "modf_fraction", "remainder", "sign", "spacing",
    )},
    "isfinite": "is_finite", "isinf": "is_inf", "isnan": "is_nan", "signbit": "sign_bit",
    "cbrt": "whole_cbrt", "log10": "whole_log10",
}  # fmt: skip
C_FUNCTIONS = {
    **{name: name for name in (
        "ceil", "copysign", "cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1", "fabs", "floor", "fmax",
        "fmin", "fmod", "ldexp", "log", "log1p", "log2", "nextafter", "rint", "sin", "sinh", "sqrt", "tan",
        "tanh", "trunc",
    )},
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    "absolute": "fabs", "power": "pow", "float_power": "pow",
}  # fmt: skip

# The C functions whose last bit depends on who computes them.
INEXACT_FUNCTIONS = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf", "erfc", "exp", "exp2",
    "expm1", "hypot", "log", "log10", "log1p", "log2", "pow", "sin", "sinh", "tan", "tanh",
)  # fmt: skip

# Given halves, these give a half with no rounding.
_EXACT = frozenset({
    "absolute", "ceil", "copysign", "fabs", "floor", "fmax", "fmin", "fmod", "frexp_mantissa", "heaviside", "maximum",
    "minimum", "modf_fraction", "negative", "nextafter", "rint", "sign", "trunc",
})  # fmt: skip


def on_floats(node: Apply, operands: Sequence[Code], dialect: Dialect) -> Code:
    name, dtype = node.operation, node.dtype
    if dialect.is_cuda and name == "divide" and dtype in HALVES and (inverse := _exact_inverse(node.operands[1])):
        quotient = _product(operands[0], literal(inverse), dialect)
        return quotient if dialect.fastmath else rounded(dtype, quotient)
    if dtype not in HALVES or dialect.fastmath or name in _EXACT:
        return _unrounded(node, operands, dialect)
    if dialect.is_cuda and (name in ("add", "subtract", "multiply") or (name, dtype) == ("divide", FLOAT16)):
        return loaded(dtype, call(f"ps::half_{name}", *(stored(dtype, operand) for operand in operands)))
    return rounded(dtype, _unrounded(node, operands, dialect))


def _unrounded(node: Apply, operands: Sequence[Code], dialect: Dialect) -> Code:
    """The operation in its operands' `value_type`."""
    name, dtype = node.operation, node.operands[0].dtype
    computed = FLOAT32 if dtype in HALVES else dtype
    suffix = "f" if computed == FLOAT32 else ""
    match name, node.operands[-1]:
        case "multiply", _:
            return _product(operands[0], operands[1], dialect)
        case "add" | "subtract" | "divide", _:
            return infix(_ARITHMETIC[name], *operands)
        case "fma" | "times", _:
            return call(f"ps::{name}", *operands)
        case "inverse_root", base:
            return inverse_root(base, operands[0])
        case "negative", _:
            return prefixed("-", *operands)
        case "reciprocal", _:
            return infix("/", literal(constant(1, computed)), *operands)
        case "deg2rad" | "radians" | "rad2deg" | "degrees", _:
            return _product(operands[0], literal(constant(getattr(np, name)(computed.type(1)), computed)), dialect)
        case "square", _:
            return call("ps::power<2>", *operands)
        case "power", Constant(value=exponent) if float(exponent) == 0.5:  # As in NumPy: (-inf) ** 0.5 is NaN.
            return call(f"::sqrt{suffix}", operands[0])
        case "power" | "float_power", Constant(value=exponent):
            if power := constant_power(node.operands[0], operands[0], float(exponent), dialect.fastmath):
                return power
        case "exp" | "exp2" | "tanh", _ if dtype in HALVES and dialect.fastmath:
            return call(f"ps::quick_{name}", *operands)
        case "rough_exp", _:
            return call("ps::rough_exp" if dialect.is_cuda else "::expf", *operands)
        case "nextafter" | "spacing", _ if dtype in HALVES:
            return call(f"ps::{name}_{HALF_NAMES[dtype]}", *operands)
        case "ldexp", exponents if exponents.dtype != INT32:
            operands = [operands[0], call("ps::clamp_exponent", operands[1])]
    if name in _FLOAT_HELPERS:
        return call(f"ps::{_FLOAT_HELPERS[name]}", *operands)
    return call(f"::{look_up(C_FUNCTIONS, name, dtype)}{suffix}", *operands)


@lru_cache(maxsize=64)
def _exact_inverse(divisor: Expression) -> Constant | None:
    """For a constant half, a float32 whose product with every half rounds as their quotient does. All are tried."""
    if not isinstance(divisor, Constant):
        return None
    with np.errstate(all="ignore"):
        halves, by = np.arange(1 << 15, dtype=np.uint16).view(divisor.dtype).astype(FLOAT32), np.float32(divisor.value)
        quotients, nearest = (halves / by).astype(divisor.dtype), 1 / by
        for inverse in nearest, np.nextafter(nearest, 0), np.nextafter(nearest, 2 * nearest):
            if np.array_equal((halves * inverse).astype(divisor.dtype), quotients, equal_nan=True):
                return constant(inverse, FLOAT32)
    return None


def _product(left: Code, right: Code, dialect: Dialect) -> Code:
    """Users compile exported CUDA with options of their own, and by default it fuses a plain `*` with an addition."""
    if dialect.is_exact_cuda:
        return call("ps::times", left, right)
    return infix("*", left, right)


def look_up(table: dict[str, str], name: str, dtype: DType) -> str:
    if name not in table:
        raise InternalError(f"NumPy has no {name} on {dtype}, so it has no C form")
    return table[name]
