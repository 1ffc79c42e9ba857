"""Take over a tree that was made elsewhere."""

from dataclasses import replace

from polysched.errors import ArgumentError
from polysched.isl_tree.import_tree import import_tree
from polysched.model.state import State


def adopt(state: State, tree: str) -> State:
    """Run the statements under `tree`, the text of an isl schedule tree. Legal if it keeps every dependence."""
    if not isinstance(tree, str):
        raise ArgumentError(f"expected the text of a schedule tree, not {tree!r}", argument="tree")
    imported = import_tree(tree, state)
    return replace(state.reordered(imported.tree), sizes=imported.sizes)
