"""Edits of a tree that several passes make."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import islpy as isl

from polysched.model.state import State
from polysched.model.tree import Loop, Node, Values, loops, replaced, statement_names, transform
from polysched.polyhedra.names import fresh


def swapped(state: State, old: Node, new: Node) -> State:
    return state.reordered(replaced(state.tree, old, new))


def mapped(loop: Loop, change: Callable[[str, isl.PwAff], isl.PwAff]) -> Values:
    """The values of a loop of one digit, changed statement by statement."""
    return {name: change(name, loop.digits[0][name]) for name in statement_names(loop)}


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
