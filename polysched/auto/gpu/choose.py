"""A GPU's strategies, in their order."""

from collections.abc import Collection, Mapping

from polysched.analysis.liveness import users
from polysched.auto import sliced_products
from polysched.auto.accumulations import widen_sum
from polysched.auto.eliminations import deep_loops, tile_with_old_pivots
from polysched.auto.fed_chains import fuse_fed_chains
from polysched.auto.gpu import scatters, stencils
from polysched.auto.gpu.contractions import chains, eliminations, pairs, products
from polysched.auto.gpu.elementwise import map_flat, sweep_with_pivots
from polysched.auto.gpu.fusion import align_siblings, fills, fuse_nests, fusible_nests, move_fill, siblings
from polysched.auto.gpu.layouts import transposition
from polysched.auto.gpu.nest_orders import deepen_nest, order_for_memory
from polysched.auto.gpu.reductions import rows
from polysched.auto.gpu.reductions.segments import map_segments
from polysched.auto.gpu.serial import block_loops, serial_loops
from polysched.auto.gpu.serial.recurrences import split_long_recurrence
from polysched.auto.gpu.serial.small_problems import map_small_problems
from polysched.auto.gpu.serial.wavefronts import innermost_bodies, map_wavefront
from polysched.auto.gpu.time_steps import sweep_time_loops
from polysched.auto.nests import Nest, each_loop, each_nest, nests, outermost_loops
from polysched.auto.parallelism import expose_parallelism
from polysched.auto.phases import run_phases
from polysched.auto.plain import largest_nests, map_plainly
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.auto.strategy import as_one, run, run_each
from polysched.auto.temporaries import inline, inline_in_segments, privatize, write_out_short_sum
from polysched.lower.gpu.kernel_regions import regions
from polysched.model.state import State
from polysched.model.tree import Node, leaves, statement_names
from polysched.passes.mapping.mark_scalars import mark_scalars
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.auto.gpu.reductions.small_windows import map_small_windows
    from polysched.auto.gpu.serial.chains import map_chains
    from polysched.auto.gpu.tiled import map_tiled
    from polysched.auto.gpu.transposes import map_transposed


def choose(state: State, examples: Mapping[str, int], choices: Mapping[str, int]) -> Plan:
    """Inline, free the loops of false dependences, find parallel loops, fuse, and map each nest to the device."""
    plan = Plan(state, examples, choices=choices)
    run_phases(plan, _prepare, _map, "The remaining nests get the plainest mapping", _finish)
    return plan


def _finish(plan: Plan) -> None:
    map_plainly(plan)
    run(plan, _mark_scalars, [plan.state.tree])
    with as_one(plan, "notes on its kernels"):
        _note_serial_work(plan)
        _note_boundaries(plan)


def _prepare(plan: Plan) -> None:
    """Rewrite and reorder the nests. Stencils, wavefronts and reductions are mapped on the way."""
    run(plan, widen_sum, plan.state.statements)
    run(plan, inline_in_segments, outermost_loops(plan))
    run(plan, serial_loops.expose_search, each_loop(plan, plan.state.loops.values()))

    # What a stencil or a reduction may keep on chip is inlined only once they have passed it over.
    row_inputs, stencil_inputs = rows.shared_with_reductions(plan.state), stencils.read_at_offsets(plan.state)
    run(plan, inline, [plan.state.tree], row_inputs | stencil_inputs)
    if run(plan, write_out_short_sum, plan.state.statements, stencil_inputs):
        row_inputs = rows.shared_with_reductions(plan.state)
        run(plan, inline, [plan.state.tree], row_inputs | stencil_inputs)
    run(plan, serial_loops.preserve_old_values, serial_loops.plain_loops(plan))
    sweep_time_loops(plan)
    run_each(plan, stencils.tile_pipeline, stencils.pipelines(plan))
    if stencil_inputs:
        run(plan, inline, [plan.state.tree], row_inputs)

    for loop in deep_loops(plan):
        run(plan, tile_with_old_pivots, [loop], eliminations.tile_elimination)
    run(plan, sweep_with_pivots, outermost_loops(plan))
    run(plan, privatize, [plan.state.tree])
    fuse_fed_chains(plan, chains.keep_product_on_chip)
    run_each(plan, block_loops.part_problems_from_totals, outermost_loops(plan))
    run_each(plan, eliminations.tile_elimination, deep_loops(plan))
    run(plan, sliced_products.count_by_subscripts, plan.state.statements)
    run(plan, sliced_products.store_afterwards, plan.state.statements)
    pairs.prepare_pairs(plan)
    scattered = scatters.share_scatters(plan)
    run(plan, map_segments, each_nest(plan) if plan.has_exits else ())
    run(plan, map_wavefront, innermost_bodies(plan.state))
    run_each(plan, split_long_recurrence, each_loop(plan, plan.state.loops.values()))
    run(plan, map_small_problems, each_nest(plan))
    run_each(plan, block_loops.keep_recurrence_inside, outermost_loops(plan))
    run(plan, _expose_parallelism, [plan.state.tree])
    scatters.share_scatters(plan, scattered)
    run(plan, serial_loops.split_outer_sum, serial_loops.plain_loops(plan))
    run(plan, serial_loops.expose_sum, serial_loops.plain_loops(plan))
    run_each(plan, block_loops.keep_loop_inside, block_loops.unmapped_loops(plan))
    while run(plan, deepen_nest, each_nest(plan)):
        pass
    with as_one(plan, "map_reductions"):
        _map_reductions(plan, row_inputs)

    run(plan, order_for_memory, each_nest(plan))
    run(plan, align_siblings, siblings(plan))
    run(plan, move_fill, fills(plan.state))
    run(plan, fuse_nests, fusible_nests(plan))
    run(plan, products.free_results, each_nest(plan))


