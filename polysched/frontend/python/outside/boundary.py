"""Values on their way to code that Python runs by itself, where the interpreter cannot see what is read.

A value passes as it is if its snapshot holds all that such code could learn from it. Any other object goes as a
proxy, and a container that holds one as a copy with the proxy inside:

    [1.5, TABLE, config]    ->    [1.5, TABLE, <proxy for config>]

`wrap` does this for a function that is known to be pure. `lend` does it for code that may do anything, which also
gets copies and read-only views of all that it could change.
"""

import array
import copy
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from types import GenericAlias, NotImplementedType, UnionType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from polysched.arguments.buffers import describe
from polysched.arguments.copies import filled
from polysched.arguments.snapshots import Identity, frozen, is_bound, is_settled, known_kind, parts
from polysched.frontend.python.outside.numba_objects import without_numba
from polysched.frontend.python.outside.proxies import Proxy, ProxyHandler, has_hooks, proxy
from polysched.frontend.python.outside.purity import is_pure, is_user_function
from polysched.frontend.tracing.handlers import INDEX_TRICKS
from polysched.frontend.tracing.tracers import Method, Tracer

_ATOMS = frozenset([int, float, complex, bool, str, bytes, type(None)])
_TRACERS = (Tracer, Method, Proxy)
_STATELESS = (type(np.s_), np.finfo, np.iinfo, np.dtype, np.errstate, UnionType, GenericAlias, NotImplementedType)
_COPIED = (tuple, list, dict, set, frozenset, slice)


class Boundary:
    """`traced` gives what the function has in place of a value, which for most arrays from outside is a tracer."""

    def __init__(self, handler: ProxyHandler, traced: Callable[[Any], Any], is_own: Callable[[object], bool]) -> None:
        self._handler, self._traced, self._is_own = handler, traced, is_own
        self._proxies: dict[int, Proxy] = {}
        # By the `id` of a copy: the copy, and what it was made from.
        self._copies: dict[int, tuple[object, object]] = {}
        # By the `id` of an original: the copy that is out on loan, and its snapshot.
        self._loans: dict[int, tuple[object, object]] = {}

    def unwrap(self, value: Any) -> Any:
        """The original of a proxy or a copy, or what the trace has in its place."""
        if id(value) in self._copies:
            value = self._copies[id(value)][1]
        return self._traced(without_numba(value))

    def unwrap_all(self, value: Any) -> Any:
        """`unwrap`, for all that a new container holds too."""
        if (found := self.unwrap(value)) is not value or not _is_copied(value):
            return found
        items = _items(value)
        originals = [self.unwrap_all(item) for item in items]
        return value if _are_same(originals, items) else _rebuilt(value, originals)

    def wrap(self, value: Any) -> Any:
        if type(value) in _ATOMS or isinstance(value, Tracer):
            return value
        value = self.unwrap(value)
        if _is_copied(value):
            items = _items(value)
            wrapped = [self.wrap(item) for item in items]
            if isinstance(value, list) and self._is_own(value):
                value[:] = items = wrapped  # An iterator over a copy would miss what is appended later.
            return value if _are_same(wrapped, items) else self._copy(_rebuilt(value, wrapped), value)
        if _is_stateless(value) or (isinstance(value, Iterator) and self._is_own(value)):
            return value
        return value if self._is_transparent(value) else self.proxy(value)

    def _is_transparent(self, value: object) -> bool:
        if isinstance(value, partial) or is_bound(value) or (type(value) is not np.ndarray and has_hooks(type(value))):
            return False
        found = [] if isinstance(value, Enum) else parts(value)
        return found is not None and _are_same([self.wrap(part) for part in found], found)

    def lend(self, value: Any) -> Any:
        if type(value) in _ATOMS or isinstance(value, _TRACERS):
            return value
        value = self.unwrap(value)
        if id(value) in self._loans:
            return self._loans[id(value)][0]
        if _is_stateless(value):
            return value
        if not _is_plain(value):
            return self.proxy(value)
        if type(value) in (list, dict, set):
            # It is entered while still empty, since it may hold itself.
            self._loans[id(value)] = (lent := type(value)()), None
            fill(lent, _rebuilt(value, [self.lend(item) for item in _items(value)]))
            return self._loan(lent, value)
        if _is_copied(value):
            items = _items(value)
            given = [self.lend(item) for item in items]
            return value if _are_same(given, items) else self._copy(_rebuilt(value, given), value)
        if isinstance(value, bytearray | array.array):
            return self._loan(copy.copy(value), value)
        if isinstance(value, np.ndarray | np.void | memoryview) and self.wrap(value) is value:
            # `ufunc.at` writes even to a read-only array. The `base` of a plain view would lead to other elements.
            if type(value) is np.ndarray and not value.dtype.hasobject and (layout := describe(value)):
                return self._loan(as_strided(filled([layout], [value])[0], writeable=False), value)
            return self._loan(read_only(value), value)
        return value if is_settled(value) and self._is_transparent(value) else self.proxy(value)

    def proxy(self, value: object) -> Proxy:
        if id(value) not in self._proxies:
            self._proxies[id(value)] = self._copy(proxy(value, self._handler), value)
        return self._proxies[id(value)]

    def end_loans(self) -> list[tuple[object, object]]:
        """Each original whose copy has been changed, with that copy."""
        loans, self._loans = self._loans.values(), {}
        return [(self.unwrap(lent), lent) for lent, before in loans if before and before != _shallow_snapshot(lent)]

    def _copy(self, made: Any, original: object) -> Any:
        self._copies[id(made)] = made, original
        return made

    def _loan(self, lent: object, original: object) -> Any:
        self._loans[id(original)] = lent, _shallow_snapshot(lent)
        return self._copy(lent, original)


