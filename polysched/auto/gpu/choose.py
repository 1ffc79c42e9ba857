"""The whole of `auto`: which strategy each loop nest gets."""

from collections.abc import Callable, Collection, Mapping

from polysched.analysis.liveness import users, worth_privatizing
from polysched.auto.accuracy import widen_sums
from polysched.auto.carried import preserve_old_values, split_outer_sums, split_scatters
from polysched.auto.gpu.crossings import crossing
from polysched.auto.gpu.elementwise import map_flat
from polysched.auto.gpu.fusion import fuse_neighbours
from polysched.auto.gpu.products import free_results, iterating_loops, map_contraction, prepare_contractions
from polysched.auto.gpu.recurrences import expose_searches
from polysched.auto.gpu.rows import gather_reductions, shared_with_reductions
from polysched.auto.gpu.siblings import align_siblings
from polysched.auto.gpu.stencils import read_at_offsets, tile_stencils
from polysched.auto.gpu.wavefronts import map_wavefronts
from polysched.auto.nests import Nest, extent_of, merged, nests, nests_under, order_for_memory
from polysched.auto.parallelism import deepen_nests, expose_parallelism
from polysched.auto.pivots import copy_pivots
from polysched.auto.plain import largest, map_plainly
from polysched.auto.plan import PREPARING_BUDGET, TOTAL_BUDGET, Plan
from polysched.auto.short_sums import write_out_short_sums
from polysched.lower.gpu.regions import regions
from polysched.model.state import State
from polysched.model.tree import Loop, leaves, loops, statement_names
from polysched.passes.mapping.mark_scalars import mark_scalars
from polysched.passes.rewrites.shared.producers import producers
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.auto.gpu.tiled import map_tiled

# The barriers of a single block come from comparing its statements in pairs.
MOST_STATEMENTS_IN_A_BLOCK = 24


def choose(state: State, examples: Mapping[str, int], choices: Mapping[str, int]) -> Plan:
    """Inline, free the loops of false dependences, find parallel loops, fuse, and map each nest to the device."""
    plan = Plan(state, examples, choices=choices)
    with plan.phase("The remaining nests get the plainest mapping", TOTAL_BUDGET):
        with plan.phase("No further strategy prepares the nests", PREPARING_BUDGET):
            _prepare(plan)
        _map(plan)
    map_plainly(plan)
    if mark_scalars(plan.state) is not plan.state:
        plan.attempt("mark_scalars", why="No statement is in a loop, so one thread runs them all.")
    plan.run(_note_serial_work)
    plan.run(_note_boundaries)
    return plan


def _prepare(plan: Plan) -> None:
    """Rewrite and reorder the nests. Stencils, wavefronts and reductions are mapped on the way."""

    def is_small(host: Loop) -> bool:
        return _stays_in_one_block(plan.state, host)

    plan.run(widen_sums)
    plan.run(expose_searches)
    waiting, neighbours = shared_with_reductions(plan.state), read_at_offsets(plan.state)
    plan.run(_inline, waiting | neighbours)
    if plan.run(write_out_short_sums, neighbours):
        waiting = shared_with_reductions(plan.state)
        plan.run(_inline, waiting | neighbours)
    plan.run(preserve_old_values)
    plan.run(tile_stencils, is_small)
    if neighbours:
        plan.run(_inline, waiting)
    for strategy in (
        copy_pivots,
        _privatize,
        map_wavefronts,
        _reschedule,
        split_scatters,
        split_outer_sums,
        deepen_nests,
    ):
        plan.run(strategy)
    plan.run(_map_reductions, is_small, waiting)
    for strategy in _order_for_memory, align_siblings, fuse_neighbours, free_results:
        plan.run(strategy)


def _privatize(plan: Plan) -> None:
    if private := [name for name, array in plan.state.arrays.items() if worth_privatizing(plan.state, array)]:
        why = "Iterations would otherwise wait for one another to reuse these temporaries."
        plan.take("privatize", *private, why=why)


