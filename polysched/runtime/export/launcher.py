"""The host's side of a program, as the lines of a function in another language."""

import keyword
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from typing import ClassVar

from polysched.codegen.executable import Argument, Executable, KernelFunction
from polysched.codegen.identifiers import Names
from polysched.lower.ir import For, If, KernelCall, Node, Run
from polysched.model.dtypes import BFLOAT16, FLOAT16
from polysched.model.expressions import Element
from polysched.model.index import FALSE, Atom, Index, index, spell_sum
from polysched.model.sizes import Requirement
from polysched.model.statements import Leave, TensorMap

MARK = "Exported by polysched."

# What C and Python spell alike.
_COMMON_FORMS = {"mul": "{} * {}", "ge": "({} >= {})", "eq": "({} == {})"}
# CUtensorMapDataType, in cuda.h.
_MAP_DTYPES = {FLOAT16: 6, BFLOAT16: 9}


class LauncherPrinter(ABC):
    """`FORMS` spells an `Index`'s other operators, and `RESERVED` holds the names that the function uses for itself."""

    FORMS: ClassVar[Mapping[str, str]]
    RESERVED: ClassVar[Iterable[str]]

    def __init__(self, executable: Executable) -> None:
        self.executable, self.names = executable, Names()
        for word in *keyword.kwlist, *self.RESERVED:
            self.names.of("reserved", word)

    @abstractmethod
    def define(self, variable: str, value: str) -> str: ...

    @abstractmethod
    def require(self, condition: str, message: str) -> str: ...

    @abstractmethod
    def loop(self, node: For, variable: str, body: list[str]) -> list[str]: ...

    @abstractmethod
    def branch(self, condition: str, then: list[str], otherwise: list[str]) -> list[str]: ...

    @abstractmethod
    def launch(self, kernel: KernelFunction, shape: list[str], values: list[str]) -> list[str]:
        """`shape` has three extents for the grid and three for the block. If one is not positive, nothing runs."""

    @abstractmethod
    def leave(self, array: str, position: str, is_polled: bool) -> list[str]:
        """Wait, and end the loop if that bool is false. If it `is_polled`, a fault ends it too."""

    def map_layout(self, tensor_map: TensorMap) -> tuple[int, list[str], list[str]]:
        """The driver's number for the dtype, the extents from the fastest axis on, and the other strides in bytes."""
        array = self.executable.arrays[tensor_map.array]
        extents = [self.spell(array.shape[axis]) for axis in tensor_map.axes]
        strides = [self.spell(array.strides[axis] * array.dtype.itemsize) for axis in tensor_map.axes[1:]]
        return _MAP_DTYPES[array.dtype], extents, strides

    def derived_sizes(self) -> list[str]:
        return [self.define(self.names.of("index", name), self.spell(x)) for name, x in self.executable.sizes.derived]

    def requirements(self) -> list[str]:
        needs = self.executable.sizes.requirements
        return [self.require(self.condition(need), f"{need.reason} needs {need.condition}") for need in needs]

    def condition(self, need: Requirement) -> str:
        return self.spell(need.condition)

    def lines(self, nodes: Iterable[Node]) -> list[str]:
        return [line for node in nodes for line in self._node(node)]

    def spell(self, value: Index) -> str:
        parts = [(self._atom(atom), factor) for atom, factor in value.terms]
        return spell_sum(parts, value.constant, " * ")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            return self.names.of("index", atom)
        form = _COMMON_FORMS.get(atom.operator) or self.FORMS[atom.operator]
        operands = [self.spell(x) if x.atom or x.is_constant else f"({self.spell(x)})" for x in atom.operands]
        if atom.operator in ("ge", "eq"):
            operands = [self.spell(side) for side in atom.operands[0].sides()]
        while len(operands) > form.count("{"):
            operands[:2] = [form.format(*operands[:2])]
        return form.format(*operands)

    def _node(self, node: Node) -> Iterator[str]:
        match node:
            case For():
                yield from self.loop(node, self.names.of("index", node.variable), self.lines(node.body))
            case If():
                yield from self.branch(self.spell(node.condition), self.lines(node.then), self.lines(node.otherwise))
            case Run((Leave(Element(_, array, (Index() as position,)), polled=polled),)):
                is_polled = polled != FALSE and bool(self.executable.faults)
                yield from self.leave(self.names.of("array", array), self.spell(position), is_polled)
            case KernelCall():
                kernel, values = self.executable.kernels[node.kernel], dict(node.values)
                extents = (n for triple in (kernel.grid, kernel.block) for n in (*triple, 1, 1, 1)[:3])
                shape = [self.spell(index(extent).substitute(values)) for extent in extents]
                yield from self.launch(kernel, shape, [self._value(argument, values) for argument in kernel.arguments])

    def _value(self, argument: Argument, values: Mapping[str, Index]) -> str:
        match argument.kind:
            case "index":
                return self.spell(index(argument.source).substitute(values))
            case "array" | "scalar" | "map":
                name = self.names.of("scalar" if argument.kind == "scalar" else "array", argument.source)
                return f"{name}.{argument.part}" if argument.part else name
        assert argument.kind == "fault"
        return "fault"


def has_maps(executable: Executable) -> bool:
    return any(kernel.maps for kernel in executable.kernels)


def support(file: str) -> str:
    """The helpers that are the same in every export."""
    return (files(__package__) / "parts" / file).read_text(encoding="utf-8")


def indented(lines: Iterable[str], width: int) -> list[str]:
    return [" " * width + line if line else line for line in lines]
