"""Find parallel loops with isl's scheduler, wherever the source's own are not all parallel."""

from dataclasses import replace

import islpy as isl

from polysched.auto.plan import Plan
from polysched.errors import BudgetExceeded
from polysched.model.dependences import dependences, is_parallel, occurs
from polysched.model.isl_export import tree_text
from polysched.model.isl_import import import_tree
from polysched.model.state import State
from polysched.model.tree import Loop, Node, Sequence, loops, sequence, statement_names, transform
from polysched.passes.edits import with_unique_names
from polysched.passes.map_elementwise import spatial_loops
from polysched.polyhedra.context import budget, options
from polysched.polyhedra.sets import unite, unite_maps

# About two seconds of isl's time for each nest.
SCHEDULER_BUDGET = 4_000_000
# The scheduler's time grows with the cube of the statements, so past this it would only use its budget up.
MOST_STATEMENTS = 40


def expose_parallelism(plan: Plan) -> None:
    """Adopt isl's tree for each outermost nest that gains from it. One that is too much for isl is distributed."""
    state = plan.state
    old = list(state.tree.children) if isinstance(state.tree, Sequence) else [state.tree]
    new, too_much = list(old), []
    for position, nest in enumerate(old):
        if not isinstance(nest, Loop) or _is_settled(state, nest):
            continue
        if (count := len(statement_names(nest))) > MOST_STATEMENTS:
            too_much.append((nest.name, f"it has {count} statements"))
            continue
        try:
            new[position] = _scheduled(state, nest)
        except BudgetExceeded as error:
            too_much.append((nest.name, str(error)))
        except isl.Error:
            too_much.append((nest.name, "it finds no affine schedule"))
    if new != old:
        taken = {loop.name for before, after in zip(old, new, strict=True) if before is after for loop in loops(before)}
        renamed = iter(with_unique_names([after for after in new if after not in old], taken))
        tree = sequence(node if node in old else next(renamed) for node in new)
        if refused := plan.attempt("adopt", tree_text(state.reordered(tree))):
            plan.notes.append(f"isl's schedule is not used: {refused}")
    for name, why in too_much:
        plan.notes.append(f"Loop {name} keeps the source's order, in place of one from isl's scheduler: {why}.")
        if name in plan.state.loops and not is_parallel(plan.state, plan.state.loop(name)):
            plan.attempt("distribute", name)


def _is_settled(state: State, nest: Loop) -> bool:
    """Whether the nest has parallel loops, and all of them can be its outermost."""
    spatial = spatial_loops(state, nest)
    return bool(spatial) and not any(is_parallel(state, loop) for loop in loops(nest) if loop not in spatial)


def _scheduled(state: State, nest: Loop) -> Node:
    """isl's schedule for a nest, with parallel loops outermost, or the nest itself if that has no parallel loop."""
    statements = {name: state.statements[name] for name in statement_names(nest)}
    with budget("isl's scheduler", SCHEDULER_BUDGET), options(**_OPTIONS):
        links = unite_maps(d.relation for d in dependences(state, statements) if occurs(state, d.relation)).coalesce()
        constraints = isl.ScheduleConstraints.on_domain(unite(s.domain for s in statements.values()))
        schedule = constraints.set_validity(links).set_coincidence(links).set_proximity(links).compute_schedule()
        alone = import_tree(schedule, replace(state.reordered(nest), statements=statements))
        tree = transform(alone.tree, _in_order)
        alone = alone.reordered(tree)
        return tree if any(is_parallel(alone, loop) for loop in loops(tree)) else nest


# Each cycle of dependences gets a nest of its own, which is fused again later if that costs no parallel loop.
_OPTIONS = {
    "schedule_outer_coincidence": 1,
    "schedule_maximize_coincidence": 1,
    "schedule_maximize_band_depth": 1,
    "schedule_serialize_sccs": 1,
}


def _in_order(node: Node) -> Node:
    if isinstance(node, Loop):
        return replace(node, band=None, coincident=None)
    return sequence(node.children) if isinstance(node, Sequence) else node
