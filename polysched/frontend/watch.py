"""What a trace read from outside its arguments, so that a later call can tell whether the trace still holds."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

MISSING = object()
_LIBRARIES = ("builtins", "math", "operator", "_operator", "functools", "itertools", "numpy", "ml_dtypes")


def is_library(module: str | None) -> bool:
    """Whether a module is one whose functions have fixed meanings."""
    return (module or "").partition(".")[0] in _LIBRARIES


@dataclass(frozen=True, eq=False)
class _Itself:
    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value


def _frozen(value: Any) -> object:
    """What `value` is now, in a form that compares equal only to the same."""
    if isinstance(value, tuple | list):
        return type(value), *map(_frozen, value)
    if isinstance(value, dict):
        return type(value), *map(_frozen, value.items())
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, int | float | str | bytes | set | frozenset | range | slice | np.dtype):
        return type(value), repr(value)
    if isinstance(value, MethodType | BuiltinMethodType):
        return _Itself(value.__self__), _Itself(getattr(value, "__func__", None)), value.__name__
    return _Itself(value)


def _is_mutable(value: object) -> bool:
    return (
        any(map(_is_mutable, value)) if isinstance(value, tuple) else isinstance(value, list | dict | set | np.ndarray)
    )


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Watch:
    """Each method reads a value, or gives `MISSING`, and remembers how."""

    def __init__(self) -> None:
        # The getter; what it gave, if giving the very same object proves that nothing changed; and its frozen form.
        self._reads: dict[object, tuple[Callable[[], Any], object, object]] = {}
        self._native: set[FunctionType] = set()

    def is_current(self) -> bool:
        for get, same, frozen in self._reads.values():
            if (value := get()) is not same and _frozen(value) != frozen:
                return False
        return True

    def _read(self, key: object, get: Callable[[], Any]) -> Any:
        value = get()
        if key not in self._reads:
            self._reads[key] = get, object() if _is_mutable(value) else value, _frozen(value)
        return value

    def name(self, namespace: dict[str, Any], name: str) -> Any:
        return self._read((id(namespace), name, "name"), partial(namespace.get, name, MISSING))

    def cell(self, cell: Any) -> Any:
        return self._read(id(cell), partial(_cell_contents, cell))

    def attribute(self, owner: object, name: str) -> Any:
        if is_library(owner.__name__ if isinstance(owner, ModuleType) else None):
            return getattr(owner, name, MISSING)
        return self._read((id(owner), name), partial(getattr, owner, name, MISSING))

    def contents(self, value: object) -> None:
        if _is_mutable(value):
            self._read(id(value), lambda: value)

    def function(self, function: FunctionType) -> None:
        self.attribute(function, "__code__")
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self.attribute(function, name)

    def native(self, function: FunctionType, *arguments: object) -> None:
        """Watch whatever a function that Python itself runs could reach by the names in its code."""
        names = _names(function.__code__)
        self._reachable(list(arguments), names)
        if function in self._native or is_library(function.__module__):
            return
        self._native.add(function)
        self.function(function)
        found = [self.name(function.__globals__, name) for name in names]
        found += [self.cell(cell) for cell in function.__closure__ or ()]
        self._reachable([*found, function.__defaults__, function.__kwdefaults__], names)

    def _reachable(self, roots: list[Any], names: list[str]) -> None:
        seen: dict[int, object] = {}
        while roots:
            if id(value := roots.pop()) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, FunctionType):
                self.native(value)
            elif isinstance(value, MethodType):
                roots += [value.__func__, value.__self__]
                names = sorted({*names, *_names(getattr(value.__func__, "__code__", None))})
            elif isinstance(value, partial):
                roots += [value.func, value.args, value.keywords]
            elif isinstance(value, tuple | list | dict):
                roots += value.values() if isinstance(value, dict) else value
            elif not _is_fixed(value):
                for name in (*names, "__call__"):
                    with suppress(Exception):  # Any property may refuse, and one that does was not read.
                        if hasattr(value, name):
                            roots.append(self.attribute(value, name))


def _is_fixed(value: object) -> bool:
    if isinstance(value, ModuleType | type):
        return is_library(value.__name__ if isinstance(value, ModuleType) else value.__module__)
    return is_library(type(value).__module__) or type(value).__module__.startswith("polysched.frontend")


def _names(code: CodeType | None) -> list[str]:
    if code is None:
        return []
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]
