"""Python's operators. Between Python numbers they follow Python, and otherwise NumPy."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.operands import converted, dtype_of, from_either, in_range
from polysched.frontend.record import Recorder
from polysched.frontend.ufuncs import COMPARISONS, call_ufunc
from polysched.frontend.values import HANDLERS, Either, Masked, Size, Tensor, as_index, is_array, is_python_number, size
from polysched.model.dtypes import BOOL, FLOAT64, INT64
from polysched.model.index import Index, all_of, any_of, at_least, equal, less, negation, product

_BINARY: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "lshift": np.left_shift, "rshift": np.right_shift,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
_OTHERS: dict[str, np.ufunc] = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip

_CONDITIONS: dict[str, Callable[[Index, Index], Index]] = {
    "less": less,
    "less_equal": lambda a, b: at_least(b, a),
    "greater": lambda a, b: less(b, a),
    "greater_equal": at_least,
    "equal": equal,
    "not_equal": lambda a, b: negation(equal(a, b)),
}
_LOGIC: dict[str, Callable[[Index, Index], Index]] = {
    "bitwise_and": all_of,
    "bitwise_or": any_of,
    "bitwise_xor": _CONDITIONS["not_equal"],
}


def operate(ufunc: np.ufunc, recorder: Recorder, *operands: Any) -> Any:
    if all(map(is_python_number, operands)):
        return _python(recorder, ufunc, operands)
    if any(isinstance(value, Masked) for value in operands):
        return HANDLERS[Masked](recorder, ufunc, *operands)
    if (found := _on_either(recorder, ufunc, operands)) is not None:
        return found
    if any(isinstance(value, str) for value in operands):
        hint = "ps.trace reads a name in capitals as a size. Give such a string by a default or a closure."
        raise Unsupported("an operation between a traced value and a string", hint=hint)
    numeric = Tensor | np.ndarray | np.generic
    if not any(isinstance(value, numeric) and not is_python_number(value) for value in operands):
        return NotImplemented  # `[0] * n` and `n == None` are Python's business.
    squared = ufunc is np.power and is_array(operands[0]) and type(operands[1]) is int and operands[1] == 2
    if squared and operands[0].dtype == BOOL:  # NumPy takes np.square here, whose type differs.
        return call_ufunc(recorder, np.square, operands[0])
    return call_ufunc(recorder, ufunc, *operands)


def _on_either(recorder: Recorder, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Tensor | None:
    """Integer arithmetic whose operands are all Python ints on some paths, and there does not wrap."""
    eithers = [value.either if isinstance(value, Tensor) else None for value in operands]
    pairs, mixed = list(zip(operands, eithers, strict=True)), [each for each in eithers if each]
    if not mixed or not all(each or (is_python_number(value) and dtype_of(value) != FLOAT64) for value, each in pairs):
        return None
    ints = tuple(each.python if each else value for value, each in pairs)
    name = ufunc.__name__
    if name in (*COMPARISONS, "divide", "matmul"):
        return None
    if name in ("power", "left_shift") and not (isinstance(ints[1], int) and 0 <= ints[1] < 64):
        return None
    if name in ("floor_divide", "remainder", "right_shift") and not (isinstance(ints[1], int) and ints[1] > 0):
        return None
    typed = call_ufunc(recorder, ufunc, *(each.typed if each and len(mixed) == 1 else value for value, each in pairs))
    python = _python(recorder, ufunc, ints)
    fits = all(each.fits for each in mixed) and in_range(recorder, typed.dtype, python)
    result = Either(reduce(operator.and_, (each.is_python for each in mixed)), python, typed, fits)
    return replace(typed, either=result) if fits else from_either(recorder, result)


def _in_place(ufunc: np.ufunc, recorder: Recorder, target: Any, value: Any) -> Any:
    if isinstance(target, Masked):
        return HANDLERS[Masked](recorder, ufunc, target, value, out=target)
    if is_array(target):
        return call_ufunc(recorder, ufunc, target, value, out=target)
    return operate(ufunc, recorder, target, value)


for _name, _ufunc in (_BINARY | _OTHERS).items():
    HANDLERS[getattr(operator, f"__{_name}__")] = partial(operate, _ufunc)
for _name, _ufunc in _BINARY.items():
    HANDLERS[getattr(operator, f"__i{_name}__")] = partial(_in_place, _ufunc)


def _python(recorder: Recorder, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Any:
    """A Python float is a float64 and an int an int64, and the result is as weak as they are."""
    name, types = ufunc.__name__, [dtype_of(value) for value in operands]
    logical = name in _LOGIC and all(dtype == BOOL for dtype in types)
    if all(isinstance(value, Size | int) for value in operands):
        indices = [recorder.facts.polynomial(as_index(value)) for value in operands]
        if name in COMPARISONS or logical:
            return size(recorder, (_CONDITIONS | _LOGIC)[name](*indices), boolean=True)
        if (exact := _integers(recorder, name, *indices)) is not None:
            return size(recorder, exact)
    if name in ("power", "left_shift") and FLOAT64 not in types:
        if not isinstance(operands[1], int) and not _stays_small(recorder, name, *operands):
            if isinstance(operands[1], Size):
                recorder.facts.specialise(operands[1].value, "an exponent")
            raise Unsupported("a Python int with a traced exponent or shift", hint="Make the base a float or np.int64.")
        if name == "power" and isinstance(operands[1], int) and operands[1] < 0:
            operands = (operands[0], float(operands[1]))
    if not logical:
        operands = tuple(
            converted(recorder, value, INT64, weak=True) if dtype == BOOL else value
            for value, dtype in zip(operands, types, strict=True)
        )
    return replace(call_ufunc(recorder, ufunc, *operands), weak=True)


def _stays_small(recorder: Recorder, name: str, base: Any, count: Any) -> bool:
    """Whether `base ** count` or `base << count` is certainly an int64, as `1 << bit` is in a loop over 32 bits."""
    if not (isinstance(base, int) and isinstance(count, Size)):
        return False
    most = 62 - base.bit_length() if name == "left_shift" else 62 // max((abs(base) - 1).bit_length(), 1)
    return recorder.facts.proves(all_of(at_least(count.value, 0), at_least(most, count.value)))


def _integers(recorder: Recorder, name: str, a: Index, b: Index | None = None) -> Index | None:
    """An operation on Python ints as an index expression, if there is one."""
    facts = recorder.facts
    if b is None:
        return facts.greatest(a, -a) if name == "absolute" else {"negative": -a, "positive": a, "invert": -a - 1}[name]
    count = b.constant if b.is_constant and 0 <= b.constant < 63 else None
    match name:
        case "add" | "subtract":
            return a + b if name == "add" else a - b
        case "multiply":
            return a * b
        case "floor_divide" | "remainder":
            if not facts.require("a division", negation(equal(b, 0))) and facts.scope.predicate is None:
                if b.is_constant or not facts.varies(b):
                    raise ZeroDivisionError("It divides by zero.")
                raise Unsupported(f"a division by {b}, which may be zero,")
            return a // b if name == "floor_divide" else a % b
        case "power" if count is not None and count <= 8:
            return product([a] * count)
        case "power" if a.is_constant and a.constant == -1:
            return 1 - 2 * (b % 2)
        case "left_shift" | "right_shift" if count is not None:
            return a * (1 << count) if name == "left_shift" else a // (1 << count)
        case "bitwise_and" if b.is_constant and b.constant >= 0 and not b.constant & (b.constant + 1):
            return a % (b.constant + 1)
    return None
