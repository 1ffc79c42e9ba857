"""The loops that say which register of which thread owns each sum of a tensorized tile.

A lone product has one nest of rows and columns. In a chain, the loops of the rows stand around several loops of
columns, with statements of the row between them. Either way a thread's number ends in `4*group + member`.
"""

from polysched.errors import IllegalSchedule
from polysched.model.instructions import COLUMNS, GROUPS, MEMBERS, ROWS, WARPS_IN_A_GROUP
from polysched.model.marks import Tensorize
from polysched.model.tree import BLOCKS, VIRTUAL, Loop, Mark, Place

# The binding of each loop, outermost first, and what its dimensions count. The last is a vector.
Layout = tuple[tuple[str | None, tuple[str, ...]], ...]
LONE: Layout = (
    ("thread.z", ("row.warp",)),
    ("thread.y", ("column.warp",)),
    ("thread.x", ("row.group", "column.member")),
    (VIRTUAL, ("row.fragment",)),
    (VIRTUAL, ("column.fragment",)),
    (VIRTUAL, ("row.half",)),
    (None, ("column.pair",)),
)
CHAIN_ROWS: Layout = (
    ("thread.z", ("row.warp",)),
    ("thread.y", ("row.group",)),
    (VIRTUAL, ("row.fragment",)),
    (VIRTUAL, ("row.half",)),
)
CHAIN_COLUMNS: Layout = ("thread.x", ("column.member",)), (VIRTUAL, ("column.fragment",)), (None, ("column.pair",))
CHAIN = CHAIN_ROWS + CHAIN_COLUMNS


def counts(rows: int, columns: int, row_warps: int, column_warps: int) -> dict[str, int]:
    """The extent of each dimension. An instruction needs all of them, however small the tile is."""
    return {
        "row.warp": row_warps,
        "row.fragment": rows // (ROWS * row_warps),
        "row.half": 2,
        "row.group": GROUPS,
        "column.warp": column_warps,
        "column.fragment": columns // (COLUMNS * column_warps),
        "column.member": MEMBERS,
        "column.pair": 2,
    }


def producer_warps(label: Tensorize) -> int:
    """The further warps that `wgmma` has, which hold no sum. Only a whole group can give registers away."""
    if label.instruction != "wgmma":
        return 0
    return WARPS_IN_A_GROUP if label.row_warps > WARPS_IN_A_GROUP else 1


def layout_of(place: Place, mark: Mark) -> dict[Loop, tuple[str, ...]]:
    """The loops of threads and lanes above a leaf's mark, and what each counts. Raises unless they are a layout's."""
    loops = [loop for loop in place.loops_above(mark) if loop.vector or loop.binding not in (None, *BLOCKS)]
    found = [(loop.binding, len(loop.dims)) for loop in loops]
    for layout in (LONE, CHAIN) if len(place.labels(Tensorize)) == 1 else ():
        if found == [(binding, len(dims)) for binding, dims in layout]:
            return {loop: dims for loop, (_, dims) in zip(loops, layout, strict=True)}
    raise IllegalSchedule(
        f"needs {place.leaf.statement} on no threads or lanes but those that tensorize gives it",
        detail="A matrix instruction fixes which thread holds which sum.",
    )


def owners(place: Place) -> dict[Loop, tuple[int, ...]]:
    """The loops of the leaf's layout with their extents, if it is tensorized."""
    marks = [(node, node.label) for node, _ in place.path if isinstance(node, Mark)]
    found = [(mark, label) for mark, label in marks if isinstance(label, Tensorize)]
    if not found:
        return {}
    mark, label = found[0]
    # A label may come from the text of a tree.
    sizes = label.rows, label.columns, label.row_warps, label.column_warps, label.depth
    if min(*sizes, label.stages - 1, label.blocks + 1) < 1:
        raise IllegalSchedule(f"has a mark with an empty tile, or one stage: {label}")
    extents = counts(label.rows, label.columns, label.row_warps, label.column_warps)
    extents["row.warp"] += producer_warps(label)
    return {loop: tuple(extents[dim] for dim in dims) for loop, dims in layout_of(place, mark).items()}
