"""Map a nest whose writes through an index commute.

- Where a block has many terms for few elements, it takes a long chunk of them and has bins in shared memory.
- Along ragged rows, a team of lanes takes each row.
- Where a term is a run of columns, neighbouring lanes take neighbouring columns, and each lane several.
- Otherwise neighbouring threads take neighbouring terms.
"""

from itertools import takewhile
from math import prod

from polysched.analysis.access_patterns import full_width
from polysched.analysis.accumulation import accumulators
from polysched.analysis.scatters.writes import commuting_operator, elected_arrays, indexed_arrays, scatters_into
from polysched.analysis.segments import needs_exit
from polysched.analysis.spans import outer_names
from polysched.auto.gpu.nest_orders import order_for_memory
from polysched.auto.gpu.reductions.segments import lanes_for
from polysched.auto.nests import Nest
from polysched.auto.plan import Plan
from polysched.cost.gpu_time import SECTOR_BYTES, usual_threads
from polysched.cost.integers import ceil_div, ceiling_power, floor_power, round_up
from polysched.cost.shapes.bins import Binned, bin_shape, terms_in_flight, threads_with_bins
from polysched.cost.workload import UNKNOWN_EXTENT
from polysched.lower.gpu.atomics import bin_type
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.atomics import Seldom
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.tree import Leaf, Loop, chain, loops, parts_of, statement_names
from polysched.passes.loops.flatten import flattened
from polysched.passes.loops.merge import as_one_loop

# A thread's columns of a term are written out, so this limits the length of the code.
COLUMNS = 8
# The counts of so many terms fit bins of 32 bits, and so do sums of bytes.
LONGEST_CHUNK = 1 << 20


def map_atomically(plan: Plan, name: str) -> None:
    top = plan.state.loop(name)
    found = (find(plan.state, top) for find in (indexed_arrays, elected_arrays, accumulators))
    arrays = dict.fromkeys(array for some in found for array in some)
    if arrays:
        plan.take("atomic", name, *arrays, why="No order of these writes changes a result.")
    _map(plan, name, list(arrays))


def _map(plan: Plan, name: str, arrays: list[str]) -> None:
    state, top = plan.state, plan.state.loop(name)
    nest = chain(top)
    if any(needs_exit(state, loop) for loop in loops(top)):
        _map_ragged(plan, top)
    elif not all(isinstance(part, Leaf) for part in parts_of(nest[-1].child)):
        for part in plan.take("distribute", name, why="Each depth of the nest gets threads of its own.")["parts"]:
            _map(plan, part, arrays)
    else:
        names, statement = tuple(loop.name for loop in nest), statement_names(top)[0]
        plan.take_first(order_for_memory(plan, Nest((), name, names, (), True)))
        nest = list(plan.state.places_of(statement)[0].loops[-len(nest) :])
        own = [array for array in arrays if scatters_into(plan.state, nest[0], array)]
        with plan.trying(f"The updates of {', '.join(own)} get no bins in shared memory"):
            has_bins = any(_map_with_bins(plan, nest, depth, own) for depth in range(len(nest)))
            if has_bins or _map_by_columns(plan, nest, own):
                return
        _map_plainly(plan, nest, own)


