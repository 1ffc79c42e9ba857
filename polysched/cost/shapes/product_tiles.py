"""The shapes that a contraction's tiles can have, and the chunks that its depth may be cut into, ranked by their time.

There are too many to lower each, so what a shape asks of the device is worked out from its extents.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from math import prod

from polysched.cost import gpu_time
from polysched.cost.choice import fastest, is_clearly_faster
from polysched.cost.gpu_time import Demand
from polysched.cost.integers import ceil_div, round_up
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.device import Device

Pair = tuple[int, int]

# With fewer rows, columns or terms than this, most of the smallest tile is padding, which `repays_padding` weighs.
LEAST = 8
# A warp of this shape reads at most 128 bytes of a panel with one vector a thread, which takes a single pass.
LANES = 4, 8
# For each extent of a block's tile, the extents that a thread's may have.
_THREAD = {128: (8,), 64: (8, 4), 32: (4, 2), 16: (4, 2)}
# The words that a thread may spend on results, and on the operands that are on their way.
_RESULT_WORDS, _FETCHED_WORDS = 64, 32
# The registers that a thread needs for plain addresses, and the most words that pad two panels' rows.
_PLAIN_REGISTERS, _GAPS = 16, 16
# The further ones for matrices that are many or ragged, and for an operand that is no matrix. Each holds an address or
# a guard, which takes an instruction in each slice.
_ADDRESS_REGISTERS, _GATHER_REGISTERS = 8, 32
# The block of a kernel with no tiles.
_PLAIN_THREADS = 256
# No thread is held to fewer registers than these.
_LEAN_REGISTERS = 64
# A chunk of the depth holds whole slices of any tile. The search ends at chunks of four such grains.
CHUNK_GRAIN = 32
_LEAST_CHUNK = 4 * CHUNK_GRAIN
# The accuracy of the times of one product in different chunks, whose errors are partly the same.
_CHUNK_RESOLUTION = 1.2


@dataclass(frozen=True)
class Shape:
    """The extents of a contraction in the example. `depth` is that of its longest sum."""

    batch: int
    rows: int
    columns: int
    depth: int

    def blocks(self, tile: Pair) -> int:
        return self.batch * ceil_div(self.rows, tile[0]) * ceil_div(self.columns, tile[1])


@dataclass(frozen=True)
class Tile:
    """Rows and columns of a block and of a thread. `depths` are the slices that fit, best first.

    `blocks` of them fit a multiprocessor's registers without spills.
    """

    block: Pair
    thread: Pair
    width: int
    depths: tuple[int, ...]
    blocks: int

    @property
    def threads(self) -> int:
        return prod(self.block) // prod(self.thread)

    @property
    def factors(self) -> dict[str, list[int]]:
        """For `map_warps`."""
        return {
            "block": list(self.block),
            "warp": [extent * lanes for extent, lanes in zip(self.thread, LANES, strict=True)],
            "lane": list(LANES),
            "step": [min(extent, self.width) for extent in self.thread],
        }


@dataclass(frozen=True)
class Needs:
    """A result takes `words`. A side has at most so many `operands`, of up to `itemsize` bytes like the results.

    A thread `gathers` an operand that is no plain matrix. Others are `ragged` if their rows may not start on a vector.
    An `update` adds its terms to results that it has to load.
    """

    words: int
    operands: int
    itemsize: int
    gathers: bool = False
    ragged: bool = False
    update: bool = False

    @property
    def extra(self) -> int:
        """The registers for addresses and guards that are not plain."""
        if self.gathers:
            return _GATHER_REGISTERS
        return _ADDRESS_REGISTERS if self.ragged or self.words > 1 or self.operands > 1 else 0

    @property
    def operand_words(self) -> int:
        """Those that a term takes from one side."""
        return self.operands * ceil_div(self.itemsize, 4)


@lru_cache(maxsize=1024)
def tiles(shape: Shape, needs: Needs, device: Device) -> Sequence[Tile]:
    """Those that fit the device, the fastest first."""

    def seconds(tile: Tile) -> float:
        return register_seconds(shape, tile, needs, device)

    found = []
    for block in product(_THREAD, repeat=2):
        for thread in product(_THREAD[block[0]], _THREAD[block[1]]):
            fitting = filter(None, (_fitted((block[0], block[1]), thread, depth, needs, device) for depth in (16, 8)))
            if ranked := sorted(fitting, key=seconds):
                found.append(replace(ranked[0], depths=tuple(tile.depths[0] for tile in ranked)))
    return tuple(sorted(found, key=seconds))


def best_seconds(shape: Shape, needs: Needs, device: Device) -> float:
    return register_seconds(shape, tiles(shape, needs, device)[0], needs, device)


@lru_cache(maxsize=1024)
def repays_padding(shape: Shape, needs: Needs, may_split: bool, device: Device) -> bool:
    """For a shape with fewer than `LEAST` rows, columns or terms, whether tiles keep up with plain loads."""
    timing = partial(best_seconds, needs=needs, device=device)
    chunks = best_chunks(shape, timing, 4 * needs.words, device) if may_split else 1
    tiled = chunked_seconds(shape, chunks, timing, 4 * needs.words, device)
    untiled = _untiled_seconds(shape, needs, device)
    if max(shape.rows, shape.columns) < LEAST:  # Such matrices are better off sharing a block, so tiles lose a tie.
        return is_clearly_faster(tiled, untiled)
    return not is_clearly_faster(untiled, tiled)


def _untiled_seconds(shape: Shape, needs: Needs, device: Device) -> float:
    """Each term loads its operands, and each result has a thread, or a team of them if the device has room."""
    results = shape.batch * shape.rows * shape.columns
    turns, loads = results * shape.depth / device.warp_size, 2 * needs.operands
    # The first cache holds a short depth of both operands. Otherwise they come in again for each result.
    demand = _traffic(shape, (shape.rows, shape.columns), 4 * needs.operand_words, 4 * needs.words, device)
    if shape.depth >= LEAST:
        demand.cache_bytes = results * shape.depth * 2 * 4 * needs.operand_words
    demand.instructions = turns * (1 + 2 * loads) + results / device.warp_size * gpu_time.OPENING_INSTRUCTIONS
    demand.requests, demand.blocks = turns * loads, results / _PLAIN_THREADS
    demand.path_cycles = 2 * gpu_time.MEMORY_CYCLES
    return gpu_time.time_of(demand, device, 1).seconds


def register_seconds(shape: Shape, tile: Tile, needs: Needs, device: Device) -> float:
    """With the results in registers, and the next slice of the operands on its way while one is used."""
    depth, words = tile.depths[0], needs.operand_words
    blocks, warps, slices = shape.blocks(tile.block), tile.threads / device.warp_size, ceil_div(shape.depth, depth)
    # All for one thread and one slice.
    terms = depth * prod(tile.thread) * needs.words / ceil_div(needs.itemsize, 4)
    loads = depth * needs.operands * sum(ceil_div(extent, tile.width) for extent in tile.thread)
    fetched = sum(tile.block) * depth * words / tile.threads
    moves = loads + fetched + prod(tile.thread) / slices
    # All warps of a block wait at the barrier together, so its cycles are lost to instructions.
    turning = gpu_time.LOOP_INSTRUCTIONS + gpu_time.BARRIER_CYCLES + needs.extra
    instructions = terms + gpu_time.MOVE_INSTRUCTIONS * moves + turning
    cycles = instructions + gpu_time.BARRIER_CYCLES + gpu_time.MEMORY_CYCLES

    turns = blocks * warps * slices
    demand = _traffic(shape, tile.block, 4 * words, 4 * needs.words, device)
    demand.instructions, demand.doubles = turns * instructions, turns * terms * (needs.itemsize > 4)
    demand.requests = turns * (depth * words * sum(tile.thread) / 2 + fetched)
    demand.path_cycles = slices * cycles + gpu_time.MEMORY_CYCLES
    demand.warp_cycles = blocks * warps * demand.path_cycles
    resident = gpu_time.resident_blocks(device, tile.threads, _registers(tile.block, tile.thread, depth, needs))
    resident, at_work = max(resident, tile.blocks), gpu_time.multiprocessors_at_work(device, blocks)
    # Blocks that find no room wait for a whole turn of the others.
    demand.path_cycles *= ceil_div(blocks, device.multiprocessors * resident)
    # No term can be added before its result has arrived, so in an update each turn of resident blocks starts idle.
    awaited = prod(tile.thread) if needs.update else 0
    idle_cycles = max(blocks / (at_work * resident), 1) * awaited * gpu_time.CACHE_CYCLES
    return gpu_time.time_of(demand, device, resident * warps, at_work).seconds + idle_cycles / device.hertz


def tensor_seconds(shape: Shape, tile: Pair, itemsize: int, device: Device) -> float:
    """On the tensor cores, which leave the time to the loads of the factors unless the tile is large."""
    blocks = shape.blocks(tile)
    demand = _traffic(shape, tile, itemsize, itemsize, device)
    demand.tensor_products = blocks * prod(tile) * shape.depth * itemsize / 2
    # Two slices of 64 bytes are in flight at a time.
    demand.path_cycles = (shape.depth * itemsize / 128 + 2) * gpu_time.MEMORY_CYCLES
    return gpu_time.time_of(demand, device, 1, gpu_time.multiprocessors_at_work(device, blocks)).seconds


def row_group(shape: Shape, tile: Pair, itemsize: int, device: Device) -> int:
    """So many tiles of rows are best taken down each column of tiles before the next column starts.

    The blocks that run at one time share their factors through the cache. If the right factor does not stay there,
    a nearly square patch of tiles fetches the least from memory. Only whole groups count.
    """
    if shape.columns * shape.depth * itemsize <= gpu_time.cached_bytes(device):
        return 1
    down, across = ceil_div(shape.rows, tile[0]), ceil_div(shape.columns, tile[1])

    def fetched(group: int) -> float:
        columns = min(device.multiprocessors / group, across)
        return device.multiprocessors / columns * tile[0] + columns * tile[1]

    return min((n for n in range(1, min(down, device.multiprocessors) + 1) if down % n == 0), key=fetched)


def best_chunks(shape: Shape, seconds: Callable[[Shape], float], result_bytes: int, device: Device) -> int:
    """Into how many chunks to cut the depth, if a shape takes so many `seconds`. The chunks join the batch.

    Their partial results of `result_bytes` each are loaded again by another kernel.
    """

    def taken(chunks: int) -> float:
        return chunked_seconds(shape, chunks, seconds, result_bytes, device)

    # No call takes less time than the host needs for it.
    if taken(1) < gpu_time.CALL_SECONDS:
        return 1
    # This limits the memory of the partial results.
    most = 2 * device.cache_bytes // (shape.batch * shape.rows * shape.columns * result_bytes)
    counts = _counts(min(shape.depth // _LEAST_CHUNK, most))
    # More chunks than fill the device with the largest tile have to gain clearly.
    filling = gpu_time.filling_blocks(device) // shape.blocks((max(_THREAD), max(_THREAD)))
    few = [count for count in counts if count <= filling]
    return fastest([1, min(few, key=taken, default=1), min(counts, key=taken, default=1)], taken, _CHUNK_RESOLUTION)


def chunked_seconds(
    shape: Shape, chunks: int, seconds: Callable[[Shape], float], result_bytes: int, device: Device
) -> float:
    if chunks == 1:
        return seconds(shape)
    cut = replace(shape, batch=shape.batch * chunks, depth=round_up(ceil_div(shape.depth, chunks), CHUNK_GRAIN))
    results = shape.batch * shape.rows * shape.columns * result_bytes
    return seconds(cut) + gpu_time.pass_seconds(device, (chunks + 1) * results)


def _counts(most: int) -> list[int]:
    """From 2 on, each about a quarter more than the one before."""
    return list(dict.fromkeys(count for n in range(3, 48) if (count := round(2 ** (n / 3))) <= most))


def _traffic(shape: Shape, tile: Pair, operand_bytes: int, result_bytes: int, device: Device) -> Demand:
    """Each block fetches its rows and its columns from the cache. Memory gives each element once."""
    results = shape.batch * shape.rows * shape.columns * result_bytes
    fetched = shape.rows * ceil_div(shape.columns, tile[1]) + shape.columns * ceil_div(shape.rows, tile[0])
    once = shape.batch * (shape.rows + shape.columns) * shape.depth * operand_bytes + results
    return Demand(
        cache_bytes=shape.batch * fetched * shape.depth * operand_bytes + results,
        memory_bytes=once if once > gpu_time.cached_bytes(device) else 0,
        blocks=shape.blocks(tile),
    )


def _fetched(block: Pair, thread: tuple[int, ...], depth: int, needs: Needs) -> int:
    """The words of a slice that each thread has on their way."""
    return ceil_div(sum(block) * depth * needs.operand_words, prod(block) // prod(thread))


def _registers(block: Pair, thread: tuple[int, ...], depth: int, needs: Needs) -> int:
    held = prod(thread) * needs.words + 2 * sum(thread) * needs.operand_words
    return held + _fetched(block, thread, depth, needs) + _PLAIN_REGISTERS + needs.extra


def _fitted(block: Pair, thread: tuple[int, ...], depth: int, needs: Needs, device: Device) -> Tile | None:
    threads, results = prod(block) // prod(thread), prod(thread) * needs.words
    whole_warps = not any(extent % (own * lanes) for extent, own, lanes in zip(block, thread, LANES, strict=True))
    if not whole_warps or threads > device.threads_per_block or results > _RESULT_WORDS:
        return None
    panels = 2 * depth * (sum(block) + _GAPS) * needs.operand_words * 4
    if panels > device.shared_bytes or _fetched(block, thread, depth, needs) > _FETCHED_WORDS:
        return None
    # Single words have a guard each. Beside a full tile of results, many of them cost more than a deep slice saves.
    if needs.ragged and depth > 8 and results == _RESULT_WORDS:
        return None
    # An update waits for its results, so there a small tile gains more from further blocks than from spare registers.
    needed = _registers(block, thread, depth, needs)
    registers = _LEAN_REGISTERS if needs.update and needed <= _LEAN_REGISTERS else max(needed, 2 * _LEAN_REGISTERS)
    blocks = min(gpu_time.resident_blocks(device, threads, registers), 4)
    width = VECTOR_BYTES // max(needs.itemsize, 4)
    return Tile(block, (thread[0], thread[1]), width, (depth,), blocks)
