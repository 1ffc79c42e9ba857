"""Python source for the values that polysched's functions are called with."""

import ast
import base64
import builtins
import copy
import inspect
import keyword
import math
import pickle
import sys
import textwrap
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import islpy as isl
import numpy as np

from polysched.arguments.buffers import Buffer, describe
from polysched.arguments.copies import filled
from polysched.errors import ArgumentError
from polysched.frontend.python.syntax.function_info import function_info
from polysched.frontend.python.syntax.source import definition
from polysched.isl_tree.cursor import Cursor
from polysched.jitted.function import Jitted
from polysched.model.device import Device
from polysched.model.dtypes import NAMES
from polysched.passes.step import Step
from polysched.polyhedra.names import fresh
from polysched.program import Program
from polysched.schedule import Schedule

MOST_BYTES = 2**26

# What is installed wherever polysched is. Anything else has to be in the script.
_AT_HAND = sys.stdlib_module_names | {"islpy", "ml_dtypes", "numpy", "polysched"}
_HEAD = """\
import islpy as isl
import numpy as np

import polysched as ps
import polysched.testing
from polysched.testing.script import unpack, unpack_arrays"""


def program_of(schedule: Schedule) -> Program:
    """The program as it was before any step."""
    program = Program.__new__(Program)  # Its state has been through the constructor already.
    program._state, program._notes = schedule._source, ()
    return program


def comment(text: str) -> str:
    """Whatever `text` holds, as lines that do nothing."""
    lines = ("".join(c if c.isprintable() else "?" for c in line) for line in text.splitlines())
    # Python looks for an encoding on the first two lines of a file.
    return "\n".join(
        f"# {line}".replace("coding:", "coding :").replace("coding=", "coding =").rstrip() for line in lines
    )


def unpack(text: str) -> Any:
    """Scripts call this."""
    return pickle.loads(zlib.decompress(base64.b64decode(text)))


def unpack_arrays(text: str) -> list[Any]:
    """Scripts call this. The arrays have the strides, the alignment and the overlap of those that were packed."""
    return filled(*unpack(text))


def _packed(value: object) -> str:
    text = base64.b64encode(zlib.compress(pickle.dumps(value))).decode()
    return '"""\n' + "\n".join(text[n : n + 116] for n in range(0, len(text), 116)) + '\n"""'


