"""On the host: the tiles of a product, from the registers and the caches of a `Host`.

The loops are those of Goto's algorithm, as in BLIS, for results whose rows lie along memory:

    for each block of columns and of rows, in threads
      for each run of terms                  the columns' operand is packed, for half of the second cache
        for each tile of rows                the rows' operand is packed, for a third of the first
          for each tile of columns
            for each term: a tile of sums, which fills the registers
"""

from dataclasses import dataclass
from math import ceil

from polysched.cost.host_time import HERTZ, VECTORS_A_CYCLE, WAKING_SECONDS
from polysched.cost.integers import ceil_div
from polysched.model.host import Host

# A sum that takes more terms in a row loses more bits than NumPy's.
MOST_TERMS = 256
MOST_ROWS, MOST_VECTORS = 12, 4
# Until the result of a multiply-add can be used. What a load costs a loop that is bound by its arithmetic.
_LATENCY, _LOAD_CYCLES = 4, 0.05
# To pack a cache line, and to start and store a vector of a tile.
_PACKING_CYCLES, _STORING_CYCLES = 12, 2
# Where tasks are handed out as cores come free, the last leaves the other cores idle for this share of its time.
_IDLE_SHARE = 0.25
_SHORTEST_STREAM = 512


@dataclass(frozen=True)
class HostProduct:
    """For each of a `batch`, `rows` by `columns` sums of so many `terms`.

    A result has `parts` numbers of `itemsize` bytes. A term takes so many `instructions`, and has so many `operands`
    along each side. Of a triangle, half of the results are needed.
    """

    batch: int
    rows: int
    columns: int
    terms: int
    itemsize: int
    parts: int = 1
    instructions: float = 1
    operands: int = 1
    is_triangle: bool = False


def register_tiles(host: Host, shape: HostProduct, widths: tuple[int, ...] = ()) -> list[tuple[int, int]]:
    """The rows and columns of each tile that fits the registers, the fastest first. `widths` limits the columns."""
    lanes, seconds = host.lanes(shape.itemsize), dict[tuple[int, int], float]()
    for vectors in range(1, MOST_VECTORS + 1):
        columns = vectors * lanes
        for rows in range(2, MOST_ROWS + 1):
            # Its sums, a row of each of the columns' operands, a value of each of the rows', and one to work in.
            # Without that one g++ loads the row again for each use, even where a term is one instruction.
            needed = shape.parts * (rows * vectors + shape.operands * (vectors + 1)) + 1
            is_allowed = columns * shape.itemsize % 32 == 0 and (not widths or columns in widths)
            if is_allowed and (needed <= host.registers or (rows == 2 and not seconds)):
                seconds[rows, columns] = _tiled_cycles(host, shape, rows, columns)
    return sorted(seconds, key=seconds.__getitem__)


def _tiled_cycles(host: Host, shape: HostProduct, rows: int, columns: int) -> float:
    """Those of all the tiles on one core. Tiles at an edge, or on a diagonal, take as long as any."""
    vectors = columns / host.lanes(shape.itemsize)
    loads = shape.parts * shape.operands * (rows + vectors)
    arithmetic = rows * vectors * shape.instructions
    each_term = max(max(arithmetic, loads) / VECTORS_A_CYCLE, _LATENCY) + loads * _LOAD_CYCLES
    down, across = ceil_div(shape.rows, rows), ceil_div(shape.columns, columns)
    tiles = (down * across + down + across) / 2 if shape.is_triangle else down * across
    storing = rows * vectors * shape.parts * _STORING_CYCLES * ceil_div(shape.terms, MOST_TERMS)
    return shape.batch * tiles * (shape.terms * each_term + storing)


def most_terms(host: Host, shape: HostProduct, rows: int) -> int:
    """Those of a run. The order of a sum follows from it, so it does not depend on the cores."""
    fitting = host.first_cache_bytes // 3 // (rows * shape.parts * shape.operands * shape.itemsize)
    return min(max(fitting // 16 * 16, 16), MOST_TERMS)


def blocks(host: Host, shape: HostProduct, tile: tuple[int, int], terms: int) -> tuple[int, int]:
    """The tiles down and across a thread's block. Smaller blocks are shared more evenly, and are packed more often."""
    down, across = ceil_div(shape.rows, tile[0]), ceil_div(shape.columns, tile[1])
    value_bytes = shape.parts * shape.operands * shape.itemsize
    widest = max(host.core_cache_bytes // 2 // (terms * tile[1] * value_bytes), 1)
    arithmetic = _tiled_cycles(host, shape, *tile)

    def seconds(block: tuple[int, int]) -> float:
        high, wide = ceil_div(down, block[0]), ceil_div(across, block[1])
        lines = shape.batch * shape.terms * (shape.rows * wide + shape.columns * high) * value_bytes / 64
        tasks, work = shape.batch * high * wide, arithmetic + lines * _PACKING_CYCLES / (1 + shape.is_triangle)
        if shape.is_triangle:
            longest = min(work * 2 * block[0] * block[1] / (shape.batch * down * across), work)
            return max(work / host.cores + longest / 2, longest) / HERTZ
        longest = work * block[0] * block[1] / (shape.batch * down * across)
        in_turns = max(ceil(tasks / host.cores - 0.01) * longest, work / host.cores + _IDLE_SHARE * longest)
        return (work if tasks == 1 else in_turns) / HERTZ + WAKING_SECONDS * (tasks > 1)

    counts = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
    fewest = ceil_div(across, widest)
    widths = {ceil_div(across, count) for count in (*(fewest * n for n in counts), fewest + 1)}
    heights = {ceil_div(down, count) for count in counts}
    return min(((height, width) for height in sorted(heights) for width in sorted(widths)), key=seconds)


def streamed_tiles(host: Host, shape: HostProduct, tile: tuple[int, int]) -> int:
    """The tiles across a block that has all the rows, and packs no columns. Its sums stay in the second cache."""
    across = ceil_div(shape.columns, tile[1])
    widest = max(host.core_cache_bytes // 4 // (tile[0] * tile[1] * shape.parts * shape.itemsize), 1)
    # A stream shorter than a few cache lines is not fetched ahead, so it is better to leave a core idle.
    narrowest = ceil_div(_SHORTEST_STREAM, tile[1] * shape.parts * shape.itemsize)
    turns = ceil_div(ceil_div(across, widest) * shape.batch, host.cores)
    return max(ceil_div(across, ceil_div(turns * host.cores, shape.batch)), narrowest)
