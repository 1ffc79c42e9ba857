"""The strategy for elementwise operands that disagree about the fast axis: a shared tile, coalesced on both sides."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.spans import loop_spans
from polysched.auto.gpu.layouts import SHORT, Axis, Transposition, is_guarded, moves_whole, unwrapped
from polysched.auto.nests import Nest
from polysched.auto.plan import Plan
from polysched.cost.gpu_time import LINE_BYTES, filling_blocks, shared_bytes_each, usual_threads
from polysched.cost.integers import ceil_div, floor_power, round_up
from polysched.cost.workload import extent_of
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.index import ZERO, Index
from polysched.model.state import State
from polysched.model.tree import chain, statement_names
from polysched.polyhedra.names import fresh

# A tile of the widest operand grows to so many vectors for each thread.
VECTORS = 4
# Each virtual thread is another copy of the code.
MOST_VIRTUAL = 16

_WHY_SHARED = "These are contiguous along another axis than the threads run along. A shared tile coalesces both."
_WHY_EARLY = "Loaded ahead of the barrier, these are in flight together with the tile."
_WHY_OWN = "Each thread's interleaved elements lie side by side, so it moves them in whole vectors."


@dataclass(frozen=True)
class _TileSide:
    """One side of a tile: `virtual` times `threads` times `step` elements of a loop."""

    loop: str
    virtual: int
    threads: int
    step: int = 1

    @property
    def length(self) -> int:
        return self.virtual * self.threads * self.step


def map_transposed(plan: Plan, nest: Nest, found: Transposition) -> None:
    """Threads run along one axis, and the operands that are not contiguous along it go through shared memory."""
    fast, across, statement = found.axes[-1], found.across, statement_names(plan.state.loop(nest.top))[0]
    if found.others:
        plan.note(f"A tile has two axes, so a stride remains in the accesses to {', '.join(found.others)}.")
    if across is None:
        rows = [axis for axis in found.axes[-2:-1] if _reuses(plan, axis, fast, found.arrays)]
        _map_interleaved(plan, statement, *_arranged(plan, nest, [*rows, fast]), found.arrays, bool(rows))
        return
    pair, device = fast.extent * across.extent, plan.state.device
    if len(found.axes) > 2 and found.axes[-2] is across and pair.is_constant and pair.constant <= usual_threads(device):
        _map_batch(plan, statement, *_arranged(plan, nest, found.axes[-3:]))
    elif fast.is_within(SHORT) or across.is_within(SHORT):
        long, short = (across, fast) if fast.is_within(SHORT) else (fast, across)
        patterns = [m for m in long.patterns if m.slope not in (None, ZERO) and m.array.overlap is None]
        windows = {a.access for a, b in zip(long.patterns, short.patterns, strict=True) if b.is_contiguous}
        arrays = _names(m for m in patterns if not m.is_contiguous or m.access in windows)
        _map_interleaved(plan, statement, *_arranged(plan, nest, [short, long]), arrays)
    elif (fast.discontinuous | across.discontinuous).isdisjoint(found.arrays):
        _map_tiles(plan, statement, *_arranged(plan, nest, [across, fast]), found.arrays)
    else:  # A discontinuous array cannot be staged, so threads follow it, and the others go through the tile.
        pairs = zip(fast.patterns, across.patterns, strict=True)
        transposed = (along for along, down in pairs if down.slope != ZERO and not down.is_contiguous)
        arrays = _names(pattern for pattern in transposed if pattern.is_contiguous and pattern.array.overlap is None)
        _map_tiles(plan, statement, *_arranged(plan, nest, [fast, across]), arrays or found.arrays)


def _reuses(plan: Plan, rows: Axis, fast: Axis, arrays: Sequence[str]) -> bool:
    """Whether all rows read the same interleaved elements, as those of a table of distances do, and are many."""
    pairs = (pair for pair in zip(rows.patterns, fast.patterns, strict=True) if pair[0].array.name in arrays)
    is_reused = all(down.slope == ZERO or along.slope == ZERO for down, along in pairs)
    blocks = plan.estimate(rows.extent * fast.extent) // (SHORT * usual_threads(plan.state.device) * VECTOR_BYTES)
    return is_reused and not rows.is_within(SHORT) and blocks >= plan.state.device.multiprocessors


def _arranged(plan: Plan, nest: Nest, axes: Sequence[Axis]) -> tuple[str, list[str]]:
    """Make each of `axes` one loop, innermost and in this order. Gives the nest's first loop, and those."""
    inner = [name for axis in axes for name in axis.loops]
    order = [*(name for name in nest.spatial if name not in inner), *inner]
    if order != list(nest.spatial):
        plan.take("reorder", *order, why="The axes along which operands are contiguous go innermost, to make a tile.")
    names = []
    for axis in axes:
        name = fresh("f", {loop.partition(".")[0] for loop in plan.state.loops})  # Mapped loops keep it as their stem.
        otherwise, why = f"A tile covers only loop {axis.loops[-1]} of an axis", "Every operand has these as one axis."
        if len(axis.loops) > 1 and plan.attempt(otherwise, "flatten", *axis.loops, name=name, why=why):
            order = [name if old == axis.loops[0] else old for old in order if old not in axis.loops[1:]]
            names.append(name)
        else:
            names.append(axis.loops[-1])
    if order[-len(names) :] != names:
        order = [*(name for name in order if name not in names), *names]
        plan.take("reorder", *order, why="These loops make the tile.")
    return order[0], names


