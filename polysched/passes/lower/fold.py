"""Let the iterations of a serial loop reuse one temporary, where each had its own."""

from dataclasses import replace
from itertools import takewhile

from polysched.model.affine import from_function
from polysched.model.arrays import Array, dense_strides
from polysched.model.expressions import Element
from polysched.model.index import Index
from polysched.model.state import State
from polysched.model.tree import Loop, Mark, Node
from polysched.passes.privatize import private_loops, users


def fold(state: State) -> State:
    """Drop the axes of temporaries that only count the outermost serial loops, across which no value lives.

    for t                           for t
      for i: s[t, i] = ...    ->      for i: s[i] = ...
      for i: ... = s[t, i]            for i: ... = s[i]

    The result keeps the old dependences. Those that folding adds are met by the order of launches, or else by the
    barriers of a single block, which are placed from the accesses themselves.
    """
    arrays, statements = dict(state.arrays), dict(state.statements)
    for array in state.arrays.values():
        if array.role != "temporary" or not array.shape or not (places := users(state, array.name)):
            continue
        above = takewhile(_is_serial, (node for node, _ in places[0].path))
        serial = [node for node in above if isinstance(node, Loop) and all(place.is_under(node) for place in places)]
        serial = serial and serial[: len(private_loops(state, array.name))]
        kept = [axis for axis in range(len(array.shape)) if not any(_counts(state, array, axis, x) for x in serial)]
        if len(kept) == len(array.shape):
            continue
        shape = tuple(array.shape[axis] for axis in kept)
        order = [kept.index(axis) for axis in array.memory_order if axis in kept]
        arrays[array.name] = replace(array, shape=shape, strides=dense_strides(shape, order))

        def change(element: Element, name: str = array.name, kept: list[int] = kept) -> Element:
            if element.array != name:
                return element
            return Element(element.dtype, name, tuple(element.subscripts[axis] for axis in kept), element.guard)

        for name in {place.leaf.statement for place in places}:
            statements[name] = statements[name].with_elements(change)
    return replace(state.reordered(state.tree), arrays=arrays, statements=statements)


def _is_serial(node: Node) -> bool:
    """Under a mark, a serial loop may be inside a kernel of many blocks."""
    return not (node.binding or node.vector) if isinstance(node, Loop) else not isinstance(node, Mark)


def _counts(state: State, array: Array, axis: int, loop: Loop) -> bool:
    """Whether every subscript along `axis` is the loop's value plus one offset, so that an iteration uses only one."""
    offsets = set()
    for place in users(state, array.name):
        statement = state.statements[place.leaf.statement]
        value = from_function(loop.digits[0][statement.name], statement.iterators)
        for access in statement.accesses:
            if access.array == array.name:
                subscript = access.element.subscripts[axis] if access.element else None
                if not isinstance(subscript, Index) or not (subscript - value).variables.isdisjoint(
                    statement.iterators
                ):
                    return False
                offsets.add(subscript - value)
    return len(offsets) == 1
