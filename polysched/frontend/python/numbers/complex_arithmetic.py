"""Complex scalars: the operators of Python's and of NumPy's, `complex(a, b)`, and `cmath`.

Neither kind of scalar computes as NumPy's arrays do: a product is not fused, and `abs` is `hypot`. Where NumPy would
give an infinity or a NaN, Python often raises.
"""

import cmath
from functools import partial
from typing import Any

import numpy as np

from polysched.frontend.numpy.ufuncs import call_ufunc, resolve
from polysched.frontend.python.numbers.scalar_functions import number
from polysched.frontend.tracing.builders import any_holds, negate
from polysched.frontend.tracing.conversions import converted, elementwise, read
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.handlers import handles
from polysched.frontend.tracing.queries import is_python_number
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Tensor, scalar
from polysched.model.arithmetic.complexes import Real, part, parts, pick, python_divide
from polysched.model.dtypes import COMPLEX128, FLOAT64, is_complex
from polysched.model.expressions import Apply, Constant, Expression, apply, constant, test

_UNARY = (np.negative, np.positive, np.absolute)
_PYTHON_OPERATORS = (*_UNARY, np.add, np.subtract, np.multiply, np.divide, np.power, np.equal, np.not_equal)
# These have a finite value wherever their operand is finite.
_TOTAL = ("acos", "acosh", "asin", "asinh", "sqrt")
_PARTIAL = ("atan", "atanh", "cos", "cosh", "exp", "log10", "sin", "sinh", "tan", "tanh")
_ZERO = constant(0, COMPLEX128)


