"""Which of the values that may change between calls a function needs while it is traced.

An array from outside and a float in a tree are data, so that a new value needs no new program. But only a constant can
be sorted, say, or choose between results of two shapes. A function that is refused is therefore traced again with all
such values as constants. If that works, they become data again, by groups and then singly, as far as it still works:

    as data
    weights, edges, gain    refused, for `np.sort(edges)`
    nothing                 traced
    weights                 traced
    weights, edges          refused
    weights, gain           traced, and kept

Those that give a bound, an extent or a subscript are constants too if that makes it affine, for a better schedule. A
float that is an argument by itself is always data, unless it goes into a count, as in `np.zeros(int(end / dt))`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from polysched.errors import Error, Unsupported

_Traced = TypeVar("_Traced")

# The members of a larger group are not tried one by one.
_MOST_SINGLES = 8


class Group(Enum):
    """Arrays from outside, by their size, and the floats in trees. The first are the least often needed."""

    LARGE = auto()
    SMALL = auto()
    FLOATS = auto()
    SMALL_INTEGERS = auto()


@dataclass
class Choice:
    """The values of these `groups`, and those with these `names`, are data. So are the arrays that are `written`.

    A trace adds to those, to the values that it has `met`, and to those of them that it has used `in_bounds`. It
    counts the bounds and single subscripts that are `not_affine`, and finds the float arguments that are `counting`.
    """

    groups: frozenset[Group] = frozenset()
    names: frozenset[str] = frozenset()
    written: set[str] = field(default_factory=set)
    met: dict[str, Group] = field(default_factory=dict)
    in_bounds: set[str] = field(default_factory=set)
    not_affine: int = 0
    counting: set[str] = field(default_factory=set)

    def is_data(self, name: str, group: Group) -> bool:
        self.met[name] = group
        return group in self.groups or name in self.names

    def count_with(self, floats: set[str]) -> None:
        self.counting |= floats
        self.met |= dict.fromkeys(sorted(floats), Group.FLOATS)


def with_fewest_constants(
    attempt: Callable[[Choice], _Traced], written: set[str], folds_tables: bool
) -> tuple[_Traced, list[str]]:
    """The trace, and a note for the values that had to be constants. `written` is that of every choice.

    With `folds_tables`, small arrays are constants unless the function traces only with them as data.
    """
    wanted = frozenset([Group.LARGE, Group.FLOATS] if folds_tables else Group)
    first = Choice(wanted, written=written)
    try:
        return _with_static_bounds(attempt, first)
    except Error as error:
        if not first.met:
            raise
        reason = error.construct.rstrip(",") if isinstance(error, Unsupported) else str(error)
    if not wanted.issuperset(first.met.values()):
        with suppress(Error):
            return _with_static_bounds(attempt, Choice(frozenset(Group), written=written))
    traced = attempt(last := Choice(written=written))
    data: frozenset[str] = frozenset()
    pending = [[name for name, its in last.met.items() if its == group] for group in Group if group in wanted]
    while pending:
        names = pending.pop(0)
        if names and not data.union(names).issuperset(last.met):
            with suppress(Error):
                found = attempt(choice := Choice(names=data.union(names), written=written))
                if not choice.in_bounds:
                    traced, data = found, choice.names
                    continue
        if 1 < len(names) <= _MOST_SINGLES:
            pending += [[name] for name in names]
    return traced, _note([name for name, group in last.met.items() if group in wanted and name not in data], reason)


def _with_static_bounds(attempt: Callable[[Choice], _Traced], choice: Choice) -> tuple[_Traced, list[str]]:
    traced = attempt(choice)
    if choice.in_bounds:
        names = frozenset(name for name, group in choice.met.items() if group in choice.groups) - choice.in_bounds
        with suppress(Error):
            found = attempt(fewer := Choice(names=names, written=choice.written))
            if fewer.not_affine < choice.not_affine:
                return found, _note(sorted(choice.in_bounds), "a bound or a subscript")
    return traced, []


def _note(constants: list[str], reason: str) -> list[str]:
    return [f"the program holds the value of {', '.join(constants)}, because of {reason}"] if constants else []
