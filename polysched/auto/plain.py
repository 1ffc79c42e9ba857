"""The schedules that `auto` falls back on: threads for the loops that are parallel as they stand, and nothing else."""

from math import prod

from polysched.analysis.dependences import is_parallel
from polysched.auto.nests import Nest, nests
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.auto.strategy import phase, run, run_each
from polysched.cost.gpu_time import usual_threads
from polysched.cost.host_time import repays_threads
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.model.tree import Loop, Node, parts_of

# Each kernel takes some fifty milliseconds to map, generate and compile. If not all nests fit, only a few are mapped.
MOST_KERNELS, FEW_KERNELS = 360, 48
# Some three seconds of isl's time.
BUDGET = 8_000_000


def map_plainly(plan: Plan) -> None:
    """Give a GPU's thread to each parallel iteration of the nests that have no threads yet."""
    with phase(plan, "The remaining nests get one thread", BUDGET):
        run_each(plan, _thread_for_each_iteration, largest_nests(plan))


def share_plainly(plan: Plan) -> None:
    """Give the host's threads the outermost loops that are long and parallel, and have no threads yet."""
    with phase(plan, "The remaining loops get one thread", BUDGET):
        run(plan, _share_outermost_loops, [plan.state.tree])


def largest_nests(plan: Plan) -> list[Nest]:
    """All of the nests if there is room for their kernels, or else those with the most iterations, in their order."""
    found = nests(plan.state)
    mapped = sum(loop.binding == "block.x" for loop in plan.state.loops.values())
    if mapped + len(found) <= MOST_KERNELS:
        return found
    plan.note(f"Only the largest nests get threads, since more than {MOST_KERNELS} kernels take too long to compile.")
    if (room := FEW_KERNELS - mapped) <= 0:
        return []
    kept = set(sorted(found, key=lambda nest: -_iterations(plan, plan.state.loop(nest.top)))[:room])
    return [nest for nest in found if nest in kept]


def _thread_for_each_iteration(plan: Plan, nest: Nest) -> Candidates:
    threads = [usual_threads(plan.state.device)]
    options = {"block": threads, "thread": threads, "step": [1], "loop": nest.spatial[0]}
    why = "Each thread takes one iteration of the parallel loops."
    yield Candidate(f"One thread runs loop {nest.top}", Plan.take, "map_elementwise", why=why, **options)


def _share_outermost_loops(plan: Plan, tree: Node) -> Candidates:
    free = [part for part in parts_of(tree) if isinstance(part, Loop) and part.contents.bindings == {None}]
    long = [loop for loop in free if not loop.unroll and repays_threads(plain_seconds(plan, loop))]
    if axes := {loop.name: "block.x" for loop in long[:MOST_KERNELS] if is_parallel(plan.state, loop)}:
        why = "The host's threads share out these parallel loops."
        yield Candidate("The remaining loops get one thread", Plan.take, "bind", axes, why=why)


def _iterations(plan: Plan, top: Loop) -> int:
    """Those of the statement that has the most."""
    return max(prod(map(plan.length, place.loops)) for place in plan.state.places_under(top))
