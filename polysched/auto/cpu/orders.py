"""The order of each outermost nest: the source's, the same with accumulators, or that of isl's scheduler."""

from collections.abc import Collection

from polysched.analysis.accumulation import accumulators
from polysched.analysis.dependences import dependences, occurs
from polysched.analysis.folds import update_of
from polysched.auto.cpu import costs
from polysched.auto.cpu.nesting import around, fork
from polysched.auto.cpu.products import tile_product
from polysched.auto.cpu.vectors import first_statements, order_for_vectors, unroll_short_loops
from polysched.auto.parallelism import expose_parallelism
from polysched.auto.plan import Plan
from polysched.auto.scheduler import MOST_STATEMENTS
from polysched.isl_tree.export import tree_text
from polysched.model.state import State
from polysched.model.tree import Loop, Node, parts_of, replaced, restricted, sequence, statement_names
from polysched.passes.edits import names_outside, with_unique_names
from polysched.passes.rewrites.accumulate import obstacle
from polysched.process.libraries import nx

# Other orders than the source's are tried only for nests of this much work, and taken only for this much gain.
WORTH_TRYING, GAIN = 1 << 20, 1.3


def ordered(start: Plan) -> Plan:
    """`start` with the best loop of each nest innermost, and its products in tiles."""
    start = _with_products_apart(start)
    plain = fork(start)
    prices = _order(plain)
    nests = {nest: statement_names(nest) for nest in parts_of(start.state.tree)}

    def cost(nest: Node, among: dict[str, float]) -> float:
        return sum(among.get(statement, 0) for statement in nests[nest])

    def is_costly(nest: Node) -> bool:
        iterations = sum(costs.count(start, statement) for statement in nests[nest] if statement in prices)
        return costs.work(start, nest) >= WORTH_TRYING and cost(nest, prices) > GAIN * costs.IN_LANES * iterations

    if not (costly := list(filter(is_costly, nests))):
        return plain
    summing, scheduling = fork(start), fork(start)
    _accumulate(summing, [statement for nest in costly for statement in nests[nest]])
    expose_parallelism(scheduling)
    theirs = parts_of(scheduling.state.tree)
    summed, scheduled = (prices if x.state is start.state else _order(x) for x in (summing, scheduling))
    kept = [nest for nest in costly if GAIN * cost(nest, summed) < cost(nest, prices)]
    adopted = [nest for nest in costly if GAIN * cost(nest, scheduled) < cost(nest, summed if nest in kept else prices)]
    if not kept and not adopted:
        return plain

    plan = fork(start)
    if adopted:
        parts: list[Node] = []
        for nest, names in nests.items():
            parts += [x for x in theirs if statement_names(x)[0] in names] if nest in adopted else [nest]
        tree = tree_text(start.state.reordered(sequence(with_unique_names(parts, ()))))
        with plan.trying("isl's schedule is not used"):
            plan.take("adopt", tree, why="In this order the innermost loops are parallel, or run along memory.")
    _accumulate(plan, [statement for nest in kept if nest not in adopted for statement in nests[nest]])
    _order(plan)
    return plan


def _with_products_apart(plan: Plan) -> Plan:
    """Where a product shares its innermost loop, give each cycle of dependences in that nest a copy of its loops."""
    for name in [nest.name for nest in parts_of(plan.state.tree) if isinstance(nest, Loop)]:
        state, nest = plan.state, plan.state.loop(name)
        crowds = [names for core in costs.innermost(nest) if len(names := statement_names(core)) > 1]
        sums = [
            x for names in crowds for x in names if update_of(state.statements[x].body) and len(around(state, x)) > 2
        ]
        if not sums or len(nest.contents.leaves) > MOST_STATEMENTS or costs.work(plan, nest) < WORTH_TRYING:
            continue
        trial = fork(plan)
        tree = tree_text(state.reordered(replaced(state.tree, nest, _cycles_apart(state, nest))))
        refused = trial.attempt("adopt", tree, why="Each product gets a nest of its own.")
        if not refused and all(tile_product(fork(trial), statement) for statement in sums):
            plan = trial
    return plan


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
    for statement in (statement for statement in first_statements(plan) if statement in statements):
        core = around(plan.state, statement)[-1]
        if not accumulators(plan.state, core) and not obstacle(plan.state, core):
            plan.attempt("accumulate", core.name, why="With an accumulator of its own, the loop is a reduction.")


def _order(plan: Plan) -> dict[str, float]:
    """Returns what each innermost loop then costs, by its first statement."""
    prices = {}
    for statement in first_statements(plan):
        count = costs.count(plan, statement)
        if tile_product(plan, statement):
            prices[statement] = count * costs.IN_VECTORS
    unroll_short_loops(plan, prices)
    for statement in first_statements(plan):
        if statement not in prices:
            count = costs.count(plan, statement)
            order_for_vectors(plan, statement)
            core = around(plan.state, statement)[-1]
            prices[statement] = count * costs.iteration_cost(plan, core, core)
    return prices
