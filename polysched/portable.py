"""What a jitted function needs in another process: its source, and the work that its copies there have done."""

from __future__ import annotations

import linecache
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType

from polysched.faces import Module
from polysched.model.isl_export import tree_text
from polysched.model.state import State
from polysched.schedule import Schedule

_MOST_SHARED = 256
_shared: OrderedDict[object, tuple[Schedule, Module]] = OrderedDict()

Sources = dict[str, list[str]]


def renamed(function: FunctionType, qualified_name: str) -> FunctionType:
    """A copy that `pickle` looks for under another name."""
    copy = FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__qualname__, copy.__kwdefaults__ = qualified_name, function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def sources(function: object) -> Sources:
    """The lines of the cells or the script that hold the function and its helpers. Modules bring their own."""
    found: dict[FunctionType, None] = {}
    pending = [function]
    while pending:
        value = pending.pop()
        if isinstance(value, FunctionType) and value.__module__ == "__main__" and value not in found:
            found[value] = None
            pending += [value.__globals__.get(name) for name in _names(value.__code__)]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # It is empty.
                    pending.append(cell.cell_contents)
    files = dict.fromkeys(function.__code__.co_filename for function in found)
    return {file: lines for file in files if (lines := linecache.getlines(file))}


def restore_sources(found: Sources) -> None:
    """An entry with no time is never checked against the disk. The front end checks it against the function's code."""
    for file, lines in found.items():
        linecache.cache[file] = sum(map(len, lines)), None, lines, file


def shared(state: State, options: object, build: Callable[[], tuple[Schedule, Module]]) -> tuple[Schedule, Module]:
    """What `build` gave for an equal program, now or before. Dask unpickles a function again for each of its tasks."""
    statements = tuple((statement.iterators, statement.body) for statement in state.statements.values())
    key = tree_text(state), repr(state.signature), state.sizes, tuple(state.arrays.values()), statements, options
    _shared[key] = _shared.pop(key) if key in _shared else build()
    if len(_shared) > _MOST_SHARED:
        _shared.popitem(last=False)
    return _shared[key]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
