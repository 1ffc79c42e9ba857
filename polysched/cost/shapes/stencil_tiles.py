"""What an overlapped tile costs: bytes, redundant work, registers and shared memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil, prod

from polysched.cost.choice import is_clearly_faster
from polysched.cost.gpu_time import (
    CACHE_CYCLES,
    DEPENDENT_CYCLES,
    GRAPH_LAUNCHES,
    ISSUE_CYCLES,
    Time,
    cache_rate,
    cached_bytes,
    instruction_rate,
    issue_rate,
    launch_seconds,
    memory_rate,
    pass_seconds,
)
from polysched.cost.integers import ceil_div, round_up
from polysched.cost.workload import LARGE, UNKNOWN_EXTENT, Workload
from polysched.lower.gpu.memory.rings import FIRST_ARCHITECTURE, LEAST_BYTES
from polysched.model.device import Device
from polysched.model.expressions import Apply, Element, Expression, choice_by_index, postorder, rewrite
from polysched.model.tree import Loop
from polysched.passes.rewrites.shared.producers import operations
from polysched.passes.rewrites.stencils.chain import Chain, Version
from polysched.passes.rewrites.stencils.composition import Composition
from polysched.passes.rewrites.stencils.sweeps import Offset, coordinates
from polysched.passes.rewrites.stencils.tiles import aligned_halo, vector_width, warm_up

# The share of a tile's instructions that are its operations, as on an H100. A shuffle takes the place of a few.
OPERATING_SHARE = 0.72
SHUFFLE = 4
# A load or a store in a plain sweep, with its address and its guard.
LOAD = 4
# Beside the window, and two for the halo of a version, a thread needs registers for addresses and conditions.
SPARE_REGISTERS = 56
# In a volume the assembler takes some 40 more than are counted, and a thread has 255.
MOST_REGISTERS = {False: 200, True: 212}
# The threads along the fastest axis and along the middle one, and the rows of the latter that each holds.
SHAPES = {False: [(32, 1, 1)], True: [(16, 16, 4), (32, 8, 4), (16, 16, 3), (16, 16, 2), (32, 8, 2)]}
# A multiprocessor needs about this many threads' worth of tiles, six times over, to stay busy to the end.
THREADS_WANTED = 6 * 384
# Tiles are shorter than the first only where they would otherwise be half as many as are wanted.
USUAL_ROWS, MOST_ROWS = 64, 512
ROWS_AHEAD = 4
# A tile has at least so many rows for each that it takes to fill its window and to drain it.
LEAST_ROWS = 3
# A narrow cell takes a whole register too, so a thread holds no more of a row than this.
MOST_LANES = 8
MOST_UNROLLED = 16
# A grid that wastes more of its tiles than this is so small that its launches cost more than its cells.
MOST_OVERHANG = 1.25
# The proof, the printer and the compiler all take time for each node of a composed sweep.
MOST_COMPOSED_NODES = 3000


@dataclass(frozen=True)
class Tiling:
    """The arguments of the steps, and the `cost` of a pass for each cell, in bytes or the time of as many.

    That comes from the bytes `moved` for a cell, and its `instructions`.
    However few the tiles are, a pass takes the `least_seconds` in which one of them goes through its rows.
    """

    tile: list[int]
    halo: list[list[int]] | None
    step: list[int]
    ahead: int
    unroll: int
    registers: int
    redundancy: float
    cost: float
    least_seconds: float
    moved: float
    instructions: float


def untiled_cost(chain: Chain) -> float:
    """Each sweep reads its arrays and writes one, and the cache serves the neighbours."""
    arrays = ([sweep.array, *{read.array for read in sweep.offsets}] for sweep in chain.sweeps)
    return chain.depth * sum(chain.state.arrays[name].dtype.itemsize for names in arrays for name in names)


def _operations_per_byte(device: Device) -> float:
    """Those that a device does in tiles while it moves a byte."""
    return min(OPERATING_SHARE * issue_rate(device), instruction_rate(device)) / memory_rate(device)


def cost_with_waiting(workload: Workload, chain: Chain, tiling: Tiling) -> float:
    """The tiling's cost, or what the device could have done during its `least_seconds` if that is more."""
    device, cells = workload.state.device, prod(_grid(workload, chain))
    return max(tiling.cost, tiling.least_seconds * memory_rate(device) / cells)


def seconds_without_tiles(workload: Workload, chain: Chain) -> float:
    """The time of the chain's iterations, if each is one sweep that leaves its neighbours to the cache."""
    state, device, cells = workload.state, workload.state.device, prod(_grid(workload, chain))
    bodies = [state.statements[sweep.statement].body for sweep in chain.sweeps]
    instructions = sum(map(operations, bodies)) + LOAD * sum(len(sweep.offsets) + 1 for sweep in chain.sweeps)
    busy = max(
        _cell_bytes(chain) * cells / _byte_rate(workload, chain), instructions * cells / instruction_rate(device)
    )
    return chain.depth * (launch_seconds(device, GRAPH_LAUNCHES) + 2 * CACHE_CYCLES / device.hertz + busy)


