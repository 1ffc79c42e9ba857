"""The loops that only the host's IR has, and walks through that IR."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from polysched.lower.ir import For, If, Node, Run
from polysched.lower.walk import branch
from polysched.model.expressions import Checked, Expression, postorder, rewrite
from polysched.model.index import Index
from polysched.model.statements import Assign, Body, accesses_of, mapped


@dataclass(frozen=True)
class Threads(For):
    """Threads share out the iterations: in equal runs, or one by one if `uneven`.

    The loop makes at most so many `accesses`, if a simple bound is known. Below `least`, one thread runs it.
    """

    uneven: bool = False
    accesses: Index | None = None
    least: int = 0


@dataclass(frozen=True)
class Vectors(For):
    """The iterations are independent, and run a vector at a time."""


@dataclass(frozen=True, kw_only=True)
class Strips(For):
    """The loop `whole`, run `length` iterations at a time, with a poll before each strip. An iteration does `work`."""

    whole: For
    length: int
    work: int


def in_vectors(loop: For) -> Vectors:
    return Vectors(loop.variable, loop.first, loop.last, loop.step, loop.body)


def descendants(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, For):
            yield from descendants(node.body)
        elif isinstance(node, If):
            yield from descendants((*node.then, *node.otherwise))


def bodies_in(nodes: Iterable[Node]) -> list[Body]:
    return [body for node in descendants(nodes) if isinstance(node, Run) for body in node.bodies]


def arrays_in(nodes: Iterable[Node]) -> set[str]:
    return {access.array for body in bodies_in(nodes) for access in accesses_of(body)}


def expressions_in(nodes: Iterable[Node]) -> list[Expression]:
    return postorder(
        root for body in bodies_in(nodes) if isinstance(body, Assign) for root in (body.target, body.value)
    )


def may_fault(nodes: Iterable[Node]) -> bool:
    return any(isinstance(value, Checked) for value in expressions_in(nodes))


def changed(
    nodes: Iterable[Node], body: Callable[[Body], Body], value: Callable[[Index], Index] = lambda same: same
) -> tuple[Node, ...]:
    """`nodes` with `body` applied to each statement, and `value` to each bound and condition."""
    found: list[Node] = []
    for node in nodes:
        if isinstance(node, If):
            found += branch(value(node.condition), *(changed(x, body, value) for x in (node.then, node.otherwise)))
        elif isinstance(node, For):
            inside = changed(node.body, body, value)
            found.append(replace(node, first=value(node.first), last=value(node.last), body=inside))
        else:
            found.append(Run(tuple(map(body, node.bodies))) if isinstance(node, Run) else node)
    return tuple(found)


def with_indices(nodes: Iterable[Node], change: Callable[[Index], Index]) -> tuple[Node, ...]:
    return changed(nodes, lambda body: mapped(body, lambda root: rewrite(root, change_index=change)), change)


def with_expressions(nodes: Iterable[Node], change: Callable[[Expression], Expression]) -> tuple[Node, ...]:
    return changed(nodes, lambda body: mapped(body, lambda root: rewrite(root, change)))
