"""Whose code a function is, and which functions have no effect and a result that follows from their arguments."""

import array
import collections
import operator
import sysconfig
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np

from polysched.arguments.snapshots import known_kind

_LIBRARIES = (
    "builtins",
    "math",
    "cmath",
    "operator",
    "_operator",
    "functools",
    "_functools",
    "itertools",
    "numpy",
    "ml_dtypes",
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

_PURE_BUILTINS = (
    abs, all, any, bin, callable, chr, divmod, format, hash, hex, iter, len, max, min, next, oct, ord, pow, round,
    sorted, sum,
)  # fmt: skip
_PURE_CLASSES = (
    array.array, collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque, Decimal,
    Fraction, SimpleNamespace,
)  # fmt: skip
_NUMPY_MATHEMATICS = tuple(f"numpy.{name}." for name in ("_core", "dtypes", "fft", "lib", "linalg", "ma", "polynomial"))
# NumPy's functions whose names start so touch a file, a clock or a setting.
_NUMPY_EFFECTS = (
    "load", "save", "fromfile", "fromregex", "genfromtxt", "memmap", "open_", "seterr", "setbufsize", "set_", "get",
    "datetime", "printoptions", "info", "show", "DataSource",
)  # fmt: skip
_NUMPY_FUNCTIONS = (FunctionType, BuiltinFunctionType, type, type(np.sum))

# The methods of the built-in containers that change nothing.
READING_METHODS = frozenset([
    "copy", "count", "get", "index", "items", "keys", "values", "tolist", "tobytes", "hex", "decode", "union",
    "intersection", "difference", "symmetric_difference", "isdisjoint", "issubset", "issuperset",
])  # fmt: skip
_VALUES = (str, bytes, int, float, complex, tuple, frozenset, range, slice, Fraction, Decimal, np.generic, np.dtype)


def is_library(module: str | None) -> bool:
    """Whether a module is one whose functions have fixed meanings."""
    return (module or "").partition(".")[0] in _LIBRARIES


def is_library_function(function: FunctionType) -> bool:
    """`functools.wraps` gives a function the `__module__` of another, so its globals have to agree."""
    return is_library(function.__module__) and is_library(function.__globals__.get("__name__"))


def is_user_function(function: object) -> bool:
    """Whether it is written in Python, and is neither Python's own nor of an installed package."""
    return isinstance(function, FunctionType) and is_user_file(function.__code__.co_filename)


def is_user_file(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
    return not (is_installed or file.startswith(("<frozen ", _STANDARD_LIBRARY)))


def is_pure(function: Any) -> bool:
    """For a function or a class. It may still call what it is given, and write to an array that it is given."""
    if isinstance(function, np.ufunc):
        return not function.__name__.endswith("(vectorized)")  # That of `np.frompyfunc` calls any function.
    if isinstance(function, operator.itemgetter | operator.attrgetter):
        return True
    if not isinstance(function, _NUMPY_FUNCTIONS):
        return False
    # One that a library has made, as `singledispatch` does, has state in its cells.
    if isinstance(function, FunctionType) and (
        not is_library_function(function) or "<locals>" in function.__qualname__
    ):
        return False
    owner = function.__self__ if isinstance(function, BuiltinFunctionType) else None
    if not isinstance(owner, ModuleType | NoneType):
        return is_pure(owner) and (isinstance(owner, type) or function.__name__ != "at")
    module = str(function.__module__)
    if module == "builtins":
        return function not in (type, super) if isinstance(function, type) else function in _PURE_BUILTINS
    if module.startswith("numpy"):
        is_mathematics = module == "numpy" or f"{module}.".startswith(_NUMPY_MATHEMATICS)
        has_effect = function.__name__.lstrip("_").startswith(_NUMPY_EFFECTS)
        return is_mathematics and not has_effect and function is not np.isscalar  # That one would see the proxy.
    return is_library(module) or function in _PURE_CLASSES


def only_reads(owner: object, method: str) -> bool:
    """For a built-in method. That of an array counts if it is called on a read-only view."""
    kind = known_kind(owner)
    if kind in (np.ndarray, np.generic):
        return method not in ("tofile", "dump", "setflags", "resize")
    return kind in _VALUES or (kind is not None and method in READING_METHODS)


def public_name(function: object) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None)
    return f"{module}.{name}" if is_library(module) and module != "builtins" else name
