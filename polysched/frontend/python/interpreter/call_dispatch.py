"""Calls, attributes and containers: what is recorded, what Python may run while tracing, and what is refused.

Python runs a function only if it is pure, for it runs once, here. Its arguments go through `wrap`, so that every read
from an object becomes a guard.
"""

import copy
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import EnumType
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, UnionType
from typing import Any

import numpy as np

from polysched.arguments.snapshots import DICT_VIEWS, known_kind
from polysched.errors import Unsupported
from polysched.frontend.python.control.lists import ListBuilder, along_axis, listed_arguments
from polysched.frontend.python.interpreter.instances import made_by, stores_plainly
from polysched.frontend.python.outside import purity
from polysched.frontend.python.outside.boundary import is_named_tuple, read_only
from polysched.frontend.python.outside.guards import MISSING, Guards
from polysched.frontend.python.outside.numba_objects import python_function
from polysched.frontend.python.outside.proxies import class_attribute, has_hooks
from polysched.frontend.python.outside.sandbox import TYPE_QUERIES, Sandbox
from polysched.frontend.tracing.conversions import from_constant, tensor
from polysched.frontend.tracing.handlers import ALWAYS, HANDLERS, INDEX_TRICKS, handler_of
from polysched.frontend.tracing.iteration_spaces import Elements, IterationSpace, ProductSpace
from polysched.frontend.tracing.optional import OrNone
from polysched.frontend.tracing.queries import is_array, is_number, is_traced
from polysched.frontend.tracing.recorder import Recorder
from polysched.frontend.tracing.refusals import Outright, way_round_call
from polysched.frontend.tracing.tracers import Closure, Masked, Method, Size, Tensor, Tracer, dispatch
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.frontend.numpy import scipy_linalg
    from polysched.frontend.numpy.positions import coordinates
    from polysched.frontend.python.control import lookups
    from polysched.frontend.python.interpreter import callbacks
    from polysched.frontend.python.interpreter.numba_calls import call_compiled, with_wide_start
    from polysched.frontend.python.numbers.scalar_functions import type_of

# These work on traced values as they are, through the values' own operators.
_GENERIC = (abs, pow, tuple, list, dict, slice, callable, itertools.chain, itertools.pairwise, itertools.permutations)
# These do something between the items of an iterator, so it is not read ahead.
_LAZY = (zip, enumerate, itertools.pairwise, sum, math.prod)
_LIST_MAKERS = (list, dict, sorted, np.split, np.array_split, np.hsplit, np.vsplit)
_SHORT_LOOP = 16
_IN_PLACE = "Write to its arrays in place, as in `a[...] = b`, or make a new one."
_AFTER_THE_CALL = (
    "Write to its arrays in place, as in `a[...] = b`, or change it after the call. "
    "A list, a dict or a dataclass may change if it is an argument that holds arrays or a few floats, or is empty."
)
_PLAIN = (tuple, list, dict, str, int, float, complex, range, slice, np.ndarray, np.generic, np.dtype, np.ufunc)
# These tell of more than an array's snapshot holds.
_OF_MEMORY = ("base", "ctypes", "flags")


