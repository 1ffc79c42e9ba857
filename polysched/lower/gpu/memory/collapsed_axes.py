"""See the contiguous axes of an array as one, where a flattened loop runs through them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element
from polysched.model.index import Index, delinearize, product

Axes = tuple[int, ...]


@dataclass(frozen=True)
class CollapsedView:
    """`original` with one axis for each of `runs`, which lists some of its axes, slowest first.

    A tile of `x[c, f // W, f % W]` is no box. In the view it is one, of `x[c, f]`.
    """

    original: Array
    runs: tuple[Axes, ...]

    @cached_property
    def array(self) -> Array:
        shape = tuple(product(self.original.shape[axis] for axis in run) for run in self.runs)
        return replace(self.original, shape=shape, strides=tuple(self.original.strides[run[-1]] for run in self.runs))

    def element(self, element: Element) -> Element:
        """An element of `original`, in the view."""
        joined = (_joined(self.original, run, element) if run[1:] else element.subscripts[run[0]] for run in self.runs)
        return replace(element, subscripts=tuple(joined))

    def original_element(self, subscripts: Sequence[Index], guard: Index) -> Element:
        dims: dict[int, Index] = {}
        for run, number in zip(self.runs, subscripts, strict=True):
            dims.update(zip(run, delinearize(number, (self.original.shape[axis] for axis in run[1:])), strict=True))
        return Element(self.original.dtype, self.original.name, tuple(dims[n] for n in sorted(dims)), guard)


def view_for(array: Array, elements: Sequence[Element | None]) -> CollapsedView:
    """The view in which the subscripts of `elements` need no division, as far as merging axes can give that."""
    order, runs = array.memory_order, []
    while order:
        candidates = (tuple(order[-length:]) for length in range(2, len(order) + 1))
        runs.append(next((run for run in candidates if _simplifies(array, run, elements)), (order[-1],)))
        order = order[: -len(runs[-1])]
    return CollapsedView(array, tuple(sorted(runs)))


def _simplifies(array: Array, run: Axes, elements: Sequence[Element | None]) -> bool:
    if any(array.strides[outer] != array.strides[inner] * array.shape[inner] for outer, inner in pairwise(run)):
        return False
    divided = False
    for element in elements:
        if element is None or not element.guard.is_affine:
            return False
        dims = [s for axis in run if isinstance(s := element.subscripts[axis], Index)]
        if len(dims) < len(run) or any(_joined(array, run, element).calls()):
            return False
        divided |= any(dims[0].calls()) and any(dims[-1].calls())
    return divided


def _joined(array: Array, run: Axes, element: Element) -> Index:
    shape = tuple(array.shape[axis] for axis in run)
    merged = replace(array, shape=shape, strides=dense_strides(shape))
    return merged.address([element.static_subscripts[axis] for axis in run])
