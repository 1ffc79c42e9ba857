"""Expand `Tensorize` marks into the instructions of single warps: `cp.async`, `ldmatrix` and `mma.sync`.

The operands go through a ring of stages in shared memory, along a loop:

    fill all stages but one
    for turn
      wait for its copies; barrier
      start to fill the stage that the one before it read
      for step: load fragments; multiply
    barrier

That loop runs over the slices of a summation. If one slice holds all terms, it is the serial loop around the product
instead, where one barrier serves all products of an iteration, and an operand that they all share is copied once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import islpy as isl

from polysched.analysis.spans import fixed_span, without
from polysched.lower.gpu.items import restricted_to, work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.held_factors import HeldFactor
from polysched.lower.gpu.tensor.moved_work import moved
from polysched.lower.gpu.tensor.operand_tiles import OperandTiles
from polysched.lower.gpu.tensor.product import ROW, MatrixOperand, TileProduct, distinct_operands
from polysched.lower.gpu.tensor.sums import Sums
from polysched.lower.lowered import Item, Items, SerialLoop, Work, box, over
from polysched.model.affine import size_names, to_sizes
from polysched.model.arrays import room
from polysched.model.dtypes import BY_NAME, FLOAT32
from polysched.model.expressions import Element
from polysched.model.index import ZERO, Index, all_of, at_least, index, less
from polysched.model.instructions import COLUMNS, MEMBERS, ROWS
from polysched.model.statements import Assign, Barrier, Instruction
from polysched.model.tree import Loop

# `ldmatrix` loads up to four matrices, each of eight lines of one chunk.
MATRICES, LINES = 4, 8


@dataclass
class _Ahead:
    """The tiles that are filled along a loop of the tree, which counts up from `first` wherever it is `active`."""

    variable: str
    first: Index
    active: isl.Set
    stages: int
    tiles: list[OperandTiles]


class WarpProducts:
    """The products of one kernel."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self.ahead: dict[Loop, _Ahead] = {}
        self.buffers: list[str] = []

    def multiplied(self, products: Sequence[TileProduct]) -> Items:
        """What stands for a mark."""
        first, ahead = products[0], self._ahead_of(products[0])
        tiles = []
        for product, operand in distinct_operands(products):
            stages = 1 if ahead and product.is_steady(operand) else first.label.stages
            tiles.append(OperandTiles(product, operand, self.allocator, stages))
        self._make_room(tiles)
        sums = [Sums(product, self.allocator) for product in products]
        held = {one: HeldFactor(one, self.allocator, one.active) for one in products if one.left.is_held}

        def steps(turn: Index, where: isl.Set) -> Item:
            return _steps(sums, tiles, held, turn, where)

        if ahead:
            ahead.tiles += tiles
        main = [steps(index(ahead.variable), first.active)] if ahead else _along_terms(first, tiles, steps)
        return (
            *(work for factor in held.values() for work in factor.works),
            *(work for one in sums for work in one.started(first.active)),
            *main,
            *(one.finished() for one in sums),
        )

    def around(self, loop: Loop, items: Items) -> Items:
        """The `items` of a serial loop, with the copies that run ahead along it."""
        if (ahead := self.ahead.get(loop)) is None:
            return items
        (serial,), turn = items, index(ahead.variable)
        assert isinstance(serial, SerialLoop)

        def fills(tiles: list[OperandTiles], at: Index, where: isl.Set) -> list[Item]:
            # Registers are scarce here, so what goes through them does not wait in them.
            issued = (chain(*tile.filling(ZERO, turn % tile.stages, ahead.active)) for tile in tiles)
            return list(restricted_to([moved(work, {ahead.variable: at}) for work in chain(*issued)], where))

        moving = [tile for tile in ahead.tiles if tile.stages > 1]
        steady = [tile for tile in ahead.tiles if tile.stages == 1]
        entered = without(ahead.active, [ahead.variable]).coalesce()
        stage = ahead.tiles[0].product.mapping.variable("stage")
        early = entered.intersect(box([(stage, ahead.stages - 1)]))
        opening = (*fills(moving, ahead.first + index(stage), early), _commit(early))
        later = (*fills(moving, turn + ahead.stages - 1, ahead.active), _commit(ahead.active))
        return (
            *fills(steady, ahead.first, entered),
            SerialLoop(stage, opening, unroll=True),
            replace(serial, body=(*_awaited(ahead.stages, ahead.active), *later, *serial.body)),
            _all_read(entered),
        )

    def _ahead_of(self, product: TileProduct) -> _Ahead | None:
        """The ring of the loop around, if the product runs in an unbroken run of iterations, with any others there."""
        if (loop := product.tile_loop) is None:
            return None
        if (ahead := self.ahead.get(loop)) is not None:
            return ahead if ahead.stages == product.label.stages and ahead.active.is_equal(product.active) else None
        (variable,) = product.mapping.serial[loop]
        others = [name for name in size_names(product.active.get_space()) if name != variable]
        span = fixed_span(over(product.active, "T", [variable]).reset_tuple_id(), others)
        between = all_of(at_least(index(variable), span.first), less(index(variable), span.first + span.extent))
        unbroken = without(product.active, [variable]).intersect(to_sizes(between))
        if span.stride != 1 or not unbroken.is_subset(product.active):
            return None
        self.ahead[loop] = _Ahead(variable, span.first, product.active, product.label.stages, [])
        return self.ahead[loop]

    def _make_room(self, tiles: list[OperandTiles]) -> None:
        """Tiles that are too large for a kernel to declare are asked for at its launch."""
        self.buffers += [tile.buffer.name for tile in tiles]
        shared = [buffer for buffer in self.allocator.buffers.values() if buffer.scope != "register"]
        if room(shared) > self.allocator.state.device.shared_bytes:
            self.allocator.dynamic = list(self.buffers)


