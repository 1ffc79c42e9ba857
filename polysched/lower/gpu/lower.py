"""Lower a whole schedule."""

from collections.abc import Sequence
from itertools import groupby

from polysched.lower.gpu.array_contraction import fold
from polysched.lower.gpu.kernel import lower_kernel
from polysched.lower.gpu.lifetimes import lifetimes
from polysched.lower.gpu.regions import KernelRegion, regions
from polysched.lower.lowered import Item, Lowered, LoweredKernel, SerialLoop
from polysched.model.state import State
from polysched.polyhedra.context import budget


def lower(state: State) -> Lowered:
    """Expand the bindings and marks of a verified state into host loops around kernels."""
    state = fold(state)
    kernels = []
    for region in regions(state.tree):
        with budget("lowering a kernel"):
            if kernel := lower_kernel(state, region):
                kernels.append((region, kernel))
    return Lowered(state, _host(kernels, 0, 0), lifetimes(state, kernels))


def _host(kernels: Sequence[tuple[KernelRegion, LoweredKernel]], depth: int, dims: int) -> tuple[Item, ...]:
    """The kernels, which share `depth` host loops of `dims` variables in all, under their further host loops."""
    items: list[Item] = []
    for loops, group in groupby(kernels, lambda pair: pair[0].host[depth : depth + 1]):
        members = list(group)
        if not loops:
            items += [kernel for _, kernel in members]
            continue
        end = dims + len(loops[0].dims)
        body = _host(members, depth + 1, end)
        for variable in reversed(members[0][1].host_variables[dims:end]):
            body = (SerialLoop(variable, body),)
        items += body
    return tuple(items)
