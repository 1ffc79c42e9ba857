"""How rows and columns are shared out among blocks, threads and lanes.

Each choice starts from the shape that measures best on large arrays, and the estimate overrides that where another is
clearly faster: where the rows are too few for the device, or the kernel so brief that a second launch would tell.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import ceil

from polysched.cost.choice import FINE_RESOLUTION, fastest, is_clearly_faster
from polysched.cost.gpu_time import LINE_BYTES, SECTOR_BYTES, filling_blocks, launch_seconds, usual_threads
from polysched.cost.integers import ceil_div, ceiling_power, floor_power
from polysched.cost.shapes.row_tiles import Geometry, RowWork
from polysched.model.device import Device

# The elements of a thread in a pass: as a rule, and where that lets it hold a row or spares a barrier.
ELEMENTS, MOST_ELEMENTS = 16, 32
# With more operands than this, as the join of a chain's chunks has, fewer elements of each fit the registers.
MOST_STREAMS = 4
# Each virtual thread of a scan has its own prefix, in registers and shuffles.
MOST_SCANNED = 4
# A thread adds its terms one by one, so past so many passes a sum is cut into chunks for the sake of accuracy.
MOST_PASSES = 32
# The rows that a team may take in turn, if it sums across them.
TURNS = 32, 16, 8, 4, 2


def geometry(work: RowWork, device: Device) -> Geometry:
    usual = _usual(work, device)
    return fastest([usual, *variations(usual, 1), *variations(usual, 0)], best_seconds)


def _usual(work: RowWork, device: Device) -> Geometry:
    """The row stays on chip if there is a need and a way. Otherwise the threads stream through it."""
    shape = _along_columns if work.fast == "columns" else _along_rows
    most = min(device.threads_per_block, device.block_limits[0], device.block_limits[1])
    if work.words and (held := shape(work, device, most)).holds:
        return held
    # The fewer rows are under way at once, the more of them the cache still has for the next phase.
    threads = most if work.words and work.fast == "columns" else min(usual_threads(device), most)
    return replace(shape(replace(work, words=0), device, threads), work=work)


def chain_tiles(work: RowWork, device: Device) -> list[Geometry]:
    """For a chain in one pass, the shapes whose tile fits the registers. The first is the one to take."""
    usual = _usual(replace(work, bounded=False), device)
    if work.fast == "columns":  # A tile is then like a row that is held, and only a later phase needs the cache.
        usual = usual if work.phases > 1 else _usual(replace(work, words=0), device)
        shapes = [replace(usual, work=work)]
    else:  # A thread with rows of its own combines nothing.
        shapes, across = [], usual_threads(device)
        blocks = device.multiprocessors if work.phases > 1 else 1  # With a later phase, no chunks make more of them.
        for width in dict.fromkeys((work.width, 1)):
            if blocks * across * width <= work.rows:
                shapes.append(Geometry(work, (width, 1), (across, 1), (1, MOST_ELEMENTS // width or 1), device))
        shapes.append(replace(usual, work=work))
    shapes += [other for shape in shapes for axis in (1, 0) for other in variations(shape, axis)]
    fitting = [shape for shape in dict.fromkeys(shapes) if shape.room >= work.words and shape.passes > 1]
    return [fastest(fitting, best_seconds), *fitting] if fitting else []


def variations(shape: Geometry, axis: int) -> Iterator[Geometry]:
    """Shapes with twice or half the threads or virtual threads along `axis`. What was held still is."""
    work, device = shape.work, shape.device
    if work.scans and axis == 1 and work.fast == "rows":
        return
    for threads, virtual in (2, 0.5), (0.5, 2), (2, 1), (0.5, 1), (1, 2), (1, 0.5):
        other = replace(
            shape, thread=_scaled(shape.thread, axis, threads), virtual=_scaled(shape.virtual, axis, virtual)
        )
        fits = other.threads % device.warp_size == 0 and other.threads <= device.threads_per_block
        lean = other.elements <= 2 * MOST_ELEMENTS
        filled = other.block[axis] <= max(shape.block[axis], (work.rows, work.columns)[axis])
        if fits and lean and filled and (other.holds or not (shape.holds and work.words)):
            yield other


def _scaled(pair: tuple[int, int], axis: int, factor: float) -> tuple[int, int]:
    scaled = ceil(pair[axis] * factor)
    return (pair[0], scaled) if axis else (scaled, pair[1])


def best_seconds(shape: Geometry) -> float:
    """The time of the rows, in chunks if those gain."""
    return _seconds_in_chunks(shape, chunk(shape))


def chunk(shape: Geometry) -> int | None:
    """The columns for each block, if the rows alone make too few blocks or are too long for a thread's accumulator."""
    work, wanted = shape.work, filling_blocks(shape.device)
    if shape.passes <= 1 or work.phases > 1:  # Blocks cannot wait for one another between phases.
        return None
    longest = MOST_PASSES if work.fast == "columns" and not work.scans else shape.passes
    if shape.blocks >= wanted and shape.passes <= longest:
        return None

    def seconds(columns: int | None) -> float:
        return _seconds_in_chunks(shape, columns)

    # With several turns of blocks, those that end last leave the device idle for least.
    shortest = floor_power(min(shape.passes * shape.blocks // (4 * wanted), longest))
    passes = (shortest << n for n in range(shape.passes.bit_length()))
    lengths = [n * shape.block[1] for n in passes if n < shape.passes and n <= longest and n * shape.block[1] > 1]
    if not lengths:
        return None
    length = fastest(lengths, seconds, FINE_RESOLUTION)
    return length if shape.passes > longest or _is_worth_launches(shape, seconds(length)) else None


def is_better_apart(shape: Geometry) -> bool:
    """Whether rows that are too few for the device gain from a kernel for each phase, which may then take chunks."""
    work = shape.work
    if shape.holds or shape.blocks >= shape.device.multiprocessors:
        return False
    alone = geometry(replace(work, phases=1, words=0), shape.device)
    return chunk(alone) is not None and _is_worth_launches(shape, work.phases * best_seconds(alone))


def _is_worth_launches(starved: Geometry, seconds: float) -> bool:
    """Whether further kernels, with which the work takes so many `seconds`, are better than one with too few blocks.

    That one loses more than the model knows of, so it wins a tie only if it is brief enough for a launch to tell.
    """
    if is_clearly_faster(starved.seconds, starved.seconds + launch_seconds(starved.device, 1)):
        return is_clearly_faster(seconds, starved.seconds)
    return not is_clearly_faster(starved.seconds, seconds)


def _seconds_in_chunks(shape: Geometry, columns: int | None) -> float:
    """Another kernel folds the partial results. A scan then reads its terms again."""
    if columns is None:
        return shape.seconds
    work, chunks = shape.work, ceil_div(shape.work.columns, columns)
    grid = replace(shape, work=replace(work, columns=columns)).grid
    kernels, terms, partials = 1 + work.scans, work.rows * work.columns, work.rows * chunks * max(work.totals, 1)
    nbytes = work.itemsize * (terms * (work.streams + kernels - 1) / kernels + partials)
    each = replace(grid, blocks=grid.blocks * chunks, nbytes=nbytes)
    return kernels * each.seconds(shape.device) + _folding_seconds(work, work.rows, chunks, shape.device)


def are_few_for_a_scan(rows: int, itemsize: int) -> bool:
    """A scan across a few rows has few threads. That is the lesser loss only once they fill most of a sector."""
    return 2 * rows * itemsize <= SECTOR_BYTES


def turns(shape: Geometry) -> int:
    """The rows of a team that sums across them. Its partial row is stored, and loaded again."""
    work, device = shape.work, shape.device

    def seconds(rows: int) -> float:
        teams, grid = ceil_div(work.rows, rows), shape.grid
        partial_bytes = teams * work.columns * work.itemsize
        grid = replace(grid, blocks=ceil_div(teams, shape.block[0]), nbytes=grid.nbytes + partial_bytes)
        grid = replace(grid, trips=grid.trips * min(rows, work.rows), exchanges=grid.exchanges * min(rows, work.rows))
        return grid.seconds(device) + _folding_seconds(work, work.columns, teams, device)

    filling = work.rows // (shape.block[0] * filling_blocks(device)) + 1
    longer = [filling >> n for n in range(filling.bit_length()) if filling >> n > max(TURNS)]
    return fastest([*longer, *TURNS], seconds)


@lru_cache(maxsize=1024)
def _folding_seconds(work: RowWork, results: int, partials: int, device: Device) -> float:
    """For so many `partials` of each result. The results lie side by side."""
    is_narrow = results == 1 or (work.scans and are_few_for_a_scan(results, work.itemsize))
    fold = RowWork(results, partials, "columns" if is_narrow else "rows", 1, work.itemsize, scans=work.scans)
    if work.totals:  # The references come first, and then the repaired sums.
        fold = replace(fold, streams=work.totals, instructions=work.totals + work.repairs, words=1, phases=2)
    return best_seconds(_usual(fold, device))


def _along_columns(work: RowWork, device: Device, most: int) -> Geometry:
    """A team covers at least a cache line. Up to a warp it needs no barrier, so that is worth longer shares."""
    vectors = max(ceil_div(work.columns, work.width), 1)
    line = min(ceiling_power(vectors), LINE_BYTES // (work.width * work.itemsize), device.warp_size)
    team = max(ceiling_power(ceil_div(work.columns, ELEMENTS)), line)
    if team == 2 * device.warp_size and work.words <= 2:
        team = device.warp_size
    team = min(team, floor_power(most))
    longest = MOST_ELEMENTS if work.words or team <= device.warp_size else ELEMENTS
    virtual = min(ceil_div(vectors, team), max(longest // work.width, 1))
    virtual = min(virtual, MOST_SCANNED) if work.scans and not work.words else virtual
    teams = max(min(usual_threads(device), most) // team, 1) if team <= device.warp_size else 1
    while teams > 1 and teams * team > device.warp_size and work.rows < teams * device.multiprocessors:
        teams //= 2
    rows = min(max(ELEMENTS // 2 // (virtual * work.width), 1), 4)
    while rows > 1 and work.rows < rows * teams * filling_blocks(device):
        rows //= 2
    return Geometry(work, (1, work.width), (teams, team), (floor_power(rows), virtual), device)


def _along_rows(work: RowWork, device: Device, most: int) -> Geometry:
    """Neighbouring threads take neighbouring rows: a warp's worth, or a cache line to fit or make more blocks."""
    vectors = ceiling_power(ceil_div(work.rows, work.width))
    across = min(vectors, device.warp_size, floor_power(most))
    wide, narrow = (_across_rows(work, device, most, n) for n in (across, min(across, _lanes_of_a_line(work))))
    if work.words and work.columns > _each(work) * usual_threads(device) // across:
        return narrow
    return narrow if vectors < across * device.multiprocessors and chunk(narrow) is None else wide


def _lanes_of_a_line(work: RowWork) -> int:
    return max(LINE_BYTES // (work.width * work.itemsize), 1)


def _each(work: RowWork) -> int:
    """The vectors of a thread in a pass."""
    most = MOST_ELEMENTS if work.words or (work.slides and work.width > 1) else ELEMENTS
    if work.phases > 1 and work.streams > MOST_STREAMS:
        most = floor_power(max(ELEMENTS * MOST_STREAMS // work.streams, 1))
    return max(most // work.width, 1)


def _across_rows(work: RowWork, device: Device, most: int, across: int) -> Geometry:
    """The shape with so many threads `across` the rows, or more where its teams leave room in a block."""
    vectors, each, line = ceiling_power(ceil_div(work.rows, work.width)), _each(work), _lanes_of_a_line(work)
    if work.run and work.run < line * work.width and work.run % work.width == 0 and work.columns >= device.warp_size:
        across = vectors = work.run // work.width
    wanted = ceiling_power(ceil_div(work.columns, each))
    # Where the rows alone fill the device, a team would only add the work of combining its results.
    fills = work.rows // work.width >= filling_blocks(device) * usual_threads(device) and not work.words
    team = (
        1
        if work.scans or (fills and wanted <= MOST_PASSES)
        else min(wanted, floor_power(most // ceiling_power(across)))
    )
    while across * team < min(usual_threads(device), floor_power(most)) and vectors > across * device.multiprocessors:
        across *= 2
    virtual = 1 if work.scans else min(max(ceil_div(work.columns, team), 1), each)
    if work.slides and not work.scans:  # Neighbours are loaded once if one thread has them.
        return Geometry(work, (work.width, virtual), (across, team), (1, 1), device)
    return Geometry(work, (work.width, 4 if work.scans else 1), (across, team), (1, virtual), device)
