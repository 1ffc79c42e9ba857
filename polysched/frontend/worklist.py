"""The worklist algorithm: everything that some starting points lead to."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Node = TypeVar("_Node")


def reachable(
    starts: Iterable[_Node], successors: Callable[[_Node], Iterable[_Node]], key: Callable[[_Node], Hashable] = id
) -> list[_Node]:
    """`starts` and all that they lead to, breadth first. Nodes with the same `key` are one, so cycles do no harm."""
    found = list({key(node): node for node in starts}.values())
    seen = set(map(key, found))
    for node in found:
        for successor in successors(node):
            if key(successor) not in seen:
                seen.add(key(successor))
                found.append(successor)
    return found
