"""The variables of a running function, and the placeholders that one may hold instead of a value."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NoReturn

from polysched.errors import Unsupported
from polysched.frontend.python.syntax.function_info import FunctionInfo
from polysched.frontend.tracing.facts import Scope
from polysched.frontend.tracing.recorder import TensorStorage
from polysched.frontend.tracing.tracers import Tensor


class Retrace(Exception):
    """A loop's body has contradicted what was assumed of its variables, and must be traced again."""


class Peel(Retrace):
    """`name` is another kind of value after the first iteration of `loop`, so that iteration must be peeled.

    If it is `optional`, that only makes the loop faster, and is no reason to require that it has an iteration.
    """

    def __init__(self, loop: object, name: str, optional: bool = False) -> None:
        self.loop = loop
        self.name = name
        self.optional = optional


class Placeholder(ABC):
    """What a variable holds instead of a value, which it gives only when the variable is read."""

    @abstractmethod
    def load(self) -> Any: ...

    def given(self, value: Any) -> Any:
        """What the variable holds after `value` is assigned to it."""
        return value


@dataclass(frozen=True)
class Unreadable(Placeholder):
    """A variable with no one value. That matters only if it is read."""

    construct: str
    hint: str = ""
    peel: Peel | None = None  # Raised in place of the refusal, if peeling a loop would give the variable a value.

    def load(self) -> NoReturn:
        raise self.peel or Unsupported(self.construct, hint=self.hint)


UNASSIGNED = Unreadable("reading a variable that is not assigned")


@dataclass(frozen=True, eq=False)
class PartlyAssigned(Unreadable):
    """A variable that has a `value` only `when` that bool is true. As in Python, to read it otherwise is a fault."""

    value: Any = None
    when: Any = False


@dataclass(frozen=True)
class Deferred(Placeholder):
    """A variable whose value needs a requirement or an operation, which is made only if it is read."""

    make: Callable[[], Any]

    def load(self) -> Any:
        return self.make()


def resolved(value: Any) -> Any:
    return value.load() if isinstance(value, Placeholder) else value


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
        self.variables[name] = old.given(value) if isinstance(old, Placeholder) else value
        for storage in storages_of(self.variables[name]):
            storage.name = storage.name or name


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
