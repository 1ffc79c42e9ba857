"""What sort of value something is. Each question takes constants and tracers alike."""

from typing import Any, TypeGuard

import numpy as np

from polysched.frontend.tracing.tracers import Size, Tensor, Tracer
from polysched.model.dtypes import INT64, NAMES


def is_union_number(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.unified is not None


def is_union_array(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and bool(value.cases) and value.unified is None


def is_same_value(a: object, b: object) -> bool:
    return a is b or (isinstance(a, Tensor) and a.is_same_view(b))


def is_traced(value: object) -> bool:
    """Whether `value` is a tracer, or holds one."""
    if isinstance(value, tuple | list):
        return any(map(is_traced, value))
    if isinstance(value, slice):
        return is_traced((value.start, value.stop, value.step))
    if isinstance(value, dict):
        return any(map(is_traced, value.values()))
    return isinstance(value, Tracer)


def is_number(value: object) -> bool:
    """Whether `value` is a scalar of Python's or NumPy's, traced or not."""
    if isinstance(value, np.generic):
        return value.dtype in NAMES
    return value.scalar if isinstance(value, Tensor) else isinstance(value, int | float | complex | Size)


def is_python_number(value: object) -> bool:
    return value.weak if isinstance(value, Tensor) else is_number(value) and not isinstance(value, np.generic)


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) and not value.scalar


def is_integer(value: object) -> bool:
    """Whether `value` is a Python int that no data goes into."""
    return type(value) is int or (isinstance(value, Size) and not value.boolean)


def is_python_int(value: Any) -> bool:
    """Whether `value` is a Python int, traced or not. A bool is not counted."""
    if isinstance(value, Tensor):
        return value.weak and value.dtype == INT64
    return not value.boolean if isinstance(value, Size) else isinstance(value, int) and not isinstance(value, bool)


def is_constant(value: Any) -> bool:
    return not isinstance(value, Size | Tensor)


def is_same_constant(a: Any, b: Any) -> bool:
    """Equality that tells 0.0 from -0.0 and from 0, and under which a NaN equals itself."""
    return is_constant(a) and type(a) is type(b) and repr(a) == repr(b)
