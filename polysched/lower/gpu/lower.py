"""Lower a whole schedule: its kernels, the host loops around them, and the lifetimes of its temporaries."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from polysched.analysis.liveness import private_loops
from polysched.lower.exits import without_repeated_tests
from polysched.lower.gpu.array_contraction import contract_arrays, contract_in_blocks
from polysched.lower.gpu.exits import host_exit
from polysched.lower.gpu.items import accesses
from polysched.lower.gpu.kernel import lower_kernel
from polysched.lower.gpu.kernel_regions import KernelRegion, regions
from polysched.lower.lowered import Item, Lowered, LoweredKernel, kernels_in, serial_nest
from polysched.model.arrays import Array
from polysched.model.state import State
from polysched.model.tree import Loop
from polysched.polyhedra.context import budget

_Kernels = Sequence[tuple[KernelRegion, LoweredKernel]]


def lower(state: State) -> Lowered:
    """Expand the bindings and marks of a verified state into host loops around kernels."""
    state = contract_arrays(state)
    kernels = []
    for region in regions(state.tree):
        with budget("lowering a kernel"):
            kernel = lower_kernel(state, region)
            if kernel and (smaller := contract_in_blocks(state, region, _temporaries(state, kernel))) is not state:
                state, kernel = smaller, lower_kernel(smaller, region)
            if kernel:
                kernels.append((region, kernel))
    arrays = dict(state.arrays)
    with budget("lowering the host's loops"):
        host = _host(state, arrays, kernels, 0, 0)
    lifetimes = _lifetimes(state, kernels, {kernel: number for number, kernel in enumerate(kernels_in(host))})
    return Lowered(replace(state, arrays=arrays), without_repeated_tests(host), lifetimes)


def _temporaries(state: State, kernel: LoweredKernel) -> list[str]:
    """Those that it touches in global memory."""
    names = dict.fromkeys(access.array for access in accesses(kernel))
    return [name for name in names if name in state.arrays and state.arrays[name].role == "temporary"]


def _host(state: State, arrays: dict[str, Array], kernels: _Kernels, depth: int, dims: int) -> tuple[Item, ...]:
    """The kernels, which share `depth` host loops of `dims` variables in all, under their further host loops."""
    items: list[Item] = []
    for loops, group in groupby(kernels, lambda pair: pair[0].host[depth : depth + 1]):
        members = list(group)
        if not loops:
            items += [kernel for _, kernel in members]
            continue
        end = dims + len(loops[0].dims)
        variables = members[0][1].host_variables[:end]
        body = (*host_exit(state, loops[0], variables, arrays), *_host(state, arrays, members, depth + 1, end))
        items += serial_nest(variables[dims:], body)
    return tuple(items)


def _lifetimes(state: State, kernels: _Kernels, numbers: Mapping[LoweredKernel, int]) -> dict[str, range]:
    """For each temporary, the kernels from its first use to its last, by their `numbers` in the source.

    A life takes in the whole of a host loop, unless each value is written and last read in one iteration of it. So two
    temporaries whose lives have no kernel in common are never needed at the same time.
    """
    users: dict[str, list[tuple[KernelRegion, LoweredKernel]]] = {}
    inside: dict[Loop, list[int]] = {}
    for region, kernel in kernels:
        for loop in region.host:
            inside.setdefault(loop, []).append(numbers[kernel])
        for name in _temporaries(state, kernel):
            users.setdefault(name, []).append((region, kernel))
    lives = {}
    for name, using in users.items():
        own = [numbers[kernel] for _, kernel in using]
        # Only a loop with kernels beyond those could lengthen the life, so isl is asked about no other.
        around = {loop for region, _ in using for loop in region.host}
        wider = {loop for loop in around if min(inside[loop]) < min(own) or max(inside[loop]) > max(own)}
        crossed = wider.difference(private_loops(state, name)) if wider else ()
        alive = [*own, *(number for loop in crossed for number in inside[loop])]
        lives[name] = range(min(alive), max(alive) + 1)
    return lives
