"""An operand as boxes that the tensor memory accelerator copies."""

from collections.abc import Iterator

from polysched.analysis.alignment import is_aligned
from polysched.analysis.spans import without
from polysched.errors import IllegalSchedule
from polysched.lower.gpu.tensor.product import K, MatrixOperand, TileProduct
from polysched.model.affine import to_sizes
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.expressions import Element
from polysched.model.index import ONE, TRUE, ZERO, Index, all_of, at_least, less
from polysched.model.instructions import PANEL
from polysched.model.statements import TensorMap

MOST_AXES = 5


class TensorCopyBoxes:
    """Their lines are `PANEL` elements along `K`, or if the operand is `transposed`, along its side.

    A stage has `size` elements: all boxes of the first `PANEL` terms, and then those of the next. Making one raises
    unless the operand is a plain part of an array, whose rows are aligned.
    """

    def __init__(self, product: TileProduct, operand: MatrixOperand) -> None:
        value, ranges = operand.value, product.state.sizes.ranges
        if not isinstance(value, Element) or value.children or value.guard != TRUE:
            raise IllegalSchedule("needs factors that are plain elements of arrays, for tensor copies")
        self.product, self.operand, self.array = product, operand, product.state.arrays[value.array]
        self.size = operand.extent * product.label.depth
        self.subscripts = value.indices
        side, depth = self._axis_of(operand.side), self._axis_of(K)
        self.transposed = self.array.strides[depth] != ONE
        fast, slow = (side, depth) if self.transposed else (depth, side)
        others = [n for n in reversed(self.array.memory_order) if n not in (side, depth) and self.array.shape[n] != ONE]
        if side == depth or self.array.strides[fast] != ONE or len(others) + 2 > MOST_AXES:
            raise self._refusal(f"contiguous along the terms or across them, with at most {MOST_AXES} axes")
        axes = (fast, *(n for n in reversed(self.array.memory_order) if n in (slow, *others)))
        lines = PANEL if self.transposed else operand.extent
        extents = {slow: lines, fast: PANEL}
        self.map = TensorMap(self.array.name, axes, tuple(extents.get(axis, 1) for axis in axes))

        corner = self.subscripts[fast].substitute({operand.side: 0, K: 0})
        steps = [corner, *(self.array.strides[n] for n in axes[1:])]
        if not is_aligned(self.array, ZERO, ranges, VECTOR_BYTES // self.array.dtype.itemsize, steps):
            raise self._refusal(f"in rows that start at multiples of {VECTOR_BYTES} bytes")
        # A copy fills with zeros only what lies outside the array.
        term = self.subscripts[depth]
        inside = to_sizes(all_of(at_least(term, 0), less(term, self.array.shape[depth])))
        if not product.whole(operand).intersect(inside).is_subset(without(operand.valid, [operand.side])):
            raise self._refusal(f"to end where the terms do, or a multiple of {PANEL} terms")

    def corners(self, k_tile: Index) -> Iterator[tuple[int, list[Index]]]:
        """For each box of a stage, the elements that come before it there, and its coordinates."""
        start, outer = self.product.k_tile_start(k_tile)
        for k in range(0, self.product.label.depth, PANEL):
            for first in range(0, self.operand.extent, PANEL) if self.transposed else [0]:
                at = {self.operand.side: ZERO + first, K: start + k, **outer}
                yield (
                    k * self.operand.extent + first * PANEL,
                    [self.subscripts[n].substitute(at) for n in self.map.axes],
                )

    def offset(self, step: Index) -> Index:
        """How far into a stage the matrix of one instruction starts, before the swizzle."""
        depth = self.product.instruction.depth
        panel, k = step // (PANEL // depth), step % (PANEL // depth) * depth
        return panel * self.operand.extent * PANEL + (k * PANEL if self.transposed else k)

    def _axis_of(self, variable: str) -> int:
        axes = [n for n, subscript in enumerate(self.subscripts) if variable in subscript.variables]
        if len(axes) != 1 or self.subscripts[axes[0]].slope(variable) != ONE or not self.subscripts[axes[0]].is_affine:
            raise self._refusal("with one axis that counts the terms, and one that counts rows or columns")
        return axes[0]

    def _refusal(self, how: str) -> IllegalSchedule:
        detail = 'Tensor copies do. With instruction="mma", a factor may have any layout.'
        return IllegalSchedule(f"needs {self.array.name} {how}", detail=detail, array=self.array.name)
