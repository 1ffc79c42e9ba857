"""What can be said of the members of one of isl's band nodes: their names and their extents."""

import islpy as isl

from polysched.isl_tree.mark_names import digest, read_loop_mark
from polysched.polyhedra.sets import SET, as_relation, constant_bounds, integer, maps_of, plus, quotient, sets_of, union


def member_names(band: isl.ScheduleNode) -> tuple[str | None, ...]:
    """The name that a mark above the band gives each member. The members of a merged loop share theirs."""
    present = {points.get_tuple_name() for points in sets_of(band.get_domain())}
    digests = []
    for member in range(band.band_n_member()):
        pieces = band.band_get_partial_schedule().get_union_pw_aff(member).get_pw_aff_list()
        functions = {f.get_domain_space().get_tuple_name(SET) or "": f for f in map(pieces.get_at, range(len(pieces)))}
        digests.append(digest({name: function for name, function in functions.items() if name in present}))
    names: list[str | None] = [None] * len(digests)
    for generation in range(1, band.get_tree_depth() + 1):
        above = band.ancestor(generation)
        if isl.schedule_node_type(above.get_type()) != isl.schedule_node_type.mark:
            continue
        for position, loop in enumerate(read_loop_mark(above.mark_get_id().get_name() or "") or ()):
            width = len(loop.digests)
            starts = [n for n in range(len(names)) if width and tuple(digests[n : n + width]) == loop.digests]
            if not width and generation == 1 and position < len(names):
                starts, width = [position], 1
            if (start := next((n for n in starts if names[n] is None), None)) is not None:
                names[start : start + width] = [loop.name] * width
    return tuple(names)


def member_extent(band: isl.ScheduleNode, member: int) -> int | isl.PwAff:
    """The most iterations that one run of the member makes: a number if all sizes bound it, else a function of them."""
    prefixes = maps_of(band.child(0).get_prefix_schedule_relation())
    images = [prefix.range().flatten().reset_tuple_id() for prefix in prefixes]
    if not images or (times := union(images)).is_empty():
        return 0
    depth = band.get_schedule_depth() + member
    times = times.project_out(SET, depth + 1, times.dim(SET) - depth - 1)
    values = as_relation(times, depth)  # [outer members] -> [member]
    distances = values.reverse().apply_range(values).deltas().detect_equalities()
    if (widest := constant_bounds(distances)[1]) == 0:
        return 1
    stride = integer(distances.get_stride(0))
    return plus(quotient(distances.dim_max(0), stride), 1).coalesce() if widest is None else widest // stride + 1
