"""Load for the next iteration of a loop during this one."""

from polysched.errors import IllegalSchedule
from polysched.model.marks import Pipeline
from polysched.model.state import State
from polysched.model.tree import Mark, marks_under
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped


@declare(named=("blocks",))
def pipeline(state: State, loop: str, *, blocks: int = 1) -> State:
    """Give what `loop` fills in shared memory two buffers, and fill one while the other is read.

        for k                           fill(0); barrier
          fill(k); barrier      ->      for k, but the last
          use(k); barrier                 load(k + 1) into registers;  use(k);  store them;  barrier
                                        use(last)

    The compiler is told to leave registers for so many `blocks` on a multiprocessor, which hide one another's barriers.
    The step leaves a mark, which `lower` expands. Legal if the loop is serial and inside a kernel, and `pack` or
    `stage` fills a buffer in it from arrays that the kernel does not write.
    """
    top = state.loop(loop)
    if any(isinstance(label, Pipeline) for label in marks_under(top)):
        raise IllegalSchedule(f"has nothing to do: {loop} is a pipeline already")
    return swapped(state, top.child, Mark(Pipeline(arguments.whole(blocks, "blocks", 1)), top.child))
