"""Python's built-in functions and `math` on traced values, and NumPy's scalar types."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.numpy.ufuncs import call_ufunc, round_elements
from polysched.frontend.python.numbers.float_arithmetic import math_function
from polysched.frontend.python.numbers.int_arithmetic import truncated
from polysched.frontend.tracing import queries
from polysched.frontend.tracing.booleans import any_true
from polysched.frontend.tracing.builders import cast
from polysched.frontend.tracing.conversions import by_case, converted, elementwise, operand, read
from polysched.frontend.tracing.dtype_rules import dtype_of, element_type, kind_of, unit_of
from polysched.frontend.tracing.handlers import HANDLERS, Handler, handles
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.python_ints import abs_bound, split, wide_int
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.shape_rules import shape_of
from polysched.frontend.tracing.tracers import Case, Size, Tensor, scalar, size, without_cases
from polysched.frontend.tracing.unions import as_traced, cases_of, grouped_by_kind, map_cases, narrowed, union_number
from polysched.model.dtypes import BOOL, FLOAT32, FLOAT64, INT64, NAMES, UINT64, DType, is_complex, is_float
from polysched.model.expressions import Apply

_MATH = {
    **{name: name for name in ("sqrt", "cbrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "sin", "cos", "tan")},
    **{name: name for name in ("sinh", "cosh", "tanh", "erf", "erfc", "fabs", "degrees", "radians", "copysign")},
    **{name: name for name in ("fmod", "nextafter", "isnan", "isinf", "isfinite")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}


def number(recorder: Recorder, value: Any) -> Any:
    """`value`, which must be a scalar or a 0-d array."""
    if shape_of(value := operand(recorder, value)):
        raise TypeError("Python needs a scalar here, not an array.")
    return value


@handles(float)
def to_float(recorder: Recorder, value: Any) -> Any:
    if not queries.is_traced(value):
        return float(value)
    return converted(recorder, number(recorder, value), FLOAT64, weak=True)


def _by_cases(convert: Callable[[Recorder, Any], Any], recorder: Recorder, value: Tensor) -> Any:
    """`convert` of a number whose type depends on the path. A constant may be one that Python refuses, as -inf is."""
    cases = map_cases(recorder, cases_of(recorder, value), lambda case: convert(recorder, as_traced(recorder, case)))
    return grouped_by_kind(recorder, cases)[0].value


@handles(int, math.trunc)
def _to_int(recorder: Recorder, value: Any) -> Any:
    value = narrowed(recorder, number(recorder, value))
    if not isinstance(value, Tensor):
        return size(recorder, value.value) if isinstance(value, Size) else int(value)
    if value.unified is not None:
        return _to_int(recorder, value.unified) if value.exact else _by_cases(_to_int, recorder, value)
    if queries.is_python_int(value):
        return value
    if is_complex(value.dtype):
        value = to_float(recorder, value)
    if is_float(value.dtype):
        return truncated(recorder, value)
    if value.dtype == UINT64:
        return wide_int(recorder, *split(value.at()), abs_bound(recorder, value))
    result = scalar(recorder, read(recorder, value, INT64), weak=True)
    return result if (known := result.position()) is None else size(recorder, known)


@handles(bool, operator.truth)
def to_bool(recorder: Recorder, value: Any) -> Any:
    if isinstance(value, Size):
        return size(recorder, value.truth, boolean=True)
    if not isinstance(value, Tensor):
        return bool(value)
    if value.ndim and all(extent.is_constant and extent.constant == 1 for extent in value.extents):
        value = value[(0,) * value.ndim]
    return converted(recorder, number(recorder, value), BOOL, weak=True)


@handles(operator.not_)
def logical_not(recorder: Recorder, value: Any) -> Any:
    return to_bool(recorder, value) ^ True


@handles(".item")
def _item(recorder: Recorder, value: Tensor, *position: Any) -> Any:
    if position:
        key = position if position[1:] else position[0]
        value = value[key] if isinstance(key, tuple) else value.flat[key]
    convert: Handler = to_float if is_float(value.dtype) else to_bool if value.dtype == BOOL else _to_int
    convert = HANDLERS[complex] if is_complex(value.dtype) else convert
    return convert(recorder, value if value.scalar else value.reshape(()))


def _math(operation: str, recorder: Recorder, *values: Any) -> Tensor:
    if len(values) != getattr(getattr(np, operation, None), "nin", 1):
        raise TypeError(f"{operation} does not take {len(values)} arguments.")
    return math_function(recorder, operation, [number(recorder, value) for value in values])


for _name, _operation in _MATH.items():
    handles(getattr(math, _name), bind=_operation)(_math)


def vectorized_erf(recorder: Recorder, function: Any, value: Any) -> Tensor:
    """`np.vectorize(math.erf)(x)`, which is how NumPy alone spells what it has no ufunc for."""
    name = function.pyfunc.__name__
    dtype = element_type(function.otypes[0]) if function.otypes else FLOAT64
    value = operand(recorder, value)
    # From float32 to float32 it is a math function like the others. A GPU is slow in float64.
    working = FLOAT32 if dtype == FLOAT32 and getattr(value, "dtype", None) == FLOAT32 else FLOAT64
    result = elementwise(recorder, lambda x: cast(Apply(working, name, (x,)), dtype), [value], [working])
    return replace(result, scalar=False)


@handles(math.log)
def _log(recorder: Recorder, value: Any, base: Any = None) -> Any:
    logarithm: Any = _math("log", recorder, value)
    return logarithm if base is None else logarithm / _math("log", recorder, base)


@handles(math.pow)
def _pow(recorder: Recorder, base: Any, exponent: Any) -> Any:
    return to_float(recorder, base) ** to_float(recorder, exponent)


@handles(math.floor, bind=np.floor)
@handles(math.ceil, bind=np.ceil)
def _rounded(ufunc: np.ufunc, recorder: Recorder, value: Any) -> Any:
    value = narrowed(recorder, value)
    if queries.is_union_number(value):
        if not value.exact or any(_is_floored_as_float(ufunc, case.value) for case in value.cases):
            return _by_cases(partial(_rounded, ufunc), recorder, value)
        value = value.unified
    if _is_floored_as_float(ufunc, value):
        return _to_int(recorder, converted(recorder, value, FLOAT64))
    return _to_int(recorder, call_ufunc(recorder, ufunc, value) if is_float(dtype_of(value)) else value)


def _is_floored_as_float(ufunc: np.ufunc, value: Any) -> bool:
    """`math.floor` and `math.ceil` make a float of an integer of NumPy's that has no method for them."""
    dtype = dtype_of(value)
    may_round = ufunc is not np.rint and dtype in (INT64, UINT64) and not queries.is_python_number(value)
    return may_round and not hasattr(dtype.type, f"__{ufunc.__name__}__")


