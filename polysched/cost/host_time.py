"""The model of the host's time. Sizes come from its `Host` record, and rates are those of a recent server core.

An iteration of an innermost loop takes the longest of its instructions, its recurrence and its cache lines. A loop in
vectors does a vector for each instruction.
"""

from dataclasses import dataclass
from math import ceil, inf

from polysched.cost.choice import is_clearly_faster
from polysched.cost.operations import Operations
from polysched.model.host import Host

LINE_BYTES = 64
# A shorter loop is not worth vectors: it does not fill the widest, even of float64.
FEWEST_LANES = 8
# Elements up to so far apart are loaded in vectors and shuffled. Those further apart are gathered, in a cycle each.
SHUFFLED_STRIDE = 4
HERTZ = 4e9
# What a core does in a cycle: instructions on scalars, those on vectors, and bytes from the second cache.
SCALARS_A_CYCLE, VECTORS_A_CYCLE, CACHE_BYTES_A_CYCLE = 4, 2, 32
# The cycles until the result of an instruction can be used, and until a stored value can be loaded again.
DEPENDENT_CYCLES, FORWARDING_CYCLES = 3, 5
# To enter and leave a loop, for each of its iterations outside vectors, and to add up the lanes of a sum.
ENTERING_CYCLES, TURNING_CYCLES, COMBINING_CYCLES = 6, 0.5, 24
# A division and a function such as `exp`, against their instructions on a GPU. Outside vectors the latter is a call.
_DIVIDING, _LIBRARY, _CALLED = 0.5, 2, 2
# The bytes that a core gets in a second: from the last cache, and from memory. So many cores use up all of memory's.
LAST_CACHE_RATE, MEMORY_RATE, SATURATING_CORES = 60e9, 25e9, 8
# For any call, and to wake the threads and wait for them.
CALL_SECONDS, WAKING_SECONDS = 8e-6, 1e-6


@dataclass(frozen=True)
class Iteration:
    """What one of the `trips` iterations of an innermost loop asks of a core.

    Some of its `accesses` are `gathers`, and it needs so many `lines` that the first cache does not have.
    """

    work: Operations
    accesses: int
    gathers: int = 0
    lines: float = 0
    trips: float = inf
    in_vectors: bool = True

    @property
    def instructions(self) -> float:
        work = self.work
        arithmetic = work.instructions + (_DIVIDING - 1) * work.divisions + (_LIBRARY - 1) * work.library
        return max(arithmetic, self.accesses, 1) + min(arithmetic, self.accesses) / 4

    def cycles(self, host: Host) -> float:
        """If it need not wait for the iteration before."""
        if self.in_vectors:
            lanes = host.vector_bytes / max(self.work.itemsize, 4)
            vectors = 1 / lanes if self.trips == inf else ceil(self.trips / lanes - 0.01) / max(self.trips, 1)
            computing = self.instructions * vectors / VECTORS_A_CYCLE + self.gathers
        else:
            computing = (self.instructions + _CALLED * self.work.library) / SCALARS_A_CYCLE + TURNING_CYCLES
        return max(computing, self.lines * LINE_BYTES / CACHE_BYTES_A_CYCLE)


def recurrence_cycles(work: Operations, through_memory: bool = True) -> float:
    """From the start of an iteration until the next one can use its result."""
    return max(work.recurrence, 1) * DEPENDENT_CYCLES + through_memory * FORWARDING_CYCLES


def repays_threads(seconds: float) -> bool:
    """Whether work that takes one core so long is done clearly sooner by two, which have to be woken."""
    return is_clearly_faster(seconds / 2 + WAKING_SECONDS, seconds)


def dwarfs_a_call(seconds: float) -> bool:
    """Whether the time that any call takes is lost beside so many seconds. Only such work is worth a longer search."""
    return not is_clearly_faster(seconds, seconds + CALL_SECONDS)


def memory_rate(host: Host, cores: float, footprint: float) -> float:
    """Bytes a second, for so many cores that go through so many bytes again and again."""
    if footprint <= cores * host.core_cache_bytes:
        return cores * CACHE_BYTES_A_CYCLE * HERTZ
    hits = min(host.last_cache_bytes / 2 / footprint, 1)  # Other data takes half of it.
    return 1 / (hits / (cores * LAST_CACHE_RATE) + (1 - hits) / (min(cores, SATURATING_CORES) * MEMORY_RATE))


def spare_instructions(host: Host) -> int:
    """Those that take a core as long as to store a word in memory and load it again."""
    return round(2 * 4 * instruction_rate(host, 1, 4) / MEMORY_RATE)


def instruction_rate(host: Host, cores: float, itemsize: int) -> float:
    """Operations in a second, on elements of so many bytes in whole vectors."""
    return cores * HERTZ * VECTORS_A_CYCLE * host.vector_bytes / max(itemsize, 1)
