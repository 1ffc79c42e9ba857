"""Contractions whose factors a matrix instruction can take go to the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from polysched.auto.gpu.contractions import Contraction, Sum
from polysched.auto.nests import extent_of, merged
from polysched.auto.plan import Plan
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.tensor.factors import Factors, factors
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.expressions import Element, variables_of
from polysched.model.index import ONE
from polysched.model.instructions import COLUMNS, PANEL, ROWS
from polysched.model.state import State
from polysched.model.tree import statement_names

Pair = tuple[int, int]

# Rows and columns of a block, the best first. A smaller tile loads each factor more often, but makes more blocks.
TILES = (128, 128), (128, 64), (64, 64), (64, 32), (32, 32)
GROUP_TILES = (128, 256), (128, 128), (64, 128), (64, 64)
# With fewer rows, columns or terms than this, most of an instruction is padding.
LEAST = 8
# Stands for an extent with no example.
LONG = 4096


def map_tensor_cores(plan: Plan, found: Contraction) -> bool:
    """Map a contraction that has one loop of rows and one of columns. False leaves it to the general path."""
    state, one = plan.state, found.sums[0]
    if (matched := _matched(state, one)) is None or not matched.instruction.runs_on(state.device.architecture):
        return False
    batch, rows, columns, terms = (
        plan.estimate(extent_of(state, loops), LONG) if loops else 1
        for loops in (found.batch, found.rows, found.columns, one.depth[-1:])
    )
    if min(rows, columns, terms) < LEAST:
        return False
    otherwise = f"{one.statement} does not use the tensor cores"
    if not plan.reassociate or len(found.sums) > 1:
        why = "it shares its tiles with another sum" if plan.reassociate else "they would reorder its terms"
        plan.notes.append(f"{otherwise}: {why}.")
        return False

    if state.device.tensor_cores == "wgmma" and _map_groups(plan, found, matched, (batch, rows, columns)):
        return True
    # Symbolic sizes need both ways to copy, and addresses of 64 bits, which leave registers for fewer sums.
    symbolic = not extent_of(state, [*found.rows, *found.columns, *one.depth]).is_constant
    tile = _tile(plan, f"{one.statement}.tensor_tile", TILES[symbolic:], (batch, rows, columns), (ROWS, COLUMNS))
    most = 32 if symbolic else 128 if _needs_few_registers(state, found, matched) else 64
    warps = plan.choose(f"{one.statement}.tensor_warps", *(_warps(tile, sums) for sums in (most, 64, 32)))
    step = matched.instruction.depth
    depth = plan.choose(f"{one.statement}.tensor_depth", *(step * min(n, -(-terms // step)) for n in (2, 4)))
    room = state.device.shared_bytes // (sum(tile) * depth * matched.instruction.dtype.itemsize)
    stages = plan.choose(f"{one.statement}.tensor_stages", *(max(min(count, room), 2) for count in (3, 2, 4)))
    with plan.trying(otherwise) as trial:
        _map(plan, found, tile, warps=warps, depth=depth, stages=stages, instruction=matched.instruction.kind)
    return trial.succeeded


def _map_groups(plan: Plan, found: Contraction, matched: Factors, shape: tuple[int, int, int]) -> bool:
    """By `wgmma`, if tensor copies can fetch the factors."""
    name, tiles = found.sums[0].statement, GROUP_TILES[not _needs_few_registers(plan.state, found, matched) :]
    tile = _tile(plan, f"{name}.group_tile", tiles, shape, (PANEL, PANEL))
    stages = plan.choose(f"{name}.group_stages", 4, 3, 2)
    with plan.trying(f"{name} does not use wgmma") as trial:
        _map(plan, found, tile, stages=stages, instruction="wgmma")
    return trial.succeeded


def _tile(plan: Plan, name: str, tiles: Sequence[Pair], shape: tuple[int, int, int], grain: Pair) -> Pair:
    """The first that gives each multiprocessor a block, cut down to the product."""
    batch, rows, columns = shape
    most = -(-rows // grain[0]) * grain[0], -(-columns // grain[1]) * grain[1]
    fitted = [(min(m, most[0]), min(n, most[1])) for m, n in tiles]
    blocks = {(m, n): batch * -(-rows // m) * -(-columns // n) for m, n in fitted}
    enough = (tile for tile in fitted if blocks[tile] >= plan.state.device.multiprocessors)
    return plan.choose(name, next(enough, fitted[-1]), *fitted)


def _matched(state: State, one: Sum) -> Factors | None:
    """Halves always have an instruction. Other factors have one if the device is to round them to TF32."""
    summed = variables_of(one.update.term) - variables_of(one.update.target) - set(state.sizes.names)
    wanted = state.device.tensor_cores
    for kind in () if wanted == "none" else dict.fromkeys(("mma", wanted)):
        try:
            return factors(one.update, summed, kind)
        except IllegalSchedule:
            continue
    return None


def _map(plan: Plan, found: Contraction, tile: Pair, **options: object) -> None:
    (rows,), (columns,), (one,) = found.rows, found.columns, found.sums
    tiles, points = ([plan.new_name(f"{loop}.{part}") for loop in (rows, columns)] for part in ("tile", "point"))
    plan.take("tile", {rows: tile[0], columns: tile[1]}, why="A block loads each factor once for a whole tile of sums.")
    blocks = merged(plan, [*found.batch, *tiles], "One axis of blocks covers the tiles.")
    plan.take("bind", {blocks: "block.x"}, why="The tiles are independent.")
    why = f"The terms of {one.statement} are products that a matrix instruction computes."
    plan.take("tensorize", *points, one.depth[0], why=why, **options)
    target = plan.state.arrays[one.update.target.array]
    if len(statement_names(plan.state.loop(blocks))) > 1:
        why = f"The statements around the sum find {target.name} in registers."
        plan.take("stage", target.name, scope="register", at=blocks, why=why)


def _warps(tile: Pair, most_sums: int) -> Pair:
    """Halve the longer side of a warp's part, until its threads hold few enough sums and there are four warps."""
    warps, parts = [1, 1], list(tile)
    while parts[0] * parts[1] > 32 * most_sums or warps[0] * warps[1] < 4:
        sides = [side for side in (1, 0) if parts[side] > ROWS]
        if not sides:
            break
        side = max(sides, key=parts.__getitem__)
        warps[side], parts[side] = warps[side] * 2, -(-parts[side] // 2)
    return warps[0], warps[1]


def _needs_few_registers(state: State, found: Contraction, matched: Factors) -> bool:
    """Whether the factors go straight to shared memory, and nothing but the sums is alive while they are multiplied."""

    def is_aligned(element: Element) -> bool:
        array = state.arrays[element.array]
        steps = [state.sizes.ranges.divisor(stride * array.dtype.itemsize) for stride in array.strides if stride != ONE]
        return ONE in array.strides and not any(step % VECTOR_BYTES for step in (*steps, array.misalignment))

    names = statement_names(state.loop(found.rows[0]))
    earlier = [state.statements[name] for name in names[: names.index(found.sums[0].statement)]]
    written = {access.array for name in names for access in state.statements[name].accesses if access.writes}
    return (
        all(isinstance(factor, Element) and is_aligned(factor) for factor in matched.pair)
        and all(access.writes for statement in earlier for access in statement.accesses)
        and len(written) <= 2
    )
