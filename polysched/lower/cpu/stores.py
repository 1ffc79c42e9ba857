"""Store an element once, where neighbouring statements write it in turn, as both sides of an `if` do."""

from collections.abc import Iterable
from dataclasses import replace

from polysched.lower.addresses import Memory
from polysched.lower.ir import For, If, Node, Run
from polysched.model.dtypes import HALVES
from polysched.model.expressions import Apply, Checked, Element, Expression, postorder
from polysched.model.index import TRUE, Index
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign


def stored_once(nodes: Iterable[Node], memory: Memory, ranges: Ranges) -> tuple[Node, ...]:
    found: list[Node] = []
    for node in nodes:
        match found[-1:], node:
            case [Run((Assign() as first,))], Run((Assign() as second,)) if _may_join(first, second, memory, ranges):
                found[-1] = Run((_joined(first, second),))
            case _, For():
                found.append(replace(node, body=stored_once(node.body, memory, ranges)))
            case _, If(condition, then, otherwise):
                found.append(If(condition, stored_once(then, memory, ranges), stored_once(otherwise, memory, ranges)))
            case _:
                found.append(node)
    return tuple(found)


def _may_join(first: Assign, second: Assign, memory: Memory, ranges: Ranges) -> bool:
    """Whether they have one target in memory, which no other read of the second can meet."""
    target, array = first.target, memory.arrays[first.target.array]
    (address,) = target.subscripts
    if second.target is not target or target.guard != TRUE or not isinstance(address, Index):
        return False
    if (
        array.scope != "global"
        or array.dtype in HALVES
        or any(isinstance(x, Checked) for x in postorder([first.value]))
    ):
        return False

    def is_apart(read: Element) -> bool:
        if read.array != array.name or not isinstance(read.subscripts[0], Index):
            return memory.arrays[read.array].storage != array.storage
        low, high = ranges.interval(read.subscripts[0] - address)
        return low > 0 or high < 0

    return all(x is target or is_apart(x) for x in postorder([second.value]) if isinstance(x, Element))


def _joined(first: Assign, second: Assign) -> Assign:
    new: dict[Expression, Expression] = {first.target: first.value}
    for node in postorder([second.value], new.__contains__):
        new[node] = node.rebuilt(new.__getitem__, lambda same: same)
    match new[second.value]:
        case Apply(dtype, "where", (Apply(_, "logical_not", (test,)), other, Apply(_, "where", (same, then, _)))):
            if same is test:
                return Assign(first.target, Apply(dtype, "where", (test, then, other)))
    return Assign(first.target, new[second.value])
