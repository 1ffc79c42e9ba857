"""The strategy for sums over small windows, as in pooling or a depthwise filter: a thread takes whole windows.

    for y, for x:                                   for y.block and x.block, then y.thread and x.thread
      for r in range(3), for s in range(3):   ->      load the 9 by 3 elements that four windows cover
        out[y, x] += image[2*y + r, 2*x + s]          for y.step in range(4), for r, for s, all unrolled

Neighbouring threads take neighbouring results, so their loads coalesce. A thread's own results are a small box,
whose windows overlap, and it loads what they share once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.accumulation import subscripts_in_loops
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import written_under
from polysched.analysis.spans import is_longer, loop_spans, outer_names
from polysched.auto.gpu.elementwise import row_width
from polysched.auto.gpu.layouts import SHORT
from polysched.auto.gpu.reductions.row_fusion import Group, Member
from polysched.auto.gpu.tiled import thread_accumulators
from polysched.auto.nests import Nest, arrays_under
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.choice import FINE_RESOLUTION, fastest
from polysched.cost.gpu_time import MOVE_INSTRUCTIONS, usual_threads
from polysched.cost.integers import ceil_div
from polysched.cost.shapes.grids import ThreadGrid
from polysched.cost.workload import UNKNOWN_EXTENT, extent_of
from polysched.model.arrays import magnitude
from polysched.model.index import ONE, ZERO, Index
from polysched.model.state import State
from polysched.model.tree import Loop, chain, loops
from polysched.passes.mapping.map_elementwise import spatial_loops

# The terms of a window that is unrolled: 9 by 9.
MOST_TERMS = 81
# The windows of a thread: side by side where they are one element apart, and in all.
SHARED_WINDOWS, MOST_RESULTS = 4, 16
# Tuning tries so many boxes of results.
MOST_BOXES = 6

# Each read in a window's loops: its array, and its subscripts in terms of the loops.
_Reads = list[tuple[str, list[Index]]]


def is_over_small_windows(plan: Plan, group: Group) -> bool:
    """Whether all that has columns in a group of reductions is left to `map_small_windows`."""
    for member in group.members:
        if any((nest := member.nest).inner.values()):
            if not isinstance(nest.node, Loop) or nest.is_scan:
                return False
            spatial = _inside_windows(member) or [loop.name for loop in spatial_loops(plan.state, nest.node)]
            if not _has_small_windows(plan, nest.node.name, spatial):
                return False
    return all(any(x.nest.inner.values()) or len(x.nest.spatial) == x.rows for x in group.members)


def _inside_windows(member: Member) -> list[str]:
    """The loops over the results, if a window's loop is around them, as in a sum of shifted slices."""
    rows = member.row_loops
    nest = [loop.name for loop in chain(member.nest.node)]
    return rows if set(rows) < set(nest) and set(rows) != set(nest[: len(rows)]) else []


def fuse_with_windows(plan: Plan, group: Group) -> Candidates:
    """The nests that use the results may have their loops in another order. Those in the same one fuse later."""
    if outside := [member for member in group.members if _inside_windows(member)]:
        yield Candidate(f"Each term of {group.name} takes a pass over the results", _bring_windows_in, outside)
        return
    orders = [member.row_loops for member in group.members]
    chains = [[loop.name for loop in chain(member.nest.node)] for member in group.members]
    is_perfect = all(set(a) == set(b) for a, b in zip(orders, chains, strict=True))
    if len(orders) > 1 and orders != chains and is_perfect:
        yield Candidate(f"The results of {group.name} are stored before they are used", _fuse, orders)


def _bring_windows_in(plan: Plan, members: Sequence[Member]) -> None:
    for member in members:
        rows = _inside_windows(member)
        window = [loop.name for loop in chain(member.nest.node) if loop.name not in rows]
        plan.take("reorder", *rows, *window, why="Each result then takes its whole window at once.")


def _fuse(plan: Plan, orders: Sequence[Sequence[str]]) -> None:
    for order in orders:
        plan.take("reorder", *order, why="The nests take the order of the windows in memory.")
    for names in zip(*orders, strict=True):
        plan.take("fuse", *names, why="A thread then uses the results of its own windows.")


def _has_small_windows(plan: Plan, top: str, spatial: Sequence[str]) -> bool:
    """Whether the nest's serial loops are short sums along axes that its `spatial` loops also move along.

    With few results, it is better for threads to share each window.
    """
    state = plan.state
    for place in state.places_under(state.loop(top)):
        inner = [loop for loop in place.loops[place.loops.index(state.loop(top)) :] if loop.name not in spatial]
        if inner and (
            is_longer(state, inner, MOST_TERMS) or not update_of(state.statements[place.leaf.statement].body)
        ):
            return False
    is_full = plan.iterations(spatial) >= state.device.multiprocessors * state.device.warp_size
    if not is_full or not (reads := _reads(state, top, spatial)) or not (sliding := _sliding(state, top, spatial)):
        return False
    # Windows that lie further apart are rows, along which the threads of a team load side by side.
    strides = (at.slope(_variable(state, name)) for name in sliding for _, subscripts in reads for at in subscripts)
    return all(stride is None or (stride.is_constant and abs(stride.constant) <= SHORT) for stride in strides)


