"""Contractions whose factors a matrix instruction can take go to the tensor cores."""

from collections.abc import Callable, Collection, Sequence

from polysched.analysis.alignment import is_aligned
from polysched.analysis.contractions import Contraction, Sum
from polysched.analysis.folds import Update
from polysched.analysis.spans import in_loops, loop_spans, outer_names
from polysched.auto.nests import accesses_under, merged
from polysched.auto.plan import Candidate, Candidates, Plan, recognised
from polysched.cost.gpu_time import PLAIN_REGISTERS, resident_blocks
from polysched.cost.integers import ceil_div, round_up
from polysched.cost.shapes.product_tiles import LEAST, Pair, Shape, row_group, tensor_seconds
from polysched.cost.workload import UNKNOWN_EXTENT, extent_of
from polysched.lower.gpu.tensor.factors import Factors, factors
from polysched.lower.gpu.tensor.pieces import pieces_of
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.device import Device
from polysched.model.dtypes import HALVES
from polysched.model.expressions import Element, Expression, substitute, variables_of
from polysched.model.index import ONE, ZERO, Index, index
from polysched.model.instructions import COLUMNS, PANEL, ROWS, UNUSABLE_SHARED_BYTES, WARPS_IN_A_GROUP
from polysched.model.state import State
from polysched.model.tree import Loop, parts_of, statement_names

# The candidates for a block's rows and columns. A smaller tile loads each factor more often, but makes more blocks.
TILES = (128, 128), (128, 64), (64, 64), (64, 32), (32, 32)
GROUP_TILES = (128, 256), (128, 128), (64, 128), (64, 64)


