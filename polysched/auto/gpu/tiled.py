"""The strategy for any other nest: coalesced tiles of threads, with what they reuse kept on chip."""

from collections.abc import Sequence
from math import prod

from polysched.analysis.access_patterns import AccessPattern, access_patterns
from polysched.analysis.accumulation import subscripts_in_loops
from polysched.analysis.exits import exit_of
from polysched.analysis.liveness import is_flag, written_under
from polysched.analysis.spans import outer_names
from polysched.auto.nests import Nest
from polysched.auto.plan import Plan
from polysched.cost.gpu_time import usual_threads
from polysched.cost.workload import extent_of
from polysched.model.index import ONE, ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, leaves, loops, parts_of

# A serial loop is staged this many iterations at a time, under tiles of two axes and of one.
DEPTH = {2: 16, 1: 32}


def map_tiled(plan: Plan, nest: Nest, scratch: Sequence[str] = ()) -> None:
    """Tile the two innermost parallel loops, stage shared operands in shared memory and accumulators in registers.

    With `scratch` arrays, which each iteration has for itself, it is those that are staged, in registers.
    """
    spatial = list(nest.spatial)
    state, axes = plan.state, spatial[-2:]
    body = state.loop(axes[-1]).child
    serial = [node for node in parts_of(body) if isinstance(node, Loop)]
    shared = {loop.name: arrays for loop in serial if not scratch and (arrays := _worth_sharing(state, loop, axes))}
    accumulators = [name for name in thread_accumulators(state, state.loop(axes[-1])) if name not in scratch]

    if len(axes) == 1:
        block = thread = [plan.choose(f"{leaves(body)[0].statement}.threads", 64 if serial else 256, 128, 32, 256)]
    elif not shared and (filled := _filling_a_block(state, spatial)):
        axes, block, thread = spatial[-len(filled) :], filled, filled
    elif shared:
        block = thread = [16, 16]
    else:
        block = thread = plan.choose(f"{leaves(body)[0].statement}.threads", [8, 32], [4, 64], [4, 32], [16, 32])
    why = f"A block takes a tile of {' and '.join(axes)}, with consecutive threads along {axes[-1]}."
    made = plan.take("map_elementwise", block=block, thread=thread, step=[1] * len(axes), loop=spatial[0], why=why)

    slices = {}
    for name in shared:
        why = "A slice of the operands that this loop reads fits on chip."
        (slices[name],) = plan.take("tile", {name: DEPTH[len(axes)]}, why=why)["tile"]
    if scratch:
        why = "A thread takes a whole iteration, and no other needs these."
        plan.take("stage", *scratch, scope="register", at=made["step"][-1], why=why)
    plan.stage(accumulators, "register", made["step"][-1], "Each thread updates the same element over and over.")
    why = "The threads of a block read these more than once, or with a stride. One coalesced copy serves them all."
    for name, arrays in shared.items():
        plan.stage(arrays, "shared", slices[name], why)


def _filling_a_block(state: State, spatial: list[str]) -> list[int] | None:
    """Threads along the innermost axes, if those are so short that the usual tile would not fill two warps."""
    extents = [extent_of(state, [name]) for name in reversed(spatial)]
    lengths = [max(extent.constant, 1) if extent.is_constant else usual_threads(state.device) for extent in extents]
    if min(lengths[0], 32) * min(lengths[1], 8) >= 2 * state.device.warp_size:
        return None
    threads: list[int] = []
    for length in lengths:
        if (room := usual_threads(state.device) // prod(threads)) > 1:
            threads.insert(0, min(length, room))
    return threads


def _worth_sharing(state: State, loop: Loop, axes: list[str]) -> list[str]:
    """The arrays that `loop` streams through and that several threads read, or that a warp would read with a stride."""
    if _is_short(state, loop.name) or any(exit_of(state, inner) for inner in loops(loop)):
        return []
    across = [{(m.statement, m.access): m for m in access_patterns(state, state.loop(axis))} for axis in axes]
    written, found = written_under(state, [loop]), []
    for pattern in access_patterns(state, loop):
        if pattern.slope not in (None, ZERO) and pattern.array.storage not in written:
            others = [patterns[pattern.statement, pattern.access] for patterns in across]
            reused = len(axes) > 1 and any(other.slope == ZERO for other in others)
            strided = pattern.is_contiguous and others[-1].slope not in (None, ZERO, ONE, -ONE)
            if reused or (strided and not _has_gaps(state, pattern, loop, axes[-1])):
                found.append(pattern.array.name)
    return list(dict.fromkeys(found))


def thread_accumulators(state: State, innermost: Loop) -> list[str]:
    """The arrays that a serial loop inside writes, and of which a thread touches one element throughout."""
    inside = [pattern for loop in loops(innermost.child) for pattern in access_patterns(state, loop)]
    addresses: dict[str, set[object]] = {}
    for pattern in access_patterns(state, innermost):
        addresses.setdefault(pattern.array.name, set()).add(pattern.address)
    moving = {pattern.array.name for pattern in inside if pattern.slope != ZERO}
    moving |= {name for name, found in addresses.items() if len(found) > 1}
    moving |= {name for name in addresses if is_flag(state, name)}  # Lowering keeps a flag in a register by itself.
    return list(dict.fromkeys(m.array.name for m in inside if m.access.writes and m.array.name not in moving))


def _has_gaps(state: State, read: AccessPattern, loop: Loop, threads: str) -> bool:
    """Whether threads take long runs of one axis of an array. A copy would hold all that lies between their slices."""
    both, element = {*outer_names([loop, state.loop(threads)])}, read.access.element
    subscripts = subscripts_in_loops(state, state.places_of(read.statement)[0], element.subscripts if element else ())
    return any(at is not None and both <= at.variables for at in subscripts)


def _is_short(state: State, loop: str) -> bool:
    """Less than a sector of memory, which the cache serves as well as a staged tile would."""
    extent = extent_of(state, [loop])
    return extent.is_constant and extent.constant < 8
