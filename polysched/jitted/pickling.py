"""What a jitted function needs in another process: its source, and the work that its copies there have done."""

import gc
import linecache
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from polysched.frontend.python.outside.numba_objects import python_function
from polysched.frontend.python.syntax.bytecode import nested_codes
from polysched.frontend.worklist import reachable
from polysched.isl_tree.export import tree_text
from polysched.model.state import State
from polysched.module import Module
from polysched.schedule import Schedule

_MOST_SHARED = 256
_shared: OrderedDict[object, tuple[Schedule, Module]] = OrderedDict()

_Key = tuple[str, int, bytes, str]
Sources = dict[_Key, tuple[str, list[str]]]


def renamed(function: FunctionType, qualified_name: str) -> FunctionType:
    """A copy that `pickle` looks for under another name."""
    copy = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__qualname__, copy.__kwdefaults__ = qualified_name, function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def sources(function: object) -> Sources:
    """The file and the lines of the function and of its helpers, but for those that a worker can import."""
    codes = (helper.__code__ for helper in _by_value(function))
    return {_key(code): (code.co_filename, linecache.getlines(code.co_filename)) for code in codes}


def restore_sources(function: object, found: Sources) -> None:
    """cloudpickle drops the names of files. The front end checks the lines against the code before it uses them."""
    for helper in _by_value(function):
        file, lines = found.get(_key(helper.__code__), ("", []))
        if lines:
            # An entry with no time is never checked against the disk.
            linecache.cache[file] = sum(map(len, lines)), None, lines, file
            if helper.__code__.co_filename != file:
                helper.__code__ = _in_file(helper.__code__, file)


def shared(state: State, options: object, build: Callable[[], tuple[Schedule, Module]]) -> tuple[Schedule, Module]:
    """What `build` gave for an equal program, now or before. Dask unpickles a function again for each of its tasks."""
    statements = tuple((statement.iterators, statement.body) for statement in state.statements.values())
    signature = repr(state.signature), state.signature.trees, state.signature.result  # A class prints as its name.
    key = tree_text(state), signature, state.sizes, tuple(state.arrays.values()), statements, options
    _shared[key] = _shared.pop(key) if key in _shared else build()
    if len(_shared) > _MOST_SHARED:
        _shared.popitem(last=False)
    return _shared[key]


def _by_value(function: object) -> list[FunctionType]:
    """The functions that a pickle of `function` holds whole, through any containers, objects and classes."""
    held = reachable([function], lambda value: () if _needs_no_sources(value) else _parts(value))
    return [value for value in held if isinstance(value, FunctionType) and not _needs_no_sources(value)]


def is_known_by_name(value: Any) -> bool:
    """Whether its module and its qualified name lead to `value`."""
    found: object = sys.modules.get(value.__module__)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def _needs_no_sources(value: object) -> bool:
    """Whether a worker imports it, or it sees to its own sources, as another jitted function does."""
    if isinstance(value, ModuleType):
        return sys.modules.get(value.__name__) is value and _is_installed(value.__name__)
    if not isinstance(value, FunctionType | type):
        return isinstance(value, FrameType) or str(type(value).__module__).startswith("polysched.")
    return is_known_by_name(value) and _is_installed(value.__module__)


def _is_installed(module: str) -> bool:
    cloudpickle = sys.modules.get("cloudpickle")
    sent = {"__main__", *(cloudpickle.list_registry_pickle_by_value() if cloudpickle else ())}
    return not any(f"{module}.".startswith(f"{name}.") for name in sent)


def _parts(value: object) -> list[object]:
    if (function := python_function(value)) is not None:  # Numba pickles none of its compiler.
        return [function]
    if not isinstance(value, FunctionType):
        return gc.get_referents(value)
    named = [value.__globals__.get(name) for code in nested_codes(value.__code__) for name in code.co_names]
    return [*named, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]


def _key(code: CodeType) -> _Key:
    """Two cells of a notebook may each start with a lambda."""
    constants = [x for x in code.co_consts if isinstance(x, int | float | complex | str)]
    return code.co_qualname, code.co_firstlineno, code.co_code, repr((code.co_names, code.co_varnames, constants))


def _in_file(code: CodeType, file: str) -> CodeType:
    constants = tuple(_in_file(x, file) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_filename=file, co_consts=constants)
