"""What the subscript of a neighbour is in the middle of a grid, whatever it does at the edges.

    (j + 1) % N             j + 1 if j + 1 < N else 0             min(j + 1, N - 1)

Each of these is `j + 1` there. That is a guess from its form, which whoever relies on it has to prove.
"""

from polysched.model.index import Atom, Index


def in_the_middle(subscript: Index, extent: Index) -> Index:
    """A subscript along an axis of this `extent`, without its choices and remainders."""

    def plain(atom: Atom) -> Index | None:
        if isinstance(atom, str):
            return None
        if atom.operator == "mod" and atom.operands[1] == extent:
            return min(atom.operands[0], atom.operands[0] - extent, key=remoteness)
        if atom.operator in ("select", "min", "max"):
            return min(atom.operands[atom.operator == "select" :], key=remoteness)
        return None

    def remoteness(value: Index) -> tuple[bool, bool, int]:
        """The likeliest moves with the cell, and lies no whole extent from it."""
        return (
            value.variables <= extent.variables,
            not value.variables.isdisjoint(extent.variables),
            abs(value.constant),
        )

    return subscript.rewrite(plain)
