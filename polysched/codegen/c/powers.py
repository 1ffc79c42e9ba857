"""Powers with a constant exponent, without `pow`, which takes some 80 instructions.

    x ** -6         ps::power<-6>(x)                    products and a quotient
    x ** -1.5       ps::signed_root_power<-3>(x)        the cube of 1 / sqrt(x)
    (x * x) ** 1.5  ps::root_power<3>(x * x)            the same kind, with no test for a negative base

Each operation adds at most half an ε to the error, and a product multiplies that of its factors. The ranges of
exponents end before the total passes the 8 ε that `docs/numerics.md` allows.
"""

import numpy as np

from polysched.codegen.c.precedence import Code, call
from polysched.model.dtypes import FLOAT32
from polysched.model.expressions import Apply, Constant, Expression, factors_of, postorder

_WHOLE = range(-14, 15)
# Twice the exponent, which is odd.
_HALVES = range(-15, 16, 2)


def constant_power(base: Expression, code: Code, exponent: float, fastmath: bool) -> Code | None:
    """The power of `base`, whose code is given. None for an exponent that needs `pow`."""
    if exponent in _WHOLE:
        return call(f"ps::power<{int(exponent)}>", code)
    if 2 * exponent in _HALVES:
        helper = "root_power" if _is_unsigned(base) else "signed_root_power"
        return call(f"ps::{helper}<{int(2 * exponent)}{', true' * fastmath}>", code)
    return None


def shortened(node: Expression) -> Expression:
    """The same bits in fewer of a GPU's instructions: `1 / sqrt(x)` as one operation, and `x * x` for `0 + x * x`."""
    match node:
        case Apply(dtype, "divide", (Constant(value=one), Apply(_, "sqrt", operands))) if dtype == FLOAT32 and one == 1:
            return Apply(dtype, "inverse_root", operands)
        case Apply(_, "add", (Constant(value=zero), term)) if zero == 0 and _is_unsigned(term):
            return term
    return node


def inverse_root(base: Expression, code: Code) -> Code:
    """A square to which a constant is added, as a softened distance is, needs no care for tiny values."""
    match base:
        case Apply(_, "add", (other, Constant(value=least)) | (Constant(value=least), other)):
            if least >= 2.0**-100 and _is_unsigned(other):
                return call("ps::inverse_root<false>", code)
    return call("ps::inverse_root", code)


def _is_unsigned(value: Expression) -> bool:
    """Whether a float is never negative, nor -0, as a sum of squares is. It may be NaN."""
    unsigned = set[Expression]()
    for node in postorder([value]):
        if node.dtype.kind == "f" and _gives_unsigned(node, unsigned):
            unsigned.add(node)
    return value in unsigned


def _gives_unsigned(node: Expression, unsigned: set[Expression]) -> bool:
    if not isinstance(node, Apply):
        return isinstance(node, Constant) and not np.signbit(node.value)
    name, operands = node.operation, node.operands
    if name in ("absolute", "fabs", "exp", "hypot"):
        return True
    if name == "where":
        return unsigned.issuperset(operands[1:])
    if name == "fma":
        return (operands[0] is operands[1] or unsigned.issuperset(operands[:2])) and operands[2] in unsigned
    if (factors := operands if name == "times" else factors_of(node)) and factors[0] is factors[1]:
        return True
    return name in ("add", "multiply", "times", "divide", "sqrt", "cast") and unsigned.issuperset(operands)
