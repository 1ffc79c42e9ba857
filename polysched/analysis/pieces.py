"""A program cut between its outermost nests, and which of the pieces are the same but for the names of their arrays."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from polysched.analysis.forms import form_of
from polysched.model.arrays import Array, Role
from polysched.model.state import State, memoized
from polysched.model.tree import parts_of


@dataclass(frozen=True)
class Piece:
    """`arrays` are in the order of their first use, each in the role that it has for this piece.

    Two pieces of one `kind` do the same, each to its own arrays.
    """

    nests: range
    arrays: Mapping[str, Array]
    kind: Hashable


def pieces(state: State, starts: Iterable[int]) -> list[Piece]:
    """The pieces of a plain tree, with a cut ahead of each nest at one of the positions `starts`."""
    cuts = sorted({0, *starts, len(parts_of(state.tree))})
    return [_piece(state, range(start, stop)) for start, stop in pairwise(cuts)]


def _piece(state: State, nests: range) -> Piece:
    forms = [form_of(state, nest) for nest in parts_of(state.tree)[nests.start : nests.stop]]
    positions: dict[str, int] = {}
    uses = tuple(positions.setdefault(name, len(positions)) for form in forms for name in form.arrays)
    arrays = {name: replace(state.arrays[name], role=role_in(state, name, nests)) for name in positions}
    code = tuple((form.shape, form.numbers) for form in forms)
    return Piece(nests, arrays, (code, uses, *(replace(array, name="") for array in arrays.values())))


def role_in(state: State, name: str, nests: range) -> Role:
    """An argument has values before these nests, a result is needed after them, and a temporary is all theirs."""
    role, (first, last) = state.arrays[name].role, _extremes(state)[name]
    if role == "argument" or first < nests.start:
        return "argument"
    return "result" if last >= nests.stop else role


@memoized
def _extremes(state: State) -> dict[str, tuple[int, int]]:
    """The positions of the first and the last nest that touch each array."""
    found: dict[str, tuple[int, int]] = {}
    for position, nest in enumerate(parts_of(state.tree)):
        for name in form_of(state, nest).arrays:
            found[name] = found.get(name, (position,))[0], position
    return found
