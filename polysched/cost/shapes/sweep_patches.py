"""What one sweep over a grid takes, for each shape of the patch that a block or a thread has of it.

A thread with one row loads each neighbour for itself, and the first cache serves those that a block's rows share.
A thread with several rows holds them in registers, and loads each cell about once. It then needs more registers, and
the grid makes fewer threads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from polysched.analysis.neighbours import in_the_middle
from polysched.analysis.spans import in_loops, outer_names
from polysched.cost import gpu_time
from polysched.cost.choice import fastest
from polysched.cost.gpu_time import LINE_BYTES, SECTOR_BYTES, Demand
from polysched.cost.integers import ceil_div, ceiling_power
from polysched.cost.operations import operations
from polysched.cost.workload import Workload
from polysched.model.device import Device
from polysched.model.index import Index, index
from polysched.model.statements import accesses_of, substituted
from polysched.model.tree import Loop

# Candidates, each in the order of preference: the warps of a block, its cells along a row, and the rows of a thread.
BLOCK_WARPS, ROW_CELLS, THREAD_ROWS = (8, 4, 2), 128, (16, 8, 4)
# A limit on the code's size: a thread's cells are all spelled out.
MOST_INSTRUCTIONS = 2048
# What a thread needs to find its place: instructions, and registers.
_OPENING, _SPARE_REGISTERS = 16, 32
# A load or a store with its address, and a shuffle with the choice or the sum that follows it.
_ACCESS = _SHUFFLE = 2
# The shuffles that combine a warp's results.
_BUTTERFLY = 5
# The loads that the compiler starts together in a loop of nothing else.
LOADS_TOGETHER = 16


@dataclass(frozen=True)
class Operand:
    """The cells of an array that a sweep reads in one plane, as rows and columns from one of them.

    It `moves` with the rows, with the columns or with both. It `may_be_held` in patches if the sweep does not write it,
    and its rows lie along the sweep's.
    """

    array: str
    itemsize: int
    offsets: frozenset[tuple[int, int]]
    moves: tuple[bool, bool]
    may_be_held: bool

    def spread(self, axis: int) -> int:
        return max(offset[axis] for offset in self.offsets) - min(offset[axis] for offset in self.offsets)

    def extents(self, patch: "Patch") -> tuple[int, int]:
        """The rows and the columns that a thread needs of it, for one offset."""
        return patch.rows if self.moves[0] else 1, patch.width if self.moves[1] else 1

    @property
    def is_held(self) -> bool:
        return self.may_be_held and len(self.offsets) > 1


@dataclass(frozen=True)
class Grid:
    """A sweep over so many `planes` of `rows` and `columns`. The other figures are those of one cell.

    `stored` has the size of each store. `moved` is the bytes of all the arrays, which the second cache may hold.
    `numbers` are the arrays of which every cell reads the same element, such as the flag of a loop that data ends.
    """

    planes: int
    rows: int
    columns: int
    operands: tuple[Operand, ...]
    stored: tuple[int, ...]
    moved: int
    instructions: float
    folds: int
    numbers: tuple[str, ...]
    has_vectors: bool = True

    @property
    def cells(self) -> int:
        return self.planes * self.rows * self.columns


@dataclass(frozen=True)
class Patch:
    """A block has `down` by `across` threads. Each has `rows` by `width` cells, in each of so many `passes`.

    It `holds` the neighbours in registers, or else loads each where it is read.
    """

    across: int
    down: int
    width: int
    rows: int = 1
    passes: int = 1
    holds: bool = False

    @property
    def columns(self) -> int:
        """Those of a block."""
        return self.across * self.width * self.passes


def grid_of(workload: Workload, nest: Sequence[Loop]) -> Grid:
    """The sweeps and folds in a perfect nest."""
    state, workload = workload.state, Workload(workload.state, workload.assumed_sizes())
    lengths = [workload.length(loop) if len(nest) > 1 else workload.iterations([loop.name]) for loop in nest]
    names = outer_names(nest)
    row, column = ["", *names][-2:]
    places = state.places_under(nest[0])
    bodies = tuple(substituted(state.statements[x.leaf.statement].body, in_loops(state, x)) for x in places)
    accesses = [access for body in bodies for access in accesses_of(body) if access.element]
    moving = [x for x in accesses if x.element and any(not at.variables.isdisjoint(names) for at in x.element.indices)]
    written = {access.array for access in accesses if access.writes}

    planes: dict[tuple[str, tuple[Index, ...]], set[tuple[int, int]]] = {}
    for element in (access.element for access in moving if access.element and not access.writes):
        cell = list(map(in_the_middle, element.indices, state.arrays[element.array].shape))
        corner = tuple(at - at.constant if at.variables & {row, column} else at for at in cell)
        down, along = (sum(at.constant for at in cell if name in at.variables) for name in (row, column))
        planes.setdefault((element.array, corner), set()).add((down, along))
    operands = []
    for (name, corner), offsets in planes.items():
        array, variables = state.arrays[name], {variable for at in corner for variable in at.variables}
        may_be_held = name not in written and _lies_along([corner[axis] for axis in array.memory_order], row, column)
        moves = row in variables, column in variables
        operands.append(Operand(name, array.dtype.itemsize, frozenset(offsets), moves, may_be_held))

    stored = tuple(
        element.dtype.itemsize for element in {access.element for access in moving if access.writes} if element
    )
    cells, folds = prod(lengths), len(written - {access.array for access in moving if access.writes})
    moved = sum(stored) * cells
    for name in {operand.array for operand in operands}:
        reached = cells * sum(operand.array == name for operand in operands)
        size = prod(workload.estimate(extent) for extent in state.arrays[name].shape)
        moved += min(reached, size) * state.arrays[name].dtype.itemsize
    *outer, rows, columns = [1, *lengths]
    instructions, varying = operations(bodies).instructions, written | {access.array for access in moving}
    from_data = {access.array for access in accesses if access.element and access.element.children}
    numbers = tuple(sorted({access.array for access in accesses} - varying - from_data))
    return Grid(prod(outer), rows, columns, tuple(operands), stored, moved, instructions, folds, numbers)


def _lies_along(subscripts: Sequence[Index], row: str, column: str) -> bool:
    """Whether the last of the subscripts counts the columns, and at most one other the rows."""
    *slower, last = (at.terms_in([row, column]) for at in subscripts)
    return last == index(column) and [at for at in slower if at.terms] in ([], [index(row)])


def patches(grid: Grid, device: Device, widest: int) -> Iterator[Patch]:
    """First the shapes that load each cell about once, and then for each size of block its best width of vectors."""
    warp = min(device.warp_size, device.threads_per_block)
    widths = [widest >> n for n in range(widest.bit_length())]
    blocks = list(dict.fromkeys(min(warps * warp, device.threads_per_block) for warps in BLOCK_WARPS))
    for rows in THREAD_ROWS if grid.rows > 1 else [1]:
        # A block with a fold is one warp, unless it has a single row: each row's result is then combined by shuffles.
        across = warp if grid.folds and rows > 1 else blocks[0 if rows == 1 else -1]
        patch = Patch(
            min(across, max(ceiling_power(ceil_div(grid.columns, widest)), warp)), 1, widest, rows, holds=True
        )
        fits = 2 * _held_registers(grid, patch) <= device.registers_per_thread
        is_short = rows * widest * grid.instructions <= MOST_INSTRUCTIONS
        if fits and is_short and rows <= grid.rows and any(operand.is_held for operand in grid.operands):
            yield _with_best_passes(grid, patch, device)

    def of_one_row(width: int, threads: int) -> Patch:
        across = min(ROW_CELLS // width, ceiling_power(ceil_div(grid.columns, width)))
        across = threads if grid.rows == 1 else warp if grid.folds else min(max(across, warp), threads)
        return Patch(across, threads // across, width)

    for threads in blocks:
        shapes = (_with_best_passes(grid, of_one_row(width, threads), device) for width in widths)
        yield min(shapes, key=lambda shape: sweep_seconds(grid, shape, device))


def best_patch(grid: Grid, device: Device, widest: int) -> Patch:
    return fastest(patches(grid, device, widest), lambda patch: sweep_seconds(grid, patch, device))


def flat_seconds(grid: Grid, device: Device, width: int, has_whole_rows: bool) -> float:
    """The time of a sweep whose rows are put end to end and cut into blocks, as those of any elementwise nest are.

    Its loads are vectors only if it `has_whole_rows` of the arrays that it reads.
    """
    flat = replace(grid, planes=1, rows=1, columns=grid.cells, has_vectors=has_whole_rows)
    return sweep_seconds(flat, Patch(gpu_time.usual_threads(device), 1, width), device)


def _with_best_passes(grid: Grid, patch: Patch, device: Device) -> Patch:
    """Longer chunks of a row leave fewer partial results, and make fewer threads."""
    if not grid.folds:
        return patch
    whole_row = ceil_div(grid.columns, patch.columns)
    counts = dict.fromkeys(ceil_div(whole_row, 1 << n) for n in range(whole_row.bit_length() + 1))
    shapes = (replace(patch, passes=passes) for passes in counts)
    return min(shapes, key=lambda shape: sweep_seconds(grid, shape, device))


def _held_registers(grid: Grid, patch: Patch) -> int:
    """All of a thread's loads are in flight together."""
    registers = grid.folds * patch.rows
    for operand in grid.operands:
        rows, width = operand.extents(patch)
        cells = rows * width * len(operand.offsets)
        if patch.holds and operand.is_held:
            cells = (rows + operand.spread(0)) * width + rows * operand.spread(1)
        registers += cells * ceil_div(operand.itemsize, 4)
    return registers


