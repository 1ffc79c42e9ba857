"""What writes through an index cost on a GPU, and the sizes of their tables and bins that follow."""

from dataclasses import dataclass
from math import ceil, sqrt
from typing import NamedTuple

from polysched.cost.gpu_time import CACHE_CYCLES, LINE_BYTES, SECTOR_BYTES, cached_bytes, launch_seconds, memory_rate
from polysched.cost.integers import ceil_div, floor_power, round_up
from polysched.model.device import Device

# An entry of an election's table, and at most the accumulators for four bytes of an element.
_WRITER_BYTES, _ACCUMULATOR_BYTES = 4, 12
# Accumulators may take this share of the operands' bytes. The rest is for the tables of writers.
_ACCUMULATOR_SHARE = 0.8
# Each round or part is a kernel, which takes time to compile.
_MOST_ROUNDS, _MOST_PARTS = 24, 8
# A block clears and folds each of its bins, so it needs so many terms for each, and for each copy of one.
_TERMS_A_BIN, _TERMS_A_COPY = 2, 8


@dataclass(frozen=True)
class ScatterSize:
    """So many `terms` go to so many `rows` of an array. Each has `columns` elements of `itemsize` bytes."""

    terms: int
    rows: int
    columns: int
    itemsize: int

    @property
    def mean(self) -> float:
        """The terms of a row."""
        return self.terms / self.rows

    @property
    def is_wide(self) -> bool:
        """Whether it is cheaper to pass over the indices several times than over the terms once."""
        return self.columns * self.itemsize >= LINE_BYTES // 2

    @property
    def accumulator_bytes(self) -> int:
        return self.rows * self.columns * _ACCUMULATOR_BYTES * ceil_div(self.itemsize, 4)


def repays_launches(iterations: int, launches: int, device: Device, rows: int = 0) -> bool:
    """Whether one thread takes longer for its iterations than some launches, and clearing a table of `rows`."""
    shared = launches * launch_seconds(device, launches) + rows * _WRITER_BYTES / memory_rate(device)
    return iterations * CACHE_CYCLES / device.hertz > shared


def busy_threads(device: Device) -> int:
    """With so many threads at work, further ones do not repay a second pass."""
    return device.multiprocessors * device.resident_threads // 8


def table_parts(size: ScatterSize, device: Device) -> int:
    """The passes that keep an election's table in the cache, beside the indices that stream through."""
    parts = ceil_div(size.rows * _WRITER_BYTES, cached_bytes(device) * 2 // 3)
    return min(parts, _MOST_PARTS) if 4 * size.terms >= size.rows and parts <= 2 * _MOST_PARTS else 1


def prefers_gather(size: ScatterSize, rounds: int) -> bool:
    """A gather passes over all rows once. Each round of writes passes over the terms, with a sector for each."""
    row_bytes = size.columns * size.itemsize
    if size.is_wide:
        return rounds > 1 and size.rows <= 2 * size.terms
    return size.rows * (2 * row_bytes + rounds * _WRITER_BYTES) <= rounds * size.terms * 3 * SECTOR_BYTES


def rounds_for_most(size: ScatterSize, device: Device) -> int:
    """The rounds that leave few terms of a sum over, if indices are random. 0 if accumulators for all are cheaper."""
    rounds = ceil(size.mean + 3 * sqrt(size.mean))
    is_large = min(size.mean, 1) * size.accumulator_bytes > cached_bytes(device)
    return rounds if size.is_wide and is_large and rounds <= _MOST_ROUNDS else 0


def columns_at_once(size: ScatterSize, length: int) -> int:
    """So many of an axis of columns have accumulators smaller than the operands, if that leaves them a line's worth."""
    operands = (size.rows + size.terms) * size.columns * size.itemsize
    parts = ceil(min(size.mean, 1) * size.accumulator_bytes / (_ACCUMULATOR_SHARE * operands))
    width = max(round_up(ceil_div(length, parts), SECTOR_BYTES // size.itemsize), LINE_BYTES // size.itemsize)
    return width if 4 * width <= 3 * length else length


def rounds_for_all(size: ScatterSize) -> int:
    """The rounds that leave no term over, if indices are random. 0 if those are too many."""
    # The chance that a row has more terms than there are rounds is below `mean**(rounds + 1) / (rounds + 1)!`.
    crowded = size.rows * size.mean
    for rounds in range(1, _MOST_ROUNDS + 1):
        crowded *= size.mean / (rounds + 1)
        if crowded < 1e-2:
            return rounds
    return 0


def is_sparse(size: ScatterSize, device: Device) -> bool:
    """Whether accumulators for each term take less room than those for each row, where that matters."""
    by_term = size.rows * _WRITER_BYTES + size.mean * size.accumulator_bytes
    return by_term < size.accumulator_bytes and size.accumulator_bytes > cached_bytes(device) // 8


class BinShape(NamedTuple):
    """Each block takes a `chunk` of terms, and has so many `copies` of its bins."""

    chunk: int
    copies: int


def bin_shape(
    terms: int, batches: int, bins: int, bin_bytes: int, tile: int, threads: int, device: Device
) -> BinShape | None:
    """For `batches` of so many `terms` and `bins`, and blocks that take whole tiles. None if bins do not pay."""
    if bins * bin_bytes > device.shared_bytes:
        return None
    resident = min(device.resident_threads // threads, device.resident_shared_bytes // device.shared_bytes)
    chunks = max(device.multiprocessors * max(resident, 1) // batches, 1)
    # Many bins call for longer chunks, as long as each multiprocessor still gets one.
    longest = terms * batches // device.multiprocessors
    chunk = round_up(max(ceil_div(terms, chunks), min(2 * _TERMS_A_BIN * bins, longest, terms)), tile)
    if min(chunk, terms) < _TERMS_A_BIN * bins:
        return None
    copies = min(device.warp_size, device.shared_bytes // (bins * bin_bytes), chunk // (_TERMS_A_COPY * bins))
    return BinShape(chunk, floor_power(copies))