@handles(round)
def _round(recorder: Recorder, value: Any, ndigits: Any = None) -> Any:
    if queries.is_number(value) and is_complex(dtype_of(value)):
        raise TypeError("A complex number cannot be rounded by round. Use np.round.")
    if ndigits is None:
        return _rounded(np.rint, recorder, value)
    if queries.is_python_number(value):
        raise Unsupported("rounding a Python float to decimals", hint="Use np.round.")
    cases = cases_of(recorder, value := number(recorder, value))
    if len(cases) == 1 or any(queries.is_traced(x) and queries.is_python_number(x) for _, x in cases):
        return round_elements(recorder, without_cases(value), ndigits)
    rounded = (_round(recorder, x, ndigits) if queries.is_traced(x) else round(x, ndigits) for _, x in cases)
    cases = [Case(case.when, x) for case, x in zip(cases, rounded, strict=True)]
    unified = scalar(recorder, by_case(recorder, cases, lambda x: read(recorder, x, value.dtype)))
    return union_number(recorder, unified, cases)


@handles(divmod)
def _divmod(recorder: Recorder, a: Any, b: Any) -> Any:
    return a // b, a % b


def _as_type(dtype: DType, recorder: Recorder, value: Any, *imag: Any) -> Any:
    if imag and not is_complex(dtype):
        raise TypeError(f"{dtype} takes one argument.")
    value = HANDLERS[complex](recorder, value, *imag) if imag else operand(recorder, value)
    return value.astype(dtype, copy=False) if shape_of(value) else converted(recorder, value, dtype)


for _dtype in NAMES:
    handles(_dtype.type, bind=_dtype)(_as_type)


@handles(type)
def type_of(recorder: Recorder, value: Any) -> type:
    if isinstance(value, OrNone):
        raise Unsupported("the type of a value that may be None", hint="Test it with `is None`.")
    if not isinstance(value, Size | Tensor):
        return type(value)
    if queries.is_array(value):
        return np.ndarray
    cases = cases_of(recorder, value)
    if any(isinstance(case.when, Tensor) for case in cases):
        raise Unsupported("the type of a number that has another on each path", hint="Convert it to one type.")
    # Where sizes decide, as whether a loop has run, the truth of the condition becomes a requirement.
    return next(kind for case, kind in zip(cases, _types_of(recorder, value), strict=True) if case.when)


def _types_of(recorder: Recorder, value: Any) -> list[type]:
    return [type(unit_of(kind_of(case.value))) for case in cases_of(recorder, value)]


@handles(isinstance)
def _is_instance(recorder: Recorder, value: Any, kinds: Any) -> Any:
    if not queries.is_union_number(value):
        return issubclass(type_of(recorder, value), kinds)
    answers = [issubclass(kind, kinds) for kind in _types_of(recorder, value)]
    pairs = zip(cases_of(recorder, value), answers, strict=True)
    return all(answers) or any_true(case.when for case, answer in pairs if answer)


@handles(np.isscalar)
def _is_scalar(recorder: Recorder, value: Any) -> bool:
    return queries.is_number(value)
