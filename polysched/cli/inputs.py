"""From a command's words to the schedule that it is about."""

import ast
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from polysched.cli.files import load_array, load_order
from polysched.errors import ArgumentError, Error
from polysched.explorer.step_text import called, read_calls
from polysched.frontend.parameters import bind
from polysched.jitted.function import Jitted
from polysched.model.dtypes import BY_NAME
from polysched.model.numerics import DEFAULT
from polysched.program import Program, trace
from polysched.runtime.targets import default_device
from polysched.saved.steps import Steps
from polysched.schedule import Schedule
from polysched.testing.script import program_of


@dataclass(frozen=True)
class Inputs:
    """`given` holds the values on the command line, by parameter. A specification is a string."""

    program: Program
    schedule: Schedule
    function: Callable[..., Any] | None
    given: dict[str, Any]
    for_host: bool


def read_inputs(source: object, options: Namespace) -> Inputs:
    args, keywords = _values(options.values)
    function, device = None, None
    if isinstance(source, Program | Schedule):
        program = source if isinstance(source, Program) else program_of(source)
        given = _by_parameter(program, args, keywords)
    elif callable(source):
        function, device = (source._function, source._device) if isinstance(source, Jitted) else (source, None)
        try:
            call = bind(function, tuple(args), keywords).flattened(specs=True)
        except ArgumentError as error:
            raise ArgumentError(f"{error}. Give each argument as in 'x=f32[M,N]', x=data.npy or x=3") from None
        given = {name: value for name, value in call.values.items() if name not in call.omitted}
        try:
            with redirect_stdout(sys.stderr):
                program = trace(function, *args, **keywords)
        except Error as error:
            for name, value in given.items():
                if isinstance(value, str) and "[" not in value and value not in (*BY_NAME, "size"):
                    error.add_note(f"{name}={value!r} is a string. An array is like 'f32[M,N]' or data.npy.")
            raise
    else:
        file = options.source
        raise ArgumentError(f"{file} holds no statements. Name its program first: FILE.py:NAME ... --schedule {file}")

    start = options.schedule
    numerics = source._numerics if isinstance(source, Jitted) else DEFAULT
    if isinstance(source, Schedule):
        device, numerics = source.device, source.steps.numerics
    fastmath = numerics.fastmath or options.fastmath
    if start is None and isinstance(source, Schedule):
        schedule = source
    elif start == "auto" or (start is None and not options.step):
        schedule = program.auto(options.target, device, reassociate=numerics.reassociate, fastmath=fastmath)
    else:
        device = device or default_device(options.target)
        schedule = program.schedule(device=device, reassociate=numerics.reassociate, fastmath=fastmath)
        if start not in (None, "source"):
            order = load_order(Path(start))
            schedule = program.replay(order) if isinstance(order, Steps) else schedule.adopt(order)
    if fastmath and not schedule.steps.numerics.fastmath:
        schedule = schedule._replayed(replace(schedule.steps.numerics, fastmath=True))
    for text in options.step:
        for typed in read_calls(text):
            schedule = called(schedule, typed)
    return Inputs(program, schedule, function, given, options.target == "cpu")


def _values(words: list[str]) -> tuple[list[Any], dict[str, Any]]:
    args, keywords = [], {}
    for word in words:
        if not (named := re.fullmatch(r"(\w+)=(.*)", word, re.DOTALL)):
            args.append(_value(word))
        elif named[1] in keywords:
            raise ArgumentError(f"{named[1]} is given twice", argument=named[1])
        else:
            keywords[named[1]] = _value(named[2])
    return args, keywords


def _value(text: str) -> Any:
    if text.endswith(".npy"):
        return load_array(Path(text))
    if text.strip() in ("inf", "-inf", "nan"):
        return float(text)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError, RecursionError):
        return text


def _by_parameter(program: Program, args: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    names = [parameter.name for parameter in program._state.signature.parameters]
    given = dict(zip(names, args, strict=False)) | keywords
    if len(given) != len(args) + len(keywords) or not given.keys() <= set(names):
        raise ArgumentError(f"{program.name} takes at most one value for each of {', '.join(names)}")
    if specified := [name for name, value in given.items() if isinstance(value, str)]:
        raise ArgumentError(f"{program.name} is traced already, so {specified[0]} takes only a .npy file or a number")
    return given
