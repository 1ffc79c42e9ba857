"""The strategy for a nest whose dependences run along every axis: diagonals of tiles, and diagonals in each tile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from operator import floordiv

import numpy as np

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.distances import LONGEST, Distance, distances
from polysched.analysis.liveness import users
from polysched.analysis.spans import loop_spans
from polysched.auto.nests import merged
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.choice import fastest
from polysched.cost.integers import ceil_div
from polysched.cost.operations import operations
from polysched.cost.shapes.wavefronts import Wavefront
from polysched.cost.workload import LARGE, extent_of
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import THREADS, Leaf, Loop, Place, children, statement_names
from polysched.polyhedra.names import fresh

# The shapes of a tile, by its number of axes, among which the estimate chooses. All but the last axis are threads.
TILES = {
    2: ((64, 64), (32, 64), (32, 32), (16, 16)),
    3: ((8, 32, 64), (8, 32, 32), (4, 32, 32), (8, 16, 16), (4, 8, 16)),
}
# A limit on the time to compile: the verifier and the barriers compare statements in pairs.
MOST_STATEMENTS = 12
# A limit of the analysis: along a shorter axis, a dependence from the end of one row to the start of the next
# would pass for a short one.
SHORTEST = 2 * LONGEST
# A limit on the time to compile: past this skew, isl takes many seconds over the outline of a tile of three axes.
STEEPEST = 1

Skews = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class SkewedBand:
    """The innermost loops around `statements`: `batch` along which no dependence moves, and then one for each of
    `skews`, which holds the multiple of each earlier one that stops any dependence from going backwards along it.
    """

    statements: tuple[str, ...]
    batch: int
    skews: Skews
    distances: frozenset[Distance]

    def loops(self, state: State) -> tuple[Loop, ...]:
        return state.places_of(self.statements[0])[0].loops[-self.batch - len(self.skews) :]


def innermost_bodies(state: State) -> list[list[str]]:
    return [statement_names(loop) for loop in state.loops.values() if not loop.child.contents.loops]


def map_wavefront(plan: Plan, body: list[str]) -> Candidates:
    """For statements around which two or three loops carry dependences, all of them over short distances."""
    for band in _bands(plan.state, body):
        yield Candidate(f"{body[0]} does not run in a wavefront of tiles", _map, band)


def _bands(state: State, body: list[str]) -> Iterator[SkewedBand]:
    """The deepest first. Statements at the end of the body may stay behind, as a running maximum has to."""
    places = [place for name in body for place in state.places_of(name)]
    around = places[0].loops
    if len(around) < 2 or len(places) > min(len(body), MOST_STATEMENTS):
        return
    if any(loop.binding or loop.vector or len(loop.dims) > 1 for loop in around):
        return
    for start in range(len(around) - 1):
        for count in range(len(places), 0, -1):
            if any(store.slope == ZERO for store in _stores(state, body[:count], around[-1])):
                continue  # A target stays the same along the innermost loop, as that of a reduction does.
            if (found := distances(state, places[:count], around[start:])) is not None:
                strides = [loop_spans(state, loop)[0].stride for loop in around[start:]]
                steps = {tuple(map(floordiv, distance, strides)) for distance in found}
                if band := _band(tuple(body[:count]), set(filter(any, steps))):
                    if not _pays(state, band):
                        return
                    yield band
                break


def _stores(state: State, names: Sequence[str], loop: Loop) -> list[AccessPattern]:
    return [pattern for pattern in access_patterns(state, loop) if pattern.access.writes and pattern.statement in names]


def _pays(state: State, band: SkewedBand) -> bool:
    """Not if a diagonal would be a few points long, or if a thread for each member of the batch is coalesced."""
    loops = band.loops(state)
    extents = [extent_of(state, [loop.name]) for loop in loops[band.batch + 1 :]]
    stores = (store for loop in loops[: band.batch] for store in _stores(state, band.statements, loop))
    is_short = any(extent.is_constant and extent.constant < SHORTEST for extent in extents)
    return not is_short and not any(store.is_contiguous for store in stores)


def _band(statements: tuple[str, ...], found: set[Distance]) -> SkewedBand | None:
    carriers = {next(axis for axis, step in enumerate(distance) if step) for distance in found}
    if len(carriers) < 2:
        return None
    batch = min(carriers)
    columns = [list(column) for column in zip(*sorted(found), strict=True)][batch:]
    if len(columns) not in TILES or not all(map(any, columns)):
        return None
    skews = []
    for axis in range(len(columns)):
        for factors in sorted(product(range(LONGEST + 1), repeat=axis), key=lambda f: (sum(f), f[::-1])):
            skewed = [row[axis] + _dot(factors, row) for row in zip(*columns, strict=True)]
            if min(skewed) >= 0:
                columns[axis] = skewed
                skews.append(factors)
                break
        else:
            return None
    return SkewedBand(statements, batch, tuple(skews), frozenset(distance[batch:] for distance in found))


def _isolate(plan: Plan, band: SkewedBand) -> None:
    """Distribute the band's loops until they hold nothing but its statements."""
    for depth in reversed(range(band.batch + len(band.skews))):
        loop = band.loops(plan.state)[depth]
        parts = [loop.child] if isinstance(loop.child, Leaf | Loop) else children(loop.child)
        ours = [statement_names(part)[0] in band.statements for part in parts]
        starts = [statement_names(parts[n])[0] for n in range(1, len(parts)) if ours[n] != ours[n - 1]]
        if starts:
            plan.take("distribute", loop.name, before=starts, why="The recurrence gets a perfect nest of its own.")


