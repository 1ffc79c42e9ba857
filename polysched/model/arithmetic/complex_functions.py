"""The elementary functions of a complex number, in terms of real ones.

Each has the branch cuts of C99, on which the sign of a zero picks the side, and none overflows on the way to a result
that fits. `exp(710 + 1.5j)` has a finite real part, so it is computed as `exp(355) * cos(1.5) * exp(355)`. The inverse
functions and `tanh` follow Kahan, "Branch cuts for complex elementary functions" (1987).
"""

import math
from functools import reduce
from typing import Any

import numpy as np

from polysched.model.arithmetic import complexes
from polysched.model.arithmetic.complexes import Complex, is_inf, is_zero, pick, scalar_multiply, scaled
from polysched.model.expressions import Constant

# NumPy takes a power by repeated products if its exponent is a whole number of less than this magnitude.
_FIRST_LARGE_EXPONENT = 100


def _turned(z: Complex) -> Complex:
    """`1j * z`"""
    return Complex(-z.imag, z.real)


def _turned_back(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _overflows_exp(x: Any) -> Any:
    return x > math.floor(math.log(x.limits.max))


def exp(z: Complex) -> Complex:
    x, y = z
    is_large = _overflows_exp(x)
    growth = np.exp(pick(is_large, x * 0.5, x))
    rest = pick(is_large, growth, 1)
    real, imag = growth * np.cos(y) * rest, growth * np.sin(y) * rest
    # An infinite x decides the magnitude, even where y gives no direction.
    has_no_direction = np.isinf(x) & ~np.isfinite(y)
    imag = pick(has_no_direction & (x < 0), 0, imag)
    return Complex(pick(has_no_direction, growth, real), pick(y == 0, y, imag))


def expm1(z: Complex) -> Complex:
    x, y = z
    half_sine = np.sin(y * 0.5)
    return Complex(np.expm1(x) * np.cos(y) - 2 * half_sine * half_sine, np.exp(x) * np.sin(y))


def log(z: Complex) -> Complex:
    larger, smaller, ratio = complexes.magnitudes(z)
    # Near the unit circle, |z|^2 - 1 is taken without forming |z|.
    is_near = (larger > 0.5) & (larger < 2)
    excess = pick(is_near, (larger - 1) * (larger + 1) + smaller * smaller, ratio * ratio)
    real = pick(is_near, 0, np.log(larger)) + 0.5 * np.log1p(excess)
    return Complex(pick(is_inf(z), np.inf, real), np.arctan2(z.imag, z.real))


def sqrt(z: Complex) -> Any:
    x, y = z
    limits = x.limits
    larger, lift = complexes.magnitudes(z)[0], 2.0 ** (limits.nmant + 1)
    is_huge, is_tiny = larger > limits.max / 4, larger < limits.smallest_normal * 4
    inner = scaled(z, pick(is_huge, 0.25, pick(is_tiny, x.like(lift * lift), 1)))
    root = np.sqrt((abs(inner.real) + np.hypot(*inner)) * 0.5)
    major = root * pick(is_huge, 2, pick(is_tiny, x.like(1 / lift), 1))
    minor = pick(major == 0, 0, abs(y) / (2 * major))
    real, imag = pick(x < 0, Complex(minor, major), Complex(major, minor))
    return pick(np.isinf(y), Complex(abs(y), y), Complex(real, np.copysign(imag, y)))


def _hyperbolic(z: Complex, is_sine: bool) -> Complex:
    """sinh z = sinh x cos y + i cosh x sin y, and cosh z = cosh x cos y + i sinh x sin y."""
    x, y = z
    is_large = _overflows_exp(abs(x))
    rest = pick(is_large, np.exp(abs(x) * 0.5), 1)
    odd, even = pick(is_large, np.copysign(rest, x) * 0.5, np.sinh(x)), pick(is_large, rest * 0.5, np.cosh(x))
    first, second = (odd, even) if is_sine else (even, odd)
    real, imag = first * np.cos(y) * rest, second * np.sin(y) * rest

    # A factor of zero or of infinity stands, though the other has no value.
    has_no_direction = ~np.isfinite(y)
    real = pick(has_no_direction & ((first == 0) | np.isinf(x)), first, real)
    imag = pick(has_no_direction & (second == 0), second, imag)
    return Complex(real, pick(y == 0, y * np.copysign(1, second), imag))


def sinh(z: Complex) -> Complex:
    return _hyperbolic(z, is_sine=True)


def cosh(z: Complex) -> Complex:
    return _hyperbolic(z, is_sine=False)


def tanh(z: Complex) -> Complex:
    x, y = z
    tangent, sine = np.tan(y), np.sinh(x)
    secant_squared = 1 + tangent * tangent
    denominator = 1 + secant_squared * sine * sine
    near = Complex(secant_squared * np.sqrt(1 + sine * sine) * sine / denominator, tangent / denominator)
    vanishing = pick(np.isinf(x) & ~np.isfinite(y), 0, 4 * tangent / secant_squared * np.exp(-2 * abs(x)))
    # From here on, tanh x rounds to 1.
    is_saturated = (abs(x) > 1 - math.log(x.limits.eps) / 2) & (np.isfinite(y) | np.isinf(x))
    real, imag = pick(is_saturated, Complex(np.copysign(1, x), vanishing), near)
    return Complex(pick(x == 0, x, real), pick(y == 0, y, imag))


def _is_far(z: Complex) -> Any:
    """Whether 1 is lost beside z."""
    limit = 1 / z.real.limits.eps
    return (abs(z.real) > limit) | (abs(z.imag) > limit)


def _inverse_sine_parts(z: Complex) -> tuple[Any, Any, Any]:
    """The real parts of arcsin z and of arccos z, and the former's imaginary part. The latter's is its negative."""
    x, y = z
    minus, plus = sqrt(Complex(1 - x, -y)), sqrt(Complex(1 + x, y))
    is_far = _is_far(z)
    sine = np.arctan2(x, pick(is_far, abs(y), minus.real * plus.real - minus.imag * plus.imag))
    cosine = pick(is_far, np.arctan2(abs(y), x), 2 * np.arctan2(minus.real, plus.real))
    height = pick(is_far, log(z).real + math.log(2), np.arcsinh(minus.real * plus.imag - minus.imag * plus.real))
    return pick(x == 0, x, sine), pick(x == 0, math.pi / 2, cosine), np.copysign(height, y)


def arcsin(z: Complex) -> Complex:
    real, _, imag = _inverse_sine_parts(z)
    return Complex(real, imag)


def arccos(z: Complex) -> Complex:
    _, real, imag = _inverse_sine_parts(z)
    return Complex(real, -imag)


def arccosh(z: Complex) -> Complex:
    angle, height = arccos(z)
    return Complex(abs(height), np.copysign(angle, z.imag))


def arctanh(z: Complex) -> Complex:
    x, y = abs(z.real), z.imag
    gap = 1 - x
    is_at_pole = (x == 1) & (abs(y) < x.limits.eps)  # Where y * y may underflow.
    real = pick(is_at_pole, 0.5 * (math.log(2) - np.log(abs(y))), 0.25 * np.log1p(4 * x / (gap * gap + y * y)))
    imag = 0.5 * np.arctan2(2 * y, gap * (1 + x) - y * y)

    half_length = np.hypot(x * 0.5, y * 0.5)
    inverse = pick(is_inf(z), 0, x * 0.25 / half_length / half_length)
    far = Complex(inverse, pick(np.isnan(y) | np.isnan(inverse), np.nan, np.copysign(math.pi / 2, y)))
    real, imag = pick(_is_far(z), far, Complex(real, imag))
    return Complex(np.copysign(pick(x == 0, 0, real), z.real), imag)


def power(base: Complex, exponent: Complex) -> Any:
    """A constant exponent leaves only the formula that applies to it."""
    one, undefined = base.like(1), base.like(np.nan, np.nan)
    at_zero = pick(exponent.real > 0, base.like(0), undefined)
    general = exp(scalar_multiply(exponent, log(base)))
    if not all(isinstance(each.node, Constant) for each in exponent):
        count = exponent.real
        is_small = (exponent.imag == 0) & (count == np.trunc(count)) & (abs(count) < _FIRST_LARGE_EXPONENT)
        found = pick(is_small, _any_whole_power(base, count), general)
        return pick(is_zero(exponent), one, pick(is_zero(base), at_zero, found))
    value = complex(*(each.node.value for each in exponent))
    if value == 0:
        return one
    is_small = value.imag == 0 and value.real.is_integer() and abs(value.real) < _FIRST_LARGE_EXPONENT
    found = _whole_power(base, int(value.real)) if is_small else general
    return pick(is_zero(base), base.like(0) if value.real > 0 else undefined, found)


def _squares(base: Complex) -> list[Complex]:
    """`base` to the power of 1, 2, 4 and so on, for each bit of a small exponent."""
    squares = [base]
    while len(squares) < _FIRST_LARGE_EXPONENT.bit_length():
        squares.append(scalar_multiply(squares[-1], squares[-1]))
    return squares


def _whole_power(base: Complex, count: int) -> Any:
    factors = [square for bit, square in enumerate(_squares(base)) if abs(count) >> bit & 1]
    # For other exponents NumPy starts from 1, which shows where a part is infinite.
    product = reduce(scalar_multiply, factors if count in (1, 2, 3) else [base.like(1), *factors])
    return product if count > 0 else complexes.divide(base.like(1), product)


def _any_whole_power(base: Complex, count: Any) -> Any:
    product, rest = base.like(1), abs(count)
    for square in _squares(base):
        half = np.floor(rest * 0.5)
        product, rest = pick(rest != 2 * half, scalar_multiply(product, square), product), half
    return pick(count < 0, complexes.divide(base.like(1), product), product)


# By the name of the ufunc.
FUNCTIONS: dict[str, Any] = {
    **{each.__name__: each for each in (arccos, arccosh, arcsin, arctanh, cosh, exp, expm1, log, sinh, sqrt, tanh)},
    "arcsinh": lambda z: _turned_back(arcsin(_turned(z))),
    "arctan": lambda z: _turned_back(arctanh(_turned(z))),
    "cos": lambda z: cosh(_turned(z)),
    "exp2": lambda z: exp(scaled(z, math.log(2))),
    "float_power": power,
    "log10": lambda z: scaled(log(z), math.log10(math.e)),
    "log1p": lambda z: log(z._replace(real=z.real + 1)),
    "log2": lambda z: scaled(log(z), math.log2(math.e)),
    "power": power,
    "sin": lambda z: _turned_back(sinh(_turned(z))),
    "tan": lambda z: _turned_back(tanh(_turned(z))),
}
