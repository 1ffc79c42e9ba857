"""The registers that a matrix instruction adds to, and their way from and to the statement's accumulator."""

from math import prod

import islpy as isl

from polysched.lower.gpu.items import work_over
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.product import COLUMN, ROW, TileProduct
from polysched.lower.lowered import Work
from polysched.model.dtypes import FLOAT32
from polysched.model.expressions import Apply, Element, Expression, constant, substitute
from polysched.model.index import ONE, ZERO
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, parts_of

# The order of a thread's sums, slowest first, as both instructions take them.
ORDER = "row.fragment", "column.fragment", "row.half", "column.pair"


class Sums:
    """They start at zero, and are added to the accumulator in the end.

    In a chain that would happen in every tile, and need the registers twice. There they start at the accumulator's
    value if they can, and replace it: the compiler then keeps both in one register.
    After a loop over slices the addition stays. It costs little there, and without it the assembler serialises `wgmma`.
    """

    def __init__(self, product: TileProduct, allocator: Allocator) -> None:
        self.product, self.lanes = product, tuple(product.mapping.lanes[product.place])
        self.each = allocator.by_lanes("product", "sums", FLOAT32, [product.lane(dim) for dim in ORDER])
        self.count = prod(lane.extent for lane in self.lanes)

    @property
    def of_fragment(self) -> Element:
        """The first of the four in the fragment that the lanes name."""
        return Element(FLOAT32, self.each.array, (*self.each.subscripts[:2], ZERO, ZERO))

    @property
    def first(self) -> Element:
        return Element(FLOAT32, self.each.array, (ZERO,) * len(ORDER))

    @property
    def start_at_zero(self) -> bool:
        return not self._replace(self.product.update()[0].target) or self._follow_a_zero()

    def started(self, threads: isl.Set) -> list[Work]:
        update, where = self.product.update()
        cleared = work_over(Assign(self.each, constant(0, FLOAT32)), threads, *self.lanes)
        if self.start_at_zero:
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
        product = self.product
        if accumulator.dtype != FLOAT32 or product.scales or self._shares_accumulator(accumulator):
            return False
        return product.is_in_chain and product.k_tiles == ONE

    def _shares_accumulator(self, accumulator: Element) -> bool:
        """Whether another sum under the mark may add to it too."""
        arrays, statements = self.product.state.arrays, self.product.state.statements
        targets = [statements[leaf.statement].accesses[-1].array for leaf in self.product.mark.contents.leaves]
        return sum(arrays[name].storage == arrays[accumulator.array].storage for name in targets) > 1

    def _follow_a_zero(self) -> bool:
        """Whether the last statement to touch the accumulator, just ahead of the mark, sets all of it to 0."""
        product, state = self.product, self.product.state
        update, where = product.update()
        depth = next(n for n, (node, _) in enumerate(product.place.path) if node is product.mark)
        (parent, position), storage = product.place.path[depth - 1], state.arrays[update.target.array].storage
        for node in reversed(parts_of(parent)[:position]):
            places = state.places_under(node)
            statements = [state.statements[place.leaf.statement] for place in places]
            if any(state.arrays[access.array].storage == storage for one in statements for access in one.accesses):
                runs, iterators = product.mapping.in_variables(places[0])
                zero = Assign(update.target, constant(0, FLOAT32))
                return isinstance(node, Leaf) and statements[0].substituted(iterators).body == zero and where <= runs
        return False
