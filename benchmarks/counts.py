"""The figures that the suites share: what a module's kernels take, and what a call moves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import polysched as ps
from benchmarks.floors import Floor
from benchmarks.reporting import Row

SECTOR_BYTES = 32
# An argument this many times smaller than the compulsory bytes stays in the cache, and counts once.
CACHED = 1000


def registers(module: ps.Module) -> Row:
    resources = module.resources()
    return {
        "Registers": max(kernel.registers for kernel in resources),
        "Spills, B": sum(kernel.spill_bytes for kernel in resources),
    }


def over_floor(module: ps.Module, traffic: Any, operands: Sequence[np.ndarray]) -> Row:
    """The compulsory bytes are those of the arguments and the result."""
    compulsory = sum(x.nbytes for x in operands) + np.asarray(traffic.result).nbytes
    names = (parameter.name for parameter in module.executable.signature.parameters)
    cached = {name: x.nbytes for name, x in zip(names, operands, strict=True) if CACHED * x.nbytes < compulsory}
    moved = sum(cached.get(name, n) for name, n in traffic.bytes_by_array.items())
    touched = sum(cached.get(name, SECTOR_BYTES * n) for name, n in traffic.transactions_by_array.items())
    return {
        "H100 floor, µs": Floor(compulsory).microseconds,
        "Bytes over floor": moved / compulsory,
        "Sectors over floor": touched / compulsory,
    }
