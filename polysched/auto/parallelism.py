"""Find parallel loops with isl's scheduler, wherever the source's own are not all parallel."""

from collections.abc import Container
from dataclasses import replace
from math import prod

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.accumulation import accumulators, target_variables
from polysched.analysis.dependences import FEW, Edge, dependences, edges, is_parallel, occurs
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users, written_under
from polysched.analysis.spans import outer_names
from polysched.auto import scheduler
from polysched.auto.nests import Nest, extent_of, nests, nests_under
from polysched.auto.pivots import cut_at_pivots
from polysched.auto.plan import UNKNOWN_EXTENT, Plan
from polysched.auto.units import carried_by
from polysched.errors import BudgetExceeded, InternalError
from polysched.isl_tree.export import tree_text
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, Node, Sequence, chain, loops, parts_of, sequence, statement_names
from polysched.passes.edits import with_unique_names
from polysched.polyhedra.context import budget
from polysched.polyhedra.sets import differing
from polysched.process.libraries import nx

# About two seconds of isl's time for each nest.
SCHEDULER_BUDGET = 4_000_000


def expose_parallelism(plan: Plan, kept: Container[str] = ()) -> None:
    """Adopt isl's tree for each outermost nest that gains, and is not `kept`. One too much for isl is distributed."""
    state = plan.state
    old = list(parts_of(state.tree))
    new, too_much = list(old), []
    for position, nest in enumerate(old):
        if not isinstance(nest, Loop) or nest.contents.bindings != {None} or _is_settled(state, nest):
            continue
        if nest.name in kept or _only_sums(state, nest):
            continue
        try:
            if why := scheduler.excess(state, nest):
                too_much.append((nest.name, why))
            else:
                new[position] = _best(plan, nest)
        except BudgetExceeded as error:
            too_much.append((nest.name, str(error)))
        except InternalError:
            too_much.append((nest.name, "it finds no affine schedule"))
    if new != old:
        taken = {loop.name for before, after in zip(old, new, strict=True) if before is after for loop in loops(before)}
        renamed = iter(with_unique_names([after for after in new if after not in old], taken))
        tree = sequence(node if node in old else next(renamed) for node in new)
        why = "In the source's order, parallel loops lie inside serial ones. This tree brings them out."
        if refused := plan.attempt("adopt", tree_text(state.reordered(tree)), why=why):
            plan.notes.append(f"isl's schedule is not used: {refused}")
    for name, why in too_much:
        plan.notes.append(f"Loop {name} keeps the source's order, in place of one from isl's scheduler: {why}.")
        if name in plan.state.loops and _may_gain_from_distribution(plan.state, plan.state.loop(name)):
            plan.attempt("distribute", name, why="Its parts may be parallel, though the whole is not.")


def deepen_nests(plan: Plan) -> None:
    """Distribute parallel loops around further parallel loops, so that those can go to threads too."""
    while tops := [nest.top for nest in nests(plan.state) if _hides_parallel_loop(plan.state, nest)]:
        for top in tops:
            plan.take("distribute", top, why="A part of its body has another parallel loop.")


def _hides_parallel_loop(state: State, nest: Nest) -> bool:
    body = chain(state.loop(nest.top))[-1].child
    parts = body.children if isinstance(body, Sequence) and not nest.serial else ()
    return any(isinstance(part, Loop) and is_parallel(state, part) for part in parts)


def _may_gain_from_distribution(state: State, loop: Loop) -> bool:
    """Not if it is parallel already, or if a dependence among its first few statements runs backwards."""
    first = statement_names(loop)[:FEW]
    backwards = (d for d in dependences(state, first) if first.index(d.source) > first.index(d.sink))
    return not any(occurs(state, d.relation) for d in backwards) and not is_parallel(state, loop)


def _only_sums(state: State, top: Loop) -> bool:
    """Whether a perfect nest only folds terms into fixed elements. isl might skew it, to no purpose."""
    written = written_under(state, [top])
    return chain(top) == loops(top) and all(written == set(accumulators(state, loop)) for loop in chain(top))


