"""Edits of a tree that several passes make."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace

import islpy as isl

from polysched.model.marks import Atomic, Bins, Reduce, Stage
from polysched.model.state import State
from polysched.model.tree import (
    Leaf,
    Loop,
    Mark,
    Node,
    Values,
    leaves,
    loops,
    parts_of,
    replaced,
    restricted,
    statement_names,
    transform,
)
from polysched.polyhedra.names import fresh

_OF_AN_ARRAY = Stage, Reduce, Atomic, Bins


def swapped(state: State, old: Node, new: Node) -> State:
    return state.reordered(replaced(state.tree, old, new))


def mapped(loop: Loop, change: Callable[[str, isl.PwAff], isl.PwAff]) -> Values:
    """The values of a loop of one dimension, changed statement by statement."""
    return {name: change(name, loop.dims[0][name]) for name in statement_names(loop)}


def with_unique_names(nodes: Iterable[Node], taken: Iterable[str]) -> list[Node]:
    """Pieces of what was one subtree. A loop keeps its name in the first piece that has it, if it is not `taken`."""
    used = set(taken)

    def rename(node: Node) -> Node:
        if not isinstance(node, Loop):
            return node
        name = node.name if node.name not in used else fresh(node.name.rpartition("#")[0] or node.name, used | kept)
        used.add(name)
        return replace(node, name=name)

    nodes = list(nodes)
    kept = {found.name for node in nodes for found in loops(node)}
    return [transform(node, rename) for node in nodes]


def with_marks_on(tree: Node, arrays: Mapping[str, str]) -> Node:
    """`tree` with the marks of each key of `arrays` on its value instead."""

    def rename(node: Node) -> Node:
        if isinstance(node, Mark) and isinstance(node.label, _OF_AN_ARRAY) and node.label.array in arrays:
            return Mark(replace(node.label, array=arrays[node.label.array]), node.child)
        return node

    return transform(tree, rename)


def names_outside(state: State, node: Node) -> set[str]:
    return state.loops.keys() - node.contents.loops.keys()


def around_gathered(state: State, top: Node, members: Set[Leaf]) -> tuple[list[Node], list[Node]]:
    """What is left of `top` once `members` run together: the parts that go before them, and those that go after.

    A part goes after if it came later than them all, or may have to wait for one.
    """
    before, after, left = list[Node](), list[Node](), len(members)
    # Each storage that the members so far, and the parts that go after, read (False) or write (True).
    pending = set[tuple[str, bool]]()
    for child in parts_of(top):
        waits, others = not left, set[tuple[str, bool]]()
        for leaf in leaves(child):
            uses = {(state.arrays[a.array].storage, a.writes) for a in state.statements[leaf.statement].accesses}
            if leaf in members:
                pending |= uses
                left -= 1
            else:
                others |= uses
                waits |= any((storage, True) in pending or (storage, not writes) in pending for storage, writes in uses)
        (after if waits else before).append(restricted(child, lambda leaf: None if leaf in members else leaf.instances))
        if waits:
            pending |= others
    return before, after
