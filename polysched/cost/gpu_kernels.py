"""What the launches of one kernel ask of a GPU, added up over its IR.

Beside the totals it finds the path of the slowest warp. Loads that follow one another are in flight together, so a warp
waits once for all of them: until a barrier, or the end of an iteration that is not unrolled.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from polysched.codegen.executable import KernelCode
from polysched.cost import gpu_time
from polysched.cost.gpu_time import LINE_BYTES, SECTOR_BYTES, Demand, Time
from polysched.cost.integers import ceil_div
from polysched.cost.launches import Launches
from polysched.cost.operations import fixed, index_instructions, instructions_of, operations
from polysched.cost.sampling import SAMPLES, Sample, Visit, evaluate, spread, visits
from polysched.cost.traffic import Traffic, Transfer
from polysched.lower.ir import Declare, For, GridLoop, If, Node, Run
from polysched.model.arrays import Array
from polysched.model.device import Device
from polysched.model.dtypes import FLOAT32
from polysched.model.expressions import Expression
from polysched.model.index import index
from polysched.model.instructions import COLUMNS, INSTRUCTIONS, ROWS
from polysched.model.statements import Barrier, Instruction, accesses_of

# The most for a condition. The compiler works out the rest of a long one ahead of the loops.
_BRANCH_INSTRUCTIONS = 3
# The compiler unrolls a loop of plain statements this many times by itself, and a constant one this short entirely.
_UNROLLED, _SHORT = 4, 16
# What the first cache keeps of an array that all blocks read.
_NEAR_BYTES = 1 << 16


@dataclass(frozen=True)
class KernelCounts:
    """Of all the launches together. `threads` are those that a launch starts, as a mean."""

    time: Time
    demand: Demand
    threads: int
    busy_threads: int
    global_bytes: float
    writes: tuple[str, ...]


class _Path(NamedTuple):
    """The `cycles` of one warp, of which it is `busy` for some, and the `wait` for loads that are then in flight."""

    cycles: float = 0
    busy: float = 0
    wait: float = 0

    @property
    def whole(self) -> float:
        return self.cycles + self.wait


def kernel_counts(launches: Launches, device: Device, is_cached: bool) -> KernelCounts:
    """If the program's arrays fit the second cache, the kernel finds them there: it `is_cached`."""
    kernel, code = launches.kernel, launches.kernel.code
    assert code is not None
    sample, blocks, threads = _threads_of(launches, device.warp_size)
    counter = _Counter(code, launches.values, device, is_cached, launches.count)
    path = counter.sequence(visits(code.body, sample))
    demand = counter.demand
    demand.instructions += (gpu_time.OPENING_INSTRUCTIONS + sum(map(instructions_of, counter.fixed))) * sample.warps
    # Every warp is taken to wait for the same share of its time as the slowest.
    demand.warp_cycles = counter.busy_cycles * path.whole / max(path.busy, 1)
    demand.path_cycles = path.whole * launches.count
    demand.blocks = float(np.mean(blocks)) * launches.count
    counter.add_memory()

    most = int(np.max(threads))
    registers = min(gpu_time.PLAIN_REGISTERS + _held_bytes(code.body) // 4, device.registers_per_thread)
    resident = max(gpu_time.resident_blocks(device, most, registers, kernel.shared_bytes), code.resident or 1)
    resident_warps = resident * ceil_div(most, device.warp_size)
    # The last turn of blocks may leave multiprocessors idle.
    at_work = float(np.mean(blocks) / np.mean(np.ceil(blocks / device.multiprocessors)))
    time = gpu_time.time_of(demand, device, resident_warps, at_work)
    if at_work < device.multiprocessors / 2:
        full = gpu_time.time_of(demand, device, resident_warps)
        time = Time(
            full.memory, full.arithmetic, max(time.memory, time.arithmetic, time.waiting), starting=time.starting
        )
    started = round(float(np.mean(blocks * threads)))
    busy_warps = demand.warp_cycles / max(demand.path_cycles, 1)
    busy = max(min(busy_warps * device.warp_size, resident * most * device.multiprocessors, started), 1)
    in_turns = {pointer.name: sorted([pointer.first, pointer.second]) for pointer in code.pointers}
    written = dict.fromkeys(array for name in counter.written for array in in_turns.get(name, [name]))
    return KernelCounts(time, demand, started, round(busy), counter.global_bytes, tuple(written))


def _threads_of(launches: Launches, warp_size: int) -> tuple[Sample, np.ndarray, np.ndarray]:
    """A sample of the warps of all launches, and the blocks and the threads of a block in the launch of each."""
    values, dimension = dict(launches.values), launches.dimension
    grid, block = (
        [evaluate(index(n), values) for n in shape] for shape in (launches.kernel.grid, launches.kernel.block)
    )
    blocks, threads = np.asarray(prod(grid)), np.asarray(prod(block))
    warps = -(-threads // warp_size)
    number = spread(warps, dimension) * warp_size + np.arange(min(threads.max(), warp_size))
    weight = (number < threads) * (launches.count * blocks.astype(float) * warps / SAMPLES)
    dimension += 1
    for axis, across, along in zip("xyz", grid, block, strict=True):
        values[f"@gridDim.{axis}"] = across
        values[f"@blockIdx.{axis}"] = spread(across, dimension)
        dimension += bool(np.max(across) > 1)
        number, values[f"@threadIdx.{axis}"] = np.divmod(number, along) if np.max(along) > 1 else (number, 0)
    return Sample(values, weight, dimension, frozenset(values.keys() - launches.values.keys())), blocks, threads


def _held_bytes(nodes: Iterable[Node]) -> int:
    """The most that the buffers in registers take at one time."""
    own = inner = 0
    for node in nodes:
        if isinstance(node, Declare) and node.array.scope == "register":
            own += node.array.bytes
        elif isinstance(node, If):
            inner = max(inner, _held_bytes(node.then), _held_bytes(node.otherwise))
        elif isinstance(node, For | GridLoop):
            inner = max(inner, _held_bytes(node.body))
    return own + inner


class _Counter:
    """Adds each part of a kernel to the `demand`, and returns the path through it."""

    def __init__(
        self, code: KernelCode, values: Mapping[str, int], device: Device, is_cached: bool, count: int
    ) -> None:
        self.arrays, self.values, self.device, self.is_cached, self.launches = (
            code.arrays,
            values,
            device,
            is_cached,
            count,
        )
        self.demand, self.global_bytes = Demand(), 0.0
        self.traffic, self.busy_cycles = Traffic(code.arrays, SECTOR_BYTES), 0.0
        self.written: dict[str, None] = {}
        # A thread works these out once.
        self.fixed: set[Expression] = set()
        # The bytes that go past the first cache: by array, by whether they are stored, and by whether gathered.
        self.fetched = defaultdict[tuple[str, bool, bool], float](float)
        self._bytes: dict[str, int] = {}

    def sequence(self, parts: Sequence[Visit]) -> _Path:
        cycles = busy = wait = 0.0
        for part in parts:
            path = self._part(part)
            cycles, busy, wait = cycles + path.cycles, busy + path.busy, max(wait, path.wait)
            if _waits_for_loads(part):
                cycles, wait = cycles + wait, 0
        return _Path(cycles, busy, wait)

    def _part(self, visit: Visit) -> _Path:
        if isinstance(visit.node, For):
            return self._loop(visit, visit.node)
        if isinstance(visit.node, If):
            return self._branch(visit, visit.node)
        return self._statement(visit)

    def _loop(self, visit: Visit, loop: For) -> _Path:
        body = self.sequence(visit.inner)
        if _is_unrolled(loop):
            return _Path(body.cycles * visit.longest, body.busy * visit.longest, body.wait)
        is_plain = all(isinstance(node, Run) for node in loop.body) and not loop.may_leave
        together = min(_UNROLLED, max(visit.trips, 1)) if is_plain and not _feeds_itself(loop, self.arrays) else 1
        self.demand.instructions += gpu_time.LOOP_INSTRUCTIONS * visit.warps * visit.trips / together
        turning = (body.wait + gpu_time.LOOP_INSTRUCTIONS * gpu_time.DEPENDENT_CYCLES) / together
        return _Path((body.cycles + turning) * visit.longest, body.busy * visit.longest)

    def _branch(self, visit: Visit, branch: If) -> _Path:
        own = min(index_instructions([branch.condition]), _BRANCH_INSTRUCTIONS)
        self.demand.instructions += own * visit.warps
        sides = [(self.sequence(side), side[0].warps / visit.warps) for side in (visit.inner, visit.otherwise) if side]
        if visit.diverges:
            cycles, busy, wait = max((path for path, _ in sides), key=lambda path: path.whole, default=_Path())
        else:
            cycles, busy, wait = (sum(path[n] * share for path, share in sides) for n in range(3))
        return _Path(cycles + own * gpu_time.ISSUE_CYCLES, busy, wait)

    def _statement(self, visit: Visit) -> _Path:
        bodies = visit.node.bodies if isinstance(visit.node, Run) else ()
        work, moved = operations(bodies), self.traffic.transfers(visit)
        self.fixed |= fixed(bodies)
        instructions = work.instructions + len(moved) + sum(one.array.scope == "global" for one in moved)
        cycles = max(instructions * gpu_time.ISSUE_CYCLES, work.recurrence * gpu_time.DEPENDENT_CYCLES)
        cycles += work.shuffles and gpu_time.NEAR_CYCLES
        for body in bodies:
            if isinstance(body, Barrier):
                cycles += gpu_time.BARRIER_CYCLES
            elif isinstance(body, Instruction):
                instructions += 1
                self.demand.tensor_products += _products(body.helper) * visit.warps
        self.demand.instructions += instructions * visit.warps
        self.demand.doubles += work.doubles * visit.warps
        self.demand.requests += work.shuffles * visit.warps
        waits = [self._transfer(one) for one in moved]
        gathers = [wait for one, wait in zip(moved, waits, strict=True) if one.gathered]
        direct = [wait for one, wait in zip(moved, waits, strict=True) if not one.gathered]
        self.busy_cycles += cycles * visit.warps
        return _Path(cycles, cycles, max(direct, default=0) + max(gathers, default=0))

    def _transfer(self, moved: Transfer) -> float:
        """Returns the cycles that a warp waits for it."""
        array = moved.array
        if array.scope != "global":
            # Lanes that read one word share a pass, as half of those of a vector are taken to.
            self.demand.requests += moved.warps * max(moved.width / 8, 1)
            return 0 if moved.writes else gpu_time.NEAR_CYCLES
        self.global_bytes += moved.bytes
        lanes = moved.threads / moved.warps
        is_dense = moved.sectors * SECTOR_BYTES <= lanes * moved.width + SECTOR_BYTES
        self.demand.requests += moved.warps * max(
            moved.sectors * SECTOR_BYTES / LINE_BYTES if is_dense else moved.sectors / 2, 1
        )
        size = self._size(array)
        new = 1 if moved.writes else moved.new
        if not moved.writes and size <= _NEAR_BYTES:
            new = min(
                new, size * self.launches * self.device.multiprocessors / (moved.warps * moved.sectors * SECTOR_BYTES)
            )
        self.demand.cache_bytes += moved.warps * moved.sectors * SECTOR_BYTES * new
        self.fetched[array.name, moved.writes, moved.gathered] += moved.warps * moved.sectors * SECTOR_BYTES * moved.new
        if moved.writes:
            self.written[array.name] = None
        if moved.writes or moved.asynchronous:
            return 0
        far = (
            gpu_time.CACHE_CYCLES
            if self.is_cached or size <= gpu_time.cached_bytes(self.device)
            else gpu_time.MEMORY_CYCLES
        )
        return gpu_time.NEAR_CYCLES + moved.stalls * (new / moved.new if moved.new else 0) * far

    def add_memory(self) -> None:
        """A launch fetches each element once, and the second cache serves it again. Gathers find only a part there."""
        cached = gpu_time.cached_bytes(self.device)
        touched = sum(self._size(self.arrays[name]) for name in {name for name, _, _ in self.fetched})
        if self.is_cached or (touched <= cached and self.launches > 1):
            return
        for (name, _, gathered), asked in self.fetched.items():
            size = self._size(self.arrays[name])
            missed = asked * max(1 - cached / max(size, 1), 0) if gathered else 0
            self.demand.memory_bytes += max(min(asked, size * self.launches), missed)

    def _size(self, array: Array) -> int:
        if array.name not in self._bytes:
            extents = (extent for extent, stride in zip(array.shape, array.strides, strict=True) if stride != index(0))
            self._bytes[array.name] = (
                prod(int(np.max(evaluate(n, self.values))) for n in extents) * array.dtype.itemsize
            )
        return self._bytes[array.name]


def _is_unrolled(loop: For) -> bool:
    span = loop.last - loop.first
    return bool(loop.unroll) or (loop.unroll is None and span.is_constant and span.constant < _SHORT * loop.step)


def _waits_for_loads(visit: Visit) -> bool:
    if isinstance(visit.node, For):
        return not _is_unrolled(visit.node)
    return isinstance(visit.node, Run) and any(isinstance(body, Barrier) for body in visit.node.bodies)


def _feeds_itself(loop: For, arrays: Mapping[str, Array]) -> bool:
    """Whether it stores to memory that it loads from, which keeps the loads of an iteration behind those stores."""
    bodies = [body for node in loop.body if isinstance(node, Run) for body in node.bodies]
    accesses = [a for body in bodies for a in accesses_of(body) if arrays[a.array].scope != "register"]
    return not {a.array for a in accesses if a.writes}.isdisjoint(a.array for a in accesses if not a.writes)


def _products(helper: str) -> int:
    """The multiply-adds of halves that a warp does in a call of a helper. One of float32 takes as long as two."""
    name, *arguments = re.split("[<,>]", helper)
    for instruction in INSTRUCTIONS:
        if instruction.helper == name:
            columns = int(arguments[0]) if instruction.kind == "wgmma" else COLUMNS
            return ROWS * columns * instruction.depth * (2 if instruction.dtype == FLOAT32 else 1)
    return 0
