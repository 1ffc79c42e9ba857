"""Many small problems, such as a linear system for each cell: a thread takes a whole one, and keeps its arrays.

    for cell                            for cell              # threads
      work[cell] = ...                    work = ...          # registers
      for k in range(4)         ->        for k in range(4)
        work[cell] = ...                    work = ...
      x[cell] = ... work[cell]            x[cell] = ... work

The serial loop has a thread for each problem in any case. Giving the parts around it more threads would put each in a
kernel of its own, and `work` in global memory.
"""

from math import prod

from polysched.analysis.dependences import is_parallel
from polysched.analysis.liveness import users, written_under
from polysched.analysis.spans import loop_spans
from polysched.auto.nests import Nest
from polysched.auto.plan import Candidate, Candidates, Plan
from polysched.model.state import State
from polysched.model.tree import Loop, loops, parts_of
from polysched.process.imports import lazy_imports

with lazy_imports():
    from polysched.auto.gpu.tiled import map_tiled

# A limit on the time to compile: loops over an array in registers are written out, to at most so many statements.
MOST_INSTANCES = 1024


def map_small_problems(plan: Plan, nest: Nest) -> Candidates:
    state, innermost = plan.state, plan.state.loop(nest.spatial[-1])
    parts = [part for part in parts_of(innermost.child) if isinstance(part, Loop)]
    if nest.serial or len(parts) < 2 or _most_instances(state, innermost) > MOST_INSTANCES:
        return
    written = written_under(state, [innermost])
    temporaries = (name for name, array in state.arrays.items() if array.role == "temporary" and name in written)
    own = [name for name in temporaries if all(place.is_under(innermost) for place in users(state, name))]

    def works_on_own(part: Loop) -> bool:
        shared = (name for name in written_under(state, [part]) if name in own)
        return any(not place.is_under(part) for name in shared for place in users(state, name))

    if any(len(part.contents.loops) > 2 and works_on_own(part) and not is_parallel(state, part) for part in parts):
        yield Candidate(f"The arrays of each iteration of {innermost.name} stay in global memory", map_tiled, nest, own)


def _most_instances(state: State, outer: Loop) -> float:
    """A bound on the statement instances in one iteration of `outer`, at any sizes."""
    lengths = {}
    for loop in loops(outer.child):
        lengths[loop] = prod(state.sizes.ranges.interval(span.extent)[1] for span in loop_spans(state, loop))
    return sum(prod(lengths.get(loop, 1) for loop in place.loops) for place in state.places_under(outer))
