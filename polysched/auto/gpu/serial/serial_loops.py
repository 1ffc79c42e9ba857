"""Long loops that are serial as they stand, and what finds work for threads in them.

Such a loop may only overwrite what others read, or only accumulate. It may spell a reduction as a search, or a scan as
a recurrence. For one that does pass values on, see `block_loops.py`. Each step is taken where the time of
`cost/shapes/chains.py` says that it repays its copy or its further kernel.
"""

from collections.abc import Collection, Iterator

from polysched.analysis.accumulation import accumulators
from polysched.analysis.dependences import carried, edges, is_parallel, occurs
from polysched.analysis.folds import update_of
from polysched.analysis.regrouping import may_regroup
from polysched.analysis.searches import restart_in
from polysched.auto.accumulations import MOST_STATEMENTS, only_accumulates
from polysched.auto.gpu.contractions.products import worthwhile
from polysched.auto.gpu.reductions.row_nests import row_nest_at
from polysched.auto.nests import accesses_under, each_loop, nests
from polysched.auto.plan import Candidate, Candidates, Declined, Plan
from polysched.auto.scans import is_scan, is_search
from polysched.cost.choice import is_clearly_faster
from polysched.cost.gpu_time import pass_seconds
from polysched.cost.shapes.chains import chains_in
from polysched.model.expressions import Element, replacing, rewrite
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Leaf, Loop, chain
from polysched.passes.loops.flatten import flattened
from polysched.passes.loops.merge import as_one_loop
from polysched.passes.rewrites.accumulate import obstacle
from polysched.process.libraries import nx


def plain_loops(plan: Plan) -> Iterator[Loop]:
    """The loops of few statements with no threads in or around them, outermost first."""
    for loop in each_loop(plan, plan.state.loops.values()):
        if len(loop.dims) == 1 and len(loop.contents.leaves) <= MOST_STATEMENTS and loop.contents.bindings == {None}:
            around = plan.state.places_under(loop)[0].loops_above(loop)
            if not any(outer.binding for outer in around):
                yield loop


def _repays_sharing(plan: Plan, loop: Loop, copies: bool = False) -> bool:
    """Whether a serial loop is clearly faster with threads for its iterations, after a kernel, which `copies`."""
    if is_parallel(plan.state, loop):
        return False
    device, chains = plan.state.device, chains_in(plan, loop)
    shared = chains.shared_out(plan.length(loop)).seconds(device)
    return is_clearly_faster(shared + pass_seconds(device, copies * chains.nbytes), chains.seconds(device))


def _repays_partial_results(plan: Plan, loop: Loop, sums: Collection[str]) -> bool:
    """Each is stored, and loaded again. The terms of a sum wait for no store, so many load at once either way."""
    device, chains, length = plan.state.device, chains_in(plan, loop), plan.length(loop)
    nbytes = 2 * chains.count * length * sum(plan.state.arrays[name].dtype.itemsize for name in sums)
    shared = chains.shared_out(length).tiled_seconds(device)
    return is_clearly_faster(shared + pass_seconds(device, nbytes), chains.tiled_seconds(device))


def preserve_old_values(plan: Plan, loop: Loop) -> Candidates:
    """Copy what a loop overwrites, where only that makes its iterations wait, as in a product in place."""
    state = plan.state
    if not _reads_elsewhere(state, loop) or not _repays_sharing(plan, loop, copies=True):
        return
    if arrays := _overwritten(state, loop):
        yield Candidate(f"Loop {loop.name} reads in place what it overwrites", _preserve, loop.name, arrays)


def _preserve(plan: Plan, loop: str, arrays: list[str]) -> None:
    for array in arrays:
        why = f"With the old values of {array} in a copy, no iteration of {loop} waits for another."
        plan.take("preserve", array, loop, why=why)
    if not is_parallel(plan.state, plan.state.loop(loop)):
        raise Declined("one of its reads sees both old values and new ones")


def _reads_elsewhere(state: State, loop: Loop) -> bool:
    """Whether the loop reads of an array that it writes another element than those. This spares isl most loops."""
    accesses = accesses_under(state, loop)
    stores = {(access.array, access.element) for access in accesses if access.writes}
    written = {array for array, _ in stores}
    return any(access.array in written and (access.array, access.element) not in stores for access in accesses)


