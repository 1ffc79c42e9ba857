"""Mark the products that are terms of a sum. They alone may fuse with an addition.

    for k:                       for t:
      s[i] += a[i, k] * x[k]       v[i] += dt * a[i]
    y[i] = s[i]                    x[i] += dt * v[i]

On the left is a sum: a loop adds to one element again and again, and nothing sees the values on the way. On the right,
each value of `v` is read, so each must have NumPy's bits. So must an update that happens once, as in `y += a * x`.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import islpy as isl

from polysched.analysis.accesses import touch
from polysched.analysis.dependences import dependences, occurs
from polysched.errors import BudgetExceeded
from polysched.model.dtypes import FLOAT32, HALVES, is_inexact
from polysched.model.expressions import Apply, Element, Expression, depending_on, factors_of
from polysched.model.state import State
from polysched.model.statements import Assign, Statement
from polysched.model.tree import statement_names
from polysched.polyhedra.context import budget
from polysched.process.libraries import nx


def mark_sums(state: State) -> State:
    """The state with "unrounded" around each such product. Without `reassociate` there are none."""
    if not state.reassociate:
        return state
    marked = {name: body for name, statement in state.statements.items() if (body := _marked(statement))}
    groups: dict[tuple[str, frozenset[str]], None] = {}
    for name, body in marked.items():
        if body != state.statements[name].body:
            nests = (place.loops[0] for place in state.places_of(name) if place.loops)
            groups[body.target.array, frozenset(other for nest in nests for other in statement_names(nest))] = None
    statements = dict(state.statements)
    with suppress(BudgetExceeded), budget("finding sums"):  # A product that stays unmarked is only slower.
        for array, neighbours in groups:
            for name in _sums(state, array, neighbours, marked):
                statements[name] = replace(state.statements[name], body=marked[name])
    return replace(state.reordered(state.tree), statements=statements)


def _marked(statement: Statement) -> Assign | None:
    """The body with its products marked, if all that it does is to add terms to a float."""
    body = statement.body
    if not isinstance(body, Assign) or not is_inexact(body.target.dtype) or body.target.children:
        return None
    holding = depending_on(body.target, body.value)

    # Down the chain of additions to the accumulator, and up again with the terms marked.
    chain, node = [], body.value
    while node is not body.target:
        inner = [operand for operand in node.children if operand in holding]
        if not isinstance(node, Apply) or len(inner) != 1 or not is_inexact(node.dtype):
            return None
        if node.operation not in ("add", "cast") and (node.operation, node.operands[0]) != ("subtract", inner[0]):
            return None
        chain.append(node)
        node = inner[0]
    for link in reversed(chain):
        node = replace(link, operands=tuple(node if x in holding else _unrounded(x) for x in link.operands))
    return Assign(body.target, node)


def _unrounded(term: Expression) -> Expression:
    match term:
        case Apply(dtype, "negative" | "cast" as name, (inner,)):
            if inner.dtype == dtype or (dtype == FLOAT32 and inner.dtype in HALVES):
                return Apply(dtype, name, (_unrounded(inner),))
    return Apply(term.dtype, "unrounded", (term,)) if factors_of(term) else term


def _sums(state: State, array: str, neighbours: Collection[str], adding: Collection[str]) -> set[str]:
    """Those of the `neighbours` that pass a value of `array` round a loop of statements that are `adding`, unseen."""
    targets = {name: _target(state, name) for name in neighbours if name in adding}
    writes = {name: relation for name, (target, relation) in targets.items() if target.array == array}
    if all(relation.is_injective() for relation in writes.values()):
        return set()
    passed_on: list[tuple[str, isl.Set]] = []
    seen: list[tuple[str, isl.Map]] = []
    chains: nx.DiGraph[str] = nx.DiGraph()
    for flow in dependences(state, neighbours, state.arrays[array].storage):
        if flow.kind != "flow" or flow.source not in writes:
            continue
        others = flow.relation
        if flow.sink in writes:
            same_element = writes[flow.source].apply_range(writes[flow.sink].reverse())
            if occurs(state, onward := flow.relation.intersect(same_element)):
                chains.add_edge(flow.source, flow.sink)
                passed_on.append((flow.source, onward.domain()))
                others = others.subtract(same_element)
        seen.append((flow.source, others))
    for name, instances in passed_on:
        if name in chains and any(occurs(state, x.intersect_domain(instances)) for at, x in seen if at == name):
            chains.remove_node(name)
    cycles = (part for part in nx.strongly_connected_components(chains) if chains.subgraph(part).number_of_edges())
    return {name for cycle in cycles for name in cycle}


def _target(state: State, name: str) -> tuple[Element, isl.Map]:
    """What a statement assigns to, and `{ instance -> element }`."""
    statement = state.statements[name]
    write = statement.accesses[-1]
    assert write.element is not None
    return write.element, touch(statement, write, state.arrays[write.array]).relation
