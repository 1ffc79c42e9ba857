"""The host's time for an iteration of a long recurrence: in one thread, and in chunks that all cores share.

One thread waits for each result. Chunks that run side by side hide that, but gather their elements, and go over them
more than once.
"""

from collections.abc import Sequence

from polysched.analysis.access_patterns import access_patterns
from polysched.analysis.liveness import written_under
from polysched.cost import host_time
from polysched.cost.host_time import DEPENDENT_CYCLES, HERTZ, Iteration
from polysched.cost.operations import operations_under
from polysched.cost.workload import LARGE, Workload
from polysched.model.arrays import Array
from polysched.model.dtypes import ACCUMULATORS, DType
from polysched.model.expressions import Apply, loads_of, postorder
from polysched.model.index import ZERO
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Loop, statement_names

# GCC makes a branch of a choice between floats, which a core guesses wrong every few times.
BRANCH_CYCLES = 6


def serial_seconds(workload: Workload, loop: Loop) -> float:
    state, work = workload.state, operations_under(workload.state, loop)
    waiting = host_time.recurrence_cycles(work, through_memory=False)
    if all(dtype.kind in "biu" for dtype in _results(state, loop)):
        waiting /= DEPENDENT_CYCLES  # The next instruction can use an integer at once.
    elif _chooses_by_data(state, loop):
        waiting += BRANCH_CYCLES
    computing = Iteration(work, len(_streams(state, loop)), in_vectors=False).cycles(workload.host)
    return max(waiting, computing) / HERTZ


def chunked_seconds(workload: Workload, passes: Sequence[Loop], side_by_side: int) -> float:
    """`passes` are the loops over a chunk's terms. Unless one is a marked sum, so many chunks run `side_by_side`."""
    state, host, total = workload.state, workload.host, 0.0
    for loop in passes:
        work, streams = operations_under(state, loop), _streams(state, loop)
        if any(dtype in ACCUMULATORS for dtype in _results(state, loop)):  # These go in no vector.
            cycles = host_time.recurrence_cycles(work, through_memory=False)
        elif all(place.is_marked for place in state.places_under(loop)):
            cycles = Iteration(work, len(streams)).cycles(host)
        elif len({stream.name for stream in streams}) < len(streams):
            cycles = work.instructions + len(streams)  # GCC gathers no neighbours, such as `x[t]` and `x[t - 1]`.
        else:
            computing = Iteration(work, len(streams), len(streams), trips=side_by_side).cycles(host)
            cycles = max(computing, host_time.recurrence_cycles(work) / side_by_side)
        stored = written_under(state, [loop])  # A line is read before it is written.
        nbytes = sum(array.dtype.itemsize * (1 + (array.name in stored)) for array in set(streams))
        total += max(cycles / HERTZ / host.cores, nbytes / host_time.memory_rate(host, host.cores, nbytes * LARGE))
    return total


def _chooses_by_data(state: State, loop: Loop) -> bool:
    bodies = (state.statements[name].body for name in statement_names(loop))
    nodes = postorder(body.value for body in bodies if isinstance(body, Assign))
    return any(isinstance(x, Apply) and x.operation == "where" and loads_of(x.operands[0]) for x in nodes)


def _results(state: State, loop: Loop) -> list[DType]:
    return [state.arrays[name].dtype for name in written_under(state, [loop])]


def _streams(state: State, loop: Loop) -> list[Array]:
    """The array of each access that moves along the loop."""
    moving = {(x.array.name, x.address): x.array for x in access_patterns(state, loop) if x.slope != ZERO}
    return list(moving.values())
