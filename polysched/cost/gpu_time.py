"""The model of a GPU's time: what launches ask of each part of the device, over the rate of that part.

The parts work at the same time, so the busiest decides, and the others add a little. Waiting is one of them: a warp
waits for its loads and for its own results, and only other warps that are resident can fill that time.
"""

from dataclasses import astuple, dataclass, replace
from typing import Literal

from polysched.model.device import Device

Bound = Literal["memory", "arithmetic", "launches", "too few threads"]

SECTOR_BYTES, LINE_BYTES = 32, 128
# The shares of the peaks that a copy and a matrix product reach.
_COPY_SHARE, _TENSOR_SHARE = 0.9, 0.75
# What the second cache gives a multiprocessor in a cycle, and the share of it that data can count on staying in.
_CACHE_BYTES_A_CYCLE, _CACHE_SHARE = 22, 0.6
# The cycles that a load waits: for shared memory or the first cache, for the second cache, and for global memory.
NEAR_CYCLES, CACHE_CYCLES, MEMORY_CYCLES = 30, 270, 600
# Those between two instructions of a warp, between two of which one needs the other, and those of a barrier.
ISSUE_CYCLES, DEPENDENT_CYCLES, BARRIER_CYCLES = 2, 5, 30
# A multiprocessor starts a block in so many cycles, and holds at most so many.
_BLOCK_CYCLES, _RESIDENT_BLOCKS = 100, 32
# The registers that a thread needs beside its buffers.
PLAIN_REGISTERS = 28
# The instructions with which a thread finds its place, counts and branches in a loop, and moves a value in or out of a
# buffer: an address, a load and a store.
OPENING_INSTRUCTIONS, LOOP_INSTRUCTIONS, MOVE_INSTRUCTIONS = 12, 3, 3
# Each issues one warp's instruction at a time.
_SCHEDULERS = 4
# From so many launches on, a call is a graph. Fewer take the host less time than a graph saves.
GRAPH_LAUNCHES = 16
# What the host takes for any call, and to wait for a flag and read it.
CALL_SECONDS, WAIT_SECONDS = 22e-6, 12e-6


@dataclass
class Demand:
    """What some launches ask of the device, all told. Instructions and requests are those of whole warps.

    `requests` are passes of 128 bytes over shared memory or the first cache. `cache_bytes` come from the second cache,
    and `memory_bytes` from beyond it. The warps are resident for `warp_cycles` together, and the slowest ones of all
    launches for `path_cycles`.
    """

    instructions: float = 0
    doubles: float = 0
    tensor_products: float = 0
    requests: float = 0
    cache_bytes: float = 0
    memory_bytes: float = 0
    warp_cycles: float = 0
    path_cycles: float = 0
    blocks: float = 0


