"""Run a loop backwards."""

from collections.abc import Iterator
from dataclasses import replace

from polysched.model.state import State
from polysched.passes.declaration import declare
from polysched.passes.edits import swapped
from polysched.passes.site import Site
from polysched.passes.step import Step


def _offers(at: Site) -> Iterator[Step]:
    yield Step("reverse", at.name)


@declare(_offers, mendable=True)
def reverse(state: State, loop: str) -> State:
    """Run the iterations from the last to the first.

        for i in range(N)       ->      for i in range(1 - N, 1)
          S(i)                            S(-i)

    Legal if the loop carries no dependence.
    """
    old = state.loop(loop)
    dims = tuple({name: value.neg() for name, value in dim.items()} for dim in old.dims)
    return swapped(state, old, replace(old, dims=dims))
