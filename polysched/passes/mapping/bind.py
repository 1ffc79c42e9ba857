"""Spread loops over blocks, threads and virtual threads."""

from collections.abc import Mapping
from dataclasses import replace

from polysched.errors import ArgumentError, IllegalSchedule
from polysched.model.state import State
from polysched.model.tree import BLOCKS, THREADS, VIRTUAL
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped
from polysched.passes.site import Offers, Site

AXES = (*BLOCKS, *THREADS, VIRTUAL)


def _offers(at: Site) -> Offers:
    taken = {at.state.loop(name).binding for name in (*at.around, *at.inside)}
    for axis in AXES:
        if axis not in taken or (axis == VIRTUAL and not at.loop.binding):
            yield at.offer({at.name: axis})


@declare(_offers, per_loop="axis", mendable=True)
def bind(state: State, axes: Mapping[str, str]) -> State:
    """Give each iteration of a loop to a block or a thread along an axis, such as "block.x" or "thread.y".

        for i                   for i, on block.x
          for j         ->        for j, on thread.x

    The iterations of a loop on "vthread" run interleaved in one thread, which hides the latency of their loads.
    Legal if the loop carries no dependence, and no dependence inside a kernel goes from one block to another.
    """
    for name, axis in arguments.by_loop(state, axes, "axes").items():
        if axis not in AXES:
            raise ArgumentError(f"there is no axis {axis!r}; the axes are {', '.join(AXES)}")
        loop = state.loop(name)
        if loop.vector or loop.binding not in (None, axis):
            raise IllegalSchedule(f"needs a serial loop, but {name} is {arguments.role(loop)}")
        state = swapped(state, loop, replace(loop, binding=axis, unroll=False))
    return state
