"""The rows and columns that a statement works on, where its iterators count from the start of a slice.

    for k, for m, for n:                                        for k, for m, for n:
      a[k + 1 + m, k + 1 + n] -= a[k + 1 + m, k] * ...            a[m, n] -= a[m, k] * ...

On the left the operand seems to move with two iterators. The coordinates are `k`, `k + 1 + m` and `k + 1 + n`, and on
the right the statement is written in those. Each differs from its iterator only by earlier ones, so no two instances
get the same coordinates.
"""

from dataclasses import dataclass

from polysched.model.index import ONE, Index, index
from polysched.model.state import State, memoized
from polysched.model.statements import Body, Statement, substituted


@dataclass(frozen=True)
class Coordinates:
    """`values` has a coordinate for each iterator. `inverse` and `body` call those by the iterators' names."""

    values: dict[str, Index]
    inverse: dict[str, Index]
    body: Body

    @property
    def are_iterators(self) -> bool:
        return all(value == index(name) for name, value in self.values.items())


@memoized
def coordinates(state: State, name: str) -> Coordinates:
    return coordinates_of(state, state.statements[name])


def coordinates_of(state: State, statement: Statement) -> Coordinates:
    """The same, for a statement that a step is making."""
    values, inverse = dict[str, Index](), dict[str, Index]()
    for iterator in statement.iterators:
        value = values[iterator] = _subscript_of(state, statement, iterator)
        sign = 1 if value.slope(iterator) == ONE else -1
        offset = value - index(iterator) * sign
        inverse[iterator] = (index(iterator) - offset.substitute(inverse)) * sign
    return Coordinates(values, inverse, substituted(statement.body, inverse))


def _subscript_of(state: State, statement: Statement, iterator: str) -> Index:
    """The subscript that steps with `iterator`, and with no later one. Without any, the iterator itself.

    A temporary that holds a slice counts from the start of it: `t[m]` beside `a[k + 1 + m]`, or `t[m - k - 1]` beside
    `a[m]`. So of several, one of an argument is taken, and failing that the one that adds the most iterators.
    """
    later = statement.iterators[statement.iterators.index(iterator) + 1 :]
    ranks = dict[Index, tuple[bool, int, bool]]()
    for access in statement.accesses:
        is_visible = state.arrays[access.array].role != "temporary"
        for subscript in access.element.indices if access.element else ():
            is_linear = subscript.is_affine and not any(subscript.calls())
            if is_linear and subscript.slope(iterator) in (ONE, -ONE) and subscript.variables.isdisjoint(later):
                slopes = [subscript.slope(name) for name in statement.iterators]
                rank = is_visible, slopes.count(ONE) - slopes.count(-ONE), subscript == index(iterator)
                ranks[subscript] = max(rank, ranks.get(subscript, rank))
    return max(ranks, key=ranks.__getitem__, default=index(iterator))
