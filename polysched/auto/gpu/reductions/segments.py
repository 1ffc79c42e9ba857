"""The strategy for sums along ragged rows, as in a product with a sparse matrix: a warp takes a row.

    for i                                          for i, a few to a block
      for k while k < count[i]             ->        for k.pass while 32*k.pass < count[i]
        y[i] += v[first[i] + k] * ...                  for k.thread, on the lanes of a warp
                                                         y[i] += ...

Neighbouring lanes read neighbouring elements. Where the example's rows are short, part of a warp takes each.
"""

from polysched.analysis.accumulation import accumulation, accumulators
from polysched.analysis.regrouping import is_serial, may_regroup
from polysched.analysis.segments import is_segment
from polysched.auto.nests import Nest, accesses_under
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.gpu_time import usual_threads
from polysched.cost.integers import ceiling_power
from polysched.model.index import Index
from polysched.model.tree import Loop, chain, loops, statement_names

# Even among short rows one may be long.
FEWEST_LANES = 4


def map_segments(plan: Plan, nest: Nest) -> Candidates:
    state, top = plan.state, plan.state.loop(nest.top)
    inner = [loop for loop in loops(top) if loop.name not in nest.spatial]
    if not inner or any(loop.child.contents.loops or not is_segment(state, loop) for loop in inner):
        return
    if len(nest.spatial) > 1 or chain(top)[0].name != nest.spatial[0]:  # Then threads take the columns of a dense row.
        return
    sums = {loop.name: accumulators(state, loop) for loop in inner}
    folds = [accumulation(state, loop, array) for loop in inner for array in sums[loop.name]]
    if any(fold.keeps_order or not may_regroup(state, fold.operator) for fold in folds):
        return
    if not any(is_serial(state, [loop], sums[loop.name]) for loop in inner):
        summing = [name for name, arrays in sums.items() if arrays]
        yield Candidate(f"One thread takes each row of loop {top.name}", _map, top.name, summing, lanes_for(plan, top))


def _map(plan: Plan, rows: str, summing: list[str], lanes: int) -> None:
    name, warp = statement_names(plan.state.loop(rows))[-1], plan.state.device.warp_size
    lanes = plan.choose(f"{name}.team", lanes, warp, warp // 4, FEWEST_LANES)
    for loop in summing:
        plan.take("reduce", loop, why="The terms of a row may be combined in any order, so lanes can share them.")
    # A block lasts as long as its longest row, so it is a small one.
    team = [max(usual_threads(plan.state.device) // 2 // lanes, 1), lanes]
    why = f"{lanes} lanes of a warp go along each row, for as long as that row is."
    plan.take("map_rows", rows, block=team, thread=team, step=[1, 1], why=why)


def lanes_for(plan: Plan, top: Loop) -> int:
    """About the mean length of a row, if the rows share out the longest axis along which data picks."""
    state, warp = plan.state, plan.state.device.warp_size
    elements = (access.element for access in accesses_under(state, top) if access.element)
    axes = (pair for one in elements for pair in zip(one.subscripts, state.arrays[one.array].shape, strict=True))
    picked = [extent for subscript, extent in axes if not isinstance(subscript, Index)]
    if not picked or not all(map(plan.knows, picked)):
        return warp
    mean = max(map(plan.estimate, picked)) // plan.iterations([top.name])
    return min(max(ceiling_power(max(mean, 1)), FEWEST_LANES), warp)