def _map(plan: Plan, band: SkewedBand) -> None:
    """Take the fastest tile that fits on chip."""
    _isolate(plan, band)
    state = plan.state
    axes = [loop.name for loop in band.loops(state)[band.batch :]]
    extents, arrays = [extent_of(state, [axis]) for axis in axes], _worth_staging(state, band)
    shapes = [shape for shape in TILES[len(axes)] if prod(shape[:-1]) <= state.device.threads_per_block]
    # The first axis is never skewed, so a tile need not be longer than it.
    most = max(extents[0].constant, 1) if extents[0].is_constant else LARGE
    shapes = [(min(first, most), *others) for first, *others in shapes] or [(1,) * len(axes)]
    fitting = [shape for shape in shapes if _bytes_on_chip(state, band, shape, arrays) <= state.device.shared_bytes]
    fitting = fitting or shapes[-1:]
    best = _fastest(plan, band, fitting, arrays)
    block = _diagonals(plan, band, plan.choose(f"{band.statements[0]}.tile", best, *fitting))
    why = "Threads walk the tile along diagonals, and pass values on chip. Copies go along its rows."
    if len(axes) > 2 and any(factor > STEEPEST for factors in band.skews for factor in factors):
        plan.note(f"An array stays in global memory: {band.statements[0]}'s tiles slant too steeply to copy.")
    else:
        plan.stage(arrays, "shared", block, why)


def _fastest(plan: Plan, band: SkewedBand, shapes: list[tuple[int, ...]], arrays: list[str]) -> tuple[int, ...]:
    state = plan.state
    lengths = [plan.length(loop) for loop in band.loops(state)]
    statements = [state.statements[name] for name in band.statements]
    work, accesses = operations(tuple(x.body for x in statements)), sum(len(x.accesses) for x in statements)
    whole = Wavefront(prod(lengths[: band.batch]), lengths[band.batch :], work, accesses)

    def seconds(shape: tuple[int, ...]) -> float:
        return whole.seconds(shape, _weights(band, shape), _bytes_on_chip(state, band, shape, arrays), state.device)

    return fastest(shapes, seconds)


def _bytes_on_chip(state: State, band: SkewedBand, shape: tuple[int, ...], arrays: list[str]) -> int:
    """For each array, the box around a slanted tile and its halo, along the axes that it moves with."""
    # Row n holds how far the source's loop n goes for a step along each axis of the tile.
    slants = np.eye(len(shape), dtype=int)
    for axis, factors in enumerate(band.skews):
        slants[axis, :axis] = factors
    halo = np.abs(np.array(sorted(band.distances))).max(axis=0)
    lengths = slants @ (np.array(shape) - 1) + 1 + 2 * halo
    boxes = {name: state.arrays[name].dtype.itemsize for name in arrays}
    for loop, length in zip(band.loops(state)[band.batch :], lengths, strict=True):
        moving = {pattern.array.name for pattern in access_patterns(state, loop) if pattern.slope != ZERO}
        for name in moving & boxes.keys():
            boxes[name] *= int(length)
    return sum(boxes.values())


