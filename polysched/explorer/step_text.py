"""Steps as Python calls: written to be pasted, and read as they are typed."""

import ast
import inspect
import keyword
from typing import Any

from polysched.errors import ArgumentError
from polysched.model.device import Device
from polysched.passes.declaration import declaration
from polysched.passes.step import Step
from polysched.schedule import Schedule

# A step's name, its arguments and its options.
TypedCall = tuple[str, list[Any], dict[str, Any]]


def call_text(step: Step) -> str:
    """Unlike `str(step)`, it has a whole tree, and keeps a dict whose keys cannot be keywords."""
    keys = [key for value in step.args if isinstance(value, dict) for key in value]
    if step.name != "adopt" and all(key.isascii() and not keyword.iskeyword(key) for key in keys):
        return str(step)
    parts = [*map(repr, step.args), *(f"{key}={value!r}" for key, value in step.options.items())]
    return f"{step.name}({', '.join(parts)})"


def code(schedule: Schedule) -> str:
    """A statement that makes `schedule` from `program`."""
    stated, defaults = schedule.device.limits() | schedule.device.unusual_figures(), Device().limits()
    limits = [f"{name}={value!r}" for name, value in stated.items() if value != defaults.get(name)]
    options = [f"device=ps.Device({', '.join(limits)})"] if limits else []
    options += [f"{name}={value}" for name, value in schedule.steps.numerics.changes().items()]
    start = f"program.schedule({', '.join(options)})"
    calls = "".join(f"    .{call_text(step)}\n" for step in schedule.steps)
    return f"schedule = (\n    {start}\n{calls})" if calls else f"schedule = {start}"


def read_calls(text: str) -> list[TypedCall]:
    """The calls in a text such as `tile(i=4).reverse("i.tile")`. It is parsed, never run."""
    try:
        node = ast.parse(f"_.{text.strip().removeprefix('.')}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ArgumentError(f"cannot read {text!r}: {getattr(error, 'msg', error)}") from None
    calls = []
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        name = declaration(node.func.attr).name
        if any(option.arg is None for option in node.keywords):
            raise ArgumentError(f"give {name} the dict itself, without **")
        try:
            args = [ast.literal_eval(value) for value in node.args]
            options = {str(option.arg): ast.literal_eval(option.value) for option in node.keywords}
        except (TypeError, ValueError, RecursionError):
            raise ArgumentError(f"{name} takes literal arguments: numbers, quoted names, lists or dicts") from None
        calls.append((name, args, options))
        node = node.func.value
    if not isinstance(node, ast.Name):
        raise ArgumentError(f"expected a call with literal arguments, such as tile(i=16), not {text!r}")
    return calls[::-1]


def called(schedule: Schedule, call: TypedCall) -> Schedule:
    """The schedule after a call of one of its steps' methods."""
    name, args, options = call
    method = getattr(schedule, name)
    try:
        inspect.signature(method).bind(*args, **options)
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}") from None
    after: Schedule = method(*args, **options)
    return after