def on_complex_scalars(recorder: Recorder, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Any:
    """An operator on scalars of which one is complex."""
    first, last = operands[0], operands[-1]
    # NumPy's float64 is a Python float, so a Python complex on its left does not give way to it.
    takes_float64 = is_python_number(first) and is_complex(dtype_of(first)) and dtype_of(last) == FLOAT64
    if all(map(is_python_number, operands)) or (takes_float64 and ufunc in _PYTHON_OPERATORS):
        return _in_python(recorder, ufunc, operands)
    if ufunc is np.multiply:
        types = resolve(recorder, ufunc, list(operands))[:2]
        return elementwise(recorder, partial(apply, "scalar_multiply"), operands, types)
    return scalar(recorder, _length(first.at())) if ufunc is np.absolute else call_ufunc(recorder, ufunc, *operands)


def _length(z: Expression) -> Expression:
    return apply("hypot", part("real", z), part("imag", z))


def _complex(real: Expression, imag: Expression) -> Expression:
    return Apply(COMPLEX128, "complex", (real, imag))


def _in_python(recorder: Recorder, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Tensor:
    if ufunc not in _PYTHON_OPERATORS:
        raise TypeError(f"Python's complex numbers have no {ufunc.__name__}.")
    values = [read(recorder, value, COMPLEX128) for value in operands]
    a, b = values[0], values[-1]
    match name := ufunc.__name__:
        case "multiply":
            result = apply("scalar_multiply", a, b)
        case "divide":
            result = _complex(*(each.node for each in python_divide(parts(a), parts(b))))
            if not (isinstance(b, Constant) and b.value):
                result = recorder.raising(result, test("not_equal", b, _ZERO), "a division by zero")
        case "power":
            result = _checked_power(recorder, a, b)
        case "absolute":
            fits = any_holds(negate(test("isinf", _length(a))), test("isinf", a))
            result = recorder.raising(_length(a), fits, "the absolute value of a complex number overflows")
        case "equal" | "not_equal":
            result = test(name, a, b)
        case _:
            result = apply(name, *values)
    return scalar(recorder, result, weak=True)


def _checked_power(recorder: Recorder, base: Expression, exponent: Expression) -> Expression:
    result = apply("power", base, exponent)
    result = recorder.raising(result, negate(test("isinf", result)), "a power of a complex number overflows")
    if isinstance(exponent, Constant) and exponent.value.imag == 0 and exponent.value.real >= 0:
        return result
    real, imag = parts(exponent)
    valid = any_holds(test("not_equal", base, _ZERO), (~(real < 0) & (imag == 0)).node)
    return recorder.raising(result, valid, "zero is raised to a negative or complex power")


def _operand(recorder: Recorder, value: Any) -> Expression:
    return read(recorder, number(recorder, value), COMPLEX128)


def _real_operand(recorder: Recorder, value: Any) -> Any:
    return Real(read(recorder, number(recorder, value), FLOAT64))


@handles(complex)
def to_complex(recorder: Recorder, real: Any = 0, imag: Any = None) -> Tensor:
    """`real + imag * 1j`, where an infinite part leaves the other alone."""
    if imag is None:
        return converted(recorder, number(recorder, real), COMPLEX128, weak=True)
    first, second = _operand(recorder, real), _operand(recorder, imag)
    x, y = (part("real", z) for z in (first, second))
    if dtype_of(imag) == COMPLEX128:  # Python takes the float of a complex64 here.
        x = apply("subtract", x, part("imag", second))
    if is_complex(dtype_of(real)):
        y = apply("add", y, part("imag", first))
    return scalar(recorder, _complex(x, y), weak=True)


def _function(name: str, recorder: Recorder, value: Any) -> Tensor:
    z = _operand(recorder, value)
    result = apply(f"arc{name[1:]}" if name.startswith("a") else name, z)
    if name not in _TOTAL:
        stays_infinite = test("logical_and", test("isinf", z), negate(test("isnan", result)))
        valid = any_holds(test("isfinite", result), test("isnan", z), stays_infinite)
        result = recorder.raising(result, valid, f"cmath.{name} overflows or has no value")
    return scalar(recorder, result, weak=True)


def _test(name: str, recorder: Recorder, value: Any) -> Tensor:
    return scalar(recorder, test(name, _operand(recorder, value)), weak=True)


for _name in *_TOTAL, *_PARTIAL:
    handles(getattr(cmath, _name), bind=_name)(_function)
for _name in "isfinite", "isinf", "isnan":
    handles(getattr(cmath, _name), bind=_name)(_test)


@handles(cmath.log)
def _log(recorder: Recorder, value: Any, base: Any = None) -> Any:
    logarithm: Any = _function("log", recorder, value)
    return logarithm if base is None else logarithm / _function("log", recorder, base)


@handles(cmath.phase)
def _phase(recorder: Recorder, value: Any) -> Tensor:
    z = _operand(recorder, value)
    return scalar(recorder, apply("arctan2", part("imag", z), part("real", z)), weak=True)


@handles(cmath.polar)
def _polar(recorder: Recorder, value: Any) -> tuple[Any, Any]:
    return _in_python(recorder, np.absolute, (number(recorder, value),)), _phase(recorder, value)


@handles(cmath.rect)
def _rect(recorder: Recorder, length: Any, angle: Any) -> Tensor:
    r, phi = _real_operand(recorder, length), _real_operand(recorder, angle)
    real, imag = r * np.cos(phi), pick(phi == 0, phi * np.copysign(1, r), r * np.sin(phi))
    valid = ~np.isinf(phi) | (r == 0) | np.isnan(r)
    result = _complex(*(pick((r == 0) & ~np.isfinite(phi), 0, each).node for each in (real, imag)))
    return scalar(recorder, recorder.raising(result, valid.node, "cmath.rect has no value"), weak=True)


@handles(cmath.isclose)
def _is_close(recorder: Recorder, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Tensor:
    x, y = _operand(recorder, a), _operand(recorder, b)
    relative, absolute = _real_operand(recorder, rel_tol), _real_operand(recorder, abs_tol)
    gap, first, second = (Real(_length(z)) for z in (apply("subtract", x, y), x, y))
    is_near = (gap <= relative * first) | (gap <= relative * second) | (gap <= absolute)
    close = Real(test("equal", x, y)) | (is_near & Real(test("isfinite", x)) & Real(test("isfinite", y)))
    valid = ~(relative < 0) & ~(absolute < 0)
    return scalar(recorder, recorder.raising(close.node, valid.node, "a tolerance is negative"), weak=True)