@dataclass(frozen=True)
class Time:
    """The seconds that each thing would take if the others took none. `starting` is that of the blocks."""

    memory: float = 0
    arithmetic: float = 0
    waiting: float = 0
    launches: float = 0
    starting: float = 0

    def __add__(self, other: "Time") -> "Time":
        return Time(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def seconds(self) -> float:
        """The cube root of the cubes is the greatest of them, and a quarter more if two are equal."""
        overlapped: float = (self.memory**3 + self.arithmetic**3 + self.waiting**3 + self.starting**3) ** (1 / 3)
        return self.launches + overlapped

    @property
    def once_launched(self) -> "Time":
        return replace(self, launches=0)

    @property
    def bound(self) -> Bound:
        parts: dict[Bound, float] = {
            "memory": self.memory,
            "arithmetic": self.arithmetic,
            "launches": self.launches + self.starting,
            "too few threads": self.waiting,
        }
        return max(parts, key=parts.__getitem__)


def time_of(demand: Demand, device: Device, resident_warps: float, multiprocessors: float | None = None) -> Time:
    """Without the cost of launching. So many `multiprocessors` are at work, each with room for `resident_warps`."""
    cycles_a_second = device.hertz * (multiprocessors or device.multiprocessors)
    arithmetic = max(
        demand.instructions * device.warp_size / device.lanes,
        demand.doubles * device.warp_size / device.double_lanes,
        demand.tensor_products / (device.tensor_products * _TENSOR_SHARE),
    )
    on_chip = max(demand.requests, demand.cache_bytes / _CACHE_BYTES_A_CYCLE / 2) / cycles_a_second
    memory = max(demand.memory_bytes / memory_rate(device), demand.cache_bytes / cache_rate(device), on_chip)
    waiting = max(demand.path_cycles / device.hertz, demand.warp_cycles / resident_warps / cycles_a_second)
    return Time(memory, arithmetic / cycles_a_second, waiting, starting=demand.blocks * _BLOCK_CYCLES / cycles_a_second)


def memory_rate(device: Device) -> float:
    """Bytes a second, in a copy that no cache holds."""
    return _COPY_SHARE * device.bytes_per_second


def cache_rate(device: Device) -> float:
    return max(_CACHE_BYTES_A_CYCLE * device.multiprocessors * device.hertz, memory_rate(device))


def instruction_rate(device: Device) -> float:
    """Those of single threads in a second, in float32."""
    return device.lanes * device.multiprocessors * device.hertz


def issue_rate(device: Device) -> float:
    """The same for instructions of all kinds together. Where `lanes` are few, addresses have units of their own."""
    return _SCHEDULERS * device.warp_size * device.multiprocessors * device.hertz


def spare_instructions(device: Device) -> int:
    """Those that take as long as to store a word in memory and load it again."""
    return round(2 * 4 * instruction_rate(device) / memory_rate(device))


def tensor_rate(device: Device) -> float:
    """Multiply-adds of halves in a second."""
    return _TENSOR_SHARE * device.tensor_products * device.multiprocessors * device.hertz


def cached_bytes(device: Device) -> int:
    """Data of this size stays in the second cache from one launch to the next."""
    return int(_CACHE_SHARE * device.cache_bytes)


def launch_seconds(device: Device, launches: int) -> float:
    """The time of each launch, in a call that makes so many."""
    return 1e-9 * (device.graph_launch_nanoseconds if launches >= GRAPH_LAUNCHES else device.launch_nanoseconds)


def pass_seconds(device: Device, nbytes: int) -> float:
    """The time of one more kernel, which only moves so many bytes."""
    rate = cache_rate(device) if nbytes <= cached_bytes(device) else memory_rate(device)
    return launch_seconds(device, 1) + nbytes / rate


def multiprocessors_at_work(device: Device, blocks: int) -> float:
    """As a mean over a launch of equal blocks, whose last turn may leave some idle."""
    return blocks / -(-blocks // device.multiprocessors)


def usual_threads(device: Device) -> int:
    """Those of a block that has no reason for more or fewer: two warps for each scheduler of a multiprocessor."""
    return min(2 * _SCHEDULERS * device.warp_size, device.threads_per_block)


def shared_bytes_each(device: Device, threads: int) -> int:
    """The shared memory that a block can take, and still leave room for `filling_blocks`."""
    blocks_each = filling_blocks(device, threads) // device.multiprocessors
    return min(device.resident_shared_bytes // blocks_each, device.shared_bytes)


def filling_blocks(device: Device, threads: int = 256) -> int:
    """So many blocks hold half of the threads that fit the device, which is enough to fill one another's waits."""
    return max(device.resident_threads // (2 * threads), 1) * device.multiprocessors


def resident_blocks(device: Device, threads: int, registers: int, shared_bytes: int = 0) -> int:
    """How many blocks of so many `threads` a multiprocessor holds, if each thread takes so many `registers`."""
    threads = -(-threads // device.warp_size) * device.warp_size
    by_registers = device.resident_registers // (threads * registers)
    by_shared = device.resident_shared_bytes // max(shared_bytes, 1)
    return max(min(device.resident_threads // threads, by_registers, by_shared, _RESIDENT_BLOCKS), 1)
