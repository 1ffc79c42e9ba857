"""Store an element once, where neighbouring statements both write it, as the two sides of an `if` do.

    y[j] = where(c, a, y[j])
    y[j] = where(not c, b, y[j])      ->      y[j] = where(c, a, b)

Ranges show that no other read of the second statement meets the element.
"""

from collections.abc import Iterable

from polysched.lower.addresses import Memory
from polysched.lower.cpu.nodes import map_bodies, may_fault
from polysched.lower.ir import Node, Run
from polysched.model.dtypes import HALVES
from polysched.model.expressions import Apply, Element, loads_of, replacing, rewrite
from polysched.model.index import TRUE, Index
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign


def merge_stores(nodes: Iterable[Node], memory: Memory, ranges: Ranges) -> tuple[Node, ...]:
    def merged(nodes: Iterable[Node]) -> tuple[Node, ...]:
        found: list[Node] = []
        for node in nodes:
            match found[-1:], node:
                case [Run((Assign() as first,))], Run((Assign() as then,)) if _may_join(first, then, memory, ranges):
                    found[-1] = Run((_joined(first, then),))
                case _:
                    found.append(map_bodies(node, merged))
        return tuple(found)

    return tuple(map_bodies(node, merged) for node in nodes)


def _may_join(first: Assign, second: Assign, memory: Memory, ranges: Ranges) -> bool:
    """Whether they have one target in memory, which no other read of the second can meet."""
    target, array = first.target, memory.arrays[first.target.array]
    (address,) = target.subscripts
    if second.target is not target or target.guard != TRUE or not isinstance(address, Index):
        return False
    if array.scope != "global" or array.dtype in HALVES or may_fault([Run((first,))]):
        return False

    def is_apart(read: Element) -> bool:
        if read.array != array.name or not isinstance(read.subscripts[0], Index):
            return memory.arrays[read.array].storage != array.storage
        low, high = ranges.interval(read.subscripts[0] - address)
        return low > 0 or high < 0

    return all(x is target or is_apart(x) for x in loads_of(second.value))


def _joined(first: Assign, second: Assign) -> Assign:
    match value := rewrite(second.value, replacing({first.target: first.value})):
        case Apply(dtype, "where", (Apply(_, "logical_not", (test,)), other, Apply(_, "where", (same, then, _)))):
            if same is test:
                return Assign(first.target, Apply(dtype, "where", (test, then, other)))
    return Assign(first.target, value)
