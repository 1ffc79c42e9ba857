"""The table of what can be done to a tracer: a handler for each function, operator, method and attribute.

A handler takes the recorder and then the call's arguments, and records the operations that give NumPy's or Python's
result. Its key is the function that the user calls, ".name" for a method or an attribute of an array, or ".name =" for
an assignment to one:

    @handles(np.flip)
    def _flip(recorder, m, axis=None): ...

The table starts empty. A key that is missing loads the modules of handlers, one after another, until one has it.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from polysched.process.forks import importing

Handler = Callable[..., Any]
_H = TypeVar("_H", bound=Handler)

# The modules of handlers that a lookup may need, the most used first.
_MODULES = [
    "python.numbers.operator_dispatch", "numpy.shaping", "numpy.reducing", "numpy.indexing", "numpy.creation",
    "numpy.einsum", "python.control.iterables", "python.numbers.scalar_functions", "python.control.aggregates",
    "python.control.union_calls", "numpy.joining", "numpy.composites", "numpy.positions", "numpy.numerical",
    "numpy.tables", "numpy.linear_algebra", "numpy.flat", "numpy.editing", "numpy.strides", "tracing.from_data",
    "numpy.dtype_views", "numpy.complex_numbers", "python.numbers.complex_arithmetic", "python.numbers.math_composites",
]  # fmt: skip


class _Table(dict[object, Handler]):
    def __missing__(self, key: object) -> Handler:
        is_pythons = getattr(key, "__module__", None) in ("builtins", "itertools", "math", "cmath")
        for module in _MODULES:
            if module.startswith("python.") or not is_pythons:
                _load(module)
                if key in self:
                    return self[key]
        raise KeyError(key)


@cache
def _load(module: str) -> None:
    with importing():
        import_module(f"polysched.frontend.{module}")


HANDLERS = _Table()
# The functions that are handled even when all of their arguments are constants.
ALWAYS: set[object] = set()
# The keys that are attributes, and not methods.
ATTRIBUTES: set[object] = set()
# A subscript on one of these objects is a call of the handler of its type.
INDEX_TRICKS = tuple(map(type, (np.r_, np.c_, np.mgrid, np.ogrid)))


def handles(*keys: object, bind: Any = None, always: bool = False, attribute: bool = False) -> Callable[[_H], _H]:
    """Register a handler. One that serves several functions tells them apart by `bind`, its first argument."""

    def register(handler: _H) -> _H:
        HANDLERS.update(dict.fromkeys(keys, handler if bind is None else partial(handler, bind)))
        ALWAYS.update(keys if always else ())
        ATTRIBUTES.update(keys if attribute else ())
        return handler

    return register


def handler_of(key: object) -> Handler | None:
    """Any object may be asked for. Use this, and not `in` or `get`, which see only what has been loaded."""
    if isinstance(key, np.ufunc) and key.signature is None:  # All elementwise ufuncs share one: see `call_ufunc`.
        return None
    with suppress(KeyError):
        return HANDLERS[key] if isinstance(key, Hashable) else None
    return None
