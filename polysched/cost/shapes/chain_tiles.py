"""The tiles of a kernel in which a product feeds folds and further products, ranked by their time.

A block keeps a tile of rows, and goes through the columns `size` at a time. For each it multiplies slices of the depth
into a table of cells, works on the cells, folds them, and multiplies slices of them into the sums that have a width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product

from polysched.cost import gpu_time
from polysched.cost.choice import FINE_RESOLUTION, fastest, is_clearly_faster
from polysched.cost.gpu_time import Demand
from polysched.cost.integers import ceil_div, ceiling_power, round_up
from polysched.cost.shapes import product_tiles
from polysched.cost.shapes.product_tiles import Needs, Shape
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.device import Device

# The threads of a block, and the rows or the columns of one thread.
_THREADS, _OWN = (32, 64, 128, 256), (1, 2, 4, 8)
# The terms in a slice, the most first.
_SLICES = 32, 16, 8, 4
# The words that a thread may spend on one array of cells or sums, and on the operands that are on their way.
_ARRAY_WORDS, _FETCHED_WORDS = 64, 16
# The registers for addresses and guards, the further ones where those take 64 bits, and the fewest that a thread gets.
_PLAIN_REGISTERS, _SYMBOLIC_REGISTERS, _LEAST_REGISTERS = 56, 32, 128
# The elements that pad a panel's row against bank conflicts.
_GAP = 4
# A chunk has at least so many columns, and a whole number of the longest tiles.
CHUNK_GRAIN = 256
# So few results in a row would leave most of its threads idle in a product. They are folded as totals are.
NARROW = 4
# The compiler has so many of a loop's loads in flight together.
_IN_FLIGHT = 4
# A table of so many times the cache is stored only if that halves the time.
_HUGE = 16


@dataclass(frozen=True)
class ChainShape:
    """The extents of a chain in the example, and its work.

    Each table has one of the `depths`, and each fold with several results in a row one of the `widths`. They are
    computed in `itemsize` bytes, from operands of `operand_itemsize`. The other folds are so many `totals`, which take
    `row_words` together with the row's other values. Beside those of its terms, a cell takes `cell_instructions`,
    and its widest value `cell_words`.
    """

    batch: int
    rows: int
    columns: int
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    itemsize: int
    operand_itemsize: int
    term_instructions: float
    cell_instructions: float
    totals: int
    row_words: int
    is_symbolic: bool = False
    cell_words: int = 1

    @property
    def words(self) -> int:
        return ceil_div(self.itemsize, 4)

    @property
    def operand_bytes(self) -> int:
        """Those that any schedule moves, with the results."""
        return self.batch * (self.rows + self.columns) * sum(self.depths + self.widths) * self.operand_itemsize

    def in_chunks(self, chunks: int) -> "ChainShape":
        """Each chunk of the columns is one more of the batch."""
        if chunks == 1:
            return self
        columns = round_up(ceil_div(self.columns, chunks), CHUNK_GRAIN)
        return replace(self, batch=self.batch * ceil_div(self.columns, columns), columns=columns)


@dataclass(frozen=True)
class ChainTile:
    """`threads` and the cells that each has of its `own`, as rows and columns. A vector has so many `lanes`.

    A slice has `depth` terms of a table, or `terms` columns for a sum with a width. So many `blocks` are resident.
    """

    threads: tuple[int, int]
    own: tuple[int, int]
    lanes: int
    depth: int = 0
    terms: int = 0
    blocks: int = 1
    seconds: float = 0

    @property
    def rows(self) -> int:
        return self.threads[0] * self.own[0]

    @property
    def size(self) -> int:
        return self.threads[1] * self.own[1]

    @property
    def block_threads(self) -> int:
        return self.threads[0] * self.threads[1]

    def share(self, extent: int) -> tuple[int, int]:
        """How many of a row's elements a thread holds, and in runs of how many. Longer runs leave more idle."""
        least = ceil_div(extent, self.threads[1])
        run = min(self.lanes, ceiling_power(least))
        if run > 2 and round_up(least, 2) < round_up(least, run):
            run = 2
        return round_up(least, run), run


