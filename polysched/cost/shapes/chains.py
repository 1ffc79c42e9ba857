"""The time of a serial loop of which each thread runs its own, and its time if threads could share it.

    for b in range(count)           # threads
      for t in range(length)        # each iteration waits for its loads, and for the one before
        y[b, t] = f(y[b, t - 1], x[b, t])

Strategies set these times beside what it costs to cut such a chain: launches, copies and partial results.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.dependences import is_parallel
from polysched.cost import gpu_time
from polysched.cost.gpu_time import DEPENDENT_CYCLES, ISSUE_CYCLES, LINE_BYTES, SECTOR_BYTES, Demand
from polysched.cost.integers import ceil_div
from polysched.cost.operations import Operations, operations
from polysched.cost.workload import Workload
from polysched.lower.gpu.memory.copies import UNROLLED_ROUNDS
from polysched.model.device import Device
from polysched.model.index import ZERO
from polysched.model.tree import Loop


@dataclass(frozen=True)
class Chains:
    """So many threads each take `length` iterations, one after another. Serial loops around make so many `repeats`.

    An iteration does some `work`, and moves an element of each of its `streams`, which are their sizes. With one
    for each array, those make `array_bytes`. So many streams are `strided`: neighbouring threads find them far apart.
    All threads together move `nbytes`.
    """

    count: int
    length: int
    repeats: int
    work: Operations
    streams: tuple[int, ...]
    array_bytes: int
    strided: float
    nbytes: int

    @property
    def cycles(self) -> float:
        """Those of an iteration whose operands have arrived."""
        return max((self.work.instructions + len(self.streams)) * ISSUE_CYCLES, self.work.depth * DEPENDENT_CYCLES)

    def launch_seconds(self, device: Device, launches: int = 1) -> float:
        return launches * gpu_time.launch_seconds(device, launches * self.repeats)

    def seconds(self, device: Device, in_flight: int = 1) -> float:
        """That of one launch, if a thread loads for so many iterations at once."""
        is_cached = self.nbytes <= gpu_time.cached_bytes(device)
        wait = gpu_time.CACHE_CYCLES if is_cached else gpu_time.MEMORY_CYCLES
        path = self.length * (self.cycles + wait / in_flight)
        warps, lanes = ceil_div(self.count, device.warp_size), min(self.count, device.warp_size)
        scattered = self.strided * lanes * 2 * SECTOR_BYTES / LINE_BYTES
        demand = Demand(
            instructions=warps * self.length * (self.work.instructions + 2 * len(self.streams)),
            doubles=warps * self.length * self.work.doubles,
            requests=warps * self.length * (len(self.streams) + scattered),
            cache_bytes=self.nbytes,
            memory_bytes=0 if is_cached else self.nbytes,
            warp_cycles=warps * path,
            path_cycles=path,
        )
        resident, at_work = device.resident_threads / device.warp_size, min(self.count, device.multiprocessors)
        return self.launch_seconds(device) + gpu_time.time_of(demand, device, resident, at_work).seconds

    def tiled_seconds(self, device: Device) -> float:
        """With the operands in registers, as many iterations at a time as the copy unrolls."""
        return self.seconds(device, min(self.length, UNROLLED_ROUNDS))

    def resized(self, count: int, length: int) -> Chains:
        return replace(self, count=count, length=length, nbytes=count * length * sum(self.streams))

    def shared_out(self, iterations: int) -> Chains:
        """With a thread for each of so many of the `iterations`, and with neighbouring threads side by side."""
        return replace(self, count=self.count * iterations, length=ceil_div(self.length, iterations), strided=0)


def chains_in(workload: Workload, loop: Loop) -> Chains:
    """The parallel loops of its deepest statement give the threads. It and the serial loops inside are the chain."""
    state = workload.state
    deepest = max((place.loops for place in state.places_under(loop)), key=len)
    start = deepest.index(loop)
    # A loop that already has threads inside stays on the host.
    unmapped = (
        other for other in deepest if other is not loop and (other.binding or other.contents.bindings == {None})
    )
    parallel = [other for other in unmapped if is_parallel(state, other)]
    count = prod(map(workload.length, parallel))
    length = prod(workload.length(other) for other in deepest[start:] if other not in parallel)
    repeats = prod(workload.length(other) for other in deepest[:start] if other not in parallel)
    work = operations(tuple(state.statements[leaf.statement].body for leaf in loop.contents.leaves))

    moving = {(x.array.name, x.access.writes): x.array for x in access_patterns(state, loop) if x.array.shape}
    streams = tuple(array.dtype.itemsize for array in moving.values())
    sizes = (min(workload.estimate(x.size), count * length) * x.dtype.itemsize for x in moving.values())
    # What is only read can come through shared memory, side by side.
    updated = [(name, writes) for name, writes in moving if (name, True) in moving]
    strided = min((_strided(workload, across, updated) for across in parallel), default=0)
    # Rows that are shorter than a line share it.
    apart = min(length * max(streams, default=1) / LINE_BYTES, 1)
    array_bytes = sum({name: array.dtype.itemsize for (name, _), array in moving.items()}.values())
    return Chains(count, length, repeats, work, streams, array_bytes, strided * apart, sum(sizes))


def _strided(workload: Workload, across: Loop, streams: Collection[tuple[str, bool]]) -> int:
    """The streams that are not coalesced, if neighbouring threads lie along `across`."""
    patterns = (x for x in access_patterns(workload.state, across) if x.slope != ZERO and not x.is_contiguous)
    return len({(x.array.name, x.access.writes) for x in patterns}.intersection(streams))