def map_small_windows(plan: Plan, nest: Nest) -> Candidates:
    if not nest.is_innermost and _has_small_windows(plan, nest.top, nest.spatial):
        yield Candidate(f"The windows in loop {nest.top} get plain tiles", _map, nest)


def _arranged(plan: Plan, nest: Nest) -> Nest:
    """The nest with the windows' fast axis innermost, and each window counted from its corner."""
    for loop in _serial(plan.state, nest.top, nest.spatial):
        corner = loop_spans(plan.state, plan.state.loop(loop))[0].first
        for outer in nest.spatial:
            if (slope := corner.slope(_variable(plan.state, outer))) and slope.is_constant and slope.constant:
                plan.take("skew", loop, by=outer, factor=-slope.constant, why="Every window then has the same loop.")

    state, reads = plan.state, _reads(plan.state, nest.top, nest.spatial)
    array, subscripts = max(reads, key=lambda read: len(frozenset().union(*(at.variables for at in read[1]))))
    slopes = {name: state.arrays[array].address(subscripts).slope(_variable(state, name)) for name in nest.spatial}
    moving = [name for name in nest.spatial if slopes[name] not in (None, ZERO)]
    fast = min(reversed(moving), key=lambda name: magnitude(slopes[name] or ZERO), default=nest.spatial[-1])
    if slopes[nest.spatial[-1]] in (None, ZERO) or fast == nest.spatial[-1]:
        return nest
    order = (*(name for name in nest.spatial if name != fast), fast)
    plan.take("reorder", *order, why=f"Neighbouring windows lie side by side along {fast}.")
    return replace(nest, top=order[0], spatial=order)


def _serial(state: State, top: str, spatial: Sequence[str]) -> list[str]:
    return [loop.name for loop in loops(state.loop(top)) if loop.name not in spatial]


