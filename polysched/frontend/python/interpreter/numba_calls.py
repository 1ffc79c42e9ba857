"""Calls of functions under Numba's decorators. The Python function is traced, with the casts that it has declared.

Numba computes on integer scalars in 64 bits, where NumPy wraps in their own dtype. So in such a function
`(a[i] + a[j]) // 2` is the mean of two bytes. `widened` and `wrapped` give it those integers.
"""

import ast
from types import FunctionType
from typing import Any

import numpy as np

from polysched.errors import Unsupported
from polysched.frontend.library.elementwise import apply_to_elements
from polysched.frontend.python.interpreter.instances import Maker
from polysched.frontend.python.outside.numba_objects import DeclaredArray, declared_types, is_vectorized
from polysched.frontend.tracing.conversions import tensor
from polysched.frontend.tracing.dtype_rules import dtype_of
from polysched.frontend.tracing.queries import is_array, is_number, is_python_number, is_union_number
from polysched.frontend.tracing.tracers import Tensor, whole

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]
_BITWISE = (ast.BitAnd, ast.BitOr, ast.BitXor)


def call_compiled(maker: Maker, compiled: Any, function: FunctionType, args: _Arguments, kwargs: _Keywords) -> Any:
    if is_vectorized(compiled):
        return _call_vectorized(maker, compiled, function, args, kwargs)
    if getattr(compiled, "locals", None):
        hint = "Cast the variables where they are assigned, as in np.float32(...)."
        raise Unsupported(f"the types that `locals=` gives the variables of {function.__name__}", hint=hint)
    if not (signatures := declared_types(compiled)):
        return maker.call(function, args, kwargs)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    given = dict(zip(names, args, strict=False)) | kwargs
    declared = [(dict(zip(names, types, strict=False)), result) for types, result in signatures]
    fitting = [each for each in declared if all(_fits(x, each[0].get(name)) for name, x in given.items())]
    if not fitting or len(args) > len(names):
        raise TypeError(f"No signature of {function.__name__} takes these arguments.")
    types, result_type = min(fitting, key=lambda each: sum(_loss(x, each[0].get(name)) for name, x in given.items()))
    cast = [_cast(maker, value, types.get(name)) for name, value in given.items()]
    result = maker.call(function, tuple(cast[: len(args)]), dict(zip(kwargs, cast[len(args) :], strict=True)))
    return _cast(maker, result, result_type)


def _fits(value: Any, declared: Any) -> bool:
    """Numba converts any number, and no array."""
    if isinstance(declared, DeclaredArray):
        return _is_any_array(value) and (value.dtype, value.ndim) == declared
    if isinstance(declared, list):
        return isinstance(value, tuple) and len(value) == len(declared) and all(map(_fits, value, declared))
    return declared is None or is_number(value)


def _loss(value: Any, declared: Any) -> int:
    """A signature that needs no conversion is best, and then one whose conversions are safe."""
    if isinstance(declared, list):
        return sum(map(_loss, value, declared))
    if not isinstance(declared, type) or dtype_of(value) == declared:
        return 0
    return 1 if np.can_cast(dtype_of(value), declared) else 100


def _cast(maker: Maker, value: Any, declared: Any) -> Any:
    """Python's own int stays as it is where that is declared, so that it can still be a size."""
    if isinstance(declared, list) and isinstance(value, tuple):
        return tuple(_cast(maker, item, kind) for item, kind in zip(value, declared, strict=True))
    if not isinstance(declared, type) or not is_number(value):
        return value
    is_plain_int = is_python_number(value) and not is_union_number(value) and dtype_of(value) == declared == np.int64
    return value if is_plain_int else maker.call(declared, (value,), {})


