"""The schedule tree as typed, immutable nodes that hold isl's sets and functions.

It is isl's schedule tree with a node for each band member, so that a loop has a name, and with the filters kept at
the leaves, so that an edit cannot leave them stale. `isl_tree/` converts between the two.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import is_
from typing import Any, TypeVar, cast

import islpy as isl

from polysched.model.marks import Label
from polysched.polyhedra.sets import graph, simplest_on, simplified

BLOCKS = ("block.x", "block.y", "block.z")
THREADS = ("thread.x", "thread.y", "thread.z")
VIRTUAL = "vthread"

# For each scope of storage, the axes along which one buffer serves every index.
SPANNED = {"global": (*BLOCKS, *THREADS, VIRTUAL), "shared": (*THREADS, VIRTUAL), "warp": THREADS[:1], "register": ()}

# A loop's value at each instance of each statement under it: { statement[iterators] -> [value] }, by statement.
Values = Mapping[str, isl.PwAff]
_Label = TypeVar("_Label")


@dataclass(frozen=True)
class Band:
    """On the first loop of a band. `permutable` and isl's `options` are set only as an adopted tree states them."""

    permutable: bool | None = None
    options: str | None = None


@dataclass(frozen=True)
class Contents:
    """What a subtree holds, its root included. Loops and leaves are in the tree's order."""

    nodes: frozenset[Node]
    loops: Mapping[str, Loop]
    leaves: tuple[Leaf, ...]
    bindings: frozenset[str | None]


class _Subtree:
    """A step rebuilds only the path to what it changes, so the other subtrees keep their cached `contents`."""

    @cached_property
    def contents(self) -> Contents:
        node = cast(Node, self)
        parts = [child.contents for child in children(node)]
        loops = {node.name: node} if isinstance(node, Loop) else {}
        bindings = frozenset(loop.binding for loop in loops.values()).union(*(part.bindings for part in parts))
        leaves = [node] if isinstance(node, Leaf) else []
        for part in parts:
            loops.update(part.loops)
            leaves += part.leaves
        return Contents(frozenset([node]).union(*(part.nodes for part in parts)), loops, tuple(leaves), bindings)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in ("contents", "memos")}


@dataclass(frozen=True, eq=False)
class Loop(_Subtree):
    """Runs `child` in order of `dims`: one for a plain loop, and several, slowest first, for merged loops.

    `coincident` is set only as an adopted tree states it. Nothing relies on it.
    """

    name: str
    dims: tuple[Values, ...]
    child: Node
    binding: str | None = None
    vector: bool = False
    unroll: bool = False
    band: Band | None = None
    coincident: bool | None = None

    @property
    def is_serial(self) -> bool:
        return not self.binding and not self.vector


@dataclass(frozen=True, eq=False)
class Sequence(_Subtree):
    """Runs its children one after another, or in any order if it is not `ordered` (isl's set node)."""

    children: tuple[Node, ...]
    ordered: bool = True


@dataclass(frozen=True, eq=False)
class Mark(_Subtree):
    label: Label
    child: Node


@dataclass(frozen=True, eq=False)
class Leaf(_Subtree):
    """The instances of one statement that run here. After `split_tail`, a statement has several leaves."""

    statement: str
    instances: isl.Set

    @cached_property
    def memos(self) -> dict[Hashable, tuple[object, dict[Hashable, Any]]]:
        """Each `Place.memo`, beside the objects whose identities are in its key."""
        return {}


Node = Loop | Sequence | Mark | Leaf


@dataclass(frozen=True, eq=False)
class Place:
    """A leaf and the path to it: each ancestor from the root down, with the position of the child taken."""

    leaf: Leaf
    path: tuple[tuple[Node, int], ...]

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        return tuple(node for node, _ in self.path if isinstance(node, Loop))

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """What follows from the leaf, and from its loops' names and values at it. It outlasts steps that keep those."""
        values = [dim[self.leaf.statement] for loop in self.loops for dim in loop.dims]
        key = *((loop.name, len(loop.dims)) for loop in self.loops), *map(id, values)
        return self.leaf.memos.setdefault(key, (values, {}))[1]

    def values(self, loops: Iterable[Loop]) -> list[isl.PwAff]:
        """The dimensions of `loops`, as functions that need only be right on this leaf."""
        return [self._own(dim[self.leaf.statement]) for loop in loops for dim in loop.dims]

    def _own(self, value: isl.PwAff) -> isl.PwAff:
        """`value` without the pieces for the statement's other leaves, which would multiply in each comparison."""
        if value.n_piece() < 2 and value.domain().plain_is_universe():
            return value
        if id(value) not in self._simplified:
            self._simplified[id(value)] = value, simplest_on(value, self.leaf.instances)
        return self._simplified[id(value)][1]

    @cached_property
    def _simplified(self) -> dict[int, tuple[isl.PwAff, isl.PwAff]]:
        return {}

    def times(self, loops: Iterable[Loop]) -> isl.Map:
        """`{ instance -> [the dimensions of loops] }`"""
        return graph(self.leaf.instances, self.values(loops))

    def loops_above(self, node: Node) -> tuple[Loop, ...]:
        depth = next((n for n, (ancestor, _) in enumerate(self.path) if ancestor is node), len(self.path))
        return tuple(ancestor for ancestor, _ in self.path[:depth] if isinstance(ancestor, Loop))

    def labels(self, kind: type[_Label]) -> list[_Label]:
        """Those of one kind on the marks above the leaf, outermost first."""
        return _labels((node for node, _ in self.path), kind)

    @property
    def is_marked(self) -> bool:
        return any(isinstance(node, Mark) for node, _ in self.path)

    def is_under(self, node: Node) -> bool:
        return node is self.leaf or any(ancestor is node for ancestor, _ in self.path)