def _map(plan: Plan, nest: Nest) -> None:
    nest = _arranged(plan, nest)
    state, serial = plan.state, _serial(plan.state, nest.top, nest.spatial)
    reads, results = _reads(state, nest.top, nest.spatial), thread_accumulators(state, state.loop(nest.spatial[-1]))
    name = state.places_under(state.loop(serial[0]))[0].leaf.statement
    steps = plan.choose(f"{name}.windows", *_steps(plan, nest, reads, serial))
    fits = _words(state, reads, serial, steps) <= _most_words(state)

    threads: list[int] = []
    most = usual_threads(state.device)
    for loop in reversed(nest.spatial):
        length = ceil_div(plan.iterations([loop], state.device.warp_size * most if threads else most), steps[loop])
        threads.insert(0, _dividing(length, most // prod(threads)))
    for loop in serial:
        plan.take("unroll", loop, why="A window's elements can then be registers.")
    step = [steps[loop] for loop in nest.spatial]
    block = [a * b for a, b in zip(threads, step, strict=True)]
    # The outer axes that a block has only one value of need not be cut.
    cut = next((n for n, length in enumerate(block) if length > 1), len(block) - 1)
    why = f"A thread takes {prod(step)} whole windows, and neighbouring threads run along {nest.spatial[-1]}."
    factors = {"block": block[cut:], "thread": threads[cut:], "step": step[cut:]}
    made = plan.take("map_elementwise", loop=nest.spatial[0], why=why, **factors)
    plan.stage(results, "register", made["step"][-1], "A result stays in a register until it is whole.")
    clamped = {array for array, subscripts in reads for at in subscripts if any(at.calls())}
    if fits:
        why = "A thread loads each element once for all of its windows, and all before it uses any."
        boxes = list(dict.fromkeys(array for array, _ in reads if array not in clamped))
        plan.stage(boxes, "register", made["thread"][0], why)


def _steps(plan: Plan, nest: Nest, reads: _Reads, serial: Sequence[str]) -> list[dict[str, int]]:
    """The ways to give a thread a box of results, as its extent along each loop. The best comes first."""
    state, results = plan.state, plan.iterations(nest.spatial)
    windows = ([x.name for x in place.loops if x.name in serial] for place in state.places_under(state.loop(nest.top)))
    threads, terms = usual_threads(state.device), sum(map(plan.iterations, windows))
    arrays = map(state.array, arrays_under(state, state.loop(nest.top)))
    nbytes = sum(plan.estimate(array.size) * array.dtype.itemsize for array in arrays)

    def words(steps: dict[str, int]) -> int:
        return _words(state, reads, serial, steps)

    def seconds(steps: dict[str, int]) -> float:
        """A larger box loads less for each result, but its registers leave room for fewer threads."""
        each, loaded = prod(steps.values()), words(steps)
        blocks, instructions = ceil_div(results, each * threads), each * terms + MOVE_INSTRUCTIONS * loaded
        return ThreadGrid(blocks, threads, nbytes, instructions, words=loaded + each).seconds(state.device)

    boxes = [steps for steps in _boxes(plan, nest, reads) if words(steps) <= _most_words(state)]
    boxes.sort(key=lambda steps: words(steps) > (state.device.registers_per_thread + 1) // 4)  # Lean ones go first.
    if not boxes:
        return [dict.fromkeys(nest.spatial, 1)]
    return [fastest(boxes, seconds, FINE_RESOLUTION), *boxes[:MOST_BOXES]]


def _boxes(plan: Plan, nest: Nest, reads: _Reads) -> Iterator[dict[str, int]]:
    """Those that leave enough threads, and few of them idle. Wide ones come first, unless windows skip elements."""
    state, fast = plan.state, nest.spatial[-1]
    sliding = _sliding(state, nest.top, nest.spatial)
    long = [name for name in reversed(nest.spatial[:-1]) if extent_of(state, [name]) != ONE]
    others = [name for name in long if name in sliding][:2] or long[:1]
    skips = any(at.slope(_variable(state, fast)) not in (ZERO, ONE) for _, subscripts in reads for at in subscripts)
    # Windows that are an element apart share loads, which is worth a store that is not aligned.
    widest = row_width(state, state.loop(fast)) if skips or fast not in sliding else SHARED_WINDOWS
    widths = [width for width in (8, 4, 2, 1) if width <= widest]
    if skips and others:
        widths.reverse()

    heights = [(1, 2, 4)] * len(others[1:]) + [(8, 4, 2, 1)] * len(others[:1])
    for lengths in product(widths, *heights):
        steps = dict.fromkeys(nest.spatial, 1) | dict(zip([fast, *reversed(others)], lengths, strict=True))
        extents = {name: plan.iterations([name], UNKNOWN_EXTENT) for name in (fast, *others)}
        is_full = all(4 * (-extent % steps[name]) <= extent for name, extent in extents.items())
        is_busy = (
            plan.iterations(nest.spatial) >= prod(lengths) * usual_threads(state.device) * state.device.multiprocessors
        )
        if prod(lengths) == 1 or (is_full and is_busy and prod(lengths) <= MOST_RESULTS):
            yield steps


def _most_words(state: State) -> int:
    """The registers that a thread's operands may take. The rest hold its results, addresses and conditions."""
    return state.device.registers_per_thread * 5 // 8


def _words(state: State, reads: _Reads, serial: Sequence[str], steps: dict[str, int]) -> int:
    """The registers that hold the boxes which a thread reads."""
    lengths = steps | {name: extent_of(state, [name]).constant for name in serial}
    words: dict[str, int] = {}
    for array, subscripts in reads:
        box = ceil_div(state.arrays[array].dtype.itemsize, 4)
        for subscript in subscripts:
            slopes = {name: subscript.slope(_variable(state, name)) for name in lengths}
            box *= 1 + sum(abs(slope.constant if slope else 0) * (lengths[name] - 1) for name, slope in slopes.items())
        words[array] = max(box, words.get(array, 0))
    return sum(words.values())


def _dividing(length: int, most: int) -> int:
    """At most `most` threads, with which the last block along an axis is about as full as the others."""
    return ceil_div(length, ceil_div(length, most))


def _reads(state: State, top: str, spatial: Sequence[str]) -> _Reads:
    """Those of the arrays that the nest does not write. A subscript may be clamped or wrap, but may not divide."""
    written, found = written_under(state, [state.loop(top)]), _Reads()
    for name in (name for name in _serial(state, top, spatial) if _serial(state, name, spatial) == [name]):
        for pattern in access_patterns(state, state.loop(name)):
            if pattern.access.element and pattern.array.storage not in written:
                subscripts = subscripts_in_loops(state, pattern.place, pattern.access.element.subscripts)
                if all(at is not None and all(x.operator != "div" for x in at.calls()) for at in subscripts):
                    found.append((pattern.array.name, [at for at in subscripts if at is not None]))
    return found


def _sliding(state: State, top: str, spatial: Sequence[str]) -> set[str]:
    """The spatial loops that share a subscript with a serial one, or move its bounds."""
    serial = _serial(state, top, spatial)
    variables = {_variable(state, name) for name in serial}
    subscripts = [at for _, some in _reads(state, top, spatial) for at in some if at.variables & variables]
    subscripts += [loop_spans(state, state.loop(name))[0].first for name in serial]
    return {name for name in spatial if any(_variable(state, name) in at.variables for at in subscripts)}


def _variable(state: State, loop: str) -> str:
    return outer_names([state.loop(loop)])[0]
