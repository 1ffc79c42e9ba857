"""Contractions whose factors a matrix instruction can take go to the tensor cores."""

from collections.abc import Callable, Sequence

from polysched.analysis.alignment import is_aligned
from polysched.analysis.contractions import Contraction, Sum
from polysched.auto.nests import accesses_under, merged
from polysched.auto.plan import Candidate, Candidates, Plan, recognised
from polysched.cost.integers import ceil_div, round_up
from polysched.cost.shapes.product_tiles import LEAST, Pair, Shape, tensor_seconds
from polysched.cost.workload import UNKNOWN_EXTENT, extent_of
from polysched.lower.gpu.tensor.factors import Factors, factors
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.expressions import Element, variables_of
from polysched.model.index import ONE, ZERO
from polysched.model.instructions import COLUMNS, PANEL, ROWS
from polysched.model.state import State
from polysched.model.tree import statement_names

# The candidates for a block's rows and columns. A smaller tile loads each factor more often, but makes more blocks.
TILES = (128, 128), (128, 64), (64, 64), (64, 32), (32, 32)
GROUP_TILES = (128, 256), (128, 128), (64, 128), (64, 64)


def map_tensor_cores(plan: Plan, found: Contraction) -> Candidates:
    """For a contraction that has one loop of rows and one of columns: `wgmma` if the device has it, and then `mma`."""
    state, one = plan.state, found.sums[0]
    if (matched := _matched(state, one)) is None or not matched.instruction.runs_on(state.device.architecture):
        return
    batch, rows, columns = (plan.iterations(loops) for loops in (found.batch, found.rows, found.columns))
    shape = Shape(batch, rows, columns, plan.iterations(one.depth[-1:], UNKNOWN_EXTENT))
    if min(shape.rows, shape.columns, terms := shape.depth) < LEAST:
        return
    otherwise = f"{one.statement} does not use the tensor cores"
    if not plan.state.reassociate or len(found.sums) > 1:
        why = "it shares its tiles with another sum" if plan.state.reassociate else "they would reorder its terms"
        plan.note(f"{otherwise}: {why}.")
        return

    is_lean = _needs_few_registers(state, found, matched)
    if state.device.tensor_cores == "wgmma":  # It is refused unless tensor copies can fetch the factors.
        tiles = GROUP_TILES if is_lean else GROUP_TILES[1:]
        tile = plan.choose(f"{one.statement}.group_tile", *_ranked(state, matched, tiles, shape, (PANEL, PANEL)))
        stages = plan.choose(f"{one.statement}.group_stages", 4, 3, 2)
        yield Candidate(f"{one.statement} does not use wgmma", _map, found, tile, stages=stages, instruction="wgmma")

    # Symbolic sizes need both ways to copy, and addresses of 64 bits, which leave registers for fewer sums.
    symbolic = not extent_of(state, [*found.rows, *found.columns, *one.depth]).is_constant
    tile = plan.choose(f"{one.statement}.tensor_tile", *_ranked(state, matched, TILES[symbolic:], shape))
    # So does anything else that is alive beside the sums. A thread that held more would spill.
    most = 32 if symbolic else 128 if is_lean else 64
    warps = plan.choose(
        f"{one.statement}.tensor_warps", *(_warps(tile, sums * state.device.warp_size) for sums in (most, 64, 32))
    )
    step = matched.instruction.depth
    depth = plan.choose(f"{one.statement}.tensor_depth", *(step * min(n, ceil_div(terms, step)) for n in (2, 4)))
    room = state.device.shared_bytes // (sum(tile) * depth * matched.instruction.dtype.itemsize)
    stages = plan.choose(f"{one.statement}.tensor_stages", *(max(min(count, room), 2) for count in (3, 2, 4)))
    kind = matched.instruction.kind
    yield Candidate(otherwise, _map, found, tile, warps=warps, depth=depth, stages=stages, instruction=kind)


