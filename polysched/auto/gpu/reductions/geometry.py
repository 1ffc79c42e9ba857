"""How rows and columns are shared out among blocks, threads and lanes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from polysched.cost.gpu_time import LINE_BYTES, filling_blocks
from polysched.cost.integers import ceil_div, ceiling_power, floor_power
from polysched.model.device import Device

THREADS = 256
# Enough loads in flight to keep memory busy, and few enough registers to leave room for other blocks.
ELEMENTS, MOST_ELEMENTS = 16, 32
# Each virtual thread of a scan has its own prefix, in registers and shuffles.
MOST_SCANNED = 4
# Of a multiprocessor's registers, what a thread needs beside its data.
SPARE_REGISTERS, MOST_REGISTERS = 28, 160
# A thread adds its terms one by one, so past the most passes a sum is cut into chunks for the sake of accuracy.
FEW_PASSES, MOST_PASSES = 8, 32
# A chunk's partial result is stored and loaded again, which this many terms make up for.
LEAST_CHUNK = 64


@dataclass(frozen=True)
class RowWork:
    """`rows` by `columns`, in vectors of `width` along the `fast` axis.

    A column keeps `words` registers from phase to phase. Unless it is `bounded`, `columns` is only an estimate.
    If only so many rows lie side by side in memory, that is the `run`.
    """

    rows: int
    columns: int
    fast: str
    width: int
    itemsize: int
    words: int = 0
    scans: bool = False
    bounded: bool = True
    run: int | None = None


@dataclass(frozen=True)
class Geometry:
    """For rows and for columns: the consecutive elements of a thread, the threads, and the virtual threads."""

    work: RowWork
    step: tuple[int, int]
    thread: tuple[int, int]
    virtual: tuple[int, int]
    device: Device

    @property
    def block(self) -> tuple[int, int]:
        rows, columns = (s * t * v for s, t, v in zip(self.step, self.thread, self.virtual, strict=True))
        return rows, columns

    @property
    def blocks(self) -> int:
        return ceil_div(self.work.rows, self.block[0])

    @property
    def passes(self) -> int:
        return ceil_div(self.work.columns, self.block[1])

    @property
    def room(self) -> int:
        """How many registers a thread can spare for each of its elements."""
        threads = self.thread[0] * self.thread[1]
        free = min(self.device.resident_registers // threads, MOST_REGISTERS) - SPARE_REGISTERS
        return free * threads // (self.block[0] * self.block[1])

    @property
    def holds(self) -> bool:
        return self.work.bounded and self.passes <= 1 and self.room >= self.work.words


def geometry(work: RowWork, device: Device) -> Geometry:
    """The row stays on chip if there is a need and a way. Otherwise the threads stream through it."""
    shape = _along_columns if work.fast == "columns" else _along_rows
    most = min(device.threads_per_block, device.block_limits[0], device.block_limits[1])
    if work.words and (held := shape(work, device, most)).holds:
        return held
    # The fewer rows are under way at once, the more of them the cache still has for the next phase.
    threads = most if work.words and work.fast == "columns" else min(THREADS, most)
    return replace(shape(replace(work, words=0), device, threads), work=work)


def variations(shape: Geometry, device: Device, axis: int) -> Iterator[Geometry]:
    """Shapes for tuning, with twice or half the threads or virtual threads along `axis`. What was held still is."""
    work = shape.work
    if work.scans and axis == 1 and work.fast == "rows":
        return
    for threads, virtual in (2, 0.5), (0.5, 2), (2, 1), (0.5, 1), (1, 2), (1, 0.5):
        other = replace(
            shape, thread=_scaled(shape.thread, axis, threads), virtual=_scaled(shape.virtual, axis, virtual)
        )
        count = other.thread[0] * other.thread[1]
        fits = count % device.warp_size == 0 and count <= device.threads_per_block
        lean = other.block[0] * other.block[1] <= 2 * MOST_ELEMENTS * count
        filled = other.block[axis] <= max(shape.block[axis], (work.rows, work.columns)[axis])
        if fits and lean and filled and (other.holds or not (shape.holds and work.words)):
            yield other


def _scaled(pair: tuple[int, int], axis: int, factor: float) -> tuple[int, int]:
    scaled = ceil(pair[axis] * factor)
    return (pair[0], scaled) if axis else (scaled, pair[1])


def chunk(shape: Geometry, device: Device) -> int | None:
    """The columns for each block, if the rows alone make too few blocks or are too long for a thread's accumulator.

    A scan in chunks reads its terms twice, so it takes fewer blocks to make that a loss.
    """
    work, wanted = shape.work, filling_blocks(device)
    starved = shape.blocks < (wanted // 4 if work.scans else wanted) and shape.passes > FEW_PASSES
    longest = MOST_PASSES if work.fast == "columns" and not work.scans else shape.passes
    if work.columns <= 2 * LEAST_CHUNK or not (starved or shape.passes > longest):
        return None
    passes = floor_power(min(shape.passes * shape.blocks // (4 * wanted), longest))
    return max(passes, ceil_div(LEAST_CHUNK, shape.block[1])) * shape.block[1]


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
    teams = max(min(THREADS, most) // team, 1) if team <= device.warp_size else 1
    while teams > 1 and teams * team > device.warp_size and work.rows < teams * device.multiprocessors:
        teams //= 2
    rows = min(max(ELEMENTS // 2 // (virtual * work.width), 1), 4)
    while rows > 1 and work.rows < rows * teams * filling_blocks(device):
        rows //= 2
    return Geometry(work, (1, work.width), (teams, team), (floor_power(rows), virtual), device)


def _along_rows(work: RowWork, device: Device, most: int) -> Geometry:
    """Neighbouring threads take neighbouring rows: a warp's worth, or a cache line to fit or make more blocks."""
    vectors = ceiling_power(ceil_div(work.rows, work.width))
    each = max((MOST_ELEMENTS if work.words else ELEMENTS) // work.width, 1)
    line = max(LINE_BYTES // (work.width * work.itemsize), 1)
    across = min(vectors, device.warp_size, floor_power(most))
    small = vectors < across * device.multiprocessors and work.columns <= FEW_PASSES * each * THREADS // line
    if small or (work.words and work.columns > each * THREADS // across):
        across = min(across, line)
    if work.run and work.run < line * work.width and work.run % work.width == 0 and work.columns >= device.warp_size:
        across = vectors = work.run // work.width
    wanted = ceiling_power(ceil_div(work.columns, each))
    # Where the rows alone fill the device, a team would only add the work of combining its results.
    fills = work.rows // work.width >= filling_blocks(device) * THREADS and not work.words
    team = (
        1
        if work.scans or (fills and wanted <= MOST_PASSES)
        else min(wanted, floor_power(most // ceiling_power(across)))
    )
    while across * team < min(THREADS, floor_power(most)) and vectors > across * device.multiprocessors:
        across *= 2
    virtual = 1 if work.scans else min(max(ceil_div(work.columns, team), 1), each)
    return Geometry(work, (work.width, 4 if work.scans else 1), (across, team), (1, virtual), device)
