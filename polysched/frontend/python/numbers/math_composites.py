"""The functions of `math` that are short to write in terms of others."""

import math
from functools import reduce
from typing import Any

import numpy as np

from polysched.frontend.python.numbers.scalar_functions import number, to_bool, to_float
from polysched.frontend.tracing.conversions import converted
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.recorder import Recorder
from polysched.model.dtypes import FLOAT64, INT64, UINT64


def _real(recorder: Recorder, value: Any) -> Any:
    return converted(recorder, number(recorder, value), FLOAT64)


def _integer(recorder: Recorder, value: Any) -> Any:
    if dtype_of(value := number(recorder, value)).kind not in "iub":
        raise TypeError(f"A value of type {dtype_of(value)} is no integer.")
    return converted(recorder, HANDLERS[int](recorder, value), INT64)


@handles(math.isclose)
def _is_close(recorder: Recorder, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b = _real(recorder, a), _real(recorder, b)
    gap = abs(b - a)
    is_near = (gap <= abs(rel_tol * b)) | (gap <= abs(rel_tol * a)) | (gap <= abs_tol)
    return to_bool(recorder, (a == b) | (is_near & np.isfinite(a) & np.isfinite(b)))


@handles(math.hypot)
def _length(recorder: Recorder, *coordinates: Any) -> Any:
    return to_float(recorder, abs(reduce(np.hypot, [_real(recorder, each) for each in coordinates])))


@handles(math.dist)
def _distance(recorder: Recorder, p: Any, q: Any) -> Any:
    return _length(recorder, *(_real(recorder, a) - _real(recorder, b) for a, b in zip(p, q, strict=True)))


@handles(math.modf)
def _parts(recorder: Recorder, x: Any) -> Any:
    return tuple(to_float(recorder, part) for part in np.modf(_real(recorder, x)))


@handles(math.frexp)
def _mantissa_and_exponent(recorder: Recorder, x: Any) -> Any:
    return tuple(part.item() for part in np.frexp(_real(recorder, x)))


@handles(math.gcd)
def _gcd(recorder: Recorder, *integers: Any) -> Any:
    # The magnitude of the least int64 needs the 64th bit.
    magnitudes = [abs(_integer(recorder, each)).astype(UINT64) for each in integers]
    return reduce(np.gcd, magnitudes).item()


@handles(math.lcm)
def _lcm(recorder: Recorder, a: Any, b: Any) -> Any:
    a, b = _integer(recorder, a).item(), _integer(recorder, b).item()
    return abs(a // HANDLERS[max](recorder, _gcd(recorder, a, b), 1) * b)


@handles(math.isqrt)
def _integer_root(recorder: Recorder, n: Any) -> Any:
    """The float root of an int64 is at most one too large."""
    n = _integer(recorder, n)
    root = _integer(recorder, HANDLERS[int](recorder, HANDLERS[math.sqrt](recorder, n)))
    return (root - (root * root > n)).item()