def _along_terms(product: TileProduct, tiles: list[OperandTiles], steps: Callable[[Index, isl.Set], Item]) -> Items:
    mapping, stages, active = product.mapping, product.label.stages, product.active

    def filled(k_tile: Index, where: isl.Set, meanwhile: list[Item]) -> list[Item]:
        wanted = where.intersect(to_sizes(less(k_tile, product.k_tiles)))
        issues, completions = zip(*(tile.filling(k_tile, k_tile % stages, wanted) for tile in tiles), strict=True)
        return [*chain(*issues), _commit(where), *meanwhile, *chain(*completions)]

    first, k_tile = mapping.variable("stage"), mapping.variable("turn")
    in_loop = active.intersect(box([(k_tile, product.k_tiles)]))
    in_loop = in_loop.intersect(to_sizes(less(index(k_tile), product.k_tiles)))  # `box` may leave this bound out.
    body = (*_awaited(stages, in_loop), *filled(index(k_tile) + stages - 1, in_loop, [steps(index(k_tile), in_loop)]))
    return (
        SerialLoop(first, tuple(filled(index(first), active.intersect(box([(first, stages - 1)])), [])), unroll=True),
        SerialLoop(k_tile, body),
        _all_read(active),
    )


def _commit(where: isl.Set) -> Work:
    return work_over(Instruction("commit_copies"), where)


def _awaited(stages: int, where: isl.Set) -> tuple[Work, Work]:
    barrier = Barrier("Wait until this turn's stage is full, and every thread has read the one before.")
    return work_over(Instruction(f"await_copies<{stages - 2}>"), where), work_over(barrier, where)


def _all_read(where: isl.Set) -> Work:
    return work_over(Barrier("Wait until every thread has read the last stage."), where)


def _steps(
    sums: list[Sums], tiles: list[OperandTiles], held: dict[TileProduct, HeldFactor], turn: Index, where: isl.Set
) -> Item:
    """One instruction's depth at a time: each warp loads its fragments of the operands, and multiplies all pairs."""
    first = sums[0].product
    instruction, step = first.instruction, first.mapping.variable("step")
    count = max(one.product.steps for one in sums) if first.is_in_chain else first.label.depth // instruction.depth
    where = where.intersect(box([(step, count)]))
    loads = [_load(tile, turn % tile.stages, index(step) * instruction.depth, where) for tile in tiles]

    def loaded(operand: MatrixOperand) -> Element:
        return next(register for tile, (_, register) in zip(tiles, loads, strict=True) if tile.operand.is_same(operand))

    multiplies = []
    for one in sums:
        product, factor = one.product, held.get(one.product)
        down, across = product.lane("row.fragment"), product.lane("column.fragment")
        own = where.intersect(box([(step, product.steps)])) if factor else where
        for left in factor.fragments(index(down.variable), index(step)) if factor else [loaded(product.left)]:
            multiply = Instruction(instruction.helper, (one.of_fragment,), (left, loaded(product.right)))
            multiplies.append(work_over(multiply, own, down, across))
    return SerialLoop(step, (*(load for load, _ in loads), *multiplies), unroll=True)


def _load(tile: OperandTiles, stage: Index, k: Index, where: isl.Set) -> tuple[Work, Element]:
    """The work that loads a warp's fragments from term `k` on, and the first register of the one that a lane names."""
    product, is_left = tile.product, tile.operand.side == ROW
    size, axis = (ROWS, "row") if is_left else (COLUMNS, "column")
    fragment = product.instruction.fragments[0 if is_left else 1]
    lane = product.lane(f"{axis}.fragment")
    side, registers = product.position(f"{axis}.warp") * lane.extent * size, lane.extent * fragment.registers
    group, member = product.position("row.group"), product.position("column.member")
    # `ldmatrix` transposes only halves, so words are then loaded one by one.
    by_word = tile.transposed and tile.dtype == FLOAT32
    width = 1 if by_word else MATRICES if registers % MATRICES == 0 else MATRICES // 2
    each = product.mapping.lane("load", registers // width)
    dtype = FLOAT32 if by_word else BY_NAME["u32"]
    buffer = tile.allocator.dense(tile.name, "fragments", dtype, [registers], "register")
    target = Element(dtype, buffer.name, (index(each.variable) * width,))
    named = Element(dtype, buffer.name, (index(lane.variable) * fragment.registers,))
    if by_word:
        register = index(each.variable)
        at = fragment.at(group, member, register % fragment.registers)
        source = tile.element(stage, side + register // fragment.registers * size + at[0], k + at[1])
        return work_over(Assign(target, source), where, each), named
    # Each register is one matrix, which starts where the first lane's element lies. Eight lanes name its lines.
    number = group * MEMBERS + member
    register, line = index(each.variable) * width + number // LINES % width, number % LINES
    at = fragment.at(0, 0, register % fragment.registers)
    side, k = side + register // fragment.registers * size + at[0], k + at[1]
    source = tile.element(stage, side, k + line) if tile.transposed else tile.element(stage, side + line, k)
    helper = f"load_matrices<{width}, {str(tile.transposed).lower()}>"
    return work_over(Instruction(helper, (target,), (source,)), where, each), named
