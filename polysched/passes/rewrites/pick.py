"""Find an element of a row by going through the row."""

from polysched.analysis.chains.picks import picks
from polysched.model.rewrite import Expanded
from polysched.model.state import State
from polysched.passes import arguments
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.expansions import expanded
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    for name in at.arrays:
        if at.state.arrays[name].role == "argument" and at.state.arrays[name].shape:
            yield at.offer(at.name, name, axis=0)


@declare(_offers, makes={"place": "i", "pick": "i#2", "rest": "i#3"})
def pick(state: State, loop: str, array: str, *, axis: int) -> Outcome:
    """Let the one statement in `loop` get its element of `array` from a fold along an `axis`, with the same bits.

        for i                           for i: at[i] = label[i]
          y[i] = t[i, label[i]]   ->    for i#2, for j: picked[i#2] += t[i#2, j] if j == at[i#2] else -0.0
                                        for i#3: y[i#3] = picked[i#3]

    `fuse_folds` can take that fold with others over the row, so that `t` is never stored. Legal if the statement reads
    one element of the array, and writes neither that nor what its subscripts read.
    """
    options = state.array(array).name, arguments.whole(axis, "an axis", 0)
    return expanded(picks(state, state.loop(loop), *options), Expanded("pick", loop, options))
