"""Statements in C, with each common subexpression computed once."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from polysched.codegen.c.atomics import atomic_helper
from polysched.codegen.c.constants import cast, literal, loaded, memory_type, stored, value_type
from polysched.codegen.c.float_operations import Dialect
from polysched.codegen.c.fused import fused, kept_apart
from polysched.codegen.c.indices import Indices
from polysched.codegen.c.operations import choice, spell
from polysched.codegen.c.powers import shortened
from polysched.codegen.c.precedence import Code, Precedence, call
from polysched.codegen.identifiers import Names
from polysched.lower.addresses import Memory
from polysched.model import expressions
from polysched.model.arrays import Array
from polysched.model.atomics import AtomicUpdate
from polysched.model.dtypes import ACCUMULATORS, BOOL, FLOAT32, INT32, INT64, PARTS, is_complex
from polysched.model.expressions import Apply, Checked, Constant, Element, Expression, IndexValue, Scalar, Shuffle
from polysched.model.index import CONDITIONS, FALSE, ONE, TRUE, ZERO, Call, Index
from polysched.model.statements import (
    Assign,
    Barrier,
    Body,
    Instruction,
    Leave,
    Opaque,
    Reference,
    accesses_of,
    rewritten,
)
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.codegen.c.complex_parts import in_parts

# A longer expression gets a name of its own.
LONGEST = 72


def comment(text: str) -> list[str]:
    """Users' names may be in `text`: no line break or backslash may lead out of the comment."""
    plain = "".join(character if " " <= character <= "~" and character != "\\" else "_" for character in text)
    return [f"// {line}" for line in textwrap.wrap(plain, 100)]


