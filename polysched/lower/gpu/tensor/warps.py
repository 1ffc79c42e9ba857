"""Expand a `Tensorize` mark into the instructions of single warps: `cp.async`, `ldmatrix` and `mma.sync`."""

from itertools import chain

import islpy as isl

from polysched.lower.gpu.items import work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.operand_tiles import OperandTiles
from polysched.lower.gpu.tensor.product import TileProduct
from polysched.lower.lowered import Item, SerialLoop, Work, box
from polysched.model.affine import to_sizes
from polysched.model.dtypes import BY_NAME, FLOAT32
from polysched.model.expressions import Element, constant
from polysched.model.index import ZERO, Index, index, less
from polysched.model.instructions import COLUMNS, MEMBERS, ROWS, Fragment
from polysched.model.statements import Assign, Barrier, Instruction

# `ldmatrix` loads up to four matrices, each of eight lines of one chunk.
MATRICES, LINES = 4, 8


def expand_mma(product: TileProduct, allocator: Allocator) -> tuple[Item, ...]:
    """The summation as a loop over K tiles, each of which multiplies one stage while a later one is filled.

    sums = 0; fill all stages but one
    for k_tile
      wait for its copies; barrier
      start to fill the stage that the one before it read
      for step: load fragments; multiply
    barrier; accumulator += sums
    """
    mapping, stages, active = product.mapping, product.label.stages, product.active
    tiles = [OperandTiles(product, operand, allocator) for operand in (product.left, product.right)]
    lanes = tuple(mapping.lanes[product.place])
    total = allocator.by_lanes("product", "sums", FLOAT32, lanes)

    def filled(k_tile: Index, where: isl.Set, meanwhile: list[Item]) -> list[Item]:
        wanted = where.intersect(to_sizes(less(k_tile, product.k_tiles)))
        issues, completions = zip(*(tile.filling(k_tile, k_tile % stages, wanted) for tile in tiles), strict=True)
        return [*chain(*issues), work_over(Instruction("commit_copies"), where), *meanwhile, *chain(*completions)]

    first, k_tile = mapping.variable("stage"), mapping.variable("turn")
    in_loop = active.intersect(box([(k_tile, product.k_tiles)]))
    in_loop = in_loop.intersect(to_sizes(less(index(k_tile), product.k_tiles)))  # `box` may leave this bound out.
    steps = _steps(product, tiles, allocator, total, index(k_tile) % stages, in_loop)
    body = (
        work_over(Instruction(f"await_copies<{stages - 2}>"), in_loop),
        work_over(Barrier("Wait until this turn's stage is full, and every thread has read the one before."), in_loop),
        *filled(index(k_tile) + stages - 1, in_loop, [steps]),
    )
    return (
        work_over(Assign(total, constant(0, FLOAT32)), active, *lanes),
        SerialLoop(first, tuple(filled(index(first), active.intersect(box([(first, stages - 1)])), [])), unroll=True),
        SerialLoop(k_tile, body),
        work_over(Barrier("Wait until every thread has read the last stage."), active),
        product.added(total),
    )


def _steps(
    product: TileProduct, tiles: list[OperandTiles], allocator: Allocator, total: Element, stage: Index, where: isl.Set
) -> Item:
    """One instruction's depth at a time: each warp loads its fragments of both operands, and multiplies all pairs."""
    mapping, instruction = product.mapping, product.instruction
    step = mapping.variable("step")
    where = where.intersect(box([(step, product.label.depth // instruction.depth)]))
    row_warp, column_warp = map(index, mapping.thread_variables[:2])
    down, across = mapping.lanes[product.place][:2]
    loads, fragments = [], []
    for tile, fragment, warp, lane, size in (
        (tiles[0], instruction.fragments[0], row_warp, down, ROWS),
        (tiles[1], instruction.fragments[1], column_warp, across, COLUMNS),
    ):
        corner = stage, warp * lane.extent * size, index(step) * instruction.depth
        load, registers = _load(tile, fragment, corner, lane.extent, size, where)
        loads.append(load)
        fragments.append(Element(registers.dtype, registers.array, (index(lane.variable) * fragment.registers,)))
    sums = Element(FLOAT32, total.array, (*total.subscripts[:2], ZERO, ZERO))
    multiply = work_over(Instruction(instruction.helper, (sums,), tuple(fragments)), where, down, across)
    return SerialLoop(step, (*loads, multiply), unroll=True)


def _load(
    tile: OperandTiles, fragment: Fragment, corner: tuple[Index, Index, Index], count: int, size: int, where: isl.Set
) -> tuple[Work, Element]:
    """The work that loads `count` fragments, which lie `size` apart from `corner` on, and its registers."""
    mapping, registers = tile.product.mapping, count * fragment.registers
    stage, side, k = corner
    group, member = map(index, mapping.thread_variables[2:])
    # `ldmatrix` transposes only halves, so words are then loaded one by one.
    by_word = tile.transposed and tile.dtype == FLOAT32
    width = 1 if by_word else MATRICES if registers % MATRICES == 0 else MATRICES // 2
    each = mapping.lane("load", registers // width)
    dtype = FLOAT32 if by_word else BY_NAME["u32"]
    buffer = tile.allocator.dense(tile.name, "fragments", dtype, [registers], "register")
    target = Element(dtype, buffer.name, (index(each.variable) * width,))
    if by_word:
        register = index(each.variable)
        at = fragment.at(group, member, register % fragment.registers)
        source = tile.element(stage, side + register // fragment.registers * size + at[0], k + at[1])
        return work_over(Assign(target, source), where, each), target
    # Each register is one matrix, which starts where the first lane's element lies. Eight lanes name its lines.
    number = group * MEMBERS + member
    register, line = index(each.variable) * width + number // LINES % width, number % LINES
    at = fragment.at(0, 0, register % fragment.registers)
    side, k = side + register // fragment.registers * size + at[0], k + at[1]
    source = tile.element(stage, side, k + line) if tile.transposed else tile.element(stage, side + line, k)
    helper = f"load_matrices<{width}, {str(tile.transposed).lower()}>"
    return work_over(Instruction(helper, (target,), (source,)), where, each), target
