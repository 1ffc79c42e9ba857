"""From a lowered schedule to CUDA source, and the host's loops around its launches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import islpy as isl

from polysched.codegen.executable import Executable
from polysched.codegen.gpu.kernel_source import generate_kernel
from polysched.codegen.interface import assembled, function_name
from polysched.codegen.prelude import prelude
from polysched.lower.addresses import Memory
from polysched.lower.ir import KernelCall, Node, Run
from polysched.lower.lowered import Item, Lowered, LoweredKernel, Work, kernels_in
from polysched.lower.walk import walk
from polysched.model.affine import size_names
from polysched.model.index import Index
from polysched.model.ranges import Ranges
from polysched.model.state import State
from polysched.polyhedra.context import budget


def generate(lowered: Lowered) -> Executable:
    return with_helpers(generate_kernels(lowered, {}))


def with_helpers(bare: Executable) -> Executable:
    return replace(bare, source=prelude(bare.source) + bare.source)


def generate_kernels(lowered: Lowered, faults: dict[str, int]) -> Executable:
    """The source lacks its helpers. New faults are numbered after those in `faults`, and added to them."""
    state = lowered.state
    sizes = state.sizes.ranges
    numbers = {kernel: number for number, kernel in enumerate(kernels_in(lowered.host))}
    generated = []
    for kernel, number in numbers.items():
        name = function_name(state, f"kernel{number}")
        with budget(f"generating {name}"):
            generated.append(generate_kernel(state, kernel, name, faults))

    def launch(kernel: Work | LoweredKernel, values: Mapping[str, Index], known: Ranges) -> Sequence[Node]:
        if isinstance(kernel, Work):  # A loop's exit.
            return [Run(Memory(state.arrays, ()).addressed(kernel.bodies, values, known))]
        return [KernelCall(numbers[kernel], tuple(values.items()))]

    with budget("generating the host's loops"):
        host = tuple(node for item in lowered.host for node in walk([item], _context(item, state), sizes, launch, {}))
    kernels = tuple(kernel for kernel, _ in generated)
    body = "\n".join(text for _, text in generated)
    executable = assembled(state, body, kernels, host, faults)
    return replace(executable, lifetimes={x: life for x, life in lowered.lifetimes.items() if x in executable.arrays})


def _context(item: Item, state: State) -> isl.Set:
    return state.sizes.about(name for kernel in kernels_in([item]) for name in size_names(kernel.where.get_space()))