def _call_vectorized(maker: Maker, compiled: Any, function: FunctionType, args: _Arguments, kwargs: _Keywords) -> Any:
    if kwargs or len(args) != compiled.nin:
        hint = "Assign its result instead, as in `out[...] = f(x)`."
        raise Unsupported(f"a call of {function.__name__} with more than its inputs", hint=hint)
    operands = [tensor(maker.recorder, arg) for arg in args]
    if loops := declared_types(compiled):
        types, result_type = _loop(function, loops, args, operands)
        operands = [maker.call(np.asarray, (each, kind), {}) for each, kind in zip(operands, types, strict=True)]
    else:
        result_type = _result_type(maker, function, operands)
    arrays = maker.call(np.broadcast_arrays, tuple(operands), {})
    out = maker.call(apply_to_elements, (function, arrays, result_type), {})
    return out if out.ndim else out[()]


def _loop(
    function: FunctionType, loops: list[tuple[list[Any], Any]], args: _Arguments, operands: list[Tensor]
) -> tuple[list[Any], Any]:
    """As for any ufunc, the first to which all are cast safely. Beside an array, only a Python number's kind counts."""
    dtypes = [each.dtype for each in operands]
    strong = [dtype for arg, dtype in zip(args, dtypes, strict=True) if not is_python_number(arg)]
    for position, arg in enumerate(args):
        if strong and is_python_number(arg):
            dtypes[position] = np.result_type(*strong, dtypes[position].type(0).item())
    for types, result_type in loops:
        if all(map(np.can_cast, dtypes, types)):
            return types, result_type
    raise TypeError(f"No signature of {function.__name__} takes {', '.join(map(str, dtypes))}.")


def _result_type(maker: Maker, function: FunctionType, operands: list[Tensor]) -> Any:
    """One that holds all that the function may return, which a trace on numbers of no known value shows."""
    checkpoint = (recorder := maker.recorder).checkpoint()
    numbers = tuple(whole(recorder, recorder.allocate(each.dtype, ()), scalar=True) for each in operands)
    if not is_number(result := maker.call(function, numbers, {})):
        raise TypeError(f"{function.__name__} does not return a number.")
    recorder.roll_back(checkpoint)
    return np.result_type(*map(dtype_of, _cases(result))).type


def widened(maker: Maker, operator: ast.operator, left: Any, right: Any) -> tuple[Any, Any]:
    """Two integers become uint64 if both are unsigned, and else int64. A shift goes by its left operand alone."""
    if not _is_integer(left) or not _is_integer(right):
        return left, right
    deciding = _cases(left) if isinstance(operator, ast.LShift | ast.RShift) else _cases(left) + _cases(right)
    kinds = {"u" if type(each) is int and each >= 2**63 else dtype_of(each).kind for each in deciding}
    if kinds == {"b"} and isinstance(operator, _BITWISE):
        return left, right
    wide = np.uint64 if kinds == {"u"} else np.int64
    return wrapped(maker, left, wide), wrapped(maker, right, wide)


def with_wide_start(args: _Arguments) -> _Arguments:
    """The arguments of the built-in `sum`, which starts from an int64 for an array of narrower integers."""
    if len(args) != 1 or not _is_any_array(args[0]):
        return args
    dtype = args[0].dtype
    return (args[0], np.int64(0)) if dtype.kind in "iu" and dtype.itemsize < 8 else args


def wrapped(maker: Maker, value: Any, kind: type) -> Any:
    """One of NumPy's integer scalars as this other type, which need not hold it. Any other value stays as it is."""
    if not _is_integer(value) or all(is_python_number(each) or dtype_of(each) == kind for each in _cases(value)):
        return value
    return maker.call(kind, (value,), {})


def _is_any_array(value: Any) -> bool:
    """Traced or constant."""
    return is_array(value) or isinstance(value, np.ndarray)


def _is_integer(value: Any) -> bool:
    if type(value) is int:
        return True
    return is_number(value) and all(dtype_of(each).kind in "biu" for each in _cases(value))


def _cases(number: Any) -> list[Any]:
    return [case.value for case in number.cases] if is_union_number(number) else [number]
