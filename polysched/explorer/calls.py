"""Steps as Python calls: written to be pasted, and read as they are typed."""

import ast
import inspect
import keyword
from collections.abc import Iterator
from dataclasses import fields

from polysched.errors import ArgumentError
from polysched.model.device import Device
from polysched.passes.declaration import declaration
from polysched.passes.step import Step
from polysched.schedule import Schedule

_LONGEST_CALL = 2_000


def call_text(step: Step) -> str:
    """Unlike `str(step)`, it has a whole tree, and keeps a dict whose keys cannot be keywords."""
    keys = [key for value in step.args if isinstance(value, dict) for key in value]
    if step.name != "adopt" and all(key.isascii() and not keyword.iskeyword(key) for key in keys):
        return str(step)
    parts = [*map(repr, step.args), *(f"{key}={value!r}" for key, value in step.options.items())]
    return f"{step.name}({', '.join(parts)})"


def code(schedule: Schedule) -> str:
    """A statement that makes `schedule` from `program`."""
    limits = ", ".join(_limits(schedule.device))
    start = f"program.schedule({limits and f'device=ps.Device({limits})'})"
    calls = "".join(f"    .{call_text(step)}\n" for step in schedule.steps)
    return f"schedule = (\n    {start}\n{calls})" if calls else f"schedule = {start}"


def _limits(device: Device) -> Iterator[str]:
    return (f"{f.name}={value!r}" for f in fields(device) if (value := getattr(device, f.name)) != f.default)


def called(schedule: Schedule, text: str) -> Schedule:
    """The schedule after a call such as `tile(i=16)`. The text is parsed, never run: arguments must be literals."""
    if len(text) > _LONGEST_CALL:
        raise ArgumentError(f"a typed step may have {_LONGEST_CALL} characters, not {len(text)}")
    try:
        call = ast.parse(text.strip().removeprefix("."), mode="eval").body
    except SyntaxError as error:
        raise ArgumentError(f"cannot read {text!r}: {error.msg}") from None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise ArgumentError(f"expected one step, such as tile(i=16), not {text!r}")
    name = declaration(call.func.id).name
    if any(option.arg is None for option in call.keywords):
        raise ArgumentError(f"give {name} the dict itself, without **")
    try:
        args = [ast.literal_eval(value) for value in call.args]
        options = {str(option.arg): ast.literal_eval(option.value) for option in call.keywords}
    except (ValueError, TypeError):
        raise ArgumentError(f"the arguments of {name} must be numbers, quoted names, lists or dicts") from None
    method = getattr(schedule, name)
    try:
        inspect.signature(method).bind(*args, **options)
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}") from None
    after: Schedule = method(*args, **options)
    return after
