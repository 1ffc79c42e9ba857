"""The variables of a running function, and the placeholders that one may hold instead of a value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from polysched.errors import Unsupported
from polysched.frontend.python.control.scalar_phis import PhiValue
from polysched.frontend.python.syntax.function_info import FunctionInfo
from polysched.frontend.tracing.facts import Scope
from polysched.frontend.tracing.recorder import TensorStorage
from polysched.frontend.tracing.tracers import Tensor


class Peel(Exception):
    """`name` is another kind of value after the first iteration of `loop`, so that iteration must be peeled.

    If it is `optional`, that only makes the loop faster, and is no reason to require that it has an iteration.
    """

    def __init__(self, loop: object, name: str, optional: bool = False) -> None:
        self.loop = loop
        self.name = name
        self.optional = optional


@dataclass(frozen=True)
class Unreadable:
    """A variable with no one value. That matters only if it is read."""

    construct: str
    hint: str = ""
    peel: Peel | None = None  # Raised in place of the refusal, if peeling a loop would give the variable a value.


UNASSIGNED = Unreadable("reading a variable that is not assigned")


@dataclass(frozen=True)
class Deferred:
    """A variable whose value needs a requirement or an operation, which is made only if it is read."""

    get: Callable[[], Any]


def resolved(value: Any) -> Any:
    match value:
        case PhiValue():
            return value.load()
        case Deferred():
            return value.get()
        case Unreadable():
            raise value.peel or Unsupported(value.construct, hint=value.hint)
    return value


@dataclass(eq=False)
class CallFrame:
    """The `locals` of a function or a comprehension. Other names come from `parent`, and in the end from `function`."""

    function: FunctionType
    info: FunctionInfo
    locals: frozenset[str]
    parent: CallFrame | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    scope: Scope | None = None  # That of the statement which is running.

    def assign(self, name: str, value: Any) -> None:
        old = self.variables.get(name)
        if isinstance(old, PhiValue):
            value = old.given(value)
        else:
            for storage in storages_of(value):
                storage.name = storage.name or name
        self.variables[name] = value


def supersede(name: str, *values: Any) -> None:
    """Let the statements that made `values` be inlined into the one that gives `name` its next value."""
    for value in values:
        for storage in storages_of(value):
            storage.superseded |= storage.name == name


def storages_of(value: Any) -> list[TensorStorage]:
    """The storage that takes the name of the variable that has `value`."""
    if not isinstance(value, Tensor):
        return []
    part = value.unified if value.unified is not None else value.wide.low if value.wide else value
    return [value.storage, part.storage]