def _reschedule(plan: Plan) -> None:
    expose_parallelism(plan, iterating_loops(plan))


def _map_reductions(plan: Plan, is_small: Callable[[Loop], bool], waiting: Collection[str]) -> None:
    kernels = gather_reductions(plan, is_small, prepare_contractions(plan))
    if waiting:
        _inline(plan, {name for kernel in kernels for name in kernel.operands.locals})
    for kernel in kernels:
        with plan.trying(f"One thread takes each row of {kernel.statements[-1]}"):
            kernel.map()


def _order_for_memory(plan: Plan) -> None:
    for nest in nests(plan.state):
        order_for_memory(plan, nest)


def _map(plan: Plan) -> None:
    hosted: dict[str | None, list[Nest]] = {}
    for nest in largest(plan, nests(plan.state)):
        hosted.setdefault(nest.around[0] if nest.around else None, []).append(nest)
    for host, group in hosted.items():
        if host is None or not plan.run(_in_one_block, host, group):
            for nest in group:
                if not plan.run(map_contraction, nest):
                    plan.run(_map_elements, nest)


def _map_elements(plan: Plan, nest: Nest) -> None:
    if not nest.is_innermost or crossing(plan.state, nest) or not map_flat(plan, nest):
        map_tiled(plan, nest)


def _inline(plan: Plan, kept: Collection[str]) -> None:
    if inlined := producers(plan.state, kept):
        plan.take("inline", *inlined, why="These temporaries cost less to compute where they are read than to store.")


def _fits_one_block(state: State, host: Loop, group: list[Nest]) -> bool:
    counts = [extent_of(state, nest.spatial) for nest in group]
    small = all(count.is_constant and count.constant <= state.device.threads_per_block for count in counts)
    return small and len(statement_names(host)) <= MOST_STATEMENTS_IN_A_BLOCK


def _stays_in_one_block(state: State, host: Loop) -> bool:
    """Whether the reductions in a serial loop are too short to be worth a launch for each of its iterations."""
    extents = [extent_of(state, [loop.name]) for loop in loops(host.child)]
    short = all(extent.is_constant and extent.constant <= state.device.threads_per_block for extent in extents)
    return short and _fits_one_block(state, host, list(nests_under(state, host, ())))


def _in_one_block(plan: Plan, host: str, group: list[Nest]) -> bool:
    """Where one block holds every parallel loop inside a serial one, a barrier does the work of each launch."""
    if plan.state.loop(host).contents.bindings != {None} or not _fits_one_block(
        plan.state, plan.state.loop(host), group
    ):
        return False
    why = f"The parallel loops inside {host} fit one block, so barriers take the place of a launch for each iteration."
    with plan.trying(f"Each iteration of {host} takes launches of its own") as trial:
        axes = [merged(plan, nest.spatial, "One axis of threads covers these parallel loops.") for nest in group]
        plan.take("bind", dict.fromkeys(axes, "thread.x"), why=why)
    return trial.succeeded


def _note_serial_work(plan: Plan) -> None:
    serial = [
        place.leaf.statement
        for place in plan.state.places
        if place.loops and not any(loop.binding for loop in place.loops)
    ]
    if serial:
        why = "" if nests(plan.state) else ": every loop around carries a dependence"
        plan.notes.append(f"One thread runs {', '.join(dict.fromkeys(serial))}{why}.")


def _note_boundaries(plan: Plan) -> None:
    """Say why each temporary passes from one kernel to another, and why an operand that could be shared is not."""
    state = plan.state
    kernels = {
        leaf: n for n, region in enumerate(regions(state.tree)) for node in region.nodes for leaf in leaves(node)
    }
    for name, array in state.arrays.items():
        if len({kernels[place.leaf] for place in users(state, name)}) > 1:
            if array.role == "temporary":
                why = plan.boundaries.get(name, "its readers need elements that other blocks write")
                plan.notes.append(f"{name} goes through global memory: {why}.")
            elif name in plan.boundaries:
                plan.notes.append(f"Several kernels use {name}: {plan.boundaries[name]}.")
