"""Take over a tree that was made elsewhere."""

from dataclasses import replace

from polysched.errors import ArgumentError
from polysched.isl_tree.export import tree_text
from polysched.isl_tree.import_tree import import_tree
from polysched.model.state import State
from polysched.passes.declaration import declare
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    """A tree comes from elsewhere, so the explorer has none to offer. Random tests take the schedule's own."""
    if at.rng:
        yield at.offer(tree_text(at.state))


@declare(_offers)
def adopt(state: State, tree: str) -> State:
    """Run the statements under `tree`, the text of an isl schedule tree.

    Legal if each instance runs once, and no dependence is reversed.
    """
    if not isinstance(tree, str):
        raise ArgumentError(f"expected the text of a schedule tree, not {tree!r}", argument="tree")
    imported = import_tree(tree, state)
    return replace(state.reordered(imported.tree), sizes=imported.sizes)
