"""What an overlapped tile costs: bytes, redundant work, registers and shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, prod

from polysched.auto.plan import Plan
from polysched.passes.rewrites.shared.producers import operations
from polysched.passes.rewrites.stencils.chain import Chain, Version
from polysched.passes.rewrites.stencils.tiles import aligned_halo, vector_width, warm_up

# A device does about this many instructions while it moves a byte, and a shuffle takes the place of a few.
OPERATIONS_PER_BYTE = 8
SHUFFLE = 4
# Beside the window, and two for the halo of each version, a thread needs registers for addresses and conditions.
SPARE_REGISTERS = 56
MOST_REGISTERS = {False: 200, True: 232}
# The threads along the fastest axis and along the middle one, and the rows of the latter that each holds.
SHAPES = {False: [(32, 1, 1)], True: [(16, 16, 4), (32, 8, 4), (16, 16, 3), (16, 16, 2), (32, 8, 2)]}
# A multiprocessor needs about this many threads' worth of tiles, three times over, to stay busy to the end.
THREADS_WANTED = 3 * 384
MOST_ROWS = 512
MOST_UNROLLED = 16
# A grid that wastes more of its tiles than this is so small that its launches cost more than its cells.
MOST_OVERHANG = 1.25
# Tuning tries whatever is estimated to cost at most this many times the least.
WORTH_TRYING = 1.5


@dataclass(frozen=True)
class Tiling:
    """The arguments of the steps, and the `cost` of a pass for each cell, in bytes or the time of as many."""

    tile: list[int]
    step: list[int]
    ahead: int
    unroll: int
    registers: int
    redundancy: float
    cost: float


def best_tiling(plan: Plan, chain: Chain) -> Tiling | None:
    """None if no shape of tile holds the chain."""
    found = sorted(_tilings(plan, chain), key=lambda tiling: tiling.cost)
    near = [tiling for tiling in found if tiling.cost <= WORTH_TRYING * found[0].cost]
    return plan.choose(f"{chain.sweeps[0].statement}.shape", *near) if near else None


def untiled_cost(chain: Chain) -> float:
    """Each sweep reads its arrays and writes one, and the cache serves the neighbours."""
    arrays = ([sweep.array, *{read.array for read in sweep.offsets}] for sweep in chain.sweeps)
    return chain.depth * sum(chain.state.arrays[name].dtype.itemsize for names in arrays for name in names)


def _tilings(plan: Plan, chain: Chain) -> Iterator[Tiling]:
    state, device, width = plan.state, plan.state.device, vector_width(chain)
    stream, middle, fastest = chain.axes
    halo, loads = (
        aligned_halo(chain),
        [v for v in chain.versions if not v.sweep and (v.array in chain.carried or v.array not in chain.written)],
    )
    grid = [
        plan.estimate(extent, 1 << 13 if chain.rank < 3 else 512)
        for extent in state.arrays[next(iter(chain.stored))].shape
    ]
    ahead = 0 if stream is None else 1 if middle is not None else max(4 // max(len(loads), 1), 2)
    stretch, first = 1.0, chain.sweeps[0].statement
    if stream is not None:
        ahead = plan.choose(f"{first}.ahead", ahead, ahead + 1, max(ahead - 1, 1))
        stretch = plan.choose(f"{first}.rows", stretch, 2.0, 0.5)
    chain.delay(ahead)
    reads = {
        version: [(reader, d) for reader in chain.versions for source, d in reader.links() if source is version]
        for version in chain.versions
    }
    rows = {
        v: max([0, *(reader.lag - v.lag - d[stream] for reader, d in own)]) if stream is not None else 1
        for v, own in reads.items()
    }
    unroll = 1 if stream is None else max(rows.values()) + 1

    def size(version: Version) -> int:
        return state.arrays[version.array].dtype.itemsize

    def spread(version: Version, axis: int | None) -> int:
        offsets = [0, *(d[axis] for _, d in reads[version] if axis is not None)]
        return max(offsets) - min(offsets)

    for across, down, each in SHAPES[middle is not None]:
        held = {fastest: across * width} | ({} if middle is None else {middle: down * each})
        tile = [held[axis] - sum(halo[axis]) if axis in held else 1 for axis in range(chain.rank)]
        words = max(-(-size(version) // 4) for version in chain.versions)
        live = sum(rows.values()) if stream is not None else len(chain.written) + len(loads)
        registers = SPARE_REGISTERS + (live + 2) * each * width * words + 2 * len(chain.versions)
        shared = sum(down * min(spread(v, middle), each) * across * width * size(v) for v in chain.versions)
        limit = min(MOST_REGISTERS[middle is not None], device.registers_per_thread)
        if any(2 * tile[axis] < extent for axis, extent in held.items()) or unroll > MOST_UNROLLED:
            continue
        if registers > limit or shared > device.shared_bytes or across * down > device.threads_per_block:
            continue
        redundancy: float = prod(extent / tile[axis] for axis, extent in held.items())
        if stream is not None:
            extra = sum(warm_up(chain))
            columns = prod(-(-extent // tile[axis]) for axis, extent in enumerate(grid) if axis != stream)
            wanted = grid[stream] * columns * across * down // (THREADS_WANTED * device.multiprocessors)
            pieces = -(-grid[stream] // ceil(stretch * min(max(wanted, 6 * extra), MOST_ROWS)))
            tile[stream] = -(-(-(-grid[stream] // pieces) + extra) // unroll) * unroll - extra
            redundancy *= 1 + extra / max(tile[stream], 6 * extra)
        moved = redundancy * sum(map(size, loads)) + sum(
            size(v) for name, v in chain.stored.items() if name in chain.carried or chain.depth == 1
        )
        work: float = sum(operations(chain.state.statements[v.sweep.statement].body) for v in chain.versions if v.sweep)
        work += SHUFFLE * sum(spread(v, fastest) / width + spread(v, middle) / each for v in chain.versions)
        busy = redundancy * work / OPERATIONS_PER_BYTE
        # Tiles that hang over the edge of the grid do their arithmetic, but move nothing.
        overhang = prod(-(-grid[axis] // tile[axis]) * tile[axis] / grid[axis] for axis in held)
        busy *= min(overhang, MOST_OVERHANG)
        cost = max(moved, busy) + min(moved, busy) / 4
        yield Tiling(tile, [width] if middle is None else [each, width], ahead, unroll, registers, redundancy, cost)
