"""The copies of a tile that a block's threads cross together, one wavefront after another.

Such a block has few threads for its tile and nothing to do while it waits. So it loads only what no earlier front
writes, with many loads in flight, and a copy follows the outline of what it moves rather than the box around that.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd, prod

import islpy as isl

from polysched.analysis.spans import Span, constant_span
from polysched.lower.gpu.memory import footprints
from polysched.lower.gpu.memory.footprints import ArrayReference, BufferScope, PromotedBuffer, ReferenceGroup
from polysched.lower.lowered import Item, SerialLoop, Work, box, numbered, works
from polysched.model.affine import from_set, to_set
from polysched.model.arrays import Array
from polysched.model.index import ONE, Index, all_of, at_least, index, less
from polysched.model.sizes import Sizes
from polysched.model.statements import element_coordinates
from polysched.polyhedra import sets
from polysched.polyhedra.names import escape
from polysched.polyhedra.sets import IN, PARAM, SET

# Of each thread, in a copy.
IN_FLIGHT = 16


def serves_wavefronts(scope: BufferScope) -> bool:
    """Whether the buffer is shared by a block that runs wavefronts, with a known number of threads."""
    is_fixed = all(extent.is_constant for _, extent in scope.sharing)
    return scope.name == "shared" and is_fixed and any(loop in scope.mapping.wavefronts for loop in scope.outer[-1:])


def groups(uses: Sequence[ArrayReference], sizes: Sizes) -> list[ReferenceGroup]:
    """The uses that share a buffer. A box around a slanted tile is found far sooner without the lattices at its rim."""
    subscripts = (subscript for use in uses if use.access.element for subscript in use.access.element.indices)
    if any(gcd(*(factor for _, factor in subscript.terms)) > 1 for subscript in subscripts):
        return footprints.grouped(uses, sizes)  # The lattice is a stride, which makes the box smaller.
    rough = {replace(use, footprint=use.footprint.remove_divs().coalesce()): use for use in uses}
    found = footprints.grouped(list(rough), sizes)
    return [replace(group, uses=tuple(rough[use] for use in group.uses)) for group in found]


def loads(
    scope: BufferScope, items: Sequence[Item], array: Array, group: ReferenceGroup, buffer: PromotedBuffer
) -> list[Item]:
    """The work that fills `buffer` before `items`, which hold the fronts."""
    writes = [use for use in group.uses if use.access.writes]
    reads = [use for use in group.uses if not use.access.writes or not use.exact]
    if not reads:
        return []
    parts = [sets.union(use.footprint for use in reads)]
    in_place = {use.access.element for use in reads} & {use.access.element for use in writes}
    used = {use.work for use in group.uses}
    users = [item for item in items if any(work in used for work, _ in works([item]))]
    if writes and not in_place and len(users) == 1 and isinstance(users[0], SerialLoop):
        written = sets.union(use.footprint for use in writes)
        parts = list(_around(_never_written_before(scope, users[0], array, group), written))
    sizes = scope.mapping.state.sizes
    return [_copy(scope, buffer, part, stores=False) for part in parts if not sizes.given(part).is_empty()]


def stores(scope: BufferScope, group: ReferenceGroup, buffer: PromotedBuffer) -> list[Item]:
    written = [use.footprint for use in group.uses if use.access.writes]
    return [_copy(scope, buffer, sets.union(written), stores=True)] if written else []


def _never_written_before(scope: BufferScope, fronts: SerialLoop, array: Array, group: ReferenceGroup) -> isl.Set:
    """The elements that some front reads, and that no earlier one has written."""
    members = {(use.work, use.access) for use in group.uses}
    uses = footprints.uses_of([fronts], array, [variable for variable in scope.spanned if variable != fronts.variable])

    def by_front(writes: bool) -> isl.Map:
        """`{ [front] -> [element] }`"""
        points = sets.union(u.footprint for u in uses if (u.work, u.access) in members and u.access.writes == writes)
        position = points.find_dim_by_name(PARAM, escape(fronts.variable))
        return isl.Map.from_range(points).move_dims(IN, 0, PARAM, position, 1)

    written = by_front(True)
    earlier = isl.Map.lex_gt(written.domain().get_space()).apply_range(written)
    return by_front(False).subtract(earlier).range().coalesce()


def _around(elements: isl.Set, written: isl.Set) -> Iterator[isl.Set]:
    """`elements` as the slabs on each side of the box of what is written, and what is left inside it."""
    names = element_coordinates(elements.dim(SET))
    for position in range(len(names)):
        if span := constant_span(sets.axis(written, position)):
            at = index(names[position])
            for side in less(at, span.first), at_least(at, span.first + span.extent * span.stride):
                yield elements.intersect(slab := to_set(side, None, names)).coalesce()
                elements = elements.subtract(slab)
    yield elements.coalesce()


def _outline(elements: isl.Set, buffer: PromotedBuffer) -> dict[int, Span]:
    """A span along each axis, slowest first. A slanted tile's starts at a function of the slower coordinates."""
    # isl can take minutes over the exact set, whose pieces have lattices of their own.
    elements = sets.one_piece(elements.remove_divs())
    names, spans = element_coordinates(elements.dim(SET)), dict[int, Span]()
    for position in buffer.view.array.memory_order:
        coordinates = (sets.coordinate(elements.get_space(), kept) for kept in (*spans, position))
        outer = sets.graph(elements, coordinates).range()
        slanted = sets.to_parameters(sets.as_relation(outer, len(spans)), [escape(names[slower]) for slower in spans])
        found = (buffer.spans[position], constant_span(sets.axis(elements, position)), constant_span(slanted))
        plain = [span for span in found if span and not any(span.first.calls())]
        spans[position] = min(plain or found[:1], key=lambda span: span.extent.constant)
    return spans


