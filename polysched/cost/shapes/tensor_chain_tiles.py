"""The tiles of a chain whose products are on the tensor cores, ranked by their time.

A warp keeps 16 or 32 rows. For each tile of columns it multiplies, works on its cells, and multiplies again. It does
not overlap those itself, so the tensor cores are busy only as far as other warps of its scheduler fill the gaps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from polysched.cost import gpu_time
from polysched.cost.gpu_time import Demand
from polysched.cost.integers import ceil_div, round_up
from polysched.cost.shapes.chain_tiles import ChainShape
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.device import Device
from polysched.model.instructions import (
    COLUMNS,
    MOST_LINES,
    PANEL,
    ROWS,
    UNUSABLE_SHARED_BYTES,
    WARPS_IN_A_GROUP,
    group_registers,
)

# The columns of a tile, the warps of a block, and the stages of a ring, each with the most likely first.
_SIZES, _WARPS, _STAGES = (128, 256, 64, 32, 16), (8, 4, 2, 1), (2, 3, 4)
# The registers for addresses and counters, and those that `mma.sync` adds for fragments and for its copies.
_PLAIN_REGISTERS, _FRAGMENT_REGISTERS = 24, 40
# The bytes of the terms that one instruction takes, and of a slice of a summation that is too long to be one.
_STEP_BYTES, _SLICE_BYTES = 32, 128
# Each issues the instructions of its own warps, and has a quarter of the tensor cores.
_SCHEDULERS = 4


@dataclass(frozen=True)
class TensorTile:
    """A block's `warps` take so many `rows` through the columns, `size` at a time. So many `blocks` are resident.

    `depth` is that of a slice if a table has too many terms for one, and else None.
    """

    instruction: str
    rows: int
    size: int
    warps: int
    stages: int
    depth: int | None
    blocks: int = 1
    seconds: float = 0

    @property
    def fragments(self) -> int:
        """Those of 16 rows in a warp."""
        return self.rows // (ROWS * self.warps)


@lru_cache(maxsize=256)
def tensor_chain_tiles(shape: ChainShape, instruction: str, pieces: int, device: Device) -> Sequence[TensorTile]:
    """Those that fit the device, the fastest first. A weight goes to its product in so many `pieces`."""
    if max(shape.widths, default=0) > MOST_LINES:
        return ()
    fitting = filter(None, (_fitted(shape, tile, device) for tile in _layouts(shape, instruction)))
    timed = (replace(tile, seconds=_seconds(shape, tile, pieces, device)) for tile in fitting)
    return tuple(sorted(timed, key=lambda tile: tile.seconds))


def _layouts(shape: ChainShape, instruction: str) -> Iterator[TensorTile]:
    """None has twice the rows or the columns that there are, unless the instruction has no less."""
    in_groups = instruction == "wgmma"
    least_warps, least_size = (WARPS_IN_A_GROUP, PANEL) if in_groups else (1, ROWS)
    depth = None if max(shape.depths) <= MOST_LINES else _SLICE_BYTES // shape.operand_itemsize
    for size, warps, fragments, stages in product(_SIZES, _WARPS, (1,) if in_groups else (1, 2), _STAGES):
        rows = ROWS * warps * fragments
        has_rows = warps >= least_warps and (rows < 2 * shape.rows or rows == ROWS * least_warps)
        if has_rows and size >= least_size and (size < 2 * shape.columns or size == least_size):
            yield TensorTile(instruction, rows, size, warps, stages, depth)


def _padded(shape: ChainShape, tile: TensorTile) -> tuple[list[int], list[int]]:
    """The depths and the widths as they lie in shared memory."""
    grains = (PANEL, PANEL) if tile.instruction == "wgmma" else (_STEP_BYTES // shape.operand_itemsize, COLUMNS)
    return [round_up(x, tile.depth or grains[0]) for x in shape.depths], [round_up(x, grains[1]) for x in shape.widths]


def _fitted(shape: ChainShape, tile: TensorTile, device: Device) -> TensorTile | None:
    depths, widths = _padded(shape, tile)
    if tile.depth:
        elements = len(depths) * tile.stages * tile.depth * (tile.rows + tile.size)
    else:
        elements = sum(depths) * (tile.rows + tile.stages * tile.size)
    shared = (elements + sum(widths) * tile.stages * tile.size) * shape.operand_itemsize
    # The weights replace the cells as they are rounded, but no compiler finds a place for each at once.
    cells = tile.size // 2 * (len(depths) + shape.cell_words - 1) + tile.size // 4 * len(widths)
    registers = tile.fragments * (cells + sum(widths) // 2 + 2 * shape.row_words) + _PLAIN_REGISTERS
    threads, most = tile.warps * device.warp_size, device.registers_per_thread
    if tile.instruction == "wgmma":
        threads, most = threads + device.warp_size, group_registers(tile.warps // WARPS_IN_A_GROUP)[1]
    else:
        registers += _FRAGMENT_REGISTERS
    if registers > most or shared + UNUSABLE_SHARED_BYTES >= device.resident_shared_bytes:
        return None
    if tile.instruction == "wgmma" and tile.warps > WARPS_IN_A_GROUP:  # Its groups share out all registers.
        return tile
    # The compiler is free to take more registers than are needed, up to what one block may have.
    blocks = gpu_time.resident_blocks(device, threads, most, shared + UNUSABLE_SHARED_BYTES)
    return replace(tile, blocks=max(blocks, 1))


def _seconds(shape: ChainShape, tile: TensorTile, pieces: int, device: Device) -> float:
    depths, widths = _padded(shape, tile)
    across, itemsize = sum(depths) + sum(widths), shape.operand_itemsize
    fetched = (across * tile.size + sum(depths) * tile.rows * bool(tile.depth)) * itemsize
    # All for one warp and one tile.
    rows = ROWS * tile.fragments
    products = rows * tile.size * (sum(depths) + pieces * sum(widths)) * itemsize / 2
    for_rows = 2 * tile.fragments * (shape.cell_instructions + 6 * shape.totals)
    instructions = rows * (tile.size * shape.cell_instructions + sum(widths)) / device.warp_size + for_rows
    requests = (across * tile.size + sum(depths) * rows) * itemsize / gpu_time.LINE_BYTES
    waits = (len(depths) + len(widths) + 2 * shape.totals) * gpu_time.NEAR_CYCLES
    if tile.instruction == "wgmma":  # A group reads the right factors once for its four warps.
        requests -= across * tile.size * itemsize / gpu_time.LINE_BYTES * (1 - 1 / WARPS_IN_A_GROUP)
    else:
        copies = fetched / (VECTOR_BYTES * device.warp_size * tile.warps)
        instructions += products / (ROWS * COLUMNS * ROWS) + requests / 4 + gpu_time.MOVE_INSTRUCTIONS * copies
        requests += 4 * copies
        # A summation in slices starts its ring anew in each tile.
        waits += gpu_time.BARRIER_CYCLES + bool(tile.depth) * gpu_time.CACHE_CYCLES
    cycles = products * _SCHEDULERS / device.tensor_products + instructions + waits

    row_tiles, tiles = ceil_div(shape.rows, tile.rows), ceil_div(shape.columns, tile.size)
    is_cached = shape.operand_bytes <= gpu_time.cached_bytes(device)
    latency = gpu_time.CACHE_CYCLES if is_cached or row_tiles > 1 else 2 * gpu_time.MEMORY_CYCLES
    slices = sum(depths) // tile.depth if tile.depth else 1
    path = tiles * max(cycles, slices * latency / (tile.stages - 1)) + 2 * gpu_time.MEMORY_CYCLES
    blocks = shape.batch * row_tiles
    turns = blocks * tile.warps * tiles
    demand = Demand(
        instructions=turns * instructions,
        tensor_products=turns * products,
        requests=turns * requests,
        cache_bytes=blocks * tiles * fetched,
        memory_bytes=0 if is_cached else shape.operand_bytes,
        warp_cycles=blocks * tile.warps * path,
        # Blocks that find no room wait for a whole turn of the others.
        path_cycles=path * ceil_div(blocks, device.multiprocessors * tile.blocks),
        blocks=blocks,
    )
    at_work = gpu_time.multiprocessors_at_work(device, blocks)
    time = gpu_time.time_of(demand, device, tile.blocks * tile.warps, at_work)
    return gpu_time.launch_seconds(device, 1) + time.seconds
