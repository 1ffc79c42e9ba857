"""The order of each outermost nest: the source's, the same with accumulators, or that of isl's scheduler."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from polysched.analysis.accumulation import accumulators
from polysched.analysis.dependences import dependences, occurs
from polysched.analysis.folds import update_of
from polysched.auto.cpu.inner_loops import order_for_vectors, seconds_in_order, unroll_short_loops
from polysched.auto.cpu.nesting import around, first_statements, innermost_loops, instances, plain_price
from polysched.auto.cpu.products import tile_product
from polysched.auto.nests import each_loop
from polysched.auto.parallelism import expose_parallelism
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.auto.scheduler import MOST_STATEMENTS
from polysched.cost.choice import is_clearly_faster
from polysched.cost.host_time import dwarfs_a_call
from polysched.cost.shapes.host_loops import plain_seconds
from polysched.isl_tree.export import tree_text
from polysched.model.state import State
from polysched.model.tree import Loop, Node, parts_of, replaced, restricted, sequence, statement_names
from polysched.passes.edits import names_outside, with_unique_names
from polysched.passes.rewrites.accumulate import obstacle
from polysched.process.libraries import nx


def order_nests(plan: Plan, tree: Node) -> Candidates:
    """Put the best loop of each nest innermost, and its products in tiles. Each alternative is priced in a fork."""
    plain = plan.fork()
    prices = _order(plain)
    nests = {nest: statement_names(nest) for nest in parts_of(tree)}

    def cost(nest: Node, among: dict[str, float]) -> float:
        return sum(among.get(statement, 0) for statement in nests[nest])

    def is_costly(nest: Node) -> bool:
        """Whether the loops that wait, or go across memory, add clearly to its time."""
        ordered = [name for name in nests[nest] if name in prices]
        lost = sum(max(prices[name] - plain_price(plain, name), 0) for name in ordered)
        seconds = plain_seconds(plan, nest)
        return dwarfs_a_call(seconds) and is_clearly_faster(seconds, seconds + lost)

    if costly := list(filter(is_costly, nests)):
        summing, scheduling = plan.fork(), plan.fork()
        _accumulate(summing, [statement for nest in costly for statement in nests[nest]])
        scheduling.take_first(expose_parallelism(scheduling, tree))
        plan.note(*summing.notes, *scheduling.notes)
        theirs = parts_of(scheduling.state.tree)
        summed, scheduled = (prices if fork.state is plan.state else _order(fork) for fork in (summing, scheduling))

        # The trees that take the place of nests, and the statements that get accumulators.
        adopted, accumulating = dict[Node, list[Node]](), list[str]()
        for nest in costly:
            sums_gain = is_clearly_faster(cost(nest, summed), cost(nest, prices))
            if is_clearly_faster(cost(nest, scheduled), cost(nest, summed if sums_gain else prices)):
                adopted[nest] = [part for part in theirs if statement_names(part)[0] in nests[nest]]
            elif sums_gain:
                accumulating += nests[nest]
        if adopted or accumulating:
            yield Candidate("The costliest nests keep the source's order", _reorder, adopted, accumulating)
    yield Candidate("The nests keep the source's order", Plan.follow, plain)


def _reorder(plan: Plan, adopted: dict[Node, list[Node]], accumulating: Collection[str]) -> None:
    if adopted:
        parts = [part for nest in parts_of(plan.state.tree) for part in adopted.get(nest, [nest])]
        tree = tree_text(plan.state.reordered(sequence(with_unique_names(parts, ()))))
        why = "In this order the innermost loops are parallel, or run along memory."
        plan.attempt("isl's schedule is not used", "adopt", tree, why=why)
    _accumulate(plan, accumulating)
    _order(plan)


def separate_products(plan: Plan, nest: Loop) -> Candidates:
    """Where a product shares its innermost loop, give each cycle of dependences in that nest a copy of its loops."""
    state = plan.state
    sharing = [name for loop in innermost_loops(nest) if len(names := statement_names(loop)) > 1 for name in names]
    sums = [name for name in sharing if update_of(state.statements[name].body) and len(around(state, name)) > 2]
    if sums and len(nest.contents.leaves) <= MOST_STATEMENTS and dwarfs_a_call(plain_seconds(plan, nest)):
        apart = replace(plan, state=state.reordered(replaced(state.tree, nest, _cycles_apart(state, nest))))
        if all(tilings := [next(tile_product(apart, name), None) for name in sums]):
            otherwise = f"The products in loop {nest.name} are not tiled"
            yield Candidate(otherwise, _adopt_for_tiles, apart.state, filter(None, tilings))


def _adopt_for_tiles(plan: Plan, apart: State, tilings: Iterable[Candidate]) -> None:
    """The new nests are only worth having if their tiles are accepted later."""
    plan.take("adopt", tree_text(apart), why="Each product gets a nest of its own.")
    for tiling in tilings:
        tiling.take(plan.fork())


def _cycles_apart(state: State, nest: Loop) -> Node:
    names = statement_names(nest)
    graph = nx.DiGraph([(x.source, x.sink) for x in dependences(state, names) if occurs(state, x.relation)])
    graph.add_nodes_from(names)
    cycles = nx.condensation(graph)
    members = nx.get_node_attributes(cycles, "members")

    def part(kept: Collection[str]) -> Node:
        return restricted(nest, lambda leaf: leaf.instances if leaf.statement in kept else None)

    order = nx.lexicographical_topological_sort(cycles, lambda cycle: min(map(names.index, members[cycle])))
    return sequence(with_unique_names([part(members[cycle]) for cycle in order], names_outside(state, nest)))


def _accumulate(plan: Plan, statements: Collection[str]) -> None:
    for name in (name for name in first_statements(plan) if name in statements):
        loop = around(plan.state, name)[-1]
        if not accumulators(plan.state, loop) and not obstacle(plan.state, loop):
            why = "With an accumulator of its own, the loop is a reduction."
            plan.attempt(f"The sum in {name} gets no accumulator", "accumulate", loop.name, why=why)


def _order(plan: Plan) -> dict[str, float]:
    """Returns the seconds that each innermost loop then takes, by its first statement."""
    prices = {}
    for statement in first_statements(plan):
        price = plain_price(plan, statement)
        if plan.take_first(tile_product(plan, statement)):
            prices[statement] = price
    for loop in each_loop(plan, plan.state.loops.values()):
        plan.take_first(unroll_short_loops(plan, loop, prices))
    for statement in first_statements(plan):
        if statement not in prices:
            count = instances(plan, statement)
            plan.take_first(order_for_vectors(plan, statement))
            prices[statement] = count * seconds_in_order(plan, statement)
    return prices
