"""The arrays that a kernel can name, and the addresses of their elements."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from polysched.model.arrays import Array, dense_strides
from polysched.model.dtypes import INT64, DType
from polysched.model.expressions import Apply, Element, Expression, IndexValue
from polysched.model.index import ONE, ZERO, Index, index
from polysched.model.ranges import Ranges
from polysched.model.statements import Body, rewritten
from polysched.polyhedra.names import fresh


class Memory:
    def __init__(self, arrays: Mapping[str, Array], buffers: Iterable[Array]) -> None:
        self.arrays = {**arrays, **{buffer.name: buffer for buffer in buffers}}
        self.variables: set[str] = set()

    def registers(self, name: str, dtype: DType, extents: Sequence[int]) -> Array:
        """A new array in registers."""
        shape = tuple(map(index, extents))
        array = Array(fresh(name, self.arrays), dtype, shape, dense_strides(shape), "temporary", scope="register")
        self.arrays[array.name] = array
        return array

    def variable(self, name: str) -> str:
        """A new index variable. Loops and sizes have no "@" in their names."""
        self.variables.add(name := fresh(f"@{name}", self.variables))
        return name

    def addressed(self, bodies: Iterable[Body], values: Mapping[str, Index], ranges: Ranges) -> tuple[Body, ...]:
        """`bodies` at `values`, where the one subscript of each element is its address, simplified by `ranges`."""

        def change(node: Expression) -> Expression:
            if isinstance(node, IndexValue):
                return IndexValue(node.dtype, ranges.simplify(node.value))
            if not isinstance(node, Element):
                return node
            return Element(node.dtype, node.array, (self._address(node, ranges),), ranges.simplify(node.guard))

        return tuple(rewritten(body, change, lambda value: value.substitute(values)) for body in bodies)

    def _address(self, element: Element, ranges: Ranges) -> Index | Expression:
        array = self.arrays[element.array]
        fixed = ranges.simplify(array.address(element.static_subscripts))
        terms = [
            subscript if stride == ONE else Apply(INT64, "multiply", (subscript, IndexValue(INT64, stride)))
            for subscript, stride in zip(element.subscripts, array.strides, strict=True)
            if isinstance(subscript, Expression)
        ]
        if not terms:
            return fixed
        address, *others = terms if fixed == ZERO else [*terms, IndexValue(INT64, fixed)]
        for term in others:
            address = Apply(INT64, "add", (address, term))
        return address


def contracted(array: Array, axes: Sequence[int]) -> tuple[Array, Callable[[Element], Element]]:
    """A dense `array` with only these `axes`, and the change that gives its elements only those subscripts."""
    shape = tuple(array.shape[axis] for axis in axes)
    order = [axes.index(axis) for axis in array.memory_order if axis in axes]

    def change(element: Element) -> Element:
        if element.array != array.name:
            return element
        return replace(element, subscripts=tuple(element.subscripts[axis] for axis in axes))

    return replace(array, shape=shape, strides=dense_strides(shape, order)), change
