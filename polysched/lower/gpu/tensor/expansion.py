"""The `Tensorize` marks of one kernel, which share its shared memory, its loops and its threads."""

from dataclasses import replace

from polysched.errors import IllegalSchedule
from polysched.lower.gpu.memory.allocator import Allocator
from polysched.lower.gpu.tensor.cells import with_lean_cells
from polysched.lower.gpu.tensor.product import tile_products
from polysched.lower.gpu.tensor.stores import with_wide_stores
from polysched.lower.gpu.tensor.warpgroups import GroupProducts
from polysched.lower.gpu.tensor.warps import WarpProducts
from polysched.lower.gpu.thread_mapping import ThreadMapping
from polysched.lower.lowered import Items, LoweredKernel
from polysched.model.marks import Tensorize
from polysched.model.tree import Loop, Mark, labels_under


class TensorExpansion:
    """Lowering calls `at_mark` and `around` from the leaves up, and then `promoted`, `persistent` and `finished`."""

    def __init__(self, mapping: ThreadMapping, allocator: Allocator) -> None:
        self.mapping, self.allocator = mapping, allocator
        self.products: GroupProducts | WarpProducts | None = None
        labels = labels_under(mapping.region.nodes, Tensorize)
        if len({(label.instruction == "wgmma", label.blocks) for label in labels}) > 1:
            raise IllegalSchedule("needs wgmma for all products of a kernel or for none, and one number of blocks")
        self.blocks = labels[0].blocks

    def at_mark(self, mark: Mark, label: Tensorize) -> Items:
        products = tile_products(self.mapping, mark, label)
        if self.products is None:
            in_groups = label.instruction == "wgmma"
            self.products = GroupProducts(products[0], self.allocator) if in_groups else WarpProducts(self.allocator)
        return self.products.multiplied(products)

    def around(self, loop: Loop, items: Items) -> Items:
        return self.products.around(loop, items) if self.products else items

    def promoted(self, items: Items) -> Items:
        """The kernel's items, once its arrays are in registers, with cheaper work on the sums."""
        items = with_lean_cells(items, self.mapping, self.allocator)
        if isinstance(self.products, GroupProducts):
            items = with_wide_stores(items, self.products.first, self.allocator)
        return items

    def finished(self, kernel: LoweredKernel) -> LoweredKernel:
        return self.products.finished(kernel) if isinstance(self.products, GroupProducts) else kernel

    def persistent(self, kernel: LoweredKernel) -> LoweredKernel:
        """The kernel with no more blocks along x than the marks ask for. Each then takes several tiles in turn."""
        along_x = [axis.extent for axis in kernel.axes if axis.name == "block.x"]
        if not self.blocks or not along_x or self.mapping.state.sizes.ranges.interval(along_x[0])[1] <= self.blocks:
            return kernel
        return replace(kernel, strided=kernel.strided | {"block.x"}, blocks=self.blocks)