def _overwritten(state: State, loop: Loop) -> list[str]:
    """The arrays to copy. There are none if the loop passes a value on, or if distributing it would be enough."""
    found = []
    for edge in carried(state, [loop]):
        if edge.dependence.kind != "anti":
            return []
        found.append(edge)
    outer = state.places_under(loop)[0].loops_above(loop)
    links = (edge for edge in edges(state, state.places_under(loop)) if occurs(state, edge.within(outer)))
    graph = nx.DiGraph([(edge.source, edge.sink) for edge in links])
    cyclic = any(nx.has_path(graph, edge.sink, edge.source) for edge in found)
    return list(dict.fromkeys(edge.dependence.storage for edge in found if cyclic))


def split_outer_sum(plan: Plan, loop: Loop) -> Candidates:
    """Give each iteration of a loop a sum of its own, where the loops that fold the terms are no one rectangle."""
    state = plan.state
    if len(loop.contents.loops) == 1 or not (sums := accumulators(state, loop)):
        return
    if is_parallel(state, loop) or not _repays_partial_results(plan, loop, sums):
        return
    if only_accumulates(state, loop) and not (row_nest_at(state, loop) and _is_rectangle(state, loop)):
        why = f"Each iteration of {loop.name} folds its own terms, and another kernel folds their results."
        otherwise = f"The sums of loop {loop.name} stay serial"
        yield Candidate(otherwise, Plan.take, "split_reduction", loop.name, 1, why=why)


def _is_rectangle(state: State, top: Loop) -> bool:
    state, name = as_one_loop(state, [loop.name for loop in chain(top)])
    return name == top.name or flattened(state, state.loop(name)) is not None


def expose_search(plan: Plan, loop: Loop) -> Candidates:
    """A loop that keeps the position of an extreme becomes two reductions, and so does a long one that NaNs restart."""
    if len(loop.contents.loops) > 1:
        return
    state, otherwise = plan.state, f"The search in loop {loop.name} stays serial"
    if is_search(state, loop):
        why = "The extreme and its position can each be found in parallel."
        yield Candidate(otherwise, Plan.take, "locate", loop.name, why=why)
    elif restart_in(state, loop) and _repays_sharing(plan, loop):
        why = "The last NaN and the extreme after it can each be found in parallel."
        yield Candidate(otherwise, Plan.take, "locate", loop.name, why=why)


def expose_sum(plan: Plan, loop: Loop) -> Candidates:
    """A loop that folds other elements of an array into one of them becomes a reduction into a scalar."""
    state = plan.state
    body = state.statements[loop.child.statement].body if isinstance(loop.child, Leaf) else None
    if not isinstance(body, Assign) or update_of(body) or not _reads_elsewhere(state, loop):
        return
    scalar = Element(body.target.dtype, "@sum", ())
    update = update_of(Assign(scalar, rewrite(body.value, replacing({body.target: scalar}))))
    if not update or not may_regroup(state, update.operator) or not _repays_sharing(plan, loop):
        return
    if not obstacle(state, loop) and not _is_depth_of_contraction(plan, loop):
        why = "With its element in a scalar, this loop is a reduction."
        yield Candidate(f"The reduction in loop {loop.name} stays serial", Plan.take, "accumulate", loop.name, why=why)


def _is_depth_of_contraction(plan: Plan, loop: Loop) -> bool:
    """Its tiles keep a sum in place in registers as it stands."""
    *around, _ = plan.state.places_under(loop)[0].loops
    return len(around) > 1 and any(worthwhile(plan, nest) for nest in nests(plan.state) if loop.name in nest.serial)


def expose_scan(plan: Plan, statement: str) -> Candidates:
    """A recurrence that folds a term into the element before becomes an accumulator and a store."""
    state = plan.state
    *reads, write = state.statements[statement].accesses or [None]
    if write is None or not any(a and a.array == write.array and a.element is not write.element for a in reads):
        return
    place = state.places_of(statement)[0]
    own = [loop.name for loop in place.loops if chain(loop)[-1].child is place.leaf]
    for depth, loop in enumerate(own):
        if is_scan(state, statement, state.loop(loop)):
            yield Candidate(f"The recurrence in {statement} stays serial", _carry, loop, own[depth + 1 :])
            return


def _carry(plan: Plan, loop: str, inside: list[str]) -> None:
    if inside:
        plan.take("reorder", *inside, loop, why=f"A scan runs along {loop}, so that goes innermost.")
    plan.take("carry", loop, why="With its last value in a scalar, this recurrence is a scan.")
