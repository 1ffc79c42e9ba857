"""The shape of a kernel over rows, such as a reduction or a scan, and the grid that it makes."""

from dataclasses import dataclass
from math import isqrt

from polysched.cost.choice import fastest
from polysched.cost.gpu_time import MOVE_INSTRUCTIONS, PLAIN_REGISTERS, cached_bytes, usual_threads
from polysched.cost.integers import ceil_div, ceiling_power
from polysched.cost.shapes.grids import ThreadGrid
from polysched.model.device import Device

# The compiler needs room to work in. A thread that is planned with more registers than this spills.
MOST_REGISTERS = 160


@dataclass(frozen=True)
class RowWork:
    """`rows` by `columns`, in vectors of `width` along the `fast` axis.

    A column keeps `words` registers from phase to phase. Unless it is `bounded`, `columns` is only an estimate.
    If only so many rows lie side by side in memory, that is the `run`.
    Each element takes so many `instructions`, and is loaded or stored in so many `streams`, over all its `phases`.
    If a column `slides`, it reads its neighbours too.
    A chain of folds that takes one pass keeps so many `totals`. After each tile of columns a team combines those, and
    spends so many instructions on their `repairs`. The `words` then last only for a tile.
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
    instructions: float = 1
    streams: int = 1
    phases: int = 1
    slides: bool = False
    totals: int = 0
    repairs: float = 0

    @property
    def element_instructions(self) -> float:
        return self.instructions + MOVE_INSTRUCTIONS * self.streams / self.width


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
    def threads(self) -> int:
        return self.thread[0] * self.thread[1]

    @property
    def elements(self) -> int:
        """Those of a thread in one pass."""
        return self.block[0] * self.block[1] // self.threads

    @property
    def blocks(self) -> int:
        return ceil_div(self.work.rows, self.block[0])

    @property
    def passes(self) -> int:
        return ceil_div(self.work.columns, self.block[1])

    @property
    def room(self) -> int:
        """How many registers a thread can spare for each of its elements."""
        free = min(self.device.resident_registers // self.threads, MOST_REGISTERS) - PLAIN_REGISTERS
        return free // self.elements

    @property
    def holds(self) -> bool:
        return self.work.bounded and self.passes <= 1 and self.room >= self.work.words

    @property
    def grid(self) -> ThreadGrid:
        """Rows that are not held are read again in each phase, from the cache if it holds all that are under way.

        The team of a scan combines in each pass.
        """
        work, team = self.work, self.thread[1]
        phases = 1 if self.holds else work.phases
        nbytes = work.rows * work.columns * work.itemsize
        again = nbytes * (phases - 1)
        under_way = min(self.blocks, self.device.multiprocessors) / max(self.blocks, 1)
        is_cached = nbytes * under_way <= cached_bytes(self.device)
        combinations = self.passes * self.virtual[1] if work.scans else max(work.phases - 1, 1)
        combinations += 2 * self.passes * bool(work.totals)
        return ThreadGrid(
            self.blocks,
            self.threads,
            nbytes * work.streams + (0 if is_cached else again),
            (self.elements * work.element_instructions + self._between_tiles) / phases,
            trips=self.passes * phases,
            exchanges=(team - 1).bit_length() * combinations,
            words=self.elements * work.words * (self.holds or bool(work.totals)),
            reread_bytes=again if is_cached else 0,
        )

    @property
    def _between_tiles(self) -> float:
        """A thread's instructions after each tile of a chain. A shuffle or a warp's share takes two for each total."""
        work, (across, team) = self.work, self.thread
        in_warp = min(team, max(self.device.warp_size // (across if work.fast == "rows" else 1), 1))
        shares = (in_warp - 1).bit_length() + (ceil_div(team, in_warp) if team > in_warp else 0)
        return self.step[0] * self.virtual[0] * (work.repairs + 2 * shares * work.totals)

    @property
    def seconds(self) -> float:
        return self.grid.seconds(self.device)


def gains_from_vectors(work: RowWork, width: int, device: Device) -> bool:
    """Whether ragged rows take fewer instructions in vectors of `width`, though their ends go element by element."""
    accesses_saved = work.columns / work.width - work.columns / width
    return accesses_saved >= 2 * (width - 1) * device.warp_size  # Each of those takes a whole warp's time.


def tiles_beat_teams(results: int, terms: int, itemsize: int, device: Device) -> bool:
    """For sums of two operands that the results share.

    In a tile a thread takes a whole sum, from slices in shared memory. Teams share out the terms, which gives more
    threads, but each loads its own operands.
    """
    threads, lanes = usual_threads(device), min(ceiling_power(terms), device.warp_size)
    side = isqrt(threads)

    def grid(team: int, sharers: int) -> ThreadGrid:
        """With a `team` for each sum, and so many `sharers` of each operand that is loaded."""
        each = min(side, ceil_div(terms, team))
        return ThreadGrid(
            ceil_div(results * team, threads),
            threads,
            nbytes=results * itemsize,
            instructions=each * (1 + 2 * MOVE_INSTRUCTIONS),
            trips=ceil_div(terms, team * each),
            exchanges=(team - 1).bit_length(),
            reread_bytes=2 * results * terms * itemsize / sharers,
        )

    tiles, teams = grid(1, side), grid(lanes, 1)
    teams_may_help = tiles.blocks < device.multiprocessors and tiles.trips > 1
    preferred = (teams, tiles) if teams_may_help else (tiles, teams)
    return fastest(preferred, lambda grid: grid.seconds(device)) is tiles
