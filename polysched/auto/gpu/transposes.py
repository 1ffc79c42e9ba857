"""The strategy for elementwise operands that disagree about the fast axis: a shared tile, coalesced on both sides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.spans import loop_spans
from polysched.auto.gpu.crossings import SHORT, Axis, Crossing
from polysched.auto.gpu.streams import is_guarded, moves_whole, unwrapped
from polysched.auto.nests import Nest, extent_of
from polysched.auto.plan import Plan
from polysched.model.arrays import VECTOR_BYTES, Scope
from polysched.model.index import ZERO, Index
from polysched.model.state import State
from polysched.model.tree import Leaf, chain, leaves
from polysched.polyhedra.names import fresh

THREADS = 256
# What a warp should find side by side in each row of a tile.
LINE_BYTES = 128
# A tile of the widest operand grows to this: 64 bytes in flight for each thread.
TILE_BYTES = 16384
# With this much shared memory a block, several blocks fit a multiprocessor.
SHARED_BYTES = 24576
MOST_VIRTUAL = 16
# The operands that a thread fetches ahead of the barrier take at most this much of its registers.
EARLY_BYTES = 128

_WHY_SHARED = "These are contiguous along another axis than the threads run along. A shared tile coalesces both."
_WHY_EARLY = "Loaded ahead of the barrier, these are in flight together with the tile."
_WHY_OWN = "Each thread's interleaved elements lie side by side, so it moves them in whole vectors."


@dataclass(frozen=True)
class _Side:
    """One side of a tile: `virtual` times `threads` times `step` elements of a loop."""

    loop: str
    virtual: int
    threads: int
    step: int = 1

    @property
    def length(self) -> int:
        return self.virtual * self.threads * self.step


def map_transposed(plan: Plan, nest: Nest, found: Crossing) -> None:
    """Threads run along one axis, and the operands that are not contiguous along it go through shared memory."""
    fast, across, leaf = found.axes[-1], found.across, leaves(plan.state.loop(nest.top))[0]
    if found.others:
        plan.notes.append(f"A tile has two axes, so a stride remains in the accesses to {', '.join(found.others)}.")
    if across is None:
        _map_interleaved(plan, leaf, *_arranged(plan, nest, [fast]), found.arrays)
        return
    pair = fast.extent * across.extent
    if len(found.axes) > 2 and found.axes[-2] is across and pair.is_constant and pair.constant <= THREADS:
        _map_batch(plan, leaf, *_arranged(plan, nest, found.axes[-3:]))
    elif fast.is_within(SHORT) or across.is_within(SHORT):
        long, short = (across, fast) if fast.is_within(SHORT) else (fast, across)
        moves = [m for m in long.moves if m.slope not in (None, ZERO) and m.array.overlap is None]
        windows = {a.access for a, b in zip(long.moves, short.moves, strict=True) if b.is_contiguous}
        arrays = _names(m for m in moves if not m.is_contiguous or m.access in windows)
        _map_interleaved(plan, leaf, *_arranged(plan, nest, [short, long]), arrays)
    elif (fast.seams | across.seams).isdisjoint(found.arrays):
        _map_tiles(plan, leaf, *_arranged(plan, nest, [across, fast]), found.arrays)
    else:  # What has seams cannot be staged, so the threads follow it, and the others go through the tile.
        turned = (a for a, b in zip(fast.moves, across.moves, strict=True) if b.slope != ZERO and not b.is_contiguous)
        arrays = _names(pattern for pattern in turned if pattern.is_contiguous and pattern.array.overlap is None)
        _map_tiles(plan, leaf, *_arranged(plan, nest, [fast, across]), arrays or found.arrays)


def _arranged(plan: Plan, nest: Nest, axes: Sequence[Axis]) -> tuple[str, list[str]]:
    """Make each of `axes` one loop, innermost and in this order. Gives the nest's first loop, and those."""
    inner = [name for axis in axes for name in axis.loops]
    order = [*(name for name in nest.spatial if name not in inner), *inner]
    if order != list(nest.spatial):
        plan.take("reorder", *order, why="The axes along which operands are contiguous go innermost, to make a tile.")
    names = []
    for axis in axes:
        name, why = fresh("f", [*plan.state.loops, *_stems(plan.state)]), "Every operand has these as one axis."
        if len(axis.loops) > 1 and not plan.attempt("flatten", *axis.loops, name=name, why=why):
            order = [name if old == axis.loops[0] else old for old in order if old not in axis.loops[1:]]
            names.append(name)
        else:
            names.append(axis.loops[-1])
    if order[-len(names) :] != names:
        order = [*(name for name in order if name not in names), *names]
        plan.take("reorder", *order, why="These loops make the tile.")
    return order[0], names


