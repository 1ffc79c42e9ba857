"""How an address or a guard changes from each lane of a vector to the next."""

from dataclasses import dataclass

from polysched.model.index import TRUE, Atom, Call, Index, all_of, any_of, at_least, index, negation, select
from polysched.model.ranges import Ranges


@dataclass(frozen=True)
class Lane:
    """A virtual thread or a vector lane: `variable` counts independent instances from 0, in the same thread.

    `loop` names the loop of the tree that it stands for. One that lowering adds has none.
    """

    variable: str
    extent: int
    vector: bool = False
    loop: str | None = None


@dataclass(frozen=True)
class Progression:
    """Lane n has the value `first + step*n`, provided that the condition `holds`. No field depends on the lane."""

    first: Index
    step: int
    holds: Index = TRUE


def lane_invariant(value: Index, lane: Lane, ranges: Ranges) -> Index:
    """`value` without the lane in the comparisons that all lanes agree on: `4*t + lane < 1000` is `4*t < 1000`."""

    def change(atom: Atom) -> Index | None:
        if isinstance(atom, str) or atom.operator != "ge" or not (ends := _ends(atom.operands[0], lane)):
            return None
        low, high = ends
        grain = ranges.divisor(low - low.constant)
        return at_least(low, 0) if grain and low.constant // grain == high.constant // grain else None

    return value.rewrite(change) if lane.variable in value.variables else value


def in_every_lane(condition: Index, lane: Lane) -> Index:
    """A condition without the lane, under which `condition` holds in each."""
    if lane.variable not in condition.variables:
        return condition
    match condition.atom:
        case Call("and", parts):
            return all_of(*(in_every_lane(part, lane) for part in parts))
        case Call("or", parts):
            return any_of(*(in_every_lane(part, lane) for part in parts))
        case Call("ge", (value,)) if ends := _ends(value, lane):
            return at_least(ends[0], 0)
    return all_of(*(condition.substitute({lane.variable: n}) for n in range(lane.extent)))


def progression(value: Index, lane: Lane) -> Progression | None:
    """None if the lanes' values are not evenly spaced, whichever way the choices in `value` go."""
    first, step, holds = index(value.constant), 0, TRUE
    for atom, factor in value.terms:
        if (part := _of_atom(atom, lane)) is None:
            return None
        first, step, holds = first + part.first * factor, step + part.step * factor, all_of(holds, part.holds)
    return Progression(first, step, holds)


def _of_atom(atom: Atom, lane: Lane) -> Progression | None:
    """Where the sides of a choice differ in their step, as inside an array and at its edge, the moving one counts."""
    if lane.variable not in index(atom).variables:
        return Progression(index(atom), 0)
    if isinstance(atom, str):
        return Progression(index(0), 1)
    if atom.operator != "select":
        return None
    condition, *sides = atom.operands
    then, otherwise = (progression(side, lane) for side in sides)
    cases = [
        Progression(side.first, side.step, all_of(in_every_lane(taken, lane), side.holds))
        for side, taken in ((then, condition), (otherwise, negation(condition)))
        if side
    ]
    if then and otherwise and then.step == otherwise.step:
        first = select(condition.substitute({lane.variable: 0}), then.first, otherwise.first)
        always = lane.variable not in condition.variables and then.holds == otherwise.holds == TRUE
        return Progression(first, then.step, TRUE if always else any_of(*(case.holds for case in cases)))
    return max(cases, key=lambda case: (case.step == 1, case.step == -1), default=None)


def _ends(value: Index, lane: Lane) -> tuple[Index, Index] | None:
    """The least and the greatest over the lanes of something that has the sign of `value`, if that is linear."""
    moving = [(atom, factor) for atom, factor in value.terms if lane.variable in index(atom).variables]
    match moving:
        case [(str(), factor)]:
            ends = value.substitute({lane.variable: 0}), value.substitute({lane.variable: lane.extent - 1})
            return ends if factor > 0 else (ends[1], ends[0])
        case [(Call("div", (top, bottom)) as atom, 1 | -1 as sign)] if bottom.is_constant:
            rest = value - index(atom) * sign
            return _ends(rest * bottom + top if sign > 0 else (rest + 1) * bottom - 1 - top, lane)
    return None
