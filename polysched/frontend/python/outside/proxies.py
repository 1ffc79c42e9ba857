"""A proxy: an object that takes the place of another, and reports to a handler all that is done to it."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

from polysched.frontend.python.outside.guards import MISSING
from polysched.frontend.python.outside.purity import is_user_function
from polysched.frontend.tracing.tracers import INFIX

_READING = (
    "bool", "len", "index", "int", "float", "complex", "hash", "str", "repr", "format", "iter", "reversed", "contains",
    "getitem", "round", "trunc", "floor", "ceil", "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne",
    "divmod", "rdivmod", "array", *INFIX, *(f"r{name}" for name in INFIX),
)  # fmt: skip
_OTHERS = (
    "call", "next", "setitem", "delitem", "enter", "exit", "array_ufunc", "array_function",
    *(f"i{name}" for name in INFIX),
)  # fmt: skip

# The methods that Python and NumPy call unasked, and those of them that by convention change nothing.
READING_SPECIALS = frozenset(f"__{name}__" for name in _READING)
_SPECIALS = READING_SPECIALS | {f"__{name}__" for name in _OTHERS}


class ProxyHandler(Protocol):
    # The built-ins of the code that sees only proxies.
    builtins: dict[str, Any]

    def on_attribute(self, target: object, name: str) -> Any: ...
    def on_assignment(self, target: object, name: str, value: object) -> None: ...
    def on_special(self, target: object, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class Proxy:
    __slots__ = ("_link",)

    def __getattribute__(self, name: str) -> Any:
        target, handler = _link(self)
        if name == "__class__" and sys._getframe(1).f_builtins is not handler.builtins:
            return type(self)  # `isinstance` asks, and needs a real class.
        return handler.on_attribute(target, name)

    def __setattr__(self, name: str, value: object) -> None:
        target, handler = _link(self)
        handler.on_assignment(target, name, value)


def proxy(target: object, handler: ProxyHandler) -> Proxy:
    kind = type(target)
    methods = {name: class_attribute(kind, name) for name in _SPECIALS}
    present = frozenset(name for name, method in methods.items() if method is not MISSING and method is not None)
    made: Proxy = object.__new__(_class_with(kind.__name__, present))
    object.__setattr__(made, "_link", (target, handler))
    return made


def class_attribute(kind: type, name: str) -> Any:
    """What the nearest class that defines `name` holds under it, or `MISSING`. No descriptor runs."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def has_hooks(kind: type) -> bool:
    """Whether code of the user's runs when Python or NumPy merely looks at an instance."""
    names = {*_SPECIALS, "__missing__", "__getattr__", "__getattribute__"}
    return any(is_user_function(vars(base)[name]) for base in kind.__mro__ for name in names.intersection(vars(base)))


def _link(value: Proxy) -> tuple[object, ProxyHandler]:
    link: tuple[object, ProxyHandler] = object.__getattribute__(value, "_link")
    return link


@lru_cache(256)
def _class_with(name: str, specials: frozenset[str]) -> type[Proxy]:
    def reporting(special: str) -> Callable[..., Any]:
        def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
            target, handler = _link(self)
            return handler.on_special(target, special, args, kwargs)

        return method

    return type(name, (Proxy,), {"__slots__": (), **{special: reporting(special) for special in specials}})
