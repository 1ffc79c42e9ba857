"""The shapes that a contraction's tiles can have, ranked by an estimate of their time."""

from dataclasses import dataclass
from itertools import product
from math import prod

from polysched.cost.integers import ceil_div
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
# A multiprocessor's registers, those that a thread needs for plain addresses, and the most that pad two panels' rows.
_REGISTER_FILE, _PLAIN_REGISTERS, _GAPS = 1 << 16, 24, 16
# What a term's share of a load costs, from shared memory and from global memory, where its arithmetic costs 1.
_SHARED_COST, _GLOBAL_COST = 2, 32
# A block with no other on its multiprocessor idles at each barrier.
_ALONE_COST = 1.2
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

    `extra` is the registers that a thread needs besides, for addresses and guards that are not plain.
    """

    words: int
    operands: int
    itemsize: int
    extra: int


def tiles(batch: int, rows: int, columns: int, needs: Needs, device: Device) -> list[Tile]:
    """Those that fit the device, the fastest first."""
    times = {}
    for block in product(_THREAD, repeat=2):
        for thread in product(_THREAD[block[0]], _THREAD[block[1]]):
            if tile := _fitted(block, thread, needs, device):
                blocks = batch * ceil_div(rows, block[0]) * ceil_div(columns, block[1])
                waves = ceil_div(blocks, device.multiprocessors)
                loads = sum(_SHARED_COST / own + _GLOBAL_COST / whole for own, whole in zip(thread, block, strict=True))
                alone = _ALONE_COST if tile.blocks == 1 else 1
                times[tile] = max(waves * tile.threads, _BUSY_THREADS) * prod(thread) * (1 + loads) * alone
    return sorted(times, key=times.__getitem__)


def _fitted(block: tuple[int, ...], thread: tuple[int, ...], needs: Needs, device: Device) -> Tile | None:
    threads, results = prod(block) // prod(thread), prod(thread) * needs.words
    whole_warps = not any(extent % (own * lanes) for extent, own, lanes in zip(block, thread, LANES, strict=True))
    if not whole_warps or threads > device.threads_per_block or results > _RESULT_WORDS:
        return None
    words = needs.operands * ceil_div(needs.itemsize, 4)
    fetched = {depth: ceil_div(sum(block) * depth * words, threads) for depth in (16, 8)}
    depths = [depth for depth in fetched if 2 * depth * (sum(block) + _GAPS) * words * 4 <= device.shared_bytes]
    depths = [depth for depth in depths if fetched[depth] <= 2 * _FETCHED_WORDS]
    if not depths:
        return None
    # The deepest slice that leaves registers to spare is best, and of those that do not, the shallowest.
    spare = _FETCHED_WORDS if results < _RESULT_WORDS else _FETCHED_WORDS // 2
    depths.sort(key=lambda depth: depth if fetched[depth] > spare else 0)
    registers = results + 2 * sum(thread) * words + fetched[depths[0]] + _PLAIN_REGISTERS + needs.extra
    blocks = max(min(_REGISTER_FILE // (threads * max(registers, 128)), 4), 1)
    width = VECTOR_BYTES // max(needs.itemsize, 4)
    return Tile((block[0], block[1]), (thread[0], thread[1]), width, tuple(depths), blocks)