def _is_settled(state: State, top: Loop) -> bool:
    """Whether isl could do no better.

    Each statement is then in a nest with all of its parallel loops outermost, and a serial loop around those nests can
    neither be distributed nor have any of their loops moved outside it.
    """
    found = list(nests_under(state, top, ()))
    home = {place: nest for nest in found for place in state.places_under(state.loop(nest.top))}
    if len(home) < len(state.places_under(top)) or any(len(nest.around) > 1 for nest in found):
        return False
    inner = (loop for nest in found for loop in loops(state.loop(nest.top)) if loop.name not in nest.spatial)
    if any(is_parallel(state, loop) for loop in inner) or any(_hides_a_product(state, nest) for nest in found):
        return False
    if not found[0].around or len(home) > scheduler.MOST_STATEMENTS:
        return not found[0].around
    if len(home) == 1 and update_of(state.statements[statement_names(top)[0]].body):
        return False  # Whatever elements it updates, those can be the parallel loops.
    links = [edge for edge in edges(state, list(home)) if occurs(state, edge.relation)]
    cycle = nx.DiGraph([(home[edge.source], home[edge.sink]) for edge in links] + [(nest, nest) for nest in found])
    if not nx.is_strongly_connected(cycle):
        return False

    def moves_along(edge: Edge, axis: int) -> bool:
        ends = (place.values([state.loop(home[place].spatial[axis])]) for place in (edge.source, edge.sink))
        return any(occurs(state, pairs) for pairs in differing(edge.relation, zip(*ends, strict=True)))

    axes = range(min(len(nest.spatial) for nest in found))
    return all(any(moves_along(edge, axis) for edge in links) for axis in axes)


def _hides_a_product(state: State, nest: Nest) -> bool:
    """Whether an update beside other statements is in two serial loops, of which it would carry only one by itself."""
    places = state.places_under(state.loop(nest.top))
    for place in places if len(places) > 1 else ():
        serial = [loop for loop in place.loops if loop.name not in (*nest.around, *nest.spatial)]
        if len(serial) > 1 and (update := update_of(state.statements[place.leaf.statement].body)):
            moving = target_variables(state, place, update)
            is_result = state.arrays[update.target.array].role != "temporary"
            if is_result and {moving.isdisjoint(outer_names([loop])) for loop in serial} == {True, False}:
                return True
    return False


def _best(plan: Plan, nest: Loop) -> Node:
    """isl's schedule for a nest, unless the source's, cut at its pivots or as it is, leaves fewer loops serial."""
    state = plan.state
    alone = replace(state.reordered(nest), statements={name: state.statements[name] for name in statement_names(nest)})
    with budget("isl's scheduler", SCHEDULER_BUDGET):
        scheduled, cut = scheduler.scheduled(alone), cut_at_pivots(alone)
        if _stores_each_iteration(scheduled):
            together = scheduler.scheduled(alone, apart=False)
            scheduled = together if _loses_no_threads(together, scheduled) else alone
        if cut is not alone and _serial_depth(cut) < _serial_depth(scheduled):
            return cut.tree
        if not any(is_parallel(scheduled, loop) for loop in loops(scheduled.tree)):
            return nest
    with budget("weighing isl's schedule"):
        return nest if _longest_wait(plan, scheduled) > 2 * _longest_wait(plan, alone) else scheduled.tree


def _longest_wait(plan: Plan, state: State) -> int:
    """The most iterations of a statement that must follow one another. isl skews a nest for any one parallel loop."""
    sizes = dict.fromkeys(state.sizes.symbols, UNKNOWN_EXTENT) | dict(plan.examples)
    turns = {
        loop: max(state.sizes.expand(extent_of(state, [loop.name])).evaluate(sizes), 1)
        for loop in loops(state.tree)
        if any(carried_by(state, [loop], accumulators(state, loop)))
    }
    return max(prod(turns.get(loop, 1) for loop in place.loops) for place in state.places)


def _stores_each_iteration(state: State) -> bool:
    """Whether a nest keeps an array's worth of a temporary for each iteration of a serial loop, to be read after it."""
    for nest in nests(state):
        moves = access_patterns(state, state.loop(nest.spatial[0]))
        for store in (m for m in moves if m.access.writes and m.array.role == "temporary" and m.slope != ZERO):
            for loop in map(state.loop, (*nest.around, *nest.serial)):
                along = store.address and not store.address.variables.isdisjoint(outer_names([loop]))
                if along and any(not place.is_under(loop) for place in users(state, store.array.name)):
                    return True
    return False


def _loses_no_threads(together: State, apart: State) -> bool:
    """Whether `together` is one kernel, with as many parallel loops as any of those that are `apart`."""
    found = nests(together)
    whole = len(found) == 1 and together.loop(found[0].top) is together.tree
    return whole and len(found[0].spatial) >= max(len(nest.spatial) for nest in nests(apart))


def _serial_depth(state: State) -> int:
    """The most loops around a statement that would run on the host, or in a kernel of one thread."""
    around = {place: len(nest.around) for nest in nests(state) for place in state.places_under(state.loop(nest.top))}
    return max(around.get(place, len(place.loops)) for place in state.places)
