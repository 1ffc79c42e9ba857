"""A Python file that runs a program's kernels with PyCUDA, as a function and as a command."""

import ast
import keyword
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from itertools import pairwise
from typing import ClassVar

import numpy as np

from polysched.arguments.trees import accessors
from polysched.codegen.executable import Executable, KernelFunction
from polysched.errors import Unsupported
from polysched.lower.ir import For
from polysched.model import signature
from polysched.model.dtypes import BFLOAT16
from polysched.model.expressions import IndexValue, Scalar
from polysched.model.index import Index, index
from polysched.model.signature import (
    ArrayParameter,
    ConstantParameter,
    Container,
    ImplicitParameter,
    ScalarParameter,
    SizeParameter,
    Structure,
)
from polysched.polyhedra.names import fresh
from polysched.runtime.call_plan import parameter_codes, parameter_format
from polysched.runtime.export.implicit_arrays import ArrayFile
from polysched.runtime.export.launcher import MARK, LauncherPrinter, indented, support
from polysched.runtime.export.scalar_checks import in_python


def script(executable: Executable, stem: str, arrays: Mapping[str, ArrayFile]) -> str:
    return "\n".join(_ScriptPrinter(executable).text(stem, arrays)) + "\n"


class _ScriptPrinter(LauncherPrinter):
    FORMS: ClassVar[Mapping[str, str]] = {
        "div": "_div({}, {})",
        "mod": "_mod({}, {})",
        "min": "min({}, {})",
        "max": "max({}, {})",
        "select": "({1} if {0} else {2})",
        "not": "(not {})",
        "and": "({} and {})",
        "or": "({} or {})",
    }
    RESERVED = ("fault", "min", "max", "range", "np", "math", "int", "float", "complex", "evaluate_wide")

    def text(self, stem: str, stored: Mapping[str, ArrayFile]) -> Iterator[str]:
        executable, declared = self.executable, self.executable.signature
        given = {p.name: self.names.of("given", p.name) for p in declared.parameters}
        passed = [p for p in declared.parameters if not isinstance(p, ImplicitParameter)]
        # `run` keeps the user's names, for calls by keyword. They could hide any other, so the work is done elsewhere.
        names = [name for name, _ in declared.arguments]
        plain = all(name.isidentifier() and not keyword.iskeyword(name) for name in names)
        shown = {name: name if plain else self.names.of("given", name) for name in names}
        paths = [path for name, structure in declared.arguments for path in _paths(shown[name], structure)]
        inner = fresh("_run", set(shown.values()), "_")
        defaults = {name: text for name, value in declared.defaults if (text := _literal(value))}
        parameters = [f"{text}={defaults[name]}" if name in defaults else text for name, text in shown.items()]
        # One with no default that follows one with a default was keyword-only.
        if late := [n for n, (a, b) in enumerate(pairwise(names), 1) if a in defaults and b not in defaults]:
            parameters.insert(late[0], "*")
        owners = [shown[name] for name, structure in declared.arguments for _ in _paths(name, structure)]
        arrays = [getattr(p, "array", None) for p in passed]
        written = list(dict.fromkeys(x for x, array in zip(owners, arrays, strict=True) if array in executable.written))
        lines = [f"def {inner}({', '.join(given[p.name] for p in passed)}):"]
        lines += [*_suite([*self._implicit(given, stored), *self._body(stem, given)]), "", ""]
        lines += [f"def run({', '.join(parameters)}):", f"    return {inner}({', '.join(paths)})", "", ""]
        lines += ['if __name__ == "__main__":', f"    _main(run, {written})"]

        yield f'"""{MARK} `run` launches the kernels of {stem}.cu, and needs NumPy, PyCUDA and NVRTC."""\n'
        yield support("support.py")
        if any(repr(BFLOAT16.name) in line for line in lines):
            yield f"\nimport ml_dtypes  # It gives NumPy the dtype {BFLOAT16}.\n"
        if any("evaluate_wide(" in line for line in lines):
            yield (files("polysched.model.arithmetic") / "wide.py").read_text(encoding="utf-8")
        yield from ("", *lines)

    def define(self, variable: str, value: str) -> str:
        return f"{variable} = {value}"

    def require(self, condition: str, message: str) -> str:
        return f"_require({condition}, {message!a})"

    def loop(self, node: For, variable: str, body: list[str]) -> list[str]:
        return [
            f"for {variable} in range({self.spell(node.first)}, {self.spell(node.last + 1)}, {node.step}):",
            *_suite(body),
        ]

    def branch(self, condition: str, then: list[str], otherwise: list[str]) -> list[str]:
        return [f"if {condition}:", *_suite(then), *(["else:", *_suite(otherwise)] if otherwise else [])]

    def leave(self, array: str, position: str, is_polled: bool) -> list[str]:
        return self.branch(f"not _call.goes_on({array}, {position}{', fault' * is_polled})", ["break"], [])

    def launch(self, kernel: KernelFunction, shape: list[str], values: list[str]) -> list[str]:
        if not kernel.maps:
            head = [repr(kernel.name), repr(parameter_format(kernel)), f"({', '.join(shape)})"]
            shared = [f"shared={kernel.dynamic_bytes}"] if kernel.dynamic_bytes else []
            return [f"_call.launch({', '.join([*head, *values, *shared])})"]
        head = [repr(kernel.name), repr(parameter_codes(kernel)), f"({', '.join(shape)})", str(kernel.dynamic_bytes)]
        maps = []
        for tensor_map, array in zip(kernel.maps, values, strict=False):
            dtype, extents, strides = self.map_layout(tensor_map)
            layout = f"[{', '.join(extents)}], [{', '.join(strides)}], {tensor_map.box}"
            maps.append(f"_tensor_map({array}, {dtype}, {layout})")
        return [f"_call.launch_with_maps({', '.join([*head, *maps, *values[len(maps) :]])})"]

    def _implicit(self, given: Mapping[str, str], stored: Mapping[str, ArrayFile]) -> Iterator[str]:
        for p in self.executable.signature.parameters:
            if isinstance(p, ImplicitParameter) and p.name not in stored:
                yield self.define(given[p.name], given[p.array])
            elif isinstance(p, ImplicitParameter):
                array, file = self.executable.arrays[p.array], stored[p.array]
                layout = f"{array.dtype.name!r}, {self._tuple(array.shape)}, {self._tuple(array.strides)}"
                yield self.define(given[p.name], f"_stored({file.name!r}, {file.offset}, {layout})")

    def _body(self, stem: str, given: Mapping[str, str]) -> Iterator[str]:
        executable = self.executable
        yield from self._sizes(given)
        yield f"_call = _Invocation({f'{stem}.cu'!r})"
        yield from self._arguments(given)
        yield "_call.check_overlap()"
        yield from self._checks(given)
        for name, array in executable.arrays.items():
            if array.role != "argument":
                kind = array.dtype.str if array.dtype.names else array.dtype.name  # Only kernels know the fields.
                layout = f"{kind!r}, {self._tuple(array.shape)}, {self._tuple(array.strides)}"
                yield f"{self.names.of('array', name)} = _Operand({layout})"
        if executable.faults:
            yield "fault = _call.fault_word()"
        yield from self.lines(executable.host)
        yield f"_call.finish(fault, {executable.faults!a})" if executable.faults else "_call.finish()"
        yield f"return {self._result(executable.signature.result)}"

    def _sizes(self, given: Mapping[str, str]) -> Iterator[str]:
        """Each symbol from the first place where it stands alone, and what is required of them."""
        executable, sizes = self.executable, self.executable.sizes
        parameters = executable.signature.parameters
        places = [
            (p.value, f"_integer({p.name!a}, {given[p.name]})") for p in parameters if isinstance(p, SizeParameter)
        ]
        for field in "shape", "strides":
            for p in (p for p in parameters if isinstance(p, ArrayParameter)):
                values = enumerate(getattr(executable.arrays[p.array], field))
                places += [(value, f"_size({p.name!a}, {given[p.name]}, {field!r}, {axis})") for axis, value in values]
        for symbol in sizes.symbols:
            yield self.define(self.names.of("index", symbol), next(text for at, text in places if at == index(symbol)))
        yield from self.derived_sizes() + self.requirements()

    def _arguments(self, given: Mapping[str, str]) -> Iterator[str]:
        executable, first = self.executable, dict[str, str]()
        for p in executable.signature.parameters:
            value = given[p.name]
            match p:
                case ArrayParameter() if first.setdefault(p.array, p.name) != p.name:
                    yield self.require(f"{value} is {given[first[p.array]]}", f"{p.name} must be {first[p.array]}")
                case ArrayParameter():
                    array = executable.arrays[p.array]
                    layout = repr(array.dtype.name), self._tuple(array.shape), self._tuple(array.strides)
                    facts = f"({', '.join(layout)}, {array.misalignment}), {p.array in executable.written}"
                    call = f"_call.argument({p.name!a}, {value}, {facts}, {array.overlap!a})"
                    yield f"{self.names.of('array', p.array)} = {call}"
                case SizeParameter():
                    yield self.require(f"{value} == {self.spell(p.value)}", f"{p.name} must be {p.value}")
                case ScalarParameter():
                    number = f"_scalar({p.name!a}, {value}, {p.dtype.name!r})"
                    yield self.define(self.names.of("scalar", p.name), number)
                case ConstantParameter() if _literal(p.value):
                    yield self.require(f"{value} == {_literal(p.value)}", f"{p.name} must be {p.value!r}")
                case ConstantParameter():
                    yield f"# The kernels are specialised on {f'{p.name} = {p.value!r}'!a}, whatever is given."

    def _checks(self, given: Mapping[str, str]) -> list[str]:
        def leaf(node: Scalar | IndexValue) -> str:
            return given[node.name] if isinstance(node, Scalar) else self.spell(node.value)

        lines = list(in_python(self.executable.sizes.checks, leaf))
        return ['with np.errstate(all="ignore"):', *_suite(lines)] if lines else []

    def _result(self, result: signature.Result) -> str:
        match result:
            case signature.ConstantResult(signature.ArgumentPart()):
                hint = "Return only arrays and numbers, in tuples, lists and dicts."
                raise Unsupported("Exporting a program that returns an object which it was given", hint=hint)
            case signature.ConstantResult(value):
                if text := _literal(value):
                    return text
                raise Unsupported(f"Exporting a program that returns the constant {value!r}")
            case signature.SizeResult(size):
                return self.spell(size)
            case signature.Results(Container(kind, keys), items) if kind is dict:
                texts = [self._result(signature.ConstantResult(key)) for key in keys]
                pairs = zip(texts, map(self._result, items), strict=True)
                return f"{{{', '.join(map(': '.join, pairs))}}}"
            case signature.Results("wide", (high, low)):
                return f"_number({self._result(high)}) * 2**64 + _number({self._result(low)}) % 2**64"
            case signature.Results("choice", (test, then, otherwise)):
                return f"({self._result(then)} if _number({self._result(test)}) else {self._result(otherwise)})"
            case signature.Results("rows", (array,)):
                return f"list({self._result(array)})"
            case signature.Results("cut", (signature.ArrayResult(name), *lengths)):
                extents = "".join(f"_number({self._result(length)}), " for length in lengths).rstrip()
                strides = self._tuple(self.executable.arrays[name].strides)
                return f"_call.result({self.names.of('array', name)}, (({extents}), {strides}, 0), False)"
            case signature.Results(Container(kind), items):
                if kind not in (tuple, list):
                    hint = "The script cannot import that class. Return a tuple, a list or a dict."
                    raise Unsupported(f"Exporting a program that returns a {kind.__name__}", hint=hint)
                parts = "".join(f"{self._result(item)}, " for item in items).rstrip()
                return f"({parts})" if kind is tuple else f"[{parts}]"
        assert isinstance(result, signature.ArrayResult)
        view = None
        if result.shape is not None:
            offset = self.spell(result.offset or index(0))
            view = f"({self._tuple(result.shape)}, {self._tuple(result.strides)}, {offset})"
        dtype = "" if result.dtype is None else f", {result.dtype.name!r}"
        return f"_call.result({self.names.of('array', result.array)}, {view}, {result.scalar}{dtype})"

    def _tuple(self, values: Iterable[Index]) -> str:
        parts = [*map(self.spell, values)]
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def _paths(root: str, structure: Structure | None) -> list[str]:
    """The Python that picks each leaf of an argument."""
    if structure is None:
        return [root]
    container, children = structure
    for key in container.keys:
        if not (_literal(key) if issubclass(container.kind, dict) else str(key).isidentifier()):
            raise Unsupported(f"Exporting a program that takes a {container.kind.__name__} with the key {key!r}")
    steps = zip(accessors(container, len(children)), children, strict=True)
    return [path for step, child in steps for path in _paths(root + step, child)]


def _suite(body: list[str]) -> list[str]:
    return indented(body or ["pass"], 4)


def _literal(value: object) -> str | None:
    """Python's text for a plain value, or for a NumPy number."""
    if isinstance(value, np.generic):
        return f"np.frombuffer({value.tobytes()!r}, {value.dtype.name!r})[0]"
    try:
        ast.literal_eval(text := ascii(value))
    except (SyntaxError, ValueError):
        return f"np.{np.result_type(value).name}('{value}').item()" if isinstance(value, float | complex) else None
    return text if text.isprintable() else None