def _map_ragged(plan: Plan, top: Loop) -> None:
    state = plan.state
    rows = [loop.name for loop in takewhile(lambda loop: not needs_exit(state, loop), chain(top))]
    innermost = loops(top)[-1]
    lanes = min(ceiling_power(plan.length(innermost)), state.device.warp_size)
    if needs_exit(state, innermost):
        lanes = lanes_for(plan, top)
    team = [max(usual_threads(state.device) // lanes, 1), lanes]
    why = f"{lanes} lanes of a warp go along each row, for as long as that row is."
    plan.take("map_rows", *rows, block=team, thread=team, step=[1, 1], why=why)


def _map_with_bins(plan: Plan, nest: list[Loop], depth: int, arrays: list[str]) -> bool:
    """Give the loops before `depth` to blocks, and the others in chunks. False, with no step, if bins do not pay."""
    state, batch, inner = plan.state, nest[:depth], nest[depth:]
    itemsizes = _bin_sizes(state, nest[0], arrays)
    bins, room = {}, state.device.shared_bytes
    for array, itemsize in itemsizes.items():
        if (count := _bins(plan, inner[0], array, inner)) * itemsize <= room:
            bins[array], room = count, room - round_up(count * itemsize, VECTOR_BYTES)
    if not bins or not _is_rectangle(state, inner):
        return False
    threads, (step, itemsize) = threads_with_bins(state.device), full_width(state, inner[-1])
    most, terms = max(bins.values()), plan.iterations(loop.name for loop in inner)
    bin_bytes = ceil_div(sum(round_up(bins[array] * itemsizes[array], VECTOR_BYTES) for array in bins), most)
    while step > 1 and terms < threads * step:
        step //= 2
    together = _lanes_in_a_sector(plan, inner[-1], list(bins), bin_bytes)
    work = Binned(prod(map(plan.length, batch)), terms, itemsize, most, bin_bytes, step, together)
    if (shape := bin_shape(work, state.device)) is None:
        return False

    name = _flattened(plan, inner)
    made = plan.take("split", name, min(shape.chunk, LONGEST_CHUNK), why="A block takes a chunk of the terms.")
    factors = {"block": [1, threads * step * shape.virtual], "thread": [1, threads], "step": [1, step]}
    why = "Its threads go through the chunk together."
    (block,) = plan.take("map_rows", *(loop.name for loop in batch), *made["outer"], why=why, **factors)["block"]
    for array, count in bins.items():
        why = f"A block has many terms for each element of {array}, and updates that in global memory only once."
        plan.take("share_bins", array, at=block, bins=count, copies=shape.copies, why=why)
    return True


def _map_by_columns(plan: Plan, nest: list[Loop], arrays: list[str]) -> bool:
    """Give a block only as many columns as it has room for the bins of. False, with no step, if that does not pay."""
    state, device, itemsizes = plan.state, plan.state.device, _bin_sizes(plan.state, nest[0], arrays)
    if len(nest) != 2 or not itemsizes or not all(_is_column(state, nest[1], [array]) for array in itemsizes):
        return False
    terms, columns = map(plan.length, nest)
    rows = max(_bins(plan, nest[0], array, nest[:1]) for array in itemsizes)
    (step, itemsize), threads = full_width(state, nest[1]), threads_with_bins(device)
    width = min(floor_power(device.shared_bytes // (rows * sum(itemsizes.values()))), floor_power(columns), threads)
    if width * itemsize < SECTOR_BYTES:
        return False
    step = min(step, width)
    side_by_side = threads * step // width
    bin_bytes = sum(itemsizes.values())
    together = _lanes_in_a_sector(plan, nest[1], list(itemsizes), bin_bytes)
    work = Binned(ceil_div(columns, width), terms * width, itemsize, rows * width, bin_bytes, step, together)
    if (shape := bin_shape(work, device)) is None:
        return False

    why = f"The bins of {width} columns fit shared memory, so a block takes those of a chunk of the terms."
    made = plan.take("tile", {nest[0].name: min(shape.chunk // width, LONGEST_CHUNK), nest[1].name: width}, why=why)
    (terms_loop, columns_loop), why = made["point"], "Its threads go through the chunk together."
    split = plan.take("split", terms_loop, shape.virtual * side_by_side, why=why)
    virtual = plan.take("split", split["inner"][0], side_by_side, why=why)
    lanes = plan.take("split", columns_loop, step, why=why)
    (block,) = plan.take("merge", *made["tile"], why=why)["merged"]
    axes = {
        block: "block.x",
        virtual["outer"][0]: "vthread",
        virtual["inner"][0]: "thread.y",
        lanes["outer"][0]: "thread.x",
    }
    plan.take("bind", axes, why=why)
    plan.take("vectorize", lanes["inner"][0], step, why=why)
    for array in itemsizes:
        why = f"A block has many terms for each element of {array}, and updates that in global memory only once."
        plan.take("share_bins", array, at=block, bins=rows * width, copies=shape.copies, why=why)
    return True


def _lanes_in_a_sector(plan: Plan, innermost: Loop, arrays: list[str], bin_bytes: int) -> int:
    """Those that update one sector together, since they take neighbouring columns."""
    if not _is_column(plan.state, innermost, arrays):
        return 1
    return max(min(plan.length(innermost), SECTOR_BYTES // bin_bytes), 1)


def _bin_sizes(state: State, top: Loop, arrays: list[str]) -> dict[str, int]:
    """The bytes of a bin, for each array that may have some."""
    found = {}
    for array in arrays:
        if (operator := commuting_operator(state, top, array)) not in ("store", "alone"):
            terms = [one.update.term for one in scatters_into(state, top, array).values() if one.update]
            found[array] = bin_type(state, array, terms, operator, LONGEST_CHUNK).itemsize
    return found


def _bins(plan: Plan, top: Loop, array: str, running: list[Loop]) -> int:
    """The elements that the `running` loops may update. Of a symbolic number, those that are to get a bin."""
    state, count = plan.state, 1
    targets = [one.in_loops(state, place).target for place, one in scatters_into(state, top, array).items()]
    moving = set(outer_names(running))
    for extent, *subscripts in zip(state.arrays[array].shape, *(target.subscripts for target in targets), strict=True):
        first = subscripts[0]
        if not isinstance(first, Index) or len(set(subscripts)) > 1 or not moving.isdisjoint(first.variables):
            count *= (
                max(extent.constant, 1) if extent.is_constant else ceiling_power(plan.estimate(extent, UNKNOWN_EXTENT))
            )
    return count


def _map_plainly(plan: Plan, nest: list[Loop], arrays: list[str]) -> None:
    state, device = plan.state, plan.state.device
    threads, count = usual_threads(device), prod(map(plan.length, nest))
    itemsize = min((state.arrays[array].dtype.itemsize for array in arrays), default=SECTOR_BYTES)
    columns, fewest = plan.length(nest[-1]), min(max(SECTOR_BYTES // itemsize, COLUMNS), threads)
    if len(nest) > 1 and _is_column(state, nest[-1], arrays) and columns >= 2 * fewest:
        lanes = min(max(floor_power(columns // COLUMNS), fewest), threads)
        each = min(ceil_div(columns, lanes), COLUMNS)
        rows = threads // lanes
        # Its columns are loads in flight already, unless most terms load nothing but their index.
        virtual = terms_in_flight(count // each, threads, device) if _is_mostly_idle(state, nest[0], arrays) else 1
        block = [rows * virtual, lanes * each]
        factors = {"block": block, "thread": [rows, lanes], "step": [1, 1]}
        why = f"A thread looks an index up once for {each} columns."
        plan.take("map_elementwise", loop=nest[0].name, why=why, **factors)
        return
    name = _flattened(plan, nest) if _is_rectangle(state, nest) else nest[0].name
    count = plan.iterations([name]) if len(nest) == 1 else count
    virtual = terms_in_flight(count, threads, device)
    why = "Neighbouring threads take neighbouring terms."
    plan.take("map_elementwise", block=threads * virtual, thread=threads, step=1, loop=name, why=why)


def _is_mostly_idle(state: State, top: Loop, arrays: list[str]) -> bool:
    scatters = (one for array in arrays for one in scatters_into(state, top, array).values())
    return all(any(isinstance(test, Seldom) for test in one.conditions) for one in scatters)


def _is_column(state: State, loop: Loop, arrays: list[str]) -> bool:
    """Whether the loop moves a subscript that does not depend on data."""
    (variable,) = outer_names([loop])
    found = (pair for array in arrays for pair in scatters_into(state, loop, array).items())
    return any(variable in at.variables for place, one in found for at in one.in_loops(state, place).target.indices)


def _is_rectangle(state: State, nest: list[Loop]) -> bool:
    state, name = as_one_loop(state, [loop.name for loop in nest])
    return len(nest) == 1 or flattened(state, state.loop(name)) is not None


def _flattened(plan: Plan, nest: list[Loop]) -> str:
    if len(nest) == 1:
        return nest[0].name
    return plan.take("flatten", *(loop.name for loop in nest), why="A block's terms may then end anywhere in a row.")[
        "merged"
    ][0]
