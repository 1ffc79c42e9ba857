"""The value of an operation on NumPy scalars."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polysched.errors import InternalError, data_error
from polysched.model.arithmetic.wide import WIDE_OPERATIONS, evaluate_wide
from polysched.model.dtypes import HALVES, DType
from polysched.model.expressions import Apply, Checked, Constant, Expression, IndexValue, Scalar, postorder

_NOT_UFUNCS: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "where": lambda condition, x, y: x if condition else y,
    "erf": math.erf,
    "erfc": math.erfc,
    "rough_exp": np.exp,
    "modf_fraction": lambda x: np.modf(x)[0],
    "frexp_mantissa": lambda x: np.frexp(x)[0],
    "frexp_exponent": lambda x: np.frexp(x)[1],
    "complex": complex,
    "real": np.real,
    "imag": np.imag,
    "scalar_multiply": operator.mul,
    "fma": lambda a, b, c: a * b + c,  # Only predictions have one before lowering, and their last bit does not matter.
}


def as_dtype(value: Any, dtype: DType) -> Any:
    """As `astype`, but with no warning that an imaginary part is dropped."""
    if type(value) is dtype.type:
        return value
    return np.asarray(value if dtype.kind in "cb" else np.real(value)).astype(dtype)[()]


def applied(operation: str, dtype: DType, operands: Sequence[Any]) -> Any:
    if operation == "view":
        return np.asarray(operands[0]).view(dtype)[()]
    if operation in _NOT_UFUNCS:
        return as_dtype(_NOT_UFUNCS[operation](*operands), dtype)
    if operation in WIDE_OPERATIONS:
        return as_dtype(evaluate_wide(operation, [int(word) for word in operands]), dtype)
    result = getattr(np, operation)(*operands)
    # ml_dtypes lacks some bfloat16 loops, and NumPy then answers in float32.
    if result.dtype != dtype and dtype not in HALVES:
        raise InternalError(f"{operation} is {result.dtype}, not {dtype}")
    return as_dtype(result, dtype)


def value_of(
    node: Expression, known: Mapping[Expression, Any], scalars: Mapping[str, Any], variables: Mapping[str, int]
) -> Any:
    """The value of a node that is no load, from the `known` values of its children."""
    match node:
        case Apply():
            return applied(node.operation, node.dtype, [known[operand] for operand in node.operands])
        case Constant():
            return node.value
        case Scalar():
            return as_dtype(scalars[node.name], node.dtype)
        case IndexValue():
            return as_dtype(node.value.evaluate(variables), node.dtype)
        case Checked():
            if not known[node.valid]:
                raise data_error(node.message)
            return known[node.value]
    raise InternalError(f"a {type(node).__name__} has no value outside a kernel")


def run_checks(checks: Sequence[Expression], scalars: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
    """Raises `DataError` for the first of a program's checks that these arguments fail."""
    known: dict[Expression, Any] = {}
    with np.errstate(all="ignore"):
        for node in postorder(checks):
            known[node] = value_of(node, known, scalars, sizes)
