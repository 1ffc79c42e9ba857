"""Keep the order that dependences come from plain, where a rewrite leaves a tiled nest alone.

After a rewrite, the dependences come from the new tree. If an earlier step has cut statements into pieces along the
edges of tiles, isl takes many seconds to find them there. Those statements have the same dependences in the order
that they had before, since the verifier has shown that the tiles keep all of them. So that order stays their source.
The same goes for a finished kernel of products, whose loops are cut many times over.
"""

from dataclasses import replace
from itertools import repeat

from polysched.model.marks import Pack, Reduce, Tensorize
from polysched.model.state import State
from polysched.model.tree import BLOCKS, Loop, Node, children, labels_under, restricted, statement_names, with_children
from polysched.passes.edits import with_unique_names


def with_earlier_orders(before: State, rewritten: State) -> State:
    """`rewritten`, which has been proved, with a source in which such nests are as in the source of `before`."""
    are_whole = all(len(leaves) == 1 for leaves in rewritten.leaves.values())
    if before.before is None or (are_whole and not any(map(_is_kernel_of_products, rewritten.loops.values()))):
        return rewritten
    taken = set(rewritten.loops)

    def plainer(node: Node) -> Node:
        if isinstance(node, Loop) and (earlier := _earlier_order(before, rewritten, node)):
            (earlier,) = with_unique_names([earlier], taken - node.contents.loops.keys())
            taken.update(earlier.contents.loops)
            return earlier
        return with_children(node, map(plainer, children(node)))

    tree = plainer(rewritten.tree)
    return rewritten if tree is rewritten.tree else replace(rewritten, before=replace(rewritten, tree=tree))


def _earlier_order(before: State, rewritten: State, top: Loop) -> Node | None:
    """What the source has in place of an untouched loop that holds all the pieces of its statements."""
    source, names = before.source, statement_names(top)
    is_finished = _is_kernel_of_products(top)
    if top not in before.tree.contents.nodes or (len(top.contents.leaves) == len(names) and not is_finished):
        return None
    places = rewritten.places_under(top)
    is_whole = sum(len(rewritten.leaves[name]) for name in names) == len(places)
    if not is_whole or any(rewritten.statements[name] is not source.statements.get(name) for name in names):
        return None
    arrays = {access.array for name in names for access in source.statements[name].accesses}
    if any(rewritten.arrays[name].storage != source.arrays[name].storage for name in arrays):
        return None
    # The tiles are known to keep the dependences only in an iteration of the loops that were around them then.
    around, then_around = (state.places_under(top)[0].loops_above(top) for state in (rewritten, before))
    if len(around) != len(then_around) or not all(map(_counts_alike, around, then_around, repeat(names))):
        return None
    # Their terms may be in another order by now. In a finished kernel the marks stay, and still allow that.
    if any(place.labels(Reduce) for place in places) and not is_finished:
        return None

    earlier = restricted(source.tree, lambda leaf: leaf.instances if leaf.statement in names else None)
    for outer in around:
        if not isinstance(earlier, Loop) or not _counts_alike(earlier, outer, names):
            return None
        earlier = earlier.child
    return earlier


def _is_kernel_of_products(loop: Loop) -> bool:
    return loop.binding in BLOCKS and any(labels_under([loop], kind) for kind in (Pack, Tensorize))


def _counts_alike(first: Loop, second: Loop, names: list[str]) -> bool:
    if len(first.dims) != len(second.dims):
        return False
    return all(a[name] is b[name] for a, b in zip(first.dims, second.dims, strict=True) for name in names)
