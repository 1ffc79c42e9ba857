"""A ring of stages in shared memory, which one thread fills by tensor copies while the warps that hold sums read it.

Two mbarriers guard each stage: a phase of one ends when the stage is full, and of the other when it has been read.

    producer: wait until the stage is empty; start its copies; go on to the next
    consumers: wait until it is full; multiply; give it back; go on to the next

Each thread counts the stage and the phase in registers. So the ring runs on from one tile to the next, whatever the
bounds of the loops around it, and the producer is ahead by as many stages as there are.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import islpy as isl

from polysched.lower.gpu.items import work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.tma_boxes import TensorCopyBoxes
from polysched.lower.lowered import Work
from polysched.model.affine import to_sizes
from polysched.model.dtypes import BOOL, BY_NAME, INT32
from polysched.model.expressions import Element, Expression, IndexValue, apply, constant, test, where
from polysched.model.index import ONE, TRUE, ZERO, Index, index
from polysched.model.statements import Assign, Body, Instruction

_FULL, _EMPTY = ZERO, ONE


class BoxRing:
    """Each stage holds the boxes of some operands, one after another."""

    def __init__(self, operands: Sequence[TensorCopyBoxes], stages: int, allocator: Allocator) -> None:
        self.stages = stages
        *self.starts, self.size = accumulate((boxes.size for boxes in operands), initial=0)
        name = operands[0].array.name if len(operands) == 1 else "product"
        self.tiles = allocator.managed(name, "tiles", operands[0].array.dtype, [stages, self.size])
        self.mbarriers = allocator.managed(name, "mbarriers", BY_NAME["u64"], [stages, 2])
        allocator.dynamic.append(self.tiles.name)
        self.phase = allocator.by_lanes(name, "phase", INT32, [])
        self.stage = allocator.by_lanes(name, "stage", INT32, []) if stages > 1 else None

    def opened(self, producer: isl.Set, consumer_warps: int) -> list[Work]:
        """What comes ahead of the ring's first use, with a barrier in between."""
        counters = [Assign(counter, _number(0)) for counter in (self.stage, self.phase) if counter]
        mbarriers = [
            call("open_mbarrier", self._mbarrier(kind, stage), _number(arrivals))
            for kind, arrivals in ((_FULL, 1), (_EMPTY, consumer_warps))
            for stage in range(self.stages)
        ]
        return [*(work_over(x, to_sizes(TRUE)) for x in counters), *(work_over(x, producer) for x in mbarriers)]

    def filled(self, operands: Sequence[TensorCopyBoxes], k_tile: Index) -> list[Body]:
        """The producer's turn. In the first round it waits for a phase that is over from the start."""
        full = self._mbarrier(_FULL)
        bodies = [
            call("await_phase", self._mbarrier(_EMPTY), self._other_phase),
            call("arrive_expecting", full, _number(self.size * self.tiles.dtype.itemsize)),
        ]
        for number, boxes in enumerate(operands):
            for offset, corner in boxes.corners(k_tile):
                ends, values = (self.at(number, index(offset)), full), tuple(IndexValue(INT32, x) for x in corner)
                bodies.append(Instruction("copy_box", ends, (), values, False, boxes.map))
        return [*(replace(body, stage=self.stage) for body in bodies), *self.advanced()]

    def awaited(self) -> Body:
        return replace(call("await_phase", self._mbarrier(_FULL), self.phase), stage=self.stage)

    def given_back(self, arrives: Index, is_previous: bool = False) -> Body:
        """One lane of each warp `arrives`, for the current stage or for the one before."""
        stage: Expression | None = self.stage
        if is_previous and self.stage:
            is_first, before = test("equal", self.stage, _number(0)), apply("subtract", self.stage, _number(1))
            stage = where(is_first, _number(self.stages - 1), before)
        return replace(call("arrive_if", self._mbarrier(_EMPTY), IndexValue(BOOL, arrives)), stage=stage)

    def advanced(self) -> list[Body]:
        if self.stage is None:
            return [Assign(self.phase, self._other_phase)]
        is_last = test("equal", self.stage, _number(self.stages - 1))
        return [
            Assign(self.phase, where(is_last, self._other_phase, self.phase)),
            Assign(self.stage, where(is_last, _number(0), apply("add", self.stage, _number(1)))),
        ]

    def at(self, operand: int, offset: Index) -> Element:
        """An element of one of the operands, for an instruction that is given the `stage`."""
        return Element(self.tiles.dtype, self.tiles.name, (ZERO, offset + self.starts[operand]))

    @property
    def _other_phase(self) -> Expression:
        return apply("bitwise_xor", self.phase, _number(1))

    def _mbarrier(self, kind: Index, stage: int = 0) -> Element:
        return Element(self.mbarriers.dtype, self.mbarriers.name, (index(stage), kind))


def call(helper: str, operand: Element | None = None, *values: Expression) -> Instruction:
    """Whole warps take each branch here, but not the whole block."""
    return Instruction(helper, (operand,) if operand else (), (), values, collective=False)


def _number(value: int) -> Expression:
    return constant(value, INT32)
