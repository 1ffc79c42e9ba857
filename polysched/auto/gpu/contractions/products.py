"""The strategy for contractions: register tiles, panels of operands and a pipeline, after a split of a long depth."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.contractions import Contraction, Sum, contraction, sum_at
from polysched.analysis.liveness import users
from polysched.analysis.regrouping import may_regroup
from polysched.auto.nests import Nest, accesses_under, nests
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.auto.strategy import run
from polysched.cost.gpu_time import spare_instructions
from polysched.cost.integers import ceil_div, round_up
from polysched.cost.shapes.product_tiles import (
    CHUNK_GRAIN,
    LEAST,
    Needs,
    Shape,
    Tile,
    best_chunks,
    best_seconds,
    repays_padding,
    tiles,
)
from polysched.cost.workload import UNKNOWN_EXTENT, extent_of
from polysched.model.arrays import VECTOR_BYTES, Array, magnitude
from polysched.model.dtypes import HALVES
from polysched.model.expressions import Element
from polysched.model.index import ONE, TRUE, ZERO, Index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, chain, parts_of, statement_names
from polysched.passes.rewrites.shared.producers import operations, rounded_factors
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.auto.gpu.contractions.tensor_cores import map_tensor_cores, tensor_timing

# A thread adds its terms one by one, so past this many a sum of NumPy's is split for the sake of accuracy.
LONGEST_CHUNK = 1 << 14
# Tuning tries no more tiles than these.
TUNED_TILES = 6


def _shape(plan: Plan, found: Contraction) -> Shape:
    depth = max(plan.iterations(one.depth, UNKNOWN_EXTENT) for one in found.sums)
    return Shape(plan.iterations(found.batch), plan.iterations(found.rows), plan.iterations(found.columns), depth)


def worthwhile(plan: Plan, nest: Nest) -> Contraction | None:
    """The nest as a contraction, if its operands are read often enough to repay their way through shared memory."""
    if nest.is_innermost or (found := contraction(plan.state, plan.state.loop(nest.top), nest.spatial)) is None:
        return None
    shape = _shape(plan, found)
    shortest = min(shape.rows, shape.columns, shape.depth)
    if shortest < 2 or not _tiles(plan, found):
        return None
    if shortest >= LEAST:
        return found
    may_split = not nest.around and _may_split(plan.state, found)
    return found if repays_padding(shape, _needs(plan, found), may_split, plan.state.device) else None


def iterating_loops(plan: Plan) -> set[str]:
    """The serial loops that give a contraction new operands in each iteration, as a power of a matrix does.

    They stay outermost. With a loop over columns brought outside of them, no tile could share its operands.
    """
    iterating = set()
    for nest, found in _contractions(plan, [nest for nest in nests(plan.state) if nest.around]):
        written = {a.array for a in accesses_under(plan.state, plan.state.loop(nest.around[0])) if a.writes}
        if any(operand.array in written for one in found.sums for operand in one.left + one.right):
            iterating.add(nest.around[0])
    return iterating


def _contractions(plan: Plan, among: list[Nest]) -> list[tuple[Nest, Contraction]]:
    return [(nest, found) for nest in among if (found := worthwhile(plan, nest))]


def prepare_contractions(plan: Plan) -> set[str]:
    """Inline the producers of operands, and split long depths. Returns the statements that `map_contraction` wants."""
    found = _contractions(plan, nests(plan.state))
    kept = rounded_factors(plan.state)
    if run(plan, _inline_operand, (x for _, one in found for x in _cheap_operands(plan, one) if x not in kept)):
        found = _contractions(plan, nests(plan.state))
    run(plan, _split_depth, [one for nest, one in found if not nest.around])
    return {each.statement for _, one in found for each in one.sums}


def free_results(plan: Plan, nest: Nest) -> Candidates:
    """Take out of a contraction its last statements, if they touch results other than their own."""
    if (found := worthwhile(plan, nest)) and (others := _touching_other_results(plan.state, nest, found)):
        why = f"Without {others[0]}, each result of {found.sums[0].statement} can stay in a register."
        yield Candidate(_without_tiles(found), Plan.take, "distribute", nest.top, before=others[:1], why=why)


def _without_tiles(found: Contraction) -> str:
    return f"The contraction in {found.sums[0].statement} gets plain tiles"


def _touching_other_results(state: State, nest: Nest, found: Contraction) -> list[str]:
    """The statements that touch an array of results at another element than its sum does."""
    patterns, sums = access_patterns(state, state.loop(nest.top)), {one.statement for one in found.sums}
    own = {m.array.storage: m.address for m in patterns if m.statement in sums and m.access.writes}
    operands = {(one.statement, load) for one in found.sums for load in one.loads}
    others = (m for m in patterns if (m.statement, m.access.element) not in operands)
    return [m.statement for m in others if m.array.storage in own and m.address != own[m.array.storage]]


def map_contraction(plan: Plan, nest: Nest) -> Candidates:
    if (found := worthwhile(plan, nest)) and not _touching_other_results(plan.state, nest, found):
        yield Candidate(_without_tiles(found), _map, found)


def _map(plan: Plan, found: Contraction) -> None:
    found = _as_matrices(plan, found)
    if not plan.take_first(map_tensor_cores(plan, found)):
        _map_registers(plan, found)


def _as_matrices(plan: Plan, found: Contraction) -> Contraction:
    """The contraction as a batch of matrix products: one loop of rows around one of columns, and one depth to a sum.

    Loops that are no rectangle cannot be made one. All but the innermost then join the batch, or stay around the depth.
    """
    spatial = [*found.batch, *found.rows, *found.columns]
    top = next(loop for name, loop in plan.state.loops.items() if name in spatial)
    present = [loop.name for loop in chain(top)]
    if (order := [*spatial, *(name for name in present if name not in spatial)]) != present:
        plan.take("reorder", *order, why="A batch of matrices: rows and columns go inside the loops that both share.")
    why = "The same operands move with these loops, so they are one axis of a matrix."
    (*outer_rows, rows), (*outer_columns, columns) = (_flattened(plan, x, why) for x in (found.rows, found.columns))
    batch = (*found.batch, *outer_rows, *outer_columns)
    if outer_columns:
        plan.take("reorder", *batch, rows, columns, why="A tile has one loop of rows and one of columns.")
    depths = {one.depth: one for one in found.sums}
    flat = {depth: _flattened(plan, _ordered(plan, one), "One depth covers these.") for depth, one in depths.items()}
    places = {place.leaf.statement: place for place in plan.state.places_under(plan.state.loop(rows))}
    sums = (sum_at(plan.state, places[one.statement], flat[one.depth], one.loads) for one in found.sums)
    return Contraction(batch, (rows,), (columns,), tuple(one.with_sides(rows, columns) for one in sums if one))


def _flattened(plan: Plan, loops: tuple[str, ...], why: str) -> tuple[str, ...]:
    otherwise = f"Of loops {', '.join(loops)}, tiles cover only the last"
    made = len(loops) > 1 and plan.attempt(otherwise, "flatten", *loops, why=why)
    return tuple(made["merged"]) if made else loops


def _ordered(plan: Plan, one: Sum) -> tuple[str, ...]:
    """The depth loops in the order in which the operands lie in memory, if the terms may be folded in that order."""
    state = plan.state

    def strides(loop: str) -> list[tuple[int, int]]:
        slopes = (pattern.slope for pattern in access_patterns(state, state.loop(loop)))
        return sorted(magnitude(slope) for slope in slopes if slope and slope != ZERO)

    if len(one.depth) > 1 and may_regroup(state, one.update.operator):
        order = tuple(sorted(one.depth, key=strides, reverse=True))
        if order != one.depth:
            with plan.trying(f"The terms of {one.statement} stay in the source's order"):
                plan.take("reduce", one.depth[0], why="The terms may be folded in any order.")
                plan.take("reorder", *order, why=f"The operands are contiguous, or closest to it, along {order[-1]}.")
                return order
    return one.depth


def _map_registers(plan: Plan, found: Contraction) -> None:
    name, choices = found.sums[0].statement, _tiles(plan, found)
    tile = plan.choose(f"{name}.tile", *choices[:TUNED_TILES])
    depth = plan.choose(f"{name}.depth", *tile.depths)
    slices: list[str] = []
    for loop in dict.fromkeys(one.depth[-1] for one in found.sums):
        made = plan.take("tile", {loop: depth}, why="A slice of each operand fits on chip.")
        plan.take("unroll", *made["point"], why="The loads of one term can then go ahead of the arithmetic of another.")
        slices += made["tile"]
    rows, columns = tile.thread
    why = f"Each thread keeps {rows} by {columns} results, so that {rows + columns} loads feed {rows * columns} terms."
    (innermost,) = plan.take("map_warps", *found.batch, *found.rows, *found.columns, **tile.factors, why=why)["step"]

    totals = dict.fromkeys(one.update.target.array for one in found.sums)
    # Operands in the array of the results must be in their panels first, or they would go to registers with those.
    is_in_place = any(load.array in totals for one in found.sums for load in one.loads)
    packing = "The block fetches each operand once, and lays it out to be read in vectors."
    for loop in slices if is_in_place else ():
        plan.take("pack", loop, why=packing)
    plan.take("stage", *totals, scope="register", at=innermost, why="A result stays in a register until it is whole.")
    for loop in () if is_in_place else slices:
        plan.take("pack", loop, why=packing)
    for loop in (loop for loop in slices if extent_of(plan.state, [loop]) != ONE):
        blocks = plan.choose(f"{name}.blocks", tile.blocks, 1)
        plan.take("pipeline", loop, blocks=blocks, why="The next slice arrives while this one is used.")


def _tiles(plan: Plan, found: Contraction) -> Sequence[Tile]:
    return tiles(_shape(plan, found), _needs(plan, found), plan.state.device)


def _needs(plan: Plan, found: Contraction) -> Needs:
    totals = {one.update.target.array: one.update.operator.dtype.itemsize for one in found.sums}
    sides = {x for one in found.sums for x in one.left}, {x for one in found.sums for x in one.right}
    widest = max(4 if x.dtype in HALVES else x.dtype.itemsize for side in sides for x in side)
    plain = all(_is_plain(plan.state, element) for side in sides for element in side)
    words = sum(ceil_div(itemsize, 4) for itemsize in totals.values())
    operands, itemsize = max(map(len, sides)), max(widest, *totals.values())
    is_even = all(_has_fixed_whole_vectors(plan.state.arrays[element.array]) for side in sides for element in side)
    only_sums = len(plan.state.loop(found.columns[-1]).contents.leaves) == len(found.sums)
    return Needs(words, operands, itemsize, gathers=not plain, ragged=plain and not is_even, update=only_sums)


def _has_fixed_whole_vectors(array: Array) -> bool:
    """Whether its shape is constant, and each of its rows starts on a vector."""
    steps = (stride.constant * array.dtype.itemsize for stride in array.strides if stride != ONE)
    return array.size.is_constant and not any(step % VECTOR_BYTES for step in steps)


def _is_plain(state: State, element: Element) -> bool:
    """Whether the address is a sum of strides of one size at most, with no division, no window and no guard."""
    subscripts = [s for s in element.subscripts if isinstance(s, Index) and len(s.terms) < 2]
    if len(subscripts) < len(element.subscripts) or element.guard != TRUE:
        return False
    calls = state.arrays[element.array].address(subscripts).calls()
    return all(call.operator == "mul" and len(call.operands) == 2 for call in calls)


def _inline_operand(_: Plan, array: str) -> Candidates:
    why = "This operand is computed on its way to shared memory."
    yield Candidate(f"The operand {array} takes a kernel of its own", Plan.take, "inline", array, why=why)


def _cheap_operands(plan: Plan, found: Contraction) -> Iterator[str]:
    """A packed operand is computed once for each tile that needs it, and not once for each term."""
    shape, (tile, *_) = _shape(plan, found), _tiles(plan, found)
    for one in found.sums:
        repeats = ceil_div(shape.columns, tile.block[1]), ceil_div(shape.rows, tile.block[0])
        for side, times in zip((one.left, one.right), repeats, strict=True):
            for array in dict.fromkeys(element.array for element in side):
                cost = _producer_cost(plan.state, array, one.statement)
                if cost is not None and cost * times * _windows(side, array) <= spare_instructions(plan.state.device):
                    yield array


def _windows(side: tuple[Element, ...], array: str) -> int:
    """About how many windows hold each element: three for each subscript that slides."""
    sliding = (isinstance(s, Index) and len(s.terms) > 1 for x in side if x.array == array for s in x.subscripts)
    return prod(3 for slides in sliding if slides)


def _producer_cost(state: State, array: str, reader: str) -> int | None:
    """The operations of the one elementwise statement that makes a temporary for `reader` alone, if there is one."""
    if array not in state.arrays or state.arrays[array].role != "temporary":
        return None
    others = [place.leaf.statement for place in users(state, array) if place.leaf.statement != reader]
    if len(others) != 1 or not isinstance(body := state.statements[others[0]].body, Assign):
        return None
    reads = [access for access in state.statements[others[0]].accesses if not access.writes]
    if any(access.array == state.statements[reader].accesses[-1].array for access in reads):
        return None  # The results would have to wait for one another's reads.
    return operations(body) if body.target.array == array and len(reads) <= 2 else None


def _may_split(state: State, found: Contraction) -> bool:
    operator = found.sums[0].update.operator
    return len(found.sums) == 1 and may_regroup(state, operator) and not operator.keeps_order(state.fastmath)


def _split_depth(plan: Plan, found: Contraction) -> Candidates:
    """With too few tiles for the device, chunks of the depth go to blocks of their own, and are folded afterwards."""
    state, shape, one = plan.state, _shape(plan, found), found.sums[0]
    if not _may_split(state, found):
        return
    needs, device = _needs(plan, found), state.device
    timing = tensor_timing(state, one, shape) or partial(best_seconds, needs=needs, device=device)
    chunks = best_chunks(shape, timing, 4 * needs.words, device)
    is_blocked = state.statements[one.statement].run is not None and not state.fastmath  # As NumPy's BLAS takes it.
    if is_blocked and shape.depth > 2 * LONGEST_CHUNK and plan.knows(extent_of(state, one.depth)):
        chunks = max(chunks, shape.depth // LONGEST_CHUNK)

    if chunks > 1:
        if (chunks := plan.choose(f"{one.statement}.chunks", chunks, chunks // 2, 2 * chunks, 1)) > 1:
            why = f"The tiles alone would leave much of the device idle, so blocks share the terms of {one.statement}."
            yield Candidate(f"One block takes all the terms of a tile of {one.statement}", _split, found, chunks, why)
    elif is_blocked and not (extent := extent_of(state, one.depth[:1])).is_constant and plan.knows(extent):
        # A later call with far more terms than the example's gets a schedule that splits them.
        otherwise = f"A far longer sum in {one.statement} may lose bits"
        why = "A thread would lose bits of a longer sum."
        yield Candidate(otherwise, Plan.take, "assume", one.depth[0], most=2 * LONGEST_CHUNK, why=why)


def _split(plan: Plan, found: Contraction, chunks: int, why: str) -> None:
    """The chunks get a nest of their own, ahead of the one that starts the results and folds the chunks into them."""
    found = _as_matrices(plan, found)
    depth, top = found.sums[0].depth, (*found.batch, *found.rows)[0]
    size = ceil_div(plan.iterations(depth[:1], UNKNOWN_EXTENT), chunks)
    made = plan.take("split_reduction", depth[0], round_up(size, CHUNK_GRAIN) if len(depth) == 1 else size, why=why)
    body = parts_of(chain(plan.state.loop(top))[-1].child)
    parts = [part.name if isinstance(part, Loop) else statement_names(part)[0] for part in body]
    position = next(n for n, part in enumerate(body) if made["chunk"][0] in part.contents.loops)
    why = "The chunks have blocks of their own, and another kernel folds them."
    if position:
        plan.take("move", parts[position], before=parts[0], why=why)
    plan.take("distribute", top, before=[parts[0 if position else 1]], why=why)