def read_only(value: Any) -> Any:
    """For a function that might write to its arguments."""
    if type(value) is tuple:
        return tuple(map(read_only, value))
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    elif isinstance(value, np.void):
        return read_only(np.asarray(value))[()]
    return value.toreadonly() if isinstance(value, memoryview) else value


def fill(container: Any, contents: Any) -> None:
    """Give a list, a dict or a set these contents."""
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _is_stateless(value: object) -> bool:
    """Whether it has no state that could change, and so needs no guard."""
    if isinstance(value, type) and issubclass(value, BaseException):
        return True
    return isinstance(value, (*_TRACERS, *_STATELESS)) or type(value) in INDEX_TRICKS or is_pure(value)


def _is_plain(value: object) -> bool:
    """Whether it is of a known kind, to which its class adds nothing of the user's but names of fields or members."""
    kind, known = type(value), known_kind(value)
    if known is None:
        return False
    if kind is known or kind.__module__.startswith(("numpy", "ml_dtypes")):
        return True
    generated = ("__new__", "__annotate_func__")
    members = [member for base in kind.__mro__ for name, member in vars(base).items() if name not in generated]
    functions = [getattr(member, "fget", getattr(member, "__func__", member)) for member in members]
    return (issubclass(kind, Enum) or is_named_tuple(kind)) and not any(map(is_user_function, functions))


def is_named_tuple(kind: type) -> bool:
    """Whether making one runs no code of the user's."""
    return kind.__bases__ == (tuple,) and "_fields" in vars(kind)


def _is_copied(value: object) -> bool:
    kind = type(value)
    return kind in _COPIED or (isinstance(value, tuple) and is_named_tuple(kind) and not has_hooks(kind))


def _items(container: Any) -> list[Any]:
    return parts(container) or []


def _rebuilt(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        return dict(zip(items[::2], items[1::2], strict=True))
    if isinstance(container, tuple):
        return tuple.__new__(type(container), items)
    return slice(*items) if isinstance(container, slice) else type(container)(items)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))


def _shallow_snapshot(lent: Any) -> object:
    """Changes when the object itself does, whatever becomes of what it holds."""
    return (len(lent), *map(Identity, _items(lent))) if type(lent) in _COPIED else frozen(lent)
