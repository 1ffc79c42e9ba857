"""Print the host's loops as the one C++ function that runs all of them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files

from polysched.codegen.c.float_operations import INEXACT_FUNCTIONS, Dialect
from polysched.codegen.cpu.halves import ConvertingPrinter, has_host_conversions
from polysched.codegen.cpu.masks import with_hidden_zero
from polysched.codegen.cpu.printer import CALL, METER
from polysched.codegen.executable import Argument, Executable, KernelCode, KernelFunction
from polysched.codegen.interface import arguments_of, assembled, declaration_of, function_name
from polysched.codegen.prelude import prelude
from polysched.lower.cpu.forms import stored_as
from polysched.lower.cpu.lower import HostProgram
from polysched.lower.cpu.nodes import arrays_in
from polysched.lower.cpu.polls import has_polls
from polysched.lower.ir import KernelCall
from polysched.model.state import State

_MATH_CALL = re.compile(rf"(?<!\w)::({'|'.join(INEXACT_FUNCTIONS)})(f?)\(")


def generate_function(program: HostProgram, faults: dict[str, int]) -> Executable:
    """Its one kernel takes a struct of its arguments, and a `ps::Call`. The source lacks its headers.

    New faults are numbered after those in `faults`, and added to them.
    """
    state, memory, body = program.state, program.memory, program.body
    name, ranges = function_name(state, "host"), state.sizes.ranges
    dialect = Dialect(is_cuda=False, fastmath=state.fastmath)
    printer = ConvertingPrinter(memory, state.sizes.names, ranges, faults, dialect)
    used = arrays_in(body)
    printer.name_arrays(array for array in state.arrays if array in used)
    lines = [METER] * has_polls(body) + with_hidden_zero(printer.lines(body, ranges))

    named = arguments_of(state, printer)
    arguments = tuple(x for x in named if x.kind != "array" or memory.arrays[x.source].scope == "global")
    source = _function(name, state, arguments, lines)
    code = KernelCode(body, memory.arrays)
    kernels = (KernelFunction(name, arguments, (1, 1, 1), (1, 1, 1), 0, code=code),) if body else ()
    executable = assembled(state, source, kernels, (KernelCall(0, ()),) if body else (), printer.faults)
    return replace(executable, remarks=program.remarks)


def with_headers(bare: Executable, fastmath: bool) -> Executable:
    source = _header("halves.h") * has_host_conversions(bare.source) + bare.source
    text = prelude(source) + source
    library = "" if fastmath else _math_functions(text)
    headers = map(
        _header, ["host.h", "caller.h", *["polls.h"] * (METER in text), *["streams.h"] * ("ps::stream(" in text)]
    )
    return replace(bare, source="".join([*headers, library, text]))


def _header(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _math_functions(source: str) -> str:
    """Definitions that give each math function that `source` calls the same bits in a vector as outside one."""
    lines = []
    for name, suffix in sorted(set(_MATH_CALL.findall(source))):
        kind, lanes = ("float", "4, 8, 16") if suffix else ("double", "2, 4, 8")
        operands = "vv" if name in ("atan2", "hypot", "pow") else "v"
        lines.append(f"__PS_ONE_VALUE({kind}, {name}{suffix}, {operands}, {lanes})\n")
    return "".join([_header("library.h"), *lines, "\n"]) if lines else ""


def _function(name: str, state: State, arguments: Sequence[Argument], lines: Sequence[str]) -> str:
    """The loops are in a function of their own, so that each pointer is a `__restrict__` parameter."""
    in_memory = [replace(one, dtype=stored_as(one.dtype)) if one.kind == "array" else one for one in arguments]
    parameters = [declaration_of(one, state, one.source in state.written, False) for one in in_memory]
    return "\n".join([
        f"struct {name}_arguments {{", *(f"  {one};" for one in parameters), "};", "",
        f"static __attribute__((noinline)) void {name}_loops(",
        *(f"    {one}," for one in parameters), f"    ps::Call& {CALL}) {{",
        *(f"  {line}" for line in lines), "}", "",
        f'extern "C" void {name}(const {name}_arguments* given, ps::Call& call) {{',
        f"  {name}_loops({''.join(f'given->{one.name}, ' for one in arguments)}call);", "}", "",
    ])  # fmt: skip
