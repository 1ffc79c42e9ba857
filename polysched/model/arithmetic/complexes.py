"""Complex arithmetic in terms of real operations, as NumPy computes it.

A statement keeps its complex operations until it is printed. Then each becomes a formula for its two parts:

    y[i] = a[i] * b[i]    ->    y[i] = complex(fma(a.real, b.real, -(a.imag * b.imag)),
                                               fma(a.real, b.imag, a.imag * b.real))

So every target runs the same real operations, and C++ needs only a struct. NumPy's `multiply` fuses as above. The `*`
of its scalars, like Python's, rounds all four products: that is the operation "scalar_multiply".
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from polysched.model.dtypes import BOOL, part_type
from polysched.model.expressions import COMPARISONS, Apply, Constant, Expression, constant, where

_TESTS = frozenset({*COMPARISONS, "isfinite", "isinf", "isnan", "signbit"})


class Real(NDArrayOperatorsMixin):
    """A real or bool expression, on which operators and ufuncs build larger ones. A number takes its dtype."""

    def __init__(self, node: Expression) -> None:
        self.node = node

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Real:
        dtype = BOOL if ufunc.__name__ in _TESTS else self.node.dtype
        return Real(Apply(dtype, ufunc.__name__, tuple(self.like(each).node for each in inputs)))

    def like(self, value: Any) -> Real:
        return value if isinstance(value, Real) else Real(constant(value, self.node.dtype))

    @property
    def limits(self) -> np.finfo[Any]:
        return np.finfo(self.node.dtype)


class Complex(NamedTuple):
    """Both parts are `Real`, which NumPy's stubs cannot express."""

    real: Any
    imag: Any

    def like(self, real: float, imag: float = 0.0) -> Complex:
        return Complex(self.real.like(real), self.real.like(imag))


def part(name: str, value: Expression) -> Expression:
    """The "real" or the "imag" part of a complex expression."""
    dtype = part_type(value.dtype)
    if isinstance(value, Constant):
        return Constant(dtype, value.bits[: dtype.itemsize] if name == "real" else value.bits[dtype.itemsize :])
    if isinstance(value, Apply) and value.operation == "complex":
        return value.operands[name == "imag"]
    return Apply(dtype, name, (value,))


def parts(value: Expression) -> Complex:
    return Complex(Real(part("real", value)), Real(part("imag", value)))


def pick(condition: Real, then: Any, otherwise: Any) -> Any:
    """`np.where` of two complex numbers, or of two real ones of which one may be Python's."""
    if isinstance(then, Complex):
        return Complex(*(pick(condition, *sides) for sides in zip(then, otherwise, strict=True)))
    typed = then if isinstance(then, Real) else otherwise
    return Real(where(condition.node, typed.like(then).node, typed.like(otherwise).node))


def fma(a: Real, b: Real, c: Any) -> Any:
    return Real(Apply(a.node.dtype, "fma", (a.node, b.node, a.like(c).node)))


def is_nan(z: Complex) -> Any:
    return np.isnan(z.real) | np.isnan(z.imag)


def is_inf(z: Complex) -> Any:
    return np.isinf(z.real) | np.isinf(z.imag)


def is_zero(z: Complex) -> Any:
    return (z.real == 0) & (z.imag == 0)


def multiply(a: Complex, b: Complex) -> Complex:
    return Complex(fma(a.real, b.real, -(a.imag * b.imag)), fma(a.real, b.imag, a.imag * b.real))


def scalar_multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def multiply_add(a: Complex, b: Complex, total: Complex) -> Complex:
    """A term of a sum, in four instructions."""
    real = fma(a.real, b.real, fma(-a.imag, b.imag, total.real))
    return Complex(real, fma(a.real, b.imag, fma(a.imag, b.real, total.imag)))


def _by_larger_part(z: Complex) -> tuple[Any, Any, Any]:
    """Smith's method: whether the real part is the larger, the smaller over the larger, and |z|^2 over the larger."""
    is_wide = abs(z.real) >= abs(z.imag)
    larger, smaller = pick(is_wide, z, Complex(z.imag, z.real))
    ratio = smaller / larger
    return is_wide, ratio, larger + smaller * ratio


def _smith_quotient(a: Complex, b: Complex) -> tuple[Complex, Any]:
    """`a / b` as a complex numerator and a real denominator, neither of which squares anything."""
    is_wide, ratio, denominator = _by_larger_part(b)
    wide = Complex(a.real + a.imag * ratio, a.imag - a.real * ratio)
    tall = Complex(a.real * ratio + a.imag, a.imag * ratio - a.real)
    return pick(is_wide, wide, tall), denominator


def divide(a: Complex, b: Complex) -> Any:
    numerator, denominator = _smith_quotient(a, b)
    scale = 1 / denominator
    return pick(is_zero(b), scaled(a, np.inf), scaled(numerator, scale))


def python_divide(a: Complex, b: Complex) -> Complex:
    """Python takes no reciprocal, so its last bits differ from NumPy's. It raises for a zero."""
    numerator, denominator = _smith_quotient(a, b)
    return Complex(numerator.real / denominator, numerator.imag / denominator)


def reciprocal(z: Complex) -> Complex:
    is_wide, ratio, denominator = _by_larger_part(z)
    return Complex(pick(is_wide, 1, ratio) / denominator, pick(is_wide, -ratio, -1) / denominator)


def scaled(z: Complex, factor: Any) -> Complex:
    return Complex(z.real * factor, z.imag * factor)


def magnitudes(z: Complex) -> tuple[Any, Any, Any]:
    """The larger and the smaller magnitude of the two parts, and their ratio. One of them is NaN if a part is."""
    x, y = abs(z.real), abs(z.imag)
    larger, smaller = pick(x > y, Complex(x, y), Complex(y, x))
    return larger, smaller, smaller / pick(larger == 0, 1, larger)


def absolute(z: Complex) -> Any:
    larger, _, ratio = magnitudes(z)
    return pick(is_inf(z), np.inf, larger * np.sqrt(fma(ratio, ratio, 1)))


def sign(z: Complex) -> Any:
    length = np.hypot(*z)
    along_real, along_imag = np.isinf(z.real), np.isinf(z.imag)
    unit = pick(along_real, z._replace(imag=z.imag.like(0)), z._replace(real=z.real.like(0)))
    infinite = pick(along_real & along_imag, z.like(np.nan, np.nan), Complex(*map(np.sign, unit)))
    finite = pick(length == 0, z.like(0), Complex(z.real / length, z.imag / length))
    return pick(np.isinf(length), infinite, finite)


def ordered(comparison: np.ufunc, a: Complex, b: Complex) -> Any:
    """NumPy orders by the real parts, and then by the imaginary ones. With a NaN anywhere, nothing holds."""
    by_real = comparison(a.real, b.real) & ~np.isnan(a.imag) & ~np.isnan(b.imag)
    return pick(a.real == b.real, comparison(a.imag, b.imag), by_real)


def extreme(comparison: np.ufunc, keeps_nan: bool, a: Complex, b: Complex) -> Any:
    return pick(is_nan(a if keeps_nan else b) | ordered(comparison, a, b), a, b)
