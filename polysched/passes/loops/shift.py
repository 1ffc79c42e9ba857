"""Add a constant to a loop's value."""

from collections.abc import Sequence
from dataclasses import replace

from polysched.errors import ArgumentError
from polysched.model.state import State
from polysched.model.tree import statement_names
from polysched.passes import arguments
from polysched.passes.declaration import declare
from polysched.passes.edits import mapped, swapped
from polysched.passes.loops.merge import one_dimensional
from polysched.passes.site import Offers, Site
from polysched.polyhedra.sets import plus


def _offers(at: Site) -> Offers:
    yield at.offer(at.name, at.pick(1, -1, -2, 3), statements=at.pick(None, [at.pick(*at.statements)]))


@declare(_offers, per_loop="by")
def shift(state: State, loop: str, by: int, *, statements: Sequence[str] | None = None) -> State:
    """Run the loop's statements, or only the named ones, `by` iterations later.

        for i in range(N)       ->      for i in range(2, N + 2)
          S(i)                            S(i - 2)

    That lines a loop up for `fuse` or `tile`. Legal if all statements move, or no dependence is reversed.
    """
    arguments.whole(by, "by")
    state, shifted = one_dimensional(state, loop)
    under = statement_names(shifted)
    moved = under if statements is None else arguments.names(statements, "statements")
    if strangers := [name for name in moved if name not in under]:
        raise ArgumentError(f"{strangers[0]!r} is not in the loop {loop}, whose statements are {', '.join(under)}")
    values = mapped(shifted, lambda name, value: plus(value, by) if name in moved else value)
    return swapped(state, shifted, replace(shifted, dims=(values,)))
