"""The loops that only the host's IR has, and walks through that IR."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from polysched.codegen.ir import For, If, Node, Run
from polysched.model.statements import accesses_of


@dataclass(frozen=True)
class Threads(For):
    """Threads share out the iterations: in equal runs, or one by one if they are `uneven`."""

    uneven: bool = False


@dataclass(frozen=True)
class Vectors(For):
    """The iterations are independent, and run a vector at a time."""


def descendants(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, For):
            yield from descendants(node.body)
        elif isinstance(node, If):
            yield from descendants((*node.then, *node.otherwise))


def arrays_in(nodes: Iterable[Node]) -> set[str]:
    bodies = (body for node in descendants(nodes) if isinstance(node, Run) for body in node.bodies)
    return {access.array for body in bodies for access in accesses_of(body)}
