"""Which elements one statement gets wrong when its arrays are cut into blocks along an axis.

A stencil that reads at fixed offsets is wrong as far from each end of a block as its offsets go. A boundary condition
is applied at the ends of every block, and so is wrong there too. Anything else that depends on the position is refused.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import islpy as isl

from polysched.errors import Unsupported
from polysched.model.affine import to_set
from polysched.model.expressions import Element, IndexValue, postorder
from polysched.model.index import CONDITIONS, TRUE, Call, Index, index
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.polyhedra.sets import SET, at_sizes, between, constant_bounds, graph, val

# Symbols are studied at values so far above this that nothing which grows with them passes for a halo.
DEEPEST = 4096


@dataclass(frozen=True)
class ChunkAxis:
    """The `axis` of the arguments, and the axis that stands for it in each array that is cut."""

    state: State
    axis: int
    array_axes: Mapping[str, int]
    sizes: Mapping[str, int]

    def extent(self, array: str) -> int:
        return self.state.arrays[array].shape[self.array_axes[array]].evaluate(self.sizes)

    def refusal(self, reason: str) -> Unsupported:
        hint = "Keep that axis in one block, and leave it out with axes=."
        return Unsupported(f"A halo along axis {self.axis}, where {reason},", hint=hint)


@dataclass(frozen=True)
class EdgeEffect:
    """How many elements at the left and the right of `target` a statement gets wrong in a block.

    Those are at least the `edges`. Each of `reads` names an array, and adds so many to that array's own wrong ones.
    `iterator` runs along the axis, unless the statement touches only the edges.
    """

    target: str
    iterator: str | None
    edges: tuple[int, int]
    reads: tuple[tuple[str, int, int], ...]


def edge_effect(cut: ChunkAxis, statement: Statement) -> EdgeEffect | None:
    """None if the statement touches no array that is cut. Raises `Unsupported` if no halo is deep enough."""
    body = statement.body
    if not (touched := [access.array for access in statement.accesses if access.array in cut.array_axes]):
        return None
    if not isinstance(body, Assign):
        raise cut.refusal(f"{statement.name} is opaque")
    if body.target.array not in cut.array_axes:
        raise cut.refusal(f"{statement.name} reduces {touched[0]} along it, or spreads one element over it")
    finder, edges, reads = _PatternFinder(cut, statement, body.target), [], []
    for node in postorder([body.target, body.value]):
        if isinstance(node, IndexValue):
            edges.append(finder.edges(finder.where(node.value)))
        elif isinstance(node, Element):
            pattern = finder.pattern(node)
            edges.append(finder.edges(pattern))
            if node.array in cut.array_axes and not pattern.is_empty():
                low, high = finder.offsets(pattern)
                if finder.is_edge(pattern):  # A block at a true edge must hold what is read there.
                    edges.append((max(-low, high),) * 2)
                else:
                    low, high = finder.offsets(finder.middle(pattern))
                    reads.append((node.array, -low, high + finder.extent - cut.extent(node.array)))
    iterator = None if finder.is_edge(finder.pattern(body.target)) else finder.iterator
    left, right = (max((edge[side] for edge in edges), default=0) for side in (0, 1))
    return EdgeEffect(body.target.array, iterator, (left, right), tuple(reads))


class _PatternFinder:
    """A *pattern* is a set of `[position written, other iterators, ...]`, at the cut's sizes."""

    def __init__(self, cut: ChunkAxis, statement: Statement, target: Element) -> None:
        self._cut, self._statement, self.extent = cut, statement, cut.extent(target.array)
        position = target.subscripts[cut.array_axes[target.array]]
        moving = position.variables.intersection(statement.iterators) if isinstance(position, Index) else ()
        if not isinstance(position, Index) or not position.is_affine or len(moving) > 1:
            raise self._refusal(f"scatters into {target.array}")
        self._position, self.iterator = position, min(moving, default=None)
        self._deepest = min(DEEPEST, self.extent // 3)
        extents = (cut.state.arrays[name].shape[axis] for name, axis in cut.array_axes.items())
        self._varying = {*moving, *(name for extent in extents for name in extent.variables)}

    def pattern(self, element: Element) -> isl.Set:
        """With the element's subscripts, and last its offset from the position if its array is cut."""
        axis, values = self._cut.array_axes.get(element.array), []
        for n, subscript in enumerate(element.subscripts):
            if isinstance(subscript, Index) and subscript.is_affine:
                values += [] if n == axis else [subscript]
            elif n == axis or (isinstance(subscript, Index) and self._varies(subscript)):
                raise self._refusal(f"may read any element of {element.array}")
        if axis is not None and isinstance(along := element.subscripts[axis], Index):
            values.append(along - self._position)
        elif any(self._varies(value) for value in values):
            raise self._refusal(f"reads {element.array}, which is not cut, by its position")
        return self._points(element.guard, values)

    def where(self, value: Index) -> isl.Set:
        """The pattern in which `value` is true. Only a condition may depend on the position."""
        if self._varies(value) and not (isinstance(value.atom, Call) and value.atom.operator in CONDITIONS):
            raise self._refusal("computes with its position, or with the axis's length")
        return self._points(value if self._varies(value) else TRUE, [])

    def edges(self, pattern: isl.Set) -> tuple[int, int]:
        """How far from either end the last position lies whose pattern is not that of the one before."""
        moved = pattern.preimage_multi_aff(_step_back(pattern.get_space()))
        changes = pattern.subtract(moved).union(moved.subtract(pattern))
        left = constant_bounds(between(changes, 0, 0, self.extent // 2))[1] or 0
        first = constant_bounds(between(changes, 0, self.extent // 2 + 1, self.extent))[0]
        right = 0 if first is None else self.extent - first
        if max(left, right) > self._deepest:
            raise self._refusal("does different things at positions that are far from the edges")
        return left, right

    def offsets(self, pattern: isl.Set) -> tuple[int, int]:
        low, high = constant_bounds(pattern, pattern.dim(SET) - 1)
        if low is None or high is None or max(-low, high) > min(DEEPEST, self.extent // 2):
            raise self._refusal("reads elements from the far end")
        return low, high

    def middle(self, pattern: isl.Set) -> isl.Set:
        return between(pattern, 0, self.extent // 2, self.extent // 2)

    def is_edge(self, pattern: isl.Set) -> bool:
        return self.middle(pattern).is_empty()

    def _varies(self, value: Index) -> bool:
        return not self._varying.isdisjoint(value.variables | self._cut.state.sizes.expand(value).variables)

    def _points(self, condition: Index, values: Iterable[Index]) -> isl.Set:
        statement = self._statement
        if not condition.is_affine and self._varies(condition):
            raise self._refusal("has a condition on its position that is not affine")
        instances = statement.domain
        if condition.is_affine:
            instances = instances.intersect(to_set(condition, statement.name, statement.iterators))
        others = [index(name) for name in statement.iterators if name != self.iterator]
        points = graph(instances, map(statement.function, [self._position, *others, *values])).range()
        return at_sizes(points, self._cut.sizes)

    def _refusal(self, reason: str) -> Unsupported:
        return self._cut.refusal(f"{self._statement.name} {reason}")


def _step_back(space: isl.Space) -> isl.MultiAff:
    same = isl.MultiAff.identity(space.map_from_set())
    return same.set_aff(0, same.get_aff(0).add_constant_val(val(-1)))
