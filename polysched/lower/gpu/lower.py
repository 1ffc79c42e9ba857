"""Lower a whole schedule: its kernels, the host loops around them, and the lifetimes of its temporaries."""

from collections.abc import Sequence
from itertools import groupby

from polysched.analysis.liveness import private_loops
from polysched.lower.gpu.array_contraction import contract_arrays
from polysched.lower.gpu.items import accesses
from polysched.lower.gpu.kernel import lower_kernel
from polysched.lower.gpu.kernel_regions import KernelRegion, regions
from polysched.lower.lowered import Item, Lowered, LoweredKernel, serial_nest
from polysched.model.state import State
from polysched.model.tree import Loop
from polysched.polyhedra.context import budget


def lower(state: State) -> Lowered:
    """Expand the bindings and marks of a verified state into host loops around kernels."""
    state = contract_arrays(state)
    kernels = []
    for region in regions(state.tree):
        with budget("lowering a kernel"):
            if kernel := lower_kernel(state, region):
                kernels.append((region, kernel))
    return Lowered(state, _host(kernels, 0, 0), _lifetimes(state, kernels))


def _host(kernels: Sequence[tuple[KernelRegion, LoweredKernel]], depth: int, dims: int) -> tuple[Item, ...]:
    """The kernels, which share `depth` host loops of `dims` variables in all, under their further host loops."""
    items: list[Item] = []
    for loops, group in groupby(kernels, lambda pair: pair[0].host[depth : depth + 1]):
        members = list(group)
        if not loops:
            items += [kernel for _, kernel in members]
            continue
        end = dims + len(loops[0].dims)
        items += serial_nest(members[0][1].host_variables[dims:end], _host(members, depth + 1, end))
    return tuple(items)


def _lifetimes(state: State, kernels: Sequence[tuple[KernelRegion, LoweredKernel]]) -> dict[str, range]:
    """For each temporary, the kernels from its first use to its last, by their numbers in the source.

    A life takes in the whole of a host loop, unless each value is written and last read in one iteration of it. So two
    temporaries whose lives have no kernel in common are never needed at the same time.
    """
    users: dict[str, list[int]] = {}
    inside: dict[Loop, list[int]] = {}
    for number, (region, kernel) in enumerate(kernels):
        for loop in region.host:
            inside.setdefault(loop, []).append(number)
        for name in dict.fromkeys(access.array for access in accesses(kernel)):
            if name in state.arrays and state.arrays[name].role == "temporary":
                users.setdefault(name, []).append(number)
    lives = {}
    for name, numbers in users.items():
        around = {loop for number in numbers for loop in kernels[number][0].host}
        crossed = around.difference(private_loops(state, name)) if around else ()
        alive = [*numbers, *(number for loop in crossed for number in inside[loop])]
        lives[name] = range(min(alive), max(alive) + 1)
    return lives
