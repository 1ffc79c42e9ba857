"""The registers that a matrix instruction adds to, and their way from and to the statement's accumulator."""

import islpy as isl

from polysched.lower.gpu.items import work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.product import COLUMN, ROW, TileProduct
from polysched.lower.lowered import Work
from polysched.model.dtypes import FLOAT32
from polysched.model.expressions import Apply, Element, Expression, constant, substitute
from polysched.model.index import ZERO
from polysched.model.statements import Assign

# The order of a thread's sums, slowest first, as both instructions take them.
ORDER = "row.fragment", "column.fragment", "row.half", "column.pair"


class Sums:
    """They start at zero, and are added to the accumulator in the end.

    In a chain that would happen in every tile, and need the registers twice. There they start at the accumulator's
    value if they can, and replace it: the compiler then keeps both in one register.
    """

    def __init__(self, product: TileProduct, allocator: Allocator) -> None:
        self.product, self.lanes = product, tuple(product.mapping.lanes[product.place])
        self.each = allocator.by_lanes("product", "sums", FLOAT32, [product.lane(dim) for dim in ORDER])

    @property
    def of_fragment(self) -> Element:
        """The first of the four in the fragment that the lanes name."""
        return Element(FLOAT32, self.each.array, (*self.each.subscripts[:2], ZERO, ZERO))

    @property
    def first(self) -> Element:
        return Element(FLOAT32, self.each.array, (ZERO,) * len(ORDER))

    def started(self, threads: isl.Set) -> list[Work]:
        update, where = self.product.update()
        cleared = work_over(Assign(self.each, constant(0, FLOAT32)), threads, *self.lanes)
        if not self._replace(update.target):
            return [cleared]
        copied = Work((Assign(self.each, update.target),), where, self.lanes)
        return [copied] if cleared.where.is_subset(where) else [cleared, copied]

    def finished(self) -> Work:
        update, where = self.product.update()
        if self._replace(update.target):
            return Work((Assign(update.target, self.each),), where, self.lanes)
        at = dict(zip((ROW, COLUMN), self.product.owned(), strict=True))
        value: Expression = self.each
        for scale in self.product.scales:
            value = Apply(FLOAT32, "multiply", (substitute(scale, at), value))
        return Work((update.operator.into(update.target, value),), where, self.lanes)

    def _replace(self, accumulator: Element) -> bool:
        return self.product.is_in_chain and accumulator.dtype == FLOAT32 and not self.product.scales
