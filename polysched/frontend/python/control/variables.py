"""The variables of a running function, and what one may hold besides a value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from polysched.errors import Unsupported
from polysched.frontend.python.control.cells import Cell
from polysched.frontend.python.syntax.routines import Routine
from polysched.frontend.tracing.facts import Scope
from polysched.frontend.tracing.record import Storage
from polysched.frontend.tracing.values import Tensor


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


def resolved(value: Any) -> Any:
    match value:
        case Cell():
            return value.load()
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
            value = cell.given(value)
        else:
            for storage in storages_of(value):
                storage.name = storage.name or name
        self.variables[name] = value


def supersede(name: str, *values: Any) -> None:
    """Let the statements that made `values` fold into the one that gives `name` its next value."""
    for value in values:
        for storage in storages_of(value):
            storage.merged |= storage.name == name


def storages_of(value: Any) -> list[Storage]:
    """What takes the name of the variable that has `value`."""
    if not isinstance(value, Tensor):
        return []
    part = value.either.carrier if value.either else value.wide.low if value.wide else value
    return [value.storage, part.storage]