class CallDispatcher(ABC):
    def __init__(self, recorder: Recorder, guards: Guards, traced: Callable[[Any], Any] = lambda value: value) -> None:
        self.recorder = recorder
        self.facts = recorder.facts
        self.guards = guards
        recorder.run = lambda function, *args: self.call(function, args, {})
        self.sandbox = Sandbox(guards, self, traced)
        self.wrap = self.sandbox.boundary.wrap
        self.unwrap: Callable[[Any], Any] = self.sandbox.boundary.unwrap
        self._owned = recorder.ownership
        self._owned.unwrap = self.unwrap
        self.is_under_numba = False
        self.are_identical_arguments: Callable[[Any, Any], bool | None] = lambda a, b: None

    @abstractmethod
    def run_function(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def iterate(self, values: Any) -> Iterator[Any]: ...

    def own(self, value: Any) -> Any:
        return self._owned.own(value)

    def owns(self, value: object) -> bool:
        return self._owned.owns(value)

    def check_mutable(self, value: object) -> None:
        """Refuse unless `value` may change here: a traced loop or branch is run once, whatever it does later."""
        if self._owned.is_chosen(value):
            construct = f"changing a {type(value).__name__} that a condition or a loop may have given another name"
            raise Unsupported(construct, hint="Change a copy of it, as from `copy.copy`.")
        if not self._owned.may_change(value):
            kind = "an iterator" if _is_iterator(value) else f"a {type(value).__name__}"
            hint = "Fill an array from np.empty instead." if isinstance(value, list) else _IN_PLACE
            if _is_iterator(value):
                hint = "Make it there."
            elif not self.owns(value):
                raise Unsupported(f"changing {kind} from outside the function", hint=_AFTER_THE_CALL)
            raise Unsupported(f"changing or reusing {kind} from outside this loop, branch or function", hint=hint)

    def check_assignable(self, container: object) -> None:
        """The same for an assignment to an item or an attribute, which a loop can carry."""
        self._owned.borrow(container)
        self.check_mutable(container)

    def _writes_from_here(self) -> Callable[[], bool]:
        """A test of whether an array that exists now has been written since."""
        recorder, position, count = self.recorder, len(self.recorder.operations), len(self.recorder.storage)

        def has_written() -> bool:
            old = (key for n, (key, storage) in enumerate(recorder.storage.items()) if n < count or storage.is_argument)
            return not recorder.written_since(position).isdisjoint(old)

        return has_written

    def consume(self, value: Any) -> Any:
        if _is_iterator(value):
            self.check_mutable(value)
            self._owned.seal(value)
        elif isinstance(value, set | frozenset):
            raise Unsupported("going through a set", hint="Its order differs from run to run.")
        return value

    def identical(self, a: Any, b: Any) -> bool:
        """Python's `is`."""
        if isinstance(a, OrNone) or isinstance(b, OrNone):
            raise Unsupported("this use of `is` on a value that may be None", hint="Write `value is None`.")
        if a is b:
            return True
        if type(a) is type(b) and (self._owned.is_chosen(a) or self._owned.is_chosen(b)):
            raise Unsupported("`is` of a container that a condition or a loop has chosen", hint="Keep a flag instead.")
        if (is_same := self.are_identical_arguments(a, b)) is not None:
            return is_same
        if isinstance(a, Tracer) and isinstance(b, Tracer | bool | int):
            raise Unsupported("`is` between traced values", hint="Use ==.")
        return False

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Masked | ListBuilder):
            return getattr(owner, name)
        if isinstance(owner, Tensor) and name == "dtype":
            return dispatch(lambda _, array: array.dtype, self.recorder, owner)
        if isinstance(owner, Tensor) and name != "ndim":
            value = Tensor.__getattr__(owner, name)
            return self.own(value) if isinstance(value, Elements) else value
        if isinstance(owner, Tracer | Closure) and not isinstance(owner, Tensor):
            raise Unsupported(f"the attribute .{name} of a traced value", hint="Convert it with np.asarray.")
        is_plain = isinstance(owner, _PLAIN) and purity.is_library(type(owner).__module__)
        is_fixed = is_plain and not hasattr(owner, "__dict__")
        if isinstance(owner, Tensor) or (is_fixed and name not in _OF_MEMORY) or _is_field(owner, name):
            value = getattr(owner, name, MISSING)
        else:
            value = self.sandbox.attribute(owner, name)
        if value is MISSING:
            raise AttributeError(f"A {type(owner).__name__} has no attribute {name!r}.")
        return value

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, Tensor | Masked) and (handler := handler_of(f".{name} =")) is not None:
            if isinstance(owner, Masked):
                owner.compact()
            dispatch(handler, self.recorder, owner, self.wrap(value))
            return
        if isinstance(owner, Tensor) and name == "shape":
            HANDLERS[".shape ="](self.recorder, owner, self.wrap(value))
            return
        if isinstance(owner, Tracer | np.ndarray) or not stores_plainly(owner, name):
            hint = "Return the value, and assign it after the call."
            raise Unsupported(f"assigning to the attribute .{name}", hint=hint)
        # `owner.name += 1` has written in place, and now stores the array that is there already.
        if not (is_array(value) and self.unwrap(self.sandbox.attribute(owner, name)) is value):
            self.check_assignable(owner)
            setattr(owner, name, value)

    def subscript(self, owner: Any, key: Any) -> Any:
        key = self.wrap(key)
        # To pick an item of these looks at none of the others.
        if not isinstance(owner, tuple | list | dict) or has_hooks(type(owner)):
            owner = self.wrap(owner)
        if isinstance(owner, np.ndarray) and is_traced(key):
            return tensor(self.recorder, owner)[key]
        if isinstance(owner, tuple | list) and self._is_table_lookup(owner, key):
            item = from_constant(self.recorder, np.array(owner, _table_type(owner)))[key]
            return HANDLERS[int](self.recorder, item) if item.dtype == np.uint64 else replace(item, weak=True)
        if type(owner) in (tuple, list, dict) and isinstance(key, Tensor) and key.scalar:
            return lookups.looked_up(self.recorder, self.wrap(owner), key)
        if type(owner) in INDEX_TRICKS:
            return HANDLERS[type(owner)](self.recorder, key)
        if not hasattr(type(owner), "__getitem__") and not isinstance(owner, type):
            hint = "Use an array, a list or a dict."
            raise Unsupported(f"a subscript on a value of type {type(owner).__name__}", hint=hint)
        value = owner[key]
        return self.own(value) if isinstance(owner, list) and isinstance(key, slice) else value

    def _is_table_lookup(self, items: Sequence[Any], key: Any) -> bool:
        """Whether the program is to pick one of these Python numbers. A short loop that does is better unrolled."""
        if set(map(type, items)) not in ({int}, {float}, {complex}) or not (is_number(key) and is_traced(key)):
            return False
        if not isinstance(key, Size):
            return True
        spans = [loop.span for loop in self.facts.scope.loops if loop.iterator in key.value.variables]
        lengths = (span[1] - span[0] if span else None for span in spans)
        return any(length is None or not length.is_constant or length.constant >= _SHORT_LOOP for length in lengths)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self.unwrap(function)
        if isinstance(function, MethodType) and isinstance(function.__self__, ListBuilder):
            if self.owns(args[0]):  # The row is a copy, so a list that it came from may not change.
                self._owned.seal(args[0])
            return function(*self.wrap(args), **kwargs)
        if isinstance(function, Closure):
            return function(*args, **kwargs)
        if isinstance(function, Method):
            return function(*self.wrap(args), **self.wrap(kwargs))
        if (made := made_by(self, function, args, kwargs)) is not MISSING:
            return made
        if class_attribute(type(function), "__call__") is functools.partial.__call__:
            return self.call(function.func, (*function.args, *args), function.keywords | kwargs)
        if isinstance(function, MethodType) and not purity.is_pure(function.__func__):
            return self.call(function.__func__, (function.__self__, *args), kwargs)
        if (function is copy.copy or function is copy.deepcopy) and len(args) == 1 and isinstance(args[0], Tensor):
            return args[0] if args[0].scalar else args[0].copy("K")
        if isinstance(function, FunctionType) and not purity.is_library_function(function):
            if str(function.__module__).startswith("scipy.linalg.") and function.__name__ in scipy_linalg.BY_NAME:
                handler = scipy_linalg.BY_NAME[function.__name__]
                return dispatch(handler, self.recorder, *self.wrap(args), **self.wrap(kwargs))
            return self.run_function(function, args, kwargs)
        if function is sum and self.is_under_numba and not kwargs:
            args = with_wide_start(tuple(map(self.wrap, args)))
        if (plain := python_function(function)) is not None:
            outer, self.is_under_numba = self.is_under_numba, True
            try:
                return call_compiled(self, function, plain, tuple(map(self.unwrap, args)), kwargs)
            finally:
                self.is_under_numba = outer
        if type(function).__module__.startswith("polysched.") and hasattr(function, "__wrapped__"):
            return self.call(function.__wrapped__, args, kwargs)
        if isinstance(function, functools._lru_cache_wrapper | EnumType | np.poly1d):
            return self.sandbox.run(function, args, kwargs)
        method = class_attribute(type(function), "__call__")
        is_interpreted = isinstance(method, FunctionType) and not purity.is_library_function(method)
        if is_interpreted and not isinstance(function, type):
            return self.call(self.guards.attribute(type(function), "__call__"), (function, *args), kwargs)
        result = self._call_library(function, args, kwargs)
        fresh = _is_iterator(result) or any(function is maker for maker in _LIST_MAKERS)
        return self.own(result) if fresh else result

    def _call_library(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A library function that only stores its arguments, calls them or asks for their types."""
        if any(isinstance(value, Masked) for value in args):
            return HANDLERS[Masked](self.recorder, function, *self.wrap(args), **self.wrap(kwargs))
        if function is np.apply_along_axis and len(args) >= 3:
            row = functools.partial(self.call, args[0])
            return along_axis(self.recorder, lambda line: row((line, *args[3:]), dict(kwargs)), *self.wrap(args[1:3]))
        if function is functools.partial or (isinstance(function, type) and is_named_tuple(function)):
            return function(*args, **kwargs)
        if function is map or function is functools.reduce:
            given = [self.wrap(arg) for arg in args[1:]]
            self._consume_iterators(args[1:])
            return function(lambda *items: self.call(args[0], tuple(map(self.unwrap, items)), {}), *given)
        if function is np.fromfunction and len(args) == 2:
            grids = coordinates(self.recorder, self.wrap(args[1]), kwargs.pop("dtype", float))
            return self.call(args[0], tuple(grids), kwargs)
        if isinstance(function, np.vectorize):
            if not is_traced(args) or kwargs:
                return self.sandbox.run(function, args, kwargs)
            return callbacks.vectorized(self.recorder, self.guards, self.call, function, self.wrap(args))
        if (function is max or function is min) and (kwargs or _compares_tuples(args)):
            items = self.wrap(list(args if len(args) > 1 else self.iterate(args[0])))
            return callbacks.extreme(self.recorder, self._call_for_python, function is max, items, **kwargs)
        if function is hasattr and len(args) == 2:
            return self._has_attribute(*args)
        if function is getattr and len(args) in (2, 3):
            return self.attribute(*args[:2]) if len(args) == 2 or self._has_attribute(*args[:2]) else args[2]
        if function is setattr and len(args) == 3:
            return self.set_attribute(*args)
        if args and any(function is query for query in TYPE_QUERIES):
            return self._type_query(function, *args, **kwargs)
        if function is len and len(args) == 1 and type(args[0]) in (tuple, list, dict, np.ndarray):
            return len(args[0])
        # A dict's view is read by the function that takes it, and a handler needs to see what it holds.
        wrapped = self.wrap(tuple(list(arg) if _takes_items(function, arg) else arg for arg in args))
        self._consume_iterators(args)
        if getattr(function, "__module__", None) == "builtins":
            wrapped = tuple(arg.line if isinstance(arg, Elements) else arg for arg in wrapped)
        return self._call_on_values(function, wrapped, self.wrap(kwargs))

    def _call_for_python(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.wrap(self.call(function, tuple(map(self.unwrap, args)), kwargs))

    def _consume_iterators(self, values: Sequence[Any]) -> None:
        for value in filter(_is_iterator, values):
            self.consume(value)

    def _has_attribute(self, owner: Any, name: str) -> bool:
        if isinstance(owner, Tracer):
            return hasattr(type_of(self.recorder, owner), name)
        return self.sandbox.attribute(owner, name) is not MISSING

    def _type_query(self, query: Any, subject: Any, *others: Any) -> Any:
        """`isinstance` and its kin. What an opaque object is may change, as its class may."""
        if is_traced(subject) and (handler := handler_of(query)) is not None:
            return handler(self.recorder, subject, *others)
        if query is type and others:
            raise Unsupported("making a class", hint="Define it outside the function.")
        is_opaque = known_kind(subject) is None
        return self.guards.result(query, subject, *others) if is_opaque else query(subject, *others)

    def _call_on_values(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
        handler = handler_of(function)
        if handler is not None and function not in _LAZY:
            written = self._writes_from_here()
            args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
            if function in (any, all) and written():
                raise Unsupported(f"{name} of an iterator that writes to an array", hint="Use a generator expression.")
        traced = is_traced(args) or is_traced(kwargs)
        owner = function.__self__ if isinstance(function, BuiltinMethodType) else None
        if traced and isinstance(function, np.ufunc):
            return dispatch(HANDLERS[np.ufunc.__call__], self.recorder, function, *args, **kwargs)
        if traced and isinstance(owner, np.ufunc):
            return dispatch(HANDLERS[getattr(np.ufunc, name)], self.recorder, owner, *args, **kwargs)
        by_operator = module == "_operator" and name not in ("truth", "not_")  # Those two must give a real bool.
        if handler is not None and (traced or function in ALWAYS) and not by_operator:
            return dispatch(handler, self.recorder, *listed_arguments(self.recorder, function, args, kwargs), **kwargs)
        if isinstance(owner, list | dict):
            return self._container_method(owner, name, args, kwargs)
        if any(function is known for known in _GENERIC) or (module == "_operator" and _is_pure_operator(name)):
            return function(*args, **kwargs)
        if isinstance(owner, ModuleType | type | np.ufunc | None):
            if traced or not purity.is_pure(function) or not _changes_no_argument(function):
                raise refused_call(function, args)
            return function(*read_only(args), **{key: read_only(value) for key, value in kwargs.items()})
        if not purity.only_reads(owner, name):
            raise refused_call(function, args)
        if isinstance(owner, np.ndarray) and name in ("fill", "put"):
            self.recorder.ask_to_write(owner)
        owner = self.wrap(owner)
        is_constant_array = isinstance(owner, np.ndarray)
        if isinstance(owner, Tensor) or (is_constant_array and (traced or name in ("copy", "astype"))):
            return self.attribute(tensor(self.recorder, owner), name)(*args, **kwargs)
        if traced:
            raise Unsupported(f"a call of {name}", hint="Its arguments must be known while tracing.")
        method = getattr(read_only(owner), name)
        return method(*read_only(args), **{key: read_only(value) for key, value in kwargs.items()})

    def _container_method(self, owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name not in (*purity.READING_METHODS, "__getitem__", "__contains__"):
            self.check_mutable(owner)
        # These compare the items.
        if name in ("sort", "remove"):
            owner[:] = self.wrap(owner)
        elif name in ("count", "index"):
            owner = self.wrap(owner)
        elif name == "__getitem__":
            return self.subscript(owner, *args)
        result = getattr(owner, name)(*args, **kwargs)
        return self.own(result) if name == "copy" else result


def refused_call(function: Any, args: Sequence[Any]) -> Unsupported:
    """A pure function of numbers may yet be called by Python, once a loop around it is unrolled."""
    owner = function.__self__ if isinstance(function, BuiltinMethodType) else None
    module = getattr(function, "__module__", None) or type(owner).__module__
    takes_arrays = module.startswith("numpy") or function is sorted
    has_array = takes_arrays and any(isinstance(arg, Tracer) and not is_number(arg) for arg in args)
    kind = Outright if has_array or not purity.is_pure(function) else Unsupported
    hint = way_round_call(f"{module}.{getattr(function, '__name__', '')}")
    return kind(f"a call of {purity.public_name(function)}", hint=hint)


def _is_iterator(value: object) -> bool:
    return isinstance(value, Iterator | ProductSpace) or (isinstance(value, IterationSpace) and value.once)


def _compares_tuples(args: tuple[Any, ...]) -> bool:
    items = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
    return len(items) > 1 and isinstance(items[0], tuple) and is_traced(items)


def _is_field(owner: object, name: str) -> bool:
    return isinstance(owner, tuple) and is_named_tuple(type(owner)) and name in vars(type(owner))["_fields"]


def _takes_items(function: Any, value: object) -> bool:
    return isinstance(value, DICT_VIEWS) and handler_of(function) is not None


def _is_pure_operator(name: str) -> bool:
    return name in ("index", "invert") or not name.startswith(("i", "set", "del", "call", "attr", "method"))


def _changes_no_argument(function: Any) -> bool:
    """For a pure function. Its result must not change either, since only lists and dicts have owners."""
    if function in (next, iter, set, bytearray, memoryview, np.nditer):
        return False
    module = str(getattr(function, "__module__", None) or "numpy")
    return module != "_operator" and (purity.is_library(module) or not isinstance(function, type))


def _table_type(items: Sequence[Any]) -> type:
    """NumPy would make floats of a mix of large ints and small ones. With this it raises for one that does not fit."""
    return type(items[0]) if type(items[0]) is not int else np.uint64 if max(items) >= 2**63 else np.int64


def check_operands(*values: object) -> None:
    """Refuse arithmetic on an object of the user's own class, which would run code with no guards."""
    for value in values:
        if not isinstance(value, Tracer | UnionType) and not purity.is_library(type(value).__module__):
            raise Unsupported(f"arithmetic on a value of type {type(value).__name__}", hint="Use its arrays.")
