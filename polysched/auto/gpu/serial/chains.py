"""The strategy for a few long recurrences, a thread to each: their operands go through registers, a tile at a time.

    for i                                           for i               # threads
      for j                                   ->      for j.outer       # loads a run of x, and stores one of y
        y[i, j] = f(y[i, j - 1], x[i, j])               for j.inner     # unrolled, in registers

With so few threads no other warp fills the time that a load takes. This way a thread waits once for each tile.
"""

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.accumulation import accumulators
from polysched.analysis.exits import exit_of
from polysched.analysis.regrouping import is_serial
from polysched.auto.gpu.tiled import thread_accumulators
from polysched.auto.nests import Nest
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.choice import is_clearly_faster
from polysched.cost.gpu_time import SECTOR_BYTES
from polysched.cost.integers import ceil_div, ceiling_power, floor_power
from polysched.cost.shapes.chains import chains_in
from polysched.lower.gpu.memory.copies import UNROLLED_ROUNDS
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, parts_of


def map_chains(plan: Plan, nest: Nest) -> Candidates:
    state = plan.state
    body = parts_of(state.loop(nest.spatial[-1]).child)
    # The compiler writes out a loop that one tile would cover.
    long = (x for x in body if isinstance(x, Loop) and plan.length(x) > UNROLLED_ROUNDS and _is_chain(state, x))
    if streams := {loop.name: found for loop in long if _gains(plan, loop) and (found := _streams(state, loop))}:
        yield Candidate(f"Loop {next(iter(streams))} waits for memory in each iteration", _map, nest, streams)


def _gains(plan: Plan, loop: Loop) -> bool:
    device, chains = plan.state.device, chains_in(plan, loop)
    return is_clearly_faster(chains.tiled_seconds(device), chains.seconds(device))


def _is_chain(state: State, loop: Loop) -> bool:
    is_plain = not loop.child.contents.loops and len(loop.dims) == 1 and not exit_of(state, loop)
    return is_plain and is_serial(state, [loop], accumulators(state, loop))


def _streams(state: State, loop: Loop) -> dict[str, int]:
    """The arrays that the loop steps through, with the registers that each takes for an iteration."""
    rows: dict[str, set[object]] = {}
    patterns = access_patterns(state, loop)
    others = {x.array.name for x in patterns if x.slope in (None, ZERO) or x.array.overlap is not None}
    for pattern in (pattern for pattern in patterns if pattern.array.name not in others):
        rows.setdefault(pattern.array.name, set()).add(pattern.address)
    return {name: len(found) * ceil_div(state.arrays[name].dtype.itemsize, 4) for name, found in rows.items()}


def _map(plan: Plan, nest: Nest, streams: dict[str, dict[str, int]]) -> None:
    device = plan.state.device
    kept = thread_accumulators(plan.state, plan.state.loop(nest.spatial[-1]))
    spread = ceiling_power(ceil_div(plan.iterations(nest.spatial), device.multiprocessors))
    # A warp's load takes a pass for each row that it meets, so threads spread out, down to a sector of words.
    fewest = SECTOR_BYTES // 4
    threads = min(max(spread, fewest), device.warp_size, device.threads_per_block)
    why = "A thread takes each recurrence, and small blocks reach many multiprocessors."
    made = plan.take("map_elementwise", block=[threads], thread=[threads], step=[1], loop=nest.spatial[0], why=why)
    plan.stage(kept, "register", made["step"][-1], "Each thread updates the same element over and over.")
    for name, words in streams.items():
        # A quarter of the registers is left for addresses and the arithmetic.
        depth = min(UNROLLED_ROUNDS, floor_power(device.registers_per_thread * 3 // 4 // sum(words.values())))
        why = "A thread loads for many iterations at once, and so waits once for them all."
        (tiles,) = plan.take("split", name, depth, why=why)["outer"]
        plan.stage(list(words), "register", tiles, why)
