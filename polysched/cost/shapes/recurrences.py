"""The time of a recurrence in chunks, and the chunks that make it least.

A block loads a tile, its threads sum up their chunks, it scans the summaries, and they run the chunks. Either a block
takes all the tiles of its recurrences in turn, or each tile has a block in two passes, with a scan between them.
"""

from dataclasses import dataclass
from math import isqrt, log2

from polysched.cost import gpu_time
from polysched.cost.choice import fastest
from polysched.cost.gpu_time import BARRIER_CYCLES, DEPENDENT_CYCLES, MEMORY_CYCLES, NEAR_CYCLES, SECTOR_BYTES, Demand
from polysched.cost.integers import ceil_div, ceiling_power, floor_power
from polysched.cost.shapes.chains import Chains
from polysched.model.device import Device

# A thread copies so much of an operand to shared memory with all its loads in flight.
THREAD_BYTES = gpu_time.LINE_BYTES
# The kernels of the passes: to sum up, to scan, to run and to check.
_PASSES = 4
# The bytes of a factor, a term and a starting value, in float64.
_SIMPLEST_SUMMARY = 24


@dataclass(frozen=True)
class Recurrences:
    """So many `rows`, each of so many neighbouring `columns` of `itemsize` bytes, have `length` iterations each.

    Shared memory is to hold `term_bytes` for each iteration of each column, `common_bytes` for each iteration of all
    columns together, and `chunk_bytes` for each chunk.
    """

    rows: int
    columns: int
    length: int
    is_fixed: bool
    itemsize: int
    term_bytes: int
    common_bytes: int
    chunk_bytes: int


@dataclass(frozen=True)
class Cut:
    """A block takes a tile of so many `chunks` of `size` iterations, for so many neighbouring `columns`.

    It takes all tiles of those `in_turn`. Or else one block of `threads` scans all tiles, in groups of so many `tiles`,
    and each thread has the summaries of so many `in_flight`.
    """

    size: int
    chunks: int
    columns: int
    in_turn: bool
    tiles: int
    threads: int
    in_flight: int


def least_in_chunks(device: Device, chains: Chains) -> float:
    """The seconds of the best cut, before the recurrence is analysed: as of one variable along contiguous rows."""
    itemsize = max(chains.streams, default=1)
    work = Recurrences(chains.count, 1, chains.length, True, itemsize, chains.array_bytes, 0, _SIMPLEST_SUMMARY)
    return seconds(device, chains, work, cut_for(device, chains, work))


def cut_for(device: Device, chains: Chains, work: Recurrences) -> Cut:
    """A block that keeps to its own recurrences reads its input only once. Fewer columns to each make more blocks."""
    widest = min(work.columns, device.warp_size)
    narrowest = min(widest, max(SECTOR_BYTES // work.itemsize, 1))
    # Each multiprocessor should have a block to run while another waits for its tile.
    most = floor_power(work.rows * work.columns // (2 * device.multiprocessors))
    in_turn = _cut(device, work, max(min(most, widest), narrowest), narrowest, in_turn=True)
    in_passes = _cut(device, work, widest, narrowest, in_turn=False)
    if work.rows * ceil_div(work.columns, in_turn.columns) >= device.multiprocessors:
        cuts = [in_turn, in_passes]
    else:  # A few blocks cannot be left with a length that may be far over that of the example.
        cuts = [in_passes, in_turn] if work.is_fixed else [in_passes]
    return fastest(cuts, lambda cut: seconds(device, chains, work, cut))


def _cut(device: Device, work: Recurrences, columns: int, narrowest: int, in_turn: bool) -> Cut:
    size, chunks = _tile(device, work, columns)
    if size * chunks < device.warp_size:  # Shared memory has room for only a few iterations of so many columns.
        columns, (size, chunks) = narrowest, _tile(device, work, narrowest)
    tiles = ceil_div(work.length, size * chunks)
    # The scan of the tiles is shortest with about as many groups as each has tiles.
    group = min(ceiling_power(isqrt(tiles) // 2 + 1), device.warp_size)
    # The summaries that a thread loads ahead may take three eighths of its registers, of 4 bytes each.
    in_flight = floor_power(max(ceil_div(3 * device.registers_per_thread, 8) * 4 // work.chunk_bytes, 1))
    threads = min(gpu_time.usual_threads(device), floor_power(device.shared_bytes // work.chunk_bytes))
    return Cut(size, chunks, columns, in_turn, group, threads, in_flight)


def seconds(device: Device, chains: Chains, work: Recurrences, cut: Cut) -> float:
    """Summing up a chunk is taken to be as much work as running it, and in float64."""
    tiles, owners = ceil_div(work.length, cut.size * cut.chunks), work.rows * ceil_div(work.columns, cut.columns)
    threads, passes = cut.chunks * cut.columns, 1 if cut.in_turn else 2
    warps = ceil_div(threads, device.warp_size)
    scan = log2(cut.chunks) * (NEAR_CYCLES + DEPENDENT_CYCLES + BARRIER_CYCLES)
    # It waits for its operands, and for the values from which it starts.
    tile_cycles = 2 * MEMORY_CYCLES + 2 * cut.size * (chains.cycles + NEAR_CYCLES) + scan
    iterations = owners * tiles * warps * cut.size
    once = work.rows * work.columns * work.length * work.term_bytes
    nbytes = once * (1 + passes) / 2
    demand = Demand(
        instructions=iterations * (1 + passes) * (chains.work.instructions + 2 * len(chains.streams)),
        doubles=iterations * passes * chains.work.instructions,
        requests=iterations * (2 + passes) * len(chains.streams),
        cache_bytes=nbytes,
        memory_bytes=nbytes if once > gpu_time.cached_bytes(device) else 0,
        warp_cycles=owners * tiles * warps * passes * tile_cycles,
        path_cycles=tile_cycles * (tiles if cut.in_turn else passes),
    )
    shared_bytes = threads * (cut.size * work.term_bytes + work.chunk_bytes)
    resident = gpu_time.resident_blocks(device, threads, 1, shared_bytes) * warps
    at_work = gpu_time.multiprocessors_at_work(device, owners if cut.in_turn else owners * tiles)
    # One more launch sets up the check.
    launching = chains.launch_seconds(device, 1 + (1 if cut.in_turn else _PASSES))
    return launching + gpu_time.time_of(demand, device, resident, at_work).seconds


def _tile(device: Device, work: Recurrences, columns: int) -> tuple[int, int]:
    """The size of a chunk, which is odd, and their number. Where chunks would be short, there are fewer threads."""
    warp, room = device.warp_size, device.shared_bytes * 3 // 4
    for threads in 4 * warp, 2 * warp, warp:
        chunks = floor_power(max(min(threads, device.threads_per_block) // columns, 1))
        fitting = (room - threads * work.chunk_bytes) // max(threads * work.term_bytes + chunks * work.common_bytes, 1)
        longest = max(min(fitting - 1, warp, THREAD_BYTES // work.itemsize), 0) | 1
        # The tiles are about equal.
        tiles = ceil_div(work.length, chunks * longest)
        size = ceil_div(work.length, chunks * tiles) | 1
        if size >= min(warp // 2, THREAD_BYTES // work.itemsize) - 1 or (columns > 1 and chunks <= 4):
            break
    return size, chunks
