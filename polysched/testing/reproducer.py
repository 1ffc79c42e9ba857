"""A script that makes the call in which an error was raised again, with nothing but polysched installed."""

import inspect
import platform
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

from polysched.errors import ArgumentError
from polysched.jitted.function import Jitted
from polysched.module import Module
from polysched.program import Program, trace
from polysched.schedule import Schedule
from polysched.testing.agreement import assert_agrees
from polysched.testing.interpreter import interpret
from polysched.testing.script import Script, comment

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ps.trace": trace,
    "ps.Program.from_isl": Program.from_isl,
    "ps.testing.assert_agrees": assert_agrees,
    "ps.testing.interpret": interpret,
}


def reproducer(error: BaseException) -> str:
    """The text of a script that repeats the outermost call into polysched that `error` came out of.

    Raises `ArgumentError` if there is no such call, or if one of its arguments cannot be written down.
    """
    if not isinstance(error, BaseException):
        raise ArgumentError(f"reproducer takes an exception, not a value of type {type(error).__name__}")
    if (failed := failed_call(error)) is None:
        raise ArgumentError(f"this {type(error).__name__} did not come out of a call into polysched")
    name, args, keywords = failed
    script = Script()
    if name not in _FUNCTIONS:
        method = name.partition(".")[2]
        name = script.spell(args.pop(0)) + ("" if method == "__call__" else f".{method}")
    call = script.call(name, args, keywords)
    versions = ", ".join(f"{package} {version(package)}" for package in ("polysched", "islpy", "numpy"))
    header = [*traceback.format_exception_only(error), f"With {versions}, Python {platform.python_version()}"]
    return script.text(comment("".join(header) + f" on {sys.platform}."), call)


def failed_call(error: BaseException) -> tuple[str, list[Any], dict[str, Any]] | None:
    """The name of the outermost public function or method in the traceback, its arguments and its keywords."""
    entries = dict(_FUNCTIONS)
    for kind in Jitted, Module, Program, Schedule:
        for name, member in vars(kind).items():
            if inspect.isfunction(member) and (not name.startswith("_") or name == "__call__"):
                entries[f"{kind.__name__}.{name}"] = member
    by_code = {inspect.unwrap(function).__code__: name for name, function in entries.items()}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        local = frame.f_locals
        if frame.f_code is Schedule.split.__code__:  # The methods of all steps share one body.
            return f"Schedule.{local['declared'].name}", [local["self"], *local["args"]], local["options"]
        if frame.f_code in by_code:
            return by_code[frame.f_code], *_arguments(entries[by_code[frame.f_code]], local)
    return None


def _arguments(function: Callable[..., Any], local: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """What the function was called with, from the variables of its frame."""
    bound = inspect.signature(function).bind_partial()
    for name, each in bound.signature.parameters.items():
        if each.kind != each.KEYWORD_ONLY or local[name] is not each.default:
            bound.arguments[name] = local[name]
    return list(bound.args), bound.kwargs
