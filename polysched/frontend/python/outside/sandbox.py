"""Code that Python runs by itself while tracing: a function without source, a property, a special method.

The function runs as a clone that has the same instructions, and whose globals, cells and arguments are all lent by the
`Boundary`. So it holds only plain values, pure functions and proxies. What it does to a proxy arrives here, and is
guarded, or run in the same way, or refused:

    def f(x):                     np             a proxy, from which `exp` is read, guarded and handed over
        y = np.exp(x) * cfg.gain  cfg            a proxy, from which `gain` is read and guarded
        return y + time.time()    time.time      a proxy, whose call is refused

The properties and special methods of installed packages are not run so. They are taken to only read, and are guarded by
calling them again.
"""

import builtins
import copy
import dataclasses
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import EnumType
from functools import _lru_cache_wrapper, cached_property, partial
from inspect import ismemberdescriptor
from itertools import islice
from types import CellType, FunctionType, MethodType
from typing import Any, NoReturn, Protocol

import numpy as np

from polysched.arguments.snapshots import frozen, is_bound, known_kind
from polysched.errors import Unsupported
from polysched.frontend.python.outside.boundary import Boundary, fill, is_named_tuple
from polysched.frontend.python.outside.guards import MISSING, Guards
from polysched.frontend.python.outside.numba_objects import python_function
from polysched.frontend.python.outside.proxies import READING_SPECIALS, Proxy, class_attribute
from polysched.frontend.python.outside.purity import is_pure, is_user_function, only_reads, public_name
from polysched.frontend.python.syntax.bytecode import global_names, unseen_construct
from polysched.frontend.tracing.queries import is_array, is_traced
from polysched.frontend.tracing.tracers import Closure, Size, Tracer

_MOST_ITEMS = 100_000
# The interpreter answers these, since Python would see the tracer or the proxy itself.
TYPE_QUERIES = (isinstance, issubclass, type, np.isscalar)
# These only fetch from a container, whose snapshot then says all.
_FETCHING = ("__len__", "__iter__", "__reversed__", "__getitem__", "get", "keys", "values", "items", "copy")

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]


class Caller(Protocol):
    def call(self, function: Any, args: _Arguments, kwargs: _Keywords) -> Any: ...
    def check_mutable(self, value: object) -> None: ...
    def check_assignable(self, container: object) -> None: ...
    def consume(self, value: Any) -> Any: ...
    def own(self, value: Any) -> Any: ...
    def owns(self, value: object) -> bool: ...


