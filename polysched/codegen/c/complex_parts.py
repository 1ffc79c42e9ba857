"""Take the complex numbers of a statement apart, so that only real operations are left to print.

    y[i] = -x[i] + c    ->    y[i] = complex(-real(x[i]) + c.real, -imag(x[i]) + c.imag)

What stays complex is an element that is loaded, a `view` of bits, and the value that is stored.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polysched.analysis.folds import converted
from polysched.model.arithmetic import complexes
from polysched.model.arithmetic.complex_functions import FUNCTIONS
from polysched.model.arithmetic.complexes import Complex, Real, is_zero, parts, pick
from polysched.model.dtypes import BOOL, PARTS, DType, is_complex, part_type
from polysched.model.expressions import COMPARISONS, Apply, Checked, Constant, Expression, Scalar, Shuffle, constant
from polysched.model.statements import Body, rewritten

_FORMULAS: dict[str, Any] = {
    **FUNCTIONS,
    **{name: partial(complexes.ordered, getattr(np, name)) for name in COMPARISONS},
    "absolute": complexes.absolute,
    "add": lambda a, b: Complex(a.real + b.real, a.imag + b.imag),
    "conjugate": lambda z: Complex(z.real, -z.imag),
    "divide": complexes.divide,
    "equal": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "fma": complexes.multiply_add,
    "fmax": partial(complexes.extreme, np.greater_equal, False),
    "fmin": partial(complexes.extreme, np.less_equal, False),
    "imag": lambda z: z.imag,
    "isfinite": lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
    "isinf": complexes.is_inf,
    "isnan": complexes.is_nan,
    "logical_and": lambda a, b: ~is_zero(a) & ~is_zero(b),
    "logical_not": is_zero,
    "logical_or": lambda a, b: ~is_zero(a) | ~is_zero(b),
    "logical_xor": lambda a, b: is_zero(a) ^ is_zero(b),
    "maximum": partial(complexes.extreme, np.greater_equal, True),
    "minimum": partial(complexes.extreme, np.less_equal, True),
    "multiply": complexes.multiply,
    "negative": lambda z: Complex(-z.real, -z.imag),
    "not_equal": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "positive": lambda z: z,
    "real": lambda z: z.real,
    "reciprocal": complexes.reciprocal,
    "rint": lambda z: Complex(*map(np.rint, z)),
    "scalar_multiply": complexes.scalar_multiply,
    "sign": complexes.sign,
    "square": lambda z: complexes.multiply(z, z),
    "subtract": lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
    "where": pick,
}


def in_parts(body: Body) -> Body:
    return rewritten(body, _in_parts)


def _in_parts(node: Expression) -> Expression:
    """The operands of `node` are in parts already."""
    if not any(is_complex(each.dtype) for each in (node, *node.children)):
        return node
    dtype = part_type(node.dtype)
    match node:
        case Scalar():
            return Apply(node.dtype, "complex", tuple(Scalar(dtype, f"{node.name}.{name}") for name in PARTS))
        case Checked() | Shuffle():
            halves = (replace(node, dtype=dtype, value=each.node) for each in parts(node.value))
            return Apply(node.dtype, "complex", tuple(halves))
        case Apply(_, "cast", (value,)):
            return _cast(value, node.dtype)
        case Apply(_, name, operands) if name not in ("complex", "view"):
            found = _FORMULAS[name](*(parts(x) if is_complex(x.dtype) else Real(x) for x in operands))
            if isinstance(found, Real):
                return found.node
            return Apply(node.dtype, "complex", (found.real.node, found.imag.node))
    return node


def _cast(value: Expression, dtype: DType) -> Expression:
    """A cast to a real dtype drops the imaginary part."""
    real, imag = (each.node for each in parts(value)) if is_complex(value.dtype) else (value, None)
    if dtype == BOOL:
        return Apply(BOOL, "logical_not", (is_zero(parts(value)).node,))
    if not is_complex(dtype):
        return converted(real, dtype)
    part = part_type(dtype)
    zero: Constant = constant(0, part)
    return Apply(dtype, "complex", (converted(real, part), zero if imag is None else converted(imag, part)))