def _map_tiles(plan: Plan, statement: str, top: str, loops: Sequence[str], arrays: Sequence[str]) -> None:
    """A tile starts as a line of memory each way, and doubles while that wastes no threads and leaves enough blocks."""
    state = plan.state
    down, along = (_patterns(state, name) for name in loops)
    direct = [pattern for pattern in along if pattern.is_contiguous and pattern.array.name not in arrays]
    staged = [state.arrays[name].dtype.itemsize for name in arrays]
    widest = max((pattern.array.dtype.itemsize for pattern in direct), default=max(staged))
    width = _aligned_width(state, loops[1], direct, VECTOR_BYTES // widest)
    height, length = (extent_of(state, [name]) for name in loops)
    threads = min(max(LINE_BYTES // (width * widest), LINE_BYTES // VECTOR_BYTES), state.device.warp_size)
    columns = _fitted(_TileSide(loops[1], 1, threads, width), length, 2 * threads)
    threads = floor_power(usual_threads(state.device) // columns.threads)
    rows = _fitted(_TileSide(loops[0], max(LINE_BYTES // min(staged) // threads, 1), threads), height, threads)
    room, tile_bytes = _room(state), VECTORS * VECTOR_BYTES * usual_threads(state.device)
    while rows.virtual > 1 and rows.length * columns.length * sum(staged) > room:
        rows = replace(rows, virtual=rows.virtual // 2)

    sides, count = [rows, columns], extent_of(state, [loop.name for loop in chain(state.loop(top))])
    for n in (1, 0) * 3:
        size = 2 * sides[0].length * sides[1].length
        fits = size * max(widest, *staged) <= tile_bytes and size * sum(staged) <= room
        enough = not count.is_constant or count.constant >= filling_blocks(state.device) * size
        lean = 2 * sides[0].virtual * sides[1].virtual <= MOST_VIRTUAL
        if fits and enough and lean and _wastes_little((height, length)[n], 2 * sides[n].length):
            sides[n] = replace(sides[n], virtual=2 * sides[n].virtual)
    for n, name in enumerate(("height", "length")):
        sides[n] = _chosen(plan, f"{statement}.{name}", sides[n], sides[1 - n].length * sum(staged))
    block, _ = _map(plan, top, sides, f"A block takes a tile of {' and '.join(loops)}, with vectors along {loops[1]}.")
    plan.stage(arrays, "shared", block, _WHY_SHARED)

    excluded = _names(pattern for pattern in (*down, *along) if pattern.slope in (None, ZERO) or pattern.access.writes)
    plain = (pattern for pattern in direct if pattern.array.overlap is None and not is_guarded(pattern))
    reads = [pattern for pattern in plain if pattern.array.name not in excluded]
    each = sides[0].virtual * sides[1].virtual * width
    # With more than a thread's share of the registers, fewer than half of the threads would be resident.
    words = each * sum(pattern.array.dtype.itemsize for pattern in reads) / 4
    if reads and words <= state.device.resident_registers // state.device.resident_threads:
        otherwise = f"{statement} loads its other operands after the barrier"
        plan.attempt(otherwise, "stage", *_names(reads), scope="register", at=block, why=_WHY_EARLY)


def _map_interleaved(
    plan: Plan, statement: str, top: str, loops: Sequence[str], arrays: Sequence[str], is_reused: bool = False
) -> None:
    """A thread takes a vector along the last loop, for every iteration of the short one before it.

    If it `is_reused` along that one, which is then long, the thread takes a few of its iterations.
    """
    state = plan.state
    patterns = [pattern for pattern in _patterns(state, loops[-1]) if pattern.slope != ZERO]
    direct = [pattern for pattern in patterns if pattern.is_contiguous and pattern.array.name not in arrays]
    widest = max(pattern.array.dtype.itemsize for pattern in patterns)
    width = _aligned_width(state, loops[-1], direct, VECTOR_BYTES // widest)
    short = [_TileSide(name, 1, 1, SHORT if is_reused else extent_of(state, [name]).constant) for name in loops[:-1]]
    window = short[0].step if short and not is_reused else 0
    streams = {
        m.array.name: m.array.dtype.itemsize * (window or abs((m.slope or ZERO).constant))
        for m in patterns
        if m.array.name in arrays
    }
    side = _TileSide(loops[-1], min(VECTOR_BYTES // (width * widest), VECTORS), usual_threads(state.device), width)
    extent, warp = extent_of(state, [side.loop]), state.device.warp_size
    while side.threads > warp and side.length * sum(streams.values()) > _room(state):
        if side.virtual > 1:
            side = replace(side, virtual=side.virtual // 2)
        else:
            side = replace(side, threads=side.threads // 2)
    if extent.is_constant:
        each = ceil_div(extent.constant, ceil_div(extent.constant, side.length))  # Blocks of one length.
        side = replace(side, threads=round_up(ceil_div(each, side.virtual * width), warp))
    side = _chosen(plan, f"{statement}.length", side, sum(streams.values()))
    why = f"Each thread takes {width} of {side.loop}, with all that is interleaved there."
    block, thread = _map(plan, top, [*short, side], why)
    if (staged := plan.stage(arrays, "shared", block, _WHY_SHARED)) and width > 1:
        otherwise = f"{statement} uses its tile element by element"
        plan.attempt(otherwise, "stage", *staged, scope="register", at=thread, why=_WHY_OWN)


def _map_batch(plan: Plan, statement: str, top: str, loops: Sequence[str]) -> None:
    """A block takes many small matrices, which lie side by side in each operand whatever its order."""
    state = plan.state
    moving = (pattern for pattern in access_patterns(state, state.loop(loops[0])) if pattern.slope not in (None, ZERO))
    arrays = _names(pattern for pattern in moving if pattern.array.overlap is None)
    itemsizes = [state.arrays[name].dtype.itemsize for name in arrays]
    matrix = [_TileSide(name, 1, extent_of(state, [name]).constant) for name in loops[1:]]
    size = matrix[0].length * matrix[1].length
    side = _TileSide(loops[0], MOST_VIRTUAL, usual_threads(state.device) // size)
    while side.virtual > 1 and side.length * size * sum(itemsizes) > _room(state):
        side = replace(side, virtual=side.virtual // 2)
    side = _chosen(plan, f"{statement}.matrices", side, size * sum(itemsizes))
    why = f"A block takes {side.length} small matrices, and a thread an element of some."
    block, _ = _map(plan, top, [side, *matrix], why)
    plan.stage(arrays, "shared", block, _WHY_SHARED)


def _room(state: State) -> int:
    return shared_bytes_each(state.device, usual_threads(state.device))


def _chosen(plan: Plan, name: str, side: _TileSide, shared: int) -> _TileSide:
    """`side`, or tuning's choice of a longer or a shorter one. Each of its elements takes `shared` bytes on chip."""
    longest = min(plan.state.device.shared_bytes // max(shared, 1), plan.iterations([side.loop]))
    others = (replace(side, virtual=n) for n in (2 * side.virtual, side.virtual // 2) if 0 < n <= MOST_VIRTUAL)
    return plan.choose(name, side, *(other for other in others if other.length <= longest))


def _patterns(state: State, name: str) -> list[AccessPattern]:
    return [unwrapped(pattern, state.loop(name)) for pattern in access_patterns(state, state.loop(name))]


def _aligned_width(state: State, name: str, patterns: Sequence[AccessPattern], width: int) -> int:
    """The widest vector up to `width` along a loop for which all `patterns` are aligned. Narrower ones coalesce too."""
    loop = state.loop(name)
    first = loop_spans(state, loop)[0].first
    while width > 1 and not all(moves_whole(state, loop, pattern, width, first) for pattern in patterns):
        width //= 2
    return width


def _fitted(side: _TileSide, extent: Index, most_threads: int) -> _TileSide:
    """A side that covers all of a loop, if that is no more than twice as long."""
    if not extent.is_constant or extent.constant >= 2 * side.length or extent.constant == side.length:
        return side
    steps = ceil_div(extent.constant, side.step)
    virtual = ceil_div(steps, most_threads)
    return replace(side, virtual=virtual, threads=ceil_div(steps, virtual))


def _wastes_little(extent: Index, length: int) -> bool:
    return not extent.is_constant or 8 * (-extent.constant % length) <= extent.constant


def _map(plan: Plan, top: str, sides: Sequence[_TileSide], why: str) -> tuple[str, str]:
    """Returns the loops that are bound to blocks and to threads."""
    block, thread, step = ([getattr(side, field) for side in sides] for field in ("length", "threads", "step"))
    made = plan.take("map_elementwise", block=block, thread=thread, step=step, loop=top, why=why)
    return made["block"][0], made["thread"][0]


def _names(patterns: Iterable[AccessPattern]) -> list[str]:
    return list(dict.fromkeys(pattern.array.name for pattern in patterns))
