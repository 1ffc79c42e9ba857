"""Imports that happen on first use, so that a process loads only what its calls need.

    with lazy_imports():
        import networkx as nx

        from polysched.views.plot import Plot

mypy, import-linter and editors see ordinary imports. At run time each name is a stand-in, which imports its module when
it is first called or asked for an attribute. So a name must be a module, a function, or a class that is only called or
named in postponed annotations. For a constant, `isinstance`, `match` or `except`, import the module and use a dot.

Any module may thus be imported in the middle of a call. Its body must not use isl, whose lock the caller may hold.
"""

import builtins
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

from polysched.process.forks import POSTPONED, importing


class _StandIn:
    """For `from module import name`, or with no name for `import module`."""

    def __init__(self, module: str, name: str | None) -> None:
        self.__module, self.__name = module, name
        self.__loaded: ModuleType | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__imported__()(*args, **kwargs)

    def __getattr__(self, attribute: str) -> Any:
        # Tools that go through a module's names ask each for `__wrapped__` and the like, which is no use of it.
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(self.__imported__(), attribute)

    def __imported__(self) -> Any:
        if self.__loaded is None:
            with importing():
                self.__loaded = __import__(self.__module, fromlist=[self.__name] if self.__name else [])
        return getattr(self.__loaded, self.__name) if self.__name else self.__loaded


@contextmanager
def lazy_imports() -> Iterator[None]:
    """The import statements of this block bind stand-ins. Those of any other module or thread work as usual."""
    namespace = sys._getframe(2).f_globals  # Past the frame of the context manager's `__enter__`.

    def postpone(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if globals is not namespace:
            return usual(name, globals, locals, fromlist, level)
        if fromlist:
            return SimpleNamespace(**{member: _StandIn(name, member) for member in fromlist})
        if "." in name:
            raise ImportError(f"a lazy import of {name} has to be written as `from package import module`")
        return _StandIn(name, None)

    with POSTPONED:
        usual, builtins.__import__ = builtins.__import__, postpone
        try:
            yield
        finally:
            builtins.__import__ = usual


def export_lazily(namespace: dict[str, Any]) -> None:
    """Let a package's users get the real object for each of its stand-ins, on first use (PEP 562)."""
    stand_ins = {name: namespace.pop(name) for name, value in list(namespace.items()) if type(value) is _StandIn}

    def load(name: str) -> Any:
        if name not in stand_ins:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return namespace.setdefault(name, stand_ins[name].__imported__())

    namespace["__getattr__"] = load
    namespace["__dir__"] = lambda: sorted({*namespace, *stand_ins})
