"""Expand `Tensorize` marks into Hopper's instructions: one thread starts tensor copies, and warps run `wgmma`.

    open the mbarriers of all rings; barrier
    producer, for each tile and each slice: fill a stage
    consumers, for each tile and each slice: wait for the stage; start the products; give a stage back

Nothing but the rings in `box_rings.py` ties the two together. So the producer runs ahead through the serial loops
around a product, and into a block's next tile during the epilogue. An operand that is the same throughout such a loop
has a ring of one stage, which is filled ahead of the loop and given back after it.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import islpy as isl

from polysched.analysis.spans import without
from polysched.errors import DeviceLimit, IllegalSchedule
from polysched.lower.gpu.items import work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.box_rings import BoxRing, call
from polysched.lower.gpu.tensor.held_factors import HeldFactor
from polysched.lower.gpu.tensor.product import MatrixOperand, TileProduct, distinct_operands
from polysched.lower.gpu.tensor.sums import Sums
from polysched.lower.gpu.tensor.tma_boxes import TensorCopyBoxes
from polysched.lower.lowered import Item, Items, LoweredKernel, SerialLoop, Team, Work, box, works
from polysched.model.affine import to_sizes
from polysched.model.dtypes import BOOL, INT32
from polysched.model.expressions import Element, IndexValue
from polysched.model.index import ONE, TRUE, ZERO, Index, all_of, at_least, equal, index, less
from polysched.model.instructions import MOST_LINES, PANEL, ROWS, WARPS_IN_A_GROUP, group_registers
from polysched.model.marks import Tensorize
from polysched.model.statements import Barrier, Body, Instruction
from polysched.model.tree import Loop

# What a thread needs beside its sums.
SPARE_REGISTERS = 32

# Where an operand lies: its ring, and its number among the operands there.
_Place = tuple[TensorCopyBoxes, BoxRing, int]


class _Matrix(NamedTuple):
    """What one instruction takes: so many elements into a tile, in a `stage` of its ring if that has several."""

    tile: Element
    offset: Index
    transposed: bool
    stage: Element | None


class GroupProducts:
    """The products of one kernel. They have the threads of the `first`."""

    def __init__(self, first: TileProduct, allocator: Allocator) -> None:
        self.allocator, self.mapping, self.row_warps = allocator, first.mapping, first.label.row_warps
        self.first, self.warp = first, first.position("row.warp")
        self.is_first_lane = equal(first.position("row.group") + first.position("column.member"), 0)
        self.is_producer = all_of(equal(self.warp, self.row_warps), self.is_first_lane)
        self.is_consumer = less(self.warp, self.row_warps)
        self.rings: dict[Hashable, BoxRing] = {}
        # For each loop, what comes before it and after it for each ring of steady operands.
        self.steady: dict[Loop, list[tuple[list[Work], list[Work]]]] = {}

    def multiplied(self, products: Sequence[TileProduct]) -> Items:
        """What stands for a mark."""
        first = products[0]
        _check(first.label, len(products))
        operands = [TensorCopyBoxes(product, operand) for product, operand in distinct_operands(products)]
        moving = [boxes for boxes in operands if not boxes.product.is_steady(boxes.operand)] or operands[-1:]
        ring = self._ring(moving, first.label.stages)
        places = [(boxes, ring, number) for number, boxes in enumerate(moving)]
        if steady := [boxes for boxes in operands if boxes not in moving]:
            places += self._kept(first, steady)

        consumers = self._threads(first.active, self.is_consumer)
        sums = [Sums(product, self.allocator) for product in products]
        held = {one: HeldFactor(one, self.allocator, consumers) for one in products if one.left.is_held}
        pins = [call(f"pin<{one.count}>", one.first) for one in sums]
        # A first instruction that replaces its sums spares their clearing. In a loop it would confuse the assembler.
        fresh = [one for one in sums if one.start_at_zero and first.k_tiles == ONE]
        opened = [call(f"{'discard' if one in fresh else 'pin'}<{one.count}>", one.first) for one in sums]
        factors = [call(f"pin<{factor.words}>", x) for factor in held.values() for x in factor.fragments(ZERO, ZERO)]

        def started(where: isl.Set) -> list[Work]:
            multiplies = [
                x for one in sums for x in self._multiply(one, places, held.get(one.product), one in fresh, where)
            ]
            before, after = [ring.awaited(), call("fence_products")], [call("commit_products")]
            return [*_each(before, where), *multiplies, *_each(after, where)]

        produced, consumed = self._slices(first, ring, moving, started)
        return (
            *produced,
            *(work for factor in held.values() for work in factor.works),
            *(work for one in sums if one not in fresh for work in one.started(consumers)),
            *_each([*opened, *factors], consumers),
            *consumed,
            *_each(pins, consumers),
            *(one.finished() for one in sums),
        )

    def around(self, loop: Loop, items: Items) -> Items:
        """The `items` of a serial loop, between the arrival and the release of the operands that stay throughout it."""
        steady = self.steady.get(loop, [])
        return (*(x for before, _ in steady for x in before), *items, *(x for _, after in steady for x in after))

    def finished(self, kernel: LoweredKernel) -> LoweredKernel:
        """The kernel with its rings opened. Its warps part for good, unless other work needs them all at a barrier."""
        producer = self._threads(to_sizes(TRUE), self.is_producer)
        opening = [work for ring in self.rings.values() for work in ring.opened(producer, self.row_warps)]
        opening.sort(key=lambda work: isinstance(work.bodies[0], Instruction))
        opening.append(work_over(Barrier("Wait until the mbarriers are open."), to_sizes(TRUE)))
        kernel = replace(kernel, opening=tuple(opening))
        if any(isinstance(work.bodies[0], Barrier) for work, _ in works(kernel.body)):
            return kernel
        producers = Team(at_least(self.warp, self.row_warps), self.is_producer)
        consumers = Team(self.is_consumer, self.is_consumer)
        if self.row_warps == WARPS_IN_A_GROUP:
            return replace(kernel, teams=(producers, consumers))
        few, many = group_registers(self.row_warps // WARPS_IN_A_GROUP)
        producers = replace(producers, opening=(call(f"release_registers<{few}>"),))
        consumers = replace(consumers, opening=(call(f"claim_registers<{many}>"),))
        return replace(kernel, teams=(producers, consumers), resident=1)

    def _slices(
        self,
        product: TileProduct,
        ring: BoxRing,
        operands: list[TensorCopyBoxes],
        started: Callable[[isl.Set], list[Work]],
    ) -> tuple[list[Item], list[Item]]:
        """The producer's work and the consumers'. A stage is given back a turn late, so the products never pause."""
        producer, consumers = (self._threads(product.active, role) for role in (self.is_producer, self.is_consumer))
        done = call("await_products<0>")
        if product.k_tiles == ONE:
            ending = [done, ring.given_back(self.is_first_lane), *ring.advanced()]
            return [*_each(ring.filled(operands, ZERO), producer)], [
                *started(consumers),
                *_each(ending, consumers),
            ]

        def along_terms(where: isl.Set) -> tuple[Index, isl.Set]:
            k_tile = index(self.mapping.variable("turn"))
            return k_tile, where.intersect(to_sizes(all_of(at_least(k_tile, 0), less(k_tile, product.k_tiles))))

        k_tile, where = along_terms(producer)
        produced = SerialLoop(str(k_tile), tuple(_each(ring.filled(operands, k_tile), where)))
        k_tile, where = along_terms(consumers)
        late = ring.given_back(all_of(self.is_first_lane, at_least(k_tile, 1)), is_previous=True)
        body = (*started(where), *_each([call("await_products<1>"), late, *ring.advanced()], where))
        ending = [done, ring.given_back(self.is_first_lane, is_previous=True)]
        return [produced], [SerialLoop(str(k_tile), body), *_each(ending, consumers)]

    def _multiply(
        self, sums: Sums, places: list[_Place], held: HeldFactor | None, is_fresh: bool, where: isl.Set
    ) -> list[Work]:
        """The instructions of a slice. If the sums are fresh, the first replaces them."""
        product = sums.product
        steps = self.mapping.lane("step", product.steps)
        step = index(steps.variable)

        def matrix(operand: MatrixOperand, side: Index) -> _Matrix:
            boxes, ring, number = next(place for place in places if place[0].operand.is_same(operand))
            return _Matrix(ring.at(number, side * PANEL), boxes.offset(step), boxes.transposed, ring.stage)

        rows = self.warp // WARPS_IN_A_GROUP * WARPS_IN_A_GROUP * ROWS
        right, multiplies = matrix(product.right, ZERO), []
        pieces = [_Matrix(piece, ZERO, False, None) for piece in held.fragments(ZERO, step)] if held else []
        for number, left in enumerate(pieces or [matrix(product.left, rows)]):
            adds = at_least(step, 1) if is_fresh and not number else TRUE
            values = IndexValue(INT32, left.offset), IndexValue(INT32, right.offset), IndexValue(BOOL, adds)
            shape = f"{product.label.columns}, {left.transposed}, {right.transposed}".lower()
            helper, stage = f"{product.instruction.helper}<{shape}>", left.stage or right.stage
            multiplies.append(Instruction(helper, (sums.first,), (left.tile, right.tile), values, False, stage=stage))
        return [work_over(multiply, where, steps) for multiply in multiplies]

    def _kept(self, product: TileProduct, operands: list[TensorCopyBoxes]) -> list[_Place]:
        """Put the operands in a ring that stays full throughout the loop around the product."""
        assert product.tile_loop is not None
        others = self.steady.setdefault(product.tile_loop, [])
        ring = self._ring(operands, 1, product.place.loops.index(product.tile_loop), len(others))
        entered = without(product.active, self.mapping.serial[product.tile_loop]).coalesce()
        producer, consumers = (self._threads(entered, role) for role in (self.is_producer, self.is_consumer))
        before = [*_each(ring.filled(operands, ZERO), producer), *_each([ring.awaited()], consumers)]
        others.append((before, _each([ring.given_back(self.is_first_lane), *ring.advanced()], consumers)))
        return [(boxes, ring, number) for number, boxes in enumerate(operands)]

    def _ring(self, operands: list[TensorCopyBoxes], stages: int, *apart: int) -> BoxRing:
        """Products that follow one another with the same arrays share one. Those that overlap are kept `apart`."""
        key = stages, apart, *((boxes.array.name, boxes.size) for boxes in operands)
        if key not in self.rings:
            self.rings[key] = BoxRing(operands, stages, self.allocator)
        return self.rings[key]

    def _threads(self, where: isl.Set, role: Index) -> isl.Set:
        return where.intersect(box(self.mapping.thread_dims)).intersect(to_sizes(role))


def _each(bodies: Iterable[Body], where: isl.Set) -> list[Work]:
    return [work_over(body, where) for body in bodies]


def _check(label: Tensorize, products: int) -> None:
    if label.rows != ROWS * label.row_warps or label.row_warps % WARPS_IN_A_GROUP or label.column_warps != 1:
        raise IllegalSchedule(f"needs a warp for each {ROWS} rows for wgmma, in groups of {WARPS_IN_A_GROUP}")
    if label.depth % PANEL or label.columns % PANEL or max(label.rows, label.columns) > MOST_LINES:
        shape = f"a depth of {PANEL} or a multiple for wgmma, and at most {MOST_LINES} rows and columns"
        raise IllegalSchedule(f"needs {shape}")
    need = products * label.columns // 2 + SPARE_REGISTERS
    if need > (limit := group_registers(label.row_warps // WARPS_IN_A_GROUP)[1]):
        raise DeviceLimit(f"a tile of {label.rows} by {label.columns}", "registers in a thread", need, limit)
