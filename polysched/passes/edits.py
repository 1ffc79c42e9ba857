"""Edits of a tree that several passes make."""

from collections.abc import Callable, Iterable, Set
from dataclasses import replace

import islpy as isl

from polysched.errors import IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import (
    Leaf,
    Loop,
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


def names_outside(state: State, node: Node) -> set[str]:
    return state.loops.keys() - {loop.name for loop in loops(node)}


def around_gathered(
    state: State, top: Node, members: Set[Leaf], strictly: bool = False
) -> tuple[list[Node], list[Node]]:
    """What is left of `top` once `members` run together: the parts that go before them, and those that go after.

    A part goes after if it came later than them all, or may have to wait for one. A rewriting step, whose order the
    verifier cannot compare with the old one, asks `strictly` that no member may have to wait for such a part.
    """
    before, after, left = list[Node](), list[Node](), len(members)
    gathered, waiting = set[tuple[str, bool]](), set[tuple[str, bool]]()

    def conflicts(uses: set[tuple[str, bool]], earlier: set[tuple[str, bool]]) -> bool:
        return any((storage, True) in earlier or (writes and (storage, False) in earlier) for storage, writes in uses)

    for child in parts_of(top):
        waits, inside, others = not left, set[tuple[str, bool]](), set[tuple[str, bool]]()
        for leaf in leaves(child):
            uses = {(state.arrays[a.array].storage, a.writes) for a in state.statements[leaf.statement].accesses}
            if leaf in members:
                gathered, inside, left = gathered | uses, inside | uses, left - 1
            else:
                waits, others = waits or conflicts(uses, gathered | waiting), others | uses
        if strictly and conflicts(inside, waiting | others):
            raise IllegalSchedule("needs statements that can run together, but another has to run between them")
        (after if waits else before).append(restricted(child, lambda leaf: None if leaf in members else leaf.instances))
        waiting |= others if waits else set()
    return before, after
