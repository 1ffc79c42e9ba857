"""The variables of a running function, and what one may hold besides a value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from polysched.errors import Unsupported
from polysched.frontend.facts import Scope
from polysched.frontend.operands import copied, read
from polysched.frontend.routines import Routine
from polysched.frontend.scalars import joined_type
from polysched.frontend.values import Tensor, is_number


@dataclass(frozen=True)
class Unreadable:
    """A variable with no one value. That matters only if it is read."""

    construct: str
    hint: str = ""
    signal: Exception | None = None  # Raised in place of the refusal, for a loop that knows a way round it.


@dataclass(frozen=True)
class Deferred:
    """A variable whose value needs a requirement or an operation, which is made only if it is read."""

    get: Callable[[], Any]


@dataclass(frozen=True, eq=False)
class Cell:
    """A scalar that a loop carries. It lives in `holder`; `known` is its value where that needs no load."""

    holder: Tensor
    known: Any = None


class Retype(Exception):
    """The loop that made `cell` must run again: it has been given a `value` that it cannot hold."""

    def __init__(self, cell: Cell, value: Any) -> None:
        self.cell = cell
        self.value = value


def resolved(value: Any) -> Any:
    match value:
        case Cell():
            return copied(value.holder) if value.known is None else value.known
        case Deferred():
            return value.get()
        case Unreadable():
            raise value.signal or Unsupported(value.construct, hint=value.hint)
    return value


@dataclass(eq=False)
class Frame:
    """The `locals` of a function or a comprehension. Other names come from `parent`, and in the end from `function`."""

    function: FunctionType
    routine: Routine
    locals: frozenset[str]
    parent: Frame | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    scope: Scope | None = None  # That of the statement which is running.

    def assign(self, name: str, value: Any) -> None:
        cell = self.variables.get(name)
        if isinstance(cell, Cell):
            holder = cell.holder
            if not is_number(value) or joined_type(holder, value) != (holder.dtype, holder.weak):
                raise Retype(cell, value)
            holder.recorder.write("rebind", (), holder.at(), read(holder.recorder, value, holder.dtype))
            value = replace(cell, known=None if isinstance(value, Tensor) else value)
        elif isinstance(value, Tensor) and value.storage.name is None:
            value.storage.name = name
        self.variables[name] = value


def supersede(name: str, *values: Any) -> None:
    """Let the statements that made `values` fold into the one that gives `name` its next value."""
    for value in values:
        if isinstance(value, Tensor) and value.storage.name == name:
            value.storage.merged = True