class Sandbox:
    """`run` and `attribute` take and give the interpreter's values. The private methods work on lent ones."""

    def __init__(self, guards: Guards, caller: Caller, traced: Callable[[Any], Any]) -> None:
        self._guards, self._caller = guards, caller
        self.boundary = Boundary(self, traced, caller.owns)
        self.builtins: dict[str, Any] = {"__import__": self._import, "__build_class__": builtins.__build_class__}
        # The rest lasts for one outermost run. Each clone comes with the variables that it had at first.
        self._depth = 0
        self._clones: dict[FunctionType, tuple[FunctionType, list[object]]] = {}
        self._made: dict[int, set[str]] = {}
        self._refusal: Unsupported | None = None

    def run(self, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        with self._running():
            result = self._call(function, tuple(map(self._lend, args)), self._lend_each(kwargs))
        return self.boundary.unwrap_all(result)

    def attribute(self, owner: object, name: str) -> Any:
        """`MISSING` if there is none."""
        if (getter := self._user_getter(owner, name)) is None:
            return self._plain_attribute(owner, name)
        return self.boundary.unwrap_all(self._run_getter(owner, name, *getter))

    def _plain_attribute(self, owner: object, name: str) -> Any:
        """What an object of the trace's own holds needs no guard, but what its class holds does."""
        if not self._caller.owns(owner):
            return self._guards.attribute(owner, name)
        member = class_attribute(type(owner), name)
        if _is_stored(owner, name) or member is MISSING or ismemberdescriptor(member):
            return getattr(owner, name, MISSING)
        self._guards.result(class_attribute, type(owner), name)
        if isinstance(member, cached_property):
            return self._cached(owner, name, self._caller.call(member.func, (owner,), {}))
        return getattr(owner, name, MISSING)

    def _cached(self, owner: object, name: str, value: Any) -> Any:
        """Store what a `cached_property` has computed from data. A number is not worth a change in a loop or branch."""
        if is_array(value):
            self._caller.check_assignable(owner)
        with suppress(Unsupported):
            if is_traced(value):
                self._caller.check_mutable(owner)
                vars(owner)[name] = value
        return value

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        except Unsupported as refusal:
            self._refusal = self._refusal or refusal
            raise
        finally:
            self._depth -= 1
            if not self._depth:
                self._finish()

    def _finish(self) -> None:
        clones, refusal, changed = self._clones, self._refusal, self.boundary.end_loans()
        self._clones, self._made, self._refusal = {}, {}, None
        if refusal is not None:
            raise refusal  # Even if the code has caught it.
        for clone, before in clones.values():
            if len(after := _variables(clone)) != len(before) or any(map(operator.is_not, after, before)):
                raise _Change(f"assigning to a global or nonlocal variable, in {clone.__name__},")
        for original, lent in changed:
            try:
                self._caller.check_mutable(original)
            except Unsupported as error:
                raise _Change(error.construct) from None
            fill(original, self.boundary.unwrap_all(copy.copy(lent)))

    def _lend(self, value: Any) -> Any:
        if isinstance(value, Iterator) and self._caller.owns(value):
            return map(self._lend, self._caller.consume(value))
        return self.boundary.lend(value)

    def _lend_each(self, values: Mapping[str, Any]) -> _Keywords:
        return {name: self._lend(value) for name, value in values.items()}

    def _clone(self, function: FunctionType) -> FunctionType:
        if function in self._clones:
            return self._clones[function][0]
        guards, code = self._guards, function.__code__
        guards.function(function)
        found = {name: guards.global_name(function, name) for name in global_names(code)}
        names = self._lend_each({name: value for name, value in found.items() if value is not MISSING})
        names |= {"__builtins__": self.builtins, "__name__": function.__globals__.get("__name__")}
        if found.get("super") is super:
            names["super"] = self._super
        values = list(map(guards.cell, function.__closure__ or (), code.co_freevars))
        cells = tuple(CellType() if value is MISSING else CellType(self._lend(value)) for value in values)
        clone = FunctionType(code, names, function.__name__, self._lend(function.__defaults__), cells)
        clone.__kwdefaults__ = self._lend(function.__kwdefaults__)
        self._clones[function] = clone, _variables(clone)
        return clone

    def _import(self, name: str, scope: object = None, local: object = None, names: Any = (), level: int = 0) -> Any:
        if level:
            raise Unsupported("a relative import in a function whose source cannot be read")
        return self._lend(__import__(name, fromlist=names))

    def _super(self, *args: Any) -> Any:
        frame = sys._getframe(1)
        args = args or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        return self._lend(super(*map(self.boundary.unwrap, args)))

    def _call(self, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        """`function` is the original."""
        if type(function) is partial:
            given = (*map(self._lend, function.args), *args)
            return self._call(self.boundary.unwrap(function.func), given, self._lend_each(function.keywords) | kwargs)
        if is_pure(function):
            return function(*args, **kwargs)
        if is_bound(function):
            return self._call_method(function, args, kwargs)
        if isinstance(function, FunctionType):
            if construct := unseen_construct(function.__code__, is_traced((args, kwargs))):
                raise Unsupported(f"{construct}, in a function whose source cannot be read,")
            return self._clone(function)(*args, **kwargs)
        if function is getattr or function is hasattr or function is vars or function is repr:
            if not is_traced(args[0]):
                return args[0].__dict__ if function is vars else function(*args)
            return self._caller.call(function, args, kwargs)
        if any(function is query for query in TYPE_QUERIES):
            asked = (self.boundary.unwrap(args[0]), *self.boundary.unwrap_all(args[1:]))
            return self._lend(self._caller.call(function, asked, kwargs))
        return self._call_object(function, args, kwargs)

    def _call_method(self, method: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        owner, name = self.boundary.unwrap(method.__self__), getattr(method, "__name__", "")
        if name in READING_SPECIALS and method == getattr(owner, name, None):
            return self.on_special(owner, name, args, kwargs)
        if isinstance(method, MethodType):
            return self._call(method.__func__, (self._lend(owner), *args), kwargs)
        if isinstance(owner, np.ndarray) and self.boundary.wrap(owner) is owner:
            return self._lend(
                self._caller.call(method, self.boundary.unwrap_all(args), self.boundary.unwrap_all(kwargs))
            )
        if not isinstance(lent := self._lend(owner), Proxy):
            return getattr(lent, name)(*args, **kwargs)
        if name == "__init__" and method.__objclass__ is object:
            return None
        if not only_reads(owner, name):
            raise (_Change if known_kind(owner) else Unsupported)(f"a call of {public_name(method)}")
        if isinstance(owner, np.ndarray):
            raise Unsupported(f"the method .{name} of this {type(owner).__name__}")
        return self._read(owner, name, args, kwargs)

    def _call_object(self, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        kind = type(function)
        if isinstance(function, Closure):
            return self._lend(function(*self.boundary.unwrap_all(args), **self.boundary.unwrap_all(kwargs)))
        if python_function(function):
            return self._lend(self._caller.call(function, *self.boundary.unwrap_all((args, kwargs))))
        if isinstance(function, _lru_cache_wrapper) and function.cache_info().maxsize != 0:
            args = tuple(operator.index(arg) if isinstance(arg, Size) else arg for arg in args)
            return self._guarded_call(function, args, kwargs)
        if isinstance(function, _lru_cache_wrapper) or kind.__module__ == "polysched.jitted.function":
            return self._call(self._guards.attribute(function, "__wrapped__"), args, kwargs)
        if kind is np.vectorize:
            settings = (self._guards.attribute(function, key) for key in ("pyfunc", "otypes", "excluded", "signature"))
            pyfunc, otypes, excluded, signature = map(self._lend, settings)
            return np.vectorize(pyfunc, otypes, "", excluded, signature=signature)(*args, **kwargs)
        if kind is EnumType:
            return self._guarded_call(function, args, kwargs)
        if isinstance(class_attribute(kind, "__call__"), FunctionType):
            return self._call(self._guards.attribute(kind, "__call__"), (self._lend(function), *args), kwargs)
        if isinstance(function, type) and is_named_tuple(function):
            return self._lend(function(*args, **kwargs))
        if isinstance(function, type) and class_attribute(function, "__new__") is object.__new__:
            made: object = object.__new__(function)
            if _only_stores(function):  # A frozen dataclass fills itself in by a way that a proxy cannot report.
                made = function(*args, **kwargs)
                self._made[id(made)] = {field.name for field in dataclasses.fields(made)}
            else:
                self._made[id(made)] = set()
                self._lend(made).__init__(*args, **kwargs)
            return self._lend(self._caller.own(made))
        raise Unsupported(f"a call of {public_name(function)}")

    def _guarded_call(self, function: Callable[..., Any], args: _Arguments, kwargs: _Keywords) -> Any:
        """Call what only reads, and have each later call of the program call it again."""
        if is_traced((args, kwargs)):
            raise Unsupported(f"a call of {public_name(function)} on a traced value")
        args, kwargs = self.boundary.unwrap_all((args, kwargs))
        return self._lend(self._guards.result(function, *args, **kwargs))

    def _read(self, owner: Any, name: str, args: _Arguments, kwargs: _Keywords) -> Any:
        """A method that is not the user's, and that changes nothing."""
        is_iteration = name in ("__iter__", "__reversed__")
        if known_kind(owner) and name in _FETCHING:
            found = getattr(owner, name)(*args, **kwargs)
            return map(self._lend, found) if is_iteration else self._lend(found)
        if is_iteration:
            return iter(self._guarded_call(_listed, (self._lend(owner), name), {}))
        return self._guarded_call(getattr(type(owner), name), (self._lend(owner), *args), kwargs)

    def _user_getter(self, owner: object, name: str) -> tuple[Any, _Arguments] | None:
        """The function of the user's that gives this attribute, if there is one, and what it is called with."""
        kind = type(owner)
        member = class_attribute(kind, name)
        if member is MISSING:
            fallback = class_attribute(kind, "__getattr__")
            if not is_user_function(fallback) or self._guards.result(_is_stored, owner, name):
                return None
            return self._guards.attribute(kind, "__getattr__"), (owner, name)
        if type(member) is property and is_user_function(member.fget):
            return self._guards.result(class_attribute, kind, name).fget, (owner,)
        if not is_user_function(getter := class_attribute(type(member), "__get__")):
            return None
        if class_attribute(type(member), "__set__") is MISSING and self._guards.result(_is_stored, owner, name):
            return None
        return getter, (self._guards.result(class_attribute, kind, name), owner, kind)

    def _run_getter(self, owner: object, name: str, getter: Any, args: _Arguments) -> Any:
        def get() -> Any:
            with self._running(), suppress(AttributeError):
                return self._call(getter, tuple(map(self._lend, args)), {})
            return MISSING

        refusal = self._refusal
        try:
            return get()
        except _Change:
            # It may work out its value when it is first read, and keep it. Then it only reads from now on.
            self._refusal, first = refusal, getattr(owner, name, MISSING)
            if frozen(first) != frozen(self.boundary.unwrap_all(again := get())):
                raise
            return again

    def on_attribute(self, target: object, name: str) -> Any:
        with self._running():
            if name in self._made.get(id(target), ()):
                return getattr(target, name)
            if name in ("__array_interface__", "__array_struct__"):
                if _shows_only_memory(target):
                    raise Unsupported(f"an array made from a {type(target).__name__}")
                value = MISSING  # NumPy would read the memory behind it, with no guard.
            elif getter := self._user_getter(target, name):
                value = self._run_getter(target, name, *getter)
                if value is not MISSING:
                    return value
            else:
                value = self._plain_attribute(target, name)
            if value is MISSING:
                raise AttributeError(f"A {type(target).__name__} has no attribute {name!r}.")
            return self._lend(value)

    def on_assignment(self, target: object, name: str, value: object) -> None:
        with self._running():
            kind = type(target)
            is_stored = kind.__setattr__ is object.__setattr__ and not isinstance(class_attribute(kind, name), property)
            if is_array(value) and is_stored and self.boundary.unwrap(self.attribute(target, name)) is value:
                return  # As after `target.name += 1`.
            if id(target) not in self._made or not is_stored:
                raise _Change(f"assigning to the attribute .{name} of a {kind.__name__}")
            self._made[id(target)].add(name)
            setattr(target, name, value)

    def on_special(self, target: Any, name: str, args: _Arguments, kwargs: _Keywords) -> Any:
        with self._running():
            kind = type(target)
            method = class_attribute(kind, name)
            if name == "__call__":
                return self._call(target, args, kwargs)
            if isinstance(target, Iterator) and name in ("__iter__", "__next__", "__getitem__"):
                raise Unsupported("changing or reusing an iterator from outside this loop, branch or function")
            is_lookup = name == "__getitem__" and method is dict.__getitem__
            on_missing = class_attribute(kind, "__missing__")
            if is_lookup and is_user_function(on_missing) and not dict.__contains__(target, *args):
                name, method = "__missing__", on_missing
            if is_user_function(method) or (isinstance(method, FunctionType) and id(target) in self._made):
                # A dict compares a proxy with the keys that it holds, which are not lent.
                given = tuple(map(self._lend, args)) if name in READING_SPECIALS else args
                result = self._call(self._guards.attribute(kind, name), (self._lend(target), *given), kwargs)
                # A generator must not run later, when nothing looks at what it changes.
                return iter(_listed(result)) if name in ("__iter__", "__reversed__") else result
            if method is object.__hash__ or method is object.__eq__:
                return method(target, *map(self.boundary.unwrap, args))
            if name not in READING_SPECIALS:
                _refuse(target, name)
            if any(isinstance(arg, Tracer) for arg in args) and name not in ("__getitem__", "__contains__"):
                return NotImplemented
            return self._read(target, name, args, kwargs)


class _Change(Unsupported):
    """The code changes something outside itself."""


def _only_stores(kind: type) -> bool:
    """Whether it is a dataclass that runs no code of the user's when one is made."""
    if not dataclasses.is_dataclass(kind) or hasattr(kind, "__post_init__"):
        return False
    code = getattr(class_attribute(kind, "__init__"), "__code__", None)
    is_generated = code is not None and "__dataclass_builtins_object__" in code.co_freevars
    has_factories = any(field.default_factory is not dataclasses.MISSING for field in dataclasses.fields(kind))
    return is_generated and class_attribute(kind, "__dataclass_params__").frozen and not has_factories


def _refuse(target: object, method: str) -> NoReturn:
    if method.startswith(("__array", "__e")):
        raise Unsupported(f"this use of a {type(target).__name__}")
    raise _Change(f"changing a {type(target).__name__} from outside this function")


def _listed(values: Any, method: str = "__iter__") -> tuple[Any, ...]:
    items = tuple(islice(getattr(values, method)(), _MOST_ITEMS + 1))
    if len(items) > _MOST_ITEMS:
        raise Unsupported(f"going through more than {_MOST_ITEMS} items")
    return items


def _shows_only_memory(value: Any) -> bool:
    """Whether NumPy would make an array of it by its address, which a proxy does not have."""
    if hasattr(type(value), "__array__"):
        return False
    with suppress(TypeError), memoryview(value):
        return True
    return hasattr(value, "__array_interface__") or hasattr(value, "__array_struct__")


def _is_stored(owner: object, name: str) -> bool:
    """Whether the object itself holds the attribute."""
    if isinstance(owner, type):
        return class_attribute(owner, name) is not MISSING
    return bool(type(owner).__dictoffset__) and name in object.__getattribute__(owner, "__dict__")


def _variables(function: FunctionType) -> list[object]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    return [*(value for name, value in function.__globals__.items() if name != "__warningregistry__"), *cells]
