"""Arithmetic on Python's floats, and `math`. Where NumPy would give an infinity or a NaN, these often raise."""

import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from polysched.frontend.numpy.ufuncs import call_ufunc
from polysched.frontend.python.numbers.int_arithmetic import dividing, is_exact_in_float, is_natural
from polysched.frontend.tracing.builders import any_holds, negate
from polysched.frontend.tracing.conversions import read
from polysched.frontend.tracing.intervals import interval
from polysched.frontend.tracing.python_ints import limbs_of
from polysched.frontend.tracing.queries import is_python_int
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Size, Tensor, scalar
from polysched.model.dtypes import BOOL, FLOAT64
from polysched.model.expressions import COMPARISONS, Apply, Expression, apply, constant, test, where
from polysched.model.index import at_least

_LARGEST = sys.float_info.max
# Python raises for an operand outside these ends. A NaN is not outside.
_DOMAINS = {
    "sqrt": (0, math.inf),
    **dict.fromkeys(("log", "log2", "log10"), (math.ulp(0), math.inf)),
    "log1p": (math.nextafter(-1, 0), math.inf),
    **dict.fromkeys(("sin", "cos", "tan"), (-_LARGEST, _LARGEST)),
    **dict.fromkeys(("arcsin", "arccos"), (-1, 1)),
    "arccosh": (1, math.inf),
    "arctanh": (math.nextafter(-1, 0), math.nextafter(1, 0)),
}
# These raise if they overflow, which they do not between these ends.
_NO_OVERFLOW = {
    **dict.fromkeys(("exp", "expm1"), (-math.inf, 709)),
    "exp2": (-math.inf, 1023),
    **dict.fromkeys(("sinh", "cosh"), (-709, 709)),
}


def on_floats(recorder: Recorder, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Tensor:
    """An operator on Python numbers that Python computes in floats."""
    name = ufunc.__name__
    if name in COMPARISONS and not all(is_exact_in_float(recorder, x) for x in operands if is_python_int(x)):
        return scalar(recorder, _against_an_int(recorder, name, *operands), weak=True)
    result: Tensor = call_ufunc(recorder, ufunc, *operands)
    value: Expression = result.at()
    if name in ("divide", "floor_divide", "remainder"):
        value = dividing(recorder, value, operands[1])
    elif name == "power":
        value = _checked_power(recorder, value, *operands)
    return replace(result, weak=True) if value is result.at() else scalar(recorder, value, weak=True)


def _against_an_int(recorder: Recorder, name: str, a: Any, b: Any) -> Expression:
    """Python compares exactly. Rounding the int keeps the order, unless it ties, and then what it lost decides."""
    integer, zero = a if is_python_int(a) else b, constant(0, FLOAT64)
    if isinstance(integer, int):
        nearest = float(max(min(integer, int(_LARGEST)), -int(_LARGEST)))
        rounded: Expression = constant(nearest, FLOAT64)
        excess: Expression = constant((integer > nearest) - (integer < nearest), FLOAT64)
    else:
        rounded, excess = read(recorder, integer, FLOAT64), Apply(FLOAT64, "wide_excess", limbs_of(recorder, integer))
    other, order = read(recorder, b if integer is a else a, FLOAT64), 1 if integer is a else -1
    return where(
        test("equal", rounded, other), test(name, *(excess, zero)[::order]), test(name, *(rounded, other)[::order])
    )


def _checked_power(recorder: Recorder, result: Expression, base: Any, exponent: Any) -> Expression:
    x, y = read(recorder, base, FLOAT64), read(recorder, exponent, FLOAT64)
    bases, exponents = interval(recorder, x), interval(recorder, y)
    is_whole = is_python_int(exponent) or (isinstance(exponent, float) and exponent.is_integer())
    is_real = is_whole or bases.low >= 0 or (isinstance(base, Size) and is_natural(recorder, base))
    # The result is largest at a corner.
    least = min(abs(bases.low), abs(bases.high)) if bases.excludes_zero else 0.0
    corners = np.power.outer([least, bases.magnitude], [exponents.low, exponents.high])
    if is_real and (corners.max() < _LARGEST / 2 or exponents.is_within(0, 1)):
        return result
    if isinstance(exponent, float) and exponent == 0.5:
        # It has been computed as a square root, which differs at -inf and at -0.0.
        result = where(test("isinf", x), constant(math.inf, FLOAT64), apply("absolute", result))
    valid = any_holds(test("isfinite", result), *(negate(test("isfinite", part)) for part in (x, y)))
    return recorder.raising(result, valid, "a power of a Python number overflows, divides by zero or is not real")


def math_function(recorder: Recorder, operation: str, values: list[Any]) -> Tensor:
    """The function of `math` that NumPy calls `operation`."""
    operands = tuple(read(recorder, value, FLOAT64) for value in values)
    result = Apply(BOOL if operation.startswith("is") else FLOAT64, operation, operands)
    valid = _validity(recorder, result, values[0])
    fault = f"math.{operation.replace('arc', 'a')} {'overflows' if operation in _NO_OVERFLOW else 'has no value'}"
    return scalar(recorder, result if valid is None else recorder.raising(result, valid, fault), weak=True)


def _validity(recorder: Recorder, result: Apply, given: Any) -> Expression | None:
    """Where Python does not raise. None if that is everywhere."""
    name, x = result.operation, result.operands[0]
    if name == "fmod":
        if interval(recorder, x).magnitude < math.inf and interval(recorder, result.operands[1]).excludes_zero:
            return None
        return any_holds(negate(test("isnan", result)), *(test("isnan", part) for part in result.operands))
    if name in _NO_OVERFLOW:
        safe = interval(recorder, x).is_within(*_NO_OVERFLOW[name])
        return None if safe else any_holds(negate(test("isinf", result)), test("isinf", x))
    if name not in _DOMAINS:
        return None
    (low, high), span = _DOMAINS[name], interval(recorder, x)
    is_size = isinstance(given, Size)
    above = span.low >= low or (is_size and recorder.facts.proves(at_least(given.value, math.ceil(low))))
    # A widened value that the test does not share lets the compiler take a float32's root in float32.
    narrow = x.operands[0] if low == 0 and isinstance(x, Apply) and x.operation == "cast" else x
    outside = [] if above else [test("less", narrow, constant(low, narrow.dtype))]
    outside += [] if span.high <= high else [test("greater", x, constant(high, FLOAT64))]
    return negate(any_holds(*outside)) if outside else None
