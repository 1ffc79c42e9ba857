"""What holds back a schedule whose estimate on a GPU is far over its floor, as a sentence for the notes."""

from collections.abc import Mapping, Sequence

from polysched.codegen.executable import Executable
from polysched.cost import gpu_time
from polysched.cost.estimate import Figures, KernelEstimate, figures
from polysched.cost.wording import amount, rounded
from polysched.cost.workload import UNBOUNDED_TRIPS
from polysched.model.device import Device
from polysched.model.state import State

FAR_OVER = 5
# So many of the arrays that a kernel writes serve to name it.
_NAMED = 3


def shortfall(source: State, executable: Executable, examples: Mapping[str, int]) -> str | None:
    """None if the estimate is near the floor, or if a size has no example."""
    if not examples.keys() >= set(source.sizes.symbols):
        return None
    found = figures(source, executable, examples)
    if found.seconds <= FAR_OVER * found.floor:
        return None
    assumed = ", if no loop ends early" if executable.waits_for_data else ""
    assumed += f" and those with no bound run {UNBOUNDED_TRIPS} times" if executable.sizes.unbounded else ""
    return f"The estimate is {rounded(found.seconds / found.floor)} times the floor{assumed}: {_cause(found)}."


def _cause(found: Figures) -> str:
    """The launches, or else the bound of the kernels that take the most time beyond their launches."""
    assert isinstance(found.on, Device)
    by_bound: dict[str, list[KernelEstimate]] = {}
    for kernel in found.kernels:
        by_bound.setdefault(kernel.time.once_launched.bound, []).append(kernel)
    bound, kernels = max(by_bound.items(), key=lambda item: _running(item[1]))
    launching = sum(kernel.time.launches for kernel in found.kernels)
    if launching >= _running(kernels):
        return f"{launching / found.seconds:.0%} of it goes to making {found.launches:,} launches"

    share, slowest = _running(kernels) / found.seconds, max(kernels, key=lambda kernel: _running([kernel]))
    names = ", ".join(slowest.writes[:_NAMED]) or "nothing"
    where = f", above all in the kernel that writes {names}" if len(found.kernels) > 1 else ""
    if bound == "memory":
        return f"{share:.0%} of it goes to {_memory(kernels, found, found.on)}{where}"
    if bound == "arithmetic":
        work = found.compulsory
        times = sum(kernel.instructions for kernel in kernels) / max(work.instructions + work.half_products, 1)
        beside = f"{rounded(times)} times as many as the source's arithmetic" if work.instructions else "to move data"
        return f"{share:.0%} of it goes to instructions, {beside}{where}"
    most = f"{_running([slowest]) / found.seconds:.0%} of it goes to the kernel that writes {names}"
    if bound == "launches":
        return f"{most}, which starts {slowest.threads:,} threads a launch with little or nothing to do"
    capacity = found.on.resident_threads * found.on.multiprocessors
    return f"{most}, which keeps about {rounded(slowest.busy_threads)} of the device's {capacity:,} threads at work"


def _running(kernels: Sequence[KernelEstimate]) -> float:
    return sum(kernel.time.once_launched.seconds for kernel in kernels)


def _memory(kernels: Sequence[KernelEstimate], found: Figures, device: Device) -> str:
    moved = sum(kernel.memory_bytes for kernel in kernels)
    needed = f"where {amount(found.compulsory.bytes)} are compulsory"
    if moved / gpu_time.memory_rate(device) > sum(kernel.time.memory for kernel in kernels) / 2:
        return f"moving {amount(moved)} to and from memory, {needed}"
    asked = sum(kernel.global_bytes for kernel in kernels)
    return f"accesses that the chip serves, with {amount(asked)} asked of global memory {needed}"
