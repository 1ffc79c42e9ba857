"""isl's proofs about the loops that lowerings make. One that fails is a fault of the lowering that asked for it.

They hold for all values of the sizes and of the outer variables. A part that is not affine counts as one more size.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import islpy as isl

from polysched.analysis.spans import without
from polysched.errors import InternalError
from polysched.lower.ir import For, If, Let, Node
from polysched.model.affine import as_affine, to_set
from polysched.model.index import TRUE, ZERO, Index, all_of, at_least, equal, index, negation
from polysched.polyhedra.context import budget
from polysched.polyhedra.sets import IN, OUT


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise InternalError(f"a lowering for the host is wrong: {fault}")


def prove(given: Index, claim: Index, fault: str) -> None:
    with budget("checking a lowering for the host"):
        require(_points(given).is_subset(_points(claim)), fault)


def prove_same_iterations(loops: Sequence[For], nodes: Sequence[Node]) -> None:
    """`nodes` run the iterations of the nested `loops`: each once, and in the same order."""
    variables, name = [loop.variable for loop in loops], f"loop {loops[0].variable}"
    paths = list(_paths(nodes, set(variables), TRUE, ()))
    clock = [f"@time{n}" for n in range(max((len(time) for _, time in paths), default=0))]
    with budget("checking a lowering for the host"):
        iterations = _points(within(*loops), variables)
        runs = isl.Set.empty(_points(TRUE, variables + clock).get_space())
        for condition, time in paths:
            ticks = (equal(tick, value) for tick, value in zip_longest(map(index, clock), time, fillvalue=ZERO))
            new_variables = {x for value in time for x in value.variables}.difference(variables)
            runs = runs.union(without(_points(all_of(condition, *ticks), variables + clock), new_variables))
        schedule = isl.Map.from_range(runs).move_dims(IN, 0, OUT, 0, len(variables))  # iteration -> time
        require(schedule.domain().is_equal(iterations), f"{name} loses or gains iterations")
        require(schedule.is_single_valued(), f"{name} repeats iterations")
        before = isl.Map.lex_lt(iterations.get_space())
        require(before.is_disjoint(schedule.lex_gt_map(schedule)), f"{name} changes its order")


def _paths(
    nodes: Sequence[Node], unbound: set[str], condition: Index, time: tuple[Index, ...]
) -> Iterator[tuple[Index, tuple[Index, ...]]]:
    """The condition and the time of each point at which all of the `unbound` variables have been given values."""
    if not unbound:
        yield condition, time
        return
    for position, node in enumerate(nodes):
        now = (*time, index(position))
        if isinstance(node, Let):
            defined = all_of(condition, equal(index(node.variable), node.value))
            yield from _paths(nodes[position + 1 :], unbound - {node.variable}, defined, (*now, index(node.variable)))
            return
        if isinstance(node, For):
            inside = all_of(condition, within(node))
            yield from _paths(node.body, unbound - {node.variable}, inside, (*now, index(node.variable)))
        elif isinstance(node, If):
            yield from _paths(node.then, unbound, all_of(condition, node.condition), now)
            yield from _paths(node.otherwise, unbound, all_of(condition, negation(node.condition)), now)


def within(*loops: For) -> Index:
    """The condition that each loop's variable is at one of its iterations."""
    conditions = []
    for loop in loops:
        variable = index(loop.variable)
        conditions += [at_least(variable, start) for start in loop.starts]
        conditions += [at_least(end, variable) for end in loop.ends]
        conditions.append(equal((variable - loop.first) % loop.step, 0))
    return all_of(*conditions)


def _points(condition: Index, variables: Sequence[str] = ()) -> isl.Set:
    return to_set(as_affine(condition), None, variables)
