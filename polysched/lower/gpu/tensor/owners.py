"""The loops that say which register of which thread owns each sum of a tensorized tile."""

from polysched.errors import IllegalSchedule
from polysched.model.instructions import COLUMNS, GROUPS, MEMBERS, ROWS
from polysched.model.marks import Tensorize
from polysched.model.tree import BLOCKS, VIRTUAL, Loop, Mark, Place

# The bindings of the warp's row and column, the lane, the fragment's row and column, its half, and last a vector.
ROLES = ("thread.z", "thread.y", "thread.x", VIRTUAL, VIRTUAL, VIRTUAL, None)


def extents(label: Tensorize) -> list[tuple[int, ...]]:
    """The dimensions of each loop of `ROLES`. An instruction needs all of them, however small the tile is.

    With `wgmma` there is one more row of warps, which holds no sum and only starts copies.
    """
    fragments = label.rows // (ROWS * label.row_warps), label.columns // (COLUMNS * label.column_warps)
    warps = label.row_warps + (label.instruction == "wgmma")
    return [(warps,), (label.column_warps,), (GROUPS, MEMBERS), (fragments[0],), (fragments[1],), (2,), (2,)]


def owners(place: Place) -> dict[Loop, tuple[int, ...]]:
    """The loops of `ROLES` with their extents, if the leaf is tensorized."""
    marks = [(node, node.label) for node, _ in place.path if isinstance(node, Mark)]
    found = [(mark, label) for mark, label in marks if isinstance(label, Tensorize)]
    if not found:
        return {}
    mark, label = found[0]
    # A label may come from the text of a tree.
    if min(label.rows, label.columns, label.row_warps, label.column_warps, label.depth, label.stages - 1) < 1:
        raise IllegalSchedule(f"has a mark with an empty tile, or one stage: {label}")
    loops = [loop for loop in place.loops_above(mark) if loop.vector or loop.binding not in (None, *BLOCKS)]
    expected = list(zip(ROLES, map(len, extents(label)), strict=True))
    if len(found) > 1 or [(loop.binding, len(loop.dims)) for loop in loops] != expected:
        raise IllegalSchedule(
            f"needs {place.leaf.statement} on no threads or lanes but those that tensorize gives it",
            detail="A matrix instruction fixes which thread holds which sum.",
        )
    return dict(zip(loops, extents(label), strict=True))
