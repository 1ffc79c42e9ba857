"""Compute the operands that a block's threads share once, into shared memory."""

from polysched.model.marks import Pack
from polysched.model.state import State
from polysched.model.tree import Mark, marks_under
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped


@declare()
def pack(state: State, loop: str) -> State:
    """Let each iteration of `loop` first lay out its operands in panels, in the order in which threads will read them.

        for k.tile                              for k.tile
          for k.point                   ->        left[k.point, i] = exp(A[i, k]), by all the threads
            C[i, j] += exp(A[i, k]) * B[j, k]     right[k.point, j] = B[j, k]; barrier
                                                  for k.point
                                                    C[i, j] += left[k.point, i] * right[k.point, j]

    An operand is a largest part of an expression that several threads or lanes have in common. Its panel is indexed by
    the loops, whatever its subscripts are. What is a thread's own throughout the iteration goes to its registers. The
    step leaves a mark, which `lower` expands. Legal if there is an operand that the kernel does not write, and the
    loops inside have constant extents.
    """
    top = state.loop(loop)
    return state if Pack() in marks_under(top) else swapped(state, top.child, Mark(Pack(), top.child))
