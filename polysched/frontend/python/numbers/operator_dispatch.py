"""Python's operators. Between Python numbers they follow Python, and otherwise NumPy."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.numpy.ufuncs import call_ufunc
from polysched.frontend.tracing import queries
from polysched.frontend.tracing.conversions import converted
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.handlers import HANDLERS, handles
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.tracers import Case, Masked, Tensor
from polysched.frontend.tracing.unions import union_number
from polysched.model.dtypes import BOOL, FLOAT64, INT64, is_complex, is_float
from polysched.model.expressions import COMPARISONS
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.numpy.union_splitting import on_each_path
    from polysched.frontend.python.numbers.complex_arithmetic import on_complex_scalars
    from polysched.frontend.python.numbers.float_arithmetic import on_floats
    from polysched.frontend.python.numbers.int_arithmetic import on_ints, span_of

_BINARY: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_OTHERS: dict[str, np.ufunc] = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
_OPERATORS = {ufunc: getattr(operator, f"__{name}__") for name, ufunc in (_BINARY | _OTHERS).items()}

_POWERS: dict[tuple[type, float], np.ufunc] = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}


def operate(ufunc: np.ufunc, recorder: Recorder, *operands: Any) -> Any:
    ufunc, operands = _shortcut(ufunc, operands)
    if any(isinstance(value, OrNone) for value in operands):
        raise OrNone.refusal()
    if any(isinstance(value, Masked) for value in operands):
        return HANDLERS[Masked](recorder, ufunc, *operands)
    if any(map(queries.is_union_number, operands)) and ufunc is not np.matmul:
        if all(queries.is_number(value) or isinstance(value, Tensor) for value in operands):
            return on_each_path(recorder, ufunc, operands, partial(_on_one_path, ufunc, recorder), is_operator=True)
    elif all(map(queries.is_number, operands)) and any(is_complex(dtype_of(value)) for value in operands):
        return on_complex_scalars(recorder, ufunc, operands)
    elif all(map(queries.is_python_number, operands)):
        return _python(recorder, ufunc, operands)
    if any(isinstance(value, str) for value in operands):
        hint = "ps.trace reads a name in capitals as a size. Give such a string by a default or a closure."
        raise Unsupported("an operation between a traced value and a string", hint=hint)
    has_list = any(isinstance(value, tuple | list) for value in operands)
    if ufunc is np.multiply and has_list and any(map(queries.is_number, operands)):
        return NotImplemented  # Python repeats a list, even for one of NumPy's integers.
    numeric = Tensor | np.ndarray | np.generic
    if not any(isinstance(value, numeric) and not queries.is_python_number(value) for value in operands):
        return NotImplemented  # `[0] * n` and `n == None` are Python's business.
    if (known := _against_infinity(ufunc, operands)) is not None:
        return known
    squared = ufunc is np.power and queries.is_array(operands[0]) and type(operands[1]) is int and operands[1] == 2
    if squared and operands[0].dtype == BOOL:  # NumPy takes np.square here, whose type differs.
        return call_ufunc(recorder, np.square, operands[0])
    return call_ufunc(recorder, ufunc, *operands)


def _shortcut(ufunc: np.ufunc, operands: tuple[Any, ...]) -> tuple[np.ufunc, tuple[Any, ...]]:
    """The ufunc that `**` takes for some powers of a complex array, whose last bits differ from those of `power`."""
    base, exponent = operands[0].values if isinstance(operands[0], Masked) else operands[0], operands[-1]
    applies = ufunc is np.power and queries.is_array(base) and is_complex(base.dtype) and type(exponent) in (int, float)
    if applies and (found := _POWERS.get((type(exponent), exponent))):
        return found, operands[:1]
    return ufunc, operands


def _on_one_path(ufunc: np.ufunc, recorder: Recorder, *operands: Any) -> Any:
    return operate(ufunc, recorder, *operands) if queries.is_traced(operands) else _OPERATORS[ufunc](*operands)


def _against_infinity(ufunc: np.ufunc, operands: tuple[Any, ...]) -> np.bool_ | None:
    """How an integer compares with an infinity is known. So `best = -inf` gives way to the first one for certain."""
    if ufunc.__name__ not in COMPARISONS or not all(map(queries.is_number, operands)):
        return None
    infinite = [isinstance(value, float) and math.isinf(value) for value in operands]
    if not any(infinite) or is_float(dtype_of(operands[infinite[0]])):
        return None
    return np.bool_(ufunc(*(value if known else 0 for value, known in zip(operands, infinite, strict=True))))


def _in_place(ufunc: np.ufunc, recorder: Recorder, target: Any, value: Any) -> Any:
    ufunc, operands = _shortcut(ufunc, (target, value))
    if isinstance(target, Masked):
        return HANDLERS[Masked](recorder, ufunc, *operands, out=target)
    if queries.is_array(target):
        return call_ufunc(recorder, ufunc, *operands, out=target)
    return operate(ufunc, recorder, target, value)


for _ufunc, _function in _OPERATORS.items():
    handles(_function, bind=_ufunc)(operate)
for _name, _ufunc in _BINARY.items():
    handles(getattr(operator, f"__i{_name}__"), bind=_ufunc)(_in_place)


def _python(recorder: Recorder, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Any:
    if ufunc is np.power and type(operands[1]) is int and operands[1] < 0:
        operands = (operands[0], float(operands[1]))
    if ufunc is np.power and all(map(queries.is_python_int, operands)) and queries.is_traced(operands[1]):
        span = span_of(recorder, operands[1])
        if span.low < 0 and span.high <= 0:
            return _inverse_power(recorder, *operands)
    return _by_type(recorder, ufunc, *operands)


def _inverse_power(recorder: Recorder, base: Any, exponent: Any) -> Any:
    """`2 ** -i` is a float, except where `i` is 0."""
    real = converted(recorder, exponent, FLOAT64, weak=True)
    count = union_number(recorder, real, [Case(exponent == 0, 0), Case(exponent != 0, real)])

    def power(*operands: Any) -> Any:
        return _by_type(recorder, np.power, *operands) if queries.is_traced(operands) else pow(*operands)

    return on_each_path(recorder, np.power, (base, count), power, is_operator=True)


def _by_type(recorder: Recorder, ufunc: np.ufunc, *operands: Any) -> Any:
    if not any(dtype_of(value) == FLOAT64 for value in operands):
        return on_ints(recorder, ufunc, operands)
    operands = tuple(converted(recorder, x, INT64, weak=True) if dtype_of(x) == BOOL else x for x in operands)
    known = _against_infinity(ufunc, operands)
    return on_floats(recorder, ufunc, operands) if known is None else bool(known)
