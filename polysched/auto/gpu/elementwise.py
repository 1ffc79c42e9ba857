"""The strategy for a rectangle of independent elements: one flat loop, in 16-byte vectors."""

from math import gcd

from polysched.analysis.access_patterns import LEAST_BYTES, access_patterns, full_width
from polysched.analysis.alignment import alignment, store_offset
from polysched.analysis.dependences import is_parallel
from polysched.analysis.spans import loop_spans, outer_names
from polysched.auto.gpu.layouts import is_guarded, moves_whole, unwrapped
from polysched.auto.gpu.nest_orders import order_for_memory
from polysched.auto.nests import Nest, nests_under
from polysched.auto.pivots import copy_pivots
from polysched.auto.plan import Candidates, Declined, Plan
from polysched.cost.choice import FINE_RESOLUTION, is_clearly_faster
from polysched.cost.gpu_time import filling_blocks, instruction_rate, memory_rate, usual_threads
from polysched.cost.integers import ceil_div, floor_power, round_up
from polysched.cost.operations import operations_under
from polysched.cost.workload import extent_of
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.index import ONE, ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, loops, statement_names
from polysched.passes.mapping.vectorize import without_vector_form
from polysched.polyhedra.names import fresh

# The vectors that a thread has in flight, if memory is what it waits for.
VECTORS = 2
# Each virtual thread is another copy of the code.
MOST_VIRTUAL = 4
# Each statement of a sweep may be computed again for every pivot that is read.
MOST_PIVOT_STATEMENTS = 6


def map_flat(plan: Plan, nest: Nest) -> None:
    """Flatten, peel a head so that the store is aligned, and map."""
    in_a_row = row_width(plan.state, plan.state.loop(nest.spatial[-1]))
    streams = _streams(plan.state, nest)
    name = nest.spatial[0]
    if len(nest.spatial) > 1:
        why = "Over the merged axes, vectors and blocks are full however long a row is."
        (name,) = plan.take("flatten", *nest.spatial, name=fresh("f", plan.state.loops), why=why)["merged"]
    state, loop = plan.state, plan.state.loop(name)
    width = full_width(state, loop)[0]
    if reason := without_vector_form(state, loop):
        width = in_a_row if len(nest.spatial) > 1 else 1
        if width == 1:
            plan.note(f"Loop {name} is not vectorised: {reason}.")
    count = extent_of(state, [name])
    while count.is_constant and width > max(count.constant, 1):
        width //= 2

    most = MOST_VIRTUAL
    if (narrow := _coalescing_width(state, loop, streams, width)) < width:
        width, most = narrow, 2 * MOST_VIRTUAL

    threads, virtual = usual_threads(state.device), min(_virtual_threads(state, loop, width), most)
    if count.is_constant:
        vectors = ceil_div(count.constant, width)
        threads = min(threads, round_up(max(vectors, 1), state.device.warp_size))
        while virtual > 1 and vectors < filling_blocks(state.device) * threads * virtual:
            virtual //= 2
    threads, virtual = _chosen(plan, statement_names(loop)[-1], ceil_div(plan.estimate(count), width), threads, virtual)
    if head := store_offset(state, loop, width):
        plan.take("shift", name, head, why=f"The store starts {head} past an aligned vector, so a head is peeled.")
    why = f"Every element is independent. Each thread has {virtual} x {width} of them in flight, to keep memory busy."
    plan.take("map_elementwise", block=threads * virtual * width, thread=threads, step=width, loop=name, why=why)


def sweep_with_pivots(plan: Plan, loop: Loop) -> Candidates:
    """Each iteration becomes one elementwise kernel, so every temporary that the loop writes may be inlined."""

    def written_elsewhere(state: State, name: str) -> set[str]:
        written = {state.statements[statement].accesses[-1].array for statement in statement_names(state.loop(name))}
        return state.arrays.keys() - written

    if len(statement_names(loop)) <= MOST_PIVOT_STATEMENTS:
        yield from copy_pivots(plan, loop, written_elsewhere, _map_sweeps)


