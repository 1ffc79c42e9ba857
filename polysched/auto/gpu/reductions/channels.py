"""The strategy for sums over a few channels that lie side by side, such as the colours of a pixel.

    for i                                   for i
      for c in range(3): s[i] += x[i, c]  ->    s[i] = x[i, 0] + x[i, 1] + x[i, 2]

A team of threads would load such a row element by element. As one expression it is an elementwise nest with interleaved
operands, which `transposes.py` moves in whole vectors.
"""

from polysched.auto.gpu.reductions.row_fusion import Group
from polysched.auto.gpu.reductions.row_nests import span_of
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.cost.gpu_time import usual_threads
from polysched.model.arrays import VECTOR_BYTES
from polysched.model.tree import Leaf, Loop, chain, parts_of
from polysched.passes.loops.move import parent
from polysched.passes.rewrites.write_out import MOST_TERMS, has_fixed_terms


def write_out_channels(plan: Plan, group: Group) -> Candidates:
    """If the group has columns only in such sums, its rows fill the device, and a row is no whole vector."""
    state, (first, *_) = plan.state, group.members
    if len(group.columns) > 1 or group.fast != "columns" or not group.columns[0].extent.is_constant:
        return
    channels = group.columns[0].extent.constant
    along = (use for use in group.uses if "column 0" in use.variables)
    itemsize = max((state.arrays[use.array].dtype.itemsize for use in along), default=0)
    rows = plan.iterations(first.row_loops)
    is_ragged = channels * itemsize % VECTOR_BYTES != 0
    if channels > MOST_TERMS or not is_ragged or rows < usual_threads(state.device) * state.device.multiprocessors:
        return

    # Other nests join the written-out sums only if their loops match, those of one iteration too.
    nests = (chain(member.nest.node) for member in group.members)
    if len({tuple(span_of(state, loop) for loop in nest) for nest in nests}) > 1:
        return

    sums = []
    for member in group.members:
        for place, loops in member.loops.items():
            if len(loops) > member.rows:
                is_sum = member.uses[place][-1].array in member.nest.accumulations and not member.nest.is_scan
                if not is_sum or member.across or not _follows_its_start(plan, loops[-1]):
                    return
                if not has_fixed_terms(place, chain(loops[-1])):
                    return
                sums.append(loops[-1].name)
    yield Candidate(f"Threads share the {channels} terms of {group.name}", _write_out, sums)


def _follows_its_start(plan: Plan, loop: Loop) -> bool:
    state = plan.state
    if loop.name not in state.loops or (home := parent(state, state.loop(loop.name))) is None:
        return False
    match parts_of(home)[:2]:
        case Leaf() as start, Loop(name=loop.name, child=Leaf() as update):
            return len({state.statements[leaf.statement].accesses[-1].array for leaf in (start, update)}) == 1
    return False


def _write_out(plan: Plan, sums: list[str]) -> None:
    for name in sums:
        plan.take("write_out", name, why="A thread then takes whole rows, and loads them in vectors.")