def _expose_parallelism(plan: Plan, tree: Node) -> Candidates:
    return expose_parallelism(plan, tree, products.iterating_loops(plan))


def _map_reductions(plan: Plan, row_inputs: Collection[str]) -> None:
    """All rewriting comes first, since it works on plain loops."""
    contractions = products.prepare_contractions(plan)
    run(plan, serial_loops.expose_scan, statement_names(plan.state.tree))
    kernels = rows.gather_reductions(plan, contractions)
    if row_inputs:
        run(plan, inline, [plan.state.tree], {name for kernel in kernels for name in kernel.operands.locals})
    run(plan, rows.map_rows, kernels)


def _map(plan: Plan) -> None:
    for nest in largest_nests(plan):
        if not run(plan, products.map_contraction, [nest]):
            run(plan, _map_elements, [nest])


def _map_elements(plan: Plan, nest: Nest) -> Candidates:
    otherwise = f"Loop {nest.top} gets the plainest mapping"
    if nest.is_innermost and (found := transposition(plan.state, nest)):
        yield Candidate(otherwise, map_transposed, nest, found)
        return
    if nest.is_innermost:
        yield Candidate(f"Loop {nest.top} is not vectorised", map_flat, nest)
    else:
        yield from map_small_windows(plan, nest)
        yield from map_chains(plan, nest)
    yield Candidate(otherwise, map_tiled, nest)


def _mark_scalars(plan: Plan, _: Node) -> Candidates:
    if mark_scalars(plan.state) is not plan.state:
        why = "No statement is in a loop, so one thread runs them all."
        yield Candidate("The statements are not marked as a kernel", Plan.take, "mark_scalars", why=why)


def _note_serial_work(plan: Plan) -> None:
    alone = (one for one in regions(plan.state.tree) if all(node.contents.bindings <= {None} for node in one.nodes))
    places = (place for one in alone for place in one.places(plan.state) if len(place.loops) > len(one.host))
    serial = dict.fromkeys(place.leaf.statement for place in places)
    if serial:
        why = "" if nests(plan.state) else ": every loop around carries a dependence"
        plan.note(f"One thread runs {', '.join(serial)}{why}.")


def _note_boundaries(plan: Plan) -> None:
    """Say why each temporary passes from one kernel to another, and why an operand that could be shared is not."""
    state, kernel_of = plan.state, dict[Node, int]()
    for kernel, region in enumerate(regions(state.tree)):
        kernel_of |= {leaf: kernel for node in region.nodes for leaf in leaves(node)}
    for name, array in state.arrays.items():
        if len({kernel_of[place.leaf] for place in users(state, name)}) > 1:
            if array.role == "temporary":
                why = plan.boundaries.get(name, "its readers need elements that other blocks write")
                plan.note(f"{name} goes through global memory: {why}.")
            elif name in plan.boundaries:
                plan.note(f"Several kernels use {name}: {plan.boundaries[name]}.")
