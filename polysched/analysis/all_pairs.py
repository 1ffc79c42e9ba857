"""Sums over all pairs, known by what their loops touch.

    for i, for j:
        force[i] += mass[j] * f(x[j] - x[i])

No operand has both `i` and `j`, so there are far more terms than loads, as in a contraction. But the results have only
one long axis. A temporary that has both counts as what it is computed from.
"""

from collections.abc import Iterator

from polysched.analysis.contractions import loops_of
from polysched.model.expressions import loads_of
from polysched.model.state import State
from polysched.model.statements import Assign
from polysched.model.tree import Place


def share_no_operand(state: State, place: Place, first: str, second: str) -> bool:
    """Whether the statement needs no array that moves with both of two loops around it."""
    seen, pending = set(), [(place, first, second)]
    while pending:
        seen.add(item := pending.pop())
        place, first, second = item
        if not isinstance(body := state.statements[place.leaf.statement].body, Assign):
            return False
        for load in loads_of(body.value):
            if not {first, second} <= loops_of(state, place, load):
                continue
            if state.arrays[load.array].role != "temporary":
                return False
            axes = [[n for n, at in enumerate(load.subscripts) if x in loops_of(state, place, at)] for x in item[1:]]
            if any(len(along) != 1 for along in axes) or axes[0] == axes[1]:
                return False
            pending += [x for x in _writers(state, load.array, axes[0][0], axes[1][0]) if x not in seen]
    return True


def _writers(state: State, array: str, first: int, second: int) -> Iterator[tuple[Place, str, str]]:
    """Each statement that writes the array, with the loops that move two of its axes there."""
    for statement, write in state.writes.get(array, ()):
        for place in state.places_of(statement.name) if write.element else ():
            assert write.element is not None
            for one in loops_of(state, place, write.element.subscripts[first]):
                yield from ((place, one, other) for other in loops_of(state, place, write.element.subscripts[second]))
