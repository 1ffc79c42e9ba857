"""What can go wrong, as data. Every error derives from `Error` and carries its facts as fields."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from importlib import import_module
from typing import Any


class Error(Exception):
    """The base of every error that polysched raises."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take fields, not `args`, so they are rebuilt without their constructor.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class ArgumentError(Error, ValueError):
    """A value does not fit where it was given: a call's argument, a step's option, a saved file."""

    def __init__(self, message: str, *, argument: str | None = None) -> None:
        super().__init__(message)
        self.argument = argument


class BroadcastError(ArgumentError):
    """Two shapes differ along `axis`, which counts from the right (-1 is the last), and neither extent is 1."""

    def __init__(self, left: tuple[object, ...], right: tuple[object, ...], axis: int) -> None:
        super().__init__(
            f"shapes {left} and {right} do not broadcast: axis {axis} has extents {left[axis]} and {right[axis]}"
        )
        self.shapes = (left, right)
        self.axis = axis


class DataError(ArgumentError, IndexError):
    """A kernel met a value that NumPy or the function refuses. Raised at the next synchronisation."""

    def __reduce__(self) -> tuple[Any, ...]:
        return data_error, (str(self),), self.__dict__


# A `DataError` for a `raise` of one of these is one of them too, so that the caller's handlers still catch it.
_RAISED_KINDS = {"LinAlgError": "numpy.linalg"} | dict.fromkeys([
    "ArithmeticError", "AssertionError", "FloatingPointError", "NotImplementedError", "OverflowError", "RuntimeError",
    "TypeError", "ZeroDivisionError",
], "builtins")  # fmt: skip


def data_error(message: str) -> DataError:
    """The error for a check's message. That of a `raise` starts with the exception's name."""
    name = message.partition(":")[0].partition(",")[0]
    return _data_error_and(name)(message) if name in _RAISED_KINDS else DataError(message)


@cache
def _data_error_and(name: str) -> type[DataError]:
    return type("DataError", (DataError, getattr(import_module(_RAISED_KINDS[name]), name)), {})


@dataclass(frozen=True)
class Obstacle:
    """A construct that polysched cannot model, where it stands, and a way round it."""

    construct: str
    file: str | None = None
    line: int | None = None
    hint: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}: " if self.file else ""
        return f"{place}{self.construct} is not supported." + (f" {self.hint}" if self.hint else "")


class Unsupported(Error):
    """The function uses constructs that polysched cannot model. Rewrite them, or run those parts outside.

    `obstacles` has them all. `construct`, `file`, `line` and `hint` are those of the first.
    """

    def __init__(
        self,
        construct: str,
        *,
        file: str | None = None,
        line: int | None = None,
        hint: str = "",
        others: Iterable[Obstacle] = (),
    ) -> None:
        self.obstacles = (Obstacle(construct, file, line, hint), *others)
        super().__init__("\n".join(map(str, self.obstacles)))
        self.construct = construct
        self.file = file
        self.line = line
        self.hint = hint


@dataclass(frozen=True)
class Instance:
    """One run of a statement: its name, and the value of each of its iterators."""

    statement: str
    iterators: dict[str, int]

    def __str__(self) -> str:
        return f"{self.statement}({', '.join(f'{name}={value}' for name, value in self.iterators.items())})"


@dataclass(eq=False, repr=False)
class IllegalSchedule(Error):
    """A step would change the program's results, or cannot be carried out on this tree.

    Where a dependence is the cause, `source` must run before `sink` at the given `sizes`, because both touch
    `array[element]`. `fix` holds steps after which the refused one is legal; they have been checked.
    """

    reason: str
    _: KW_ONLY
    detail: str = ""
    array: str | None = None
    element: tuple[int, ...] | None = None
    distance: tuple[int, ...] | None = None
    source: Instance | None = None
    sink: Instance | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    step: object | None = None
    fix: tuple[object, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.step or 'the schedule'} {self.reason}."]
        if self.detail:
            lines.append(self.detail)
        if self.fix:
            lines.append(f"It is legal after {''.join(f'.{step}' for step in self.fix)}.")
        return "\n  ".join(lines)


class DeviceLimit(Error):
    """`subject`, a loop, an array or a kernel, needs more of `resource` than the device has."""

    def __init__(self, subject: str, resource: str, need: int, limit: int) -> None:
        super().__init__(f"{subject} needs {need} {resource}; the device's limit is {limit}")
        self.subject = subject
        self.resource = resource
        self.need = need
        self.limit = limit


class BudgetExceeded(Error):
    """isl ran past its work budget. Nothing is damaged: simplify the schedule or give sizes the same symbol."""

    def __init__(self, work: str, operations: int, seconds: float | None = None) -> None:
        limit = f"{operations} isl operations" if seconds is None else f"{seconds:g} s of CPU"
        super().__init__(f"{work} took more than {limit}")
        self.work = work
        self.operations = operations


class SimulationError(Error):
    """The simulator caught a kernel doing what a GPU forbids. `kind` names the fault."""

    def __init__(self, kind: str, kernel: str, detail: str) -> None:
        super().__init__(f"{kind} in kernel {kernel}: {detail}")
        self.kind = kind
        self.kernel = kernel
        self.detail = detail


class ToolError(Error):
    """A compiler or driver that the target needs is missing or has failed. `tool` names it."""

    def __init__(self, tool: str, message: str) -> None:
        super().__init__(message)
        self.tool = tool


class InternalError(Error):
    """polysched's own fault. Please report it with `tree`, the schedule tree on which it happened."""

    def __init__(self, message: str, tree: str = "") -> None:
        super().__init__(message)
        self.tree = tree
