"""Compute half of a symmetric matrix, and copy the other half."""

from polysched.analysis.symmetry import mirrored
from polysched.model.rewrite import Expanded
from polysched.model.state import State
from polysched.passes.declaration import Outcome, declare
from polysched.passes.rewrites.shared.expansions import expanded


@declare(makes={"upper": "i#2", "lower": "i#3"})
def mirror(state: State, loop: str) -> Outcome:
    """Run the nest at `loop` only on and above the diagonal, and copy those results to their places below it.

        for i, for j                                    for i#2, for j#2 >= i#2
          c[i, j] = 0                                     c[i#2, j#2] = 0
          for k: c[i, j] += x[k, i] * x[k, j]   ->        for k#2: c[i#2, j#2] += x[k#2, i#2] * x[k#2, j#2]
                                                        for i#3, for j#3 < i#3: c[i#3, j#3] = c[j#3, i#3]

    Legal if `loop` and the loop in it are two subscripts of the one element that the nest writes, and swapping them
    changes no statement's value.
    """
    return expanded(mirrored(state, state.loop(loop)), Expanded("mirror", loop, ()))
