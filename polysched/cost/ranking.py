"""The estimated time of a part of a schedule that is still being chosen."""

from collections.abc import Collection

from polysched.codegen.gpu.generate import generate_kernels
from polysched.cost.estimate import gpu_kernels
from polysched.cost.workload import UNBOUNDED_TRIPS, Workload
from polysched.lower.gpu.lower import lower
from polysched.lower.multiply_adds import mark_sums


def gpu_seconds(workload: Workload, statements: Collection[str] | None = None) -> float:
    """That of all launches of the kernels that hold any of `statements`, or of all kernels.

    It lowers those kernels, which takes as long as to generate their source. A nest with no binding is one thread's.
    """
    executable = generate_kernels(lower(mark_sums(workload.state), statements), {})
    sizes = workload.assumed_sizes()
    for name, definition in executable.sizes.with_bound(UNBOUNDED_TRIPS).derived:
        sizes[name] = definition.evaluate(sizes)
    return sum(kernel.seconds for kernel in gpu_kernels(executable, sizes))