def sweep_seconds(grid: Grid, patch: Patch, device: Device) -> float:
    """The time of the sweep, and of folding its partial results, without that of their launches."""
    warp, threads, height = device.warp_size, patch.across * patch.down, patch.rows * patch.down
    chunks = ceil_div(grid.columns, patch.columns)
    blocks = grid.planes * ceil_div(grid.rows, height) * chunks
    warps = blocks * ceil_div(threads, warp)

    def lines(itemsize: int) -> int:
        """The passes over the first cache of one access to vectors."""
        return ceil_div(warp * patch.width * itemsize, LINE_BYTES)

    # These are of one warp in one pass.
    instructions = patch.rows * (patch.width * grid.instructions + _ACCESS * len(grid.stored))
    requests = patch.rows * sum(map(lines, grid.stored))
    from_cache = float(sum(grid.stored))  # The bytes of a cell.
    for operand in grid.operands:
        rows, width = operand.extents(patch)
        if patch.holds and operand.is_held:
            vectors, singles, halo = rows + operand.spread(0), 0, rows * operand.spread(1)
        else:
            aligned = len({down for down, _ in operand.offsets}) if grid.has_vectors else 0
            vectors, singles, halo = rows * aligned, rows * width * (len(operand.offsets) - aligned), 0
        instructions += _ACCESS * (vectors + singles) + (_ACCESS + _SHUFFLE) * halo
        # A load of one element of each vector takes twice the passes, as the estimate of a kernel has it.
        loads = vectors + singles * min(width, 2)
        requests += loads * (lines(operand.itemsize) if operand.moves[1] else 1) + 2 * halo
        sides = min(operand.spread(1), 2) * SECTOR_BYTES / patch.columns
        if operand.moves[1] and (operand.moves[0] or grid.rows == 1):
            fetches = 1 + operand.spread(0) / height if grid.has_vectors else len(operand.offsets)
            from_cache += operand.itemsize * fetches + sides

    is_cached = grid.moved <= gpu_time.cached_bytes(device)
    wait = gpu_time.CACHE_CYCLES if is_cached else gpu_time.MEMORY_CYCLES
    combining = _BUTTERFLY * bool(grid.folds)
    issued = _OPENING + patch.passes * instructions + _SHUFFLE * combining * grid.folds * patch.rows
    path = gpu_time.ISSUE_CYCLES * issued + patch.passes * wait + combining * gpu_time.NEAR_CYCLES
    demand = Demand(
        instructions=warps * issued,
        requests=warps * patch.passes * requests,
        cache_bytes=grid.cells * from_cache,
        memory_bytes=0 if is_cached else grid.moved,
        warp_cycles=warps * path,
        path_cycles=path,
        blocks=blocks,
    )
    registers = min(_SPARE_REGISTERS + _held_registers(grid, patch) * patch.holds, device.registers_per_thread)
    resident = gpu_time.resident_blocks(device, threads, registers) * ceil_div(threads, warp)
    seconds = gpu_time.time_of(demand, device, resident, gpu_time.multiprocessors_at_work(device, blocks)).seconds
    partials = grid.planes * grid.rows * chunks
    return seconds + grid.folds * _folding_seconds(partials, folding_threads(partials, device), device)


def folding_threads(partials: int, device: Device) -> int:
    """Those of the one block that folds so many partial results."""
    counts = [min(device.warp_size << n, device.threads_per_block) for n in range(device.warp_size.bit_length())]
    return min(counts, key=lambda threads: _folding_seconds(partials, threads, device))


def _folding_seconds(partials: int, threads: int, device: Device) -> float:
    """Each thread folds its share, and in the end the result of every warp."""
    each, warps = ceil_div(partials, threads), ceil_div(threads, device.warp_size)
    issued = _OPENING + (_ACCESS + 1) * each + _SHUFFLE * (_BUTTERFLY + warps)
    path = gpu_time.ISSUE_CYCLES * issued + ceil_div(each, LOADS_TOGETHER) * gpu_time.CACHE_CYCLES
    sectors = partials * 4 / SECTOR_BYTES
    demand = Demand(instructions=warps * issued, requests=sectors, path_cycles=path)
    return gpu_time.time_of(demand, device, warps, 1).seconds