def children(node: Node) -> tuple[Node, ...]:
    return node.children if isinstance(node, Sequence) else () if isinstance(node, Leaf) else (node.child,)


def with_children(node: Node, new: Iterable[Node]) -> Node:
    """`node` over other children. Over nothing at all, it is nothing too: an empty sequence."""
    new = tuple(new)
    if isinstance(node, Leaf) or (len(new) == len(old := children(node)) and all(map(is_, new, old))):
        return node
    if isinstance(node, Sequence):
        return sequence(new, node.ordered)
    return new[0] if is_empty(new[0]) else replace(node, child=new[0])


def is_empty(node: Node) -> bool:
    return isinstance(node, Sequence) and not node.children


def sequence(nodes: Iterable[Node], ordered: bool = True) -> Node:
    """`nodes` in order, with no sequence directly inside another and none of one child."""
    flat: list[Node] = []
    for node in nodes:
        flat += node.children if isinstance(node, Sequence) and (node.ordered == ordered or is_empty(node)) else [node]
    return flat[0] if len(flat) == 1 else Sequence(tuple(flat), ordered)


NOTHING = Sequence(())


def walk(node: Node) -> Iterator[Node]:
    """Every node, parents first."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(children(node)))


def leaves(node: Node) -> list[Leaf]:
    return list(node.contents.leaves)


def loops(node: Node) -> list[Loop]:
    return [found for found in walk(node) if isinstance(found, Loop)]


def labels_under(nodes: Iterable[Node], kind: type[_Label]) -> list[_Label]:
    """Those of one kind on the marks anywhere in some subtrees."""
    return _labels((node for top in nodes for node in walk(top)), kind)


def _labels(nodes: Iterable[Node], kind: type[_Label]) -> list[_Label]:
    return [node.label for node in nodes if isinstance(node, Mark) and isinstance(node.label, kind)]


def shared_memo(some: Iterable[Place]) -> dict[Hashable, Any]:
    """The same as `Place.memo`, for several places in their order."""
    first, *others = some
    memo: dict[Hashable, Any] = first.memo.setdefault(tuple((place.leaf, id(place.memo)) for place in others), {})
    return memo


def shared_loops(*leaves: Place) -> list[Loop]:
    """The loops around all of `leaves`, outermost first."""
    return [level[0] for level in zip(*(place.loops for place in leaves), strict=False) if len(set(level)) == 1]


def statement_names(node: Node) -> list[str]:
    return list(dict.fromkeys(leaf.statement for leaf in leaves(node)))


def places(node: Node, path: tuple[tuple[Node, int], ...] = ()) -> list[Place]:
    if isinstance(node, Leaf):
        return [Place(node, path)]
    return [place for n, child in enumerate(children(node)) for place in places(child, (*path, (node, n)))]


def path_to(root: Node, node: Node) -> tuple[tuple[Node, int], ...]:
    """Each ancestor of `node` from the root down, with the position of the child taken."""
    path = []
    while root is not node:
        position = next(n for n, child in enumerate(children(root)) if node in child.contents.nodes)
        path.append((root, position))
        root = children(root)[position]
    return tuple(path)


def transform(node: Node, change: Callable[[Node], Node]) -> Node:
    """Rebuild the tree from the leaves up. `change` sees each node after its children have changed."""
    new = [transform(child, change) for child in children(node)]
    rebuilt = with_children(node, new)
    # A sequence that has shrunk to one child is that child, which `change` has seen.
    return rebuilt if rebuilt in new else change(rebuilt)


def replaced(root: Node, old: Node, new: Node) -> Node:
    if root is old:
        return new
    return with_children(root, [replaced(x, old, new) if old in x.contents.nodes else x for x in children(root)])


def restricted(node: Node, keep: Callable[[Leaf], isl.Set | None]) -> Node:
    """The subtree with only the instances that `keep` returns for each leaf. What is left empty goes."""

    def change(found: Node) -> Node:
        if not isinstance(found, Leaf):
            return found
        kept = keep(found)
        if kept is found.instances:
            return found
        return NOTHING if kept is None or kept.is_empty() else Leaf(found.statement, simplified(kept))

    return transform(node, change)


def chain(node: Node) -> list[Loop]:
    """The perfect nest that starts at `node`: loops with nothing between one and the next."""
    found = []
    while isinstance(node, Loop):
        found.append(node)
        node = node.child
    return found


def nest(outer_first: Iterable[Loop], body: Node) -> Node:
    """Loops, whatever their children were, as a perfect nest around `body`."""
    for loop in reversed(list(outer_first)):
        body = replace(loop, child=body)
    return body


def parts_of(node: Node) -> tuple[Node, ...]:
    """The children of a sequence, or any other node by itself."""
    return node.children if isinstance(node, Sequence) else (node,)


def marks_under(loop: Loop) -> list[Label]:
    """What the marks say that stand between a loop and its body."""
    labels, body = [], loop.child
    while isinstance(body, Mark):
        labels.append(body.label)
        body = body.child
    return labels