class StatementPrinter:
    """Spells the statements at one point of a kernel. `fault` gives the number that reports a message."""

    def __init__(
        self, indices: Indices, names: Names, memory: Memory, fault: Callable[[str], int], dialect: Dialect
    ) -> None:
        self.dialect = dialect
        self.indices, self.names, self.memory, self.fault = indices, names, memory, fault
        self.lines: list[str] = []
        self.codes: dict[Expression, Code] = {}
        self.uses: Counter[Expression] = Counter()
        self.holding = TRUE

    def spell(self, bodies: Sequence[Body]) -> list[str]:
        for run in self._runs([_printable(body, self.dialect) for body in bodies]):
            roots = [root for body in run for root in _roots(body)]
            self._begin(roots)
            for body in run:
                if isinstance(body, Assign):
                    self._assign(body)
                elif isinstance(body, Opaque):
                    self._opaque(body)
                elif isinstance(body, Instruction):
                    self._instruction(body)
                elif isinstance(body, Leave):
                    self._leave(body)
                else:
                    self.lines += [*comment(body.reason), "__syncthreads();"]
        return self.lines

    def place(self, element: Element) -> str:
        code, name = self._address(element), self.names.of("array", element.array)
        return name if is_variable(self.memory.arrays[element.array]) else f"{name}[{code}]"

    def _address(self, element: Element) -> Code:
        (address,) = element.subscripts
        return self.indices.spell(address).code if isinstance(address, Index) else self.codes[address]

    def _store(self, target: Element, value: Code) -> str:
        return f"{self.place(target)} = {stored(target.dtype, value)};"

    def _begin(self, roots: Sequence[Expression]) -> None:
        """Start on statements that share their values."""
        self.codes = {}
        self.uses = Counter([*roots, *(child for node in expressions.postorder(roots) for child in node.children)])

    def _runs(self, bodies: Sequence[Body]) -> Iterator[list[Body]]:
        """Neighbours that may share values, since none of them reads what an earlier one writes."""
        run: list[Body] = []
        written: set[str] = set()
        for body in bodies:
            touched = [(self.memory.arrays[access.array].storage, access.writes) for access in accesses_of(body)]
            if run and (_stands_alone(body) or _stands_alone(run[-1]) or any((s, False) in touched for s in written)):
                yield run
                run, written = [], set()
            run.append(body)
            written |= {storage for storage, writes in touched if writes}
        yield run

    def _assign(self, body: Assign) -> None:
        before, self.holding = len(self.lines), body.target.guard
        if isinstance(body.value, AtomicUpdate):
            self._atomic(body.target, body.value)
        else:
            *_, value = map(self._value, _roots(body))
            self.lines.append(self._store(body.target, value))
        if self.holding != TRUE:
            inside = [f"  {line}" for line in self.lines[before:]]
            self.lines[before:] = [f"if ({self.indices.spell(self.holding).code}) {{", *inside, "}"]
        self.holding = TRUE

    def _atomic(self, target: Element, update: AtomicUpdate) -> None:
        """The term's checks are made in any case. The rest may read the target, so it waits for the condition."""
        checks = [node for node in expressions.postorder([update.term]) if isinstance(node, Checked)]
        *_, test = map(self._value, [*target.children, *checks, update.condition])
        before, known = len(self.lines), dict(self.codes)
        term = self._value(update.term)
        if update.operator == "alone":
            self.lines.append(self._store(target, term))
        else:
            helper = atomic_helper(update.operator, self.memory.arrays[target.array])
            self.lines.append(f"{helper}(&{self.place(target)}, {stored(target.dtype, term)});")
        if update.condition is not expressions.constant(True, BOOL):
            self.lines[before:] = [f"if ({test}) {{", *(f"  {line}" for line in self.lines[before:]), "}"]
            self.codes = known

    def _instruction(self, body: Instruction) -> None:
        arguments = [f"&{self._in_stage(element, body.stage)}" for element in (*body.results, *body.sources)]
        arguments += [f"&{self.names.of_map(body.tensor_map)}"] if body.tensor_map else []
        arguments += [str(self._value(value)) for value in body.values]
        self.lines.append(f"ps::{body.helper}({', '.join(arguments)});")

    def _in_stage(self, element: Element, stage: Expression | None) -> str:
        array = self.memory.arrays[element.array]
        if stage is None or array.scope != "shared" or array.shape[0] == ONE:
            return self.place(element)
        start = f"{array.strides[0].constant} * {self._value(stage).within(Precedence.UNARY)}"
        rest = "" if element.subscripts == (ZERO,) else f" + {self._address(element).within(Precedence.SUM)}"
        return f"{self.names.of('array', array.name)}[{start}{rest}]"

    def _leave(self, body: Leave) -> None:
        ends = [f"!{self._value(body.test).within(Precedence.UNARY)}"]
        if body.polled != FALSE:
            polled = self.indices.spell(body.polled).code.within(Precedence.ATOM)
            helper = "block_sees_fault" if body.collective else "sees_fault"
            ends.append(f"({polled} && ps::{helper}({self.names.of('fault', 'fault')}))")
        self.lines.append(f"if ({' || '.join(ends)}) break;")

    def value(self, root: Expression) -> Code:
        """An expression by itself, which may need the `lines` before it."""
        self._begin([root])
        return self._value(root)

    def _opaque(self, body: Opaque) -> None:
        """A lambda that captures nothing: the code sees its references and no other name of the kernel."""
        for root in _roots(body):
            self._value(root)
        pairs = [self._reference(reference) for reference in body.references]
        self.lines += [
            f"[]({', '.join(parameter for parameter, _ in pairs)}) {{",
            f"  {body.code.strip()}",
            f"}}({', '.join(argument for _, argument in pairs)});",
        ]

    def _reference(self, reference: Reference) -> tuple[str, str]:
        """A parameter of the lambda, and its argument."""
        value = reference.value
        if isinstance(value, str):
            kind = ("" if reference.written else "const ") + memory_type(self.memory.arrays[value].dtype)
            return f"{kind}* {reference.name}", self.names.of("array", value)
        if not (reference.written and isinstance(value, Element)):
            return f"const {value_type(value.dtype)} {reference.name}", str(self.codes[value])
        place = self.place(value)
        if value.guard != TRUE:
            self.lines.append(f"{memory_type(value.dtype)} {(spare := self.names.temporary())}{{}};")
            place = f"{self.indices.spell(value.guard).code.within(Precedence.LOGICAL)} ? {place} : {spare}"
        return f"{memory_type(value.dtype)}& {reference.name}", place

    def _value(self, root: Expression) -> Code:
        for node in expressions.postorder([root], self.codes.__contains__):
            code = self._node(node)
            text = (self._half(node, code) or code).text
            simple = isinstance(node, Constant) or text.isidentifier()
            simple |= _is_part(node) and text.partition(".")[0].isidentifier()
            long = len(text) > LONGEST and node is not root
            if isinstance(node, Checked | Shuffle) or (not simple and (self.uses[node] > 1 or long)):
                code = self._named(node, code)
            self.codes[node] = code
        return self.codes[root]

    def _half(self, node: Expression, code: Code) -> Code | None:
        """The value as a half, where it is better kept as one. The host has no instructions for them."""
        return code.as_half(node.dtype) if self.dialect.is_exact_cuda else None

    def _named(self, node: Expression, code: Code) -> Code:
        name = self.names.temporary()
        if half := self._half(node, code):
            self.lines.append(f"const {memory_type(node.dtype)} {name} = {half};")
            return loaded(node.dtype, Code.atom(name))
        kind = "auto" if node.dtype in ACCUMULATORS else value_type(node.dtype)  # A single factor has a quicker type.
        self.lines.append(f"const {kind} {name} = {code};")
        return Code.atom(name)

    def _node(self, node: Expression) -> Code:
        match node:
            case Constant():
                return literal(node)
            case Scalar():
                return loaded(node.dtype, Code.atom(self.names.of("scalar", node.name)))
            case IndexValue():
                indices = replace(self.indices, eager="all") if self.dialect.is_cuda else self.indices
                number, atom = indices.spell(node.value), node.value.atom
                is_condition = isinstance(atom, Call) and atom.operator in CONDITIONS
                return cast(BOOL if is_condition else INT64 if number.wide else INT32, node.dtype, number.code)
            case Element():
                load = loaded(node.dtype, Code.atom(self.place(node)))
                if node.dtype == BOOL and not is_variable(self.memory.arrays[node.array]):
                    load = call("ps::is_set", load)
                if node.guard in (TRUE, self.holding):
                    return load
                guard, zero = self.indices.spell(node.guard).code, literal(expressions.constant(0, node.dtype))
                return choice(node.dtype, guard, load, zero, dialect=self.dialect)
            case Checked():
                report = f"{self.names.of('fault', 'fault')}, {self.fault(node.message)}"
                return Code.atom(f"ps::checked({self.codes[node.value]}, {self.codes[node.valid]}, {report})")
            case Shuffle():
                name, width = "" if node.kind == "from" else f"_{node.kind}", f", {node.width}" * (node.width != 32)
                value = self.codes[node.value]
                if node.dtype not in ACCUMULATORS:
                    return Code.atom(f"__shfl{name}_sync(~0u, {value}, {node.amount}{width})")
                field = f"[](double x) {{ return __shfl{name}_sync(~0u, x, {node.amount}{width}); }}"
                return Code.atom(f"{value.within(Precedence.ATOM)}.each({field})")
            case Apply(_, "where", (IndexValue(_, test), _, _)) if _is_bit(test) and node.dtype == FLOAT32:
                return call("ps::pick", *(self.codes[operand] for operand in node.operands))
        assert isinstance(node, Apply)
        return spell(node, [self.codes[operand] for operand in node.operands], self.dialect)