def _grid(workload: Workload, chain: Chain) -> list[int]:
    shape = workload.state.arrays[next(iter(chain.stored))].shape
    return [workload.estimate(extent, {1: LARGE, 2: 1 << 13}.get(chain.rank, 512)) for extent in shape]


def is_worth_composing(workload: Workload, composition: Composition) -> bool:
    """Whether the loads and the arithmetic that one sweep repeats, away from the edges, repay the passes it spares."""
    state = workload.state
    values = [piece.value for pieces in composition.results.values() for piece in pieces]
    values += composition.folds.values()
    if len(postorder(values)) > MOST_COMPOSED_NODES:
        return False
    middle = defaultdict[str, int](lambda: UNKNOWN_EXTENT // 2, dict.fromkeys(state.sizes.names, UNKNOWN_EXTENT))
    for array in composition.results:
        shape = state.arrays[array].shape
        middle |= {
            name: extent.evaluate(middle) // 2 for name, extent in zip(coordinates(len(shape)), shape, strict=True)
        }

    def taken(node: Expression) -> Expression:
        if isinstance(node, Apply) and (choice := choice_by_index(node)):
            return choice.then if choice.condition.evaluate(middle) else choice.otherwise
        return node

    nodes = postorder(rewrite(value, taken) for value in values)
    members = [state.statements[name] for name in composition.members]
    # A patch in registers lies in one plane. The first cache serves the others, in two passes for each load.
    load = 2 * LOAD if any(len(state.arrays[name].shape) > 2 for name in composition.results) else LOAD
    after = sum(load if isinstance(node, Element) else isinstance(node, Apply) for node in nodes)
    before = sum(operations(member.body) + load * len(member.accesses[:-1]) for member in members)

    # Each is a pass over an array. Every sweep makes one to read it, however many neighbours it reads.
    apart = [use for member in members for use in {(access.array, access.writes) for access in member.accesses}]
    together = {*((x.array, False) for x in nodes if isinstance(x, Element)), *((x, True) for x in composition.results)}
    grids = [state.arrays[name] for name, _ in apart]
    cells = max(workload.estimate(array.size) for array in grids)

    def seconds(instructions: int, passes: Iterable[tuple[str, bool]], launches: int) -> float:
        arrays = (state.arrays[name] for name, _ in passes)
        nbytes = sum(workload.estimate(array.size) * array.dtype.itemsize for array in arrays)
        time = Time(nbytes / memory_rate(state.device), instructions * cells / instruction_rate(state.device))
        return launches * launch_seconds(state.device, GRAPH_LAUNCHES) + time.seconds

    return not is_clearly_faster(seconds(before, apart, len(members)), seconds(after, together, 1))


def composed_and_apart(workload: Workload, time: Loop) -> tuple[float, float]:
    """The seconds of one iteration as a sweep and the copies of what it updates, and as a launch for each statement."""
    state, apart = workload.state, 0.0
    read, written = dict[str, int](), dict[str, int]()  # The bytes of each array.
    for place in state.places_under(time):
        cells = prod(map(workload.length, place.loops[place.loops.index(time) + 1 :]))
        uses = dict.fromkeys(
            (access.array, access.writes) for access in state.statements[place.leaf.statement].accesses
        )
        apart += pass_seconds(state.device, cells * sum(state.arrays[name].dtype.itemsize for name, _ in uses))
        for name, writes in uses:
            nbytes, known = cells * state.arrays[name].dtype.itemsize, written if writes else read
            if writes or written.get(name, 0) < nbytes:
                known[name] = max(known.get(name, 0), nbytes)
    copies = (pass_seconds(state.device, 2 * nbytes) for name, nbytes in written.items() if name in read)
    return pass_seconds(state.device, sum(read.values()) + sum(written.values())) + sum(copies), apart


def tiled_seconds(workload: Workload, chain: Chain, tiling: Tiling) -> float:
    """The time of one pass, without that of its launch."""
    device, cells = workload.state.device, prod(_grid(workload, chain))
    waiting = tiling.least_seconds - launch_seconds(device, GRAPH_LAUNCHES)
    memory = tiling.moved * cells / _byte_rate(workload, chain)
    return Time(memory, tiling.instructions * cells / instruction_rate(device), waiting).seconds


def _byte_rate(workload: Workload, chain: Chain) -> float:
    """That of the second cache if the chain's arrays stay there, and else that of global memory."""
    device, cells = workload.state.device, prod(_grid(workload, chain))
    return cache_rate(device) if _cell_bytes(chain) * cells <= cached_bytes(device) else memory_rate(device)


def _cell_bytes(chain: Chain) -> int:
    return sum(chain.state.arrays[version.array].dtype.itemsize for version in (*_loads(chain), *chain.stored.values()))


def rows_ahead(chain: Chain) -> int:
    """How many rows before their use to load those of a chain that streams. 0 for one that does not."""
    stream, middle, _ = chain.axes
    return 0 if stream is None else 1 if middle is not None else ROWS_AHEAD


def _loads(chain: Chain) -> list[Version]:
    inputs = (version for version in chain.versions if not version.sweep)
    return [version for version in inputs if version.array in chain.carried or version.array not in chain.written]


def tilings(workload: Workload, chain: Chain, ahead: int, stretch: float) -> Iterator[Tiling]:
    """The shapes that fit the device. A tile has `stretch` times the usual number of rows along the streamed axis."""
    state, device, width = workload.state, workload.state.device, min(vector_width(chain), MOST_LANES)
    (stream, middle, fastest), halo, loads = chain.axes, aligned_halo(chain, width), _loads(chain)
    grid = _grid(workload, chain)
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
    if device.architecture >= FIRST_ARCHITECTURE:
        live -= ahead * sum(size(version) >= LEAST_BYTES for version in loads)  # These rows wait in a ring.
    with_halo = sum(bool(spread(version, fastest) or spread(version, middle)) for version in chain.versions)
    stored = sum(size(version) for name, version in chain.stored.items() if name in chain.carried or chain.depth == 1)
    arithmetic = sum(operations(chain.state.statements[v.sweep.statement].body) for v in chain.versions if v.sweep)
    per_byte = _operations_per_byte(device)
    for across, down, each in SHAPES[middle is not None]:
        held = {fastest: across * width} | ({} if middle is None else {middle: down * each})
        tile = [held[axis] - sum(halo[axis]) if axis in held else 1 for axis in range(chain.rank)]
        registers = SPARE_REGISTERS + (live + 2) * each * width * words + 2 * with_halo
        # The compiler keeps a narrow value both as it is and with its upper bits cleared.
        registers += live * each * width * any(size(version) < 4 for version in chain.versions) // 2
        shared = sum(down * min(spread(v, middle), each) * across * width * size(v) for v in chain.versions)
        limit = min(MOST_REGISTERS[middle is not None], device.registers_per_thread)
        if any(2 * tile[axis] < extent for axis, extent in held.items()) or unroll > MOST_UNROLLED:
            continue
        if registers > limit or shared > device.shared_bytes or across * down > device.threads_per_block:
            continue
        redundancy: float = prod(extent / tile[axis] for axis, extent in held.items())
        turns = 1
        if stream is not None:
            extra = sum(warm_up(chain))
            columns = prod(ceil_div(extent, tile[axis]) for axis, extent in enumerate(grid) if axis != stream)
            wanted = grid[stream] * columns * across * down // (THREADS_WANTED * device.multiprocessors)
            usual = max(wanted, min(2 * wanted, USUAL_ROWS), LEAST_ROWS * extra)
            pieces = ceil_div(grid[stream], ceil(stretch * min(usual, MOST_ROWS)))
            tile[stream] = round_up(ceil_div(grid[stream], pieces) + extra, unroll) - extra
            redundancy *= 1 + extra / max(tile[stream], LEAST_ROWS * extra)
            turns = tile[stream] + extra
        moved = redundancy * sum(map(size, loads)) + stored
        shuffles = sum(spread(version, fastest) / width + spread(version, middle) / each for version in chain.versions)
        busy = redundancy * (arithmetic + SHUFFLE * shuffles) / per_byte
        # Tiles that hang over the edge of the grid do their arithmetic, but move nothing.
        overhang = prod(round_up(grid[axis], tile[axis]) / grid[axis] for axis in held)
        busy *= min(overhang, MOST_OVERHANG)
        cost = max(moved, busy) + min(moved, busy) / 4
        # The slowest tile is at an edge, where conditions come between the operations.
        issuing = (ISSUE_CYCLES + DEPENDENT_CYCLES) * each * width * words * (arithmetic + SHUFFLE * shuffles)
        seconds = (
            launch_seconds(device, GRAPH_LAUNCHES) + turns * max(issuing, CACHE_CYCLES / (ahead or 1)) / device.hertz
        )
        step = [width] if middle is None else [each, width]
        given = None if width == vector_width(chain) else [list(pair) for pair in halo]
        yield Tiling(tile, given, step, ahead, unroll, registers, redundancy, cost, seconds, moved, busy * per_byte)
