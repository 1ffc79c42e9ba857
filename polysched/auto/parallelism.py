"""Find parallel loops with isl's scheduler where the source's order hides them, and keep them through fusion."""

from collections.abc import Container, Sequence
from dataclasses import replace

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.accumulation import accumulators, target_variables
from polysched.analysis.dependences import FEW, Edge, carried_if_fused, dependences, edges, is_parallel, occurs
from polysched.analysis.folds import update_of
from polysched.analysis.liveness import users, written_under
from polysched.analysis.spans import outer_names
from polysched.auto import scheduler
from polysched.auto.nests import Nest, each_loop, nests, nests_under
from polysched.auto.pivots import cut_at_pivots
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.cost.shapes.nest_orders import waiting_seconds
from polysched.errors import InternalError
from polysched.isl_tree.export import tree_text
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.tree import Loop, Node, chain, loops, parts_of, sequence, statement_names
from polysched.passes.edits import with_unique_names
from polysched.polyhedra.context import budget
from polysched.process.libraries import nx

# About two seconds of isl's time for each nest.
SCHEDULER_BUDGET = 4_000_000


def expose_parallelism(plan: Plan, tree: Node, kept: Container[str] = ()) -> Candidates:
    """Adopt isl's tree for each outermost nest that gains, and is not `kept`. One too much for isl is distributed."""
    state, trees, too_much = plan.state, dict[Node, Node](), []
    for nest in each_loop(plan, parts_of(tree)):
        if nest.contents.bindings != {None} or _is_settled(state, nest) or nest.name in kept or _only_sums(state, nest):
            continue
        with plan.trying(f"Loop {nest.name} keeps the source's order, in place of one from isl's scheduler"):
            scheduler.check_size(state, nest)
            trees[nest] = _best(plan, nest)
        if nest not in trees:
            too_much.append(nest)
    better = {nest: new for nest, new in trees.items() if new is not nest}
    if better or too_much:
        yield Candidate("The nests keep the source's order", _reschedule, better, too_much)


def _reschedule(plan: Plan, better: dict[Node, Node], too_much: list[Loop]) -> None:
    if better:
        parts = parts_of(plan.state.tree)
        taken = {name for part in parts if part not in better for name in part.contents.loops}
        renamed = dict(zip(better, with_unique_names(better.values(), taken), strict=True))
        tree = tree_text(plan.state.reordered(sequence(renamed.get(part, part) for part in parts)))
        why = "In the source's order, parallel loops lie inside serial ones. This tree brings them out."
        plan.attempt("isl's schedule is not used", "adopt", tree, why=why)
    for loop in each_loop(plan, too_much):
        if _may_gain_from_distribution(plan.state, loop):
            why = "Its parts may be parallel, though the whole is not."
            plan.attempt(f"The parts of loop {loop.name} stay together", "distribute", loop.name, why=why)


def fusion_conflicts(state: State, bands: Sequence[Sequence[Loop]], around: Sequence[Loop]) -> set[frozenset[int]]:
    """The pairs of positions in `bands` whose parallel loops would carry a dependence if they were fused."""
    position = {place: n for n, band in enumerate(bands) for place in state.places_under(band[0])}
    found = set[frozenset[int]]()
    for edge in edges(state, list(position)):
        first, second = position[edge.source], position[edge.sink]
        pair = frozenset((first, second))
        if first != second and pair not in found and carried_if_fused(state, edge, bands[first], bands[second], around):
            found.add(pair)
    return found


def _may_gain_from_distribution(state: State, loop: Loop) -> bool:
    """Not if it has one statement, is parallel already, or has a backward dependence among its first statements."""
    if len(loop.contents.leaves) == 1:
        return False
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
    nest_of = {place: nest for nest in found for place in state.places_under(state.loop(nest.top))}
    if len(nest_of) < len(state.places_under(top)) or any(len(nest.around) > 1 for nest in found):
        return False
    inner = (loop for nest in found for loop in loops(state.loop(nest.top)) if loop.name not in nest.spatial)
    if any(is_parallel(state, loop) for loop in inner) or any(_hides_a_product(state, nest) for nest in found):
        return False
    if not found[0].around or len(nest_of) > scheduler.MOST_STATEMENTS:
        return not found[0].around
    if len(nest_of) == 1 and update_of(state.statements[statement_names(top)[0]].body):
        return False  # Whatever elements it updates, those can be the parallel loops.
    links = [edge for edge in edges(state, list(nest_of)) if occurs(state, edge.relation)]
    cycle = nx.DiGraph([(nest_of[edge.source], nest_of[edge.sink]) for edge in links])
    cycle.add_nodes_from(found)
    if not nx.is_strongly_connected(cycle):
        return False

    def moves_along(edge: Edge, axis: int) -> bool:
        first, second = (state.loop(nest_of[place].spatial[axis]) for place in (edge.source, edge.sink))
        return carried_if_fused(state, edge, [first], [second])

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
    try:
        with budget("isl's scheduler", SCHEDULER_BUDGET):
            scheduled, cut = scheduler.scheduled(alone), cut_at_pivots(alone)
            if _stores_each_iteration(scheduled):
                together = scheduler.scheduled(alone, apart=False)
                scheduled = together if _loses_no_threads(together, scheduled) else alone
            if cut is not alone and _serial_depth(cut) < _serial_depth(scheduled):
                return cut.tree
            if not any(is_parallel(scheduled, loop) for loop in loops(scheduled.tree)):
                return nest
    except InternalError as error:  # The scheduler gives up with an error like any other of isl's. That is no fault.
        raise Declined("it finds no affine schedule") from error
    with budget("weighing isl's schedule"):  # isl skews a nest for any one parallel loop, however short.
        # The diagonals of a square are twice as many as its rows.
        is_slower = waiting_seconds(scheduled, plan.examples) > 2 * waiting_seconds(alone, plan.examples)
    return nest if is_slower else scheduled.tree


def _stores_each_iteration(state: State) -> bool:
    """Whether a nest keeps an array's worth of a temporary for each iteration of a serial loop, to be read after it."""
    for nest in nests(state):
        for store in access_patterns(state, state.loop(nest.spatial[0])):
            if not store.access.writes or store.array.role != "temporary" or store.slope == ZERO:
                continue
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
