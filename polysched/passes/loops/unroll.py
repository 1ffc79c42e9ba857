"""Unroll a loop."""

from dataclasses import replace

from polysched.analysis.spans import loop_spans
from polysched.errors import IllegalSchedule
from polysched.model.index import product
from polysched.model.state import State
from polysched.passes import arguments
from polysched.passes.declaration import Made, Outcome, declare
from polysched.passes.edits import swapped
from polysched.passes.loops.split import split
from polysched.passes.site import Offers, Site

# Past this, NVRTC takes minutes and the code no longer fits the instruction cache.
MOST_COPIES = 1024


def _offers(at: Site) -> Offers:
    yield at.offer(at.name, at.factor(4))
    yield at.offer(at.name)


@declare(_offers, per_loop="factor", makes={"outer": "k", "inner": "k.unrolled"})
def unroll(state: State, loop: str, factor: int | None = None, /) -> Outcome:
    """Have the loop's body repeated in the kernel: for each iteration, or `factor` times in a shorter loop.

        for k in range(N)       ->      for k in range((N + 3) // 4)
          S(k)                            for k.unrolled in range(4), unrolled
                                            S(4*k + k.unrolled)

    Legal if there is a factor, or the loop has a constant extent.
    """
    made: Made = {}
    if factor is not None:
        inner = arguments.new_name(state, None, f"{loop}.unrolled")
        state, made = split(state, loop, factor, names=[loop, inner])
        loop = inner
    old = state.loop(loop)
    if old.binding:
        raise IllegalSchedule(f"needs a serial loop, but {loop} is {arguments.role(old)}")
    extent = product(span.extent for span in loop_spans(state, old))
    if not extent.is_constant or extent.constant > MOST_COPIES:
        raise IllegalSchedule(
            f"needs a constant extent of at most {MOST_COPIES}, but {loop} has {extent}", detail="Give a factor."
        )
    return Outcome(swapped(state, old, replace(old, unroll=True)), made)
