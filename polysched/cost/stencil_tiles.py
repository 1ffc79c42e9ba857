"""What an overlapped tile costs: bytes, redundant work, registers and shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, prod

from polysched.cost.integers import ceil_div, round_up
from polysched.cost.workload import Workload
from polysched.passes.rewrites.shared.producers import operations
from polysched.passes.rewrites.stencils.chain import Chain, Version
from polysched.passes.rewrites.stencils.sweeps import Offset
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


def untiled_cost(chain: Chain) -> float:
    """Each sweep reads its arrays and writes one, and the cache serves the neighbours."""
    arrays = ([sweep.array, *{read.array for read in sweep.offsets}] for sweep in chain.sweeps)
    return chain.depth * sum(chain.state.arrays[name].dtype.itemsize for names in arrays for name in names)


def rows_ahead(chain: Chain) -> int:
    """How many rows before their use to load those of a chain that streams. 0 for one that does not."""
    stream, middle, _ = chain.axes
    return 0 if stream is None else 1 if middle is not None else max(4 // max(len(_loads(chain)), 1), 2)


def _loads(chain: Chain) -> list[Version]:
    inputs = (version for version in chain.versions if not version.sweep)
    return [version for version in inputs if version.array in chain.carried or version.array not in chain.written]


def tilings(workload: Workload, chain: Chain, ahead: int, stretch: float) -> Iterator[Tiling]:
    """The shapes that fit the device. A tile has `stretch` times the usual number of rows along the streamed axis."""
    state, device, width = workload.state, workload.state.device, vector_width(chain)
    (stream, middle, fastest), halo, loads = chain.axes, aligned_halo(chain), _loads(chain)
    shape = state.arrays[next(iter(chain.stored))].shape
    grid = [workload.estimate(extent, 1 << 13 if chain.rank < 3 else 512) for extent in shape]
    chain.delay(ahead)

    # The offsets at which each version is read, and how many of its rows a thread keeps for that.
    reads: dict[Version, list[Offset]] = {version: [] for version in chain.versions}
    rows = dict.fromkeys(chain.versions, 0)
    for reader in chain.versions:
        for source, offset in reader.links():
            reads[source].append(offset)
            if stream is not None:
                rows[source] = max(rows[source], reader.lag - source.lag - offset[stream])
    unroll = 1 if stream is None else max(rows.values()) + 1

    def size(version: Version) -> int:
        return state.arrays[version.array].dtype.itemsize

    def spread(version: Version, axis: int | None) -> int:
        offsets = [0, *(offset[axis] for offset in reads[version] if axis is not None)]
        return max(offsets) - min(offsets)

    words = max(ceil_div(size(version), 4) for version in chain.versions)
    live = sum(rows.values()) if stream is not None else len(chain.written) + len(loads)
    stored = sum(size(version) for name, version in chain.stored.items() if name in chain.carried or chain.depth == 1)
    arithmetic = sum(operations(chain.state.statements[v.sweep.statement].body) for v in chain.versions if v.sweep)
    for across, down, each in SHAPES[middle is not None]:
        held = {fastest: across * width} | ({} if middle is None else {middle: down * each})
        tile = [held[axis] - sum(halo[axis]) if axis in held else 1 for axis in range(chain.rank)]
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
            columns = prod(ceil_div(extent, tile[axis]) for axis, extent in enumerate(grid) if axis != stream)
            wanted = grid[stream] * columns * across * down // (THREADS_WANTED * device.multiprocessors)
            pieces = ceil_div(grid[stream], ceil(stretch * min(max(wanted, 6 * extra), MOST_ROWS)))
            tile[stream] = round_up(ceil_div(grid[stream], pieces) + extra, unroll) - extra
            redundancy *= 1 + extra / max(tile[stream], 6 * extra)
        moved = redundancy * sum(map(size, loads)) + stored
        shuffles = sum(spread(version, fastest) / width + spread(version, middle) / each for version in chain.versions)
        busy = redundancy * (arithmetic + SHUFFLE * shuffles) / OPERATIONS_PER_BYTE
        # Tiles that hang over the edge of the grid do their arithmetic, but move nothing.
        overhang = prod(round_up(grid[axis], tile[axis]) / grid[axis] for axis in held)
        busy *= min(overhang, MOST_OVERHANG)
        cost = max(moved, busy) + min(moved, busy) / 4
        yield Tiling(tile, [width] if middle is None else [each, width], ahead, unroll, registers, redundancy, cost)