def tensor_timing(state: State, one: Sum, shape: Shape) -> Callable[[Shape], float] | None:
    """If the sum is one for the tensor cores, the seconds that they take for a shape, in its best tile."""
    matched = _matched(state, one)
    if matched is None or not matched.instruction.runs_on(state.device.architecture):
        return None
    if min(shape.rows, shape.columns, shape.depth) < LEAST:
        return None
    itemsize = matched.instruction.dtype.itemsize
    return lambda cut: tensor_seconds(cut, _ranked(state, matched, TILES, cut)[0], itemsize, state.device)


def _ranked(
    state: State, matched: Factors, tiles: Sequence[Pair], shape: Shape, grain: Pair = (ROWS, COLUMNS)
) -> list[Pair]:
    """The tiles, cut down to the product, the fastest first."""
    most = round_up(shape.rows, grain[0]), round_up(shape.columns, grain[1])
    fitted = [(min(rows, most[0]), min(columns, most[1])) for rows, columns in tiles]
    itemsize = matched.instruction.dtype.itemsize
    return sorted(fitted, key=lambda tile: tensor_seconds(shape, tile, itemsize, state.device))


def _matched(state: State, one: Sum) -> Factors | None:
    """Halves always have an instruction. Other factors have one if the device is to round them to TF32."""
    summed = variables_of(one.update.term) - variables_of(one.update.target) - set(state.sizes.names)
    wanted = state.device.tensor_cores
    for kind in () if wanted == "none" else dict.fromkeys(("mma", wanted)):
        if found := recognised(factors, one.update, summed, kind):
            return found
    return None


def _map(plan: Plan, /, found: Contraction, tile: Pair, **options: object) -> None:
    (rows,), (columns,), (one,) = found.rows, found.columns, found.sums
    why = "A block loads each factor once for a whole tile of sums."
    made = plan.take("tile", {rows: tile[0], columns: tile[1]}, why=why)
    blocks = merged(plan, [*found.batch, *made["tile"]], "One axis of blocks covers the tiles.")
    plan.take("bind", {blocks: "block.x"}, why="The tiles are independent.")
    why = f"The terms of {one.statement} are products that a matrix instruction computes."
    plan.take("tensorize", *made["point"], one.depth[0], why=why, **options)
    target = plan.state.arrays[one.update.target.array]
    if len(statement_names(plan.state.loop(blocks))) > 1:
        why = f"The statements around the sum find {target.name} in registers."
        plan.take("stage", target.name, scope="register", at=blocks, why=why)


def _warps(tile: Pair, most_sums: int) -> Pair:
    """Halve the longer side of a warp's part, until it has few enough sums and each of four schedulers has a warp."""
    warps, parts = [1, 1], list(tile)
    while parts[0] * parts[1] > most_sums or warps[0] * warps[1] < 4:
        sides = [side for side in (1, 0) if parts[side] > ROWS]
        if not sides:
            break
        side = max(sides, key=parts.__getitem__)
        warps[side], parts[side] = warps[side] * 2, ceil_div(parts[side], 2)
    return warps[0], warps[1]


def _needs_few_registers(state: State, found: Contraction, matched: Factors) -> bool:
    """Whether the factors go straight to shared memory, and nothing but the sums is alive while they are multiplied."""

    def has_aligned_rows(element: Element) -> bool:
        array = state.arrays[element.array]
        steps, width = [stride for stride in array.strides if stride != ONE], VECTOR_BYTES // array.dtype.itemsize
        return ONE in array.strides and is_aligned(array, ZERO, state.sizes.ranges, width, steps)

    names = statement_names(state.loop(found.rows[0]))
    earlier = [state.statements[name] for name in names[: names.index(found.sums[0].statement)]]
    written = {access.array for access in accesses_under(state, state.loop(found.rows[0])) if access.writes}
    go_straight = all(isinstance(factor, Element) and has_aligned_rows(factor) for factor in matched.pair)
    loads_nothing_first = all(access.writes for statement in earlier for access in statement.accesses)
    return go_straight and loads_nothing_first and len(written) <= 2