def _printable(body: Body, dialect: Dialect) -> Body:
    body = fused(body, dialect.fastmath)
    has_complex = any(is_complex(node.dtype) for node in expressions.postorder(_roots(body)))
    body = in_parts(body) if has_complex else body
    if dialect.is_cuda:
        return rewritten(body, shortened) if isinstance(body, Assign) else body
    return body if dialect.fastmath else kept_apart(body, everywhere=has_complex)


def _is_bit(test: Index) -> bool:
    return isinstance(test.atom, Call) and test.atom.operator == "bit"


def _is_part(node: Expression) -> bool:
    return isinstance(node, Apply) and node.operation in PARTS


def is_variable(array: Array) -> bool:
    """One element in registers is a plain variable."""
    return array.scope == "register" and array.size == ONE


def _stands_alone(body: Body) -> bool:
    return not isinstance(body, Assign) or body.target.guard != TRUE


def _roots(body: Body) -> list[Expression]:
    """The values that a statement needs, an assignment's own last."""
    if isinstance(body, Assign):
        return [*body.target.children, body.value]
    if isinstance(body, Barrier):
        return []
    if isinstance(body, Instruction):
        return [*body.values, *filter(None, [body.stage])]
    if isinstance(body, Leave):
        return [body.test]
    found = [(r.value, r.written) for r in body.references if isinstance(r.value, Expression)]
    return [root for value, written in found for root in (value.children if written else [value])]
