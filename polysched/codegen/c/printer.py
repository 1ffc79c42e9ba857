"""The IR as CUDA C++. The host's printer extends this one."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from math import inf

from polysched.codegen.c.constants import memory_type
from polysched.codegen.c.float_operations import Dialect
from polysched.codegen.c.indices import Indices, Number, fits
from polysched.codegen.c.precedence import Code, Precedence, conditional
from polysched.codegen.c.statement_printer import StatementPrinter, comment, is_variable
from polysched.codegen.identifiers import Names
from polysched.lower.addresses import Memory
from polysched.lower.ir import Comment, Declare, For, GridLoop, If, Let, LetValue, Mask, Move, Node, Pointer, Run
from polysched.model.arrays import VECTOR_BYTES, Array
from polysched.model.index import Index, index, negation
from polysched.model.ranges import Ranges

HARDWARE = ("blockIdx.", "threadIdx.")


class Printer:
    """Names and types each variable where it is declared. One that is never declared is a parameter of the kernel."""

    statement_printer = StatementPrinter

    def __init__(
        self, memory: Memory, sizes: Collection[str], ranges: Ranges, faults: dict[str, int], dialect: Dialect
    ) -> None:
        self.memory, self.sizes, self.faults, self.dialect = memory, sizes, faults, dialect
        self.names = Names()
        self.parameters = ranges
        self.wide: dict[str, bool] = {}
        self.used: set[str] = set()
        self.sums: dict[str, Index] = {}

    def name_arrays(self, arrays: Iterable[str]) -> None:
        """Give these the first choice of identifiers."""
        for array in arrays:
            self.names.of("array", array)

    def fault(self, message: str) -> int:
        """The number that reports `message`, in all of a program's kernels."""
        return self.faults.setdefault(message, len(self.faults) + 1)

    def is_wide(self, variable: str) -> bool:
        if variable in self.wide:
            return self.wide[variable]
        return not fits(self.parameters.interval(index(variable)))

    def lines(self, nodes: Iterable[Node], ranges: Ranges) -> list[str]:
        """A `Let` that nothing uses is left out."""
        lines: list[str] = []
        nodes = list(nodes)
        for position, node in enumerate(nodes):
            if isinstance(node, Let):
                inside = ranges.defining(node.variable, node.value)
                declaration = self._declared(node.variable, inside.interval(index(node.variable)))
                if len(node.value.terms) > 1 and not any(node.value.calls()):
                    self.sums[node.variable] = node.value
                rest = self.lines(nodes[position + 1 :], inside)
                self.sums.pop(node.variable, None)
                if node.variable in self.used:
                    lines.append(f"const {declaration} = {self._index(node.value, ranges)};")
                return lines + rest
            lines += self._node(node, ranges)
        return lines

    def _node(self, node: Node, ranges: Ranges) -> list[str]:
        statements = self.statement_printer(self._indices(ranges), self.names, self.memory, self.fault, self.dialect)
        match node:
            case For():
                return self._for(node, ranges)
            case GridLoop():
                declaration, name = self._declared(node.variable, (0, inf)), self.names.of("index", node.variable)
                test = f"{name} < {self._index(node.extent, ranges).within(Precedence.SUM)}"
                head = f"for ({declaration} = blockIdx.{node.axis}; {test}; {name} += gridDim.{node.axis})"
                return _block(head, self.lines(node.body, ranges.between(node.variable, 0, node.extent - 1)))
            case If():
                head = f"if ({self._index(node.condition, ranges)})"
                lines = _block(head, self.lines(node.then, ranges.assuming(node.condition)))
                if node.otherwise:
                    lines[-1:] = _block("} else", self.lines(node.otherwise, ranges.assuming(negation(node.condition))))
                return lines
            case Mask():
                return self._mask(node, ranges)
            case Run():
                return statements.spell(node.bodies)
            case LetValue():
                value = statements.value(node.value)
                return [*statements.lines, f"const {self._declared(node.variable, (-inf, inf))} = {value};"]
            case Declare(array, dynamic=(start, size)):
                kind, name = memory_type(array.dtype), self.names.of("array", array.name)
                return [f"{kind}* const {name} = ({kind}*)ps::dynamic_shared<{size}>({start});"]
            case Declare():
                return [self._declaration(node.array)]
            case Pointer():
                kind = "const " * (not node.is_written) + memory_type(self.memory.arrays[node.name].dtype)
                name, *ends = (self.names.of("array", array) for array in (node.name, node.first, node.second))
                chosen = conditional(self._index(node.condition, ranges), *map(Code.atom, ends))
                return [f"{kind}* const {name} = {chosen};"]
            case Move():
                ends = [f"&{statements.place(end)}" for end in (node.registers, node.memory)]
                helper = ("store" if node.stores else "load") + ("" if node.aligned else "_if_aligned")
                return [f"ps::{helper}<{node.width}>({', '.join(reversed(ends) if node.stores else ends)});"]
        assert isinstance(node, Comment)
        return comment(node.text)

    def _for(self, loop: For, ranges: Ranges) -> list[str]:
        ends = [*ranges.interval(loop.first), ranges.interval(loop.last + loop.step)[1]]
        declaration, name = self._declared(loop.variable, (min(ends), max(ends))), self.names.of("index", loop.variable)
        relation, end = ("<", loop.last + 1) if loop.last.is_constant or loop.last.constant < 0 else ("<=", loop.last)
        test = f"{name} {relation} {self._index(end, ranges).within(Precedence.SUM)}"
        advance = f"++{name}" if loop.step == 1 else f"{name} += {loop.step}"
        head = f"for ({declaration} = {self._index(loop.first, ranges)}; {test}; {advance})"
        pragma = [] if loop.unroll is None else ["#pragma unroll" if loop.unroll else "#pragma unroll 1"]
        return pragma + _block(head, self.lines(loop.body, ranges.between(loop.variable, loop.first, loop.last)))

    def _mask(self, mask: Mask, ranges: Ranges) -> list[str]:
        self.wide |= {mask.variable: False, Mask.CELL: False}
        name, cell = self.names.of("index", mask.variable), self.names.of("index", Mask.CELL)
        indices = replace(self._indices(ranges.between(Mask.CELL, 0, mask.bits - 1)), eager="all")
        setting = f"{name} |= unsigned({indices.spell(mask.condition).code}) << {cell};"
        loop = _block(f"for (int {cell} = 0; {cell} < {mask.bits}; ++{cell})", [setting])
        return [f"unsigned {name} = 0;  // A bit for each of this thread's cells in a row.", "#pragma unroll", *loop]

    def _declaration(self, array: Array) -> str:
        text = f"{memory_type(array.dtype)} {self.names.of('array', array.name)}"
        if not is_variable(array):
            text += f"[{array.bytes // array.dtype.itemsize}]"
        return f"{text};" if array.scope == "register" else f"__shared__ __align__({VECTOR_BYTES}) {text};"

    def _declared(self, variable: str, interval: tuple[float, float]) -> str:
        self.wide[variable] = not fits(interval)
        self.used.discard(variable)
        return f"{'long long' if self.wide[variable] else 'int'} {self.names.of('index', variable)}"

    def _index(self, value: Index, ranges: Ranges) -> Code:
        return self._indices(ranges).spell(value).code

    def _indices(self, ranges: Ranges) -> Indices:
        return Indices(
            ranges, self._variable, self.sizes, self.sums, "alternatives" if self.dialect.is_cuda else "none"
        )

    def _variable(self, name: str) -> Number:
        if name.startswith("@") and name[1:].startswith(HARDWARE):
            return Number(Code.atom(name[1:]), False)
        self.used.add(name)
        return Number(Code.atom(self.names.of("index", name)), self.is_wide(name))


def _block(head: str, body: list[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in body), "}"]
