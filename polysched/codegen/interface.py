"""How generated functions are called, on either target: their names, their parameters, and the `Executable`."""

from collections.abc import Iterable

from polysched.codegen.c.constants import memory_type
from polysched.codegen.c.printer import Printer
from polysched.codegen.executable import Argument, Executable, KernelFunction
from polysched.codegen.identifiers import Names, identifier
from polysched.lower.ir import Node
from polysched.model.dtypes import INT32, INT64, PARTS, is_complex, part_type
from polysched.model.signature import ScalarParameter
from polysched.model.state import State


def function_name(state: State, suffix: str) -> str:
    return f"{identifier(state.signature.name).rstrip('_')}_{suffix}"


def arguments_of(state: State, printer: Printer, host_variables: Iterable[str] = ()) -> list[Argument]:
    """What the printed body has named, and has not declared."""
    names = printer.names
    found = [Argument(name, "map", one.array, state.arrays[one.array].dtype) for one, name in names.maps.items()]
    for array in state.arrays.values():
        if names.has("array", array.name):
            found.append(Argument(names.of("array", array.name), "array", array.name, array.dtype))
    for scalar in state.signature.parameters:
        if isinstance(scalar, ScalarParameter):
            found += _scalar_arguments(scalar, names)
    for variable in (*state.sizes.names, *host_variables):
        if variable in printer.used:
            dtype = INT64 if printer.is_wide(variable) else INT32
            found.append(Argument(names.of("index", variable), "index", variable, dtype))
    if names.has("fault", "fault"):
        found.append(Argument(names.of("fault", "fault"), "fault", "fault", INT32))
    return found


def _scalar_arguments(scalar: ScalarParameter, names: Names) -> list[Argument]:
    """The parts of a complex number are passed one by one."""
    parts = {f"{scalar.name}.{part}": part for part in PARTS} if is_complex(scalar.dtype) else {scalar.name: ""}
    return [
        Argument(names.of("scalar", name), "scalar", scalar.name, part_type(scalar.dtype), part)
        for name, part in parts.items()
        if names.has("scalar", name)
    ]


def declaration_of(argument: Argument, state: State, written: bool, exchanges: bool) -> str:
    """`__restrict__` lets a compiler keep a value across a barrier, so what threads may exchange goes without it."""
    kind = memory_type(argument.dtype)
    if argument.kind == "map":
        return f"const __grid_constant__ ps::TensorMap {argument.name}"
    if argument.kind != "array":
        return f"{kind}{'*' if argument.kind == 'fault' else ''} {argument.name}"
    if state.arrays[argument.source].is_half_aligned:
        kind = f"ps::HalfAligned<{memory_type(part_type(argument.dtype))}>"
    alone = state.arrays[argument.source].overlap is None and not (written and exchanges)
    return f"{'' if written else 'const '}{kind}* {'__restrict__ ' if alone else ''}{argument.name}"


def assembled(
    state: State, source: str, kernels: tuple[KernelFunction, ...], host: tuple[Node, ...], faults: Iterable[str]
) -> Executable:
    """Of the temporaries, it keeps those that a kernel takes."""
    used = {argument.source for kernel in kernels for argument in kernel.arguments if argument.kind == "array"}
    arrays = {name: array for name, array in state.arrays.items() if array.role != "temporary" or name in used}
    written = state.written.intersection(arrays)
    return Executable(source, kernels, host, state.signature, state.sizes, arrays, written, tuple(faults), state.device)
