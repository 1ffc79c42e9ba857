"""The host's strategies, in their order."""

from collections.abc import Mapping

from polysched.auto.accumulations import widen_sum
from polysched.auto.cpu.affinity import beside_threads
from polysched.auto.cpu.chains import keep_product_in_cache, searched_tables
from polysched.auto.cpu.compactions import compact_in_one_pass
from polysched.auto.cpu.factorisations import tile_elimination
from polysched.auto.cpu.fusion import fuse_neighbours, neighbours
from polysched.auto.cpu.inner_loops import order_for_vectors, tile_transposed
from polysched.auto.cpu.long_rows import locate_extreme, long_chains, read_rows_once
from polysched.auto.cpu.nesting import around, first_statements, innermost_loops
from polysched.auto.cpu.orders import order_nests, separate_products
from polysched.auto.cpu.products import use_symmetry
from polysched.auto.cpu.recomputation import inline_cheap, read_twice
from polysched.auto.cpu.rows import jam_rows
from polysched.auto.cpu.scans import cut_long_scan, lone_rows
from polysched.auto.cpu.sibling_folds import fuse_sibling_folds
from polysched.auto.cpu.subscripts import split_divisions
from polysched.auto.cpu.substitutions import overlap_sums
from polysched.auto.cpu.sums import (
    bound_bins,
    cut_long_reduction,
    cut_outer_sum,
    declare_reduction,
    fuse_rows_into_sum,
    jam_terms,
)
from polysched.auto.cpu.threads import share_out, shared_loops
from polysched.auto.cpu.time_tiles import tile_time_loop
from polysched.auto.cpu.wavefronts import join_passes, run_wavefront
from polysched.auto.eliminations import deep_loops, tile_with_old_pivots
from polysched.auto.fed_chains import fuse_fed_chains
from polysched.auto.nests import each_loop, outermost_loops, outermost_under
from polysched.auto.phases import run_phases
from polysched.auto.pivots import copy_pivots
from polysched.auto.plan import Candidates, Plan
from polysched.auto.sliced_products import count_by_subscripts, store_afterwards
from polysched.auto.strategy import run, run_each
from polysched.auto.temporaries import inline_in_segments, privatize, write_out_short_sum
from polysched.cost import host_time
from polysched.cost.host_time import repays_threads
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.model.host import Host
from polysched.model.state import State
from polysched.model.tree import Loop, parts_of, statement_names


def choose_for_host(state: State, examples: Mapping[str, int], choices: Mapping[str, int], host: Host) -> Plan:
    """Inline, order each nest for vectors, fuse, tile for the caches, and share out the outer loops."""
    plan = Plan(state, examples, host=host, choices=choices)
    run_phases(plan, _prepare, _map, "The remaining loops keep their shape")
    return plan


def _prepare(plan: Plan) -> None:
    # Such a call is quick under any schedule, so its sizes say nothing of the calls whose time matters.
    if plain_seconds(plan, plan.state.tree) < host_time.CALL_SECONDS:
        plan.examples = {}
    run(plan, compact_in_one_pass, each_loop(plan, plan.state.loops.values()))
    run(plan, widen_sum, plan.state.statements)
    run(plan, locate_extreme, innermost_loops(plan.state.tree))
    run(plan, inline_in_segments, outermost_loops(plan))
    run(plan, inline_cheap, [plan.state.tree])
    run_each(plan, keep_product_in_cache, searched_tables(plan))
    if run(plan, write_out_short_sum, plan.state.statements):
        run(plan, inline_cheap, [plan.state.tree])
    for loop in deep_loops(plan):
        run(plan, tile_with_old_pivots, [loop], tile_elimination)
    run(plan, privatize, [plan.state.tree], only_if_freeing=True)
    run(plan, _copy_pivots, outermost_loops(plan))

    fuse_fed_chains(plan, keep_product_in_cache, host_time.spare_instructions(plan.host))
    run_each(plan, tile_elimination, deep_loops(plan))
    run_each(plan, read_rows_once, long_chains(plan))
    run(plan, count_by_subscripts, plan.state.statements)
    run(plan, store_afterwards, plan.state.statements)
    run(plan, use_symmetry, each_loop(plan, plan.state.loops.values()))
    run(plan, separate_products, outermost_loops(plan))
    run(plan, split_divisions, each_loop(plan, innermost_loops(plan.state.tree)))
    run(plan, order_nests, [plan.state.tree])
    run(plan, fuse_neighbours, neighbours(plan))
    run_each(plan, tile_time_loop, outermost_loops(plan))
    for fusion in fuse_rows_into_sum, fuse_sibling_folds:
        while run(plan, fusion, [plan.state.tree]):
            pass

    run_each(plan, cut_long_scan, lone_rows(plan))
    run(plan, join_passes, each_loop(plan, plan.state.loops.values()))
    uncut = set(plan.state.statements)
    run(plan, bound_bins, outermost_loops(plan))
    for strategy in tile_transposed, run_wavefront, overlap_sums, cut_long_reduction:
        run_each(plan, strategy, first_statements(plan))
    run_each(plan, cut_outer_sum, (loop for loop in outermost_loops(plan) if statement_names(loop)[0] in uncut))
    # The loops that fold a sum's chunks. To part one from the sum would also part the passes that have been fused.
    run_each(plan, cut_long_reduction, [name for name in first_statements(plan) if name not in uncut])
    folds = [name for name in first_statements(plan) if name not in uncut]
    run_each(plan, order_for_vectors, [name for name in folds if _is_alone(plan.state, name)])
    run_each(plan, jam_rows, each_loop(plan, reversed(list(plan.state.loops.values()))))


def _map(plan: Plan) -> None:
    for loop in outermost_under(plan.state.tree):
        run(plan, share_out, shared_loops(plan, loop.name))
    run(plan, share_out, beside_threads(plan))
    for strategy in jam_terms, declare_reduction:
        run_each(plan, strategy, dict.fromkeys(first_statements(plan)))


def _is_alone(state: State, statement: str) -> bool:
    """Whether the innermost loop around it is all that the next one holds."""
    *outer, inner = around(state, statement)
    return bool(outer) and outer[-1].child is inner


def _copy_pivots(plan: Plan, loop: Loop) -> Candidates:
    """Where each iteration sweeps into a temporary and back, only because it overwrites a row that it shares."""
    if len(parts_of(loop.child)) == 2 and repays_threads(plain_seconds(plan, loop)):
        yield from copy_pivots(plan, loop, lambda state, _: read_twice(state), _copy_after_rows)


def _copy_after_rows(plan: Plan, name: str) -> None:
    for loop in innermost_loops(plan.state.loop(name)):
        if len(loop.contents.leaves) > 1:
            plan.take("distribute", loop.name, why="The next pivots are copied after each row.")