@lru_cache(maxsize=256)
def chain_tiles(shape: ChainShape, device: Device) -> Sequence[ChainTile]:
    """Those that fit the device, the fastest first. One with all the columns reads the rows once, and wins a tie."""
    if shape.widths and max(shape.widths) <= NARROW:
        more = sum(shape.widths)
        shape = replace(shape, widths=(), totals=shape.totals + more, row_words=shape.row_words + more * shape.words)
        shape = replace(shape, cell_instructions=shape.cell_instructions + more)
    fitting = filter(None, (_fitted(shape, tile, device) for tile in _layouts(shape, device)))
    timed = (replace(tile, seconds=_seconds(shape, tile, device)) for tile in fitting)
    return tuple(sorted(timed, key=lambda tile: tile.seconds / (FINE_RESOLUTION if tile.size >= shape.columns else 1)))


def best_chunks(shape: ChainShape, seconds: Callable[[ChainShape], float], device: Device) -> tuple[int, float]:
    """Into how many chunks to cut the columns if a shape takes so many `seconds`, and the time with their join."""

    def taken(chunks: int) -> float:
        return seconds(shape.in_chunks(chunks)) + (_join_seconds(shape, chunks, device) if chunks > 1 else 0)

    # Beyond these, even the tiles with the most rows fill the device several times.
    blocks = shape.batch * ceil_div(shape.rows, max(_THREADS))
    most = min(shape.columns // CHUNK_GRAIN, 2 * gpu_time.filling_blocks(device) // blocks)
    counts = [1] if taken(1) < gpu_time.CALL_SECONDS else [1 << n for n in range(max(most, 1).bit_length())]
    chunks = fastest(counts, taken, 1.1)
    return chunks, taken(chunks)


def seconds_apart(shape: ChainShape, on_tensor_cores: bool, device: Device) -> float:
    """With a kernel for each product, and one between them that reads the stored cells once."""
    needs = Needs(shape.words, 1, shape.itemsize)
    timing = partial(product_tiles.best_seconds, needs=needs, device=device)
    if on_tensor_cores:
        timing = partial(_on_tensor_cores, itemsize=shape.operand_itemsize, device=device)

    def of_product(columns: int, depth: int) -> float:
        whole = Shape(shape.batch, shape.rows, columns, depth)
        if shape.rows < product_tiles.LEAST:  # The kernels for reductions move the long operand at the speed of a copy.
            return gpu_time.pass_seconds(device, shape.batch * columns * depth * shape.operand_itemsize)
        chunks = product_tiles.best_chunks(whole, timing, shape.itemsize, device)
        return gpu_time.launch_seconds(device, 1) + product_tiles.chunked_seconds(
            whole, chunks, timing, shape.itemsize, device
        )

    cells = shape.batch * shape.rows * shape.columns
    moved = cells * shape.operand_itemsize * (len(shape.depths) + len(shape.widths))
    computing = cells * shape.cell_instructions / gpu_time.instruction_rate(device)
    between = max(gpu_time.pass_seconds(device, moved), computing)
    tables = sum(of_product(shape.columns, depth) * shape.term_instructions for depth in shape.depths)
    return tables + between + sum(of_product(width, shape.columns) for width in shape.widths)


def is_better_stored(shape: ChainShape, apart: float, together: float, device: Device) -> bool:
    """From the seconds of each way. A table that dwarfs the cache and its operands may not fit in memory next time."""
    table = shape.batch * shape.rows * shape.columns * shape.itemsize
    is_huge = table > max(_HUGE * device.cache_bytes, 4 * shape.operand_bytes)
    return is_clearly_faster(max(apart, gpu_time.CALL_SECONDS) * (2 if is_huge else 1), together)


def _on_tensor_cores(shape: Shape, itemsize: int, device: Device) -> float:
    return min(product_tiles.tensor_seconds(shape, (side, side), itemsize, device) for side in (32, 64, 128))


def _join_seconds(shape: ChainShape, chunks: int, device: Device) -> float:
    """The partial results are stored and loaded. A thread of a width goes through all the chunks by itself."""
    partials = shape.batch * shape.rows * (sum(shape.widths) + shape.totals) * shape.itemsize
    waiting = chunks / _IN_FLIGHT * gpu_time.CACHE_CYCLES / device.hertz if shape.widths else 0
    return gpu_time.pass_seconds(device, 2 * chunks * partials) + waiting


def _layouts(shape: ChainShape, device: Device) -> Iterator[ChainTile]:
    """None has twice the rows or the columns that there are, unless it is a single warp."""
    lanes = VECTOR_BYTES // max(shape.itemsize, 4)
    fewest = min(max(shape.rows, 2), product_tiles.LEAST)  # A few rows share one pass over the columns' operands.
    for threads, own in product(_THREADS, product(_OWN, repeat=2)):
        for across in (1 << n for n in range(3, threads.bit_length())):
            tile = ChainTile((threads // across, across), (own[0], own[1]), lanes)
            is_least = threads == device.warp_size and own[1] == 1
            fits = fewest <= tile.rows < 2 * shape.rows and (tile.size < 2 * shape.columns or is_least)
            if fits and threads <= device.threads_per_block and tile.size <= CHUNK_GRAIN:
                yield tile


def _fitted(shape: ChainShape, tile: ChainTile, device: Device) -> ChainTile | None:
    """With the deepest slices that there is room for."""
    largest = max([tile.own[1], *(tile.share(width)[0] for width in shape.widths)])
    if tile.own[0] * largest * shape.words > _ARRAY_WORDS:
        return None
    # The assembler interleaves the work on cells. In float64, with guards of 64 bits, it spills for more than these.
    if shape.is_symbolic and shape.words > 1 and shape.widths and tile.own[0] * tile.own[1] > max(_OWN):
        return None
    room = _FETCHED_WORDS * tile.block_threads // shape.words
    # An operand may be contiguous along the depth, and then a slice should take whole sectors of it.
    least = min(gpu_time.SECTOR_BYTES // max(shape.operand_itemsize, 2), max(shape.depths))
    depths = [n for n in _SLICES if n * (tile.rows + tile.size) <= room and least <= n < 2 * max(shape.depths)]
    terms = [n for n in _SLICES if n * max(shape.widths, default=0) <= room and n <= tile.size]
    for depth, count in sorted(product(depths, terms), key=lambda pair: 1 / pair[0] + 1 / pair[1]):
        sliced = replace(tile, depth=depth, terms=count)
        shared, registers = _shared_bytes(shape, sliced), _registers(shape, sliced)
        if shared <= device.shared_bytes and registers <= device.registers_per_thread:
            return replace(
                sliced,
                blocks=gpu_time.resident_blocks(device, tile.block_threads, max(registers, _LEAST_REGISTERS), shared),
            )
    return None


def _shared_bytes(shape: ChainShape, tile: ChainTile) -> int:
    """Two slices of each operand, and the cells that each sum with a width reads."""
    elements = len(shape.depths) * 2 * tile.depth * (tile.rows + tile.size + 2 * _GAP)
    for width in shape.widths:
        padded = tile.share(width)[0] * tile.threads[1]
        elements += tile.rows * (tile.size + _GAP) + 2 * tile.terms * (padded + _GAP)
    if tile.threads[1] > 32:  # The warps of a row exchange their totals.
        elements += 2 * shape.totals * tile.rows * tile.threads[1] // 32
    return elements * max(shape.itemsize, 4)


def _registers(shape: ChainShape, tile: ChainTile) -> int:
    """The cells are dead while the sums with a width are multiplied, but those stay throughout."""
    rows, columns = tile.own
    shares = [tile.share(width)[0] for width in shape.widths]
    fetched = ceil_div(tile.depth * (tile.rows + tile.size), tile.block_threads)
    for_tables = len(shape.depths) * rows * columns + 2 * (rows + columns) + fetched
    for_sums = [rows * tile.lanes + 2 * share + ceil_div(tile.terms * share, tile.threads[0]) for share in shares]
    held = rows * sum(shares) + max([for_tables, *for_sums])
    return held * shape.words + rows * shape.row_words + _PLAIN_REGISTERS + _SYMBOLIC_REGISTERS * shape.is_symbolic


@dataclass
class _Turn:
    """What one thread does for one tile of columns."""

    instructions: float = 0
    arithmetic: float = 0
    requests: float = 0
    cycles: float = 0

    def multiply(self, slices: int, terms: float, loads: float, words: float, fetched: float, wait: float) -> None:
        """A pipeline of `slices`, each with its `loads` of so many `words` from panels, and its `fetched` elements."""
        own = terms + loads + gpu_time.MOVE_INSTRUCTIONS * fetched + gpu_time.LOOP_INSTRUCTIONS
        self.instructions += slices * (own + gpu_time.BARRIER_CYCLES)
        self.arithmetic += slices * terms
        self.requests += slices * (max(loads, words / 2) + 2 * fetched)
        # Nothing is done while the first slice arrives.
        self.cycles += wait + (slices - 1) * max(own, wait) + own + slices * gpu_time.BARRIER_CYCLES


def _seconds(shape: ChainShape, tile: ChainTile, device: Device) -> float:
    (rows, columns), turn = tile.own, _Turn()
    row_tiles = ceil_div(shape.rows, tile.rows)
    is_cached = shape.operand_bytes <= gpu_time.cached_bytes(device)
    wait = gpu_time.CACHE_CYCLES if is_cached or row_tiles > product_tiles.LEAST else gpu_time.MEMORY_CYCLES
    for depth in shape.depths:
        loads: float = tile.depth * (ceil_div(rows, tile.lanes) + ceil_div(columns, tile.lanes))
        terms = tile.depth * rows * columns * shape.term_instructions
        fetched = ceil_div(tile.depth * (tile.rows + tile.size), tile.block_threads)
        words = tile.depth * (rows + columns) * shape.words
        turn.multiply(ceil_div(depth, tile.depth), terms, loads, words, fetched, wait)
    for width in shape.widths:
        share, run = tile.share(width)
        loads = tile.terms * (rows / tile.lanes + share / run)
        fetched = ceil_div(tile.terms * share, tile.threads[0])
        words = tile.terms * (rows + share) * shape.words
        turn.multiply(tile.size // tile.terms, tile.terms * rows * share, loads, words, fetched, wait)
        turn.instructions += rows * share
    rounds = shape.totals * (tile.threads[1].bit_length() - 1)
    for_cells, for_rows = rows * columns * shape.cell_instructions, rows * shape.cell_instructions
    turn.instructions += for_cells + for_rows + 3 * rows * rounds
    turn.requests += rows * rounds
    turn.cycles += for_cells + for_rows + rounds * gpu_time.NEAR_CYCLES

    blocks, warps = shape.batch * row_tiles, tile.block_threads / device.warp_size
    tiles = ceil_div(shape.columns, tile.size)
    turns = blocks * warps * tiles
    fetched_in_a_turn = sum(shape.depths) * (tile.rows + tile.size) + sum(shape.widths) * tile.size
    demand = Demand(
        instructions=turns * turn.instructions,
        doubles=turns * (turn.arithmetic + for_cells) * (shape.itemsize > 4),
        requests=turns * turn.requests,
        cache_bytes=blocks * tiles * fetched_in_a_turn * shape.operand_itemsize,
        memory_bytes=0 if is_cached else shape.operand_bytes,
        warp_cycles=turns * turn.cycles,
        # Blocks that find no room wait for a whole turn of the others.
        path_cycles=tiles * turn.cycles * ceil_div(blocks, device.multiprocessors * tile.blocks),
        blocks=blocks,
    )
    at_work = gpu_time.multiprocessors_at_work(device, blocks)
    return gpu_time.launch_seconds(device, 1) + gpu_time.time_of(demand, device, tile.blocks * warps, at_work).seconds
