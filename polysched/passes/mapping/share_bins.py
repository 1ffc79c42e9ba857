"""Gather a block's atomic updates in shared memory."""

from polysched.analysis.scatters.writes import indexed_arrays
from polysched.errors import IllegalSchedule
from polysched.model.marks import Bins
from polysched.model.state import State
from polysched.model.tree import BLOCKS, Mark
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped
from polysched.passes.site import Offers, Site


def _offers(at: Site) -> Offers:
    for array in indexed_arrays(at.state, at.loop) if at.loop.binding in BLOCKS else ():
        yield at.offer(array, at=at.name, bins=at.pick(256, 2, 3), copies=at.pick(1, 2, 4))


@declare(_offers)
def share_bins(state: State, array: str, *, at: str, bins: int, copies: int = 1) -> State:
    """Let each iteration of the block loop `at` update bins in shared memory, and fold those into `array` at its end.

        for k.block, on block.x             for k.block, on block.x
          for k.thread, on thread.x   ->      h_bins[...] = 0; barrier
            h[b[k]] += 1                      for k.thread: h_bins[b[k]] += 1
                                              barrier; h[...] += h_bins[...]

    Of the elements that the block may update, the first `bins` get one. Updates of any others go to global memory, so
    the array may have any size. Neighbouring threads use different `copies`, and with 32 no two lanes of a warp wait
    for one bank. Legal if the updates are `atomic`, and the bins fit.
    """
    block = state.loop(at)
    label = Bins(state.array(array).name, arguments.whole(bins, "bins", 1), arguments.whole(copies, "copies", 1))
    if block.binding not in BLOCKS:
        raise IllegalSchedule(f"needs a loop that is bound to blocks, unlike {at}")
    statements = (state.statements[leaf.statement] for leaf in block.contents.leaves)
    if not any(access.writes and access.array == array for one in statements for access in one.accesses):
        raise IllegalSchedule(f"has nothing to do: no statement in {at} writes {array}", array=array)
    return swapped(state, block.child, Mark(label, block.child))
