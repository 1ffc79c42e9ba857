"""The strategy for contractions: register tiles, panels of operands and a pipeline, after a split of a long depth."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.liveness import users
from polysched.auto.gpu.contractions import Contraction, as_matrices, recognise
from polysched.auto.gpu.register_tiles import LEAST, Needs, Tile, tiles
from polysched.auto.nests import Nest, extent_of, nests
from polysched.auto.plan import Plan
from polysched.model.dtypes import HALVES
from polysched.model.expressions import Element
from polysched.model.index import ONE, TRUE, Index
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, Sequence, chain, statement_names
from polysched.passes.rewrites.shared.producers import SPARE_OPERATIONS, operations
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.auto.gpu.tensor_cores import map_tensor_cores

# Stands for a depth with no example.
UNKNOWN_DEPTH = 4096
# Beside a side this long, even two rows or columns gain: the large operand is then read once, in vectors.
LONG_SIDE = 2048
# A chunk of a split depth has at least this many terms, so that its partial results cost little beside them.
LEAST_CHUNK = 128
# A thread adds its terms one by one, so past this many a sum of NumPy's is split for the sake of accuracy.
LONGEST_CHUNK = 1 << 14
# What a thread needs to find, and to guard, the elements of an operand that is no plain matrix.
GATHER_REGISTERS = 24


@dataclass(frozen=True)
class _Shape:
    """The extents of a contraction in the example. `depth` is that of its longest sum."""

    batch: int
    rows: int
    columns: int
    depth: int

    @staticmethod
    def of(plan: Plan, found: Contraction) -> _Shape:
        def count(loops: tuple[str, ...], unknown: int | None = None) -> int:
            return plan.estimate(extent_of(plan.state, loops), unknown)

        depth = max(count(one.depth, UNKNOWN_DEPTH) for one in found.sums)
        return _Shape(count(found.batch), count(found.rows), count(found.columns), depth)


def worthwhile(plan: Plan, nest: Nest) -> Contraction | None:
    """The nest as a contraction, if its operands are read often enough to repay their way through shared memory."""
    if (found := recognise(plan.state, nest)) is None:
        return None
    shape = _Shape.of(plan, found)
    thin, long = sorted([shape.rows, shape.columns])
    wide_enough = thin >= LEAST or (thin > 1 and long >= LONG_SIDE)
    return found if wide_enough and shape.depth >= LEAST and _tiles(plan, found) else None


def iterating_loops(plan: Plan) -> set[str]:
    """The serial loops that give a contraction new operands in each iteration, as a power of a matrix does.

    They stay outermost. With a loop over columns brought outside of them, no tile could share its operands.
    """
    state, hosts = plan.state, set()
    for nest in nests(state):
        if nest.around and (found := worthwhile(plan, nest)):
            accesses = (
                a for name in statement_names(state.loop(nest.around[0])) for a in state.statements[name].accesses
            )
            if {a.array for a in accesses if a.writes} & {x.array for one in found.sums for x in one.left + one.right}:
                hosts.add(nest.around[0])
    return hosts


def prepare_contractions(plan: Plan) -> set[str]:
    """Inline the producers of operands, and split long depths. Returns the statements that `map_contraction` wants."""
    found = [one for nest in nests(plan.state) if (one := worthwhile(plan, nest))]
    for contraction in found:
        _inline_producers(plan, contraction)
    wanted = set()
    for nest in nests(plan.state) if found else ():
        if one := worthwhile(plan, nest):
            wanted |= {each.statement for each in one.sums}
            if not nest.around:
                _split_depth(plan, nest, one)
    return wanted


def free_results(plan: Plan) -> None:
    """Take out of each contraction its last statements, if they touch results other than their own."""
    for nest in nests(plan.state):
        if (found := worthwhile(plan, nest)) and (strangers := _strangers(plan.state, nest, found)):
            why = f"Without {strangers[0]}, each result of {found.sums[0].statement} can stay in a register."
            plan.attempt("distribute", nest.top, before=strangers[:1], why=why)


def _strangers(state: State, nest: Nest, found: Contraction) -> list[str]:
    """The statements that touch an array of results at another element than its sum does."""
    moves, sums = access_patterns(state, state.loop(nest.top)), {one.statement for one in found.sums}
    own = {m.array.storage: m.address for m in moves if m.statement in sums and m.access.writes}
    return [m.statement for m in moves if m.array.storage in own and m.address != own[m.array.storage]]


def map_contraction(plan: Plan, nest: Nest) -> bool:
    """Whether the nest is a contraction, and has been mapped as one."""
    if (found := worthwhile(plan, nest)) is None or _strangers(plan.state, nest, found):
        return False
    with plan.trying(f"The contraction in {found.sums[0].statement} gets plain tiles") as trial:
        found = as_matrices(plan, found)
        if not map_tensor_cores(plan, found):
            _map_registers(plan, found)
    return trial.succeeded


def _map_registers(plan: Plan, found: Contraction) -> None:
    name, choices = found.sums[0].statement, _tiles(plan, found)
    tile = plan.choose(f"{name}.tile", *choices[:6])
    depth = plan.choose(f"{name}.depth", *tile.depths)
    slices = []
    for loop in dict.fromkeys(one.depth[-1] for one in found.sums):
        plan.take("tile", {loop: depth}, why="A slice of each operand fits on chip.")
        *_, outer, inner = (x.name for x in plan.state.places_of(_summing(found, loop))[0].loops)
        plan.take("unroll", inner, why="The loads of one term can then go ahead of the arithmetic of another.")
        slices.append(outer)
    rows, columns = tile.thread
    why = f"Each thread keeps {rows} by {columns} results, so that {rows + columns} loads feed {rows * columns} terms."
    plan.take("map_warps", *found.batch, *found.rows, *found.columns, **tile.factors, why=why)

    innermost = next(loop.name for loop in plan.state.places_of(name)[0].loops if loop.vector)
    totals = dict.fromkeys(one.update.target.array for one in found.sums)
    plan.take("stage", *totals, scope="register", at=innermost, why="A result stays in a register until it is whole.")
    for loop in slices:
        plan.take("pack", loop, why="The block fetches each operand once, and lays it out to be read in vectors.")
    for loop in (loop for loop in slices if extent_of(plan.state, [loop]) != ONE):
        blocks = plan.choose(f"{name}.blocks", *dict.fromkeys([tile.blocks, 1]))
        plan.take("pipeline", loop, blocks=blocks, why="The next slice arrives while this one is used.")


def _summing(found: Contraction, loop: str) -> str:
    return next(one.statement for one in found.sums if one.depth[-1] == loop)


def _tiles(plan: Plan, found: Contraction) -> list[Tile]:
    shape = _Shape.of(plan, found)
    totals = {one.update.target.array: one.update.operator.dtype.itemsize for one in found.sums}
    sides = {x for one in found.sums for x in one.left}, {x for one in found.sums for x in one.right}
    widest = max(4 if x.dtype in HALVES else x.dtype.itemsize for side in sides for x in side)
    plain = all(_is_plain(plan.state, element) for side in sides for element in side)
    words = sum(-(-itemsize // 4) for itemsize in totals.values())
    needs = Needs(words, max(map(len, sides)), max(widest, *totals.values()), 0 if plain else GATHER_REGISTERS)
    return tiles(shape.batch, shape.rows, shape.columns, needs, plan.state.device)


def _is_plain(state: State, element: Element) -> bool:
    """Whether the address is a sum of strides of one size at most, with no division, no window and no guard."""
    subscripts = [s for s in element.subscripts if isinstance(s, Index) and len(s.terms) < 2]
    if len(subscripts) < len(element.subscripts) or element.guard != TRUE:
        return False
    calls = state.arrays[element.array].address(subscripts).calls()
    return all(call.operator == "mul" and len(call.operands) == 2 for call in calls)


def _inline_producers(plan: Plan, found: Contraction) -> None:
    """A packed operand is computed once for each tile that needs it, and not once for each term."""
    shape, (tile, *_) = _Shape.of(plan, found), _tiles(plan, found)
    for one in found.sums:
        repeats = -(-shape.columns // tile.block[1]), -(-shape.rows // tile.block[0])
        for side, times in zip((one.left, one.right), repeats, strict=True):
            for array in dict.fromkeys(element.array for element in side):
                cost = _producer_cost(plan.state, array, one.statement)
                if cost is not None and cost * times * _windows(side, array) <= SPARE_OPERATIONS:
                    plan.attempt("inline", array, why="This operand is computed on its way to shared memory.")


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


def _split_depth(plan: Plan, nest: Nest, found: Contraction) -> None:
    """With too few tiles for the device, chunks of the depth go to blocks of their own, and are folded afterwards."""
    shape, (one, *others) = _Shape.of(plan, found), found.sums
    blocks = shape.batch * -(-shape.rows // 128) * -(-shape.columns // 128)
    chunks = min(
        4 * plan.state.device.multiprocessors // (blocks * (1 + (min(shape.rows, shape.columns) > 64))),
        shape.depth // LEAST_CHUNK,
    )
    operator = one.update.operator
    in_order = (operator.rounds and not plan.reassociate) or operator.keeps_order(plan.state.fastmath)
    is_blocked = plan.state.statements[one.statement].run is not None and not plan.state.fastmath
    if is_blocked and shape.depth > 2 * LONGEST_CHUNK and plan.knows(extent_of(plan.state, one.depth)):
        chunks = max(chunks, shape.depth // LONGEST_CHUNK, 4)
    if others or in_order:
        return
    if chunks < 4:
        if is_blocked:
            _bound_depth(plan, one.depth[0])
        return
    if (chunks := plan.choose(f"{one.statement}.chunks", chunks, chunks // 2, 2 * chunks, 1)) == 1:
        return
    why = f"{blocks} tiles would leave most of the device idle, so blocks share the terms of {one.statement}."
    with plan.trying(f"One block takes all the terms of a tile of {one.statement}"):
        found = as_matrices(plan, found)
        depth = found.sums[0].depth[0]
        extent = plan.estimate(extent_of(plan.state, [depth]), UNKNOWN_DEPTH)
        size = -(-extent // chunks)
        plan.take("split_reduction", depth, -(-size // 32) * 32 if len(found.sums[0].depth) == 1 else size, why=why)
        _set_apart(plan, one.statement, (*found.batch, *found.rows)[0])


def _bound_depth(plan: Plan, depth: str) -> None:
    """A later call with far more terms than the example's gets a schedule that splits them."""
    extent = extent_of(plan.state, [depth])
    if not extent.is_constant and plan.knows(extent):
        plan.attempt("assume", depth, most=2 * LONGEST_CHUNK, why="A thread would lose bits of a longer sum.")


def _set_apart(plan: Plan, statement: str, top: str) -> None:
    """Give the chunks a nest of their own, ahead of the one that starts the results and folds the chunks into them."""
    body = chain(plan.state.loop(top))[-1].child
    assert isinstance(body, Sequence)
    parts = [x.name if isinstance(x, Loop) else statement_names(x)[0] for x in body.children]
    position = next(n for n, child in enumerate(body.children) if statement in statement_names(child))
    why = "The chunks have blocks of their own, and another kernel folds them."
    if position:
        plan.take("move", parts[position], before=parts[0], why=why)
    plan.take("distribute", top, before=[parts[0 if position else 1]], why=why)