def map_tensor_cores(plan: Plan, found: Contraction) -> Candidates:
    """For a contraction that has one loop of rows and one of columns: `wgmma` if the device has it, and then `mma`."""
    state, one, device = plan.state, found.sums[0], plan.state.device
    products = [matched for each in found.sums if (matched := _matched(state, each))]
    batch, rows, columns = (plan.iterations(loops) for loops in (found.batch, found.rows, found.columns))
    terms = min(plan.iterations(each.depth[-1:], UNKNOWN_EXTENT) for each in found.sums)
    if not products or min(rows, columns, terms) < LEAST:
        return
    otherwise = f"{one.statement} does not use the tensor cores"
    are_alike = len(products) == len(found.sums) and len({matched.instruction for matched in products}) == 1
    if not state.reassociate or not are_alike:
        why = "it shares its tiles with a sum of another kind" if state.reassociate else "they would reorder its terms"
        plan.note(f"{otherwise}: {why}.")
        return

    # Products side by side take as many registers as one with all their columns, and are ranked as that.
    matched, count = products[0], len(products)
    shape, is_lean = Shape(batch, rows, columns * count, terms), _needs_few_registers(state, found, products)
    operands, itemsize = _operand_counts(state, found), matched.instruction.dtype.itemsize

    has_constant_rows = extent_of(state, found.rows).is_constant

    def ranked(tiles: Sequence[Pair], grain: Pair) -> list[Pair]:
        together = _ranked(state, matched, tiles, shape, (grain[0], grain[1] * count))
        return [(height, max(width // count // grain[1], 1) * grain[1]) for height, width in together]

    def stage_bytes(tile: Pair, depth: int) -> int:
        return (operands[0] * tile[0] + operands[1] * tile[1]) * depth * itemsize

    if device.tensor_cores == "wgmma":  # It is refused unless tensor copies can fetch the factors.
        tiles = GROUP_TILES if is_lean else GROUP_TILES[1:]
        tile = plan.choose(f"{one.statement}.group_tile", *ranked(tiles, (PANEL, PANEL)))
        room = (device.resident_shared_bytes - 2 * UNUSABLE_SHARED_BYTES) // stage_bytes(tile, PANEL)
        stages = plan.choose(f"{one.statement}.group_stages", *(max(min(n, room), 2) for n in (4, 3, 2)))
        blocks = _resident_groups(tile, stages * stage_bytes(tile, PANEL), device) * device.multiprocessors
        options = {
            "stages": stages,
            "instruction": "wgmma",
            "blocks": plan.choose(f"{one.statement}.turns", blocks, None),
        }
        group = row_group(shape, (tile[0], tile[1] * count), itemsize, device) if has_constant_rows else 1
        yield Candidate(f"{one.statement} does not use wgmma", _map, found, tile, group, **options)

    # Symbolic sizes need both ways to copy, and addresses of 64 bits, which leave registers for fewer sums.
    symbolic = not extent_of(state, [*found.rows, *found.columns, *one.depth]).is_constant
    tile = plan.choose(f"{one.statement}.tensor_tile", *ranked(TILES[symbolic:], (ROWS, COLUMNS)))
    # So does anything else that is alive beside the sums. A thread that held more would spill.
    most = 32 if symbolic else 128 if is_lean else 64
    warps = plan.choose(
        f"{one.statement}.tensor_warps", *(_warps(tile, sums * device.warp_size // count) for sums in (most, 64, 32))
    )
    step = matched.instruction.depth
    depth = plan.choose(f"{one.statement}.tensor_depth", *(step * min(n, ceil_div(terms, step)) for n in (2, 4)))
    room = device.shared_bytes // stage_bytes(tile, depth)
    stages = plan.choose(f"{one.statement}.tensor_stages", *(max(min(n, room), 2) for n in (3, 2, 4)))
    kind = matched.instruction.kind
    yield Candidate(otherwise, _map, found, tile, warps=warps, depth=depth, stages=stages, instruction=kind)


def tensor_timing(state: State, one: Sum, shape: Shape) -> Callable[[Shape], float] | None:
    """If the sum is one for the tensor cores, the seconds that they take for a shape, in its best tile."""
    if (matched := _matched(state, one)) is None or min(shape.rows, shape.columns, shape.depth) < LEAST:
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


def matched_factors(state: State, update: Update, summed: Collection[str], may_split: bool = False) -> Factors | None:
    """Halves always have an instruction. Other factors have one if the device is to round them to TF32."""
    wanted = state.device.tensor_cores
    for kind in () if wanted == "none" else dict.fromkeys(("mma", wanted)):
        if found := recognised(factors, update, set(summed), kind, may_split):
            is_square = found.pair[0] is found.pair[1]
            return found if found.instruction.runs_on(state.device.architecture) and not is_square else None
    return None


def _matched(state: State, one: Sum) -> Factors | None:
    summed = variables_of(one.update.term) - variables_of(one.update.target) - set(state.sizes.names)
    return matched_factors(state, one.update, summed)


def _share_terms(state: State, found: Contraction) -> bool:
    """Whether one loop can take the terms of all the sums."""
    spans = [loop_spans(state, state.loop(one.depth[0])) for one in found.sums]
    return all(len(one.depth) == 1 for one in found.sums) and all(own == spans[0] for own in spans)


def _operand_counts(state: State, found: Contraction) -> Pair:
    """The tiles of rows and of columns in a stage. Sums that share their terms have a common operand there once."""
    if not _share_terms(state, found):
        return len(found.sums), len(found.sums)
    sides: tuple[set[object], set[object]] = set(), set()
    for one in found.sums:
        iterators = in_loops(state, state.places_of(one.statement)[0])
        terms = dict.fromkeys(outer_names([state.loop(one.depth[0])]), index("@term"))
        for side, loads in zip(sides, (one.left, one.right), strict=True):
            side.add(tuple(substitute(substitute(load, iterators), terms) for load in loads))
    return len(sides[0]), len(sides[1])


def _resident_groups(tile: Pair, shared_bytes: int, device: Device) -> int:
    """The blocks that a multiprocessor holds. One with several groups of warps shares out all of its registers."""
    threads, shared = (WARPS_IN_A_GROUP + 1) * device.warp_size, shared_bytes + UNUSABLE_SHARED_BYTES
    registers = tile[1] + PLAIN_REGISTERS
    return 1 if tile[0] > ROWS * WARPS_IN_A_GROUP else max(resident_blocks(device, threads, registers, shared), 1)


def _map(plan: Plan, /, found: Contraction, tile: Pair, group: int = 1, **options: object) -> None:
    (rows,), (columns,), terms = found.rows, found.columns, [one.depth[0] for one in found.sums]
    if options["instruction"] == "wgmma":
        assume_aligned_rows(plan, [*terms, columns, rows])
    if len(terms) > 1 and _share_terms(plan.state, found):
        terms = [_fused_terms(plan, terms)]
    why = "A block loads each factor once for a whole tile of sums."
    made = plan.take("tile", {rows: tile[0], columns: tile[1]}, why=why)
    tiles = list(made["tile"])
    if group > 1:
        why = "The blocks that run together cover a patch of tiles, whose factors they share through the cache."
        parts = plan.take("split", tiles[0], group, why=why)
        tiles = [*parts["outer"], tiles[1], *parts["inner"]]
        plan.take("reorder", *tiles, why=why)
    blocks = merged(plan, [*found.batch, *tiles], "One axis of blocks covers the tiles.")
    plan.take("bind", {blocks: "block.x"}, why="The tiles are independent.")
    why = f"The terms of {found.sums[0].statement} are products that a matrix instruction computes."
    plan.take("tensorize", *made["point"], terms if len(terms) > 1 else terms[0], why=why, **options)
    targets = dict.fromkeys(one.update.target.array for one in found.sums)
    if len(statement_names(plan.state.loop(blocks))) > 1:
        why = f"The statements around the sum find {', '.join(targets)} in registers."
        plan.take("stage", *targets, scope="register", at=blocks, why=why)


def _fused_terms(plan: Plan, terms: Sequence[str]) -> str:
    """One loop in place of `terms`. Of the statements between them, those that need no finished sum go first."""
    state, why = plan.state, "The sums go through their terms together, and share the loads of a common factor."
    parts = parts_of(state.places_under(state.loop(terms[0]))[0].loops_above(state.loop(terms[0]))[-1].child)
    late = set[str]()
    for part in parts[parts.index(state.loop(terms[0])) : parts.index(state.loop(terms[-1]))]:
        accesses = accesses_under(state, part)
        if isinstance(part, Loop) or any(access.array in late for access in accesses):
            late |= {access.array for access in accesses if access.writes}
        else:
            plan.take("move", statement_names(part)[0], before=terms[0], why=why)
    plan.take("fuse", *terms, why=why)
    return terms[0]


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


def can_be_boxes(plan: Plan, factor: Expression) -> bool:
    """Whether it is an element of an array whose rows are aligned, as a tensor copy needs, or are so in the example."""
    if not isinstance(factor, Element) or factor.children:
        return False
    return _has_aligned_rows(plan.state, factor) or _aligned_length(plan, factor) is not None


def assume_aligned_rows(plan: Plan, loops: Sequence[str]) -> None:
    """Where one of `loops` runs along rows of a symbolic length that is whole vectors in the example, require that."""
    for loop in loops:
        for access in accesses_under(plan.state, plan.state.loop(loop)):
            element = access.element
            if (
                element is None
                or element.dtype not in HALVES
                or access.writes
                or _has_aligned_rows(plan.state, element)
            ):
                continue
            if _aligned_length(plan, element) == extent_of(plan.state, [loop]):
                why = f"The rows of {element.array} then start at multiples of {VECTOR_BYTES} bytes."
                plan.take("assume", loop, multiple=VECTOR_BYTES // element.dtype.itemsize, why=why)


def _aligned_length(plan: Plan, element: Element) -> Index | None:
    """The length of the array's rows, if it is symbolic, and whole vectors in the example."""
    array = plan.state.arrays[element.array]
    lengths = [n for n, stride in zip(array.shape, array.strides, strict=True) if stride == ONE and not n.is_constant]
    is_whole = (
        lengths and plan.knows(lengths[0]) and plan.estimate(lengths[0]) * array.dtype.itemsize % VECTOR_BYTES == 0
    )
    return lengths[0] if is_whole else None


def _has_aligned_rows(state: State, element: Element) -> bool:
    array = state.arrays[element.array]
    steps, width = [stride for stride in array.strides if stride != ONE], VECTOR_BYTES // array.dtype.itemsize
    return ONE in array.strides and is_aligned(array, ZERO, state.sizes.ranges, width, steps)


def _needs_few_registers(state: State, found: Contraction, products: Sequence[Factors]) -> bool:
    """Whether the factors go straight to shared memory, and nothing but the sums is alive while they are multiplied."""
    names = statement_names(state.loop(found.rows[0]))
    earlier = [state.statements[name] for name in names[: names.index(found.sums[0].statement)]]
    written = {access.array for access in accesses_under(state, state.loop(found.rows[0])) if access.writes}
    pieces = [pieces_of(factor) for matched in products for factor in matched.pair]
    go_straight = all(some and all(_has_aligned_rows(state, piece.element) for piece in some) for some in pieces)
    loads_nothing_first = all(access.writes for statement in earlier for access in statement.accesses)
    return go_straight and loads_nothing_first and len(written) <= len(products) + 1
