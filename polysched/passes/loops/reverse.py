"""Run a loop backwards."""

from dataclasses import replace

from polysched.model.state import State
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped


@declare(mendable=True)
def reverse(state: State, loop: str) -> State:
    """Run the iterations from the last to the first.

        for i in range(N)       ->      for i in range(1 - N, 1)
          S(i)                            S(-i)

    Legal if the loop carries no dependence.
    """
    old = state.loop(loop)
    dims = tuple({name: value.neg() for name, value in dim.items()} for dim in old.dims)
    return swapped(state, old, replace(old, dims=dims))
