"""Numba's objects, known by what they expose, so that Numba is neither required nor imported."""

from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

_SCALAR_TYPES = ("Boolean", "Integer", "Float", "Complex")


class DeclaredArray(NamedTuple):
    dtype: np.dtype[Any]
    ndim: int


def python_function(compiled: object) -> FunctionType | None:
    """The function under `jit`, `njit` or `vectorize`. None for any other value."""
    kind = type(compiled)
    if not callable(compiled) or isinstance(compiled, type | FunctionType) or not kind.__dictoffset__:
        return None
    dispatcher: Any = compiled._dispatcher if is_vectorized(compiled) else compiled  # type: ignore[attr-defined]
    function = object.__getattribute__(dispatcher, "__dict__").get("py_func")
    return function if isinstance(function, FunctionType) else None


def is_vectorized(compiled: object) -> bool:
    return _is_numbas(type(compiled), ("DUFunc",))


def without_numba(value: Any) -> Any:
    """`range` for `prange`, and for `numba.float32` or the like NumPy's type, which is a dtype and a cast too."""
    if type(value) is type and _is_numbas(value, ("prange",)):
        return range
    return np.dtype(value.name).type if _is_numbas(type(value), _SCALAR_TYPES) else value


def declared_types(compiled: Any) -> list[tuple[list[Any], Any]]:
    """The types of the arguments and of the result, for each signature that its decorator was given.

    A scalar's is NumPy's type, an array's a `DeclaredArray`, a tuple's the list of its items', and any other None.
    """
    if is_vectorized(compiled):
        loops = [text.split("->") for text in compiled.types] if compiled._frozen else []
        return [([np.dtype(code).type for code in inputs], np.dtype(output).type) for inputs, output in loops]
    signatures = [] if getattr(compiled, "_can_compile", True) else compiled.nopython_signatures
    return [(list(map(_declared, each.args)), _declared(each.return_type)) for each in signatures]


def _declared(kind: Any) -> Any:
    if _is_numbas(type(kind), ("Array",)) and _is_numbas(type(kind.dtype), _SCALAR_TYPES):
        return DeclaredArray(np.dtype(kind.dtype.name), kind.ndim)
    if _is_numbas(type(kind), ("Tuple", "UniTuple")):
        return list(map(_declared, kind.types))
    return without_numba(kind) if _is_numbas(type(kind), _SCALAR_TYPES) else None


def _is_numbas(kind: Any, names: tuple[str, ...]) -> bool:
    return kind.__name__ in names and str(kind.__module__).partition(".")[0] == "numba"
