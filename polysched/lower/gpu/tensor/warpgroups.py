"""Expand a `Tensorize` mark into Hopper's instructions: one warp starts tensor copies, and the others run `wgmma`."""

import islpy as isl

from polysched.errors import DeviceLimit, IllegalSchedule
from polysched.lower.gpu.items import work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.product import TileProduct
from polysched.lower.gpu.tensor.tma_boxes import TensorCopyBoxes
from polysched.lower.lowered import Item, SerialLoop, box
from polysched.model.affine import to_sizes
from polysched.model.dtypes import BOOL, BY_NAME, FLOAT32, INT32
from polysched.model.expressions import Element, Expression, IndexValue, constant
from polysched.model.index import ZERO, Index, all_of, at_least, equal, index, less
from polysched.model.instructions import PANEL, ROWS, WARPS_IN_A_GROUP
from polysched.model.marks import Tensorize
from polysched.model.statements import Assign, Barrier, Instruction

# Of one instruction, and of one box.
MOST_LINES = 256
# What a thread needs beside its sums, and what the warps of a quarter of a multiprocessor have together.
SPARE_REGISTERS, REGISTERS = 32, 512


def expand_wgmma(product: TileProduct, allocator: Allocator) -> tuple[Item, ...]:
    """Two mbarriers guard each stage: a phase of one ends when it is full, and of the other when it has been read.

    open the mbarriers; barrier
    producer, for k_tile: wait until the stage is empty; start its copies
    consumers, for k_tile: wait until it is full; start the products; wait for the previous ones; free their stage
    barrier; close the mbarriers; accumulator += sums
    """
    _check(product.label, allocator)
    ring, mapping, label = _Ring(product, allocator), product.mapping, product.label
    warp, _, group, member = map(index, mapping.thread_variables)
    is_first_lane = equal(group + member, 0)
    active = product.active.intersect(box(mapping.thread_dims))
    producer = active.intersect(to_sizes(all_of(equal(warp, label.row_warps), is_first_lane)))
    consumers = active.intersect(to_sizes(less(warp, label.row_warps)))

    stage = mapping.lane("stage", label.stages)
    full, empty = ring.full(index(stage.variable)), ring.empty(index(stage.variable))
    lanes = mapping.lanes[product.place]
    total = allocator.by_lanes("product", "sums", FLOAT32, lanes)
    sums = Element(FLOAT32, total.array, (ZERO,) * len(lanes))
    pin = _call(f"pin<{label.columns // 2}>", sums)
    return (
        work_over(_call("open_mbarrier", full, _number(1)), producer, stage),
        work_over(_call("open_mbarrier", empty, _number(label.row_warps)), producer, stage),
        work_over(Barrier("Wait until the mbarriers are open."), product.active),
        ring.produced(producer),
        work_over(Assign(total, constant(0, FLOAT32)), consumers, *lanes),
        work_over(pin, consumers),
        ring.consumed(consumers, sums, warp // WARPS_IN_A_GROUP, is_first_lane),
        work_over(_call("await_products<0>"), consumers),
        work_over(pin, consumers),
        work_over(Barrier("Wait until every thread has done with the mbarriers."), product.active),
        *(work_over(_call("close_mbarrier", mbarrier), producer, stage) for mbarrier in (full, empty)),
        product.added(total),
    )


class _Ring:
    """The stages, each of which holds the boxes of the left operand and then those of the right."""

    def __init__(self, product: TileProduct, allocator: Allocator) -> None:
        self.product, self.label = product, product.label
        self.boxes = [TensorCopyBoxes(product, operand) for operand in (product.left, product.right)]
        self.starts, self.size = (0, self.label.rows * PANEL), (self.label.rows + self.label.columns) * PANEL
        self.tiles = allocator.managed("product", "tiles", product.instruction.dtype, [self.label.stages, self.size])
        self.mbarriers = allocator.managed("product", "mbarriers", BY_NAME["u64"], [2, self.label.stages])
        allocator.dynamic = self.tiles.name

    def full(self, stage: Index) -> Element:
        return Element(self.mbarriers.dtype, self.mbarriers.name, (ZERO, stage))

    def empty(self, stage: Index) -> Element:
        return Element(self.mbarriers.dtype, self.mbarriers.name, (index(1), stage))

    def produced(self, where: isl.Set) -> SerialLoop:
        k_tile, where = self._main_loop(where)
        stage, phase = k_tile % self.label.stages, k_tile // self.label.stages
        bodies = [
            _call("await_phase", self.empty(stage), _number((phase + 1) % 2)),
            _call("arrive_expecting", self.full(stage), _number(self.size * self.tiles.dtype.itemsize)),
        ]
        for boxes, start in zip(self.boxes, self.starts, strict=True):
            for offset, corner in boxes.corners(*self.product.k_tile_start(k_tile)):
                ends = self._at(stage, index(start + offset)), self.full(stage)
                bodies.append(Instruction("copy_box", ends, (), tuple(map(_number, corner)), False, boxes.map))
        return SerialLoop(str(k_tile), tuple(work_over(body, where) for body in bodies))

    def consumed(self, where: isl.Set, sums: Element, group: Index, is_first_lane: Index) -> SerialLoop:
        """A stage is given back an iteration late, so that the tensor cores always have work."""
        instruction, (k_tile, where) = self.product.instruction, self._main_loop(where)
        stage, phase = k_tile % self.label.stages, k_tile // self.label.stages
        step = self.product.mapping.lane("step", PANEL // instruction.depth)
        sides = group * WARPS_IN_A_GROUP * ROWS, ZERO
        matrices = tuple(
            self._at(stage, start + boxes.offset(side, index(step.variable) * instruction.depth))
            for boxes, start, side in zip(self.boxes, self.starts, sides, strict=True)
        )
        flags = ", ".join(str(boxes.transposed).lower() for boxes in self.boxes)
        helper = f"{instruction.helper}<{self.label.columns}, {flags}>"
        gives_back = IndexValue(BOOL, all_of(is_first_lane, at_least(k_tile, 1)))
        body = (
            work_over(_call("await_phase", self.full(stage), _number(phase % 2)), where),
            work_over(_call("fence_products"), where),
            work_over(Instruction(helper, (sums,), matrices, collective=False), where, step),
            work_over(_call("commit_products"), where),
            work_over(_call("await_products<1>"), where),
            work_over(_call("arrive_if", self.empty((k_tile - 1) % self.label.stages), gives_back), where),
        )
        return SerialLoop(str(k_tile), body)

    def _main_loop(self, where: isl.Set) -> tuple[Index, isl.Set]:
        k_tile = index(self.product.mapping.variable("turn"))
        return k_tile, where.intersect(to_sizes(all_of(at_least(k_tile, 0), less(k_tile, self.product.k_tiles))))

    def _at(self, stage: Index, offset: Index) -> Element:
        return Element(self.tiles.dtype, self.tiles.name, (stage, offset))


def _check(label: Tensorize, allocator: Allocator) -> None:
    if label.rows != ROWS * label.row_warps or label.row_warps % WARPS_IN_A_GROUP or label.column_warps != 1:
        raise IllegalSchedule(f"needs a warp for each {ROWS} rows for wgmma, in groups of {WARPS_IN_A_GROUP}")
    if label.depth != PANEL or label.columns % PANEL or max(label.rows, label.columns) > MOST_LINES:
        raise IllegalSchedule(f"needs a depth of {PANEL} for wgmma, and at most {MOST_LINES} rows and columns")
    need, limit = label.columns // 2 + SPARE_REGISTERS, REGISTERS // (label.row_warps // WARPS_IN_A_GROUP + 1)
    if need > limit:
        raise DeviceLimit(f"a tile of {label.rows} by {label.columns}", "registers in a thread", need, limit)
    if allocator.dynamic:
        raise IllegalSchedule("needs a kernel with no other use of wgmma")


def _call(helper: str, operand: Element | None = None, *values: Expression) -> Instruction:
    """Whole warps take each branch here, but not the whole block."""
    return Instruction(helper, (operand,) if operand else (), (), values, collective=False)


def _number(value: Index | int) -> Expression:
    return IndexValue(INT32, index(value))
