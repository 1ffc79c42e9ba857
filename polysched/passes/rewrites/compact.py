"""Note the positions where a mask holds while they are counted."""

from polysched.analysis.compactions import compacted
from polysched.model.rewrite import Expanded
from polysched.model.state import State
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.expansions import expanded


@declare(makes={"pass": "ranks.0#2"})
def compact(state: State, loop: str) -> Outcome:
    """Find the positions of `x[mask]` or `np.nonzero(mask)` in one serial pass, in place of the search at `loop`.

        for j: ranks[j] = ranks[j - 1] + mask[j]          filled = 0
        count = ranks[length - 1]                         for j < length
        for n < count                               ->      positions[filled] = j
          positions[n] = a bisection of the ranks           filled += mask[j]
                                                          count = filled

    The ranks stay only if something else reads them. Legal if `loop`, the count and the scan are as they were traced.
    """
    return expanded(compacted(state, state.loop(loop)), Expanded("compact", loop, ()))