class Script:
    """Definitions, which grow as `spell` needs them. Functions and steps are source; programs and data are packed."""

    def __init__(self) -> None:
        self._blocks: list[str] = []
        self._taken = {"isl", "np", "ps", "polysched", "unpack", "unpack_arrays", *keyword.kwlist, *vars(builtins)}
        # By identity. Each value is held too, so that no other gets its address.
        self._names: dict[int, tuple[str, object]] = {id(np): ("np", np), id(isl): ("isl", isl)}
        self._arrays: dict[str, tuple[Buffer, Any]] = {}

    def text(self, header: str, last: str) -> str:
        arrays = []
        if self._arrays:
            layouts, contents = zip(*self._arrays.values(), strict=True)
            described = (f"{name}: {a.dtype} of shape {a.shape}" for name, (a, _) in self._arrays.items())
            unpacking = f"[{', '.join(self._arrays)}] = unpack_arrays({_packed((layouts, contents))})"
            arrays.append(comment("\n".join(described)) + "\n" + unpacking)
        return "\n\n".join([header, _HEAD, *arrays, *self._blocks, last]) + "\n"

    def call(self, name: str, args: Iterable[Any], keywords: Mapping[str, Any]) -> str:
        parts = [self.spell(value) for value in args]
        if all(key.isidentifier() and key.isascii() and not keyword.iskeyword(key) for key in keywords):
            parts += [f"{key}={self.spell(value, key)}" for key, value in keywords.items()]
        else:
            parts.append(f"**{self.spell(dict(keywords))}")
        return f"{name}({', '.join(parts)})"

    def spell(self, value: Any, hint: str = "") -> str:
        """An expression for `value`. A definition that it needs is called `hint`, if that name is free."""
        if id(value) in self._names:
            return self._names[id(value)][0]
        if type(value) in (type(None), type(...), bool, int, str, bytes, range, Device):
            return f"ps.{value!r}" if isinstance(value, Device) else repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f"float({str(value)!r})"
        if type(value) in (list, tuple):
            items = ", ".join(map(self.spell, value))
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict:
            return "{" + ", ".join(f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, Step):
            return self.call("ps.Step", [value.name, *value.args], value.options)
        if isinstance(value, Cursor | isl.Schedule | isl.ScheduleNode):
            tree = value.tree if isinstance(value, Cursor) else value
            return f"isl.Schedule({str(tree.get_schedule() if isinstance(tree, isl.ScheduleNode) else tree)!r})"
        if isinstance(value, np.ufunc) and getattr(np, name := value.__name__, None) is value:
            return f"np.{name}"
        return self._define(value, hint)

    def _define(self, value: Any, hint: str) -> str:
        kinds = [(Schedule, "schedule"), (Program, "program"), (np.ndarray, "array"), (Jitted, "jitted")]
        usual = next((word for kind, word in kinds if isinstance(value, kind)), getattr(value, "__name__", "value"))
        wanted = hint or usual
        name = fresh(wanted if wanted.isidentifier() else "function", self._taken, "_")
        self._taken.add(name)
        self._names[id(value)] = name, value
        if isinstance(value, np.ndarray) and value.dtype in NAMES and (layout := describe(value)):
            if value.nbytes + sum(content.nbytes for _, content in self._arrays.values()) > MOST_BYTES:
                raise ArgumentError(f"a reproducer holds at most {MOST_BYTES} bytes of arrays: use smaller ones")
            self._arrays[name] = layout, np.array(value)
        else:
            self._blocks.append(self._definition(name, value))
        return name

    def _definition(self, name: str, value: Any) -> str:
        if isinstance(value, ModuleType):
            return f"import {value.__name__} as {name}"
        if isinstance(value, Program):
            return f"{comment(repr(value))}\n{name} = unpack({_packed(value)})"
        if isinstance(value, Schedule):
            return f"{name} = {self._schedule(value)}"
        if isinstance(value, Jitted):
            options = {"target": value._target, "device": value._device, **value._numerics.changes()}
            made = self.call("ps.jit", [value._function], options)
            # Which extents become symbols depends on the calls that came before.
            history = f"{value._first_sizes!r}, frozenset({sorted(value._symbolic, key=str)!r})"
            return f"{name} = {made}\n{name}._first_sizes, {name}._symbolic = {history}"
        if isinstance(value, partial):
            return f"{name} = {self.call(self.spell(partial), [value.func, *value.args], value.keywords)}"
        home = str(getattr(value, "__module__", None) or type(value).__module__)
        if home.partition(".")[0] in _AT_HAND:
            if getattr(sys.modules.get(home), own := getattr(value, "__name__", ""), None) is value:
                return f"from {home} import {own} as {name}"
            try:
                return f"{name} = unpack({_packed(value)})"
            except (pickle.PicklingError, AttributeError, TypeError):
                pass
        if isinstance(value, FunctionType):
            return self._function(name, value)
        raise ArgumentError(f"a reproducer cannot hold {name}, a value of type {type(value).__name__}")

    def _schedule(self, schedule: Schedule) -> str:
        device = "ps.Device()" if schedule.device == Device() else self.spell(schedule.device)
        options = "".join(f", {name}={value}" for name, value in schedule.steps.numerics.changes().items())
        start = f"{self.spell(program_of(schedule))}.schedule(device={device}{options})"
        steps = textwrap.indent("".join(f"{self.spell(step)},\n" for step in schedule.steps), "    ")
        return f"{start}.apply(\n{steps})" if steps else start

    def _function(self, name: str, function: FunctionType) -> str:
        """Its source without decorators and annotations, after definitions of the outer names that it reads."""
        if (found := definition(function)) is None:
            raise ArgumentError(f"a reproducer needs the source of {function.__qualname__}, which has none")
        outer = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        self._taken |= function_info(found).locals
        renamed = {old: self._variable(old, outer[old]) for old in sorted(function_info(found).free) if old in outer}
        node = copy.deepcopy(found)
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                part.id = renamed.get(part.id, part.id)
            elif isinstance(part, ast.arg):
                part.arg, part.annotation = renamed.get(part.arg, part.arg), None
        node.args.defaults = self._expressions(function.__defaults__ or ())
        given = function.__kwdefaults__ or {}
        node.args.kw_defaults = [
            self._expressions([given[each.arg]])[0] if each.arg in given else None for each in node.args.kwonlyargs
        ]
        if isinstance(node, ast.Lambda):
            return f"{name} = {ast.unparse(node)}"
        node.name, node.decorator_list, node.returns = name, [], None
        return ast.unparse(node)

    def _variable(self, wanted: str, value: Any) -> str:
        if (text := self.spell(value, wanted)).isidentifier() and not keyword.iskeyword(text):
            return text
        self._taken.add(name := fresh(wanted, self._taken, "_"))
        self._blocks.append(f"{name} = {text}")
        return name

    def _expressions(self, values: Sequence[Any]) -> list[ast.expr]:
        return [ast.parse(self.spell(value), mode="eval").body for value in values]
