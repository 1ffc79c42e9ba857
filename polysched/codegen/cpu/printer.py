"""The host's IR as C++ with OpenMP."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from polysched.codegen.c.constants import memory_type
from polysched.codegen.c.indices import Indices
from polysched.codegen.c.precedence import Code
from polysched.codegen.c.printer import Printer
from polysched.codegen.c.statement_printer import StatementPrinter, is_variable
from polysched.codegen.cpu.masks import HiddenTests, tested_variables
from polysched.lower.cpu.forms import stored_as
from polysched.lower.cpu.nodes import Threads, Vectors
from polysched.lower.cpu.polls import QUANTUM, Strips, has_polls
from polysched.lower.cpu.streams import Streams
from polysched.lower.cpu.vectors import needs_fence
from polysched.lower.ir import Declare, For, Node, Poll, Prefetch
from polysched.model.arrays import Array
from polysched.model.dtypes import part_type
from polysched.model.expressions import Apply, Element, Expression, postorder
from polysched.model.index import Index, at_least, maximum
from polysched.model.ranges import Ranges

# The function's last parameter. No name of a user's starts with an underscore.
CALL = "_call"
METER = f"ps::Meter<{QUANTUM}> _meter{{{CALL}}};"
# Where sizes leave a loop fewer accesses than this, one thread runs it.
LEAST_SHARED = 1 << 15
MOST_STACK_BYTES = 4096
MOST_UNROLLED = 16


class EagerStatements(StatementPrinter):
    """Both sides of a choice are loaded ahead of it, so that GCC needs no masked load. See `needs_fence`."""

    def _begin(self, roots: Sequence[Expression]) -> None:
        super()._begin(roots)
        choices = (node for node in postorder(roots) if isinstance(node, Apply) and node.operation == "where")
        self._chosen = set(postorder(side for choice in choices for side in choice.operands[1:]))

    def _node(self, node: Expression) -> Code:
        code = super()._node(node)
        if not isinstance(node, Element) or node not in self._chosen or code.text.isidentifier():
            return code
        return self._named(node, code)

    def _store(self, target: Element, value: Code) -> str:
        if not _is_planar(self.memory.arrays[target.array]):
            return super()._store(target, value)
        return f"{self.names.of('array', target.array)}.set({self._address(target)}, {value});"


def _fits_the_stack(array: Array) -> bool:
    return array.size.is_constant and array.bytes <= MOST_STACK_BYTES


def _is_planar(array: Array) -> bool:
    return array.dtype.kind == "c" and array.scope == "register" and not is_variable(array) and array.size.is_constant


class HostPrinter(Printer):
    statement_printer = EagerStatements
    depth = 0
    regions = 0
    leave = "return"  # What ends the work of the thread that runs this point.
    hidden = frozenset[str]()  # The variables whose tests GCC must not work out. See masks.py.

    def _indices(self, ranges: Ranges) -> Indices:
        plain = super()._indices(ranges)
        return HiddenTests(**vars(plain), hidden=self.hidden) if self.hidden else plain

    def _declared(self, variable: str, interval: tuple[float, float]) -> str:
        """As wide as a pointer. Under a condition, GCC would gather the elements that a narrower index runs through."""
        return super()._declared(variable, (-inf, inf))

    def _node(self, node: Node, ranges: Ranges) -> list[str]:
        if isinstance(node, Poll):
            return [self._poll(str(self._index(node.work, ranges)))]
        if isinstance(node, Prefetch):
            (address,), name = node.first.subscripts, self.names.of("array", node.first.array)
            assert isinstance(address, Index)
            first, stride = self._index(address, ranges), self._index(node.stride, ranges)
            return [f"ps::prefetch<{node.nbytes}, {node.rows}>({name}, {first}, {stride});"]
        if not isinstance(node, Declare):
            return super()._node(node, ranges)
        array = replace(node.array, dtype=stored_as(node.array.dtype))
        kind, name = memory_type(array.dtype), self.names.of("array", array.name)
        if is_variable(array):
            return [f"{kind} {name}{{}};"]
        if _is_planar(array):
            kind = f"ps::Planar<{memory_type(part_type(array.dtype))}, {array.size.constant}>"
        if _fits_the_stack(array):
            return [f"__align__(64) {f'{kind} {name};' if _is_planar(array) else self._declaration(array)}"]
        room, fault = self.names.temporary(), self.names.of("fault", "fault")
        number = self.fault(f"the host has too little memory for the temporary {array.name}")
        return [
            f"const ps::Scratch<{kind}> {room}({1 if _is_planar(array) else self._index(array.size, ranges)});",
            f"if (!{room}.data) {{ *{fault} = {number}; {'continue' if self.depth else 'return'}; }}",
            f"{kind}& __restrict__ {name} = *{room}.data;"
            if _is_planar(array)
            else f"{kind}* __restrict__ const {name} = {room}.data;",
        ]

    def _for(self, loop: For, ranges: Ranges) -> list[str]:
        if isinstance(loop, Threads):
            return self._threads(loop, ranges)
        if isinstance(loop, Strips):
            return self._strips(loop, ranges)
        if isinstance(loop, Streams):
            return self._streams(loop, ranges)
        self.hidden = tested_variables(loop)
        head, *rest = self._plain(loop, ranges)
        self.hidden = frozenset()
        if needs_fence(loop):
            rest.insert(0, '  asm volatile("");  // Not in vectors.')
        elif isinstance(loop, Vectors):
            return ["#pragma omp simd", head, *rest]
        # GCC drops the hint, with a warning, from a loop whose test has branches.
        hint = [f"#pragma GCC unroll {MOST_UNROLLED}"] if loop.unroll and loop.last.is_constant else []
        return [*hint, head, *rest]

    def _plain(self, loop: For, ranges: Ranges) -> list[str]:
        self.depth += 1
        lines = super()._for(replace(loop, unroll=None), ranges)
        self.depth -= 1
        return lines

    def _threads(self, loop: Threads, ranges: Ranges) -> list[str]:
        self.regions += 1
        label = f"_stopped{self.regions}"
        self.leave = f"goto {label}"
        head, *body, end = self._plain(loop, ranges)
        self.leave = "return"

        sharing = "dynamic" if loop.uneven else "static"
        if loop.runs:
            sharing += f", {self._index(maximum(loop.last - loop.first, 0) // (loop.runs * loop.step) + 1, ranges)}"
        pragma = f"#pragma omp parallel for schedule({sharing})"
        if loop.accesses is not None:
            pragma += f" if({self._index(at_least(loop.accesses, LEAST_SHARED), ranges)})"
        if has_polls(loop.body):
            pragma += " firstprivate(_meter)"
            body = ["  {", *_indented(body), "  }", f"  {label}:;"]
        fence = '  asm volatile("");  // One code for all iterations, whoever runs them.'
        return [pragma, head, fence, *body, end]

    def _strips(self, loop: Strips, ranges: Ranges) -> list[str]:
        """The body is printed for the whole loop's bounds, of which more is known than of a strip's."""
        lines = self._for(replace(loop.whole, unroll=None), ranges)
        name, span = self.names.of("index", loop.variable), loop.length * loop.step
        start, end, last = f"_{name}_from", f"_{name}_to", f"_{name}_last"
        advance = f"++{name}" if loop.step == 1 else f"{name} += {loop.step}"
        head = next(n for n, line in enumerate(lines) if line.startswith("for ("))
        lines[head] = f"for (long long {name} = {start}; {name} < {end}; {advance}) {{"
        bounds = f"{start} = {self._index(loop.first, ranges)}, {last} = {self._index(loop.last, ranges)}"
        return [
            f"for (long long {bounds}, {end}; {start} <= {last}; {start} = {end}) {{",
            f"  {end} = {last} - {start} < {span} ? {last} + 1 : {start} + {span};",
            f"  {self._poll(f'({end} - {start}) * {-(-loop.work // loop.step)}')}",
            *_indented(lines),
            "}",
        ]

    def _streams(self, loop: Streams, ranges: Ranges) -> list[str]:
        name, strip = self.names.of("index", loop.variable), self.names.of("array", loop.strip.name)
        opening, start = self._declared(loop.start, (-inf, inf)), self.names.of("index", loop.start)
        _, *body = self._plain(replace(loop, body=loop.buffered), ranges.between(loop.start, loop.first, loop.last))
        (address,), end, last = loop.destination.subscripts, f"_{name}_to", f"_{name}_last"
        assert isinstance(address, Index)
        destination = f"&{self.names.of('array', loop.destination.array)}[{self._index(address, ranges)}]"
        bounds = f"{opening} = {self._index(loop.first, ranges)}, {last} = {self._index(loop.last, ranges)}"
        inside = [
            f"{end} = {start} + ps::strip_length<{loop.strip.bytes}>({destination});",
            f"if ({end} > {last}) {end} = {last} + 1;",
            f"__align__(64) {self._declaration(loop.strip)}",
            "#pragma omp simd",
            f"for (long long {name} = {start}; {name} < {end}; ++{name}) {{",
            *body,
            f"ps::stream({destination}, {strip}, {end} - {start});  // Past the caches.",
        ]
        return [f"for ({bounds}, {end}; {start} <= {last}; {start} = {end}) {{", *_indented(inside), "}"]

    def _poll(self, work: str) -> str:
        return f"if (_meter.stops({work})) {self.leave};"


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
