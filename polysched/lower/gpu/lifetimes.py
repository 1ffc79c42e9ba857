"""Between which kernels each temporary in global memory holds a value that is still needed."""

from collections.abc import Sequence

from polysched.analysis.liveness import private_loops
from polysched.lower.gpu.regions import KernelRegion
from polysched.lower.lowered import LoweredKernel, works
from polysched.model.state import State
from polysched.model.statements import accesses_of
from polysched.model.tree import Loop


def lifetimes(state: State, kernels: Sequence[tuple[KernelRegion, LoweredKernel]]) -> dict[str, range]:
    """For each temporary, the kernels from its first use to its last, by their numbers in the source.

    A life takes in the whole of a host loop, unless each value is written and last read in one iteration of it. So two
    temporaries whose lives have no kernel in common are never needed at the same time.
    """
    users: dict[str, list[int]] = {}
    inside: dict[Loop, list[int]] = {}
    for number, (region, kernel) in enumerate(kernels):
        for loop in region.host:
            inside.setdefault(loop, []).append(number)
        used = (access.array for work, _ in works(kernel.body) for body in work.bodies for access in accesses_of(body))
        for name in dict.fromkeys(used):
            if name in state.arrays and state.arrays[name].role == "temporary":
                users.setdefault(name, []).append(number)
    lives = {}
    for name, numbers in users.items():
        around = {loop for number in numbers for loop in kernels[number][0].host}
        crossed = around.difference(private_loops(state, name)) if around else ()
        alive = [*numbers, *(number for loop in crossed for number in inside[loop])]
        lives[name] = range(min(alive), max(alive) + 1)
    return lives
