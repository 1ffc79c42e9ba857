"""Write out the short loops that the tree marks as unrolled, so that the loop around them may run in vectors.

    for i                                     for i
      unrolled for k in range(min(2, N))  ->    if N >= 1: S(i, 0)
        S(i, k)                                 if N >= 2: S(i, 1)

No instance moves, and isl proves that the copies leave none out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from polysched.lower.cpu.loop_nest import LoopNest
from polysched.lower.cpu.nodes import bodies_in, map_indices, map_loops
from polysched.lower.cpu.proofs import prove, within
from polysched.lower.ir import For, Node
from polysched.lower.walk import covering
from polysched.model.index import Index, any_of, equal, index
from polysched.model.ranges import Ranges

# The statements that one loop may become. GCC is only asked to unroll a longer one.
MOST_COPIES = 64


def unroll_loops(nodes: Iterable[Node], nest: LoopNest) -> tuple[Node, ...]:
    def visit(loop: For) -> Sequence[Node]:
        loop = replace(loop, body=map_loops(loop.body, visit))
        return (
            _copies(loop, nest.state.sizes.ranges)
            if nest.loops[loop.variable].unroll and not loop.may_leave
            else [loop]
        )

    return map_loops(nodes, visit)


def _copies(loop: For, ranges: Ranges) -> Sequence[Node]:
    whole = covering(loop, ranges)
    offsets = range(0, (whole.last - whole.first).constant + 1, loop.step) if whole else ()
    if whole is None or len(offsets) * len(bodies_in(loop.body)) > MOST_COPIES:
        return [replace(loop, unroll=True)]
    values = [whole.first + offset for offset in offsets]
    copied = any_of(*(equal(index(loop.variable), value) for value in values))
    prove(within(loop), copied, f"the copies of loop {loop.variable} lose iterations")

    def copy(at: Index) -> tuple[Node, ...]:
        return map_indices(whole.body, lambda value: ranges.simplify(value.substitute({loop.variable: at})))

    return [node for value in values for node in copy(value)]