def _map_sweeps(plan: Plan, name: str) -> None:
    """Only those of symbolic size, where a flat loop would divide by the length of a row to find each pivot."""
    for loop in loops(plan.state.loop(name).child):
        if not is_parallel(plan.state, loop):
            raise Declined(f"loop {loop.name} would still carry a dependence")
    for nest in list(nests_under(plan.state, plan.state.loop(name), ())):
        if len(nest.spatial) < 2 or not nest.is_innermost or extent_of(plan.state, nest.spatial).is_constant:
            continue
        plan.take_first(order_for_memory(plan, nest))
        statement = statement_names(plan.state.loop(nest.top))[0]
        top, *_, row = plan.state.places_of(statement)[0].loops[-len(nest.spatial) :]
        width, threads = row_width(plan.state, row), usual_threads(plan.state.device)
        threads = plan.choose(f"{statement}.threads", threads, threads // 2 or 1, threads // 4 or 1)
        words = VECTORS * VECTOR_BYTES // 4
        in_flight = plan.choose(f"{statement}.in_flight", words, 2 * words, words // 2)
        factors = {"block": [in_flight // width or 1, threads * width], "thread": [1, threads], "step": [1, width]}
        why = "A thread takes the same columns of several rows, and reads the pivot row once for them all."
        plan.take("map_elementwise", loop=top.name, why=why, **factors)


def _chosen(plan: Plan, statement: str, vectors: int, threads: int, virtual: int) -> tuple[int, int]:
    """The threads and virtual threads, or tuning's choice among others that the `vectors` fill."""
    most = min(vectors, plan.state.device.threads_per_block)
    threads = plan.choose(f"{statement}.threads", threads, *(n for n in (128, 512, 256, 1024) if n <= most))
    return threads, plan.choose(f"{statement}.virtual", virtual, *(n for n in (2, 4, 1, 8) if n * threads <= vectors))


def row_width(state: State, row: Loop) -> int:
    """The widest vector that stays inside a row of the nest, and is aligned for every store."""
    (span,) = loop_spans(state, row)
    if without_vector_form(state, row):
        return 1
    ranges = state.sizes.ranges
    width = gcd(full_width(state, row)[0], ranges.divisor(span.extent))
    for pattern in access_patterns(state, row):
        if pattern.access.writes and pattern.is_contiguous and pattern.address is not None:
            start = pattern.address.substitute({outer_names([row])[0]: span.first}) + (pattern.slope != ONE)
            width = alignment(pattern.array, start, ranges, width)
    return width


def _streams(state: State, nest: Nest) -> set[str]:
    """The arrays that the nest reads from end to end along its rows, as opposed to those that it broadcasts."""
    count, (*outer, row) = extent_of(state, nest.spatial), nest.spatial
    long = [state.loop(name) for name in outer if extent_of(state, [name]) != ONE]
    patterns = (pattern for loop in long for pattern in access_patterns(state, loop))
    broadcast = {pattern.array.name for pattern in patterns if pattern.slope == ZERO and not is_guarded(pattern)}
    found = set()
    for pattern in access_patterns(state, state.loop(row)):
        size = pattern.array.size
        # A table whose bytes are lost beside the nest's is no stream.
        small = size.is_constant and (not count.is_constant or size.constant < (FINE_RESOLUTION - 1) * count.constant)
        if not pattern.access.writes and not small and unwrapped(pattern, state.loop(row)).is_contiguous:
            found.add(pattern.array.name)
    return found - broadcast


def _coalescing_width(state: State, loop: Loop, streams: set[str], width: int) -> int:
    """A narrower vector, if no input can be loaded in whole ones, as where rows of odd lengths are joined or padded.

    A warp would otherwise go over each sector once for every lane. Lanes of a stencil share loads, and stay.
    """
    reads = [m for m in access_patterns(state, loop) if m.array.name in streams and not m.access.writes]
    if not reads or len(reads) > len(streams) or any(pattern.slope is not None for pattern in reads):
        return width
    least = max(LEAST_BYTES // full_width(state, loop)[1], 1)
    while width > least:
        head = store_offset(state, loop, width) or 0
        if any(moves_whole(state, loop, pattern, width, -head) for pattern in reads):
            break
        width //= 2
    return width


def _virtual_threads(state: State, loop: Loop, width: int) -> int:
    """One, where the arithmetic clearly takes longer than memory does. Else enough to keep loads in flight."""
    moving = [pattern for pattern in access_patterns(state, loop) if pattern.slope != ZERO]
    moved = {(pattern.array.name, pattern.access.writes): pattern.array.dtype.itemsize for pattern in moving}
    instructions = operations_under(state, loop).instructions
    computing, waiting = instructions / instruction_rate(state.device), sum(moved.values()) / memory_rate(state.device)
    if is_clearly_faster(waiting, computing):
        return 1
    loads = [pattern for pattern in moving if not pattern.access.writes]
    contiguous = [load for load in loads if load.is_contiguous]
    streams = {load.array.name: load.array.dtype.itemsize for load in contiguous or loads}
    return floor_power(VECTORS * VECTOR_BYTES // max(width * sum(streams.values()), 1))
