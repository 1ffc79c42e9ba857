"""The estimate of a whole call: the sum over its kernels, beside the least that any schedule could take."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from polysched.codegen.executable import Executable
from polysched.cost import gpu_time, host_time
from polysched.cost.floor import Work, compulsory_work
from polysched.cost.gpu_kernels import kernel_counts
from polysched.cost.gpu_time import Bound, Time
from polysched.cost.launches import launches
from polysched.cost.workload import UNBOUNDED_TRIPS
from polysched.lower.buffer_reuse import assign_buffers
from polysched.lower.ir import KernelCall
from polysched.model.arrays import Array
from polysched.model.device import Device
from polysched.model.host import Host
from polysched.model.state import State
from polysched.process import machine
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.cost.host_nests import nest_counts


@dataclass(frozen=True)
class KernelEstimate:
    """All launches of one kernel, which `writes` some arrays. On the host it is an outermost nest.

    `threads` are those of one launch, as a mean, and `busy_threads` those that are at work at one time.
    `instructions` are those of single threads, idle lanes included.
    `memory_bytes` is the part of the `global_bytes` that no cache serves.
    """

    name: str
    writes: tuple[str, ...]
    launches: int
    threads: int
    global_bytes: int
    memory_bytes: int
    instructions: int
    time: Time
    busy_threads: int
    share: float = 0

    @property
    def seconds(self) -> float:
        return self.time.seconds

    @property
    def bound(self) -> Bound:
        return self.time.bound


@dataclass(frozen=True)
class Roof:
    """The most that the device moves and computes in a second, and what any call takes."""

    bytes_per_second: float
    instructions_per_second: float
    call_seconds: float


@dataclass(frozen=True)
class Figures:
    """The `floor` is the time of the `compulsory` work alone, in seconds."""

    on: Device | Host
    kernels: tuple[KernelEstimate, ...]
    temporary_bytes: int
    compulsory: Work
    floor: float
    roof: Roof

    @property
    def seconds(self) -> float:
        return _call_seconds(self.kernels, self.roof)

    @property
    def launches(self) -> int:
        return sum(kernel.launches for kernel in self.kernels)

    @property
    def global_bytes(self) -> int:
        return sum(kernel.global_bytes for kernel in self.kernels)


def all_sizes(state: State, symbols: Mapping[str, int]) -> dict[str, int]:
    """The symbols and the derived sizes. Raises `ArgumentError` if the program does not accept them."""
    return state.sizes.with_bound(UNBOUNDED_TRIPS).complete(symbols)


def figures(source: State, executable: Executable, symbols: Mapping[str, int], host: Host | None = None) -> Figures:
    """Of an `executable` that some schedule of `source` has led to, at these values of its symbols.

    The `host` is by default this machine, with the cores that this process may use.
    """
    sizes = executable.sizes.with_bound(UNBOUNDED_TRIPS).complete(symbols)
    work = compulsory_work(source, all_sizes(source, symbols))
    on: Device | Host
    if executable.for_gpu:
        on = host or replace(Host.present(), cores=machine.usable_cores())
        kernels, (roof, least) = host_nests(executable, sizes, on), _host_floor(work, on)
    else:
        on = executable.device
        kernels, (roof, least) = _gpu_kernels(executable, sizes), _gpu_floor(work, on)
    total = sum(kernel.seconds for kernel in kernels)
    shared = tuple(replace(kernel, share=kernel.seconds / total) for kernel in kernels)
    # A schedule may leave out work of the source's that no result needs.
    floor = min(max(least, roof.call_seconds), _call_seconds(kernels, roof))
    return Figures(on, shared, _temporary_bytes(executable, sizes), work, floor, roof)


def _call_seconds(kernels: Iterable[KernelEstimate], roof: Roof) -> float:
    return max(sum(kernel.seconds for kernel in kernels), roof.call_seconds)


def _gpu_kernels(executable: Executable, sizes: Mapping[str, int]) -> list[KernelEstimate]:
    """The calls of a routine share its kernels, and count as so many launches of each."""
    device, places = executable.device, list(launches(executable, sizes))
    count = sum(place.count for place in places)
    is_cached = sum(_bytes(array, sizes) for array in executable.arrays.values()) <= gpu_time.cached_bytes(device)
    awaited = sum(place.count for place in places if place.awaited)
    waits = max((place.count for place in places if place.awaited), default=0)
    by_name: dict[str, KernelEstimate] = {}
    counted = {}
    for place in places:
        key = (place.kernel.name, 1) if place.count == 1 and _has_no_loops(executable) else id(place)
        if key not in counted:
            counted[key] = kernel_counts(place, device, is_cached)
        counts, each = counted[key], gpu_time.launch_seconds(device, count)
        if place.awaited:
            each = gpu_time.launch_seconds(device, awaited // waits) + gpu_time.WAIT_SECONDS * waits / awaited
        demand = counts.demand
        found = KernelEstimate(
            place.kernel.name,
            counts.writes,
            place.count,
            counts.threads,
            round(counts.global_bytes),
            round(demand.memory_bytes),
            round(demand.instructions * device.warp_size + demand.tensor_products),
            replace(counts.time, launches=each * place.count),
            counts.busy_threads,
        )
        by_name[found.name] = _together(by_name[found.name], found) if found.name in by_name else found
    return list(by_name.values())


def _has_no_loops(executable: Executable) -> bool:
    return all(isinstance(node, KernelCall) for node in executable.host)


def _together(first: KernelEstimate, second: KernelEstimate) -> KernelEstimate:
    count = first.launches + second.launches
    return replace(
        first,
        launches=count,
        threads=(first.threads * first.launches + second.threads * second.launches) // count
        if count
        else first.threads,
        global_bytes=first.global_bytes + second.global_bytes,
        memory_bytes=first.memory_bytes + second.memory_bytes,
        instructions=first.instructions + second.instructions,
        time=first.time + second.time,
    )


def host_nests(executable: Executable, sizes: Mapping[str, int], host: Host) -> list[KernelEstimate]:
    by_name: dict[str, KernelEstimate] = {}
    counted: dict[str, list[KernelEstimate]] = {}
    for place in launches(executable, sizes):
        function = place.kernel
        assert function.code is not None
        if function.name not in counted:
            values = {name: int(np.max(value)) for name, value in place.values.items()}
            nests = enumerate(nest_counts(function.code.body, function.code.arrays, values, host))
            counted[function.name] = [
                KernelEstimate(
                    f"{function.name}.{n}",
                    nest.writes,
                    nest.launches,
                    nest.threads,
                    round(nest.global_bytes),
                    round(nest.memory_bytes),
                    round(nest.instructions),
                    nest.time,
                    nest.threads,
                )
                for n, nest in nests
            ]
        for found in counted[function.name]:
            by_name[found.name] = _together(by_name[found.name], found) if found.name in by_name else found
    return list(by_name.values())


def _gpu_floor(work: Work, device: Device) -> tuple[Roof, float]:
    is_cached = work.bytes <= gpu_time.cached_bytes(device)
    rate = gpu_time.instruction_rate(device)
    tensor_rate = gpu_time.tensor_rate(device) if device.tensor_cores != "none" else rate
    moving = gpu_time.cache_rate(device) if is_cached else gpu_time.memory_rate(device)
    computing = max(work.instructions, work.doubles * device.lanes / device.double_lanes) / rate
    least = max(work.bytes / moving, computing, work.half_products / tensor_rate)
    roof = Roof(gpu_time.memory_rate(device), tensor_rate if work.half_products else rate, gpu_time.CALL_SECONDS)
    return roof, least


def _host_floor(work: Work, host: Host) -> tuple[Roof, float]:
    rate = host_time.instruction_rate(host, host.cores, 4)
    roof = Roof(host_time.memory_rate(host, host.cores, work.bytes), rate, host_time.CALL_SECONDS)
    return roof, max(work.bytes / roof.bytes_per_second, (work.instructions + work.doubles + work.half_products) / rate)


def _bytes(array: Array, sizes: Mapping[str, int]) -> int:
    return prod(max(extent.evaluate(sizes), 0) for extent in array.shape) * array.dtype.itemsize


def _temporary_bytes(executable: Executable, sizes: Mapping[str, int]) -> int:
    nbytes = {name: _bytes(array, sizes) for name, array in executable.arrays.items() if array.role == "temporary"}
    owners = assign_buffers(nbytes, executable.lifetimes)
    return sum(size for name, size in nbytes.items() if owners.get(name, name) == name)
