"""The model of the host's time. Its figures are those of a recent server core with vectors of 64 bytes."""

import os
from dataclasses import dataclass

LINE_BYTES, VECTOR_BYTES = 64, 64
HERTZ = 4e9
# What a core does in a cycle: instructions on scalars, those on vectors, and bytes from the second cache.
SCALARS_A_CYCLE, VECTORS_A_CYCLE, CACHE_BYTES_A_CYCLE = 4, 2, 32
# The cycles until the result of an instruction can be used, and until a stored value can be loaded again.
DEPENDENT_CYCLES, FORWARDING_CYCLES = 3, 5
# The second cache of a core, and the last, which all share.
CORE_CACHE_BYTES, LAST_CACHE_BYTES = 1 << 20, 32 << 20
# The bytes that a core gets in a second: from the last cache, and from memory. So many cores use up all of memory's.
LAST_CACHE_RATE, MEMORY_RATE, SATURATING_CORES = 60e9, 25e9, 8
# For any call, and to wake the threads and wait for them.
CALL_SECONDS, WAKING_SECONDS = 8e-6, 1e-6
# Fewer accesses than this take no longer than waking threads that have gone to sleep.
WAKING_ACCESSES = 1 << 16


@dataclass(frozen=True)
class Host:
    cores: int

    @staticmethod
    def present() -> "Host":
        return Host(len(os.sched_getaffinity(0)))


def memory_rate(cores: float, footprint: float) -> float:
    """Bytes a second, for so many cores that go through so many bytes again and again."""
    if footprint <= cores * CORE_CACHE_BYTES:
        return cores * CACHE_BYTES_A_CYCLE * HERTZ
    return cores * LAST_CACHE_RATE if footprint <= 2 * LAST_CACHE_BYTES else min(cores, SATURATING_CORES) * MEMORY_RATE


def instruction_rate(cores: float, itemsize: int) -> float:
    """Operations in a second, on elements of so many bytes in whole vectors."""
    return cores * HERTZ * VECTORS_A_CYCLE * VECTOR_BYTES / max(itemsize, 1)
