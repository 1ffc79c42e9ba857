"""The time of one of the host's outermost nests, added up over its IR.

Each statement is an `Iteration` of the loop around it, and a loop in threads is shared among the cores.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, prod

import numpy as np

from polysched.cost import host_time
from polysched.cost.gpu_time import Time
from polysched.cost.host_time import ENTERING_CYCLES, TURNING_CYCLES, Iteration
from polysched.cost.operations import operations
from polysched.cost.sampling import SAMPLES, Sample, Visit, visits
from polysched.cost.traffic import Traffic
from polysched.lower.cpu.nodes import Threads, Vectors
from polysched.lower.cpu.vectors import needs_fence
from polysched.lower.ir import For, If, Node, Run
from polysched.model.arrays import Array
from polysched.model.expressions import loads_of
from polysched.model.host import Host
from polysched.model.index import Index, index
from polysched.model.statements import Assign, Body


@dataclass(frozen=True)
class NestCounts:
    """`launches` are the times that it wakes its `threads`."""

    time: Time
    launches: int
    threads: int
    instructions: float
    global_bytes: float
    memory_bytes: float
    writes: tuple[str, ...]


@dataclass(frozen=True)
class _Place:
    """What holds inside some loops: so many `cores` share the work, and the innermost `loop` fills so many `lanes`."""

    cores: float = 1
    loop: For | None = None
    trips: float = 1
    is_vector: bool = False


def nest_counts(
    nodes: Iterable[Node], arrays: Mapping[str, Array], sizes: Mapping[str, int], host: Host
) -> list[NestCounts]:
    """One for each of the outermost `nodes` that does anything."""
    found = []
    for visit in visits(nodes, Sample(sizes, np.full((SAMPLES, 1), 1 / SAMPLES))):
        counter = _Counter(arrays, host)
        counter.add([visit], _Place())
        if counter.instructions:
            found.append(counter.counts(sizes))
    return found


class _Counter:
    def __init__(self, arrays: Mapping[str, Array], host: Host) -> None:
        self.arrays, self.host = arrays, host
        self.instructions = self.global_bytes = self.launches = 0.0
        # As they pass on the clock: in threads, and where one core works alone or waits for its own results.
        self.shared_cycles = self.serial_cycles = 0.0
        self.traffic, self.cores = Traffic(arrays, host_time.LINE_BYTES), 1.0
        # The bytes that go past the first cache, by array and by whether they are stored.
        self.fetched = defaultdict[tuple[str, bool], float](float)
        # The same for the first row that each statement touches of an array. Its neighbours stay in the core's caches.
        self.streamed = defaultdict[tuple[str, bool], float](float)
        self.written: dict[str, None] = {}

    def add(self, parts: Sequence[Visit], place: _Place) -> None:
        for visit in parts:
            if isinstance(visit.node, For):
                self._loop(visit, visit.node, place)
            elif isinstance(visit.node, If):
                self._spend(visit.threads * TURNING_CYCLES / (host_time.FEWEST_LANES if place.is_vector else 1), place)
                self.add([*visit.inner, *visit.otherwise], place)
            elif isinstance(visit.node, Run):
                self._statement(visit, visit.node, place)

    def _loop(self, visit: Visit, loop: For, place: _Place) -> None:
        whole = getattr(loop, "whole", loop)  # One that polls runs in strips.
        cores = place.cores
        if isinstance(whole, Threads) and visit.trips:
            cores = max(visit.trips / ceil(visit.trips / self.host.cores), 1)
            self.launches += visit.threads
            self.cores = max(self.cores, cores)
        span = loop.last - loop.first
        if not (loop.unroll or (span.is_constant and isinstance(whole, Vectors))):
            self._spend(visit.threads * ENTERING_CYCLES, place)
        is_vector = isinstance(whole, Vectors) and not needs_fence(whole)
        inner = _Place(cores, loop, visit.trips, is_vector)
        self.add(
            visit.inner,
            _Place(cores, place.loop, place.trips, place.is_vector) if loop.unroll and not is_vector else inner,
        )

    def _statement(self, visit: Visit, run: Run, place: _Place) -> None:
        work, moved = operations(run.bodies), self.traffic.transfers(visit)
        lines = 0.0
        streams = set()
        for one in moved:
            self.global_bytes += one.bytes
            lines += one.new * (not one.writes or one.array.name not in streams)
            fetched = one.threads * one.new * host_time.LINE_BYTES
            self.fetched[one.array.name, one.writes] += fetched
            self.streamed[one.array.name, one.writes] += fetched * (one.array.name not in streams)
            streams.add(one.array.name)
            if one.writes:
                self.written[one.array.name] = None
        gathers = sum(one.stride > host_time.SHUFFLED_STRIDE or one.gathered for one in moved)
        iteration = Iteration(work, len(moved), gathers, lines, place.trips, place.is_vector)
        cycles = iteration.cycles(self.host)
        if place.loop and not place.is_vector and any(_is_carried(body, place.loop) for body in run.bodies):
            cycles = max(cycles, host_time.recurrence_cycles(work, through_memory=False))
        self.instructions += iteration.instructions * visit.threads
        self._spend(visit.threads * cycles, place)

    def _spend(self, cycles: float, place: _Place) -> None:
        if place.cores > 1 or self.host.cores == 1:
            self.shared_cycles += cycles / place.cores
        else:
            self.serial_cycles += cycles

    def counts(self, sizes: Mapping[str, int]) -> NestCounts:
        """Each time that the threads are woken, they fetch each element once."""
        size = {name: _bytes(self.arrays[name], sizes) for name, _ in self.fetched}
        moved = 0.0
        for (name, writes), fetched in self.fetched.items():
            moved += max(min(fetched, size[name]), min(self.streamed[name, writes], size[name] * self.launches))
        busy = (self.shared_cycles + self.serial_cycles) / host_time.HERTZ
        is_serial = self.serial_cycles > self.shared_cycles
        time = Time(
            memory=moved / host_time.memory_rate(self.host, self.cores, sum(size.values())),
            arithmetic=0 if is_serial else busy,
            waiting=busy if is_serial else 0,
            launches=self.launches * host_time.WAKING_SECONDS,
        )
        written = tuple(self.written)
        return NestCounts(
            time, round(self.launches), ceil(self.cores), self.instructions, self.global_bytes, moved, written
        )


def _bytes(array: Array, sizes: Mapping[str, int]) -> int:
    return prod(extent.evaluate(sizes) for extent in array.shape) * array.dtype.itemsize


def _is_carried(body: Body, loop: For) -> bool:
    """Whether an iteration loads what the one before has stored."""
    if not isinstance(body, Assign) or not isinstance(address := body.target.subscripts[0], Index):
        return False
    earlier = address.substitute({loop.variable: index(loop.variable) - loop.step})
    return any(read.array == body.target.array and read.subscripts == (earlier,) for read in loads_of(body.value))
