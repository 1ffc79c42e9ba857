"""The shapes that a contraction's tiles can have, ranked by an estimate of their time."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from polysched.model.arrays import VECTOR_BYTES
from polysched.model.device import Device

# With fewer rows, columns or terms than this, most of the smallest tile would be padding.
LEAST = 8
# A warp of this shape reads at most 128 bytes of a panel with one vector a thread, which takes a single pass.
LANES = 4, 8
# For each extent of a block's tile, the extents that a thread's may have.
_THREAD = {128: (8,), 64: (8, 4), 32: (4, 2), 16: (4, 2)}
# The words that a thread may spend on results, and on the operands that are on their way.
_RESULT_WORDS, _FETCHED_WORDS = 64, 16
_REGISTER_FILE = 1 << 16
# What a term's share of a load costs, from shared memory and from global memory, where its arithmetic costs 1.
_SHARED_COST, _GLOBAL_COST = 2, 32
# A multiprocessor needs this many threads to keep its arithmetic busy.
_BUSY_THREADS = 256


@dataclass(frozen=True)
class Tile:
    """Rows and columns of a block and of a thread. `depths` are the slices that fit, best first.

    `blocks` of them fit a multiprocessor's registers without spills.
    """

    block: tuple[int, int]
    thread: tuple[int, int]
    width: int
    depths: tuple[int, ...]
    blocks: int

    @property
    def factors(self) -> dict[str, list[int]]:
        """For `map_warps`."""
        return {
            "block": list(self.block),
            "warp": [extent * lanes for extent, lanes in zip(self.thread, LANES, strict=True)],
            "lane": list(LANES),
            "step": [min(extent, self.width) for extent in self.thread],
        }


def tiles(shape: tuple[int, int, int], words: int, operands: int, itemsize: int, device: Device) -> list[Tile]:
    """For a batch, rows and columns, where a result takes `words`, and a side has `operands` of at most `itemsize`."""
    batch, rows, columns = shape
    operand_words = operands * -(-itemsize // 4)
    times = {}
    for height, width in product(_THREAD, repeat=2):
        for tall, wide in product(_THREAD[height], _THREAD[width]):
            threads = height * width // (tall * wide)
            if height % (tall * LANES[0]) or width % (wide * LANES[1]) or threads > device.threads_per_block:
                continue
            fetched = {n: -(-(height + width) * n * operand_words // threads) for n in (16, 8, 4)}
            depths = [n for n in fetched if 2 * n * (height + width + 16) * operand_words * 4 <= device.shared_bytes]
            room = _FETCHED_WORDS // (2 if tall * wide * words > _RESULT_WORDS // 2 and threads > 128 else 1)
            depths = [n for n in depths if n >= 8 and fetched[n] <= 2 * _FETCHED_WORDS]
            depths.sort(key=lambda n: (max(fetched[n], room), -n))
            if not depths or tall * wide * words > _RESULT_WORDS:
                continue
            registers = tall * wide * words + 2 * (tall + wide) * operand_words + fetched[depths[0]] + 24
            resident = max(min(_REGISTER_FILE // (threads * max(registers, 128)), 4), 1)
            tile = Tile((height, width), (tall, wide), VECTOR_BYTES // max(itemsize, 4), tuple(depths), resident)
            turns = -(-batch * -(-rows // height) * -(-columns // width) // device.multiprocessors)
            loads = _SHARED_COST * (1 / tall + 1 / wide) + _GLOBAL_COST * (1 / height + 1 / width)
            times[tile] = max(turns * threads, _BUSY_THREADS) * tall * wide * (1 + loads)
    return sorted(times, key=times.__getitem__)
