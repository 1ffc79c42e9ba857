"""The shapes of a kernel of atomic updates, with bins in shared memory and without, ranked by their time.

Without bins, each term reads and writes a sector of the second cache. With them it takes a pass over shared memory,
or several if lanes meet in a bank, and each block pays for clearing and folding its bins.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import log2
from typing import NamedTuple

from polysched.cost import gpu_time
from polysched.cost.choice import fastest
from polysched.cost.gpu_time import BARRIER_CYCLES, CACHE_CYCLES, ISSUE_CYCLES, MEMORY_CYCLES, SECTOR_BYTES, Demand
from polysched.cost.integers import ceil_div, floor_power, round_up
from polysched.model.device import Device

# The candidates for how many loads a thread has in flight: of single terms, and of vectors of them.
_TERMS_IN_FLIGHT, _VECTORS_IN_FLIGHT = (4, 2, 1), (2, 1)


@dataclass(frozen=True)
class Binned:
    """Each of some `batches` has so many `terms` of `term_bytes`, and `bins` of `bin_bytes`.

    A thread takes a `step` of terms at a time. Without bins, `together` lanes would update one sector at once.
    """

    batches: int
    terms: int
    term_bytes: int
    bins: int
    bin_bytes: int
    step: int
    together: int = 1


class BinShape(NamedTuple):
    """Each block takes a `chunk` of terms, and has `copies` of its bins. A thread has `virtual` steps in flight."""

    chunk: int
    copies: int
    virtual: int


def threads_with_bins(device: Device) -> int:
    """So many that the blocks still fill a multiprocessor if each takes all the shared memory that it may."""
    return floor_power(min(device.resident_threads // _blocks_with_bins(device), device.threads_per_block))


def _blocks_with_bins(device: Device) -> int:
    return max(device.resident_shared_bytes // device.shared_bytes, 1)


@lru_cache(maxsize=256)
def bin_shape(work: Binned, device: Device) -> BinShape | None:
    """None if the bins do not fit, or do not pay. Those that spread over the most blocks and copies are preferred."""
    threads, room = threads_with_bins(device), device.shared_bytes // (work.bins * work.bin_bytes)
    if not room:
        return None
    most_copies = floor_power(min(room, device.warp_size))
    copies = [most_copies >> n for n in range(most_copies.bit_length())]
    resident = min(device.resident_threads // threads, _blocks_with_bins(device))
    shapes = []
    for virtual, each, copy in product(_VECTORS_IN_FLIGHT, range(resident, 0, -1), copies):
        chunks = max(device.multiprocessors * each // work.batches, 1)
        shapes.append(BinShape(round_up(ceil_div(work.terms, chunks), threads * work.step * virtual), copy, virtual))
    best = fastest(shapes, lambda shape: _seconds_with_bins(work, shape, device))
    return best if _seconds_with_bins(work, best, device) < _seconds_without(work, device) else None


def terms_in_flight(terms: int, threads: int, device: Device) -> int:
    """For a kernel with no bins. More of them hide a thread's waits, but leave fewer blocks to fill the device."""
    sectors = terms * SECTOR_BYTES
    return fastest(_TERMS_IN_FLIGHT, lambda count: _plain_seconds(terms, sectors, threads, count, device))


def _plain_seconds(terms: int, moved: float, threads: int, in_flight: int, device: Device) -> float:
    blocks, path = ceil_div(terms, threads * in_flight), MEMORY_CYCLES + CACHE_CYCLES
    warps = blocks * threads / device.warp_size
    demand = Demand(cache_bytes=moved, requests=terms / 2, warp_cycles=warps * path, path_cycles=path, blocks=blocks)
    at_work = gpu_time.multiprocessors_at_work(device, blocks)
    return gpu_time.time_of(demand, device, device.resident_threads / device.warp_size, at_work).seconds


def _seconds_without(work: Binned, device: Device) -> float:
    """The updates of one sector also wait for one another."""
    terms, updates = work.batches * work.terms, work.terms / work.together
    demand = Demand(cache_bytes=terms * work.term_bytes + 2 * work.batches * updates * SECTOR_BYTES)
    demand.memory_bytes = terms * work.term_bytes
    demand.path_cycles = MEMORY_CYCLES + updates / ceil_div(work.bins * work.bin_bytes, SECTOR_BYTES) * ISSUE_CYCLES
    return gpu_time.time_of(demand, device, 1).seconds


def _seconds_with_bins(work: Binned, shape: BinShape, device: Device) -> float:
    threads, terms = threads_with_bins(device), work.batches * work.terms
    blocks, held = work.batches * ceil_div(work.terms, shape.chunk), work.bins * shape.copies
    # Each doubling of the lanes that share a copy makes the busiest bank about half a pass longer.
    passes = 1 + log2(device.warp_size / min(shape.copies * work.together, device.warp_size)) / 2
    folded = min(work.bins * work.bin_bytes, min(shape.chunk, work.terms) * SECTOR_BYTES)
    demand = Demand(blocks=blocks, memory_bytes=terms * work.term_bytes)
    demand.requests = (terms * passes + 2 * blocks * held) / device.warp_size
    demand.cache_bytes = terms * work.term_bytes + 2 * blocks * folded
    trips = ceil_div(min(shape.chunk, work.terms), threads * work.step * shape.virtual)
    demand.path_cycles = trips * MEMORY_CYCLES + 2 * BARRIER_CYCLES + 2 * ceil_div(held, threads) * ISSUE_CYCLES
    demand.warp_cycles = blocks * threads / device.warp_size * demand.path_cycles
    at_work = gpu_time.multiprocessors_at_work(device, blocks)
    return gpu_time.time_of(demand, device, device.resident_threads / device.warp_size, at_work).seconds
