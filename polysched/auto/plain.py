"""The schedules that `auto` falls back on: threads for the loops that are parallel as they stand, and nothing else."""

from collections.abc import Iterable
from math import prod

from polysched.analysis.dependences import is_parallel
from polysched.auto.nests import Nest, extent_of, nests
from polysched.auto.plan import UNKNOWN_EXTENT, Plan
from polysched.model.tree import Loop, parts_of

THREADS = 256
# Each kernel takes some fifty milliseconds to map, generate and compile. If not all nests fit, only a few are mapped.
MOST_KERNELS, FEW_KERNELS = 360, 48
# Some three seconds of isl's time.
BUDGET = 8_000_000
# Fewer iterations than this take no longer than waking the host's threads.
LEAST_ITERATIONS = 1 << 15


def map_plainly(plan: Plan) -> None:
    """Give a GPU's thread to each parallel iteration of the nests that have no threads yet."""
    with plan.phase("The remaining nests get one thread", BUDGET):
        for nest in largest(plan, nests(plan.state)):
            with plan.trying(f"One thread runs loop {nest.top}"):
                threads = [min(THREADS, plan.state.device.threads_per_block)]
                why = "Each thread takes one iteration of the parallel loops."
                plan.take("map_elementwise", block=threads, thread=threads, step=[1], loop=nest.spatial[0], why=why)


def share_plainly(plan: Plan) -> None:
    """Give the host's threads the outermost loops that are long and parallel, and have no threads yet."""
    state = plan.state
    with plan.phase("The remaining loops get one thread", BUDGET):
        free = [part for part in parts_of(state.tree) if isinstance(part, Loop) and part.contents.bindings == {None}]
        long = [loop for loop in free if not loop.unroll and _iterations(plan, loop) >= LEAST_ITERATIONS]
        if names := [loop.name for loop in long[:MOST_KERNELS] if is_parallel(state, loop)]:
            plan.take("bind", dict.fromkeys(names, "block.x"), why="The host's threads share out these parallel loops.")


def largest(plan: Plan, candidates: Iterable[Nest]) -> list[Nest]:
    """All of the nests if there is room for their kernels, or else those with the most iterations, in their order."""
    candidates = list(candidates)
    mapped = sum(loop.binding == "block.x" for loop in plan.state.loops.values())
    if mapped + len(candidates) <= MOST_KERNELS:
        return candidates
    note = f"Only the largest nests get threads, since more than {MOST_KERNELS} kernels take too long to compile."
    plan.notes += [] if note in plan.notes else [note]
    room = max(FEW_KERNELS - mapped, 0)
    if not room:
        return []
    kept = set(sorted(candidates, key=lambda nest: -_iterations(plan, plan.state.loop(nest.top)))[:room])
    return [nest for nest in candidates if nest in kept]


def _iterations(plan: Plan, top: Loop) -> int:
    """Those of the statement that has the most."""
    state = plan.state
    around = {loop.name for place in state.places_under(top) for loop in place.loops}
    lengths = {name: plan.estimate(extent_of(state, [name]), UNKNOWN_EXTENT) for name in around}
    return max(prod(lengths[loop.name] for loop in place.loops) for place in state.places_under(top))
