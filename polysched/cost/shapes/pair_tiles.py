"""The tile of a sum over all pairs: how many rows a thread keeps, and how many columns a block takes."""

from dataclasses import dataclass

from polysched.cost.integers import ceil_div, round_up
from polysched.model.device import Device

# A block has a warp for each of a multiprocessor's schedulers.
WARPS = 4
# With this many blocks each, the multiprocessors that get one more than the others finish little later.
BLOCKS_EACH = 16


@dataclass(frozen=True)
class PairTile:
    """Each of a block's `threads` keeps `each` rows, and fetches one column of a tile.

    A block takes a `chunk` of the columns. With None, the rows alone fill the device, and it takes all.
    """

    threads: int
    each: int
    chunk: int | None

    @property
    def rows(self) -> int:
        return self.threads * self.each


def pair_tiles(batch: int, rows: int, columns: int, itemsize: int, device: Device) -> list[PairTile]:
    """The best first. There are none if the pairs are too few to give each multiprocessor two blocks."""
    threads = min(WARPS * device.warp_size, device.threads_per_block)
    wanted, found = BLOCKS_EACH * device.multiprocessors, []
    for each in (4, 2, 1) if itemsize <= 4 else (2, 1):
        blocks, slices = batch * ceil_div(rows, threads * each), ceil_div(columns, threads)
        is_full = 8 * (-rows % (threads * each)) <= rows and blocks * slices >= wanted
        if is_full or (each == 1 and rows >= threads // 2 and blocks * slices >= 2 * device.multiprocessors):
            chunk = round_up(ceil_div(columns * blocks, wanted), threads)
            found.append(PairTile(threads, each, None if 2 * blocks > wanted or slices == 1 else chunk))
    return found
