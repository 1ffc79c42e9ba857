"""When a recurrence is worth cutting into chunks, and how long those are."""

from dataclasses import dataclass
from math import isqrt

from polysched.cost.integers import ceil_div, ceiling_power, floor_power
from polysched.model.device import Device

# A thread runs about so many iterations in the time that a block takes for a tile, with its barriers and its scan.
TILE_ITERATIONS = 256
# The phases of a recurrence that blocks share take as long as so many tiles, one after another.
PHASE_TILES = 3
# With so many warps on each multiprocessor, a thread for each recurrence keeps memory busy. So do so many blocks.
BUSY_WARPS, BUSY_BLOCKS = 4, 2
SECTOR_BYTES = 32
# The chunks of one recurrence have some thirty statements, which take a second to compile.
MOST_STATEMENTS = 48
# A thread copies so much of an operand to shared memory with all its loads in flight.
THREAD_BYTES = 128
# What a thread can load ahead without running out of registers.
BYTES_IN_FLIGHT = 384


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


def repays_chunks(device: Device, length: int, count: int, repeats: int) -> bool:
    """For `count` recurrences at once, which serial loops around repeat so often, with launches each time."""
    shortest = TILE_ITERATIONS * (1 if repeats == 1 else 4 * (PHASE_TILES + 1))
    return length >= shortest and count < BUSY_WARPS * device.warp_size * device.multiprocessors


def repays_compiling(device: Device, length: int, count: int, statements: int) -> bool:
    """Whether a program of so many `statements` has time for more, where `count` threads would be at work anyway."""
    is_short = length < PHASE_TILES * TILE_ITERATIONS
    many = device.warp_size if is_short else BUSY_BLOCKS * device.multiprocessors
    return statements <= MOST_STATEMENTS or count < many


def cut_for(device: Device, work: Recurrences) -> Cut:
    """A block keeps to its own recurrences where those fill the device, since it then reads its input only once."""
    enough = BUSY_BLOCKS * device.multiprocessors
    widest = min(work.columns, device.warp_size)
    narrowest = min(widest, max(SECTOR_BYTES // work.itemsize, 1))
    columns = max(min(floor_power(max(work.rows * work.columns // enough, 1)), widest), narrowest)
    fills = work.rows * ceil_div(work.columns, columns) >= enough
    columns = columns if fills else widest

    size, chunks = _tile(device, work, columns)
    if size * chunks < device.warp_size and columns > narrowest:
        columns, (size, chunks) = narrowest, _tile(device, work, narrowest)
    tiles = ceil_div(work.length, size * chunks)
    in_turn = fills or (work.is_fixed and tiles <= PHASE_TILES)
    group = min(ceiling_power(isqrt(tiles) // 2 + 1), device.warp_size)
    in_flight = floor_power(max(BYTES_IN_FLIGHT // work.chunk_bytes, 1))
    threads = min(8 * device.warp_size, device.threads_per_block, floor_power(device.shared_bytes // work.chunk_bytes))
    return Cut(size, chunks, columns, in_turn, group, threads, in_flight)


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
