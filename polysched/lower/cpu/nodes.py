"""The nodes that only the host's IR has, and walks through that IR."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from polysched.lower.ir import For, If, Node, Prefetch, Run
from polysched.lower.walk import branch
from polysched.model.expressions import Checked, Expression, postorder
from polysched.model.index import Index
from polysched.model.ranges import Ranges
from polysched.model.statements import Assign, Body, accesses_of, rewritten

_Kind = TypeVar("_Kind", bound=For)


@dataclass(frozen=True)
class Threads(For):
    """Threads share out the iterations: in equal runs, or if `uneven` as they come free: one by one, or in `runs`.

    The loop makes at most so many `accesses`, if the sizes decide that and a simple bound is known.
    It may count the iterations of several nested loops, which have been `collapsed`.
    """

    uneven: bool = False
    accesses: Index | None = None
    runs: int | None = None
    collapsed: tuple[str, ...] = ()


class Vectors(For):
    """The iterations are independent, and run a vector at a time."""


class Peeled(For):
    """A few iterations from an end of a loop. They are not worth a vector."""


def recast(loop: For, kind: type[_Kind]) -> _Kind:
    return kind(loop.variable, loop.first, loop.last, loop.step, loop.body, loop.unroll)


def descendants(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, For):
            yield from descendants(node.body)
        elif isinstance(node, If):
            yield from descendants((*node.then, *node.otherwise))


def loops_in(nodes: Iterable[Node]) -> list[For]:
    return [node for node in descendants(nodes) if isinstance(node, For)]


def bodies_in(nodes: Iterable[Node]) -> list[Body]:
    return [body for node in descendants(nodes) if isinstance(node, Run) for body in node.bodies]


def arrays_in(nodes: Iterable[Node]) -> set[str]:
    return {access.array for body in bodies_in(nodes) for access in accesses_of(body)}


def expressions_in(nodes: Iterable[Node]) -> list[Expression]:
    assignments = [body for body in bodies_in(nodes) if isinstance(body, Assign)]
    return postorder(root for body in assignments for root in (body.target, body.value))


def may_fault(nodes: Iterable[Node]) -> bool:
    return any(isinstance(value, Checked) for value in expressions_in(nodes))


def map_bodies(node: Node, change: Callable[[Sequence[Node]], tuple[Node, ...]]) -> Node:
    """`node` with `change` applied to its body, or to each of its branches."""
    if isinstance(node, If):
        return If(node.condition, change(node.then), change(node.otherwise))
    return replace(node, body=change(node.body)) if isinstance(node, For) else node


def map_loops(nodes: Iterable[Node], change: Callable[[For], Sequence[Node]]) -> tuple[Node, ...]:
    """`nodes` with each outermost loop replaced by what `change` makes of it."""
    found: list[Node] = []
    for node in nodes:
        found += change(node) if isinstance(node, For) else [map_bodies(node, lambda side: map_loops(side, change))]
    return tuple(found)


def map_innermost(
    nodes: Iterable[Node], ranges: Ranges, change: Callable[[For, Ranges], Sequence[Node]]
) -> tuple[Node, ...]:
    """The same for each innermost loop that is still a plain `For`. `change` also gets the ranges around it."""

    def visit(loop: For) -> Sequence[Node]:
        if not loops_in(loop.body):
            return change(loop, ranges) if type(loop) is For else [loop]
        inside = ranges.between(loop.variable, loop.first, loop.last)
        return [replace(loop, body=map_innermost(loop.body, inside, change))]

    return map_loops(nodes, visit)


def map_statements(
    nodes: Iterable[Node], body: Callable[[Body], Body], value: Callable[[Index], Index] = lambda same: same
) -> tuple[Node, ...]:
    """`nodes` with `body` applied to each statement, and `value` to each bound and condition."""
    found: list[Node] = []
    for node in nodes:
        if isinstance(node, If):
            sides = (map_statements(side, body, value) for side in (node.then, node.otherwise))
            found += branch(value(node.condition), *sides)
        elif isinstance(node, For):
            inside = map_statements(node.body, body, value)
            found.append(replace(node, first=value(node.first), last=value(node.last), body=inside))
        elif isinstance(node, Prefetch):
            found.append(replace(node, first=node.first.rebuilt(lambda same: same, value), stride=value(node.stride)))
        else:
            found.append(Run(tuple(map(body, node.bodies))) if isinstance(node, Run) else node)
    return tuple(found)


def map_indices(nodes: Iterable[Node], change: Callable[[Index], Index]) -> tuple[Node, ...]:
    return map_statements(nodes, lambda body: rewritten(body, change_index=change), change)


def map_expressions(nodes: Iterable[Node], change: Callable[[Expression], Expression]) -> tuple[Node, ...]:
    return map_statements(nodes, lambda body: rewritten(body, change))
