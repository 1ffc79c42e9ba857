"""The tiles of a sum over all pairs, ranked by their time: the rows that a thread keeps, and the columns of a block.

A thread with more rows loads a column for more pairs, and chunks of the columns make more blocks. Against both stands
the kernel for any reduction, whose threads load the operands of each pair themselves, but which takes a single launch.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from polysched.cost import gpu_time
from polysched.cost.choice import fastest, is_clearly_faster
from polysched.cost.gpu_time import BARRIER_CYCLES, CACHE_CYCLES, ISSUE_CYCLES, Demand
from polysched.cost.integers import ceil_div
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.device import Device

# A block has a warp for each of a multiprocessor's schedulers.
_WARPS = 4
# The candidates for the rows of a thread, as far as their results take no more than a vector.
_ROWS = 4, 2, 1


@dataclass(frozen=True)
class Pairs:
    """A `batch` of `rows` by `columns`. A pair takes so many `instructions`, and a column has `column_bytes`.

    A row has so many `sums`, of up to `itemsize` bytes.
    """

    batch: int
    rows: int
    columns: int
    instructions: float
    column_bytes: int
    sums: int
    itemsize: int


@dataclass(frozen=True)
class PairTile:
    """Each of a block's `threads` keeps `each` rows, and fetches one column of a tile.

    A block takes a `chunk` of the columns, or with None all.
    """

    threads: int
    each: int
    chunk: int | None

    @property
    def rows(self) -> int:
        return self.threads * self.each


@lru_cache(maxsize=256)
def pair_tiles(pairs: Pairs, device: Device) -> list[PairTile]:
    """A tile for each number of rows, the best first. None, if a plain reduction is clearly faster."""

    def seconds(tile: PairTile) -> float:
        return _tile_seconds(pairs, tile, device)

    threads = min(_WARPS * device.warp_size, device.threads_per_block)
    # Partial results are to stay in the cache, which also limits their memory.
    most_chunks = gpu_time.cached_bytes(device) // (pairs.batch * pairs.rows * pairs.sums * pairs.itemsize)
    sizes = (threads << n for n in reversed(range(pairs.columns.bit_length())))
    chunks = [None, *(size for size in sizes if 1 < ceil_div(pairs.columns, size) <= most_chunks)]
    rows = (each for each in _ROWS if each == 1 or each * pairs.itemsize <= VECTOR_BYTES)
    found = [min((PairTile(threads, each, chunk) for chunk in chunks), key=seconds) for each in rows]
    ranked = sorted(found, key=seconds)
    if is_clearly_faster(_plain_seconds(pairs, device), seconds(ranked[0])):
        return []
    # As long as the blocks fill the device, more rows are preferred.
    filling = [tile for tile in found if _blocks(pairs, tile) >= gpu_time.filling_blocks(device, threads)]
    return list(dict.fromkeys([fastest([*filling, *ranked], seconds), *ranked]))


def repays_sums_of_rows(pairs: Pairs, device: Device) -> bool:
    """For a total of all pairs, whether a result for each row repays the kernel that has to add those up."""
    tiles, as_one = pair_tiles(pairs, device), _plain_seconds(pairs, device)
    by_rows = _tile_seconds(pairs, tiles[0], device) if tiles else as_one
    if pairs.batch < device.multiprocessors:
        # Blocks then share a total, which takes a second launch too, and each pair loads the operands of its row.
        unshared = replace(pairs, column_bytes=2 * pairs.column_bytes)
        as_one = _plain_seconds(unshared, device) + gpu_time.launch_seconds(device, 1)
    return by_rows + gpu_time.pass_seconds(device, 2 * pairs.batch * pairs.rows * pairs.itemsize) < as_one


def _blocks(pairs: Pairs, tile: PairTile) -> int:
    return pairs.batch * ceil_div(pairs.rows, tile.rows) * ceil_div(pairs.columns, tile.chunk or pairs.columns)


def _tile_seconds(pairs: Pairs, tile: PairTile, device: Device) -> float:
    columns = tile.chunk or pairs.columns
    chunks, slices = ceil_div(pairs.columns, columns), ceil_div(columns, tile.threads)
    blocks = _blocks(pairs, tile)
    # Warps with no row do nothing.
    warps = pairs.batch * chunks * ceil_div(pairs.rows, tile.each * device.warp_size)
    loads = pairs.column_bytes / VECTOR_BYTES
    instructions = columns * (tile.each * pairs.instructions + loads)

    demand = Demand(instructions=warps * instructions, requests=warps * columns * loads, blocks=blocks)
    demand.doubles = demand.instructions * (pairs.itemsize > 4)
    demand.cache_bytes = blocks * columns * pairs.column_bytes
    path = instructions * ISSUE_CYCLES + slices * (CACHE_CYCLES + 2 * BARRIER_CYCLES)
    # A row's coordinates, differences and sums.
    registers = gpu_time.PLAIN_REGISTERS + (tile.each * (pairs.column_bytes + 2 * pairs.sums * pairs.itemsize)) // 4
    resident = gpu_time.resident_blocks(device, tile.threads, registers)
    # Blocks that find no room wait for a whole turn of the others.
    demand.path_cycles = path * ceil_div(blocks, device.multiprocessors * resident)
    busy = gpu_time.time_of(demand, device, resident * _WARPS, gpu_time.multiprocessors_at_work(device, blocks))
    partials = chunks * pairs.batch * pairs.rows * pairs.sums * pairs.itemsize
    folding = gpu_time.pass_seconds(device, 2 * partials) if tile.chunk else 0
    return gpu_time.launch_seconds(device, 1) + busy.seconds + folding


def _plain_seconds(pairs: Pairs, device: Device) -> float:
    """A team of threads takes each row. The first cache serves the columns if it is large enough for them."""
    count, loads = pairs.batch * pairs.rows * pairs.columns / device.warp_size, pairs.column_bytes / 4
    demand = Demand(instructions=count * (pairs.instructions + 2 * loads), requests=count * loads)
    demand.doubles, demand.path_cycles = count * pairs.instructions * (pairs.itemsize > 4), 2 * CACHE_CYCLES
    if pairs.columns * pairs.column_bytes > device.shared_bytes:
        demand.cache_bytes = count * device.warp_size * pairs.column_bytes
    return gpu_time.launch_seconds(device, 1) + gpu_time.time_of(demand, device, 1).seconds
