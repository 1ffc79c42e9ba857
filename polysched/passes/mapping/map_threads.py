"""Share loops out among the threads of a block."""

from math import prod

from polysched.analysis.spans import loop_spans
from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import VIRTUAL, nest
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.grid import Subloop, subloops
from polysched.passes.loops.merge import one_dimensional
from polysched.passes.loops.split import counted
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    threads = at.pick({"x": 32}, {"x": 4}, {"y": 3}, {"x": 2, "y": 2})
    yield at.offer(at.name, **threads, virtual=at.pick(1, 1, 2), step=at.pick(1, 1, 2))


@declare(_offers, makes={"parts": "i.pass, i.vthread, i.y, i.x, i.step"})
def map_threads(state: State, *loops: str, x: int = 1, y: int = 1, virtual: int = 1, step: int = 1) -> Outcome:
    """Share each of `loops` out among `x` by `y` threads of a block, in as many passes as it needs.

        for t                   for t
          for i         ->        for i.pass, then i.vthread
            S                       for i.y on thread.y, then i.x on thread.x
                                      for i.step, a vector: S

    In a pass a thread takes `virtual` runs of `step` neighbouring iterations. Parts of one iteration are left out. The
    loops around stay as they are, so a serial one that holds no blocks runs inside the kernel, with barriers.
    Legal if the loops carry only marked reductions, and the threads fit a block.
    """
    factors = {"step": step, "x": x, "y": y, "virtual": virtual}
    at_once = prod(arguments.whole(factor, name, 1) for name, factor in factors.items())
    if not 1 < at_once <= arguments.LARGEST:
        raise ArgumentError(f"a pass must take from 2 to {arguments.LARGEST} iterations, not {at_once}")
    made: list[str] = []
    for name in arguments.names(loops, "the loops"):
        state, loop = one_dimensional(state, name)
        if not loop.is_serial:
            raise IllegalSchedule(f"needs a serial loop, but {name} is {arguments.role(loop)}")
        parts = [
            Subloop("step", step, vector=True),
            Subloop("x", x, "thread.x"),
            Subloop("y", y, "thread.y"),
            Subloop("vthread", virtual, VIRTUAL),
        ]
        extent = loop_spans(state, loop)[0].extent
        if not extent.is_constant or extent.constant > at_once:
            parts.append(Subloop("pass"))
        new = subloops(name, counted(state, loop, from_first=True), parts, set(state.loops))
        state = swapped(state, loop, nest(new, loop.child))
        made += [part.name for part in new]
    return Outcome(state, {"parts": made})