def _diagonals(plan: Plan, band: SkewedBand, shape: tuple[int, ...]) -> str:
    """Tile the axes, and run the tiles and their points by diagonals. Returns the loop that is bound to blocks.

        for i                   for j.tile, a diagonal of tiles: a launch
          for j         ->        for i.tile, on block.x
            S(i, j)                 for j.point, a diagonal of the tile: a barrier
                                      for i.point, on thread.x

    An axis is skewed by the points of the earlier ones, not by their whole values, so the tiles form a rectangle.
    """
    names = [loop.name for loop in band.loops(plan.state)]
    batch, axes = names[: band.batch], names[band.batch :]
    tiles, points = list[str](), list[str]()
    for axis, size, factors in zip(axes, shape, band.skews, strict=True):
        (span,) = loop_spans(plan.state, plan.state.loop(axis))
        for by, factor in zip(points, factors, strict=True):
            if factor:
                why = f"Inside a tile, no dependence then goes backwards along {axis}."
                plan.take("skew", axis, by=by, factor=factor * span.stride, why=why)
        why = "A block takes a tile."
        if any(factors) or not span.first.variables <= set(plan.state.sizes.names):
            made = plan.take("tile", {axis: size}, why=why)
            tile, point = *made["tile"], *made["point"]
        else:  # Unlike `tile`, this counts from the loop's first iteration.
            tile, point = (fresh(f"{axis}.{part}", plan.state.loops) for part in ("tile", "point"))
            plan.take("split", axis, size, names=[tile, point], why=why)
        tiles.append(tile)
        points.append(point)
    plan.take("reorder", *tiles, *points, why="A tile needs only the tiles before it.")
    for (*others, last), weights in (tiles, _weights(band, shape)), (points, [1] * len(axes)):
        for other, weight in zip(others, weights, strict=False):
            why = f"{last} counts diagonals, and no dependence stays on one."
            plan.take("skew", last, by=other, factor=weight, why=why)
    blocks = [*batch, *tiles[:-1]]
    plan.take("reorder", tiles[-1], *blocks, points[-1], *points[:-1], why="The loops inside a diagonal are parallel.")
    block = merged(plan, blocks, "One axis of blocks covers the tiles of a diagonal.")
    bound = {block: "block.x", **dict(zip(reversed(points[:-1]), THREADS, strict=False))}
    plan.take("bind", bound, why="A diagonal of tiles costs a launch, and one of points only a barrier.")
    return block


def _weights(band: SkewedBand, shape: tuple[int, ...]) -> list[int]:
    """The least multiple of each tile coordinate, for which their sum rises along every dependence between tiles."""
    hops = {hop for distance in band.distances for hop in _hops(distance, band.skews, shape, ()) if any(hop)}
    weights: list[int] = []
    for axis in reversed(range(len(shape))):
        starting = (hop[axis:] for hop in hops if hop[axis] and not any(hop[:axis]))
        weights.insert(0, max([1, *(-_dot(weights, rest) // first + 1 for first, *rest in starting)]))
    return weights


def _hops(distance: Distance, skews: Skews, shape: tuple[int, ...], moved: Distance) -> Iterator[Distance]:
    """How many tiles a dependence may cross along each further axis, if it has `moved` so far inside a tile."""
    if (axis := len(moved)) == len(shape):
        yield ()
        return
    step, size = distance[axis] + _dot(skews[axis], moved), shape[axis]
    for hop in {step // size, ceil_div(step, size)}:
        yield from ((hop, *rest) for rest in _hops(distance, skews, shape, (*moved, step - hop * size)))


def _dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(first, second, strict=False))


def _worth_staging(state: State, band: SkewedBand) -> list[str]:
    """What the band touches at affine subscripts, other than the temporaries that a thread can keep to itself."""
    loops = band.loops(state)[band.batch :]
    patterns = [pattern for loop in loops for pattern in access_patterns(state, loop)]
    irregular = {pattern.array.name for pattern in patterns if pattern.slope is None}
    found = dict.fromkeys(pattern.array.name for pattern in patterns if pattern.slope != ZERO)
    places = state.places_under(loops[0])
    return [name for name in found if name not in irregular and not _is_private(state, name, places)]


def _is_private(state: State, array: str, places: list[Place]) -> bool:
    inside = all(place in places for place in users(state, array))
    loops = places[0].loops
    return state.arrays[array].role == "temporary" and inside and distances(state, places, loops, array) == set()