def _stems(state: State) -> list[str]:
    return [name.partition(".")[0] for name in state.loops]


def _map_tiles(plan: Plan, leaf: Leaf, top: str, loops: Sequence[str], arrays: Sequence[str]) -> None:
    """A tile starts as a line of memory each way, and doubles while that wastes no threads and leaves enough blocks."""
    state = plan.state
    down, along = (_moves(state, name) for name in loops)
    direct = [pattern for pattern in along if pattern.is_contiguous and pattern.array.name not in arrays]
    staged = [state.arrays[name].dtype.itemsize for name in arrays]
    widest = max((pattern.array.dtype.itemsize for pattern in direct), default=max(staged))
    width = _aligned_width(state, loops[1], direct, VECTOR_BYTES // widest)
    height, length = (extent_of(state, [name]) for name in loops)
    threads = min(max(LINE_BYTES // (width * widest), LINE_BYTES // VECTOR_BYTES), state.device.warp_size)
    columns = _fitted(_Side(loops[1], 1, threads, width), length, 2 * threads)
    threads = 1 << (THREADS // columns.threads).bit_length() - 1
    rows = _fitted(_Side(loops[0], max(LINE_BYTES // min(staged) // threads, 1), threads), height, threads)
    while rows.virtual > 1 and rows.length * columns.length * sum(staged) > SHARED_BYTES:
        rows = replace(rows, virtual=rows.virtual // 2)

    sides, count = [rows, columns], extent_of(state, [loop.name for loop in chain(state.loop(top))])
    for n in (1, 0) * 3:
        size = 2 * sides[0].length * sides[1].length
        fits = size * max(widest, *staged) <= TILE_BYTES and size * sum(staged) <= SHARED_BYTES
        enough = not count.is_constant or count.constant >= 4 * state.device.multiprocessors * size
        lean = 2 * sides[0].virtual * sides[1].virtual <= MOST_VIRTUAL
        if fits and enough and lean and _wastes_little((height, length)[n], 2 * sides[n].length):
            sides[n] = replace(sides[n], virtual=2 * sides[n].virtual)
    for n, name in enumerate(("height", "length")):
        sides[n] = _chosen(plan, f"{leaf.statement}.{name}", sides[n], sides[1 - n].length * sum(staged))
    _map(plan, top, sides, f"A block takes a tile of {' and '.join(loops)}, with vectors along {loops[1]}.")
    _stage(plan, leaf, arrays, "shared", "block.x", _WHY_SHARED)

    still = {
        pattern.array.name for pattern in (*down, *along) if pattern.slope in (None, ZERO) or pattern.access.writes
    }
    reads = [m for m in direct if m.array.name not in still and m.array.overlap is None and not is_guarded(m)]
    each = sides[0].virtual * sides[1].virtual * width
    if reads and each * sum(pattern.array.dtype.itemsize for pattern in reads) <= EARLY_BYTES:
        plan.attempt("stage", *_names(reads), scope="register", at=_bound(plan, leaf, "block.x"), why=_WHY_EARLY)


def _map_interleaved(plan: Plan, leaf: Leaf, top: str, loops: Sequence[str], arrays: Sequence[str]) -> None:
    """A thread takes a vector along the last loop, for every iteration of the short one before it."""
    state = plan.state
    moves = [pattern for pattern in _moves(state, loops[-1]) if pattern.slope != ZERO]
    direct = [pattern for pattern in moves if pattern.is_contiguous and pattern.array.name not in arrays]
    widest = max(pattern.array.dtype.itemsize for pattern in moves)
    width = _aligned_width(state, loops[-1], direct, VECTOR_BYTES // widest)
    short = [_Side(name, 1, 1, extent_of(state, [name]).constant) for name in loops[:-1]]
    streams = {
        m.array.name: m.array.dtype.itemsize * (short[0].step if short else abs((m.slope or ZERO).constant))
        for m in moves
        if m.array.name in arrays
    }
    side = _Side(loops[-1], min(VECTOR_BYTES // (width * widest), 4), THREADS, width)
    extent, warp = extent_of(state, [side.loop]), state.device.warp_size
    while side.threads > warp and side.length * sum(streams.values()) > SHARED_BYTES:
        side = (
            replace(side, virtual=side.virtual // 2) if side.virtual > 1 else replace(side, threads=side.threads // 2)
        )
    if extent.is_constant:
        each = -(-extent.constant // -(-extent.constant // side.length))
        side = replace(side, threads=-(-each // (side.virtual * width * warp)) * warp)
    side = _chosen(plan, f"{leaf.statement}.length", side, sum(streams.values()))
    _map(plan, top, [*short, side], f"Each thread takes {width} of {side.loop}, with all that is interleaved there.")
    if (staged := _stage(plan, leaf, arrays, "shared", "block.x", _WHY_SHARED)) and width > 1:
        plan.attempt("stage", *staged, scope="register", at=_bound(plan, leaf, "thread.x"), why=_WHY_OWN)


def _map_batch(plan: Plan, leaf: Leaf, top: str, loops: Sequence[str]) -> None:
    """A block takes many small matrices, which lie side by side in each operand whatever its order."""
    state = plan.state
    moves = [pattern for pattern in access_patterns(state, state.loop(loops[0])) if pattern.slope not in (None, ZERO)]
    arrays = _names(pattern for pattern in moves if pattern.array.overlap is None)
    itemsizes = [state.arrays[name].dtype.itemsize for name in arrays]
    matrix = [_Side(name, 1, extent_of(state, [name]).constant) for name in loops[1:]]
    size = matrix[0].length * matrix[1].length
    side = _Side(loops[0], MOST_VIRTUAL, THREADS // size)
    while side.virtual > 1 and side.length * size * sum(itemsizes) > SHARED_BYTES:
        side = replace(side, virtual=side.virtual // 2)
    side = _chosen(plan, f"{leaf.statement}.matrices", side, size * sum(itemsizes))
    _map(plan, top, [side, *matrix], f"A block takes {side.length} small matrices, and a thread an element of some.")
    _stage(plan, leaf, arrays, "shared", "block.x", _WHY_SHARED)


def _chosen(plan: Plan, name: str, side: _Side, shared: int) -> _Side:
    """`side`, or tuning's choice of a longer or a shorter one. Each of its elements takes `shared` bytes on chip."""
    longest = min(plan.state.device.shared_bytes // max(shared, 1), plan.estimate(extent_of(plan.state, [side.loop])))
    others = (replace(side, virtual=n) for n in (2 * side.virtual, side.virtual // 2) if 0 < n <= MOST_VIRTUAL)
    return plan.choose(name, side, *(other for other in others if other.length <= longest))


def _moves(state: State, name: str) -> list[AccessPattern]:
    return [unwrapped(pattern, state.loop(name)) for pattern in access_patterns(state, state.loop(name))]


def _aligned_width(state: State, name: str, moves: Sequence[AccessPattern], width: int) -> int:
    """The widest vector up to `width` along a loop for which all of `moves` are aligned. Narrower ones coalesce too."""
    loop = state.loop(name)
    first = loop_spans(state, loop)[0].first
    while width > 1 and not all(moves_whole(state, loop, pattern, width, first) for pattern in moves):
        width //= 2
    return width


def _fitted(side: _Side, extent: Index, most_threads: int) -> _Side:
    """A side that covers all of a loop, if that is no more than twice as long."""
    if not extent.is_constant or extent.constant >= 2 * side.length or extent.constant == side.length:
        return side
    steps = -(-extent.constant // side.step)
    virtual = -(-steps // most_threads)
    return replace(side, virtual=virtual, threads=-(-steps // virtual))


def _wastes_little(extent: Index, length: int) -> bool:
    return not extent.is_constant or 8 * (-extent.constant % length) <= extent.constant


def _map(plan: Plan, top: str, sides: Sequence[_Side], why: str) -> None:
    block, thread, step = ([getattr(side, field) for side in sides] for field in ("length", "threads", "step"))
    plan.take("map_elementwise", block=block, thread=thread, step=step, loop=top, why=why)


def _stage(plan: Plan, leaf: Leaf, arrays: Sequence[str], scope: Scope, axis: str, why: str) -> Sequence[str]:
    """Stage as many of `arrays` as can be, and give those."""
    at = _bound(plan, leaf, axis)
    if not arrays or not plan.attempt("stage", *arrays, scope=scope, at=at, why=why):
        return arrays
    refusals = {array: plan.attempt("stage", array, scope=scope, at=at, why=why) for array in arrays}
    plan.notes += [f"An array stays in global memory: {refusal}" for refusal in refusals.values() if refusal]
    return [array for array, refusal in refusals.items() if not refusal]


def _bound(plan: Plan, leaf: Leaf, axis: str) -> str:
    """The loop around `leaf` that is bound to `axis`. Its statement may have other leaves, in other kernels."""
    place = (plan.state.places_under(leaf) or plan.state.places_of(leaf.statement))[0]  # Flattening renews a leaf.
    return next(loop.name for loop in place.loops if loop.binding == axis)


def _names(moves: Iterable[AccessPattern]) -> list[str]:
    return list(dict.fromkeys(pattern.array.name for pattern in moves))