def _copy(scope: BufferScope, buffer: PromotedBuffer, elements: isl.Set, *, stores: bool) -> Item:
    """Consecutive threads take consecutive elements. A warp stays within one row, and so meets no bank twice."""
    mapping, names, spans = scope.mapping, element_coordinates(elements.dim(SET)), _outline(elements, buffer)
    warp = mapping.state.device.warp_size
    threads = [(name, max(extent.constant, 1)) for name, extent in scope.sharing]
    extents = {position: span.extent.constant for position, span in spans.items()}
    if len(rows := [position for position, span in spans.items() if span.extent != ONE]) > 1:
        length = extents[rows[-1]]
        extents[rows[-1]] = -(-length // warp) * warp if 2 * length > warp else length
    rounds = -(-prod(extents.values()) // prod(extent for _, extent in threads))
    trips = -(-rounds // IN_FLIGHT)
    trip, each_round = mapping.variable("trip"), mapping.lane("round", -(-rounds // trips))
    counters = [(trip, trips), (each_round.variable, each_round.extent), *threads]
    number, ranges = numbered(counters)

    at: dict[str, Index] = {}
    inside, known = [], []
    below = prod(extents.values())
    for position, span in spans.items():
        below //= extents[position]
        slowest = position == (rows or list(spans))[0]
        dim = ranges.simplify(number // below if slowest else number // below % extents[position])
        inside.append(ranges.simplify(less(dim, span.extent)))
        offset = index(names[position]) - span.first
        known += [at_least(offset, 0), less(offset, span.extent * span.stride)]
        at[names[position]] = span.first.substitute(at) + dim * span.stride
    somewhere = elements.params().remove_divs().coalesce()
    context = to_set(all_of(*known), None, names).intersect_params(mapping.state.sizes.given(somewhere))
    guard = all_of(*inside, from_set(elements, names, context).substitute(at))
    body = buffer.transfer([at[name] for name in names], guard, stores)
    return SerialLoop(trip, (Work((body,), somewhere.intersect(box(counters)), (each_round,)),))
